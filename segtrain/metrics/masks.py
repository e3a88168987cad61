"""One class of a label map, cut down to its bounding box.

A mask as runs of voxels, on which connected pieces and their overlaps cost little to find.

Labelling voxels takes four bytes and a search for each voxel of a box, and one stray speck
stretches that box across the scan. Runs cost only as much as the mask has surface.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from segtrain.geometry import Grid, Orientation
from segtrain.labels import Box, LabelMap, code_boxes, enclosing, look_up, memory_order

Integers = NDArray[np.intp]

# From a row to the neighbouring rows that come after it, in (planes, rows).
LATER_ROWS = ((0, 1), (1, -1), (1, 0), (1, 1))
# Empty voxels after each axis, so that no run's neighbourhood wraps round to another's.
PADDING = 2


@dataclass(frozen=True, eq=False)
class BoxedMask:
    """A mask that is false everywhere outside `box`, and stored only inside it."""

    box: Box
    inside: NDArray[np.bool_]

    def indices(self) -> NDArray[np.intp]:
        """The true voxels (n, 3), on the whole grid."""
        order = memory_order(self.inside)
        stored = self.inside.transpose(order)
        indices = np.column_stack(np.unravel_index(np.flatnonzero(stored), stored.shape))
        return np.asarray(indices[:, np.argsort(order)] + [side.start for side in self.box])

    def surface(self, grid_shape: Sequence[int]) -> "BoxedMask":
        """The voxels with a face towards the outside. In a flat scan, that is the outline."""
        axes = [axis for axis, size in enumerate(grid_shape) if size > 1]
        interior = self.inside.copy(order="K")
        for axis in axes:
            along, inside = interior.swapaxes(0, axis), self.inside.swapaxes(0, axis)
            along[1:-1] &= inside[:-2] & inside[2:]
            along[0] = along[-1] = False
        return BoxedMask(self.box, self.inside & ~interior if axes else self.inside)

    def changes(self, axis: int) -> "BoxedMask":
        """The voxels that differ from the one before them along `axis`, to one past the box."""
        box = list(self.box)
        box[axis] = slice(box[axis].start, box[axis].stop + 1)
        changes = np.zeros_like(self.inside, shape=[side.stop - side.start for side in box])
        along, inside = changes.swapaxes(0, axis), self.inside.swapaxes(0, axis)
        along[:-1] = inside
        along[1:] ^= inside
        return BoxedMask(tuple(box), changes)


class ClassMasks:
    """Cuts the classes of `labels` out on demand, less the voxels that `truth` ignores."""

    def __init__(self, labels: LabelMap, truth: LabelMap | None = None) -> None:
        self._labels, self._truth, self._boxes = labels, truth, code_boxes(labels)

    def __getitem__(self, class_index: int) -> BoxedMask | None:
        """None if no voxel has the class."""
        is_member, truth = self._labels.members[:, class_index], self._truth
        codes = [code for code in self._boxes if is_member[code]]
        if not codes:
            return None
        box = enclosing([self._boxes[code] for code in codes])
        part = self._labels.codes[box]
        inside = part == codes[0] if len(codes) == 1 else look_up(is_member, part)
        if truth is not None and truth.ignored is not None:
            inside &= truth.codes[box] != truth.ignored
        return BoxedMask(box, inside) if inside.any() else None


@dataclass(frozen=True, eq=False)
class VoxelRuns:
    """Sorted, disjoint runs from left to right. They do not depend on the file's axis order."""

    starts: Integers  # flat indices into `shape`
    stops: Integers
    shape: tuple[int, ...]  # padded, along SI, AP and LR

    @classmethod
    def of(cls, mask: BoxedMask | None, grid: Grid) -> Self:
        turn = Orientation.towards(grid, ("SI", "AP", "LR"))
        sizes = [grid.shape[axis] for axis in turn.order]
        shape = tuple(size + PADDING for size in sizes)
        if mask is None:
            return cls(np.empty(0, np.intp), np.empty(0, np.intp), shape)
        ends = mask.changes(turn.order[2]).indices().T[list(turn.order)]
        for axis in turn.flipped:
            # Along a run, the ends lie between voxels, and so have one more position.
            ends[axis] = (sizes[axis] if axis == 2 else sizes[axis] - 1) - ends[axis]
        flat = np.sort(np.ravel_multi_index(tuple(ends), shape))
        return cls(flat[0::2], flat[1::2], shape)

    @property
    def lengths(self) -> Integers:
        return self.stops - self.starts

    def __getitem__(self, chosen: NDArray[np.bool_] | Integers) -> "VoxelRuns":
        return VoxelRuns(self.starts[chosen], self.stops[chosen], self.shape)

    def __or__(self, other: "VoxelRuns") -> "VoxelRuns":
        starts = np.sort(np.r_[self.starts, other.starts])
        stops = np.sort(np.r_[self.stops, other.stops])
        gaps = np.flatnonzero(starts[1:] > stops[:-1])
        return VoxelRuns(
            np.r_[starts[:1], starts[gaps + 1]], np.r_[stops[gaps], stops[-1:]], self.shape
        )

    def pieces(self) -> Integers:
        """For each run, the number from 0 of the 26-connected piece that it is part of."""
        from scipy.sparse import coo_array, csgraph

        numbers, count = np.arange(len(self.starts)), len(self.starts)
        # A direction at a time, since a noisy mask has several links for each of millions of runs.
        for planes, rows in LATER_ROWS:
            shift = (planes * self.shape[1] + rows) * self.shape[2]
            ours, theirs = self._meeting(self.starts + shift - 1, self.stops + shift + 1)
            links = np.ones(len(ours), bool), (numbers[ours], numbers[theirs])
            count, joined = csgraph.connected_components(coo_array(links, (count, count)), False)
            numbers = joined[numbers]
        return numbers.astype(np.intp)

    def overlaps(self, other: "VoxelRuns") -> tuple[Integers, Integers, Integers]:
        """For each pair of runs that share voxels: our run, the other's, and how many."""
        ours, theirs = self._meeting(other.starts, other.stops)
        stops = np.minimum(self.stops[ours], other.stops[theirs])
        return ours, theirs, stops - np.maximum(self.starts[ours], other.starts[theirs])

    def areas(self) -> list[Integers]:
        """For LR, AP and SI in turn, how many voxels lie in each plane across that axis."""
        planes, rows, columns = np.unravel_index(self.starts, self.shape)
        entering = np.bincount(columns, minlength=self.shape[2])
        leaving = np.bincount(columns + self.lengths, minlength=self.shape[2])
        areas = (
            np.cumsum(entering - leaving),
            np.bincount(rows, self.lengths, self.shape[1]),
            np.bincount(planes, self.lengths, self.shape[0]),
        )
        return [area[:-PADDING].astype(np.intp) for area in areas]

    def _meeting(self, starts: Integers, stops: Integers) -> tuple[Integers, Integers]:
        """Each pair of one of our runs and one of the given ranges that share a voxel."""
        firsts = np.searchsorted(self.stops, starts, side="right")
        counts = np.searchsorted(self.starts, stops) - firsts
        given = np.repeat(np.arange(len(starts)), counts)
        within = np.arange(len(given)) - (np.cumsum(counts) - counts)[given]
        return firsts[given] + within, given
