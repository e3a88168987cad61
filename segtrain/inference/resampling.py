"""A box of a scan's own voxels, in the axis order in which it is streamed.

A CPU's short cut to the winners of a resampled slice.

Where all the neighbours of a voxel agree on the winner, interpolation cannot change it, so scores
are interpolated only at the boundaries. A GPU would have to stop and count those voxels.

Scores on working grids, resampled linearly to the scan's own voxels a slab at a time.
"""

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
from segtrain.labels import Box
from segtrain.nnunet.resampling import nearest_indices

# With more boundary than this, as from an untrained model, it is quicker to interpolate it all.
DENSE_ABOVE_SHARE = 0.1


@dataclass(frozen=True)
class ScanBox:
    grid: Grid
    orientation: Orientation
    box: Box  # in the reoriented scan

    @classmethod
    def spanned_by(cls, frame: Frame, orientation: Orientation) -> Self:
        """The voxels that a working grid spans, in any axis order."""
        turn, box = turn_between(frame.orientation, orientation), []
        for axis, own_axis in enumerate(turn.order):
            span, size = frame.box[own_axis], frame.grid.shape[orientation.order[axis]]
            box.append(slice(size - span.stop, size - span.start) if axis in turn.flipped else span)
        return cls(frame.grid, orientation, tuple(box))

    def within(self, other: Self) -> Self:
        """The part that lies in another box of the same axis order."""
        common = tuple(
            slice(max(own.start, limit.start), min(own.stop, limit.stop))
            for own, limit in zip(self.box, other.box, strict=True)
        )
        if any(span.start >= span.stop for span in common):
            raise InputError(
                "the models crop this scan to parts that do not overlap. "
                "Check its values, or predict with each model on its own."
            )
        return replace(self, box=common)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(span.stop - span.start for span in self.box)

    def slab(self, slices: slice) -> Self:
        """Some slices, which are counted from this box's first."""
        first = self.box[0].start
        return replace(self, box=(slice(first + slices.start, first + slices.stop), *self.box[1:]))

    def view(self, array: Array) -> Array:
        """These voxels of an array (..., i, j, k) on the scan's grid, as (slice, row, column)."""
        slices, rows, columns = self.box
        return self.orientation.apply(array)[..., slices, rows, columns]


def turn_between(source: Orientation, target: Orientation) -> Orientation:
    """What takes an array from one orientation of a scan to another."""
    order = tuple(source.order.index(axis) for axis in target.order)
    flipped = (n for n in range(3) if (n in target.flipped) != (order[n] in source.flipped))
    return Orientation(order, tuple(flipped))


@dataclass(frozen=True)
class Neighbours:
    """For each source voxel along an axis: the working voxels on either side, and its place."""

    lower: Tensor
    upper: Tensor
    fraction: Tensor

    @classmethod
    def along(cls, count: int, working_count: int) -> "Neighbours":
        places = np.clip(centres(count, working_count), 0, working_count - 1)
        lower, upper = (torch.from_numpy(f(places)).long() for f in (np.floor, np.ceil))
        return cls(lower, upper, torch.from_numpy(places % 1).float())


@dataclass(frozen=True)
class ScoreSlice:
    scores: Tensor  # (row, column, class)

    @cached_property
    def winners(self) -> Tensor:
        return argmax(self.scores)

    @cached_property
    def total(self) -> Tensor:
        return self.scores.sum()


def winners_between(
    lower: ScoreSlice, upper: ScoreSlice, fraction: float, plane: tuple[int, ...]
) -> Tensor | None:
    """The winners on a plane of this size, or None if there is too much boundary."""
    if lower is upper and lower.scores.shape[:2] == plane:
        return lower.winners
    height, width, _ = lower.scores.shape
    rows, columns = Neighbours.along(plane[0], height), Neighbours.along(plane[1], width)

    # The winner where the neighbours agree, and -1 where they do not, one axis after another.
    winners = _agreed(lower.winners, upper.winners)
    winners = _agreed(winners[:, columns.lower], winners[:, columns.upper])
    winners = _agreed(winners[rows.lower], winners[rows.upper])
    row, column = torch.nonzero(winners < 0, as_tuple=True)
    if len(row) > DENSE_ABOVE_SHARE * winners.numel():
        return None

    def in_plane(scores: Tensor) -> Tensor:
        def in_row(at: Tensor) -> Tensor:
            left, right = (
                scores.flatten(0, 1).index_select(0, at * width + side[column])
                for side in (columns.lower, columns.upper)
            )
            return left.lerp_(right, columns.fraction[column, None])

        return in_row(rows.lower[row]).lerp_(in_row(rows.upper[row]), rows.fraction[row, None])

    winners[row, column] = argmax(in_plane(lower.scores).lerp_(in_plane(upper.scores), fraction))
    return winners


