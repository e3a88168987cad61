"""A U-Net's stages for a patch and a spacing.

Sizes for the networks other than the U-Net. MONAI's two grow with the budget as it does.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from segtrain.config import Config
from segtrain.custom.dry_run import DryRun
from segtrain.custom.loading import file_checksum
from segtrain.custom.references import is_reference
from segtrain.events import Event, OnEvent
from segtrain.geometry import Array
from segtrain.plan import External, Factory, Network, Norm, Stage

SHORTEST_HALVED = 8  # An axis is halved only while it is this long.
RESIDUAL_BLOCKS = (1, 3, 4, 6)

MOST_HALVINGS_3D, MOST_HALVINGS_2D = 4, 5
SEGRESNET_BLOCKS = (1, 2, 2, 4, 4, 4)
SEGRESNET_GROUPS = 8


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
    if network.external and network.custom_factory:
        sizes = list(map(max, sizes, network.external.least_patch))
    elif math.prod(network.output_shape(sizes)) == math.prod(network.divisors):
        sizes[2] *= 2  # A norm needs more than one voxel at the bottom.
    return (network.slices or sizes[0], *sizes[1:])


@dataclass(frozen=True)
class MonaiFamily:
    """SegResNet or MedNeXt, which halve every axis alike. The user's options have the last word."""

    factory: Factory
    in_channels: int
    out_channels: int
    slices: int | None
    width: int
    slim: bool

    def network(self, patch: Sequence[float], spacing_mm: Sequence[float]) -> Network:
        is_segresnet, given = self.factory.reference == "segresnet", self.factory.options
        halvings = self._halvings(patch[1:] if self.slices else patch)
        if isinstance(blocks := given.get("blocks_down"), list):
            halvings = max(0, len(blocks) - 1) if is_segresnet else len(blocks)
        options = (self._segresnet if is_segresnet else self._mednext)(halvings) | given
        divisors = (1 if self.slices else 2**halvings, 2**halvings, 2**halvings)
        return Network(
            in_channels=self.in_channels,
            out_channels=self.out_channels,
            slices=self.slices,
            stages=(),
            external=External(factory=self.factory.replace(options=options), divisors=divisors),
        )

    def _halvings(self, sides: Sequence[float]) -> int:
        """As the middle side allows, unless that would mostly pad the shortest."""
        by_middle = math.log2(2 * float(np.median(sides)) / SHORTEST_HALVED)
        most = MOST_HALVINGS_2D if self.slices else MOST_HALVINGS_3D
        return max(1, int(min(most, by_middle, max(2, math.log2(min(sides))))))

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
class OwnFamily:
    """The user's network, which is as it is."""

    spec: Network

    def network(self, patch: Sequence[float], spacing_mm: Sequence[float]) -> Network:
        return self.spec


def external_family(
    config: Config, ends: tuple[int, int], slices: int | None, width: int, slim: bool
) -> MonaiFamily | OwnFamily:
    factory = Factory(reference=config.model.network, options=config.model.options)
    if not is_reference(factory.reference):
        return MonaiFamily(factory, *ends, slices, width, slim)
    external = External(factory=factory.replace(checksum=file_checksum(factory)))
    spec = Network(
        in_channels=ends[0], out_channels=ends[1], slices=slices, stages=(), external=external
    )
    asked = config.train.patch
    return OwnFamily(_with_patches(spec, None if asked == "auto" else in_array_order(asked)))


@cache
def _with_patches(spec: Network, asked: tuple[int, ...] | None) -> Network:
    return DryRun(spec).with_patches(asked)


def with_options(spec: Network, options: Mapping[str, Any]) -> Network:
    """A source's network, with the options that a fine-tuning gives in place of its own."""
    assert spec.external is not None
    factory = spec.external.factory
    factory = factory.replace(options={**factory.options, **options})
    return spec.replace(external=spec.external.replace(factory=factory, unused=()))


def examined(spec: Network, on_event: OnEvent) -> Network:
    """With what a trial shows of it. The U-Net needs none."""
    if spec.external is None:
        return spec
    spec, events = _examined(spec)
    for event in events:
        on_event(event)
    return spec


@cache
def _examined(spec: Network) -> tuple[Network, list[Event]]:
    events: list[Event] = []
    return DryRun(spec).with_behaviour(events.append), events
