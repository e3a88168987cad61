"""Every key of a config, with its default, and the settings that cannot work together."""

from collections.abc import Mapping
from itertools import combinations
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, model_validator

from segtrain.config import scan_values as scans
from segtrain.config.scan_values import IntensityWindow
from segtrain.config.values import (
    DEVICE,
    DURATION,
    FOLDER_NAME,
    PATH,
    POSITIVE,
    SIZE,
    SWITCH,
    TEXT,
    choice,
    listed,
    several,
    whole,
)

Auto = Literal["auto"]
Modality = Literal["auto", "ct", "mr", "pet"]
BUDGET_KEYS = ("time", "steps", "epochs")
DEFAULT_TIME_SECONDS = 3600.0
DEFAULT_SLICES = 3


class ConflictError(ValueError):
    """A setting that cannot work with another. `key` is dotted, from the model that raises."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        return {k: v for k, v in given.items() if v is not None or k not in cls.model_fields}

    def __eq__(self, other: object) -> bool:
        """Equal settings are equal, whether they were given or are defaults."""
        return type(self) is type(other) and vars(self) == vars(other)


class DataConfig(Section):
    """Where the scans are, and how to read them."""

    root: Annotated[Path, PATH] = Field(default_factory=Path.cwd)
    """The folder that patterns start from. A Decathlon or nnU-Net folder needs nothing more."""
    table: Annotated[Path | None, PATH.or_words(none=None)] = None
    """A CSV or TSV file with a row a case. Its `split` column overrides the folds."""
    images: Annotated[str | dict[str, str] | None, scans.IMAGES] = None
    """A pattern such as "{patient}/ct.nii.gz", or a pattern for each channel name."""
    labels: Annotated[str | None, scans.PATTERN] = None
    """A pattern for the masks; with {class} in it, a file a class."""
    exclude: Annotated[dict[str, tuple[str, ...]], scans.EXCLUDE] = Field(default_factory=dict)
    """Cases to leave out, by column or field; a plain list is of case ids."""
    group: Annotated[str | None, TEXT.or_words(none=None)] = None
    """A column or field. Cases that share it stay on one side of every split."""
    classes: Annotated[
        dict[str, tuple[int | str, ...]] | None, scans.CLASSES.or_words(auto=None)
    ] = None
    """Each class's mask values, or ROI or segment names. Default: all that are found."""
    ignore: Annotated[int | None, whole(-(2**31)).or_words(none=None)] = None
    """The mask value of voxels that were not labelled."""
    align: Annotated[Literal["world", "index"], choice("world", "index")] = "world"
    """How masks meet images: in patient space, or by index if they have no geometry."""
    modality: Annotated[Modality | dict[str, Modality], scans.MODALITY] = "auto"
    """Decides how intensities are normalised. It may be given by channel."""
    window: Annotated[
        IntensityWindow | dict[str, IntensityWindow] | None, scans.WINDOW.or_words(auto=None)
    ] = None
    """The intensities to keep. It may be given by channel."""
    spacing: Annotated[
        Literal["auto", "native"] | tuple[float, ...],
        scans.SPACING.or_words(auto="auto", native="native"),
    ] = "auto"
    """Millimetres a voxel: the in-plane axes, then the slice axis."""
    folds: Annotated[int, whole(2)] = 5
    """How many folds the cases are divided into."""
    fold: Annotated[int | Literal["all"], whole(0).or_words(all="all")] = 0
    """The fold to hold out, from 0. `all` holds nothing out."""

    @model_validator(mode="after")
    def _check_fold(self) -> Self:
        if self.fold != "all" and self.fold >= self.folds:
            raise ConflictError(
                "fold",
                f"there is no fold {self.fold}. Choose from 0 to {self.folds - 1}, "
                "or raise data.folds.",
            )
        return self

    @model_validator(mode="after")
    def _check_ignore(self) -> Self:
        for name, values in {"the background": (0,), **(self.classes or {})}.items():
            if self.ignore in values:
                raise ConflictError(
                    "ignore", f"{self.ignore} is a value of {name}. Ignore a value that is unused."
                )
        return self

    @model_validator(mode="after")
    def _check_channels(self) -> Self:
        if not isinstance(self.images, dict):
            return self
        for key, setting in (("modality", self.modality), ("window", self.window)):
            for name in setting if isinstance(setting, dict) else ():
                if name not in self.images:
                    raise ConflictError(
                        key, f"there is no channel {name!r}. Choose from {listed(self.images)}."
                    )
        return self


