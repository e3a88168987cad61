"""A run that formats 1 and 2 stored keeps its split and settings under today's defaults."""

import pytest

from segtrain.config import dump_config, load_config
from segtrain.data.dataset_stats import measure_dataset
from segtrain.data.discovery.finder import find_cases
from segtrain.errors import InputError
from segtrain.events import ignore_event
from segtrain.runs.folder import Run
from segtrain.runs.resuming import refuse_other_config, write_config
from segtrain.training.preparation import config_to_train
from tests.commands import sites

# What the release of format 2 held out of these cases with `seed: 3`, in its three folds.
HELD_OUT = [("c1", "c4"), ("c0", "c3"), ("c2", "c5")]


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """Each new default would split or refuse these: by patient, test row, copy and missing file."""
    monkeypatch.setattr(Run, "read_plan", lambda run: None)
    for number, seed in enumerate([0, 1, 2, 3, 4, 0]):
        sites.save(tmp_path / f"c{number}/ct.nii", sites.shaded(sites.blocks(seed), seed))
        for value in (1, 2)[: 1 + number % 2]:
            mask = (sites.blocks(seed) == value).astype("u1")
            sites.save(tmp_path / f"c{number}/m/{value}.nii", mask)
    rows = "".join(f"c{n},{n // 3},{'test' if n == 4 else 'train'}\n" for n in range(6))
    (tmp_path / "cases.csv").write_text(f"id,patient,set\n{rows}")
    data = {"images": "{id}/ct.nii", "labels": "{id}/m/{class}.nii", "folds": 3}
    data |= {"root": tmp_path, "table": tmp_path / "cases.csv"}
    return {"seed": 3, "output": tmp_path / "runs", "data": data, "train": {"patch": 16}}


def stored_earlier(run, config):
    run.folder.mkdir(parents=True)
    run.config.write_text(dump_config(config))
    run.checkpoint.touch()


@pytest.mark.parametrize("fold", range(3))
def test_its_later_folds_are_those_that_it_would_have_had(settings, tmp_path, fold):
    run = Run(tmp_path / "runs/old")
    stored_earlier(run.fold(0), load_config(settings))
    config = config_to_train(run, load_config(settings, [f"data.fold={fold}"]), True, False)
    stats = measure_dataset(config, find_cases(config.data), ignore_event)
    assert (stats.split.val, stats.split.test, stats.fold_count) == (HELD_OUT[fold], (), 3)
    assert (config.is_one_fold, sites.said(stats, "error")) == (True, [])
    assert "This run keeps its split" in sites.said(stats, "warning")[-1]


def test_it_resumes_again_and_again_until_it_is_restarted(settings, tmp_path):
    run, config = Run(tmp_path / "runs/old"), load_config(settings)
    stored_earlier(run, config)
    for _ in range(2):
        resumed = config_to_train(run, config, False, False)
        assert (resumed.model.type, resumed.train.patch) == ("unet3d", (16, 16, 16))
        assert (resumed.data.split_seed, resumed.data.missing_labels) == (3, "absent")
        refuse_other_config(run, resumed)
        write_config(run, resumed)
    other = config_to_train(run, load_config(settings, ["data.split_seed=0"]), False, False)
    with pytest.raises(InputError, match=r"data\.split_seed was 3 and is now 0"):
        refuse_other_config(run, other)
    write_config(run, config_to_train(run, config, False, True))
    resumed = config_to_train(run, config, False, False)
    assert (resumed.model.type, resumed.data.split, resumed.data.split_seed) == ("auto", "auto", 0)
