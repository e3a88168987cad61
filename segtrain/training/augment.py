"""Augmentation. A sample's parameters are drawn on the host, then applied on the device.

Rotation and scaling share one resampling, and mirroring needs none: the sampler flips a crop as
it copies it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional

from segtrain.data.cache import Header
from segtrain.device import Device
from segtrain.geometry import Array
from segtrain.plan import Plan

# Above this ratio of slice step to pixel size, nothing may mix neighbouring slices.
THICK_SLICE_RATIO = 2.0
BLUR_RADIUS = 2

# Each change's probability, and the range of its parameter.
STRENGTHS: dict[str, dict[str, tuple[float, float, float]]] = {
    "none": {},
    "light": {
        "rotation": (0.3, -12, 12),
        "scale": (0.3, 0.9, 1.1),
        "brightness": (0.3, -0.1, 0.1),
        "contrast": (0.3, 0.9, 1.1),
    },
    "strong": {
        "rotation": (0.3, -30, 30),
        "scale": (0.3, 0.7, 1.4),
        "noise": (0.1, 0.0, 0.3),
        "blur": (0.1, 0.5, 1.0),
        "brightness": (0.15, -0.25, 0.25),
        "contrast": (0.3, 0.75, 1.25),
        "resolution": (0.15, 0.5, 1.0),
        "gamma": (0.3, 0.7, 1.5),
        "inverted_gamma": (0.1, 0.7, 1.5),
    },
}


@dataclass(frozen=True)
class Draw:
    """One sample's augmentation."""

    flipped: tuple[int, ...]  # axes, counted from the end
    warp: Array | None  # 3x3: from voxel offsets in the patch to those in the scan
    changes: dict[str, Array]  # by name, a parameter a channel
    in_plane: bool
    noise_offset: int

    def crop_shape(self, patch: Sequence[int]) -> Array:
        """The crop that the warped patch lies in. It has the patch's centre."""
        size = np.array(patch)
        if self.warp is None:
            return size
        margin = np.ceil((np.abs(self.warp) @ (size - 1) - (size - 1)) / 2 - 1e-9)
        return np.asarray(size + 2 * np.maximum(margin, 0).astype(int))


def draw_augmentation(random: np.random.Generator, plan: Plan, header: Header) -> Draw:
    spacing_mm = np.array(header.spacing_mm)
    extent_mm = spacing_mm * plan.patch
    in_plane = bool(
        plan.network.slices
        or spacing_mm[0] > THICK_SLICE_RATIO * spacing_mm[1:].min()
        or 3 * extent_mm[0] < extent_mm[1:].max()
    )
    counts = {"rotation": 3, "scale": 1}
    changes = {
        name: random.uniform(low, high, counts.get(name, plan.network.in_channels))
        for name, (chance, low, high) in STRENGTHS[plan.recipe.augment].items()
        if random.random() < chance
    }
    warp = None
    if changes.keys() & counts:
        degrees, scales = changes.pop("rotation", np.zeros(3)), changes.pop("scale", np.ones(1))
        moves = np.array([not in_plane, True, True])
        degrees = degrees * (1, moves[0], moves[0])
        in_mm = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
        warp = (in_mm * np.where(moves, scales, 1)) * spacing_mm / spacing_mm[:, None]
    mirrored = (n - 3 for n, axis in enumerate(header.axes) if axis in plan.recipe.mirror)
    flipped = tuple(axis for axis in mirrored if random.random() < 0.5)
    return Draw(flipped, warp, changes, in_plane, int(random.integers(2**31)))


