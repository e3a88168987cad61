"""Finding outliers: scans with unusual spacing or intensities, and masks of unusual size or place.

The planner leaves outlier scans out of its statistics. They are warnings, unless a CT window cannot
fit them together with the other scans. Outlier masks are only reported by `segtrain check`.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from statistics import median_low

import numpy as np
from numpy.typing import ArrayLike

from segtrain.config import DataConfig
from segtrain.data.case_stats import AIR_BELOW_HU, CONSTANT_IMAGE, CaseStats, Intensities
from segtrain.data.classes import present_classes, regions_of
from segtrain.data.discovery.cases import Dataset
from segtrain.errors import Finding
from segtrain.geometry import Array
from segtrain.plan import LabelSchema, Modality, format_axes

Stated = Sequence[Modality | None]  # by channel, as far as the config or dataset.json says

# Limits on a scan's 0.5th percentile. Fat alone takes a CT below the first. An MR, or a scan that
# has been normalised, is above the second.
SIGNED_BELOW, UNSIGNED_ABOVE = -50, -10
AIR_HU = -1000
CT_RANGE_RATIO = 10  # how far a CT's range of values may be from the median range
# How far a spacing may be from the median, from a scan's finest axis to its coarsest. The last is
# large because slices of 0.5 mm and of 5 mm are both common.
SPACING_RATIOS = (4, 4, 12)
# A header that has lost its spacing gives 1 mm. That is suspected if at most this share of the
# cases have 1 mm, and the median differs from it by more than this ratio.
LOST_SPACING_SHARE, LOST_SPACING_RATIO = 0.1, 2

BLANK = "is blank, or nearly so"
BY_HEADER = "by its header"
LIKE_CT = "reaches down to the Hounsfield value of air, and most others are not negative"
EXCLUDE = "or leave it out with data.exclude."
CT_REMEDY = (
    f"Export all as CT in Hounsfield units, {EXCLUDE} To train on a mixture, set "
    "`data.modality: mr`, which normalises each scan on its own."
)

MIN_MASKS = 8  # A class with fewer masks is not searched for outliers.
# An outlier mask is this many standard deviations from the median. They are estimated from the
# median absolute deviation, which is noisy for few masks, so the limit grows by FEW_MASKS / count.
OUTLIER_STDS, FEW_MASKS = 5.0, 8
MAD_TO_STD = 1.4826
# Smaller differences are never outliers: a ratio of volumes, and a share of the class's width.
MIN_VOLUME_RATIO, MIN_SHIFT = 2.0, 0.5
MAX_OUTLIER_SHARE = 0.2  # If more masks than this differ, they are a second population.
DIRECTIONS = (("left", "right"), ("back", "forward"), ("down", "up"))


@dataclass(frozen=True)
class _Outlier:
    case: int  # its index among the cases
    message: str
    remedy: str
    window_channel: int | None = None  # where one CT window cannot fit both it and the others


def stated_modalities(data: DataConfig, dataset: Dataset) -> Stated:
    """Return each channel's modality from the config, or else from dataset.json, or None."""
    stated = []
    for name, declared in zip_longest(dataset.channels or ["image"], dataset.modalities):
        asked = data.modality_of(name)
        stated.append(declared if asked == "auto" else asked)
    return stated


def without_outliers(case_stats: Sequence[CaseStats], stated: Stated) -> Sequence[CaseStats]:
    """Drop the outlier scans, provided that most cases remain and one of those has a class."""
    outliers = {outlier.case for outlier in _outlier_scans(case_stats, stated)}
    usual = [stats for number, stats in enumerate(case_stats) if number not in outliers]
    return usual if len(usual) > len(outliers) and any(s.regions for s in usual) else case_stats


def check_outliers(
    case_stats: Mapping[str, CaseStats], data: DataConfig, dataset: Dataset
) -> Iterator[Finding]:
    """Report the scans whose spacing or intensities are outliers."""
    cases = list(case_stats)
    z_scored = {n for n, name in enumerate(dataset.normalisations) if name == "zscore"}
    for outlier in _outlier_scans(list(case_stats.values()), stated_modalities(data, dataset)):
        case = cases[outlier.case]
        if BLANK in outlier.message and CONSTANT_IMAGE in case_stats[case].warnings:  # a duplicate
            continue
        is_harmless = outlier.window_channel is None or outlier.window_channel in z_scored
        severity = "warning" if is_harmless else data.doubt
        yield Finding(severity, outlier.message, outlier.remedy, case)


def incompatible_scans(
    scans: Mapping[str, CaseStats], others: Sequence[CaseStats], stated: Stated
) -> Iterator[tuple[str, str]]:
    """Yield each of `scans` that cannot be normalised like the labelled `others`, and why."""
    for channel, reference in enumerate(zip(*(stats.channels for stats in others), strict=False)):
        intensities = [stats.channels[channel] for stats in scans.values()]
        modality = stated[channel] if channel < len(stated) else None
        outliers = _outlier_intensities(intensities, reference, modality)
        labelled = {scan.modality or modality or _by_values(scan) for scan in reference}
        labelled |= {"ct" for scan in reference if scan.has_air}
        for number, (name, scan) in enumerate(zip(scans, intensities, strict=True)):
            problem, breaks_window = outliers.get(number, ("", False))
            if breaks_window or (problem == LIKE_CT and "ct" not in labelled):
                yield name, problem.replace("most others", "most labelled ones")
            elif scan.modality and scan.modality not in labelled:
                kinds = " or ".join(sorted(kind.upper() for kind in labelled))
                problem = (
                    f"is {scan.modality.upper()} {BY_HEADER}, and the labelled ones are {kinds}"
                )
                yield name, f"{problem} by their headers, by data.modality or by their values"


