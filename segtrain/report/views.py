"""Choosing what a preview shows: three orthogonal slices through a case, and their grey window."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from segtrain.geometry import AXES, Array, Grid, Volume
from segtrain.labels import LabelMap, count_codes, look_up

# By the RAS axis that is normal to it: each plane's name, and the patient's directions at the left,
# right, top and bottom of its picture.
PLANES = {2: ("Axial", "RLAP"), 1: ("Coronal", "RLSI"), 0: ("Sagittal", "APSI")}
MAX_SIDE_PIXELS = 256

MAX_SAMPLES_PER_AXIS = 64
# In choosing the slices, a wrong voxel weighs as much as this many correct ones. A poor prediction
# then shows its largest error, and a good one shows the anatomy.
ERROR_WEIGHT = 3

# Of CT, MR and PET, only CT has many values below this, from fat and air.
CT_BELOW = -50
SOFT_TISSUE_HU = (-160, 240)
LUNG_TO_BONE_HU = (-1000, 1200)


@dataclass(frozen=True, eq=False)
class MaskSlice:
    """One slice of a `LabelMap`."""

    codes: Array  # (row, column)
    members: NDArray[np.bool_]  # (code, class)
    ignored: int | None

    @property
    def classes(self) -> list[int]:
        """The indices of the classes that appear in this slice."""
        is_present = self.members[np.unique(self.codes)].any(axis=0)
        return [int(index) for index in np.flatnonzero(is_present)]


@dataclass(frozen=True, eq=False)
class View:
    """One slice of one channel with its masks, as (row, column) in radiological orientation."""

    plane: str
    sides: str  # as in `PLANES`
    image: NDArray[np.uint8]
    truth: MaskSlice | None
    predicted: MaskSlice | None
    spacing_mm: tuple[float, float]
    channel: str = ""  # empty if the scan has only one

    @property
    def size_mm(self) -> tuple[float, float]:
        """The width and the height."""
        rows, columns = self.image.shape
        return columns * self.spacing_mm[1], rows * self.spacing_mm[0]


@dataclass(frozen=True, eq=False)
class Views:
    """Three planes through one point, for each channel. They hold no reference to the scan."""

    slices: tuple[View, ...]

    @property
    def classes(self) -> list[int]:
        """The indices of the classes that appear in any slice."""
        masks = [mask for view in self.slices for mask in (view.truth, view.predicted) if mask]
        return sorted({index for mask in masks for index in mask.classes})

    def with_classes(self, members: NDArray[np.bool_]) -> "Views":
        """A copy in which `members` maps the reference's codes to classes."""
        slices = [
            replace(view, truth=replace(view.truth, members=members)) if view.truth else view
            for view in self.slices
        ]
        return Views(tuple(slices))


