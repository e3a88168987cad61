import os
from pathlib import Path

import pytest

from segtrain.errors import InputError, SegtrainError
from segtrain.outputs import write_text
from segtrain.runs.folder import Run, find_run, model_files
from tests.training.builders import Events


def touch(path, at=0):
    write_text(path, "")
    os.utime(path, (at, at))


def test_the_newest_run_is_the_last_trained_that_was_not_set_aside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="there is no run"):
        find_run(None, Events())
    plain, cross_validated, old = (Run(Path("runs", name)) for name in ("plain", "cv", "old"))
    for path, at in (
        (cross_validated.plan, 1),
        (plain.plan, 2),
        (cross_validated.fold(3).model, 3),
        (old.plan, 4),
    ):
        touch(path, at)
    old.set_aside(Events())
    events = Events()
    assert find_run(None, events) == cross_validated.folder
    assert str(cross_validated.folder) in events.notes


def test_folds_are_in_order_and_unfinished_ones_are_named(tmp_path):
    run = Run(tmp_path)
    with pytest.raises(InputError, match="is not a run folder"):
        model_files(tmp_path, Events())
    touch(run.plan)
    with pytest.raises(InputError, match="has saved nothing yet"):
        model_files(tmp_path, Events())
    for path in (run.fold(10).model, run.fold(2).model, run.fold(3).plan, tmp_path / "fold_x/a"):
        touch(path)
    events = Events()
    assert model_files(tmp_path, events) == [run.fold(2).model, run.fold(10).model]
    assert events.warnings == "Not finished, and so left out: fold_3."


def test_taking_the_lock_clears_what_a_kill_left_but_not_a_running_fold_s(tmp_path):
    run = Run(tmp_path / "run")
    folders = (run.folder, run.validation / "masks", run.fold(0).folder)
    for folder in folders:
        touch(folder / ".partial-1-file")
    with run.locked():
        assert [(folder / ".partial-1-file").exists() for folder in folders] == [False, False, True]


def test_an_output_that_cannot_be_written_is_named(tmp_path):
    touch(tmp_path / "file")
    with pytest.raises(SegtrainError, match="Set output="), Run(tmp_path / "file/run").locked():
        pass
