"""Takes steps through the engine, and answers each way in which one can go wrong.

An accelerator's result is read a step late, so that it always has work queued. The step after a
bad one changes nothing, and is launched again. So a run learns the same however late it reads.
"""

import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from segtrain.device import first_line, safer_precision
from segtrain.errors import SegtrainError, join_truncated
from segtrain.events import Note, OnEvent, WarningEvent
from segtrain.planning.memory import does_not_fit
from segtrain.step.batches import Batch, Batches
from segtrain.step.distributed import retry_kind
from segtrain.step.engine import Engine, StepResult
from segtrain.step.execution import PLAIN, Execution

T = TypeVar("T")
MOST_BAD_STEPS_IN_A_ROW = 5
VANISHED_FOR_STEPS = 10


@dataclass
class _Pending:
    step: int
    lr: float
    read: Callable[[], StepResult] | None = None  # once it is launched


class Recovery:
    """Launches steps, and redoes those that run out of memory or are not finite."""

    def __init__(
        self, engine: Engine, batches: Batches, fallbacks: list[Execution], on_event: OnEvent
    ) -> None:
        self.engine, self.batches = engine, batches
        self._fallbacks = list(fallbacks)
        self._on_event = on_event
        self._pending: deque[_Pending] = deque()
        self._bad_steps = 0
        self._vanished_for: Counter[str] = Counter()
        self._has_said_vanished = False

    def step(self, step: int, lr: float) -> dict[int, StepResult]:
        """Launch a step. Gives the results that are now known, by step."""
        self._pending.append(_Pending(step, lr))
        return self._read_results(leaving=0 if self.engine.device.is_cpu else 1)

    def finish(self) -> dict[int, StepResult]:
        """Wait for every step that has been launched."""
        return self._read_results(leaving=0)

    def drop_unlaunched(self) -> list[int]:
        """After a failure to launch: forget the steps that were asked for and not taken."""
        steps = [pending.step for pending in self._pending if pending.read is None]
        self._pending = deque(pending for pending in self._pending if pending.read)
        return steps

    def batch(self, step: int) -> Batch:
        engine = self.engine
        return engine.ranks.together(lambda: self.batches.at(step, engine.execution.micro_batch))

    def _read_results(self, leaving: int) -> dict[int, StepResult]:
        """A bad step is redone in a safer precision for as long as that can help."""
        results: dict[int, StepResult] = {}
        while True:
            for pending in self._pending:
                pending.read = pending.read or self.retrying(partial(self._launch, pending))
            if len(self._pending) <= leaving:
                return results
            oldest = self._pending[0]
            assert oldest.read is not None
            result = oldest.read()
            if result.is_sound:
                self._bad_steps = 0
                self._watch_gradients(result)
            else:
                self.engine.carry_on()
                for pending in self._pending:
                    pending.read = None
                if self._recover(oldest.step, result):
                    continue
            results[self._pending.popleft().step] = result

    def _launch(self, pending: _Pending) -> Callable[[], StepResult]:
        return self.engine.launch(self.batch(pending.step), pending.lr, pending.step)

    def retrying(self, work: Callable[[], T]) -> T:
        """Do `work`, in less memory or by a simpler path if it must."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if (kind := retry_kind(error)) is None:
                    raise
                self.engine.ranks.require_all_know(error)
                cause = first_line(error)
            # Not in a handler: the error's traceback keeps the activations alive.
            if kind == "path":
                self._simplify(cause)
            else:
                self._step_down(cause)

    def _simplify(self, cause: str) -> None:
        engine, failed = self.engine, self.engine.path
        if failed == PLAIN:
            raise SegtrainError(f"a plain step failed: {cause}")
        engine.use(engine.execution, failed.simpler())
        self._on_event(Note(f"A {failed.name} step failed: {cause} Going on: {engine.path}."))

    def _step_down(self, cause: str) -> None:
        """Give up what costs the least speed first."""
        engine, execution = self.engine, self.engine.execution
        if any(engine.ranks.gather(self.batches.leave_device())):
            engine.free_graph()
            change = "patches from the host"
        elif engine.path.captured:
            engine.use(execution, engine.path.replace(captured=False))
            change = "no graph"
        elif self._fallbacks:
            engine.use(self._fallbacks.pop(0).replace(precision=execution.precision), engine.path)
            change = str(engine.execution)
        else:
            advice = does_not_fit(engine.plan, execution, engine.device)
            raise SegtrainError(
                f"out of memory. The last checkpoint is intact. {advice}\nTorch says: {cause}"
            )
        self._on_event(WarningEvent(f"Out of memory. Redoing the step, and going on: {change}."))
        if engine.execution != execution:
            engine.execution.warn_if_split(engine.plan, engine.ranks.count, self._on_event)

    def _recover(self, step: int, result: StepResult) -> bool:
        """Say what went wrong. True if the step is worth redoing."""
        engine, device = self.engine, self.engine.device
        layer, cases = self._diagnose(step)
        what = f"the output of {layer}" if layer else "the loss"
        what = "the gradient" if math.isfinite(result.loss) else what
        precision = engine.execution.precision
        found = (
            f"At step {step + 1} in {precision}, "
            f"{what} is not finite (cases: {join_truncated(cases)})."
        )
        if safer := safer_precision(precision, device.kind, device.has_bf16):
            engine.use(engine.execution.replace(precision=safer), engine.path)
            self._on_event(WarningEvent(f"{found} The weights are clean. Going on in {safer}."))
            return True
        self._bad_steps += 1
        if self._bad_steps >= MOST_BAD_STEPS_IN_A_ROW:
            raise SegtrainError(
                f"training cannot recover: {self._bad_steps} steps in a row failed. {found} The "
                "last good checkpoint is intact. Lower train.lr, and start again with --restart."
            )
        self._on_event(WarningEvent(f"{found} The step is skipped."))
        return False

    def _diagnose(self, step: int) -> tuple[str | None, list[str]]:
        """The first layer whose output is not finite, and the step's cases."""
        ranks = self.engine.ranks

        def replay() -> tuple[str | None, tuple[str, ...]]:
            batch = self.batch(step)
            return ranks.together(lambda: self._first_bad_layer(batch, step)), batch.cases

        self.engine.free_graph()
        layers, cases = zip(*ranks.gather(self.retrying(replay)), strict=True)
        return next(filter(None, layers), None), sorted({case for own in cases for case in own})

    def _first_bad_layer(self, batch: Batch, step: int) -> str | None:
        """Replay the forward pass, which the same batch and weights make the same."""
        engine = self.engine
        names = {module: name for name, module in engine.network.named_modules()}
        bad: list[str] = []

        def check(module: nn.Module, _: object, output: object) -> None:
            tensors = (leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor))
            if not bad and not all(tensor.isfinite().all() for tensor in tensors):
                bad.append(names[module])

        hooks = [module.register_forward_hook(check) for module in names]
        try:
            with torch.no_grad(), engine.restoring_statistics():
                for number, part in enumerate(batch.split(engine.execution.micro_batch)):
                    autocast = engine.device.autocast(engine.execution.precision)
                    with autocast, engine.drawing(step, number):
                        engine.network(part.images)
        finally:
            for hook in hooks:
                hook.remove()
        return bad[0] if bad else None

    def _watch_gradients(self, result: StepResult) -> None:
        if not result.applied or self._has_said_vanished:
            return
        self._vanished_for = Counter({n: self._vanished_for[n] + 1 for n in result.vanished})
        if layers := [n for n, steps in self._vanished_for.items() if steps >= VANISHED_FOR_STEPS]:
            self._has_said_vanished = True
            self._on_event(
                WarningEvent(
                    f"These layers have had no gradient for {VANISHED_FOR_STEPS} steps, and are "
                    f"not learning: {join_truncated(layers, 5)}. "
                    "Check the images and masks with `segtrain "
                    "check`, then try a lower train.lr or engine.precision=fp32."
                )
            )
