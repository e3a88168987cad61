"""The host's own memory."""

import ctypes
import sys

import psutil

from segtrain.device.rules import GIB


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


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the kernel, only to fault it in again."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        trim_threshold, mmap_threshold = -1, -3
        libc.mallopt(trim_threshold, GIB)
        libc.mallopt(mmap_threshold, 32 * 2**20)
