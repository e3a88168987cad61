"""The ways to run a step: `Execution` saves memory, and `StepPath` saves time.

Neither changes the gradient beyond rounding, with one exception: splitting a batch changes it under
BatchNorm and under some custom losses.
"""

import math

from segtrain.config import EngineConfig
from segtrain.device import Precision
from segtrain.errors import InputError
from segtrain.events import OnEvent, WarningEvent
from segtrain.plan import Frozen, Plan


class Execution(Frozen):
    """The settings that save memory in a step."""

    precision: Precision
    micro_batch: int
    checkpoint_activations: bool = False
    offload_activations: bool = False

    def warn_if_split(self, plan: Plan, ranks: int, on_event: OnEvent) -> None:
        is_split = ranks > 1 or self.micro_batch < plan.recipe.batch_size
        if is_split and plan.network.norm == "batch":
            problem = "BatchNorm sees only part of the batch at a time, which changes the gradient."
            remedy = (
                "an instance or group norm" if plan.network.external else "model.norm: instance"
            )
            on_event(WarningEvent(f"{problem} With {remedy}, splitting changes nothing."))
        custom_loss = plan.loss.own
        if is_split and custom_loss and not custom_loss.splits:
            on_event(
                WarningEvent(
                    f"The loss {custom_loss.factory.name} cannot be split exactly into "
                    "micro-batches or among ranks. It is averaged over the parts of each batch, "
                    "which changes the gradient. A mean over samples would split exactly."
                )
            )

    def __str__(self) -> str:
        parts = [self.precision, f"{self.micro_batch} at a time"]
        if self.checkpoint_activations:
            parts.append("activation checkpointing")
        if self.offload_activations:
            parts.append("activations offloaded to the host")
        return ", ".join(parts)


def allowed_executions(
    plan: Plan, engine: EngineConfig, precision: Precision, can_offload: bool, ranks: int = 1
) -> list[Execution]:
    """List the executions that the config allows, from the fastest to the smallest in memory."""
    whole = math.ceil(plan.recipe.batch_size / ranks)
    sizes = [whole]
    while sizes[-1] > 1:
        sizes.append(math.ceil(sizes[-1] / 2))
    if engine.micro_batch != "auto":
        sizes = [min(whole, engine.micro_batch)]

    # Pairs of (checkpoint, offload). Offloading alone uses less device memory than both together,
    # since recomputed activations stay on the device.
    savings = [(False, False), (True, False)]
    if plan.network.external and not plan.network.external.can_checkpoint:
        savings.pop()
        if engine.checkpoint_activations is True:
            raise InputError(
                f"{plan.network.name} cannot be checkpointed: when a stage is run twice, it fails "
                "or gives a different gradient. Look for an input that is changed in place, or "
                "leave engine.checkpoint_activations out."
            )
    if can_offload:
        savings.append((False, True))
    if engine.checkpoint_activations != "auto":
        savings = [(engine.checkpoint_activations, offload) for _, offload in savings]
    if engine.offload_activations != "auto":
        savings = [(checkpoint, engine.offload_activations) for checkpoint, _ in savings]
    if plan.network.norm == "batch" or (plan.loss.own and not plan.loss.own.splits):
        # Splitting the batch changes the gradient, so it is the last resort.
        options = [(sizes[0], saving) for saving in savings] + [
            (size, savings[-1]) for size in sizes
        ]
    else:
        options = [(size, savings[0]) for size in sizes] + [
            (sizes[-1], saving) for saving in savings
        ]
    return [
        Execution(
            precision=precision,
            micro_batch=size,
            checkpoint_activations=checkpoint,
            offload_activations=offload,
        )
        for size, (checkpoint, offload) in dict.fromkeys(options)
    ]


class StepPath(Frozen):
    """The optimisations that save time in a step. Each one that is switched on is a `part`."""

    fused: bool = False  # channels-last, with each instance norm and its activation in one kernel
    captured: bool = False  # the whole step is launched as one graph
    compiled: bool = False  # the network and the loss go through torch.compile

    @property
    def parts(self) -> list[str]:
        return [name for name, is_on in self if is_on]

    @property
    def name(self) -> str:
        """A path is named after its last part."""
        return self.parts[-1] if self.parts else "plain"

    def simpler(self) -> "StepPath":
        """Return this path without its last part."""
        return self.replace(**{self.name: False})

    def __str__(self) -> str:
        return " + ".join(self.parts) or "plain"


PLAIN = StepPath()