def _by_values(scan: Intensities) -> Modality:
    return "ct" if scan.has_air else "mr"


def _outlier_scans(case_stats: Sequence[CaseStats], stated: Stated) -> Iterator[_Outlier]:
    usual_mm = np.percentile([s.spacing_mm for s in case_stats], 50, axis=0, method="lower")
    for number in _outlier_spacings(case_stats):
        actual, usual = (format_axes(mm[::-1]) for mm in (case_stats[number].spacing_mm, usual_mm))
        message = f"The spacing is {actual} mm, and the median {usual}."
        yield _Outlier(number, message, f"Fix the spacing or its unit in the header, {EXCLUDE}")
    # Another check refuses cases with different numbers of channels.
    by_channel = list(zip(*(stats.channels for stats in case_stats), strict=False))
    for channel, intensities in enumerate(by_channel):
        place = "The image" if len(by_channel) == 1 else f"Channel {channel} of the image"
        modality = stated[channel] if channel < len(stated) else None
        outliers = _outlier_intensities(intensities, intensities, modality)
        for number, (problem, breaks_window) in outliers.items():
            if breaks_window:
                yield _Outlier(number, f"{place} {problem}.", CT_REMEDY, channel)
            else:
                yield _Outlier(number, f"{place} {problem}.", f"Check it, {EXCLUDE}")


def _outlier_intensities(
    candidates: Sequence[Intensities], reference: Sequence[Intensities], stated: Modality | None
) -> dict[int, tuple[str, bool]]:
    """Compare one channel of each candidate with the same channel of the reference scans.

    For the index of each outlier, return the problem and whether it breaks the shared CT window.
    """
    varied = [scan for scan in reference if scan.low < scan.high]
    if len(varied) < len(reference) / 2:  # A sparse channel, such as clicks, is usually blank.
        return {}
    in_headers = Counter(scan.modality for scan in varied if scan.modality)
    modality = in_headers.most_common(1)[0][0] if in_headers else None
    low = median_low(scan.low for scan in varied)
    usual_range = median_low(map(_value_range, varied))
    has_air = 2 * sum(scan.has_air for scan in varied) >= len(varied)
    is_ct = (stated or modality) == "ct" if stated or modality else has_air

    def describe(scan: Intensities) -> tuple[str, bool] | None:
        if scan.low == scan.high:
            return BLANK, False
        if scan.modality and modality and scan.modality != modality:
            kinds = f"{scan.modality.upper()} {BY_HEADER}, and most others {modality.upper()}"
            return f"is {kinds}", is_ct
        if scan.has_air and low > UNSIGNED_ABOVE:
            return LIKE_CT, is_ct
        if not is_ct:  # Other modalities have no common scale.
            return None
        breaks_window = scan.lacks_hounsfield(low, needs_air=low < AIR_BELOW_HU)
        if low < SIGNED_BELOW and scan.low > UNSIGNED_ABOVE:
            problem = "has hardly a negative value, and most others are in Hounsfield units"
            return problem, breaks_window
        if not usual_range / CT_RANGE_RATIO <= _value_range(scan) <= usual_range * CT_RANGE_RATIO:
            problem = f"differs from most others in its range of values by over {CT_RANGE_RATIO}x"
            return problem, breaks_window or _value_range(scan) > usual_range
        return ("is not in Hounsfield units, as most others are", True) if breaks_window else None

    return {number: outlier for number, outlier in enumerate(map(describe, candidates)) if outlier}


def _value_range(scan: Intensities) -> float:
    """Return the width of a scan's range, ignoring padding below air, which varies by scanner."""
    return scan.high - (max(scan.low, AIR_HU) if scan.has_air and scan.high > AIR_HU else scan.low)


def _outlier_spacings(case_stats: Sequence[CaseStats]) -> list[int]:
    """Return the indices of the cases whose spacing is far from the median."""
    spacings_mm = np.sort([stats.spacing_mm for stats in case_stats], axis=1)
    usual_mm = np.percentile(spacings_mm, 50, axis=0, method="lower")
    is_outlier = _exceeds_ratio(spacings_mm, usual_mm, SPACING_RATIOS)
    is_one = (spacings_mm == 1).all(axis=1)
    if is_one.sum() <= max(1, LOST_SPACING_SHARE * len(case_stats)):
        is_outlier |= is_one & _exceeds_ratio(spacings_mm, usual_mm, LOST_SPACING_RATIO)
    return [int(number) for number in np.flatnonzero(is_outlier)]


