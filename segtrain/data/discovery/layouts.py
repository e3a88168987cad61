"""Read the folder layouts that need no patterns.

These are Decathlon and nnU-Net folders, which have a dataset.json, MONAI Label datastores, and a
folder of images beside a folder of masks.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any, get_args

from segtrain.data.discovery.cases import Candidate, Normalisation
from segtrain.data.discovery.channel_names import modality_in
from segtrain.data.discovery.patterns import (
    CHANNEL_NUMBER,
    Listings,
    channel_file,
    distinct_names,
    exists,
    field_key,
    may_be_image,
    numbered_if_repeated,
    split_suffix,
)
from segtrain.data.discovery.table import KNOWN_COLUMNS
from segtrain.errors import Finding, InputError
from segtrain.files import read_text
from segtrain.io import is_junk, is_scan
from segtrain.io.names import mask_stem
from segtrain.plan import Modality

# The field for a split that dataset.json assigns. Messages show it as the split's source.
DECLARED_SPLIT = "datasetjson"
Classes = dict[str, tuple[int, ...]]

_NORMALISATIONS: dict[str, Normalisation] = {word: word for word in get_args(Normalisation)}
# nnU-Net's readers that give the same voxels and positions as segtrain's.
_EQUIVALENT_READERS = r"(Nibabel|SimpleITK)IO(WithReorient)?"
_IMAGE_FOLDER = re.compile(r"(images?|imgs?|scans?|volumes?)(_?tr)?", re.IGNORECASE)
_LABEL_FOLDER = re.compile(r"(labels?|masks?|segs?|segmentations?|gt)(_?tr)?", re.IGNORECASE)
# MONAI Label keeps approved masks here, and a model's drafts in folders beside it.
_MONAI_LABEL_MASKS = "labels/final"
_UNSUPPORTED_SUFFIXES = (".tif", ".tiff", ".png", ".bmp", ".jpg", ".jpeg", ".npy", ".npz")
_UNSUPPORTED = "segtrain does not read that format. Convert the scans to NIfTI, NRRD or MHA."


@dataclass(frozen=True)
class Declaration:
    """The contents of a dataset.json."""

    channels: tuple[str, ...]
    modalities: tuple[Modality | None, ...]
    normalisations: tuple[Normalisation | None, ...]
    classes: Classes | None
    ignore: int | None
    file_ending: str
    cases: list[Candidate] | None  # None if it lists none, so that imagesTr and labelsTr decide
    findings: tuple[Finding, ...]


def read_declaration(path: Path) -> Declaration:
    """Read a dataset.json in the format of the Decathlon, nnU-Net v1 or nnU-Net v2."""
    content = read_json(path)
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object. Give it `labels` and `modality`.")
    content = {key.strip().lower(): value for key, value in content.items()}
    names = _channel_names(content.get("channel_names") or content.get("modality") or {})
    classes = _classes(path, content.get("labels") or {})
    ignored = [classes.pop(name)[0] for name in list(classes) if name.lower() == "ignore"]
    classes, findings = _apply_regions_order(path, classes, content.get("regions_class_order"))
    cases = _listed_cases(path, content, max(len(names), 1))
    findings += _unsupported_settings(path, content, names)
    findings += _check_case_count(path, content, cases)
    return Declaration(
        channels=tuple(numbered_if_repeated(names)),
        modalities=tuple(map(modality_in, names)),
        normalisations=tuple(_NORMALISATIONS.get(name.casefold()) for name in names),
        classes=classes or None,
        ignore=ignored[0] if ignored else None,
        file_ending=str(content.get("file_ending") or ".nii.gz").strip(),
        cases=cases,
        findings=tuple(findings),
    )


def declared_candidates(root: Path, declaration: Declaration, has_pool: bool) -> list[Candidate]:
    """Return the candidates of a folder with a dataset.json.

    With `has_pool`, a scan in imagesTr that has no mask is skipped instead of being an error.
    """
    ending = declaration.file_ending
    masks = _scans_by_stem(root / "labelsTr", ending)
    candidates = declaration.cases
    if candidates is None:
        candidates = _nnunet_candidates(root, masks, max(len(declaration.channels), 1), ending)
    is_readable = any(split_suffix(case.images[0].name)[1] for case in candidates if case.images)
    if ending.lower().endswith(_UNSUPPORTED_SUFFIXES) and not is_readable:
        raise InputError(f"{root / 'dataset.json'}: `file_ending` is {ending}, and {_UNSUPPORTED}")
    listed = set()
    for case in candidates:
        assert isinstance(case.labels, Path)
        listed.add(mask_stem(case.labels))
        case.problems += [f"its image {p} is missing" for p in case.images if not exists(p)]
        if exists(case.labels):
            continue
        if has_pool and declaration.cases is None:
            case.labels, case.skipped = None, "no mask"
        else:
            case.problems.append(f"its mask {case.labels} is missing")
    # Masks may have been added since dataset.json was written.
    unlisted = [Candidate(stem, skipped="unlisted") for stem in masks if stem not in listed]
    return candidates + unlisted


def plain_layout_patterns(root: Path) -> tuple[list[str], str] | None:
    """Return the image and mask patterns of a folder that pairs them by name, or else None."""
    listings = Listings()
    if listings.names(root / _MONAI_LABEL_MASKS):
        images = "images/{id}" if (root / "images").is_dir() else "{id}"
        return [images], f"{_MONAI_LABEL_MASKS}/{{id}}"
    image_folders = [name for name in listings.names(root) if _IMAGE_FOLDER.fullmatch(name)]
    label_folders = [name for name in listings.names(root) if _LABEL_FOLDER.fullmatch(name)]
    if len(image_folders) != 1 or len(label_folders) != 1:
        return None
    images, labels = image_folders[0], label_folders[0]
    _refuse_unsupported_format(root / images, listings.names(root / images))
    image_stems = {mask_stem(Path(name)) for name in listings.names(root / images)}
    label_stems = {mask_stem(Path(name)) for name in listings.names(root / labels)}
    endings = [""]
    if not image_stems & label_stems:
        numbered = filter(None, map(CHANNEL_NUMBER.fullmatch, image_stems))
        endings = sorted({f"_{match[2]}" for match in numbered if match[1] in label_stems})
    if not endings:
        return None
    return [f"{images}/{{id}}{ending}" for ending in endings], f"{labels}/{{id}}"


def read_json(path: Path) -> Any:
    """Read a JSON file. Invalid syntax, or one key with two values, is an `InputError`."""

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


def _as_int(value: Any) -> int | None:
    """Parse 3, "3" or 3.0 as a non-negative integer. Return None for anything else."""
    match = re.fullmatch(r"\s*([0-9]{1,9})(\.0*)?\s*", str(value))
    return int(match[1]) if match else None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _channel_names(declared: Any) -> list[str]:
    """Order the names by their keys if those count from 0, and else as written, like nnU-Net."""
    if not isinstance(declared, dict):
        declared = dict(enumerate(_as_list(declared)))
    by_number = {_as_int(key): name for key, name in declared.items()}
    names = list(declared.values())
    if set(by_number) == set(range(len(names))):
        names = [by_number[number] for number in range(len(names))]
    return [str(name or "").strip() or f"channel_{number}" for number, name in enumerate(names)]


def _classes(path: Path, labels: Any) -> Classes:
    """Parse `labels`: value to name in the Decathlon, name to value or region in nnU-Net v2."""
    remedy = 'Write them as {"1": "liver"} or as {"liver": 1}.'
    if not isinstance(labels, dict):
        raise InputError(f"{path}: `labels` is not a mapping. {remedy}")
    by_value = all(_as_int(key) is not None and isinstance(v, str) for key, v in labels.items())
    classes: Classes = {}
    for key, item in labels.items():
        name, declared = (item, key) if by_value else (key, item)
        values = [_as_int(value) for value in _as_list(declared)]
        if not values or None in values:
            raise InputError(f"{path}: the label {name!r} has the value {declared!r}. {remedy}")
        foreground = tuple(value for value in values if value)
        if foreground:
            name = name.strip() or str(foreground[0])
            classes[f"{name}_{foreground[0]}" if name in classes else name] = foreground
    return dict(sorted(classes.items(), key=lambda item: item[1])) if by_value else classes


def _apply_regions_order(path: Path, classes: Classes, order: Any) -> tuple[Classes, list[Finding]]:
    """Reorder each region's values so that predicted masks follow `regions_class_order`.

    nnU-Net paints the regions in turn, each with its entry in `order`. segtrain paints a region
    with the first of its values that no inner region has, so that entry is moved to the front.
    """
    if order is None or all(len(values) == 1 for values in classes.values()):
        return classes, []
    painted = [_as_int(value) or 0 for value in order] if isinstance(order, list) else []
    regions = list(zip(painted, map(set, classes.values()), strict=False))
    can_follow = (
        len(painted) == len(classes)
        and all(value in region for value, region in regions)
        and all(
            later.isdisjoint(region) or later <= region - {value}
            for (value, region), (_, later) in combinations(regions, 2)
        )
    )
    if can_follow:
        pairs = zip(classes, painted, strict=True)
        return {name: tuple(dict.fromkeys([first, *classes[name]])) for name, first in pairs}, []
    message = f"{path}: `regions_class_order` is not followed, so masks will differ from nnU-Net's."
    remedy = "List outer regions first, and give each a value of its own that no inner region has."
    return classes, [Finding("warning", message, remedy)]


def _unsupported_settings(
    path: Path, content: dict[str, Any], channels: list[str]
) -> Iterator[Finding]:
    """Warn of settings that segtrain treats differently from nnU-Net."""
    reader = content.get("overwrite_image_reader_writer")
    if reader and not re.fullmatch(_EQUIVALENT_READERS, str(reader)):
        message = f"{path}: `overwrite_image_reader_writer` is {reader}, which is not used."
        yield Finding("warning", message, "Save the scans as that reader returns them.")
    if any(name.casefold() == "rescale_to_0_1" for name in channels):
        message = f"{path}: a `rescale_to_0_1` channel is z-scored by scan, not scaled from 0 to 1."
        yield Finding("warning", message, "Name it `zscore`, or scale it and name it `noNorm`.")
    for name, value in (content.get("labels") or {}).items():
        values = set(map(_as_int, _as_list(value)))
        if 0 in values and len(values) > 1:
            message = f"{path}: the label {name!r} is {value}, but 0 is always the background."
            yield Finding("warning", message, "Its other values are trained as a class.")


def _check_case_count(
    path: Path, content: dict[str, Any], cases: list[Candidate] | None
) -> Iterator[Finding]:
    if cases is None:
        masks = map(split_suffix, Listings().names(path.parent / "labelsTr"))
        count = len({stem for stem, suffix in masks if suffix})
    else:
        count = sum(case.fields.get("split") != "val" for case in cases)
    declared = _as_int(content.get("numtraining"))
    if declared and count and declared != count:
        message = f"{path}: `numTraining` is {declared}, and there are {count} training cases."
        yield Finding("warning", message, "Check that the copy is complete, or correct the number.")


def _listed_cases(path: Path, content: dict[str, Any], channels: int) -> list[Candidate] | None:
    """Return the cases under `dataset`, or under `training` and `validation`, or else None."""
    by_id, training, validation = map(content.get, ("dataset", "training", "validation"))
    entries: list[tuple[str, dict[str, str], list[Path]]]  # id, fields, files
    if isinstance(by_id, dict):
        entries = [(key, {}, _files(path, entry, expand_vars=True)) for key, entry in by_id.items()]
    elif isinstance(training, list) and training:
        entries = [("", _extra_fields(entry), _files(path, entry)) for entry in training]
        for entry in validation if isinstance(validation, list) else ():
            if isinstance(entry, dict) and "label" in entry:
                entries.append(("", _extra_fields(entry) | {"split": "val"}, _files(path, entry)))
        entries = [entry for entry in entries if not is_junk(entry[2][-1].name)]
    else:
        return None
    names = distinct_names([files[0] for _, _, files in entries])
    test_images = _test_images(path, content)
    candidates = []
    for (case_id, fields, files), name in zip(entries, names, strict=True):
        *images, label = files
        if test_images.intersection(images):
            fields[DECLARED_SPLIT] = "test"
        # nnU-Net v1 lists `case.nii.gz` and stores `case_0000.nii.gz`.
        if len(images) == 1 and not exists(images[0]) and exists(channel_file(images[0], 0)):
            images = [channel_file(images[0], number) for number in range(channels)]
        candidates.append(Candidate(case_id or name, fields, tuple(images), label))
    return candidates


def _test_images(path: Path, content: dict[str, Any]) -> set[Path]:
    test = content.get("test")
    entries = test if isinstance(test, list) else []
    images = (entry.get("image") if isinstance(entry, dict) else entry for entry in entries)
    return {_resolve(path, image) for image in images if isinstance(image, str)}


def _extra_fields(entry: Any) -> dict[str, str]:
    """Return an entry's other keys, such as MONAI's `fold`, as fields of the case."""
    items = entry.items() if isinstance(entry, dict) else ()
    fields = {field_key(key): str(value) for key, value in items if isinstance(value, str | int)}
    if "split" in fields:
        fields[DECLARED_SPLIT] = fields["split"]
    return {key: value for key, value in fields.items() if key not in KNOWN_COLUMNS}


def _files(path: Path, entry: Any, expand_vars: bool = False) -> list[Path]:
    """Return an entry's images, then its mask. nnU-Net expands `$NAME` under `dataset` only."""
    fields = entry if isinstance(entry, dict) else {}
    files = [*_as_list(fields.get("image") or fields.get("images")), fields.get("label")]
    if not all(isinstance(file, str) and file.strip() for file in files):
        raise InputError(
            f"{path} lists the case {json.dumps(entry)[:200]}. "
            'Give each as {"image": PATH, "label": PATH}.'
        )
    texts = map(str, files)
    return [_resolve(path, os.path.expandvars(text) if expand_vars else text) for text in texts]


