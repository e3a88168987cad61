"""Instance norm and a leaky ReLU as one torch operator, on channels-last memory.

Triton is imported only when the operator runs on real tensors. Fake tensors do not need it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from segtrain.device.base import CHANNELS_LAST, FastPathError, first_line, is_out_of_memory


def fused_norm(input: Tensor, weight: Tensor, bias: Tensor, eps: float, slope: float) -> Tensor:
    """Return `leaky_relu(instance_norm(input), slope)`, channels-last and in the input's dtype.

    The backward pass keeps only the input, and two fp32 numbers per sample and channel.
    """
    output: Tensor = torch.ops.segtrain.fused_norm.default(input, weight, bias, eps, slope)[0]
    return output


def _forward(
    input: Tensor, weight: Tensor, bias: Tensor, eps: float, slope: float
) -> tuple[Tensor, Tensor]:
    input, weight, bias = _channels_last(input), weight.contiguous(), bias.contiguous()
    output = _empty_like(input)
    with _running_triton(input):
        from segtrain.device import kernels

        return output, kernels.forward(input, weight, bias, eps, slope, output)


def _backward(
    upstream: Tensor, input: Tensor, weight: Tensor, bias: Tensor, statistics: Tensor, slope: float
) -> tuple[Tensor, Tensor]:
    upstream, input = _channels_last(upstream), _channels_last(input)
    weight, bias, statistics = weight.contiguous(), bias.contiguous(), statistics.contiguous()
    gradient = _empty_like(input)
    with _running_triton(input):
        from segtrain.device import kernels

        totals = kernels.backward(upstream, input, weight, bias, statistics, slope, gradient)
        return gradient, totals


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=CHANNELS_LAST[tensor.ndim])


def _empty_like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=CHANNELS_LAST[tensor.ndim])


@contextmanager
def _running_triton(input: Tensor) -> Iterator[None]:
    try:
        with torch.cuda.device_of(input):  # Triton launches on the thread's GPU, not the tensor's.
            yield
    except Exception as error:  # Triton raises many kinds, and so do the compilers that it calls.
        if is_out_of_memory(error):
            raise
        cause: BaseException = error
        while cause.__cause__:  # The outer errors give only a place in the source.
            cause = cause.__cause__
        raise FastPathError(f"Triton failed: {first_line(cause)}") from error


def _fake_results(input: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    pairs = input.new_empty((input.shape[0], 2, input.shape[1]), dtype=torch.float32)
    return _empty_like(input), pairs


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    input, weight, bias, _, ctx.slope = inputs
    statistics = output[1]
    ctx.save_for_backward(input, weight, bias, statistics)
    ctx.mark_non_differentiable(statistics)
    ctx.set_materialize_grads(False)  # This saves a kernel that zeroes the statistics' gradient.


def _gradients(ctx: Any, upstream: Tensor, _: None) -> tuple[Tensor, Tensor, Tensor, None, None]:
    backward = torch.ops.segtrain.fused_norm_backward.default
    by_input, totals = backward(upstream, *ctx.saved_tensors, ctx.slope)
    by_weight, by_bias = totals.sum(0)
    return by_input, by_weight, by_bias, None, None


# Not `custom_op`, whose operators import torch._dynamo when they first run.
_LIBRARY = torch.library.Library("segtrain", "DEF")
# The second result is (sample, 2, channel): the mean and the inverse standard deviation.
_LIBRARY.define(
    "fused_norm(Tensor input, Tensor weight, Tensor bias, float eps, float slope)"
    " -> (Tensor, Tensor)"
)
# The second result is (sample, 2, channel): the gradients of the weight and of the bias.
_LIBRARY.define(
    "fused_norm_backward(Tensor upstream, Tensor input, Tensor weight, Tensor bias,"
    " Tensor statistics, float slope) -> (Tensor, Tensor)"
)
_LIBRARY.impl("fused_norm", _forward, "CompositeExplicitAutograd")
_LIBRARY.impl("fused_norm_backward", _backward, "CompositeExplicitAutograd")
_LIBRARY.impl("fused_norm", _fake_results, "Meta")
_LIBRARY.impl("fused_norm_backward", _fake_results, "Meta")
torch.library.register_autograd(
    "segtrain::fused_norm", _gradients, setup_context=_save, lib=_LIBRARY
)
