"""The kinds of value that describe scans: patterns, classes, windows, spacings and axes."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict

from segtrain.config.values import (
    POSITIVE,
    STRING,
    Kind,
    Schema,
    choice,
    read_items,
    read_names,
    read_number,
    read_positive,
    read_text,
    several,
    shown,
    whole,
)

_AXIS = choice("LR", "AP", "SI", rl="LR", pa="AP", **{"is": "SI"})
_WINDOW_KEYS = {"center": "center", "centre": "center", "level": "center", "width": "width"}
_SPACINGS = several(POSITIVE, 1, 3)
_MASK_VALUE = whole(0)


class IntensityWindow(BaseModel):
    """The range of intensities that is kept: `center - width / 2` to `center + width / 2`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    center: float
    width: float


def _by_name(schema: Schema) -> Schema:
    return {"type": "object", "additionalProperties": schema}


def _one_or_list(schema: Schema) -> Schema:
    return {"anyOf": [schema, {"type": "array", "items": schema}]}


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _by_channel(kind: Kind, is_single: Callable[[Mapping[Any, Any]], bool]) -> Kind:
    """One value for every channel, or a mapping from channel names."""

    def read(value: Any) -> Any:
        if isinstance(value, Mapping) and not is_single(value):
            return read_names(value, kind.read)
        return kind.read(value)

    return Kind(read, {"anyOf": [kind.schema, _by_name(kind.schema)]})


def _is_bare_field(value: Mapping[Any, Any]) -> bool:
    """Whether this is what YAML makes of an unquoted `{patient}`."""
    return all(item is None for item in value.values())


def _read_pattern(value: Any) -> str:
    if isinstance(value, Mapping):
        raise ValueError(
            'found a mapping. Give a pattern in quotes, such as "{patient}/mask.nii.gz", '
            "or with {class} in it for a file a class."
        )
    if isinstance(value, list | tuple):
        raise ValueError("found a list. Give one pattern, or for images {NAME: PATTERN, ...}.")
    pattern = read_text(value).replace("\\", "/")
    if re.search(r"[{}]", re.sub(r"\{[^{}/]+\}", "", pattern)):
        raise ValueError(f"{pattern!r} has a stray brace. Write each field as {{name}}.")
    return pattern


def _read_class_values(value: Any) -> tuple[int | str, ...]:
    items = [
        read_text(item) if isinstance(item, str) else _MASK_VALUE.read(item)
        for item in _as_list(value)
    ]
    if not items:
        raise ValueError("found an empty list. Give its mask values, or its ROI names.")
    return tuple(dict.fromkeys(items))


def _read_classes(value: Any) -> dict[str, tuple[int | str, ...]]:
    if not isinstance(value, Mapping):
        value = {read_text(name): name for name in _as_list(value)}
    classes = read_names(value, _read_class_values)
    classes = {name: values for name, values in classes.items() if values != (0,)}
    if not classes:
        raise ValueError("names no class but the background. Give some, as in {liver: 1}.")
    owners: dict[frozenset[int | str], str] = {}
    for name, values in classes.items():
        if 0 in values:
            raise ValueError(f"{name} includes 0, which is the background. Leave 0 out.")
        if (owner := owners.setdefault(frozenset(values), name)) != name:
            raise ValueError(f"{owner} and {name} have the same values. Keep one of them.")
    return classes


def _read_exclude(value: Any) -> dict[str, tuple[str, ...]]:
    by_column = value if isinstance(value, Mapping) else {"id": value}
    return read_names(by_column, lambda items: tuple(map(read_text, _as_list(items))))


def _is_window(value: Mapping[Any, Any]) -> bool:
    return not any(isinstance(item, Mapping | IntensityWindow) for item in value.values())


def _read_window(value: Any) -> IntensityWindow:
    if isinstance(value, IntensityWindow):
        value = value.model_dump()
    if isinstance(value, Mapping):
        numbers = {_WINDOW_KEYS.get(str(key).lower()): item for key, item in value.items()}
        if len(value) == 2 and set(numbers) == {"center", "width"}:
            center, width = read_number(numbers["center"]), read_positive(numbers["width"])
            return IntensityWindow(center=center, width=width)
    found = f"the keys {list(value)}" if isinstance(value, Mapping) else shown(value)
    raise ValueError(f"found {found}. Give a center and a width: {{center: 50, width: 400}}.")


def _read_spacing(value: Any) -> tuple[float, ...]:
    if isinstance(value, str) and re.fullmatch(r"\s*\d+,\d+\s*(mm)?", value):
        raise ValueError(f"{value!r} may be one number or two. Write 1.5, or [1, 5].")
    items = read_items(value.replace("mm", "") if isinstance(value, str) else value)
    spacing_mm: tuple[float, ...] = _SPACINGS.read(
        [item.removesuffix("mm") if isinstance(item, str) else item for item in items]
    )
    return spacing_mm * 3 if len(spacing_mm) == 1 else spacing_mm


def _read_mirror(value: Any) -> tuple[str, ...]:
    if str(value).strip().lower() in ("false", "no", "off"):
        return ()
    return tuple(dict.fromkeys(_AXIS.read(axis) for axis in read_items(value)))


def _read_weight(value: Any) -> float:
    if (weight := read_number(value)) < 0:
        raise ValueError(f"found {value}. Give a number, zero or more.")
    return weight


_NAMES = _one_or_list({"type": ["integer", "string"]})
_WINDOW_SCHEMA = {
    "type": "object",
    "properties": {"center": {"type": "number"}, "width": POSITIVE.schema},
    "required": ["center", "width"],
    "additionalProperties": False,
}

PATTERN = Kind(_read_pattern, STRING)
IMAGES = _by_channel(PATTERN, _is_bare_field)
CLASSES = Kind(_read_classes, {"anyOf": [_by_name(_NAMES), _NAMES]})
EXCLUDE = Kind(_read_exclude, {"anyOf": [_by_name(_NAMES), _NAMES]})
MODALITY = _by_channel(choice("auto", "ct", "mr", "pet", mri="mr", pt="pet"), _is_bare_field)
WINDOW = _by_channel(Kind(_read_window, _WINDOW_SCHEMA), _is_window)
SPACING = Kind(_read_spacing, _SPACINGS.schema)
MIRROR = Kind(_read_mirror, {"anyOf": [_one_or_list(_AXIS.schema), {"const": False}]})
WEIGHT = Kind(_read_weight, {"type": "number", "minimum": 0})
