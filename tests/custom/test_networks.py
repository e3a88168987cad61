"""Checkpointing, micro-batches, recovery and memory estimates with external networks."""

import random

import pytest
import torch
from monai.networks.nets import MedNeXt, SegResNet

from segtrain.config import EngineConfig
from segtrain.custom.dry_run import DryRun, with_dry_run_results
from segtrain.errors import InputError
from segtrain.events import ignore_event
from segtrain.model.building import seeded_network
from segtrain.plan import External, Factory
from segtrain.planning.architecture import MonaiFamily
from segtrain.planning.memory import count_peak, estimate_footprint
from segtrain.step.execution import allowed_executions
from tests.training.builders import (
    CPU,
    Events,
    engine_for,
    flat,
    random_batch,
    recovering_step,
    relative_error,
    tiny_plan,
)


def untried(reference, slices=None, **options):
    reference = reference if ":" in reference else f"tests.custom.networks:{reference}"
    factory = Factory(reference=reference, options=options)
    external = External(factory=factory, divisors=(2, 2, 2), least_patch=(8, 8, 8))
    return tiny_plan(slices=slices).network.replace(stages=(), external=external)


def plan_with(name, on_event=ignore_event, **options):
    return tiny_plan().replace(network=with_dry_run_results(untried(name, **options), on_event))


def gradient(engine, batch, step):
    with engine.dry_run():
        engine.launch(batch, 0.0, step)()
    return flat(engine.gradient().values())


@pytest.mark.parametrize("name", ["Small", "drawing_in_python"])
def test_checkpointing_gives_the_plain_gradient_whatever_is_drawn(name):
    plan = plan_with(name)
    batch, before = random_batch(plan), (torch.get_rng_state(), random.getstate())
    plain, checkpointed = engine_for(plan), engine_for(plan, checkpoint_activations=True)
    runs = []
    checkpointed.network.net.down[0].register_forward_hook(lambda *_: runs.append(None))
    expected = gradient(plain, batch, step=3)
    assert relative_error(gradient(checkpointed, batch, step=3), expected) < 1e-4
    assert len(runs) == 2
    assert relative_error(gradient(plain, batch, step=4), expected) > 0.01
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == random.getstate()


def test_micro_batches_give_the_gradient_of_the_dropout_that_they_drew():
    plan = plan_with("Small")
    batch, ours, by_hand = random_batch(plan), engine_for(plan, micro_batch=1), engine_for(plan)
    logits = []
    for number, part in enumerate(batch.split(1)):
        with by_hand.seeded_dropout(5, number):
            logits.append(by_hand.network(part.images))
    by_hand.loss(by_hand.loss.sums(torch.cat(logits), batch.labels)).backward()
    assert relative_error(gradient(ours, batch, 5), flat(by_hand.gradient().values())) < 1e-4


def test_frozen_and_unused_layers_keep_every_bit():
    plan = plan_with("Small", events := Events())
    engine = engine_for(plan)
    before = {name: weight.clone() for name, weight in engine.network.named_parameters()}
    assert engine.step(random_batch(plan), 0.1).vanished == ()
    kept = {n.split(".")[1] for n, w in engine.network.named_parameters() if w.equal(before[n])}
    assert kept == {"first", "coarse"}
    assert "these layers are not trained: net.coarse." in events.notes


def test_of_stacked_outputs_the_first_is_trained():
    sizes = {"kernel_size": [3] * 3, "strides": [1, 2, 2], "upsample_kernel_size": [2, 2]}
    plan = plan_with("monai.networks.nets:DynUNet", filters=[2] * 3, deep_supervision=True, **sizes)
    assert engine_for(plan).step(random_batch(plan), 0.1).vanished == ()
    assert {name.split(".")[1] for name in plan.network.external.unused} == {
        "deep_supervision_heads"
    }


def test_a_network_that_cannot_be_run_twice_is_never_checkpointed():
    plan = plan_with("changing_its_input")
    executions = allowed_executions(plan, EngineConfig(), "fp32", can_offload=True)
    assert not any(execution.checkpoint_activations for execution in executions)
    assert executions[-1].offload_activations
    with pytest.raises(InputError, match="changing_its_input cannot be checkpointed"):
        allowed_executions(plan, EngineConfig(checkpoint_activations=True), "fp32", True)


