"""Custom losses: their arguments, and what is refused or warned about."""

import pytest
import torch
from monai.losses import DiceCELoss
from torch.nn import functional

from segtrain import validate
from segtrain.commands.check import check
from segtrain.commands.plan import plan as plan_command
from segtrain.config import load_config
from segtrain.custom.loss import CustomLoss, custom_objective
from segtrain.errors import InputError
from segtrain.model.losses import IGNORED
from segtrain.runs.folder import Run
from segtrain.runs.history import read_history
from segtrain.step.execution import allowed_executions
from tests.commands import sites
from tests.commands.sites import Heard
from tests.training.builders import engine_for, gradient_of, random_batch, relative_error, tiny_plan

DICE, DICE_CE = "loss.type=monai.losses:DiceLoss", "loss.type=monai.losses:DiceCELoss"
SOFTMAX, SIGMOID = "loss.options.softmax=true", "loss.options.sigmoid=true"
MINE = """import torch
from torch.nn.functional import cross_entropy

def build(scale=1):
    def loss(logits, target):
        return {}
    return loss
"""


def planned(*overrides, has_pool=False, **options):
    """Return a tiny plan with the loss, its config and the warnings."""
    plan, config, heard = tiny_plan(**options), load_config({"data": "."}, overrides), Heard()
    is_planar = plan.network.slices is not None
    activation = plan.loss.activation
    spec = custom_objective(config.loss, activation, plan.labelling, is_planar, has_pool, heard)
    return plan.replace(loss=spec), config, heard.warnings()


def written(folder, expression):
    (folder / "mine.py").write_text(MINE.format(expression))
    return f"loss.type={folder / 'mine.py'}:build"


@pytest.mark.parametrize("slices", [None, 3])
def test_micro_batches_of_monais_loss_give_the_gradient_of_calling_it_directly(slices):
    smoothing = "loss.options.label_smoothing=0.1"
    plan, _, warnings = planned(DICE_CE, SOFTMAX, smoothing, slices=slices)
    assert (plan.loss.own.splits, warnings) == (True, [])
    batch, direct, ours = random_batch(plan), engine_for(plan), engine_for(plan, micro_batch=3)
    batch.labels.clamp_(min=0)
    target = functional.one_hot(batch.labels[:, 0].long()).movedim(-1, 1).float()
    expected = DiceCELoss(softmax=True, label_smoothing=0.1)(direct.network(batch.images), target)
    expected.backward()
    assert float(ours.compute_gradients(batch)) == pytest.approx(expected.item(), rel=1e-5)
    assert relative_error(gradient_of(ours), gradient_of(direct)) < 1e-4


def test_a_loss_of_the_whole_batch_is_split_last_and_with_a_warning():
    plan, config, _ = planned(DICE, SOFTMAX, "loss.options.batch=true")
    whole, checkpointed, split, *_ = allowed_executions(plan, config.engine, "fp32", False)
    assert (checkpointed.micro_batch, split.micro_batch) == (4, 2)
    for execution, ranks, count in ((whole, 1, 0), (whole, 2, 1), (split, 1, 1)):
        execution.warn_if_split(plan, ranks, heard := Heard())
        assert len(heard.warnings("cannot be split exactly")) == count


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_what_is_ignored_or_unknown_has_the_gradient_of_segtrains_dice_with_a_message(activation):
    background = f"loss.options.include_background={activation == 'sigmoid'}"
    options = {"activation": activation, "missing": "unknown", "batch_dice": False}
    plan, config, _ = planned(DICE, f"loss.options.{activation}=true", background, **options)
    batch = random_batch(plan)[:1]  # The second class is unknown.
    assert (batch.labels == IGNORED).any()
    logits = torch.randn(1, plan.network.out_channels, *plan.patch, requires_grad=True)
    gradients = []
    for loss in (CustomLoss(plan.loss, 2), engine_for(tiny_plan(loss="dice", **options)).loss):
        gradients += torch.autograd.grad(loss(loss.sums(logits, batch.labels, batch.known)), logits)
    assert relative_error(2 * gradients[0], gradients[1]) < 1e-4  # MONAI's mean is of both classes.

    custom_objective(
        config.loss, activation, plan.labelling.replace(ignore=9), False, False, heard := Heard()
    )
    assert len(heard.warnings("ignore label") + heard.warnings("unknown classes")) == 2


@pytest.mark.parametrize(("classes", "may_be_missed"), [(4, False), (5, True)])
def test_what_pseudo_labels_hide_from_a_loss_is_warned_of(classes, may_be_missed):
    assert planned(DICE, SOFTMAX, classes=classes)[2] == []
    uncertain, *unknown = planned(DICE, SOFTMAX, classes=classes, has_pool=True)[2]
    assert "uncertain pseudo-labels" in uncertain
    assert ["unknown classes" in warning for warning in unknown] == [True] * may_be_missed


