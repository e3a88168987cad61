import weakref
from functools import partial

import pytest
import torch

from segtrain.config import EngineConfig
from segtrain.errors import SegtrainError
from segtrain.step.execution import StepPath, allowed_executions
from segtrain.training.recovery import (
    MAX_CONSECUTIVE_BAD_STEPS,
    MAX_STEPS_WITHOUT_GRADIENT,
    Recovery,
)
from tests.training.builders import (
    Events,
    GivenBatches,
    engine_for,
    flat,
    random_batch,
    recovering_step,
    relative_error,
    tiny_plan,
    weights_of,
)


def test_failure_3_a_forward_overflow_is_named_and_leaves_no_trace():
    plan = tiny_plan(norm="batch", slices=3)
    batch = random_batch(plan)

    def overflowing(precision):
        engine = engine_for(plan, precision)
        engine.network.get_parameter("encoder.1.0.conv.weight").data.mul_(1e5)
        return engine

    naive, scaler = overflowing("fp16"), torch.amp.GradScaler("cpu")
    with torch.autocast("cpu", torch.float16):
        logits = naive.network(batch.images.float())
    scaler.scale(naive.loss(naive.loss.sums(logits, batch.labels))).backward()
    # It skips the step, too late for the statistics.
    scaler.step(torch.optim.SGD(naive.network.parameters()))
    assert not flat(naive.network.buffers()).isfinite().all()

    ours, exact, events = overflowing("fp16"), overflowing("fp32"), Events()
    assert recovering_step(ours, batch, on_event=events, step=6).applied
    exact.step(batch, 0.01)
    assert "At step 7 in fp16, the output of encoder.1.0.conv is not finite" in events.warnings
    assert "case_0" in events.warnings
    assert "Continuing in fp32" in events.warnings
    assert torch.equal(*(flat(e.network.state_dict().values()) for e in (ours, exact)))


def test_bad_steps_are_skipped_until_there_are_too_many_in_a_row():
    plan, events = tiny_plan(), Events()
    engine, good, bad = engine_for(plan), random_batch(plan), random_batch(plan)
    bad.images[1, 0, 0, 0, 0] = torch.nan
    recovery = Recovery(engine, GivenBatches(lambda step: good if step == 1 else bad), [], events)
    assert not recovery.step(0, 0.01)[0].applied
    assert recovery.step(1, 0.01)[1].applied
    before = weights_of(engine)
    for step in range(2, MAX_CONSECUTIVE_BAD_STEPS + 1):
        assert not recovery.step(step, 0.01)[step].applied
    with pytest.raises(SegtrainError, match=r"cannot recover.*encoder\.0\.0\.conv.*intact"):
        recovery.step(9, 0.01)
    assert torch.equal(weights_of(engine), before)


def test_a_step_that_the_loss_scale_skips_raises_no_warning():
    plan, events = tiny_plan(slices=3), Events()
    engine = engine_for(plan, "fp16")
    engine.loss_scale.value.fill_(2.0**40)
    assert not recovering_step(engine, random_batch(plan), on_event=events).applied
    assert (events, engine.execution.precision) == ([], "fp16")


def test_layers_with_no_gradient_are_named_once():
    plan, events = tiny_plan(), Events()
    engine = engine_for(plan)
    engine.network.get_parameter("encoder.1.1.conv.weight").register_hook(torch.zeros_like)
    recovery = Recovery(engine, GivenBatches(lambda _: random_batch(plan)), [], events)
    for step in range(MAX_STEPS_WITHOUT_GRADIENT + 2):
        assert len(events) == (step >= MAX_STEPS_WITHOUT_GRADIENT)
        recovery.step(step, 0.01)
    assert "not learning: encoder.1.1.conv. Check" in events.warnings


def test_a_retry_starts_with_no_activations_and_no_partial_gradients():
    plan, events = tiny_plan(optimizer="sgd"), Events()
    engine, roomy, batch = engine_for(plan), engine_for(plan), random_batch(plan)
    outputs = []

    def run_out(_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def fail_in_the_first_backward_pass(_module, _inputs, output):
        assert not outputs or outputs[0]() is None
        if not outputs:
            output.register_hook(run_out)
        outputs.append(weakref.ref(output))

    engine.network.encoder[0].register_forward_hook(fail_in_the_first_backward_pass)
    start = weights_of(engine)
    recovering_step(
        engine, batch, 1.0, allowed_executions(plan, EngineConfig(), "fp32", False)[1:], events
    )
    roomy.step(batch, 1.0)
    assert "continuing with: fp32, 2 at a time." in events.warnings
    assert relative_error(weights_of(engine) - start, weights_of(roomy) - start) < 1e-4


def test_other_errors_are_not_taken_for_lack_of_memory():
    recovery = Recovery(engine_for(tiny_plan()), None, [], Events())
    with pytest.raises(RuntimeError, match="must match"):
        recovery.retrying(lambda: torch.ones(2) + torch.ones(3))


def test_training_goes_on_if_the_compiler_fails(monkeypatch):
    def broken(graph, inputs):
        raise OSError("no C++ compiler")

    plan, events = tiny_plan(features=(4,)), Events()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=broken))
    engine, eager = engine_for(plan, path=StepPath(compiled=True)), engine_for(plan)
    recovering_step(engine, random_batch(plan), on_event=events)
    eager.step(random_batch(plan), 0.01)
    assert "A compiled step failed" in events.notes
    assert "Continuing with: plain." in events.notes
    assert torch.equal(weights_of(engine), weights_of(eager))
