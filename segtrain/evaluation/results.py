"""From scored cases to a validation folder: its metrics, its report and its masks."""

from collections.abc import Collection, Iterator, Sequence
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
    METRICS_FILE,
    SUMMARY_TABLE,
    TABLE,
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
HELD_OUT = frozenset([digest("held out")])  # the origin of RUN/validation, wherever the run moves


@dataclass(frozen=True)
class Result:
    """What `train` and `validate` return."""

    run: Path | None  # the run folder or model file; None for several, or another tool's masks
    folder: Path  # holds report.html, and the scores, figures and masks if anything was scored
    metrics: dict[str, Any] | None  # as in metrics.json; None if nothing was held out

    @property
    def mean_dice(self) -> float | None:
        return self.metrics["mean_dice"] if self.metrics else None


@dataclass(frozen=True)
class Destination:
    """Where results go, and the run that they belong to."""

    run: Path | None
    folder: Path
    files: ResultFolder

    @classmethod
    def own(cls, run: Run) -> "Destination":
        return cls(run.folder, run.validation, result_files(HELD_OUT, has_masks=True))


def result_files(origin: Origin, has_masks: bool) -> ResultFolder:
    patterns = [f"{PREVIEWS}/*.png", FIGURE_PATTERN]
    if has_masks:
        patterns.append(f"{MASKS}/**/*.nii.gz")
    tables = (METRICS_FILE, TABLE, SUMMARY_TABLE)
    return ResultFolder(Tag("validate", origin), REPORT, tables, tuple(patterns))


def evaluate(
    evaluation: Evaluation,
    predict: Predict,
    destination: Destination,
    largest_only: Sequence[int],
    loaded: Iterator[LoadedCase] | None = None,
) -> Result:
    """Score the cases and publish the results. If a case is refused, nothing is written."""
    with staging_folder(destination.folder) as stage:
        scored = evaluation.score(predict, stage, largest_only, loaded=loaded)
        masks = evaluation.saved(stage) if evaluation.models else predict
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

    The report's examples take their predictions from `masks`.
    """
    run, log, names = destination.run, evaluation.log, evaluation.reader.labelling.names
    scored, trained_on = _without_trained_on(evaluation, with_patients(evaluation, scored))
    summary = unfiltered = metrics = None
    if scored:
        summary = _summarise(evaluation, [each.score for each in scored])
        _warn_of_dead_classes(summary, log)
    if scored and largest_only:
        unfiltered = summarise([replace(s.score, classes=s.unfiltered) for s in scored], names)
    parts = (Run(run).folds() or [Run(run)]) if run and run.is_dir() else []
    statuses = [Status.read(part) for part in parts]
    earlier = [warning for status in statuses for warning in status.warnings]
    if parts and parts[0] in Run(parts[0].folder.parent).folds():
        earlier = [*Status.read(Run(parts[0].folder.parent)).warnings, *earlier]
    decisions = Run(run).read_plan().decisions if run and parts else ()
    filtered = [names[number] for number in largest_only]
    are_trained_on = any(each.score.case in trained_on for each in scored)
    report = Report(
        title=run.resolve().name if run else destination.folder.name,
        summary=summary,
        unfiltered=unfiltered,
        examples=_examples(evaluation, scored, masks, largest_only),
        histories={part.folder.name: read_history(part.history) for part in parts},
        decisions=[(d.setting, d.value, d.reason) for d in decisions],
        warnings=list(dict.fromkeys([*earlier, *log.warnings])),
        facts=list(_facts(statuses, filtered)),
        pictures={each.score.case: each.pictures for each in scored},
        methods=describe_methods(evaluation, summary, filtered, are_trained_on) if summary else "",
    )
    write_report(stage / REPORT, report)
    extra: dict[str, Any] = {
        "made_from": evaluation.made_from.model_dump(),
        "largest_component_only": filtered,
    }
    if trained_on:
        extra["trained_on"] = trained_on
    if unfiltered:
        extra["mean_dice_with_all_components"] = unfiltered.mean_dice
    if summary:
        metrics = write_results(stage, summary, extra)
    destination.files.deliver(stage, destination.folder, log)
    return Result(run, destination.folder, metrics)


def with_patients(evaluation: Evaluation, scored: Sequence[ScoredCase]) -> list[ScoredCase]:
    """The scores with each case's patient, which is settled only once all the scans are read."""
    images = {each.score.case: each.image_digest for each in scored}
    dicom_ids = {each.score.case: each.patient_digest for each in scored}
    cases = [case for case in evaluation.cases if case.id in images]
    known = {case.id: case for case in join_by_scans(cases, images, dicom_ids)}
    named = []
    for each in scored:
        case = known[each.score.case]
        named.append(
            replace(each, score=replace(each.score, group=case.group, patient=case.patient))
        )
    return named


