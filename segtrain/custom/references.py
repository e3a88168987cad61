"""How a config names the user's own code: `package.module:factory` or `file.py:factory`."""

import ast
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, JsonValue, PlainValidator

from segtrain.config.values import absolute_path, shown

# The keys that may name a factory. Its arguments are the `options` beside it.
FACTORY_KEYS = (("model", "network"), ("loss", "type"))
_NAME = r"[^\W\d]\w*(\.[^\W\d]\w*)*"
_REFERENCE = rf"^(.+\.py|{_NAME}):{_NAME}$"


def is_reference(text: object) -> bool:
    return isinstance(text, str) and re.fullmatch(_REFERENCE, text) is not None


def anchored(reference: str, folder: Path) -> str:
    """The reference, with its file's path made absolute from `folder`."""
    home, _, name = reference.rpartition(":")
    return f"{absolute_path(home, folder)}:{name}" if home.endswith(".py") else reference


def python_value(text: str) -> Any:
    """What an option's unquoted text stands for: `0.2`, `1e-3`, `true`, `None` or `(2, 2)`."""
    with suppress(ValueError, SyntaxError, TypeError):
        return ast.literal_eval(text.title() if text.lower() in ("true", "false") else text)
    return text


def _reference(value: Any) -> str:
    if not is_reference(value):
        raise ValueError(
            f"found {shown(value)}. Name your own as package.module:factory or file.py:factory."
        )
    return str(value)


def _with_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_lists(item) for name, item in value.items()}
    return list(map(_with_lists, value)) if isinstance(value, list | tuple) else value


Reference = Annotated[str, PlainValidator(_reference, Annotated[str, Field(pattern=r".:.")])]
Options = Annotated[dict[str, JsonValue], BeforeValidator(_with_lists)]
