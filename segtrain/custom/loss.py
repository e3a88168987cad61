"""Wraps a custom loss for the engine, and checks it in a dry run on a small batch."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from segtrain.config import LossConfig
from segtrain.custom.loading import load_factory, reporting_custom_errors, with_checksum
from segtrain.device.randomness import RandomState, seeded
from segtrain.errors import InputError, join_truncated
from segtrain.events import OnEvent, WarningEvent
from segtrain.model.losses import IGNORED, Loss, SummedLoss, merged_background
from segtrain.plan import Activation, Factory, LabelSchema, LossCode, Objective, Plan

CERTAIN = 30.0  # a logit whose probability rounds to 1 in fp32

SAMPLES, SIDE = 4, 16  # of the dry run's batch
TOLERANCE = 1e-4
# Softmax is unchanged when 1 is added to every logit. A loss that changes by more than this share
# of its range probably applies sigmoid.
SHIFT_SHARE = 0.01
BACKGROUND = "the background"
CPU = torch.device("cpu")


def build_loss(spec: Objective, classes: int) -> SummedLoss:
    """Build the plan's loss. If it is a custom one, this runs the user's code."""
    return CustomLoss(spec, classes) if spec.own else Loss(spec, classes)


class CustomLoss(SummedLoss):
    """Calls a custom loss on each micro-batch, and averages the values weighted by sample count."""

    def __init__(self, spec: Objective, classes: int) -> None:
        super().__init__(spec, classes)
        assert spec.own is not None
        self._code = spec.own
        self.function = _build_function(spec.own.factory)  # A module's weights are learned.

    def sums(self, logits: Tensor, labels: Tensor, known: Tensor | None = None) -> Tensor:
        total = self.value(*self.arguments(logits, labels, known)) * len(logits)
        return torch.stack([total, torch.full_like(total, len(logits))])

    def label_sums(self, labels: Tensor, known: Tensor | None = None) -> Tensor:
        return torch.full((2,), float(len(labels)), device=labels.device)

    def forward(self, totals: Tensor) -> Tensor:
        return totals[0] / totals[1]

    def load_state_dict(self, *arguments: Any, **options: Any) -> Any:
        what = f"the loss {self._code.factory.name} has different weights from the saved ones"
        with reporting_custom_errors(what, "Restore it, or start again with --restart."):
            return super().load_state_dict(*arguments, **options)

    def arguments(
        self, logits: Tensor, labels: Tensor, known: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the fp32 logits and the one-hot target, with no slice axis in 2.5D.

        A custom loss takes no mask. So ignored voxels and unknown classes are presented as absent,
        and as predicted absent with certainty, which gives the network no gradient there.
        """
        shape = (*logits.shape[:2], *logits.shape[3:]) if self._code.is_planar else logits.shape
        logits = logits.flatten(2).to(torch.float32, memory_format=torch.contiguous_format)
        labels = labels.flatten(2)
        target = self.truth(labels)
        is_ignored = labels[:, :1] == IGNORED
        is_hidden = is_ignored if known is None else is_ignored | ~known[..., None]
        if self.spec.activation == "sigmoid":
            shown = logits.masked_fill(is_hidden, -CERTAIN)
        else:
            background = logits[:, :1] if known is None else merged_background(logits, known)
            background = background.masked_fill(is_ignored, CERTAIN)
            classes = torch.where(is_hidden, background - 2 * CERTAIN, logits[:, 1:])
            shown = torch.cat([background, classes], 1)
            target = torch.cat([labels <= 0, target], 1)
        return shown.view(shape), target.float().view(shape)

    def value(self, logits: Tensor, target: Tensor) -> Tensor:
        name = self._code.factory.name
        remedy = f"It is called with logits and a one-hot target, both {list(logits.shape)}."
        if self._code.factory.options.get("to_onehot_y"):
            remedy += " So leave to_onehot_y out."
        with reporting_custom_errors(f"the loss {name} failed", remedy):
            value: Any = self.function(logits, target)
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"an object of the type {type(value).__name__}"
            if isinstance(value, Tensor):
                found = f"a tensor of the shape {list(value.shape)}"
            raise InputError(
                f"the loss {name} gives {found}. It must give a tensor of one number, such as "
                "its mean, with no .item()."
            )
        return value.reshape(()).float()


