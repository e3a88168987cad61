"""Data augmentation: the presets, drawing a batch's parameters, and applying them.

Parameters are drawn on the host. Each transform then runs once on the device, on all the samples
that drew it. The small tables that the transforms need are computed on the host and uploaded
together, so a batch costs one upload and a few dozen device operations.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from segtrain.config.augment import LIMITS
from segtrain.data.preprocessing import centres
from segtrain.device import Device
from segtrain.geometry import Array
from segtrain.plan import Augmentation, Plan, Recipe

# Above this ratio of slice spacing to pixel size, transforms stay within the slice plane.
IN_PLANE_ABOVE_RATIO = 2.0
INVERTED_GAMMA_SHARE = 0.25

# Each transform's probability, and the range of its parameter.
LIGHT = {
    "rotation": (0.3, -12, 12),
    "scale": (0.3, 0.9, 1.1),
    "brightness": (0.3, -0.1, 0.1),
    "contrast": (0.3, 0.9, 1.1),
}
STRONG = {
    "rotation": (0.3, -30, 30),
    "scale": (0.3, 0.7, 1.4),
    "noise": (0.1, 0.0, 0.3),
    "blur": (0.1, 0.5, 1.0),
    "brightness": (0.15, -0.25, 0.25),
    "contrast": (0.3, 0.75, 1.25),
    "resolution": (0.15, 0.5, 1.0),
    "gamma": (0.37, 0.7, 1.5),
}
OTHER_SCANNER = {
    "class_contrast": (0.3, 0.0, 0.6),
    "remap": (0.25, 0.0, 1.5),
    "texture": (0.25, 0.0, 1.0),
    "bias": (0.3, 0.0, 0.4),
    "noise": (0.25, 0.0, 0.35),
    "blur": (0.1, 0.5, 1.0),
    "resolution": (0.2, 0.5, 1.0),
}
PRESETS: dict[Augmentation, Mapping[str, tuple[float, float, float]]] = {
    "none": {},
    "light": LIGHT,
    "strong": STRONG,
    "robust": LIGHT | OTHER_SCANNER,
}
# CT and PET intensities are calibrated, so these transforms apply only to MR channels.
MR_ONLY = ("class_contrast", "remap", "texture", "bias")

BLUR_RADIUS = 2
VOXEL_AXES = (2, 3, 4)
BIAS_POINTS = 4  # the bias field's control points along each axis of a patch
CONTRAST_CODES = 64  # Label codes that are equal modulo this get the same contrast.
WAVES = 2  # the number of sine waves in `_remap`
TEXTURE_WIDTHS = (1, 2, 2, 2, 1)  # the features before and after each random convolution
TEXTURE_LEAK = 0.01
# A function, and the arrays that are uploaded and passed to it after the images.
Transform = tuple[Callable[..., Tensor], list[Array]]


def transforms_of(recipe: Recipe) -> dict[str, tuple[float, float, float]]:
    """Return the preset's transforms with the recipe's overrides, in the order of application."""
    overrides = {name: (c.probability, c.low, c.high) for name, c in recipe.changes.items()}
    changes = {**PRESETS[recipe.augment], **overrides}
    if "rotation" in changes or "scale" in changes:  # The two are applied as one warp.
        changes = {"rotation": (0, 0, 0), "scale": (0, 1, 1), **changes}
    return {name: changes[name] for name in LIMITS if name in changes}


@dataclass(frozen=True)
class AugmentParams:
    """A batch's augmentation. Each array has a row for each sample."""

    drawn: dict[str, Array]  # by transform: whether the sample gets it
    # By transform: a parameter for each channel. For `warp`, which is rotation and scale together,
    # the 3x3 matrix from voxel offsets in the patch to those in the scan.
    values: dict[str, Array]
    seeds: Array  # for the noise, and for transforms that need random tables
    inverts_gamma: Array
    in_plane: bool

    def __getitem__(self, rows: slice | Array) -> "AugmentParams":
        return AugmentParams(
            {name: drawn[rows] for name, drawn in self.drawn.items()},
            {name: values[rows] for name, values in self.values.items()},
            self.seeds[rows],
            self.inverts_gamma[rows],
            self.in_plane,
        )

    def crop_shape(self, patch: Sequence[int]) -> tuple[int, ...]:
        """Return the smallest crop, centred on the patch, that contains every warped patch."""
        if "warp" not in self.values:
            return tuple(patch)
        span = np.array(patch) - 1
        margin = np.ceil(((np.abs(self.values["warp"]) @ span).max(0) - span) / 2 - 1e-9)
        return tuple((patch + 2 * np.maximum(margin, 0).astype(int)).tolist())


