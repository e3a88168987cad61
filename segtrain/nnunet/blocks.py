"""The blocks of nnU-Net's plain and residual-encoder U-Nets, for imported models.

They differ from segtrain's in three ways: upsampling has a bias, a residual encoder begins with a
plain block, and its shortcuts downsample by pooling instead of by a strided convolution. The bias
of a convolution before a norm is left out, because the norm subtracts it again.
"""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from segtrain.model.unet import LEAK, ONES, Blocks
from segtrain.plan import Stage


class PooledResidualBlock(nn.Module):
    def __init__(self, first: nn.Module, second: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.first, self.second, self.shortcut = first, second, shortcut
        self.activation = nn.LeakyReLU(LEAK, inplace=True)

    def forward(self, features: Tensor) -> Tensor:
        summed = self.second(self.first(features))
        summed += self.shortcut(features)
        result: Tensor = self.activation(summed)
        return result


class NnunetBlocks(Blocks):
    upsampling_has_bias = True

    def encoder(self, in_features: int, stage: Stage) -> nn.Module:
        if not (self.spec.residual and stage is self.spec.stages[0]):
            return super().encoder(in_features, stage)
        stem = self._plain(in_features, stage, ONES)
        return nn.Sequential(stem, *super().encoder(stage.features, stage).children())

    def _residual(self, in_features: int, stage: Stage, stride: Sequence[int]) -> nn.Module:
        first = self._plain(in_features, stage, stride)
        second = self._normed(stage.features, stage.features, stage.kernel)
        shortcut = nn.Sequential()
        if math.prod(stride) > 1:
            pool: type[nn.Module] = nn.AvgPool2d if self.dims == 2 else nn.AvgPool3d
            shortcut.add_module("pool", pool(stride[-self.dims :]))
        if in_features != stage.features:
            shortcut.add_module("projection", self._normed(in_features, stage.features, ONES))
        return PooledResidualBlock(first, second, shortcut)

    def _normed(self, in_features: int, features: int, kernel: Sequence[int]) -> nn.Module:
        """Build a convolution and its norm, with no activation."""
        block = self.convolution(in_features, features, kernel)
        block.add_module("norm", self.norm(features))
        return block
