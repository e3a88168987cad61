"""`segtrain demo`: trains, validates and predicts on synthetic scans (phantoms)."""

from pathlib import Path

from segtrain.commands.predict import predict
from segtrain.commands.train import train
from segtrain.config import load_config
from segtrain.data.phantoms import write_phantoms
from segtrain.errors import InputError
from segtrain.evaluation.results import Result
from segtrain.events import Note, OnEvent
from segtrain.files import read_text
from segtrain.inference.pipeline import Prediction
from segtrain.outputs import Tag, move_all, staging_folder, write_tag, write_text

CASES = 20
HEADING = "# Written by `segtrain demo`.\n"
CONFIG = f"{HEADING}name: demo\ndata: phantoms\ntrain:\n  time: 1m\n"


def demo(folder: Path, on_event: OnEvent) -> tuple[Result, Prediction]:
    """Make phantoms in `folder`, train on them, and predict one more."""
    path = folder / "config.yaml"
    is_earlier_demo = path.is_file() and read_text(path).startswith(HEADING)
    if not is_earlier_demo:
        if folder.is_file() or path.exists() or (folder / "phantoms").exists():
            raise InputError(f"the demo would overwrite files in {folder}. Name a new folder.")
        write_text(path, CONFIG)
    _add_phantoms(folder / "phantoms")
    on_event(Note(f"Made {CASES} phantom CT scans, and {path}."))
    config = load_config(path, [f"output={folder / 'runs'}"])
    result = train(config, on_event=on_event)
    scan = folder / "phantoms" / "imagesTs" / "new_scan.nii.gz"
    [prediction] = predict(
        scan, result.run, folder / "predictions", preview=True, on_event=on_event
    )
    return result, prediction


def _add_phantoms(folder: Path) -> None:
    """Write the phantoms that are missing. Existing ones are kept: they may have been edited."""
    with staging_folder(folder) as stage:
        write_phantoms(stage, CASES)
        for file in stage.rglob("*.nii.gz"):
            write_tag(file, Tag("demo"))
        files = {folder / file.relative_to(stage): file for file in sorted(stage.rglob("*.*"))}
        move_all({path: file for path, file in files.items() if not path.exists()})
