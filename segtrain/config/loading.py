"""Loads a config from a file, a folder or a mapping, and writes it back as YAML.

Pydantic's errors are reworded to give the line, the cause and the closest valid key or value.
"""

import difflib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from segtrain.config.draft import SECTIONS, Document, Draft, KeyPath, Origin
from segtrain.config.models import WORD_FOR_NONE, Config, ConflictError
from segtrain.config.values import absolute_path, folder_name, shown
from segtrain.custom.references import FACTORY_KEYS
from segtrain.errors import InputError, combined_error
from segtrain.files import read_text

MAX_CONFIG_BYTES = 2**20
_FOLD = ("data", "fold")

# Other tools' names for our keys, which a spelling match would not find.
_SYNONYMS = {
    "learning_rate": "train.lr",
    "max_epochs": "train.epochs",
    "iterations": "train.steps",
    "roi_size": "train.patch",
    "masks": "data.labels",
    "path": "data.root",
    "dataset": "data",
    "csv": "data.table",
    "amp": "engine.precision",
    "gpu": "engine.device",
    "channels": "model.features",
    "pretrained": "train.init_from",
}
# The remedy for each of pydantic's error types. The fields come from the error's context.
_REMEDIES = {
    **dict.fromkeys(("int_type", "int_parsing", "int_from_float"), "Give a whole number."),
    **dict.fromkeys(("float_type", "float_parsing"), "Give a number, with a point for decimals."),
    **dict.fromkeys(("bool_parsing", "bool_type"), "Give true or false."),
    "finite_number": "Give a number that is finite.",
    "greater_than": "Give a number above zero.",
    "greater_than_equal": "Give {ge:.0f} or more.",
    "less_than_equal": "Give {le} at most.",
    "too_short": "Give {min_length} or more values.",
    "too_long": "Give {max_length} numbers at most.",
}
# A union type gives an error for each of its members. These types are the least informative.
_TYPE_MISMATCHES = ("literal_error", "dict_type", "string_type")


