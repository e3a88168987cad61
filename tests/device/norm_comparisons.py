"""The fused norm beside torch. Each comparison takes a device, and gives its largest error.

As a program, under TRITON_INTERPRET=1, it prints the errors of the real kernels on a CPU.
"""

import copy
import json
import math
from functools import partial
from unittest import mock

import torch
from torch.nn import functional

from segtrain.device import Device
from segtrain.device.fused_norm import fused_norm
from segtrain.model.building import seeded_network
from segtrain.planning.architecture import Family

TOLERANCE = 1e-4


def error(found, expected):
    """Absolute, or relative to the largest value where that is over 1. NaN counts as infinite."""
    apart = (found.detach().cpu().double() - expected.detach().cpu()).abs().nan_to_num(math.inf)
    return float(apart.max() / expected.detach().abs().max().clamp(min=1).cpu())


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def compare_operator(
    device, shape, mean=0.5, first=None, dtype=torch.float32, slope=0.01, layout=channels_last
):
    torch.manual_seed(0)
    values = mean + torch.randn(shape)
    if first is not None:
        values.flatten(2)[:, :, 0] = first
    given = (layout(values.to(dtype)), torch.randn(shape[1]), torch.randn(shape[1]))
    exact = [t.double().contiguous().requires_grad_() for t in given]
    normal = functional.instance_norm(exact[0], weight=exact[1], bias=exact[2])
    expected = functional.leaky_relu(normal, slope)
    # At the bend, rounding decides which side's gradient a value gets.
    upstream = layout(((0.5 + torch.randn(shape)) * (normal.abs() > 1e-3)).to(dtype))
    expected_gradients = torch.autograd.grad(expected, exact, upstream.double().contiguous())

    inputs = [t.to(device).requires_grad_() for t in given]
    found = fused_norm(*inputs, 1e-5, slope)
    gradients = torch.autograd.grad(found, inputs, upstream.to(device))
    for result in (found, gradients[0]):
        assert result.dtype == dtype
        assert result.movedim(1, -1).is_contiguous()
    errors = []
    for ours, theirs in zip((found, *gradients), (expected, *expected_gradients), strict=True):
        ours, theirs = ours.detach().cpu(), theirs.detach()
        if ours.dtype != torch.float32:  # Its own last digit is not counted.
            digit = torch.finfo(dtype).eps * theirs.abs()
            ours = ours - (ours - theirs).clamp(-digit, digit)
        errors.append(error(ours, theirs))
    return max(errors)


def compare_in_long_walks(device, shape, **options):
    """With few programs, each takes many tiles, as on a large patch."""
    with mock.patch("segtrain.device.kernels.PROGRAMS", 4):
        return compare_operator(device, shape, **options)


def compare_network(device, residual=False, slices=None, slope=0.01):
    torch.manual_seed(0)
    patch = (slices or 4, 8, 8)
    spec = Family(1, 3, slices, "instance", (4, 8), True, False, residual).network(patch, (1, 1, 1))
    plain = seeded_network(spec, 0)
    for module in plain.modules():
        if isinstance(module, torch.nn.GroupNorm):
            module.weight.data.normal_(1, 0.3), module.bias.data.normal_(0, 0.3)
        if isinstance(module, torch.nn.LeakyReLU):
            module.negative_slope = slope
    fused = copy.deepcopy(plain)
    fused.fuse_norms(True)
    Device(torch.device(device), 2**30).place(fused, channels_last=True)
    images, upstream = torch.randn(2, 1, *patch), torch.randn(2, 3, *spec.output_shape(patch))

    def results(network):
        like = next(network.parameters())
        logits = network(images.to(like))
        loss = (logits * upstream.to(like)).sum() / math.sqrt(logits.numel())
        return logits, *torch.autograd.grad(loss, list(network.parameters()))

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return max(map(error, results(fused), results(plain.double())))


# The interpreter takes about 20 ms for every 2,048 values, so these are small.
COMPARISONS = {
    "2D": partial(compare_operator, shape=(2, 16, 16, 8)),
    "3D, 24 channels": partial(compare_operator, shape=(2, 24, 5, 7, 3)),
    "80 channels": partial(compare_operator, shape=(1, 80, 3, 3)),
    "one channel": partial(compare_operator, shape=(3, 1, 7, 5)),
    "less than a row": partial(compare_operator, shape=(1, 5, 1, 3, 3)),
    "far mean, many parts": partial(compare_operator, shape=(1, 3, 13, 17, 21), mean=100),
    "far mean, long walks": partial(compare_in_long_walks, shape=(2, 8, 9, 13, 15), mean=100),
    "far mean, first voxel zero": partial(
        compare_in_long_walks, shape=(1, 1, 151, 153), mean=-100, first=0
    ),
    "first voxel far": partial(compare_in_long_walks, shape=(1, 1, 151, 153), first=1000),
    "no bend": partial(compare_operator, shape=(1, 6, 9, 7), slope=1.0),
    "channels first": partial(compare_operator, shape=(2, 4, 3, 5, 7), layout=torch.clone),
    "fp16": partial(compare_in_long_walks, shape=(1, 48, 5, 7, 9), mean=100, dtype=torch.float16),
    "bf16": partial(compare_in_long_walks, shape=(2, 8, 23, 25), dtype=torch.bfloat16),
    "2.5D U-Net": partial(compare_network, slices=3, slope=0.3),
    "residual 3D U-Net": partial(compare_network, residual=True),
}

if __name__ == "__main__":
    print(json.dumps({name: compare("cpu") for name, compare in COMPARISONS.items()}))  # noqa: T201
