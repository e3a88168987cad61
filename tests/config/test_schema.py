import json
import re
from pathlib import Path

from segtrain.config import load_config
from segtrain.config.schema import config_schema


def test_the_published_schema_is_current():
    published = (Path(__file__).parents[2] / "docs/config.schema.json").read_text(encoding="utf-8")
    remedy = "run: python -m segtrain.config.schema docs/config.schema.json"
    assert json.loads(published) == config_schema(), remedy


def test_every_default_and_choice_in_the_schema_loads():
    for section in ("model", "loss", "train", "engine"):
        for name, key in config_schema()["properties"][section]["properties"].items():
            assert key["description"]
            config = load_config({"data": "x", section: {name: key["default"]}})
            assert config == load_config({"data": "x"})
            words = [option["const"] for option in key["anyOf"] if "const" in option]
            for word in words + [
                word for option in key["anyOf"] for word in option.get("enum", ())
            ]:
                load_config({"data": "x", section: {name: word}})


def test_the_reference_lists_every_key_and_no_other():
    manual = (Path(__file__).parents[2] / "docs/config.md").read_text(encoding="utf-8")
    sections = vars(load_config({"data": "x"})).items()
    keys = [f"{name}.{k}" for name, own in sections for k in getattr(own, "__dict__", ())]
    assert re.findall(r"^\| `(\w+\.\w+)` \|", manual, re.MULTILINE) == keys
