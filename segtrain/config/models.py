"""Every config key, its default, and the checks for settings that conflict.

`scripts/make_reference.py` turns each key's docstring into docs/reference/config.md and the JSON
Schema. It lists the key's choices, and takes a last sentence `Default: ...` as the default.
"""

from collections.abc import Iterator, Mapping
from itertools import combinations
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from segtrain import plan
from segtrain.config import values
from segtrain.config.augment import AugmentConfig, Preset
from segtrain.config.values import NUMBER, Auto, ByChannel, Count, IntensityWindow
from segtrain.custom.references import Options, Reference, is_reference

ModalitySetting = Literal[Auto, plan.Modality]
Conflicts = Iterator[tuple[str, str]]  # each conflicting key, with a message
BUDGET_KEYS = ("time", "steps", "epochs")
DEFAULT_SLICES = 3
# The keys whose None can also be written as a word.
WORD_FOR_NONE = {
    "table": "none",
    "ignore": "none",
    "init_from": "none",
    "classes": "auto",
    "window": "auto",
}


class ConflictError(ValueError):
    """A setting conflicts with another. `key` is dotted, relative to the section that raises."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class Section(BaseModel):
    """A group of keys. Null means the default, and choices ignore case and punctuation."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, settings: Any) -> Any:
        if not isinstance(settings, Mapping):
            return settings
        nulls = {key for key in cls.model_fields if settings.get(key) is None}
        kept = {key: value for key, value in settings.items() if key not in nulls}
        return cls._dependent_defaults(settings) | kept

    @classmethod
    def _dependent_defaults(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        return {}

    @field_validator("*", mode="before")
    @classmethod
    def _normalise_choice(cls, value: Any, info: ValidationInfo) -> Any:
        key = str(info.field_name)
        if isinstance(value, str):
            value = value.strip()
            if value.lower() == WORD_FOR_NONE.get(key):
                return None
        return values.as_choice(value, values.choices(cls.model_fields[key].annotation))

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        for key, message in self._conflicts():
            raise ConflictError(key, message)
        return self

    def _conflicts(self) -> Conflicts:
        yield from ()

    def _changed(self, *keys: str) -> list[str]:
        """Return those of `keys` that are not at their defaults."""
        return [key for key in keys if getattr(self, key) != type(self).model_fields[key].default]

    def __eq__(self, other: object) -> bool:
        """Compare the values only, whether they were set or are defaults."""
        return type(self) is type(other) and vars(self) == vars(other)


class DataConfig(Section):
    """Where the scans are, and how to read them."""

    root: values.AbsolutePath = Field(default_factory=Path.cwd)
    """The folder that patterns start from. Default: the config's folder."""
    table: values.AbsolutePath | None = None
    """A CSV or TSV file with one row per case. It is also looked for in `data.root`."""
    images: values.PathPattern | ByChannel[values.PathPattern] | None = None
    """A pattern such as `"{patient}/ct.nii.gz"`, or `{NAME: PATTERN, ...}` for several channels.
    The first channel sets the grid. Default: from the layout or table."""
    labels: values.PathPattern | None = None
    """A pattern for the masks. With `{class}` in it, there is one file per class. Default: from the
    layout or table."""
    unlabelled: values.Unlabelled = False
    """Scans without masks to learn from too: a folder, a pattern, or a pattern per channel. `true`
    takes the data's own scans that have no mask."""
    exclude: values.Exclude = Field(default_factory=dict)
    """Cases to leave out, by column or pattern field: `{patient: ["017"]}`. A plain list holds case
    ids."""
    group: Literal["none"] | values.Text | None = None
    """What identifies the patient: a column, a pattern field, or a pattern for the case id such as
    `"{patient}_*"`. `none` makes every case its own patient. Default: found in the data."""
    split: Literal["auto", "none", "legacy"] | values.Text = "auto"
    """The column or pattern field that says train, val or test. `auto` uses any column or folder
    that does. `none` treats test cases like any other. `legacy` is for runs stored before this key
    existed."""
    classes: values.Classes | None = None
    """Each class's mask values, or its ROI, segment or file names. Default: all that are declared
    or found."""
    ignore: Annotated[int, Field(ge=-(2**31), le=2**31 - 1), NUMBER] | None = None
    """The mask value of unannotated voxels, such as 255. The loss and the scores leave them out."""
    missing_labels: plan.MissingLabels | None = None
    """What it means when a case has no file, ROI or segment for a class: `absent` from the scan, or
    `unknown` because it was not annotated. Required if there is such a case."""
    align: plan.Align = "world"
    """`world` aligns masks with images in patient space. `index` matches voxel to voxel, for masks
    saved without geometry."""
    modality: ModalitySetting | ByChannel[ModalitySetting] = "auto"
    """Sets the intensity normalisation. It may be given by channel: `{a: ct, b: pet}`."""
    window: IntensityWindow | ByChannel[IntensityWindow] | None = None
    """The intensities to keep: `{center: 50, width: 400}`. It may be given by channel.
    Default: `auto`."""
    suv: bool = False
    """Convert DICOM PET to body-weight SUV, in training and in prediction."""
    spacing: Literal["auto", "native"] | values.Spacing = "auto"
    """The voxel size in mm: one number, three, or for 2.5D the two in plane. `native` keeps each
    scan's own."""
    folds: Annotated[int, Field(ge=2, le=2**31 - 1), NUMBER] = 5
    """The number of folds, 2 or more."""
    fold: Literal["all"] | Annotated[int, Field(ge=0), NUMBER] = 0
    """The fold to hold out, counted from 0. `all` holds nothing out."""
    split_seed: Annotated[int, Field(ge=0, le=2**32 - 1), NUMBER] = 0
    """The seed that assigns cases to folds."""

    @property
    def group_column(self) -> str | None:
        return None if self.group == "none" else self.group

    def modality_of(self, channel: str) -> ModalitySetting:
        asked = self.modality
        return asked.get(channel, "auto") if isinstance(asked, dict) else asked

    def window_of(self, channel: str) -> IntensityWindow | None:
        return self.window.get(channel) if isinstance(self.window, dict) else self.window

    @property
    def doubt(self) -> Literal["error", "warning"]:
        """The severity of a suspected leak or label error. Legacy runs may finish despite one."""
        return "warning" if self.split == "legacy" else "error"

    def _conflicts(self) -> Conflicts:
        if self.fold != "all" and self.fold >= self.folds:
            remedy = f"Choose from 0 to {self.folds - 1}, or raise data.folds."
            yield "fold", f"there is no fold {self.fold}. {remedy}"
        for name, sources in {"the background": (0,), **(self.classes or {})}.items():
            if self.ignore in sources:
                yield "ignore", f"{self.ignore} is a value of {name}. Ignore an unused value."
        for key, setting in (("modality", self.modality), ("window", self.window)):
            if isinstance(self.images, dict) and isinstance(setting, dict):
                for name in sorted(setting.keys() - self.images.keys()):
                    yield key, f"there is no channel {name!r}. Choose from {[*self.images]}."


class ModelConfig(Section):
    """The network."""

    type: Literal[Auto, "unet3d", "unet2.5d"] = "auto"
    """`unet3d` works on 3D patches. `unet2.5d` labels the middle one of a few slices."""
    network: Literal["unet", plan.MonaiNetwork] | Reference = "unet"
    """The built-in U-Net, a MONAI network, or a custom one as `package.module:factory` or
    `file.py:factory`."""
    options: Options = Field(default={})
    """Extra arguments for a network other than the U-Net."""
    slices: Count = DEFAULT_SLICES
    """2.5D only: the odd number of input slices. 1 is plain 2D."""
    features: Auto | values.Features = "auto"
    """U-Net only: the width of each of 2 to 10 levels, such as `[32, 64, 128]`."""
    norm: plan.Norm = "instance"
    """U-Net only: the normalisation layer."""
    residual: Auto | bool = "auto"
    """U-Net only: use residual blocks."""

    def _conflicts(self) -> Conflicts:
        if self.slices % 2 == 0:
            yield "slices", f"{self.slices} have no middle one. Give an odd number."
        if self.type == "unet3d" and self.slices != DEFAULT_SLICES:
            yield "slices", "is for 2.5D. Set model.type: unet2.5d, or leave it out."
        if self.network == "unet" and self.options:
            yield "options", "the U-Net takes none. Set model.network, or leave them out."
        for key in sorted(self.options.keys() & {"spatial_dims", "in_channels", "out_channels"}):
            yield "options", f"{key} follows from the data and model.type. Leave it out."
        if self.network != "unet":
            for key in self._changed("features", "norm", "residual"):
                yield key, "is for the U-Net. Give this network's own arguments in model.options."


class LossConfig(Section):
    """The training loss."""

    type: plan.LossType | Reference = "dice_ce"
    """A built-in loss, or a custom one as `package.module:factory` or `file.py:factory`."""
    options: Options = Field(default={})
    """The arguments of a custom loss."""
    class_weights: values.ClassWeights | None = None
    """Built-in losses only: weights by class name, such as `{tumour: 3}`. Other classes and the
    background weigh 1."""
    activation: Literal[Auto, plan.Activation] = "auto"
    """`softmax`, or `sigmoid` for a single class or overlapping classes."""
    batch_dice: Auto | bool = "auto"
    """Built-in losses only: compute Dice over the batch, not per sample."""
    weights: Literal["auto", "learned"] | values.Weights = "auto"
    """Built-in losses only: a weight for each term of the loss. `learned` needs a loss with two
    terms."""

    def _conflicts(self) -> Conflicts:
        if is_reference(self.type):
            for key in self._changed("class_weights", "batch_dice", "weights"):
                yield key, "is for segtrain's losses. Give this one's own in loss.options."
        elif self.options:
            yield "options", f"{self.type} takes none. They are for a custom loss."
        weights = self.weights
        terms = 2 if self.type in get_args(plan.TwoTermLoss) else 1
        if weights == "learned" and terms == 1:
            remedy = f"Use {' or '.join(get_args(plan.TwoTermLoss))}, or leave the weights out."
            yield "weights", f"`learned` balances two terms, and {self.type} has one. {remedy}"
        if isinstance(weights, tuple) and (len(weights) != terms or not any(weights)):
            remedy = f"Give a number for each term of {self.type}, which has {terms}"
            yield "weights", f"found {list(weights)}. {remedy}; not all may be zero."


class TrainConfig(Section):
    """The budget and the hyperparameters."""

    time: values.Duration | None = 3600.0
    """The time budget of each fold."""
    steps: Count | None = None
    """A budget in optimiser steps, instead of time."""
    epochs: Count | None = None
    """A budget in epochs of 250 steps, instead of time."""
    patch: Auto | values.Patch = "auto"
    """The patch size in voxels: one number, three, or two for 2.5D."""
    batch_size: Auto | Count = "auto"
    """Patches per optimiser step."""
    optimizer: Literal[Auto, plan.OptimizerName] = "auto"
    """The optimiser."""
    lr: Auto | values.Positive = "auto"
    """The peak learning rate."""
    augment: Preset | AugmentConfig = "auto"
    """The augmentation preset, or a mapping of a `preset` and single transforms. `robust` also
    simulates other scanners' contrast."""
    mirror: Auto | values.Mirror = "auto"
    """The axes along which patches may be mirrored, or `none`. An axis that would swap two classes
    is dropped, with a warning."""
    init_from: values.AbsolutePath | None = None
    """A run folder or a model file to fine-tune."""

    @classmethod
    def _dependent_defaults(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        return {"time": None} if settings.get("steps") or settings.get("epochs") else {}

    def _conflicts(self) -> Conflicts:
        budgets = [key for key in BUDGET_KEYS if getattr(self, key) is not None]
        if len(budgets) > 1:
            yield budgets[-1], f"train.{budgets[0]} is set too. Keep one budget."


class EngineConfig(Section):
    """The hardware settings. They may change when a run resumes."""

    device: values.DeviceName = "auto"
    """`cuda`, `cuda:N`, `mps` or `cpu`. Only `auto` falls back to the CPU."""
    precision: Literal["auto", "fp16", "bf16", "fp32"] = "auto"
    """The precision of activations. Weights stay in fp32."""
    memory: Auto | values.Size = "auto"
    """A limit on device memory, such as `16GB`."""
    micro_batch: Auto | Count = "auto"
    """The number of samples on the device at once."""
    checkpoint_activations: Auto | bool = "auto"
    """Recompute activations in the backward pass, to save memory."""
    offload_activations: Auto | bool = "auto"
    """Keep saved activations in host memory."""
    compile: Auto | bool = "auto"
    """Use `torch.compile`. In long runs, `auto` measures whether it is faster."""
    save_every: values.Duration = 120.0
    """The time between checkpoints."""
    cache: Auto | values.AbsolutePath = "auto"
    """The folder of preprocessed scans. `auto` is `<output>/.cache`."""
    tensorboard: bool = False
    """Also write the history for TensorBoard. It needs the `tensorboard` extra."""


class Config(Section):
    """The validated, frozen settings of a run. Create one with `load_config`.

    Attributes:
        name: The run's name. Its folder is `output / name`.
        output: The folder that holds the runs.
        seed: The seed of the initial weights and the batches.
        data: The `data` keys, as attributes. Paths are absolute.
        model: The `model` keys.
        loss: The `loss` keys.
        train: The `train` keys. Durations are in seconds.
        engine: The `engine` keys. Sizes are in bytes.

    Example:
        >>> config = segtrain.load_config({"data": "scans", "train": {"time": "10m"}})
        >>> config.name, config.train.time, config.train.patch
        ('scans', 600.0, 'auto')
    """

    name: values.RunName = "run"
    """The run's folder is `<output>/<name>`. Default: the config file's stem, or the data folder's
    name."""
    output: values.AbsolutePath = Field(default_factory=lambda: Path.cwd() / "runs")
    """The folder that holds the runs. Default: `runs`."""
    seed: Annotated[int, Field(ge=0, le=2**32 - 1), NUMBER] = 0
    """The seed of the initial weights and the batches, but not of the folds."""
    data: DataConfig
    model: ModelConfig = Field(default_factory=ModelConfig)
    loss: LossConfig = Field(default_factory=LossConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)
    engine: EngineConfig = Field(default_factory=EngineConfig)
    _fold_is_overridden: bool = False

    def model_post_init(self, context: Any) -> None:
        self._fold_is_overridden = bool(context and context["fold_is_overridden"])

    @property
    def is_one_fold(self) -> bool:
        """Whether `--cv` trains only `data.fold`, which an override must set, not the file."""
        return self._fold_is_overridden

    @field_validator("train")
    @classmethod
    def _patch_for_each_axis(cls, train: TrainConfig, info: ValidationInfo) -> TrainConfig:
        model = info.data.get("model")  # It is missing if that section is invalid.
        if train.patch == "auto" or not model or model.type == "auto":
            return train
        axes = 3 if model.type == "unet3d" else 2
        patch = train.patch * axes if len(train.patch) == 1 else train.patch
        if len(patch) != axes:
            found = f"found {len(patch)} numbers, and {model.type} takes {axes}."
            raise ConflictError("patch", f"{found} Give {axes}, or one for every axis.")
        return train.model_copy(update={"patch": patch})

    def _conflicts(self) -> Conflicts:
        spacing = self.data.spacing
        classes = self.data.classes or {}
        if self.model.type == "unet3d" and isinstance(spacing, tuple) and len(spacing) < 3:
            yield "data.spacing", "found 2 numbers, and unet3d takes 3. Add the slice spacing."
        for name, other in combinations(classes, 2):
            if self.loss.activation == "softmax" and set(classes[name]) & set(classes[other]):
                found = f"softmax gives a voxel one class, but {name} and {other} overlap."
                yield "loss.activation", f"{found} Use sigmoid or auto."
