"""`segtrain export`: writes a model as ONNX."""

from pathlib import Path

from segtrain.errors import InputError
from segtrain.events import Note, OnEvent, ignore_event
from segtrain.hashing import checksum, digest, file_chunks
from segtrain.inference.onnx_export import export_onnx
from segtrain.inference.predictor import load_models
from segtrain.outputs import Tag, deliver, staging_folder
from segtrain.outputs.user_state import private_digest
from segtrain.runs.folder import find_run, model_files


def export(run: Path | None, output: Path, on_event: OnEvent, trust_code: bool = False) -> Path:
    """Write the ONNX file and return its path, which is numbered if `output` must be kept."""
    if output.suffix.lower() != ".onnx":
        raise InputError(f"{output} is not the name of an ONNX file. End it in .onnx.")
    run = find_run(run, on_event)
    models = load_models(run, on_event, trust_code)
    content = digest(checksum(file_chunks(model_files(run, ignore_event))))
    tag = Tag("export", frozenset([private_digest(run.resolve()), content]))
    with staging_folder(output.parent) as stage:
        difference = export_onnx(models, stage / output.name)
        [path] = deliver([stage / output.name], stage, output, ".onnx", tag, on_event)
    on_event(Note(f"onnxruntime's logits are within {difference:.1e} of torch's."))
    return path
