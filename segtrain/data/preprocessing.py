"""From a scan to what the network sees. Training and prediction both go through here.

The working grid is the source grid permuted, flipped, cropped and scaled. It is never rotated,
so a working slice comes from a few neighbouring source slices, and is made when it is asked for.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from segtrain.geometry import Array, Axis, Grid, Orientation, Volume, working_axes
from segtrain.labels import Box
from segtrain.plan import Channel, Preprocessing, Scaling

HALF_MAX = float(np.finfo(np.float16).max)


def occupied_box(image: Array) -> Box:
    """The box round the voxels of (channel, i, j, k) that are not zero in every channel."""
    if all(np.moveaxis(image, axis, 0)[end].any() for axis in (1, 2, 3) for end in (0, -1)):
        return tuple(slice(0, size) for size in image.shape[1:])
    plane = np.asarray(image.any(axis=(0, 1)))
    lines: list[Any] = [image.any(axis=(0, 2, 3)), plane.any(axis=1), plane.any(axis=0)]
    spans = (np.flatnonzero(line) if line.any() else (0, len(line) - 1) for line in lines)
    return tuple(slice(int(span[0]), int(span[-1]) + 1) for span in spans)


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


@dataclass(frozen=True)
class Frame:
    """How the working grid lies in a scan's grid."""

    grid: Grid
    axes: tuple[Axis, ...]
    orientation: Orientation
    box: Box  # in the reoriented scan
    shape: tuple[int, ...]  # of the working grid, which spans the box

    @classmethod
    def of(cls, image: Volume, spec: Preprocessing) -> Self:
        axes = working_axes(image.grid.slice_axis(spec.slice_axis))
        orientation = Orientation.towards(image.grid, axes)
        box = occupied_box(orientation.apply(image.array))
        spacing_mm = orientation.apply_to_grid(image.grid).spacing_mm.tolist()
        shape = scaled_shape([s.stop - s.start for s in box], spacing_mm, spec.spacing_mm)
        return cls(image.grid, axes, orientation, box, shape)

    @property
    def box_shape(self) -> tuple[int, ...]:
        return tuple(span.stop - span.start for span in self.box)

    @property
    def source_spacing_mm(self) -> NDArray[np.float64]:
        return self.orientation.apply_to_grid(self.grid).spacing_mm

    @property
    def spacing_mm(self) -> NDArray[np.float64]:
        return self.source_spacing_mm * self.box_shape / self.shape

    def view(self, array: Array) -> Array:
        """The part of an array on the scan's grid that the working grid spans, in its order."""
        slices, rows, columns = self.box
        return self.orientation.apply(array)[..., slices, rows, columns]

    def working_codes(self, codes: Array) -> Array:
        """Label codes on the working grid, by nearest neighbour."""
        nearest = (
            np.floor(centres(new, old) + 0.5).astype(np.intp)
            for new, old in zip(self.shape, self.box_shape, strict=True)
        )
        return self.view(codes)[np.ix_(*nearest)]


def working_slices(
    image: Volume, frame: Frame, channels: Sequence[Channel]
) -> Iterator[torch.Tensor]:
    """The normalised, resampled image as fp16 slices of (channel, row, column), in order."""
    source = frame.view(image.array)
    scalings = [c.scaling or _own_scaling(source[n], c) for n, c in enumerate(channels)]

    @lru_cache(maxsize=4)
    def normalised(index: int) -> Array:
        planes = np.array(source[:, index], dtype=np.float32, order="C")
        for plane, channel, scaling in zip(planes, channels, scalings, strict=True):
            outside = plane == 0 if channel.nonzero_only else None
            np.clip(plane, scaling.low, scaling.high, out=plane)
            plane -= scaling.mean
            plane /= scaling.deviation
            if outside is not None:
                plane[outside] = 0
        return planes

    for indices, weights in _slice_weights(frame.shape[0], source.shape[1]):
        blend = sum(w * normalised(index) for index, w in zip(indices, weights, strict=True))
        planes = torch.as_tensor(blend)
        if planes.shape[1:] != frame.shape[1:]:
            planes = functional.interpolate(
                planes[None], frame.shape[1:], mode="bilinear", antialias=True
            )[0]
        yield planes.clamp(-HALF_MAX, HALF_MAX).half()


def _slice_weights(count: int, source_count: int) -> Iterator[tuple[list[int], list[float]]]:
    """Linear interpolation, widened when shrinking so that every source slice counts."""
    reach = max(1.0, source_count / count)
    for centre in centres(count, source_count):
        indices = np.arange(max(0, int(centre - reach)), min(source_count, int(centre + reach) + 2))
        weights = 1 - np.abs(indices - centre) / reach
        used = weights > 1e-9
        yield indices[used].tolist(), (weights[used] / weights[used].sum()).tolist()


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
