import subprocess
import sys

import pytest
import torch
from monai.networks.blocks import UnetResBlock
from monai.networks.nets import DynUNet
from torch.utils.flop_counter import FlopCounterMode

import tests.simulated_kernels  # noqa: F401
from segtrain.model.building import seeded_network, training_flops
from segtrain.model.unet import UNet
from segtrain.planning.architecture import Family
from segtrain.planning.memory import estimating
from tests.training.builders import random_batch, tiny_plan

PATCH = (8, 16, 16)


def spec(slices=None, spacing_mm=(1, 1, 1), slim=False, residual=False, norm="instance"):
    return Family(2, 3, slices, norm, (4, 8, 16), True, slim, residual).network(PATCH, spacing_mm)


def test_a_plain_network_computes_what_monais_dynunet_does():
    """With equal kernels. Where they differ by stage, our decoder follows nnU-Net's instead."""
    ours = seeded_network(spec(), 0)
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


def test_a_2_5d_network_gives_one_slice_that_depends_on_all_its_inputs():
    images = torch.randn(1, 2, 5, 16, 16, requires_grad=True)
    logits = seeded_network(spec(slices=5), 0)(images)
    assert logits.shape == (1, 3, 1, 16, 16)
    assert torch.autograd.grad(logits.square().sum(), images)[0].abs().sum((3, 4)).all()


@pytest.mark.parametrize(
    "options", [{}, {"slim": True}, {"residual": True}, {"slices": 3}, {"spacing_mm": (4, 1, 1)}]
)
def test_the_planners_cost_is_what_torch_counts(options):
    network = seeded_network(spec(**options), 0)
    patch = (options.get("slices", PATCH[0]), *PATCH[1:])
    with FlopCounterMode(display=False) as counter:
        network(torch.zeros(1, 2, *patch))
    counted = 3 * counter.get_total_flops()
    assert training_flops(network.spec, patch) == pytest.approx(counted, rel=0.03)


def test_weights_depend_on_the_seed_alone_and_leave_the_callers_random_state():
    before = torch.get_rng_state()
    first, again, other = (next(seeded_network(spec(), seed).parameters()) for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(before, torch.get_rng_state())


def test_a_residual_block_computes_what_monais_does_with_the_same_weights():
    first, second = seeded_network(spec(residual=True), 0).encoder[1][:2]
    for block, channels in ((first, 4), (second, 8)):
        conv, norm = block.conv1.conv, ("group", {"num_groups": 8})
        monais = UnetResBlock(3, channels, 8, conv.kernel_size, conv.stride, norm)
        monais.load_state_dict(block.state_dict())
        features = torch.randn(2, channels, 4, 4, 4)
        assert torch.equal(block(features), UnetResBlock.forward(block, features))
        torch.testing.assert_close(block(features), monais(features))


def test_predicting_does_not_wait_for_monai_or_scipy_to_be_imported():
    code = "import sys, segtrain.commands.predict; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "segtrain.model.unet" in imported
    assert not {"monai", "scipy.ndimage"} & {*imported}


def fused_calls(network):
    with torch.autograd.profiler.profile() as profile, torch.no_grad():
        network(torch.zeros(1, 2, *PATCH))
    return sum(event.name() == "segtrain::fused_norm" for event in profile.kineto_results.events())


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("norm", ["instance", "group", "batch"])
def test_every_instance_norm_and_no_other_is_fused_until_it_is_undone(norm, residual):
    network = seeded_network(spec(norm=norm, residual=residual), 0)
    norms = sum(isinstance(module, torch.nn.GroupNorm) for module in network.modules())
    network.fuse_norms(True)
    assert fused_calls(network) == (norms if norm == "instance" else 0)
    network.fuse_norms(False)
    assert fused_calls(network) == 0


@pytest.mark.parametrize("way", ["checkpointed", "compiled"])
def test_a_fused_network_gives_one_gradient_however_it_is_run(way):
    network = seeded_network(spec(residual=True), 0)
    network.fuse_norms(True)
    images = torch.randn(2, 2, *PATCH, generator=torch.Generator().manual_seed(0))

    def gradients(forward):
        return torch.autograd.grad(forward(images).square().mean(), list(network.parameters()))

    expected = gradients(network)
    network.use_checkpointing(way == "checkpointed")
    compiled = torch.compile(
        network, fullgraph=True, backend="aot_eager", disable=way != "compiled"
    )
    torch.testing.assert_close(gradients(compiled), expected)


@pytest.mark.parametrize("fused", [False, True])
def test_on_fake_tensors_only_the_fused_norm_of_an_accelerator_stays_channels_last(fused):
    with estimating():
        network = UNet(spec())
        network.imitate_accelerator()
        network.fuse_norms(fused)
        images = torch.zeros(2, 2, *PATCH).to(memory_format=torch.channels_last_3d)
        with torch.autocast("cpu", torch.bfloat16):
            half = network.encoder[0](images)
        for features in (half, network.encoder[0](images)):
            assert features.is_contiguous(memory_format=torch.channels_last_3d) == fused
        assert half.dtype == torch.bfloat16


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize("classes", [1, 7, 104])
def test_a_new_network_starts_as_background(activation, classes):
    plan = tiny_plan(activation=activation, classes=classes)
    network = seeded_network(plan.network, 0)
    network.init_output_bias([0.0] * classes)
    logits = network(random_batch(plan).images)
    probabilities = logits.softmax(1)[:, 1:] if activation == "softmax" else logits.sigmoid()
    assert 0.002 < probabilities.sum(1).median() < 0.15


def test_a_large_class_starts_at_its_fraction_of_the_voxels():
    plan = tiny_plan(classes=2)
    plain, network = (seeded_network(plan.network, 0) for _ in range(2))
    network.init_output_bias([0.3, 1e-6])
    odds = (network.head.conv.bias - plain.head.conv.bias).exp()
    assert odds.tolist() == pytest.approx([1, 0.3, 1 / 148.4], rel=1e-3)
