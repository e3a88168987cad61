"""`Trainer`, which prepares a run, trains it, validates it and writes its model file."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial

from segtrain.config import Config
from segtrain.data.cache import CachedCase
from segtrain.data.dataset_stats import DatasetStats, cache_folder
from segtrain.data.discovery.cases import Dataset
from segtrain.device import Device
from segtrain.errors import join_truncated
from segtrain.evaluation.results import Result
from segtrain.events import Note, WarningEvent, WarningLog
from segtrain.inference.segmenter import Segmenter
from segtrain.model.model_file import Model, ModelFile, probe
from segtrain.model.network import SegmentationNetwork
from segtrain.plan import Plan
from segtrain.planning.memory import estimate_footprint, memory_setting
from segtrain.runs.budget import State
from segtrain.runs.folder import Run, Status
from segtrain.runs.history import History, open_tensorboard
from segtrain.runs.provenance import Provenance, software_versions
from segtrain.step.batches import Batches
from segtrain.step.distributed import Ranks
from segtrain.step.engine import Engine
from segtrain.step.execution import PLAIN
from segtrain.step.sampling import Sampler
from segtrain.step.tuning import Choice, Tuner
from segtrain.training.checkpoint import Checkpoint, write_checkpoint
from segtrain.training.finishing import finish_run
from segtrain.training.loop import Loop
from segtrain.training.preparation import Start, prepare
from segtrain.training.recovery import Recovery
from segtrain.training.self_training import SelfTraining, Teacher
from segtrain.units import format_bytes


@dataclass(frozen=True)
class Trainer:
    """Trains runs on one device, together with any other ranks."""

    device: Device
    ranks: Ranks
    log: WarningLog
    shared_plan: Plan | None = None  # In cross-validation, all folds use it with their own split.

    def train(
        self,
        run: Run,
        config: Config,
        dataset: Dataset,
        restart: bool,
        stats: DatasetStats | None = None,
    ) -> Result:
        """Plan, train and validate the run, skipping whichever of those is already done."""
        ranks = self.ranks
        with ExitStack() as stack:
            ranks.from_rank_zero(lambda: stack.enter_context(run.locked(self.log)))
            start = ranks.from_rank_zero(
                lambda: prepare(
                    run,
                    config,
                    dataset,
                    self.device,
                    ranks.count,
                    self.log,
                    restart,
                    self.shared_plan,
                    stats,
                )
            )
            start = replace(start, config=config)  # Paths may differ between machines.
            network = start.network(self.log)
            if not start.state.is_finished:
                self._run_training_loop(start, network)
            return ranks.from_rank_zero(lambda: self._finish(start, network.cpu()))

    def _run_training_loop(self, start: Start, network: SegmentationNetwork) -> None:
        device, settings = self.device, start.config.engine
        restore = start.run.file_restorer(self.log) if self.ranks.is_rank_zero else lambda: None
        cached = start.fill_cache(self.log)  # Each machine has its own cache.
        training, held_out = self._samplers(start, cached)
        self.ranks.from_rank_zero(lambda: self._check_validation(start, network, held_out))
        device.tune(start.fit.execution.precision, not start.plan.network.slices, self.log)
        engine = Engine(start.plan, network, device, start.fit.execution, self.ranks)
        if start.saved:
            engine.load_state_dict(start.saved.engine)
        board = None
        if settings.tensorboard and self.ranks.is_rank_zero:
            board = open_tensorboard(start.run.folder / "tensorboard", start.state.step)
        if start.saved:
            history = History(list(start.saved.history), self.log, board, start.saved.losses)
            teacher = Teacher(**start.saved.teacher)
        else:
            history, teacher = History([], self.log, board, ()), Teacher()
        pool = {scan: cached[scan] for scan in start.pool}
        self_training = SelfTraining(
            engine, training, pool, start.run.pseudo_labels, teacher, self.log
        )

        def save(state: State) -> None:
            self.ranks.from_rank_zero(
                lambda: self._save(start, state, engine, history, teacher, restore)
            )

        with closing(history), closing(Batches(training, device)) as batches:
            recovery = Recovery(engine, batches, start.fit.fallbacks, self.log)
            peak_bytes = self._choose_path(start, recovery)
            if teacher.scans:
                batches.use(self_training.resumed_sampler())
            if not device.is_cpu:
                batches.move_to_device(device.available_bytes - peak_bytes, self.log)
            loop = Loop(
                recovery, self_training, held_out, history, save, settings.save_every, self.log
            )
            loop.run(start.state)
        self_training.remove_files()

    def _samplers(self, start: Start, cached: Mapping[str, CachedCase]) -> tuple[Sampler, Sampler]:
        """Return the samplers of the training cases and of the held-out cases."""
        plan, split = start.plan, start.dataset_stats.split
        for number, name in enumerate(plan.labelling.names):
            lost = [case.id for case in cached.values() if number in case.header.lost]
            if lost:
                found = f"{name} is too small to survive resampling, or lies in the cropped border"
                remedy = "If it is small, set a finer data.spacing."
                self.log(WarningEvent(f"{join_truncated(lost)}: {found}. {remedy}"))
        sampler = partial(Sampler, plan=plan, rank=self.ranks.rank, ranks=self.ranks.count)
        return sampler([cached[c] for c in split.train]), sampler([cached[c] for c in split.val])

    def _check_validation(
        self, start: Start, network: SegmentationNetwork, held_out: Sampler
    ) -> None:
        """Fail now, and not after a day of training, if the final validation would not fit."""
        if held_out.cases:
            segmenter = self._segmenter(start.config, start.run, [Model(held_out.plan, network)])
            segmenter.check_memory(held_out.shapes.max(0).tolist())
            self.log(Note("There is enough memory to validate the largest held-out scan."))

    def _choose_path(self, start: Start, recovery: Recovery) -> int:
        """Choose and dry-run the fastest `StepPath`. Return its estimated peak memory in bytes."""
        engine, state, fit = recovery.engine, start.state, start.fit

        def dry_run() -> int:
            self.device.reset_peak()
            with engine.dry_run():
                engine.launch(recovery.batch(state.step), lr=0.0)()
            return self.device.peak_bytes() or 0

        def tune() -> Choice | None:
            tuner = Tuner(engine, recovery.batch(state.step), self.log, start.config.engine.compile)
            return tuner.tune_for_run(state, cache_folder(start.config) / "paths")

        def try_bf16() -> None:
            tuner = Tuner(engine, recovery.batch(state.step), self.log)
            tuner.try_bf16(by_speed=state.budget.seconds is not None)

        peak_bytes = recovery.retrying(dry_run)
        may_try = self.device.may_try_bf16(start.config.engine.precision) and not fit.is_resumed
        if all(self.ranks.gather(may_try)):
            recovery.retrying(try_bf16)
        choice = recovery.retrying(tune)
        if choice:
            self.log(Note(str(choice)))
            peak_bytes = recovery.retrying(dry_run)
        footprint = fit.footprint
        if (engine.execution, engine.path) != (fit.execution, PLAIN):
            footprint = estimate_footprint(start.plan, engine.execution, self.device, engine.path)
        memory = f"an estimated {format_bytes(footprint.peak)}"
        if peak_bytes:
            memory = f"{format_bytes(peak_bytes)} ({memory})"
        self.log(Note(f"Training on {self.device.name}: {engine.execution}, in {memory}."))
        engine.execution.warn_if_split(start.plan, self.ranks.count, self.log)
        return footprint.peak

    def _save(
        self,
        start: Start,
        state: State,
        engine: Engine,
        history: History,
        teacher: Teacher,
        restore: Callable[[], None],
    ) -> None:
        run, count = start.run, self.ranks.count
        restore()
        earlier_warnings = Status.read(run).warnings if start.saved else ()
        history.write(run.history)
        Status(
            steps=state.step,
            skipped_steps=state.skipped_steps,
            seconds=state.seconds,
            device=f"{count} x {self.device.name}" if count > 1 else self.device.name,
            execution=str(engine.execution),
            versions=software_versions(),
            warnings=tuple(dict.fromkeys([*earlier_warnings, *self.log.warnings])),
        ).write(run)
        setting = memory_setting(start.config.engine, self.device, count)
        checkpoint = Checkpoint(
            state,
            engine.execution,
            setting,
            engine.state_dict(),
            history.rows,
            history.losses,
            start.source_trained_on,
            start.trained_on,
            vars(teacher),
        )
        # The checkpoint is written last, because a run that it marks as finished never saves again.
        write_checkpoint(run.checkpoint, checkpoint)

    def _finish(self, start: Start, network: SegmentationNetwork) -> Result:
        run, trained_on = start.run, start.source_trained_on | start.trained_on
        provenance = Provenance.of(run).replace(probe=probe(network, start.plan.network))
        model = ModelFile(run.model, start.plan, network.state_dict(), trained_on, provenance)
        self.device.release_memory()
        make_segmenter = partial(self.segmenter_of_files, start.config, run)
        return finish_run(run, model, make_segmenter, self.log, self.shared_plan is not None)

    def segmenter_of_files(self, config: Config, run: Run, files: Sequence[ModelFile]) -> Segmenter:
        """Load this run's model files. Any custom code is trusted, since the config names it."""
        return self._segmenter(config, run, [file.load(trust_code=True) for file in files])

    def _segmenter(self, config: Config, run: Run, models: Sequence[Model]) -> Segmenter:
        precision = config.engine.precision
        return Segmenter(models, self.device, precision, self.log, scratch=run.folder)
