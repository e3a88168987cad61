"""report.html: one file, with no use of the network, that says how good a model is."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from segtrain.metrics.lesions import LEAST_IOU, Lesions
from segtrain.metrics.scores import CaseScore, ClassScore
from segtrain.metrics.summary import FEW_PATIENTS, Summary
from segtrain.outputs import write_text
from segtrain.report.html import UNDEFINED, format_amount, format_score, render
from segtrain.report.plots import (
    CURVES,
    HistoryRows,
    VolumePlot,
    draw_curves,
    plot_volumes,
    write_figures,
)

CLASS_COLUMNS = (
    "Dice",
    "Surface Dice",
    "HD95 (mm)",
    "Reference volume (ml)",
    "Predicted volume (ml)",
    "{pieces} found",
    "{pieces} missed",
    "{pieces} spurious",
    "Note",
)


@dataclass(frozen=True)
class Report:
    title: str
    summary: Summary | None  # None when nothing was held out
    unfiltered: Summary | None  # the scores before stray components were removed
    # Worst, Median or Best; the case; and the picture of its worst class.
    examples: Sequence[tuple[str, CaseScore, str]]
    histories: Mapping[str, HistoryRows]  # by run or fold
    decisions: Sequence[tuple[str, str, str]]  # setting, value, reason
    warnings: Sequence[str]
    facts: Sequence[tuple[str, str]]
    pictures: Mapping[str, Mapping[int, str]] = field(default_factory=dict)  # by case and class
    methods: str = ""


def write_report(path: Path, report: Report) -> None:
    """Write the page, and its plots as files in the folder `figures` beside it."""
    curves = draw_curves(report.histories)
    if curves:
        write_text(path.parent / CURVES, curves)
    about_scores: dict[str, object] = {}
    if report.summary:
        volume_plots = _volume_plots(report.summary)
        write_figures(path.parent, report.summary, volume_plots)
        about_scores = _about_scores(report.summary) | {"volume_plots": volume_plots}
    script = render("cases.js.j2")
    page = render(
        "report.html.j2",
        **vars(report),
        **about_scores,
        curves_uri=curves and f"data:image/svg+xml;base64,{_base64(curves.encode())}",
        script=script,
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
    )
    # A file name that is not valid Unicode must not cost the user the report.
    write_text(path, page.encode(errors="replace").decode())


def _about_scores(summary: Summary) -> dict[str, object]:
    scattered = {name: own for name, own in summary.classes.items() if own.is_scattered}
    pieces = "Lesions" if scattered else "Pieces"
    return {
        "names": list(summary.classes),
        "scattered": scattered,
        "whole": [own for name, own in summary.classes.items() if name not in scattered],
        "lesions": sum((own.lesions for own in scattered.values()), Lesions()),
        "least_iou": LEAST_IOU,
        "few_patients": FEW_PATIENTS,
        "pieces": pieces,
        "class_columns": [title.format(pieces=pieces) for title in CLASS_COLUMNS],
        "cells": [["|".join(_cells(score)) for score in case.classes] for case in summary.cases],
    }


def _volume_plots(summary: Summary) -> dict[str, VolumePlot]:
    plots = {
        name: plot_volumes([case.classes[index] for case in summary.cases], own.agreement)
        for index, (name, own) in enumerate(summary.classes.items())
    }
    return {name: plot for name, plot in plots.items() if plot}


def _cells(score: ClassScore) -> list[str]:
    """What one class of one case shows under `CLASS_COLUMNS`."""
    if not score.is_scored:
        note = "not drawn" if score.outcome == "unknown" else score.outcome
        return [UNDEFINED] * (len(CLASS_COLUMNS) - 1) + [note]
    return [
        *map(format_score, (score.dice, score.surface_dice)),
        *map(format_amount, (score.hd95_mm, score.truth_ml, score.predicted_ml)),
        *map(str, (score.lesions.found, score.lesions.missed, score.lesions.spurious)),
        score.failure or "",
    ]


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
