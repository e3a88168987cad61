"""Finds the fastest `StepPath` that reproduces a plain step, for this device and this shape."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from segtrain.device import first_line
from segtrain.errors import SegtrainError
from segtrain.events import Note, OnEvent, Progress, WarningEvent
from segtrain.hashing import json_digest
from segtrain.outputs import write_text
from segtrain.plan import Frozen
from segtrain.runs.budget import State
from segtrain.step.batches import Batch
from segtrain.step.engine import Engine
from segtrain.step.execution import PLAIN, StepPath
from segtrain.step.optimizer import MIN_LOSS_SCALE

# A part is tried only if this much training is left, which is about ten times its set-up time.
REPAID_AFTER_SECONDS = {"fused": 50.0, "captured": 5.0, "compiled": 1500.0}
TIMINGS, TIMING_SECONDS, MAX_TIMED_STEPS = 4, 0.15, 20
# Scaling the images by this factor barely changes the true gradient, but changes the rounding in
# every layer. The difference therefore measures the rounding error.
NUDGE = 1.003
# For each measure: the multiple of the rounding error that a path may have, and the error that is
# always allowed. In bf16, rounding can change a deep layer's gradient direction by 50%, but hardly
# changes its size.
TOLERANCES = {
    "the gradient's direction": (2.0, 0.01),
    "the direction of one layer's gradient": (2.5, 0.05),
    "the size of one layer's gradient": (4.0, 0.05),
    "the loss": (4.0, 0.01),
}
# How far bf16 may be from fp32 on a CPU. A gradient that is off by 0.5 has a cosine of 0.87.
BF16_TOLERANCES = {
    "the gradient's direction": 0.5,
    "the size of one layer's gradient": 0.5,
    "the loss": 0.02,
}
# Given the same gradient, two paths' updates differ only in the order of summation.
UPDATE_TOLERANCE, TEST_LR = 0.01, 0.01


@dataclass(frozen=True)
class _Outcome:
    """The loss and the gradient of a dry run."""

    loss: float
    gradient: Mapping[str, Tensor]


class Timing(Frozen):
    path: StepPath
    seconds: float  # per step


class Choice(Frozen):
    """The timings of the paths that reproduced a plain step, and the one that was chosen."""

    trials: tuple[Timing, ...]
    chosen: Timing

    def __str__(self) -> str:
        times = ", ".join(f"{t.path.name} {1000 * t.seconds:,.1f} ms" for t in self.trials)
        return f"Steps are {self.chosen.path}. Measured: {times}."


@dataclass(frozen=True)
class Tuner:
    """Tests paths in dry runs of one batch, and leaves the engine on the fastest correct one."""

    engine: Engine
    batch: Batch
    on_event: OnEvent
    compile: bool | Literal["auto"] = "auto"

    def tune_for_run(self, state: State, folder: Path) -> Choice | None:
        """Choose a path for the rest of a run, or reuse the choice that is cached in `folder`.

        Return None if no path is worth trying.
        """
        engine = self.engine
        left = state.budget.amount - state.spent
        if engine.device.is_cpu and self.compile is not True:
            return None
        is_timed = state.budget.seconds is not None
        wanted = self.parts_for(left if is_timed else left * self.time_step())
        if not wanted:
            return None
        file = folder / f"{self._key(wanted)}.json"
        cached = engine.ranks.from_rank_zero(lambda: Choice.read_if_valid(file))
        if cached:
            return self._choose(cached.trials)
        choice = self.tune(wanted)
        # A failure is not cached, so that every run reports it until it is fixed.
        if len(choice.trials) > len(wanted) and engine.ranks.is_rank_zero:
            with suppress(SegtrainError):  # A cache may be read-only.
                write_text(file, choice.model_dump_json())
        return choice

    def parts_for(self, seconds: float) -> tuple[str, ...]:
        """Return the parts that can run here and are worth setting up for this much training."""
        engine, device = self.engine, self.engine.device
        network, norm = engine.plan.network, engine.plan.network.norm
        if engine.plan.is_random:
            self.on_event(
                Note("Steps are plain, since other paths would draw other random numbers.")
            )
            return ()
        is_repaid = {part: seconds >= least for part, least in REPAID_AFTER_SECONDS.items()}
        has_triton = device.no_triton_reason is None
        if not has_triton and not device.is_cpu and norm == "instance" and is_repaid["fused"]:
            self.on_event(Note(f"Norms are not fused: {device.no_triton_reason}."))
        # A graph cannot wait for the host, as ranks do in mid-step and offloading does for copies.
        never_waits = engine.ranks.count == 1 and not engine.execution.offload_activations
        # A custom loss may read values or count its calls, but a graph only replays the first call.
        never_waits &= engine.plan.loss.own is None
        keeps_layout = (norm == "instance" and has_triton) or (
            norm == "batch" and not device.is_cpu and not network.custom_factory
        )
        is_possible = {
            "fused": is_repaid["fused"] and keeps_layout,
            "captured": is_repaid["captured"] and device.can_capture and never_waits,
            "compiled": is_repaid["compiled"] and has_triton,
        }
        if self.compile != "auto":
            is_possible["compiled"] = self.compile
        return engine.ranks.gather(tuple(part for part in is_possible if is_possible[part]))[0]

    def tune(self, wanted: tuple[str, ...]) -> Choice:
        """Try each part in turn, on top of those that have worked, and choose the fastest path."""
        engine = self.engine
        scale = engine.loss_scale.state_dict()
        engine.use(engine.execution, PLAIN)
        try:
            expected = self._finite_outcome()
            nudged = replace(self.batch, images=self.batch.images * NUDGE)
            rounding = _errors(self._outcome(nudged), expected)
            trials = [Timing(path=PLAIN, seconds=self.time_step())]
            if not all(map(math.isfinite, rounding.values())):
                self.on_event(Note("The plain gradient is not finite, so no other path is tried."))
                return self._choose(trials)
            tolerances = {
                measure: max(least, times * rounding[measure])
                for measure, (times, least) in TOLERANCES.items()
            } | {"the update": UPDATE_TOLERANCE}
            for done, part in enumerate(wanted):
                self.on_event(Progress("Tuning", done, len(wanted), part))
                path = trials[-1].path.replace(**{part: True})
                timing = self._try(path, expected, tolerances)
                if timing:
                    trials.append(timing)
                self.on_event(Progress("Tuning", done + 1, len(wanted), part))
        finally:
            engine.loss_scale.load_state_dict(scale)
        return self._choose(trials)

    def try_bf16(self, by_speed: bool) -> None:
        """On a CPU, switch from fp32 to bf16 if it gives the same step and, `by_speed`, is faster.

        `by_speed` is false for a budget in steps, which must be reproducible to the bit.
        """
        engine, fp32 = self.engine, self.engine.execution
        expected = self._outcome(self.batch)
        fp32_seconds = self.time_step() if by_speed else math.inf
        engine.use(fp32.replace(precision="bf16"), engine.path)
        try:
            reason = _first_excess(_errors(self._outcome(self.batch), expected), BF16_TOLERANCES)
            if not reason and by_speed and self.time_step() >= fp32_seconds:
                reason = "it is no faster for this network."
        except Exception as error:  # A custom network may fail in any way, but it has run in fp32.
            engine.ranks.require_retryable(error)
            reason = first_line(error)
        if reason:
            engine.use(fp32, engine.path)
            self.on_event(Note(f"bf16 is not used: {reason}"))

    def time_step(self) -> float:
        """Return the seconds per step when steps are launched back to back.

        The shortest of several timings counts, since other programs only ever slow a step down.
        """
        self._time(1)  # A first step also chooses its kernels.
        once = self._time(1)
        steps = min(MAX_TIMED_STEPS, math.ceil(TIMING_SECONDS / once))
        timings = min(TIMINGS, math.ceil(TIMINGS * TIMING_SECONDS / once))
        return min(once, *(self._time(steps) for _ in range(timings)))

    def _choose(self, trials: Sequence[Timing]) -> Choice:
        demanded = [trial for trial in trials if trial.path.compiled and self.compile is True]
        chosen = min(demanded or trials, key=lambda trial: trial.seconds)
        self.engine.use(self.engine.execution, chosen.path)
        return Choice(trials=tuple(trials), chosen=chosen)

    def _try(
        self, path: StepPath, expected: _Outcome, tolerances: dict[str, float]
    ) -> Timing | None:
        engine = self.engine
        try:
            engine.use(engine.execution, path)
            # Capture on a different batch, to expose a graph that ignores its input.
            self._outcome(replace(self.batch, images=-self.batch.images))
            errors = _errors(self._outcome(self.batch), expected)
            excess = _first_excess(errors | {"the update": self._update_error()}, tolerances)
            if not excess:
                return Timing(path=path, seconds=self.time_step())
        except (RuntimeError, MemoryError) as error:
            engine.ranks.require_retryable(error)
            cause = first_line(error)
        else:
            problem = f"A {path.name} step gives a different result from a plain one"
            self.on_event(WarningEvent(f"{problem}, so it is not used: {excess}"))
            return None
        self.on_event(Note(f"A {path.name} step cannot run here, so it is not used: {cause}"))
        return None

    def _outcome(self, batch: Batch) -> _Outcome:
        with self.engine.dry_run():
            result = self.engine.launch(batch, lr=0.0)()
        return _Outcome(result.loss, self.engine.gradient())

    def _finite_outcome(self) -> _Outcome:
        """Return a dry run's outcome, after lowering the loss scale well below overflow."""
        scale = self.engine.loss_scale
        while scale.enabled and float(scale.value) >= 16 * MIN_LOSS_SCALE:
            gradient = self._outcome(self.batch).gradient
            scale.value.div_(4)
            if all(part.isfinite().all() for part in gradient.values()):
                break
        return self._outcome(self.batch)

    def _update_error(self) -> float:
        """Compare a real step's update with an eager update from its gradient. Undo both."""
        engine = self.engine
        before = tree_map_only(Tensor, lambda t: t.to("cpu", copy=True), engine.state_dict())
        start = self._weights_and_moments()

        def change_by(work: Callable[[], object]) -> list[Tensor]:
            try:
                work()
                return [
                    now - then for now, then in zip(self._weights_and_moments(), start, strict=True)
                ]
            finally:
                engine.load_state_dict(before)
                engine.resume_updates()

        actual = change_by(lambda: engine.step(self.batch, TEST_LR))
        expected = change_by(lambda: engine.update(torch.zeros((), device=engine.device.handle)))
        pairs = zip(actual, expected, strict=True)
        errors = [(one - other).norm() / other.norm().clamp(min=1e-30) for one, other in pairs]
        return float(torch.stack(errors).max())

    def _weights_and_moments(self) -> list[Tensor]:
        """Return host copies of the weights and of the optimiser's state."""
        weights = [weight.detach().to("cpu", copy=True) for weight in self.engine.weights.values()]
        return weights + tree_leaves(self.engine.optimizer.state_dict())

    def _time(self, steps: int) -> float:
        started = time.perf_counter()
        with self.engine.dry_run():
            reads = [self.engine.launch(self.batch, lr=0.0) for _ in range(steps)]
            reads[-1]()
        return self.engine.ranks.gather((time.perf_counter() - started) / steps)[0]

    def _key(self, wanted: tuple[str, ...]) -> str:
        """Return the cache key: a digest of everything that the choice depends on."""
        engine, plan = self.engine, self.engine.plan
        release = None
        with suppress(PackageNotFoundError):
            release = version("segtrain")
        machine = [engine.device.name, engine.device.software, release, engine.ranks.count]
        shape = [plan.patch, plan.recipe.batch_size, plan.recipe.optimizer, wanted]
        settings = [part.model_dump() for part in (plan.network, plan.loss, engine.execution)]
        return json_digest([machine, shape, settings])


