"""The CPU or GPU that does the work. No other package calls CUDA or Triton.

selection.py   `find_device`, from a config's name for a device to the device.
base.py        `Device`, the interface and its CPU form; host memory; out-of-memory errors.
cuda.py        `Cuda`, which adds streams, graphs and allocator settings.
rules.py       Decisions about precision and memory, as functions that need no GPU.
fused_norm.py  Instance norm and leaky ReLU as one operator.
kernels.py     That operator's Triton kernels.
randomness.py  Seeding and replaying the global random generators.
"""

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
