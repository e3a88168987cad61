"""Captured steps, read late, on a cache that is on the device."""

import os
import signal
from contextlib import closing

import numpy as np
import pytest
import torch

from segtrain import predict, train, validate
from segtrain.config import EngineConfig, load_config
from segtrain.device import FastPathError
from segtrain.errors import Interrupted
from segtrain.runs.budget import Budget, State
from segtrain.step.batches import Batches
from segtrain.step.execution import StepPath, allowed_executions
from segtrain.training.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from segtrain.training.recovery import Recovery
from tests.commands import sites
from tests.plans import ball, sampler_for, write_cases
from tests.simulated_device import card, simulated
from tests.training.builders import (
    Events,
    config_of,
    engine_for,
    random_batch,
    recovering_step,
    relative_error,
    saved_weights,
    tiny_plan,
    train_only,
    weights_of,
)

DEVICE = simulated()
CAPTURED = StepPath(fused=True, captured=True)


def there(*values):
    return DEVICE.upload(torch.tensor(values))


def test_a_capture_runs_nothing_and_a_replay_runs_no_python():
    total, step, factor = there(1.0), there(2.0), 10
    replay = DEVICE.capture(lambda: total.add_(step) * factor)
    assert total.item() == 1
    step.fill_(3)
    factor = 1000
    assert [replay().item(), replay().item()] == [40, 70]


@pytest.mark.parametrize(
    "wait",
    [
        lambda values: values.sum().item(),
        lambda values: values.cpu(),
        lambda values: values[values > 1],
        lambda values: DEVICE.download_later(values)(),
        lambda _: there(1.0),
        lambda _: torch.ones(2).to(DEVICE.handle),
    ],
)
def test_a_capture_refuses_a_wait_or_an_upload(wait):
    values = there(1.0, 2.0)
    with pytest.raises(FastPathError, match="not permitted in a capture"):
        DEVICE.capture(lambda: wait(values))


def test_a_replay_fails_on_a_changed_host_value_or_on_freed_memory():
    inputs, rate = [there(1.0)], torch.tensor(0.5)
    replay = DEVICE.capture(lambda: inputs[0] * rate)
    rate.fill_(0.1)
    with pytest.raises(RuntimeError, match="host value has changed"):
        replay()
    inputs[0] = there(2.0)
    with pytest.raises(RuntimeError, match="has been freed"):
        replay()


def test_a_graph_holds_its_memory_until_it_is_dropped():
    values, before = there(1.0), card.used_bytes
    replay = DEVICE.capture(lambda: values.repeat(1000).sum())
    assert card.used_bytes - before == 4004
    del replay
    assert card.used_bytes == before


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    masks = [ball((20, 18, 12), (6 + 2 * n, 9, 6), 4) * (1 + n % 2) for n in range(4)]
    noise = np.random.default_rng(0).normal(0, 0.3, masks[0].shape)
    return write_cases(tmp_path_factory.mktemp("data"), [(m + 1 + noise, m) for m in masks])


class Troubled(Batches):
    """Step 20 overflows fp16, and step 44 is NaN in any precision."""

    def at(self, step, micro_batch):
        batch = super().at(step, micro_batch)
        batch.images.mul_({20: 1e6, 44: torch.nan}.get(step, 1))
        return batch


def take_steps(engine, batches, steps, events, reads_late, before_step=lambda step: None):
    recovery, results = Recovery(engine, batches, [], events), {}
    for step in steps:
        before_step(step)
        results |= recovery.step(step, 0.02 * (1 - step / 50))
        results |= {} if reads_late else recovery.finish()
    return results | recovery.finish()


