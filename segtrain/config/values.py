"""The types of config values, with parsers for the spellings that pydantic does not accept."""

import os
import re
from collections.abc import Callable, Mapping
from itertools import combinations
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, PlainValidator

from segtrain.errors import InputError
from segtrain.files import safe_name
from segtrain.geometry import Axis
from segtrain.units import format_bytes, format_duration, parse_bytes, parse_duration

T = TypeVar("T")
DEVICES = r"^(auto|cpu|mps|cuda(:\d+)?)$"
# Other accepted spellings of a choice, for any key that has that choice.
SYNONYMS = {
    "generalized_dice": ["generalised_dice"],
    "none": ["false", "no", "off"],
    "fp16": ["float16"],
    "bf16": ["bfloat16"],
    "fp32": ["float32"],
    "mr": ["mri"],
    "pet": ["pt"],
    "LR": ["RL"],
    "AP": ["PA"],
    "SI": ["IS"],
}


def choices(annotation: Any) -> list[str]:
    """Return the values of every `Literal` in a type."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [word for inner in get_args(annotation) for word in choices(inner)]


def as_choice(value: Any, words: list[str]) -> Any:
    """Return the word that matches `value`, ignoring case and punctuation, or else `value`."""

    def normalised(text: object) -> str:
        return re.sub(r"[\s_+.-]", "", str(text).lower())

    if isinstance(value, Mapping):
        return {name: as_choice(item, words) for name, item in value.items()}
    if not isinstance(value, str | bool):
        return value
    for word in words:
        if normalised(value) in map(normalised, [word, *SYNONYMS.get(word, [])]):
            return word
    return value


def shown(value: Any) -> str:
    """Describe a value for an error message."""
    if isinstance(value, Mapping | list | tuple):
        return "a mapping" if isinstance(value, Mapping) else "a list"
    return "nothing" if value is None else repr(value).removesuffix(".0")


def absolute_path(text: str, folder: Path = Path()) -> Path:
    """Resolve `text` relative to `folder`, accepting `~` and Windows' backslashes."""
    expanded = os.path.expanduser(text.replace("\\", "/"))  # noqa: PTH111 (pathlib can raise)
    return Path(os.path.realpath(folder / expanded))


def folder_name(text: str) -> str:
    """Make `text` a safe name for a run's folder. Unlike `safe_name`, it allows repeated dots."""
    single_dots = re.sub(r"\.+", ".", text)
    return text if safe_name(single_dots) == single_dots else safe_name(text or "run")


def _text(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float | Path):
        raise ValueError(f"found {shown(value)}. Give a single text value, in quotes if in doubt.")
    text = str(value).strip()
    if not text or re.search(r"[\x00-\x1f]", text):
        raise ValueError(f"found {shown(value)}. Give some text, on one line.")
    return text


