"""From a scan to what the network sees. Training and prediction both go through here.

The working grid is the source grid permuted, flipped, cropped and scaled. It is never rotated,
so a working slice comes from a few neighbouring source slices, and is made when it is asked for.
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
from segtrain.labels import Box
from segtrain.nnunet import resampling
from segtrain.nnunet.resampling import Splines
from segtrain.plan import Channel, NnunetPreprocessing, Preprocessing, Scaling

FP16_MAX = float(np.finfo(np.float16).max)
FLOAT_MAX = float(np.finfo(np.float32).max)
# A channel's values as they are: within fp16's range, which the cache has, or in full.
UNSCALED = Scaling(low=-FP16_MAX, high=FP16_MAX, mean=0, deviation=1)
UNCLIPPED = UNSCALED.replace(low=-FLOAT_MAX, high=FLOAT_MAX)
BODY_ABOVE_HU, BODY_MARGIN_VOXELS = -500, 2
# These go to the device as they are stored. The host turns any other type into fp32.
COMPACT_TYPES = (np.dtype(np.uint8), np.dtype(np.int8), np.dtype(np.int16))


def occupied_box(image: Array) -> Box:
    """The box round the voxels of (channel, i, j, k) that are not zero in every channel."""
    if all(np.moveaxis(image, axis, 0)[end].any() for axis in (1, 2, 3) for end in (0, -1)):
        return tuple(slice(0, size) for size in image.shape[1:])
    plane = np.asarray(image.any(axis=(0, 1)))
    lines: list[Any] = [image.any(axis=(0, 2, 3)), plane.any(axis=1), plane.any(axis=0)]
    spans = (np.flatnonzero(line) if line.any() else (0, len(line) - 1) for line in lines)
    return tuple(slice(int(span[0]), int(span[-1]) + 1) for span in spans)


def body_box(ct: Array, within: Box) -> Box:
    """The part of a box that holds all that is denser than air, with a margin."""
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


def _kept_box(image: Array, spec: Preprocessing) -> Box:
    """What the plan's crops leave of (channel, i, j, k)."""
    if not spec.crop_zeros:
        return tuple(slice(0, size) for size in image.shape[1:])
    box = occupied_box(image)
    return box if spec.air_channel is None else body_box(image[spec.air_channel], box)


def scaled_shape(
    shape: Sequence[float], spacing_mm: Sequence[float], target_mm: Sequence[float | None]
) -> tuple[int, ...]:
    # Rounding first keeps a header's last digits, which vary with the axis order, from deciding.
    return tuple(
        max(1, round(round(size * step / (target or step), 3)))
        for size, step, target in zip(shape, spacing_mm, target_mm, strict=True)
    )


def centres(count: int, other_count: int) -> NDArray[np.float64]:
    """Where the centres of `count` voxels lie among `other_count` that span the same length."""
    return (np.arange(count, dtype=np.float64) + 0.5) * other_count / count - 0.5


def _reader_spacing(grid: Grid, orientation: Orientation) -> NDArray[np.float64]:
    return np.array(grid.reader_spacing or grid.spacing_mm)[list(orientation.order)]


