"""A U-Net's stages for a patch and a spacing, and what a step through them costs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from segtrain.plan import Network, Stage

SHORTEST_HALVED = 8  # An axis is halved only while it is this long.
RESIDUAL_BLOCKS = (1, 3, 4, 6)


@dataclass(frozen=True)
class Family:
    """All that is known of a network before its patch is."""

    in_channels: int
    out_channels: int
    slices: int | None
    norm: Literal["instance", "batch", "group"]
    features: tuple[int, ...]  # by stage; a small patch uses the first few unless `all_stages`
    all_stages: bool
    slim: bool  # one convolution a block at full resolution, where they cost the most
    residual: bool

    def network(self, patch: Sequence[float], spacing_mm: Sequence[float]) -> Network:
        """Halve the finest axes first. An axis has no kernel until it is nearly as fine as they."""
        sizes, steps_mm = np.array(patch, float), np.array(spacing_mm, float)
        is_spatial = np.array([self.slices is None, True, True])
        has_kernel = np.zeros(3, bool)
        halved = np.zeros(3, bool)
        stages: list[Stage] = []
        for features in self.features:
            if stages:
                can_halve = is_spatial & (sizes >= SHORTEST_HALVED)
                if not can_halve.any() and (self.all_stages or len(stages) < 2):
                    can_halve = is_spatial & (sizes >= 4)
                elif not self.all_stages and can_halve.sum() < 2 and len(stages) >= 2:
                    break
                finest_mm = steps_mm[can_halve].min(initial=np.inf)
                halved = can_halve & (steps_mm < 2 * finest_mm)
            sizes, steps_mm = sizes / (1 + halved), steps_mm * (1 + halved)
            has_kernel |= is_spatial & (steps_mm < 2 * steps_mm[is_spatial].min())
            stages.append(self._stage(len(stages), features, has_kernel, halved))
        return Network(
            in_channels=self.in_channels,
            out_channels=self.out_channels,
            slices=self.slices,
            stages=tuple(stages),
            norm=self.norm,
            residual=self.residual,
        )

    def _stage(
        self,
        level: int,
        features: int,
        has_kernel: np.typing.NDArray[np.bool_],
        halved: np.typing.NDArray[np.bool_],
    ) -> Stage:
        encoder = decoder = 1 if self.slim and level == 0 else 2
        if self.residual:
            encoder = 1 if self.slim else RESIDUAL_BLOCKS[min(level, len(RESIDUAL_BLOCKS) - 1)]
            decoder = 1
        return Stage(
            features=features,
            kernel=tuple((1 + 2 * has_kernel).tolist()),
            stride=tuple((1 + halved).tolist()),
            encoder_depth=encoder,
            decoder_depth=decoder,
        )


def rounded_patch(network: Network, patch: Sequence[float], up: bool) -> tuple[int, ...]:
    """The nearest, or the next larger, patch that the strides divide."""
    sizes = [
        divisor * max(1, math.ceil(size / divisor - 1e-6) if up else round(size / divisor))
        for size, divisor in zip(patch, network.divisors, strict=True)
    ]
    if math.prod(network.output_shape(sizes)) == math.prod(network.divisors):
        sizes[2] *= 2  # A norm needs more than one voxel at the bottom.
    return (network.slices or sizes[0], *sizes[1:])


def training_flops(network: Network, patch: Sequence[int]) -> float:
    """Of one patch's forward and backward pass through the convolutions."""
    voxels = math.prod(network.output_shape(patch))
    products = voxels * network.stages[0].features * network.out_channels
    width = network.in_channels * (network.slices or 1)
    for level, stage in enumerate(network.stages):
        voxels //= math.prod(stage.stride)
        convolutions = stage.encoder_depth * (1 + network.residual) - 1
        if level < len(network.stages) - 1:
            convolutions += stage.decoder_depth + 1
            products += voxels * stage.features * network.stages[level + 1].features
        inputs = width + convolutions * stage.features
        products += voxels * math.prod(stage.kernel) * stage.features * inputs
        width = stage.features
    return 6.0 * products
