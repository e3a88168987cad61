"""One class of a label map, cut down to its bounding box."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from segtrain.labels import Box, LabelMap, code_boxes, enclosing, look_up, memory_order


@dataclass(frozen=True, eq=False)
class BoxedMask:
    """A mask that is false everywhere outside `box`, and stored only inside it."""

    box: Box
    inside: NDArray[np.bool_]

    def indices(self) -> NDArray[np.intp]:
        """The true voxels (n, 3), on the whole grid."""
        order = memory_order(self.inside)
        stored = self.inside.transpose(order)
        indices = np.column_stack(np.unravel_index(np.flatnonzero(stored), stored.shape))
        return np.asarray(indices[:, np.argsort(order)] + [side.start for side in self.box])

    def surface(self) -> "BoxedMask":
        """The voxels with a face towards the outside of the mask."""
        mask = self.inside
        interior = np.zeros_like(mask)
        core = interior[1:-1, 1:-1, 1:-1]
        np.logical_and(mask[:-2, 1:-1, 1:-1], mask[2:, 1:-1, 1:-1], out=core)
        core &= mask[1:-1, :-2, 1:-1] & mask[1:-1, 2:, 1:-1]
        core &= mask[1:-1, 1:-1, :-2] & mask[1:-1, 1:-1, 2:]
        return BoxedMask(self.box, mask & ~interior)


def class_masks(labels: LabelMap, truth: LabelMap | None = None) -> Iterator[BoxedMask | None]:
    """Each class in turn, less the voxels that `truth` ignores. None if no voxel has the class."""
    boxes = code_boxes(labels)
    for is_member in labels.members.T:
        codes = [code for code in boxes if is_member[code]]
        if not codes:
            yield None
            continue
        box = enclosing([boxes[code] for code in codes])
        part = labels.codes[box]
        inside = part == codes[0] if len(codes) == 1 else look_up(is_member, part)
        if truth is not None and truth.ignored is not None:
            inside &= truth.codes[box] != truth.ignored
        yield BoxedMask(box, inside) if inside.any() else None
