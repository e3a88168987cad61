"""YAML read as it was typed, with the line of every key.

YAML 1.1 makes `017` fifteen, `no` false, `1:30` ninety and `1e-3` text. Here only plain integers
and null are converted; all else stays text until the key that takes it says what it is.
The options of the user's own code have no such key, and are read as Python reads them.
"""

import re
import string
from dataclasses import dataclass, field
from typing import Any

import yaml

from segtrain.config.factories import python_value
from segtrain.errors import InputError

KeyPath = tuple[str, ...]
MAX_VALUES = 100_000
MAX_DEPTH = 12
_PLAIN_TAGS = {
    f"tag:yaml.org,2002:{name}" for name in ("str", "seq", "map", "int", "float", "bool", "null")
}
# What word processors and web pages leave in pasted text.
_PASTED = str.maketrans({"\N{NO-BREAK SPACE}": " ", "\N{ZERO WIDTH SPACE}": None, "\ufeff": None})


class _Loader(yaml.BaseLoader):
    # In "scans\train" the user means a folder, and no key has any use for a tab.
    ESCAPE_REPLACEMENTS = {  # type: ignore[misc]  # noqa: RUF012
        **{char: "\\" + char for char in string.printable[:94] if char not in "xuU"},
        **{char: char for char in '\\"/ '},
    }


@dataclass
class Document:
    """The plain values of some YAML text."""

    source: str  # the file or the override, for messages
    numbered: bool = True  # whether line numbers mean anything to the user
    lines: dict[KeyPath, int] = field(default_factory=dict)
    values_read: int = 0

    def place(self, line: int) -> str:
        return f"{self.source}, line {line}" if self.numbered else self.source

    def parse(self, text: str, key: KeyPath = ()) -> Any:
        """`key` is where the text belongs in a config."""
        text = text.translate(_PASTED)
        try:
            node = yaml.compose(text, _Loader)
        except yaml.MarkedYAMLError as error:
            raise InputError(self._explain(error, text.split("\n"))) from error
        except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
            raise InputError(
                f"{self.source} is not a YAML config. Give a text file such as `data: FOLDER`."
            ) from error
        return None if node is None else self._plain(node, key, 0)

    def _plain(self, node: yaml.Node, path: KeyPath, depth: int) -> Any:
        self.values_read += 1
        if self.values_read > MAX_VALUES or depth > MAX_DEPTH:
            raise self._refusal(node, "its aliases or nesting expand too far. Write values out.")
        if node.tag not in _PLAIN_TAGS:
            tag = node.tag.replace("tag:yaml.org,2002:", "!!")
            raise self._refusal(node, f"the tag {tag} is not allowed. Write a plain value.")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self._plain(item, path, depth + 1) for item in node.value]
        value = _scalar(node)
        if isinstance(value, str) and path[1:2] == ("options",) and not getattr(node, "style", ""):
            return python_value(value)
        return value

    def _mapping(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise self._refusal(key_node, "a key must be a name. Put patterns in quotes.")
            key = (*path, key_node.value)
            if key_node.value in result:
                first = f", first on line {self.lines[key]}" if self.numbered else ""
                raise self._refusal(key_node, f"{'.'.join(key)} is repeated{first}. Keep one.")
            self.lines[key] = key_node.start_mark.line + 1
            result[key_node.value] = self._plain(value_node, key, depth + 1)
        return result

    def _refusal(self, node: yaml.Node, message: str) -> InputError:
        return InputError(f"{self.place(node.start_mark.line + 1)}: {message}")

    def _explain(self, error: yaml.MarkedYAMLError, lines: list[str]) -> str:
        mark = error.problem_mark or error.context_mark
        if (
            error.context_mark
            and "stream" in str(error.problem)
            and "single" not in str(error.context)
        ):
            mark = error.context_mark  # Something was left open; the end of the file is no help.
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