def _resolve(json_path: Path, file: str) -> Path:
    return json_path.parent / file.strip().replace("\\", "/")


def _nnunet_candidates(
    root: Path, masks: dict[str, Path], channels: int, ending: str
) -> list[Candidate]:
    """Pair imagesTr/CASE_0000, CASE_0001 and so on with labelsTr/CASE."""
    images = _scans_by_stem(root / "imagesTr", ending)
    numbered = [CHANNEL_NUMBER.fullmatch(stem) for stem in images if stem not in masks]
    file_counts = Counter(match[1] for match in numbered if match)
    unnumbered = [stem for stem in images if not CHANNEL_NUMBER.fullmatch(stem)]
    candidates = []
    for name in sorted({*masks, *file_counts, *unnumbered}):
        stems = [f"{name}_{number:04d}" for number in range(channels)]
        if name in images and name not in file_counts:
            stems = [name]
        paths = tuple(images.get(stem, root / "imagesTr" / f"{stem}{ending}") for stem in stems)
        mask = masks.get(name, root / "labelsTr" / f"{name}{ending}")
        candidates.append(Candidate(name, {}, paths, mask))
        if file_counts[name] > channels:
            candidates[-1].problems.append(
                f"it has {file_counts[name]} channel files, and dataset.json names {channels}"
            )
    return candidates


def _scans_by_stem(folder: Path, ending: str) -> dict[str, Path]:
    """Index a folder's scans by stem. If two share a stem, the one with `ending` is taken."""
    paths = [folder / name for name in Listings().names(folder) if split_suffix(name)[1]]
    paths.sort(key=lambda path: path.name.lower().endswith(ending.lower()))
    return {mask_stem(path): path for path in paths if is_scan(path)}


def _refuse_unsupported_format(folder: Path, names: list[str]) -> None:
    example = next((name for name in names if name.lower().endswith(_UNSUPPORTED_SUFFIXES)), None)
    if example and not any(may_be_image(folder / name) for name in names):
        raise InputError(
            f"{folder} holds {Path(example).suffix} files, such as {example}, and {_UNSUPPORTED}"
        )
