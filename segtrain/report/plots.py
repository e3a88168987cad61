"""Where the dots, lines and ticks of a Bland-Altman plot lie, in percent of its sides.

Learning curves, as SVG whose text stays text.

The plots of a page as SVG files for a paper. Their text stays text, for an editor to restyle.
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
from segtrain.metrics.scores import ClassScore
from segtrain.metrics.summary import Agreement, Summary
from segtrain.outputs import write_text
from segtrain.report.html import SCORE_TITLES, css_colour, has_unit, printable, render
from segtrain.report.lettering import text_width

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

LEAST_CASES = 3

HistoryRows = Sequence[Mapping[str, float | None]]

RUN_COLOURS = ("#1f66b3", "#d9730d", "#2a9058", "#c23b58", "#7a55b8", "#7d6242", "#14929e")
MAX_POINTS = 300
MARKED_POINTS = 30
COLUMNS, LEGEND_COLUMNS = 3, 4
PATCH_DICE = "Patch Dice (not the final score)"
# Runs of one colour differ in these lengths of line and gap.
DASHES = ((), (4, 2), (1, 2), (6, 2, 1, 2))

FIGURES = "figures"
FIGURE_PATTERN = f"{FIGURES}/*.svg"
CURVES = Path(FIGURES, "learning-curves.svg")
PLOTTED_SCORES = ("dice", "hd95_mm", "surface_dice")
TEXT_PIXELS, AXIS_PIXELS = 13, 400


@dataclass(frozen=True)
class VolumePlot:
    dots: list[tuple[int, float, float]]  # the case's number, x and y
    x_ticks: list[tuple[str, float]]
    y_ticks: list[tuple[str, float]]
    bias_y: float
    limits_y: list[float]


def plot_volumes(scores: Sequence[ClassScore], agreement: Agreement) -> VolumePlot | None:
    """One class's difference of volumes against their mean. None if there is nothing to see."""
    points = {
        number: ((score.predicted_ml + score.truth_ml) / 2, score.predicted_ml - score.truth_ml)
        for number, score in enumerate(scores)
        if score.is_scored
    }
    differences = [round(difference, 9) for _, difference in points.values()]
    if len(points) < LEAST_CASES or len(set(differences)) == 1 or not agreement.limits:
        return None
    x, x_ticks = axis([mean for mean, _ in points.values()])
    up, y_ticks = axis([0, *differences, *agreement.limits])
    return VolumePlot(
        dots=[(number, x(mean), 100 - up(change)) for number, (mean, change) in points.items()],
        x_ticks=x_ticks,
        y_ticks=[(label, 100 - at) for label, at in y_ticks],
        bias_y=100 - up(fmean(differences)),
        limits_y=[100 - up(limit) for limit in agreement.limits],
    )


def axis(values: Sequence[float]) -> tuple[Callable[[float], float], list[tuple[str, float]]]:
    """A scale that holds the values, and round ticks from one end of it to the other."""
    from matplotlib.ticker import MaxNLocator

    ticks = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(min(values), max(values))

    def place(value: float) -> float:
        return float(100 * (value - ticks[0]) / (ticks[-1] - ticks[0]))

    return place, [(f"{round(tick, 9):,g}", place(tick)) for tick in ticks]


@dataclass(frozen=True)
class _Chart:
    key: str
    title: str
    unit: float = 1
    logarithmic: bool = False
    # A brief peak of memory or dip of the loss scale is the news, and a mean would hide it.
    thin_by: Callable[[Array], Any] = np.mean


CHARTS = (
    _Chart("loss", "Training loss"),
    _Chart("validation_dice", PATCH_DICE),
    _Chart("lr", "Learning rate"),
    _Chart("memory_bytes", "Memory (GiB)", unit=2**30, thin_by=np.max),
    _Chart("loss_scale", "Loss scale", logarithmic=True, thin_by=np.min),
    _Chart("gradient_norm", "Gradient norm"),
)


def run_colour(index: int) -> str:
    return RUN_COLOURS[index % len(RUN_COLOURS)]


