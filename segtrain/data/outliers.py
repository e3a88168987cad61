"""Outliers: `check` names them and the planner leaves them out. A CT's window refuses some.

Masks whose volume or position stands far apart from the others of their class.

A position is taken from the middle of the scan, which shows a whole mask that has moved, and from
each other class, which shows one that has moved alone, however the scans were framed.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from statistics import median_low

import numpy as np
from numpy.typing import ArrayLike

from segtrain.config import DataConfig
from segtrain.data.case_stats import AIR_BELOW_HU, CONSTANT, CaseStats, Intensities
from segtrain.data.classes import present_classes, regions_of
from segtrain.data.discovery.cases import Dataset
from segtrain.errors import Finding
from segtrain.geometry import Array
from segtrain.plan import LabelSchema, Modality, format_axes

# Fat alone takes a CT below the first. An MR, or a scan that was normalised, is above the second.
SIGNED_BELOW, UNSIGNED_ABOVE = -50, -10
AIR_HU = -1000
CT_RANGE_RATIO = 10
# From a scan's finest axis to its coarsest. Slices of 0.5 and of 5 mm are both ordinary.
SPACING_RATIOS = (4, 4, 12)
# A header that has lost its spacing gives 1 mm. It is suspected in so few cases, so far off.
LOST_SPACING_SHARE, LOST_SPACING_RATIO = 0.1, 2
BLANK = "is blank, or nearly so"
BY_HEADER = "by its header"
LIKE_CT = "reaches down to the Hounsfield value of air, and most others are not negative"
EXCLUDE = "or leave it out with data.exclude."
FOR_CT = (
    f"Export all as CT in Hounsfield units, {EXCLUDE} To train on a mixture, set "
    "`data.modality: mr`, which normalises each scan on its own."
)

Stated = Sequence[Modality | None]  # by channel, as far as the config or dataset.json says

MIN_MASKS = 8
# Far apart is this many standard deviations, estimated from the median absolute deviation. That is
# rough among few masks, so the limit is raised by `FEW_MASKS` / their number.
DEVIATIONS, FEW_MASKS = 5.0, 8
MAD_TO_DEVIATION = 1.4826
# However alike the rest are, less is not far: a ratio, and a share of the class's width.
LEAST_VOLUME_RATIO, LEAST_SHIFT = 2.0, 0.5
LARGEST_SHARE = 0.2  # More masks than this are a kind of scan of their own.
DIRECTIONS = (("left", "right"), ("back", "forward"), ("down", "up"))


@dataclass(frozen=True)
class _Oddity:
    case: int  # its position
    message: str
    remedy: str
    misfit_channel: int | None = None  # one in which no window holds it and the other cases


def stated_modalities(data: DataConfig, dataset: Dataset) -> Stated:
    stated = []
    for name, declared in zip_longest(dataset.channels or ["image"], dataset.modalities):
        asked = (
            data.modality.get(name, "auto") if isinstance(data.modality, dict) else data.modality
        )
        stated.append(declared if asked == "auto" else asked)
    return stated


def usual_cases(case_stats: Sequence[CaseStats], stated: Stated) -> Sequence[CaseStats]:
    """Those that do not stand apart, if they are most of the cases and any of them has a class."""
    odd = {oddity.case for oddity in _oddities(case_stats, stated)}
    usual = [stats for number, stats in enumerate(case_stats) if number not in odd]
    return usual if len(usual) > len(odd) and any(s.regions for s in usual) else case_stats


def check_outliers(
    case_stats: Mapping[str, CaseStats], data: DataConfig, dataset: Dataset
) -> Iterator[Finding]:
    cases = list(case_stats)
    by_scan = {n for n, name in enumerate(dataset.normalisations) if name == "zscore"}
    for oddity in _oddities(list(case_stats.values()), stated_modalities(data, dataset)):
        case = cases[oddity.case]
        if BLANK in oddity.message and CONSTANT in case_stats[case].warnings:  # Said already.
            continue
        is_harmless = oddity.misfit_channel is None or oddity.misfit_channel in by_scan
        yield Finding("warning" if is_harmless else data.doubt, oddity.message, oddity.remedy, case)


def misfits(
    scans: Mapping[str, CaseStats], others: Sequence[CaseStats], stated: Stated
) -> Iterator[tuple[str, str]]:
    """The scans of another modality than the `others`, or that their CT window misfits, and how."""
    for channel, theirs in enumerate(zip(*(stats.channels for stats in others), strict=False)):
        found = [stats.channels[channel] for stats in scans.values()]
        modality = stated[channel] if channel < len(stated) else None
        for number, (how, is_misfit) in _odd_intensities(found, theirs, modality).items():
            if is_misfit or BY_HEADER in how or (how == LIKE_CT and modality is None):
                yield list(scans)[number], how.replace("most others", "most labelled ones")


def _oddities(case_stats: Sequence[CaseStats], stated: Stated) -> Iterator[_Oddity]:
    usual_mm = np.percentile([s.spacing_mm for s in case_stats], 50, axis=0, method="lower")
    for number in _odd_spacings(case_stats):
        own, usual = (format_axes(mm[::-1]) for mm in (case_stats[number].spacing_mm, usual_mm))
        message = f"The spacing is {own} mm, and the median {usual}."
        yield _Oddity(number, message, f"Mend its header and its unit, {EXCLUDE}")
    # Cases with unlike numbers of channels are refused by another check.
    by_channel = list(zip(*(stats.channels for stats in case_stats), strict=False))
    for channel, found in enumerate(by_channel):
        place = "The image" if len(by_channel) == 1 else f"Channel {channel} of the image"
        modality = stated[channel] if channel < len(stated) else None
        for number, (how, is_misfit) in _odd_intensities(found, found, modality).items():
            if is_misfit:
                yield _Oddity(number, f"{place} {how}.", FOR_CT, channel)
            else:
                yield _Oddity(number, f"{place} {how}.", f"Check it, {EXCLUDE}")


def _odd_intensities(
    found: Sequence[Intensities], others: Sequence[Intensities], stated: Modality | None
) -> dict[int, tuple[str, bool]]:
    """The cases of another kind, by position: how, and whether the others' CT window misfits."""
    varied = [own for own in others if own.low < own.high]
    if len(varied) < len(others) / 2:  # A channel of sparse marks is blank by nature.
        return {}
    in_files = Counter(own.modality for own in varied if own.modality)
    modality = in_files.most_common(1)[0][0] if in_files else None
    low, span = median_low(own.low for own in varied), median_low(map(_span, varied))
    has_air = 2 * sum(own.has_air for own in varied) >= len(varied)
    is_ct = (stated or modality) == "ct" if stated or modality else has_air

    def oddity(own: Intensities) -> tuple[str, bool] | None:
        if own.low == own.high:
            return BLANK, False
        if own.modality and modality and own.modality != modality:
            kinds = f"{own.modality.upper()} {BY_HEADER}, and most others {modality.upper()}"
            return f"is {kinds}", is_ct
        if own.has_air and low > UNSIGNED_ABOVE:
            return LIKE_CT, is_ct
        if not is_ct:  # Other modalities have no common scale.
            return None
        is_misfit = own.lacks_hounsfield(low, needs_air=low < AIR_BELOW_HU)
        if low < SIGNED_BELOW and own.low > UNSIGNED_ABOVE:
            return "has hardly a negative value, and most others are in Hounsfield units", is_misfit
        if not span / CT_RANGE_RATIO <= _span(own) <= span * CT_RANGE_RATIO:
            how = f"differs from most others over {CT_RANGE_RATIO} times in its range of values"
            return how, is_misfit or _span(own) > span
        return ("is not in Hounsfield units, as most others are", True) if is_misfit else None

    return {number: odd for number, odd in enumerate(map(oddity, found)) if odd}


