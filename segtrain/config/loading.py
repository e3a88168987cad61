"""Pydantic's errors, reworded to give the line, the cause and the nearest right key.

From a file, a folder or a mapping to a checked config, and back to YAML.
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
from segtrain.errors import InputError, list_problems
from segtrain.files import read_text

# What other tools call our keys, where the spelling gives no clue.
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
# What to do about each of pydantic's kinds of error. The fields are those of its context.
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
# A key of several types has an error for each. These say only that the value is of another type.
_OTHER_TYPE = ("literal_error", "dict_type", "string_type")

MAX_CONFIG_BYTES = 2**20
_FOLD = ("data", "fold")


def explain(error: ValidationError, draft: Draft) -> InputError:
    """One error that lists a problem for each key at fault."""
    by_key: dict[KeyPath, list[ErrorDetails]] = {}
    for details in error.errors():
        key = tuple(map(str, details["loc"]))
        key = key[:2] if key and key[0] in SECTIONS else key[:1]
        if isinstance(cause := details.get("ctx", {}).get("error"), ConflictError):
            key += tuple(cause.key.split("."))
        by_key.setdefault(key, []).append(details)
    return list_problems(
        [f"{_place(k, draft)}: {_describe(k, own, draft)}" for k, own in by_key.items()]
    )


def _describe(key: KeyPath, errors: list[ErrorDetails], draft: Draft) -> str:
    details = max(errors, key=lambda e: (len(e["loc"]), e["type"] not in _OTHER_TYPE))
    dotted, kind, context = ".".join(key), details["type"], details.get("ctx", {})
    found = f"found {shown(details['input'])}."
    if kind == "missing":
        return "there is no `data` key. Add `data: FOLDER`."
    if kind in ("extra_forbidden", "invalid_key"):
        return f"there is no key {dotted}. {_suggest(key)}"
    if kind == "model_type":
        return f"{dotted} holds keys, but {found} Set one, such as {dotted}.{_keys_of(dotted)[0]}."
    if isinstance(context.get("error"), ConflictError):
        return f"{dotted}: {context['error']}"

    if kind == "value_error":
        message = str(context["error"])
        named = [word for own in errors for word in _words(own)] if key in FACTORY_KEYS else []
        if guess := _nearest(str(details["input"]), named):
            message += f" Did you mean {guess}?"
    elif kind == "literal_error":
        guess = _nearest(str(details["input"]), _words(details))
        message = f"{found} Did you mean {guess}?" if guess else found
        message += f" Choose from {_listed(_words(details))}."
    else:
        message = f"{found} {_REMEDIES.get(kind, '{msg}.').format(**context, msg=details['msg'])}"
    given = draft.get(key)
    if names := [n for n in details["loc"][2:] if isinstance(given, Mapping) and n in given]:
        message = f"for {names[0]}, {message}"
    others = [word for e in errors for word in _words(e) if word not in _words(details)]
    if key[-1] in WORD_FOR_NONE or key[-1] == "mirror":
        others.append(WORD_FOR_NONE.get(key[-1], "none"))
    return f"{dotted}: {message}" + (f" It can also be {_listed(others)}." if others else "")


def _words(details: ErrorDetails) -> list[str]:
    return re.findall(r"'(.*?)'", details.get("ctx", {}).get("expected", ""))


def _listed(words: list[str]) -> str:
    return f"{', '.join(words[:-1])} or {words[-1]}" if len(words) > 1 else words[0]


def _nearest(word: str, options: Iterable[str]) -> str | None:
    by_lower = {option.lower(): option for option in options}
    matches = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return by_lower[matches[0]] if matches else None


def _place(key: KeyPath, draft: Draft) -> str:
    below = (origin for known, origin in draft.origins.items() if known[: len(key)] == key)
    return next(below, draft.origin(key)).place


def _keys_of(section: str) -> list[str]:
    model = Config.model_fields[section].annotation if section else Config
    return list(getattr(model, "model_fields"))  # noqa: B009


def _suggest(key: KeyPath) -> str:
    section, name = ".".join(key[:-1]), key[-1]
    if "." in name and name.split(".")[0] in SECTIONS:
        outer, inner = name.split(".", maxsplit=1)
        return f"In a file, write `{inner}:` indented under `{outer}:`."
    homes = {
        known: f"{home}.{known}".lstrip(".")
        for home in (*SECTIONS, "", section)
        for known in _keys_of(home)
    }
    homes = _SYNONYMS | homes
    guess = name if name in homes else _nearest(name, _keys_of(section)) or _nearest(name, homes)
    return (
        f"Did you mean {homes[guess]}?" if guess else f"Choose from {_listed(_keys_of(section))}."
    )


def load_config(source: str | Path | Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
    """Read a config from a YAML file, a mapping, or a data folder that needs no other setting.

    `overrides` are such as `train.time=10m`. A bad config raises a `SegtrainError` that gives the
    line or the override at fault.
    """
    name = ""
    if isinstance(source, Mapping):
        draft = Draft(Origin("the config", Path.cwd()), source)
    elif os.path.isdir(path := absolute_path(str(source))):  # noqa: PTH112 (Path's own can raise)
        draft, name = Draft(Origin(str(source), Path.cwd()), {"data": path}), path.name
    else:
        draft, name = _read_file(path, str(source)), Path(str(source).replace("\\", "/")).stem

    fold_origin = draft.origins.get(_FOLD)
    for override in [overrides] if isinstance(overrides, str) else overrides:
        draft.override(override)
    is_overridden = draft.origins.get(_FOLD) is not fold_origin and draft.get(_FOLD) is not None

    # These defaults depend on where the config is and was loaded from, so a dump must hold them.
    if isinstance(draft.get(("data",)), Mapping):
        draft.put_default(("data", "root"), draft.source.folder)
    draft.anchor_paths()
    root = draft.get(("data", "root"))
    draft.put_default(("name",), folder_name(name or (root.name if isinstance(root, Path) else "")))
    draft.put_default(("output",), "runs")
    try:
        return Config.model_validate(draft.values, context={"fold_is_overridden": is_overridden})
    except ValidationError as error:
        raise explain(error, draft) from None


def apply_overrides(config: Config, overrides: Sequence[str]) -> Config:
    """A copy of `config` with some keys changed, checked as a whole."""
    return load_config(_what_was_set(config), overrides)


def with_defaults(config: Config, defaults: Mapping[str, object]) -> Config:
    """A copy of `config` with these values for the keys, such as `model.type`, that it lacks."""
    values = _what_was_set(config)
    for dotted, value in defaults.items():
        section, key = dotted.split(".")
        values.setdefault(section, {}).setdefault(key, value)
    return load_config(values, [f"data.fold={config.data.fold}"] if config.is_one_fold else [])


def dump_config(config: Config) -> str:
    """YAML of what was set, which loads to an equal config wherever it is kept."""
    return yaml.safe_dump(_what_was_set(config), sort_keys=False, allow_unicode=True, width=2**16)


def _what_was_set(config: Config) -> dict[str, Any]:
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
