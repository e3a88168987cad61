"""A comparison's numbers as text, the same on the page and in the terminal."""

from collections.abc import Mapping
from typing import Any

from segtrain.comparison.permutation import ALPHA
from segtrain.units import format_duration

UNDEFINED = "-"


def dice_text(value: float | None) -> str:
    return UNDEFINED if value is None else f"{value:.4f}"


def change_text(value: float | None) -> str:
    return UNDEFINED if value is None else f"{value:+z.4f}"


def p_text(p: float | None) -> str:
    if p is None:
        return UNDEFINED
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def interval_text(difference: Mapping[str, Any]) -> str:
    if not difference["interval"]:
        return UNDEFINED
    text = " to ".join(map(change_text, difference["interval"]))
    confidence = difference["confidence"]
    return f"{text} (only {confidence:.0%})" if confidence < 1 - ALPHA else text


def training_text(run: Mapping[str, Any]) -> str:
    if not run["steps"]:
        return UNDEFINED
    return f"{run['steps']:,} steps in {format_duration(run['seconds'] or 0)}"
