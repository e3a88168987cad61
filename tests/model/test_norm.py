import pytest
import torch
from torch.nn import functional

from segtrain.model.norm import GroupNorm


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("groups", [1, 2, 6])
@pytest.mark.parametrize("shape", [(5, 7), (8, 8), (3, 5, 7), (4, 4, 6)])
def test_values_and_gradients_are_torchs(shape, groups, channels_last):
    torch.manual_seed(0)
    norm = GroupNorm(groups, 6).double()
    norm.weight.data.normal_(), norm.bias.data.normal_()
    values, upstream = 3 + torch.randn(2, 2, 6, *shape, dtype=torch.float64)
    if channels_last:
        values = values.movedim(1, -1).contiguous().movedim(-1, 1)
    inputs = (values.requires_grad_(), norm.weight, norm.bias)
    ours = norm(values)
    theirs = functional.group_norm(values.contiguous(), groups, norm.weight, norm.bias)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, upstream) for y in (ours, theirs)))


def test_a_large_patch_far_from_zero_keeps_its_precision():
    values = 20 + torch.randn(1, 4, 96, 96, 96, generator=torch.Generator().manual_seed(0))
    found = GroupNorm(4, 4)(values.to(memory_format=torch.channels_last_3d))
    assert (found - functional.instance_norm(values.double())).abs().max() < 5e-5


@pytest.mark.parametrize("groups", [2, 6])
def test_bf16_is_as_close_to_the_true_values_as_its_rounding_allows(groups):
    torch.manual_seed(0)
    norm = GroupNorm(groups, 6)
    norm.weight.data.normal_(), norm.bias.data.normal_()
    values, upstream = (1 + torch.randn(2, 2, 6, 48, 48, 48)).bfloat16()
    upstream += values  # so that the weights' gradient is more than noise

    def results(dtype, function):
        inputs = (values.to(dtype).requires_grad_(), norm.weight, norm.bias)
        output = function(inputs[0])
        assert output.dtype == dtype
        return output, *torch.autograd.grad(output, inputs, upstream.to(dtype))

    expected = results(torch.float32, super(GroupNorm, norm).forward)
    for ours, theirs in zip(results(torch.bfloat16, norm), expected, strict=True):
        assert (ours - theirs).norm() < 3 * 2**-8 * theirs.norm()
