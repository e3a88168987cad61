"""Decisions that depend on the GPU, cuDNN or the operating system. They need no GPU to test."""

from collections.abc import Mapping
from typing import Literal

import torch

from segtrain.errors import InputError

Precision = Literal["fp32", "fp16", "bf16"]
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}

GIB = 2**30
CONTEXT_BYTES = 600 * 2**20  # what CUDA and cuDNN take before the first tensor
MIN_SPARE_BYTES, SPARE_SHARE = 400 * 2**20, 0.04
WORKSPACE_FACTOR = 1.2  # cuDNN's workspaces and fragmentation, which estimates do not see


def choose_precision(asked: str, kind: str, has_bf16: bool) -> Precision:
    if asked == "auto":
        if kind in ("cpu", "mps"):
            return "fp32"
        return "bf16" if has_bf16 else "fp16"
    if asked == "bf16" and not has_bf16:
        raise InputError("this device has no bf16. Set the precision to fp16 or auto.")
    if asked not in DTYPES:
        raise InputError(f"the precision {asked!r} is unknown. Use auto, fp16, bf16 or fp32.")
    return asked  # type: ignore[return-value]


def safer_precision(precision: Precision, kind: str, has_bf16: bool) -> Precision | None:
    """Return the precision to continue in after an overflow, or None if there is none."""
    if precision == "fp32":
        return None
    return "bf16" if precision == "fp16" and has_bf16 and kind != "cpu" else "fp32"


def avoids_cudnn(cudnn_version: int | None, precision: Precision, is_3d: bool) -> bool:
    """Whether torch uses its slow native 3D convolution, to avoid a bug in cuDNN 9.8 to 9.14."""
    return is_3d and precision != "fp32" and 90800 <= (cudnn_version or 0) < 91500


def may_expand_segments(system: str, release: str) -> bool:
    """Whether expandable segments, which limit fragmentation, may work. Not on Windows or WSL."""
    return system == "linux" and "microsoft" not in release.lower()


def usable_bytes(free_bytes: int, reserved_bytes: int) -> int:
    """Return how much GPU memory a run may use, including the CUDA context.

    Some stays spare for later allocations outside torch's allocator: kernels, graphs, NCCL's
    buffers, and other programs such as a desktop.
    """
    spare_bytes = max(MIN_SPARE_BYTES, int(SPARE_SHARE * free_bytes))
    return free_bytes + reserved_bytes + CONTEXT_BYTES - spare_bytes


def gpu_index(number: str, environment: Mapping[str, str]) -> int:
    """Return the index of the GPU that was named, or else of this rank's GPU."""
    if number and int(environment.get("LOCAL_WORLD_SIZE", "1")) > 1:
        raise InputError(
            f"the device is cuda:{number}, and ranks cannot share a GPU. Set the device to cuda, "
            "and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    return int(number or environment.get("LOCAL_RANK", "0"))


def missing_triton_reason(is_installed: bool, capability: tuple[int, int]) -> str | None:
    if not is_installed:
        return "Triton is not installed"
    if capability < (7, 0):
        return f"Triton does not run at compute capability {capability[0]}.{capability[1]}"
    return None


def available_tensor_bytes(kind: str, memory_bytes: int) -> int:
    """Return how many bytes of tensors fit in this much device memory."""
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
