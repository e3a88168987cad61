"""Generate the command reference, the config reference and the config's JSON Schema from the code.

Run `python scripts/make_reference.py` after changing a command's help or a config key. In each
page, the text above the marker line is written by hand and is kept.
"""

import json
import re
import textwrap
from collections import Counter
from pathlib import Path
from typing import get_type_hints

import typer

from segtrain.commands.cli import app
from segtrain.config import Config
from segtrain.config.augment import LIMITS, AugmentConfig
from segtrain.config.draft import SECTIONS
from segtrain.config.models import WORD_FOR_NONE
from segtrain.config.values import choices

DOCS = Path(__file__).resolve().parents[1] / "docs"
MARKER = "<!-- scripts/make_reference.py generates the rest of this page. -->\n"
DEFAULTS = Config.model_validate({"data": {}}).model_dump(mode="json")


def generated_files():
    """Return the text that each generated file should have, by its path."""
    files = {DOCS / "config.schema.json": json.dumps(config_schema(), indent=2) + "\n"}
    for name, blocks in {"commands.md": command_blocks(), "config.md": config_blocks()}.items():
        path = DOCS / "reference" / name
        introduction = path.read_text("utf-8").partition(MARKER)[0]
        files[path] = introduction + "\n".join(f"{block.rstrip()}\n" for block in [MARKER, *blocks])
    return files


def command_blocks():
    """Yield the Markdown blocks for the commands. Shared options are described once, first."""
    commands = typer.main.get_command(app).commands
    counts = Counter(parameter_line(p) for command in commands.values() for p in command.params)
    yield "## Shared arguments and options"
    yield "\n".join(line for line, count in counts.items() if count > 1)
    for name, command in commands.items():
        yield f"## {name}"
        yield f"```sh\n{usage(name, command)}\n```"
        yield wrap(command.help)
        lines = [line for line in map(parameter_line, command.params) if counts[line] == 1]
        if lines:
            yield "\n".join(lines)


def usage(name, command):
    types = get_type_hints(command.callback)
    words = []
    for parameter in command.params:
        # A no-break space keeps an option and its value on one line.
        word = spelling(parameter, types[parameter.name]).replace(" ", "\N{NO-BREAK SPACE}")
        if not parameter.required:
            word = f"[{word}]"
        is_repeatable = parameter.multiple or parameter.nargs == -1
        words.append(f"{word}..." if is_repeatable else word)
    lines = wrap(" ".join(["segtrain", name, *words]), indent="    ")
    return lines.replace("\N{NO-BREAK SPACE}", " ")


def spelling(parameter, annotation):
    """Return an argument or an option as it is typed, such as `-o FOLDER`."""
    if parameter.param_type_name == "argument":
        return parameter.metavar
    flag = min(parameter.opts, key=len)
    if parameter.is_flag:
        return flag
    return f"{flag} {parameter.metavar or '|'.join(choices(annotation))}"


def parameter_line(parameter):
    name = parameter.metavar
    if parameter.param_type_name == "option":
        name = "`, `".join(sorted(parameter.opts, key=len))
    default = f" Default: {parameter.default}." if parameter.default else ""
    return wrap(f"- `{name}`: {parameter.help}{default}", indent="  ")


def wrap(text, indent=""):
    text = re.sub(r" *\n[ \n]*", " ", text)
    return textwrap.fill(text, 100, subsequent_indent=indent, break_on_hyphens=False)


def config_blocks():
    """Yield the Markdown blocks for the config: a table of keys for each section."""
    header = ("key", "default", "meaning")
    top_level = [key for key in Config.model_fields if key not in SECTIONS]
    yield "## Top level"
    yield table(
        header, [key_row(key, Config.model_fields[key], DEFAULTS[key]) for key in top_level]
    )
    for section in SECTIONS:
        model = Config.model_fields[section].annotation
        yield f"## {section}"
        yield model.__doc__
        fields = model.model_fields.items()
        yield table(header, [key_row(f"{section}.{k}", f, DEFAULTS[section][k]) for k, f in fields])
    yield "## Transforms in train.augment"
    yield AugmentConfig.__doc__
    rows = [
        (f"`{name}`", f"{low} to {high}", AugmentConfig.model_fields[name].description)
        for name, (low, high) in LIMITS.items()
    ]
    yield table(("transform", "limits", "parameter"), rows)


def key_row(key, field, default):
    meaning, _, described_default = " ".join(field.description.split()).partition(" Default: ")
    words = [f"`{word}`" for word in dict.fromkeys(choices(field.annotation)) if word != "auto"]
    if any(word not in meaning for word in words):
        meaning += f" Choices: {', '.join(words)}."
    shown_default = "none" if default in (None, {}) else f"`{str(default).lower()}`"
    return f"`{key}`", described_default.removesuffix(".") or shown_default, meaning


def table(header, rows):
    lines = [f"| {' | '.join(row)} |" for row in [header, *rows]]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)


def config_schema():
    """Return pydantic's schema with each section inlined, and the short forms that also load."""
    schema = Config.model_json_schema()
    for section in SECTIONS:
        reference = schema["properties"][section]["$ref"].rpartition("/")[2]
        schema["properties"][section] = schema["$defs"].pop(reference)
        properties = schema["properties"][section]["properties"]
        for key, original in properties.items():
            entry = {"description": original.pop("description")}
            if "default" in original:
                entry["default"] = DEFAULTS[section][key]
            entry["anyOf"] = [*alternatives(original), {"type": "null"}]
            if key in WORD_FOR_NONE:
                entry["anyOf"].append({"const": WORD_FOR_NONE[key]})
            properties[key] = entry
    folder = {"type": "string", "description": "A data folder whose layout needs no patterns."}
    schema["properties"]["data"] = {"anyOf": [folder, schema["properties"]["data"]]}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        **schema,
        "title": "segtrain",
        "description": "A segtrain config. Only `data` is required.",
    }


def alternatives(schema):
    """Flatten nested `anyOf`s into a list of types, without null."""
    if "anyOf" not in schema:
        return [{key: value for key, value in schema.items() if key not in ("default", "title")}]
    nested = (option for inner in schema["anyOf"] for option in alternatives(inner))
    return [option for option in nested if option != {"type": "null"}]


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text, encoding="utf-8", newline="\n")
