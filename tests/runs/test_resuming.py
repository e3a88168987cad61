"""However a run is stopped, the same command resumes it and matches an uninterrupted run."""

import errno
import os
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from segtrain.commands import main
from segtrain.data.phantoms import phantom
from segtrain.errors import InputError, Interrupted, SegtrainError
from segtrain.io import write_image
from segtrain.model.model_file import read_model
from segtrain.runs.folder import Run
from segtrain.runs.history import read_history
from segtrain.runs.resuming import stored_config
from segtrain.step.optimizer import Optimizer
from segtrain.training.checkpoint import read_checkpoint
from tests.training.builders import (
    Events,
    config_of,
    exit_status,
    flat,
    relative_error,
    saved_weights,
    start_process,
    train_only,
    write_tiny_job,
)

EVERY_STEP = "engine.save_every=0.000001s"
needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return write_tiny_job(tmp_path_factory.mktemp("job"))


@pytest.fixture(scope="module")
def unbroken(job):
    return train_only(config_of(job, job.parent / "runs"))


@pytest.fixture
def copied(unbroken, tmp_path):
    return Run(shutil.copytree(unbroken.folder, tmp_path / "tiny"))


def outcome(run):
    weights = flat(read_model(run.model).network.state_dict().values())
    rows = [(row["step"], row["loss"], row["validation_dice"]) for row in read_history(run.history)]
    return weights.tolist(), saved_weights(run).tolist(), rows


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def signal_at(step, number):
    return Events(lambda now: now == step and signal.raise_signal(number))


def train_until_killed(job, output, name, count):
    """kill -9 in the `count`th update, or half-way through that write of the file `name`."""
    calls, replace, update = [], Path.replace, Optimizer.step

    def count_down(partial=None):
        calls.append(None)
        if len(calls) == count:
            if partial:
                os.truncate(partial, partial.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    def replacing(partial, path):
        if path.name == name:
            count_down(partial)
        return replace(partial, path)

    def updating(*args):
        # Neither the memory estimate's fake step nor a dry run applies anything.
        if name == "update" and type(args[-1]) is torch.Tensor and args[-1]:
            count_down()
        return update(*args)

    Path.replace, Optimizer.step = replacing, updating
    train_only(config_of(job, output, EVERY_STEP))


@needs_posix
def test_a_repeatedly_killed_run_ends_with_identical_weights(job, unbroken, tmp_path):
    run = Run(tmp_path / "tiny")
    moments = [
        ("checkpoint.pt", 1, None),
        ("update", 3, 2),
        ("checkpoint.pt", 3, 4),
        ("history.csv", 4, 7),
        ("model.safetensors", 1, 8),
    ]
    for name, count, saved_step in moments:
        process = start_process(train_until_killed, job, tmp_path, name, count)
        assert exit_status(process) == -signal.SIGKILL
        step = read_checkpoint(run.checkpoint).state.step if run.checkpoint.exists() else None
        assert step == saved_step
    train_only(config_of(job, tmp_path))
    assert outcome(run) == outcome(unbroken)
    assert not list(run.folder.glob(".partial*"))


def test_ctrl_c_and_sigterm_save_and_say_how_to_resume(job, unbroken, tmp_path):
    config, handler = config_of(job, tmp_path), signal.getsignal(signal.SIGINT)
    for step, number in ((2, signal.SIGINT), (5, signal.SIGTERM)):
        with pytest.raises(Interrupted, match=f"Saved at step {step + 1}. Run the same") as stop:
            train_only(config, signal_at(step, number))
        assert stop.value.exit_status == 128 + number
    assert outcome(train_only(config)) == outcome(unbroken)
    assert signal.getsignal(signal.SIGINT) is handler


def test_fp16_and_batch_norm_resume_exactly_too(job, tmp_path):
    thin = ("model.type=unet2.5d", "train.patch=[8,8]", "model.norm=batch", "train.optimizer=adam")
    whole, broken = (config_of(job, tmp_path / n, *thin, "engine.precision=fp16") for n in "ab")
    with pytest.raises(Interrupted):
        train_only(broken, signal_at(4, signal.SIGTERM))
    runs = train_only(whole), train_only(broken)
    assert outcome(runs[0]) == outcome(runs[1])
    scalers = [read_checkpoint(run.checkpoint).engine["scaler"] for run in runs]
    assert scalers[0] == scalers[1] != {}


def test_a_full_disk_leaves_the_last_checkpoint_and_the_engine_may_change(job, unbroken, tmp_path):
    full = mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    try:
        with pytest.raises(SegtrainError, match=r"No space left.*disk has room"):
            train_only(
                config_of(job, tmp_path, EVERY_STEP), Events(lambda n: n == 4 and full.start())
            )
    finally:
        full.stop()
    run = train_only(config_of(job, tmp_path, "engine.micro_batch=3"), events := Events())
    assert "Resuming at step 3" in events.notes
    assert "3 at a time" in events.notes
    assert relative_error(saved_weights(run), saved_weights(unbroken)) < 1e-4


def test_training_goes_on_while_a_spreadsheet_holds_the_history(job, unbroken, tmp_path):
    history, replace = Run(tmp_path / "tiny").history, Path.replace

    def replacing(partial, path):
        if path == history and is_open:
            raise PermissionError(errno.EACCES, "The file is used by another process")
        return replace(partial, path)

    is_open = [True]
    events = Events(lambda step: step == 6 and is_open.clear())
    with mock.patch.object(Path, "replace", replacing):
        run = train_only(config_of(job, tmp_path, EVERY_STEP), events)
    assert events.warnings.count("If a program has it open") == 1
    assert outcome(run) == outcome(unbroken)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.features=[4,16]", "loss.type=dice_focal"], "model.features was .*; loss.type was"),
        (["data.fold=1"], "data.fold was 0 and is now 1"),
        (["seed=1"], "seed was 0 and is now 1"),
        (["train.steps=7"], "may only grow"),
    ],
)
def test_other_settings_are_refused_by_name(job, copied, tmp_path, overrides, message):
    before = contents(copied.folder)
    with pytest.raises(InputError, match=message):
        train_only(config_of(job, tmp_path, *overrides))
    assert contents(copied.folder) == before


