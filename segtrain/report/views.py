"""Which of a scan's values are drawn black, and which white.

The voxel through which a case is best shown.

Three small cuts through a scan and its masks, chosen to show what matters.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from segtrain.geometry import AXES, Array, Grid, Volume
from segtrain.labels import LabelMap, count_codes, look_up

# Of CT, MR and PET, only CT has many values below this: fat and air.
CT_BELOW = -50
SOFT_TISSUE_HU = (-160, 240)
LUNG_TO_BONE_HU = (-1000, 1200)

SAMPLES_AN_AXIS = 64
# A wrong voxel counts for this many right ones, so a poor case shows its largest error and a good
# one shows its anatomy.
ERROR_WEIGHT = 3

MAX_SIDE_PIXELS = 256
# Name, the RAS axis that is cut across, and the sides: left, right, top and bottom of the picture.
PLANES = (("Axial", 2, "RLAP"), ("Coronal", 1, "RLSI"), ("Sagittal", 0, "APSI"))


def is_ct(values: Array) -> bool:
    values = _finite(values)
    return bool(values.size and np.percentile(values, 2) < CT_BELOW)


def ct_window(labelled: Array) -> tuple[float, float]:
    """Soft tissue, unless the values under the mask are mostly those of lung or bone."""
    labelled, (low, high) = _finite(labelled), SOFT_TISSUE_HU
    is_soft = not labelled.size or low < np.median(labelled) < high
    return SOFT_TISSUE_HU if is_soft else LUNG_TO_BONE_HU


def percentile_window(shown: Array) -> tuple[float, float]:
    shown = _finite(shown)
    if not shown.size or shown.min() == shown.max():
        return 0, 1
    # The top comes from the body alone, which may be a small part of an otherwise empty scan.
    black, white = np.percentile(shown, 0.5), np.percentile(shown[shown > shown.min()], 99.5)
    return float(black if black < white else shown.min()), float(white)


def to_grey(values: Array, black: float, white: float) -> NDArray[np.uint8]:
    scaled = np.clip((values.astype(float) - black) / (white - black), 0, 1)
    return np.asarray(np.rint(255 * np.nan_to_num(scaled)), np.uint8)


def _finite(values: Array) -> Array:
    return np.asarray(values[np.isfinite(values)], float)


def focus(truth: LabelMap | None, predicted: LabelMap | None) -> tuple[int, ...] | None:
    """A labelled voxel whose three planes show much. The masks are in RAS order."""
    first, second = truth or predicted, predicted or truth
    if first is None or second is None:
        return None
    positions = _occupied_positions({first, second})
    if not positions[0].size:
        return None
    sample = np.ix_(*positions)
    weights = _weights(first, second, first.codes[sample], second.codes[sample])
    k = weights.sum(axis=(0, 1)).argmax()
    shown = np.outer(weights.sum(axis=(1, 2)), weights.sum(axis=(0, 2)))
    i, j = np.unravel_index((shown * (weights[..., k] > 0)).argmax(), shown.shape)
    return int(positions[0][i]), int(positions[1][j]), int(positions[2][k])


def _occupied_positions(masks: set[LabelMap]) -> list[NDArray[np.intp]]:
    """For each axis, a sample of the positions at which some voxel has a class."""
    profiles = []
    for mask in masks:
        has_class = np.asarray(mask.members.any(axis=1))
        labelled = mask.codes if has_class[1:].all() else look_up(has_class, mask.codes)
        # Reducing a flipped axis is many times slower, so the flips are undone meanwhile.
        flipped = tuple(axis for axis in range(3) if labelled.strides[axis] < 0)
        stored = np.flip(labelled, flipped)
        plane = stored.max(axis=2)
        own = [plane.max(axis=1), plane.max(axis=0), stored.max(axis=(0, 1))]
        profiles.append([line[::-1] if a in flipped else line for a, line in enumerate(own)])
    occupied = [np.flatnonzero(np.any(lines, axis=0)) for lines in zip(*profiles, strict=True)]
    return [at[:: math.ceil(at.size / SAMPLES_AN_AXIS) or 1] for at in occupied]


def _weights(first: LabelMap, second: LabelMap, first_codes: Array, second_codes: Array) -> Array:
    """How much each voxel is worth showing. Those of small classes are worth more."""
    sizes = sum(
        count_codes(codes, len(mask.members)) @ mask.members
        for mask, codes in ((first, first_codes), (second, second_codes))
    )
    worth = 1 / np.sqrt(np.maximum(sizes, 1))
    right = (first.members * worth) @ second.members.T
    only_first = (first.members * worth) @ ~second.members.T
    only_second = (~first.members * worth) @ second.members.T
    by_pair = right + ERROR_WEIGHT * (only_first + only_second)
    if first.ignored is not None:
        by_pair[first.ignored] = 0
    return np.asarray(by_pair[first_codes, second_codes])


@dataclass(frozen=True, eq=False)
class MaskCut:
    codes: Array  # (row, column)
    members: NDArray[np.bool_]  # (code, class)
    ignored: int | None

    @property
    def classes(self) -> list[int]:
        """Those that are in the cut."""
        return [int(c) for c in np.flatnonzero(self.members[np.unique(self.codes)].any(axis=0))]


@dataclass(frozen=True, eq=False)
class Cut:
    """One plane, (row, column), the way up that a radiologist reads it."""

    name: str
    sides: str  # left, right, top, bottom
    image: NDArray[np.uint8]
    truth: MaskCut | None
    predicted: MaskCut | None
    spacing_mm: tuple[float, float]
    channel: str = ""  # if the scan has several

    @property
    def size_mm(self) -> tuple[float, float]:
        """Width and height."""
        rows, columns = self.image.shape
        return columns * self.spacing_mm[1], rows * self.spacing_mm[0]


@dataclass(frozen=True, eq=False)
class Views:
    """Each channel's three planes through one point. They keep no volume alive."""

    cuts: tuple[Cut, ...]

    @property
    def classes(self) -> list[int]:
        """Those that can be seen."""
        masks = [mask for cut in self.cuts for mask in (cut.truth, cut.predicted) if mask]
        return sorted({index for mask in masks for index in mask.classes})

    def with_classes(self, members: NDArray[np.bool_]) -> "Views":
        """With the reference's codes in other classes."""
        truths = (cut.truth and replace(cut.truth, members=members) for cut in self.cuts)
        return Views(tuple(replace(c, truth=t) for c, t in zip(self.cuts, truths, strict=True)))


