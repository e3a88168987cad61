"""Measuring, verifying and choosing a path."""

from dataclasses import replace

import pytest
import torch

from segtrain.device import FastPathError
from segtrain.model import norm
from segtrain.planning.compute_budget import Job
from segtrain.runs.budget import Budget, State
from segtrain.step import tuning
from segtrain.step.engine import Engine
from segtrain.step.execution import PLAIN, StepPath
from segtrain.step.optimizer import Optimizer
from segtrain.step.tuning import Tuner
from tests.simulated_device import Simulated, card, simulated
from tests.training.builders import Events, engine_for, random_batch, tiny_plan

DEVICE = simulated()
JOB = Job(2, (16, 16, 16), (4, 8, 16))
BOTH = ("fused", "captured")
pytestmark = pytest.mark.usefixtures("clock_favours_fast_paths")


def lasting(seconds):
    return State(budget=Budget(unit="seconds", amount=seconds))


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_correct_paths_agree_the_fastest_is_kept_and_nothing_is_learned(precision):
    tuner = JOB.tuner(DEVICE, precision, events := Events())
    tuner.engine.step(tuner.batch, 0.01)
    tuner.engine.loss_scale.value.mul_(2.0**12 if precision == "fp16" else 1)  # It overflows.
    before = torch.utils._pytree.tree_map_only(
        torch.Tensor, torch.Tensor.cpu, tuner.engine.state_dict()
    )
    choice = tuner.tune(BOTH)
    assert (events.warnings, events.notes) == ("", "")
    assert tuner.engine.path == StepPath(fused=True, captured=True)
    assert str(choice) == (
        "Steps are fused + captured. Measured: plain 60,000.0 ms, fused 30,000.0 ms, "
        "captured 15,000.0 ms."
    )
    after = tuner.engine.state_dict()
    torch.testing.assert_close(after, before, rtol=0, atol=0, check_device=False)


def test_plain_is_kept_where_it_is_the_fastest(monkeypatch):
    monkeypatch.setattr(Tuner, "time_step", lambda tuner: 1 + len(tuner.engine.path.parts))
    tuner = JOB.tuner(DEVICE, "bf16", Events())
    assert len(tuner.tune(BOTH).trials) == 3
    assert tuner.engine.path == PLAIN


FAULTS = {
    "no leak": lambda real, x, weight, bias, eps, slope: real(x, weight, bias, eps, 0.2),
    "no gradient for one kind of weight": lambda real, x, w, b, *rest: real(
        x, w, b.detach(), *rest
    ),
    "a row out of place": lambda real, x, *rest: real(x, *rest).roll(1, -1),
    "NaN": lambda real, x, *rest: real(x, *rest) * torch.nan,
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_path_with_another_gradient_is_reported_and_never_used(monkeypatch, fault, precision):
    real = norm.fused_norm
    monkeypatch.setattr(norm, "fused_norm", lambda *args: FAULTS[fault](real, *args))
    tuner = JOB.tuner(DEVICE, precision, events := Events())
    tuner.tune(BOTH)
    assert "A fused step gives a different result from a plain one" in events.warnings
    assert tuner.engine.path == StepPath(captured=True)


def test_a_graph_that_ignores_its_input_is_never_used(monkeypatch):
    def capture(_, work):
        result = work()
        return lambda: result

    monkeypatch.setattr(Simulated, "capture", capture)
    tuner = JOB.tuner(DEVICE, "bf16", events := Events())
    tuner.tune(BOTH)
    assert "A captured step gives a different result" in events.warnings
    assert tuner.engine.path == StepPath(fused=True)


@pytest.mark.parametrize("fault", ["no update", "a frozen rate", "no momentum kept"])
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_graph_with_another_update_is_never_used(monkeypatch, fault, precision):
    real = Optimizer.step

    def step(optimizer, lr, factor, is_applied):
        momentum = optimizer._momentum.clone()
        if not card.graph:
            real(optimizer, lr, factor, is_applied)
        elif fault == "a frozen rate":
            real(optimizer, torch.full_like(lr, 0.005), factor, is_applied)
        elif fault == "no momentum kept":
            real(optimizer, lr, factor, is_applied)
            optimizer._momentum.copy_(momentum)

    monkeypatch.setattr(Optimizer, "step", step)
    tuner = JOB.tuner(DEVICE, precision, events := Events())
    tuner.tune(BOTH)
    assert "so it is not used: the update is off" in events.warnings
    assert tuner.engine.path == StepPath(fused=True)


def test_a_path_with_another_loss_is_never_used(monkeypatch):
    real = Engine.compute_gradients
    monkeypatch.setattr(
        Engine, "compute_gradients", lambda e, batch: real(e, batch) * (1 + e.path.fused / 10)
    )
    tuner = JOB.tuner(DEVICE, "bf16", events := Events())
    tuner.tune(BOTH)
    assert "so it is not used: the loss is off by 10%" in events.warnings
    assert tuner.engine.path == StepPath(captured=True)


def test_each_failure_falls_back_with_a_note_and_is_not_remembered(monkeypatch, tmp_path):
    def fail(error):
        def work(*_):
            raise error

        return work

    monkeypatch.setattr(norm, "fused_norm", fail(FastPathError("Triton failed: no C compiler.")))
    monkeypatch.setattr(card, "capture", fail(torch.OutOfMemoryError("out of memory")))
    tuner = JOB.tuner(DEVICE, "bf16", events := Events())
    assert tuner.tune_for_run(lasting(600), tmp_path).chosen.path == tuner.engine.path == PLAIN
    assert events.notes.splitlines() == [
        "A fused step cannot run here, so it is not used: Triton failed: no C compiler.",
        "A captured step cannot run here, so it is not used: out of memory.",
    ]
    assert not list(tmp_path.iterdir())
    assert tuner.engine.step(tuner.batch, 0.01).applied


def test_only_what_the_budget_repays_and_the_device_has_is_tried(monkeypatch):
    monkeypatch.setitem(tuning.REPAID_AFTER_SECONDS, "compiled", 1500)
    tuner = JOB.tuner(DEVICE, "bf16", events := Events())
    by_budget = [tuner.parts_for(seconds) for seconds in (1, 20, 600, 3600)]
    assert by_budget == [(), ("captured",), BOTH, (*BOTH, "compiled")]
    assert replace(tuner, compile=False).parts_for(3600) == BOTH
    assert replace(tuner, compile=True).parts_for(1) == ("compiled",)

    plan = tiny_plan(norm="group")
    offloading = engine_for(plan, device=DEVICE, offload_activations=True)
    assert Tuner(offloading, random_batch(plan), events).parts_for(600) == ()
    assert not events

    monkeypatch.setattr(Simulated, "no_triton_reason", "Triton is not installed")
    assert tuner.parts_for(3600) == ("captured",)
    assert events.notes == "Norms are not fused: Triton is not installed."


def test_a_choice_is_remembered_for_the_gpu_and_the_shape(tmp_path):
    def tunes(job=JOB, device=DEVICE):
        tuner, replays = job.tuner(device, "bf16", Events()), card.replays
        assert tuner.tune_for_run(lasting(600), tmp_path).chosen.path == tuner.engine.path != PLAIN
        return card.replays > replays

    assert [tunes(), tunes()] == [True, False]
    [file] = tmp_path.iterdir()
    file.write_text("{")
    assert [tunes(), tunes()] == [True, False]
    assert tunes(job=replace(JOB, batch_size=3))
    assert tunes(device=replace(DEVICE, name="another card"))
