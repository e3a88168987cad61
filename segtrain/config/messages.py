"""Pydantic's errors, reworded to give the line, the cause and the nearest right key."""

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from segtrain.config.draft import SECTIONS, Draft
from segtrain.config.models import Config, ConflictError
from segtrain.config.values import listed, nearest, shown
from segtrain.config.yaml_text import KeyPath
from segtrain.errors import InputError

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


def explain(error: ValidationError, draft: Draft) -> InputError:
    problems = [_describe(details, draft) for details in error.errors()]
    if len(problems) == 1:
        return InputError(problems[0])
    return InputError("\n".join([f"{len(problems)} problems:", *(f"- {p}" for p in problems)]))


def _describe(details: ErrorDetails, draft: Draft) -> str:
    key = tuple(map(str, details["loc"]))
    cause = details.get("ctx", {}).get("error")
    if isinstance(cause, ConflictError):
        key += tuple(cause.key.split("."))
    dotted = ".".join(key)
    if cause:
        message = f"{dotted}: {cause}"
    elif details["type"] == "missing":
        message = "there is no `data` key. Add `data: FOLDER`."
    elif details["type"] == "model_type":
        first = "time" if dotted == "train" else _keys_of(dotted)[0]
        message = (
            f"{dotted} holds keys, but found {shown(details['input'])}. "
            f"Set one, such as {dotted}.{first}."
        )
    else:
        message = f"there is no key {dotted}. {_suggest(key)}"
    return f"{_place(key, draft)}: {message}"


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
    guess = name if name in homes else nearest(name, _keys_of(section)) or nearest(name, homes)
    return f"Did you mean {homes[guess]}?" if guess else f"Choose from {listed(_keys_of(section))}."
