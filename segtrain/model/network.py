"""The base class through which the rest of segtrain uses any network."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from segtrain.device import Device
from segtrain.model.norm import GroupNorm
from segtrain.plan import Network

# A new network gives a small class these log odds against the background, but no more than keeps
# the odds of all classes together within the limit.
INITIAL_LOG_ODDS, MAX_INITIAL_ODDS = -5.0, 0.05


class SegmentationNetwork(nn.Module, ABC):
    """Maps patches of (batch, channel, slice, row, column) to logits of `spec.output_shape`.

    The sides of a patch must be multiples of `spec.divisors`.
    """

    def __init__(self, spec: Network) -> None:
        super().__init__()
        self.spec = spec
        self._checkpoints_stages = False

    @abstractmethod
    def stages(self) -> dict[str, nn.Module]:
        """Return the named parts for which `segtrain plan` lists the memory."""

    def hidden_filters(self) -> list[nn.Parameter]:
        """Return the weights for Muon: all convolutions except the first, transposed and head."""
        head = set(self.get_submodule("head").modules())
        body = [module for module in self.modules() if module not in head]
        convolutions = [m for m in body if isinstance(m, (nn.Conv2d, nn.Conv3d))]
        return [m.weight for m in convolutions[1:] if isinstance(m.weight, nn.Parameter)]

    @torch.no_grad()
    def init_output_bias(self, fractions: Sequence[float]) -> None:
        """Lower the classes' biases, so that a new network predicts background everywhere.

        Otherwise the first hundred steps, and many features, are spent on learning only that.
        `fractions` is each class's fraction of the training voxels, where a large class starts.
        """
        outputs = self.spec.out_channels
        layers = [m for m in self.modules() if isinstance(m, nn.modules.conv._ConvNd)]
        head = [layer for layer in layers if layer.out_channels == outputs][-1]
        assert head.bias is not None
        floor = min(math.exp(INITIAL_LOG_ODDS), MAX_INITIAL_ODDS / len(fractions))
        head.bias[-len(fractions) :] += torch.tensor(fractions).clamp(min=floor).log()

    def place(self, device: Device, channels_last: bool = False) -> None:
        device.place(self, channels_last)

    def use_checkpointing(self, is_on: bool) -> None:
        """Set whether each stage's activations are recomputed in the backward pass."""
        self._checkpoints_stages = is_on

    def run_stage(self, stage: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Run one stage of `forward`, with activation checkpointing if that is on."""
        if self._checkpoints_stages and torch.is_grad_enabled():
            stage = partial(checkpoint, stage, use_reentrant=False, preserve_rng_state=False)
        result: Tensor = stage(*inputs)
        return result

    def fuse_norms(self, fused: bool) -> None:
        """Set whether each instance norm and its activation run as one Triton kernel."""
        for module in self.modules():
            if isinstance(module, GroupNorm):
                module.fused = fused and self.spec.norm == "instance"

    def imitate_accelerator(self) -> None:
        """Use the GPU's norms even on CPU tensors, so that a memory estimate holds for a GPU."""
        for module in self.modules():
            if isinstance(module, GroupNorm):
                module.imitates_accelerator = True


def subsample_first(network: nn.Module) -> None:
    """Replace the stride of each 1x1 convolution by subsampling its input, which is equivalent.

    On a CPU, the backward pass of torch's strided 1x1 convolution corrupts memory if the input is
    channels-last and has few channels.
    """
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1) and max(layer.stride) > 1:
            layer.register_forward_pre_hook(partial(_subsampled, layer.stride))
            layer.stride = (1, 1)


def _subsampled(stride: tuple[int, ...], _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][..., :: stride[0], :: stride[1]]
