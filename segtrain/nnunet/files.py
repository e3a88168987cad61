"""Reading the files of an nnU-Net model folder: its JSON files and each fold's checkpoint.

Only the fields that prediction depends on are parsed. Checkpoints are read without running code.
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
from segtrain.nnunet.detection import FOLD, cascade_error

Content = TypeVar("Content", bound=BaseModel)
Triple = tuple[PositiveFloat, PositiveFloat, PositiveFloat]
RESTORE = "Restore the file that nnU-Net wrote."

# In order of preference.
CHECKPOINT_NAMES = ("checkpoint_final.pth", "checkpoint_best.pth", "checkpoint_latest.pth")
# DistributedDataParallel and torch.compile add these to the names of the weights.
WRAPPER_PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+")
_SCALAR = np.float32(0).__reduce__()[0]
# A checkpoint's training log holds NumPy scalars, which NumPy 1 and 2 pickle under different names.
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
    """One configuration in plans.json. Axes are in the network's order; 2d lacks the first."""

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


class Foreground(BaseModel):
    """A channel's intensity statistics over the labelled voxels of the training scans."""

    mean: float
    std: float
    percentile_00_5: float
    percentile_99_5: float


class Plans(BaseModel):
    """plans.json. Its configurations may be incomplete, so `find_configuration` parses them."""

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
        """The statistics of each channel. The first releases of v2 called channels modalities."""
        return (
            self.foreground_intensity_properties_per_channel
            or self.foreground_intensity_properties_by_modality
        )


class Labels(BaseModel):
    """The labels in dataset.json."""

    labels: dict[str, int | list[int]]
    regions_class_order: list[int] | None = None


class Fingerprint(BaseModel):
    """dataset_fingerprint.json: each training scan's geometry, in the reader's axis order."""

    spacings: list[Triple] = Field(min_length=1)
    shapes_after_crop: list[Triple] = Field(min_length=1)


class Checkpoint(BaseModel):
    """The fields of a fold's checkpoint that importing needs."""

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
        return {WRAPPER_PREFIXES.sub("", name): weight for name, weight in weights.items()}


def read_file(kind: type[Content], path: Path) -> Content:
    if not path.is_file():
        raise InputError(
            f"{path.parent} has no {path.name}, which nnU-Net writes beside the folds. Copy the "
            "whole model folder."
        )
    return parse(kind, read_json(path), path)


def parse(kind: type[Content], content: object, place: object) -> Content:
    """Validate `content` as `kind`. An error names `place` and the first few invalid fields."""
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
    """Return a configuration, with its inheritance resolved and in nnU-Net 2.4's format."""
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
        raise cascade_error(path.parent)
    place = f"{name} in {path}"
    if "architecture" not in content:
        content["architecture"] = parse(_OlderNetwork, content, place).architecture()
    configuration = parse(Configuration, content, place)
    if len(configuration.spacing) != len(configuration.patch_size):
        raise InputError(f"{place} has a spacing and a patch of different lengths. {RESTORE}")
    return configuration


def find_checkpoints(folder: Path, on_event: OnEvent) -> list[Path]:
    """Return a checkpoint for each fold of a model folder, or for one fold's folder."""
    final, best, _ = CHECKPOINT_NAMES
    folds = [folder]
    if not FOLD.fullmatch(folder.resolve().name):
        folds = [path for path in folder.iterdir() if FOLD.fullmatch(path.name) and path.is_dir()]
    by_fold = {}
    empty = []
    for fold in sorted(folds, key=lambda fold: (len(fold.name), fold.name)):
        existing = [fold / name for name in CHECKPOINT_NAMES if (fold / name).is_file()]
        if existing:
            by_fold[fold] = existing[0]
        else:
            empty.append(fold.name)
    if not by_fold:
        raise InputError(
            f"{folder} has no fold with a {final} or a {best}. Copy the whole model folder, "
            "or let nnU-Net train it."
        )
    if empty:
        on_event(WarningEvent(f"Left out for having no checkpoint: {', '.join(empty)}."))
    fold_all = folder / "fold_all"
    if len(by_fold) > 1 and fold_all in by_fold:
        del by_fold[fold_all]
        remedy = f"To use it as a separate run, import {fold_all}."
        on_event(Note(f"fold_all is left out, as nnU-Net does not ensemble it either. {remedy}"))
    for fold, path in by_fold.items():
        if path.name != final:
            problem = f"{fold} has no {final}, so its {path.name} is taken"
            on_event(WarningEvent(f"{problem}. Its training may not have finished."))
    return list(by_fold.values())


def read_checkpoint(path: Path) -> Checkpoint:
    with reading(path), path.open("rb") as file, torch.serialization.safe_globals(NUMPY_TYPES):
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError) as error:
            named = re.search(r"GLOBAL (\S+)|but got <class '(\S+)'>", str(error))
            if named:
                raise InputError(
                    f"{path} holds a {named[1] or named[2]}, and reading that could run code. A "
                    "custom trainer must have saved it: save the checkpoint again without it."
                ) from error
            raise damaged(path, "it is truncated, or is not a PyTorch file") from error
    if not isinstance(content, dict) or "network_weights" not in content:
        keys = join_truncated(content, 3) if isinstance(content, dict) else "no keys"
        raise InputError(
            f"{path} is a bare PyTorch checkpoint, and not one of nnU-Net v2: it has {keys}, and "
            f"no network_weights. {RESTORE}"
        )
    return parse(Checkpoint, content | {"path": path}, path)