def _agreed(one: Tensor, other: Tensor) -> Tensor:
    return torch.where(one == other, one, -1)


def argmax(scores: Tensor) -> Tensor:
    return scores.max(-1).indices.to(torch.int16)


class ResampledScores:
    """`count` slices that span the box `own`, as they are asked for in the box `wanted`.

    Slabs are counted from the first slice of `wanted`, and must be asked for in order. Each answer
    comes with the sum of the scores that it was made from, which shows if they are finite.
    """

    def __init__(
        self, slices: Iterator[Tensor], count: int, own: ScanBox, wanted: ScanBox, device: Device
    ) -> None:
        self._stream, self._held = slices, SliceBuffer(map(ScoreSlice, slices))
        self._plane = own.shape[1:]
        seen = own.within(wanted)
        along, self._rows, self._columns = _within(seen.box, own.box)
        self._seen = _within(seen.box, wanted.box)
        self.is_cropped = seen.box != wanted.box
        places = Neighbours.along(own.shape[0], count)
        self._lower, self._upper = places.lower[along].tolist(), places.upper[along].tolist()
        (self._fractions,) = device.upload_together(
            [places.fraction.numpy()[along, None, None, None]]
        )
        self.depth = math.ceil(count * wanted.shape[0] / own.shape[0])  # of its slices in `wanted`

    def scores(self, slab: slice) -> tuple[Tensor, Tensor]:
        """As (slice, row, column, class), of what is not cropped. They must not be written to."""
        lower, upper = self._lower[slab], self._upper[slab]
        held = [one.scores for one in self._held.get(lower + upper)]
        scores = stacked(held[: len(lower)])
        if lower != upper:
            scores = scores.lerp(stacked(held[len(lower) :]), self._fractions[slab])
        total = scores.sum()
        if scores.shape[1:3] != self._plane:
            scores = functional.interpolate(scores.movedim(-1, 1), self._plane, mode="bilinear")
            scores = scores.movedim(1, -1)
        return total, scores[:, self._rows, self._columns]

    def scores_over(self, slab: slice, others: Tensor) -> tuple[Tensor, Tensor]:
        """`scores` of the whole slab, with those of `others` for what is cropped."""
        along, rows, columns = self._seen
        first, last = max(slab.start, along.start), min(slab.stop, along.stop)
        if first >= last:
            return others.new_zeros(()), others
        total, own = self.scores(slice(first - along.start, last - along.start))
        scores = others.clone()
        scores[first - slab.start : last - slab.start, rows, columns] = own
        return total, scores

    def winners(self, index: int) -> tuple[Tensor, Tensor] | None:
        """The highest scoring classes of one slice, if a CPU's short cut to them pays."""
        lower, upper = self._held.get([self._lower[index], self._upper[index]])
        winners = winners_between(lower, upper, float(self._fractions[index]), self._plane)
        if winners is None:
            return None
        return lower.total + upper.total, winners[None, self._rows, self._columns]

    def finish(self) -> None:
        """A coarse scan needs no last few slices, but their progress must end."""
        for _ in self._stream:
            pass


def _within(inner: Sequence[slice], outer: Sequence[slice]) -> list[slice]:
    pairs = zip(inner, outer, strict=True)
    return [slice(own.start - whole.start, own.stop - whole.start) for own, whole in pairs]


def nearest_scores(
    slices: Iterator[Tensor], frame: Frame, device: Device
) -> tuple[Iterator[Tensor], Frame]:
    """Along an axis of thick slices, nnU-Net takes the nearest scores and does not interpolate.

    Returns slices that have the scan's own voxels along any such axis, and their frame.
    """
    axis = frame.splines.nearest_score_axis if frame.splines else None
    if axis is None:
        return slices, frame
    indices = nearest_indices(frame.box_shape[axis], frame.shape[axis])
    shape = (*frame.shape[:axis], len(indices), *frame.shape[axis + 1 :])
    if axis == 0:
        return _chosen(slices, indices.tolist()), replace(frame, shape=shape)
    (there,) = device.upload_together([indices])
    return (one.index_select(axis - 1, there) for one in slices), replace(frame, shape=shape)


def _chosen(slices: Iterator[Tensor], indices: list[int]) -> Iterator[Tensor]:
    held = SliceBuffer(slices)
    for index in indices:
        yield from held.get([index])
    for _ in slices:  # The last few may not be needed, but their progress must end.
        pass
