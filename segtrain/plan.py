"""The plan: a run's settings with every `auto` resolved, stored in plan.json and the model file.

In memory, every value by axis is in array order: (slice, row, column). Users give and read such
values the other way round, in-plane axes first, so they are reversed on their way to and from JSON.
"""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    PlainSerializer,
    ValidationError,
    ValidationInfo,
)

from segtrain.geometry import Axis, Grid, axes_of, working_axes

FORMAT_VERSION = 3
# A pool scan is used if the teacher misses at most this fraction of the expected classes.
MAX_MISSED_SHARE = 0.2

T = TypeVar("T")
Modality = Literal["ct", "mr", "pet"]
Align = Literal["world", "index"]
Arrangement = Literal["exclusive", "nested", "overlapping"]
MissingLabels = Literal["absent", "unknown"]
Norm = Literal["instance", "batch", "group"]
MonaiNetwork = Literal["segresnet", "mednext"]
TwoTermLoss = Literal["dice_ce", "dice_focal"]
LossType = Literal[TwoTermLoss, "dice", "generalized_dice", "tversky"]
Activation = Literal["softmax", "sigmoid"]
OptimizerName = Literal["muon", "adamw", "adam", "sgd"]
Augmentation = Literal["none", "light", "strong", "robust"]
Postprocess = Literal["auto", "none", "largest"]
Overlap = float | Literal["auto"]
ArrayAxis = Literal["slice", "row", "column"]
LabelSource = int | str  # a mask's value, or the name of an ROI, a segment or a class's file


def _from_user_order(values: tuple[T, ...], info: ValidationInfo) -> tuple[T, ...]:
    return values[::-1] if info.mode == "json" else values


ByAxis = Annotated[
    tuple[T, ...],
    AfterValidator(_from_user_order),
    PlainSerializer(lambda values: list(values[::-1]), when_used="json"),
]


def format_axes(values: Iterable[float | None]) -> str:
    """Format values in array order for users, with the slice axis last: `128 x 128 x 64`."""
    texts = ["native" if value is None else f"{value:.4g}" for value in values]
    return " x ".join(reversed(texts))


class Frozen(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", validate_by_name=True, serialize_by_alias=True
    )

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    @classmethod
    def read_if_valid(cls, path: Path) -> Self | None:
        """Read a JSON file, or return None if it is missing or corrupted."""
        try:
            return cls.model_validate_json(path.read_bytes())
        except (OSError, ValidationError):
            return None


class Factory(Frozen):
    """A function or class that makes a network or a loss, and its arguments."""

    reference: str  # `package.module:name` or `/path/file.py:name`
    options: dict[str, JsonValue] = Field(default_factory=dict)
    checksum: str = ""  # of the file, when training began

    @property
    def file(self) -> Path | None:
        home = self.reference.rpartition(":")[0]
        return Path(home) if home.endswith(".py") else None

    @property
    def name(self) -> str:
        """The reference without its folder, which changes when a project moves."""
        return self.reference.replace("\\", "/").rpartition("/")[2]

    def __hash__(self) -> int:
        return hash(self.reference)


class Scaling(Frozen):
    """Intensity normalisation: clip to [low, high], z-score, and optionally apply asinh."""

    low: float
    high: float
    mean: float
    deviation: float  # the standard deviation
    asinh: bool = False  # compresses extreme values without clipping them


class Channel(Frozen):
    name: str
    modality: Modality
    scaling: Scaling | None  # None: a z-score of each scan
    nonzero_only: bool = False  # zeros are outside the body: left out of the mean, and kept zero
    unit_range: bool = False  # in place of a z-score, each scan's own range becomes 0 to 1


class FileReading(Frozen):
    """How scan files are interpreted. A model always reads them as it did in training."""

    true_values: bool = True  # padding is blanked, and value mappings are applied
    suv: bool = False  # PET is converted to body-weight SUV
    true_positions: bool = True  # NRRD's and MetaImage's units and spaces are applied
    true_decay: bool = True  # for SUV, a scan's start comes from vendors' tags or frame times too


TRUE_READING = FileReading()


class Interpolation(Frozen):
    """Splines of this order, but of `coarse_order` along an axis much coarser than the rest."""

    order: int
    coarse_order: int = 0
    coarse_ratio: float | None = 3  # how much coarser. None treats all axes alike.


class NnunetPreprocessing(Frozen):
    """Where a model that nnU-Net trained departs from segtrain's preprocessing."""

    file_axes: ByAxis[int]  # which of a file's (i, j, k) each axis of the working grid is
    orientation: str | None = None  # such as RAS, if scans are reoriented first
    reader: Literal["itk", "nibabel"] | None = None  # gives the spacing; None uses the affine
    image: Interpolation
    scores: Interpolation  # linear, but nearest neighbour along a coarse axis


