"""The voxel through which a case is best shown."""

import math

import numpy as np
from numpy.typing import NDArray

from segtrain.geometry import Array
from segtrain.labels import LabelMap, count_codes, look_up

SAMPLES_AN_AXIS = 64
# A wrong voxel counts for this many right ones, so a poor case shows its largest error and a good
# one shows its anatomy.
ERROR_WEIGHT = 3


def focus(truth: LabelMap | None, predicted: LabelMap | None) -> tuple[int, ...] | None:
    """A labelled voxel whose three planes show much. The masks are in RAS order."""
    first, second = truth or predicted, predicted or truth
    if first is None or second is None:
        return None
    positions = _occupied_positions({first, second})
    if not positions[0].size:
        return None
    sample = np.ix_(*positions)
    weights = _weights(first, second, first.codes[sample], second.codes[sample])
    k = weights.sum(axis=(0, 1)).argmax()
    shown = np.outer(weights.sum(axis=(1, 2)), weights.sum(axis=(0, 2)))
    i, j = np.unravel_index((shown * (weights[..., k] > 0)).argmax(), shown.shape)
    return int(positions[0][i]), int(positions[1][j]), int(positions[2][k])


def _occupied_positions(masks: set[LabelMap]) -> list[NDArray[np.intp]]:
    """For each axis, a sample of the positions at which some voxel has a class."""
    profiles = []
    for mask in masks:
        has_class = np.asarray(mask.members.any(axis=1))
        labelled = mask.codes if has_class[1:].all() else look_up(has_class, mask.codes)
        # Reducing a flipped axis is many times slower, so the flips are undone meanwhile.
        flipped = tuple(axis for axis in range(3) if labelled.strides[axis] < 0)
        stored = np.flip(labelled, flipped)
        plane = stored.max(axis=2)
        own = [plane.max(axis=1), plane.max(axis=0), stored.max(axis=(0, 1))]
        profiles.append([line[::-1] if a in flipped else line for a, line in enumerate(own)])
    occupied = [np.flatnonzero(np.any(lines, axis=0)) for lines in zip(*profiles, strict=True)]
    return [at[:: math.ceil(at.size / SAMPLES_AN_AXIS) or 1] for at in occupied]


def _weights(first: LabelMap, second: LabelMap, first_codes: Array, second_codes: Array) -> Array:
    """How much each voxel is worth showing. Those of small classes are worth more."""
    sizes = sum(
        count_codes(codes, len(mask.members)) @ mask.members
        for mask, codes in ((first, first_codes), (second, second_codes))
    )
    worth = 1 / np.sqrt(np.maximum(sizes, 1))
    right = (first.members * worth) @ second.members.T
    only_first = (first.members * worth) @ ~second.members.T
    only_second = (~first.members * worth) @ second.members.T
    by_pair = right + ERROR_WEIGHT * (only_first + only_second)
    if first.ignored is not None:
        by_pair[first.ignored] = 0
    return np.asarray(by_pair[first_codes, second_codes])
