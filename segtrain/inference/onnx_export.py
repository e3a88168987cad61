"""Exporting a model to ONNX with a description of its preprocessing, checked in onnxruntime."""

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

TOLERANCE = 1e-4  # relative to the largest logit
RECIPE = """\
1. Reorient the scan to (slice, row, column), with each axis increasing towards R, A or S. The slice
   axis is the one with the coarsest spacing. Use slice_axis instead if its spacing is within 10% of
   that or, with thin_slices, if any other axis's is. The column axis is the first remaining axis in
   the order LR, AP, SI.
2. With crop_zeros, crop the borders that are zero in every channel. Then, with an air_channel, crop
   to a margin of 2 voxels around everything above -500 in that channel.
3. Normalise each channel. If it has a scaling, clip to [low, high], subtract mean, divide by
   deviation, and take the asinh if that is set. Otherwise use the scan's mean and standard
   deviation. With nonzero_only, compute those over the non-zero voxels, and leave zeros at zero.
4. Resample linearly to spacing_mm, which is listed as (column, row, slice). Null keeps the scan's
   spacing.
5. Pad with zeros, and feed patches of the input's shape. A 2.5D model predicts the middle slice.
6. Apply the activation over axis 1. With softmax, output 0 is the background."""
NNUNET_RECIPE = """\
The model was trained by nnU-Net, and needs nnU-Net's preprocessing.
1. If nnunet.orientation is given, reorient the scan's axes (i, j, k) to it. Otherwise keep the
   file's order. nnunet.file_axes lists which of (i, j, k) become (column, row, slice). The input's
   axes are (slice, row, column).
2. With crop_zeros, crop the borders that are zero in every channel.
3. Normalise each channel. If it has a scaling, clip to [low, high], subtract mean and divide by
   deviation. With unit_range, rescale the scan's range to [0, 1]. Otherwise use the scan's mean and
   standard deviation. With nonzero_only, compute those over the voxels that are non-zero in any
   channel, with holes filled, and leave the other voxels at zero.
4. Resample to spacing_mm, which is listed as (column, row, slice). Null keeps the scan's spacing.
   Use splines of nnunet.image.order, but of coarse_order along an axis whose spacing is more than
   coarse_ratio times the finest.
5. Pad with zeros, and feed patches of the input's shape.
6. Apply the activation over axis 1. With softmax, output 0 is the background. With sigmoid, a later
   class overwrites an earlier one."""


class _MeanOfNetworks(nn.Module):
    def __init__(self, networks: Sequence[nn.Module]) -> None:
        super().__init__()
        self.networks = nn.ModuleList(networks)

    def forward(self, image: Tensor) -> Tensor:
        return torch.stack([network(image) for network in self.networks]).mean(0)


def export_onnx(models: Sequence[Model], path: Path) -> float:
    """Write the ONNX file, and return the largest difference between its logits and torch's."""
    packages = ("onnx", "onnxscript", "onnxruntime")
    missing = [package for package in packages if not importlib.util.find_spec(package)]
    if missing:
        raise InputError(f"exporting needs more packages: pip install {' '.join(missing)}")
    import onnxruntime

    if len(group_models(models)) > 1:
        raise InputError("these folds take different patches. Export each on its own.")
    plan = models[0].plan
    network = (
        models[0].network if len(models) == 1 else _MeanOfNetworks([m.network for m in models])
    ).eval()
    shape = (plan.network.in_channels, *plan.patch)
    with _reporting_custom_network(plan):
        program = _convert(network, torch.zeros(2, *shape))
    program.model.metadata_props.update(_metadata(plan))

    image = torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))
    with staged(path) as partial, torch.no_grad():
        program.save(partial, external_data=False)
        with _reporting_custom_network(plan):
            session = onnxruntime.InferenceSession(partial, providers=["CPUExecutionProvider"])
            actual = session.run(None, {"image": image.numpy()})[0]
        expected = network(image).numpy()
        difference = float(np.abs(actual - expected).max())
        if not difference <= TOLERANCE * max(1.0, float(np.abs(expected).max())):
            raise SegtrainError(
                f"onnxruntime's scores differ from torch's by {difference:.2g}, so nothing was "
                "written. Upgrade onnx, onnxscript and onnxruntime."
            )
    return difference


def _reporting_custom_network(plan: Plan) -> AbstractContextManager[None]:
    factory = plan.network.custom_factory
    if factory is None:
        return nullcontext()
    remedy = "ONNX holds a fixed graph, so the network must not branch on values or the batch size."
    return reporting_custom_errors(f"{factory.name} cannot be exported", remedy)


def _convert(network: nn.Module, example: Tensor) -> torch.onnx.ONNXProgram:
    # The exporter warns about its internal deprecations and about packages that are not used here.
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
        node.metadata_props.clear()  # They contain local paths of source files.
    return program


def _metadata(plan: Plan) -> dict[str, str]:
    return {
        "segtrain.recipe": NNUNET_RECIPE if plan.preprocessing.nnunet else RECIPE,
        "segtrain.preprocessing": plan.preprocessing.model_dump_json(),
        "segtrain.classes": json.dumps({c.name: c.value for c in plan.labelling.classes}),
        "segtrain.activation": plan.loss.activation,
        "segtrain.plan": without_folders(plan).model_dump_json(),
    }
