"""Read a few cases, to check the guesses of `segtrain init` against voxels and headers."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean, median_high

import numpy as np
from scipy import ndimage

from segtrain.errors import InputError
from segtrain.geometry import AXES, Array, Grid, Orientation
from segtrain.io import Mask, Scan, ScanSource, holds_labels, read_mask, read_scan

MAX_LABELS = 255
# A file with at most this many values is a mask, however they are scattered.
FEW_LABELS = 8
# In a scan, most voxels differ from their neighbour. In an atlas of 100 labels, up to a fifth do.
MAX_EDGE_SHARE = 0.3
SAMPLED_LINES = 64  # along each of two axes
UNLABELLED = -1
NEGLIGIBLE_PROBABILITY = 0.02
# Two raters of small lesions agree to a Dice of about 0.5, and neighbouring organs to under 0.1.
SAME_STRUCTURE_DICE = 0.3
SAME_OUTLINE_DICE = 0.5
INSIDE_SHARE = 0.9
SAME_SPACING_RATIO = 1.1
SAME_INTENSITY_RATIO = 1.5
# Scores for how well a mask aligns with a scan. Notes and warnings from reading it each cost one.
NO_FIT, FITS_BY_INDEX, FITS_EXACTLY = 0, 1, 4


def is_label_map(scan: Scan) -> bool:
    """Return whether a volume contains zeros and a few integers that form uniform regions."""
    lines = _sample_lines(scan)
    values, counts = np.unique(lines, return_counts=True)
    if len(values) > MAX_LABELS or not (np.abs(values) < 0.5).any():
        return False
    if not (np.array_equal(values, values.round()) or holds_labels(scan)):
        return False
    background = values[counts.argmax()]
    voxels, neighbours = lines[:-1], lines[1:]
    is_edge = (voxels != neighbours)[(voxels != background) & (neighbours != background)]
    return len(values) <= FEW_LABELS or bool(is_edge.sum() <= MAX_EDGE_SHARE * is_edge.size)


def differ_in_contrast(first: Path, second: Path) -> bool:
    """Return whether two scans differ in modality or sequence, by header, spacing or intensity."""
    try:
        scans = [read_scan(first), read_scan(second)]
    except InputError:
        return False
    spacings = [np.sort(scan.volume.grid.spacing_mm) for scan in scans]
    levels = [np.percentile(np.abs(_sample_lines(scan).astype(float)), 99) for scan in scans]
    return bool(
        scans[0].modality != scans[1].modality
        or (np.maximum(*spacings) > SAME_SPACING_RATIO * np.minimum(*spacings)).any()
        or max(levels) > SAME_INTENSITY_RATIO * min(levels)
    )


def _sample_lines(scan: Scan) -> Array:
    """Return evenly spaced lines of voxels along the finest axis, with that axis first."""
    grid = scan.volume.grid
    axis = min(range(3), key=lambda n: (grid.shape[n] == 1, grid.spacing_mm[n]))
    array = np.moveaxis(scan.volume.array, axis + 1, 0)
    row_step, column_step = (max(1, size // SAMPLED_LINES) for size in array.shape[2:])
    return array[:, :, ::row_step, ::column_step]


@dataclass(frozen=True, eq=False)
class _CroppedMask:
    """A mask cropped to the bounding box of its foreground."""

    start: Array
    labels: Array  # boolean if the mask has only one label
    size: int  # of the foreground, in voxels

    @classmethod
    def of(cls, labels: Array) -> "_CroppedMask":
        boxes = ndimage.find_objects((labels != 0).view(np.uint8))
        box = boxes[0] if boxes else (slice(0, 0),) * 3
        cropped = labels[box].copy()
        size = int(np.count_nonzero(cropped))
        if size == np.count_nonzero(cropped == cropped.max(initial=1)):
            cropped = cropped != 0
        return cls(np.array([span.start for span in box]), cropped, size)

    def overlap(self, other: "_CroppedMask") -> int:
        """Count the voxels that are foreground in both masks."""
        low = np.maximum(self.start, other.start)
        high = np.minimum(self.start + self.labels.shape, other.start + other.labels.shape)
        if (high <= low).any():
            return 0
        first, second = (
            mask.labels[tuple(map(slice, low - mask.start, high - mask.start))]
            for mask in (self, other)
        )
        return int(np.count_nonzero(np.logical_and(first, second)))

    def dice(self, other: "_CroppedMask") -> float:
        return 2 * self.overlap(other) / max(1, self.size + other.size)


@dataclass(frozen=True, eq=False)
class _Space:
    """A grid that some of a case's images share, with the case's masks read onto it."""

    grid: Grid
    source: ScanSource
    fits: dict[str, int] = field(default_factory=dict)
    masks: dict[str, _CroppedMask] = field(default_factory=dict)

    def add_mask(self, key: str, path: Path) -> None:
        """Read a mask by its position in the world or, failing that, by voxel index."""
        try:
            mask = read_mask(path, self.grid, self.source, ignore=UNLABELLED)
            self.fits[key] = FITS_EXACTLY - bool(mask.notes) - bool(mask.warnings)
        except InputError:
            try:
                mask = read_mask(path, self.grid, self.source, "index", UNLABELLED)
            except InputError:
                self.fits[key] = NO_FIT
                return
            self.fits[key] = FITS_BY_INDEX
        self.masks[key] = _CroppedMask.of(_label_map(mask, self.grid))


def _label_map(mask: Mask, grid: Grid) -> Array:
    if mask.values is not None:
        return mask.values.array
    labels = np.zeros(grid.shape, np.uint16)
    for number, segment in enumerate(mask.segments, start=1):
        with suppress(InputError):  # A faulty ROI may be one that will not be trained on.
            labels[segment.fill()] = number
    return labels


class Sample:
    """The files of one case, read and stored under the caller's keys. Damaged ones are skipped."""

    def __init__(self, images: Mapping[str, Path], masks: Mapping[str, Path]) -> None:
        self.spaces: dict[str, _Space] = {}
        self.label_maps: set[str] = set()  # the images that look like masks
        self.nonzero: dict[str, _CroppedMask] = {}  # only for images that are mostly zero
        for key, path in images.items():
            with suppress(InputError):
                self._add_image(key, read_scan(path))
        for space in set(self.spaces.values()):
            for key, path in masks.items():
                space.add_mask(key, path)

    @property
    def has_foreground(self) -> bool:
        return any(mask.size for space in self.spaces.values() for mask in space.masks.values())

    def _add_image(self, key: str, scan: Scan) -> None:
        volume = scan.volume
        same_grid = (space for space in self.spaces.values() if volume.reordered_like(space.grid))
        space = self.spaces[key] = next(same_grid, _Space(volume.grid, scan.source))
        if not scan.modality and is_label_map(scan):
            self.label_maps.add(key)
        array = Orientation.towards(space.grid, AXES).undo(volume.oriented(AXES).array[-1])
        is_probability = array.min() >= 0 and array.max() <= 1
        nonzero = array > NEGLIGIBLE_PROBABILITY if is_probability else array != 0
        if nonzero.mean() < 0.5:
            self.nonzero[key] = _CroppedMask.of(nonzero)


