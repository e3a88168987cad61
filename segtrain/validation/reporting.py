"""Writes a validation folder's metrics and report, and says what they hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segtrain.evaluation.figures import Views
from segtrain.evaluation.metrics import CaseScore
from segtrain.evaluation.report import Report, write_report
from segtrain.evaluation.summary import FORMAT_VERSION, Summary, summarise, write_results
from segtrain.events import WarningEvent, WarningLog
from segtrain.plan import Labelling
from segtrain.runs.folder import Run
from segtrain.runs.status import Status
from segtrain.training.history import read_history
from segtrain.units import format_duration
from segtrain.validation.scoring import Scores


@dataclass(frozen=True)
class Result:
    """What `train` and `validate` return."""

    run: Path | None  # the run folder or model file; None for another tool's masks
    folder: Path  # holds report.html, and metrics.json, cases.csv and masks/ if anything was scored
    metrics: dict[str, Any] | None  # as in metrics.json; None if nothing was held out

    @property
    def mean_dice(self) -> float | None:
        return self.metrics["mean_dice"] if self.metrics else None


def publish(
    folder: Path,
    run: Path | None,
    labelling: Labelling,
    scores: Scores | None,
    examples: Sequence[tuple[str, CaseScore, Views]],
    largest_only: Sequence[int],
    log: WarningLog,
) -> Result:
    summary = summarise(scores.final, labelling.names) if scores else None
    unfiltered = (
        summarise(scores.unfiltered, labelling.names) if scores and scores.unfiltered else None
    )
    if summary:
        _warn_of_missed_classes(summary, log)
    parts = (Run(run).folds() or [Run(run)]) if run and run.is_dir() else []
    statuses = [Status.read(part) for part in parts]
    earlier = [warning for status in statuses for warning in status.warnings]
    if parts and parts[0] in (parent := Run(parts[0].folder.parent)).folds():
        earlier[:0] = Status.read(parent).warnings
    decisions = Run(run).read_plan().decisions if run and parts else ()
    filtered = [labelling.names[number] for number in largest_only]
    report = Report(
        title=run.resolve().name if run else folder.name,
        summary=summary,
        unfiltered=unfiltered,
        examples=examples,
        histories={part.folder.name: read_history(part.history) for part in parts},
        decisions=[(d.setting, d.value, d.reason) for d in decisions],
        warnings=list(dict.fromkeys([*earlier, *log.warnings])),
        facts=_facts(statuses) + [("Largest component only", ", ".join(filtered))] * bool(filtered),
    )
    write_report(folder / "report.html", report)
    if summary is None:
        return Result(run, folder, None)
    extra: dict[str, Any] = {"largest_component_only": filtered}
    if unfiltered:
        extra["mean_dice_with_all_components"] = unfiltered.mean_dice
    write_results(folder, summary, extra)
    return Result(run, folder, {"format_version": FORMAT_VERSION} | extra | summary.to_json())


def _warn_of_missed_classes(summary: Summary, log: WarningLog) -> None:
    outcomes = {name: own.outcomes for name, own in summary.classes.items()}
    if missed := [name for name, own in outcomes.items() if own["missed"] and not own["found"]]:
        is_empty = not any(own["found"] or own["spurious"] for own in outcomes.values())
        what = "predicts only background" if is_empty else f"never finds {', '.join(missed)}"
        log(
            WarningEvent(
                f"The model {what}. Look at the masks with `segtrain check`, or train longer."
            )
        )


def _facts(statuses: Sequence[Status]) -> list[tuple[str, str]]:
    if not any(status.steps for status in statuses):
        return []
    skipped = sum(status.skipped_steps for status in statuses)
    steps = f"{sum(status.steps for status in statuses):,}" + f" ({skipped} skipped)" * bool(
        skipped
    )
    return [
        *[("Folds", str(len(statuses)))] * (len(statuses) > 1),
        ("Training time", format_duration(round(sum(status.seconds for status in statuses)))),
        ("Steps", steps),
        ("Device", statuses[0].device),
        ("Execution", statuses[0].execution),
    ]
