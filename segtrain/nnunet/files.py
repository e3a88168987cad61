"""The JSON files of a model folder, as far as predicting depends on them.

Finding each fold's checkpoint, and reading it without running any code that it names.
"""

import pickle
import re
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from pydantic import (
    AliasPath,
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
)

from segtrain.data.discovery.layouts import read_json
from segtrain.errors import InputError, join_truncated
from segtrain.events import Note, OnEvent, WarningEvent
from segtrain.io.scan import damaged, reading
from segtrain.runs.foreign import FOLD, cascade

Content = TypeVar("Content", bound=BaseModel)
Triple = tuple[PositiveFloat, PositiveFloat, PositiveFloat]
RESTORE = "Restore the file that nnU-Net wrote."

NAMES = ("checkpoint_final.pth", "checkpoint_best.pth", "checkpoint_latest.pth")
WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")  # of DistributedDataParallel and torch.compile
_SCALAR = np.float32(0).__reduce__()[0]
# The training log holds NumPy's numbers. NumPy 1 and 2 pickle them under different names.
NUMPY_TYPES: list[Any] = [
    (_SCALAR, "numpy.core.multiarray.scalar"),
    (_SCALAR, "numpy._core.multiarray.scalar"),
    np.dtype,
    *(type(np.dtype(name)) for name in ("float16", "float32", "float64", "int32", "int64")),
]


class Architecture(BaseModel):
    network_class_name: str
    arch_kwargs: dict[str, Any]


class Resampling(BaseModel):
    """The arguments of both of nnU-Net's resampling functions."""

    order: int = Field(default=3, ge=0, le=5)
    order_z: int = Field(default=0, ge=0, le=5)
    force_separate_z: bool | None = False
    separate_z_anisotropy_threshold: PositiveFloat = 3
    mode: str = "linear"
    aniso_axis_mode: str = "nearest-exact"


class Configuration(BaseModel):
    """Values by axis are in the order of the network's input, and lack the first in 2d."""

    architecture: Architecture
    patch_size: list[PositiveInt] = Field(min_length=2, max_length=3)
    spacing: list[PositiveFloat] = Field(min_length=2, max_length=3)
    normalization_schemes: list[str]
    use_mask_for_norm: list[bool | None]
    preprocessor_name: str = "DefaultPreprocessor"
    batch_size: PositiveInt = 2
    batch_dice: bool = False
    resampling_fn_data: str
    resampling_fn_data_kwargs: Resampling
    resampling_fn_probabilities: str
    resampling_fn_probabilities_kwargs: Resampling


class Foreground(BaseModel):
    """The intensities of a channel, where the training scans are labelled."""

    mean: float
    std: float
    percentile_00_5: float
    percentile_99_5: float


class Plans(BaseModel):
    dataset_name: str = "nnunet"
    plans_name: str = "nnUNetPlans"
    image_reader_writer: str
    label_manager: str = "LabelManager"
    transpose_forward: tuple[int, int, int]
    configurations: dict[str, dict[str, Any]]
    foreground_intensity_properties_per_channel: dict[int, Foreground] = Field(default_factory=dict)
    foreground_intensity_properties_by_modality: dict[int, Foreground] = Field(default_factory=dict)

    @field_validator("transpose_forward")
    @classmethod
    def _is_permutation(cls, axes: tuple[int, int, int]) -> tuple[int, int, int]:
        if sorted(axes) != [0, 1, 2]:
            raise ValueError("it must hold 0, 1 and 2")
        return axes

    @property
    def foregrounds(self) -> dict[int, Foreground]:
        """By channel. The first releases of v2 had the second name for them."""
        return (
            self.foreground_intensity_properties_per_channel
            or self.foreground_intensity_properties_by_modality
        )


class Labels(BaseModel):
    """Of dataset.json."""

    labels: dict[str, int | list[int]]
    regions_class_order: list[int] | None = None


class Fingerprint(BaseModel):
    """Of each training scan, in the reader's axis order."""

    spacings: list[Triple] = Field(min_length=1)
    shapes_after_crop: list[Triple] = Field(min_length=1)


def read(kind: type[Content], path: Path) -> Content:
    if not path.is_file():
        raise InputError(
            f"{path.parent} has no {path.name}, which nnU-Net writes beside the folds. Copy the "
            "whole model folder."
        )
    return parse(kind, read_json(path), path)


def parse(kind: type[Content], content: object, place: object) -> Content:
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        faults = (
            f"{'.'.join(map(str, e['loc']))}: {e['msg']}".lstrip(": ") for e in error.errors()
        )
        raise InputError(
            f"{place} is not as nnU-Net v2 writes it ({join_truncated(faults, 3)}). {RESTORE}"
        ) from error


