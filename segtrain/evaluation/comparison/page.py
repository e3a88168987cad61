"""The output of `compare`: comparison.html, its plots and summary.csv."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from segtrain.evaluation.comparison.results import Score, Training, format_p_value, format_training
from segtrain.metrics.permutation import ALPHA, ENOUGH_PATIENTS, EXACT_PATIENTS
from segtrain.metrics.summary import STATISTICS, Statistics
from segtrain.outputs import write_table, write_text
from segtrain.report.html import css_colour, render
from segtrain.report.plots import (
    COMPARISON_CHARTS,
    CURVES,
    PlotRow,
    named_figures,
    run_style,
    write_curves,
    write_rows,
)

Json = Mapping[str, Any]


def write_page(
    path: Path, comparison: Json, trainings: Sequence[Training], classes: Sequence[str]
) -> None:
    """Write the page, and its plots beside it. The order of `classes` sets their colours."""
    score = Score(comparison["score"])
    runs, differences = comparison["runs"], comparison["differences"]
    names = [run["name"] for run in runs]
    for difference, file in zip(differences, figure_paths(names)[1:], strict=True):
        _write_forest_plot(path.parent / file, difference, score, classes)
    histories = {name: training.histories for name, training in zip(names, trainings, strict=True)}
    page = render(
        "comparison.html.j2",
        **{**comparison, "score": score},
        curves_uri=write_curves(path.parent, histories, COMPARISON_CHARTS),
        planned=list(dict.fromkeys(key for run in runs for key in run["planned"])),
        axis_limit=_axis_limit(differences),
        alpha=ALPHA,
        enough_patients=ENOUGH_PATIENTS,
        exact_patients=EXACT_PATIENTS,
        format_p_value=format_p_value,
        format_training=format_training,
        run_style=run_style,
    )
    write_text(path, page)


def write_summary(path: Path, comparison: Json) -> None:
    """Write the statistics of the compared score, with a row for each run and class."""
    rows = (
        [class_name, comparison["score"], *Statistics(**statistics).cells, run["name"]]
        for run in comparison["runs"]
        for class_name, statistics in run["statistics"].items()
    )
    write_table(path, ["class", "score", *STATISTICS, "run"], rows)


def figure_paths(run_names: Sequence[str]) -> list[Path]:
    """The path of the learning curves, and then that of each later run's forest plot."""
    return [CURVES, *named_figures("differences", run_names[1:])]


def _write_forest_plot(path: Path, difference: Json, score: Score, classes: Sequence[str]) -> None:
    def row(label: str, colour: str, result: Json) -> PlotRow:
        return PlotRow(label, colour, interval=result["interval"] or (), point=result["mean"])

    rows = [row("Mean of classes", "#1c2530", difference)]
    for name, result in difference["classes"].items():
        rows.append(row(name, css_colour(classes.index(name)), result))
    write_rows(path, rows, f"{score.title}: {difference['run']} minus {difference['against']}")


def _axis_limit(differences: Sequence[Json]) -> float:
    """The largest absolute value in the page's forest plots, which all share one scale."""
    values = []
    for difference in differences:
        for result in (difference, *difference["classes"].values()):
            values += [result["mean"] or 0, *(result["interval"] or ())]
    return float(max(map(abs, values))) or 1.0
