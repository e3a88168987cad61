"""Which separate pieces of a class were found. docs/metrics.md states the rule and its sources."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from segtrain.geometry import Grid
from segtrain.metrics.masks import BoxedMask, Integers, VoxelRuns

LEAST_IOU = 0.1
# A lesion's size is the diameter of a ball of its volume. Each range runs up to the next.
SIZES_FROM_MM = (0, 5, 10, 20)
NONE_BY_SIZE = (0,) * len(SIZES_FROM_MM)
# A component under both limits is loose voxels of the largest one, and no sign of a second lesion.
LOOSE_SHARE, LOOSE_VOXELS = 0.05, 100


@dataclass(frozen=True)
class Lesions:
    """The lesions of one class, in one case or added up over many."""

    found_by_size: tuple[int, ...] = NONE_BY_SIZE
    missed_by_size: tuple[int, ...] = NONE_BY_SIZE
    spurious: int = 0
    loose: int = 0  # of those in the reference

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
    """Pair predicted and true lesions one to one, best overlap first, down to `LEAST_IOU`."""
    from scipy.sparse import coo_array

    ours, theirs = VoxelRuns.of(predicted, grid), VoxelRuns.of(truth, grid)
    our_pieces, their_pieces = ours.pieces(), theirs.pieces()
    our_voxels = np.bincount(our_pieces, ours.lengths)
    their_voxels = np.bincount(their_pieces, theirs.lengths)

    our_runs, their_runs, voxels = ours.overlaps(theirs)
    pairs = our_pieces[our_runs], their_pieces[their_runs]
    shared = coo_array((voxels, pairs), (len(our_voxels), len(their_voxels)))
    shared.sum_duplicates()
    iou = shared.data / (our_voxels[shared.row] + their_voxels[shared.col] - shared.data)
    is_found = np.zeros(len(their_voxels), bool)
    is_found[_matched(shared.row, shared.col, iou)] = True

    diameters_mm = np.cbrt(6 / math.pi * 1000 * grid.voxel_ml * their_voxels)
    loose_below = min(LOOSE_VOXELS, LOOSE_SHARE * their_voxels.max(initial=0))
    return Lesions(
        _count_by_size(diameters_mm[is_found]),
        _count_by_size(diameters_mm[~is_found]),
        spurious=len(our_voxels) - int(is_found.sum()),
        loose=int(np.count_nonzero(their_voxels < loose_below)),
    )


def _matched(predicted: Integers, true: Integers, iou: NDArray[np.float64]) -> list[int]:
    """The true lesions that get a partner, given each pair that overlaps."""
    best_first = np.argsort(-iou, kind="stable")[: np.count_nonzero(iou >= LEAST_IOU)]
    taken, found = set(), set()
    for ours, theirs in zip(predicted[best_first].tolist(), true[best_first].tolist(), strict=True):
        if ours not in taken and theirs not in found:
            taken.add(ours)
            found.add(theirs)
    return list(found)


def _count_by_size(diameters_mm: NDArray[np.float64]) -> tuple[int, ...]:
    return tuple(np.histogram(diameters_mm, [*SIZES_FROM_MM, np.inf])[0].tolist())
