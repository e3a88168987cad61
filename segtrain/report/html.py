"""Rendering the Jinja templates, and formatting the numbers and names in them."""

import base64
import math
from functools import cache
from typing import TYPE_CHECKING, Any

from segtrain.labels import class_colour
from segtrain.metrics.scores import ScoreSpec
from segtrain.units import format_count

if TYPE_CHECKING:
    from jinja2 import Environment

UNDEFINED = "\N{EN DASH}"
ROUNDING_ERROR = 1e-9  # Smaller amounts are printed as zero.


def render(template: str, /, **values: Any) -> str:
    """Fill in a template from templates/. Values are HTML-escaped."""
    return _environment().get_template(template).render(values)


def format_score(value: float | None, spec: ScoreSpec | None = None) -> str:
    """Format a score in the style of its `spec`. With no `spec`, it is a fraction such as Dice."""
    if spec and not spec.is_fraction:
        return format_amount(value)
    return UNDEFINED if value is None else f"{value:.3f}"


def format_amount(value: float | None) -> str:
    """Format millimetres or millilitres to about three significant figures."""
    if value is None:
        return UNDEFINED
    size = abs(value)
    if size >= 100:
        decimals = 0
    elif size >= 10:
        decimals = 1
    elif ROUNDING_ERROR <= size < 0.1:
        decimals = 1 - math.floor(math.log10(size))
    else:
        decimals = 2
    return f"{value:,.{decimals}f}"


def css_colour(class_index: int) -> str:
    return f"#{bytes(class_colour(class_index)).hex()}"


def printable(text: str) -> str:
    """Replace control characters with Python escapes, because XML cannot represent them."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _format_change(value: float) -> str:
    return f"+{format_amount(value)}" if value > 0 else format_amount(value)


@cache
def _environment() -> "Environment":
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
        "change": _format_change,
        "counted": format_count,
        "printable": printable,
        "class_colour": css_colour,
    }
    return environment
