"""The generated reference pages and the JSON Schema."""

import re

import typer

from scripts.make_reference import DOCS, config_schema, generated_files
from segtrain.commands.cli import app
from segtrain.config import load_config


def test_the_generated_files_are_current():
    for path, text in generated_files().items():
        assert path.read_text("utf-8") == text, "run: python scripts/make_reference.py"


def test_every_command_and_option_has_help():
    for command in typer.main.get_command(app).commands.values():
        assert command.help
        assert [parameter.name for parameter in command.params if not parameter.help] == []


def test_every_default_and_choice_in_the_schema_loads():
    for section in ("model", "loss", "train", "engine"):
        for name, key in config_schema()["properties"][section]["properties"].items():
            assert key["description"]
            config = load_config({"data": "x", section: {name: key["default"]}})
            assert config == load_config({"data": "x"})
            words = [option["const"] for option in key["anyOf"] if "const" in option]
            words += [word for option in key["anyOf"] for word in option.get("enum", ())]
            for word in words:
                load_config({"data": "x", section: {name: word}})


def test_the_reference_lists_every_key_and_no_other():
    keys = []
    for name, value in load_config({"data": "x"}):
        keys += [f"{name}.{key}" for key in vars(value)] if hasattr(value, "__dict__") else [name]
    manual = (DOCS / "reference/config.md").read_text("utf-8").partition("## Transforms")[0]
    assert re.findall(r"^\| `([\w.]+)` \|", manual, re.MULTILINE) == keys
