"""One U-Net for 3D and 2.5D.

Its blocks compute the same as MONAI's, and use the same names for their weights. They are defined
here because importing MONAI takes two seconds, which is longer than many scans take to predict.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from segtrain.model.network import SegmentationNetwork, subsample_first
from segtrain.model.norm import GroupNorm, normalise_and_activate
from segtrain.plan import Network, Stage

LEAK = 0.01  # the negative slope of the leaky ReLU
GROUPS = 8  # in a group norm
ONES = (1, 1, 1)


class UNet(SegmentationNetwork):
    """A U-Net. In 2.5D it is a 2D network that takes slices as channels and predicts the middle."""

    def __init__(self, spec: Network, blocks: "Blocks | None" = None) -> None:
        super().__init__(spec)
        blocks = blocks or Blocks(spec)
        widths = [spec.in_channels * (spec.slices or 1), *(s.features for s in spec.stages)]
        self.encoder = nn.ModuleList(map(blocks.encoder, widths, spec.stages))
        self.decoder = nn.ModuleList(map(blocks.decoder, spec.stages, spec.stages[1:]))
        self.head = blocks.convolution(widths[1], spec.out_channels, bias=True)
        subsample_first(self)
        for module in self.modules():
            # Model files are loaded on the meta device, where this would import torch._dynamo.
            if isinstance(module, nn.modules.conv._ConvNd) and not module.weight.is_meta:
                nn.init.kaiming_normal_(module.weight, a=LEAK)

    def forward(self, images: Tensor) -> Tensor:
        features = images.flatten(1, 2) if self.spec.slices else images
        skips = []
        for stage in self.encoder:
            features = self.run_stage(stage, features)
            skips.append(features)
        skips.pop()
        for stage in reversed(self.decoder):
            features = self.run_stage(stage, features, skips.pop())
        logits: Tensor = self.head(features)
        return logits.unsqueeze(2) if self.spec.slices else logits

    def stages(self) -> dict[str, nn.Module]:
        encoder = {f"encoder {n}": stage for n, stage in enumerate(self.encoder)}
        return encoder | {f"decoder {n}": stage for n, stage in enumerate(self.decoder)}


class DecoderStage(nn.Module):
    def __init__(self, upsample: nn.Module, layers: nn.Module) -> None:
        super().__init__()
        self.upsample = upsample
        self.layers = layers

    def forward(self, below: Tensor, skip: Tensor) -> Tensor:
        result: Tensor = self.layers(torch.cat([self.upsample(below), skip], dim=1))
        return result


class ActivatedNorm(nn.Module):
    """A norm and its activation. Model files store them under the names used by MONAI's `ADN`."""

    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self.N = norm
        self.A = nn.LeakyReLU(LEAK, inplace=True)

    def forward(self, features: Tensor) -> Tensor:
        return normalise_and_activate(features, self.N, self.A)


class ResidualBlock(nn.Module):
    """Two convolutions and a shortcut, which has a 1x1 projection if the shape changes."""

    def __init__(
        self, blocks: "Blocks", in_features: int, stage: Stage, stride: Sequence[int]
    ) -> None:
        super().__init__()
        self.conv1 = blocks.convolution(in_features, stage.features, stage.kernel, stride)
        self.conv2 = blocks.convolution(stage.features, stage.features, stage.kernel)
        self.lrelu = nn.LeakyReLU(LEAK, inplace=True)
        self.norm1, self.norm2 = blocks.norm(stage.features), blocks.norm(stage.features)
        self.downsample = in_features != stage.features or math.prod(stride) > 1
        if self.downsample:
            self.conv3 = blocks.convolution(in_features, stage.features, ONES, stride)
            self.norm3 = blocks.norm(stage.features)

    def forward(self, inp: Tensor) -> Tensor:
        features = normalise_and_activate(self.conv1(inp), self.norm1, self.lrelu)
        features = self.norm2(self.conv2(features))
        features += self.norm3(self.conv3(inp)) if self.downsample else inp
        result: Tensor = self.lrelu(features)
        return result


class Blocks:
    """Builds the stages of one network."""

    upsampling_has_bias = False

    def __init__(self, spec: Network) -> None:
        self.spec = spec
        self.dims = 2 if spec.slices else 3

    def encoder(self, in_features: int, stage: Stage) -> nn.Module:
        make = self._residual if self.spec.residual else self._plain
        rest = (make(stage.features, stage, ONES) for _ in range(stage.encoder_depth - 1))
        return nn.Sequential(make(in_features, stage, stage.stride), *rest)

    def decoder(self, stage: Stage, below: Stage) -> nn.Module:
        stride, bias = below.stride[-self.dims :], self.upsampling_has_bias
        transposed: type[nn.Module] = nn.ConvTranspose2d if self.dims == 2 else nn.ConvTranspose3d
        upsample = transposed(below.features, stage.features, stride, stride, bias=bias)
        widths = [2 * stage.features] + [stage.features] * (stage.decoder_depth - 1)
        layers = (self._plain(width, stage, ONES) for width in widths)
        return DecoderStage(nn.Sequential(OrderedDict(conv=upsample)), nn.Sequential(*layers))

    def convolution(
        self,
        in_features: int,
        features: int,
        kernel: Sequence[int] = ONES,
        stride: Sequence[int] = ONES,
        bias: bool = False,
    ) -> nn.Sequential:
        """Return a block with one convolution, to which the caller may add a norm."""
        kernel, stride = kernel[-self.dims :], stride[-self.dims :]
        padding = [(size - step + 1) // 2 for size, step in zip(kernel, stride, strict=True)]
        layer: type[nn.Module] = nn.Conv2d if self.dims == 2 else nn.Conv3d
        conv = layer(in_features, features, kernel, stride, padding, bias=bias)
        return nn.Sequential(OrderedDict(conv=conv))

    def norm(self, features: int) -> nn.Module:
        if self.spec.norm == "batch":
            return nn.BatchNorm2d(features) if self.dims == 2 else nn.BatchNorm3d(features)
        groups = features if self.spec.norm == "instance" else math.gcd(features, GROUPS)
        return GroupNorm(groups, features)

    def _plain(self, in_features: int, stage: Stage, stride: Sequence[int]) -> nn.Module:
        block = self.convolution(in_features, stage.features, stage.kernel, stride)
        block.add_module("adn", ActivatedNorm(self.norm(stage.features)))
        return block

    def _residual(self, in_features: int, stage: Stage, stride: Sequence[int]) -> nn.Module:
        return ResidualBlock(self, in_features, stage, stride)
