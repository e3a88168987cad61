"""The optimisers (Muon, AdamW, Adam and SGD) and the fp16 loss scale, with no host syncs.

Torch's optimisers make the host decide whether to skip a step, and its Muon takes only matrices and
iterates in bf16. Here a tensor on the device switches the update off. The gradient and each moment
are one flat tensor in the weights' memory order, so most of an update is a few kernels.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from segtrain.plan import Recipe

MOMENTUM = 0.9
SQUARES_MOMENTUM = 0.99
ADAM_EPSILON = 1e-8
NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)

OptimizerState = dict[int, dict[str, Tensor]]  # by weight, with torch's key names

INITIAL_SCALE = 2.0**16
# Without a minimum, failed steps would take the scale to 0, and the next good step would write NaN.
MIN_LOSS_SCALE = 1.0
GROWTH_INTERVAL = 2000


class Optimizer:
    """Updates the weights, and owns their gradient: each `grad` is a view of `gradient`.

    Muon orthogonalises the momentum of the `hidden` filters, and uses AdamW for the other weights.
    One-dimensional weights do not decay.
    """

    def __init__(self, recipe: Recipe, weights: Sequence[Tensor], hidden: Sequence[Tensor]) -> None:
        self._kind = recipe.optimizer
        self._decay = recipe.weight_decay
        others = [weight for weight in weights if not any(weight is other for other in hidden)]
        self._decaying = [*hidden, *(weight for weight in others if weight.ndim > 1)]
        self._weights = [*self._decaying, *(weight for weight in others if weight.ndim <= 1)]
        self._starts = [0, *itertools.accumulate(weight.numel() for weight in self._weights)]
        # The weights before this one have no second moment.
        self._first_adam = {"muon": len(hidden), "sgd": len(self._weights)}.get(self._kind, 0)

        self.gradient = self._weights[0].new_zeros(self._starts[-1])
        self._momentum = torch.zeros_like(self.gradient)
        self._squares = torch.zeros_like(self.gradient[self._starts[self._first_adam] :])
        self._updates = self.gradient.new_zeros((), dtype=torch.int64)
        for weight, gradient in zip(self._weights, self._by_weight(self.gradient), strict=True):
            weight.grad = gradient

    @torch.no_grad()
    def step(self, lr: Tensor, gradient_factor: Tensor, is_applied: Tensor) -> None:
        """Update with `gradient * gradient_factor`. If `is_applied` is false, nothing changes.

        All memory is allocated before any change, so a step that runs out of memory can be retried.
        """
        on = is_applied.float()
        shrinkage = 1 - lr * on * self._decay
        lr = lr * on
        gradient = (self.gradient * gradient_factor).nan_to_num_(0, 0, 0)
        directions = self._by_weight(gradient)  # The gradient becomes the update, in place.
        is_decay_in_gradient = self._kind in ("sgd", "adam")
        if is_decay_in_gradient:
            torch._foreach_add_(
                directions[: len(self._decaying)], self._decaying, alpha=self._decay
            )

        split = self._starts[self._first_adam]
        orthogonal = []
        if self._kind == "sgd":
            momentum = torch.where(is_applied, gradient + MOMENTUM * self._momentum, self._momentum)
            squares = self._squares
            gradient.add_(momentum, alpha=MOMENTUM)
        else:
            momentum = self._momentum.lerp(gradient, (1 - MOMENTUM) * on)
            squares = self._squares.lerp(gradient[split:].square_(), (1 - SQUARES_MOMENTUM) * on)
            self._adam_direction(momentum[split:], squares, out=gradient[split:])
            gradient[:split].lerp_(momentum[:split], MOMENTUM)
            orthogonal = _orthogonal_updates(directions[: self._first_adam], lr)
        gradient[self._starts[len(orthogonal)] :].mul_(lr)

        if not is_decay_in_gradient:
            torch._foreach_mul_(self._decaying, shrinkage)
        for weight, (factor, direction) in zip(self._weights, orthogonal, strict=False):
            # This scale matches the size of AdamW's updates, so one learning rate serves both.
            _as_matrix(weight).addmm_(factor, direction, alpha=-0.2 * direction.shape[1] ** 0.5)
        torch._foreach_sub_(self._weights[len(orthogonal) :], directions[len(orthogonal) :])
        self._momentum.copy_(momentum)
        self._squares.copy_(squares)
        self._updates += is_applied

    def _adam_direction(self, momentum: Tensor, squares: Tensor, out: Tensor) -> None:
        count = self._updates + 1
        torch.div(squares, 1 - SQUARES_MOMENTUM**count, out=out).sqrt_().add_(ADAM_EPSILON)
        torch.div(momentum, out, out=out).div_(1 - MOMENTUM**count)

    def state_dict(self) -> OptimizerState:
        """Return copies on the host, which can be loaded into any layout on any device."""
        counted = {} if self._kind == "sgd" else {"step": self._updates.cpu().float()}
        return {
            number: counted
            | {name: moment.to("cpu", copy=True) for name, moment in moments.items()}
            for number, moments in enumerate(self._moments())
        }

    def load_state_dict(self, state: OptimizerState) -> None:
        moments = self._moments()
        for number, saved in state.items():
            for name, moment in moments[number].items():
                moment.copy_(saved[name])
        # SGD and Muon's filters store no step count.
        counts = (int(saved.get("step", 0)) for saved in state.values())
        self._updates.fill_(max(counts, default=0))

    def _moments(self) -> list[dict[str, Tensor]]:
        name = "momentum_buffer" if self._kind == "sgd" else "momentum"
        momenta, first = self._by_weight(self._momentum), self._first_adam
        adams = zip(momenta[first:], self._by_weight(self._squares, first), strict=True)
        return [{name: momentum} for momentum in momenta[:first]] + [
            {"exp_avg": momentum, "exp_avg_sq": squares} for momentum, squares in adams
        ]

    def _by_weight(self, flat: Tensor, first: int = 0) -> list[Tensor]:
        """Return a view of `flat` for each weight from `first` on, with that weight's strides."""
        return [
            flat.as_strided(weight.shape, weight.stride(), start - self._starts[first])
            for weight, start in zip(self._weights[first:], self._starts[first:], strict=False)
        ]


