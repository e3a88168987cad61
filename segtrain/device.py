"""The device that does the work. This is the only file that names CUDA.

What depends on the card, on cuDNN or on the operating system is decided by the pure functions at
the top, so that it is tested on machines with no GPU.
"""

import ctypes
import gc
import importlib.util
import itertools
import os
import platform
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import psutil
import torch

from segtrain.errors import InputError
from segtrain.events import Alarm, Note, OnEvent

Precision = Literal["fp32", "fp16", "bf16"]
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}

GIB = 2**30
CONTEXT_BYTES = 600 * 2**20  # what CUDA and cuDNN take before the first tensor
WORKSPACE_FACTOR = 1.2  # cuDNN's workspaces and fragmentation, which estimates do not see
IMAGINED_BYTES = 16 * GIB
PINNED_BUFFERS, PINNED_BUFFER_BYTES = 8, 8 * 2**20
COMPILE_PAYS_AFTER_SECONDS = 30 * 60


def choose_precision(asked: str, kind: str, has_bf16: bool) -> Precision:
    if asked == "auto":
        return "fp32" if kind in ("cpu", "mps") else "bf16" if has_bf16 else "fp16"
    if asked == "bf16" and not has_bf16:
        raise InputError("this device has no bf16. Set the precision to fp16 or auto.")
    if asked not in DTYPES:
        raise InputError(f"the precision {asked!r} is unknown. Use auto, fp16, bf16 or fp32.")
    return asked  # type: ignore[return-value]


def safer_precision(precision: Precision, kind: str, has_bf16: bool) -> Precision | None:
    """What to go on in after an overflow."""
    if precision == "fp32":
        return None
    return "bf16" if precision == "fp16" and has_bf16 and kind != "cpu" else "fp32"


def avoids_cudnn(cudnn_version: int | None, precision: Precision, is_3d: bool) -> bool:
    """Torch works round a bug of cuDNN 9.8 to 9.14 with its own, slow, 3D convolution."""
    return is_3d and precision != "fp32" and 90800 <= (cudnn_version or 0) < 91500


def allocator_settings(system: str, release: str) -> str | None:
    """Expandable segments curb fragmentation. Windows' driver, which WSL uses too, lacks them."""
    is_linux = system == "linux" and "microsoft" not in release.lower()
    return "expandable_segments:True" if is_linux else None


def gpu_index(number: str, environment: Mapping[str, str]) -> int:
    """The GPU that was named, or under torchrun this rank's own."""
    if number and int(environment.get("LOCAL_WORLD_SIZE", "1")) > 1:
        raise InputError(
            f"the device is cuda:{number}, and ranks cannot share a GPU. Set the device to cuda, "
            "and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    return int(number or environment.get("LOCAL_RANK", "0"))


def compile_pays(kind: str, has_triton: bool, budget_seconds: float | None) -> bool:
    return kind == "cuda" and has_triton and (budget_seconds or 0) >= COMPILE_PAYS_AFTER_SECONDS


def tensor_room(kind: str, memory_bytes: int) -> int:
    """How many bytes of tensors fit in this much of a device's memory."""
    if kind != "cuda":
        return memory_bytes
    return max(0, int((memory_bytes - CONTEXT_BYTES) / WORKSPACE_FACTOR))


def missing_gpu_reason(built_for_cuda: bool, count: int, index: int) -> str | None:
    if not built_for_cuda:
        return "this torch was built without CUDA. Install a CUDA build, as pytorch.org describes"
    if count == 0:
        return "torch finds no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES"
    if index >= count:
        return f"there is no GPU {index}: torch finds {count}, numbered from 0"
    return None


def process_bytes() -> int:
    """This process's resident memory, without the pages of mapped files."""
    memory = psutil.Process().memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def free_host_bytes() -> int:
    """Memory that this process can still take, within its container's limit if it has one."""
    free = int(psutil.virtual_memory().available)
    try:
        with open("/sys/fs/cgroup/memory.max") as file:  # noqa: PTH123
            return min(free, int(file.read()) - process_bytes())
    except (OSError, ValueError):
        return free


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


@dataclass(frozen=True)
class Device:
    """The CPU, or an accelerator that needs nothing special. `Cuda` adds what a GPU needs."""

    handle: torch.device
    memory_bytes: int  # how much of it may be used
    name: str = "cpu"
    has_bf16: bool = True
    present: bool = True  # False for a GPU that is only planned for

    @property
    def kind(self) -> str:
        return self.handle.type

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"

    @property
    def room_bytes(self) -> int:
        return tensor_room(self.kind, self.memory_bytes)

    @property
    def fuses_optimizers(self) -> bool:
        return self.kind in ("cpu", "cuda")

    @property
    def distributed_backend(self) -> str:
        return "nccl" if self.kind == "cuda" and sys.platform == "linux" else "gloo"

    def precision(self, asked: str) -> Precision:
        is_taken_on_trust = not self.present and asked == "bf16"
        return choose_precision(asked, self.kind, self.has_bf16 or is_taken_on_trust)

    def should_compile(self, budget_seconds: float | None) -> bool:
        has_triton = importlib.util.find_spec("triton") is not None
        return compile_pays(self.kind, has_triton, budget_seconds)

    def autocast(self, precision: Precision) -> AbstractContextManager[Any]:
        if precision == "fp32":
            return torch.autocast("cpu", enabled=False)
        return torch.autocast(self.kind, DTYPES[precision])

    def place(self, module: torch.nn.Module) -> None:
        """Move a network here. Channels-last is faster on a CPU, and can be slower on a GPU."""
        if any(weight.device != self.handle for weight in module.parameters()):
            module.to(self.handle)
        if self.is_cpu:
            formats = {4: torch.channels_last, 5: torch.channels_last_3d}
            for weight in module.parameters():
                if weight.ndim in formats:
                    weight.data = weight.data.to(memory_format=formats[weight.ndim])

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.handle)

    def tune(self, precision: Precision, is_3d: bool, on_event: OnEvent) -> None:
        """Set the process up for many passes of one shape."""
        if self.is_cpu:
            _keep_freed_memory()
            if precision != "fp32" and precision not in self._said_slow:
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

    def reset_peak(self) -> None:
        """Start a new measurement for `peak_bytes`."""

    def peak_bytes(self) -> int | None:
        """The most that tensors have taken, where the device keeps count."""
        return None

    def release_memory(self) -> None:
        """Give back what an allocator holds, after running out."""