@dataclass(frozen=True)
class Augmenter:
    """Turns crops into patches. Each change runs once, on all the samples that drew it."""

    plan: Plan
    device: Device

    def __call__(
        self, images: Tensor, labels: Tensor, draws: Sequence[Draw]
    ) -> tuple[Tensor, Tensor]:
        patches = self._warped(images, draws, self.plan.patch, "bilinear")
        changes: dict[str, Callable[[Tensor, Tensor, list[Draw]], Tensor]] = {
            "noise": self._noise,
            "blur": _blur,
            "brightness": lambda images, shift, _: images + shift,
            "contrast": lambda images, factor, _: images * factor,
            "resolution": _lower_resolution,
            "gamma": lambda images, power, _: _gamma(images, power),
            "inverted_gamma": lambda images, power, _: -_gamma(-images, power),
        }
        for name, change in changes.items():
            if rows := [row for row, draw in enumerate(draws) if name in draw.changes]:
                chosen = [draws[row] for row in rows]
                values = self._upload([draw.changes[name] for draw in chosen])
                index = self.device.upload(torch.tensor(rows))
                patches[index] = change(patches[index], values[..., None, None, None], chosen)
        return patches, self.labels(labels, draws)

    def labels(self, labels: Tensor, draws: Sequence[Draw]) -> Tensor:
        shape = self.plan.network.output_shape(self.plan.patch)
        return self._warped(labels, draws, shape, "nearest").to(labels.dtype)

    def _warped(
        self, crops: Tensor, draws: Sequence[Draw], shape: Sequence[int], mode: str
    ) -> Tensor:
        crops = self.device.upload(crops)
        patches = _centre(crops, shape).to(torch.float32, copy=True)
        for in_plane in (False, True):
            warps = {
                row: draw.warp
                for row, draw in enumerate(draws)
                if draw.warp is not None and draw.in_plane == in_plane
            }
            if not warps:
                continue
            index = self.device.upload(torch.tensor(list(warps)))
            source = _centre(crops, [shape[0], *crops.shape[3:]]) if in_plane else crops
            source = source[index].float().flatten(1, 2 if in_plane else 1)
            grid = self._grid(list(warps.values()), shape[in_plane:], source.shape[2:])
            sampled = functional.grid_sample(source, grid, mode, align_corners=False)
            patches[index] = sampled.view(len(warps), -1, *shape)
        return patches

    def _grid(self, warps: list[Array], shape: Sequence[int], crop: Sequence[int]) -> Tensor:
        """Sampling positions, summed axis by axis: `affine_grid` would multiply in TF32 or fp16."""
        dims = len(shape)
        scaled = np.array(warps)[:, -dims:, -dims:] * (2 / np.array(crop))[:, None]
        matrices = self._upload(scaled[:, ::-1])
        grid = torch.zeros((), device=matrices.device)
        for axis, size in enumerate(shape):
            offsets = torch.arange(size, device=matrices.device) - (size - 1) / 2
            along = offsets.view(-1, *[1] * (dims - axis))
            grid = grid + along * matrices[:, :, axis].reshape(-1, *[1] * dims, dims)
        return grid

    def _noise(self, images: Tensor, deviations: Tensor, draws: list[Draw]) -> Tensor:
        size = images[0].numel()
        starts = (draw.noise_offset % size for draw in draws)
        noise = torch.stack([self._noise_pool[start : start + size] for start in starts])
        return images + deviations * noise.view(images.shape)

    @cached_property
    def _noise_pool(self) -> Tensor:
        """Fixed noise, read from a drawn offset: no device's generator has to be reproducible."""
        size = 2 * self.plan.network.in_channels * math.prod(self.plan.patch)
        return self._upload(np.random.default_rng(self.plan.seed).standard_normal(size, np.float32))

    def _upload(self, values: np.typing.ArrayLike) -> Tensor:
        return self.device.upload(torch.from_numpy(np.array(values, np.float32)))


def _centre(crops: Tensor, shape: Sequence[int]) -> Tensor:
    for axis, size in enumerate(shape, start=2):
        crops = crops.narrow(axis, (crops.shape[axis] - size) // 2, size)
    return crops


def _blur(images: Tensor, sigmas: Tensor, draws: list[Draw]) -> Tensor:
    offsets = range(-BLUR_RADIUS, BLUR_RADIUS + 1)
    weights = torch.stack([torch.exp(-0.5 * (offset / sigmas) ** 2) for offset in offsets])
    weights = weights / weights.sum(0)

    def along(axis: int, images: Tensor) -> Tensor:
        padding = [BLUR_RADIUS * (axis == n) for n in (4, 4, 3, 3, 2, 2)]
        padded, size = functional.pad(images, padding, "replicate"), images.shape[axis]
        return sum((w * padded.narrow(axis, n, size) for n, w in enumerate(weights)), 0 * images)

    in_plane = along(3, along(4, images))
    if all(draw.in_plane for draw in draws):
        return in_plane
    rows = zip(draws, in_plane, along(2, in_plane), strict=True)
    return torch.stack([flat if draw.in_plane else full for draw, flat, full in rows])


def _lower_resolution(images: Tensor, _: Tensor, draws: list[Draw]) -> Tensor:
    results = []
    for image, draw in zip(images, draws, strict=True):
        coarse = [max(1, round(size * draw.changes["resolution"][0])) for size in image.shape[1:]]
        coarse[0] = image.shape[1] if draw.in_plane else coarse[0]
        small = functional.interpolate(image[None], coarse, mode="nearest-exact")
        results.append(functional.interpolate(small, image.shape[1:], mode="trilinear"))
    return torch.cat(results)


def _gamma(images: Tensor, powers: Tensor) -> Tensor:
    """Bend the intensities, and keep their mean and deviation."""
    voxels = (2, 3, 4)
    low, high = images.amin(voxels, keepdim=True), images.amax(voxels, keepdim=True)
    bent = ((images - low) / (high - low + 1e-7)) ** powers
    deviation, mean = torch.std_mean(images, voxels, keepdim=True)
    bent_deviation, bent_mean = torch.std_mean(bent, voxels, keepdim=True)
    return (bent - bent_mean) * (deviation / (bent_deviation + 1e-7)) + mean
