"""What formats 1 and 2 did not store is filled in with what their releases did."""

import json
import shutil

import pytest
import torch

from segtrain.errors import InputError
from segtrain.model.model_file import read_model_file
from segtrain.plan import FORMAT_VERSION, FileReading
from segtrain.runs.folder import Run
from segtrain.runs.migration import parse_plan
from segtrain.training.checkpoint import read_checkpoint
from tests.test_stored_formats import FIXTURES

FIRST_READING = FileReading(true_values=False, true_positions=False, true_decay=False)


def stored(version):
    return Run(FIXTURES / f"format_{version}/runs/tiny")


@pytest.mark.parametrize(
    ("version", "reading"), [(1, FIRST_READING), (2, FileReading(true_decay=False))]
)
def test_an_earlier_plan_keeps_its_behaviour_when_it_is_stored_again(version, reading):
    plan = stored(version).read_plan()
    assert (plan.format_version, plan.patch) == (FORMAT_VERSION, (8, 16, 16))
    assert (plan.preprocessing.reading, plan.preprocessing.thin_slices) == (reading, False)
    assert plan.loss.boost_below == 0
    assert parse_plan(plan.model_dump_json(), "plan.json") == plan


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"format_version": 1, "preprocessing": 3}'])
def test_a_plan_that_cannot_be_migrated_is_called_damaged(text):
    with pytest.raises(InputError, match=r"plan\.json is damaged"):
        parse_plan(text, "plan.json")


def test_a_first_model_file_has_its_steps_from_its_run_alone(tmp_path):
    run = stored(1)
    steps = json.loads(run.status.read_text())["steps"]
    assert read_model_file(run.model).provenance.steps == steps == 120
    alone = read_model_file(shutil.copyfile(run.model, tmp_path / "model.safetensors")).provenance
    assert (alone.steps, alone.versions) == (0, {})


@pytest.mark.parametrize("name", ["", "model.safetensors"])
def test_a_first_checkpoint_knows_what_the_model_that_it_fine_tunes_saw(tmp_path, name):
    run = Run(shutil.copytree(stored(1).folder, tmp_path / "tuned"))
    assert "source_trained_on" not in torch.load(run.checkpoint, weights_only=True)
    assert not read_checkpoint(run.checkpoint).source_trained_on
    setting = f"train:\n  init_from: {stored(1).folder / name}\n"
    run.config.write_text(run.config.read_text().replace("train:\n", setting))
    seen = read_checkpoint(run.checkpoint).source_trained_on
    assert (seen, len(seen)) == (read_model_file(stored(1).model).trained_on, 2)
