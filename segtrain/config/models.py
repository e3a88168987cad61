"""Every key of a config, with its default, and the settings that cannot work together."""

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

AskedModality = Literal[Auto, plan.Modality]
Conflicts = Iterator[tuple[str, str]]  # the key at fault, and why
BUDGET_KEYS = ("time", "steps", "epochs")
DEFAULT_SLICES = 3
# The keys whose None can also be written as a word.
WORD_FOR_NONE = dict.fromkeys(("table", "ignore", "init_from"), "none")
WORD_FOR_NONE |= dict.fromkeys(("classes", "window"), "auto")


class ConflictError(ValueError):
    """A setting that cannot work with another. `key` is dotted, from the model that raises."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class Section(BaseModel):
    """Keys for which null means the default, and whose choices may be spelt loosely."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        nulls = {key for key in cls.model_fields if given.get(key) is None}
        return cls._implied(given) | {
            key: value for key, value in given.items() if key not in nulls
        }

    @classmethod
    def _implied(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """The defaults that depend on other keys."""
        return {}

    @field_validator("*", mode="before")
    @classmethod
    def _read_words(cls, given: Any, info: ValidationInfo) -> Any:
        key = str(info.field_name)
        given = given.strip() if isinstance(given, str) else given
        if isinstance(given, str) and given.lower() == WORD_FOR_NONE.get(key):
            return None
        return values.as_choice(given, values.choices(cls.model_fields[key].annotation))

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        for key, message in self._conflicts():
            raise ConflictError(key, message)
        return self

    def _conflicts(self) -> Conflicts:
        yield from ()

    def __eq__(self, other: object) -> bool:
        """Equal settings are equal, whether they were given or are defaults."""
        return type(self) is type(other) and vars(self) == vars(other)


class DataConfig(Section):
    """Where the scans are, and how to read them."""

    root: values.AbsolutePath = Field(default_factory=Path.cwd)
    """The folder that patterns start from. A Decathlon or nnU-Net folder needs nothing more."""
    table: values.AbsolutePath | None = None
    """A CSV or TSV file with a row a case. Its `split` column overrides the folds."""
    images: values.PathPattern | ByChannel[values.PathPattern] | None = None
    """A pattern such as "{patient}/ct.nii.gz", or a pattern for each channel name."""
    labels: values.PathPattern | None = None
    """A pattern for the masks; with {class} in it, a file a class."""
    unlabelled: values.Unlabelled = False
    """Scans with no mask to learn from too: a folder, a pattern, or a pattern for each channel.
    `true` takes the data's own scans that have no mask, such as rows with an empty label cell."""
    exclude: values.Exclude = Field(default_factory=dict)
    """Cases to leave out, by column or field; a plain list is of case ids."""
    group: Literal["none"] | values.Text | None = None
    """The patient: a column, a field, or an id's pattern such as "{patient}_*". `none` says that
    every case stands alone. Default: a patient or subject column, else DICOM's Patient ID."""
    split: Literal["auto", "none", "legacy"] | values.Text = "auto"
    """The column or field that says train, val or test. `auto` follows any column or folder that
    does, and `none` uses test cases like any other. `legacy` splits as formats 1 and 2 did."""
    classes: values.Classes | None = None
    """Each class's mask values, or ROI or segment names. Default: all that are found."""
    ignore: Annotated[int, Field(ge=-(2**31), le=2**31 - 1), NUMBER] | None = None
    """The mask value of voxels that were not labelled."""
    missing_labels: plan.MissingLabels | None = None
    """What a class is in a case with no file, ROI or segment for it: absent, or only not drawn.
    It has no default, and is asked for if there is such a case."""
    align: plan.Align = "world"
    """How masks meet images: in patient space, or by index if they have no geometry."""
    modality: AskedModality | ByChannel[AskedModality] = "auto"
    """Decides how intensities are normalised. It may be given by channel."""
    window: IntensityWindow | ByChannel[IntensityWindow] | None = None
    """The intensities to keep. It may be given by channel."""
    suv: bool = False
    """Whether DICOM PET is converted to body-weight SUV, in training and in prediction."""
    spacing: Literal["auto", "native"] | values.Spacing = "auto"
    """Millimetres a voxel: the in-plane axes, then the slice axis."""
    folds: Annotated[int, Field(ge=2, le=2**31 - 1), NUMBER] = 5
    """How many folds the cases are divided into."""
    fold: Literal["all"] | Annotated[int, Field(ge=0), NUMBER] = 0
    """The fold to hold out, from 0. `all` holds nothing out."""
    split_seed: Annotated[int, Field(ge=0, le=2**32 - 1), NUMBER] = 0
    """Decides the folds."""

    @property
    def group_column(self) -> str | None:
        return None if self.group == "none" else self.group

    @property
    def doubt(self) -> Literal["error", "warning"]:
        """How grave a likely leak or wrong label is. A run that began with one can be finished."""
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
    """3D on patches, or 2D on a few neighbouring slices. `auto` goes by spacing and budget."""
    network: Literal["unet", plan.MonaiNetwork] | Reference = "unet"
    """segtrain's U-Net, one of MONAI's, or your own: package.module:factory or file.py:factory."""
    options: Options = Field(default={})
    """More arguments for a network other than the U-Net."""
    slices: Count = DEFAULT_SLICES
    """2.5D only: an odd number of slices in, for the middle one out. 1 is plain 2D."""
    features: Auto | values.Features = "auto"
    """The width of each level, from the top."""
    norm: plan.Norm = "instance"
    """The normalisation after each convolution."""
    residual: Auto | bool = "auto"
    """Whether blocks have residual connections."""

    def _conflicts(self) -> Conflicts:
        if self.slices % 2 == 0:
            yield "slices", f"{self.slices} have no middle one. Give an odd number."
        if self.type == "unet3d" and self.slices != DEFAULT_SLICES:
            yield "slices", "is for 2.5D. Set model.type: unet2.5d, or leave it out."
        if self.network == "unet" and self.options:
            yield "options", "the U-Net takes none. Set model.network, or leave them out."
        for key in sorted(self.options.keys() & {"spatial_dims", "in_channels", "out_channels"}):
            yield "options", f"{key} follows from the data and model.type. Leave it out."
        for key in ("features", "norm", "residual") if self.network != "unet" else ():
            if getattr(self, key) != ModelConfig.model_fields[key].default:
                yield key, "is for the U-Net. Give this network's own arguments in model.options."


class LossConfig(Section):
    """What training minimises."""

    type: plan.LossType | Reference = "dice_ce"
    """One of segtrain's losses, or your own: package.module:factory or file.py:factory."""
    options: Options = Field(default={})
    """The arguments of your own loss's factory."""
    class_weights: values.ClassWeights | None = None
    """How much each class counts, by its name. Any other, and the background, weighs 1."""
    activation: Literal[Auto, plan.Activation] = "auto"
    """Softmax, or sigmoid for one class and for classes that overlap."""
    batch_dice: Auto | bool = "auto"
    """Whether Dice sums over the batch, and not by sample."""
    weights: Literal["auto", "learned"] | values.Weights = "auto"
    """A number for each term of the loss, or `learned`."""

    def _conflicts(self) -> Conflicts:
        if is_reference(self.type):
            for key in ("class_weights", "batch_dice", "weights"):
                if getattr(self, key) != LossConfig.model_fields[key].default:
                    yield key, "is for segtrain's losses. Give this one's own in loss.options."
        elif self.options:
            yield "options", f"{self.type} takes none. They are for a loss of your own."
        weights, terms = self.weights, 2 if self.type in get_args(plan.TwoTermLoss) else 1
        if weights == "learned" and terms == 1:
            remedy = f"Use {' or '.join(get_args(plan.TwoTermLoss))}, or leave the weights out."
            yield "weights", f"`learned` balances two terms, and {self.type} has one. {remedy}"
        if isinstance(weights, tuple) and (len(weights) != terms or not any(weights)):
            remedy = f"Give a number for each term of {self.type}, which has {terms}"
            yield "weights", f"found {list(weights)}. {remedy}; not all may be zero."


class TrainConfig(Section):
    """The budget and the recipe."""

    time: values.Duration | None = 3600.0
    """The time for each fold, such as 10m or 1h30m. Default: 1h, unless steps or epochs is set."""
    steps: Count | None = None
    """A budget in updates, instead of time."""
    epochs: Count | None = None
    """A budget in epochs of 250 steps, instead of time."""
    patch: Auto | values.Patch = "auto"
    """Voxels a patch: the in-plane axes, then in 3D the slice axis."""
    batch_size: Auto | Count = "auto"
    """Patches, or slices, in one update."""
    optimizer: Literal[Auto, plan.OptimizerName] = "auto"
    """The optimiser."""
    lr: Auto | values.Positive = "auto"
    """The peak learning rate."""
    augment: Preset | AugmentConfig = "auto"
    """How much the patches are varied. `robust` also changes contrast as another scanner would.
    A mapping takes a `preset`, and switches single changes on or off or sets their ranges."""
    mirror: Auto | values.Mirror = "auto"
    """The anatomical axes along which patches may be mirrored."""
    init_from: values.AbsolutePath | None = None
    """A run or a model file to fine-tune."""

    @classmethod
    def _implied(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"time": None} if given.get("steps") or given.get("epochs") else {}

    def _conflicts(self) -> Conflicts:
        given = [key for key in BUDGET_KEYS if getattr(self, key) is not None]
        if len(given) > 1:
            yield given[-1], f"train.{given[0]} is set too. Keep one budget."


class EngineConfig(Section):
    """How the work is done. These may change when a run resumes."""

    device: values.DeviceName = "auto"
    """cuda, cuda:N, mps or cpu."""
    precision: Literal["auto", "fp16", "bf16", "fp32"] = "auto"
    """The precision of activations. Weights stay in fp32."""
    memory: Auto | values.Size = "auto"
    """The most device memory to use, such as 16GB."""
    micro_batch: Auto | Count = "auto"
    """How many samples of a batch are on the device at once."""
    checkpoint_activations: Auto | bool = "auto"
    """Whether activations are computed again in the backward pass, to save memory."""
    offload_activations: Auto | bool = "auto"
    """Whether saved activations wait in host memory."""
    compile: Auto | bool = "auto"
    """Whether the network runs through torch.compile."""
    save_every: values.Duration = 120.0
    """The time between checkpoints."""
    cache: Auto | values.AbsolutePath = "auto"
    """The folder of preprocessed scans. Default: <output>/.cache."""
    tensorboard: bool = False
    """Whether the history is also written for TensorBoard."""


class Config(Section):
    """A segtrain config. `data: FOLDER` is a whole one."""

    name: values.RunName = "run"
    """The run is <output>/<name>. Default: the config file's stem."""
    output: values.AbsolutePath = Field(default_factory=lambda: Path.cwd() / "runs")
    """The folder of runs, relative to the working directory. Default: runs."""
    seed: Annotated[int, Field(ge=0, le=2**32 - 1), NUMBER] = 0
    """Decides the first weights and every batch, but not the folds."""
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
        """Whether `--cv` is narrowed to `data.fold`: by an override, and never by the file."""
        return self._fold_is_overridden

    @field_validator("train")
    @classmethod
    def _patch_for_each_axis(cls, train: TrainConfig, info: ValidationInfo) -> TrainConfig:
        if train.patch == "auto" or not (model := info.data.get("model")):
            return train
        if model.type == "auto":
            return train
        axes = 3 if model.type == "unet3d" else 2
        patch = train.patch * axes if len(train.patch) == 1 else train.patch
        if len(patch) != axes:
            found = f"found {len(patch)} numbers, and {model.type} takes {axes}."
            raise ConflictError("patch", f"{found} Give {axes}, or one for every axis.")
        return train.model_copy(update={"patch": patch})

    def _conflicts(self) -> Conflicts:
        spacing, classes = self.data.spacing, self.data.classes or {}
        if self.model.type == "unet3d" and isinstance(spacing, tuple) and len(spacing) < 3:
            yield "data.spacing", "found 2 numbers, and unet3d takes 3. Add the slice spacing."
        for name, other in combinations(classes, 2):
            if self.loss.activation == "softmax" and set(classes[name]) & set(classes[other]):
                found = f"softmax gives a voxel one class, but {name} and {other} overlap."
                yield "loss.activation", f"{found} Use sigmoid or auto."
