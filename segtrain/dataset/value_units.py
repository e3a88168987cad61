"""Scans whose headers give their values other units, or corrections, than the rest have."""

from collections import Counter
from collections.abc import Iterator, Mapping

from segtrain.dataset.case_stats import CaseStats
from segtrain.errors import Finding


def units_by_channel(case_stats: Mapping[str, CaseStats]) -> tuple[tuple[str, ...], ...]:
    """The units that any case has in each channel, the commonest first."""
    columns = zip(*(stats.units for stats in case_stats.values()), strict=False)
    counts = (Counter(filter(None, column)) for column in columns)
    return tuple(tuple(units for units, _ in count.most_common()) for count in counts)


def check_units(case_stats: Mapping[str, CaseStats]) -> Iterator[Finding]:
    known = units_by_channel(case_stats)
    remedy = "Export all alike. For PET in Bq/ml beside SUV, set data.suv: true."
    for case, stats in case_stats.items():
        for own, found in zip(stats.units, known, strict=False):
            if own and own != found[0]:
                message = f"The image's units are {own}, and those of other cases {found[0]}."
                yield Finding("warning", message, remedy, case)
