"""Sets a run's training up, from nothing or from a checkpoint, and sees it to its end."""

import importlib.util
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from segtrain.config import EngineConfig
from segtrain.device import Device
from segtrain.errors import InputError
from segtrain.events import Note, OnEvent, WarningEvent
from segtrain.model.unet import UNet
from segtrain.plan import Plan
from segtrain.runs.folder import Run
from segtrain.training.batches import Batches
from segtrain.training.checkpoint import Checkpoint, write_checkpoint
from segtrain.training.engine import Engine
from segtrain.training.execution import SPLIT_STATISTICS, Execution, ladder
from segtrain.training.footprint import Footprint, estimate_footprint, first_fitting
from segtrain.training.guard import Guard
from segtrain.training.history import History, open_tensorboard
from segtrain.training.loop import Loop
from segtrain.training.paths import PLAIN
from segtrain.training.ranks import Ranks
from segtrain.training.sampling import Sampler
from segtrain.training.schedule import State
from segtrain.training.tuning import Choice, Tuner
from segtrain.units import format_bytes

_DECIDE_EXECUTION = {
    *("precision", "memory", "micro_batch"),
    *("checkpoint_activations", "offload_activations"),
}


@dataclass(frozen=True)
class Fit:
    """The execution to start with, those to fall back on, and what the first should take."""

    execution: Execution
    lower_rungs: list[Execution]
    footprint: Footprint


def fit_execution(
    plan: Plan, config: EngineConfig, device: Device, ranks: int, saved: Checkpoint | None = None
) -> Fit:
    """The fastest execution that fits. A run that has had to step down does not step up again."""
    if plan.recipe.batch_size < ranks:
        raise InputError(
            f"a batch of {plan.recipe.batch_size} cannot be shared among {ranks} ranks. Use fewer "
            "ranks, or start again with a larger train.batch_size."
        )
    if saved and saved.setting != _setting(config, device, ranks):
        saved = None
    precision = saved.execution.precision if saved else device.precision(config.precision)
    rungs = ladder(plan, config, precision, not device.is_cpu, ranks)
    rungs = rungs[rungs.index(saved.execution) :] if saved else rungs
    number, footprint = first_fitting(plan, rungs, device)
    return Fit(rungs[number], rungs[number + 1 :], footprint)


def check_tensorboard(config: EngineConfig) -> None:
    if config.tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise InputError("engine.tensorboard is on, but it is missing: pip install tensorboard")


def _setting(config: EngineConfig, device: Device, ranks: int) -> str:
    return f"{ranks} x {device.name} {config.model_dump_json(include=_DECIDE_EXECUTION)}"


@dataclass(frozen=True)
class Trainer:
    run: Run
    plan: Plan
    config: EngineConfig
    cache: Path
    device: Device
    ranks: Ranks
    on_event: OnEvent
    on_save: Callable[[State, Execution], None]

    def train(
        self,
        network: UNet,
        fit: Fit,
        samplers: tuple[Sampler, Sampler | None],
        state: State,
        saved: Checkpoint | None,
    ) -> State:
        """Train `network` in place, on the first sampler, and validate on the second."""
        self.device.tune(fit.execution.precision, not self.plan.network.slices, self.on_event)
        engine = Engine(self.plan, network, self.device, fit.execution, self.ranks)
        if saved:
            engine.load_state_dict(saved.engine)
        batches = Batches(samplers[0], self.device)
        guard = Guard(engine, batches, fit.lower_rungs, self.on_event)

        has_board = self.config.tensorboard and self.ranks.leads
        board = open_tensorboard(self.run.folder / "tensorboard", state.step) if has_board else None
        history = History(list(saved.history) if saved else [], self.on_event, board)

        def write(state: State) -> None:
            setting = _setting(self.config, self.device, self.ranks.count)
            contents = Checkpoint(
                state, engine.execution, setting, engine.state_dict(), history.rows
            )
            history.write(self.run.history)
            self.on_save(state, engine.execution)
            # Last, because nothing is written again once a checkpoint says that the run has ended.
            write_checkpoint(self.run.checkpoint, contents)

        def save(state: State) -> None:
            self.ranks.from_leader(lambda: write(state))

        loop = Loop(engine, guard, *samplers, history, save, self.config.save_every, self.on_event)
        try:
            with closing(batches):
                peak_bytes = self._choose_path(engine, guard, fit, state)
                if not self.device.is_cpu:
                    batches.move_to_device(self.device.room_bytes - peak_bytes, self.on_event)
                return loop.run(state)
        finally:
            if board:
                board.close()

    def _choose_path(self, engine: Engine, guard: Guard, fit: Fit, state: State) -> int:
        """Tune, and confirm the memory's estimate with real tensors. Gives a step's peak bytes."""

        def dry_run() -> int:
            self.device.reset_peak()
            with engine.dry_run():
                engine.launch(guard.batch(state.step), lr=0.0)()
            return self.device.peak_bytes() or 0

        def tune() -> Choice | None:
            tuner = Tuner(engine, guard.batch(state.step), self.on_event, self.config.compile)
            return tuner.tune_for_run(state, self.cache / "paths")

        footprint, peak_bytes = fit.footprint, guard.retrying(dry_run)
        if choice := guard.retrying(tune):
            self.on_event(Note(str(choice)))
            peak_bytes = guard.retrying(dry_run)
        if (engine.execution, engine.path) != (fit.execution, PLAIN):
            footprint = estimate_footprint(self.plan, engine.execution, self.device, engine.path)
        memory = f"an estimated {format_bytes(footprint.peak)}"
        if peak_bytes:
            memory = f"{format_bytes(peak_bytes)} ({memory})"
        self.on_event(Note(f"Training on {self.device.name}: {engine.execution}, in {memory}."))
        if engine.execution.splits_statistics(self.plan, self.ranks.count):
            self.on_event(WarningEvent(SPLIT_STATISTICS))
        return footprint.peak