class ModelConfig(Section):
    """The network."""

    type: Annotated[Literal["unet3d", "unet2.5d"], choice("unet3d", "unet2.5d")] = "unet3d"
    """A 3D U-Net on patches, or a 2D one on a few neighbouring slices."""
    slices: Annotated[int, whole(1)] = DEFAULT_SLICES
    """2.5D only: an odd number of slices in, for the middle one out. 1 is plain 2D."""
    features: Annotated[Auto | tuple[int, ...], several(whole(1), 2, 10).or_auto()] = "auto"
    """The width of each level, from the top."""
    norm: Annotated[Literal["instance", "batch", "group"], choice("instance", "batch", "group")] = (
        "instance"
    )
    """The normalisation after each convolution."""
    residual: Annotated[Auto | bool, SWITCH.or_auto()] = "auto"
    """Whether blocks have residual connections."""

    @model_validator(mode="after")
    def _check_slices(self) -> Self:
        if self.slices % 2 == 0:
            raise ConflictError("slices", f"{self.slices} have no middle one. Give an odd number.")
        if self.type == "unet3d" and self.slices != DEFAULT_SLICES:
            raise ConflictError("slices", "is for 2.5D. Set model.type: unet2.5d, or leave it out.")
        return self


class LossConfig(Section):
    """What training minimises."""

    type: Annotated[
        Literal["dice_ce", "dice", "generalized_dice", "dice_focal", "tversky"],
        choice(
            *("dice_ce", "dice", "generalized_dice", "dice_focal", "tversky"),
            generaliseddice="generalized_dice",
        ),
    ] = "dice_ce"
    """The loss. dice_ce and dice_focal have two terms, the rest one."""
    activation: Annotated[
        Literal["auto", "softmax", "sigmoid"], choice("auto", "softmax", "sigmoid")
    ] = "auto"
    """Softmax, or sigmoid for one class and for classes that overlap."""
    batch_dice: Annotated[Auto | bool, SWITCH.or_auto()] = "auto"
    """Whether Dice sums over the batch, and not by sample."""
    weights: Annotated[
        Literal["auto", "learned"] | tuple[float, ...],
        several(scans.WEIGHT, 1, 2).or_words(auto="auto", learned="learned"),
    ] = "auto"
    """A number for each term of the loss, or `learned`."""

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        terms = 2 if self.type in ("dice_ce", "dice_focal") else 1
        if self.weights == "learned" and terms == 1:
            raise ConflictError(
                "weights",
                f"`learned` balances two terms, and {self.type} has one. "
                "Use dice_ce or dice_focal, or leave the weights out.",
            )
        if isinstance(self.weights, tuple) and (
            len(self.weights) != terms or not any(self.weights)
        ):
            raise ConflictError(
                "weights",
                f"found {list(self.weights)}. Give a number for each term of {self.type}, "
                f"which has {terms}; not all may be zero.",
            )
        return self


class TrainConfig(Section):
    """The budget and the recipe."""

    time: Annotated[float | None, DURATION] = None
    """The time for each fold, such as 10m or 1h30m. Default: 1h, unless steps or epochs is set."""
    steps: Annotated[int | None, whole(1)] = None
    """A budget in updates, instead of time."""
    epochs: Annotated[int | None, whole(1)] = None
    """A budget in epochs of 250 steps, instead of time."""
    patch: Annotated[Auto | tuple[int, ...], several(whole(1), 1, 3).or_auto()] = "auto"
    """Voxels a patch: the in-plane axes, then in 3D the slice axis."""
    batch_size: Annotated[Auto | int, whole(1).or_auto()] = "auto"
    """Patches, or slices, in one update."""
    optimizer: Annotated[
        Literal["auto", "muon", "adamw", "adam", "sgd"],
        choice("auto", "muon", "adamw", "adam", "sgd"),
    ] = "auto"
    """The optimiser."""
    lr: Annotated[Auto | float, POSITIVE.or_auto()] = "auto"
    """The peak learning rate."""
    augment: Annotated[
        Literal["auto", "none", "light", "strong"],
        choice("auto", "none", "light", "strong", false="none", no="none", off="none"),
    ] = "auto"
    """How much the patches are varied."""
    mirror: Annotated[
        Auto | tuple[Literal["LR", "AP", "SI"], ...], scans.MIRROR.or_words(auto="auto", none=())
    ] = "auto"
    """The anatomical axes along which patches may be mirrored."""
    init_from: Annotated[Path | None, PATH.or_words(none=None)] = None
    """A run or a model file to fine-tune."""

    @model_validator(mode="after")
    def _settle_budget(self) -> Self:
        given = [key for key in BUDGET_KEYS if getattr(self, key) is not None]
        if len(given) > 1:
            raise ConflictError(given[-1], f"train.{given[0]} is set too. Keep one budget.")
        if not given:
            vars(self)["time"] = DEFAULT_TIME_SECONDS
        return self


