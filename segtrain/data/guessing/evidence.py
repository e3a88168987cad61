"""What the voxels and headers of a few cases say about the files that `init` has found."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean, median_high

import numpy as np
from scipy import ndimage

from segtrain.errors import InputError
from segtrain.geometry import AXES, Array, Grid, Orientation
from segtrain.io import Mask, Scan, ScanSource, holds_labels, read_mask, read_scan

MAX_LABELS = 255
# With no more values than this, a file is a mask however they are scattered.
FEW_LABELS = 8
# In a scan most voxels differ from the next. In an atlas of 100 labels, up to a fifth do.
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
# How a mask lies on a scan. Each remark of the reader costs one from the best.
NO_FIT, FITS_BY_INDEX, FITS_EXACTLY = 0, 1, 4


def is_label_map(scan: Scan) -> bool:
    """Whether a volume has a background of zeros, and few whole values in patches."""
    lines = _lines(scan)
    values, counts = np.unique(lines, return_counts=True)
    if len(values) > MAX_LABELS or not (np.abs(values) < 0.5).any():
        return False
    if not (np.array_equal(values, values.round()) or holds_labels(scan)):
        return False
    background, here, following = values[counts.argmax()], lines[:-1], lines[1:]
    is_edge = (here != following)[(here != background) & (following != background)]
    return len(values) <= FEW_LABELS or bool(is_edge.sum() <= MAX_EDGE_SHARE * is_edge.size)


def differ_in_kind(first: Scan, second: Scan) -> bool:
    """Whether two scans are of other modalities or sequences, by their headers and intensities."""
    spacings = [np.sort(scan.volume.grid.spacing_mm) for scan in (first, second)]
    levels = [np.percentile(np.abs(_lines(scan).astype(float)), 99) for scan in (first, second)]
    return bool(
        first.modality != second.modality
        or (np.maximum(*spacings) > SAME_SPACING_RATIO * np.minimum(*spacings)).any()
        or max(levels) > SAME_INTENSITY_RATIO * min(levels)
    )


def _lines(scan: Scan) -> Array:
    """Some lines of voxels along the finest axis, which comes first."""
    grid = scan.volume.grid
    axis = min(range(3), key=lambda n: (grid.shape[n] == 1, grid.spacing_mm[n]))
    array = np.moveaxis(scan.volume.array, axis + 1, 0)
    rows, columns = (max(1, size // SAMPLED_LINES) for size in array.shape[2:])
    return array[:, :, ::rows, ::columns]


@dataclass(frozen=True, eq=False)
class _Outline:
    """The labels of a mask, cropped to their box. A mask of one label has True for it."""

    start: Array
    labels: Array
    size: int

    @classmethod
    def of(cls, labels: Array) -> "_Outline":
        boxes = ndimage.find_objects((labels != 0).view(np.uint8))
        box = boxes[0] if boxes else (slice(0, 0),) * 3
        cropped = labels[box].copy()
        size = int(np.count_nonzero(cropped))
        if size == np.count_nonzero(cropped == cropped.max(initial=1)):
            cropped = cropped != 0
        return cls(np.array([span.start for span in box]), cropped, size)

    def shared(self, other: "_Outline") -> int:
        low = np.maximum(self.start, other.start)
        high = np.minimum(self.start + self.labels.shape, other.start + other.labels.shape)
        if (high <= low).any():
            return 0
        own, its = (
            each.labels[tuple(map(slice, low - each.start, high - each.start))]
            for each in (self, other)
        )
        return int(np.count_nonzero(np.logical_and(own, its)))

    def dice(self, other: "_Outline") -> float:
        return 2 * self.shared(other) / max(1, self.size + other.size)


@dataclass(frozen=True, eq=False)
class _Space:
    """A grid of one case's scans, and the masks that can be placed on it."""

    grid: Grid
    source: ScanSource
    fits: dict[str, int] = field(default_factory=dict)
    outlines: dict[str, _Outline] = field(default_factory=dict)


class Sample:
    """One case, read. Its files are known by their keys. Damaged ones are left out."""

    def __init__(self, images: Mapping[str, Path], masks: Mapping[str, Path]) -> None:
        self.spaces: dict[str, _Space] = {}
        self.label_maps: set[str] = set()  # the images that look like masks
        self.supports: dict[str, _Outline] = {}  # where an image is not blank
        for key, path in images.items():
            try:
                self._add_image(key, read_scan(path))
            except InputError:
                continue
        for space in set(self.spaces.values()):
            for key, path in masks.items():
                space.fits[key], mask = _placed(path, space)
                if mask:
                    space.outlines[key] = _Outline.of(_labels(mask, space.grid))

    @property
    def shows_labels(self) -> bool:
        return any(own.size for space in self.spaces.values() for own in space.outlines.values())

    def _add_image(self, key: str, scan: Scan) -> None:
        volume = scan.volume
        alike = (space for space in self.spaces.values() if volume.reordered_like(space.grid))
        space = self.spaces[key] = next(alike, _Space(volume.grid, scan.source))
        if not scan.modality and is_label_map(scan):
            self.label_maps.add(key)
        array = Orientation.towards(space.grid, AXES).undo(volume.oriented(AXES).array[-1])
        is_probability = array.min() >= 0 and array.max() <= 1
        support = array > NEGLIGIBLE_PROBABILITY if is_probability else array != 0
        if support.mean() < 0.5:
            self.supports[key] = _Outline.of(support)


