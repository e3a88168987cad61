"""Importing this makes the fused norm run on CPU tensors, in plain torch, for the whole process.

The results have the types and strides of the Triton kernels', which tests/device checks.
"""

import torch
from torch.nn import functional

import segtrain.device.fused_norm  # noqa: F401 (It defines the operators.)


def forward(input, weight, bias, eps, slope):
    values = _rows(input)
    mean = values.mean(1, keepdim=True)
    centred = values - mean
    inverse_deviation = (centred.square().mean(1, keepdim=True) + eps).rsqrt()
    output = functional.leaky_relu(centred * inverse_deviation * weight + bias, slope)
    return _shaped_like(input, output), torch.cat([mean, inverse_deviation], 1)


def backward(upstream, input, weight, bias, statistics, slope):
    mean, inverse_deviation = statistics.split(1, 1)
    normal = (_rows(input) - mean) * inverse_deviation
    before = _rows(upstream) * torch.where(normal * weight + bias > 0, 1.0, slope)
    normal -= normal.mean(1, keepdim=True)  # what rounding the mean left
    by_weight, by_bias = (before * normal).sum(1, keepdim=True), before.sum(1, keepdim=True)
    centred = before - (by_bias + normal * by_weight) / normal.shape[1]
    gradient = centred * (weight * inverse_deviation)
    return _shaped_like(input, gradient), torch.cat([by_weight, by_bias], 1)


def _rows(tensor):
    """As (sample, voxel, channel), in fp32."""
    return tensor.movedim(1, -1).flatten(1, -2).float()


def _shaped_like(input, rows):
    layout = torch.channels_last_3d if input.ndim == 5 else torch.channels_last
    return torch.empty_like(input, memory_format=layout).copy_(rows.mT.reshape(input.shape))


_LIBRARY = torch.library.Library("segtrain", "IMPL")  # A registration ends when it is collected.
_LIBRARY.impl("fused_norm", forward, "CPU")
_LIBRARY.impl("fused_norm_backward", backward, "CPU")
