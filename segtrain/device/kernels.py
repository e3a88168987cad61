# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Triton kernels for instance norm with a leaky ReLU. Only `fused_norm` imports this module.

A sample's channels-last memory is read as rows of whole voxels, as wide as the least common
multiple of the channels and `COLUMNS`. So no lane is wasted, and every channel count uses the same
compiled kernel. A program walks down `COLUMNS` columns, each of which holds one channel.

Each pass is three launches: partial sums for each channel, their total, and the result. The order
of the sums is fixed by the shape, so the same input gives the same bits.

Loops are `while`, because Triton 3.6's interpreter fails on `range(argument)` with NumPy 2.4.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

ROWS, COLUMNS = tl.constexpr(32), tl.constexpr(64)  # 64 fp16 values fill a cache line.
PARTS, CHANNELS = tl.constexpr(128), tl.constexpr(8)  # the tile in which parts are totalled
PROGRAMS = 2048  # a few waves on the largest GPUs, and still few partial sums to add

# Triton would recompile whenever one of these is 1 or a multiple of 16. That helps only `size`.
kernel = triton.jit(do_not_specialize=["channels", "steps", "parts", "voxels"])
# Triton 3.9 warns unless a launch says this, since 3.10 stops fusing multiplications and additions.
OPTIONS = {"enable_fp_fusion": True}


def forward(
    input: Tensor, weight: Tensor, bias: Tensor, eps: float, slope: float, output: Tensor
) -> Tensor:
    """Fill `output`, and return the statistics. Both tensors are channels-last."""
    tiling = _Tiling(input)
    moments, statistics = tiling.by_part(), tiling.by_channel()
    _part_moments[tiling.grid](input, moments, *tiling.sizes, **OPTIONS)
    _total_moments[tiling.total_grid](
        moments, statistics, eps, tiling.parts, tiling.channels, **OPTIONS
    )
    _normalise[tiling.grid](
        input, weight, bias, statistics, output, slope, *tiling.sizes, **OPTIONS
    )
    return statistics


def backward(
    upstream: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    statistics: Tensor,
    slope: float,
    gradient: Tensor,
) -> Tensor:
    """Fill the input's `gradient`, and return each sample's weight and bias gradients."""
    tiling = _Tiling(input)
    sums, totals = tiling.by_part(), tiling.by_channel()
    given = (upstream, input, weight, bias, statistics, slope)
    _part_sums[tiling.grid](*given, sums, *tiling.sizes, **OPTIONS)
    _total_sums[tiling.total_grid](
        sums, totals, tiling.voxels, tiling.parts, tiling.channels, **OPTIONS
    )
    _input_gradient[tiling.grid](*given, totals, gradient, tiling.voxels, *tiling.sizes, **OPTIONS)
    return totals


class _Tiling:
    """How a tensor is divided among programs. Each takes `steps` tiles, one below the other."""

    def __init__(self, input: Tensor) -> None:
        self._input = input
        samples, self.channels = input.shape[:2]
        self.voxels = math.prod(input.shape[2:])
        size, width = self.voxels * self.channels, math.lcm(self.channels, COLUMNS.value)
        across, down = width // COLUMNS.value, math.ceil(size / (width * ROWS.value))
        steps = min(down, math.ceil(samples * across * down / PROGRAMS))
        bands = math.ceil(down / steps)
        self.sizes = (size, width, self.channels, steps)
        self.parts = bands * width // self.channels
        self.grid = (across, bands, samples)
        self.total_grid = (math.ceil(self.channels / CHANNELS.value), samples)

    def by_part(self) -> Tensor:
        shape = (len(self._input), 3, self.parts, self.channels)
        return self._input.new_empty(shape, dtype=torch.float32)

    def by_channel(self) -> Tensor:
        return self._input.new_empty((len(self._input), 2, self.channels), dtype=torch.float32)


@triton.jit
def _columns():
    return tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def _tile(step, size, width, steps):
    """The offsets of this program's tile at a step, and which of them are inside the sample."""
    rows = (tl.program_id(1) * steps + step).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    within = rows[:, None] * width + _columns()[None, :]
    return tl.program_id(2).to(tl.int64) * size + within, within < size


@triton.jit
def _load_pair(pairs, channels):
    """Load both values of a (sample, 2, channel) tensor for each of this program's columns."""
    first = pairs + tl.program_id(2) * 2 * channels + _columns() % channels
    return tl.load(first)[None, :], tl.load(first + channels)[None, :]


@triton.jit
def _load_parameter(parameter, channels):
    return tl.load(parameter + _columns() % channels).to(tl.float32)[None, :]


@triton.jit
def _store_part(by_part, quantity, values, width):
    """Store partial sums in (sample, 3, part, channel). Each voxel of a band's row is a part."""
    band = (tl.program_id(2) * 3 + quantity) * tl.num_programs(1) + tl.program_id(1)
    tl.store(by_part + band * width + _columns(), values)


@triton.jit
def _load_parts(by_part, quantity, first, channel, parts, channels):
    part = first + tl.arange(0, PARTS)[:, None]
    offsets = ((tl.program_id(1) * 3 + quantity) * parts + part) * channels + channel[None, :]
    return tl.load(by_part + offsets, (part < parts) & (channel[None, :] < channels), 0.0)


@triton.jit
def _store_pair(pairs, one, other, channel, channels):
    first = pairs + tl.program_id(1) * 2 * channels + channel
    tl.store(first, one, channel < channels)
    tl.store(first + channels, other, channel < channels)


