"""Lays out a network for a patch and a spacing.

A family holds what is known of a network before the patch is chosen. There is one for the built-in
U-Net, one for MONAI's SegResNet and MedNeXt, and one for custom networks.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from segtrain.config import Config
from segtrain.custom.dry_run import with_patch_sizes
from segtrain.custom.loading import with_checksum
from segtrain.custom.references import is_reference
from segtrain.geometry import Array
from segtrain.plan import External, Factory, Network, Norm, Stage

MIN_SIDE_TO_HALVE = 8
RESIDUAL_BLOCKS = (1, 3, 4, 6)  # by stage; deeper stages repeat the last

MAX_HALVINGS_3D, MAX_HALVINGS_2D = 4, 5  # of MONAI's networks
SEGRESNET_BLOCKS = (1, 2, 2, 4, 4, 4)
SEGRESNET_GROUPS = 8


@dataclass(frozen=True)
class Family:
    """The built-in U-Net's settings that do not depend on the patch."""

    in_channels: int
    out_channels: int
    slices: int | None
    norm: Norm
    features: tuple[int, ...]  # by stage; a small patch uses the first few unless `all_stages`
    all_stages: bool
    slim: bool  # one convolution per block at full resolution, where convolutions cost the most
    residual: bool

    def network(self, patch: Sequence[float], spacing_mm: Sequence[float]) -> Network:
        """Build the stages. Each halves the finest axes of the patch.

        The kernel is 1 along an axis until its spacing is less than twice the finest spacing.
        """
        sizes, voxel_mm = np.array(patch, float), np.array(spacing_mm, float)
        is_spatial = np.array([self.slices is None, True, True])
        has_kernel = np.zeros(3, bool)
        halved = np.zeros(3, bool)
        stages: list[Stage] = []
        for features in self.features:
            if stages:
                can_halve = is_spatial & (sizes >= MIN_SIDE_TO_HALVE)
                if not can_halve.any() and (self.all_stages or len(stages) < 2):
                    can_halve = is_spatial & (sizes >= 4)
                elif not self.all_stages and can_halve.sum() < 2 and len(stages) >= 2:
                    break
                finest_mm = voxel_mm[can_halve].min(initial=np.inf)
                halved = can_halve & (voxel_mm < 2 * finest_mm)
            strides = np.where(halved, 2, 1)
            sizes, voxel_mm = sizes / strides, voxel_mm * strides
            has_kernel |= is_spatial & (voxel_mm < 2 * voxel_mm[is_spatial].min())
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


@dataclass(frozen=True)
class MonaiFamily:
    """SegResNet or MedNeXt, which halve every axis equally. `model.options` override the sizes."""

    factory: Factory
    in_channels: int
    out_channels: int
    slices: int | None
    width: int
    slim: bool

    def network(self, patch: Sequence[float], spacing_mm: Sequence[float]) -> Network:
        is_segresnet = self.factory.reference == "segresnet"
        halvings = self._halvings(patch[1:] if self.slices else patch)
        blocks = self.factory.options.get("blocks_down")
        if isinstance(blocks, list):
            halvings = max(0, len(blocks) - 1) if is_segresnet else len(blocks)
        planned = self._segresnet(halvings) if is_segresnet else self._mednext(halvings)
        options = planned | self.factory.options
        divisors = (1 if self.slices else 2**halvings, 2**halvings, 2**halvings)
        return Network(
            in_channels=self.in_channels,
            out_channels=self.out_channels,
            slices=self.slices,
            stages=(),
            external=External(factory=self.factory.replace(options=options), divisors=divisors),
        )

    def _halvings(self, sides: Sequence[float]) -> int:
        """Halve as often as the median side allows, unless the shortest would be mostly padding."""
        by_median = math.log2(2 * float(np.median(sides)) / MIN_SIDE_TO_HALVE)
        limit = MAX_HALVINGS_2D if self.slices else MAX_HALVINGS_3D
        return max(1, int(min(limit, by_median, max(2, math.log2(min(sides))))))

    def _segresnet(self, halvings: int) -> dict[str, Any]:
        width = self.factory.options.get("init_filters")
        groups = math.gcd(width if isinstance(width, int) else self.width, SEGRESNET_GROUPS)
        return {
            "init_filters": self.width,
            "blocks_down": [1 if self.slim else n for n in SEGRESNET_BLOCKS[: halvings + 1]],
            "blocks_up": [1] * halvings,
            "norm": ["group", {"num_groups": groups}],
            "upsample_mode": "deconv",
        }

    def _mednext(self, halvings: int) -> dict[str, Any]:
        blocks = 1 if self.slim else 2
        return {
            "init_filters": self.width,
            "blocks_down": [blocks] * halvings,
            "blocks_bottleneck": blocks,
            "blocks_up": [blocks] * halvings,
            "kernel_size": 3,
            "use_residual_connection": True,
        }


@dataclass(frozen=True)
class CustomFamily:
    """A custom network, whose layout does not depend on the patch."""

    spec: Network

    def network(self, patch: Sequence[float], spacing_mm: Sequence[float]) -> Network:
        return self.spec


def external_family(
    config: Config, channels: tuple[int, int], slices: int | None, width: int, slim: bool
) -> MonaiFamily | CustomFamily:
    """Return the family of any network but the U-Net. `channels` is (inputs, outputs)."""
    factory = Factory(reference=config.model.network, options=config.model.options)
    if not is_reference(factory.reference):
        return MonaiFamily(factory, *channels, slices, width, slim)
    spec = Network(
        in_channels=channels[0],
        out_channels=channels[1],
        slices=slices,
        stages=(),
        external=External(factory=with_checksum(factory)),
    )
    patch = config.train.patch
    return CustomFamily(with_patch_sizes(spec, None if patch == "auto" else in_array_order(patch)))


def in_array_order(patch: Sequence[int]) -> tuple[int, ...]:
    """Reorder a config's patch to (slice, row, column). A 2D patch gets a depth of 1."""
    column, row, *slices = patch
    return slices[0] if slices else 1, row, column


def rounded_patch(network: Network, patch: Sequence[float], up: bool) -> tuple[int, ...]:
    """Round a patch, up or to the nearest size, so that the network's strides divide it."""
    sizes = [
        divisor * max(1, math.ceil(size / divisor - 1e-6) if up else round(size / divisor))
        for size, divisor in zip(patch, network.divisors, strict=True)
    ]
    if network.external and network.custom_factory:
        sizes = list(map(max, sizes, network.external.least_patch))
    elif math.prod(network.output_shape(sizes)) == math.prod(network.divisors):
        sizes[2] *= 2  # Normalisation needs more than one voxel in the deepest stage.
    return (network.slices or sizes[0], *sizes[1:])
