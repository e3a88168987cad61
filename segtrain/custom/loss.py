"""A loss that the user's factory makes, fitted to the engine's sums.

Tries a loss of the user's own on a small batch, to refuse it or to say what it cannot do.
"""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from segtrain.config import LossConfig
from segtrain.custom.loading import file_checksum, load_factory, reporting_custom_errors
from segtrain.device.randomness import RandomState, seeded
from segtrain.errors import InputError, join_truncated
from segtrain.events import OnEvent, WarningEvent
from segtrain.model.losses import IGNORED, Loss, SummedLoss, merged_background
from segtrain.plan import Activation, Factory, LabelSchema, LossCode, Objective, Plan

CERTAIN = 30.0  # a logit whose probability is 1, as far as fp32 can tell

SAMPLES, SIDE = 4, 16
TOLERANCE = 1e-4
SHIFT_SHARE = 0.01  # of the loss's range. Softmax ignores what is added to every logit.
BACKGROUND = "the background"
CPU = torch.device("cpu")


def build_loss(spec: Objective, classes: int) -> SummedLoss:
    """With a loss of the user's own, this runs their code."""
    return CustomLoss(spec, classes) if spec.own else Loss(spec, classes)


class CustomLoss(SummedLoss):
    """The mean of the function's values on a batch's parts, each weighed by its samples."""

    def __init__(self, spec: Objective, classes: int) -> None:
        super().__init__(spec, classes)
        assert spec.own is not None
        self._own = spec.own
        self.function = _made_by(spec.own.factory)  # If it is a module, its weights are learned.

    def sums(self, logits: Tensor, labels: Tensor, known: Tensor | None = None) -> Tensor:
        total = self.value(*self.arguments(logits, labels, known)) * len(logits)
        return torch.stack([total, torch.full_like(total, len(logits))])

    def label_sums(self, labels: Tensor, known: Tensor | None = None) -> Tensor:
        return torch.full((2,), float(len(labels)), device=labels.device)

    def forward(self, totals: Tensor) -> Tensor:
        return totals[0] / totals[1]

    def load_state_dict(self, *arguments: Any, **options: Any) -> Any:
        what = f"the loss {self._own.factory.name} has other weights than it was saved with"
        with reporting_custom_errors(what, "Restore it, or start again with --restart."):
            return super().load_state_dict(*arguments, **options)

    def arguments(
        self, logits: Tensor, labels: Tensor, known: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The fp32 logits and the one-hot target, with no slice axis in 2.5D.

        The function cannot be told to leave anything out. So it is shown what is ignored or unknown
        as absent and as predicted so with certainty, which leaves the network no gradient there.
        """
        shape = (*logits.shape[:2], *logits.shape[3:]) if self._own.is_planar else logits.shape
        logits = logits.flatten(2).to(torch.float32, memory_format=torch.contiguous_format)
        labels = labels.flatten(2)
        target, is_ignored = self.truth(labels), labels[:, :1] == IGNORED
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
        name = self._own.factory.name
        remedy = f"It is called with logits and a one-hot target, both {list(logits.shape)}."
        if self._own.factory.options.get("to_onehot_y"):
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


def _made_by(factory: Factory) -> Callable[[Tensor, Tensor], Any]:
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
    log: OnEvent,
) -> Objective:
    """The loss that the config names, with what a trial showed of it."""
    own = LossCode(factory=_named_by(config), is_planar=is_planar)
    spec = Objective(type="own", activation=activation, batch_dice=False, weights=(1,), own=own)
    with seeded(CPU, 0), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        trial = _Trial(spec, labelling)
        before = RandomState(CPU)
        gradient = trial.gradient(SAMPLES)
        own = own.replace(is_random=before.has_moved(), splits=trial.splits(gradient))
        doubts = [*trial.doubts(), *_what_is_hidden(labelling)]
    doubts += [f"warns: {each.message}" for each in caught if each.category is UserWarning]
    for doubt in dict.fromkeys(doubts):
        log(WarningEvent(f"The loss {own.factory.name} {doubt}"))
    return spec.replace(own=own)


def with_configs_loss(plan: Plan, config: LossConfig, on_event: OnEvent) -> Plan:
    """A stored plan, with its loss made by what the config names. A plan alone runs no code."""
    if (own := plan.loss.own) is None:
        return plan
    factory = _named_by(config)
    if factory.checksum == own.factory.checksum:
        return plan.replace(loss=plan.loss.replace(own=own.replace(factory=factory)))
    found = f"{factory.file} has changed since this run began"
    on_event(WarningEvent(f"{found}. Training goes on with the loss as it is now."))
    tried = custom_objective(config, plan.loss.activation, plan.labelling, own.is_planar, on_event)
    return plan.replace(loss=tried)


def _named_by(config: LossConfig) -> Factory:
    factory = Factory(reference=config.type, options=config.options)
    return factory.replace(checksum=file_checksum(factory))


class _Trial:
    """Samples that differ in how much of them is foreground, as a real batch's do."""

    def __init__(self, spec: Objective, labelling: LabelSchema) -> None:
        assert spec.own is not None
        classes, self.name = len(labelling.classes), spec.own.factory.name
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
        self._refuse_not_finite(labelling)

    def gradient(
        self, micro_batch: int, labels: Tensor | None = None, known: Tensor | None = None
    ) -> Tensor:
        """By the logits, as the engine would find it."""
        logits, labels = (
            self.logits.clone().requires_grad_(),
            self.labels if labels is None else labels,
        )
        parts = zip(logits.split(micro_batch), labels.split(micro_batch), strict=True)
        value = self.loss(torch.stack([self.loss.sums(*part, known) for part in parts]).sum(0))
        gradient = None
        if value.requires_grad:
            with reporting_custom_errors(
                f"the loss {self.name} failed in its backward pass", "Mend it."
            ):
                (gradient,) = torch.autograd.grad(value, logits, allow_unused=True)
        if gradient is None or (labels is self.labels and not gradient.any()):
            raise InputError(
                f"the loss {self.name} has no gradient, so nothing would be learned. Compute it "
                "from the logits in torch, with no argmax, threshold, detach or NumPy."
            )
        return gradient if value.isfinite() else gradient * torch.nan

    def splits(self, whole: Tensor) -> bool:
        errors = ((self.gradient(size) - whole).norm() / whole.norm() for size in (1, SAMPLES - 1))
        return all(error < TOLERANCE for error in errors)

    def doubts(self) -> Iterator[str]:
        """What may be unmeant. A loss whose best logits would give a wrong mask is refused."""
        activation = self.loss.spec.activation
        key = f"loss.options.{activation}"
        remedy = f"Prediction applies {activation}. " + (
            f"{key} is set, so see whether each term heeds it. MONAI's DiceFocalLoss does not."
            if self.options.get(activation)
            else f"For MONAI's, set {key}: true."
        )
        logits, target = self.loss.arguments(self.logits, self.labels, None)
        right = 2 * target - 1
        with torch.no_grad():
            given = (logits, logits + 1, 3 * right, *(n * CERTAIN * right for n in (1, 2, 3)))
            usual, shifted, best, *sure = (float(self.loss.value(each, target)) for each in given)
        # With probabilities of 0 and 1, larger logits change it in a straight line, if at all.
        if not abs(sure[0] - 2 * sure[1] + sure[2]) < TOLERANCE * max(1, abs(usual)):
            raise self._refusal(f"takes the logits for probabilities. {remedy}")
        if best >= usual:
            raise self._refusal("is no lower for a right mask than for noise. Check its sign.")
        if not self.is_softmax and abs(usual - shifted) < TOLERANCE * abs(usual - best):
            raise self._refusal(f"applies softmax. {remedy}")
        if self.is_softmax and abs(usual - shifted) > SHIFT_SHARE * abs(usual - best):
            yield f"seems to apply sigmoid. {remedy}"
        moved = self.gradient(SAMPLES).transpose(0, 1).flatten(1).any(1).tolist()
        idle = [name for name, moves in zip(self.outputs, moved, strict=True) if not moves]
        if idle == [BACKGROUND]:
            yield f"teaches nothing of {BACKGROUND}, which with softmax is the first channel."
        elif idle:
            first = BACKGROUND if self.is_softmax else f"a class, not {BACKGROUND}"
            raise self._refusal(
                f"teaches nothing of {join_truncated(idle)}. With {activation}, the first channel "
                f"is {first}. Mend loss.options, or leave the class out of data.classes."
            )

    def _refusal(self, found: str) -> InputError:
        return InputError(f"the loss {self.name} {found}")

    def _refuse_not_finite(self, labelling: LabelSchema) -> None:
        """On each kind of batch that training will bring."""
        blank = torch.zeros_like(self.labels)
        batches: dict[str, tuple[Tensor, Tensor | None]] = {"ordinary patches": (self.labels, None)}
        batches["patches with no class in them"] = blank, None
        if labelling.ignore is not None:
            batches["patches that data.ignore covers"] = blank + IGNORED, None
        if labelling.missing == "unknown":
            known = torch.arange(self.loss.classes).expand(SAMPLES, -1) == 0
            batches["patches with unknown classes"] = blank, known
        for kind, (labels, drawn) in batches.items():
            if not self.gradient(SAMPLES, labels, drawn).isfinite().all():
                raise InputError(
                    f"the loss {self.name}, or its gradient, is not finite on {kind}. Look for a "
                    "division by zero or a logarithm of it, and add a small constant there."
                )


def _what_is_hidden(labelling: LabelSchema) -> Iterator[str]:
    if labelling.ignore is not None:
        yield (
            "cannot honour an ignore label exactly. It is shown those voxels as background that is "
            "predicted perfectly: they get no gradient, but count in its means and have edges."
        )
    if labelling.missing == "unknown":
        yield (
            "cannot leave unknown classes out exactly. It is shown them as absent and predicted "
            "so: they teach nothing, but count in its means."
        )
