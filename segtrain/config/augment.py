"""`train.augment` as a mapping: a preset, and the transforms that differ from it."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, model_validator
from pydantic_core import PydanticKnownError

from segtrain.config.values import NUMBER, Auto, Number, as_choice, as_items, choices, shown
from segtrain.plan import Augmentation

Preset = Literal[Auto, Augmentation]
# The lowest and highest value of each transform's parameter.
LIMITS = {
    "rotation": (-180, 180),
    "scale": (0.25, 4),
    "class_contrast": (0, 2),
    "remap": (0, 4),
    "texture": (0, 1),
    "bias": (0, 1),
    "noise": (0, 2),
    "blur": (0.1, 2),
    "brightness": (-2, 2),
    "contrast": (0.1, 4),
    "resolution": (0.1, 1),
    "gamma": (0.1, 4),
}


class TransformConfig(BaseModel, frozen=True, extra="forbid"):
    """One transform's settings. Those that are not set follow the preset."""

    probability: Annotated[float, Field(ge=0, le=1), NUMBER] | None = None
    range: Annotated[tuple[Number, Number], BeforeValidator(as_items)] | None = None


def _as_transform(value: Any) -> Any:
    """Expand the short forms of a transform's settings: true, false or a range."""
    if isinstance(value, Mapping):
        if value.keys() - TransformConfig.model_fields.keys():
            raise ValueError(f"found the keys {list(value)}. Give a probability, a range or both.")
        return value
    if as_choice(value, ["none"]) == "none":
        return {"probability": 0}
    if str(value).lower() in ("true", "yes", "on"):
        return {}
    if len(as_items(value)) != 2:
        raise ValueError(f"found {shown(value)}. Give true, false, or a range such as [0.9, 1.1].")
    return {"range": value}


Transform = (
    Annotated[TransformConfig, BeforeValidator(_as_transform, bool | list[float] | TransformConfig)]
    | None
)


class AugmentConfig(BaseModel, frozen=True, extra="forbid", use_attribute_docstrings=True):
    """Each transform is `true`, `false`, a range, or `{probability: P, range: [LOW, HIGH]}`."""

    preset: Annotated[Preset, BeforeValidator(lambda word: as_choice(word, choices(Preset)))] = (
        "auto"
    )
    """The preset for the transforms that are not named."""
    rotation: Transform = None
    """The angle in degrees."""
    scale: Transform = None
    """The factor on a patch's field of view along each axis."""
    class_contrast: Transform = None
    """MR only: each class's own intensity shift, in standard deviations."""
    remap: Transform = None
    """MR only: the strength of a random intensity curve. From about 1, it is not monotonic."""
    texture: Transform = None
    """MR only: the weight of a randomly convolved copy of the image."""
    bias: Transform = None
    """MR only: the standard deviation of the log bias field."""
    noise: Transform = None
    """The standard deviation, relative to the scan's."""
    blur: Transform = None
    """The Gaussian's standard deviation in voxels."""
    brightness: Transform = None
    """The intensity shift, in standard deviations."""
    contrast: Transform = None
    """The factor on the intensities."""
    resolution: Transform = None
    """The fraction of voxels kept along each axis."""
    gamma: Transform = None
    """The exponent on the intensities."""

    @property
    def changes(self) -> dict[str, TransformConfig]:
        """The transforms that were set, by name."""
        return {name: change for name, change in self if isinstance(change, TransformConfig)}

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, value: Any) -> Any:
        if not isinstance(value, Mapping | cls):
            # With this error type, the loader's message lists the presets.
            raise PydanticKnownError("dict_type")
        for key in dict(value).keys() - cls.model_fields.keys():
            raise ValueError(f"there is no key {key}. Choose from {', '.join(cls.model_fields)}.")
        return value

    @model_validator(mode="after")
    def _ranges_within_limits(self) -> "AugmentConfig":
        for name, change in self.changes.items():
            low, high = LIMITS[name]
            if change.range and not low <= change.range[0] <= change.range[1] <= high:
                raise ValueError(
                    f"the range of {name} is {list(change.range)}. Give the lower end first, and "
                    f"both from {low} to {high}."
                )
        return self
