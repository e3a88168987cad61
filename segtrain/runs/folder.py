"""The run folder: where things are in it, who may write to it, and how to find one."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from filelock import FileLock, Timeout

from segtrain.errors import InputError, SegtrainError
from segtrain.events import Note, OnEvent, WarningEvent
from segtrain.files import PARTIAL_PREFIX, read_text, write_text
from segtrain.plan import Plan

DEFAULT_OUTPUT = Path("runs")
SET_ASIDE = ".old-"


@dataclass(unsafe_hash=True)
class Run:
    """One training run, or the parent of a cross-validation's folds."""

    folder: Path

    def __post_init__(self) -> None:
        self.config = self.folder / "config.yaml"
        self.plan = self.folder / "plan.json"
        self.history = self.folder / "history.csv"
        self.checkpoint = self.folder / "checkpoint.pt"
        self.model = self.folder / "model.safetensors"
        self.status = self.folder / "status.json"
        self.validation = self.folder / "validation"
        self.metrics = self.validation / "metrics.json"  # Written last: with it, a run is complete.

    def fold(self, number: int) -> "Run":
        return Run(self.folder / f"fold_{number}")

    def folds(self) -> list["Run"]:
        names = (re.fullmatch(r"fold_(\d+)", path.name) for path in self.folder.glob("fold_*"))
        return [self.fold(number) for number in sorted(int(name[1]) for name in names if name)]

    def read_plan(self) -> Plan:
        return Plan.parse(read_text(self.plan), self.plan)

    def write_plan(self, plan: Plan) -> None:
        write_text(self.plan, plan.model_dump_json(indent=2) + "\n")

    @contextmanager
    def locked(self, wait: bool = False) -> Iterator[None]:
        """Hold the run against other processes. The lock ends with its process, even on a kill."""
        # Beside the folder and not in it, so that the folder can be moved while it is held.
        lock = FileLock(self.folder.with_name(f".{self.folder.name}.lock"))
        try:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=wait)
        except Timeout:
            raise InputError(
                f"another segtrain is working on {self.folder}. Wait for it or stop it, or give "
                "this run another name with name=NAME."
            ) from None
        except OSError as error:
            raise SegtrainError(
                f"cannot write to {self.folder.parent}: {error.strerror}. Set output=FOLDER."
            ) from error
        try:
            pattern = f"{PARTIAL_PREFIX}*"
            for leftover in (*self.folder.glob(pattern), *self.validation.rglob(pattern)):
                leftover.unlink(missing_ok=True)
            yield
        finally:
            lock.release()

    def set_aside(self, on_event: OnEvent) -> None:
        """Rename the folder, so that a new run can take its name."""
        if self.folder.exists():
            name = f"{self.folder.name}{SET_ASIDE}{datetime.now():%Y%m%d-%H%M%S-%f}"
            moved = self.folder.rename(self.folder.with_name(name))
            on_event(Note(f"Moved the old run to {moved}."))


def find_run(given: str | Path | None, on_event: OnEvent) -> Path:
    """A run folder or model file that exists. If none is given, the newest under ./runs."""
    if given is not None:
        path = Path(given).expanduser()
        if not path.exists():
            raise InputError(f"{path} does not exist. Give a run folder or a model file.")
        return path
    runs = [Run(plan.parent) for plan in DEFAULT_OUTPUT.glob("*/plan.json")]
    runs = [run for run in runs if SET_ASIDE not in run.folder.name]
    if not runs:
        raise InputError(
            f"there is no run under ./{DEFAULT_OUTPUT}. Train one with `segtrain train CONFIG`, "
            "or name a run folder or a model file."
        )
    newest = max(runs, key=_last_trained)
    on_event(Note(f"Using the newest run, {newest.folder}."))
    return newest.folder


def _last_trained(run: Run) -> float:
    files = [path for part in (run, *run.folds()) for path in (part.plan, part.model)]
    return max(path.stat().st_mtime for path in files if path.exists())


def model_files(path: Path, on_event: OnEvent) -> list[Path]:
    """The model file itself, a run's model, or the model of each fold that has finished."""
    if not path.is_dir():
        return [path]
    run = Run(path)
    parts = run.folds() or [run]
    unfinished = [part.folder.name for part in parts if not part.model.exists()]
    if len(unfinished) == len(parts):
        cause = "has not finished training" if run.plan.exists() else "is not a run folder"
        raise InputError(
            f"{path} {cause}: it has no {run.model.name}. Run `segtrain train` to its end, or "
            "name another run."
        )
    if unfinished:
        on_event(WarningEvent(f"Not finished, and so left out: {', '.join(unfinished)}."))
    return [part.model for part in parts if part.model.exists()]
