"""Choosing the slices for the report's pictures, each zoomed in on one connected component."""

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
    upright,
)

MAX_COMPONENTS = 3  # shown for one class
# A component below this fraction of the largest one's volume is not shown for its size alone.
MIN_VOLUME_FRACTION = 0.02
# If slices are this many times as thick as their pixels are wide, the other planes look poor.
THICK_SLICE_RATIO = 3
MAX_FLAT_SLICES = 3  # A scan with no more slices than this has no useful other planes either.
MONTAGE_SLICES = 10  # two rows
SMALL_MONTAGE_SLICES = 5  # one row
# A picture is this many times as wide as its component. For context, it also spans at least a
# fraction of the scan and a number of voxels.
ZOOM_OUT = 1.4
MIN_SCAN_FRACTION = 0.2
MIN_VOXELS = 24
CT_SAMPLES_PER_AXIS = 32

Mask = NDArray[np.bool_]
Images = tuple[NDArray[np.uint8], ...]  # by channel
Region = tuple[int | slice, ...]  # an index into a RAS array that selects part of one slice


@dataclass(frozen=True, eq=False)
class Slice:
    """Part of one slice with its masks, as (row, column) in radiological orientation."""

    plane: str
    number: int  # counted from 1, in the order of the scan's own array
    sides: str  # as in `PLANES`
    spacing_mm: tuple[float, float]
    images: Images
    truth: Mask
    predicted: Mask
    ignored: Mask


@dataclass(frozen=True, eq=False)
class CloseUp:
    """Slices through one connected component of the union of the reference and the prediction.

    It holds no reference to the scan or the masks, so they can be freed.
    """

    slices: tuple[Slice, ...]  # three orthogonal planes, or a montage of parallel slices
    is_montage: bool
    truth_ml: float
    predicted_ml: float
    channels: Sequence[str]  # their titles
    window_hu: tuple[float, float] | None  # the window of the first CT channel, if any
    component_count: int  # how many components the class has in this case

    def with_fewer_slices(self) -> "CloseUp":
        true_areas = np.array([part.truth.sum() for part in self.slices])
        kept = _montage_positions(0, len(self.slices) - 1, SMALL_MONTAGE_SLICES, true_areas)
        return replace(self, slices=tuple(self.slices[index] for index in kept))


