import weakref

import pytest
import torch

from segtrain.config import EngineConfig
from segtrain.errors import SegtrainError
from segtrain.training.execution import ladder
from segtrain.training.guard import MOST_BAD_STEPS_IN_A_ROW, VANISHED_FOR_STEPS, Guard
from tests.training.builders import (
    Events,
    engine_for,
    flat,
    random_batch,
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

    naive = overflowing("fp16")
    with torch.autocast("cpu", torch.float16):
        logits = naive.network(batch.images.float())
    naive.scaler.scale(naive.loss(naive.loss.sums(logits, batch.labels))).backward()
    naive.scaler.step(naive.optimizer)  # It skips the step, too late for the statistics.
    assert not flat(naive.network.buffers()).isfinite().all()

    ours, exact, events = overflowing("fp16"), overflowing("fp32"), Events()
    assert Guard(ours, [], events).step(6, batch, 0.01).applied
    exact.step(batch, 0.01)
    assert "At step 7 in fp16, the output of encoder.1.0.conv is not finite" in events.alarms
    assert "case_0" in events.alarms
    assert "Going on in fp32" in events.alarms
    assert torch.equal(*(flat(e.network.state_dict().values()) for e in (ours, exact)))


def test_bad_steps_are_skipped_until_there_are_too_many_in_a_row():
    plan, events = tiny_plan(), Events()
    engine, good, bad = engine_for(plan), random_batch(plan), random_batch(plan)
    bad.images[1, 0, 0, 0, 0] = torch.nan
    guard = Guard(engine, [], events)
    assert not guard.step(0, bad, 0.01).applied
    assert guard.step(1, good, 0.01).applied
    before = weights_of(engine)
    for step in range(MOST_BAD_STEPS_IN_A_ROW - 1):
        assert not guard.step(step, bad, 0.01).applied
    with pytest.raises(SegtrainError, match=r"cannot recover.*encoder\.0\.0\.conv.*intact"):
        guard.step(9, bad, 0.01)
    assert torch.equal(weights_of(engine), before)


def test_a_step_that_the_loss_scale_skips_raises_no_alarm():
    plan, events = tiny_plan(slices=3), Events()
    engine = engine_for(plan, "fp16")
    engine.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40)
    assert not Guard(engine, [], events).step(0, random_batch(plan), 0.01).applied
    assert (events, engine.execution.precision) == ([], "fp16")


def test_layers_with_no_gradient_are_named_once():
    plan, events = tiny_plan(), Events()
    engine = engine_for(plan)
    engine.network.get_parameter("encoder.1.1.conv.weight").register_hook(torch.zeros_like)
    guard = Guard(engine, [], events)
    for step in range(VANISHED_FOR_STEPS + 2):
        assert len(events) == (step >= VANISHED_FOR_STEPS)
        guard.step(step, random_batch(plan), 0.01)
    assert "not learning: encoder.1.1.conv. Check" in events.alarms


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
    Guard(engine, ladder(plan, EngineConfig(), "fp32", False)[1:], events).step(0, batch, 1.0)
    roomy.step(batch, 1.0)
    assert "going on: fp32, 2 at a time." in events.alarms
    assert relative_error(weights_of(engine) - start, weights_of(roomy) - start) < 1e-4


def test_other_errors_are_not_taken_for_lack_of_memory():
    guard = Guard(engine_for(tiny_plan()), [], Events())
    with pytest.raises(RuntimeError, match="must match"):
        guard.within_memory(lambda: torch.ones(2) + torch.ones(3))


def test_training_goes_on_if_the_compiler_fails():
    def broken(graph, inputs):
        raise OSError("no C++ compiler")

    plan, events = tiny_plan(features=(4,)), Events()
    engine, eager = engine_for(plan), engine_for(plan)
    engine.forward = torch.compile(engine.network, backend=broken)
    Guard(engine, [], events).step(0, random_batch(plan), 0.01)
    eager.step(random_batch(plan), 0.01)
    assert "torch.compile cannot run here, so it is off" in events.notes
    assert torch.equal(weights_of(engine), weights_of(eager))
