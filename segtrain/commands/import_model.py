"""`segtrain import`: turns a trained nnU-Net model into a run."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from segtrain.errors import InputError
from segtrain.events import Note, OnEvent, Progress
from segtrain.files import safe_name
from segtrain.model.model_file import write_model
from segtrain.nnunet.detection import USUAL_TRAINER
from segtrain.nnunet.importing import NnunetModel
from segtrain.outputs import move_all, staging_folder
from segtrain.plan import format_axes
from segtrain.runs.folder import DEFAULT_OUTPUT, Run
from segtrain.runs.provenance import Provenance


def import_model(
    folder: Path, output: Path | None, orientation: str | None, on_event: OnEvent
) -> Path:
    """Write the run and return its folder. If any fold fails, nothing is written."""
    source = NnunetModel(folder.expanduser(), orientation, on_event)
    output = output.expanduser() if output else DEFAULT_OUTPUT / safe_name(source.name)
    target = output.resolve()
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise InputError(f"{output} already exists, and is kept. Choose another folder with -o.")
    count = len(source.checkpoints)
    with staging_folder(target) as stage:
        run = Run(stage)
        for done, (path, model) in enumerate(zip(source.checkpoints, source.folds(), strict=True)):
            fold = Run(stage / path.parent.name) if count > 1 else run
            name = f"{target.name}/{fold.folder.name}" if count > 1 else target.name
            write_model(fold.model, replace(model, provenance=Provenance(name=name)))
            fold.write_plan(model.plan)
            on_event(Progress("Importing", done + 1, count))
        if count > 1:
            run.write_plan(source.plan)
        files = sorted(filter(Path.is_file, stage.rglob("*")))
        move_all({target / file.relative_to(stage): file for file in files})
    for note in _notes(source):
        on_event(Note(note))
    return output


def _notes(source: NnunetModel) -> Iterator[str]:
    plan = source.plan
    count = len(source.checkpoints)
    yield (
        f"{source.name}: {count} {'fold' if count == 1 else 'folds'}, with patches of "
        f"{format_axes(plan.patch)} at {format_axes(plan.preprocessing.spacing_mm)} mm. It takes "
        f"{', '.join(channel.name for channel in plan.preprocessing.channels)}, and finds "
        f"{', '.join(plan.labelling.names)}."
    )
    if not USUAL_TRAINER.fullmatch(source.trainer):
        yield (
            f"The weights of {source.trainer} fit nnU-Net's standard network. Any other changes "
            "in that trainer cannot be detected. They matter only if they alter how it predicts."
        )
    if plan.recipe.mirror:
        yield "nnU-Net uses test-time mirroring by default. For the same masks, add --tta."
