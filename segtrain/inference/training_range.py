"""Warnings for a scan whose geometry or intensities are outside the range of the training scans."""

from collections.abc import Iterator, Sequence

import numpy as np

from segtrain.data.case_stats import LOWEST_HU, intensities
from segtrain.data.checks import require_hounsfield_units
from segtrain.data.images import fits_suv
from segtrain.data.preprocessing import Frame
from segtrain.geometry import AXES, Volume
from segtrain.inference.ensemble import WorkingGrid
from segtrain.plan import Modality, Plan, format_axes

GEOMETRY_RATIO = 1.5  # the factor by which spacing and field of view may exceed the training range
SCALE_RATIO = 10  # the same for the intensity range of a channel that is normalised per scan


def range_warnings(
    image: Volume, grids: Sequence[WorkingGrid], modalities: Sequence[Modality | None]
) -> tuple[str, ...]:
    """Return one warning that lists how the scan differs from any model's training scans."""
    unique = dict.fromkeys(
        difference
        for grid in grids
        for plan in grid.plans
        for difference in check_new_scan(image, modalities, plan, grid.frame)
    )
    if not unique:
        return ()
    return (
        f"The scan is unlike the training scans: {'; '.join(unique)}. Check its mask. If it is "
        "from another site, train with such scans as data.unlabelled, and with "
        "`train.augment: robust`.",
    )


def check_new_scan(
    image: Volume, modalities: Sequence[Modality | None], plan: Plan, frame: Frame | None = None
) -> list[str]:
    """Refuse a CT that is not in Hounsfield units, and otherwise list the scan's `differences`."""
    require_hounsfield_units(image.array, plan)
    return list(differences(image, modalities, plan, frame))


def differences(
    image: Volume, modalities: Sequence[Modality | None], plan: Plan, frame: Frame | None = None
) -> Iterator[str]:
    """Describe each way in which the scan differs from the training scans.

    `modalities` holds the modality in each channel's header, and may be empty.
    """
    frame = frame or Frame.of(image, plan.preprocessing)
    training, spacing_mm = plan.training_range, frame.source_spacing_mm
    for name, size_mm, (lowest, highest) in (
        ("spacing", spacing_mm, training.spacing_mm),
        ("field of view", spacing_mm * frame.box_shape, training.extent_mm),
    ):
        if not lowest:
            continue
        is_below = size_mm * GEOMETRY_RATIO < np.array(lowest)
        if is_below.any() or (size_mm / GEOMETRY_RATIO > highest).any():
            usual = " to ".join(dict.fromkeys(map(format_axes, (lowest, highest))))
            yield f"its {name} is {format_axes(size_mm)} mm (training: {usual})"

    orientations = training.orientations
    if orientations and image.grid.axis_codes not in orientations:
        yield (
            f"its orientation is {image.grid.axis_codes} (training: {' or '.join(orientations)}; "
            f"to reorient scans, import the model with --orientation {orientations[0]})"
        )
    for number in range(len(plan.preprocessing.channels)):
        difference = _channel_difference(
            image, number, modalities[number] if modalities else None, plan
        )
        if difference:
            yield difference


def _channel_difference(
    image: Volume, number: int, modality: Modality | None, plan: Plan
) -> str | None:
    channel = plan.preprocessing.channels[number]
    # A channel whose window is in SUV takes PET, whatever modality it was declared as.
    if modality not in (None, channel.modality) and not (modality == "pet" and fits_suv(channel)):
        return f"its modality is {modality} (training: {channel.modality})"
    if not plan.training_range.intensity:  # An imported model's training intensities are unknown.
        in_hounsfield = channel.modality == "ct" and channel.scaling and channel.scaling.low < 0
        if in_hounsfield and image.array[number].min() >= 0:
            return f"its {channel.name} has no negative value, so is not in Hounsfield units"
        return None

    # These are the ranges of the training scans' low and high percentiles.
    min_low, max_low, min_high, max_high = plan.training_range.intensity[number]
    # If they were measured with a CT's padding included, this scan is measured in the same way.
    scan = intensities(image.oriented(AXES).array[number], with_padding=min_low <= LOWEST_HU)
    if modality is None and scan.has_air and channel.modality != "ct" and min_low >= 0:
        return f"its modality is ct (training: {channel.modality})"
    min_span, max_span = min_high - max_low, max_high - min_low
    if channel.scaling:
        margin = max_span / 2
        is_usual = min_low - margin <= scan.low <= max_low + margin
        is_usual &= min_high - margin <= scan.high <= max_high + margin
    else:
        is_usual = min_span / SCALE_RATIO <= scan.high - scan.low <= max_span * SCALE_RATIO
    is_blank = scan.low == scan.high and max_low < min_high
    if is_usual and not is_blank:
        return None
    return (
        f"its intensities in {channel.name} run from {scan.low:.4g} to {scan.high:.4g} "
        f"(training: from {min_low:.4g} to between {min_high:.4g} and {max_high:.4g})"
    )
