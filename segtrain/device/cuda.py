"""An NVIDIA GPU: its streams, its graphs and its allocator."""

import gc
import importlib.metadata
import importlib.util
import itertools
import os
import platform
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property

import torch
from torch import Tensor

from segtrain.device.base import Device, FastPathError, first_line, is_out_of_memory
from segtrain.device.rules import (
    CONTEXT_BYTES,
    Precision,
    avoids_cudnn,
    may_expand_segments,
    missing_triton_reason,
    usable_bytes,
)
from segtrain.errors import InputError
from segtrain.events import OnEvent, WarningEvent

PINNED_BUFFERS, PINNED_BUFFER_BYTES = 8, 8 * 2**20


class Cuda(Device):
    @property
    def can_capture(self) -> bool:
        return True

    @property
    def no_triton_reason(self) -> str | None:
        is_installed = importlib.util.find_spec("triton") is not None
        return missing_triton_reason(is_installed, torch.cuda.get_device_capability(self.handle))

    @property
    def software(self) -> str:
        triton = None
        with suppress(importlib.metadata.PackageNotFoundError):
            triton = importlib.metadata.version("triton")
        return f"{super().software}, cuDNN {torch.backends.cudnn.version()}, Triton {triton}"

    def upload(self, tensor: Tensor) -> Tensor:
        """Copy through a fixed pool of pinned buffers, on a separate stream.

        The copy overlaps the queued work, and the host waits only for earlier copies.
        """
        if tensor.is_cuda:
            return tensor
        with torch.cuda.stream(self._copy_stream):
            result = torch.empty(tensor.shape, dtype=tensor.dtype, device=self.handle)
            sources, targets = (
                t.contiguous().view(-1).view(torch.uint8).split(PINNED_BUFFER_BYTES)
                for t in (tensor, result)
            )
            for source, target in zip(sources, targets, strict=True):
                buffer, copied = next(_pinned_pool(self.handle))
                copied.synchronize()
                target.copy_(buffer[: len(source)].copy_(source), non_blocking=True)
                copied.record(self._copy_stream)
        work_stream = torch.cuda.current_stream(self.handle)
        work_stream.wait_stream(self._copy_stream)
        # Otherwise the next upload could reuse this memory before the queued work has read it.
        result.record_stream(work_stream)
        return result

    def download_later(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Copy on the upload stream, and only when the returned function is called.

        A copy that was queued now would need pinned memory of its size, which torch never frees.
        """
        kept = tensor.clone()  # A graph's next replay overwrites its result.
        is_ready = torch.cuda.current_stream(self.handle).record_event()

        def wait() -> Tensor:
            is_ready.synchronize()
            with torch.cuda.stream(self._copy_stream):
                return kept.cpu()

        return wait

    def warm_up(self, work: Callable[[], object]) -> None:
        with self._on_capture_stream():
            work()
            # A host sync in a real capture can break torch's allocator. Here it only raises.
            with _raising_fast_path_errors(), _forbidding_syncs():
                work()

    def capture(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        with (
            _raising_fast_path_errors(),
            self._closing_pool_on_failure(pool),
            self._on_capture_stream(),  # Torch does not leave the stream if a capture fails.
            torch.cuda.graph(graph, pool, self._capture_stream, capture_error_mode="thread_local"),
        ):
            result = work()

        def replay() -> Tensor:
            graph.replay()
            # The allocator waits only for this stream before it unmaps a dropped graph's memory.
            self._capture_stream.wait_stream(torch.cuda.current_stream(self.handle))
            return result

        return replay

    @contextmanager
    def _closing_pool_on_failure(self, pool: tuple[int, int]) -> Iterator[None]:
        """Torch 2.11 leaves a broken capture's pool open, and then never frees any memory."""
        try:
            yield
        except RuntimeError:
            with suppress(RuntimeError):  # It is closed already.
                torch._C._cuda_endAllocateToPool(self.handle.index, pool)
                torch._C._cuda_releasePool(self.handle.index, pool)
            raise

    @contextmanager
    def _on_capture_stream(self) -> Iterator[None]:
        work_stream = torch.cuda.current_stream(self.handle)
        self._capture_stream.wait_stream(work_stream)
        try:
            with torch.cuda.stream(self._capture_stream):
                yield
        finally:
            work_stream.wait_stream(self._capture_stream)

    @cached_property
    def _copy_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.handle)

    @cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.handle)

    def tune(self, precision: Precision, is_3d: bool, on_event: OnEvent) -> None:
        torch.backends.cudnn.benchmark = True
        # The cap also makes Windows raise an error, instead of spilling slowly to host memory.
        self.cap(self.memory_bytes - CONTEXT_BYTES)
        if avoids_cudnn(torch.backends.cudnn.version(), precision, is_3d):
            on_event(
                WarningEvent(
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

    def reserved_bytes(self) -> int:
        self.release_memory()
        return torch.cuda.memory_reserved(self.handle)

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.handle)

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated(self.handle)

    def release_memory(self) -> None:
        gc.collect()  # A failed pass can leave tensors in reference cycles.
        torch.cuda.empty_cache()


@cache
def _pinned_pool(handle: torch.device) -> Iterator[tuple[Tensor, torch.cuda.Event]]:
    """Return the GPU's pinned buffers as an endless cycle. Each GPU has only one pool."""
    # If the pool were made in inference mode, a later training step could not write to it.
    with torch.inference_mode(False):
        size = (PINNED_BUFFERS, PINNED_BUFFER_BYTES)
        pool = torch.empty(size, dtype=torch.uint8, pin_memory=True)
        return itertools.cycle([(buffer, torch.cuda.Event()) for buffer in pool])


@contextmanager
def _raising_fast_path_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # Ending a broken capture raises a second error, which hides the cause.
        cause = error.__context__ if isinstance(error.__context__, RuntimeError) else error
        if is_out_of_memory(cause):
            raise torch.OutOfMemoryError(first_line(cause)) from error
        raise FastPathError(first_line(cause)) from error


@contextmanager
def _forbidding_syncs() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # Torch calls this mode a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@cache  # Only the first allocation reaches the driver, so a second test would prove nothing.
def _allocate_first(handle: torch.device) -> None:
    """Make the first allocation, with expandable segments unless the user has set the allocator.

    They need virtual memory management, which many vGPUs lack. The only test is to try them.
    """
    is_set = {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & set(os.environ)
    if not is_set and may_expand_segments(sys.platform, platform.release()):
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
        with suppress(RuntimeError):
            torch.ones(1, device=handle).item()
            return
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    torch.ones(1, device=handle).item()


def open_cuda(index: int, limit_bytes: int | None) -> Cuda:
    handle = torch.device("cuda", index)
    try:
        torch.cuda.set_device(handle)
        # Torch lists a GPU even if it is full, its driver is too old or it is not supported.
        _allocate_first(handle)
    except RuntimeError as error:
        raise InputError(
            f"GPU {index} cannot be used: {first_line(error)} Check nvidia-smi, and that this "
            "torch was built for the GPU and its driver. Or set the device to cpu."
        ) from error
    free_bytes, _ = torch.cuda.mem_get_info(handle)
    usable = usable_bytes(free_bytes, torch.cuda.memory_reserved(handle))
    return Cuda(
        handle,
        min(usable, limit_bytes or usable),
        torch.cuda.get_device_name(handle),
        torch.cuda.is_bf16_supported(including_emulation=False),
    )