def slice_views(
    image: Volume, truth: LabelMap | None, predicted: LabelMap | None, channels: Sequence[str] = ()
) -> Views:
    """Slice every channel and both masks through the labelled anatomy and the largest errors."""
    scan = image.oriented(AXES)
    if truth and predicted:
        predicted = predicted.without(truth.unknown)
    truth, predicted = _on_grid(truth, scan.grid), _on_grid(predicted, scan.grid)
    point = _focus(truth, predicted) or tuple(size // 2 for size in scan.grid.shape)
    steps = [math.ceil(size / MAX_SIDE_PIXELS) for size in scan.grid.shape]

    def take(array: Array, normal: int) -> Array:
        # The subsampling is offset so as to keep the point, which may be all of a small lesion.
        index: list[int | slice] = [slice(point[a] % steps[a], None, steps[a]) for a in range(3)]
        index[normal] = point[normal]
        return upright(array[tuple(index)]).copy()

    def take_mask(mask: LabelMap | None, normal: int) -> MaskSlice | None:
        return MaskSlice(take(mask.codes, normal), mask.members, mask.ignored) if mask else None

    masks = {normal: (take_mask(truth, normal), take_mask(predicted, normal)) for normal in PLANES}
    views = []
    for channel, title in zip(scan.array, channel_titles(len(scan.array), channels), strict=True):
        values = {normal: take(channel, normal) for normal in PLANES}
        shown = np.concatenate(list(values.values()), axis=None)
        if is_ct(shown):
            window = ct_window(_labelled_values(channel, truth or predicted, point))
        else:
            window = percentile_window(shown)
        for normal, (plane, sides) in PLANES.items():
            column_mm, row_mm = np.delete(scan.grid.spacing_mm * steps, normal).tolist()
            grey = to_grey(values[normal], *window)
            views.append(View(plane, sides, grey, *masks[normal], (row_mm, column_mm), title))
    return Views(tuple(views))


def upright(plane: Array) -> Array:
    """Reorient a slice of a RAS array to (row, column) in radiological orientation."""
    return plane[::-1, ::-1].T


def channel_titles(count: int, names: Sequence[str]) -> Sequence[str]:
    """The title of each channel in a picture. A single channel gets an empty title."""
    if count == 1:
        return [""]
    return names if len(names) == count else [f"channel {number}" for number in range(count)]


def _on_grid(mask: LabelMap | None, grid: Grid) -> LabelMap | None:
    if mask is None:
        return None
    codes = Volume(mask.codes, mask.grid).resampled(grid, "nearest").array
    return replace(mask, codes=codes, grid=grid)


def _labelled_values(scan: Array, mask: LabelMap | None, point: Sequence[int]) -> Array:
    """The intensities under the mask in the axial slice through `point`."""
    if mask is None:
        return np.empty(0)
    labelled = np.asarray(mask.members.any(axis=1))[mask.codes[..., point[2]]]
    return np.asarray(scan[..., point[2]][labelled])


def _focus(truth: LabelMap | None, predicted: LabelMap | None) -> tuple[int, ...] | None:
    """The labelled voxel whose three planes show the most, if any. The masks are in RAS order."""
    # A single mask is compared with itself.
    first, second = truth or predicted, predicted or truth
    if first is None or second is None:
        return None
    positions = _labelled_positions({first, second})
    if not positions[0].size:
        return None
    sample = np.ix_(*positions)
    weights = _voxel_weights(first, second, first.codes[sample], second.codes[sample])
    k = weights.sum(axis=(0, 1)).argmax()
    shown = np.outer(weights.sum(axis=(1, 2)), weights.sum(axis=(0, 2)))
    i, j = np.unravel_index((shown * (weights[..., k] > 0)).argmax(), shown.shape)
    return int(positions[0][i]), int(positions[1][j]), int(positions[2][k])


def _labelled_positions(masks: set[LabelMap]) -> list[NDArray[np.intp]]:
    """For each axis, an even sample of the indices of the slices that contain any class."""
    is_labelled = [np.zeros(size, bool) for size in next(iter(masks)).codes.shape]
    for mask in masks:
        has_class = np.asarray(mask.members.any(axis=1))
        labelled = mask.codes if has_class[1:].all() else look_up(has_class, mask.codes)
        # NumPy reduces along a negative stride many times more slowly, so undo the flips first.
        flipped = tuple(axis for axis in range(3) if labelled.strides[axis] < 0)
        stored = np.flip(labelled, flipped)
        plane = stored.max(axis=2)
        profiles = plane.max(axis=1), plane.max(axis=0), stored.max(axis=(0, 1))
        for axis, profile in enumerate(profiles):
            is_labelled[axis] |= (profile[::-1] if axis in flipped else profile) > 0
    positions = map(np.flatnonzero, is_labelled)
    return [along[:: math.ceil(along.size / MAX_SAMPLES_PER_AXIS) or 1] for along in positions]


def _voxel_weights(
    first: LabelMap, second: LabelMap, first_codes: Array, second_codes: Array
) -> Array:
    """How important each sampled voxel is to show. Errors and small classes weigh more."""
    class_voxels = count_codes(first_codes, len(first.members)) @ first.members
    class_voxels += count_codes(second_codes, len(second.members)) @ second.members
    class_weights = 1 / np.sqrt(np.maximum(class_voxels, 1))
    in_both = (first.members * class_weights) @ second.members.T
    only_first = (first.members * class_weights) @ ~second.members.T
    only_second = (~first.members * class_weights) @ second.members.T
    by_code_pair = in_both + ERROR_WEIGHT * (only_first + only_second)
    if first.ignored is not None:
        by_code_pair[first.ignored] = 0
    return np.asarray(by_code_pair[first_codes, second_codes])


def is_ct(values: Array) -> bool:
    values = _finite(values)
    return bool(values.size and np.percentile(values, 2) < CT_BELOW)


def ct_window(labelled: Array) -> tuple[float, float]:
    """The soft-tissue window, or a wide one if the values under the mask are lung or bone."""
    labelled = _finite(labelled)
    low, high = SOFT_TISSUE_HU
    is_soft_tissue = not labelled.size or low < np.median(labelled) < high
    return SOFT_TISSUE_HU if is_soft_tissue else LUNG_TO_BONE_HU


def percentile_window(shown: Array) -> tuple[float, float]:
    """The values to draw as black and as white, for a scan that is not a CT."""
    shown = _finite(shown)
    if not shown.size or shown.min() == shown.max():
        return 0, 1
    black = np.percentile(shown, 0.5)
    # White excludes the background, since the body may be a small part of the scan.
    white = np.percentile(shown[shown > shown.min()], 99.5)
    return float(black if black < white else shown.min()), float(white)


def to_grey(values: Array, black: float, white: float) -> NDArray[np.uint8]:
    scaled = np.clip((values.astype(float) - black) / (white - black), 0, 1)
    return np.asarray(np.rint(255 * np.nan_to_num(scaled)), np.uint8)


def _finite(values: Array) -> Array:
    return np.asarray(values[np.isfinite(values)], float)
