"""How a config names custom code: `package.module:factory` or `file.py:factory`."""

import ast
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, JsonValue, PlainValidator

from segtrain.config.values import absolute_path, shown

# The config keys that may name a factory. Its arguments are under `options` in the same section.
FACTORY_KEYS = (("model", "network"), ("loss", "type"))
_NAME = r"[^\W\d]\w*(\.[^\W\d]\w*)*"
_REFERENCE = rf"^(.+\.py|{_NAME}):{_NAME}$"


def is_reference(text: object) -> bool:
    return isinstance(text, str) and re.fullmatch(_REFERENCE, text) is not None


def anchored(reference: str, folder: Path) -> str:
    """Return the reference with its file path made absolute, relative to `folder`."""
    source, _, name = reference.rpartition(":")
    return f"{absolute_path(source, folder)}:{name}" if source.endswith(".py") else reference


def python_value(text: str) -> Any:
    """Parse an option's unquoted text, such as `0.2`, `1e-3`, `true`, `None` or `(2, 2)`."""
    with suppress(ValueError, SyntaxError, TypeError):
        return ast.literal_eval(text.title() if text.lower() in ("true", "false") else text)
    return text


def _validate_reference(value: Any) -> str:
    if not is_reference(value):
        raise ValueError(
            f"found {shown(value)}. Name custom code as package.module:factory or file.py:factory."
        )
    return str(value)


def _tuples_to_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _tuples_to_lists(item) for name, item in value.items()}
    return list(map(_tuples_to_lists, value)) if isinstance(value, list | tuple) else value


Reference = Annotated[
    str, PlainValidator(_validate_reference, Annotated[str, Field(pattern=r".:.")])
]
Options = Annotated[dict[str, JsonValue], BeforeValidator(_tuples_to_lists)]