def _placed(path: Path, space: _Space) -> tuple[int, Mask | None]:
    try:
        mask = read_mask(path, space.grid, space.source, ignore=UNLABELLED)
        return FITS_EXACTLY - bool(mask.notes) - bool(mask.warnings), mask
    except InputError:
        pass
    try:
        return FITS_BY_INDEX, read_mask(path, space.grid, space.source, "index", UNLABELLED)
    except InputError:
        return NO_FIT, None


def _labels(mask: Mask, grid: Grid) -> Array:
    if mask.values is not None:
        return mask.values.array
    labels = np.zeros(grid.shape, np.uint16)
    for number, segment in enumerate(mask.segments, start=1):
        try:
            labels[segment.fill()] = number
        except InputError:  # It may be an ROI that nobody wants.
            continue
    return labels


@dataclass(frozen=True)
class Evidence:
    """Answers about images and masks, by their keys. Masks are compared on the grid of `image`."""

    samples: Sequence[Sample]

    def is_read(self, image: str) -> bool:
        return any(image in sample.spaces for sample in self.samples)

    def is_mask(self, image: str) -> bool:
        """A blank scan looks like a mask too, so most cases must say so."""
        votes = [image in sample.label_maps for sample in self.samples if image in sample.spaces]
        return 2 * sum(votes) > len(votes)

    def share_grid(self, image: str, other: str) -> bool:
        both = [s.spaces for s in self.samples if image in s.spaces and other in s.spaces]
        return bool(both) and all(spaces[image] is spaces[other] for spaces in both)

    def fit(self, image: str, mask: str) -> int:
        """That of the middling case: a few faulty ones are for `check` to name."""
        fits = [space.fits[mask] for space in self._spaces(image) if mask in space.fits]
        return median_high(fits) if fits else NO_FIT

    def gives_away(self, image: str, mask: str) -> bool:
        """Whether an image is blank outside the mask, as a soft or a masked copy of it is."""
        scores = [
            sample.supports[image].dice(outline) if image in sample.supports else 0
            for sample in self.samples
            if image in sample.spaces
            for key, outline in sample.spaces[image].outlines.items()
            if key == mask and outline.size
        ]
        return bool(scores) and mean(scores) > SAME_OUTLINE_DICE

    def is_binary(self, image: str, mask: str) -> bool:
        return all(own.labels.dtype == bool for (own,) in self._outlines(image, mask))

    def are_equal(self, image: str, mask: str, other: str) -> bool:
        pairs = list(self._outlines(image, mask, other))
        return any(own.size for own, _ in pairs) and all(
            np.array_equal(own.start, its.start) and np.array_equal(own.labels, its.labels)
            for own, its in pairs
        )

    def dice(self, image: str, mask: str, other: str) -> float:
        pairs = self._outlines(image, mask, other)
        return mean([own.dice(its) for own, its in pairs if own.size and its.size] or [0])

    def lies_inside(self, image: str, mask: str, other: str) -> bool:
        pairs = list(self._outlines(image, mask, other))
        inside = sum(own.shared(its) for own, its in pairs)
        return inside >= INSIDE_SHARE * sum(own.size for own, _ in pairs)

    def are_nested(self, image: str, mask: str, other: str) -> bool:
        return self.lies_inside(image, mask, other) or self.lies_inside(image, other, mask)

    def may_be_one_structure(self, image: str, mask: str, other: str) -> bool:
        """A small class inside a large one is no second outline of it."""
        dice = self.dice(image, mask, other)
        if dice > SAME_OUTLINE_DICE:
            return True
        return dice > SAME_STRUCTURE_DICE and not self.are_nested(image, mask, other)

    def parts_of(self, image: str, whole: str, masks: Sequence[str]) -> list[str]:
        """The masks that lie in a label map, if together they make up most of it."""
        parts = [mask for mask in masks if self.lies_inside(image, mask, whole)]
        covered = sum(own.size for part in parts for own, _ in self._outlines(image, part, whole))
        size = sum(own.size for (own,) in self._outlines(image, whole))
        return parts if 2 * covered > size else []

    def _spaces(self, image: str) -> list[_Space]:
        return [sample.spaces[image] for sample in self.samples if image in sample.spaces]

    def _outlines(self, image: str, *masks: str) -> Iterator[list[_Outline]]:
        for space in self._spaces(image):
            if all(mask in space.outlines for mask in masks):
                yield [space.outlines[mask] for mask in masks]
