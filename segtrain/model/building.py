"""From a plan's description of a network to the network, and to what it costs."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache

import torch

from segtrain.custom.loading import reporting_custom_errors
from segtrain.custom.network import ExternalNetwork
from segtrain.device.randomness import seeded
from segtrain.model.network import SegmentationNetwork
from segtrain.model.unet import UNet
from segtrain.nnunet.blocks import NnunetBlocks
from segtrain.plan import Network


def build_network(spec: Network) -> SegmentationNetwork:
    """For a user's own network this runs their code, so the caller must know that it is trusted."""
    if spec.external:
        return ExternalNetwork(spec)
    return UNet(spec, NnunetBlocks(spec) if spec.nnunet_blocks else None)


def seeded_network(spec: Network, seed: int) -> SegmentationNetwork:
    """A network whose weights depend on the seed alone. The caller's random state is kept."""
    with seeded(torch.device("cpu"), seed):
        torch.default_generator.manual_seed(seed)
        return build_network(spec)


def training_flops(spec: Network, patch: Sequence[int]) -> float:
    """Of one patch's forward pass, and of the backward pass, which takes twice as many."""
    return 3 * _flops_a_voxel(spec) * math.prod(spec.output_shape(patch))


@cache
def _flops_a_voxel(spec: Network) -> float:
    from torch.utils.flop_counter import FlopCounterMode  # slow to import, and only for planning

    # A user's code may look at values, which the meta device lacks.
    with torch.device("cpu" if spec.custom_factory else "meta"), torch.no_grad():
        network, patch = seeded_network(spec, 0).eval(), spec.dry_run_patch
        blame = (
            reporting_custom_errors(f"{spec.name} fails", "Mend model.options.")
            if spec.external
            else nullcontext()
        )
        with blame, FlopCounterMode(display=False) as counter:
            network(torch.zeros(1, spec.in_channels, *patch))
    return max(1.0, float(counter.get_total_flops() / math.prod(spec.output_shape(patch))))
