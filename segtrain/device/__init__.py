"""The device that does the work. No other package calls CUDA or Triton."""

from segtrain.device.base import Device
from segtrain.device.choosing import find_device
from segtrain.device.failures import FastPathError, first_line, is_out_of_memory
from segtrain.device.host import free_host_bytes, process_bytes
from segtrain.device.rules import GIB, WORKSPACE_FACTOR, Precision, safer_precision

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
