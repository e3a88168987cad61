"""Turning scored cases into a validation folder, with its metrics, report and masks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from segtrain.data.discovery.patients import join_by_scans
from segtrain.errors import join_truncated
from segtrain.evaluation.methods import describe_methods
from segtrain.evaluation.scoring import MASKS, PREVIEWS, Evaluation, LoadedCase, Predict, ScoredCase
from segtrain.events import OnEvent, WarningEvent
from segtrain.hashing import digest
from segtrain.inference.postprocessing import keep_largest
from segtrain.metrics.scores import CaseScore
from segtrain.metrics.summary import (
    CASES_TABLE,
    METRICS_FILE,
    SUMMARY_TABLE,
    Summary,
    break_down,
    summarise,
    write_results,
)
from segtrain.outputs import Origin, ResultFolder, Tag, staging_folder
from segtrain.report.pictures import draw_class
from segtrain.report.plots import FIGURE_PATTERN
from segtrain.report.validation_page import Report, write_report
from segtrain.runs.folder import Run, Status
from segtrain.runs.history import read_history
from segtrain.units import format_duration

REPORT = "report.html"
# The origin in the provenance tags of RUN/validation. It is constant, so that a run can be moved.
HELD_OUT = frozenset([digest("held out")])


@dataclass(frozen=True)
class Result:
    """What `train` and `validate` return: the scores, and where the report was written.

    Attributes:
        run: The run folder or model file that was scored. It is None for an ensemble of several
            runs, and when existing masks were scored with `predictions`.
        folder: The folder that contains report.html. If any case was scored, it also contains
            metrics.json, cases.csv, summary.csv, the figures and any masks that were predicted.
        metrics: The content of metrics.json (see docs/reference/metrics.md). It is None if no
            case was held out.

    Example:
        >>> result = segtrain.validate("runs/demo")
        >>> result.folder.name
        'validation'
        >>> (result.folder / "report.html").is_file()
        True
        >>> result.metrics["surface_tolerance_mm"]
        2.0
        >>> 0 <= result.mean_dice <= 1
        True
    """

    run: Path | None
    folder: Path
    metrics: dict[str, Any] | None

    @property
    def mean_dice(self) -> float | None:
        """The Dice averaged over cases and then over classes. None if nothing was scored."""
        return self.metrics["mean_dice"] if self.metrics else None


@dataclass(frozen=True)
class Destination:
    """The folder to write results to, and the run that they belong to."""

    run: Path | None
    folder: Path
    files: ResultFolder

    @classmethod
    def own(cls, run: Run) -> "Destination":
        """The run's `validation` folder, for its held-out results."""
        return cls(run.folder, run.validation, result_files(HELD_OUT, has_masks=True))


def result_files(origin: Origin, has_masks: bool) -> ResultFolder:
    """Describe the files of a validation folder, which a later validation may replace."""
    patterns = [f"{PREVIEWS}/*.png", FIGURE_PATTERN]
    if has_masks:
        patterns.append(f"{MASKS}/**/*.nii.gz")
    tables = (METRICS_FILE, CASES_TABLE, SUMMARY_TABLE)
    return ResultFolder(Tag("validate", origin), REPORT, tables, tuple(patterns))


def evaluate(
    evaluation: Evaluation,
    predict: Predict,
    destination: Destination,
    largest_only: Sequence[int],
    loaded: Iterator[LoadedCase] | None = None,
) -> Result:
    """Score the cases and publish the results. If any case is invalid, nothing is written."""
    with staging_folder(destination.folder) as stage:
        scored = evaluation.score(predict, stage, largest_only, loaded=loaded)
        masks = evaluation.from_saved_masks(stage) if evaluation.models else predict
        return publish(evaluation, scored, masks, stage, destination, largest_only)


def publish(
    evaluation: Evaluation,
    scored: Sequence[ScoredCase],
    masks: Predict,
    stage: Path,
    destination: Destination,
    largest_only: Sequence[int],
) -> Result:
    """Add the metrics and the report to `stage`, and move it all to the destination.

    `masks` supplies the predictions for the report's example pictures.
    """
    run = destination.run
    names = evaluation.reader.labelling.names
    filtered_names = [names[index] for index in largest_only]
    scored, trained_on = _without_trained_on(evaluation, with_patients(evaluation, scored))
    extra: dict[str, Any] = {
        "made_from": evaluation.made_from.model_dump(),
        "largest_component_only": filtered_names,
    }
    if trained_on:
        extra["trained_on"] = trained_on
    summary = unfiltered = None
    methods = ""
    if scored:
        summary = _summarise(evaluation, [case.score for case in scored])
        _warn_of_missed_and_untested_classes(summary, evaluation.log)
        are_trained_on = any(case.score.case in trained_on for case in scored)
        methods = describe_methods(evaluation, summary, filtered_names, are_trained_on)
    if scored and largest_only:
        all_components = [replace(case.score, classes=case.unfiltered) for case in scored]
        unfiltered = summarise(all_components, names)
        extra["mean_dice_with_all_components"] = unfiltered.mean_dice

    parts = (Run(run).folds() or [Run(run)]) if run and run.is_dir() else []
    statuses = [Status.read(part) for part in parts]
    decisions = Run(run).read_plan().decisions if run and parts else ()
    examples = _examples(evaluation, scored, masks, largest_only)
    warnings = [*_training_warnings(parts, statuses), *evaluation.log.warnings]
    report = Report(
        title=run.resolve().name if run else destination.folder.name,
        summary=summary,
        unfiltered=unfiltered,
        examples=examples,
        histories={part.folder.name: read_history(part.history) for part in parts},
        decisions=[(decision.setting, decision.value, decision.reason) for decision in decisions],
        warnings=list(dict.fromkeys(warnings)),
        facts=list(_facts(statuses, filtered_names)),
        pictures={case.score.case: case.pictures for case in scored},
        methods=methods,
    )
    write_report(stage / REPORT, report)
    metrics = write_results(stage, summary, extra) if summary else None
    destination.files.deliver(stage, destination.folder, evaluation.log)
    return Result(run, destination.folder, metrics)


