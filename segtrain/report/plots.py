"""The plots in the `figures` folder: learning curves, box and forest plots, and volume agreement.

They are SVG files whose text stays editable, so that they can be restyled for a paper. Matplotlib
draws the learning curves, and templates draw the others.
"""

import io
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from segtrain.geometry import Array
from segtrain.io.names import unique_names
from segtrain.metrics.scores import PRIMARY_SCORES, ClassScore
from segtrain.metrics.summary import Agreement, Summary
from segtrain.outputs import write_text
from segtrain.report.html import css_colour, data_uri, printable, render
from segtrain.report.lettering import text_width

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

FIGURES = "figures"
FIGURE_PATTERN = f"{FIGURES}/*.svg"
CURVES = Path(FIGURES, "learning-curves.svg")

RUN_COLOURS = ("#1f66b3", "#d9730d", "#2a9058", "#c23b58", "#7a55b8", "#7d6242", "#14929e")
# Once the colours are used up, runs differ by these dash patterns.
RUN_DASHES = ((), (4, 2), (1, 2), (6, 2, 1, 2))
MAX_POINTS = 300  # A longer curve is downsampled.
MAX_MARKED_POINTS = 30  # A longer curve has no markers.
CHART_COLUMNS = 3
LEGEND_COLUMNS = 4

TEXT_PIXELS = 13
AXIS_PIXELS = 400
MIN_VOLUME_PLOT_CASES = 3

History = Sequence[Mapping[str, float | None]]  # the rows of history.csv


def figure_paths(class_names: Sequence[str]) -> list[Path]:
    """The paths of all the figures that a validation folder may contain."""
    return [CURVES, *map(_score_path, PRIMARY_SCORES), *named_figures("volumes", class_names)]


def named_figures(prefix: str, names: Sequence[str]) -> list[Path]:
    """A distinct, valid file path for each class or run name."""
    return [Path(FIGURES, f"{prefix}-{name}.svg") for name in unique_names(names)]


def _score_path(score_name: str) -> Path:
    return Path(FIGURES, f"{score_name}.svg")


@dataclass(frozen=True)
class Chart:
    """One panel of the learning curves."""

    column: str  # of history.csv
    title: str
    divisor: float = 1
    by_time: bool = False  # whether the x axis is minutes of training instead of steps
    logarithmic: bool = False
    from_zero: bool = True  # whether the y axis starts at 0, if no value is negative
    downsample: Callable[[Array], Any] = np.mean


PATCH_DICE = "Patch Dice (not the final score)"
TRAINING_CHARTS = (
    Chart("loss", "Training loss"),
    Chart("validation_dice", PATCH_DICE),
    Chart("lr", "Learning rate"),
    # A mean would hide a brief peak of memory or a brief dip of the loss scale.
    Chart("memory_bytes", "Memory (GiB)", divisor=2**30, downsample=np.max),
    Chart("loss_scale", "Loss scale", logarithmic=True, downsample=np.min),
    Chart("gradient_norm", "Gradient norm"),
)
COMPARISON_CHARTS = (
    Chart("validation_dice", PATCH_DICE, by_time=True, from_zero=False),
    Chart("validation_dice", PATCH_DICE, from_zero=False),
    Chart("loss", "Training loss", from_zero=False),
)


def run_style(index: int) -> dict[str, Any]:
    """The colour and dash pattern of a run's lines, as Matplotlib's keywords."""
    cycle, colour = divmod(index, len(RUN_COLOURS))
    return {"color": RUN_COLOURS[colour], "dashes": RUN_DASHES[cycle % len(RUN_DASHES)]}