@dataclass(frozen=True)
class Evidence:
    """Answers questions about images and masks, given by their keys, over several cases.

    Masks are compared with one another on the grid of `image`.
    """

    samples: Sequence[Sample]

    def is_readable(self, image: str) -> bool:
        return bool(self._spaces(image))

    def is_mask(self, image: str) -> bool:
        """Return whether the image is a label map in most cases. One blank scan is not enough."""
        votes = [image in sample.label_maps for sample in self.samples if image in sample.spaces]
        return 2 * sum(votes) > len(votes)

    def share_grid(self, image: str, other: str) -> bool:
        both = [s.spaces for s in self.samples if image in s.spaces and other in s.spaces]
        return bool(both) and all(spaces[image] is spaces[other] for spaces in both)

    def fit(self, image: str, mask: str) -> int:
        """Return the median alignment score. `segtrain check` reports individual faulty cases."""
        fits = [space.fits[mask] for space in self._spaces(image) if mask in space.fits]
        return median_high(fits) if fits else NO_FIT

    def reveals_mask(self, image: str, mask: str) -> bool:
        """Return whether the image is zero outside the mask, like a soft mask or a masked scan."""
        scores = []
        for sample in self.samples:
            cropped = sample.spaces[image].masks.get(mask) if image in sample.spaces else None
            if cropped and cropped.size:
                scores.append(sample.nonzero[image].dice(cropped) if image in sample.nonzero else 0)
        return bool(scores) and mean(scores) > SAME_OUTLINE_DICE

    def is_binary(self, image: str, mask: str) -> bool:
        return all(cropped.labels.dtype == bool for (cropped,) in self._masks(image, mask))

    def are_equal(self, image: str, mask: str, other: str) -> bool:
        pairs = list(self._masks(image, mask, other))
        return any(a.size for a, _ in pairs) and all(
            np.array_equal(a.start, b.start) and np.array_equal(a.labels, b.labels)
            for a, b in pairs
        )

    def dice(self, image: str, mask: str, other: str) -> float:
        """Return the mean Dice over the cases in which neither mask is empty."""
        pairs = self._masks(image, mask, other)
        return mean([a.dice(b) for a, b in pairs if a.size and b.size] or [0])

    def are_nested(self, image: str, mask: str, other: str) -> bool:
        return self._is_inside(image, mask, other) or self._is_inside(image, other, mask)

    def may_be_one_structure(self, image: str, mask: str, other: str) -> bool:
        """Return whether two masks overlap as two raters' would, and not as a lesion and organ."""
        dice = self.dice(image, mask, other)
        if dice > SAME_OUTLINE_DICE:
            return True
        return dice > SAME_STRUCTURE_DICE and not self.are_nested(image, mask, other)

    def parts_of(self, image: str, whole: str, masks: Sequence[str]) -> list[str]:
        """Return the masks that lie inside the label map `whole`, if they cover most of it."""
        parts = [mask for mask in masks if self._is_inside(image, mask, whole)]
        covered = sum(a.size for part in parts for a, _ in self._masks(image, part, whole))
        size = sum(cropped.size for (cropped,) in self._masks(image, whole))
        return parts if 2 * covered > size else []

    def _is_inside(self, image: str, inner: str, outer: str) -> bool:
        pairs = list(self._masks(image, inner, outer))
        return sum(a.overlap(b) for a, b in pairs) >= INSIDE_SHARE * sum(a.size for a, _ in pairs)

    def _spaces(self, image: str) -> list[_Space]:
        return [sample.spaces[image] for sample in self.samples if image in sample.spaces]

    def _masks(self, image: str, *keys: str) -> Iterator[list[_CroppedMask]]:
        """Yield the masks with these keys, for each case that has all of them."""
        for space in self._spaces(image):
            if all(key in space.masks for key in keys):
                yield [space.masks[key] for key in keys]
