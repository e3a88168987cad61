"""`segtrain export`."""

from pathlib import Path

from segtrain.errors import InputError
from segtrain.events import Note, OnEvent
from segtrain.files import check_folder
from segtrain.inference.onnx_export import export_onnx
from segtrain.inference.predictor import load_models


def export(run: Path | None, output: Path, on_event: OnEvent) -> None:
    if output.suffix.lower() != ".onnx":
        raise InputError(f"{output} is not the name of an ONNX file. End it in .onnx.")
    check_folder(output.parent)
    difference = export_onnx(load_models(run, on_event), output)
    on_event(Note(f"onnxruntime's logits are within {difference:.1e} of torch's."))
