"""Two compact forms of a binary mask: cropped to its bounding box, and run-length encoded.

Labelling connected components voxel by voxel takes four bytes and a search for each voxel of the
bounding box, and a single distant voxel stretches that box across the scan. With runs, the cost is
proportional to the mask's surface.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from segtrain.geometry import Grid, Orientation
from segtrain.labels import Box, LabelMap, code_boxes, enclosing, look_up, memory_order

Integers = NDArray[np.intp]
Floats = NDArray[np.float64]

# The offsets, in (planes, rows), from a row of voxels to the neighbouring rows that come after it.
LATER_ROWS = ((0, 1), (1, -1), (1, 0), (1, 1))
# Each axis is padded with empty voxels, so that flat indices never make the end of one row or plane
# a neighbour of the start of the next.
PADDING = 2


@dataclass(frozen=True, eq=False)
class BoxedMask:
    """A mask that is false everywhere outside `box`, and stored only inside it."""

    box: Box
    inside: NDArray[np.bool_]

    def indices(self) -> NDArray[np.intp]:
        """The indices (n, 3) of the true voxels, relative to the whole grid."""
        order = memory_order(self.inside)
        stored = self.inside.transpose(order)
        indices = np.column_stack(np.unravel_index(np.flatnonzero(stored), stored.shape))
        return np.asarray(indices[:, np.argsort(order)] + [side.start for side in self.box])

    def surface(self, grid_shape: Sequence[int]) -> "BoxedMask":
        """The voxels that share a face with the outside. In a single slice, the 2D outline."""
        axes = [axis for axis, size in enumerate(grid_shape) if size > 1]
        interior = self.inside.copy(order="K")
        for axis in axes:
            along, inside = interior.swapaxes(0, axis), self.inside.swapaxes(0, axis)
            along[1:-1] &= inside[:-2] & inside[2:]
            along[0] = along[-1] = False
        return BoxedMask(self.box, self.inside & ~interior if axes else self.inside)

    def changes(self, axis: int) -> "BoxedMask":
        """The voxels that differ from their predecessor along `axis`. The box grows by one."""
        box = list(self.box)
        box[axis] = slice(box[axis].start, box[axis].stop + 1)
        changes = np.zeros_like(self.inside, shape=[side.stop - side.start for side in box])
        along, inside = changes.swapaxes(0, axis), self.inside.swapaxes(0, axis)
        along[:-1] = inside
        along[1:] ^= inside
        return BoxedMask(tuple(box), changes)


class ClassMasks:
    """Extracts each class of `labels` on demand, without the voxels that `truth` ignores."""

    def __init__(self, labels: LabelMap, truth: LabelMap | None = None) -> None:
        self._labels = labels
        self._truth = truth
        self._boxes = code_boxes(labels)

    def __getitem__(self, class_index: int) -> BoxedMask | None:
        """The mask of a class, or None if no voxel has that class."""
        is_member = self._labels.members[:, class_index]
        codes = [code for code in self._boxes if is_member[code]]
        if not codes:
            return None
        box = enclosing([self._boxes[code] for code in codes])
        part = self._labels.codes[box]
        inside = part == codes[0] if len(codes) == 1 else look_up(is_member, part)
        if self._truth is not None and self._truth.ignored is not None:
            inside &= self._truth.codes[box] != self._truth.ignored
        return BoxedMask(box, inside) if inside.any() else None


@dataclass(frozen=True, eq=False)
class VoxelRuns:
    """A mask as sorted, disjoint runs of voxels along the patient's left-right axis.

    The runs are the same whatever the axis order of the file.
    """

    starts: Integers  # flat indices into `shape`
    stops: Integers
    shape: tuple[int, ...]  # padded, along SI, AP and LR

    @classmethod
    def of(cls, mask: BoxedMask | None, grid: Grid) -> Self:
        orientation = Orientation.towards(grid, ("SI", "AP", "LR"))
        sizes = [grid.shape[axis] for axis in orientation.order]
        shape = tuple(size + PADDING for size in sizes)
        if mask is None:
            return cls(np.empty(0, np.intp), np.empty(0, np.intp), shape)
        ends = mask.changes(orientation.order[2]).indices().T[list(orientation.order)]
        for axis in orientation.flipped:
            # Along the runs' own axis the ends lie between voxels, so there is one more position.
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

    def components(self) -> Integers:
        """For each run, the index of the 26-connected component that it belongs to."""
        from scipy.sparse import coo_array, csgraph

        count = len(self.starts)
        component_of_run = np.arange(count)
        # One direction at a time saves memory: a noisy mask has millions of runs, each with
        # several links.
        for planes, rows in LATER_ROWS:
            shift = (planes * self.shape[1] + rows) * self.shape[2]
            runs, neighbours = self._intersecting(self.starts + shift - 1, self.stops + shift + 1)
            links = np.ones(len(runs), bool), (component_of_run[runs], component_of_run[neighbours])
            graph = coo_array(links, (count, count))
            count, merged = csgraph.connected_components(graph, directed=False)
            component_of_run = merged[component_of_run]
        return component_of_run.astype(np.intp)

    def overlaps(self, other: "VoxelRuns") -> tuple[Integers, Integers, Integers]:
        """For each overlapping pair of runs: its index here, its index in `other`, its voxels."""
        ours, theirs = self._intersecting(other.starts, other.stops)
        stops = np.minimum(self.stops[ours], other.stops[theirs])
        return ours, theirs, stops - np.maximum(self.starts[ours], other.starts[theirs])

    def areas(self) -> list[Integers]:
        """The number of voxels in each slice, along each of the axes LR, AP and SI."""
        planes, rows, columns = np.unravel_index(self.starts, self.shape)
        entering = np.bincount(columns, minlength=self.shape[2])
        leaving = np.bincount(columns + self.lengths, minlength=self.shape[2])
        areas = (
            np.cumsum(entering - leaving),
            np.bincount(rows, self.lengths, self.shape[1]),
            np.bincount(planes, self.lengths, self.shape[0]),
        )
        return [area[:-PADDING].astype(np.intp) for area in areas]

    def _intersecting(self, starts: Integers, stops: Integers) -> tuple[Integers, Integers]:
        """Find every run and range that overlap. Return the runs' indices and the ranges'."""
        firsts = np.searchsorted(self.stops, starts, side="right")
        counts = np.searchsorted(self.starts, stops) - firsts
        ranges = np.repeat(np.arange(len(starts)), counts)
        within = np.arange(len(ranges)) - (np.cumsum(counts) - counts)[ranges]
        return firsts[ranges] + within, ranges
