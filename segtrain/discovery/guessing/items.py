"""The images and the masks in a tree, told apart while opening as few files as will do."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from segtrain.discovery.listing import split_suffix
from segtrain.errors import InputError
from segtrain.io import holds_labels, is_junk, is_mask, is_scan, read_scan

MODALITIES = ("CT", "MR", "PT")
MAX_PROBES = 6
_DICOM_ENDINGS = ("", ".dcm", ".dicom", ".ima")
# An 8-bit image has more values than this, and few masks do.
MAX_MASK_VALUES = 32
_MASK_WORD = re.compile(
    r"seg(s|m|mentations?)?|(mask|label|annotation|roi|truth)s?|gt|lbl|labelmap"
)


@dataclass(frozen=True)
class FoundFile:
    path: Path
    parts: tuple[str, ...]  # below the root
    modality: str | None = None  # of a DICOM series
    shares_folder: bool = False  # with a series of another modality


def find_items(root: Path) -> tuple[list[FoundFile], list[FoundFile]]:
    """The images, and the masks."""
    volumes: list[FoundFile] = []
    series: list[FoundFile] = []
    annotations: list[FoundFile] = []
    for folder, files in _folders(root):
        named = [file for file in files if split_suffix(file.name)[1].lower() not in _DICOM_ENDINGS]
        volumes += [_item(root, file) for file in named if is_scan(file)]
        probes = _probes(sorted(set(files) - set(named)))
        annotations += [_item(root, file) for file in probes if is_mask(file)]
        if folder != root:
            series += _series_in(root, folder, [file for file in probes if is_scan(file)])
    masks = _named_as_masks(volumes, series)
    if not masks and not annotations:
        masks = _holding_labels(volumes)
    images = [volume for volume in volumes if volume not in masks]
    return images + series, [volume for volume in volumes if volume in masks] + annotations


def words(text: str) -> list[str]:
    """`labelsTr/CT_mask2` as labels, tr, ct and mask."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", text)]


def mask_values(path: Path) -> list[int] | None:
    """The values above zero in a file that holds labels; None for any other file."""
    try:
        scan = read_scan(path)
    except InputError:
        return None
    values = np.unique(np.unique(scan.volume.array).round())
    if len(values) > MAX_MASK_VALUES or not holds_labels(scan):
        return None
    return [int(value) for value in values if value]


def _item(root: Path, path: Path) -> FoundFile:
    return FoundFile(path, path.relative_to(root).parts)


def _folders(root: Path) -> Iterator[tuple[Path, list[Path]]]:
    seen = set()
    for place, folders, files in os.walk(root, followlinks=True):
        is_new = (real := os.path.realpath(place)) not in seen
        seen.add(real)
        folders[:] = sorted(name for name in folders if is_new and not is_junk(name))
        # A run's own masks are no part of the data.
        if "plan.json" in files:
            folders.clear()
        elif is_new:
            paths = (Path(place, name) for name in sorted(files) if not is_junk(name))
            yield Path(place), [path for path in paths if path.is_file()]


def _probes(files: list[Path]) -> list[Path]:
    """Enough files to find an RTSTRUCT among slices: it differs in name, or else in size."""
    if len(files) <= MAX_PROBES:
        return files
    by_shape = {re.sub(r"[\d.]+", "", file.name): file for file in files}
    by_size = sorted(files, key=lambda file: file.stat().st_size)
    return sorted({*list(by_shape.values())[:MAX_PROBES], by_size[0], by_size[-1]})


def _series_in(root: Path, folder: Path, slices: list[Path]) -> list[FoundFile]:
    if not slices:
        return []
    found = [name for name in MODALITIES if any(is_scan(Path(f"{s}#{name}")) for s in slices)]
    parts = folder.relative_to(root).parts
    if len(found) < 2:
        return [FoundFile(folder, parts, found[0] if found else None)]
    return [FoundFile(Path(f"{folder}#{name}"), parts, name, shares_folder=True) for name in found]


def _named_as_masks(volumes: list[FoundFile], series: list[FoundFile]) -> set[FoundFile]:
    """A word that every path has, as in `seg_study/`, says nothing."""
    counts = {
        item: sum(bool(_MASK_WORD.fullmatch(word)) for word in words("/".join(item.parts)))
        for item in (*volumes, *series)
    }
    least = min(counts.values(), default=0)
    return {volume for volume in volumes if counts[volume] > least}


def _holding_labels(volumes: list[FoundFile]) -> set[FoundFile]:
    """One file is read for all whose paths differ only in their digits."""
    shapes = {volume: re.sub(r"\d+", "0", "/".join(volume.parts)) for volume in volumes}
    samples = {shape: volume for volume, shape in shapes.items()}
    labelled = {shape for shape, one in samples.items() if mask_values(one.path) is not None}
    return {volume for volume, shape in shapes.items() if shape in labelled}
