"""The config's JSON Schema, for editors. `python -m segtrain.config.schema FILE` writes it."""

import json
import sys
from pathlib import Path
from typing import Any

from segtrain.config.draft import SECTIONS
from segtrain.config.models import Config
from segtrain.files import write_text
from segtrain.units import format_duration


def config_schema() -> dict[str, Any]:
    schema = Config.model_json_schema()
    sections = schema.pop("$defs")
    for name in SECTIONS:
        reference = schema["properties"][name]["$ref"].rpartition("/")[2]
        schema["properties"][name] = _with_nullable_keys(sections[reference])
    save_every = schema["properties"]["engine"]["properties"]["save_every"]
    save_every["default"] = format_duration(save_every["default"])
    folder = {"type": "string", "description": "A folder that needs no other setting."}
    schema["properties"]["data"] = {"anyOf": [folder, schema["properties"]["data"]]}
    return {"$schema": "http://json-schema.org/draft-07/schema#", **schema, "title": "segtrain"}


def _with_nullable_keys(section: dict[str, Any]) -> dict[str, Any]:
    """`null` stands for any key's default."""
    keys = {}
    for name, key in section["properties"].items():
        notes = {word: key[word] for word in ("description", "default") if word in key}
        kind = {word: value for word, value in key.items() if word not in (*notes, "title")}
        keys[name] = {**notes, "anyOf": [*_options(kind), {"type": "null"}]}
    return {**section, "properties": keys}


def _options(kind: dict[str, Any]) -> list[dict[str, Any]]:
    return [o for inner in kind["anyOf"] for o in _options(inner)] if "anyOf" in kind else [kind]


if __name__ == "__main__":
    write_text(Path(sys.argv[1]), json.dumps(config_schema(), indent=2) + "\n")
