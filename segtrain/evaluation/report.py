"""report.html: one file, with no script and no network, that says how good a model is."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from segtrain.evaluation.figures.curves import HistoryRows, draw_curves, run_colour
from segtrain.evaluation.figures.panels import class_colour, draw_panel
from segtrain.evaluation.figures.views import Cut, Views
from segtrain.evaluation.metrics import CaseScore
from segtrain.evaluation.summary import Summary
from segtrain.evaluation.surfaces import SURFACE_TOLERANCE_MM
from segtrain.files import write_text

PANEL_PIXELS = 480
UNDEFINED = "\N{EN DASH}"


@dataclass(frozen=True)
class Report:
    title: str
    summary: Summary | None  # None when nothing was held out
    unfiltered: Summary | None  # the scores before stray components were removed
    examples: Sequence[tuple[str, CaseScore, Views]]  # role: Worst, Median or Best
    histories: Mapping[str, HistoryRows]  # by run or fold
    decisions: Sequence[tuple[str, str, str]]  # setting, value, reason
    warnings: Sequence[str]
    facts: Sequence[tuple[str, str]]


def write_report(path: Path, report: Report) -> None:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("segtrain.evaluation"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "score": _score,
        "amount": _amount,
        "panel_uri": _panel_uri,
        "class_colour": lambda index: f"#{bytes(class_colour(index)).hex()}",
        "run_colour": run_colour,
    }
    curves = draw_curves(list(report.histories.values()))
    page = environment.get_template("report.html.j2").render(
        **vars(report),
        curves_uri=curves and _data_uri("image/svg+xml", curves),
        tolerance_mm=SURFACE_TOLERANCE_MM,
    )
    # A file name that is not valid Unicode must not cost the user the report.
    write_text(path, page.encode(errors="replace").decode())


def _score(value: float | None) -> str:
    return UNDEFINED if value is None else f"{value:.3f}"


def _amount(value: float | None) -> str:
    """Millimetres or millilitres, to about three figures."""
    if value is None:
        return UNDEFINED
    decimals = 0 if value >= 100 else 1 if value >= 10 else 3 if 0 < value < 0.1 else 2
    return f"{value:,.{decimals}f}"


def _panel_uri(cut: Cut) -> str:
    png = io.BytesIO()
    draw_panel(cut, PANEL_PIXELS).save(png, "PNG")
    return _data_uri("image/png", png.getvalue())


def _data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