def _exceeds_ratio(rows: Array, usual: Array, ratios: ArrayLike) -> Array:
    return np.asarray(((rows > usual * ratios) | (rows * ratios < usual)).any(axis=1))


@dataclass(frozen=True)
class _Masks:
    """Measurements by (case, class). They are NaN where a class is absent or not annotated."""

    volumes_ml: Array
    centres_mm: Array  # with a last axis of LR, AP and SI


def check_outlier_masks(
    case_stats: Mapping[str, CaseStats], labelling: LabelSchema
) -> Iterator[Finding]:
    """Report masks whose volume or position is far from that of the others of their class."""
    cases = list(case_stats)
    masks = _measure_masks(case_stats, labelling)
    middles_mm = np.array([stats.centre_mm for stats in case_stats.values()])
    by_row = defaultdict(list)
    for number, name in enumerate(labelling.names):
        by_position = _outlier_positions(masks, number, middles_mm)
        for row, problem in (*_outlier_volumes(masks, number), *by_position):
            by_row[row].append(f"{name} {problem}")
    for row, problems in sorted(by_row.items()):
        message = f"The mask is an outlier: {'; '.join(problems)}."
        yield Finding("warning", message, "Check the annotation.", cases[row])


def _measure_masks(case_stats: Mapping[str, CaseStats], labelling: LabelSchema) -> _Masks:
    shape = (len(case_stats), len(labelling.classes))
    masks = _Masks(np.full(shape, np.nan), np.full((*shape, 3), np.nan))
    for row, stats in enumerate(case_stats.values()):
        for number in present_classes(stats, labelling):
            regions = regions_of(stats, labelling.classes[number].sources)
            voxels = [region.voxels for region in regions]
            masks.volumes_ml[row, number] = sum(voxels) * stats.grid.voxel_ml
            masks.centres_mm[row, number] = np.average([r.centre_mm for r in regions], 0, voxels)
    return masks


def _outlier_volumes(masks: _Masks, number: int) -> Iterator[tuple[int, str]]:
    volumes_ml = masks.volumes_ml[:, number]
    offsets = _outlying_offsets(np.log(volumes_ml[:, None]), np.log(MIN_VOLUME_RATIO))[:, 0]
    for row in np.flatnonzero(np.nan_to_num(offsets)).tolist():
        yield row, f"has {volumes_ml[row]:.3g} ml, and the median {np.nanmedian(volumes_ml):.3g}"


def _outlier_positions(masks: _Masks, number: int, middles_mm: Array) -> Iterator[tuple[int, str]]:
    """Yield the index of each case in which class `number` is displaced, and a description.

    The position relative to the scan's centre reveals a whole mask that has moved. The position
    relative to the other classes reveals one class that has moved, whatever the field of view.
    """
    if np.isfinite(masks.volumes_ml[:, number]).sum() < MIN_MASKS:
        return
    centres_mm = masks.centres_mm[:, number]
    min_shift_mm = MIN_SHIFT * 10 * np.cbrt(np.nanmedian(masks.volumes_ml[:, number]))
    in_scan = _outlying_offsets(centres_mm - middles_mm, min_shift_mm)
    others = np.delete(masks.centres_mm, number, axis=1).swapaxes(0, 1)
    to_others = np.array([_outlying_offsets(centres_mm - other, min_shift_mm) for other in others])
    to_others = to_others.reshape(others.shape)
    # Most other classes must agree on the direction. Otherwise a class that lies between two
    # swapped classes would be reported too.
    votes = np.maximum((to_others > 0).sum(0), (to_others < 0).sum(0))
    is_out_of_place = (2 * votes > np.isfinite(to_others).sum(0)).any(-1)
    for row in np.flatnonzero(is_out_of_place).tolist():
        shift_mm = np.nanmedian(to_others[:, row], axis=0)
        yield row, f"lies {_describe_shift(shift_mm)} than is usual beside the other classes"
    for row in np.flatnonzero(np.nan_to_num(in_scan).any(-1) & ~is_out_of_place).tolist():
        yield row, f"lies {_describe_shift(in_scan[row])} than is usual in the scan"


def _outlying_offsets(values: Array, min_offset: float) -> Array:
    """Return each (case, axis) value's offset from the median if it is an outlier, and else 0.

    The result is NaN where a value is missing, or everywhere if there are too few values.
    """
    is_present = np.isfinite(values[:, 0])
    count = is_present.sum()
    if count < MIN_MASKS:
        return np.full_like(values, np.nan)
    offsets = values - np.median(values[is_present], axis=0)
    std = MAD_TO_STD * np.median(np.abs(offsets[is_present]), axis=0)
    is_far = np.abs(offsets) > np.maximum(min_offset, OUTLIER_STDS * (1 + FEW_MASKS / count) * std)
    return np.asarray(offsets * (is_far & (is_far.sum(0) <= MAX_OUTLIER_SHARE * count)))


def _describe_shift(shift_mm: Array) -> str:
    axis = int(np.abs(shift_mm).argmax())
    return f"{abs(shift_mm[axis]):.0f} mm further {DIRECTIONS[axis][int(shift_mm[axis] > 0)]}"
