"""One run, from surveyed data to a model file and its validation."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from segtrain.config import Config, dump_config
from segtrain.dataset.cache import CachedCase, fill_cache
from segtrain.dataset.dataset_stats import DatasetStats, cache_folder, measure_dataset
from segtrain.device import Device
from segtrain.discovery.cases import Dataset
from segtrain.errors import InputError, join_truncated
from segtrain.events import Note, WarningEvent, WarningLog, announce
from segtrain.files import read_text, write_text
from segtrain.inference.segmenter import Segmenter
from segtrain.model.modelfile import Model, write_model
from segtrain.model.unet import UNet, seeded_unet
from segtrain.plan import Plan, format_axes
from segtrain.planning.planner import make_plan
from segtrain.planning.transfer import read_source, reuse_weights
from segtrain.runs.folder import Run
from segtrain.runs.resuming import refuse_other_config, refuse_other_data
from segtrain.runs.status import Status
from segtrain.training.checkpoint import Checkpoint, read_checkpoint
from segtrain.training.execution import Execution
from segtrain.training.ranks import Ranks
from segtrain.training.sampling import Sampler
from segtrain.training.schedule import Budget, State
from segtrain.training.trainer import Fit, Trainer, fit_execution
from segtrain.units import format_duration
from segtrain.validation.held_out import validate_run
from segtrain.validation.reporting import Result


@dataclass(frozen=True)
class _Start:
    """What the leader works out, and every rank starts from."""

    dataset_stats: DatasetStats
    plan: Plan
    state: State
    fit: Fit
    saved: Checkpoint | None
    source: Model | None


@dataclass(frozen=True)
class Fitting:
    run: Run
    config: Config
    dataset: Dataset
    device: Device
    ranks: Ranks
    log: WarningLog
    shared_plan: Plan | None = None  # of a cross-validation, whose folds differ only in the split

    def complete(self, restart: bool) -> Result:
        """Do whatever the run still lacks."""
        start = self.ranks.from_leader(lambda: self._prepare(restart))
        network = seeded_unet(start.plan.network, start.plan.seed)
        if start.saved:
            try:
                network.load_state_dict(start.saved.engine["network"])
            except RuntimeError as error:
                raise InputError(
                    f"{self.run.checkpoint} holds another network than {self.run.plan} describes. "
                    "Restore this run's own, or start again with --restart."
                ) from error
        elif start.source:
            reuse_weights(network, start.plan, start.source, self.log)
        if not start.state.is_finished:
            self._train(network, start)
        return self.ranks.from_leader(lambda: self._finish(network.cpu(), start))

    def _prepare(self, restart: bool) -> _Start:
        run, config = self.run, self.config
        saved = None if restart else self._saved()
        state = State(budget=Budget.of(config.train))
        state = saved.state.with_budget(state.budget) if saved else state
        dataset_stats = measure_dataset(config, self.dataset, self.log)
        announce(dataset_stats.findings, self.log)
        source = None if saved else read_source(config, self.log)
        if saved:
            refuse_other_data(run, config, dataset_stats.cohort)
            plan = run.read_plan()
        elif self.shared_plan:
            plan = self.shared_plan.replace(split=dataset_stats.cohort)
        else:
            source_plan = source.plan if source else None
            plan = make_plan(
                config, dataset_stats, self.device, self.log, source_plan, self.ranks.count
            )
        fit = fit_execution(plan, config.engine, self.device, self.ranks.count, saved)
        self.log(Note(_describe(plan, state, saved)))
        if not state.is_finished:
            self._cache(dataset_stats, plan)

        if restart:
            run.set_aside(self.log)
        write_text(run.config, dump_config(config))
        if not saved:
            run.write_plan(plan)
        if not state.is_finished:
            # Left from a smaller budget, these would pass for the result of this one.
            run.metrics.unlink(missing_ok=True)
        return _Start(dataset_stats, plan, state, fit, saved, source)

    def _saved(self) -> Checkpoint | None:
        run = self.run
        if run.checkpoint.exists():
            run.read_plan()  # A newer format is refused before anything else is read.
            refuse_other_config(run, self.config)
            return read_checkpoint(run.checkpoint)
        if run.model.exists():
            raise InputError(
                f"{run.folder} has a model but no checkpoint to go on from. Use --restart, which "
                "moves it aside, or give this run another name with name=NAME."
            )
        return None

    def _cache(self, dataset_stats: DatasetStats, plan: Plan) -> dict[str, CachedCase]:
        cases = dataset_stats.cases((*dataset_stats.split.train, *dataset_stats.split.val))
        folder, align = cache_folder(self.config), self.config.data.align
        return fill_cache(folder, cases, dataset_stats.case_stats, plan, align, self.log)

    def _train(self, network: UNet, start: _Start) -> None:
        plan, ranks, split = start.plan, self.ranks, start.dataset_stats.split
        cached = self._cache(
            start.dataset_stats, plan
        )  # On another machine, this fills its own cache.
        self._warn_of_lost_classes(cached, plan)
        train, val = (
            Sampler([cached[case] for case in ids], plan, ranks.rank, ranks.count)
            for ids in (split.train, split.val)
        )
        ranks.from_leader(lambda: self._rehearse(network, plan, val))
        earlier_warnings = Status.read(self.run).warnings if start.saved else ()

        def write_status(state: State, execution: Execution) -> None:
            Status(
                steps=state.step,
                skipped_steps=state.skipped_steps,
                seconds=state.seconds,
                device=f"{ranks.count} x " * (ranks.count > 1) + self.device.name,
                execution=str(execution),
                warnings=tuple(dict.fromkeys([*earlier_warnings, *self.log.warnings])),
            ).write(self.run)

        engine, cache = self.config.engine, cache_folder(self.config)
        trainer = Trainer(self.run, plan, engine, cache, self.device, ranks, self.log, write_status)
        trainer.train(
            network, start.fit, (train, val if val.cases else None), start.state, start.saved
        )

    def _rehearse(self, network: UNet, plan: Plan, val: Sampler) -> None:
        """A validation that cannot fit must fail now, and not after a day of training."""
        if val.cases:
            shape = np.max([case.header.shape[1:] for case in val.cases], axis=0).tolist()
            placement = self._segmenter([Model(plan, network)]).rehearse(shape)
            self.log(Note(f"Rehearsed the validation of the largest scan: {placement}."))

    def _finish(self, network: UNet, start: _Start) -> Result:
        metrics = self.run.metrics
        if start.state.is_finished and self.run.model.exists() and metrics.exists():
            return Result(self.run.folder, self.run.validation, json.loads(read_text(metrics)))
        case_stats = start.dataset_stats.case_stats
        trained_on = {case_stats[case].image_digest for case in start.dataset_stats.split.train}
        trained_on |= start.source.trained_on if start.source else set()
        write_model(self.run.model, Model(start.plan, network, frozenset(trained_on)))
        self.device.release_memory()
        choose = self.shared_plan is None
        return validate_run(
            self.run, self.run.validation, self._segmenter, self.log, choose_filter=choose
        )

    def _segmenter(self, models: Sequence[Model]) -> Segmenter:
        precision = self.device.precision(self.config.engine.precision)
        return Segmenter(models, self.device, precision, self.log, scratch=self.run.folder)

    def _warn_of_lost_classes(self, cached: Mapping[str, CachedCase], plan: Plan) -> None:
        for number, name in enumerate(plan.labelling.names):
            if cases := [case.id for case in cached.values() if number in case.header.lost]:
                self.log(
                    WarningEvent(
                        f"{join_truncated(cases)}: {name} is too small for the working grid, "
                        "or lies in the "
                        "image's empty border. If it is small, set a finer data.spacing."
                    )
                )


def _describe(plan: Plan, state: State, saved: Checkpoint | None) -> str:
    if saved and state.is_finished:
        return f"This run has spent its budget of {state.budget}. Give a larger one to go on."
    if saved and state.budget != saved.state.budget:
        return (
            f"The budget has grown to {state.budget}. Resuming at step {state.step}, with the "
            "learning rate warmed up again."
        )
    if saved:
        return f"Resuming at step {state.step}, after {format_duration(round(state.seconds))}."
    network, split = plan.network, plan.split
    assert split is not None
    return (
        f"{len(split.train)} cases to train on and {len(split.val)} held out. "
        f"{'2.5D' if network.slices else '3D'} U-Net of {network.stages[0].features} to "
        f"{network.stages[-1].features} features, {plan.recipe.batch_size} patches of "
        f"{format_axes(plan.patch)} a step, for {state.budget}."
    )
