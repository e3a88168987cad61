"""Label maps that can hold exclusive, nested and overlapping classes, and the classes' colours."""

import colorsys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from segtrain.geometry import Array, Grid

Box = tuple[slice, ...]
Colour = tuple[int, ...]  # red, green and blue, from 0 to 255

# Bright against a grey scan. The first few also differ to a colour-blind eye.
COLOURS = ("ff9f1c", "2ec4ff", "ff5fc8", "5ee87a", "ffee4a", "a78bff", "ff4d4d", "1fe0c8")
GOLDEN_RATIO = 0.618034

# np.bincount copies its input to 64 bits, so it is fed this many voxels at a time.
CHUNK_VOXELS = 1 << 20


@dataclass(frozen=True, eq=False)
class LabelMap:
    """A small unsigned code for each voxel, and a table of the classes that each code stands for.

    Its size does not depend on the number of classes. Code 0 is the background, which is no
    class. Several codes may stand for the same classes.
    """

    codes: Array  # (i, j, k), with any strides
    grid: Grid
    members: NDArray[np.bool_]  # (code, class)
    ignored: int | None = None  # the code of voxels that were not labelled; it is in no class
    unknown: frozenset[int] = frozenset()  # the classes that were not annotated in this case

    def without(self, classes: Collection[int]) -> "LabelMap":
        """Return this label map with these classes emptied."""
        if not classes:
            return self
        members = self.members.copy()
        members[:, list(classes)] = False
        return replace(self, members=members)

    def mask(self, class_index: int) -> NDArray[np.bool_]:
        return look_up(self.members[:, class_index], self.codes)

    @cached_property
    def code_voxels(self) -> NDArray[np.int64]:
        return count_codes(self.codes, len(self.members))

    @property
    def class_voxels(self) -> NDArray[np.int64]:
        return self.code_voxels @ self.members.astype(np.int64)


def class_colour(index: int) -> Colour:
    """The colour of the class with this index, in every picture and file."""
    if index < len(COLOURS):
        return tuple(bytes.fromhex(COLOURS[index]))
    saturation, value = ((0.9, 0.8), (0.4, 1.0), (0.75, 1.0))[index % 3]
    channels = colorsys.hsv_to_rgb(index * GOLDEN_RATIO % 1, saturation, value)
    return tuple(round(255 * channel) for channel in channels)


def stacked_frames(frames: Sequence[LabelMap]) -> LabelMap:
    """Stack a time series into codes of shape (frame, i, j, k), which only writers accept."""
    tables = [frame.members for frame in frames]
    members, new_codes = np.unique(np.vstack(tables), axis=0, return_inverse=True)
    new_codes = new_codes.ravel().astype(np.min_scalar_type(len(members) - 1))
    by_frame = np.split(new_codes, np.cumsum([len(table) for table in tables[:-1]]))
    codes = [look_up(table, frame.codes) for table, frame in zip(by_frame, frames, strict=True)]
    return LabelMap(np.stack(codes), frames[0].grid, members)


def count_codes(codes: Array, length: int) -> NDArray[np.int64]:
    """How many voxels hold each code below `length`."""
    counts = np.zeros(length, np.int64)
    for chunk in np.nditer(
        codes, ["external_loop", "buffered", "zerosize_ok"], buffersize=CHUNK_VOXELS
    ):
        counts += np.bincount(chunk, minlength=length)
    return counts


def look_up(table: Array, codes: Array) -> Array:
    """`table[codes]`, in the memory order of `codes`."""
    result = np.empty_like(codes, dtype=table.dtype)
    with np.nditer(
        [codes, result],
        ["external_loop", "buffered", "zerosize_ok"],
        [["readonly"], ["writeonly"]],
        buffersize=CHUNK_VOXELS,
    ) as chunks:
        for chunk, out in chunks:
            out[...] = table.take(chunk)
    return result


def code_boxes(labels: LabelMap) -> dict[int, Box]:
    """The bounding box of each code that occurs, other than the background."""
    from scipy import ndimage

    order = memory_order(labels.codes)
    boxes = ndimage.find_objects(labels.codes.transpose(order), len(labels.members) - 1)
    return {
        code: tuple(box[order.index(axis)] for axis in range(3))
        for code, box in enumerate(boxes, start=1)
        if box is not None
    }


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in box)


def enclosing(boxes: list[Box]) -> Box:
    return tuple(
        slice(min(side.start for side in sides), max(side.stop for side in sides))
        for sides in zip(*boxes, strict=True)
    )


def memory_order(array: Array) -> list[int]:
    """The axes from the longest stride to the shortest: the fastest order to iterate in."""
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))


class Painter:
    """Merges masks that may overlap into one array, with a code for each combination of masks."""

    def __init__(self, codes: Array) -> None:
        self.codes = codes
        self.combinations: list[frozenset[int]] = [frozenset()]

    def add(
        self, number: int, mask: NDArray[np.bool_], where: tuple[int | slice, ...] = ()
    ) -> None:
        """Add `number` to the voxels of `codes[where]` that `mask` picks."""
        before = self.codes[where][mask]
        table = np.zeros(len(self.combinations), np.int64)
        for code in np.flatnonzero(count_codes(before, len(table))):
            combination = self.combinations[code] | {number}
            if combination not in self.combinations:
                self.combinations.append(combination)
            table[code] = self.combinations.index(combination)
        if len(self.combinations) - 1 > np.iinfo(self.codes.dtype).max:
            self.codes = self.codes.astype(np.min_scalar_type(len(self.combinations)))
        self.codes[where][mask] = look_up(table.astype(self.codes.dtype), before)
