"""Capture and replay for the simulated device, with the rules of a CUDA graph.

A capture runs nothing: memory from before it is unchanged, and its results hold rubbish until the
first replay. A replay runs no Python of the work. It repeats each operation on the same memory,
with the host's numbers as they were. A graph keeps none of that memory alive, except its own.
"""

import weakref
from dataclasses import dataclass

import torch

RUBBISH = 0xFF  # NaN, in every float type


@dataclass(frozen=True)
class Place:
    """A tensor, as an address."""

    slot: int
    dtype: torch.dtype
    layout: tuple  # offset, shape, strides


@dataclass(frozen=True)
class HostNumber:
    """A tensor on the host, of which a kernel gets only the value."""

    tensor: torch.Tensor
    recorded: torch.Tensor


def each(kinds, function, value):
    """Several times quicker than torch's tree_map, which would be most of these tests' time."""
    if isinstance(value, (list, tuple)):
        return type(value)([each(kinds, function, item) for item in value])
    if isinstance(value, dict):
        return {key: each(kinds, function, item) for key, item in value.items()}
    return function(value) if isinstance(value, kinds) else value


class Graph:
    def __init__(self, is_on_card):
        self.refusals = []
        self._is_on_card = is_on_card
        self._operations = []
        self._slots = {}  # by a storage's address, which a later storage may reuse
        self._storages = []  # by slot: a weak reference, and the size
        self._outside = {}  # by slot: the bytes that memory from before the capture held

    def allocate(self, storage):
        self._slots[storage._cdata] = len(self._storages)
        self._storages.append((weakref.ref(storage), storage.nbytes()))

    def describe(self, arguments):
        return each(torch.Tensor, self._place, arguments)

    def record(self, op, described, results):
        self._operations.append((op, described, self.describe(results)))

    def _place(self, tensor):
        storage = tensor.untyped_storage()
        if not self._is_on_card(storage):
            return HostNumber(tensor, tensor.clone())
        if storage._cdata not in self._slots:
            self._outside[len(self._storages)] = storage.clone()
            self.allocate(storage)
        layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
        return Place(self._slots[storage._cdata], tensor.dtype, layout)

    def undo_capture(self, spoil_results=True):
        for slot, (reference, _) in enumerate(self._storages):
            if (storage := reference()) is not None:
                if slot in self._outside:
                    storage.copy_(self._outside[slot])
                elif spoil_results:
                    storage.fill_(RUBBISH)
        self._outside = dict.fromkeys(self._outside)

    @torch.no_grad()
    def replay(self, compute):
        memory = {slot: self._storages[slot][0]() for slot in self._outside}
        if any(storage is None for storage in memory.values()):
            raise RuntimeError("an illegal memory access: the graph's input has been freed")

        def load(place):
            if isinstance(place, HostNumber):
                if not torch.equal(place.tensor, place.recorded):
                    raise RuntimeError("a host value has changed since it was captured")
                return place.recorded
            if place.slot not in memory:
                size = self._storages[place.slot][1]
                memory[place.slot] = torch.UntypedStorage(size).fill_(RUBBISH)
            return torch.empty(0, dtype=place.dtype).set_(memory[place.slot], *place.layout)

        for op, described, places in self._operations:
            results, targets = [], []
            each(
                torch.Tensor,
                results.append,
                compute(op, *each((Place, HostNumber), load, described)),
            )
            each(Place, targets.append, places)
            for place, result in zip(targets, results, strict=True):
                memory[place.slot] = result.untyped_storage()
        for slot, (reference, _) in enumerate(self._storages):
            if slot in memory and slot not in self._outside and (kept := reference()) is not None:
                kept.copy_(memory[slot])