def run_dashes(index: int) -> tuple[int, ...]:
    return DASHES[index // len(RUN_COLOURS) % len(DASHES)]


def draw_curves(histories: Mapping[str, HistoryRows]) -> str | None:
    """An SVG with a chart for each quantity that varied, and a line for each run."""
    from matplotlib.figure import Figure

    lines = {
        chart: [chart_points(history, chart) for history in histories.values()] for chart in CHARTS
    }
    charts = [chart for chart in CHARTS if len({y for line in lines[chart] for _, y in line}) > 1]
    if not charts:
        return None
    rows = math.ceil(len(charts) / COLUMNS)
    figure = Figure(figsize=(10.5, 2.5 * rows))
    # Fixed margins, because an automatic layout draws everything twice.
    figure.subplots_adjust(0.06, 0.18 / rows, 0.985, 1 - 0.11 / rows, wspace=0.24, hspace=0.46)
    for number, chart in enumerate(charts, start=1):
        _draw_chart(figure.add_subplot(rows, COLUMNS, number), chart, lines[chart])
    return as_svg(figure, dict(enumerate(histories)) if len(histories) > 1 else {})


def as_svg(figure: "Figure", runs: Mapping[int, str]) -> str:
    """The figure, above a legend of the runs with these numbers."""
    from matplotlib import rc_context
    from matplotlib.lines import Line2D
    from matplotlib.transforms import Bbox

    width, height = figure.get_size_inches()
    below = 0.25 * math.ceil(len(runs) / LEGEND_COLUMNS) + 0.1
    style: Any = {"svg.fonttype": "none", "svg.hashsalt": "segtrain", "text.parse_math": False}
    svg = io.StringIO()
    with rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")  # The viewer has the fonts.
        if runs:
            lines = [Line2D([], [], color=run_colour(n), dashes=run_dashes(n)) for n in runs]
            names = [f" {printable(name)}" for name in runs.values()]  # A leading _ would hide one.
            place: Any = {
                "loc": "upper center",
                "bbox_to_anchor": (0.5, 0),
                "ncols": LEGEND_COLUMNS,
            }
            figure.legend(lines, names, frameon=False, fontsize=9, **place)
        box = Bbox([[0, -below], [width, height]])
        figure.savefig(svg, format="svg", metadata={"Date": None}, bbox_inches=box)
    return svg.getvalue()


def chart_points(history: HistoryRows, chart: _Chart) -> Array:
    """(point, 2): steps and values, finite and few enough to draw."""
    points = np.array([(row.get("step"), row.get(chart.key)) for row in history], float)
    points = points.reshape(-1, 2) / [1, chart.unit]
    points = points[np.isfinite(points).all(axis=1)]
    if chart.logarithmic:
        points = points[points[:, 1] > 0]
    if len(points) <= MAX_POINTS:
        return np.asarray(points)
    bins = np.array_split(points, MAX_POINTS)
    return np.array([(part[-1, 0], chart.thin_by(part[:, 1])) for part in bins])


def _draw_chart(axes: "Axes", chart: _Chart, lines: Sequence[Array]) -> None:
    for index, points in enumerate(lines):
        marker = "o" if len(points) <= MARKED_POINTS else ""
        colour, dashes = run_colour(index), run_dashes(index)
        axes.plot(
            *points.T, color=colour, dashes=dashes, linewidth=1.2, marker=marker, markersize=3
        )
    values = np.concatenate(lines)[:, 1]
    if chart.logarithmic:
        axes.set_yscale("log", base=2)
        axes.set_ylim(values.min() / 2, values.max() * 2)
    elif chart.key == "validation_dice":
        axes.set_ylim(0, 1.02)
    elif values.min() >= 0 and values.max() > 0:
        axes.set_ylim(0, values.max() * 1.08)
    style_axes(axes, chart.title, "Step")


def style_axes(axes: "Axes", title: str, x_title: str) -> None:
    from matplotlib.ticker import EngFormatter, MaxNLocator

    axes.set_xlim(left=0)
    if x_title == "Step":
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.set_xlabel(x_title, fontsize=8.5)
    axes.tick_params(labelsize=8.5, color="#9aa3ad")
    axes.grid(color="#e6e9ed")
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color("#9aa3ad")


@dataclass(frozen=True)
class PlotRow:
    """A row of a plot. Its numbers are values along the one axis."""

    label: str
    colour: str
    dots: Sequence[float] = ()
    box: Sequence[float] = ()  # the three quartiles
    line: Sequence[float] = ()  # an interval's ends
    point: float | None = None


def numbered_paths(prefix: str, names: Sequence[str]) -> list[Path]:
    """A figure's file for each of the user's names."""
    return [Path(FIGURES, f"{prefix}-{name}.svg") for name in unique_names(names)]


def figure_paths(class_names: Sequence[str]) -> list[Path]:
    """Of all the figures that a validation folder can have."""
    return [CURVES, *map(_score_path, PLOTTED_SCORES), *numbered_paths("volumes", class_names)]


def write_figures(folder: Path, summary: Summary, volumes: Mapping[str, VolumePlot]) -> None:
    for score in PLOTTED_SCORES:
        rows = []
        for index, (name, own) in enumerate(summary.classes.items()):
            values = (getattr(case.classes[index], score) for case in summary.cases)
            dots, found = [value for value in values if value is not None], own.metrics[score]
            box = [value for value in (found.q1, found.median, found.q3) if value is not None]
            rows.append(PlotRow(f"{name} (n = {found.n})", css_colour(index), dots, box))
        title = SCORE_TITLES[score]
        if score == "surface_dice":
            title += f" at {summary.tolerance_mm:g} mm"
        write_rows(folder / _score_path(score), rows, title, [0] if has_unit(score) else [0, 1])
    names = list(summary.classes)
    for index, path in enumerate(numbered_paths("volumes", names)):
        name = names[index]
        if name in volumes:
            agreement = summary.classes[name].agreement
            about = {"name": name, "index": index, "plot": volumes[name], "agreement": agreement}
            write_text(folder / path, render("volumes.svg.j2", **about))


def write_rows(path: Path, rows: Sequence[PlotRow], title: str, spanning: Sequence[float]) -> None:
    """A box plot or a forest plot, whose axis also holds the values in `spanning`."""
    values = [value for row in rows for value in (*row.dots, *row.line, row.point or 0)]
    place, ticks = axis([*spanning, *values] if any(values) else [0, 1])
    widest = max(text_width(printable(row.label), TEXT_PIXELS) for row in rows)
    overhang = max(0, text_width(printable(title), TEXT_PIXELS) / 2 - AXIS_PIXELS / 2)
    margins = {"left": round(max(widest, overhang)), "right": round(overhang)}
    about = {"rows": rows, "title": title, "x": place, "ticks": ticks, "length": AXIS_PIXELS}
    write_text(path, render("rows.svg.j2", **about, **margins))


def _score_path(score: str) -> Path:
    return Path(FIGURES, f"{score}.svg")
