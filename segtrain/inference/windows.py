"""Where the sliding windows lie, and how they are blended."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from monai.data.utils import compute_importance_map, dense_patch_slices
from monai.utils.enums import BlendMode
from torch import Tensor


@dataclass(frozen=True)
class Span:
    """A window along one axis. Round a scan that is smaller than it, `start` is negative."""

    start: int
    in_scan: slice
    in_window: slice
    weights: Tensor  # of its part in the scan; at each voxel, all windows' weights sum to 1


Window = tuple[Span, ...]


def spans_along(size: int, window: int, overlap: float) -> list[Span]:
    if size <= window:
        before = (window - size) // 2
        return [Span(-before, slice(0, size), slice(before, before + size), torch.ones(size))]
    interval = max(1, int(window * (1 - overlap)))
    places = [place for (place,) in dense_patch_slices([size], [window], [interval])]
    gaussian = compute_importance_map((window,), BlendMode.GAUSSIAN)
    total = torch.zeros(size)
    for place in places:
        total[place] += gaussian
    return [Span(p.start, p, slice(0, window), gaussian / total[p]) for p in places]


def count_windows(shape: Sequence[int], window: Sequence[int], overlap: float) -> int:
    return math.prod(len(spans_along(*axis, overlap)) for axis in zip(shape, window, strict=True))


def windows_over(shape: Sequence[int], window: Sequence[int], overlap: float) -> Iterator[Window]:
    """Every window, in the order of their first slices.

    The Gaussian is separable, so it is normalised axis by axis and its sum needs no volume.
    """
    axes = (spans_along(size, length, overlap) for size, length in zip(shape, window, strict=True))
    return itertools.product(*axes)