def _without_trained_on(
    evaluation: Evaluation, scored: list[ScoredCase]
) -> tuple[list[ScoredCase], list[str]]:
    """The cases to report, and the ids of those that a model, or its source, was trained on."""
    seen = [
        each.score.case
        for each in scored
        if any(
            each.image_digest in m.trained_on for m in evaluation.models.get(each.score.case, ())
        )
    ]
    new = [each for each in scored if each.score.case not in seen]
    if seen:
        found = f"{len(seen)} of these {len(scored)} cases were trained on ({join_truncated(seen)})"
        effect = "they are left out of the scores" if new else "these are training scores"
        evaluation.log(WarningEvent(f"{found}, so {effect}."))
    return new or scored, seen


def _summarise(evaluation: Evaluation, scores: Sequence[CaseScore]) -> Summary:
    summary, options = summarise(scores, evaluation.reader.labelling.names), evaluation.options
    ids = {score.case for score in scores}
    values = {c: value for c, value in options.values_of(evaluation.cases).items() if c in ids}
    by = break_down(summary, options.by, values) if options.by else None
    folds = _folds(evaluation, ids)
    pooled = break_down(summary, "fold", folds) if len(set(folds.values())) > 1 else None
    return replace(summary, tolerance_mm=options.tolerance_mm, by=by, folds=pooled)


def _folds(evaluation: Evaluation, ids: Collection[str]) -> dict[str, str]:
    """The number of the fold that predicted each case, unless several did."""
    models = {case: evaluation.models.get(case, ()) for case in ids}
    if any(len(own) != 1 for own in models.values()):
        return {}
    return {case: own[0].path.parent.name.removeprefix("fold_") for case, own in models.items()}


def _warn_of_dead_classes(summary: Summary, on_event: OnEvent) -> None:
    classes = summary.classes
    missed = [name for name, own in classes.items() if own.labelled and not own.overlapping]
    if missed:
        is_empty = not any(own.metrics["predicted_ml"].mean for own in classes.values())
        what = f"never finds {', '.join(missed)}"
        if is_empty:
            what = f"predicts only background, and so {what}"
        remedy = "Look at the masks with `segtrain check`, or train longer."
        on_event(WarningEvent(f"The model {what}. {remedy}"))
    untested = [name for name, own in classes.items() if not own.labelled]
    if untested:
        found = f"No scored case has {', '.join(untested)} in its reference mask"
        effect = "the mean Dice does not show whether the model ever finds it"
        on_event(WarningEvent(f"{found}, so it is never tested: {effect}."))


def _examples(
    evaluation: Evaluation,
    scored: Sequence[ScoredCase],
    masks: Predict,
    largest_only: Sequence[int],
) -> list[tuple[str, CaseScore, str]]:
    """The worst, the median and the best case, or as many of them as differ."""
    cases = {case.id: case for case in evaluation.cases}
    ranked = [each.score for each in scored if each.score.mean_dice is not None]
    ranked.sort(key=lambda score: score.mean_dice or 0)
    roles = {len(ranked) // 2: "Median", len(ranked) - 1: "Best", 0: "Worst"} if ranked else {}
    examples = []
    for place, role in sorted(roles.items()):
        score = ranked[place]
        case, scan, truth = evaluation.reader.load(cases[score.case])
        labels = keep_largest(masks(case, scan), largest_only)
        worst, channels = score.worst_first[0], evaluation.channels
        picture = draw_class(scan.volume, truth, labels, worst, channels=channels)
        examples.append((role, score, picture))
    return examples


def _facts(statuses: Sequence[Status], largest_only: Sequence[str]) -> Iterator[tuple[str, str]]:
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