def write_curves(
    folder: Path, runs: Mapping[str, Sequence[History]], charts: Sequence[Chart]
) -> str | None:
    """Write the learning curves, and return them as a data URI for a page to embed.

    Each run has a colour, and a line for each of its histories. A chart whose value never varies
    is left out. If that leaves none, nothing is written and the result is None.
    """
    from matplotlib.figure import Figure

    lines_by_chart = {}
    for chart in charts:
        lines = [
            (index, chart_points(history, chart))
            for index, histories in enumerate(runs.values())
            for history in histories
        ]
        if len({y for _, points in lines for y in points[:, 1]}) > 1:
            lines_by_chart[chart] = lines
    if not lines_by_chart:
        return None
    rows = math.ceil(len(lines_by_chart) / CHART_COLUMNS)
    figure = Figure(figsize=(10.5, 2.5 * rows))
    # The margins are fixed, because an automatic layout draws everything twice.
    figure.subplots_adjust(0.06, 0.18 / rows, 0.985, 1 - 0.11 / rows, wspace=0.24, hspace=0.46)
    for number, (chart, lines) in enumerate(lines_by_chart.items(), start=1):
        _draw_chart(figure.add_subplot(rows, CHART_COLUMNS, number), chart, lines)
    legend = {index: name for index, name in enumerate(runs) if any(runs[name])}
    svg = _to_svg(figure, legend if len(runs) > 1 else {})
    write_text(folder / CURVES, svg)
    return data_uri("image/svg+xml", svg.encode())


def chart_points(history: History, chart: Chart) -> Array:
    """The finite (x, y) points of one line, downsampled to at most `MAX_POINTS`."""
    x_column, x_divisor = ("seconds", 60) if chart.by_time else ("step", 1)
    points = np.array([(row.get(x_column), row.get(chart.column)) for row in history], float)
    points = points.reshape(-1, 2) / [x_divisor, chart.divisor]
    points = points[np.isfinite(points).all(axis=1)]
    if chart.logarithmic:
        points = points[points[:, 1] > 0]
    if len(points) <= MAX_POINTS:
        return np.asarray(points)
    bins = np.array_split(points, MAX_POINTS)
    return np.array([(part[-1, 0], chart.downsample(part[:, 1])) for part in bins])


def _draw_chart(axes: "Axes", chart: Chart, lines: Sequence[tuple[int, Array]]) -> None:
    """Draw one chart. Each line is the index of its run, and its points."""
    from matplotlib.ticker import EngFormatter, MaxNLocator

    for index, points in lines:
        marker = "o" if len(points) <= MAX_MARKED_POINTS else ""
        axes.plot(*points.T, **run_style(index), linewidth=1.2, marker=marker, markersize=3)
    values = np.concatenate([points[:, 1] for _, points in lines])
    if chart.logarithmic:
        axes.set_yscale("log", base=2)
        axes.set_ylim(values.min() / 2, values.max() * 2)
    elif chart.from_zero and values.min() >= 0:
        axes.set_ylim(0, 1.02 if chart.column == "validation_dice" else values.max() * 1.08)
    axes.set_xlim(left=0)
    if not chart.by_time:
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_title(chart.title, loc="left", fontsize=10, fontweight="bold")
    axes.set_xlabel("Minutes of training" if chart.by_time else "Step", fontsize=8.5)
    axes.tick_params(labelsize=8.5, color="#9aa3ad")
    axes.grid(color="#e6e9ed")
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color("#9aa3ad")


def _to_svg(figure: "Figure", legend: Mapping[int, str]) -> str:
    """Render the figure with a legend below it. `legend` maps run indices to names."""
    from matplotlib import rc_context
    from matplotlib.lines import Line2D
    from matplotlib.transforms import Bbox

    width, height = figure.get_size_inches()
    legend_height = 0.25 * math.ceil(len(legend) / LEGEND_COLUMNS) + 0.1
    style: Any = {"svg.fonttype": "none", "svg.hashsalt": "segtrain", "text.parse_math": False}
    svg = io.StringIO()
    with rc_context(style), warnings.catch_warnings():
        # Missing glyphs do not matter, because the viewer draws the text with its own fonts.
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")
        if legend:
            figure.legend(
                [Line2D([], [], **run_style(index)) for index in legend],
                # Without the space, Matplotlib would hide a name that starts with an underscore.
                [f" {printable(name)}" for name in legend.values()],
                loc="upper center",
                bbox_to_anchor=(0.5, 0),
                ncols=LEGEND_COLUMNS,
                frameon=False,
                fontsize=9,
            )
        box = Bbox([[0, -legend_height], [width, height]])
        figure.savefig(svg, format="svg", metadata={"Date": None}, bbox_inches=box)
    return svg.getvalue()


@dataclass(frozen=True)
class PlotRow:
    """One row of a box plot or a forest plot. All numbers are values on the horizontal axis."""

    label: str
    colour: str
    dots: Sequence[float] = ()
    quartiles: Sequence[float] = ()
    interval: Sequence[float] = ()
    point: float | None = None


