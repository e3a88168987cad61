"""Models that other programs trained, each told apart, so that none is taken for a damaged run."""

import json
import re
import shlex
from contextlib import suppress
from pathlib import Path

from segtrain.errors import InputError, join_truncated

PICKLE_SUFFIXES = (".pth", ".pt", ".ckpt", ".model")
FOLD = re.compile(r"fold_(\d+|all)")
# These are nnU-Net's own, and differ only in how long they train and what they mirror.
USUAL_TRAINER = re.compile(r"nnUNetTrainer(_\d+epochs?)?(_?NoMirroring|_onlyMirror01)?")


def nnunet_model_folder(path: Path) -> Path | None:
    """The folder of an nnU-Net v2 model, given that or one of its folds."""
    folder = path.resolve()
    home = folder.parent if FOLD.fullmatch(folder.name) else folder
    has_checkpoints = any(home.glob("fold_*/checkpoint_*.pth"))
    return home if has_checkpoints or (home / "plans.json").is_file() else None


def cascade(path: Path) -> InputError:
    return InputError(
        f"{path} is the second stage of an nnU-Net cascade, which takes the first stage's mask "
        "beside the scan. segtrain runs no cascades: import the 3d_lowres or 3d_fullres model."
    )


def refuse_foreign(path: Path) -> None:
    """Refuse another program's model that is given in place of a run."""
    if any((path / name).exists() for name in ("plan.json", "model.safetensors")):
        return
    refuse_unimportable(path)
    if folder := nnunet_model_folder(path):
        trainer, *rest = folder.name.split("__")
        if rest and _is_cascade(folder, rest[-1]):
            raise cascade(path)
        remedy = f"Turn it into one with `{_import_command(path)}`"
        if rest and not USUAL_TRAINER.fullmatch(trainer):
            remedy += f", which works unless the custom trainer {trainer} has its own network"
        raise InputError(f"{path} is an nnU-Net v2 model, and not a run. {remedy}.")


def refuse_unimportable(path: Path) -> None:
    """Refuse a bare checkpoint, a model of nnU-Net v1, and an archive or a folder of models."""
    folder = path.resolve() if path.is_dir() else path.resolve().parent
    is_own = path.name == "checkpoint.pt" and (folder / "plan.json").exists()
    is_pickle = _is_pickle(path) and not is_own
    if (is_pickle or path.is_dir()) and _is_version_1(folder):
        raise InputError(
            f"{path} is a model of nnU-Net v1, and `segtrain import` takes those of v2 alone. "
            "Train it again, with nnU-Net v2 or with `segtrain train` on the same data folder."
        )
    if is_pickle:
        remedy = "If nnU-Net v2 trained it, give `segtrain import` the folder with its plans.json."
        if model := nnunet_model_folder(folder):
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
        inner = sorted(
            plans.parent for up in ("*", "*/*") for plans in path.glob(f"{up}/plans.json")
        )
        if inner:
            raise InputError(
                f"{path} is a folder of nnU-Net v2 models. Give `segtrain import` one of them: "
                f"{join_truncated(inner)}."
            )


def _is_pickle(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        # A model file, whatever its name, has JSON after its first eight bytes.
        return path.suffix.lower() in PICKLE_SUFFIXES and file.read(9)[8:] != b"{"
    return False


def _is_version_1(folder: Path) -> bool:
    signs = ("plans.pkl", "*/plans.pkl", "*.model.pkl", "*/*.model", "model_*.model")
    return not nnunet_model_folder(folder) and any(any(folder.glob(sign)) for sign in signs)


def _is_cascade(folder: Path, configuration: str) -> bool:
    with suppress(OSError, ValueError, LookupError, TypeError):
        plans = json.loads((folder / "plans.json").read_bytes())
        return "previous_stage" in plans["configurations"][configuration]
    return False


def _import_command(path: Path) -> str:
    return f"segtrain import {shlex.quote(str(path))}"
