"""Telling a device's failures apart."""

import torch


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
