"""Filling the HTML templates, in which names are escaped and numbers have one style."""

import math
from functools import cache
from typing import TYPE_CHECKING, Any

from segtrain.labels import class_colour

if TYPE_CHECKING:
    from jinja2 import Environment

UNDEFINED = "\N{EN DASH}"
SCORE_TITLES = {
    "dice": "Dice",
    "iou": "IoU",
    "precision": "Precision",
    "recall": "Recall",
    "hd95_mm": "HD95 (mm)",
    "surface_dice": "Surface Dice",
    "truth_ml": "Reference volume (ml)",
    "predicted_ml": "Predicted volume (ml)",
    "volume_error_ml": "Volume error (ml)",
    "lesions_f1": "Lesion F1",
}
SMALLEST = 1e-9  # Below this, an amount is what rounding left of zero.


def render(template: str, /, **values: Any) -> str:
    return environment().get_template(template).render(values)


def format_score(value: float | None) -> str:
    return UNDEFINED if value is None else f"{value:.3f}"


def format_amount(value: float | None) -> str:
    """Millimetres or millilitres, to about three figures."""
    if value is None:
        return UNDEFINED
    size = abs(value)
    if SMALLEST <= size < 0.1:
        return f"{value:.{1 - math.floor(math.log10(size))}f}"
    decimals = 0 if size >= 100 else 1 if size >= 10 else 2
    return f"{value:,.{decimals}f}"


def format_by_unit(value: float | None, score: str) -> str:
    return format_amount(value) if has_unit(score) else format_score(value)


def has_unit(score: str) -> bool:
    """The others run from 0 to 1."""
    return score.endswith(("_mm", "_ml"))


def format_change(value: float) -> str:
    return f"+{format_amount(value)}" if value > 0 else format_amount(value)


def css_colour(class_index: int) -> str:
    return f"#{bytes(class_colour(class_index)).hex()}"


def printable(text: str) -> str:
    """XML cannot hold a control character, even as an escape."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


@cache
def environment() -> "Environment":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("segtrain.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "score": format_score,
        "amount": format_amount,
        "by_unit": format_by_unit,
        "change": format_change,
        "printable": printable,
        "class_colour": css_colour,
    }
    environment.globals["score_titles"] = SCORE_TITLES
    return environment