def test_data_may_move_but_not_change(job, copied, tmp_path):
    data = shutil.copytree(job.parent / "data", tmp_path / "moved")
    config = config_of(job, tmp_path, f"data.root={data}")
    train_only(config, events := Events())
    assert "has spent its budget" in events.notes
    write_image(data / "imagesTr/phantom_001_0000.nii.gz", phantom(7, (16, 16, 12))[0])
    with pytest.raises(InputError, match=r"other data \(changed: phantom_001"):
        train_only(config)


def test_a_run_that_moved_with_its_data_finds_it(tmp_path):
    job = write_tiny_job(tmp_path / "before")
    train_only(config_of(job, tmp_path / "before/runs", "train.steps=1"))
    after = (tmp_path / "before").rename(tmp_path / "after")
    assert stored_config(Run(after / "runs/tiny")).data.root == after / "data"


def test_a_larger_budget_goes_on_with_a_new_warm_up_and_the_same_plan(job, copied, tmp_path):
    plan, before = copied.plan.read_bytes(), read_history(copied.history)
    train_only(config_of(job, tmp_path, "train.steps=12"), events := Events())
    rows = read_history(copied.history)
    assert "learning rate warmed up again" in events.notes
    assert (rows[:8], len(rows), copied.plan.read_bytes()) == (before, 12, plan)
    assert rows[8]["lr"] == rows[0]["lr"]


def test_restart_moves_the_old_run_aside(job, unbroken, copied, tmp_path):
    train_only(config_of(job, tmp_path, "seed=1", "train.steps=1"), restart=True)
    (old,) = tmp_path.glob("tiny.old-*")
    assert outcome(Run(old)) == outcome(unbroken)
    assert read_checkpoint(copied.checkpoint).state.step == 1


def test_a_second_train_on_one_run_is_refused(job, copied, tmp_path, capsys):
    with copied.locked():
        assert main.run(["train", str(job), f"output={tmp_path}", "--restart"]) == 2
    assert "another segtrain is working on" in capsys.readouterr().err
    assert copied.checkpoint.exists()


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def flip_a_bit(path):
    raw = bytearray(path.read_bytes())
    weights = read_checkpoint(path).engine["network"]["head.conv.bias"].numpy().tobytes()
    raw[raw.index(weights)] ^= 1
    path.write_bytes(raw)


def edit(path, change):
    change(saved := torch.load(path))
    torch.save(saved, path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: os.truncate(path, 3000), "is damaged"),
        (flip_a_bit, "is damaged"),
        (lambda path: torch.save([1], path), "is damaged"),
        (lambda path: torch.save(Trap(path.with_name("ran")), path), "is damaged"),
        (lambda path: edit(path, lambda c: c.update(format_version=99)), "Upgrade segtrain"),
        (lambda path: edit(path, lambda c: c["engine"]["network"].popitem()), "does not match"),
        (Path.unlink, "a model but no checkpoint"),
    ],
)
def test_a_bad_checkpoint_is_refused(job, copied, tmp_path, damage, message):
    damage(copied.checkpoint)
    with pytest.raises(InputError, match=message):
        train_only(config_of(job, tmp_path))
    assert not (copied.folder / "ran").exists()
