"""Takes steps through the engine, and answers each way in which one can go wrong."""

import math
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from segtrain.device import safer_precision
from segtrain.errors import SegtrainError, some
from segtrain.events import Alarm, Note, OnEvent
from segtrain.training.engine import Engine, StepResult
from segtrain.training.execution import SPLIT_STATISTICS, Execution
from segtrain.training.footprint import does_not_fit
from segtrain.training.ranks import Setback
from segtrain.training.sampling import Batch

T = TypeVar("T")
MOST_BAD_STEPS_IN_A_ROW = 5
VANISHED_FOR_STEPS = 10


class Guard:
    def __init__(self, engine: Engine, lower_rungs: list[Execution], on_event: OnEvent) -> None:
        self._engine = engine
        self._lower_rungs = list(lower_rungs)
        self._on_event = on_event
        self._bad_steps = 0
        self._vanished_for: Counter[str] = Counter()
        self._has_said_vanished = False

    def step(self, step: int, batch: Batch, lr: float) -> StepResult:
        """One step, redone in less memory or in a safer precision for as long as that can help."""
        while True:
            result = self.within_memory(lambda: self._engine.step(batch, lr))
            if result.is_sound:
                self._bad_steps = 0
                self._watch_gradients(result)
                return result
            if not self._recover(step, batch, result):
                return result

    def within_memory(self, work: Callable[[], T]) -> T:
        """Do `work`, in less memory or without the compiler if it must."""
        while True:
            try:
                return work()
            except Setback as shared:
                kind, cause = shared.kind, shared.cause
            except (RuntimeError, MemoryError) as error:
                if (own := Setback.of(error)) is None:
                    raise
                kind, cause = own.kind, own.cause
                if self._engine.ranks.count > 1:
                    # The others have gone on to a later meeting. A retry would hang them all.
                    raise SegtrainError(
                        f"rank {self._engine.ranks.rank} failed where no retry is possible: "
                        f"{cause} Lower engine.memory, and run the same command to resume."
                    ) from error
            # Not in a handler: the error's traceback keeps the activations alive.
            if kind == "compiler":
                self._stop_compiling(cause)
            else:
                self._step_down(cause)

    def _stop_compiling(self, cause: str) -> None:
        engine = self._engine
        if engine.forward is engine.network:
            raise SegtrainError(f"torch's compiler failed, although it is off: {cause}")
        engine.forward = engine.network
        self._on_event(Note(f"torch.compile cannot run here, so it is off: {cause}"))

    def _step_down(self, cause: str) -> None:
        engine = self._engine
        engine.optimizer.zero_grad()
        engine.device.release_memory()
        if not self._lower_rungs:
            advice = does_not_fit(engine.plan, engine.execution, engine.device)
            raise SegtrainError(
                f"out of memory. The last checkpoint is intact. {advice}\nTorch says: {cause}"
            )
        engine.use(self._lower_rungs.pop(0).replace(precision=engine.execution.precision))
        self._on_event(Alarm(f"Out of memory. Redoing the step, and going on: {engine.execution}."))
        if engine.execution.splits_statistics(engine.plan, engine.ranks.count):
            self._on_event(Alarm(SPLIT_STATISTICS))

    def _recover(self, step: int, batch: Batch, result: StepResult) -> bool:
        """Say what went wrong. True if the step is worth redoing."""
        engine, device = self._engine, self._engine.device
        layer, cases = self._diagnose(batch)
        what = f"the output of {layer}" if layer else "the loss"
        what = "the gradient" if math.isfinite(result.loss) else what
        precision = engine.execution.precision
        found = f"At step {step + 1} in {precision}, {what} is not finite (cases: {some(cases)})."
        if safer := safer_precision(precision, device.kind, device.has_bf16):
            engine.use(engine.execution.replace(precision=safer))
            self._on_event(Alarm(f"{found} The weights are clean. Going on in {safer}."))
            return True
        self._bad_steps += 1
        if self._bad_steps >= MOST_BAD_STEPS_IN_A_ROW:
            raise SegtrainError(
                f"training cannot recover: {self._bad_steps} steps in a row failed. {found} The "
                "last good checkpoint is intact. Lower train.lr, and start again with --restart."
            )
        self._on_event(Alarm(f"{found} The step is skipped."))
        return False

    def _diagnose(self, batch: Batch) -> tuple[str | None, list[str]]:
        ranks = self._engine.ranks
        layer = self.within_memory(lambda: ranks.together(lambda: self._first_bad_layer(batch)))
        layers, cases = zip(*ranks.gather((layer, batch.cases)), strict=True)
        return next(filter(None, layers), None), sorted({case for own in cases for case in own})

    def _first_bad_layer(self, batch: Batch) -> str | None:
        """Replay the forward pass, which the same batch and weights make the same."""
        engine = self._engine
        names = {module: name for name, module in engine.network.named_modules()}
        bad: list[str] = []

        def check(module: nn.Module, _: object, output: Tensor) -> None:
            if not bad and not output.isfinite().all():
                bad.append(names[module])

        hooks = [module.register_forward_hook(check) for module in names]
        try:
            with torch.no_grad(), engine.restoring_statistics():
                for part in batch.split(engine.execution.micro_batch):
                    images, _ = engine.augment(part.images, part.labels, part.draws)
                    with engine.device.autocast(engine.execution.precision):
                        engine.network(images)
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
                Alarm(
                    f"These layers have had no gradient for {VANISHED_FOR_STEPS} steps, and are "
                    f"not learning: {some(layers, 5)}. Check the images and masks with `segtrain "
                    "check`, then try a lower train.lr or engine.precision=fp32."
                )
            )
