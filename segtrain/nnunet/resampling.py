"""nnU-Net's axis order, normalisation and resampling, applied to scans for imported models.

nnU-Net fits a spline to the whole scan. That operation is linear and separable, and a voxel's
weight falls nearly fourfold with each voxel of distance. A banded matrix for each axis therefore
gives the same values, and can be applied a slab at a time.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from segtrain.data.slabs import SliceBuffer, slabs_of, stacked
from segtrain.device import Device
from segtrain.geometry import Array, Grid, Orientation, Volume
from segtrain.io import Scan
from segtrain.io.itk import ItkSource
from segtrain.io.nifti import NiftiSource
from segtrain.labels import Box
from segtrain.plan import Channel, Interpolation, NnunetPreprocessing, Scaling

SPLINE_REACH = 8  # Beyond this many voxels, a cubic spline's weights are below fp16's precision.
MIN_STD = 1e-8


@dataclass(frozen=True)
class Splines:
    """The interpolation that nnU-Net would choose for one scan."""

    orders: tuple[int, ...]  # of the image's spline along each axis
    coarse_axis: int | None  # the axis that nnU-Net resamples separately, its "separate z"
    nearest_score_axis: int | None  # Scores are resampled linearly along all other axes.


def with_reader_spacing(scan: Scan, reader: str) -> Scan:
    """Record on a scan's grid the spacing that nnU-Net's reader would report.

    For NIfTI that is pixdim, and not the affine's spacing. Length units are ignored, except that
    ITK applies those of a NIfTI.
    """
    if isinstance(scan.source, NiftiSource):
        spacing = scan.source.pixdim(apply_units=reader == "itk")
    elif isinstance(scan.source, ItkSource):
        spacing = scan.source.itk_grid.spacing_mm
    else:
        return scan
    grid = replace(scan.volume.grid, reader_spacing=tuple(spacing.tolist()))
    return replace(scan, volume=Volume(scan.volume.array, grid))


def reader_spacing_mm(grid: Grid, orientation: Orientation) -> NDArray[np.float64]:
    """Return the spacing from `with_reader_spacing`, or else the grid's, after reorienting."""
    return np.array(grid.reader_spacing or grid.spacing_mm)[list(orientation.order)]


def working_axis_codes(grid: Grid, spec: NnunetPreprocessing) -> str:
    """Return the direction of each axis of the network's input, such as "SAR"."""
    stored = spec.orientation or grid.axis_codes
    return "".join(stored[axis] for axis in spec.file_axes)


def plan_resampling(
    box: Box,
    source_mm: Sequence[float],
    target_mm: Sequence[float | None],
    spec: NnunetPreprocessing,
) -> tuple[tuple[int, ...], Splines]:
    """Return the shape that nnU-Net resamples a cropped scan to, and the splines that it uses."""
    new_mm = [target or old for target, old in zip(target_mm, source_mm, strict=True)]
    # The order of operations is nnU-Net's, because it decides which way a half is rounded.
    sides = zip(box, source_mm, new_mm, strict=True)
    shape = tuple(max(1, round(old / new * (span.stop - span.start))) for span, old, new in sides)
    coarse = _coarse_axis(source_mm, new_mm, spec.image)
    orders = tuple(spec.image.coarse_order if n == coarse else spec.image.order for n in range(3))
    nearest = None if spec.scores.coarse_order else _coarse_axis(new_mm, source_mm, spec.scores)
    return shape, Splines(orders, coarse, nearest)


def working_slabs(
    source: Array,
    shape: Sequence[int],
    channels: Sequence[Channel],
    splines: Splines,
    device: Device,
    thickness: int,
) -> Iterator[Tensor]:
    """Normalise a cropped scan and resample it. Slabs are fp32 (slice, channel, row, column)."""
    normalised = _Normalised(source, channels)
    source_count = source.shape[1]
    slabs = (device.upload(normalised[slab]) for slab in slabs_of(source_count, thickness))
    if source.shape[1:] == tuple(shape):
        yield from slabs
        return
    axes = list(map(_AxisWeights.of, shape, source.shape[1:], splines.orders))
    bounds = _clip_bounds(normalised, axes, splines.coarse_axis)
    by_slice, by_row, by_column, (low, high) = device.upload_together(
        [*(axis.matrix for axis in axes), bounds]
    )
    if source.shape[2:] != tuple(shape[1:]):
        slabs = (by_row @ (slab @ by_column.T) for slab in slabs)
    planes = SliceBuffer(plane for slab in slabs for plane in slab)
    for slab in slabs_of(shape[0], thickness, source_count):
        first, end = axes[0].taps[slab.start, 0], axes[0].taps[slab.stop - 1, -1] + 1
        neighbours = stacked(planes.get(range(first, end)))
        resampled = torch.tensordot(by_slice[slab, first:end], neighbours, 1)
        yield resampled.clamp_(low[slab], high[slab])


