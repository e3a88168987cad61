"""The validation report: report.html, a single offline file that shows how accurate a model is."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from segtrain.metrics.lesions import MIN_IOU, Lesions
from segtrain.metrics.scores import LESION_F1, PRIMARY_SCORES, SCORES, CaseScore, ClassScore
from segtrain.metrics.summary import FEW_PATIENTS, Summary
from segtrain.outputs import write_text
from segtrain.report.html import UNDEFINED, format_score, render
from segtrain.report.plots import (
    TRAINING_CHARTS,
    History,
    write_curves,
    write_score_plots,
    write_volume_plots,
)

CASE_SCORES = {name: spec for name, spec in SCORES.items() if spec.in_case_table}
LESION_COUNTS = ("found", "missed", "spurious")


@dataclass(frozen=True)
class Report:
    """Everything that the report shows."""

    title: str
    summary: Summary | None  # None when nothing was held out
    unfiltered: Summary | None  # the scores before non-largest components were removed
    # Each is "Worst", "Median" or "Best", the case, and a picture of its worst class.
    examples: Sequence[tuple[str, CaseScore, str]]
    histories: Mapping[str, History]  # by run or fold
    decisions: Sequence[tuple[str, str, str]]  # the planner's: setting, value, reason
    warnings: Sequence[str]
    facts: Sequence[tuple[str, str]]  # about the training: name, value
    pictures: Mapping[str, Mapping[int, str]] = field(default_factory=dict)  # by case and class
    methods: str = ""


def write_report(path: Path, report: Report) -> None:
    """Write the page, and write its plots to the folder `figures` beside it."""
    histories = {name: [history] for name, history in report.histories.items()}
    values = vars(report) | {"curves_uri": write_curves(path.parent, histories, TRAINING_CHARTS)}
    if report.summary:
        write_score_plots(path.parent, report.summary)
        values["volume_plots"] = write_volume_plots(path.parent, report.summary)
        values |= _score_values(report.summary)
    script = render("cases.js.j2")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = render("report.html.j2", **values, script=script, script_hash=script_hash)
    # A case may be named after a file whose name is not valid Unicode.
    write_text(path, page.encode(errors="replace").decode())


def _score_values(summary: Summary) -> dict[str, object]:
    multifocal = {name: stats for name, stats in summary.classes.items() if stats.is_multifocal}
    noun = "Lesions" if multifocal else "Components"
    lesion_columns = [f"{noun} {count}" for count in LESION_COUNTS]
    return {
        "names": list(summary.classes),
        "scores": SCORES,
        "primary_scores": PRIMARY_SCORES,
        "lesion_f1": LESION_F1,
        "multifocal": multifocal,
        "organs": [stats for stats in summary.classes.values() if not stats.is_multifocal],
        "lesions": sum((stats.lesions for stats in multifocal.values()), Lesions()),
        "min_iou": MIN_IOU,
        "few_patients": FEW_PATIENTS,
        "dice_varies": _dice_varies(summary),
        "has_unannotated": any(
            score.outcome == "unknown" for case in summary.cases for score in case.classes
        ),
        "lesion_columns": lesion_columns,
        "class_columns": [*(spec.title for spec in CASE_SCORES.values()), *lesion_columns, "Note"],
        "case_scores": list(CASE_SCORES),
        # One string for each class of a case is much smaller in the page than a JSON list.
        "cells": [["|".join(_cells(score)) for score in case.classes] for case in summary.cases],
    }


def _dice_varies(summary: Summary) -> bool:
    """Whether any class has different Dice scores in different cases."""
    by_class = zip(*(case.classes for case in summary.cases), strict=True)
    return any(len({score.dice for score in scores} - {None}) > 1 for scores in by_class)


def _cells(score: ClassScore) -> list[str]:
    """The cells for one class of one case in the table of cases: scores, lesion counts, a note."""
    if not score.is_scored:
        note = "not annotated" if score.outcome == "unknown" else score.outcome
        return [UNDEFINED] * (len(CASE_SCORES) + len(LESION_COUNTS)) + [note]
    return [
        *(format_score(getattr(score, name), spec) for name, spec in CASE_SCORES.items()),
        *(str(getattr(score.lesions, count)) for count in LESION_COUNTS),
        score.failure or "",
    ]
