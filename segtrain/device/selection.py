"""Finds the device that a config names."""

import os
from typing import Literal

import torch

from segtrain.device.base import Device, free_host_bytes
from segtrain.device.cuda import open_cuda
from segtrain.device.rules import GIB, gpu_index, missing_gpu_reason
from segtrain.errors import InputError
from segtrain.events import Note, OnEvent

ABSENT_GPU_BYTES = 16 * GIB  # the memory that is assumed when planning for an absent GPU


def find_device(
    asked: str, memory: int | Literal["auto"], on_event: OnEvent, may_be_absent: bool = False
) -> Device:
    """Return the requested device. Only `auto` falls back to the CPU, with a note.

    With `may_be_absent`, a missing GPU gives a placeholder that can be planned for but not used.
    """
    limit_bytes = None if memory == "auto" else memory
    kind, _, number = asked.lower().partition(":")
    if kind in ("auto", "cuda") and (not number or number.isdigit()):
        index = gpu_index(number, os.environ)
        built = torch.backends.cuda.is_built()
        reason = missing_gpu_reason(built, torch.cuda.device_count(), index)
        if reason is None:
            return open_cuda(index, limit_bytes)
        if kind == "cuda" and may_be_absent:
            # Every GPU has fp16, and it takes as much memory as bf16.
            handle, size = torch.device("cuda", index), limit_bytes or ABSENT_GPU_BYTES
            return Device(handle, size, "a GPU that is not here", has_bf16=False, present=False)
        if kind == "cuda" or torch.cuda.device_count():
            raise InputError(f"the device is {asked}, but {reason}. Or set the device to cpu.")
        if torch.backends.mps.is_available():
            reason = "this Mac has no CUDA GPU. To try its built-in GPU, set the device to mps"
        on_event(Note(f"Using the CPU: {reason}."))
        kind = "cpu"
    size = limit_bytes or int(0.8 * free_host_bytes())
    if kind == "cpu":
        threads = torch.get_num_threads()
        name = "1 thread" if threads == 1 else f"{threads} threads"
        has_bf16 = _has_bf16_instructions()
        # The name matters: a run that resumes under another one chooses its precision again.
        name = f"cpu ({name}, with bf16)" if has_bf16 else f"cpu ({name})"
        return Device(torch.device("cpu"), size, name, has_bf16_instructions=has_bf16)
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != kind:
        raise InputError(f"there is no device {asked!r} here. Use auto, cpu, cuda or cuda:N.")
    return Device(torch.device(kind, 0), size, kind)


def _has_bf16_instructions() -> bool:
    """Whether the CPU has bf16 instructions that torch's convolutions can use."""
    features = torch.cpu.get_capabilities()
    if not (features.get("avx512_bf16") or features.get("amx_bf16")):
        return False
    return torch.backends.mkldnn.is_available() and bool(
        torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
