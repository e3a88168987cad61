"""history.csv: a run's loss, learning rate and memory over time, and a check for memory leaks."""

import csv
import io
import itertools
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from segtrain.errors import InputError, SegtrainError
from segtrain.events import OnEvent, WarningEvent
from segtrain.files import read_text
from segtrain.outputs import write_text
from segtrain.units import format_bytes

Row = dict[str, float | None]
COLUMNS = (
    *("step", "seconds", "loss", "lr", "loss_scale", "gradient_norm"),
    *("memory_bytes", "host_memory_bytes", "validation_dice"),
)
MEMORY_WARMUP_STEPS = 100
MIN_LEAK_BYTES, MIN_LEAK_SHARE = 64 * 2**20, 0.05


class History:
    """The rows of history.csv, which also go to TensorBoard if a `board` is given.

    A row's loss is the mean over the steps since the previous row.
    """

    def __init__(
        self, rows: list[Row], on_event: OnEvent, board: Any = None, losses: Sequence[float] = ()
    ) -> None:
        self.rows = rows
        self._on_event = on_event
        self._board = board
        self.losses = list(losses)
        self._first_new_row = len(rows)  # Earlier rows have another process's memory baseline.
        self._warned_topics: set[str] = set()

    def record_loss(self, loss: float) -> None:
        if math.isfinite(loss):
            self.losses.append(loss)

    def add_row(self, row: Row) -> None:
        row = {**row, "loss": statistics.fmean(self.losses) if self.losses else None}
        self.losses.clear()
        self.rows.append(row)
        for name, value in row.items():
            if self._board and value is not None and name != "step":
                self._board.add_scalar(name, value, row["step"])

    def recent_loss(self) -> float | None:
        losses = [row["loss"] for row in self.rows[-5:] if row["loss"] is not None]
        return statistics.fmean(losses) if losses else None

    def watch_memory(self) -> None:
        """Warn once if the device's or the host's memory has grown steadily in this process."""
        rows = self.rows[self._first_new_row :]
        first_step = (rows[0]["step"] or 0) if rows else 0
        settled = [row for row in rows if (row["step"] or 0) >= first_step + MEMORY_WARMUP_STEPS]
        for column in ("memory_bytes", "host_memory_bytes"):
            growth = steady_growth_bytes([row[column] or 0 for row in settled])
            if growth:
                self._warn_once(
                    "growth",
                    f"Memory in use is growing steadily, by {format_bytes(int(growth))} so far: "
                    f"see {column} in history.csv. If it runs out, the same command resumes.",
                )

    def write(self, path: Path) -> None:
        """Write the file. If a spreadsheet has locked it, warn and keep the rows for next time."""
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(COLUMNS)
        writer.writerows([_cell(row.get(column)) for column in COLUMNS] for row in self.rows)
        try:
            write_text(path, text.getvalue())
        except SegtrainError:
            message = f"Cannot write {path}. If a program has it open, close it. No row is lost."
            self._warn_once("locked", message)
        if self._board:
            self._board.flush()

    def close(self) -> None:
        if self._board:
            self._board.close()

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned_topics:
            self._warned_topics.add(topic)
            self._on_event(WarningEvent(message))


def read_history(path: Path) -> list[Row]:
    """Return the rows, or an empty list if the file is missing or no longer in this format."""
    try:
        rows = csv.DictReader(io.StringIO(read_text(path)))
        return [{c: float(row[c]) if row[c] else None for c in COLUMNS} for row in rows]
    except (InputError, KeyError, ValueError):
        return []


def is_recorded(step: int) -> bool:
    """Whether a step gets a row. Rows become sparser over time, to keep a long run's file small."""
    interval: int = 1 if step <= 100 else 10 ** max(1, len(str(step)) - 3)
    return step % interval == 0


def steady_growth_bytes(memory_bytes: Sequence[float]) -> float | None:
    """Return how much memory has grown, if the growth is steady and large enough to be a leak.

    The readings are divided into five parts, and the minimum of each must exceed that of the one
    before. A spike or a single step up therefore does not count.
    """
    size = len(memory_bytes) // 5
    if size < 4:
        return None
    floors = [min(memory_bytes[n * size : (n + 1) * size]) for n in range(5)]
    growth = floors[-1] - floors[0]
    is_steady = all(b - a > growth / 16 for a, b in itertools.pairwise(floors))
    return (
        growth if is_steady and growth > max(MIN_LEAK_BYTES, MIN_LEAK_SHARE * floors[0]) else None
    )


def open_tensorboard(folder: Path, step: int) -> Any:
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter(str(folder), purge_step=step + 1)


def _cell(value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return ""
    return str(value) if isinstance(value, int) else f"{value:.6g}"
