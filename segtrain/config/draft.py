"""A config before validation: plain values from YAML and overrides, each with its origin.

YAML 1.1 reads `017` as fifteen, `no` as false, `1:30` as ninety and `1e-3` as text. So this parser
converts only plain integers and null. Everything else stays text until its key's type parses it.
The options of custom code have no declared types, and are read as Python literals.
"""

import os
import re
import string
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from segtrain.config.models import BUDGET_KEYS
from segtrain.config.values import absolute_path
from segtrain.custom.references import FACTORY_KEYS, anchored, is_reference, python_value
from segtrain.errors import InputError

KeyPath = tuple[str, ...]
MAX_VALUES = 100_000
MAX_DEPTH = 12
_PLAIN_TAGS = {
    f"tag:yaml.org,2002:{name}" for name in ("str", "seq", "map", "int", "float", "bool", "null")
}
# Invisible characters that word processors and web pages leave in pasted text.
_PASTED = str.maketrans({"\N{NO-BREAK SPACE}": " ", "\N{ZERO WIDTH SPACE}": None, "\ufeff": None})

SECTIONS = ("data", "model", "loss", "train", "engine")
# Paths that are relative to the config file, if they were written there.
_RELATIVE_TO_SOURCE = (
    ("data", "root"),
    ("data", "table"),
    ("train", "init_from"),
    ("engine", "cache"),
)
_AUGMENT = ("train", "augment")
# Keys whose overrides are taken literally, and not parsed as YAML.
_TEXT_KEYS = {
    ("name",),
    ("output",),
    ("data",),
    ("data", "labels"),
    ("data", "group"),
    ("data", "split"),
    *_RELATIVE_TO_SOURCE,
    *FACTORY_KEYS,
}


@dataclass(frozen=True)
class Origin:
    """Where a value was written."""

    place: str  # the file and line, or the override, for messages
    folder: Path  # the base of its relative paths


class Draft:
    """The nested values of a config, to which overrides and defaults are applied."""

    def __init__(self, source: Origin, values: Mapping[str, Any]) -> None:
        self.source = source
        self.values: dict[str, Any] = {}
        self.origins: dict[KeyPath, Origin] = {}
        for name, value in values.items():
            self.put((str(name),), value)

    def origin(self, key: KeyPath) -> Origin:
        """Return the origin of `key`, or else that of its nearest parent key."""
        for length in range(len(key), 0, -1):
            if key[:length] in self.origins:
                return self.origins[key[:length]]
        return self.source

    def get(self, key: KeyPath) -> Any:
        value: Any = self.values
        for name in key:
            value = value.get(name) if isinstance(value, Mapping) else None
        return value

    def put(self, key: KeyPath, value: Any) -> None:
        """Set a key. A section is merged with what is there; any other value is replaced."""
        if key == ("data",) and isinstance(value, str | int | Path):
            value = {"root": value}
        if len(key) == 1 and key[0] in SECTIONS and isinstance(value, Mapping):
            old = self.get(key)
            value = {**old, **value} if isinstance(old, Mapping) else dict(value)
        # Setting one transform turns `augment: PRESET` into a mapping that keeps the preset.
        if len(key) > 2 and key[:2] == _AUGMENT and isinstance(self.get(_AUGMENT), str | bool):
            self.put(_AUGMENT, {"preset": self.get(_AUGMENT)})
        parent = self.values
        for name in key[:-1]:
            inner = parent.get(name)
            parent[name] = dict(inner) if isinstance(inner, Mapping) else {}
            parent = parent[name]
        parent[key[-1]] = value
        if value is None and len(key) > 2:
            del parent[key[-1]]

    def put_default(self, key: KeyPath, value: Any) -> None:
        if self.get(key) is None:
            self.put(key, value)

    def override(self, text: str) -> None:
        """Apply `dotted.key=value`."""
        dotted, equals, raw = text.partition("=")
        key = tuple(dotted.strip().removeprefix("--").split(".", maxsplit=3))
        if not equals or not all(key):
            raise InputError(f"{text!r} is not an override. Write key=value, as in train.time=10m.")
        origin = Origin(f"the override {text}", Path.cwd())
        value = _override_value(key, raw.strip(), origin.place)
        if key == ("data",) and isinstance(value, str):
            key = ("data", "root")
        if len(key) == 1 and key[0] in SECTIONS and isinstance(value, Mapping):
            for name, inner in value.items():
                self._replace((*key, name), inner, origin)
        else:
            self._replace(key, value, origin)

    def _replace(self, key: KeyPath, value: Any, origin: Origin) -> None:
        """Set a key from an override. Setting one budget clears the others."""
        if key[0] == "train" and key[-1] in BUDGET_KEYS and value is not None:
            self.put(("train",), dict.fromkeys(BUDGET_KEYS))
        self.put(key, value)
        self.origins[key] = origin
        if len(key) > 2:
            self.origins[key[:2]] = origin

    def anchor_paths(self) -> None:
        """Make each path absolute, relative to the folder of its origin."""
        for key in _RELATIVE_TO_SOURCE:
            value = self.get(key)
            text = str(value).strip() if isinstance(value, str | int | Path) else ""
            is_keyword = text.lower() in ("auto", "none") and key != ("data", "root")
            if not text or is_keyword or "\0" in text:
                continue
            path = absolute_path(text, self.origin(key).folder)
            root = self.get(("data", "root"))
            if key == ("data", "table") and isinstance(root, Path) and not os.path.lexists(path):
                in_root = absolute_path(text, root)
                path = in_root if os.path.lexists(in_root) else path
            self.put(key, path)
        for key in FACTORY_KEYS:
            value = self.get(key)
            if is_reference(value):
                self.put(key, anchored(value, self.origin(key).folder))


