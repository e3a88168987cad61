"""The run folder: the paths of its files, its lock, its status, and how commands find a run."""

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
from pydantic import Field

from segtrain.errors import InputError, SegtrainError
from segtrain.events import Note, OnEvent, WarningEvent, ignore_event, log_event
from segtrain.files import read_text
from segtrain.nnunet.detection import refuse_foreign
from segtrain.outputs import rename, write_text
from segtrain.outputs.staging import PARTIAL_PREFIX, STAGE_PREFIX
from segtrain.plan import Frozen, Plan
from segtrain.runs.migration import parse_plan

DEFAULT_OUTPUT = Path("runs")
OLD_RUN_INFIX = ".old-"
LOCKING_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@dataclass(unsafe_hash=True)
class Run:
    """The folder of one training run, or of a cross-validation, whose folds are runs inside it."""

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
        self.scores = self.folder / "scores.json"  # a finished fold's scores, for pooling
        self.pseudo_labels = self.folder / "pseudo-labels"  # exists only during self-training

    @property
    def name(self) -> str:
        """The folder's name. A fold's includes its parent's, as in `liver/fold_0`."""
        folder = self.folder.resolve()
        is_fold = re.fullmatch(r"fold_\d+", folder.name)
        return f"{folder.parent.name}/{folder.name}" if is_fold else folder.name

    @property
    def weights(self) -> Path:
        """The path of the model file, or of the checkpoint if training has not finished."""
        return self.model if self.model.exists() else self.checkpoint

    def trained_parts(self) -> list["Run"]:
        """Return the finished folds, or if there are none, those with a checkpoint.

        A run without folds counts as its own only part.
        """
        parts = self.folds() or [self]
        finished = [part for part in parts if part.model.exists()]
        return finished or [p for p in parts if p.checkpoint.exists() and p.plan.exists()]

    def fold(self, number: int) -> "Run":
        return Run(self.folder / f"fold_{number}")

    def folds(self) -> list["Run"]:
        names = (re.fullmatch(r"fold_(\d+)", path.name) for path in self.folder.glob("fold_*"))
        return [self.fold(number) for number in sorted(int(name[1]) for name in names if name)]

    def planned_parts(self) -> list["Run"]:
        """Return every planned fold, even one whose folder is missing, or else the run itself."""
        folds = self.folds()
        with suppress(InputError):  # Model files are usable without a plan.json.
            folds += map(self.fold, range(self.read_plan().folds if folds else 0))
        return list(dict.fromkeys(folds)) or [self]

    def read_plan(self) -> Plan:
        return parse_plan(read_text(self.plan), self.plan)

    def write_plan(self, plan: Plan) -> None:
        write_text(self.plan, plan.model_dump_json(indent=2) + "\n")

    def read_metrics(self) -> dict[str, Any] | None:
        """Return the contents of metrics.json, or None if it is missing or corrupted."""
        with suppress(OSError, ValueError):
            metrics = json.loads(self.metrics.read_bytes())
            if isinstance(metrics, dict) and {"mean_dice", "classes", "cases"} <= metrics.keys():
                return metrics
        return None

    def file_restorer(self, on_event: OnEvent) -> Callable[[], None]:
        """Return a function that restores the current config and plan files if they disappear.

        Without them, a run whose folder is renamed or deleted during training could not be resumed.
        """
        texts = {path: read_text(path) for path in (self.config, self.plan)}

        def restore() -> None:
            for path, text in texts.items():
                if not (path.exists() and path.stat().st_size):
                    write_text(path, text)
                    problem = f"{self.folder} was moved or emptied while it was in use"
                    on_event(WarningEvent(f"{problem}. It was restored, and training continues."))

        return restore

    @contextmanager
    def locked(self, on_event: OnEvent = log_event, wait: bool = False) -> Iterator[None]:
        """Lock the run against other processes, and delete files left by interrupted writes.

        The operating system releases the lock when the process ends, even if it is killed.
        """
        # The lock file is beside the folder, so that the folder can be moved while it is locked.
        # A soft lock is a marker file, which would outlive a killed job and block its successor.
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
            if error.errno not in LOCKING_UNSUPPORTED:
                raise SegtrainError(
                    f"cannot write to {self.folder.parent}: {error.strerror}. Set output=FOLDER."
                ) from error
            problem = f"The file system of {self.folder.parent} has no locks"
            on_event(WarningEvent(f"{problem}, so take care not to train one run twice at once."))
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

    def set_aside(self, on_event: OnEvent) -> None:
        """Rename the folder, so that a new run can take its name."""
        if self.folder.exists():
            name = f"{self.folder.name}{OLD_RUN_INFIX}{datetime.now():%Y%m%d-%H%M%S-%f}"
            moved = self.folder.with_name(name)
            rename(self.folder, moved)
            on_event(Note(f"Moved the old run to {moved}."))


class Status(Frozen):
    """status.json: how far training has got, and every warning that it has given."""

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
        """Read a run's status. If the file is missing or corrupted, return an empty one."""
        return cls.read_if_valid(run.status) or cls()

    def write(self, run: Run) -> None:
        write_text(run.status, self.model_dump_json(indent=2) + "\n")


def find_run(requested: str | Path | None, on_event: OnEvent) -> Path:
    """Return the requested run folder or model file, or by default the newest run under ./runs."""
    if requested is not None:
        path = Path(requested).expanduser()
        if not path.exists():
            raise InputError(f"{path} does not exist. Give a run folder or a model file.")
        refuse_foreign(path)
        return path
    runs = [Run(plan.parent) for plan in DEFAULT_OUTPUT.glob("*/plan.json")]
    runs = [run for run in runs if OLD_RUN_INFIX not in run.folder.name]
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
    """Return the files to predict with: a model file itself, a run's, or each finished fold's.

    If nothing has finished, the checkpoints are returned instead.
    """
    if not path.is_dir():
        return [path]
    run = Run(path)
    parts = run.planned_parts()
    trained = run.trained_parts()
    if not trained:
        cause = "has saved nothing yet" if run.plan.exists() else "is not a run folder"
        raise InputError(
            f"{path} {cause}: it has no {run.model.name} and no {run.checkpoint.name}. Run "
            "`segtrain train`, or name another run."
        )
    unfinished = [part.folder.name for part in parts if part not in trained]
    if unfinished:
        on_event(WarningEvent(f"Not finished, and so left out: {', '.join(unfinished)}."))
    parent = run if run.folds() else Run(path.parent)
    if parts[0] in parent.folds() and parent.config.exists() and not parent.metrics.exists():
        pending = "The folds have not yet chosen whether to keep only the largest component"
        on_event(Note(f"{pending}, so masks may change."))
    return [part.weights for part in trained]