def test_a_loss_that_fails_only_on_a_class_that_the_teacher_missed_is_refused(tmp_path):
    norm = "logits.softmax(1).square().sum((2, 3, 4)).sqrt().mean()"  # has no gradient at zero
    loss = written(tmp_path, f"cross_entropy(logits, target) + {norm} / 1000")
    planned(loss, classes=5)
    with pytest.raises(InputError, match="not finite on patches with unknown classes"):
        planned(loss, classes=5, has_pool=True)


@pytest.mark.parametrize(
    ("activation", "options", "doubt"),
    [
        ("softmax", [], "takes the logits for probabilities"),
        ("sigmoid", [], "set loss.options.sigmoid: true"),
        ("sigmoid", [SOFTMAX], "applies softmax"),
        ("sigmoid", [SIGMOID, "loss.options.include_background=false"], "gives no gradient for 1."),
    ],
)
def test_an_activation_that_is_not_predictions_is_refused(activation, options, doubt):
    with pytest.raises(InputError, match=doubt):
        planned(DICE, *options, activation=activation)


def test_sigmoid_under_softmax_keeps_the_largest_logit_and_is_only_warned_of():
    [warning] = planned(DICE, SIGMOID, activation="softmax")[2]
    assert "seems to apply sigmoid" in warning


def test_an_option_that_is_set_already_is_not_the_remedy():
    [warning] = planned("loss.type=monai.losses:DiceFocalLoss", SOFTMAX)[2]
    assert "seems to apply sigmoid" in warning
    assert "loss.options.softmax is set" in warning


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("logits @ missing", r"mine.py, line 6\n    return logits @ missing\n  NameError"),
        ("(logits -", r"cannot be imported:\n.*mine.py, line 6"),
        ("(logits - target) ** 2", r"a tensor of the shape \[4, 3, 16, 16, 16\]"),
        ("cross_entropy(logits, target).item()", "the type float"),
        ("cross_entropy(logits.detach(), target)", "has no gradient"),
        ("logits.sigmoid().round().mean()", "has no gradient"),
        ("logits.exp().add_(1).mean()", "failed in its backward pass"),
        ("logits.mean() / target[:, 1].sum()", "not finite on patches with no class"),
    ],
)
def test_a_loss_that_cannot_train_is_refused(tmp_path, expression, message):
    with pytest.raises(InputError, match=message):
        planned(written(tmp_path, expression))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([DICE, "loss.class_weights.a=2"], "is for segtrain's losses"),
        ([SOFTMAX], "dice_ce takes none"),
        (["loss.class_weights=[1, 2]"], "by class name"),
        (["loss.type=dcie"], "Did you mean dice?"),
        ([DICE, "loss.options.softmx=true"], "unexpected keyword argument 'softmx'"),
        ([DICE, SOFTMAX, "loss.options.to_onehot_y=true"], "leave to_onehot_y out"),
    ],
)
def test_settings_that_do_not_fit_the_loss_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        planned(*overrides)


def test_a_loss_that_reads_values_trains_resumes_and_is_not_needed_to_validate(tmp_path):
    root = sites.write_site(tmp_path / "site", range(2))
    broken = sites.configured(root, written(tmp_path, "1 / 0"))
    assert "ZeroDivisionError" in check(broken, Heard()).findings[-1].message
    with pytest.raises(InputError, match="ZeroDivisionError"):
        sites.train(broken, on_event=Heard())
    assert not list(tmp_path.glob("runs/.cache/*.bin"))

    reading = "scale * cross_entropy(logits, target) * (1 if target.numpy().any() else 2)"
    settings = (written(tmp_path, reading), "loss.options.scale=1e3")
    first = sites.trained(root, *settings, "train.steps=2")
    assert read_history(Run(first.run).history)[0]["loss"] > 100
    written(tmp_path, "cross_entropy(logits, target)")
    sites.trained(root, *settings, "train.steps=3", on_event=(heard := Heard()))
    assert heard.warnings("mine.py has changed")
    (tmp_path / "mine.py").unlink()
    assert validate(first.run, on_event=Heard()).metrics["cases"]


def test_class_weights_go_by_name(tmp_path):
    root = sites.write_site(tmp_path / "site", range(2))
    config = sites.configured(root, sites.CLASSES, "loss.class_weights={Lesion: 2.5}")
    assert plan_command(config, Heard()).plan.loss.class_weights == (1, 2.5)
    config = sites.configured(root, sites.CLASSES, "loss.class_weights.tumour=2")
    assert "The classes are organ, lesion" in check(config, Heard()).findings[-1].message
