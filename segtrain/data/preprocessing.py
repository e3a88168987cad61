"""Cropping, normalising and resampling a scan. Training and prediction share this code.

The network sees a scan on its *working grid*: the scan's grid permuted, flipped, cropped and
scaled. It is never rotated, so each working slice depends on only a few neighbouring source
slices, and can be computed on demand.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from segtrain.data.slabs import HOST, SliceBuffer, slabs_of, stacked
from segtrain.device import Device
from segtrain.geometry import Array, Axis, Grid, Orientation, Volume, axes_of
from segtrain.labels import Box, shape_of
from segtrain.nnunet import resampling
from segtrain.nnunet.resampling import Splines
from segtrain.plan import Channel, NnunetPreprocessing, Preprocessing, Scaling

FP16_MAX = float(np.finfo(np.float16).max)
FLOAT_MAX = float(np.finfo(np.float32).max)
# Scalings that keep a channel's values. The first clips them to fp16's range, for the cache.
UNSCALED = Scaling(low=-FP16_MAX, high=FP16_MAX, mean=0, deviation=1)
UNCLIPPED = UNSCALED.replace(low=-FLOAT_MAX, high=FLOAT_MAX)
BODY_ABOVE_HU, BODY_MARGIN_VOXELS = -500, 2
# These types are uploaded as they are. Any other is converted to fp32 on the host first.
COMPACT_TYPES = (np.dtype(np.uint8), np.dtype(np.int8), np.dtype(np.int16))


@dataclass(frozen=True)
class Frame:
    """The mapping between a scan's grid and its working grid."""

    grid: Grid
    axes: tuple[Axis, ...]
    orientation: Orientation
    box: Box  # in the reoriented scan
    shape: tuple[int, ...]  # of the working grid, which spans the box
    splines: Splines | None = None  # set only for a model imported from nnU-Net

    @classmethod
    def of(cls, image: Volume, spec: Preprocessing) -> Self:
        if spec.nnunet:
            return cls._as_nnunet(image, spec, spec.nnunet)
        axes = spec.axes(image.grid)
        orientation = Orientation.towards(image.grid, axes)
        spacing_mm = orientation.apply_to_grid(image.grid).spacing_mm.tolist()
        box = _crop_box(orientation.apply(image.array), spec)
        shape = scaled_shape(shape_of(box), spacing_mm, spec.spacing_mm)
        return cls(image.grid, axes, orientation, box, shape)

    @classmethod
    def _as_nnunet(cls, image: Volume, spec: Preprocessing, nnunet: NnunetPreprocessing) -> Self:
        codes = resampling.working_axis_codes(image.grid, nnunet)
        orientation = Orientation.to_codes(image.grid, codes)
        box = _crop_box(orientation.apply(image.array), spec)
        source_mm = resampling.reader_spacing_mm(image.grid, orientation).tolist()
        shape, splines = resampling.plan_resampling(box, source_mm, spec.spacing_mm, nnunet)
        return cls(image.grid, axes_of(codes), orientation, box, shape, splines)

    @property
    def box_shape(self) -> tuple[int, ...]:
        return shape_of(self.box)

    @property
    def source_spacing_mm(self) -> NDArray[np.float64]:
        if self.splines:
            return resampling.reader_spacing_mm(self.grid, self.orientation)
        return self.orientation.apply_to_grid(self.grid).spacing_mm

    @property
    def spacing_mm(self) -> NDArray[np.float64]:
        return self.source_spacing_mm * self.box_shape / self.shape

    def view(self, array: Array) -> Array:
        """Reorient and crop an array on the scan's grid, without copying or resampling it."""
        slices, rows, columns = self.box
        return self.orientation.apply(array)[..., slices, rows, columns]

    def working_codes(self, codes: Array) -> Array:
        """Resample label codes to the working grid by nearest neighbour.

        If downsampling would remove a code entirely, it is written to every voxel that it touches.
        """
        nearest = (
            np.floor(centres(new, old) + 0.5).astype(np.intp)
            for new, old in zip(self.shape, self.box_shape, strict=True)
        )
        source = self.view(codes)
        working = source[np.ix_(*nearest)]
        if any(new < old for new, old in zip(self.shape, self.box_shape, strict=True)):
            for code in np.setdiff1d(_present_codes(source), _present_codes(working)):
                places = (np.argwhere(source == code) + 0.5) * self.shape / self.box_shape
                working[tuple(places.astype(np.intp).T)] = code
        return working


