"""Helpers for streaming a volume in slabs of consecutive slices, to bound the memory used."""

from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

from segtrain.device import Device

T = TypeVar("T")
HOST = Device(torch.device("cpu"), memory_bytes=0)


class SliceBuffer(Generic[T]):
    """A sliding window on a stream of slices. Slices before the latest request are released."""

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
    """Divide `count` slices into slabs of at most `thickness` slices.

    If they are resampled from `source_count` slices, the limit also applies on the source's grid.
    """
    step = max(1, min(thickness, thickness * count // (source_count or count)))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def stacked(slices: Sequence[Tensor]) -> Tensor:
    """Stack slices into a slab. A single slice is not copied, so do not modify the result."""
    return slices[0][None] if len(slices) == 1 else torch.stack(list(slices))
