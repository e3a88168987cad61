"""Where the sliding windows lie, and how they are blended."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from monai.data.utils import compute_importance_map, dense_patch_slices
from monai.utils.enums import BlendMode
from torch import Tensor

from segtrain.dataset.slabs import slabs_of
from segtrain.device import Device


@dataclass(frozen=True)
class Span:
    """A window along one axis. Round a scan that is smaller than it, `start` is negative."""

    start: int
    in_scan: slice
    in_window: slice
    weights: Tensor  # of its part in the scan; at each voxel, all windows' weights sum to 1


@dataclass(frozen=True)
class Window:
    """Where the logits of one patch go, or in 2.5D those of a run of patches, a slice each."""

    slices: Span
    rows: Span
    columns: Span
    in_plane: Tensor  # the weights as (row, column, 1), where the scores are
    by_slice: Tensor | None  # and as (slice, 1, 1, 1), unless they are all 1

    @property
    def weights(self) -> Tensor:
        """As (slice, row, column, 1)."""
        if self.by_slice is None:
            return self.in_plane.expand(len(self.slices.weights), -1, -1, -1)
        return self.by_slice * self.in_plane


@dataclass(frozen=True)
class Tiling:
    overlap: float
    as_nnunet: bool = False  # Instance norm makes scores depend on just where each window lies.


def spans_along(size: int, window: int, tiling: Tiling) -> list[Span]:
    if size <= window:
        before = (window - size) // 2
        return [Span(-before, slice(0, size), slice(before, before + size), torch.ones(size))]
    step = window * (1 - tiling.overlap)
    if tiling.as_nnunet:  # spread evenly, with the Gaussian's peak on a voxel
        gaps = math.ceil((size - window) / step)
        starts = (round((size - window) / gaps * number) for number in range(gaps + 1))
        places = [slice(start, start + window) for start in starts]
        gaussian = ((torch.arange(window) - window // 2) / (window / 8)).square().div(-2).exp()
    else:
        places = [place for (place,) in dense_patch_slices([size], [window], [max(1, int(step))])]
        gaussian = compute_importance_map((window,), BlendMode.GAUSSIAN)
    total = torch.zeros(size)
    for place in places:
        total[place] += gaussian
    return [Span(p.start, p, slice(0, window), gaussian / total[p]) for p in places]


def count_windows(shape: Sequence[int], window: Sequence[int], tiling: Tiling) -> int:
    return math.prod(len(spans_along(*axis, tiling)) for axis in zip(shape, window, strict=True))


def windows_over(
    shape: Sequence[int], window: Sequence[int], tiling: Tiling, run: int, device: Device
) -> Iterator[Window]:
    """Every window, in the order of their first slices. Those of one slice come in runs.

    The Gaussian is separable, so it is normalised axis by axis and its sum needs no volume.
    """
    axes = [spans_along(size, length, tiling) for size, length in zip(shape, window, strict=True)]
    by_slice, by_row, by_column = device.upload_together(
        [torch.stack([span.weights for span in spans]).numpy() for spans in axes]
    )
    in_plane = (by_row[:, None, :, None] * by_column[None, :, None, :]).flatten(0, 1)[..., None]
    places = list(zip(itertools.product(*axes[1:]), in_plane, strict=True))
    layers: Iterable[tuple[Span, Tensor | None]]
    if window[0] == 1:
        layers = ((_run_span(slab), None) for slab in slabs_of(shape[0], run))
    else:
        layers = zip(axes[0], by_slice[..., None, None, None], strict=True)
    for slices, slice_weights in layers:
        for (rows, columns), plane_weights in places:
            yield Window(slices, rows, columns, plane_weights, slice_weights)


def _run_span(slab: slice) -> Span:
    length = slab.stop - slab.start
    return Span(slab.start, slab, slice(0, length), torch.ones(length))