def augments_in_plane(plan: Plan, spacings_mm: Array) -> bool:
    """Whether to augment in plane only: in 2.5D, for a flat patch, or for any thick-slice case."""
    extents_mm = spacings_mm * plan.patch
    is_thick = spacings_mm[:, 0] > IN_PLANE_ABOVE_RATIO * spacings_mm[:, 1:].min(1)
    is_flat = 3 * extents_mm[:, 0] < extents_mm[:, 1:].max(1)
    return bool(plan.network.slices or is_thick.any() or is_flat.any())


def draw_augmentation(
    random: np.random.Generator, plan: Plan, spacings_mm: Array, in_plane: bool
) -> AugmentParams:
    """Draw the parameters for a batch. `spacings_mm` is each sample's spacing, (sample, axis)."""
    size = len(spacings_mm)
    drawn, values = {}, {}
    is_mr = np.array([channel.modality == "mr" for channel in plan.preprocessing.channels])
    for name, (chance, low, high) in transforms_of(plan.recipe).items():
        count = {"rotation": 3, "scale": 1}.get(name, plan.network.in_channels)
        drawn[name] = random.random(size) < chance
        values[name] = random.uniform(low, high, (size, count))
        if name in MR_ONLY:
            drawn[name] &= is_mr.any()
            values[name] *= is_mr
    if "rotation" in drawn:
        is_rotated, is_scaled = drawn.pop("rotation"), drawn.pop("scale")
        degrees = np.where(is_rotated[:, None], values.pop("rotation"), 0)
        scales = np.where(is_scaled[:, None], values.pop("scale"), np.ones(3))
        if in_plane:
            degrees[:, 1:], scales[:, 0] = 0, 1
        in_mm = _rotations(np.radians(degrees)) * scales[:, None]
        drawn["warp"] = is_rotated | is_scaled
        values["warp"] = in_mm * spacings_mm[:, None] / spacings_mm[:, :, None]
    inverts_gamma = random.random(size) < INVERTED_GAMMA_SHARE
    return AugmentParams(drawn, values, random.integers(2**31, size=size), inverts_gamma, in_plane)


def _rotations(angles: Array) -> Array:
    """Return rotation matrices for Euler angles. SciPy's would double the sampler's time."""
    matrices = np.tile(np.eye(3), (3, len(angles), 1, 1))
    for matrix, angle, (i, j) in zip(matrices, angles.T, [(1, 2), (2, 0), (0, 1)], strict=True):
        matrix[:, i, i] = matrix[:, j, j] = np.cos(angle)
        matrix[:, i, j], matrix[:, j, i] = -np.sin(angle), np.sin(angle)
    return np.asarray(matrices[2] @ matrices[1] @ matrices[0])


