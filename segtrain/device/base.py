"""The `Device` interface, with helpers for host memory and for classifying device errors."""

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

from segtrain.device.rules import DTYPES, GIB, Precision, available_tensor_bytes, choose_precision
from segtrain.events import Note, OnEvent
from segtrain.geometry import Array

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by a tensor's dimensions


@dataclass(frozen=True)
class Device:
    """The CPU, or an accelerator that needs nothing special. `Cuda` adds what a GPU needs."""

    handle: torch.device
    memory_bytes: int  # how much of it may be used
    name: str = "cpu"
    has_bf16: bool = True
    present: bool = True  # False when planning for a GPU that this machine lacks
    has_bf16_instructions: bool = False  # A CPU without them emulates bf16 slowly.

    @property
    def kind(self) -> str:
        return self.handle.type

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"

    @property
    def available_bytes(self) -> int:
        """The memory that is available for tensors."""
        return available_tensor_bytes(self.kind, self.memory_bytes)

    @property
    def host(self) -> torch.device:
        """The device that offloaded tensors are moved to."""
        return torch.device("cpu")

    @property
    def can_capture(self) -> bool:
        return False

    @property
    def no_triton_reason(self) -> str | None:
        """Why Triton's kernels cannot run here, or None if they should."""
        return "this device is not a CUDA GPU"

    @property
    def software(self) -> str:
        """The library versions that a speed measurement depends on."""
        return f"torch {torch.__version__}"

    @property
    def distributed_backend(self) -> str:
        return "nccl" if self.kind == "cuda" and sys.platform == "linux" else "gloo"

    def precision(self, asked: str) -> Precision:
        is_assumed = not self.present and asked == "bf16"
        return choose_precision(asked, self.kind, self.has_bf16 or is_assumed)

    def may_try_bf16(self, asked: str) -> bool:
        """Whether a CPU may switch `auto` from fp32 to bf16, once that proves right and faster."""
        return asked == "auto" and self.has_bf16_instructions

    def autocast(self, precision: Precision) -> AbstractContextManager[Any]:
        if precision == "fp32":
            return torch.autocast("cpu", enabled=False)
        # A graph cannot capture autocast's cache, and a pass casts each weight only once anyway.
        return torch.autocast(self.kind, DTYPES[precision], cache_enabled=False)

    def place(self, module: torch.nn.Module, channels_last: bool = False) -> None:
        """Move a network to this device, and set the memory format of its filters.

        Channels-last is always faster on a CPU. On a GPU, it is faster only if the norms preserve
        it.
        """
        if any(t.device != self.handle for t in (*module.parameters(), *module.buffers())):
            module.to(self.handle)
        for weight in module.parameters():
            if weight.ndim in CHANNELS_LAST:
                is_last = channels_last or self.is_cpu
                layout = CHANNELS_LAST[weight.ndim] if is_last else torch.contiguous_format
                weight.data = weight.data.to(memory_format=layout)

    def upload(self, tensor: Tensor) -> Tensor:
        """Copy a tensor to this device, without waiting for the work that is queued there."""
        return tensor.to(self.handle)

    def upload_together(self, arrays: Sequence[Array]) -> list[Tensor]:
        """Upload several small arrays of any dtypes in a single copy."""
        tensors = [torch.from_numpy(np.array(array, order="C")) for array in arrays]
        if self.is_cpu or not arrays:
            return tensors
        starts = np.cumsum([0, *(math.ceil(array.nbytes / 16) * 16 for array in arrays)]).tolist()
        packed = np.zeros(starts[-1], np.uint8)
        for start, array in zip(starts, arrays, strict=False):
            packed[start : start + array.nbytes] = np.frombuffer(array.tobytes(), np.uint8)
        uploaded = self.upload(torch.from_numpy(packed))
        return [
            uploaded[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for start, tensor in zip(starts, tensors, strict=False)
        ]

    def download_later(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Return a function that gives the tensor on the host, without waiting for later work."""
        copy = tensor.to("cpu", copy=True)
        return lambda: copy

    def warm_up(self, work: Callable[[], object]) -> None:
        """Run `work` often enough to choose and compile its kernels before `capture`."""
        work()

    def capture(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Record the kernels of `work` without running them. Return a function that replays them.

        A replay uses the same memory each time, and Python values stay as they were recorded.
        """
        raise FastPathError(f"{self.name} has no graphs.")

    def tune(self, precision: Precision, is_3d: bool, on_event: OnEvent) -> None:
        """Set the process up for many passes of one shape."""
        if self.is_cpu:
            _keep_freed_memory()
            is_fast = precision == "fp32" or (precision == "bf16" and self.has_bf16_instructions)
            if not is_fast and precision not in self._noted_slow:
                self._noted_slow.add(precision)
                on_event(Note(f"{precision} is many times slower than fp32 on most CPUs."))

    @cached_property
    def _noted_slow(self) -> set[Precision]:
        return set()

    def cap(self, size_bytes: int) -> bool:
        """Make allocations beyond this size fail. Return False if the device cannot do that."""
        return False

    def used_bytes(self) -> int:
        return process_bytes()

    def reserved_bytes(self) -> int:
        """Return what counts against `cap`: the memory in use, plus fragmentation."""
        return self.used_bytes()

    def reset_peak(self) -> None:
        """Start a new measurement for `peak_bytes`."""

    def peak_bytes(self) -> int | None:
        """Return the peak tensor memory since `reset_peak`, or None if it is not tracked."""
        return None

    def release_memory(self) -> None:
        """Free the memory that the allocator has cached and no tensor uses."""


class FastPathError(RuntimeError):
    """A fused kernel or a graph cannot run here. Plain torch can still do the same work."""


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, as a sentence of limited length."""
    line = str(error).strip().partition("\n")[0] or type(error).__name__
    return line[:200].rstrip(".: ") + "."


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error means out of memory. Most libraries raise a plain RuntimeError for it."""
    signs = (
        "out of memory",
        "can't allocate memory",
        "not enough memory",
        "alloc_failed",
        "allocation_failed",
        # Torch reports these when no cuDNN algorithm could allocate its workspace.
        "unable to find an engine",
        "unable to find a valid cudnn algorithm",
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
    """Return the memory limits of this process's cgroup (v1 or v2) and of its ancestors.

    Slurm sets the limit on the job, and runs the process several levels below it.
    """
    limits = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            leaf = Path(group.lstrip("/"))
            for level in (leaf, *leaf.parents):
                file = root / "sys/fs/cgroup" / controllers / level / name
                with suppress(OSError, ValueError):  # "max" means no limit.
                    limits.append(int(file.read_text()))
    return limits


def _keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the kernel, only to fault it in again."""
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    if libc and hasattr(libc, "mallopt"):
        trim_threshold, mmap_threshold = -1, -3
        libc.mallopt(trim_threshold, GIB)
        libc.mallopt(mmap_threshold, 32 * 2**20)
