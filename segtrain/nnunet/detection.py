"""Recognising nnU-Net's model folders, and other models that are given in place of a run.

Every command that opens a run uses this for its error messages, so it does not import torch.
"""

import json
import re
import shlex
from contextlib import suppress
from pathlib import Path

from segtrain.errors import InputError, join_truncated

PICKLE_SUFFIXES = (".pth", ".pt", ".ckpt", ".model")
FOLD = re.compile(r"fold_(\d+|all)")
# nnU-Net's built-in trainers that differ only in how long they train and which axes they mirror.
USUAL_TRAINER = re.compile(r"nnUNetTrainer(_\d+epochs?)?(_?NoMirroring|_onlyMirror01)?")


def nnunet_model_folder(path: Path) -> Path | None:
    """Return the nnU-Net v2 model folder that `path` is, or is a fold of. Otherwise None."""
    folder = path.resolve()
    model_folder = folder.parent if FOLD.fullmatch(folder.name) else folder
    has_checkpoints = any(model_folder.glob("fold_*/checkpoint_*.pth"))
    return model_folder if has_checkpoints or (model_folder / "plans.json").is_file() else None


def refuse_foreign(path: Path) -> None:
    """Raise an error that says what to do if `path` is another program's model, and not a run."""
    if any((path / name).exists() for name in ("plan.json", "model.safetensors")):
        return
    refuse_unimportable(path)
    folder = nnunet_model_folder(path)
    if folder:
        trainer, *rest = folder.name.split("__")  # TRAINER__PLANS__CONFIGURATION
        if rest and _is_cascade(folder, rest[-1]):
            raise cascade_error(path)
        remedy = f"Turn it into one with `{_import_command(path)}`"
        if rest and not USUAL_TRAINER.fullmatch(trainer):
            remedy += f", which works unless the custom trainer {trainer} has its own network"
        raise InputError(f"{path} is an nnU-Net v2 model, and not a run. {remedy}.")


def refuse_unimportable(path: Path) -> None:
    """Raise for a bare checkpoint, an nnU-Net v1 model, an archive or a folder of models."""
    folder = path.resolve() if path.is_dir() else path.resolve().parent
    is_segtrain_checkpoint = path.name == "checkpoint.pt" and (folder / "plan.json").exists()
    is_pickle = _is_pickle(path) and not is_segtrain_checkpoint
    if (is_pickle or path.is_dir()) and _is_version_1(folder):
        raise InputError(
            f"{path} is a model of nnU-Net v1, and `segtrain import` takes only v2 models. "
            "Train it again, with nnU-Net v2 or with `segtrain train` on the same data folder."
        )
    if is_pickle:
        remedy = "If nnU-Net v2 trained it, give `segtrain import` the folder with its plans.json."
        model = nnunet_model_folder(folder)
        if model:
            remedy = f"Import the nnU-Net model that it is part of: `{_import_command(model)}`."
        raise InputError(
            f"{path} is a bare PyTorch checkpoint, which does not say what network it fits or how "
            f"scans are prepared for it. {remedy}"
        )
    if path.suffix.lower() == ".zip" and path.is_file():
        raise InputError(
            f"{path} is an archive. Unpack it. If it holds an nnU-Net v2 model, give "
            "`segtrain import` the folder with its plans.json."
        )
    if not nnunet_model_folder(path):
        plans_files = [*path.glob("*/plans.json"), *path.glob("*/*/plans.json")]
        inner = sorted(file.parent for file in plans_files)
        if inner:
            raise InputError(
                f"{path} is a folder of nnU-Net v2 models. Give `segtrain import` one of them: "
                f"{join_truncated(inner)}."
            )


def cascade_error(path: Path) -> InputError:
    return InputError(
        f"{path} is the second stage of an nnU-Net cascade, which takes the first stage's mask "
        "as input. Cascades are not supported: import the 3d_lowres or 3d_fullres model."
    )


def _is_pickle(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        # A safetensors file, whatever its suffix, has JSON after its first eight bytes.
        return path.suffix.lower() in PICKLE_SUFFIXES and file.read(9)[8:] != b"{"
    return False


def _is_version_1(folder: Path) -> bool:
    patterns = ("plans.pkl", "*/plans.pkl", "*.model.pkl", "*/*.model", "model_*.model")
    return not nnunet_model_folder(folder) and any(any(folder.glob(sign)) for sign in patterns)


def _is_cascade(folder: Path, configuration: str) -> bool:
    with suppress(OSError, ValueError, LookupError, TypeError):
        plans = json.loads((folder / "plans.json").read_bytes())
        return "previous_stage" in plans["configurations"][configuration]
    return False


def _import_command(path: Path) -> str:
    return f"segtrain import {shlex.quote(str(path))}"