class EngineConfig(Section):
    """How the work is done. These may change when a run resumes."""

    device: Annotated[str, DEVICE] = "auto"
    """cuda, cuda:N, mps or cpu."""
    precision: Annotated[
        Literal["auto", "fp16", "bf16", "fp32"],
        choice("auto", "fp16", "bf16", "fp32", float16="fp16", bfloat16="bf16", float32="fp32"),
    ] = "auto"
    """The precision of activations. Weights stay in fp32."""
    memory: Annotated[Auto | int, SIZE.or_auto()] = "auto"
    """The most device memory to use, such as 16GB."""
    micro_batch: Annotated[Auto | int, whole(1).or_auto()] = "auto"
    """How many samples of a batch are on the device at once."""
    checkpoint_activations: Annotated[Auto | bool, SWITCH.or_auto()] = "auto"
    """Whether activations are computed again in the backward pass, to save memory."""
    offload_activations: Annotated[Auto | bool, SWITCH.or_auto()] = "auto"
    """Whether saved activations wait in host memory."""
    compile: Annotated[Auto | bool, SWITCH.or_auto()] = "auto"
    """Whether the network runs through torch.compile."""
    save_every: Annotated[float, DURATION] = 120.0
    """The time between checkpoints."""
    cache: Annotated[Auto | Path, PATH.or_auto()] = "auto"
    """The folder of preprocessed scans. Default: <output>/.cache."""
    tensorboard: Annotated[bool, SWITCH] = False
    """Whether the history is also written for TensorBoard."""


class Config(Section):
    """A segtrain config. `data: FOLDER` is a whole one."""

    name: Annotated[str, FOLDER_NAME] = "run"
    """The run is <output>/<name>. Default: the config file's stem."""
    output: Annotated[Path, PATH] = Field(default_factory=lambda: Path.cwd() / "runs")
    """The folder of runs, relative to the working directory. Default: runs."""
    seed: Annotated[int, whole(0, 2**32 - 1)] = 0
    """Decides the folds, the first weights and every batch."""
    data: DataConfig
    model: ModelConfig = Field(default_factory=ModelConfig)
    loss: LossConfig = Field(default_factory=LossConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)
    engine: EngineConfig = Field(default_factory=EngineConfig)
    _fold_is_overridden: bool = PrivateAttr(False)

    @property
    def is_one_fold(self) -> bool:
        """Whether `--cv` is narrowed to `data.fold`: by an override, and never by the file."""
        return self._fold_is_overridden

    @model_validator(mode="after")
    def _settle_axes(self) -> Self:
        axes = 3 if self.model.type == "unet3d" else 2
        patch, spacing = self.train.patch, self.data.spacing
        if isinstance(patch, tuple) and len(patch) == 1:
            vars(self)["train"] = self.train.model_copy(update={"patch": patch * axes})
        elif isinstance(patch, tuple) and len(patch) != axes:
            raise ConflictError(
                "train.patch",
                f"found {len(patch)} numbers, and {self.model.type} takes {axes}. "
                f"Give {axes}, or one for every axis.",
            )
        if isinstance(spacing, tuple) and len(spacing) < axes:
            raise ConflictError(
                "data.spacing", "found 2 numbers, and unet3d takes 3. Add the slice spacing."
            )
        return self

    @model_validator(mode="after")
    def _check_activation(self) -> Self:
        classes = (self.data.classes or {}) if self.loss.activation == "softmax" else {}
        for (name, values), (other, others) in combinations(classes.items(), 2):
            if set(values) & set(others):
                raise ConflictError(
                    "loss.activation",
                    f"softmax gives a voxel one class, but {name} and {other} overlap. "
                    "Use sigmoid or auto.",
                )
        return self
