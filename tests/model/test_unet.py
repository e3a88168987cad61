import pytest
import torch
from monai.networks.nets import DynUNet
from torch.utils.flop_counter import FlopCounterMode

from segtrain.model.unet import seeded_unet
from segtrain.planning.architecture import Family, training_flops

PATCH = (8, 16, 16)


def spec(slices=None, spacing_mm=(1, 1, 1), slim=False, residual=False, norm="instance"):
    return Family(2, 3, slices, norm, (4, 8, 16), True, slim, residual).network(PATCH, spacing_mm)


def test_a_plain_network_computes_what_monais_dynunet_does():
    """With equal kernels. Where they differ by stage, our decoder follows nnU-Net's instead."""
    ours = seeded_unet(spec(), 0)
    kernels, strides = zip(*((s.kernel, s.stride) for s in ours.spec.stages), strict=True)
    theirs = DynUNet(3, 2, 3, kernels, strides, strides[1:], filters=[4, 8, 16])

    def filters(*modules):
        return [p for module in modules for p in module.parameters() if p.ndim > 1]

    blocks = (theirs.input_block, theirs.downsamples, theirs.bottleneck, theirs.upsamples)
    sources = filters(ours.encoder, *reversed(ours.decoder), ours.head)
    for target, source in zip(filters(*blocks, theirs.output_block), sources, strict=True):
        target.data.copy_(source)
    theirs.output_block.conv.conv.bias.data.copy_(ours.head.conv.bias)
    images = torch.randn(2, 2, *PATCH, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(ours(images), theirs(images), atol=1e-4, rtol=1e-4)


def test_a_thin_network_gives_one_slice_that_depends_on_all_its_inputs():
    images = torch.randn(1, 2, 5, 16, 16, requires_grad=True)
    logits = seeded_unet(spec(slices=5), 0)(images)
    assert logits.shape == (1, 3, 1, 16, 16)
    assert torch.autograd.grad(logits.square().sum(), images)[0].abs().sum((3, 4)).all()


@pytest.mark.parametrize(
    "options", [{}, {"slim": True}, {"residual": True}, {"slices": 3}, {"spacing_mm": (4, 1, 1)}]
)
def test_the_planners_cost_is_what_torch_counts(options):
    network = seeded_unet(spec(**options), 0)
    patch = (options.get("slices", PATCH[0]), *PATCH[1:])
    with FlopCounterMode(display=False) as counter:
        network(torch.zeros(1, 2, *patch))
    counted = 3 * counter.get_total_flops()
    assert training_flops(network.spec, patch) == pytest.approx(counted, rel=0.03)


def test_weights_depend_on_the_seed_alone_and_leave_the_callers_random_state():
    before = torch.get_rng_state()
    first, again, other = (next(seeded_unet(spec(), seed).parameters()) for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(before, torch.get_rng_state())
