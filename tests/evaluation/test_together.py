"""Several runs in one `validate`, and its `--postprocess`."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from segtrain import Predictor, validate
from segtrain.commands.main import run
from segtrain.errors import InputError
from segtrain.model.model_file import read_model, write_model
from segtrain.outputs import write_text
from segtrain.runs.folder import Run
from tests.commands.sites import AFFINE, Heard, contents, load, read_json


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    """Drawing it would take most of these tests' time."""
    monkeypatch.setattr(
        "segtrain.evaluation.results.write_report", lambda path, _: write_text(path, "<p>\n")
    )


def coarser_run(project, held_out):
    other = Run(shutil.copytree(project / "runs/site", project / "runs/coarse"))
    model, plan = read_model(other.model), other.read_plan()
    preprocessing = model.plan.preprocessing.replace(spacing_mm=(4, 3, 3))
    write_model(other.model, replace(model, plan=model.plan.replace(preprocessing=preprocessing)))
    other.write_plan(plan.replace(split=plan.split.replace(val=dict.fromkeys(held_out, ""))))
    return ["runs/site", "runs/coarse"]


def test_runs_are_scored_together_on_the_cases_that_all_held_out(project, capsys):
    runs = coarser_run(project, ["c2", "c3"])
    before = contents(project / "runs")
    assert run(["validate", *runs, "--device", "cpu"]) == 0
    assert "Only the 1 that all held out" in " ".join(capsys.readouterr().err.split())
    folder, image = project / "validation-site+coarse", load("site/images/c3.nii.gz")
    assert [case["case"] for case in read_json(folder / "metrics.json")["cases"]] == ["c3"]
    mask = load(folder / "masks/c3.nii.gz")
    assert np.array_equal(mask, Predictor(runs, on_event=Heard()).predict(image, AFFINE))
    assert not np.array_equal(mask, load("runs/site/validation/masks/c3.nii.gz"))
    assert contents(project / "runs") == before


def test_runs_with_no_held_out_case_in_common_are_refused(project):
    with pytest.raises(InputError, match="no case in common"):
        validate(coarser_run(project, ["c2"]), on_event=Heard())


def test_postprocessing_can_be_overruled_and_the_runs_own_results_stay(project):
    before = contents(project / "runs/site/validation")
    own = read_json(project / "runs/site/validation/metrics.json")
    raw = validate(postprocess="none", on_event=Heard())
    assert raw.folder.name == "validation-postprocess-none"
    assert raw.metrics["largest_component_only"] == []
    assert raw.mean_dice == own["mean_dice_with_all_components"]
    again = validate(predictions=raw.folder / "masks", postprocess="largest", on_event=Heard())
    assert again.metrics["largest_component_only"] == ["organ", "lesion"]
    assert again.metrics["classes"]["organ"]["dice"] == own["classes"]["organ"]["dice"]
    assert contents(project / "runs/site/validation") == before
