import math
from typing import get_args

import pytest
import torch
from monai import losses as monai
from torch.nn import functional

from segtrain.model.losses import IGNORED, LOSSES, Loss
from segtrain.plan import LossType, Objective, TwoTermLoss

TYPES = get_args(LossType)
CLASSES = 3


def make_loss(kind, activation, batch_dice=False, weights=None, **more):
    weights = weights or (1.0,) * (2 if kind in get_args(TwoTermLoss) else 1)
    spec = Objective(type=kind, activation=activation, batch_dice=batch_dice, weights=weights)
    return Loss(spec.replace(**more), CLASSES)


def value(loss, logits, labels, known=None):
    return loss(loss.sums(logits, labels, known))


def example(activation, shape=(6, 7, 8)):
    """Logits, labels as segtrain takes them, and the one-hot target that MONAI takes."""
    generator = torch.Generator().manual_seed(0)
    outputs = CLASSES + (activation == "softmax")
    logits = torch.randn(2, outputs, *shape, generator=generator).requires_grad_()
    if activation == "sigmoid":
        target = torch.rand(logits.shape, generator=generator) < 0.3
        return logits, target.short(), target.float()
    numbers = torch.randint(outputs, (2, 1, *shape), generator=generator)
    return logits, numbers.short(), functional.one_hot(numbers[:, 0]).movedim(-1, 1).float()


def monais(kind, activation, batch_dice, logits, target):
    is_softmax = activation == "softmax"
    options = {"include_background": not is_softmax, activation: True, "batch": batch_dice}
    if kind == "generalized_dice":
        return monai.GeneralizedDiceLoss(**options)(logits, target)
    if kind == "tversky":
        return monai.TverskyLoss(alpha=0.3, beta=0.7, **options)(logits, target)
    dice = monai.DiceLoss(**options)(logits, target)
    if kind == "dice_focal":
        # MONAI averages over the classes too, of which softmax has one term that is not zero.
        focal = monai.FocalLoss(gamma=2, use_softmax=is_softmax)(logits, target)
        return dice + focal * (logits.shape[1] if is_softmax else 1)
    if kind == "dice_ce" and is_softmax:
        return monai.DiceCELoss(**options)(logits, target)
    return dice + (kind == "dice_ce") * functional.binary_cross_entropy_with_logits(logits, target)


@pytest.mark.parametrize("batch_dice", [False, True])
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize("kind", TYPES)
def test_value_and_gradient_are_monais(kind, activation, batch_dice):
    logits, labels, target = example(activation)
    ours = value(make_loss(kind, activation, batch_dice), logits, labels)
    theirs = monais(kind, activation, batch_dice, logits, target)
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-5)
    gradients = [torch.autograd.grad(loss, logits)[0] for loss in (ours, theirs)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-8)


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize("kind", TYPES)
def test_ignored_voxels_count_as_if_cropped(kind, activation):
    logits, labels, _ = example(activation)
    loss = make_loss(kind, activation)
    expected = value(loss, logits[..., :5], labels[..., :5])
    labels[..., 5:] = IGNORED
    found = value(loss, logits, labels)
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)
    assert not torch.autograd.grad(found, logits)[0][..., 5:].any()


@pytest.mark.parametrize("batch_dice", [False, True])
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize("kind", TYPES)
def test_an_empty_target_penalises_false_positives(kind, activation, batch_dice):
    logits, labels, _ = example(activation)
    loss, empty = make_loss(kind, activation, batch_dice), torch.zeros_like(labels)
    raised = torch.zeros_like(logits)
    raised[:, -CLASSES:] = 1
    few, many = (value(loss, logits + shift * raised, empty) for shift in (-6.0, 0.0))
    assert many > few + 0.01
    assert (torch.autograd.grad(many, logits)[0] * raised).sum() > 1e-3


@pytest.mark.parametrize("kind", TYPES)
def test_half_precision_logits_are_reduced_in_fp32(kind):
    logits, labels, _ = example("softmax", (64, 64, 64))
    loss, half = make_loss(kind, "softmax"), logits.detach().half()
    assert value(loss, half, labels).item() == value(loss, half.float(), labels).item()


def test_a_batch_with_nothing_labelled_is_finite_and_has_no_gradient():
    logits, labels, _ = example("softmax")
    found = value(make_loss("dice_ce", "softmax"), logits, torch.full_like(labels, IGNORED))
    assert found.item() == 0
    assert not torch.autograd.grad(found, logits)[0].any()


def test_weights_scale_their_terms():
    logits, labels, target = example("softmax")
    options = {"include_background": False, "softmax": True, "lambda_dice": 2.0, "lambda_ce": 0.5}
    ours = value(make_loss("dice_ce", "softmax", weights=(2.0, 0.5)), logits, labels)
    assert ours.item() == pytest.approx(monai.DiceCELoss(**options)(logits, target).item())


# Two samples of two voxels. The first has class 1 annotated, the second 1 and 2, and neither 3.
KNOWN = torch.tensor([[True, False, False], [True, True, False]])
NUMBERS = torch.tensor([[[1, 0]], [[2, 0]]], dtype=torch.int16)
PROBABILITIES = torch.tensor(
    [
        [[0.1, 0.6, 0.2, 0.1], [0.2, 0.1, 0.4, 0.3]],
        [[0.1, 0.3, 0.5, 0.1], [0.6, 0.1, 0.1, 0.2]],
    ]
).transpose(1, 2)