def channel_titles(count: int, names: Sequence[str]) -> Sequence[str]:
    """What pictures call each channel. A lone one needs no title."""
    if count == 1:
        return [""]
    return names if len(names) == count else [f"channel {number}" for number in range(count)]


def slice_views(
    image: Volume, truth: LabelMap | None, predicted: LabelMap | None, channels: Sequence[str] = ()
) -> Views:
    """Cut every channel and the masks through the labelled anatomy and its errors."""
    scan = image.oriented(AXES)
    if truth and predicted:
        predicted = predicted.without(truth.unknown)
    truth, predicted = _on_grid(truth, scan.grid), _on_grid(predicted, scan.grid)
    point = focus(truth, predicted) or tuple(size // 2 for size in scan.grid.shape)
    steps = [math.ceil(size / MAX_SIDE_PIXELS) for size in scan.grid.shape]

    def cut(array: Array, across: int) -> Array:
        # Thinning starts so as to keep the point itself, which may be all of a small lesion.
        index = [
            p if a == across else slice(p % steps[a], None, steps[a]) for a, p in enumerate(point)
        ]
        return array[tuple(index)][::-1, ::-1].T.copy()

    def cut_mask(mask: LabelMap | None, across: int) -> MaskCut | None:
        return MaskCut(cut(mask.codes, across), mask.members, mask.ignored) if mask else None

    masks = {axis: (cut_mask(truth, axis), cut_mask(predicted, axis)) for axis in range(3)}
    cuts = []
    for channel, title in zip(scan.array, channel_titles(len(scan.array), channels), strict=True):
        shown = np.concatenate([cut(channel, axis).ravel() for axis in range(3)])
        labelled = _labelled_values(channel, truth or predicted, point)
        window = ct_window(labelled) if is_ct(shown) else percentile_window(shown)
        for name, across, sides in PLANES:
            column_mm, row_mm = np.delete(scan.grid.spacing_mm * steps, across).tolist()
            grey = to_grey(cut(channel, across), *window)
            cuts.append(Cut(name, sides, grey, *masks[across], (row_mm, column_mm), title))
    return Views(tuple(cuts))


def _on_grid(mask: LabelMap | None, grid: Grid) -> LabelMap | None:
    if mask is None:
        return None
    codes = Volume(mask.codes, mask.grid).resampled(grid, "nearest").array
    return replace(mask, codes=codes, grid=grid)


def _labelled_values(scan: Array, mask: LabelMap | None, point: Sequence[int]) -> Array:
    """The intensities under the mask in the axial cut."""
    if mask is None:
        return np.empty(0)
    labelled = np.asarray(mask.members.any(axis=1))[mask.codes[..., point[2]]]
    return np.asarray(scan[..., point[2]][labelled])
