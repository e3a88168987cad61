"""`segtrain info`: describes a model's inputs and classes, and how it was trained."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from segtrain.custom.loading import to_be_imported
from segtrain.events import OnEvent
from segtrain.inference.predictor import read_model_files
from segtrain.model.model_file import ModelFile
from segtrain.plan import Network
from segtrain.runs.folder import Run, find_run
from segtrain.runs.provenance import HeldOutScores, current_metrics


def info(run: Path | None, on_event: OnEvent) -> dict[str, Any]:
    """Return the description that `segtrain info --json` prints."""
    path = find_run(run, on_event)
    files = read_model_files(path, on_event)
    plan = files[0].plan
    stored = plan.model_dump(mode="json")
    training = _training(files)
    # An imported model's checkpoints do not record its loss or optimiser.
    is_imported = plan.network.nnunet_blocks and not training["steps"]
    training |= {key: None if is_imported else stored[key] for key in ("loss", "recipe")}
    return {
        "name": Run(path).name if path.is_dir() else files[0].provenance.name,
        "finished": not any(file.unfinished for file in files),
        "models": [{"file": str(file.path), "checksum": file.digest} for file in files],
        "inputs": {
            "channels": stored["preprocessing"]["channels"],
            "spacing_mm": stored["preprocessing"]["spacing_mm"],
            "slice_axis": plan.preprocessing.slice_axis,
        },
        "classes": {target.name: target.value for target in plan.labelling.classes},
        "largest_component_only": [plan.labelling.names[n] for n in plan.largest_component_only],
        "network": _network(plan.network, files[0]) | {"patch": stored["patch"]},
        "training": training,
        "scores": _scores(files, path),
        "versions": files[0].provenance.versions,
        "decisions": stored["decisions"],
    }


def _network(spec: Network, file: ModelFile) -> dict[str, Any]:
    factory = spec.custom_factory
    return {
        "name": spec.name,
        "description": str(spec),
        "options": spec.external.factory.options if spec.external else {},
        "imports": to_be_imported(factory, file.path).reference if factory else None,
        "weights": sum(weight.numel() for weight in file.weights.values()),
    }


def _training(files: Sequence[ModelFile]) -> dict[str, Any]:
    """Return the training totals over all folds."""
    records = [file.provenance for file in files]
    return {
        "steps": sum(record.steps for record in records),
        "seconds": sum(record.seconds for record in records),
        "device": records[0].device,
        "cases": len({digest for file in files for digest in file.trained_on}),
    }


def _scores(files: Sequence[ModelFile], path: Path) -> dict[str, Any] | None:
    """Return the held-out scores from the run's validation, or else from the model file."""
    metrics = current_metrics(Run(path))
    recorded = files[0].provenance.scores if len(files) == 1 else None
    scores = HeldOutScores.of(metrics) if metrics else recorded
    return scores.model_dump() if scores else None
