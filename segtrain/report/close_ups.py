"""Cuts that are zoomed on the pieces of one class, and always pass through them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from segtrain.geometry import AXES, Array, Orientation, Volume
from segtrain.labels import LabelMap
from segtrain.metrics.masks import ClassMasks, Integers, VoxelRuns
from segtrain.report.views import (
    PLANES,
    channel_titles,
    ct_window,
    is_ct,
    percentile_window,
    to_grey,
)

MOST_PIECES = 3
# A piece with less than this share of the largest's volume is a speck.
SPECK_SHARE = 0.02
# Slices this many times as far apart as their pixels make poor pictures in the other two planes.
THICK_SLICES = 3
MONTAGE_SLICES, FEWER_SLICES = 10, 5  # two rows, or one
# A view is this much wider than its piece. For context, it also spans at least a share of the scan
# and a number of voxels.
ZOOM_OUT, LEAST_SCAN_SHARE, LEAST_VOXELS = 1.4, 0.2, 24
CT_SAMPLES_AN_AXIS = 32

Mask = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Slice:
    """Part of one plane, (row, column), the way up that a radiologist reads it."""

    plane: str
    number: int  # from 1, in the order of the scan's own array
    sides: str  # left, right, top, bottom
    spacing_mm: tuple[float, float]
    images: tuple[NDArray[np.uint8], ...]  # by channel
    truth: Mask
    predicted: Mask
    ignored: Mask


@dataclass(frozen=True, eq=False)
class CloseUp:
    """One connected piece of the two masks taken together. It keeps no volume alive."""

    slices: tuple[Slice, ...]  # three planes, or a montage of one
    is_montage: bool
    truth_ml: float
    predicted_ml: float
    channels: Sequence[str]  # their titles
    window_hu: tuple[float, float] | None  # of the first that is a CT
    piece_count: int  # of the class, in this case

    def with_fewer_slices(self) -> "CloseUp":
        true = np.array([cut.truth.sum() for cut in self.slices])
        kept = _spread(0, len(self.slices) - 1, FEWER_SLICES, true)
        return replace(self, slices=tuple(self.slices[number] for number in kept))


class Zoom:
    """Cuts close-ups from every channel of one case. The masks lie on the scan's grid."""

    def __init__(
        self, image: Volume, truth: LabelMap, predicted: LabelMap, channels: Sequence[str] = ()
    ) -> None:
        self._turn = Orientation.towards(image.grid, AXES)
        self._grid = self._turn.apply_to_grid(image.grid)
        self._scans = [self._turn.apply(channel) for channel in image.array]
        self._titles = channel_titles(len(image.array), channels)
        self._truth, self._predicted = truth, predicted
        self._classes = ClassMasks(truth), ClassMasks(predicted, truth)
        sample = tuple(slice(None, None, n // CT_SAMPLES_AN_AXIS + 1) for n in self._grid.shape)
        self._is_ct = [is_ct(scan[sample]) for scan in self._scans]

    def close_ups(self, class_index: int) -> Iterator[CloseUp]:
        """The pieces of a class that are most worth seeing; none if neither mask has it."""
        masks = [VoxelRuns.of(own[class_index], self._truth.grid) for own in self._classes]
        either = masks[0] | masks[1]
        pieces = either.pieces()
        count = int(pieces.max(initial=-1)) + 1
        owners = [pieces[np.searchsorted(either.starts, m.starts, "right") - 1] for m in masks]
        voxels = [np.bincount(own, m.lengths, count) for own, m in zip(owners, masks, strict=True)]
        for piece in _worth_seeing(*voxels):
            own = [mask[owner == piece] for mask, owner in zip(masks, owners, strict=True)]
            yield self._close_up(class_index, own[0], own[1], count)

    def _close_up(
        self, class_index: int, truth: VoxelRuns, predicted: VoxelRuns, piece_count: int
    ) -> CloseUp:
        true, guessed, either = truth.areas(), predicted.areas(), (truth | predicted).areas()
        extents = [np.flatnonzero(areas)[[0, -1]] for areas in either]
        across = self._thick_axis()
        if across is None:
            planes = [(a, _best_plane(true[a], guessed[a], either[a])) for _, a, _ in PLANES]
        else:
            first, last = extents[across]
            planes = [(across, at) for at in _spread(first, last, MONTAGE_SLICES, true[across])]
        regions = [self._region(axis, position, extents) for axis, position in planes]
        masks = [self._masks(class_index, region) for region in regions]
        greys, windows_hu = [], []
        for scan, is_in_hu in zip(self._scans, self._is_ct, strict=True):
            values = [_upright(scan[region]) for region in regions]
            if is_in_hu:
                shown = 0 if len(truth.starts) else 1
                under = [own[mask[shown]] for own, mask in zip(values, masks, strict=True)]
                window = ct_window(np.concatenate(under))
                windows_hu.append(window)
            else:
                window = percentile_window(np.concatenate(values, axis=None))
            greys.append([to_grey(own, *window) for own in values])
        slices = (
            self._slice(*plane, images, mask)
            for plane, images, mask in zip(planes, zip(*greys, strict=True), masks, strict=True)
        )
        return CloseUp(
            tuple(slices),
            is_montage=across is not None,
            truth_ml=float(truth.lengths.sum() * self._grid.voxel_ml),
            predicted_ml=float(predicted.lengths.sum() * self._grid.voxel_ml),
            channels=self._titles,
            window_hu=windows_hu[0] if windows_hu else None,
            piece_count=piece_count,
        )

    def _thick_axis(self) -> int | None:
        """The axis across the slices, if they are too thick or too few for other planes."""
        if min(self._grid.shape) <= THICK_SLICES:
            return int(np.argmin(self._grid.shape))
        _, middle, coarsest = np.sort(self._grid.spacing_mm)
        is_thick = round(coarsest / middle, 2) >= THICK_SLICES
        return int(np.argmax(self._grid.spacing_mm)) if is_thick else None

    def _region(
        self, across: int, position: int, extents: Sequence[Integers]
    ) -> tuple[int | slice, ...]:
        """A square of one plane round the piece, moved or cut so as to stay within the scan."""
        spacing_mm, shape = self._grid.spacing_mm, self._grid.shape
        axes = [axis for axis in range(3) if axis != across]
        side_mm = max(
            ZOOM_OUT * max((np.ptp(extents[a]) + 1) * spacing_mm[a] for a in axes),
            LEAST_SCAN_SHARE * min(shape[a] * spacing_mm[a] for a in axes),
            LEAST_VOXELS * min(spacing_mm[axes]),
        )
        region: list[int | slice] = [position] * 3
        for axis in axes:
            size = min(int(np.ceil(side_mm / spacing_mm[axis])), shape[axis])
            start = np.clip((extents[axis].sum() + 1 - size) // 2, 0, shape[axis] - size)
            region[axis] = slice(start, start + size)
        return tuple(region)

    def _masks(self, class_index: int, region: tuple[int | slice, ...]) -> tuple[Mask, Mask, Mask]:
        """The reference, the prediction as it was scored, and the ignored voxels."""
        true, guessed = (
            _upright(self._turn.apply(labels.codes)[region])
            for labels in (self._truth, self._predicted)
        )
        ignored = true == self._truth.ignored
        predicted = self._predicted.members[guessed, class_index] & ~ignored
        return self._truth.members[true, class_index], predicted, ignored

    def _slice(
        self,
        across: int,
        position: int,
        images: tuple[NDArray[np.uint8], ...],
        masks: tuple[Mask, Mask, Mask],
    ) -> Slice:
        name, _, sides = next(plane for plane in PLANES if plane[1] == across)
        is_flipped = across in self._turn.flipped
        number = self._grid.shape[across] - position if is_flipped else position + 1
        column_mm, row_mm = np.delete(self._grid.spacing_mm, across).tolist()
        return Slice(name, number, sides, (row_mm, column_mm), images, *masks)


def _worth_seeing(true: Array, predicted: Array) -> list[int]:
    """Given each piece's voxels in each mask: the largest of each kind, then the next largest.

    The kinds are those in both masks, only in the reference, and only in the prediction. The
    reference's largest piece comes first, since there may be room for no other.
    """
    sizes = np.maximum(true, predicted)
    by_size = np.argsort(-sizes, kind="stable")
    kinds = ((true > 0) + 2 * (predicted > 0))[by_size]
    leaders = by_size[np.sort(np.unique(kinds, return_index=True)[1])]
    others = [p for p in by_size[:MOST_PIECES] if sizes[p] >= SPECK_SHARE * sizes.max()]
    first = [true.argmax()] if true.any() else []
    return [int(piece) for piece in dict.fromkeys([*first, *leaders, *others])][:MOST_PIECES]


def _best_plane(true: Integers, predicted: Integers, either: Integers) -> int:
    """Given the areas in each plane, the one that shows most, with errors counted twice.

    It passes through both masks if any does.
    """
    wrong = 2 * either - true - predicted
    in_both = (true > 0) & (predicted > 0)
    return int(np.argmax((either + wrong) * (in_both if in_both.any() else 1)))


def _spread(first: int, last: int, most: int, true: Integers) -> list[int]:
    """Planes from end to end, evenly unless they would all miss the reference's areas, `true`."""
    planes = [round(at) for at in np.linspace(first, last, min(last - first + 1, most))]
    if true.any() and not true[planes].any():
        widest = int(true.argmax())
        planes[planes.index(min(planes[1:-1], key=lambda at: abs(at - widest)))] = widest
    return planes


def _upright(plane: Array) -> Array:
    return plane[::-1, ::-1].T
