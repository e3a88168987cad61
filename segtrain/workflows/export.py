"""`segtrain export`."""

from pathlib import Path

from segtrain.errors import InputError
from segtrain.events import Note, OnEvent, ignore_event
from segtrain.inference.onnx_export import export_onnx
from segtrain.inference.predictor import load_models
from segtrain.io.marks import checksum, digest
from segtrain.io.replacing import deliver, staging
from segtrain.runs.folder import find_run, model_files


def export(run: Path | None, output: Path, on_event: OnEvent, trust_code: bool = False) -> Path:
    """Write the ONNX file, and return its path: `output`, unless what lies there must be kept."""
    if output.suffix.lower() != ".onnx":
        raise InputError(f"{output} is not the name of an ONNX file. End it in .onnx.")
    run = find_run(run, on_event)
    models = load_models(run, on_event, trust_code)
    origin = frozenset([digest(run.resolve()), digest(checksum(model_files(run, ignore_event)))])
    with staging(output.parent) as stage:
        difference = export_onnx(models, stage / output.name)
        [path] = deliver([stage / output.name], output, ".onnx", "export", origin, on_event)
    on_event(Note(f"onnxruntime's logits are within {difference:.1e} of torch's."))
    return path
