"""What a release stored must open in every later one. Its fixture is never made again.

Each is a config and its run, as that release left them, less the report, the masks and the cache.
The scans are built here. A run knows them by their content, so `made_up` must not change.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

import segtrain
from segtrain.plan import FORMAT_VERSION
from segtrain.runs.folder import Run
from segtrain.training.checkpoint import read_checkpoint
from tests.commands.sites import Heard, blocks, load, read_json, save, shaded, write_case

FIXTURES = Path(__file__).parent / "fixtures"


def made_up(seed):
    mask = blocks(seed)
    return (shaded(mask, seed) // 10).astype(np.uint8), np.array([0, 1, 4], np.uint8)[mask]


def write_scans():
    for seed in range(3):
        write_case(Path("scans"), f"c{seed}", *made_up(seed))


@pytest.fixture(params=range(1, FORMAT_VERSION + 1), ids="format_{}".format)
def run(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / f"format_{request.param}", tmp_path / "project"))
    write_scans()
    return Run(Path("runs/tiny"))


def test_it_predicts_the_mask_that_it_did(run):
    image, expected = made_up(9)
    [prediction] = segtrain.predict(save(Path("new.nii.gz"), image), run.model)
    assert set(np.unique(expected)) == {0, 1, 4}
    np.testing.assert_array_equal(load(prediction.masks[0]), expected)


def test_it_validates_to_the_score_that_it_did(run):
    stored = read_json(run.metrics)["mean_dice"]
    assert segtrain.validate().mean_dice == pytest.approx(stored, abs=1e-3)


def test_it_resumes_with_its_weights_and_its_history(run):
    before, heard = read_checkpoint(run.checkpoint), Heard()
    result = segtrain.train(segtrain.load_config("tiny.yaml", ["train.steps=123"]), on_event=heard)
    after = read_checkpoint(run.checkpoint)
    assert heard.notes("Resuming at step 120")
    assert after.state.step == 123
    assert after.history[: len(before.history)] == before.history
    assert max(int(moments["step"]) for moments in after.engine["optimizer"].values()) == 123
    assert result.mean_dice > 0.9
