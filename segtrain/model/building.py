"""Building the network that a plan describes, and counting its FLOPs."""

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
    """Build a network. This runs a custom network's code, which the caller must trust."""
    if spec.external:
        return ExternalNetwork(spec)
    return UNet(spec, NnunetBlocks(spec) if spec.nnunet_blocks else None)


def seeded_network(spec: Network, seed: int) -> SegmentationNetwork:
    """Build a network whose weights depend only on the seed, preserving the global random state."""
    with seeded(torch.device("cpu"), seed):
        torch.default_generator.manual_seed(seed)
        return build_network(spec)


def training_flops(spec: Network, patch: Sequence[int]) -> float:
    """Return the FLOPs to train on one patch. The backward pass counts as two forward passes."""
    return 3 * _flops_per_voxel(spec) * math.prod(spec.output_shape(patch))


@cache
def _flops_per_voxel(spec: Network) -> float:
    from torch.utils.flop_counter import FlopCounterMode  # It is slow to import.

    # Custom code may read tensors' values, which the meta device does not have.
    with torch.device("cpu" if spec.custom_factory else "meta"), torch.no_grad():
        network = seeded_network(spec, 0).eval()
        patch = spec.dry_run_patch
        reporting = (
            reporting_custom_errors(f"{spec.name} fails", "Check model.options.")
            if spec.external
            else nullcontext()
        )
        with reporting, FlopCounterMode(display=False) as counter:
            network(torch.zeros(1, spec.in_channels, *patch))
    return max(1.0, float(counter.get_total_flops() / math.prod(spec.output_shape(patch))))