def _orthogonal_updates(directions: list[Tensor], lr: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return each filter's update as two factors. Matrices of equal height are batched."""
    if not directions:
        return []
    torch._foreach_div_(directions, torch._foreach_add(torch._foreach_norm(directions), 1e-12))
    matrices = [_as_matrix(direction) for direction in directions]
    by_height = defaultdict(list)
    for matrix in matrices:
        by_height[len(matrix)].append(matrix)
    factors = {height: iter(lr * _orthogonalisers(group)) for height, group in by_height.items()}
    return [(next(factors[len(matrix)]), matrix) for matrix in matrices]


def _as_matrix(filters: Tensor) -> Tensor:
    """View filters as a matrix with no more rows than columns, keeping their memory order."""
    matrix = (filters if filters.is_contiguous() else filters.movedim(1, -1)).view(len(filters), -1)
    return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix


def _orthogonalisers(matrices: Sequence[Tensor]) -> Tensor:
    """Return the factor that brings each matrix's singular values near 1. Norms must be <= 1.

    A filter has far more columns than rows, so Newton-Schulz runs on the small Gram matrices.
    """
    a, b, c = NEWTON_SCHULZ
    gram = torch.stack([matrix @ matrix.T for matrix in matrices])
    product = identity = torch.eye(gram.shape[1], device=gram.device)
    constant = a * identity
    for _ in range(NEWTON_SCHULZ_STEPS):
        factor = constant.add(gram, alpha=b).baddbmm_(gram, gram, alpha=c)
        product = factor @ product
        gram = factor @ gram @ factor
    return product


class LossScale:
    """GradScaler's rule, decided on the device and with a minimum. If disabled, the scale is 1.

    The scale halves after an overflow, and doubles after `GROWTH_INTERVAL` steps without one.
    """

    def __init__(self, device: torch.device, enabled: bool) -> None:
        self.enabled = enabled
        self.value = torch.full((), INITIAL_SCALE if enabled else 1.0, device=device)
        self._good_steps = torch.zeros((), dtype=torch.int64, device=device)

    def update(self, is_applied: Tensor, has_overflowed: Tensor) -> None:
        """Record a step. At most one flag is true, and a step with neither is not counted."""
        if self.enabled:
            self._good_steps += is_applied
            grows = self._good_steps >= GROWTH_INTERVAL
            self.value *= torch.where(has_overflowed, 0.5, torch.where(grows, 2.0, 1.0))
            self._good_steps.masked_fill_(grows | has_overflowed, 0)

    def state_dict(self) -> dict[str, Any]:
        """Return the state in GradScaler's format, which checkpoints use."""
        if not self.enabled:
            return {}
        return {
            "scale": float(self.value),
            "growth_factor": 2.0,
            "backoff_factor": 0.5,
            "growth_interval": GROWTH_INTERVAL,
            "_growth_tracker": int(self._good_steps),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.enabled and state:
            self.value.fill_(state["scale"])
            self._good_steps.fill_(state["_growth_tracker"])
