"""Whether a scan is like those that a model was trained on."""

from collections.abc import Iterator, Sequence

import numpy as np

from segtrain.data.case_stats import LOWEST_HU, intensities
from segtrain.data.checks import refuse_other_than_hounsfield
from segtrain.data.images import fits_suv
from segtrain.data.preprocessing import Frame
from segtrain.geometry import AXES, Volume
from segtrain.plan import Channel, Modality, Plan, format_axes

GEOMETRY_RATIO = 1.5
OWN_SCALE_RATIO = 10  # A channel that is normalised by scan can differ this much in scale.


def check_new_scan(
    image: Volume, modalities: Sequence[Modality | None], plan: Plan, frame: Frame | None = None
) -> list[str]:
    """For `predict` and `validate`: refuse a CT that is not in HU, and list what is unusual."""
    refuse_other_than_hounsfield(image.array, plan)
    return list(differences(image, modalities, plan, frame))


def differences(
    image: Volume, modalities: Sequence[Modality | None], plan: Plan, frame: Frame | None = None
) -> Iterator[str]:
    frame = frame or Frame.of(image, plan.preprocessing)
    training_range, spacing_mm = plan.training_range, frame.source_spacing_mm
    for name, own, (least, most) in (
        ("spacing", spacing_mm, training_range.spacing_mm),
        ("field of view", spacing_mm * frame.box_shape, training_range.extent_mm),
    ):
        if not least:
            continue
        if (own * GEOMETRY_RATIO < np.array(least)).any() or (own / GEOMETRY_RATIO > most).any():
            theirs = " to ".join(dict.fromkeys(map(format_axes, (least, most))))
            yield f"its {name} is {format_axes(own)} mm, and theirs {theirs}"

    stored = training_range.orientations
    if stored and image.grid.axis_codes not in stored:
        yield (
            f"its axes run to {image.grid.axis_codes}, and theirs to {' or '.join(stored)}, which "
            f"scans are turned to if the model is imported with --orientation {stored[0]}"
        )
    if not training_range.intensity:
        yield from _unlike_modalities(image, modalities, plan)
        return
    channels = zip(plan.preprocessing.channels, training_range.intensity, strict=True)
    for number, (channel, (least_low, most_low, least_high, most_high)) in enumerate(channels):
        # A range that was measured with a CT's padding is compared with it.
        with_padding = least_low <= LOWEST_HU
        found = intensities(image.oriented(AXES).array[number], with_padding=with_padding)
        modality = _modality(modalities, number, channel)
        if modality is None and found.has_air and channel.modality != "ct" and least_low >= 0:
            modality = "ct"
        if modality not in (None, channel.modality):
            yield f"its modality is {modality}, and theirs {channel.modality}"
            continue
        if channel.scaling:
            slack = (most_high - least_low) / 2
            is_usual = least_low - slack <= found.low <= most_low + slack
            is_usual &= least_high - slack <= found.high <= most_high + slack
        else:
            least_span, most_span = least_high - most_low, most_high - least_low
            span = found.high - found.low
            is_usual = least_span / OWN_SCALE_RATIO <= span <= most_span * OWN_SCALE_RATIO
        is_blank = found.low == found.high and most_low < least_high
        if is_blank or not is_usual:
            yield (
                f"its intensities in {channel.name} run from {found.low:.4g} to {found.high:.4g}, "
                f"and theirs from {least_low:.4g} to between {least_high:.4g} and {most_high:.4g}"
            )


def _modality(found: Sequence[Modality | None], number: int, channel: Channel) -> Modality | None:
    """That of the scan's header. A PET fits a window on SUV, whatever its channel was called."""
    modality = found[number] if found else None
    return channel.modality if modality == "pet" and fits_suv(channel) else modality


def _unlike_modalities(
    image: Volume, modalities: Sequence[Modality | None], plan: Plan
) -> Iterator[str]:
    """All that can be said for an imported model, whose training intensities are not known."""
    for number, channel in enumerate(plan.preprocessing.channels):
        modality = _modality(modalities, number, channel)
        in_hounsfield = channel.modality == "ct" and channel.scaling and channel.scaling.low < 0
        if modality not in (None, channel.modality):
            yield f"its modality is {modality}, and theirs {channel.modality}"
        elif in_hounsfield and image.array[number].min() >= 0:
            yield f"its {channel.name} has no negative value, so is not in Hounsfield units"
