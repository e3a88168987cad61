"""How well a mask fits a predicted one: as it is, flipped or shifted. Axes are LR, AP and SI."""

from functools import cached_property

import numpy as np

from segtrain.evaluation.voxel_runs import PADDING, Integers, VoxelRuns
from segtrain.geometry import Array

STEPS_VOXELS = (4, 2, 1)
NEIGHBOURS = np.vstack([np.eye(3, dtype=np.intp), -np.eye(3, dtype=np.intp)])


class Mask:
    """One class of a reference, whose runs are quick to move."""

    def __init__(self, runs: VoxelRuns) -> None:
        self.runs, self.voxels = runs, int(runs.lengths.sum())
        self._sizes = np.subtract(runs.shape[::-1], PADDING)
        self._firsts = np.array(np.unravel_index(runs.starts, runs.shape)[::-1])

    def flipped(self, axis: int) -> VoxelRuns:
        """About the middle of the scan."""
        firsts = self._firsts.copy()
        firsts[axis] = self._sizes[axis] - firsts[axis] - (self.runs.lengths if axis == 0 else 1)
        runs = self._placed(firsts)
        return runs[np.argsort(runs.starts)]

    def shifted(self, voxels: Integers) -> VoxelRuns:
        return self._placed(self._firsts + voxels[:, None])

    def _placed(self, firsts: Integers) -> VoxelRuns:
        """The runs with these first voxels, less what lies outside the scan."""
        (columns, rows, planes), (width, height, depth) = firsts, self._sizes
        left, right = np.maximum(columns, 0), np.minimum(columns + self.runs.lengths, width)
        is_in = (left < right) & (rows >= 0) & (rows < height) & (planes >= 0) & (planes < depth)
        origins = (planes * self.runs.shape[1] + rows) * self.runs.shape[2]
        return VoxelRuns(origins + left, origins + right, self.runs.shape)[is_in]


class Predicted:
    """One class of a prediction. Only the pieces that a mask touches count against that mask.

    A weak model strews pieces over the scan, and they say nothing of an outline elsewhere.
    """

    def __init__(self, runs: VoxelRuns) -> None:
        self.runs, self._pieces = runs, runs.pieces()
        self._piece_voxels = np.bincount(self._pieces, runs.lengths)

    @cached_property
    def largest(self) -> VoxelRuns:
        if not len(self._pieces):
            return self.runs
        return self.runs[self._pieces == self._piece_voxels.argmax()]

    def touching(self, mask: VoxelRuns) -> VoxelRuns:
        ours, _, _ = self.runs.overlaps(mask)
        return self.runs[np.isin(self._pieces, self._pieces[ours])]

    def shared_voxels(self, mask: VoxelRuns) -> int:
        return int(self.runs.overlaps(mask)[2].sum())

    def dice(self, mask: VoxelRuns, voxels: int) -> float:
        """`voxels` is the mask's size, with any part that was moved out of the scan."""
        ours, _, shared = self.runs.overlaps(mask)
        touched = self._piece_voxels[np.unique(self._pieces[ours])].sum()
        return float(2 * shared.sum() / max(voxels + touched, 1))

    def best_shift(self, mask: Mask) -> Integers:
        """What moves the mask onto the prediction, sought from where it is and from the centre."""
        starts = [np.zeros(3, np.intp)]
        if len(self._pieces):
            starts.append(np.rint(_centre(self.largest) - _centre(mask.runs)).astype(np.intp))
        ends = [self._climb(mask, start) for start in starts]
        return max(ends, key=lambda shift: self.dice(mask.shifted(shift), mask.voxels))

    def _climb(self, mask: Mask, shift: Integers) -> Integers:
        best = self.shared_voxels(mask.shifted(shift))
        for step in STEPS_VOXELS:
            while True:
                tried = shift + step * NEIGHBOURS
                shared = [self.shared_voxels(mask.shifted(each)) for each in tried]
                if max(shared) <= best:
                    break
                best, shift = max(shared), tried[np.argmax(shared)]
        return shift


def _centre(runs: VoxelRuns) -> Array:
    return np.array([np.average(np.arange(len(areas)), weights=areas) for areas in runs.areas()])