def load_config(source: str | Path | Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
    """Load and validate a config.

    Args:
        source: A YAML file, a mapping with the same keys, or a data folder whose layout needs no
            patterns.
        overrides: `key=value` settings, such as `train.time=10m`, applied in order.

    Returns:
        A frozen `Config`.

    Raises:
        SegtrainError: The source cannot be read, or a setting is invalid. The message gives the
            line or the override.

    Example:
        >>> config = segtrain.load_config("config.yaml", ["train.time=10m", "data.fold=2"])
        >>> config.train.time, config.data.fold
        (600.0, 2)
    """
    name = ""
    if isinstance(source, Mapping):
        draft = Draft(Origin("the config", Path.cwd()), source)
    else:
        path = absolute_path(str(source))
        if os.path.isdir(path):  # noqa: PTH112 (pathlib can raise)
            draft = Draft(Origin(str(source), Path.cwd()), {"data": path})
            name = path.name
        else:
            draft = _read_file(path, str(source))
            name = Path(str(source).replace("\\", "/")).stem

    fold_origin = draft.origins.get(_FOLD)
    for override in [overrides] if isinstance(overrides, str) else overrides:
        draft.override(override)
    is_overridden = draft.origins.get(_FOLD) is not fold_origin and draft.get(_FOLD) is not None

    # These defaults depend on the config's location and the working directory. They are set
    # explicitly, so that `dump_config` keeps them.
    if isinstance(draft.get(("data",)), Mapping):
        draft.put_default(("data", "root"), draft.source.folder)
    draft.anchor_paths()
    root = draft.get(("data", "root"))
    if not name and isinstance(root, Path):
        name = root.name
    draft.put_default(("name",), folder_name(name))
    draft.put_default(("output",), "runs")
    try:
        return Config.model_validate(draft.values, context={"fold_is_overridden": is_overridden})
    except ValidationError as error:
        raise _explain(error, draft) from None


def apply_overrides(config: Config, overrides: Sequence[str]) -> Config:
    """Return a copy of `config` with the overrides applied, validated again."""
    return load_config(_set_values(config), overrides)


def with_defaults(config: Config, defaults: Mapping[str, object]) -> Config:
    """Return a copy of `config` with these defaults, by dotted key, for the keys left unset."""
    values = _set_values(config)
    for dotted, value in defaults.items():
        section, key = dotted.split(".")
        values.setdefault(section, {}).setdefault(key, value)
    return load_config(values, [f"data.fold={config.data.fold}"] if config.is_one_fold else [])


def dump_config(config: Config) -> str:
    """Return the keys that were set as YAML, which loads to an equal config from any folder."""
    return yaml.safe_dump(_set_values(config), sort_keys=False, allow_unicode=True, width=2**16)


def _set_values(config: Config) -> dict[str, Any]:
    return config.model_dump(mode="json", exclude_unset=True, exclude_none=True)


def _read_file(path: Path, label: str) -> Draft:
    if not os.path.lexists(path):
        raise InputError(
            f"{label} does not exist. Give a config file or a data folder; "
            "`segtrain init FOLDER` writes a config."
        )
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise InputError(f"{label} is too large to be a config. Give a YAML file or a data folder.")
    document = Document(label)
    values = document.parse(read_text(path))
    if not isinstance(values, dict) or not values:
        found = "is not a mapping of keys to values" if values else "is empty"
        raise InputError(f"{label} {found}. The shortest config is one line: `data: FOLDER`.")
    draft = Draft(Origin(label, path.parent), values)
    for key, line in document.lines.items():
        draft.origins[key] = Origin(document.place(line), path.parent)
    return draft


def _explain(error: ValidationError, draft: Draft) -> InputError:
    """Turn pydantic's errors into one error, with a line for each invalid key."""
    by_key: dict[KeyPath, list[ErrorDetails]] = {}
    for details in error.errors():
        key = tuple(map(str, details["loc"]))
        key = key[:2] if key and key[0] in SECTIONS else key[:1]
        cause = details.get("ctx", {}).get("error")
        if isinstance(cause, ConflictError):
            key += tuple(cause.key.split("."))
        by_key.setdefault(key, []).append(details)
    problems = [
        f"{_place(key, draft)}: {_describe(key, errors, draft)}" for key, errors in by_key.items()
    ]
    return combined_error(problems)


def _place(key: KeyPath, draft: Draft) -> str:
    """Return where `key`, or a key inside it, was written."""
    inside = (origin for other, origin in draft.origins.items() if other[: len(key)] == key)
    return next(inside, draft.origin(key)).place


def _describe(key: KeyPath, errors: list[ErrorDetails], draft: Draft) -> str:
    """Describe the most specific of a key's errors, with a remedy."""
    details = max(errors, key=lambda e: (len(e["loc"]), e["type"] not in _TYPE_MISMATCHES))
    dotted = ".".join(key)
    kind = details["type"]
    context = details.get("ctx", {})
    found = f"found {shown(details['input'])}."
    if kind == "missing":
        return "there is no `data` key. Add `data: FOLDER`."
    if kind in ("extra_forbidden", "invalid_key"):
        return f"there is no key {dotted}. {_suggest_key(key)}"
    if kind == "model_type":
        return f"{dotted} holds keys, but {found} Set one, such as {dotted}.{_keys_of(dotted)[0]}."
    if isinstance(context.get("error"), ConflictError):
        return f"{dotted}: {context['error']}"

    choices = _expected_words(details)
    all_choices = [word for error in errors for word in _expected_words(error)]
    if kind == "value_error":
        message = str(context["error"])
        if key in FACTORY_KEYS:  # It may be a misspelt built-in network or loss.
            message += _did_you_mean(details["input"], all_choices)
    elif kind == "literal_error":
        message = found + _did_you_mean(details["input"], choices)
        message += f" Choose from {_join_with_or(choices)}."
    else:
        message = f"{found} {_REMEDIES.get(kind, '{msg}.').format(**context, msg=details['msg'])}"

    value = draft.get(key)
    entries = [name for name in details["loc"][2:] if isinstance(value, Mapping) and name in value]
    if entries:
        message = f"for {entries[0]}, {message}"
    other_choices = [word for word in all_choices if word not in choices]
    if key[-1] in WORD_FOR_NONE or key[-1] == "mirror":
        other_choices.append(WORD_FOR_NONE.get(key[-1], "none"))
    if other_choices:
        message += f" It can also be {_join_with_or(other_choices)}."
    return f"{dotted}: {message}"


def _suggest_key(key: KeyPath) -> str:
    section = ".".join(key[:-1])
    name = key[-1]
    outer, dot, inner = name.partition(".")
    if dot and outer in SECTIONS:
        return f"In a file, write `{inner}:` indented under `{outer}:`."
    dotted_keys = dict(_SYNONYMS)
    for parent in (*SECTIONS, "", section):  # The key's own section is last, so that it wins.
        for known in _keys_of(parent):
            dotted_keys[known] = f"{parent}.{known}".lstrip(".")
    if name in dotted_keys:
        return f"Did you mean {dotted_keys[name]}?"
    guess = _closest(name, _keys_of(section)) or _closest(name, dotted_keys)
    if guess:
        return f"Did you mean {dotted_keys[guess]}?"
    return f"Choose from {_join_with_or(_keys_of(section))}."


def _keys_of(section: str) -> list[str]:
    """Return a section's keys, or the top-level keys if `section` is empty."""
    model: Any = Config.model_fields[section].annotation if section else Config
    return list(model.model_fields)


def _expected_words(details: ErrorDetails) -> list[str]:
    """Return the choices that a `Literal` error lists."""
    return re.findall(r"'(.*?)'", details.get("ctx", {}).get("expected", ""))


def _did_you_mean(value: object, choices: Iterable[str]) -> str:
    guess = _closest(str(value), choices)
    return f" Did you mean {guess}?" if guess else ""


def _closest(word: str, options: Iterable[str]) -> str | None:
    by_lower = {option.lower(): option for option in options}
    matches = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return by_lower[matches[0]] if matches else None


def _join_with_or(words: list[str]) -> str:
    return f"{', '.join(words[:-1])} or {words[-1]}" if len(words) > 1 else words[0]