@pytest.mark.parametrize(
    ("fused", "settings"),
    [
        (True, ["train.patch=8", "loss.weights=learned"]),
        (False, ["model.type=unet2.5d", "train.patch=16", "model.norm=batch"]),
    ],
)
def test_50_captured_steps_equal_50_plain_ones_to_the_bit(data, tmp_path, fused, settings):
    common = ["model.features=[4,8]", "train.batch_size=2", "train.augment=strong"]
    sampler = sampler_for(data, *common, *settings)

    def engine_on(captured, precision="fp16"):
        path = StepPath(fused=fused, captured=captured)
        engine = engine_for(sampler.plan, precision, DEVICE, path=path)
        engine.loss_scale.value.mul_(2.0**8 if precision == "fp16" else 1)  # It overflows at first.
        return engine

    plain = engine_on(captured=False)
    with closing(Troubled(sampler, DEVICE)) as batches:
        expected = take_steps(plain, batches, range(50), plain_events := Events(), False)

    def take_memory(step):
        DEVICE.cap(card.used_bytes + 1000 if step == 30 else DEVICE.memory_bytes)

    first, events, replays = engine_on(captured=True), Events(), card.replays
    with closing(Troubled(sampler, DEVICE)) as batches:
        batches.move_to_device(DEVICE.available_bytes, events)
        found = take_steps(first, batches, range(12), events, True)
        state, file = State(budget=Budget(unit="steps", amount=50)), tmp_path / "checkpoint.pt"
        write_checkpoint(file, Checkpoint(state, first.execution, "", first.state_dict(), []))
        resumed = engine_on(captured=True)
        resumed.load_state_dict(read_checkpoint(file).engine)
        found |= take_steps(resumed, batches, range(12, 50), events, True, take_memory)

    assert card.replays - replays >= 50
    assert resumed.path.captured
    assert repr(found) == repr(expected)  # NaN is not equal to itself.
    assert [step for step in range(50) if not found[step].is_healthy] == [44]
    assert (found[0].applied, found[0].is_healthy) == (False, True)
    out_of_memory = "Out of memory. Redoing the step, and continuing with: patches from the host."
    assert (
        events.warnings.replace(f"{out_of_memory}\n", "")
        == plain_events.warnings
        != events.warnings
    )
    assert "At step 21 in fp16, the output of encoder.0.0.conv is not finite" in events.warnings
    torch.testing.assert_close(resumed.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_running_out_in_a_capture_gives_up_the_graph_and_then_a_fallback():
    plan, events = tiny_plan(side=16, optimizer="sgd"), Events()
    batch, lower = (
        random_batch(plan, device=DEVICE),
        allowed_executions(plan, EngineConfig(), "fp32", True)[1:],
    )
    roomy, tight = (engine_for(plan, device=DEVICE, path=CAPTURED) for _ in range(2))
    start, before = weights_of(roomy), card.used_bytes
    roomy.step(batch, 1.0)
    DEVICE.cap(card.used_bytes + int(0.7 * (card.used_bytes - before)))
    assert recovering_step(tight, batch, 1.0, lower, events).applied
    said = [warning.partition("continuing with: ")[2] for warning in events.warnings.splitlines()]
    assert said == ["no graph.", "fp32, 2 at a time."]
    assert relative_error(weights_of(tight) - start, weights_of(roomy) - start) < 1e-4


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_a_graph_follows_the_classes_that_each_batch_has_annotated(activation):
    plan = tiny_plan(activation=activation, missing="unknown", class_weights=(1, 3), features=(4,))
    plain, captured = (
        engine_for(plan, device=DEVICE, path=StepPath(captured=on)) for on in (False, True)
    )
    batch = random_batch(plan, device=DEVICE)
    for rows in (slice(0, 2), slice(2, 4)):
        assert captured.step(batch[rows], 0.01) == plain.step(batch[rows], 0.01)


def test_a_step_that_cannot_be_captured_goes_on_without():
    plan, events = tiny_plan(), Events()
    engine = engine_for(plan, device=DEVICE, path=CAPTURED)
    engine.network.head.register_forward_hook(lambda _, __, out: None if out.sum().item() else out)
    assert recovering_step(engine, random_batch(plan, device=DEVICE), on_event=events).applied
    assert "A captured step failed: operation not permitted" in events.notes
    assert engine.path == StepPath(fused=True)


@pytest.mark.usefixtures("as_the_default_device")
def test_a_run_moves_between_the_device_and_the_cpu_when_it_is_interrupted(job, tmp_path):
    settings = ("engine.precision=fp32", "train.steps=30", "train.optimizer=sgd")
    unbroken = train_only(config_of(job, tmp_path / "unbroken", *settings))
    for device, last in (("auto", 4), ("cpu", 11), ("auto", 20)):
        events = Events(
            lambda step, last=last: step == last and os.kill(os.getpid(), signal.SIGTERM)
        )
        with pytest.raises(Interrupted, match=f"Saved at step {last + 1}"):
            train_only(config_of(job, tmp_path, *settings, f"engine.device={device}"), events)
        assert ("Steps are fused + captured" in events.notes) == (device == "auto")
    moved = train_only(config_of(job, tmp_path, *settings))
    assert [row["step"] for row in read_checkpoint(moved.checkpoint).history] == [*range(1, 31)]
    assert relative_error(saved_weights(moved), saved_weights(unbroken)) < 1e-3


@pytest.mark.usefixtures("as_the_default_device")
def test_captured_steps_learn_from_a_pool_what_the_cpu_does(site_run, tmp_path):
    root = sites.write_site(tmp_path / "new", range(2))
    for seed in (10, 11):
        sites.save(root / "pool" / f"u{seed}.nii.gz", sites.shaded(sites.blocks(seed), seed))
    settings = ["data.unlabelled=pool", f"train.init_from={site_run}", "engine.precision=fp32"]
    settings += ["train.steps=20", "train.optimizer=sgd", "train.lr=0.01", "train.augment=robust"]
    on_cpu = train_only(sites.configured(root, *settings, "name=cpu"))
    there = train_only(sites.configured(root, *settings, "engine.device=auto"), events := Events())
    assert "Steps are fused + captured" in events.notes
    assert "is kept on the device" in events.notes
    assert len(read_checkpoint(there.checkpoint).teacher["scans"]) == 2
    assert relative_error(saved_weights(there), saved_weights(on_cpu)) < 1e-3


@pytest.mark.usefixtures("as_the_default_device")
def test_hippocampus_trains_validates_and_predicts_by_the_fast_path(shared_data, tmp_path):
    scans = shared_data / "hippocampus"
    data = {"root": scans, "images": "imagesTr/hippocampus_00{n}.nii.gz", "folds": 3}
    data["labels"] = "labelsTr/hippocampus_00{n}.nii.gz"
    training = {"steps": 80, "patch": [32, 40, 32], "batch_size": 2, "augment": "light"}
    settings = {"output": tmp_path, "data": data, "model": {"features": [6, 12, 24]}}
    events, replays = Events(), card.replays
    result = train(load_config(settings | {"train": training}), on_event=events)
    assert "Steps are fused + captured" in events.notes
    assert "is kept on the device" in events.notes
    assert card.replays - replays >= 80
    assert result.mean_dice > 0.6
    on_cpu = validate(result.run, output=tmp_path / "cpu", device="cpu", on_event=events)
    assert on_cpu.mean_dice == pytest.approx(result.mean_dice, abs=0.01)
    [prediction] = predict(scans / "imagesTr/hippocampus_011.nii.gz", result.run, tmp_path / "out")
    assert all(0.5 < volume_ml < 4 for volume_ml in prediction.volumes_ml.values())