class Zoom:
    """Makes the close-ups of one case. Both masks must be on the scan's grid."""

    def __init__(
        self, image: Volume, truth: LabelMap, predicted: LabelMap, channels: Sequence[str] = ()
    ) -> None:
        self._to_ras = Orientation.towards(image.grid, AXES)
        self._grid = self._to_ras.apply_to_grid(image.grid)
        self._channels = [self._to_ras.apply(channel) for channel in image.array]
        self._titles = channel_titles(len(image.array), channels)
        self._truth, self._predicted = truth, predicted
        self._true_masks, self._predicted_masks = ClassMasks(truth), ClassMasks(predicted, truth)
        sample = tuple(slice(None, None, n // CT_SAMPLES_PER_AXIS + 1) for n in self._grid.shape)
        self._is_ct = [is_ct(channel[sample]) for channel in self._channels]

    def close_ups(self, class_index: int) -> Iterator[CloseUp]:
        """Yield a close-up of each of the class's main components, the most important first."""
        truth = VoxelRuns.of(self._true_masks[class_index], self._truth.grid)
        predicted = VoxelRuns.of(self._predicted_masks[class_index], self._truth.grid)
        union = truth | predicted
        components = union.components()
        count = int(components.max(initial=-1)) + 1

        def components_of(runs: VoxelRuns) -> Integers:
            return components[np.searchsorted(union.starts, runs.starts, "right") - 1]

        true_components, predicted_components = components_of(truth), components_of(predicted)
        true_voxels = np.bincount(true_components, truth.lengths, count)
        predicted_voxels = np.bincount(predicted_components, predicted.lengths, count)
        for component in _choose_components(true_voxels, predicted_voxels):
            true_part = truth[true_components == component]
            predicted_part = predicted[predicted_components == component]
            yield self._close_up(class_index, true_part, predicted_part, count)

    def _close_up(
        self, class_index: int, truth: VoxelRuns, predicted: VoxelRuns, component_count: int
    ) -> CloseUp:
        true_areas, union_areas = truth.areas(), (truth | predicted).areas()
        extents = [np.flatnonzero(areas)[[0, -1]] for areas in union_areas]
        montage_axis = self._montage_axis()
        if montage_axis is None:
            best = list(map(_best_position, true_areas, predicted.areas(), union_areas))
            planes = [(normal, best[normal]) for normal in PLANES]
        else:
            first, last = extents[montage_axis]
            positions = _montage_positions(first, last, MONTAGE_SLICES, true_areas[montage_axis])
            planes = [(montage_axis, position) for position in positions]
        regions = [self._region(normal, position, extents) for normal, position in planes]
        masks = [self._masks(class_index, region) for region in regions]
        # A CT's window suits the tissue under the reference, or else that under the prediction.
        labelled = [true if len(truth.starts) else guessed for true, guessed, _ in masks]
        images, window_hu = self._grey_images(regions, labelled)
        return CloseUp(
            tuple(map(self._slice, planes, images, masks)),
            is_montage=montage_axis is not None,
            truth_ml=float(truth.lengths.sum() * self._grid.voxel_ml),
            predicted_ml=float(predicted.lengths.sum() * self._grid.voxel_ml),
            channels=self._titles,
            window_hu=window_hu,
            component_count=component_count,
        )

    def _montage_axis(self) -> int | None:
        """The axis normal to the slices, if they are too thick or too few to show other planes."""
        if min(self._grid.shape) <= MAX_FLAT_SLICES:
            return int(np.argmin(self._grid.shape))
        _, middle, coarsest = np.sort(self._grid.spacing_mm)
        is_thick = round(coarsest / middle, 2) >= THICK_SLICE_RATIO
        return int(np.argmax(self._grid.spacing_mm)) if is_thick else None

    def _region(self, normal: int, position: int, extents: Sequence[Integers]) -> Region:
        """A square around the component in one slice, shifted or cropped to fit in the scan."""
        spacing_mm, shape = self._grid.spacing_mm, self._grid.shape
        axes = [axis for axis in range(3) if axis != normal]
        side_mm = max(
            ZOOM_OUT * max((np.ptp(extents[axis]) + 1) * spacing_mm[axis] for axis in axes),
            MIN_SCAN_FRACTION * min(shape[axis] * spacing_mm[axis] for axis in axes),
            MIN_VOXELS * min(spacing_mm[axes]),
        )
        region: list[int | slice] = [position] * 3
        for axis in axes:
            size = min(int(np.ceil(side_mm / spacing_mm[axis])), shape[axis])
            start = np.clip((extents[axis].sum() + 1 - size) // 2, 0, shape[axis] - size)
            region[axis] = slice(start, start + size)
        return tuple(region)

    def _masks(self, class_index: int, region: Region) -> tuple[Mask, Mask, Mask]:
        """The reference, the prediction as it was scored, and the ignored voxels in a region."""
        true_codes = upright(self._to_ras.apply(self._truth.codes)[region])
        predicted_codes = upright(self._to_ras.apply(self._predicted.codes)[region])
        ignored = true_codes == self._truth.ignored
        predicted = self._predicted.members[predicted_codes, class_index] & ~ignored
        return self._truth.members[true_codes, class_index], predicted, ignored

    def _grey_images(
        self, regions: Sequence[Region], labelled: Sequence[Mask]
    ) -> tuple[list[Images], tuple[float, float] | None]:
        """Each region's images, with one window for each channel; and the first CT window."""
        by_channel = []
        window_hu = None
        for channel, channel_is_ct in zip(self._channels, self._is_ct, strict=True):
            crops = [upright(channel[region]) for region in regions]
            if channel_is_ct:
                under_mask = [crop[mask] for crop, mask in zip(crops, labelled, strict=True)]
                window = ct_window(np.concatenate(under_mask))
                window_hu = window_hu or window
            else:
                window = percentile_window(np.concatenate(crops, axis=None))
            by_channel.append([to_grey(crop, *window) for crop in crops])
        return list(zip(*by_channel, strict=True)), window_hu

    def _slice(
        self, plane: tuple[int, int], images: Images, masks: tuple[Mask, Mask, Mask]
    ) -> Slice:
        normal, position = plane
        name, sides = PLANES[normal]
        is_flipped = normal in self._to_ras.flipped
        number = self._grid.shape[normal] - position if is_flipped else position + 1
        column_mm, row_mm = np.delete(self._grid.spacing_mm, normal).tolist()
        return Slice(name, number, sides, (row_mm, column_mm), images, *masks)


def _choose_components(true_voxels: Array, predicted_voxels: Array) -> list[int]:
    """Choose which components to show, given the size of each in the two masks.

    The reference's largest comes first, since there may be no space for another. Then comes the
    largest of each kind (in both masks, missed, spurious), and then the next largest of any kind.
    """
    sizes = np.maximum(true_voxels, predicted_voxels)
    by_size = np.argsort(-sizes, kind="stable")
    kinds = ((true_voxels > 0) + 2 * (predicted_voxels > 0))[by_size]
    chosen = [true_voxels.argmax()] if true_voxels.any() else []
    chosen += list(by_size[np.sort(np.unique(kinds, return_index=True)[1])])
    min_voxels = MIN_VOLUME_FRACTION * sizes.max(initial=0)
    chosen += [index for index in by_size[:MAX_COMPONENTS] if sizes[index] >= min_voxels]
    return [int(index) for index in dict.fromkeys(chosen)][:MAX_COMPONENTS]


def _best_position(true_areas: Integers, predicted_areas: Integers, union_areas: Integers) -> int:
    """The slice with the largest area, counting wrong voxels twice.

    If any slice passes through both masks, only such slices are considered.
    """
    wrong_areas = 2 * union_areas - true_areas - predicted_areas
    weights = union_areas + wrong_areas
    has_both = (true_areas > 0) & (predicted_areas > 0)
    if has_both.any():
        weights[~has_both] = 0
    return int(weights.argmax())


def _montage_positions(first: int, last: int, max_count: int, true_areas: Integers) -> list[int]:
    """Evenly spaced slices from `first` to `last`. One is moved if all would miss the reference."""
    positions = [round(at) for at in np.linspace(first, last, min(last - first + 1, max_count))]
    if true_areas.any() and not true_areas[positions].any():
        widest = int(true_areas.argmax())
        nearest = min(positions[1:-1], key=lambda position: abs(position - widest))
        positions[positions.index(nearest)] = widest
    return positions
