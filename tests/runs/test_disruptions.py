"""Signals, closed pipes and damaged files. benchmarks/disruptions.py causes them at random."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from segtrain import train, validate
from segtrain.data.cache import CacheError, prune
from segtrain.data.phantoms import phantom
from segtrain.device.base import cgroup_limits_bytes
from segtrain.errors import Interrupted
from segtrain.events import Progress
from segtrain.io import write_image
from segtrain.model.model_file import read_model
from segtrain.outputs import write_text
from segtrain.outputs.staging import PARTIAL_PREFIX
from segtrain.runs import Run, history
from segtrain.training import loop
from segtrain.training.checkpoint import read_checkpoint
from tests.runs.test_resuming import needs_posix, outcome, signal_at
from tests.training.builders import Events, config_of, train_only, write_tiny_job


@pytest.fixture
def own_job(tmp_path):
    """A job whose data and cache may be corrupted."""
    return write_tiny_job(tmp_path / "job")


@pytest.fixture(scope="module")
def unbroken(job, tmp_path_factory):
    return outcome(train_only(config_of(job, tmp_path_factory.mktemp("unbroken"))))


@needs_posix
def test_every_signal_that_would_end_a_run_saves_it_first(job, unbroken, tmp_path):
    for step, name in enumerate(["SIGHUP", "SIGUSR1", "SIGXCPU"], start=1):
        number = signal.Signals[name]
        before = signal.signal(number, signal.SIG_DFL)
        try:
            with pytest.raises(Interrupted, match=f"Saved at step {2 * step}") as stop:
                train_only(config_of(job, tmp_path), signal_at(2 * step - 1, number))
        finally:
            signal.signal(number, before)
        assert stop.value.exit_status == 128 + number
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as under nohup
    try:
        run = train_only(config_of(job, tmp_path), signal_at(7, signal.SIGHUP))
    finally:
        signal.signal(signal.SIGHUP, before)
    assert outcome(run) == unbroken


@needs_posix
def test_a_closed_pipe_stops_nothing_and_a_full_disk_under_stdout_is_reported(tmp_path):
    program = (
        "import sys; from segtrain.commands import main, display; sys.stdin.read()\n"
        "def run(_): display.err.print(1); display.out.print('b'); open('end', 'w').close()\n"
        "main.run = run; main.main()"
    )
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program], **pipes, **options) as process:
        for pipe in (process.stdout, process.stderr, process.stdin):
            pipe.close()
    assert (process.returncode, (tmp_path / "end").exists()) == (0, True)
    if os.access("/dev/full", os.W_OK):
        with open("/dev/full", "w") as full:  # noqa: PTH123
            streams = {"input": b"", "stdout": full, "stderr": subprocess.PIPE}
            done = subprocess.run([sys.executable, "-c", program], **streams, **options)
        assert b"No space left" in done.stderr


@needs_posix
def test_where_there_are_no_locks_a_killed_job_blocks_no_other(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", flock)
    with Run(tmp_path / "run").locked(events := Events()), Run(tmp_path / "run").locked(events):
        assert "has no locks" in events.warnings


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"memory.max": "800"}, [800]),
        ("0::/job/step/task", {"job/memory.max": "500", "job/step/memory.max": "max"}, [500]),
        (
            "4:cpu,cpuacct:/job\n3:memory:/slurm/job/step\n0::/",
            {
                "memory/slurm/job/memory.limit_in_bytes": "300",
                "memory/memory.limit_in_bytes": "900",
            },
            [300, 900],
        ),
        ("3:memory:/docker/unseen", {"memory/memory.limit_in_bytes": "700"}, [700]),
    ],
)
def test_a_jobs_memory_limit_is_found_at_any_level(tmp_path, groups, files, expected):
    write_text(tmp_path / "proc/self/cgroup", groups)
    for name, limit in files.items():
        write_text(tmp_path / "sys/fs/cgroup" / name, f"{limit}\n")
    assert cgroup_limits_bytes(tmp_path) == expected


def zero(path):
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))


@pytest.mark.parametrize("damage", [zero, lambda path: path.unlink()])
def test_a_cache_that_is_damaged_in_mid_run_is_rebuilt(own_job, unbroken, tmp_path, damage):
    def spoil(step):
        for path in (own_job.parent / "cache").glob("*.bin") if step == 3 else ():
            damage(path)

    assert outcome(train_only(config_of(own_job, tmp_path), events := Events(spoil))) == unbroken
    assert events.warnings.count("were deleted or damaged, and are being rebuilt") == 1


def test_a_silently_corrupted_cache_is_not_trained_on(own_job, unbroken, tmp_path):
    train_only(config_of(own_job, tmp_path, "name=first", "train.steps=1"))
    for path in (own_job.parent / "cache").glob("*.bin"):
        before = path.stat()
        zero(path)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert outcome(train_only(config_of(own_job, tmp_path))) == unbroken


@pytest.mark.parametrize("cause", ["cannot be rebuilt", "have changed since"])
def test_if_the_data_is_lost_too_the_run_saves_and_stops(own_job, unbroken, tmp_path, cause):
    data = own_job.parent / "data"
    shutil.copytree(data, tmp_path / "copy")

    def spoil(step):
        if step == 3:
            shutil.rmtree(own_job.parent / "cache", ignore_errors=True)
            for path in (data / "imagesTr").iterdir():
                write_image(
                    path, phantom(9, (16, 16, 12))[0]
                ) if "changed" in cause else path.unlink()

    with pytest.raises(CacheError, match=rf"{cause}.*Saved at step [45]"):
        train_only(config_of(own_job, tmp_path), Events(spoil))
    shutil.copytree(tmp_path / "copy", data, dirs_exist_ok=True)
    assert outcome(train_only(config_of(own_job, tmp_path)))[:2] == unbroken[:2]


def test_only_long_unused_cases_are_pruned_and_only_from_a_large_cache(tmp_path):
    days = {"a" * 24: 90, "b" * 24: 60, "c" * 24: 40, "d" * 24: 2, "notes": 400}
    for name, age in days.items():
        for suffix, size in ((".bin", 100), (".json", 1)):
            write_text(path := tmp_path / f"{name}{suffix}", "x" * size)
            os.utime(path, (time.time() - age * 86400,) * 2)
    (tmp_path / f"{'a' * 24}.json").touch()  # A run has just used it.

    def left(most_bytes):
        prune(tmp_path, most_bytes, Events())
        return "".join(sorted(path.name[0] for path in tmp_path.iterdir()))

    assert [left(400), left(399), left(0)] == ["aabbccddnn", "aaccddnn", "aaddnn"]


def test_pruning_goes_on_past_a_file_that_another_job_has_just_renamed(tmp_path, monkeypatch):
    write_text(old := tmp_path / f"{'a' * 24}.bin", "x")
    os.utime(old, (0, 0))
    listed = [tmp_path / f"{PARTIAL_PREFIX}{'0' * 8}-{'b' * 24}.bin", old]
    monkeypatch.setattr(type(tmp_path), "glob", lambda *_: listed)
    prune(tmp_path, 0, Events())
    assert not old.exists()


def test_a_run_whose_folder_is_renamed_stays_whole(job, unbroken, tmp_path):
    events = Events(lambda step: step == 3 and (tmp_path / "tiny").rename(tmp_path / "other"))
    assert outcome(train_only(config_of(job, tmp_path), events)) == unbroken
    assert "was moved or emptied" in events.warnings
    train_only(config_of(job, tmp_path, "train.steps=9"), events := Events())
    assert "Resuming at step 8" in events.notes


@needs_posix
def test_a_resumed_fine_tuning_equals_an_unbroken_one(job, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "is_recorded", lambda step: step % 4 == 0)
    monkeypatch.setattr(loop, "VALIDATIONS", 1)
    source = train_only(config_of(job, tmp_path, "name=source", "data.fold=all", "train.steps=1"))
    seen = read_model(source.model).trained_on
    settings = (f"train.init_from={source.folder}", "data.exclude=[phantom_000]", "data.folds=3")
    whole = train_only(config_of(job, tmp_path, "name=whole", *settings))
    with pytest.raises(Interrupted):
        train_only(config_of(job, tmp_path, *settings), signal_at(1, signal.SIGTERM))
    source.model.unlink()
    resumed = train_only(config_of(job, tmp_path, *settings))
    assert len(seen) == 4
    assert read_model(resumed.model).trained_on == seen
    assert outcome(resumed) == outcome(whole)
    assert [row["step"] for row in history.read_history(resumed.history)] == [4, 8]


def test_a_model_file_appears_once_it_is_final_and_damaged_results_are_made_again(job, tmp_path):
    run, existed = Run(tmp_path / "tiny"), []

    def watch(event):
        if isinstance(event, Progress) and event.task == "Validating":
            existed.append(run.model.exists())

    expected = train(config_of(job, tmp_path), on_event=watch).metrics
    assert set(existed) == {False}
    model = read_model(run.model).plan
    for path, text in ((run.metrics, ""), (run.metrics, "[]"), (run.model, "")):
        path.write_text(text)
        assert train(config_of(job, tmp_path), on_event=Events()).metrics == expected
    assert read_model(run.model).plan == model
    assert read_checkpoint(run.checkpoint).state.step == 8


def test_folds_of_different_budgets_are_not_pooled_silently(job, tmp_path):
    folds = ("data.folds=2", "train.steps=1")
    train(config_of(job, tmp_path, *folds), cv=True, on_event=(events := Events()))
    assert "different budgets" not in events.warnings
    longer = config_of(job, tmp_path, *folds, "data.fold=0", "train.steps=2")
    train(longer, cv=True, on_event=events)
    validate(tmp_path / "tiny", on_event=events)
    assert events.warnings.count("different budgets: fold_0 2 steps, fold_1 1 steps") == 2
