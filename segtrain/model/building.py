"""From a plan's description of a network to the network, and to what it costs."""

import math
from collections.abc import Sequence
from functools import cache

import torch

from segtrain.model.network import SegmentationNetwork
from segtrain.model.unet import UNet
from segtrain.plan import Network


def build_network(spec: Network) -> SegmentationNetwork:
    return UNet(spec)


def seeded_network(spec: Network, seed: int) -> SegmentationNetwork:
    """A network whose weights depend on the seed alone. The caller's random state is kept."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return build_network(spec)


def training_flops(spec: Network, patch: Sequence[int]) -> float:
    """Of one patch's forward pass, and of the backward pass, which takes twice as many."""
    return 3 * _flops_a_voxel(spec) * math.prod(spec.output_shape(patch))


@cache
def _flops_a_voxel(spec: Network) -> float:
    from torch.utils.flop_counter import FlopCounterMode  # slow to import, and only for planning

    patch = [2 * divisor for divisor in spec.divisors]
    patch[0] = spec.slices or patch[0]
    with torch.device("meta"), torch.no_grad(), FlopCounterMode(display=False) as counter:
        build_network(spec)(torch.empty(1, spec.in_channels, *patch))
    return float(counter.get_total_flops() / math.prod(spec.output_shape(patch)))