class Preprocessing(Frozen):
    channels: tuple[Channel, ...]
    slice_axis: Axis  # for scans that have no single coarsest axis
    spacing_mm: ByAxis[float | None]  # None keeps each scan's own
    reading: FileReading = FileReading()
    units: tuple[tuple[str, ...], ...] = ()  # by channel, from the training scans' headers
    nnunet: NnunetPreprocessing | None = None
    crop_zeros: bool = True  # borders that are zero in every channel are cropped
    air_channel: int | None = None  # the CT channel by which air is cropped, if any
    thin_slices: bool = True  # use `slice_axis` when two axes tie for coarsest

    def axes(self, grid: Grid) -> tuple[Axis, ...]:
        """The anatomical axes of a scan's working grid, unless its file's order decides them."""
        if self.nnunet and self.nnunet.orientation:
            return tuple(axes_of(self.nnunet.orientation)[axis] for axis in self.nnunet.file_axes)
        if self.thin_slices and len(grid.coarsest_axes()) > 1:
            return working_axes(self.slice_axis)
        return working_axes(grid.slice_axis(self.slice_axis))


class Target(Frozen):
    """A class to be learned."""

    name: str
    sources: tuple[LabelSource, ...]
    value: int  # what predictions hold for it
    inside: tuple[int, ...] = ()  # the classes that contain it


class LabelSchema(Frozen):
    """The classes, and whether they exclude, contain or overlap one another."""

    classes: tuple[Target, ...]
    arrangement: Arrangement = "exclusive"
    ignore: int | None = None
    missing: MissingLabels = "absent"  # what a class is in a case with no file or ROI for it
    precedence: tuple[int, ...] = ()  # if given, predictions are painted in this order

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(target.name for target in self.classes)

    def has_unknown_classes(self, has_pool: bool) -> bool:
        """Whether a sample may lack a class that no one annotated, or that the teacher missed."""
        return self.missing == "unknown" or (has_pool and MAX_MISSED_SHARE * len(self.classes) >= 1)

    def values_of(self, number: int) -> tuple[int, ...]:
        """The values that a class has in a prediction: its own, and those of the classes in it."""
        inner = (other.value for other in self.classes if number in other.inside)
        return self.classes[number].value, *inner

    @property
    def painting_order(self) -> list[int]:
        """The class numbers, outer ones first, so that an inner class paints over its parent."""
        return sorted(range(len(self.classes)), key=lambda n: len(self.classes[n].inside))


class Stage(Frozen):
    """One resolution of the U-Net. In 2.5D, the kernel and stride are 1 along the slice axis."""

    features: int
    kernel: ByAxis[int]
    stride: ByAxis[int]
    encoder_depth: int  # convolutions, or residual blocks of two
    decoder_depth: int


class External(Frozen):
    """A network that a factory builds, and what a dry run found out about it."""

    factory: Factory
    divisors: ByAxis[int] = (1, 1, 1)
    least_patch: ByAxis[int] = (1, 1, 1)
    width: int = 0  # the features of a U-Net that needs as much memory to predict
    is_random: bool = False  # in training, as with dropout
    can_checkpoint: bool = True
    unused: tuple[str, ...] = ()  # the weights that the first output does not depend on
    frozen: tuple[str, ...] = ()  # the weights that the factory froze


class Network(Frozen):
    in_channels: int
    out_channels: int
    slices: int | None  # how many a 2.5D network sees; None in 3D
    stages: tuple[Stage, ...]
    norm: Norm = "instance"
    residual: bool = False
    nnunet_blocks: bool = False
    external: External | None = None  # then there are no stages

    @property
    def name(self) -> str:
        """The network's name, as in `model.network`."""
        return self.external.factory.name if self.external else "unet"

    @property
    def custom_factory(self) -> Factory | None:
        """The user's factory, or None for a built-in network."""
        if self.external and self.external.factory.reference not in get_args(MonaiNetwork):
            return self.external.factory
        return None

    def with_factory(self, factory: Factory) -> Self:
        assert self.external is not None
        return self.replace(external=self.external.replace(factory=factory))

    @property
    def is_random(self) -> bool:
        return self.external is not None and self.external.is_random

    @property
    def width(self) -> int:
        """The features at full resolution."""
        return self.external.width if self.external else self.stages[0].features

    def output_shape(self, patch: Sequence[int]) -> tuple[int, ...]:
        return (1, *patch[1:]) if self.slices else tuple(patch)

    @property
    def spatial_axes(self) -> slice:
        """The axes of a patch that the network convolves along."""
        return slice(1, 3) if self.slices else slice(0, 3)

    @property
    def divisors(self) -> tuple[int, ...]:
        """What a patch's size must be a multiple of."""
        if self.external:
            return self.external.divisors
        return tuple(math.prod(stage.stride[axis] for stage in self.stages) for axis in range(3))

    @property
    def dry_run_patch(self) -> tuple[int, ...]:
        """A small patch size that the network accepts."""
        sides = [2 * divisor for divisor in self.divisors]
        if self.external and self.custom_factory:
            sides = list(self.external.least_patch)
        return (self.slices or sides[0], *sides[1:])

    def __str__(self) -> str:
        dimensions = "2.5D" if self.slices else "3D"
        if self.external:
            return f"{dimensions} {self.name}"
        return f"{dimensions} U-Net of {self.width} to {self.stages[-1].features} features"


