"""Instance and group norm, using the best kernel for each device."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from segtrain.device.fused_norm import fused_norm

VOXELS_PER_ROW = 16  # This many voxels fill the CPU's SIMD registers even with few channels.


class GroupNorm(nn.GroupNorm):
    """Group norm, which is instance norm when each channel is a group."""

    fused = False  # Whether to use the Triton kernel, which supports only instance norm.
    # Whether to take the GPU's path on CPU tensors. The input's memory format cannot signal this,
    # because some CPU convolutions change it.
    imitates_accelerator = False

    def forward(self, input: Tensor, fused_slope: float = 1.0) -> Tensor:
        if input.is_meta:  # FLOPs are counted on the meta device, which has no autocast.
            return super().forward(input)
        if self.fused:
            return fused_norm(input, self.weight, self.bias, self.eps, fused_slope)
        is_cpu = input.device.type == "cpu" and not self.imitates_accelerator
        # The sums would overflow fp16. They fit in bf16, and torch accumulates them in fp32.
        if is_cpu and input.dtype != torch.float16 and not torch.compiler.is_compiling():
            return _ChannelsLastNorm.apply(input, self.weight, self.bias, self)  # type: ignore[no-any-return,no-untyped-call]
        if self.num_groups == self.num_channels and not is_cpu:
            return functional.instance_norm(input, weight=self.weight, bias=self.bias)
        # Autocast would widen the result to fp32 and double the activations. Sums stay in fp32.
        with torch.autocast(input.device.type, enabled=False):
            weight, bias = self.weight.to(input.dtype), self.bias.to(input.dtype)
            return functional.group_norm(input, self.num_groups, weight, bias)


def normalise_and_activate(input: Tensor, norm: nn.Module, activation: nn.LeakyReLU) -> Tensor:
    is_fused = isinstance(norm, GroupNorm) and norm.fused
    result: Tensor = norm(input, activation.negative_slope) if is_fused else activation(norm(input))
    return result


class _ChannelsLastNorm(torch.autograd.Function):
    """Group norm in a few passes over channels-last memory.

    On a CPU, torch's instance norm does not preserve the channels-last format that the convolutions
    need. Its group norm does, but has errors of 1e-3 on a large patch, and its backward pass is
    five times slower than this one.
    """

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor, norm: GroupNorm) -> Tensor:
        rows = _Rows(input, norm.num_groups)
        result = rows.empty()
        values, out = rows.view(input), rows.view(result)
        mean = rows.group_mean(rows.total(values))
        squares = torch.sub(values, rows.broadcast(mean), out=out).square_()
        inverse_std = (rows.group_mean(rows.total(squares)) + norm.eps).rsqrt()
        gain = inverse_std * weight
        torch.addcmul(rows.broadcast(bias - mean * gain), values, rows.broadcast(gain), out=out)
        ctx.save_for_backward(input, weight, mean, inverse_std)
        ctx.rows = rows
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        input, weight, mean, inverse_std = ctx.saved_tensors
        rows: _Rows = ctx.rows
        result = rows.empty()
        values, upstream, out = rows.view(input), rows.view(gradients[0]), rows.view(result)
        bias_grad = rows.total(upstream)
        weight_grad = rows.total(torch.mul(upstream, values, out=out)) - mean * bias_grad
        weight_grad = weight_grad * inverse_std
        slope = -rows.group_mean(weight_grad * weight) * inverse_std**2
        offset = -rows.group_mean(bias_grad * weight) * inverse_std - slope * mean
        torch.addcmul(rows.broadcast(offset), values, rows.broadcast(slope), out=out)
        out.addcmul_(upstream, rows.broadcast(inverse_std * weight))
        return result, weight_grad.sum(0), bias_grad.sum(0), None


class _Rows:
    """Views a tensor of (sample, channel, ...) as rows that each hold all channels of a few voxels.

    Statistics have the shape (sample, channel), and are in fp32 or wider.
    """

    def __init__(self, input: Tensor, groups: int) -> None:
        self._shape, self._dtype, self._groups = input.shape, input.dtype, groups
        self._voxels = math.prod(input.shape[2:])
        self._repeats = math.gcd(self._voxels, VOXELS_PER_ROW)

    def empty(self) -> Tensor:
        layout = torch.channels_last_3d if len(self._shape) == 5 else torch.channels_last
        return torch.empty(self._shape, dtype=self._dtype, memory_format=layout)

    def view(self, tensor: Tensor) -> Tensor:
        return tensor.movedim(1, -1).reshape(len(tensor), -1, self._repeats * self._shape[1])

    def total(self, rows: Tensor) -> Tensor:
        totals = rows.sum(1).to(torch.promote_types(rows.dtype, torch.float32))
        return totals.view(len(rows), self._repeats, -1).sum(1)

    def group_mean(self, totals: Tensor) -> Tensor:
        grouped = totals.view(len(totals), self._groups, -1)
        return (grouped.mean(2, keepdim=True) / self._voxels).expand_as(grouped).flatten(1)

    def broadcast(self, statistics: Tensor) -> Tensor:
        """Tile statistics along a row, in the input's dtype to avoid a copy of the input."""
        return statistics.to(self._dtype).repeat(1, self._repeats)[:, None]
