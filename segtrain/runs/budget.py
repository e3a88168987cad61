"""The training budget, how much of it a run has spent, and the learning rate schedule."""

from typing import Literal, Self

from segtrain.config import TrainConfig
from segtrain.errors import InputError
from segtrain.plan import Frozen, Recipe
from segtrain.units import format_duration

STEPS_PER_EPOCH = 250  # as in nnU-Net
FLAT_SHARE = 0.3  # the share of the budget after which the learning rate starts to decay


class Budget(Frozen):
    """How long to train, in seconds or in steps."""

    unit: Literal["seconds", "steps"]
    amount: float

    @classmethod
    def of(cls, train: TrainConfig) -> Self:
        if train.time is not None:
            return cls(unit="seconds", amount=train.time)
        return cls(unit="steps", amount=train.steps or STEPS_PER_EPOCH * (train.epochs or 0))

    @property
    def seconds(self) -> float | None:
        return self.amount if self.unit == "seconds" else None

    def __str__(self) -> str:
        return format_duration(self.amount) if self.seconds else f"{self.amount:.0f} steps"


class State(Frozen):
    """A run's progress through its budget.

    Raising the budget starts a new *leg*, which has its own warm-up and decay. `leg_step` and
    `leg_seconds` say where the current leg began.
    """

    budget: Budget
    step: int = 0
    seconds: float = 0.0
    skipped_steps: int = 0
    leg_step: int = 0
    leg_seconds: float = 0.0

    @property
    def spent(self) -> float:
        return self.seconds if self.budget.seconds else self.step

    @property
    def _leg_start(self) -> float:
        return self.leg_seconds if self.budget.seconds else self.leg_step

    @property
    def leg_share(self) -> float:
        """The fraction of the budget that belongs to the current leg."""
        return 1 - self._leg_start / self.budget.amount

    @property
    def progress(self) -> float:
        """The fraction of the current leg that is done, from 0 to 1."""
        return min(1.0, (self.spent - self._leg_start) / (self.budget.amount - self._leg_start))

    @property
    def is_finished(self) -> bool:
        return self.spent >= self.budget.amount

    def advanced(self, seconds: float) -> Self:
        return self.replace(step=self.step + 1, seconds=seconds)

    def lr(self, recipe: Recipe) -> float:
        """Return the learning rate: a linear warm-up, a constant part, then a linear decay to 0."""
        warmup = min(1.0, (self.step - self.leg_step + 1) / recipe.warmup_steps)
        return recipe.lr * warmup * min(1.0, (1 - self.progress) / (1 - FLAT_SHARE))

    def with_budget(self, budget: Budget) -> Self:
        """Start a new leg if the budget has grown. Raise if it has shrunk or is already spent."""
        if budget == self.budget:
            return self
        state = self.replace(budget=budget, leg_step=self.step, leg_seconds=self.seconds)
        has_shrunk = budget.unit == self.budget.unit and budget.amount < self.budget.amount
        if state.is_finished or has_shrunk:
            raise InputError(
                f"this run has a budget of {self.budget} and is at step {self.step}, and "
                f"{budget} is less. train.time, train.steps or train.epochs may only grow. "
                "To start again, use --restart."
            )
        return state
