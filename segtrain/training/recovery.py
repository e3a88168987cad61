"""Runs training steps, and recovers from out-of-memory errors and from values that are not finite.

On a GPU, each step's result is read one step late, so that the GPU always has work queued. When a
step fails, the engine skips the update of the one queued behind it, which is then launched again.
The weights are therefore the same as if each result had been read at once.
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
MAX_CONSECUTIVE_BAD_STEPS = 5
MAX_STEPS_WITHOUT_GRADIENT = 10


@dataclass
class _Pending:
    step: int
    lr: float
    read: Callable[[], StepResult] | None = None  # Waits for the result. None until launched.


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
        self._steps_without_gradient: Counter[str] = Counter()
        self._warned_of_gradients = False

    def step(self, step: int, lr: float) -> dict[int, StepResult]:
        """Launch a step, and return the results that have become known, by step number."""
        self._pending.append(_Pending(step, lr))
        return self._read_results(leaving=0 if self.engine.device.is_cpu else 1)

    def finish(self) -> dict[int, StepResult]:
        """Wait for every step that has been launched."""
        return self._read_results(leaving=0)

    def drop_unlaunched(self) -> list[int]:
        """Forget the steps that could not be launched, and return their numbers."""
        steps = [pending.step for pending in self._pending if pending.read is None]
        self._pending = deque(pending for pending in self._pending if pending.read)
        return steps

    def batch(self, step: int) -> Batch:
        engine = self.engine
        return engine.ranks.together(lambda: self.batches.at(step, engine.execution.micro_batch))

    def _read_results(self, leaving: int) -> dict[int, StepResult]:
        """Read results until `leaving` steps are pending. A failed step may be launched again."""
        results: dict[int, StepResult] = {}
        while True:
            for pending in self._pending:
                if pending.read is None:
                    pending.read = self.retrying(partial(self._launch, pending))
            if len(self._pending) <= leaving:
                return results
            oldest = self._pending[0]
            assert oldest.read is not None
            result = oldest.read()
            if result.is_healthy:
                self._bad_steps = 0
                self._watch_gradients(result)
            else:
                self.engine.resume_updates()
                for pending in self._pending:
                    pending.read = None
                if self._recover(oldest.step, result):
                    continue
            results[self._pending.popleft().step] = result

    def _launch(self, pending: _Pending) -> Callable[[], StepResult]:
        return self.engine.launch(self.batch(pending.step), pending.lr, pending.step)

    def retrying(self, work: Callable[[], T]) -> T:
        """Call `work`. If it runs out of memory or a fast path fails, fall back and retry."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                kind = retry_kind(error)
                if kind is None:
                    raise
                self.engine.ranks.require_retryable(error)
                cause = first_line(error)
            # This is outside the `except` block, where the traceback keeps the activations alive.
            if kind == "path":
                self._use_simpler_path(cause)
            else:
                self._use_less_memory(cause)

    def _use_simpler_path(self, cause: str) -> None:
        engine, failed = self.engine, self.engine.path
        if failed == PLAIN:
            raise SegtrainError(f"a plain step failed: {cause}")
        engine.use(engine.execution, failed.simpler())
        self._on_event(
            Note(f"A {failed.name} step failed: {cause} Continuing with: {engine.path}.")
        )

    def _use_less_memory(self, cause: str) -> None:
        """Take the next memory fallback. Those that cost the least speed come first."""
        engine, execution = self.engine, self.engine.execution
        if any(engine.ranks.gather(self.batches.free_device_cache())):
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
        self._on_event(
            WarningEvent(f"Out of memory. Redoing the step, and continuing with: {change}.")
        )
        if engine.execution != execution:
            engine.execution.warn_if_split(engine.plan, engine.ranks.count, self._on_event)

    def _recover(self, step: int, result: StepResult) -> bool:
        """Report a step that is not finite. Return whether to redo it in a safer precision."""
        engine, device = self.engine, self.engine.device
        layer, cases = self._diagnose(step)
        if math.isfinite(result.loss):
            what = "the gradient"
        else:
            what = f"the output of {layer}" if layer else "the loss"
        precision = engine.execution.precision
        found = (
            f"At step {step + 1} in {precision}, "
            f"{what} is not finite (cases: {join_truncated(cases)})."
        )
        safer = safer_precision(precision, device.kind, device.has_bf16)
        if safer:
            engine.use(engine.execution.replace(precision=safer), engine.path)
            self._on_event(WarningEvent(f"{found} The weights are intact. Continuing in {safer}."))
            return True
        self._bad_steps += 1
        if self._bad_steps >= MAX_CONSECUTIVE_BAD_STEPS:
            raise SegtrainError(
                f"training cannot recover: {self._bad_steps} steps in a row failed. {found} The "
                "last good checkpoint is intact. Lower train.lr, and start again with --restart."
            )
        self._on_event(WarningEvent(f"{found} The step is skipped."))
        return False

    def _diagnose(self, step: int) -> tuple[str | None, list[str]]:
        """Return the first layer whose output is not finite, and the cases in the batch."""
        ranks = self.engine.ranks

        def replay() -> tuple[str | None, tuple[str, ...]]:
            batch = self.batch(step)
            return ranks.together(lambda: self._first_bad_layer(batch, step)), batch.cases

        self.engine.free_graph()
        layers, cases = zip(*ranks.gather(self.retrying(replay)), strict=True)
        return next(filter(None, layers), None), sorted(set().union(*cases))

    def _first_bad_layer(self, batch: Batch, step: int) -> str | None:
        """Replay the forward pass with hooks. The batch and weights are those of the step."""
        engine = self.engine
        names = {module: name for name, module in engine.network.named_modules()}
        bad: list[str] = []

        def check(module: nn.Module, _: object, output: object) -> None:
            tensors = (leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor))
            if not bad and not all(tensor.isfinite().all() for tensor in tensors):
                bad.append(names[module])

        hooks = [module.register_forward_hook(check) for module in names]
        try:
            with torch.no_grad(), engine.restoring_batch_norm():
                for number, part in enumerate(batch.split(engine.execution.micro_batch)):
                    autocast = engine.device.autocast(engine.execution.precision)
                    with autocast, engine.seeded_dropout(step, number):
                        engine.network(part.images)
        finally:
            for hook in hooks:
                hook.remove()
        return bad[0] if bad else None

    def _watch_gradients(self, result: StepResult) -> None:
        if not result.applied or self._warned_of_gradients:
            return
        self._steps_without_gradient = Counter(
            {n: self._steps_without_gradient[n] + 1 for n in result.vanished}
        )
        layers = [
            n
            for n, steps in self._steps_without_gradient.items()
            if steps >= MAX_STEPS_WITHOUT_GRADIENT
        ]
        if layers:
            self._warned_of_gradients = True
            self._on_event(
                WarningEvent(
                    f"These layers have had no gradient for {MAX_STEPS_WITHOUT_GRADIENT} steps, "
                    f"and are not learning: {join_truncated(layers, 5)}. "
                    "Check the images and masks with `segtrain check`, then try a lower train.lr "
                    "or engine.precision=fp32."
                )
            )