def _coarse_axis(
    from_mm: Sequence[float], to_mm: Sequence[float], interpolation: Interpolation
) -> int | None:
    """Return the coarsest axis of whichever spacing is anisotropic first, unless two axes tie."""
    for spacing_mm in (from_mm, to_mm):
        if max(spacing_mm) / min(spacing_mm) > (interpolation.coarse_ratio or math.inf):
            coarsest = np.flatnonzero(np.isclose(spacing_mm, max(spacing_mm), rtol=1e-6))
            return int(coarsest[0]) if len(coarsest) == 1 else None
    return None


def _source_coordinates(count: int, source_count: int) -> NDArray[np.float64]:
    # The order of operations is nnU-Net's, because it breaks ties between two nearest voxels.
    return source_count / count * (np.arange(count, dtype=np.float64) + 0.5) - 0.5


def nearest_indices(count: int, source_count: int) -> NDArray[np.intp]:
    """Return the nearest source voxel to each of `count` new voxels, as nnU-Net chooses it."""
    return np.floor(_source_coordinates(count, source_count) + 0.5).astype(np.intp)


@dataclass(frozen=True)
class _AxisWeights:
    """Spline interpolation along one axis, as a banded matrix."""

    matrix: NDArray[np.float32]  # (new voxel, source voxel)
    taps: NDArray[np.intp]  # for each new voxel, the source voxels that it depends on, in order

    @classmethod
    def of(cls, count: int, source_count: int, order: int) -> Self:
        from scipy import ndimage

        if order == 0 or count == source_count:
            taps, weights = nearest_indices(count, source_count)[:, None], np.ones((count, 1))
        else:
            reach = 1 if order == 1 else SPLINE_REACH
            places = _source_coordinates(count, source_count)[:, None]
            taps = np.floor(places).astype(np.intp) + np.arange(1 - reach, reach + 1)
            impulse = np.eye(1, 4 * reach + 1, 2 * reach)[0]
            weights = ndimage.map_coordinates(impulse, [2 * reach + places - taps], order=order)
            weights /= weights.sum(1, keepdims=True)
        taps = taps.clip(0, source_count - 1)  # The edge voxels are repeated.
        matrix = np.zeros((count, source_count), np.float32)
        np.add.at(matrix, (np.arange(count)[:, None], taps), weights)
        return cls(matrix, taps)


class _Normalised:
    """A cropped (channel, slice, row, column) scan, whose slabs are normalised on demand."""

    def __init__(self, source: Array, channels: Sequence[Channel]) -> None:
        self._source, self._channels = source, channels
        self._body = None
        if any(channel.nonzero_only for channel in channels):
            from scipy import ndimage

            self._body = ndimage.binary_fill_holes(source.any(axis=0))
        self._scalings = [c.scaling or self._per_scan_scaling(n) for n, c in enumerate(channels)]

    def __getitem__(self, slab: slice) -> Tensor:
        """Return a normalised slab as (slice, channel, row, column)."""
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
        """Return the minimum and maximum of each plane across `axis`, or of the whole scan.

        The shape is (2, slice, channel, row, column), with a size of 1 along the reduced axes.
        """
        within = tuple(n + 1 for n in (1, 2) if n != axis)
        slices = (self[slab] for slab in slabs_of(self._source.shape[1], 1))
        pairs = [(one.amin(within, keepdim=True), one.amax(within, keepdim=True)) for one in slices]
        low, high = (np.concatenate(ends) for ends in zip(*pairs, strict=True))
        if axis != 0:
            low, high = low.min(0, keepdims=True), high.max(0, keepdims=True)
        return np.stack([low, high])

    def _per_scan_scaling(self, number: int) -> Scaling:
        voxels, channel = self._source[number], self._channels[number]
        if channel.unit_range:
            mean, deviation = float(voxels.min()), float(voxels.max()) - float(voxels.min())
        else:
            count = voxels.size
            if self._body is not None and channel.nonzero_only:
                count = max(1, int(self._body.sum()))  # The other voxels are zero.
            mean = sum(float(plane.sum(dtype=np.float64)) for plane in voxels) / count
            squares = sum(float(np.square(plane, dtype=np.float64).sum()) for plane in voxels)
            deviation = max(0.0, squares / count - mean**2) ** 0.5
        return Scaling(low=-np.inf, high=np.inf, mean=mean, deviation=max(deviation, MIN_STD))


def _clip_bounds(
    normalised: _Normalised, axes: Sequence[_AxisWeights], coarse: int | None
) -> Array:
    """Return the limits that nnU-Net clips a spline's overshoot to.

    They are the scan's range of values, or each plane's range if there is a coarse axis.
    """
    bounds = normalised.extremes(coarse)
    if coarse is not None:
        axis = (1, 3, 4)[coarse]
        bounds = np.moveaxis(np.moveaxis(bounds, axis, -1) @ axes[coarse].matrix.T, -1, axis)
    return np.broadcast_to(bounds, (2, len(axes[0].matrix), *bounds.shape[2:]))
