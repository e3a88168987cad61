"""Preparing a run: measuring its data, making or loading its plan, and filling the cache."""

from dataclasses import dataclass

from segtrain.config import Config
from segtrain.custom.loading import copy_code_to_run
from segtrain.custom.loss import with_config_loss
from segtrain.custom.training import refuse_unresumable, with_config_network
from segtrain.data.cache import CachedCase, fill_cache
from segtrain.data.dataset_stats import DatasetStats, cache_folder, measure_dataset
from segtrain.data.discovery.cases import Dataset
from segtrain.device import Device
from segtrain.errors import InputError
from segtrain.events import Note, OnEvent, announce
from segtrain.model.building import seeded_network
from segtrain.model.model_file import ModelFile
from segtrain.model.network import SegmentationNetwork
from segtrain.plan import Plan, format_axes
from segtrain.planning.fine_tuning import read_source, reuse_weights
from segtrain.planning.memory import MemoryFit, fit_to_memory, memory_setting
from segtrain.planning.planner import make_plan
from segtrain.runs.budget import Budget, State
from segtrain.runs.folder import Run
from segtrain.runs.resuming import (
    refuse_other_config,
    refuse_other_data,
    with_stored_defaults,
    write_config,
)
from segtrain.training.checkpoint import Checkpoint, read_checkpoint
from segtrain.units import format_count, format_duration


@dataclass(frozen=True)
class Start:
    """Everything needed to start or resume a run. Rank 0 prepares it for all the ranks."""

    run: Run
    config: Config
    dataset_stats: DatasetStats
    plan: Plan
    state: State
    fit: MemoryFit
    saved: Checkpoint | None
    source: ModelFile | None  # the model to fine-tune

    def network(self, on_event: OnEvent) -> SegmentationNetwork:
        """Build the network, with the checkpoint's, the source model's or new weights."""
        network = seeded_network(self.plan.network, self.plan.seed)
        if self.saved:
            try:
                network.load_state_dict(self.saved.engine["network"])
            except RuntimeError as error:
                raise InputError(
                    f"{self.run.checkpoint} does not match the network in {self.run.plan}. "
                    "Restore this run's checkpoint, or start again with --restart."
                ) from error
            return network
        if not self.plan.network.custom_factory:  # A custom network may be pretrained.
            network.init_output_bias(self.dataset_stats.class_fractions)
        if self.source:
            reuse_weights(network, self.plan, self.source, on_event)
        return network

    @property
    def trained_on(self) -> frozenset[str]:
        """The digests of the images that this run learns from."""
        stats = self.dataset_stats
        labelled = (stats.case_stats[case] for case in stats.split.train)
        unlabelled = (stats.pool.stats[scan] for scan in self.pool)
        return frozenset(scan.image_digest for scan in (*labelled, *unlabelled))

    @property
    def pool(self) -> list[str]:
        """The unlabelled scans to use. Sorting by digest shuffles them reproducibly."""
        digests, spec = self.dataset_stats.pool.digests, self.plan.recipe.self_training
        return sorted(digests, key=digests.__getitem__)[: spec.scans] if spec else []

    @property
    def source_trained_on(self) -> frozenset[str]:
        """The digests of the images that a fine-tuned model saw before this run."""
        if self.saved:
            return self.saved.source_trained_on
        return self.source.trained_on if self.source else frozenset()

    def fill_cache(self, on_event: OnEvent) -> dict[str, CachedCase]:
        stats = self.dataset_stats
        cases = stats.cases((*stats.split.train, *stats.split.val))
        cases += [stats.pool.scans[scan] for scan in self.pool]
        case_stats = {**stats.case_stats, **stats.pool.stats}
        return fill_cache(
            cache_folder(self.config),
            cases,
            case_stats,
            self.plan,
            self.config.data.align,
            on_event,
        )


