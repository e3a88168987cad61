"""The dataset.json of the Decathlon and of nnU-Net.

Folders that describe themselves: Decathlon, nnU-Net, MONAI Label, and images/ beside labels/.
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

_NORMALISATIONS: dict[str, Normalisation] = {word: word for word in get_args(Normalisation)}
# These read the same voxels and positions as segtrain does.
_PLAIN_READERS = r"(Nibabel|SimpleITK)IO(WithReorient)?"
DECLARED_SIDE = "datasetjson"  # the field of a case to which the file gives a side
Classes = dict[str, tuple[int, ...]]

_IMAGE_FOLDER = re.compile(r"(images?|imgs?|scans?|volumes?)(_?tr)?", re.IGNORECASE)
_LABEL_FOLDER = re.compile(r"(labels?|masks?|segs?|segmentations?|gt)(_?tr)?", re.IGNORECASE)
# MONAI Label keeps approved masks here, and a model's drafts in folders beside it.
MONAI_LABEL_MASKS = "labels/final"
UNREAD_SUFFIXES = (".tif", ".tiff", ".png", ".bmp", ".jpg", ".jpeg", ".npy", ".npz")
CHANNEL_NUMBER = re.compile(r"(.+)_(\d{4})")


@dataclass(frozen=True)
class Declaration:
    """What a dataset.json says."""

    channels: tuple[str, ...]
    modalities: tuple[Modality | None, ...]
    normalisations: tuple[Normalisation | None, ...]
    classes: Classes | None
    ignore: int | None
    file_ending: str
    cases: list[Candidate] | None  # None where imagesTr and labelsTr say which there are
    findings: tuple[Finding, ...]


def read_declaration(path: Path) -> Declaration:
    content = read_json(path)
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object. Give it `labels` and `modality`.")
    content = {key.strip().lower(): value for key, value in content.items()}
    names = _channel_names(content.get("channel_names") or content.get("modality") or {})
    classes = _classes(path, content.get("labels") or {})
    ignored = [classes.pop(name)[0] for name in list(classes) if name.lower() == "ignore"]
    classes, findings = _in_class_order(path, classes, content.get("regions_class_order"))
    cases = _listed_cases(path, content, max(len(names), 1))
    findings += _unfollowed(path, content, names)
    findings += _case_findings(path, content, cases)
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


def read_json(path: Path) -> Any:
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


def _channel_names(declared: Any) -> list[str]:
    """Keys that count from 0 are the files' numbers. Any others are ignored, as in nnU-Net."""
    if not isinstance(declared, dict):
        declared = dict(enumerate(declared if isinstance(declared, list) else [declared]))
    by_number = {_whole(key): name for key, name in declared.items()}
    names = list(declared.values())
    if set(by_number) == set(range(len(names))):
        names = [by_number[number] for number in range(len(names))]
    return [str(name or "").strip() or f"channel_{number}" for number, name in enumerate(names)]


def _classes(path: Path, labels: Any) -> Classes:
    """The Decathlon maps a value to a name; nnU-Net v2 maps a name to a value or a region."""
    remedy = 'Write them as {"1": "liver"} or as {"liver": 1}.'
    if not isinstance(labels, dict):
        raise InputError(f"{path}: `labels` is not a mapping. {remedy}")
    by_value = all(_whole(key) is not None and isinstance(v, str) for key, v in labels.items())
    classes: Classes = {}
    for key, item in labels.items():
        name, given = (item, key) if by_value else (key, item)
        values = [_whole(value) for value in (given if isinstance(given, list) else [given])]
        if not values or None in values:
            raise InputError(f"{path}: the label {name!r} has the value {given!r}. {remedy}")
        if foreground := tuple(value for value in values if value):
            name = name.strip() or str(foreground[0])
            classes[f"{name}_{foreground[0]}" if name in classes else name] = foreground
    return dict(sorted(classes.items(), key=lambda item: item[1])) if by_value else classes


def _in_class_order(path: Path, classes: Classes, order: Any) -> tuple[Classes, list[Finding]]:
    """nnU-Net paints each region, in turn, with its entry in `order`.

    Here a region is written as its first value that no inner one has, so that entry goes first.
    """
    if order is None or all(len(values) == 1 for values in classes.values()):
        return classes, []
    written = [_whole(value) or 0 for value in order] if isinstance(order, list) else []
    regions = list(zip(written, map(set, classes.values()), strict=False))
    if (
        len(written) == len(classes)
        and all(value in region for value, region in regions)
        and all(
            later.isdisjoint(region) or later <= region - {value}
            for (value, region), (_, later) in combinations(regions, 2)
        )
    ):
        pairs = zip(classes.items(), written, strict=True)
        return {name: tuple(dict.fromkeys([first, *own])) for (name, own), first in pairs}, []
    message = f"{path}: `regions_class_order` is not followed, so masks will differ from nnU-Net's."
    remedy = "List outer regions first, and give each one of its own values that no inner one has."
    return classes, [Finding("warning", message, remedy)]


