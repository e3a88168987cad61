"""Telling a device's failures apart.

The host's own memory.

What the rest of segtrain asks of a device.
"""

import ctypes
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from segtrain.device.rules import DTYPES, GIB, Precision, choose_precision, tensor_room
from segtrain.events import Note, OnEvent
from segtrain.geometry import Array

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by a tensor's dimensions


class FastPathError(RuntimeError):
    """A fused kernel or a graph cannot run here. Plain torch can still do the same work."""


def first_line(error: BaseException) -> str:
    """The gist of one of torch's long messages, as a sentence."""
    line = str(error).strip().partition("\n")[0] or type(error).__name__
    return line[:200].rstrip(".: ") + "."


def is_out_of_memory(error: BaseException) -> bool:
    """Only torch's own GPU allocator raises OutOfMemoryError. The rest raise RuntimeError."""
    signs = (
        *("out of memory", "can't allocate memory", "not enough memory"),
        *("alloc_failed", "allocation_failed"),
        # What torch says when no algorithm of cuDNN's could get its workspace.
        *("unable to find an engine", "unable to find a valid cudnn algorithm"),
    )
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or (
        isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs)
    )


def process_bytes() -> int:
    """This process's resident memory, without the pages of mapped files."""
    memory: Any = psutil.Process().memory_info()  # Its fields differ by system.
    if hasattr(memory, "private"):  # Windows. Mapped pages are resident there, but not private.
        return int(min(memory.rss, memory.private))
    return int(memory.rss - getattr(memory, "shared", 0))


def free_host_bytes() -> int:
    """Memory that this process can still take, within its container's or its job's limit."""
    limits = [limit - process_bytes() for limit in cgroup_limits_bytes(Path("/"))]
    return max(0, min([int(psutil.virtual_memory().available), *limits]))


def cgroup_limits_bytes(root: Path) -> list[int]:
    """The memory limits of this process's control group and of those above it, in v1 and v2.

    Slurm limits a job, and runs the process some levels below. A container sees only its own.
    """
    limits = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            own = Path(group.lstrip("/"))
            for level in (own, *own.parents):
                with suppress(OSError, ValueError):  # "max" is no limit.
                    limits.append(
                        int((root / "sys/fs/cgroup" / controllers / level / name).read_text())
                    )
    return limits


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the kernel, only to fault it in again."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        trim_threshold, mmap_threshold = -1, -3
        libc.mallopt(trim_threshold, GIB)
        libc.mallopt(mmap_threshold, 32 * 2**20)


@dataclass(frozen=True)
class Device:
    """The CPU, or an accelerator that needs nothing special. `Cuda` adds what a GPU needs."""

    handle: torch.device
    memory_bytes: int  # how much of it may be used
    name: str = "cpu"
    has_bf16: bool = True
    present: bool = True  # False for a GPU that is only planned for
    has_bf16_instructions: bool = False  # of a CPU. Without them, bf16 is emulated, and slow.

    @property
    def kind(self) -> str:
        return self.handle.type

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"

    @property
    def available_bytes(self) -> int:
        return tensor_room(self.kind, self.memory_bytes)

    @property
    def host(self) -> torch.device:
        """Where tensors wait that are offloaded from this device."""
        return torch.device("cpu")

    @property
    def can_capture(self) -> bool:
        return False

    @property
    def no_triton_reason(self) -> str | None:
        """Why Triton's kernels cannot run here, or None if they should."""
        return "this is no CUDA GPU"

    @property
    def software(self) -> str:
        """The versions that a measurement of speed holds for."""
        return f"torch {torch.__version__}"

    @property
    def distributed_backend(self) -> str:
        return "nccl" if self.kind == "cuda" and sys.platform == "linux" else "gloo"

    def precision(self, asked: str) -> Precision:
        is_taken_on_trust = not self.present and asked == "bf16"
        return choose_precision(asked, self.kind, self.has_bf16 or is_taken_on_trust)

    def may_try_bf16(self, asked: str) -> bool:
        """On a CPU, `auto` is fp32 until bf16 has proved right and faster for the network."""
        return asked == "auto" and self.has_bf16_instructions

    def autocast(self, precision: Precision) -> AbstractContextManager[Any]:
        if precision == "fp32":
            return torch.autocast("cpu", enabled=False)
        # A graph cannot capture autocast's cache, and each weight is cast only once a pass anyway.
        return torch.autocast(self.kind, DTYPES[precision], cache_enabled=False)

    def place(self, module: torch.nn.Module, channels_last: bool = False) -> None:
        """Move a network here, and lay its filters out.

        Channels-last is always faster on a CPU. On a GPU, it is only with norms that keep it.
        """
        if any(t.device != self.handle for t in (*module.parameters(), *module.buffers())):
            module.to(self.handle)
        for weight in module.parameters():
            if layout := CHANNELS_LAST.get(weight.ndim):
                layout = layout if channels_last or self.is_cpu else torch.contiguous_format
                weight.data = weight.data.to(memory_format=layout)

    def upload(self, tensor: Tensor) -> Tensor:
        """The tensor on this device, with no wait for the work that is queued there."""
        return tensor.to(self.handle)

    def upload_together(self, arrays: Sequence[Array]) -> list[Tensor]:
        """Several small arrays of any types, in one copy."""
        tensors = [torch.from_numpy(np.array(array, order="C")) for array in arrays]
        if self.is_cpu or not arrays:
            return tensors
        starts = np.cumsum([0, *(math.ceil(array.nbytes / 16) * 16 for array in arrays)]).tolist()
        packed = np.zeros(starts[-1], np.uint8)
        for start, array in zip(starts, arrays, strict=False):
            packed[start : start + array.nbytes] = np.frombuffer(array.tobytes(), np.uint8)
        there = self.upload(torch.from_numpy(packed))
        return [
            there[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for start, tensor in zip(starts, tensors, strict=False)
        ]

    def download_later(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Queue a copy to the host. The function gives it, and waits for no later work."""
        copy = tensor.to("cpu", copy=True)
        return lambda: copy

    def warm_up(self, work: Callable[[], object]) -> None:
        """Do `work` as often as it takes to choose and compile its kernels for `capture`."""
        work()

    def capture(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Record the kernels of `work`, without running them. The function launches them all.

        It reads and writes the same memory each time, and the host's numbers stay as recorded.
        """
        raise FastPathError(f"{self.name} has no graphs.")

    def tune(self, precision: Precision, is_3d: bool, on_event: OnEvent) -> None:
        """Set the process up for many passes of one shape."""
        if self.is_cpu:
            keep_freed_memory()
            is_fast = precision == "fp32" or (precision == "bf16" and self.has_bf16_instructions)
            if not is_fast and precision not in self._said_slow:
                self._said_slow.add(precision)
                on_event(Note(f"{precision} is many times slower than fp32 on most CPUs."))

    @cached_property
    def _said_slow(self) -> set[Precision]:
        return set()

    def cap(self, size_bytes: int) -> bool:
        """Make allocations past this size fail. False where that cannot be done."""
        return False

    def used_bytes(self) -> int:
        return process_bytes()

    def reserved_bytes(self) -> int:
        """What counts against `cap`: the memory in use, and the gaps that cannot be given back."""
        return self.used_bytes()

    def reset_peak(self) -> None:
        """Start a new measurement for `peak_bytes`."""

    def peak_bytes(self) -> int | None:
        """The most that tensors have taken, where the device keeps count."""
        return None

    def release_memory(self) -> None:
        """Give back what an allocator holds and no tensor uses."""