def find_configuration(plans: Plans, name: str, path: Path) -> Configuration:
    """The configuration with all that it inherits, and in today's format."""
    content: dict[str, Any] = {}
    seen: list[str] = []
    parent: object = name
    while parent is not None:
        if parent in seen:
            raise InputError(f"{path}: the configuration {parent} inherits from itself. {RESTORE}")
        if not isinstance(parent, str) or parent not in plans.configurations:
            raise InputError(
                f"{path} lacks the configuration {parent}, which the checkpoints need. It has "
                f"{join_truncated(plans.configurations)}. {RESTORE}"
            )
        seen.append(parent)
        content = plans.configurations[parent] | content
        parent = plans.configurations[parent].get("inherits_from")
    if content.get("previous_stage"):
        raise cascade(path.parent)
    place = f"{name} in {path}"
    if "architecture" not in content:
        content["architecture"] = parse(_OlderNetwork, content, place).architecture()
    configuration = parse(Configuration, content, place)
    if len(configuration.spacing) != len(configuration.patch_size):
        raise InputError(f"{place} has a spacing and a patch of unlike lengths. {RESTORE}")
    return configuration


class _OlderNetwork(BaseModel):
    """How plans described the network before nnU-Net 2.4."""

    UNet_class_name: str
    UNet_base_num_features: int
    unet_max_num_features: int
    n_conv_per_stage_encoder: list[int]
    n_conv_per_stage_decoder: list[int]
    conv_kernel_sizes: list[list[int]]
    pool_op_kernel_sizes: list[list[int]]

    def architecture(self) -> Architecture:
        levels = range(len(self.n_conv_per_stage_encoder))
        widths = (self.UNet_base_num_features * 2**level for level in levels)
        arguments = {
            "n_stages": len(levels),
            "features_per_stage": [min(width, self.unet_max_num_features) for width in widths],
            "kernel_sizes": self.conv_kernel_sizes,
            "strides": self.pool_op_kernel_sizes,
            "n_conv_per_stage": self.n_conv_per_stage_encoder,
            "n_conv_per_stage_decoder": self.n_conv_per_stage_decoder,
        }
        return Architecture(network_class_name=self.UNet_class_name, arch_kwargs=arguments)


class Checkpoint(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    path: Path
    network_weights: dict[str, torch.Tensor]
    trainer_name: str
    configuration: str = Field(validation_alias=AliasPath("init_args", "configuration"))
    current_epoch: int = 0
    inference_allowed_mirroring_axes: tuple[int, ...] | None = None

    @field_validator("network_weights")
    @classmethod
    def _unwrapped(cls, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {WRAPPERS.sub("", name): weight for name, weight in weights.items()}


def find_checkpoints(given: Path, on_event: OnEvent) -> list[Path]:
    """One for each fold of a model folder, or that of the one fold that is given."""
    folds = [given]
    if not FOLD.fullmatch(given.resolve().name):
        folds = [path for path in given.iterdir() if FOLD.fullmatch(path.name) and path.is_dir()]
    folds.sort(key=lambda fold: (len(fold.name), fold.name))
    found = {f: next((f / name for name in NAMES if (f / name).is_file()), None) for f in folds}
    paths = [path for path in found.values() if path]
    if not paths:
        raise InputError(
            f"{given} has no fold with a {NAMES[0]} or a {NAMES[1]}. Copy the whole model folder, "
            "or let nnU-Net train it."
        )
    if empty := [fold.name for fold, path in found.items() if not path]:
        on_event(WarningEvent(f"With no checkpoint, and so left out: {', '.join(empty)}."))
    if len(paths) > 1 and (whole := found.get(given / "fold_all")):
        paths.remove(whole)
        remedy = f"To have it as a run of its own, import {whole.parent}."
        on_event(Note(f"fold_all is left out, as nnU-Net leaves it out of the folds. {remedy}"))
    for path in paths:
        if path.name != NAMES[0]:
            found_instead = f"{path.parent} has no {NAMES[0]}, so its {path.name} is taken"
            on_event(WarningEvent(f"{found_instead}. Its training may not have finished."))
    return paths


def read_checkpoint(path: Path) -> Checkpoint:
    with reading(path), path.open("rb") as file, torch.serialization.safe_globals(NUMPY_TYPES):
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError) as error:
            if named := re.search(r"GLOBAL (\S+)|but got <class '(\S+)'>", str(error)):
                raise InputError(
                    f"{path} holds a {named[1] or named[2]}, and reading that could run code. A "
                    "custom trainer must have saved it: save the checkpoint again without it."
                ) from error
            raise damaged(path, "it is cut short, or is no PyTorch file") from error
    if not isinstance(content, dict) or "network_weights" not in content:
        keys = join_truncated(content, 3) if isinstance(content, dict) else "no keys"
        raise InputError(
            f"{path} is a bare PyTorch checkpoint, and not one of nnU-Net v2: it has {keys}, and "
            "no network_weights. Restore the file that nnU-Net wrote."
        )
    return parse(Checkpoint, content | {"path": path}, path)