def working_slices(
    image: Volume,
    frame: Frame,
    channels: Sequence[Channel],
    device: Device = HOST,
    thickness: int = 1,
) -> Iterator[Tensor]:
    """Yield the normalised, resampled image as fp16 slices of (channel, row, column), in order.

    They are computed on `device`, up to `thickness` at a time. If a channel of an imported model is
    `UNCLIPPED`, they are fp32.
    """
    source = frame.view(image.array)
    if frame.splines:
        slabs = resampling.working_slabs(
            source, frame.shape, channels, frame.splines, device, thickness
        )
        needs_fp32 = any(channel.scaling == UNCLIPPED for channel in channels)
        for blend in slabs:
            yield from blend if needs_fp32 else blend.clamp_(-FP16_MAX, FP16_MAX).half()
        return
    scalings = [c.scaling or _z_score_scaling(source[n], c) for n, c in enumerate(channels)]
    count, source_count = frame.shape[0], source.shape[1]
    normalised = SliceBuffer(
        planes
        for slab in slabs_of(source_count, thickness)
        for planes in _normalised(source[:, slab], channels, scalings, device)
    )
    indices, weights = _slice_weights(count, source_count)
    (device_weights,) = device.upload_together([weights[..., None, None, None]])

    def resampled(slab: slice) -> Tensor:
        # This avoids a matrix product, whose factors a GPU may round to TF32.
        taps = np.count_nonzero(weights[slab].any(axis=0))
        length = slab.stop - slab.start
        neighbours = normalised.get(indices[slab, :taps].T.ravel().tolist())
        blend = torch.zeros(length, *neighbours[0].shape, device=device.handle)
        for tap in range(taps):
            blend += stacked(neighbours[tap * length :][:length]) * device_weights[slab, tap]
        if blend.shape[2:] != frame.shape[1:]:
            blend = functional.interpolate(blend, frame.shape[1:], mode="bilinear", antialias=True)
        return blend.clamp_(-FP16_MAX, FP16_MAX).half()

    for slab in slabs_of(count, thickness, source_count):
        yield from resampled(slab)


def _normalised(
    source: Array, channels: Sequence[Channel], scalings: Sequence[Scaling], device: Device
) -> Tensor:
    """Normalise raw (channel, slice, row, column) voxels to fp32 (slice, channel, row, column)."""
    dtype = source.dtype if source.dtype in COMPACT_TYPES else np.float32
    on_host = np.array(source.swapaxes(0, 1), dtype, order="C")
    slab = device.upload(torch.from_numpy(on_host)).float()
    for planes, channel, scaling in zip(slab.unbind(1), channels, scalings, strict=True):
        outside = planes == 0 if channel.nonzero_only else None
        planes.clamp_(scaling.low, scaling.high).sub_(scaling.mean).div_(scaling.deviation)
        if scaling.asinh:
            planes.asinh_()
        if outside is not None:
            planes.masked_fill_(outside, 0)
    return slab


