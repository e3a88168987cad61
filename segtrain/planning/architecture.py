"""A U-Net's stages for a patch and a spacing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from segtrain.geometry import Array
from segtrain.plan import Network, Norm, Stage

SHORTEST_HALVED = 8  # An axis is halved only while it is this long.
RESIDUAL_BLOCKS = (1, 3, 4, 6)


@dataclass(frozen=True)
class Family:
    """All that is known of a network before its patch is."""

    in_channels: int
    out_channels: int
    slices: int | None
    norm: Norm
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
            strides = np.where(halved, 2, 1)
            sizes, steps_mm = sizes / strides, steps_mm * strides
            has_kernel |= is_spatial & (steps_mm < 2 * steps_mm[is_spatial].min())
            stages.append(self._stage(len(stages), features, np.where(has_kernel, 3, 1), strides))
        return Network(
            in_channels=self.in_channels,
            out_channels=self.out_channels,
            slices=self.slices,
            stages=tuple(stages),
            norm=self.norm,
            residual=self.residual,
        )

    def _stage(self, level: int, features: int, kernel: Array, stride: Array) -> Stage:
        encoder = decoder = 1 if self.slim and level == 0 else 2
        if self.residual:
            encoder = 1 if self.slim else RESIDUAL_BLOCKS[min(level, len(RESIDUAL_BLOCKS) - 1)]
            decoder = 1
        return Stage(
            features=features,
            kernel=tuple(kernel.tolist()),
            stride=tuple(stride.tolist()),
            encoder_depth=encoder,
            decoder_depth=decoder,
        )


def in_array_order(patch: Sequence[int]) -> tuple[int, ...]:
    """A config's patch as (slice, row, column). One of two sides is a slice deep."""
    column, row, *slices = patch
    return slices[0] if slices else 1, row, column


def rounded_patch(network: Network, patch: Sequence[float], up: bool) -> tuple[int, ...]:
    """The nearest, or the next larger, patch that the strides divide."""
    sizes = [
        divisor * max(1, math.ceil(size / divisor - 1e-6) if up else round(size / divisor))
        for size, divisor in zip(patch, network.divisors, strict=True)
    ]
    if network.external and network.own_factory:
        sizes = list(map(max, sizes, network.external.least_patch))
    elif math.prod(network.output_shape(sizes)) == math.prod(network.divisors):
        sizes[2] *= 2  # A norm needs more than one voxel at the bottom.
    return (network.slices or sizes[0], *sizes[1:])