class LossCode(Frozen):
    """A loss that the user's factory makes, and what a dry run found out about it."""

    factory: Factory
    is_planar: bool  # in 2.5D, it is given no slice axis
    splits: bool = True  # whether its mean over micro-batches equals the whole batch's loss
    is_random: bool = False


class Objective(Frozen):
    type: Literal[LossType, "own"]
    activation: Activation
    batch_dice: bool
    weights: tuple[float, ...] | Literal["learned"]
    class_weights: tuple[float, ...] | None = None  # by class; the background weighs 1
    boost_below: float = 0.0  # A class with a lower overlap score gets a stronger gradient.
    own: LossCode | None = None


class Change(Frozen):
    """One kind of augmentation: the share of samples that get it, and its parameter's range."""

    probability: float
    low: float
    high: float


class SelfTrainingSpec(Frozen):
    """How unlabelled scans are learned from."""

    scans: int  # how many of them are used
    rounds: tuple[float, ...]  # when they are labelled, as fractions of the budget
    scans_per_round: int  # at most
    pool_share: float  # the fraction of samples from them, once there are pseudo-labels
    pasted_share: float  # the fraction of samples that mix a labelled and an unlabelled scan
    ignored_background: float  # background voxels ignored for each uncertain foreground voxel


class Recipe(Frozen):
    """How the network is trained."""

    batch_size: int
    optimizer: OptimizerName
    lr: float
    weight_decay: float
    clip_norm: float
    warmup_steps: int
    augment: Augmentation
    mirror: tuple[Axis | ArrayAxis, ...]  # an imported model knows only its array's axes
    validation_batches: int
    anywhere_one_in: int = 2  # One sample in so many is random. The rest hold foreground.
    changes: dict[str, Change] = Field(default_factory=dict)  # overrides of the preset
    self_training: SelfTrainingSpec | None = None


class TrainingRange(Frozen):
    """The range of the training scans, to tell when a new scan is unlike them. Empty if unknown."""

    spacing_mm: tuple[ByAxis[float], ByAxis[float]]
    extent_mm: tuple[ByAxis[float], ByAxis[float]]
    intensity: tuple[tuple[float, float, float, float], ...]  # by channel: ranges of low and high
    orientations: tuple[str, ...] = ()  # how they were stored, if the model depends on that


class Decision(Frozen):
    setting: str
    value: str
    reason: str


class SplitManifest(Frozen):
    """The cases on each side of the split: a digest of the content, by case id."""

    train: dict[str, str]
    val: dict[str, str]
    unlabelled: dict[str, str] = Field(default_factory=dict)


class Plan(Frozen):
    format_version: int = FORMAT_VERSION
    seed: int
    preprocessing: Preprocessing
    labelling: LabelSchema
    network: Network
    patch: ByAxis[int]  # in 2.5D, as deep as the network's slices
    loss: Objective
    recipe: Recipe
    training_range: TrainingRange = Field(
        validation_alias="familiar", serialization_alias="familiar"
    )
    largest_component_only: tuple[int, ...] = ()  # classes; chosen after training
    layout: tuple[str, ...] = ()  # by channel, the pattern of its files below the data's folder
    decisions: tuple[Decision, ...] = ()
    split: SplitManifest | None = None  # left out of model files
    folds: int = 0  # of a cross-validation; recorded so that a deleted fold is noticed

    @property
    def has_custom_code(self) -> bool:
        """Whether the network or the loss is custom."""
        return self.network.custom_factory is not None or self.loss.own is not None

    @property
    def is_random(self) -> bool:
        """Whether a step draws random numbers of its own, as dropout does."""
        return self.network.is_random or (self.loss.own is not None and self.loss.own.is_random)

    @property
    def has_unknown_classes(self) -> bool:
        return self.labelling.has_unknown_classes(has_pool=self.recipe.self_training is not None)

    @property
    def label_layers(self) -> int:
        """The channels of a batch's labels: one for softmax, and one for each class for sigmoid."""
        return 1 if self.loss.activation == "softmax" else len(self.labelling.classes)
