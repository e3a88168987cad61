"""Scans whose headers give their values other units, or corrections, than the rest have."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from segtrain.config import DataConfig
from segtrain.dataset.case_stats import CaseStats
from segtrain.errors import Finding

CORRECTIONS = re.compile(" (at|without) .*")  # as they follow a PET's units


def units_by_channel(case_stats: Mapping[str, CaseStats]) -> tuple[tuple[str, ...], ...]:
    """The units that any case has in each channel, the commonest first."""
    columns = zip(*(stats.units for stats in case_stats.values()), strict=False)
    counts = (Counter(filter(None, column)) for column in columns)
    return tuple(tuple(units for units, _ in count.most_common()) for count in counts)


def check_units(
    case_stats: Mapping[str, CaseStats], data: DataConfig, channels: Sequence[str]
) -> Iterator[Finding]:
    """Normalising by scan evens out a scale. One window cannot hold both Bq/ml and SUV."""
    remedy = "Export all alike. For PET in Bq/ml beside SUV, set data.suv: true."
    for number, found in enumerate(units_by_channel(case_stats)):
        name = channels[number] if number < len(channels) else "image"
        window = data.window.get(name) if isinstance(data.window, dict) else data.window
        for case, stats in case_stats.items():
            if (own := stats.units[number]) and own != found[0]:
                message = f"The image's units are {own}, and those of other cases {found[0]}."
                is_other_scale = CORRECTIONS.sub("", own) != CORRECTIONS.sub("", found[0])
                if window and is_other_scale and stats.channels[number].modality == "pet":
                    yield Finding("error", f"{message} No data.window fits both.", remedy, case)
                else:
                    yield Finding("warning", message, remedy, case)