def test_a_nan_is_traced_to_the_user_s_layer():
    plan = plan_with("Small")
    engine, events = engine_for(plan), Events()
    engine.network.net.down[0].bias.data[0] = torch.nan
    assert not recovering_step(engine, random_batch(plan), on_event=events).applied
    assert "the output of net.down.0 is not finite" in events.warnings


@pytest.mark.parametrize("name", ["Small", "Looking"])
def test_the_memory_estimate_is_near_a_real_step_s(name):
    plan = plan_with(name, width=8).replace(patch=(24, 24, 24))
    engine = engine_for(plan, micro_batch=2)
    real = count_peak(lambda: engine.step(random_batch(plan), 0.01))
    assert estimate_footprint(plan, engine.execution, CPU).peak == pytest.approx(real, rel=0.15)


def test_the_dry_run_finds_the_patches_that_a_network_takes():
    strides = [[1, 2, 2], [1, 2, 2], [1, 2, 2], [2, 2, 2]]
    spec = untried("monai.networks.nets:UNet", channels=[1] * 5, strides=strides)
    assert DryRun(spec).with_patches(None).divisors == (8, 16, 16)
    assert DryRun(spec).with_patches((6, 32, 32)).divisors == (2, 16, 16)
    one_size = DryRun(untried("OneSize", width=2)).with_patches((12, 10, 6))
    assert one_size.dry_run_patch == one_size.divisors == (12, 10, 6)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("failing", r'(?s)networks.py, line \d+\n +return \{\}\["depth"\].*KeyError'),
        ("absent", "has no attribute 'absent'"),
        ("no_such_package:build", "No module named 'no_such_package'"),
        ("nothing", "returns NoneType"),
        ("frozen", "has no weight to train"),
        ("too_many_outputs", r"shape \(1, 4, 16, 16, 16\), and \(1, 3, 16, 16, 16\) is needed"),
        ("halving", r"shape \(1, 3, 32, 32, 32\), and \(1, 3, 64, 64, 64\) is needed"),
        ("OneSize", r"(?s)image\.view.*give that as train\.patch"),
    ],
)
def test_a_bad_factory_is_refused_with_its_cause(name, message):
    with pytest.raises(InputError, match=message):
        DryRun(untried(name)).with_patches(None)


def test_narrow_2_5d_networks_with_strided_shortcuts_train():
    plan = tiny_plan(slices=3, side=24, batch_size=8)
    mednext = MonaiFamily(Factory(reference="mednext"), 1, 3, 3, width=4, slim=True)
    for spec in (plan.network.replace(residual=True), mednext.network((3, 24, 24), (1, 1, 1))):
        assert engine_for(plan.replace(network=spec)).step(random_batch(plan), 0.01).applied


def test_a_last_softmax_is_refused():
    with pytest.raises(InputError, match="ends in a softmax"):
        plan_with("with_softmax", Events())


@pytest.mark.parametrize("slices", [None, 3])
@pytest.mark.parametrize(("name", "theirs"), [("segresnet", SegResNet), ("mednext", MedNeXt)])
def test_the_built_in_networks_compute_what_monai_s_do(name, theirs, slices):
    family = MonaiFamily(Factory(reference=name), 2, 3, slices, width=12, slim=True)
    spec = family.network((16, 16, 16), (1, 1, 1))
    ours, dims = seeded_network(spec, 0), 2 if slices else 3
    ours.place(CPU)
    options = spec.external.factory.options
    reference = theirs(spatial_dims=dims, in_channels=2 * (slices or 1), out_channels=3, **options)
    reference.load_state_dict(ours.net.state_dict())
    images = torch.randn(1, 2, *spec.dry_run_patch, generator=torch.Generator().manual_seed(0))
    expected = reference(images.flatten(1, 2) if slices else images)
    assert relative_error(ours(images).detach().flatten(), expected.detach().flatten()) < 1e-4
