"""nnU-Net's normalisation and resampling, a slab at a time, for the models that it trained.

nnU-Net fits a spline to the whole scan. That is linear and separable, and a voxel's weight falls
nearly fourfold with each step away, so a banded matrix for each axis gives the same values.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from segtrain.data.slabs import SliceBuffer, slabs_of, stacked
from segtrain.device import Device
from segtrain.geometry import Array
from segtrain.plan import Channel, Interpolation, NnunetPreprocessing, Scaling

SPLINE_REACH = 8  # Further off than this, a cubic spline's weights are below fp16's precision.
LEAST_DEVIATION = 1e-8


@dataclass(frozen=True)
class Splines:
    """How one scan is resampled."""

    orders: tuple[int, ...]  # by axis
    coarse_axis: int | None
    nearest_score_axis: int | None  # along the others, scores come back linearly

    @classmethod
    def between(
        cls, own_mm: Sequence[float], new_mm: Sequence[float], spec: NnunetPreprocessing
    ) -> Self:
        coarse = _coarse_axis(own_mm, new_mm, spec.image)
        orders = (spec.image.coarse_order if n == coarse else spec.image.order for n in range(3))
        nearest = None if spec.scores.coarse_order else _coarse_axis(new_mm, own_mm, spec.scores)
        return cls(tuple(orders), coarse, nearest)


def _coarse_axis(
    from_mm: Sequence[float], to_mm: Sequence[float], interpolation: Interpolation
) -> int | None:
    """The one coarsest axis of the first of these spacings that is anisotropic."""
    for spacing_mm in (from_mm, to_mm):
        if max(spacing_mm) / min(spacing_mm) > (interpolation.coarse_ratio or math.inf):
            coarsest = np.flatnonzero(np.isclose(spacing_mm, max(spacing_mm), rtol=1e-6))
            return int(coarsest[0]) if len(coarsest) == 1 else None
    return None


def _places(count: int, source_count: int) -> NDArray[np.float64]:
    # In nnU-Net's order of operations, which decides between two voxels that are equally near.
    return source_count / count * (np.arange(count, dtype=np.float64) + 0.5) - 0.5


def nearest_indices(count: int, source_count: int) -> NDArray[np.intp]:
    return np.floor(_places(count, source_count) + 0.5).astype(np.intp)


@dataclass(frozen=True)
class _AxisWeights:
    matrix: NDArray[np.float32]  # (new voxel, source voxel)
    taps: NDArray[np.intp]  # for each new voxel, the source voxels that it may draw on, in order

    @classmethod
    def of(cls, count: int, source_count: int, order: int) -> Self:
        from scipy import ndimage

        if order == 0 or count == source_count:
            taps, weights = nearest_indices(count, source_count)[:, None], np.ones((count, 1))
        else:
            reach = 1 if order == 1 else SPLINE_REACH
            places = _places(count, source_count)[:, None]
            taps = np.floor(places).astype(np.intp) + np.arange(1 - reach, reach + 1)
            impulse = np.eye(1, 4 * reach + 1, 2 * reach)[0]
            weights = ndimage.map_coordinates(impulse, [2 * reach + places - taps], order=order)
            weights /= weights.sum(1, keepdims=True)
        taps = taps.clip(0, source_count - 1)  # The edge goes on for ever.
        matrix = np.zeros((count, source_count), np.float32)
        np.add.at(matrix, (np.arange(count)[:, None], taps), weights)
        return cls(matrix, taps)


class _Normalised:
    """A cropped scan (channel, slice, row, column), normalised as its slabs are asked for."""

    def __init__(self, source: Array, channels: Sequence[Channel]) -> None:
        self._source, self._channels = source, channels
        self._body = None
        if any(channel.nonzero_only for channel in channels):
            from scipy import ndimage

            self._body = ndimage.binary_fill_holes(source.any(axis=0))
        self._scalings = [c.scaling or self._own_scaling(n) for n, c in enumerate(channels)]

    def __getitem__(self, slab: slice) -> Tensor:
        """As (slice, channel, row, column)."""
        result = torch.from_numpy(np.array(self._source[:, slab].swapaxes(0, 1), "f4", order="C"))
        parts = zip(result.unbind(1), self._channels, self._scalings, strict=True)
        for planes, channel, scaling in parts:
            planes.clamp_(scaling.low, scaling.high).sub_(scaling.mean).div_(scaling.deviation)
            if scaling.asinh:  # Only a channel that was added in fine-tuning has it.
                planes.asinh_()
            if self._body is not None and channel.nonzero_only:
                planes.masked_fill_(torch.from_numpy(~self._body[slab]), 0)
        return result

    def extremes(self, axis: int | None) -> NDArray[np.float32]:
        """The least and the greatest values of each plane across `axis`, or of the whole scan.

        They are (2, slice, channel, row, column), with one entry along the other axes.
        """
        within = tuple(n + 1 for n in (1, 2) if n != axis)
        slices = (self[slab] for slab in slabs_of(self._source.shape[1], 1))
        pairs = [(one.amin(within, keepdim=True), one.amax(within, keepdim=True)) for one in slices]
        low, high = (np.concatenate(ends) for ends in zip(*pairs, strict=True))
        if axis != 0:
            low, high = low.min(0, keepdims=True), high.max(0, keepdims=True)
        return np.stack([low, high])

    def _own_scaling(self, number: int) -> Scaling:
        voxels, channel = self._source[number], self._channels[number]
        if channel.unit_range:
            mean, deviation = float(voxels.min()), float(voxels.max()) - float(voxels.min())
        else:
            count = voxels.size
            if self._body is not None and channel.nonzero_only:
                count = max(1, int(self._body.sum()))  # The rest is zero, and adds to no sum.
            mean = sum(float(plane.sum(dtype=np.float64)) for plane in voxels) / count
            squares = sum(float(np.square(plane, dtype=np.float64).sum()) for plane in voxels)
            deviation = max(0.0, squares / count - mean**2) ** 0.5
        return Scaling(
            low=-np.inf, high=np.inf, mean=mean, deviation=max(deviation, LEAST_DEVIATION)
        )


def working_slabs(
    source: Array,
    shape: Sequence[int],
    channels: Sequence[Channel],
    splines: Splines,
    device: Device,
    thickness: int,
) -> Iterator[Tensor]:
    """A cropped scan on a grid of `shape`, as fp32 slabs of (slice, channel, row, column)."""
    normalised, source_count = _Normalised(source, channels), source.shape[1]
    slabs = (device.upload(normalised[slab]) for slab in slabs_of(source_count, thickness))
    if source.shape[1:] == tuple(shape):
        yield from slabs
        return
    axes = list(map(_AxisWeights.of, shape, source.shape[1:], splines.orders))
    bounds = _bounds(normalised, axes, splines.coarse_axis)
    by_slice, by_row, by_column, (low, high) = device.upload_together(
        [*(axis.matrix for axis in axes), bounds]
    )
    if source.shape[2:] != tuple(shape[1:]):
        slabs = (by_row @ (slab @ by_column.T) for slab in slabs)
    planes = SliceBuffer(plane for slab in slabs for plane in slab)
    for slab in slabs_of(shape[0], thickness, source_count):
        first, end = axes[0].taps[slab.start, 0], axes[0].taps[slab.stop - 1, -1] + 1
        neighbours = stacked(planes.get(range(first, end)))
        yield torch.tensordot(by_slice[slab, first:end], neighbours, 1).clamp_(
            low[slab], high[slab]
        )


def _bounds(normalised: _Normalised, axes: Sequence[_AxisWeights], coarse: int | None) -> Array:
    """A spline overshoots. It is held to the scan's range, or across a coarse axis its plane's."""
    bounds = normalised.extremes(coarse)
    if coarse is not None:
        axis = (1, 3, 4)[coarse]
        bounds = np.moveaxis(np.moveaxis(bounds, axis, -1) @ axes[coarse].matrix.T, -1, axis)
    return np.broadcast_to(bounds, (2, len(axes[0].matrix), *bounds.shape[2:]))