def _span(own: Intensities) -> float:
    """Scanners pad with different values below air."""
    return own.high - (max(own.low, AIR_HU) if own.has_air and own.high > AIR_HU else own.low)


def _odd_spacings(case_stats: Sequence[CaseStats]) -> list[int]:
    """The positions of the cases whose voxels are of another size altogether."""
    spacings_mm = np.sort([stats.spacing_mm for stats in case_stats], axis=1)
    usual_mm = np.percentile(spacings_mm, 50, axis=0, method="lower")
    is_odd = _is_apart(spacings_mm, usual_mm, SPACING_RATIOS)
    is_one = (spacings_mm == 1).all(axis=1)
    if is_one.sum() <= max(1, LOST_SPACING_SHARE * len(case_stats)):
        is_odd |= is_one & _is_apart(spacings_mm, usual_mm, LOST_SPACING_RATIO)
    return [int(number) for number in np.flatnonzero(is_odd)]


def _is_apart(rows: Array, usual: Array, ratios: ArrayLike) -> Array:
    return np.asarray(((rows > usual * ratios) | (rows * ratios < usual)).any(axis=1))


@dataclass(frozen=True)
class _Masks:
    """By case and class, NaN where it is absent or was not drawn."""

    volumes_ml: Array
    centres_mm: Array  # with a last axis of LR, AP and SI