def _keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the kernel, only to fault it in again."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        trim_threshold, mmap_threshold = -1, -3
        libc.mallopt(trim_threshold, GIB)
        libc.mallopt(mmap_threshold, 32 * 2**20)


class Cuda(Device):
    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copy through a fixed pool of pinned buffers, without waiting for the GPU."""
        result = torch.empty(tensor.shape, dtype=tensor.dtype, device=self.handle)
        sources, targets = (
            t.contiguous().view(-1).view(torch.uint8).split(PINNED_BUFFER_BYTES)
            for t in (tensor, result)
        )
        for source, target in zip(sources, targets, strict=True):
            buffer, copied = next(self._pinned)
            copied.synchronize()
            target.copy_(buffer[: len(source)].copy_(source), non_blocking=True)
            copied.record(torch.cuda.current_stream(self.handle))
        return result

    @cached_property
    def _pinned(self) -> "itertools.cycle[tuple[torch.Tensor, torch.cuda.Event]]":
        # Made under inference mode, the pool could not be written to by a later training step.
        with torch.inference_mode(False):
            size = (PINNED_BUFFERS, PINNED_BUFFER_BYTES)
            pool = torch.empty(size, dtype=torch.uint8, pin_memory=True)
            return itertools.cycle([(buffer, torch.cuda.Event()) for buffer in pool])

    def tune(self, precision: Precision, is_3d: bool, on_event: OnEvent) -> None:
        torch.backends.cudnn.benchmark = True
        # The cap also makes Windows raise, where its driver would spill to the host and crawl.
        self.cap(self.memory_bytes - CONTEXT_BYTES)
        if avoids_cudnn(torch.backends.cudnn.version(), precision, is_3d):
            on_event(
                Alarm(
                    f"With cuDNN 9.8 to 9.14, 3D convolutions in {precision} are several times "
                    "slower. Install a torch with cuDNN 9.15 or later."
                )
            )

    def cap(self, size_bytes: int) -> bool:
        self.release_memory()
        share = size_bytes / torch.cuda.get_device_properties(self.handle).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, max(0.0, share)), self.handle)
        return True

    def used_bytes(self) -> int:
        return torch.cuda.memory_allocated(self.handle)

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.handle)

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated(self.handle)

    def release_memory(self) -> None:
        gc.collect()  # A failed pass can leave tensors in cycles of frames.
        torch.cuda.empty_cache()


def find_device(
    asked: str, memory: int | Literal["auto"], on_event: OnEvent, may_be_absent: bool = False
) -> Device:
    """The device that was asked for. Only `auto` falls back to the CPU, and it says so."""
    limit_bytes = None if memory == "auto" else memory
    kind, _, number = asked.lower().partition(":")
    if kind in ("auto", "cuda") and (not number or number.isdigit()):
        index = gpu_index(number, os.environ)
        built = torch.backends.cuda.is_built()
        reason = missing_gpu_reason(built, torch.cuda.device_count(), index)
        if reason is None:
            return _open_cuda(index, limit_bytes)
        if kind == "cuda" and may_be_absent:
            # fp16 is what every card has, and it takes as much memory as bf16.
            handle, size = torch.device("cuda", index), limit_bytes or IMAGINED_BYTES
            return Device(handle, size, "a GPU that is not here", has_bf16=False, present=False)
        if kind == "cuda" or torch.cuda.device_count():
            raise InputError(f"the device is {asked}, but {reason}. Or set the device to cpu.")
        on_event(Note(f"Using the CPU: {reason.split('. ')[0]}."))
        kind = "cpu"
    size = limit_bytes or int(0.8 * free_host_bytes())
    if kind == "cpu":
        threads = torch.get_num_threads()
        return Device(torch.device("cpu"), size, f"cpu ({threads} thread{'s' * (threads > 1)})")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != kind:
        raise InputError(f"there is no device {asked!r} here. Use auto, cpu, cuda or cuda:N.")
    return Device(torch.device(kind, 0), size, kind)


def _open_cuda(index: int, limit_bytes: int | None) -> Cuda:
    is_set = {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & set(os.environ)
    if not is_set and (settings := allocator_settings(sys.platform, platform.release())):
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = settings
    handle = torch.device("cuda", index)
    try:
        torch.cuda.set_device(handle)
        # A GPU is counted even if it is full, its driver is too old, or torch has no code for it.
        torch.ones(1, device=handle).item()
    except RuntimeError as error:
        raise InputError(
            f"GPU {index} cannot be used: {first_line(error)} Check nvidia-smi, and that this "
            "torch was built for the card and its driver. Or set the device to cpu."
        ) from error
    ours_bytes = torch.cuda.memory_reserved(handle) + CONTEXT_BYTES
    usable_bytes = torch.cuda.mem_get_info(handle)[0] + ours_bytes
    return Cuda(
        handle,
        min(usable_bytes, limit_bytes or usable_bytes),
        torch.cuda.get_device_name(handle),
        torch.cuda.is_bf16_supported(including_emulation=False),
    )
