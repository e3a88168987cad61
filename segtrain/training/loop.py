"""The training loop, and the quick validation that it runs on a fixed set of patches."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from segtrain.data.cache import CacheError
from segtrain.device import process_bytes
from segtrain.errors import Interrupted
from segtrain.events import OnEvent, Progress, WarningEvent
from segtrain.model.losses import IGNORED, count_true
from segtrain.runs.budget import State
from segtrain.runs.history import History, is_recorded
from segtrain.signals import deferred_signals
from segtrain.step.batches import Batch, Batches
from segtrain.step.engine import Engine, StepResult
from segtrain.step.sampling import Sampler
from segtrain.training.recovery import Recovery
from segtrain.training.self_training import SelfTraining

VALIDATIONS = 10  # A run validates this many times, at even intervals.
BACKGROUND_WARNING_FROM = 0.5  # Empty predictions are normal before this fraction of the budget.


@dataclass
class Loop:
    recovery: Recovery  # Runs the steps, and owns the engine and the batches.
    self_training: SelfTraining  # Does nothing if there are no unlabelled scans.
    held_out: Sampler  # Has no cases if the run holds none out.
    history: History
    save: Callable[[State], None]
    save_every_seconds: float
    on_event: OnEvent
    _dice: float | None = field(default=None, init=False)
    _warned_of_background: bool = field(default=False, init=False)

    def run(self, state: State) -> None:
        """Train until the budget is spent. On a signal, save and raise `Interrupted`."""
        recipe = self.recovery.engine.plan.recipe
        started = time.perf_counter() - state.seconds
        saved_at = state.seconds
        with deferred_signals() as local_signals:
            while not state.is_finished:
                with self._saving_on_cache_error(state):
                    results = self.recovery.step(state.step, state.lr(recipe))
                seconds, signals = self._synchronise(time.perf_counter() - started, local_signals)
                before, state = state, state.advanced(seconds)
                validates = int(state.progress * VALIDATIONS) > int(before.progress * VALIDATIONS)
                save_is_due = seconds - saved_at >= self.save_every_seconds
                relabels = self.self_training.is_due(before, state)
                if validates or relabels or save_is_due or signals:
                    results |= self.recovery.finish()
                with self._saving_on_cache_error(state):
                    state = self._record(state, results, validates)
                    if relabels:
                        self.self_training.advance(before, state, self.recovery.batches)
                if signals or state.is_finished or (save_is_due and results[before.step].applied):
                    self.save(state)
                    saved_at = seconds
                if signals:
                    message = f"Saved at step {state.step}. Run the same command to resume."
                    raise Interrupted(message, signals[0])

    @contextmanager
    def _saving_on_cache_error(self, state: State) -> Iterator[None]:
        try:
            yield
        except CacheError as error:
            if self.recovery.engine.ranks.count > 1:  # Other ranks are in mid-step.
                raise
            state = state.replace(step=min(self.recovery.drop_unlaunched(), default=state.step))
            self.save(self._record(state, self.recovery.finish(), validates=False))
            raise CacheError(
                f"{error} Saved at step {state.step}. Restore the data, and run the same command."
            ) from error

    def _synchronise(self, seconds: float, signals: list[int]) -> tuple[float, list[int]]:
        """Return rank 0's clock and the signals of all ranks, so that the ranks stay in step."""
        reports = self.recovery.engine.ranks.gather((seconds, list(signals)))
        return reports[0][0], [number for _, numbers in reports for number in numbers]

    def _record(self, state: State, results: dict[int, StepResult], validates: bool) -> State:
        """Add the steps' results to the history, and validate after the last one if asked to."""
        for step, result in results.items():
            is_validated = validates and step + 1 == state.step
            self.history.record_loss(result.loss)
            if not result.applied:
                state = state.replace(skipped_steps=state.skipped_steps + 1)
            if is_validated:
                self._validate(state)
            if is_validated or is_recorded(step + 1):
                self.history.add_row(
                    {
                        "step": step + 1,
                        "seconds": state.seconds,
                        "lr": result.lr,
                        "loss_scale": result.loss_scale,
                        "gradient_norm": result.gradient_norm if result.applied else None,
                        "memory_bytes": self.recovery.engine.device.used_bytes(),
                        "host_memory_bytes": process_bytes(),
                        "validation_dice": self._dice if is_validated else None,
                    }
                )
        if state.step % 100 == 0:
            self.history.watch_memory()
        self.on_event(
            Progress("Training", state.spent, state.budget.amount, self._progress_text(state))
        )
        return state

    def _validate(self, state: State) -> None:
        # With no held-out case, training patches still reveal a model that predicts nothing.
        sampler = self.held_out if self.held_out.cases else self.self_training.labelled
        sampler = sampler.without_augmentation()
        batches = self.recovery.engine.plan.recipe.validation_batches
        self.recovery.engine.free_graph()  # Validation cannot use the CUDA graph's memory.
        score = self.recovery.retrying(
            lambda: score_patches(self.recovery.engine, sampler, batches)
        )
        self._dice = score.dice if self.held_out.cases else None
        is_late = state.progress >= BACKGROUND_WARNING_FROM
        if score.only_background and is_late and not self._warned_of_background:
            self._warned_of_background = True
            self.on_event(
                WarningEvent(
                    f"At step {state.step}, the model predicts only background. Look at the masks "
                    "with `segtrain check`. If they are right, train for longer, or with a "
                    "smaller train.patch."
                )
            )

    def _progress_text(self, state: State) -> str:
        speed = state.step * self.recovery.engine.plan.recipe.batch_size / state.seconds
        unit = "slices" if self.recovery.engine.plan.network.slices else "patches"
        parts = [f"step {state.step}"]
        loss = self.history.recent_loss()
        if loss is not None:
            parts.append(f"loss {loss:.3f}")
        if self._dice is not None:
            parts.append(f"patch Dice {self._dice:.3f} (not the final score)")
        return ", ".join([*parts, f"{speed:.3g} {unit}/s"])


