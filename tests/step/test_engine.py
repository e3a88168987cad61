import itertools

import pytest
import torch

from segtrain.model.building import seeded_network
from segtrain.model.losses import LOG_VARIANCE_LIMIT, term_count
from segtrain.step.optimizer import GROWTH_INTERVAL, MIN_LOSS_SCALE, LossScale
from tests.training.builders import (
    engine_for,
    flat,
    gradient_of,
    random_batch,
    relative_error,
    tiny_plan,
    weights_of,
)

LOSSES = ("dice_ce", "dice", "generalized_dice", "dice_focal", "tversky")
FALLBACKS = (
    {"micro_batch": 4},
    {"micro_batch": 3},
    {"micro_batch": 1, "checkpoint_activations": True},
    {"micro_batch": 2, "offload_activations": True},
)


def plain_backward(engine, batch, share=1.0):
    """A step as anyone would write it."""
    logits = engine.network(batch.images)
    loss = engine.loss(engine.loss.sums(logits, batch.labels, batch.known))
    (share * loss).backward()
    return loss.item()


@pytest.mark.parametrize(
    ("loss", "activation", "batch_dice"),
    list(itertools.product(LOSSES, ("softmax", "sigmoid"), (True, False))),
)
def test_every_fallback_gives_the_gradient_of_the_whole_batch(loss, activation, batch_dice):
    learned = term_count(loss) > 1
    plan = tiny_plan(loss=loss, activation=activation, batch_dice=batch_dice, learned=learned)
    batch, engine = random_batch(plan), engine_for(plan)
    if learned:
        engine.loss.log_variances.data = torch.tensor([0.7, -0.4])
    expected_loss = plain_backward(engine, batch)
    expected, whole = gradient_of(engine), engine.execution
    for fallback in FALLBACKS:
        engine.use(whole.replace(**fallback), engine.path)
        assert float(engine.compute_gradients(batch)) == pytest.approx(expected_loss, rel=1e-5)
        assert relative_error(gradient_of(engine), expected) < 1e-4, fallback
        if learned:
            assert relative_error(engine.loss.log_variances.grad, expected[-2:]) < 1e-4


@pytest.mark.parametrize(
    ("loss", "activation", "batch_dice"),
    list(itertools.product(LOSSES, ("softmax", "sigmoid"), (True, False))),
)
def test_micro_batches_give_the_whole_gradient_with_unknown_classes(loss, activation, batch_dice):
    partly = {"classes": 3, "missing": "unknown", "class_weights": (1, 3, 0.5), "features": (4,)}
    plan = tiny_plan(loss=loss, activation=activation, batch_dice=batch_dice, **partly)
    batch, engine = random_batch(plan), engine_for(plan, micro_batch=1)
    expected_loss = plain_backward(engine, batch)
    expected = gradient_of(engine)
    assert float(engine.compute_gradients(batch)) == pytest.approx(expected_loss, rel=1e-5)
    assert relative_error(gradient_of(engine), expected) < 1e-4


def test_plain_accumulation_changes_the_gradient_of_batch_dice():
    plan = tiny_plan(loss="dice")
    batch = random_batch(plan)
    whole, naive, ours = engine_for(plan), engine_for(plan), engine_for(plan, micro_batch=1)
    plain_backward(whole, batch)
    for part in batch.split(1):
        plain_backward(naive, part, share=1 / 4)
    ours.compute_gradients(batch)
    assert relative_error(gradient_of(naive), gradient_of(whole)) > 0.1
    assert relative_error(gradient_of(ours), gradient_of(whole)) < 1e-4


def test_gradients_vanish_in_a_model_cast_to_fp16_and_not_here():
    plan = tiny_plan(
        loss="generalized_dice", channels=4, classes=6, slices=1, side=512, batch_size=1
    )
    plan = plan.replace(network=plan.network.replace(stages=plan.network.stages[:1]))
    batch = random_batch(plan)
    batch.labels.copy_(batch.images[:, :1].float().abs().mul(3).clamp(max=6).long())

    cast = seeded_network(plan.network, 0).half()
    logits = cast(batch.images.half())
    probabilities = logits.softmax(1)
    truth = batch.labels == torch.arange(7).view(1, 7, 1, 1, 1)
    both, total = ((v.sum((0, 2, 3, 4))) for v in (probabilities * truth, probabilities + truth))
    weights = truth.sum((0, 2, 3, 4)) ** -2.0
    dice = 1 - 2 * (weights * both).sum() / (weights * total).sum()
    assert dice == 1  # Nothing is NaN, so nothing warns.
    assert not torch.autograd.grad(dice, logits)[0].any()

    exact, ours = engine_for(plan), engine_for(plan, "fp16")
    exact.compute_gradients(batch)
    ours.compute_gradients(batch)
    assert all(p.dtype == torch.float32 for p in ours.network.parameters())
    assert relative_error(gradient_of(ours) / ours.loss_scale.value, gradient_of(exact)) < 0.02