def _slice_weights(count: int, source_count: int) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
    """Return the source indices and weights of each new slice, as rows padded with zero weights.

    The interpolation is linear. When downsampling, its kernel is widened to avoid aliasing.
    """
    reach = max(1.0, source_count / count)
    shape = (count, int(2 * reach) + 2)
    all_indices, all_weights = np.empty(shape, np.intp), np.zeros(shape, np.float32)
    for row, centre in enumerate(centres(count, source_count)):
        indices = np.arange(max(0, int(centre - reach)), min(source_count, int(centre + reach) + 2))
        weights = 1 - np.abs(indices - centre) / reach
        indices, weights = indices[weights > 1e-9], weights[weights > 1e-9]
        all_indices[row] = np.minimum(indices[0] + np.arange(shape[1]), indices[-1])
        all_weights[row, : len(weights)] = weights / weights.sum()
    return all_indices, all_weights


def _z_score_scaling(voxels: Array, channel: Channel) -> Scaling:
    """Return the scaling by one scan's mean and standard deviation, summed a slice at a time."""
    count, total, squares = 0, 0.0, 0.0
    for plane in voxels:
        values = np.array(plane, dtype=np.float64, order="C")
        count += int(np.count_nonzero(values)) if channel.nonzero_only else values.size
        total += float(values.sum())
        squares += float(np.square(values, out=values).sum())
    mean = total / max(count, 1)
    deviation = max(0.0, squares / max(count, 1) - mean**2) ** 0.5
    if deviation <= 1e-6 * abs(mean):
        mean, deviation = 0.0, abs(mean) or 1.0
    return Scaling(low=-np.inf, high=np.inf, mean=mean, deviation=deviation)


def _present_codes(codes: Array) -> Array:
    return np.flatnonzero(np.bincount(codes[codes > 0]))


def _crop_box(image: Array, spec: Preprocessing) -> Box:
    """Return the part of a (channel, i, j, k) image that the plan's cropping keeps."""
    if not spec.crop_zeros:
        return tuple(slice(0, size) for size in image.shape[1:])
    box = occupied_box(image)
    return box if spec.air_channel is None else body_box(image[spec.air_channel], box)


def occupied_box(image: Array) -> Box:
    """Return the bounding box of the non-zero voxels of a (channel, i, j, k) image."""
    if all(np.moveaxis(image, axis, 0)[end].any() for axis in (1, 2, 3) for end in (0, -1)):
        return tuple(slice(0, size) for size in image.shape[1:])
    plane = np.asarray(image.any(axis=(0, 1)))
    lines: list[Any] = [image.any(axis=(0, 2, 3)), plane.any(axis=1), plane.any(axis=0)]
    spans = (np.flatnonzero(line) if line.any() else (0, len(line) - 1) for line in lines)
    return tuple(slice(int(span[0]), int(span[-1]) + 1) for span in spans)


def body_box(ct: Array, within: Box) -> Box:
    """Shrink the box `within` to the voxels of a CT that are denser than air, plus a margin."""
    part = ct[within]
    plane = part.max(axis=0) > BODY_ABOVE_HU
    if not plane.any():
        return within
    lines = (part.max(axis=(1, 2)) > BODY_ABOVE_HU, plane.any(axis=1), plane.any(axis=0))
    return tuple(
        slice(
            max(span.start, span.start + int(body[0]) - BODY_MARGIN_VOXELS),
            min(span.stop, span.start + int(body[-1]) + 1 + BODY_MARGIN_VOXELS),
        )
        for span, body in zip(within, map(np.flatnonzero, lines), strict=True)
    )


def scaled_shape(
    shape: Sequence[float], spacing_mm: Sequence[float], target_mm: Sequence[float | None]
) -> tuple[int, ...]:
    """Return the shape after resampling. An axis whose target is None keeps its spacing."""
    # A spacing's last digits vary with the file's axis order. The inner rounding hides them.
    return tuple(
        max(1, round(round(size * step / (target or step), 3)))
        for size, step, target in zip(shape, spacing_mm, target_mm, strict=True)
    )


def centres(count: int, other_count: int) -> NDArray[np.float64]:
    """Return the centres of `count` voxels as indices into an equally long row of `other_count`."""
    return (np.arange(count, dtype=np.float64) + 0.5) * other_count / count - 0.5
