"""The device that does the work. No other package calls CUDA or Triton."""

from segtrain.device.base import (
    Device,
    FastPathError,
    first_line,
    free_host_bytes,
    is_out_of_memory,
    process_bytes,
)
from segtrain.device.rules import GIB, WORKSPACE_FACTOR, Precision, safer_precision
from segtrain.device.selection import find_device

__all__ = [
    "GIB",
    "WORKSPACE_FACTOR",
    "Device",
    "FastPathError",
    "Precision",
    "find_device",
    "first_line",
    "free_host_bytes",
    "is_out_of_memory",
    "process_bytes",
    "safer_precision",
]
