"""Writing masks and images in any of the formats."""

import pkgutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from segtrain.errors import InputError
from segtrain.geometry import Array, Grid, Volume
from segtrain.io.descriptions import UNNAMED, Algorithm, Description
from segtrain.io.dicom.source import DicomSource
from segtrain.io.formats import (
    VOLUME_FORMATS,
    MaskFormat,
    NamedMaskFormat,
    VolumeFormat,
    mask_format,
)
from segtrain.io.names import dicom_labels, suffix_among, unique_names
from segtrain.io.nifti import needs_sform
from segtrain.io.scan import ScanSource
from segtrain.labels import LabelMap, class_colour
from segtrain.plan import LabelSchema

MAX_SNAP_VALUE = 2**16 - 1  # ITK-SNAP rejects the whole file if one label is larger.


def save_labels(
    path: Path,
    labels: LabelMap,
    labelling: LabelSchema,
    source: ScanSource,
    format: MaskFormat,
    algorithm: Algorithm = UNNAMED,
) -> list[Path]:
    """Write a prediction with the names and values of a plan's classes. See `write_mask`."""
    classes = [(target.name, target.value) for target in labelling.classes]
    overlapping = labelling.arrangement == "overlapping"
    return write_mask(path, labels, classes, source, format, overlapping, algorithm)


def write_mask(
    path: Path,
    labels: LabelMap,
    classes: Sequence[tuple[str, int]],
    source: ScanSource,
    format: MaskFormat,
    overlapping: bool = False,
    algorithm: Algorithm = UNNAMED,
) -> list[Path]:
    """Write a prediction that is on its scan's grid, and return the files written.

    `classes` holds each class's name and value. If they are `overlapping` and the format holds one
    value per voxel, each class gets a file in a folder (see `class_paths`).
    """
    writer = mask_format(format)
    codes = Volume(labels.codes, labels.grid)
    if not isinstance(writer, VolumeFormat):
        descriptions = [
            Description(name, algorithm=algorithm, colour=class_colour(index), value=value)
            for index, (name, value) in enumerate(classes)
        ]
        write_named_mask(path, labels, descriptions, source, format)
    elif overlapping:
        named = path if suffix_among(path, writer.written) else Path(f"{path}{writer.written[0]}")
        files = class_paths(named, [name for name, _ in classes])
        for file, member in zip(files, labels.members.T, strict=True):
            writer.write(file, codes, source, member.astype(np.uint8))
        return files
    else:
        table = value_of_each_code(labels.members, [value for _, value in classes])
        writer.write(path, codes, source, table)
    return [path]


def write_named_mask(
    path: Path,
    labels: LabelMap,
    descriptions: Sequence[Description],
    source: ScanSource,
    format: MaskFormat,
) -> None:
    """Write a mask in a format that stores class names: .seg.nrrd, SEG or RTSTRUCT."""
    check_writable(source, format)
    row = mask_format(format)
    assert isinstance(row, NamedMaskFormat)
    if row.is_dicom:
        names = dicom_labels([description.name for description in descriptions])
        descriptions = [replace(d, name=name) for d, name in zip(descriptions, names, strict=True)]
    pkgutil.resolve_name(row.writer)(path, labels, descriptions, source)


def write_image(path: Path, volume: Volume, source: ScanSource | None = None) -> None:
    """Write an (i, j, k) or (channel, i, j, k) volume in the format of `path`'s suffix.

    If `source` comes from a NIfTI scan on the same grid, a NIfTI output copies its geometry fields.
    """
    array = volume.array.view(np.uint8) if volume.array.dtype == np.bool_ else volume.array
    if array.ndim == 4 and len(array) == 1:
        array = array[0]
    image_format(path).write(path, Volume(array, volume.grid), source or ScanSource(), None)


def image_format(path: Path) -> VolumeFormat:
    """Return the volume format that `path`'s suffix selects for writing, or raise `InputError`."""
    for format in VOLUME_FORMATS.values():
        if suffix_among(path, format.written):
            return format
    suffixes = ", ".join(suffix for format in VOLUME_FORMATS.values() for suffix in format.written)
    raise InputError(f"{path} does not have the suffix of an image format. Use one of {suffixes}.")


def class_paths(path: Path, names: Sequence[str]) -> list[Path]:
    """Return a path for each class, in a folder named like `path` without its suffix."""
    suffix = suffix_among(path, image_format(path).written)
    folder = path.parent / path.name[: -len(suffix)]
    return [folder / (name + suffix) for name in unique_names(names)]


def value_of_each_code(members: Array, values: Sequence[int]) -> Array:
    """Return the label value to write for each code, which is that of its innermost class."""
    table = np.zeros(len(members), np.min_scalar_type(max(values, default=0)))
    outermost_first = np.argsort(-members.sum(axis=0), kind="stable")
    for index in outermost_first:
        table[members[:, index]] = values[index]
    return table


def check_writable(source: ScanSource, format: MaskFormat) -> None:
    """Raise `InputError` if the format is unknown, or cannot hold a mask of this scan."""
    if not mask_format(format).is_dicom:
        return
    if not isinstance(source, DicomSource):
        raise InputError(
            f"{format.upper()} refers to the slices of a DICOM series, and this scan is not DICOM. "
            "Give the original series, or use the format nifti or nrrd."
        )
    if not source.has_uids:
        raise InputError(
            f"{format.upper()} refers to slices by their UIDs, which this series lacks. "
            "Export it again with them, or use the format nifti or nrrd."
        )


def label_warnings(names: Sequence[str], format: MaskFormat) -> list[str]:
    """Return a warning if the format cannot store some class names unchanged."""
    pairs = zip(names, dicom_labels(names), strict=True)
    changed = [f"{name!r} is written as {label!r}" for name, label in pairs if name != label]
    if changed and mask_format(format).is_dicom:
        return [f"DICOM cannot hold every class's name: {'; '.join(changed)}."]
    return []


def shear_warnings(path: Path, grid: Grid, source: ScanSource) -> tuple[str, ...]:
    """Return a warning if `path` will be a NIfTI file whose geometry only an sform can hold."""
    if not (suffix_among(path, VOLUME_FORMATS["nifti"].readable) and needs_sform(grid, source)):
        return ()
    return (
        "The scan's grid is sheared, as by gantry tilt. The NIfTI file holds that exactly, but "
        "programs built on ITK, such as 3D Slicer and nnU-Net, may refuse it. Write NRRD for them.",
    )


def label_descriptions(labelling: LabelSchema) -> str:
    """Return the text of an ITK-SNAP label description file for the classes."""
    lines = [
        "# ITK-SnAP Label Description File",
        "# IDX R G B A VIS MSH LABEL",
        '0 0 0 0 0 0 0 "Clear Label"',
    ]
    for index, target in enumerate(labelling.classes):
        # ITK-SNAP ends a name at a double quote or a line break.
        name = " ".join(target.name.replace('"', "'").splitlines())
        red, green, blue = class_colour(index)
        if target.value <= MAX_SNAP_VALUE:
            lines.append(f'{target.value} {red} {green} {blue} 1 1 1 "{name}"')
    return "\n".join(lines) + "\n"
