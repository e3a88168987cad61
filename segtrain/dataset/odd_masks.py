"""Masks whose volume or position stands far apart from the others of their class.

A position is taken from the middle of the scan, which shows a whole mask that has moved, and from
each other class, which shows one that has moved alone, however the scans were framed.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from segtrain.dataset.case_stats import CaseStats
from segtrain.dataset.classes import present_classes, regions_of
from segtrain.errors import Finding
from segtrain.geometry import Array
from segtrain.plan import Labelling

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
class _Masks:
    """By case and class, NaN where it is absent or was not drawn."""

    volumes_ml: Array
    centres_mm: Array  # with a last axis of LR, AP and SI


def check_odd_masks(case_stats: Mapping[str, CaseStats], labelling: Labelling) -> Iterator[Finding]:
    cases, masks = list(case_stats), _measure(case_stats, labelling)
    middles_mm = np.array([stats.centre_mm for stats in case_stats.values()])
    found = defaultdict(list)
    for number, name in enumerate(labelling.names):
        for row, how in (*_odd_volumes(masks, number), *_odd_places(masks, number, middles_mm)):
            found[row].append(f"{name} {how}")
    for row, oddities in sorted(found.items()):
        message = f"The mask stands apart: {'; '.join(oddities)}."
        yield Finding("warning", message, "See that it is drawn right.", cases[row])


def _measure(case_stats: Mapping[str, CaseStats], labelling: Labelling) -> _Masks:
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
