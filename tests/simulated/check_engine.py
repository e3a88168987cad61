"""The engine on the simulated device."""

import gc

import pytest
import torch

from segtrain.config import EngineConfig
from segtrain.errors import SegtrainError
from segtrain.planning.memory import estimate_footprint, measure_peak
from segtrain.step.execution import PLAIN, StepPath, allowed_executions
from tests.simulated_device import card, simulated
from tests.training.builders import (
    Events,
    engine_for,
    gradient_of,
    random_batch,
    recovering_step,
    relative_error,
    tiny_plan,
    weights_of,
)

DEVICE = simulated()


def on_device(plan, execution, path=PLAIN):
    return engine_for(plan, device=DEVICE, path=path, **execution.model_dump())


def peak_of(plan, execution, path=PLAIN):
    def two_steps():
        engine = on_device(plan, execution, path)
        for step in range(2):
            engine.step(random_batch(plan, step, DEVICE), 0.01)

    return measure_peak(two_steps, DEVICE)


def test_the_simulation_is_as_strict_as_a_gpu():
    there = torch.ones(4, device=DEVICE.handle)
    with pytest.raises(RuntimeError, match="same device"):
        there + torch.ones(4)
    waits = card.waits
    assert (there.sum().item(), there.tolist()) == (4, [1] * 4)
    assert card.waits == waits + 2
    with DEVICE.autocast("fp16"):
        assert (there @ there[:, None]).dtype == torch.float16
        assert there.half().softmax(0).dtype == torch.float32
    DEVICE.cap(card.used_bytes + 1000)
    with pytest.raises(torch.OutOfMemoryError):
        torch.ones(251, device=DEVICE.handle)


@pytest.mark.parametrize(
    ("norm", "fused"), [("instance", False), ("instance", True), ("group", False)]
)
def test_every_fallback_gives_the_gradient_that_the_host_does(norm, fused):
    plan = tiny_plan(learned=True, norm=norm, batch_size=2)
    host, fallbacks = (
        engine_for(plan),
        allowed_executions(plan, EngineConfig(), "fp32", can_offload=True),
    )
    host.compute_gradients(random_batch(plan))
    assert fallbacks[-1].offload_activations
    for fallback in fallbacks:
        engine = on_device(plan, fallback, StepPath(fused=fused))
        engine.compute_gradients(random_batch(plan, device=DEVICE))
        assert relative_error(gradient_of(engine), gradient_of(host)) < 1e-4, fallback


@pytest.mark.parametrize(
    ("precision", "options"),
    [("fp16", {"side": 24}), ("bf16", {"side": 96, "slices": 3, "norm": "batch"})],
)
def test_the_lowest_fallbacks_take_what_was_estimated(precision, options):
    plan = tiny_plan(features=(8, 16), batch_size=2, optimizer="adam", **options)
    for fallback in allowed_executions(plan, EngineConfig(), precision, can_offload=True)[-2:]:
        estimate = estimate_footprint(plan, fallback, DEVICE).peak
        assert estimate == pytest.approx(peak_of(plan, fallback), rel=0.1), fallback


@pytest.mark.parametrize("options", [{"side": 24}, {"side": 96, "slices": 3}])
def test_a_fused_and_captured_step_takes_what_was_estimated(options):
    plan, path = (
        tiny_plan(features=(8, 16), batch_size=2, **options),
        StepPath(fused=True, captured=True),
    )
    whole = allowed_executions(plan, EngineConfig(), "bf16", can_offload=True)[0]
    footprint = estimate_footprint(plan, whole, DEVICE, path)
    assert footprint.peak == pytest.approx(peak_of(plan, whole, path), rel=0.05)


def test_a_backward_pass_that_does_not_fit_is_retried_with_less_memory():
    plan = tiny_plan(side=24, features=(8, 16), batch_size=2, optimizer="sgd")
    batch = random_batch(plan, device=DEVICE)
    whole, *lower = allowed_executions(plan, EngineConfig(), "fp32", True)
    roomy = on_device(plan, whole)
    start = weights_of(roomy)
    roomy.step(batch, 1.0)

    naive, engine, events = on_device(plan, whole), on_device(plan, whole), Events()
    loss = naive.loss(naive.loss.sums(naive.network(batch.images), batch.labels))
    DEVICE.cap(card.used_bytes + 2**18)  # The forward pass has fitted.
    with pytest.raises(torch.OutOfMemoryError):
        loss.backward()
    del naive, loss

    DEVICE.cap(DEVICE.memory_bytes)
    smallest_bytes = peak_of(plan, lower[-1])
    DEVICE.cap(card.used_bytes + smallest_bytes)
    assert recovering_step(engine, batch, 1.0, lower, events).applied
    assert engine.execution.offload_activations
    assert events.warnings.count("Out of memory. Redoing the step") == len(lower)
    assert relative_error(weights_of(engine) - start, weights_of(roomy) - start) < 1e-4

    DEVICE.cap(card.used_bytes + smallest_bytes // 3)
    with pytest.raises(SegtrainError, match=r"(?s)checkpoint is intact.*train\.patch=\["):
        recovering_step(engine, batch, 1.0)


def test_learned_weights_keep_no_graph():
    plan = tiny_plan(learned=True, side=16)
    batch = random_batch(plan, device=DEVICE)

    naive, running, used = engine_for(plan, device=DEVICE), 1.0, []
    for _ in range(4):
        loss = naive.loss(naive.loss.sums(naive.network(batch.images), batch.labels))
        running = 0.9 * running + 0.1 * loss  # A weight that follows the loss, and its graph.
        (loss / running).backward(retain_graph=True)
        used.append(card.used_bytes)
    assert used[3] - used[1] == 2 * (used[2] - used[1]) > 2**20

    engine, used = engine_for(plan, device=DEVICE), []
    gc.collect()
    gc.disable()  # Nothing may wait for the collector either.
    try:
        for _ in range(6):
            engine.step(batch, 0.01)
            used.append(card.used_bytes)
    finally:
        gc.enable()
    assert len(set(used)) == 1
    assert engine.loss.log_variances.abs().min() > 0
