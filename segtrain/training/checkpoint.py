"""Reading and writing checkpoint.pt, which holds the state needed to resume a run."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from segtrain.errors import SegtrainError
from segtrain.model.model_file import reading_checkpoint
from segtrain.outputs import staged
from segtrain.plan import FORMAT_VERSION
from segtrain.runs.budget import State
from segtrain.runs.history import Row
from segtrain.step.execution import Execution


@dataclass(frozen=True)
class Checkpoint:
    state: State
    execution: Execution
    setting: str  # the device and engine settings that the execution was chosen for
    engine: dict[str, Any]
    history: list[Row]
    losses: Sequence[float] = ()  # the losses of the steps since the history's last row
    source_trained_on: frozenset[str] = frozenset()  # in fine-tuning, the source's image digests
    trained_on: frozenset[str] = frozenset()  # the digests of this run's images
    teacher: dict[str, Any] = field(default_factory=dict)  # self-training's state


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    engine = tree_map_only(torch.Tensor, torch.Tensor.cpu, checkpoint.engine)
    if not all(weight.isfinite().all() for weight in engine["network"].values()):
        raise SegtrainError(
            f"the weights are no longer finite at step {checkpoint.state.step}. The last "
            "checkpoint is intact. Lower train.lr, and start again with --restart."
        )
    contents = {
        "format_version": FORMAT_VERSION,
        "state": checkpoint.state.model_dump(),
        "execution": checkpoint.execution.model_dump(),
        "setting": checkpoint.setting,
        "engine": engine,
        "history": checkpoint.history,
        "losses": list(checkpoint.losses),
        "source_trained_on": sorted(checkpoint.source_trained_on),
        "trained_on": sorted(checkpoint.trained_on),
        "teacher": checkpoint.teacher,
    }
    # Saved to memory first, because torch's file writer reports a full disk as a RuntimeError.
    buffer = io.BytesIO()
    torch.save(contents, buffer)
    with staged(path) as partial:
        partial.write_bytes(buffer.getbuffer())


def read_checkpoint(path: Path) -> Checkpoint:
    with reading_checkpoint(path) as contents:
        return Checkpoint(
            State(**contents["state"]),
            Execution(**contents["execution"]),
            contents["setting"],
            contents["engine"],
            contents["history"],
            contents["losses"],
            frozenset(contents["source_trained_on"]),
            frozenset(contents["trained_on"]),
            contents["teacher"],
        )