class Augmenter:
    """Turns crops, (sample, channel, slice, row, column), into patches."""

    def __init__(self, plan: Plan, device: Device) -> None:
        self._device = device
        self._patch, self._output = plan.patch, plan.network.output_shape(plan.patch)
        self._patch_values = plan.network.in_channels * math.prod(plan.patch)
        if "noise" in transforms_of(plan.recipe):
            # Noise is read from this table at a random offset, so it is the same on any device.
            noise = np.random.default_rng(plan.seed).standard_normal(
                2 * self._patch_values, np.float32
            )
            self._noise = device.upload(torch.from_numpy(noise))

    def __call__(
        self, image_crops: Tensor, code_crops: Tensor, params: AugmentParams
    ) -> tuple[Tensor, Tensor]:
        """Return the augmented fp32 images and their int32 label codes."""
        transforms, tables = {}, {}
        for name, drawn in params.drawn.items():
            rows = np.flatnonzero(drawn)
            if len(rows):
                transforms[name], arguments = self._transform(
                    name, params[rows], image_crops.shape[2:]
                )
                tables[name] = [rows, *(_single_precision(table) for table in arguments)]
        uploaded = iter(self._device.upload_together([*itertools.chain(*tables.values())]))
        on_device = {name: [next(uploaded) for _ in group] for name, group in tables.items()}

        images = _centre(image_crops, self._patch).to(torch.float32, copy=True)
        codes = _centre(code_crops, self._output).to(torch.int32, copy=True)
        if "warp" in on_device:
            index, *offsets = on_device.pop("warp")
            grid = transforms["warp"](*offsets)
            _warp_into(images, image_crops, index, grid, "bilinear")
            _warp_into(codes, code_crops, index, grid, "nearest")
        for name, (index, *tensors) in on_device.items():
            if name == "class_contrast":
                tensors.append(codes[index])
            images.index_copy_(0, index, transforms[name](images[index], *tensors))
        return images, codes

    def _transform(self, name: str, params: AugmentParams, crop: Sequence[int]) -> Transform:
        """Return the transform's function, and the tables that it takes after the images."""
        values = params.values[name]
        by_channel = values[..., None, None, None]
        axes = VOXEL_AXES[1:] if params.in_plane else VOXEL_AXES
        sizes = self._patch[-len(axes) :]
        match name:
            case "warp":
                return _grid, _offsets(values, sizes, crop[-len(axes) :])
            case "class_contrast":
                draws = _normal_draws(name, params, 2, CONTRAST_CODES)
                return _class_contrast, [draws * values[..., None, None]]
            case "remap":
                return _remap, _waves(_normal_draws(name, params, 3, WAVES), values)
            case "texture":
                return _texture, [by_channel, *_filters(params)]
            case "bias":
                return _bias, [by_channel * _normal_draws(name, params, *[BIAS_POINTS] * 3)]
            case "noise":
                return self._add_noise, [by_channel, params.seeds % self._patch_values]
            case "blur":
                return partial(_blur, axes), [_gaussians(by_channel)]
            case "brightness":
                return torch.add, [by_channel]
            case "contrast":
                return torch.mul, [by_channel]
            case "resolution":
                neighbours = (_coarse_neighbours(values[:, 0], size) for size in sizes)
                return partial(_lower_resolution, axes), [*itertools.chain(*neighbours)]
            case "gamma":
                signs = np.where(params.inverts_gamma, -1.0, 1.0)
                return _gamma, [by_channel, signs.reshape(-1, 1, 1, 1, 1)]
        raise ValueError(f"no transform is called {name}")

    def _add_noise(self, images: Tensor, deviations: Tensor, offsets: Tensor) -> Tensor:
        noise = self._noise.unfold(0, self._patch_values, 1)[offsets]
        return images.addcmul_(deviations, noise.view(images.shape))


def _single_precision(table: Array) -> Array:
    return table.astype(np.float32) if table.dtype == np.float64 else table


