"""Writes a validation folder's metrics and report, and says what they hold."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from segtrain.evaluation.report import Report, write_report
from segtrain.evaluation.summary import Summary, break_down, summarise, write_results
from segtrain.events import WarningEvent, WarningLog
from segtrain.runs.folder import Run
from segtrain.runs.history import read_history
from segtrain.runs.status import Status
from segtrain.units import format_duration
from segtrain.validation.scoring import CaseScorer, Predict, Scores


@dataclass(frozen=True)
class Result:
    """What `train` and `validate` return."""

    run: Path | None  # the run folder or model file; None for several, or another tool's masks
    folder: Path  # holds report.html, and metrics.json, cases.csv and masks/ if anything was scored
    metrics: dict[str, Any] | None  # as in metrics.json; None if nothing was held out

    @property
    def mean_dice(self) -> float | None:
        return self.metrics["mean_dice"] if self.metrics else None


def publish(
    scorer: CaseScorer,
    run: Path | None,
    scores: Scores | None,
    filtered: Sequence[int],
    masks: Predict,
) -> Result:
    """Write the metrics and the report, whose pictures take their predictions from `masks`.

    Of the `filtered` classes, only the largest component was kept.
    """
    folder, names = scorer.folder, scorer.labelling.names
    summary = _summarise(scorer, scores) if scores else None
    unfiltered = summarise(scores.unfiltered, names) if scores and scores.unfiltered else None
    if summary:
        _warn_of_missed_classes(summary, scorer.log)
    parts = (Run(run).folds() or [Run(run)]) if run and run.is_dir() else []
    statuses = [Status.read(part) for part in parts]
    earlier = [warning for status in statuses for warning in status.warnings]
    if parts and parts[0] in (parent := Run(parts[0].folder.parent)).folds():
        earlier = [*Status.read(parent).warnings, *earlier]
    decisions = Run(run).read_plan().decisions if run and parts else ()
    largest_only = [names[number] for number in filtered]
    report = Report(
        title=run.resolve().name if run else folder.name,
        summary=summary,
        unfiltered=unfiltered,
        examples=scorer.examples(scores, masks) if scores else [],
        histories={part.folder.name: read_history(part.history) for part in parts},
        decisions=[(d.setting, d.value, d.reason) for d in decisions],
        warnings=list(dict.fromkeys([*earlier, *scorer.log.warnings])),
        facts=list(_facts(statuses, largest_only)),
        pictures=scores.pictures if scores else {},
    )
    write_report(folder / "report.html", report)
    extra: dict[str, Any] = {"largest_component_only": largest_only}
    if scorer.log.trained_on:
        extra["trained_on"] = list(scorer.log.trained_on)
    if unfiltered:
        extra["mean_dice_with_all_components"] = unfiltered.mean_dice
    return Result(run, folder, write_results(folder, summary, extra) if summary else None)


def _summarise(scorer: CaseScorer, scores: Scores) -> Summary:
    summary, options = summarise(scores.final, scorer.labelling.names), scorer.options
    by = break_down(summary, options.by, options.values_of(scores.cases)) if options.by else None
    return replace(summary, tolerance_mm=options.tolerance_mm, by=by)


def _warn_of_missed_classes(summary: Summary, log: WarningLog) -> None:
    classes = summary.classes
    if missed := [name for name, own in classes.items() if own.labelled and not own.overlapping]:
        is_empty = not any(own.metrics["predicted_ml"].mean for own in classes.values())
        what = "predicts only background" if is_empty else f"never finds {', '.join(missed)}"
        remedy = "Look at the masks with `segtrain check`, or train longer."
        log(WarningEvent(f"The model {what}. {remedy}"))


def _facts(statuses: Sequence[Status], largest_only: Sequence[str]) -> Iterator[tuple[str, str]]:
    if steps := sum(status.steps for status in statuses):
        if len(statuses) > 1:
            yield "Folds", str(len(statuses))
        yield "Training time", format_duration(round(sum(status.seconds for status in statuses)))
        skipped = sum(status.skipped_steps for status in statuses)
        yield "Steps", f"{steps:,} ({skipped} skipped)" if skipped else f"{steps:,}"
        yield "Device", statuses[0].device
        yield "Execution", statuses[0].execution
    if largest_only:
        yield "Largest component only", ", ".join(largest_only)