@pytest.mark.parametrize(
    ("batch_dice", "dice"),
    [(True, (1.2 / 2.1 + 1.0 / 1.6) / 2), (False, (1.2 / 1.7 + 0 / 0.4 + 1.0 / 1.6) / 3)],
)
def test_unannotated_classes_give_the_loss_that_is_worked_out_on_paper(batch_dice, dice):
    # A voxel labelled 0 has the summed probability of the background and the unannotated classes.
    entropy = -math.log(0.6 * (0.2 + 0.4 + 0.3) * 0.5 * (0.6 + 0.2)) / 4
    found = value(make_loss("dice_ce", "softmax", batch_dice), PROBABILITIES.log(), NUMBERS, KNOWN)
    assert found.item() == pytest.approx(1 - dice + entropy, abs=2e-5)

    entropy = -math.log((0.6 * 0.9) * (0.7 * 0.9) * (0.5 * 0.9)) / 6
    layers = torch.cat([number == NUMBERS for number in (1, 2, 3)], 1).short()
    found = value(
        make_loss("dice_ce", "sigmoid", batch_dice), PROBABILITIES[:, 1:].logit(), layers, KNOWN
    )
    assert found.item() == pytest.approx(1 - dice + entropy, abs=2e-5)


@pytest.mark.parametrize("batch_dice", [False, True])
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize("kind", TYPES)
def test_an_unannotated_class_is_as_if_the_network_had_no_such_output(kind, activation, batch_dice):
    logits, labels, _ = example(activation)
    if activation == "softmax":
        labels[labels == 3] = 0
        fewer = torch.cat([logits[:, [0, 3]].logsumexp(1, keepdim=True), logits[:, 1:3]], 1), labels
    else:
        labels[:, 2] = 0
        fewer = logits[:, :2], labels[:, :2]
    loss = make_loss(kind, activation, batch_dice)
    found = value(loss, logits, labels, torch.tensor([[True, True, False]] * 2))
    expected = value(Loss(loss.spec, 2), *fewer)
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)
    gradients = [torch.autograd.grad(each, logits)[0] for each in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-8)


def test_class_weights_are_monais_but_only_their_ratios_count_in_dice():
    logits, labels, target = example("softmax")
    weights = torch.tensor([1.0, 2.0, 6.0, 1.0])
    dice = monai.DiceLoss(include_background=False, softmax=True, weight=weights[1:] / 3)
    expected = dice(logits, target) + functional.cross_entropy(logits, labels[:, 0].long(), weights)
    found = value(make_loss("dice_ce", "softmax", class_weights=(2, 6, 1)), logits, labels)
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)

    logits, labels, target = example("sigmoid")
    weights = (weights[1:] / 3).view(3, 1, 1, 1)
    dice = monai.DiceLoss(sigmoid=True, weight=weights.flatten())(logits, target)
    expected = dice + functional.binary_cross_entropy_with_logits(logits, target, weights)
    found = value(make_loss("dice_ce", "sigmoid", class_weights=(2, 6, 1)), logits, labels)
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)


def test_a_learned_weight_is_bounded():
    logits, labels, _ = example("softmax")
    loss = make_loss("dice_ce", "softmax", weights="learned")
    terms = loss.terms(loss.sums(logits, labels)).sum().item()
    assert value(loss, logits, labels).item() == pytest.approx(terms)
    loss.log_variances.data.fill_(-1e4)
    assert value(loss, logits, labels).item() == pytest.approx(math.exp(3) * terms - 6)


def test_every_loss_that_a_config_can_name_is_in_the_table():
    assert set(LOSSES) == set(TYPES)
    assert {name for name in LOSSES if LOSSES[name].by_voxel} == set(get_args(TwoTermLoss))


@pytest.mark.parametrize("batch_dice", [False, True])
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize("kind", ["dice", "tversky"])
def test_a_class_that_is_no_longer_predicted_keeps_its_gradient(kind, activation, batch_dice):
    """Its logits' gradient sums to the level, shared among the classes, however low they are."""
    logits, labels, target = example(activation)
    lowered = logits.detach().clone()
    lowered[:, -1] -= 9
    lowered.requires_grad_()
    pulls, values = [], []
    for level in (0, 0.15):
        values.append(
            value(make_loss(kind, activation, batch_dice, boost_below=level), lowered, labels)
        )
        (gradient,) = torch.autograd.grad(values[-1], lowered)
        pulls.append(-float(gradient[:, -1][target[:, -1] == 1].sum()))
    assert values[0] == values[1]
    assert pulls[0] < 1e-3
    assert pulls[1] == pytest.approx(0.15 / CLASSES, rel=0.02)


def test_classes_that_are_learned_or_absent_are_not_boosted():
    logits, labels, _ = example("softmax")
    labels[labels == CLASSES] = 0
    losses = [make_loss("dice_ce", "softmax", boost_below=level) for level in (0, 0.15)]
    gradients = [torch.autograd.grad(value(loss, logits, labels), logits)[0] for loss in losses]
    assert torch.equal(*gradients)
