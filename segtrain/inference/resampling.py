"""Resampling scores from a working grid to the scan's grid, one slab at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from segtrain.data.preprocessing import Frame, centres
from segtrain.data.slabs import SliceBuffer, stacked
from segtrain.device import Device
from segtrain.errors import InputError
from segtrain.geometry import Array, Grid, Orientation
from segtrain.labels import Box, shape_of
from segtrain.nnunet.resampling import nearest_indices

# If more of a slice than this is near a boundary between classes, as with an untrained model, it
# is faster to interpolate the whole slice.
MAX_BOUNDARY_FRACTION = 0.1


@dataclass(frozen=True)
class ScanBox:
    """A box of voxels on a scan's grid, in the orientation in which the scan is streamed."""

    grid: Grid
    orientation: Orientation
    box: Box  # in the reoriented scan

    @classmethod
    def spanned_by(cls, frame: Frame, orientation: Orientation) -> Self:
        """Return the box that a working grid covers, expressed in the given orientation."""
        change = reorientation(frame.orientation, orientation)
        box = []
        for axis, frame_axis in enumerate(change.order):
            span = frame.box[frame_axis]
            if axis in change.flipped:
                size = frame.grid.shape[orientation.order[axis]]
                span = slice(size - span.stop, size - span.start)
            box.append(span)
        return cls(frame.grid, orientation, tuple(box))

    def intersection(self, other: Self) -> Self:
        """Return the part that lies in another box of the same orientation."""
        common = tuple(
            slice(max(span.start, limit.start), min(span.stop, limit.stop))
            for span, limit in zip(self.box, other.box, strict=True)
        )
        if any(span.start >= span.stop for span in common):
            raise InputError(
                "the models crop this scan to regions that do not overlap. "
                "Check its intensities, or predict with each model separately."
            )
        return replace(self, box=common)

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.box)

    def slab(self, slices: slice) -> Self:
        """Return a range of this box's slices, counted from its first slice."""
        first = self.box[0].start
        return replace(self, box=(slice(first + slices.start, first + slices.stop), *self.box[1:]))

    def view(self, array: Array) -> Array:
        """View this box in an array of (..., i, j, k), as (..., slice, row, column)."""
        slices, rows, columns = self.box
        return self.orientation.apply(array)[..., slices, rows, columns]


def reorientation(source: Orientation, target: Orientation) -> Orientation:
    """Return the permutation and flips that take an array from one orientation to another."""
    order = tuple(source.order.index(axis) for axis in target.order)
    flipped = (n for n in range(3) if (n in target.flipped) != (order[n] in source.flipped))
    return Orientation(order, tuple(flipped))