@triton.jit
def _pool(count, mean, squares):
    """Each column's count, mean and sum of squared deviations, from those of its rows."""
    total = tl.sum(count, 0)
    pooled = tl.sum(count * mean, 0) / tl.maximum(total, 1.0)
    delta = mean - pooled[None, :]
    return total, pooled, tl.sum(squares + count * delta * delta, 0)


@kernel
def _part_moments(input, moments, size, width, channels, steps):
    """Compute partial moments by Welford's update, which is accurate even for a large mean."""
    count = tl.zeros((ROWS, COLUMNS), tl.float32)
    mean, squares = count, count
    step = 0
    while step < steps:
        offsets, inside = _tile(step, size, width, steps)
        step += 1
        values = tl.load(input + offsets, inside, 0.0).to(tl.float32)
        delta = tl.where(inside, values - mean, 0.0)
        count = tl.where(inside, step, count)
        mean += delta * (1.0 / step)
        squares += delta * (values - mean)
    total, pooled, pooled_squares = _pool(count, mean, squares)
    _store_part(moments, 0, total, width)
    _store_part(moments, 1, pooled, width)
    _store_part(moments, 2, pooled_squares, width)


@kernel
def _total_moments(moments, statistics, eps, parts, channels):
    """Combine the partial moments by Chan's rule."""
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    count = tl.zeros((PARTS, CHANNELS), tl.float32)
    mean, squares = count, count
    first = 0
    while first < parts:
        more = _load_parts(moments, 0, first, channel, parts, channels)
        delta = _load_parts(moments, 1, first, channel, parts, channels) - mean
        share = more / tl.maximum(count + more, 1.0)
        squares += _load_parts(moments, 2, first, channel, parts, channels)
        squares += count * share * delta * delta
        mean += share * delta
        count += more
        first += PARTS
    total, pooled, pooled_squares = _pool(count, mean, squares)
    inverse_deviation = tl.rsqrt(pooled_squares / tl.maximum(total, 1.0) + eps)
    _store_pair(statistics, pooled, inverse_deviation, channel, channels)


@kernel
def _normalise(input, weight, bias, statistics, output, slope, size, width, channels, steps):
    mean, inverse_deviation = _load_pair(statistics, channels)
    gain, shift = _load_parameter(weight, channels), _load_parameter(bias, channels)
    step = 0
    while step < steps:
        offsets, inside = _tile(step, size, width, steps)
        normal = (tl.load(input + offsets, inside).to(tl.float32) - mean) * inverse_deviation
        result = normal * gain + shift
        tl.store(output + offsets, tl.where(result > 0, result, result * slope), inside)
        step += 1


@triton.jit
def _before_activation(upstream, normal, gain, shift, slope):
    """Return the gradient at the norm's output, whose sign is recomputed instead of stored."""
    return upstream.to(tl.float32) * tl.where(normal * gain + shift > 0, 1.0, slope)


@kernel
def _part_sums(
    upstream, input, weight, bias, statistics, slope, sums, size, width, channels, steps
):
    mean, inverse_deviation = _load_pair(statistics, channels)
    gain, shift = _load_parameter(weight, channels), _load_parameter(bias, channels)
    by_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    by_bias, drift = by_weight, by_weight
    step = 0
    while step < steps:
        offsets, inside = _tile(step, size, width, steps)
        normal = (tl.load(input + offsets, inside, 0.0).to(tl.float32) - mean) * inverse_deviation
        after = tl.load(upstream + offsets, inside, 0.0)
        before = _before_activation(after, normal, gain, shift, slope)
        by_weight += before * normal
        by_bias += before
        drift += tl.where(inside, normal, 0.0)
        step += 1
    _store_part(sums, 0, tl.sum(by_weight, 0), width)
    _store_part(sums, 1, tl.sum(by_bias, 0), width)
    _store_part(sums, 2, tl.sum(drift, 0), width)


@kernel
def _total_sums(sums, totals, voxels, parts, channels):
    """Add the partial sums, and correct for the drift that rounding the mean has caused."""
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    by_weight = tl.zeros((PARTS, CHANNELS), tl.float32)
    by_bias, drift = by_weight, by_weight
    first = 0
    while first < parts:
        by_weight += _load_parts(sums, 0, first, channel, parts, channels)
        by_bias += _load_parts(sums, 1, first, channel, parts, channels)
        drift += _load_parts(sums, 2, first, channel, parts, channels)
        first += PARTS
    bias_total = tl.sum(by_bias, 0)
    weight_total = tl.sum(by_weight, 0) - bias_total * tl.sum(drift, 0) / voxels
    _store_pair(totals, weight_total, bias_total, channel, channels)


@kernel
def _input_gradient(
    upstream,
    input,
    weight,
    bias,
    statistics,
    slope,
    totals,
    gradient,
    voxels,
    size,
    width,
    channels,
    steps,
):
    mean, inverse_deviation = _load_pair(statistics, channels)
    gain, shift = _load_parameter(weight, channels), _load_parameter(bias, channels)
    by_weight, by_bias = _load_pair(totals, channels)
    by_weight, by_bias, scale = by_weight / voxels, by_bias / voxels, gain * inverse_deviation
    step = 0
    while step < steps:
        offsets, inside = _tile(step, size, width, steps)
        normal = (tl.load(input + offsets, inside).to(tl.float32) - mean) * inverse_deviation
        after = tl.load(upstream + offsets, inside)
        before = _before_activation(after, normal, gain, shift, slope)
        tl.store(gradient + offsets, (before - by_bias - normal * by_weight) * scale, inside)
        step += 1