def _override_value(key: KeyPath, raw: str, place: str) -> Any:
    """Parse an override's value. Paths and patterns stay literal: `{id}/ct#2` is invalid YAML."""
    is_mapping = re.match(r"""\{\s*[^{}:]+:[\s"']""", raw)
    is_quoted = len(raw) > 1 and raw[0] == raw[-1] and raw[0] in "'\""
    takes_text = key in _TEXT_KEYS or key[:2] in (("data", "images"), ("data", "unlabelled"))
    if takes_text and not is_mapping and not is_quoted and raw not in ("", "null"):
        return raw
    if key[:2] in (("data", "classes"), ("data", "exclude")) and re.match(r"[^\[{'\"].*,", raw):
        raw = f"[{raw}]"  # a list without its brackets
    if not raw:
        raise InputError(f"{place} has no value. Give one, or null for the default.")
    return Document(place, numbered=False).parse(raw, key)


class _Loader(yaml.BaseLoader):
    # Keep backslashes in double quotes: "scans\train" is a Windows path, and holds no tab.
    ESCAPE_REPLACEMENTS = {  # type: ignore[misc]  # noqa: RUF012
        **{char: "\\" + char for char in string.printable[:94] if char not in "xuU"},
        **{char: char for char in '\\"/ '},
    }


@dataclass
class Document:
    """Parses YAML text into plain values, and records the line of each key."""

    source: str  # the file or the override, for messages
    numbered: bool = True  # False for an override, whose messages need no line number.
    lines: dict[KeyPath, int] = field(default_factory=dict)
    values_read: int = 0

    def place(self, line: int) -> str:
        return f"{self.source}, line {line}" if self.numbered else self.source

    def parse(self, text: str, key: KeyPath = ()) -> Any:
        """Return the value of `text`. For an override, `key` is the key that it sets."""
        text = text.translate(_PASTED)
        try:
            node = yaml.compose(text, _Loader)
        except yaml.MarkedYAMLError as error:
            raise InputError(self._describe_syntax_error(error, text.split("\n"))) from error
        except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
            raise InputError(
                f"{self.source} is not a YAML config. Give a text file such as `data: FOLDER`."
            ) from error
        return None if node is None else self._value(node, key, 0)

    def _value(self, node: yaml.Node, path: KeyPath, depth: int) -> Any:
        self.values_read += 1
        if self.values_read > MAX_VALUES or depth > MAX_DEPTH:
            raise self._error_at(node, "its aliases or nesting expand too far. Write values out.")
        if node.tag not in _PLAIN_TAGS:
            tag = node.tag.replace("tag:yaml.org,2002:", "!!")
            raise self._error_at(node, f"the tag {tag} is not allowed. Write a plain value.")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, path, depth + 1) for item in node.value]
        value = _scalar(node)
        is_quoted = getattr(node, "style", None)
        if isinstance(value, str) and path[1:2] == ("options",) and not is_quoted:
            return python_value(value)
        return value

    def _mapping(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise self._error_at(key_node, "a key must be a name. Put patterns in quotes.")
            key = (*path, key_node.value)
            if key_node.value in result:
                first = f", first on line {self.lines[key]}" if self.numbered else ""
                raise self._error_at(key_node, f"{'.'.join(key)} is repeated{first}. Keep one.")
            self.lines[key] = key_node.start_mark.line + 1
            result[key_node.value] = self._value(value_node, key, depth + 1)
        return result

    def _error_at(self, node: yaml.Node, message: str) -> InputError:
        return InputError(f"{self.place(node.start_mark.line + 1)}: {message}")

    def _describe_syntax_error(self, error: yaml.MarkedYAMLError, lines: list[str]) -> str:
        mark = error.problem_mark or error.context_mark
        # For an unclosed quote or bracket, point at its start instead of the end of the file.
        is_unclosed = "stream" in str(error.problem) and "single" not in str(error.context)
        if is_unclosed and error.context_mark:
            mark = error.context_mark
        number = min(mark.line, len(lines) - 1) if mark else 0
        line = lines[number]
        if "\t" in line:
            return f"{self.place(number + 1)}: YAML does not allow tabs. Use spaces."
        if "escape" in str(error.problem):
            remedy = "Write the path with / or in single quotes."
        elif re.search(r"\{[\w -]+\}|:\s+\*", line):
            remedy = 'Put the pattern in quotes, as in "{patient}/ct.nii.gz".'
        else:
            remedy = (
                "Check the indentation, the quotes, the brackets and the space after each colon."
            )
        return f"{self.place(number + 1)}: this is not valid YAML ({error.problem}). {remedy}"


def _scalar(node: yaml.Node) -> str | int | None:
    text: str = node.value
    if getattr(node, "style", None):
        return text
    if text in ("", "~", "null", "Null", "NULL"):
        return None
    if re.fullmatch(r"\N{LEFT DOUBLE QUOTATION MARK}.*\N{RIGHT DOUBLE QUOTATION MARK}", text):
        return text[1:-1]
    return int(text) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) else text
