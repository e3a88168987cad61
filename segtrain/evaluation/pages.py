"""Filling the HTML templates, in which names are escaped and numbers have one style."""

import math
from functools import cache
from typing import TYPE_CHECKING, Any

from segtrain.evaluation.figures.curves import run_colour
from segtrain.evaluation.figures.panels import class_colour

if TYPE_CHECKING:
    from jinja2 import Environment

UNDEFINED = "\N{EN DASH}"
SMALLEST = 1e-9  # Below this, an amount is what rounding left of zero.


def render(template: str, package: str = "segtrain.evaluation", /, **values: Any) -> str:
    """A template of another package may include the report's."""
    return environment(package).get_template(template).render(values)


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


def format_change(value: float) -> str:
    return f"+{format_amount(value)}" if value > 0 else format_amount(value)


@cache
def environment(package: str) -> "Environment":
    import jinja2

    packages = (package, "segtrain.evaluation")
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(own) for own in packages]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "score": format_score,
        "amount": format_amount,
        "change": format_change,
        "class_colour": lambda index: f"#{bytes(class_colour(index)).hex()}",
        "run_colour": run_colour,
    }
    return environment