def _unfollowed(path: Path, content: dict[str, Any], channels: list[str]) -> Iterator[Finding]:
    """What nnU-Net would take in another way."""
    reader = content.get("overwrite_image_reader_writer")
    if reader and not re.fullmatch(_PLAIN_READERS, str(reader)):
        message = f"{path}: `overwrite_image_reader_writer` is {reader}, which is not used."
        yield Finding("warning", message, "Save the scans as that reader gives them.")
    if any(name.casefold() == "rescale_to_0_1" for name in channels):
        message = f"{path}: a `rescale_to_0_1` channel is z-scored by scan, not scaled from 0 to 1."
        yield Finding("warning", message, "Name it `zscore`, or scale it and name it `noNorm`.")
    for name, given in (content.get("labels") or {}).items():
        values = set(map(_whole, given if isinstance(given, list) else [given]))
        if 0 in values and len(values) > 1:
            message = (
                f"{path}: the label {name!r} is {given}, but only 0, alone, is the background."
            )
            yield Finding("warning", message, "Its other values are trained as a class.")


def _case_findings(
    path: Path, content: dict[str, Any], cases: list[Candidate] | None
) -> Iterator[Finding]:
    if cases is None:
        masks = map(split_suffix, Listings().names(path.parent / "labelsTr"))
        count = len({stem for stem, suffix in masks if suffix})
    else:
        count = sum(case.fields.get("split") != "val" for case in cases)
    if (declared := _whole(content.get("numtraining"))) and count and declared != count:
        message = f"{path}: `numTraining` is {declared}, and there are {count} such cases."
        yield Finding("warning", message, "Check that the copy is whole, or correct the number.")


def _test_images(path: Path, content: dict[str, Any]) -> set[Path]:
    test = content.get("test")
    entries = test if isinstance(test, list) else []
    images = (entry.get("image") if isinstance(entry, dict) else entry for entry in entries)
    return {_located(path, image) for image in images if isinstance(image, str)}


def _listed_cases(path: Path, content: dict[str, Any], channels: int) -> list[Candidate] | None:
    training, validation = content.get("training"), content.get("validation")
    entries: list[tuple[str, dict[str, str], list[Path]]]  # id, fields, files
    if isinstance(by_id := content.get("dataset"), dict):
        entries = [(name, {}, _files(path, entry, expand=True)) for name, entry in by_id.items()]
    elif isinstance(training, list) and training:
        entries = [("", _remarks(entry), _files(path, entry)) for entry in training]
        for entry in validation if isinstance(validation, list) else ():
            if isinstance(entry, dict) and "label" in entry:
                entries.append(("", _remarks(entry) | {"split": "val"}, _files(path, entry)))
        entries = [entry for entry in entries if not is_junk(entry[2][-1].name)]
    else:
        return None
    names = distinct_names([files[0] for _, _, files in entries])
    candidates, tested = [], _test_images(path, content)
    for (given, fields, (*images, label)), name in zip(entries, names, strict=True):
        if tested.intersection(images):
            fields = fields | {DECLARED_SIDE: "test"}
        # nnU-Net v1 lists `case.nii.gz` and stores `case_0000.nii.gz`.
        if len(images) == 1 and not exists(images[0]) and exists(channel_file(images[0], 0)):
            images = [channel_file(images[0], number) for number in range(channels)]
        candidates.append(Candidate(given or name, fields, tuple(images), label))
    return candidates


def _remarks(entry: Any) -> dict[str, str]:
    """An entry's further keys, such as MONAI's `fold`, as fields."""
    items = entry.items() if isinstance(entry, dict) else ()
    fields = {field_key(key): str(value) for key, value in items if isinstance(value, str | int)}
    if "split" in fields:
        fields[DECLARED_SIDE] = fields["split"]
    return {key: value for key, value in fields.items() if key not in KNOWN_COLUMNS}


def _files(path: Path, entry: Any, expand: bool = False) -> list[Path]:
    """An entry's images, then its mask. nnU-Net expands environment variables in its own list."""
    fields = entry if isinstance(entry, dict) else {}
    images = fields.get("image") or fields.get("images")
    files = [*(images if isinstance(images, list) else [images]), fields.get("label")]
    if not all(isinstance(file, str) and file.strip() for file in files):
        raise InputError(
            f"{path} lists the case {json.dumps(entry)[:200]}. "
            'Give each as {"image": PATH, "label": PATH}.'
        )
    return [
        _located(path, os.path.expandvars(str(file)) if expand else str(file)) for file in files
    ]


