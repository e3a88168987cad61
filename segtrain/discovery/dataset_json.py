"""The dataset.json of the Decathlon and of nnU-Net, and nnU-Net's splits_final.json."""

import json
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segtrain.discovery.cases import Candidate
from segtrain.discovery.listing import channel_file, distinct_names, exists, numbered_if_repeated
from segtrain.errors import InputError
from segtrain.files import read_text
from segtrain.io import is_junk
from segtrain.plan import Modality

_MODALITY_WORDS: dict[Modality, str] = {
    "pet": r"pet|pt|suv",
    "ct": r"ct|cta|cect|ncct|ctres",
    "mr": r"mri?|mra|t[12]\w{0,3}|flair|adc|dwi",
}


@dataclass(frozen=True)
class Declaration:
    """What a dataset.json says."""

    channels: tuple[str, ...]
    modalities: tuple[Modality | None, ...]
    classes: dict[str, tuple[int, ...]] | None
    ignore: int | None
    file_ending: str
    cases: list[Candidate] | None  # None where imagesTr and labelsTr say which there are


def read_declaration(path: Path) -> Declaration:
    content = _read_json(path)
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object. Give it `labels` and `modality`.")
    content = {key.strip().lower(): value for key, value in content.items()}
    names = _channel_names(path, content.get("channel_names") or content.get("modality") or {})
    classes = _classes(path, content.get("labels") or {})
    ignored = [classes.pop(name)[0] for name in list(classes) if name.lower() == "ignore"]
    return Declaration(
        channels=tuple(numbered_if_repeated(names)),
        modalities=tuple(_modality(name) for name in names),
        classes=classes or None,
        ignore=ignored[0] if ignored else None,
        file_ending=str(content.get("file_ending") or ".nii.gz").strip(),
        cases=_listed_cases(path, content, max(len(names), 1)),
    )


def find_splits_file(root: Path) -> Path | None:
    preprocessed = root.parent.parent / "nnUNet_preprocessed" / root.name
    paths = (folder / "splits_final.json" for folder in (root, preprocessed))
    return next(filter(exists, paths), None)


def read_splits(path: Path) -> list[tuple[frozenset[str], frozenset[str]]]:
    """The training ids and the held-out ids of each fold."""
    folds = _read_json(path)
    if not isinstance(folds, list) or not all(
        isinstance(fold, dict) and all(isinstance(fold.get(k), list) for k in ("train", "val"))
        for fold in folds
    ):
        raise InputError(
            f'{path} is not a list of folds such as {{"train": [...], "val": [...]}}. '
            "Correct it or remove it."
        )
    return [(frozenset(map(str, f["train"])), frozenset(map(str, f["val"]))) for f in folds]


def _read_json(path: Path) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        content: dict[str, Any] = {}
        for key, value in pairs:
            if key in content and content[key] != value:
                raise InputError(f"{path} gives the key {key!r} twice. Keep one.")
            content[key] = value
        return content

    try:
        return json.loads(read_text(path), object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}: this is not valid JSON ({error.msg}). "
            "Check the commas, the double quotes and the brackets."
        ) from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} is not a JSON file that can be read. Write it again.") from error


def _whole(value: Any) -> int | None:
    match = re.fullmatch(r"\s*([0-9]{1,9})(\.0*)?\s*", str(value))
    return int(match[1]) if match else None


def _channel_names(path: Path, declared: Any) -> list[str]:
    if not isinstance(declared, dict):
        declared = dict(enumerate(declared if isinstance(declared, list) else [declared]))
    by_number = {_whole(number): str(name or "").strip() for number, name in declared.items()}
    if set(by_number) != set(range(len(declared))):
        raise InputError(
            f"{path} numbers its channels {', '.join(declared)}. "
            'Number them from 0, as in {"0": "CT", "1": "PET"}.'
        )
    return [by_number[number] or f"channel_{number}" for number in range(len(by_number))]


def _modality(channel: str) -> Modality | None:
    words = re.findall(r"[a-z0-9]+", unicodedata.normalize("NFKC", channel).lower())
    for modality, regex in _MODALITY_WORDS.items():
        if any(re.fullmatch(regex, word) for word in words):
            return modality
    return None


def _classes(path: Path, labels: Any) -> dict[str, tuple[int, ...]]:
    """The Decathlon maps a value to a name; nnU-Net v2 maps a name to a value or a region."""
    remedy = 'Write them as {"1": "liver"} or as {"liver": 1}.'
    if not isinstance(labels, dict):
        raise InputError(f"{path}: `labels` is not a mapping. {remedy}")
    by_value = all(_whole(key) is not None and isinstance(v, str) for key, v in labels.items())
    classes: dict[str, tuple[int, ...]] = {}
    for key, item in labels.items():
        name, given = (item, key) if by_value else (key, item)
        values = [_whole(value) for value in (given if isinstance(given, list) else [given])]
        if not values or None in values:
            raise InputError(f"{path}: the label {name!r} has the value {given!r}. {remedy}")
        if foreground := tuple(value for value in values if value):
            name = name.strip() or str(foreground[0])
            classes[f"{name}_{foreground[0]}" if name in classes else name] = foreground
    return dict(sorted(classes.items(), key=lambda item: item[1])) if by_value else classes


def _listed_cases(path: Path, content: dict[str, Any], channels: int) -> list[Candidate] | None:
    training, validation = content.get("training"), content.get("validation")
    entries: list[tuple[str, dict[str, str], list[Path]]]  # id, fields, files
    if isinstance(by_id := content.get("dataset"), dict):
        entries = [(name, {}, _files(path, entry)) for name, entry in by_id.items()]
    elif isinstance(training, list) and training:
        entries = [("", {}, _files(path, entry)) for entry in training]
        for entry in validation if isinstance(validation, list) else ():
            if isinstance(entry, dict) and "label" in entry:
                entries.append(("", {"split": "val"}, _files(path, entry)))
        entries = [entry for entry in entries if not is_junk(entry[2][-1].name)]
    else:
        return None
    names = distinct_names([files[0] for _, _, files in entries])
    candidates = []
    for (given, fields, (*images, label)), name in zip(entries, names, strict=True):
        # nnU-Net v1 lists `case.nii.gz` and stores `case_0000.nii.gz`.
        if len(images) == 1 and not exists(images[0]) and exists(channel_file(images[0], 0)):
            images = [channel_file(images[0], number) for number in range(channels)]
        candidates.append(Candidate(given or name, fields, tuple(images), label))
    return candidates


def _files(path: Path, entry: Any) -> list[Path]:
    """An entry's images, then its mask."""
    fields = entry if isinstance(entry, dict) else {}
    images = fields.get("image") or fields.get("images")
    files = [*(images if isinstance(images, list) else [images]), fields.get("label")]
    if not all(isinstance(file, str) and file.strip() for file in files):
        raise InputError(
            f"{path} lists the case {json.dumps(entry)[:200]}. "
            'Give each as {"image": PATH, "label": PATH}.'
        )
    return [path.parent / str(file).strip().replace("\\", "/") for file in files]
