"""A model as ONNX, with its preprocessing recipe, checked against onnxruntime."""

import importlib.util
import json
import logging
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from segtrain.custom.loading import reporting_custom_errors
from segtrain.errors import InputError, SegtrainError
from segtrain.inference.ensemble import group_models
from segtrain.model.model_file import Model, without_folders
from segtrain.outputs import staged
from segtrain.plan import Plan

TOLERANCE = 1e-4  # of the largest logit
RECIPE = (
    "Orient the scan so that its axes are (slice, row, column), each running towards R, A or S. "
    "The slice axis is the coarsest, or slice_axis if that is within 10% of it or, with "
    "thin_slices, if any other is; column is the first of the others in the order LR, AP, SI. With "
    "crop_zeros, crop the borders that are zero in every channel, then with an air_channel, to 2 "
    "voxels round all that is above -500 in it. "
    "Normalise each channel: with a scaling, clip to [low, high], subtract mean and divide by "
    "deviation, then take the asinh if that is set; "
    "with none, use the scan's own mean and deviation (if nonzero_only, those of its "
    "non-zero voxels, and zeros stay zero). Resample linearly to spacing_mm, which is listed as "
    "(column, row, slice); null keeps the scan's own. Pad with zeros, and feed patches of the "
    "input's shape. A 2.5D model gives the middle slice. Apply the activation over axis 1; with "
    "softmax, output 0 is the background."
)
NNUNET_RECIPE = (
    "The model comes from nnU-Net, and takes scans as that prepares them. If nnunet.orientation "
    "is given, turn the scan so that its axes (i, j, k) run to those directions; else keep the "
    "file's order. nnunet.file_axes says which of (i, j, k) become (column, row, slice); the input "
    "is (slice, row, column). With crop_zeros, crop the borders that are zero in every channel. "
    "Normalise each "
    "channel: with a scaling, clip to [low, high], subtract mean and divide by deviation; with "
    "unit_range, scale the scan's own range to [0, 1]; else use its own mean and deviation (if "
    "nonzero_only, those of the voxels that are not zero in some channel, with holes filled, and "
    "the rest stay zero). Resample to spacing_mm, which is listed as (column, row, slice); null "
    "keeps the scan's own. Use splines of nnunet.image.order, but of coarse_order along an axis "
    "that is over coarse_ratio times as coarse as the finest. Pad with zeros, and feed patches of "
    "the input's shape. Apply the activation over axis 1; with softmax, output 0 is the "
    "background, and with sigmoid, a later class is painted over an earlier one."
)


class _Mean(nn.Module):
    def __init__(self, networks: Sequence[nn.Module]) -> None:
        super().__init__()
        self.networks = nn.ModuleList(networks)

    def forward(self, image: Tensor) -> Tensor:
        return torch.stack([network(image) for network in self.networks]).mean(0)


def export_onnx(models: Sequence[Model], path: Path) -> float:
    """Write the file, and return the largest difference of its logits from torch's."""
    if missing := [
        m for m in ("onnx", "onnxscript", "onnxruntime") if not importlib.util.find_spec(m)
    ]:
        raise InputError(f"exporting needs more packages: pip install {' '.join(missing)}")
    import onnxruntime

    if len(group_models(models)) > 1:
        raise InputError("these folds take different patches. Export each on its own.")
    plan = models[0].plan
    network = (models[0].network if len(models) == 1 else _Mean([m.network for m in models])).eval()
    shape = (plan.network.in_channels, *plan.patch)
    with _blaming_own(plan):
        program = _convert(network, torch.zeros(2, *shape))
    program.model.metadata_props.update(_metadata(plan))

    image = torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))
    with staged(path) as partial, torch.no_grad():
        program.save(partial, external_data=False)
        with _blaming_own(plan):
            session = onnxruntime.InferenceSession(partial, providers=["CPUExecutionProvider"])
            found = session.run(None, {"image": image.numpy()})[0]
        expected = network(image).numpy()
        difference = float(np.abs(found - expected).max())
        if not difference <= TOLERANCE * max(1.0, float(np.abs(expected).max())):
            raise SegtrainError(
                f"onnxruntime's scores differ from torch's by {difference:.2g}, so nothing was "
                "written. Upgrade onnx, onnxscript and onnxruntime."
            )
    return difference


def _blaming_own(plan: Plan) -> AbstractContextManager[None]:
    if (factory := plan.network.custom_factory) is None:
        return nullcontext()
    remedy = "ONNX holds a fixed graph, so the network must not branch on values or the batch size."
    return reporting_custom_errors(f"{factory.name} cannot be exported", remedy)


def _convert(network: nn.Module, example: Tensor) -> torch.onnx.ONNXProgram:
    # The exporter talks about its own deprecations and about packages that we do not use.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            network,
            (example,),
            input_names=["image"],
            output_names=["logits"],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # They hold the paths of this machine's source files.
    return program


def _metadata(plan: Plan) -> dict[str, str]:
    return {
        "segtrain.recipe": NNUNET_RECIPE if plan.preprocessing.nnunet else RECIPE,
        "segtrain.preprocessing": plan.preprocessing.model_dump_json(),
        "segtrain.classes": json.dumps({c.name: c.value for c in plan.labelling.classes}),
        "segtrain.activation": plan.loss.activation,
        "segtrain.plan": without_folders(plan).model_dump_json(),
    }