def with_patients(evaluation: Evaluation, scored: Sequence[ScoredCase]) -> list[ScoredCase]:
    """Add each case's patient and group, which are only known after all the scans are read."""
    image_digests = {result.score.case: result.image_digest for result in scored}
    patient_digests = {result.score.case: result.patient_digest for result in scored}
    cases = [case for case in evaluation.cases if case.id in image_digests]
    by_id = {case.id: case for case in join_by_scans(cases, image_digests, patient_digests)}
    updated = []
    for result in scored:
        case = by_id[result.score.case]
        score = replace(result.score, group=case.group, patient=case.patient)
        updated.append(replace(result, score=score))
    return updated


def _without_trained_on(
    evaluation: Evaluation, scored: list[ScoredCase]
) -> tuple[list[ScoredCase], list[str]]:
    """Leave out the cases that a model was trained or pretrained on, unless that leaves none.

    Returns:
        The cases to report, and the ids of the cases that were trained on.
    """
    unseen, seen_ids = [], []
    for result in scored:
        models = evaluation.models.get(result.score.case, ())
        if any(result.image_digest in model.trained_on for model in models):
            seen_ids.append(result.score.case)
        else:
            unseen.append(result)
    if seen_ids:
        count = f"{len(seen_ids)} of these {len(scored)} cases"
        effect = "they are left out of the scores" if unseen else "these are training scores"
        message = f"{count} were trained on ({join_truncated(seen_ids)}), so {effect}."
        evaluation.log(WarningEvent(message))
    return unseen or scored, seen_ids


def _summarise(evaluation: Evaluation, scores: Sequence[CaseScore]) -> Summary:
    """Summarise the scores: overall, by the column of `--by`, and by fold."""
    options = evaluation.options
    summary = summarise(scores, evaluation.reader.labelling.names)
    by_column = by_fold = None
    if options.by:
        values = options.values_of(evaluation.cases)
        by_column = break_down(summary, options.by, {s.case: values[s.case] for s in scores})
    models = {score.case: evaluation.models.get(score.case, ()) for score in scores}
    if all(len(ensemble) == 1 for ensemble in models.values()):
        folds = {case: model.path.parent.name for case, [model] in models.items()}
        folds = {case: name.removeprefix("fold_") for case, name in folds.items()}
        if len(set(folds.values())) > 1:
            by_fold = break_down(summary, "fold", folds)
    return replace(summary, tolerance_mm=options.tolerance_mm, by=by_column, folds=by_fold)


def _warn_of_missed_and_untested_classes(summary: Summary, on_event: OnEvent) -> None:
    classes = summary.classes
    missed = [name for name, stats in classes.items() if stats.labelled and not stats.overlapping]
    if missed:
        problem = f"never finds {', '.join(missed)}"
        if not any(stats.metrics["predicted_ml"].mean for stats in classes.values()):
            problem = f"predicts only background, and so {problem}"
        remedy = "Look at the masks with `segtrain check`, or train longer."
        on_event(WarningEvent(f"The model {problem}. {remedy}"))
    untested = [name for name, stats in classes.items() if not stats.labelled]
    if untested:
        problem = f"No scored case has {', '.join(untested)} in its reference mask"
        effect = "the mean Dice does not show whether the model ever finds it"
        on_event(WarningEvent(f"{problem}, so it is never tested: {effect}."))


def _training_warnings(parts: Sequence[Run], statuses: Sequence[Status]) -> Iterator[str]:
    """The warnings stored during training. For folds, those of the whole run come first."""
    if parts:
        parent = Run(parts[0].folder.parent)
        if parts[0] in parent.folds():
            yield from Status.read(parent).warnings
    for status in statuses:
        yield from status.warnings


def _examples(
    evaluation: Evaluation,
    scored: Sequence[ScoredCase],
    masks: Predict,
    largest_only: Sequence[int],
) -> list[tuple[str, CaseScore, str]]:
    """Draw the worst, the median and the best case. With under three cases there are fewer."""
    cases = {case.id: case for case in evaluation.cases}
    ranked = [result.score for result in scored if result.score.mean_dice is not None]
    ranked.sort(key=lambda score: score.mean_dice or 0)
    roles = {len(ranked) // 2: "Median", len(ranked) - 1: "Best", 0: "Worst"} if ranked else {}
    examples = []
    for rank, role in sorted(roles.items()):
        score = ranked[rank]
        case, scan, truth = evaluation.reader.load(cases[score.case])
        labels = keep_largest(masks(case, scan), largest_only)
        worst = score.worst_first[0]
        picture = draw_class(scan.volume, truth, labels, worst, channels=evaluation.channels)
        examples.append((role, score, picture))
    return examples


def _facts(statuses: Sequence[Status], largest_only: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The names and values in the report's section about the run."""
    steps = sum(status.steps for status in statuses)
    if steps:
        if len(statuses) > 1:
            yield "Folds", str(len(statuses))
        yield "Training time", format_duration(round(sum(status.seconds for status in statuses)))
        skipped = sum(status.skipped_steps for status in statuses)
        yield "Steps", f"{steps:,} ({skipped} skipped)" if skipped else f"{steps:,}"
        yield "Device", statuses[0].device
        yield "Execution", statuses[0].execution
    if largest_only:
        yield "Largest component only", ", ".join(largest_only)