def _number(value: Any) -> Any:
    """Parse a number. Unlike pydantic, accept 1e4 as an integer and a Unicode minus, not True."""
    try:
        return float(str(value).replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return str(value) if isinstance(value, bool) else value


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def as_items(value: Any) -> list[Any]:
    """Return the items of a list, a single value, or text such as `64,64,32` or `64x64x32`."""
    if isinstance(value, str):
        return re.split(r"\s*,\s*|(?<=\d)\s*[x\N{MULTIPLICATION SIGN}]\s*|\s+", value.strip("() "))
    return _as_list(value)


def _run_name(value: Any) -> str:
    name = _text(value)
    if name != folder_name(name):
        raise ValueError(
            f"{name!r} cannot name a folder. Try {folder_name(name)!r}; "
            "`output` says where that folder goes."
        )
    return name


def _device(value: Any) -> str:
    device = str(value).lower().replace(" ", "")
    if not re.fullmatch(DEVICES, device):
        raise ValueError(f"found {shown(value)}. Choose from auto, cuda, cuda:N, mps or cpu.")
    return device


def _pattern(value: Any) -> str:
    # YAML reads an unquoted {patient} as a mapping.
    if value is None or isinstance(value, Mapping | list | tuple):
        raise ValueError(
            f'found {shown(value)}. Give one pattern in quotes, such as "{{patient}}/ct.nii.gz". '
            "Images may be {NAME: PATTERN, ...}, and labels may have {class} for a file per class."
        )
    pattern = _text(value).replace("\\", "/")
    if re.search(r"[{}]", re.sub(r"\{[^{}/]+\}", "", pattern)):
        raise ValueError(f"{pattern!r} has an unmatched brace. Write each field as {{name}}.")
    return pattern


def _as_bool(value: Any) -> Any:
    words = {"true": True, "yes": True, "false": False, "no": False, "none": False}
    return words.get(value.lower(), value) if isinstance(value, str) else value


def _named_classes(value: Any) -> Any:
    return value if isinstance(value, Mapping) else {_text(name): name for name in _as_list(value)}


def _foreground(listed: dict[str, tuple[int | str, ...]]) -> dict[str, tuple[int | str, ...]]:
    """Drop the background and repeated values, and refuse classes that are empty or identical."""
    classes = {
        name: tuple(dict.fromkeys(values)) for name, values in listed.items() if set(values) != {0}
    }
    if not classes:
        raise ValueError("names no class but the background. Give some, as in {liver: 1}.")
    for name, values in classes.items():
        if not values:
            raise ValueError(f"{name} is an empty list. Give its mask values, or its ROI names.")
        if 0 in values:
            raise ValueError(f"{name} includes 0, which is the background. Leave 0 out.")
    for first, second in combinations(classes, 2):
        if set(classes[first]) == set(classes[second]):
            raise ValueError(f"{first} and {second} have the same values. Keep one of them.")
    return classes


def _by_class_name(value: Any) -> Any:
    if not isinstance(value, Mapping):
        raise ValueError(f"found {shown(value)}. Give them by class name, as in {{tumour: 3}}.")
    return value


def _by_column(value: Any) -> Any:
    return value if isinstance(value, Mapping) else {"id": value}


def _spacings(value: Any) -> list[Any]:
    if isinstance(value, str) and re.fullmatch(r"\s*\d+,\d+\s*(mm)?", value):
        raise ValueError(f"{value!r} may be one number or two. Write 1.5, or [1, 5].")
    items = as_items(value.replace("mm", "") if isinstance(value, str) else value)
    items = [item.removesuffix("mm") if isinstance(item, str) else item for item in items]
    return items * 3 if len(items) == 1 else items


def _axes(value: Any) -> list[Any]:
    if as_choice(value, ["none"]) == "none":
        return []
    return list(dict.fromkeys(as_choice(str(item), choices(Axis)) for item in as_items(value)))


def _with_unit(parse: Callable[[str], float]) -> BeforeValidator:
    """Make a validator from a parser of text such as `10m` or `16GB`."""

    def read(value: Any) -> float:
        try:
            return parse(str(value))
        except InputError as error:
            raise ValueError(str(error)) from error

    return BeforeValidator(read, str)


def _duration_text(seconds: float) -> str:
    """Format a duration so that it parses back to exactly the same value."""
    short = format_duration(seconds)
    return short if seconds >= 1 and parse_duration(short) == seconds else f"{seconds!r}s"


def _size_text(size: int) -> str:
    short = format_bytes(size)
    return short if parse_bytes(short) == size else f"{size} B"


# The second argument of a validator is the type that the JSON Schema tells editors to accept.
Names = int | str | list[int | str]
Auto = Literal["auto"]
Text = Annotated[str, PlainValidator(_text, str)]
RunName = Annotated[str, PlainValidator(_run_name, str | float)]
DeviceName = Annotated[str, PlainValidator(_device, Annotated[str, Field(pattern=DEVICES)])]
PathPattern = Annotated[str, PlainValidator(_pattern, str)]
AbsolutePath = Annotated[Path, BeforeValidator(lambda value: absolute_path(_text(value)), str)]
Duration = Annotated[
    float, _with_unit(parse_duration), PlainSerializer(_duration_text, when_used="json")
]
Size = Annotated[int, _with_unit(parse_bytes), PlainSerializer(_size_text, when_used="json")]

NUMBER = BeforeValidator(_number)
Number = Annotated[float, Field(allow_inf_nan=False), NUMBER]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), NUMBER]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False), NUMBER]
Count = Annotated[int, Field(ge=1, le=2**31 - 1), NUMBER]

Features = Annotated[
    tuple[Count, ...], Field(min_length=2, max_length=10), BeforeValidator(as_items)
]
Patch = Annotated[
    tuple[Count, ...],
    Field(min_length=1, max_length=3),
    BeforeValidator(as_items, Count | list[Count]),
]
Spacing = Annotated[
    tuple[Positive, ...],
    Field(min_length=1, max_length=3),
    BeforeValidator(_spacings, Positive | list[Positive]),
]
Weights = Annotated[tuple[Weight, ...], BeforeValidator(as_items, Weight | list[Weight])]
Mirror = Annotated[
    tuple[Axis, ...], BeforeValidator(_axes, Literal["none", False] | Axis | list[Axis])
]
OneOrMore = Annotated[tuple[T, ...], BeforeValidator(_as_list)]
Exclude = Annotated[
    dict[Text, OneOrMore[Text]], BeforeValidator(_by_column, Names | dict[str, Names])
]
NameOrValue = (
    Annotated[pydantic.StrictStr, AfterValidator(_text)] | Annotated[int, Field(ge=0, le=2**31 - 1)]
)
Classes = Annotated[
    dict[Text, OneOrMore[NameOrValue]],
    BeforeValidator(_named_classes, Names | dict[str, Names]),
    AfterValidator(_foreground),
]
ClassWeights = Annotated[dict[Text, Weight], BeforeValidator(_by_class_name)]
ByChannel = Annotated[dict[Text, T], Field(min_length=1)]
Unlabelled = Annotated[
    pydantic.StrictBool | PathPattern | ByChannel[PathPattern], BeforeValidator(_as_bool)
]


class IntensityWindow(pydantic.BaseModel, frozen=True, extra="forbid"):
    """The range of intensities that is kept: `center - width / 2` to `center + width / 2`."""

    center: Number
    width: Positive

    @pydantic.model_validator(mode="before")
    @classmethod
    def _accept_other_spellings(cls, value: Any) -> Any:
        if isinstance(value, Mapping) and len(value) == 2:
            numbers = {
                re.sub("centre|level", "center", str(k).lower()): v for k, v in value.items()
            }
            if set(numbers) == {"center", "width"}:
                return numbers
        found = f"the keys {list(value)}" if isinstance(value, Mapping) else shown(value)
        raise ValueError(f"found {found}. Give a center and a width: {{center: 50, width: 400}}.")
