"""How a step is carried out. It changes the memory and the time, never the gradient."""

import math

from segtrain.config import EngineConfig
from segtrain.device import Precision
from segtrain.plan import Frozen, Plan

SPLIT_STATISTICS = (
    "BatchNorm sees only part of the batch at a time, which changes the gradient a little. "
    "With model.norm: instance, splitting changes nothing."
)


class Execution(Frozen):
    precision: Precision
    micro_batch: int
    checkpoint_activations: bool = False
    offload_activations: bool = False

    def splits_statistics(self, plan: Plan, ranks: int) -> bool:
        is_split = ranks > 1 or self.micro_batch < plan.recipe.batch_size
        return plan.network.norm == "batch" and is_split

    def __str__(self) -> str:
        parts = [self.precision, f"{self.micro_batch} at a time"]
        parts += ["activation checkpointing"] * self.checkpoint_activations
        parts += ["activations offloaded to the host"] * self.offload_activations
        return ", ".join(parts)


def ladder(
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
    savings = [(False, False), (True, False), *[(False, True)] * can_offload]
    pinned = (engine.checkpoint_activations, engine.offload_activations)
    savings = [
        (
            checkpoint if pinned[0] == "auto" else pinned[0],
            offload if pinned[1] == "auto" else pinned[1],
        )
        for checkpoint, offload in savings
    ]
    if plan.network.norm == "batch":
        # Splitting the batch changes BatchNorm's statistics, so it is the last resort.
        rungs = [(sizes[0], s) for s in savings] + [(size, savings[-1]) for size in sizes]
    else:
        rungs = [(size, savings[0]) for size in sizes] + [(sizes[-1], s) for s in savings]
    return [
        Execution(
            precision=precision,
            micro_batch=size,
            checkpoint_activations=checkpoint,
            offload_activations=offload,
        )
        for size, (checkpoint, offload) in dict.fromkeys(rungs)
    ]
