"""A loss that the user's factory makes, fitted to the engine's sums."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from segtrain.errors import InputError
from segtrain.model.factories import blaming, load_factory
from segtrain.model.losses import IGNORED, Loss, SummedLoss, merged_background
from segtrain.plan import Factory, Objective

CERTAIN = 30.0  # a logit whose probability is 1, as far as fp32 can tell


def build_loss(spec: Objective, classes: int) -> SummedLoss:
    """With a loss of the user's own, this runs their code."""
    return OwnLoss(spec, classes) if spec.own else Loss(spec, classes)


class OwnLoss(SummedLoss):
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
        with blaming(what, "Restore it, or start again with --restart."):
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
        with blaming(f"the loss {name} failed", remedy):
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
    with blaming(f"{factory.name} could not make the loss", remedy):
        function: Callable[[Tensor, Tensor], Any] = make(**factory.model_copy(deep=True).options)
    if not callable(function) or isinstance(function, type):
        raise InputError(f"{factory.name} returned {function!r:.60}. {remedy}")
    return function
