"""`segtrain train`: one run, or every fold of a cross-validation."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from segtrain.config import Config, apply_overrides, dump_config, load_config
from segtrain.dataset.dataset_stats import measure_dataset
from segtrain.dataset.splits import fold_count, without_fixed_validation
from segtrain.device import Device, find_device
from segtrain.discovery.cases import Dataset
from segtrain.discovery.finder import find_cases
from segtrain.errors import InputError, refuse_errors
from segtrain.events import Note, OnEvent, WarningLog, announce, ignore_event, log_event
from segtrain.files import write_text
from segtrain.plan import Plan
from segtrain.planning.planner import make_plan
from segtrain.planning.transfer import read_source
from segtrain.runs.folder import Run
from segtrain.runs.resuming import changed_keys, refuse_other_config, refuse_other_data
from segtrain.runs.status import Status
from segtrain.training.ranks import Ranks, is_leader, join_ranks
from segtrain.training.trainer import check_tensorboard
from segtrain.validation.held_out import pool_folds
from segtrain.validation.reporting import Result
from segtrain.workflows.fitting import Fitting


def train(
    config: Config | str | Path | Mapping[str, Any],
    *,
    restart: bool = False,
    cv: bool = False,
    on_event: OnEvent = log_event,
) -> Result:
    """Check the data, plan, train and validate. Called again, it resumes.

    `config` is a loaded config, or anything that `load_config` takes. `restart` moves an old run
    of the same name aside. `cv` trains every fold, or only that of an override `data.fold=N`.
    """
    config = config if isinstance(config, Config) else load_config(config)
    on_event = on_event if is_leader() else ignore_event
    check_tensorboard(config.engine)
    device = find_device(config.engine.device, config.engine.memory, on_event)
    dataset = find_cases(config.data)
    run = Run(config.output / config.name)
    if not restart and (run.checkpoint.exists() if cv else run.folds()):
        raise InputError(
            f"{run.folder} was trained {'without' if cv else 'with'} --cv. Do the same, or use "
            "--restart, or give this run another name with name=NAME."
        )
    with join_ranks(device) as ranks:
        if cv:
            return _cross_validate(run, config, dataset, device, ranks, restart, on_event)
        with _held_by_leader(run, ranks):
            return Fitting(run, config, dataset, device, ranks, WarningLog(on_event)).complete(
                restart
            )


@contextmanager
def _held_by_leader(run: Run, ranks: Ranks) -> Iterator[None]:
    with ExitStack() as stack:
        ranks.from_leader(lambda: stack.enter_context(run.locked()))
        yield


def _cross_validate(
    run: Run,
    config: Config,
    dataset: Dataset,
    device: Device,
    ranks: Ranks,
    restart: bool,
    on_event: OnEvent,
) -> Result:
    if config.data.fold == "all":
        raise InputError("--cv holds each fold out in turn, and data.fold is `all`. Drop one.")
    dataset = without_fixed_validation(dataset)
    count = fold_count(dataset, config.data.folds)
    is_one_fold = config.is_one_fold
    log = WarningLog(on_event)

    def plan_together() -> Plan:
        with run.locked(wait=True):
            if restart and (not is_one_fold or run.checkpoint.exists()):
                for fold in run.folds():
                    with fold.locked():  # Refuses if a fold is being trained.
                        pass
                run.set_aside(on_event)
            numbers = range(max(count, len(run.folds())))
            trained = [n for n in numbers if run.fold(n).checkpoint.exists()]
            if kept := [n for n in trained if not (restart and n == config.data.fold)]:
                return _earlier_plan(run, config, dataset, kept[0], log)
            return _shared_plan(run, config, dataset, count, device, ranks.count, log)

    def pool() -> Result | None:
        with run.locked(wait=True):
            folds = map(run.fold, range(count))
            if left := [fold.folder.name for fold in folds if not fold.metrics.exists()]:
                on_event(Note(f"The pooled result waits for {', '.join(left)}."))
                return None
            return pool_folds(run, log)

    plan = ranks.from_leader(plan_together)
    for number in [config.data.fold] if is_one_fold else range(count):
        on_event(Note(f"Fold {number}, of 0 to {count - 1}."))
        fold, own = run.fold(number), apply_overrides(config, [f"data.fold={number}"])
        with _held_by_leader(fold, ranks):
            fitting = Fitting(fold, own, dataset, device, ranks, WarningLog(log), plan)
            result = fitting.complete(restart and is_one_fold)
    return ranks.from_leader(pool) or result


def _earlier_plan(
    run: Run, config: Config, dataset: Dataset, trained_fold: int, log: WarningLog
) -> Plan:
    refuse_other_config(run, config, ignoring=frozenset(["data.fold"]))
    # Other cases would make other folds, and the pooled result would mix the two.
    its_config = apply_overrides(config, [f"data.fold={trained_fold}"])
    dataset_stats = measure_dataset(its_config, dataset, log)
    refuse_errors(dataset_stats.findings)
    refuse_other_data(run.fold(trained_fold), its_config, dataset_stats.cohort)
    write_text(run.config, dump_config(config))
    return run.read_plan()


def _shared_plan(
    run: Run,
    config: Config,
    dataset: Dataset,
    folds: int,
    device: Device,
    ranks: int,
    log: WarningLog,
) -> Plan:
    """One plan for all folds, made by the first job to come, so that they predict together."""
    dataset_stats = measure_dataset(config, dataset, log)
    announce(dataset_stats.findings, log)
    if run.plan.exists():
        before, plan = load_config(run.config), run.read_plan()
        is_same = before.train == config.train and plan.labelling == dataset_stats.labelling
        if is_same and set(changed_keys(before, config)) <= {"data.fold"}:
            return plan
    source = read_source(config, log)
    plan = make_plan(config, dataset_stats, device, log, source.plan if source else None, ranks)
    write_text(run.config, dump_config(config))
    Status(warnings=tuple(log.warnings)).write(run)  # For the reports, which other jobs may write.
    run.write_plan(plan.replace(split=None))
    for fold in run.folds()[folds:]:  # Planned for, under another data.folds, but never begun.
        with suppress(OSError):
            fold.folder.rmdir()
    for number in range(folds):
        run.fold(number).folder.mkdir(exist_ok=True)
    return plan