def _errors(outcome: _Outcome, reference: _Outcome) -> dict[str, float]:
    """Return the relative error by each measure in `TOLERANCES`."""
    actual, expected = outcome.gradient, reference.gradient
    sizes = torch.stack([part.norm() for part in expected.values()])
    actual_sizes = torch.stack([actual[name].norm() for name in expected])
    distances = torch.stack([(actual[name] - part).norm() for name, part in expected.items()])
    # A gradient near zero is all rounding error, so it is measured against a larger scale.
    scales = sizes.clamp(min=0.01 * sizes.mean())
    return {
        "the gradient's direction": float(distances.norm() / sizes.norm()),
        "the direction of one layer's gradient": float((distances / scales).max()),
        "the size of one layer's gradient": float(((actual_sizes - sizes).abs() / scales).max()),
        "the loss": abs(outcome.loss - reference.loss) / max(abs(reference.loss), 0.1),
    }


def _first_excess(errors: Mapping[str, float], tolerances: Mapping[str, float]) -> str | None:
    """Describe the first error that exceeds its tolerance, or return None."""
    for measure, limit in tolerances.items():
        if not errors[measure] <= limit:  # NaN fails too.
            error = errors[measure]
            return f"{measure} is off by {error:.0%}, where rounding explains {limit:.0%}."
    return None
