"""The peak tensor memory of any callable: estimated on fake tensors, or measured."""

import itertools
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from segtrain.device import Device

M = TypeVar("M", bound=torch.nn.Module)


class Tally(TorchDispatchMode):
    """Counts the storages that operators return, for as long as they live.

    Tensors on the meta device are not counted: in an estimate, it stands for the host.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live_bytes = 0
        self.peak_bytes = 0
        self._counted: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is not torch.ops.prim.device.default:
            for leaf in tree_leaves(result):
                if isinstance(leaf, torch.Tensor) and leaf.device.type != "meta":
                    self._count(leaf.untyped_storage())
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        key, size = storage._cdata, storage.nbytes()
        if key not in self._counted:
            self._counted.add(key)
            self.live_bytes += size
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)
            weakref.finalize(storage, self._forget, key, size)

    def _forget(self, key: int, size: int) -> None:
        self._counted.remove(key)
        self.live_bytes -= size


@contextmanager
def estimating() -> Iterator[Tally]:
    """Inside, tensors have shapes but no values, so any size takes no memory and little time.

    The tally is a lower bound for a GPU: it sees no workspace, context or fragmentation.
    """
    with FakeTensorMode(allow_non_fake_inputs=True), Tally() as tally:
        yield tally


def faked(module: M) -> M:
    """Inside `estimating`: the module, with fake tensors in place of its weights and buffers."""
    fakes: dict[torch.Tensor, Any] = {}
    for layer in module.modules():
        for tensors in (layer._parameters, layer._buffers):
            for name, real in tensors.items():
                if real is not None:
                    fake = torch.empty(real.shape, dtype=real.dtype)
                    if isinstance(real, torch.nn.Parameter):
                        fake = torch.nn.Parameter(fake, real.requires_grad)
                    tensors[name] = fakes.setdefault(real, fake)
    return module


def count_peak(work: Callable[[], object]) -> int:
    """The most bytes in the real tensors that operators return, without their inner scratch."""
    with Tally() as tally:
        work()
    return int(tally.peak_bytes)


def measure_peak(work: Callable[[], object], device: Device) -> int:
    """The most bytes that `work` holds in new tensors at once, as the allocator reports it."""
    if not device.is_cpu:
        device.release_memory()
        before = device.used_bytes()
        device.reset_peak()
        work()
        return (device.peak_bytes() or before) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    return int(max(itertools.accumulate(changes), default=0))
