"""status.json: where a run's training stands, and every warning that it has given.

The run folder: where things are in it, who may write to it, and how to find one.
"""

import errno
import json
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from pydantic import Field, ValidationError

from segtrain.errors import InputError, SegtrainError
from segtrain.events import Note, OnEvent, WarningEvent, ignore_event, log_event
from segtrain.files import read_text
from segtrain.outputs import rename, write_text
from segtrain.outputs.staging import PARTIAL_PREFIX, STAGE_PREFIX
from segtrain.plan import Frozen, Plan
from segtrain.runs.foreign import refuse_foreign
from segtrain.runs.migration import parse_plan

DEFAULT_OUTPUT = Path("runs")
SET_ASIDE = ".old-"
NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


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
        self.metrics = self.validation / "metrics.json"
        self.scores = self.folder / "scores.json"  # a finished fold's, for pooling

    @property
    def name(self) -> str:
        """With its parent's, for a fold."""
        folder = self.folder.resolve()
        is_fold = re.fullmatch(r"fold_\d+", folder.name)
        return f"{folder.parent.name}/{folder.name}" if is_fold else folder.name

    @property
    def weights(self) -> Path:
        """The model file, or until there is one, the checkpoint."""
        return self.model if self.model.exists() else self.checkpoint

    def trained_parts(self) -> list["Run"]:
        """Of the folds or the run itself, those that have finished, or else have a checkpoint."""
        parts = self.folds() or [self]
        finished = [part for part in parts if part.model.exists()]
        return finished or [p for p in parts if p.checkpoint.exists() and p.plan.exists()]

    def fold(self, number: int) -> "Run":
        return Run(self.folder / f"fold_{number}")

    def folds(self) -> list["Run"]:
        names = (re.fullmatch(r"fold_(\d+)", path.name) for path in self.folder.glob("fold_*"))
        return [self.fold(number) for number in sorted(int(name[1]) for name in names if name)]

    def planned_parts(self) -> list["Run"]:
        """The folds, with any that have gone, or else the run itself."""
        folds = self.folds()
        with suppress(InputError):  # The model files need no plan beside them.
            folds += map(self.fold, range(self.read_plan().folds if folds else 0))
        return list(dict.fromkeys(folds)) or [self]

    def read_plan(self) -> Plan:
        return parse_plan(read_text(self.plan), self.plan)

    def write_plan(self, plan: Plan) -> None:
        write_text(self.plan, plan.model_dump_json(indent=2) + "\n")

    def read_metrics(self) -> dict[str, Any] | None:
        """None if they are missing or damaged."""
        with suppress(OSError, ValueError):
            metrics = json.loads(self.metrics.read_bytes())
            if isinstance(metrics, dict) and {"mean_dice", "classes", "cases"} <= metrics.keys():
                return metrics
        return None

    def keeper(self, on_event: OnEvent) -> Callable[[], None]:
        """A function that puts the config and the plan back as they are now, if they have gone.

        Without them, a folder that was renamed or deleted in mid-run could not be resumed.
        """
        texts = {path: read_text(path) for path in (self.config, self.plan)}

        def restore() -> None:
            for path, text in texts.items():
                if not (path.exists() and path.stat().st_size):
                    write_text(path, text)
                    found = f"{self.folder} was moved or emptied while it was in use"
                    on_event(WarningEvent(f"{found}. The run goes on there, and is whole again."))

        return restore

    @contextmanager
    def locked(self, on_event: OnEvent = log_event, wait: bool = False) -> Iterator[None]:
        """Hold the run against other processes. The lock ends with its process, even on a kill."""
        # Beside the folder and not in it, so that the folder can be moved while it is held.
        # A marker file in its place would outlive a kill, and block the requeued job.
        lock = FileLock(self.folder.with_name(f".{self.folder.name}.lock"), fallback_to_soft=False)
        try:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=wait)
        except Timeout:
            raise InputError(
                f"another segtrain is working on {self.folder}. Wait for it or stop it, or give "
                "this run another name with name=NAME."
            ) from None
        except OSError as error:
            if error.errno not in NO_LOCKS:
                raise SegtrainError(
                    f"cannot write to {self.folder.parent}: {error.strerror}. Set output=FOLDER."
                ) from error
            found = f"The file system of {self.folder.parent} has no locks"
            on_event(WarningEvent(f"{found}, so take care not to train one run twice at once."))
        try:
            pattern = f"{PARTIAL_PREFIX}*"
            for leftover in (*self.folder.glob(pattern), *self.validation.rglob(pattern)):
                leftover.unlink(missing_ok=True)
            for leftover in self.validation.glob(f"{STAGE_PREFIX}*"):
                shutil.rmtree(leftover, ignore_errors=True)
            yield
        finally:
            lock.release()

    def is_locked(self) -> bool:
        """Whether another process is working on the run."""
        try:
            with self.locked(ignore_event):
                return False
        except InputError:
            return True

    @property
    def pseudo_labels(self) -> Path:
        """There only while a run with unlabelled scans trains."""
        return self.folder / "pseudo-labels"

    def set_aside(self, on_event: OnEvent) -> None:
        """Rename the folder, so that a new run can take its name."""
        if self.folder.exists():
            name = f"{self.folder.name}{SET_ASIDE}{datetime.now():%Y%m%d-%H%M%S-%f}"
            moved = self.folder.with_name(name)
            rename(self.folder, moved)
            on_event(Note(f"Moved the old run to {moved}."))


class Status(Frozen):
    steps: int = 0
    skipped_steps: int = 0
    seconds: float = 0.0
    device: str = ""
    execution: str = ""
    versions: dict[str, str] = Field(default_factory=dict)  # by package, at the last save
    warnings: tuple[str, ...] = Field(
        default=(), validation_alias="alarms", serialization_alias="alarms"
    )

    @classmethod
    def read(cls, run: Run) -> Self:
        with suppress(OSError, ValidationError):
            return cls.model_validate_json(run.status.read_bytes())
        return cls()

    def write(self, run: Run) -> None:
        write_text(run.status, self.model_dump_json(indent=2) + "\n")


def find_run(given: str | Path | None, on_event: OnEvent) -> Path:
    """A run folder or model file that exists. If none is given, the newest under ./runs."""
    if given is not None:
        path = Path(given).expanduser()
        if not path.exists():
            raise InputError(f"{path} does not exist. Give a run folder or a model file.")
        refuse_foreign(path)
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
    """The model file itself, a run's model, or the model of each fold that has finished.

    If nothing has finished, checkpoints stand in for models.
    """
    if not path.is_dir():
        return [path]
    run = Run(path)
    parts = run.planned_parts()
    if not (trained := run.trained_parts()):
        cause = "has saved nothing yet" if run.plan.exists() else "is not a run folder"
        raise InputError(
            f"{path} {cause}: it has no {run.model.name} and no {run.checkpoint.name}. Run "
            "`segtrain train`, or name another run."
        )
    if unfinished := [part.folder.name for part in parts if part not in trained]:
        on_event(WarningEvent(f"Not finished, and so left out: {', '.join(unfinished)}."))
    whole = run if run.folds() else Run(path.parent)
    if parts[0] in whole.folds() and whole.config.exists() and not whole.metrics.exists():
        on_event(Note("Folds choose together whether to remove strays, so masks may yet change."))
    return [part.weights for part in trained]