def _centre(crops: Tensor, shape: Sequence[int]) -> Tensor:
    for axis, size in zip(VOXEL_AXES, shape, strict=True):
        crops = crops.narrow(axis, (crops.shape[axis] - size) // 2, size)
    return crops


def _offsets(warps: Array, sizes: Sequence[int], crop: Sequence[int]) -> list[Array]:
    """Return each patch axis's term of the sampling grid, in `grid_sample`'s coordinates."""
    dims = len(sizes)
    steps = (warps[:, -dims:, -dims:] * (2 / np.array(crop))[:, None])[:, ::-1]
    offsets = []
    for axis, size in enumerate(sizes):
        along = (np.arange(size) - (size - 1) / 2)[:, None] * steps[:, None, :, axis]
        offsets.append(np.expand_dims(along, [n + 1 for n in range(dims) if n != axis]))
    return offsets


def _grid(first: Tensor, *others: Tensor) -> Tensor:
    """Add up the sampling positions. `affine_grid` would multiply in TF32, and lose precision."""
    return sum(others, first)


def _warp_into(patches: Tensor, crops: Tensor, index: Tensor, grid: Tensor, mode: str) -> None:
    if grid.shape[-1] == 2:  # In plane, slices are warped as if they were channels.
        source = _centre(crops, [patches.shape[2], *crops.shape[3:]])[index].flatten(1, 2)
    else:
        source = crops[index]
    warped = functional.grid_sample(source.float(), grid, mode, align_corners=False)
    patches.index_copy_(0, index, warped.view(-1, *patches.shape[1:]).to(patches.dtype))


def _gaussians(sigmas: Array) -> Array:
    weights = np.exp(-0.5 * (np.arange(-BLUR_RADIUS, BLUR_RADIUS + 1) / sigmas[..., None]) ** 2)
    return np.asarray(weights / weights.sum(-1, keepdims=True))


def _blur(axes: Sequence[int], images: Tensor, weights: Tensor) -> Tensor:
    padding = [BLUR_RADIUS if axis in axes else 0 for axis in (4, 4, 3, 3, 2, 2)]
    images = functional.pad(images, padding, "replicate")
    for axis in axes:
        images = (images.unfold(axis, weights.shape[-1], 1) * weights).sum(-1)
    return images


def _coarse_neighbours(shares: Array, size: int) -> list[Array]:
    """Subsample an axis, and return each voxel's two kept neighbours and interpolation weight."""
    counts = np.maximum(1, np.round(size * shares)).astype(int)[:, None]
    places = np.clip([centres(size, count) for count in counts[:, 0]], 0, counts - 1)
    sides = (np.floor(places), np.ceil(places))
    return [*(((side + 0.5) * size / counts).astype(np.int64) for side in sides), places % 1]


def _lower_resolution(axes: Sequence[int], images: Tensor, *neighbours: Tensor) -> Tensor:
    for number, axis in enumerate(axes):
        shape = [size if n in (0, axis) else 1 for n, size in enumerate(images.shape)]
        lower, upper, place = (t.view(shape) for t in neighbours[3 * number : 3 * number + 3])
        below, above = (images.gather(axis, side.expand_as(images)) for side in (lower, upper))
        images = below.lerp_(above, place)
    return images


def _gamma(images: Tensor, powers: Tensor, signs: Tensor) -> Tensor:
    """Apply gamma, to the inverted image if the sign is -1. Keep the mean and the variance."""
    deviation, mean = torch.std_mean(images, VOXEL_AXES, keepdim=True)
    curved = images.mul_(signs)
    curved -= curved.amin(VOXEL_AXES, keepdim=True)
    curved.div_(curved.amax(VOXEL_AXES, keepdim=True) + 1e-7).pow_(powers)
    curved_deviation, curved_mean = torch.std_mean(curved, VOXEL_AXES, keepdim=True)
    return mean.addcmul(curved.sub_(curved_mean), signs * deviation / (curved_deviation + 1e-7))


def _normal_draws(name: str, params: AugmentParams, *shape: int) -> Array:
    """Draw standard normal numbers of shape (sample, channel, *shape) from each sample's seed."""
    channels = params.values[name].shape[1]
    randoms = (np.random.default_rng([seed, *name.encode()]) for seed in params.seeds)
    return np.array([random.standard_normal((channels, *shape)) for random in randoms])


def _match_moments(changed: Tensor, images: Tensor) -> Tensor:
    """Rescale `changed` to the mean and the standard deviation of `images`."""
    deviation, mean = torch.std_mean(images, VOXEL_AXES, keepdim=True)
    new_deviation, new_mean = torch.std_mean(changed, VOXEL_AXES, keepdim=True)
    return mean.addcmul(changed - new_mean, deviation / (new_deviation + 1e-7))


def _class_contrast(images: Tensor, table: Tensor, codes: Tensor) -> Tensor:
    """Scale and shift the intensities of each class, and of the background, independently."""
    index = (codes % CONTRAST_CODES).long().flatten(2).expand(-1, images.shape[1], -1)
    shape = (*images.shape[:2], *codes.shape[2:])  # In 2.5D, all slices follow the middle one.
    gains, shifts = (part.gather(2, index).view(shape) for part in table.unbind(2))
    return shifts.addcmul(images, gains.mul(0.5).exp())


def _waves(draws: Array, strengths: Array) -> list[Array]:
    """Return the amplitudes, frequencies and phases of `_remap`. The strength sets the slope."""
    amplitudes, frequencies, phases = np.moveaxis(draws, 2, 0)
    frequencies = np.exp(0.4 * frequencies)
    amplitudes = strengths[..., None] * amplitudes / frequencies / math.sqrt(WAVES)
    return [table[..., None, None, None] for table in (amplitudes, frequencies, 10 * phases)]


def _remap(images: Tensor, amplitudes: Tensor, frequencies: Tensor, phases: Tensor) -> Tensor:
    """Map the intensities through a smooth random curve: the identity plus sine waves."""
    waves = phases.addcmul(frequencies, images[:, :, None]).sin_()
    return images + (amplitudes * waves).sum(2)


def _filters(params: AugmentParams) -> list[Array]:
    """Draw the weights and biases of `_texture`'s layers. Half of the kernels are 1x1."""
    most = max(TEXTURE_WIDTHS)
    draws = _normal_draws("texture", params, len(TEXTURE_WIDTHS) - 1, most, most * 9 + 2)
    by_layer = np.moveaxis(draws.reshape(-1, *draws.shape[2:]), 1, 0)
    tables = []
    for layer, (before, after) in zip(by_layer, itertools.pairwise(TEXTURE_WIDTHS), strict=True):
        weights = layer[:, :after, : before * 9].reshape(-1, after, before, 9).copy()
        weights[layer[:, 0, -1] > 0] *= np.arange(9) == 4
        tables += [weights.reshape(-1, before, 3, 3), layer[:, :after, -2].ravel()]
    return tables


def _texture(images: Tensor, shares: Tensor, *filters: Tensor) -> Tensor:
    """Blend with the output of a small random network, which keeps shapes and changes textures."""
    groups = images.shape[0] * images.shape[1]
    planes = images.flatten(0, 1).transpose(0, 1)  # The slices form the batch axis.
    for layer, (weights, biases) in enumerate(zip(filters[::2], filters[1::2], strict=True)):
        planes = functional.leaky_relu(planes, TEXTURE_LEAK) if layer else planes
        padded = functional.pad(planes, (1, 1, 1, 1), "replicate")
        planes = functional.conv2d(padded, weights, biases, groups=groups)
    textured = _match_moments(planes.transpose(0, 1).reshape(images.shape), images)
    return images.lerp(_match_moments(images.lerp(textured, shares), images), shares.sign())


def _bias(images: Tensor, log_points: Tensor) -> Tensor:
    """Apply a smooth multiplicative bias field, taking the darkest voxel as zero signal."""
    field = functional.interpolate(log_points, images.shape[2:], mode="trilinear")
    return images.addcmul(images - images.amin(VOXEL_AXES, keepdim=True), field.expm1_())