class ResampledScores:
    """A stream of `count` score slices that cover `crop`, interpolated linearly within `target`.

    Slabs are counted from the first slice of `target`, and must be requested in order. Each result
    is a pair: the sum of the source scores, to detect NaN and infinity, and the requested values.

    Attributes:
        is_cropped: Whether some of `target` lies outside `crop`.
        depth: The depth of `target`, measured in slices of the working grid.
    """

    def __init__(
        self, slices: Iterator[Tensor], count: int, crop: ScanBox, target: ScanBox, device: Device
    ) -> None:
        self._stream = slices
        self._buffer = SliceBuffer(map(_ScoreSlice, slices))
        self._plane = crop.shape[1:]
        covered = crop.intersection(target)
        in_crop, self._rows, self._columns = _relative_to(covered.box, crop.box)
        self._in_target = _relative_to(covered.box, target.box)
        self.is_cropped = covered.box != target.box
        self.depth = math.ceil(count * target.shape[0] / crop.shape[0])
        neighbours = _Neighbours.along(crop.shape[0], count)
        self._lower = neighbours.lower[in_crop].tolist()
        self._upper = neighbours.upper[in_crop].tolist()
        fractions = neighbours.fraction.numpy()[in_crop, None, None, None]
        (self._fractions,) = device.upload_together([fractions])

    def scores(self, slab: slice) -> tuple[Tensor, Tensor]:
        """Return the scores in the crop, as (slice, row, column, output). Do not modify them."""
        lower, upper = self._lower[slab], self._upper[slab]
        slices = [buffered.scores for buffered in self._buffer.get(lower + upper)]
        scores = stacked(slices[: len(lower)])
        if lower != upper:
            scores = scores.lerp(stacked(slices[len(lower) :]), self._fractions[slab])
        total = scores.sum()
        if scores.shape[1:3] != self._plane:
            scores = functional.interpolate(scores.movedim(-1, 1), self._plane, mode="bilinear")
            scores = scores.movedim(1, -1)
        return total, scores[:, self._rows, self._columns]

    def filled_scores(self, slab: slice, fill: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scores of the whole slab, taking those outside the crop from `fill`."""
        slices, rows, columns = self._in_target
        start, stop = max(slab.start, slices.start), min(slab.stop, slices.stop)
        if start >= stop:
            return fill.new_zeros(()), fill
        total, inside = self.scores(slice(start - slices.start, stop - slices.start))
        scores = fill.clone()
        scores[start - slab.start : stop - slab.start, rows, columns] = inside
        return total, scores

    def fast_argmax(self, index: int) -> tuple[Tensor, Tensor] | None:
        """Return the argmax of one slice on a CPU, or None if `scores` would be faster."""
        lower, upper = self._buffer.get([self._lower[index], self._upper[index]])
        labels = _interpolated_argmax(lower, upper, float(self._fractions[index]), self._plane)
        if labels is None:
            return None
        return lower.total + upper.total, labels[None, self._rows, self._columns]

    def finish(self) -> None:
        """Exhaust the stream so that progress completes. A coarse scan skips its last slices."""
        for _ in self._stream:
            pass


def _relative_to(inner: Sequence[slice], outer: Sequence[slice]) -> list[slice]:
    pairs = zip(inner, outer, strict=True)
    return [slice(part.start - whole.start, part.stop - whole.start) for part, whole in pairs]


@dataclass(frozen=True)
class _Neighbours:
    """For each scan voxel along one axis, the two working voxels to interpolate between."""

    lower: Tensor
    upper: Tensor
    fraction: Tensor  # the weight of `upper`

    @classmethod
    def along(cls, scan_size: int, working_size: int) -> Self:
        positions = np.clip(centres(scan_size, working_size), 0, working_size - 1)
        lower = torch.from_numpy(np.floor(positions)).long()
        upper = torch.from_numpy(np.ceil(positions)).long()
        return cls(lower, upper, torch.from_numpy(positions % 1).float())


@dataclass(frozen=True)
class _ScoreSlice:
    scores: Tensor  # (row, column, output)

    @cached_property
    def labels(self) -> Tensor:
        return argmax(self.scores)

    @cached_property
    def total(self) -> Tensor:
        return self.scores.sum()


def _interpolated_argmax(
    lower: _ScoreSlice, upper: _ScoreSlice, fraction: float, plane: tuple[int, ...]
) -> Tensor | None:
    """Return the argmax of a slice interpolated to `plane`, or None if it has too much boundary.

    Where all of a voxel's neighbours have the same argmax, interpolation cannot change it, so
    scores are interpolated only at class boundaries. This suits a CPU only, because a GPU would
    have to synchronise with the host to count those voxels.
    """
    if lower is upper and lower.scores.shape[:2] == plane:
        return lower.labels
    height, width, _ = lower.scores.shape
    rows, columns = _Neighbours.along(plane[0], height), _Neighbours.along(plane[1], width)

    labels = _where_equal(lower.labels, upper.labels)
    labels = _where_equal(labels[:, columns.lower], labels[:, columns.upper])
    labels = _where_equal(labels[rows.lower], labels[rows.upper])
    row, column = torch.nonzero(labels < 0, as_tuple=True)
    if len(row) > MAX_BOUNDARY_FRACTION * labels.numel():
        return None

    def linear(scores: Tensor, working_row: Tensor) -> Tensor:
        pixels = scores.flatten(0, 1)
        left = pixels.index_select(0, working_row * width + columns.lower[column])
        right = pixels.index_select(0, working_row * width + columns.upper[column])
        return left.lerp_(right, columns.fraction[column, None])

    def bilinear(scores: Tensor) -> Tensor:
        above, below = linear(scores, rows.lower[row]), linear(scores, rows.upper[row])
        return above.lerp_(below, rows.fraction[row, None])

    labels[row, column] = argmax(bilinear(lower.scores).lerp_(bilinear(upper.scores), fraction))
    return labels


def _where_equal(labels: Tensor, others: Tensor) -> Tensor:
    """Return the labels where the two agree, and -1 elsewhere."""
    return torch.where(labels == others, labels, -1)


def argmax(scores: Tensor) -> Tensor:
    return scores.max(-1).indices.to(torch.int16)


def nearest_scores(
    slices: Iterator[Tensor], frame: Frame, device: Device
) -> tuple[Iterator[Tensor], Frame]:
    """Resample by nearest neighbour along a low-resolution axis, as nnU-Net does for its models.

    Returns the slices and their frame, which are unchanged if there is no such axis.
    """
    axis = frame.splines.nearest_score_axis if frame.splines else None
    if axis is None:
        return slices, frame
    indices = nearest_indices(frame.box_shape[axis], frame.shape[axis])
    frame = replace(frame, shape=(*frame.shape[:axis], len(indices), *frame.shape[axis + 1 :]))
    if axis == 0:
        return _select_slices(slices, indices.tolist()), frame
    (on_device,) = device.upload_together([indices])
    return (scores.index_select(axis - 1, on_device) for scores in slices), frame


def _select_slices(slices: Iterator[Tensor], indices: list[int]) -> Iterator[Tensor]:
    buffer = SliceBuffer(slices)
    for index in indices:
        yield from buffer.get([index])
    for _ in slices:  # Exhaust the stream so that progress completes.
        pass