def check_outlier_masks(
    case_stats: Mapping[str, CaseStats], labelling: LabelSchema
) -> Iterator[Finding]:
    cases, masks = list(case_stats), _measure(case_stats, labelling)
    middles_mm = np.array([stats.centre_mm for stats in case_stats.values()])
    found = defaultdict(list)
    for number, name in enumerate(labelling.names):
        for row, how in (*_odd_volumes(masks, number), *_odd_places(masks, number, middles_mm)):
            found[row].append(f"{name} {how}")
    for row, oddities in sorted(found.items()):
        message = f"The mask stands apart: {'; '.join(oddities)}."
        yield Finding("warning", message, "See that it is drawn right.", cases[row])


def _measure(case_stats: Mapping[str, CaseStats], labelling: LabelSchema) -> _Masks:
    shape = (len(case_stats), len(labelling.classes))
    masks = _Masks(np.full(shape, np.nan), np.full((*shape, 3), np.nan))
    for row, stats in enumerate(case_stats.values()):
        for number in present_classes(stats, labelling):
            regions = regions_of(stats, labelling.classes[number].sources)
            voxels = [region.voxels for region in regions]
            masks.volumes_ml[row, number] = sum(voxels) * stats.grid.voxel_ml
            masks.centres_mm[row, number] = np.average([r.centre_mm for r in regions], 0, voxels)
    return masks


def _odd_volumes(masks: _Masks, number: int) -> Iterator[tuple[int, str]]:
    volumes_ml = masks.volumes_ml[:, number]
    departures = _departures(np.log(volumes_ml[:, None]), np.log(LEAST_VOLUME_RATIO))[:, 0]
    for row in np.flatnonzero(np.nan_to_num(departures)).tolist():
        yield row, f"has {volumes_ml[row]:.3g} ml, and the median {np.nanmedian(volumes_ml):.3g}"


def _odd_places(masks: _Masks, number: int, middles_mm: Array) -> Iterator[tuple[int, str]]:
    if np.isfinite(masks.volumes_ml[:, number]).sum() < MIN_MASKS:
        return
    own_mm = masks.centres_mm[:, number]
    least_mm = LEAST_SHIFT * 10 * np.cbrt(np.nanmedian(masks.volumes_ml[:, number]))
    in_scan = _departures(own_mm - middles_mm, least_mm)
    others = np.delete(masks.centres_mm, number, axis=1).swapaxes(0, 1)
    among = np.array([_departures(own_mm - other, least_mm) for other in others])
    among = among.reshape(others.shape)
    # Most must show the same way, or a class between two that were swapped would be named too.
    votes = np.maximum((among > 0).sum(0), (among < 0).sum(0))
    is_out_of_place = (2 * votes > np.isfinite(among).sum(0)).any(-1)
    for row in np.flatnonzero(is_out_of_place).tolist():
        shift_mm = np.nanmedian(among[:, row], axis=0)
        yield row, f"lies {_shift(shift_mm)} than is usual beside the other classes"
    for row in np.flatnonzero(np.nan_to_num(in_scan).any(-1) & ~is_out_of_place).tolist():
        yield row, f"lies {_shift(in_scan[row])} than is usual in the scan"


def _departures(values: Array, least: float) -> Array:
    """How far each value (case, axis) is from its median, if that is far, and otherwise 0.

    NaN where there is no value, or too few to tell.
    """
    is_there = np.isfinite(values[:, 0])
    if (count := is_there.sum()) < MIN_MASKS:
        return np.full_like(values, np.nan)
    departures = values - np.median(values[is_there], axis=0)
    deviation = MAD_TO_DEVIATION * np.median(np.abs(departures[is_there]), axis=0)
    is_far = np.abs(departures) > np.maximum(
        least, DEVIATIONS * (1 + FEW_MASKS / count) * deviation
    )
    return np.asarray(departures * (is_far & (is_far.sum(0) <= LARGEST_SHARE * count)))


def _shift(shift_mm: Array) -> str:
    axis = int(np.abs(shift_mm).argmax())
    return f"{abs(shift_mm[axis]):.0f} mm further {DIRECTIONS[axis][int(shift_mm[axis] > 0)]}"
