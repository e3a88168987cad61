import errno
from pathlib import Path

import pytest

from segtrain.errors import SegtrainError
from segtrain.events import ignore_event
from segtrain.outputs import move_all, staged, write_text
from segtrain.runs.folder import Run
from tests.commands.sites import contents


@pytest.mark.parametrize(
    ("failure", "seen"),
    [
        (OSError(errno.ENOSPC, "No space left"), SegtrainError),
        (KeyboardInterrupt, KeyboardInterrupt),
    ],
)
def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path, failure, seen):
    def write_half():
        with staged(path) as partial:
            partial.write_text("ne")
            assert partial.name.endswith(".nii.gz")
            raise failure

    write_text(path := tmp_path / "new" / "mask.nii.gz", "old")
    with pytest.raises(seen):
        write_half()
    assert {file: file.read_text() for file in path.parent.iterdir()} == {path: "old"}


def hold_open(monkeypatch, held):
    """As on Windows, where neither an open file nor a folder above it can be moved or replaced."""

    def guarded(move):
        def attempt(source, target):
            if held.is_relative_to(source) or target == held:
                raise PermissionError(errno.EACCES, "Access is denied")
            return move(source, target)

        return attempt

    for name in ("rename", "replace"):
        monkeypatch.setattr(Path, name, guarded(getattr(Path, name)))


@pytest.mark.parametrize("held", ["first", "last", "outdated"])
def test_a_file_that_a_viewer_holds_is_named_and_its_set_stays_whole(tmp_path, monkeypatch, held):
    out, stage = tmp_path / "out", tmp_path / "stage"
    for name in ("first", "last", "outdated"):
        write_text(out / name, "old")
        write_text(stage / name, "new")
    before = contents(out)
    hold_open(monkeypatch, out / held)
    with pytest.raises(SegtrainError, match=f"replace .*{held}: .*viewer.* Close it") as caught:
        move_all({out / name: stage / name for name in ("first", "last")}, [out / "outdated"])
    assert "disk" not in str(caught.value)
    assert contents(out) == before


def test_a_run_with_an_open_file_is_not_set_aside_and_says_why(tmp_path, monkeypatch):
    run = Run(tmp_path / "run")
    write_text(run.history, "step")
    hold_open(monkeypatch, run.history)
    with pytest.raises(SegtrainError, match="may have a file in it open"):
        run.set_aside(ignore_event)
    assert run.history.exists()
