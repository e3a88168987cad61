"""The kinds of value that a key takes: how each is read, written and described to an editor."""

import difflib
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

from pydantic_core import CoreSchema, core_schema

from segtrain.errors import InputError
from segtrain.files import safe_name
from segtrain.units import format_bytes, format_duration, parse_bytes, parse_duration

Schema = dict[str, Any]
_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


@dataclass(frozen=True, eq=False)
class Kind:
    """Pydantic metadata that stands in for its own coercions, whose messages give no remedy."""

    read: Callable[[Any], Any]  # raises ValueError or InputError
    schema: Schema
    write: Callable[[Any], Any] = lambda value: value

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> CoreSchema:
        writer = core_schema.plain_serializer_function_ser_schema(
            self.write, when_used="json-unless-none"
        )
        return core_schema.no_info_plain_validator_function(self._validate, serialization=writer)

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: Any) -> Schema:
        return dict(self.schema)

    def _validate(self, value: Any) -> Any:
        try:
            return self.read(value)
        except InputError as error:
            raise ValueError(str(error)) from error

    def or_words(self, **meanings: Any) -> "Kind":
        """The same kind, with words such as `auto` that stand for a value."""

        def read(value: Any) -> Any:
            if isinstance(value, str) and value.strip().lower() in meanings:
                return meanings[value.strip().lower()]
            try:
                return self._validate(value)
            except ValueError as error:
                raise ValueError(f"{error} It can also be {listed(meanings)}.") from error

        return Kind(
            read,
            {"anyOf": [{"enum": list(meanings)}, self.schema]},
            lambda value: value if value in meanings.values() else self.write(value),
        )

    def or_auto(self) -> "Kind":
        return self.or_words(auto="auto")


def listed(words: Iterable[object]) -> str:
    *others, last = map(str, words)
    return f"{', '.join(others)} or {last}" if others else last


def nearest(word: str, options: Iterable[str]) -> str | None:
    by_lower = {option.lower(): option for option in options}
    matches = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return by_lower[matches[0]] if matches else None


def shown(value: Any) -> str:
    if isinstance(value, Mapping):
        return "a mapping"
    return (
        "a list" if isinstance(value, list | tuple) else "nothing" if value is None else repr(value)
    )


def read_text(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float | Path):
        raise ValueError(f"found {shown(value)}. Give one piece of text, in quotes if in doubt.")
    if not (text := str(value).strip()) or re.search(r"[\x00-\x1f]", text):
        raise ValueError(f"found {shown(value)}. Give some text, on one line.")
    return text


def read_number(value: Any) -> float:
    try:
        number = float(str(value).replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"found {shown(value)}. Give a number, with a point for decimals.")
    return number


def read_positive(value: Any) -> float:
    if (number := read_number(value)) <= 0:
        raise ValueError(f"found {value}. Give a number above zero.")
    return number


def read_items(value: Any) -> list[Any]:
    """A list, or one value, or text such as `64,64,32` and `64x64x32`."""
    if isinstance(value, str):
        return re.split(r"\s*,\s*|(?<=\d)\s*[x\N{MULTIPLICATION SIGN}]\s*|\s+", value.strip("() "))
    return list(value) if isinstance(value, list | tuple) else [value]


def whole(least: int, most: int = 2**31 - 1) -> Kind:
    def read(value: Any) -> int:
        try:
            number = int(value) if isinstance(value, Integral) else read_number(value)
        except ValueError:
            number = math.nan
        if isinstance(value, bool) or number % 1 != 0 or number < least:
            raise ValueError(f"found {shown(value)}. Give a whole number, {least} or more.")
        if number > most:
            raise ValueError(f"found {value}. Give a whole number up to {most}.")
        return int(number)

    return Kind(read, {"type": "integer", "minimum": least, "maximum": most})


def several(item: Kind, least: int, most: int) -> Kind:
    def read(value: Any) -> tuple[Any, ...]:
        items = tuple(item.read(part) for part in read_items(value))
        if not least <= len(items) <= most:
            raise ValueError(f"found a list of {len(items)}. Give {least} to {most} numbers.")
        return items

    array = {"type": "array", "items": item.schema, "minItems": least, "maxItems": most}
    return Kind(read, {"anyOf": [item.schema, array]} if least == 1 else array)


def choice(*options: str, **aliases: str) -> Kind:
    """One of some words, whatever its case, spaces, hyphens and underscores."""

    def squeezed(word: object) -> str:
        return re.sub(r"[\s_+.-]", "", str(word).lower())

    meanings = {squeezed(option): option for option in options} | aliases

    def read(value: Any) -> str:
        if squeezed(value) in meanings:
            return meanings[squeezed(value)]
        guess = nearest(str(value), options)
        hint = f" Did you mean {guess}?" if guess else ""
        raise ValueError(f"found {shown(value)}.{hint} Choose from {listed(options)}.")

    return Kind(read, {"enum": list(options)})


def read_names(value: Mapping[Any, Any], read: Callable[[Any], Any]) -> dict[str, Any]:
    """A mapping from names of the user's own choosing."""
    result = {}
    for name, item in value.items():
        try:
            result[read_text(name)] = read(item)
        except ValueError as error:
            raise ValueError(f"for {name}, {error}") from error
    return result


def absolute_path(text: str, folder: Path = Path()) -> Path:
    """`text` from `folder`, with `~` and Windows' backslashes understood."""
    expanded = os.path.expanduser(text.replace("\\", "/"))  # noqa: PTH111 (Path's own can raise)
    return Path(os.path.realpath(folder / expanded))


def _read_switch(value: Any) -> bool:
    if (word := str(value).strip().lower()) not in _TRUE + _FALSE:
        raise ValueError(f"found {shown(value)}. Give true or false.")
    return word in _TRUE


def _read_folder_name(value: Any) -> str:
    name = read_text(value)
    if name != folder_name(name):
        raise ValueError(
            f"{name!r} cannot name a folder. Try {folder_name(name)!r}; "
            "`output` says where that folder goes."
        )
    return name


def folder_name(text: str) -> str:
    """A run's name: `text` made safe, except that dots may repeat inside it."""
    single_dots = re.sub(r"\.+", ".", text)
    return text if safe_name(single_dots) == single_dots else safe_name(text or "run")


def _read_device(value: Any) -> str:
    device = str(value).lower().replace(" ", "")
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", device):
        raise ValueError(f"found {shown(value)}. Choose from auto, cuda, cuda:N, mps or cpu.")
    return device


def _write_duration(seconds: float) -> str:
    short = format_duration(seconds)
    return short if seconds >= 1 and parse_duration(short) == seconds else f"{seconds!r}s"


def _write_size(size: int) -> str:
    short = format_bytes(size)
    return short if parse_bytes(short) == size else f"{size} B"


STRING: Schema = {"type": "string"}
TEXT = Kind(read_text, STRING)
POSITIVE = Kind(read_positive, {"type": "number", "exclusiveMinimum": 0})
SWITCH = Kind(_read_switch, {"type": "boolean"})
PATH = Kind(lambda value: absolute_path(read_text(value)), STRING, Path.as_posix)
FOLDER_NAME = Kind(_read_folder_name, {"type": ["string", "number"]})
DEVICE = Kind(_read_device, STRING | {"pattern": r"^(auto|cpu|mps|cuda(:\d+)?)$"})
DURATION = Kind(lambda value: parse_duration(str(value)), STRING, _write_duration)
SIZE = Kind(lambda value: parse_bytes(str(value)), STRING, _write_size)
