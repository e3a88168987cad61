"""Lesion detection: matching the connected components of a prediction and of its reference.

docs/reference/metrics.md states the rule and its sources.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from segtrain.geometry import Grid
from segtrain.metrics.masks import BoxedMask, Floats, Integers, VoxelRuns

MIN_IOU = 0.1
# A lesion's size is the diameter of a sphere of the same volume. These are the bins' lower edges.
SIZES_FROM_MM = (0, 5, 10, 20)
NONE_BY_SIZE = (0,) * len(SIZES_FROM_MM)
# A component below both limits is taken for a detached fragment of the largest one, so it does not
# show that the class is multifocal.
FRAGMENT_FRACTION = 0.05
FRAGMENT_VOXELS = 100


@dataclass(frozen=True)
class Lesions:
    """The lesion counts of one class, in one case or summed over many."""

    found_by_size: tuple[int, ...] = NONE_BY_SIZE
    missed_by_size: tuple[int, ...] = NONE_BY_SIZE
    spurious: int = 0
    loose: int = 0  # how many of the reference's components are only fragments

    @property
    def found(self) -> int:
        return sum(self.found_by_size)

    @property
    def missed(self) -> int:
        return sum(self.missed_by_size)

    @property
    def f1(self) -> float | None:
        total = 2 * self.found + self.missed + self.spurious
        return 2 * self.found / total if total else None

    @property
    def in_reference(self) -> int:
        return self.found + self.missed

    def __add__(self, other: "Lesions") -> "Lesions":
        return Lesions(
            tuple(map(sum, zip(self.found_by_size, other.found_by_size, strict=True))),
            tuple(map(sum, zip(self.missed_by_size, other.missed_by_size, strict=True))),
            self.spurious + other.spurious,
            self.loose + other.loose,
        )

    def to_json(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("found", "missed", "spurious", "f1")}

    def by_size(self) -> list[dict[str, Any]]:
        limits = (*SIZES_FROM_MM[1:], None)
        rows = zip(SIZES_FROM_MM, limits, self.found_by_size, self.missed_by_size, strict=True)
        return [
            {
                "diameter_mm": [low, high],
                "found": found,
                "missed": missed,
                "sensitivity": found / (found + missed) if found + missed else None,
            }
            for low, high, found, missed in rows
        ]


def match_lesions(predicted: BoxedMask | None, truth: BoxedMask | None, grid: Grid) -> Lesions:
    """Match predicted and reference lesions one to one, highest IoU first, down to `MIN_IOU`."""
    from scipy.sparse import coo_array

    predicted_runs, true_runs = VoxelRuns.of(predicted, grid), VoxelRuns.of(truth, grid)
    predicted_lesions, true_lesions = predicted_runs.components(), true_runs.components()
    predicted_voxels = np.bincount(predicted_lesions, predicted_runs.lengths)
    true_voxels = np.bincount(true_lesions, true_runs.lengths)

    predicted_indices, true_indices, voxels = predicted_runs.overlaps(true_runs)
    pairs = predicted_lesions[predicted_indices], true_lesions[true_indices]
    shared = coo_array((voxels, pairs), (len(predicted_voxels), len(true_voxels)))
    shared.sum_duplicates()
    iou = shared.data / (predicted_voxels[shared.row] + true_voxels[shared.col] - shared.data)
    is_found = np.zeros(len(true_voxels), bool)
    is_found[_match_greedily(shared.row, shared.col, iou)] = True

    diameters_mm = np.cbrt(6 / math.pi * 1000 * grid.voxel_ml * true_voxels)
    fragment_limit = min(FRAGMENT_VOXELS, FRAGMENT_FRACTION * true_voxels.max(initial=0))
    return Lesions(
        _count_by_size(diameters_mm[is_found]),
        _count_by_size(diameters_mm[~is_found]),
        spurious=len(predicted_voxels) - int(is_found.sum()),
        loose=int(np.count_nonzero(true_voxels < fragment_limit)),
    )


def _match_greedily(predicted: Integers, true: Integers, iou: Floats) -> list[int]:
    """Return the reference lesions that get a match. The arrays list every overlapping pair."""
    best_first = np.argsort(-iou, kind="stable")[: np.count_nonzero(iou >= MIN_IOU)]
    pairs = zip(predicted[best_first].tolist(), true[best_first].tolist(), strict=True)
    taken, found = set(), set()
    for predicted_lesion, true_lesion in pairs:
        if predicted_lesion not in taken and true_lesion not in found:
            taken.add(predicted_lesion)
            found.add(true_lesion)
    return list(found)


def _count_by_size(diameters_mm: Floats) -> tuple[int, ...]:
    return tuple(np.histogram(diameters_mm, [*SIZES_FROM_MM, np.inf])[0].tolist())
