"""How a step is carried out. It changes the memory and the time, never the gradient."""

import math

from segtrain.config import EngineConfig
from segtrain.device import Precision
from segtrain.errors import InputError
from segtrain.events import OnEvent, WarningEvent
from segtrain.plan import Frozen, Plan


class Execution(Frozen):
    """What a step does to save memory."""

    precision: Precision
    micro_batch: int
    checkpoint_activations: bool = False
    offload_activations: bool = False

    def warn_if_split(self, plan: Plan, ranks: int, on_event: OnEvent) -> None:
        is_split = ranks > 1 or self.micro_batch < plan.recipe.batch_size
        if is_split and plan.network.norm == "batch":
            found = "BatchNorm sees only part of the batch at a time, which changes the gradient."
            remedy = (
                "an instance or group norm" if plan.network.external else "model.norm: instance"
            )
            on_event(WarningEvent(f"{found} With {remedy}, splitting changes nothing."))
        if is_split and (own := plan.loss.own) and not own.splits:
            on_event(
                WarningEvent(
                    f"The loss {own.factory.name} cannot be split exactly into micro-batches or "
                    "among ranks. It is averaged over the parts of each batch, which changes the "
                    "gradient. A loss that is a mean over samples splits exactly."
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
    """The executions that the config allows, from the fastest to the smallest."""
    whole = math.ceil(plan.recipe.batch_size / ranks)
    sizes = [whole]
    while sizes[-1] > 1:
        sizes.append(math.ceil(sizes[-1] / 2))
    if engine.micro_batch != "auto":
        sizes = [min(whole, engine.micro_batch)]

    # Offloading leaves less on the device alone than with checkpointing, whose recomputed
    # activations stay there.
    savings = [(False, False), (True, False)]
    if plan.network.external and not plan.network.external.can_checkpoint:
        savings.pop()
        if engine.checkpoint_activations is True:
            raise InputError(
                f"{plan.network.name} cannot be checkpointed: run twice, a part of it fails or "
                "gives another gradient. Look for an input that is changed in place, or leave "
                "engine.checkpoint_activations out."
            )
    if can_offload:
        savings.append((False, True))
    if engine.checkpoint_activations != "auto":
        savings = [(engine.checkpoint_activations, offload) for _, offload in savings]
    if engine.offload_activations != "auto":
        savings = [(checkpoint, engine.offload_activations) for checkpoint, _ in savings]
    if plan.network.norm == "batch" or (plan.loss.own and not plan.loss.own.splits):
        # Splitting the batch changes the gradient, so it is the last resort.
        options = [(sizes[0], s) for s in savings] + [(size, savings[-1]) for size in sizes]
    else:
        options = [(size, savings[0]) for size in sizes] + [(sizes[-1], s) for s in savings]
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
    """What a step does to save time."""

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
        """This path without its last part."""
        return self.replace(**{self.name: False})

    def __str__(self) -> str:
        return " + ".join(self.parts) or "plain"


PLAIN = StepPath()
