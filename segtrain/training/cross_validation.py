"""The folds of a cross-validation: their shared plan, and their pooled result.

Folds may be separate jobs that run at once, so planning and pooling hold the parent run's lock.
"""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from segtrain.config import Config, apply_overrides
from segtrain.data.dataset_stats import DatasetStats, measure_dataset, refuse_bad_folds
from segtrain.data.discovery.cases import Dataset
from segtrain.data.splits import fold_config, given_fold, without_fixed_validation
from segtrain.errors import InputError, refuse_errors
from segtrain.evaluation.results import Result
from segtrain.events import Note, WarningLog, announce
from segtrain.plan import Plan
from segtrain.planning.fine_tuning import read_source
from segtrain.planning.planner import make_plan
from segtrain.runs.folder import Run, Status
from segtrain.runs.resuming import (
    changed_keys,
    read_config,
    refuse_other_config,
    refuse_other_data,
    write_config,
)
from segtrain.training.finishing import pool_folds
from segtrain.training.run import Trainer


def cross_validate(
    trainer: Trainer, run: Run, config: Config, dataset: Dataset, restart: bool
) -> Result:
    if config.data.fold == "all":
        raise InputError("--cv holds each fold out in turn, and data.fold is `all`. Drop one.")
    ranks, log = trainer.ranks, trainer.log
    dataset = without_fixed_validation(dataset)
    if not config.is_one_fold:
        for number in range(len(dataset.folds)):
            given_fold(dataset, number)  # This refuses an empty fold before any scan is read.
    most_folds = len(dataset.folds) or config.data.folds  # There may be too few patients for all.
    measured: dict[object, DatasetStats] = {}  # by fold, so that training need not measure again

    def shared_plan() -> tuple[Plan, int]:
        """Return the plan of the folds trained so far, or a new one, and the number of folds.

        All folds must have the same plan to predict as an ensemble.
        """
        with run.locked(log, wait=True):
            if restart and (not config.is_one_fold or run.checkpoint.exists()):
                for fold in run.folds():
                    with fold.locked(log):  # Refuses if a fold is being trained.
                        pass
                run.set_aside(log)
            for number in range(max(most_folds, len(run.folds()))):
                fold = run.fold(number)
                starts_over = restart and number == config.data.fold
                if (fold.checkpoint.exists() or fold.model.exists()) and not starts_over:
                    of_fold = fold_config(config, number, most_folds)
                    plan, measured[number] = _earlier_plan(run, of_fold, number, dataset, log)
                    refuse_bad_folds(config, measured[number])
                    write_config(run, config)
                    return plan, measured[number].fold_count
            plan, measured[config.data.fold] = _new_plan(trainer, run, config, dataset)
            return plan, measured[config.data.fold].fold_count

    plan, count = ranks.from_rank_zero(shared_plan)
    restore = run.file_restorer(log) if ranks.is_rank_zero else None
    for number in [config.data.fold] if config.is_one_fold else range(count):
        log(Note(f"Fold {number}, of 0 to {count - 1}."))
        fold_trainer = replace(trainer, log=WarningLog(log), shared_plan=plan)
        result = fold_trainer.train(
            run.fold(number),
            fold_config(config, number, count),
            dataset,
            restart and config.is_one_fold,
            measured.pop(number, None),
        )
        if restore:
            restore()
    return ranks.from_rank_zero(lambda: _pool(trainer, run, config, count)) or result


def _earlier_plan(
    run: Run, config: Config, trained_fold: int, dataset: Dataset, log: WarningLog
) -> tuple[Plan, DatasetStats]:
    fold = run.fold(trained_fold)
    refuse_other_config(fold, config)
    # Other cases would make other folds, and the pooled result would mix the two.
    plan = fold.read_plan()
    stats = measure_dataset(config, dataset, log, started=plan)
    refuse_errors(stats.findings)
    refuse_other_data(fold, config, stats.split_manifest)
    if not run.plan.exists():
        run.write_plan(plan.replace(split=stats.all_cases))
    return plan, stats


def _new_plan(
    trainer: Trainer, run: Run, config: Config, dataset: Dataset
) -> tuple[Plan, DatasetStats]:
    log = trainer.log
    source = read_source(config, log)
    stats = measure_dataset(config, dataset, log, source=source.plan if source else None)
    announce(stats.findings, log)
    refuse_bad_folds(config, stats)
    folds = stats.fold_count
    if run.plan.exists():  # Another job has made it, and may have no checkpoint yet.
        before, plan = read_config(run), run.read_plan()
        now = apply_overrides(config, [f"data.fold={before.data.fold}"])
        is_same = before.train == now.train and not changed_keys(before, now)
        if is_same and plan.split == stats.all_cases:
            return plan, stats
        if any(fold.is_locked() for fold in run.folds()):
            refuse_other_config(run, now)
            refuse_other_data(run, now, stats.all_cases)
            return plan, stats
    plan = make_plan(config, stats, trainer.device, log, source, trainer.ranks.count)
    plan = plan.replace(folds=folds)
    write_config(run, config)
    Status(warnings=tuple(log.warnings)).write(run)  # Any job may write the report.
    run.write_plan(plan.replace(split=stats.all_cases))
    for fold in run.folds()[folds:]:  # Remove empty folds left by a larger data.folds.
        with suppress(OSError):
            fold.folder.rmdir()
    for number in range(folds):
        run.fold(number).folder.mkdir(exist_ok=True)
    return plan, stats


def _pool(trainer: Trainer, run: Run, config: Config, folds: int) -> Result | None:
    with run.locked(trainer.log, wait=True):
        return pool_folds(run, folds, partial(trainer.segmenter_of_files, config, run), trainer.log)
