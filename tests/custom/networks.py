"""Networks as users write them, for configs to name."""

import random

import torch
from torch import nn


class Small(nn.Module):
    """Two levels, with dropout, a frozen first layer, and a second output."""

    def __init__(self, spatial_dims, in_channels, out_channels, width=4, dropout=0.3):
        super().__init__()
        conv = {2: nn.Conv2d, 3: nn.Conv3d}[spatial_dims]

        def block(features, stride=1):
            layers = conv(features, width, 3, stride, 1), nn.GroupNorm(2, width), nn.ReLU()
            return nn.Sequential(*layers, nn.Dropout(dropout))

        self.first = conv(in_channels, width, 1).requires_grad_(False)
        self.top, self.down, self.up = block(width), block(width, 2), block(2 * width)
        self.out, self.coarse = conv(width, out_channels, 1), conv(width, out_channels, 1)

    def forward(self, image):
        top = self.top(self.first(image))
        down = self.down(top)
        both = torch.cat([top, nn.functional.interpolate(down, scale_factor=2)], 1)
        return self.out(self.up(both)), self.coarse(down)


class Jitter(nn.Module):
    def forward(self, features):
        return features * features.tanh() * random.uniform(0.5, 1.5)


def drawing_in_python(**arguments):
    network = Small(**arguments, dropout=0)
    network.down.append(Jitter())
    return network


def changing_its_input(**arguments):
    network = Small(**arguments, dropout=0)
    network.up.insert(0, nn.SiLU(inplace=True))
    return network


class Looking(Small):
    """Fake tensors cannot run it."""

    def forward(self, image):
        return {"logits": super().forward(image / max(1.0, image.max().item()))[0].contiguous()}


class OneSize(Small):
    def forward(self, image):
        return super().forward(image.view(len(image), -1, 12, 10, 6))


def with_softmax(in_channels, out_channels, **_):
    return nn.Sequential(nn.Conv3d(in_channels, out_channels, 1), nn.Softmax(1))


def too_many_outputs(spatial_dims, in_channels, out_channels):
    return Small(spatial_dims, in_channels, out_channels + 1)


def halving(in_channels, out_channels, **_):
    return nn.Conv3d(in_channels, out_channels, 2, 2)


def failing(**_):
    return {}["depth"]


def frozen(**arguments):
    return Small(**arguments).requires_grad_(False)


def nothing(**_):
    pass
