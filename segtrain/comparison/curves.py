"""Every run's learning curves on one plot. It holds no name of the user's."""

import io
from collections.abc import Sequence

import numpy as np

from segtrain.comparison.permutation import Floats
from segtrain.evaluation.figures.curves import MAX_POINTS, RUN_COLOURS, run_colour
from segtrain.runs.history import Row

# Runs of one colour differ in these lengths of line and gap.
DASHES = ((), (4, 2), (1, 2), (6, 2, 1, 2))
CHARTS = (  # the title, and the columns of history.csv along x and y
    ("Dice on held-out patches", "seconds", "validation_dice"),
    ("Dice on held-out patches", "step", "validation_dice"),
    ("Training loss", "step", "loss"),
)


def run_dashes(index: int) -> tuple[int, ...]:
    return DASHES[index // len(RUN_COLOURS) % len(DASHES)]


def draw_curves(histories: Sequence[Sequence[Sequence[Row]]]) -> bytes | None:
    """An SVG of each run's histories, with a line a fold. None if no run has any."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, MaxNLocator

    if not any(history for folds in histories for history in folds):
        return None
    figure = Figure(figsize=(10.5, 3.2), layout="constrained")
    for axes, (title, x, y) in zip(figure.subplots(1, len(CHARTS)), CHARTS, strict=True):
        for index, folds in enumerate(histories):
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
        axes.set_xlim(left=0)
        if x == "step":
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.set_xlabel("Step" if x == "step" else "Minutes of training", fontsize=8.5)
        axes.tick_params(labelsize=8.5, color="#9aa3ad")
        axes.grid(color="#e6e9ed")
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color("#9aa3ad")
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()


def _points(history: Sequence[Row], x: str, y: str) -> Floats:
    """(point, 2): finite, and few enough to draw."""
    points = np.array([(row.get(x), row.get(y)) for row in history], float).reshape(-1, 2)
    points = points[np.isfinite(points).all(axis=1)]
    if len(points) <= MAX_POINTS:
        return np.asarray(points)
    return np.array([part.mean(axis=0) for part in np.array_split(points, MAX_POINTS)])