@pytest.mark.parametrize("fallback", [{}, {"checkpoint_activations": True}])
def test_batch_norm_counts_each_batch_once(fallback):
    plan = tiny_plan(norm="batch")
    plain, ours = engine_for(plan), engine_for(plan, **fallback)
    plain_backward(plain, random_batch(plan))
    ours.step(random_batch(plan), 0.01)
    assert torch.allclose(flat(ours.network.buffers()), flat(plain.network.buffers()))


def test_an_update_is_the_clipped_gradient_times_the_rate():
    plan = tiny_plan(optimizer="sgd")
    plan = plan.replace(recipe=plan.recipe.replace(weight_decay=0.0, clip_norm=0.1))
    plain, ours = engine_for(plan), engine_for(plan)
    plain_backward(plain, random_batch(plan))
    gradient, result = gradient_of(plain), ours.step(random_batch(plan), 0.5)
    assert result.gradient_norm == pytest.approx(float(gradient.norm()), rel=1e-5)
    nesterov = 1.9
    expected = -0.5 * nesterov * 0.1 * gradient / gradient.norm()
    assert relative_error(weights_of(ours) - weights_of(plain), expected) < 1e-4


def test_an_overflowing_scale_skips_the_step_and_halves():
    plan = tiny_plan(norm="batch", slices=3)
    engine = engine_for(plan, "fp16")
    engine.loss_scale.value.fill_(2.0**40)
    before = flat(engine.network.state_dict().values())
    result = engine.step(random_batch(plan), 0.01)
    assert (result.applied, result.is_healthy, float(engine.loss_scale.value)) == (
        False,
        True,
        2.0**39,
    )
    assert torch.equal(flat(engine.network.state_dict().values()), before)


def test_the_loss_scale_has_a_floor():
    plan = tiny_plan(slices=3)
    engine = engine_for(plan, "fp16")
    engine.loss_scale.value.fill_(4)
    next(engine.network.parameters()).register_hook(lambda gradient: gradient * torch.inf)
    results = [engine.step(random_batch(plan), 0.01) for _ in range(5)]
    assert [result.loss_scale for result in results] == [4, 2, *[MIN_LOSS_SCALE] * 3]
    assert [result.is_healthy for result in results] == [True, True, False, False, False]


def test_the_loss_scale_follows_torchs_and_shares_its_state():
    theirs, weight = torch.amp.GradScaler("cpu"), torch.zeros(1, requires_grad=True)
    ours, optimizer = LossScale(torch.device("cpu"), enabled=True), torch.optim.SGD([weight])
    theirs.scale(weight)
    for step in range(GROWTH_INTERVAL + 20):
        overflows = torch.tensor(step in (3, 4, 9))
        weight.grad = torch.where(overflows, torch.inf, 1.0)[None]
        theirs.step(optimizer)
        theirs.update()
        ours.update(~overflows, overflows)
    assert ours.state_dict() == theirs.state_dict()
    assert theirs.get_scale() == 2.0**14


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "adam", "sgd"])
def test_a_bad_step_those_launched_after_it_and_a_dry_run_change_no_bit(optimizer):
    plan = tiny_plan(norm="batch", learned=True, optimizer=optimizer)
    engine, unbroken = engine_for(plan), engine_for(plan)
    good, bad = random_batch(plan), random_batch(plan)
    bad.images[0] = torch.nan
    for each in (engine, unbroken):
        each.step(good, 0.01)
    with engine.dry_run():
        assert engine.launch(good, 0.01)().applied
    assert not engine.launch(bad, 0.01)().is_healthy
    engine.launch(good, 0.01)
    torch.testing.assert_close(engine.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    for each in (engine, unbroken):
        each.step(good, 0.01)
    assert torch.equal(weights_of(engine), weights_of(unbroken))


def test_learned_weights_are_bounded_and_do_not_decay():
    plan = tiny_plan(learned=True)
    engine = engine_for(plan)
    engine.loss.log_variances.data.fill_(-1000)  # So far out that they get no gradient.
    result = engine.step(random_batch(plan), 0.1)
    assert engine.loss.log_variances.tolist() == [-1000, -1000]
    plain = plain_backward(engine_for(tiny_plan()), random_batch(plan))
    limit = torch.tensor(LOG_VARIANCE_LIMIT)
    assert result.loss == pytest.approx(float(plain * limit.exp() - 2 * limit), rel=1e-5)
