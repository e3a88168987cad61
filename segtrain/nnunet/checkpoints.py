"""Finding each fold's checkpoint, and reading it without running any code that it names."""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import AliasPath, BaseModel, ConfigDict, Field, field_validator

from segtrain.errors import InputError, join_truncated
from segtrain.events import Note, OnEvent, WarningEvent
from segtrain.io.scan import damaged, reading
from segtrain.nnunet.files import parse
from segtrain.runs.foreign import FOLD

NAMES = ("checkpoint_final.pth", "checkpoint_best.pth", "checkpoint_latest.pth")
WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")  # of DistributedDataParallel and torch.compile
_SCALAR = np.float32(0).__reduce__()[0]
# The training log holds NumPy's numbers. NumPy 1 and 2 pickle them under different names.
NUMPY_TYPES: list[Any] = [
    (_SCALAR, "numpy.core.multiarray.scalar"),
    (_SCALAR, "numpy._core.multiarray.scalar"),
    np.dtype,
    *(type(np.dtype(name)) for name in ("float16", "float32", "float64", "int32", "int64")),
]


class Checkpoint(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    path: Path
    network_weights: dict[str, torch.Tensor]
    trainer_name: str
    configuration: str = Field(validation_alias=AliasPath("init_args", "configuration"))
    current_epoch: int = 0
    inference_allowed_mirroring_axes: tuple[int, ...] | None = None

    @field_validator("network_weights")
    @classmethod
    def _unwrapped(cls, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {WRAPPERS.sub("", name): weight for name, weight in weights.items()}


def find_checkpoints(given: Path, on_event: OnEvent) -> list[Path]:
    """One for each fold of a model folder, or that of the one fold that is given."""
    folds = [given]
    if not FOLD.fullmatch(given.resolve().name):
        folds = [path for path in given.iterdir() if FOLD.fullmatch(path.name) and path.is_dir()]
    folds.sort(key=lambda fold: (len(fold.name), fold.name))
    found = {f: next((f / name for name in NAMES if (f / name).is_file()), None) for f in folds}
    paths = [path for path in found.values() if path]
    if not paths:
        raise InputError(
            f"{given} has no fold with a {NAMES[0]} or a {NAMES[1]}. Copy the whole model folder, "
            "or let nnU-Net train it."
        )
    if empty := [fold.name for fold, path in found.items() if not path]:
        on_event(WarningEvent(f"With no checkpoint, and so left out: {', '.join(empty)}."))
    if len(paths) > 1 and (whole := found.get(given / "fold_all")):
        paths.remove(whole)
        remedy = f"To have it as a run of its own, import {whole.parent}."
        on_event(Note(f"fold_all is left out, as nnU-Net leaves it out of the folds. {remedy}"))
    for path in paths:
        if path.name != NAMES[0]:
            found_instead = f"{path.parent} has no {NAMES[0]}, so its {path.name} is taken"
            on_event(WarningEvent(f"{found_instead}. Its training may not have finished."))
    return paths


def read_checkpoint(path: Path) -> Checkpoint:
    with reading(path), path.open("rb") as file, torch.serialization.safe_globals(NUMPY_TYPES):
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError) as error:
            if named := re.search(r"GLOBAL (\S+)|but got <class '(\S+)'>", str(error)):
                raise InputError(
                    f"{path} holds a {named[1] or named[2]}, and reading that could run code. A "
                    "custom trainer must have saved it: save the checkpoint again without it."
                ) from error
            raise damaged(path, "it is cut short, or is no PyTorch file") from error
    if not isinstance(content, dict) or "network_weights" not in content:
        keys = join_truncated(content, 3) if isinstance(content, dict) else "no keys"
        raise InputError(
            f"{path} is a bare PyTorch checkpoint, and not one of nnU-Net v2: it has {keys}, and "
            "no network_weights. Restore the file that nnU-Net wrote."
        )
    return parse(Checkpoint, content | {"path": path}, path)