def _build_function(factory: Factory) -> Callable[[Tensor, Tensor], Any]:
    make = load_factory(factory)
    remedy = "It is called with loss.options, and must return a function of (logits, target)."
    with reporting_custom_errors(f"{factory.name} could not make the loss", remedy):
        function: Callable[[Tensor, Tensor], Any] = make(**factory.model_copy(deep=True).options)
    if not callable(function) or isinstance(function, type):
        raise InputError(f"{factory.name} returned {function!r:.60}. {remedy}")
    return function


def custom_objective(
    config: LossConfig,
    activation: Activation,
    labelling: LabelSchema,
    is_planar: bool,
    has_pool: bool,
    on_event: OnEvent,
) -> Objective:
    """Check the config's custom loss in a dry run, and return its description for the plan."""
    code = LossCode(factory=_factory_of(config), is_planar=is_planar)
    spec = Objective(type="own", activation=activation, batch_dice=False, weights=(1,), own=code)
    with seeded(CPU, 0), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        dry_run = _DryRun(spec, labelling, has_pool)
        before = RandomState(CPU)
        gradient = dry_run.gradient(SAMPLES)
        code = code.replace(is_random=before.has_moved(), splits=dry_run.splits(gradient))
        concerns = [*dry_run.concerns(), *_masking_warnings(labelling, has_pool)]
    concerns += [
        f"warns: {warning.message}" for warning in caught if warning.category is UserWarning
    ]
    for concern in dict.fromkeys(concerns):
        on_event(WarningEvent(f"The loss {code.factory.name} {concern}"))
    return spec.replace(own=code)


def with_config_loss(plan: Plan, config: LossConfig, on_event: OnEvent) -> Plan:
    """Return a stored plan with the config's loss factory, so that a stored one is never run."""
    code = plan.loss.own
    if code is None:
        return plan
    factory = _factory_of(config)
    if factory.checksum == code.factory.checksum:
        return plan.replace(loss=plan.loss.replace(own=code.replace(factory=factory)))
    change = f"{factory.file} has changed since this run began"
    on_event(WarningEvent(f"{change}. Training continues with the loss as it is now."))
    activation, has_pool = plan.loss.activation, plan.recipe.self_training is not None
    loss = custom_objective(config, activation, plan.labelling, code.is_planar, has_pool, on_event)
    return plan.replace(loss=loss)


def _factory_of(config: LossConfig) -> Factory:
    return with_checksum(Factory(reference=config.type, options=config.options))