@dataclass(frozen=True)
class Frame:
    """How the working grid lies in a scan's grid."""

    grid: Grid
    axes: tuple[Axis, ...]
    orientation: Orientation
    box: Box  # in the reoriented scan
    shape: tuple[int, ...]  # of the working grid, which spans the box
    splines: Splines | None = None  # for a model that nnU-Net trained

    @classmethod
    def of(cls, image: Volume, spec: Preprocessing) -> Self:
        if spec.nnunet:
            return cls._as_nnunet(image, spec, spec.nnunet)
        axes = spec.axes(image.grid)
        orientation = Orientation.towards(image.grid, axes)
        spacing_mm = orientation.apply_to_grid(image.grid).spacing_mm.tolist()
        box = _kept_box(orientation.apply(image.array), spec)
        shape = scaled_shape([s.stop - s.start for s in box], spacing_mm, spec.spacing_mm)
        return cls(image.grid, axes, orientation, box, shape)

    @classmethod
    def _as_nnunet(cls, image: Volume, spec: Preprocessing, nnunet: NnunetPreprocessing) -> Self:
        stored = nnunet.orientation or image.grid.axis_codes
        codes = "".join(stored[axis] for axis in nnunet.file_axes)
        orientation = Orientation.to_codes(image.grid, codes)
        box = _kept_box(orientation.apply(image.array), spec)
        own_mm = _reader_spacing(image.grid, orientation).tolist()
        new_mm = [target or own for target, own in zip(spec.spacing_mm, own_mm, strict=True)]
        # To the last digit as nnU-Net has it, since that decides how a half is rounded.
        sides = zip(box, own_mm, new_mm, strict=True)
        shape = tuple(max(1, round(own / new * (s.stop - s.start))) for s, own, new in sides)
        splines = Splines.between(own_mm, new_mm, nnunet)
        return cls(image.grid, axes_of(codes), orientation, box, shape, splines)

    @property
    def box_shape(self) -> tuple[int, ...]:
        return tuple(span.stop - span.start for span in self.box)

    @property
    def source_spacing_mm(self) -> NDArray[np.float64]:
        if self.splines:
            return _reader_spacing(self.grid, self.orientation)
        return self.orientation.apply_to_grid(self.grid).spacing_mm

    @property
    def spacing_mm(self) -> NDArray[np.float64]:
        return self.source_spacing_mm * self.box_shape / self.shape

    def view(self, array: Array) -> Array:
        """The part of an array on the scan's grid that the working grid spans, in its order."""
        slices, rows, columns = self.box
        return self.orientation.apply(array)[..., slices, rows, columns]

    def working_codes(self, codes: Array) -> Array:
        """Label codes on the working grid, by nearest neighbour. None is too small to be kept."""
        nearest = (
            np.floor(centres(new, old) + 0.5).astype(np.intp)
            for new, old in zip(self.shape, self.box_shape, strict=True)
        )
        source = self.view(codes)
        working = source[np.ix_(*nearest)]
        if any(new < old for new, old in zip(self.shape, self.box_shape, strict=True)):
            for code in np.setdiff1d(_held_codes(source), _held_codes(working)):
                places = (np.argwhere(source == code) + 0.5) * self.shape / self.box_shape
                working[tuple(places.astype(np.intp).T)] = code
        return working


def _held_codes(codes: Array) -> Array:
    return np.flatnonzero(np.bincount(codes[codes > 0]))


def working_slices(
    image: Volume,
    frame: Frame,
    channels: Sequence[Channel],
    device: Device = HOST,
    thickness: int = 1,
) -> Iterator[Tensor]:
    """The normalised, resampled image as fp16 slices of (channel, row, column), in order.

    They are made on `device`, up to `thickness` at a time. With an unclipped channel they are fp32.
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
    scalings = [c.scaling or _own_scaling(source[n], c) for n, c in enumerate(channels)]
    count, source_count = frame.shape[0], source.shape[1]
    normalised = SliceBuffer(
        planes
        for slab in slabs_of(source_count, thickness)
        for planes in _normalised(source[:, slab], channels, scalings, device)
    )
    indices, weights = _slice_weights(count, source_count)
    (weights_there,) = device.upload_together([weights[..., None, None, None]])

    def resampled(slab: slice) -> Tensor:
        # A sum of products, since a GPU may round a matrix product's factors to ten bits.
        taps, length = np.count_nonzero(weights[slab].any(axis=0)), slab.stop - slab.start
        neighbours = normalised.get(indices[slab, :taps].T.ravel().tolist())
        blend = torch.zeros(length, *neighbours[0].shape, device=device.handle)
        for tap in range(taps):
            blend += stacked(neighbours[tap * length :][:length]) * weights_there[slab, tap]
        if blend.shape[2:] != frame.shape[1:]:
            blend = functional.interpolate(blend, frame.shape[1:], mode="bilinear", antialias=True)
        return blend.clamp_(-FP16_MAX, FP16_MAX).half()

    for slab in slabs_of(count, thickness, source_count):
        yield from resampled(slab)


def _normalised(
    source: Array, channels: Sequence[Channel], scalings: Sequence[Scaling], device: Device
) -> Tensor:
    """Stored voxels (channel, slice, row, column) as fp32 (slice, channel, row, column)."""
    dtype = source.dtype if source.dtype in COMPACT_TYPES else np.float32
    slab = device.upload(
        torch.from_numpy(np.array(source.swapaxes(0, 1), dtype, order="C"))
    ).float()
    for planes, channel, scaling in zip(slab.unbind(1), channels, scalings, strict=True):
        outside = planes == 0 if channel.nonzero_only else None
        planes.clamp_(scaling.low, scaling.high).sub_(scaling.mean).div_(scaling.deviation)
        if scaling.asinh:
            planes.asinh_()
        if outside is not None:
            planes.masked_fill_(outside, 0)
    return slab


def _slice_weights(count: int, source_count: int) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
    """Linear interpolation, widened when shrinking so that every source slice counts.

    Each slice has a row of source slices and one of their weights, filled up with zeros.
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


def _own_scaling(voxels: Array, channel: Channel) -> Scaling:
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