def _located(path: Path, file: str) -> Path:
    return path.parent / file.strip().replace("\\", "/")


def plain_patterns(root: Path) -> tuple[list[str], str] | None:
    """The patterns of a folder of images beside a folder of masks that have the same names."""
    listings = Listings()
    if listings.names(root / MONAI_LABEL_MASKS):
        is_apart = (root / "images").is_dir()
        return ["images/{id}" if is_apart else "{id}"], f"{MONAI_LABEL_MASKS}/{{id}}"
    images = [name for name in listings.names(root) if _IMAGE_FOLDER.fullmatch(name)]
    labels = [name for name in listings.names(root) if _LABEL_FOLDER.fullmatch(name)]
    if len(images) != 1 or len(labels) != 1:
        return None
    _refuse_unread_format(root / images[0], listings.names(root / images[0]))
    image_stems, label_stems = (
        {mask_stem(Path(name)) for name in listings.names(root / folder)}
        for folder in (images[0], labels[0])
    )
    endings = [""]
    if not image_stems & label_stems:
        numbered = filter(None, map(CHANNEL_NUMBER.fullmatch, image_stems))
        endings = sorted({f"_{match[2]}" for match in numbered if match[1] in label_stems})
    if not endings:
        return None
    return [f"{images[0]}/{{id}}{ending}" for ending in endings], f"{labels[0]}/{{id}}"


def _refuse_unread_format(folder: Path, names: list[str]) -> None:
    unread = [name for name in names if name.lower().endswith(UNREAD_SUFFIXES)]
    if unread and not any(may_be_image(folder / name) for name in names):
        raise InputError(
            f"{folder} holds {Path(unread[0]).suffix} files, such as {unread[0]}, and segtrain "
            "does not read that format. Convert the scans to NIfTI, NRRD or MHA."
        )


def declared_candidates(root: Path, declaration: Declaration, has_pool: bool) -> list[Candidate]:
    """The cases of a folder with a dataset.json. Beside a pool, a scan may have no mask."""
    channels = max(len(declaration.channels), 1)
    candidates = declaration.cases
    if candidates is None:
        candidates = _nnunet_candidates(root, channels, declaration.file_ending)
    is_readable = any(split_suffix(case.images[0].name)[1] for case in candidates if case.images)
    if declaration.file_ending.lower().endswith(UNREAD_SUFFIXES) and not is_readable:
        raise InputError(
            f"{root / 'dataset.json'}: `file_ending` is {declaration.file_ending}, and segtrain "
            "does not read that format. Convert the scans to NIfTI, NRRD or MHA."
        )
    for candidate in candidates:
        assert isinstance(candidate.labels, Path)
        files = [("image", path) for path in candidate.images]
        if has_pool and declaration.cases is None and not exists(candidate.labels):
            candidate.labels, candidate.lacks = None, "mask"
        else:
            files.append(("mask", candidate.labels))
        candidate.problems += [f"its {what} {p} is missing" for what, p in files if not exists(p)]
    # A list of cases can be older than the folder.
    masks = _scans_by_stem(root / "labelsTr", declaration.file_ending)
    stems = {mask_stem(c.labels) for c in candidates if isinstance(c.labels, Path)}
    return candidates + [Candidate(stem, lacks="row") for stem in masks if stem not in stems]


def _nnunet_candidates(root: Path, channels: int, file_ending: str) -> list[Candidate]:
    images, labels = (_scans_by_stem(root / name, file_ending) for name in ("imagesTr", "labelsTr"))
    numbered = [CHANNEL_NUMBER.fullmatch(stem) for stem in images if stem not in labels]
    files_of = Counter(match[1] for match in numbered if match)
    unnumbered = [stem for stem in images if not CHANNEL_NUMBER.fullmatch(stem)]
    candidates = []
    for name in sorted({*labels, *files_of, *unnumbered}):
        stems = [f"{name}_{number:04d}" for number in range(channels)]
        if name in images and name not in files_of:
            stems = [name]
        paths = tuple(images.get(s, root / "imagesTr" / f"{s}{file_ending}") for s in stems)
        mask = labels.get(name, root / "labelsTr" / f"{name}{file_ending}")
        candidates.append(Candidate(name, {}, paths, mask))
        if files_of[name] > channels:
            candidates[-1].problems.append(
                f"it has {files_of[name]} channel files, and dataset.json names {channels}"
            )
    return candidates


def _scans_by_stem(folder: Path, file_ending: str) -> dict[str, Path]:
    """Of two files with one stem, that with the declared ending is taken."""
    paths = [folder / name for name in Listings().names(folder) if split_suffix(name)[1]]
    paths.sort(key=lambda path: path.name.lower().endswith(file_ending.lower()))
    return {mask_stem(path): path for path in paths if is_scan(path)}