class _DryRun:
    """Checks a custom loss on random samples whose foreground shares differ, as in a real batch."""

    def __init__(self, spec: Objective, labelling: LabelSchema, has_pool: bool) -> None:
        assert spec.own is not None
        classes = len(labelling.classes)
        self.name = spec.own.factory.name
        self.options = spec.own.factory.options
        self.is_softmax = spec.activation == "softmax"
        self.outputs = (BACKGROUND, *labelling.names) if self.is_softmax else labelling.names
        shape = (1 if spec.own.is_planar else SIDE, SIDE, SIDE)
        self.logits = torch.randn(SAMPLES, len(self.outputs), *shape)
        share = torch.linspace(0.1, 0.7, SAMPLES).view(-1, 1, 1, 1, 1)
        numbers = torch.randint(1, classes + 1, (SAMPLES, 1, *shape))
        self.labels = numbers * (torch.rand(numbers.shape) < share)
        if not self.is_softmax:
            self.labels = torch.cat([self.labels == n + 1 for n in range(classes)], 1).long()
        self.loss = CustomLoss(spec, classes)
        self._refuse_not_finite(labelling, has_pool)

    def gradient(
        self, micro_batch: int, labels: Tensor | None = None, known: Tensor | None = None
    ) -> Tensor:
        """Return the gradient with respect to the logits, computed as the engine would."""
        logits = self.logits.clone().requires_grad_()
        labels = self.labels if labels is None else labels
        parts = zip(logits.split(micro_batch), labels.split(micro_batch), strict=True)
        value = self.loss(torch.stack([self.loss.sums(*part, known) for part in parts]).sum(0))
        gradient = None
        if value.requires_grad:
            with reporting_custom_errors(
                f"the loss {self.name} failed in its backward pass", "Fix it."
            ):
                (gradient,) = torch.autograd.grad(value, logits, allow_unused=True)
        if gradient is None or (labels is self.labels and not gradient.any()):
            raise InputError(
                f"the loss {self.name} has no gradient, so nothing would be learned. Compute it "
                "from the logits in torch, with no argmax, threshold, detach or NumPy."
            )
        return gradient if value.isfinite() else gradient * torch.nan

    def splits(self, whole: Tensor) -> bool:
        """Whether splitting the batch into micro-batches reproduces the `whole` gradient."""
        errors = ((self.gradient(size) - whole).norm() / whole.norm() for size in (1, SAMPLES - 1))
        return all(error < TOLERANCE for error in errors)

    def concerns(self) -> Iterator[str]:
        """Yield warnings of likely mistakes. Refuse a loss whose optimum would be a wrong mask."""
        activation = self.loss.spec.activation
        key = f"loss.options.{activation}"
        advice = f"For a MONAI loss, set {key}: true."
        if self.options.get(activation):
            advice = (
                f"{key} is set, so check that every term uses it. MONAI's DiceFocalLoss does not."
            )
        remedy = f"Prediction applies {activation}. {advice}"
        logits, target = self.loss.arguments(self.logits, self.labels, None)
        correct = 2 * target - 1
        with torch.no_grad():
            inputs = (logits, logits + 1, 3 * correct, *(n * CERTAIN * correct for n in (1, 2, 3)))
            values = [float(self.loss.value(scores, target)) for scores in inputs]
        on_noise, shifted, best, *saturated = values
        # Once the probabilities are 0 and 1, a loss of logits is constant or linear in them.
        curvature = saturated[0] - 2 * saturated[1] + saturated[2]
        if not abs(curvature) < TOLERANCE * max(1, abs(on_noise)):
            raise self._refusal(f"takes the logits for probabilities. {remedy}")
        if best >= on_noise:
            raise self._refusal("is no lower for a correct mask than for noise. Check its sign.")
        if not self.is_softmax and abs(on_noise - shifted) < TOLERANCE * abs(on_noise - best):
            raise self._refusal(f"applies softmax. {remedy}")
        if self.is_softmax and abs(on_noise - shifted) > SHIFT_SHARE * abs(on_noise - best):
            yield f"seems to apply sigmoid. {remedy}"
        has_gradient = self.gradient(SAMPLES).transpose(0, 1).flatten(1).any(1).tolist()
        untrained = [
            name
            for name, is_trained in zip(self.outputs, has_gradient, strict=True)
            if not is_trained
        ]
        if untrained == [BACKGROUND]:
            yield f"gives no gradient for {BACKGROUND}, which with softmax is the first channel."
        elif untrained:
            first = BACKGROUND if self.is_softmax else f"a class, not {BACKGROUND}"
            raise self._refusal(
                f"gives no gradient for {join_truncated(untrained)}. With {activation}, the first "
                f"channel is {first}. Fix loss.options, or leave the class out of data.classes."
            )

    def _refusal(self, problem: str) -> InputError:
        return InputError(f"the loss {self.name} {problem}")

    def _refuse_not_finite(self, labelling: LabelSchema, has_pool: bool) -> None:
        """Refuse a loss that is not finite on some kind of batch that training will produce."""
        blank = torch.zeros_like(self.labels)
        batches: dict[str, tuple[Tensor, Tensor | None]] = {"ordinary patches": (self.labels, None)}
        batches["patches with no class in them"] = blank, None
        if labelling.ignore is not None:
            batches["patches that data.ignore covers"] = blank + IGNORED, None
        if labelling.has_unknown_classes(has_pool):
            known = torch.arange(self.loss.classes).expand(SAMPLES, -1) == 0
            batches["patches with unknown classes"] = blank, known
        for kind, (labels, known_classes) in batches.items():
            if not self.gradient(SAMPLES, labels, known_classes).isfinite().all():
                raise InputError(
                    f"the loss {self.name}, or its gradient, is not finite on {kind}. Look for a "
                    "division by zero or a logarithm of it, and add a small constant there."
                )


def _masking_warnings(labelling: LabelSchema, has_pool: bool) -> Iterator[str]:
    if labelling.ignore is not None or has_pool:
        voxels = "uncertain pseudo-labels" if labelling.ignore is None else "an ignore label"
        yield (
            f"cannot leave out {voxels} exactly. It sees those voxels as perfectly predicted "
            "background: they get no gradient, but they count in its means and add boundaries."
        )
    if labelling.has_unknown_classes(has_pool):
        yield (
            "cannot leave unknown classes out exactly. It sees them as absent and predicted "
            "absent: they get no gradient, but they count in its means."
        )