def write_score_plots(folder: Path, summary: Summary) -> None:
    """Write a box plot of each primary score, with a row for each class and a dot for each case."""
    for score_name, spec in PRIMARY_SCORES.items():
        rows = []
        for index, (class_name, class_summary) in enumerate(summary.classes.items()):
            scores = (case.classes[index] for case in summary.cases)
            values = [getattr(score, score_name) for score in scores if score.is_scored]
            stats = class_summary.metrics[score_name]
            row = PlotRow(
                f"{class_name} (n = {stats.n})",
                css_colour(index),
                dots=[value for value in values if value is not None],
                quartiles=[q for q in (stats.q1, stats.median, stats.q3) if q is not None],
            )
            rows.append(row)
        title = spec.title_at(summary.tolerance_mm)
        write_rows(folder / _score_path(score_name), rows, title, spec.is_fraction)


def write_rows(path: Path, rows: Sequence[PlotRow], title: str, up_to_one: bool = False) -> None:
    """Write a box plot or a forest plot. Its axis includes 0, and also 1 with `up_to_one`."""
    values = [value for row in rows for value in (*row.dots, *row.interval, row.point or 0)]
    if up_to_one or not any(values):
        values.append(1)
    position, ticks = _axis([0, *values])
    label_width = max(text_width(printable(row.label), TEXT_PIXELS) for row in rows)
    title_overhang = max(0, text_width(printable(title), TEXT_PIXELS) / 2 - AXIS_PIXELS / 2)
    svg = render(
        "rows.svg.j2",
        rows=rows,
        title=title,
        x=position,
        ticks=ticks,
        length=AXIS_PIXELS,
        left=round(max(label_width, title_overhang)),
        right=round(title_overhang),
    )
    write_text(path, svg)


@dataclass(frozen=True)
class VolumePlot:
    """The layout of a Bland-Altman plot, in percent of its width and height from the top left."""

    dots: list[tuple[int, float, float]]  # the case's index, x and y
    x_ticks: list[tuple[str, float]]
    y_ticks: list[tuple[str, float]]
    bias_y: float
    limits_y: list[float]


def write_volume_plots(folder: Path, summary: Summary) -> dict[str, VolumePlot]:
    """Write a Bland-Altman plot for each class that has one, and return their layouts by class."""
    paths = named_figures("volumes", list(summary.classes))
    plots = {}
    for index, (name, class_summary) in enumerate(summary.classes.items()):
        agreement = class_summary.agreement
        plot = _volume_plot([case.classes[index] for case in summary.cases], agreement)
        if plot:
            plots[name] = plot
            svg = render("volumes.svg.j2", name=name, index=index, plot=plot, agreement=agreement)
            write_text(folder / paths[index], svg)
    return plots


def _volume_plot(scores: Sequence[ClassScore], agreement: Agreement) -> VolumePlot | None:
    """Lay out one class's plot. None if there are too few cases, or all differ by the same."""
    points = {
        index: ((score.predicted_ml + score.truth_ml) / 2, score.predicted_ml - score.truth_ml)
        for index, score in enumerate(scores)
        if score.is_scored
    }
    differences = [round(difference, 9) for _, difference in points.values()]
    if len(points) < MIN_VOLUME_PLOT_CASES or len(set(differences)) == 1 or not agreement.limits:
        return None
    x, x_ticks = _axis([mean for mean, _ in points.values()])
    height, y_ticks = _axis([0, *differences, *agreement.limits])
    return VolumePlot(
        dots=[(index, x(mean), 100 - height(change)) for index, (mean, change) in points.items()],
        x_ticks=x_ticks,
        y_ticks=[(label, 100 - percent) for label, percent in y_ticks],
        bias_y=100 - height(fmean(differences)),
        limits_y=[100 - height(limit) for limit in agreement.limits],
    )


def _axis(values: Sequence[float]) -> tuple[Callable[[float], float], list[tuple[str, float]]]:
    """Choose an axis that covers the values and ends on round numbers.

    Returns:
        A function from a value to its position in percent, and each tick's label and position.
    """
    from matplotlib.ticker import MaxNLocator

    ticks = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(min(values), max(values))

    def position(value: float) -> float:
        return float(100 * (value - ticks[0]) / (ticks[-1] - ticks[0]))

    return position, [(f"{round(tick, 9):,g}", position(tick)) for tick in ticks]