@dataclass(frozen=True)
class PatchScore:
    dice: float | None  # the mean over classes, each with its voxels pooled over the patches
    only_background: bool


def score_patches(engine: Engine, sampler: Sampler, batches: int) -> PatchScore:
    counts = engine.ranks.sum(
        engine.ranks.together(lambda: _count_voxels(engine, sampler, batches))
    )
    classes = list(zip(*counts.tolist(), strict=True))
    scores = [2 * overlap / (predicted + true) for overlap, predicted, true in classes if true]
    nothing_found = bool(scores) and not any(predicted for _, predicted, _ in classes)
    return PatchScore(sum(scores) / len(scores) if scores else None, nothing_found)


@torch.no_grad()
def _count_voxels(engine: Engine, sampler: Sampler, batches: int) -> Tensor:
    """Count each class's true positives, predicted voxels and true voxels, as (3, class)."""
    counts = torch.zeros(3, engine.loss.classes, dtype=torch.int64, device=engine.device.handle)
    micro_batch = engine.execution.micro_batch
    engine.network.eval()
    try:
        with closing(Batches(sampler, engine.device)) as source:
            for step in range(batches):
                for part in source.at(step, micro_batch).split(micro_batch):
                    counts += _count_micro_batch(engine, part)
    finally:
        engine.network.train()
    return counts


def _count_micro_batch(engine: Engine, part: Batch) -> Tensor:
    with engine.device.autocast(engine.execution.precision):
        logits = engine.network(part.images).flatten(2)
    labels = part.labels.flatten(2)
    is_softmax = engine.plan.loss.activation == "softmax"
    chosen = logits.max(1, keepdim=True).indices if is_softmax else logits > 0
    predicted = engine.loss.truth(chosen) & (labels[:, :1] != IGNORED)
    if part.known is not None:
        predicted &= part.known[..., None]
    true = engine.loss.truth(labels)
    return torch.stack([count_true(mask).sum(0) for mask in (predicted & true, predicted, true)])
