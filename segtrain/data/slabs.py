"""Working through a stream of slices a slab at a time, in memory that does not grow with it."""

from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

from segtrain.device import Device

T = TypeVar("T")
HOST = Device(torch.device("cpu"), memory_bytes=0)


class SliceBuffer(Generic[T]):
    """Reads a stream as far as it is asked to, and forgets what lies before the last request."""

    def __init__(self, slices: Iterable[T]) -> None:
        self._stream = enumerate(slices)
        self._held: dict[int, T] = {}

    def get(self, indices: Sequence[int]) -> list[T]:
        first, last = min(indices), max(indices)
        while True:
            self._held = {index: kept for index, kept in self._held.items() if index >= first}
            if last in self._held:
                return [self._held[index] for index in indices]
            self._held.update([next(self._stream)])


def slabs_of(count: int, thickness: int, source_count: int | None = None) -> list[slice]:
    """Cut `count` slices into slabs, none of which spans more than `thickness` of either grid."""
    step = max(1, min(thickness, thickness * count // (source_count or count)))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def stacked(slices: Sequence[Tensor]) -> Tensor:
    """The slices as a slab. One slice is not copied, so the result must not be written to."""
    return slices[0][None] if len(slices) == 1 else torch.stack(list(slices))
