"""Every run's learning curves on one plot.

comparison.html, one file with no script and no network; and its table and plots as files.
"""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from segtrain.evaluation.comparison.results import Score, Training, p_text, training_text
from segtrain.metrics.permutation import ALPHA, ENOUGH_PATIENTS, EXACT_PATIENTS, Floats
from segtrain.metrics.summary import STATISTICS, Statistics
from segtrain.outputs import write_table, write_text
from segtrain.report.html import css_colour, environment
from segtrain.report.plots import (
    CURVES,
    MAX_POINTS,
    PATCH_DICE,
    PlotRow,
    as_svg,
    numbered_paths,
    run_colour,
    run_dashes,
    style_axes,
    write_rows,
)
from segtrain.runs.history import Row

CHARTS = (  # the title, and the columns of history.csv along x and y
    (PATCH_DICE, "seconds", "validation_dice"),
    (PATCH_DICE, "step", "validation_dice"),
    ("Training loss", "step", "loss"),
)


def draw_curves(histories: Mapping[str, Sequence[Sequence[Row]]]) -> str | None:
    """An SVG of each run's histories, with a line a fold. None if no run has any."""
    from matplotlib.figure import Figure

    runs = {index: name for index, (name, folds) in enumerate(histories.items()) if any(folds)}
    if not runs:
        return None
    figure = Figure(figsize=(10.5, 3.2))
    figure.subplots_adjust(0.05, 0.14, 0.985, 0.91, wspace=0.2)
    for axes, (title, x, y) in zip(figure.subplots(1, len(CHARTS)), CHARTS, strict=True):
        for index, folds in enumerate(histories.values()):
            for points in (_points(history, x, y) for history in folds):
                axes.plot(
                    points[:, 0] / (60 if x == "seconds" else 1),
                    points[:, 1],
                    color=run_colour(index),
                    dashes=run_dashes(index),
                    linewidth=1.2,
                    marker="o" if y == "validation_dice" or len(points) == 1 else "",
                    markersize=2.5,
                )
        style_axes(axes, title, "Step" if x == "step" else "Minutes of training")
    return as_svg(figure, runs)


def _points(history: Sequence[Row], x: str, y: str) -> Floats:
    """(point, 2): finite, and few enough to draw."""
    points = np.array([(row.get(x), row.get(y)) for row in history], float).reshape(-1, 2)
    points = points[np.isfinite(points).all(axis=1)]
    if len(points) <= MAX_POINTS:
        return np.asarray(points)
    return np.array([part.mean(axis=0) for part in np.array_split(points, MAX_POINTS)])


def figure_paths(run_names: Sequence[str]) -> list[Path]:
    """Of the learning curves, and then of each later run's differences."""
    return [CURVES, *numbered_paths("differences", run_names[1:])]


def write_summary(path: Path, comparison: Mapping[str, Any]) -> None:
    rows = (
        [name, comparison["score"], *Statistics(**own).cells, run["name"]]
        for run in comparison["runs"]
        for name, own in run["statistics"].items()
    )
    write_table(path, ["class", "score", *STATISTICS, "run"], rows)


def write_page(
    path: Path, comparison: Mapping[str, Any], trainings: Sequence[Training], classes: Sequence[str]
) -> None:
    """Write the page, and its plots beside it. The order of `classes` gives their colours."""
    score, names = Score(comparison["score"]), [run["name"] for run in comparison["runs"]]
    curves = draw_curves({name: own.histories for name, own in zip(names, trainings, strict=True)})
    if curves:
        write_text(path.parent / CURVES, curves)
    for each, file in zip(comparison["differences"], figure_paths(names)[1:], strict=True):
        parts = [("Mean of classes", "#1c2530", each)]
        parts += [(n, css_colour(classes.index(n)), own) for n, own in each["classes"].items()]
        rows = [
            PlotRow(label, colour, line=own["interval"] or (), point=own["mean"])
            for label, colour, own in parts
        ]
        write_rows(path.parent / file, rows, f"{score.title}: {each['run']} minus {names[0]}", [0])
    templates = environment()
    templates.filters |= {
        "p": p_text,
        "training": training_text,
        "run_colour": run_colour,
        "run_dashes": run_dashes,
    }
    page = templates.get_template("comparison.html.j2").render(
        comparison,
        score=score,
        curves=curves and base64.b64encode(curves.encode()).decode(),
        planned=list(dict.fromkeys(key for run in comparison["runs"] for key in run["planned"])),
        reach=_reach(comparison["differences"]),
        alpha=ALPHA,
        enough_patients=ENOUGH_PATIENTS,
        exact_patients=EXACT_PATIENTS,
    )
    write_text(path, page)


def _reach(differences: Sequence[Mapping[str, Any]]) -> float:
    """How far from zero the plots of the intervals must go, all on one scale."""
    rows = [row for each in differences for row in (each, *each["classes"].values())]
    ends = (end for row in rows for end in (row["mean"] or 0, *(row["interval"] or ())))
    return float(max(map(abs, ends))) or 1.0