def config_to_train(run: Run, config: Config, cv: bool, restart: bool) -> Config:
    """Return `config` with the defaults stored by the run, or by the folds not being restarted."""
    if not restart:
        return with_stored_defaults(config, run.folds() if cv else [run])
    if cv and config.is_one_fold and config.data.fold != "all":
        return with_stored_defaults(
            config, [f for f in run.folds() if f != run.fold(config.data.fold)]
        )
    return config


def prepare(
    run: Run,
    config: Config,
    dataset: Dataset,
    device: Device,
    ranks: int,
    on_event: OnEvent,
    restart: bool,
    shared_plan: Plan | None,
    stats: DatasetStats | None,
) -> Start:
    """Plan a new run or load a saved one. The run's folder changes only after every check.

    A cross-validation passes `stats`, so that the data is not measured again.
    """
    saved = None if restart else _saved_checkpoint(run, config)
    state = State(budget=Budget.of(config.train))
    state = saved.state.with_budget(state.budget) if saved else state
    source = None if saved else read_source(config, on_event)
    fixed_plan = run.read_plan() if saved else shared_plan
    stats = stats or measure_dataset(
        config, dataset, on_event, fixed_plan, source.plan if source else None
    )
    announce(stats.findings, on_event)
    if saved and fixed_plan:
        plan = fixed_plan
        refuse_other_data(run, config, stats.split_manifest)
    elif shared_plan:
        plan = shared_plan.replace(split=stats.split_manifest)
    else:
        plan = make_plan(config, stats, device, on_event, source, ranks)
    network = with_config_network(plan.network, config, run.plan, on_event)
    if saved:
        refuse_unresumable(network, plan.network, saved.engine["network"], run)
    plan = with_config_loss(plan.replace(network=network), config.loss, on_event)
    saved_execution = None
    if saved and saved.setting == memory_setting(config.engine, device, ranks):
        saved_execution = saved.execution
    fit = fit_to_memory(plan, config.engine, device, ranks, saved_execution)
    start = Start(run, config, stats, plan, state, fit, saved, source)
    on_event(Note(_describe(plan, state, saved)))
    if not state.is_finished:
        start.fill_cache(on_event)

    if restart:
        run.set_aside(on_event)
    write_config(run, config)
    factory = plan.network.custom_factory
    if not saved:
        run.write_plan(plan)
    if not state.is_finished:
        if factory:
            copy_code_to_run(factory, run.folder)
        if plan.has_custom_code:  # The code's file may have moved or changed.
            run.write_plan(plan)
        run.scores.unlink(missing_ok=True)  # Pooling the folds must not use outdated scores.
    return start


def _saved_checkpoint(run: Run, config: Config) -> Checkpoint | None:
    if run.checkpoint.exists():
        run.read_plan()  # This refuses a newer format before anything else is read.
        refuse_other_config(run, config)
        return read_checkpoint(run.checkpoint)
    if run.model.exists():
        raise InputError(
            f"{run.folder} has a model but no checkpoint to resume from. Use --restart, which "
            "moves it aside, or give this run another name with name=NAME."
        )
    return None


def _describe(plan: Plan, state: State, saved: Checkpoint | None) -> str:
    if saved and state.is_finished:
        return f"This run has spent its budget of {state.budget}. Give a larger one to continue."
    if saved and state.budget != saved.state.budget:
        return (
            f"The budget has grown to {state.budget}. Resuming at step {state.step}, with the "
            "learning rate warmed up again."
        )
    if saved:
        return f"Resuming at step {state.step}, after {format_duration(round(state.seconds))}."
    network, split = plan.network, plan.split
    assert split is not None
    pool = plan.recipe.self_training
    cases = f"{format_count(len(split.train), 'case')} to train on"
    if pool:
        cases += f", {format_count(min(pool.scans, len(split.unlabelled)), 'unlabelled scan')}"
    return (
        f"{cases} and {len(split.val)} held out. "
        f"{network}, {plan.recipe.batch_size} patches of "
        f"{format_axes(plan.patch)} per step, for {state.budget}."
    )
