"""The table of file formats, and reading a scan in any of them.

Writing masks and images in any format.
"""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from segtrain.errors import InputError
from segtrain.geometry import Array, Volume
from segtrain.io import itk, nifti
from segtrain.io.descriptions import UNNAMED, Algorithm, Description
from segtrain.io.dicom.source import DicomSource
from segtrain.io.names import (
    ITK_SUFFIXES,
    NIFTI_SUFFIXES,
    dicom_labels,
    split_selector,
    suffix_among,
    unique_names,
)
from segtrain.io.nrrd_segments import write_segmentation
from segtrain.io.scan import Scan, ScanSource, reading
from segtrain.labels import LabelMap, class_colour
from segtrain.plan import TRUE_READING, FileReading, LabelSchema

DicomFormat = Literal["seg", "rtstruct"]
MaskFormat = Literal["nifti", "nrrd", "seg.nrrd", DicomFormat]

MAX_SNAP_VALUE = 2**16 - 1  # ITK-SNAP refuses a whole file for one larger label.


@dataclass(frozen=True)
class VolumeFormat:
    """Files that hold an array and its grid."""

    written: tuple[str, ...]  # suffixes; a predicted mask gets the first
    readable: tuple[str, ...]
    read: Callable[[Path], Scan]
    files: Callable[[Path], Sequence[Path]]  # the header's and the voxels'
    # The last argument, if any, is a table of the value to write for each voxel value.
    write: Callable[[Path, Volume, ScanSource, Array | None], None]


@dataclass(frozen=True)
class SegmentationFormat:
    """Masks of named classes on a grid of their own. A volume format reads them."""

    written: tuple[str, ...]
    write: Callable[[Path, LabelMap, Sequence[Description]], None]


@dataclass(frozen=True)
class DicomMaskFormat:
    """Masks of named classes that refer to the slices of a DICOM series."""

    written: tuple[str, ...]
    writer: str  # imported on use, since highdicom and pydicom are slow to load

    def write(
        self, path: Path, labels: LabelMap, descriptions: Sequence[Description], source: DicomSource
    ) -> None:
        names = dicom_labels([each.name for each in descriptions])
        valid = [replace(each, name=name) for each, name in zip(descriptions, names, strict=True)]
        pkgutil.resolve_name(self.writer)(path, labels, valid, source)


Format = VolumeFormat | SegmentationFormat | DicomMaskFormat
FORMATS: dict[MaskFormat, Format] = {
    "nifti": VolumeFormat(
        (".nii.gz", ".nii"), NIFTI_SUFFIXES, nifti.read_nifti, nifti.nifti_files, nifti.write_nifti
    ),
    "nrrd": VolumeFormat(
        (".nrrd", ".mha"), ITK_SUFFIXES, itk.read_itk, itk.itk_files, itk.write_itk
    ),
    "seg.nrrd": SegmentationFormat((".seg.nrrd",), write_segmentation),
    "seg": DicomMaskFormat((".seg.dcm",), "segtrain.io.dicom.seg_writer:write_seg"),
    "rtstruct": DicomMaskFormat((".rtstruct.dcm",), "segtrain.io.dicom.rtstruct:write_rtstruct"),
}
VOLUME_FORMATS = [format for format in FORMATS.values() if isinstance(format, VolumeFormat)]
SUFFIXES = {name: format.written[0] for name, format in FORMATS.items()}


def mask_format(name: MaskFormat) -> Format:
    if name not in FORMATS:
        raise InputError(f"the format {name!r} is unknown. Use {', '.join(FORMATS)}.")
    return FORMATS[name]


def volume_format(path: Path) -> VolumeFormat | None:
    """The format of a path that must exist. None is DICOM, whose files need no suffix."""
    base, selector = split_selector(path)
    if not base.exists():
        raise InputError(f"{base} does not exist. Check the path.")
    if not (base.is_file() or base.is_dir()):
        raise InputError(f"{base} is neither a file nor a folder. Save the scan to a file.")
    for format in VOLUME_FORMATS:
        if base.is_file() and suffix_among(base, format.readable):
            if selector:
                raise InputError(f"{base} is not DICOM, so it has no series. Remove #{selector}.")
            return format
    return None


def read_scan(path: Path, file_reading: FileReading = TRUE_READING, in_time: bool = False) -> Scan:
    """Read a NIfTI, NRRD or MetaImage file, or a DICOM series with an optional `#SELECTOR`.

    With `in_time`, a series may have several time points, which lie where a file's channels do.
    """
    base, selector = split_selector(path)
    with reading(path):
        if format := volume_format(path):
            return format.read(base)
        from segtrain.io.dicom.series import read_series

        return read_series(base, selector, file_reading, in_time)


def check_writable(source: ScanSource, format: MaskFormat) -> None:
    """Refuse a format that is unknown, or that a scan from this source cannot have a mask in."""
    if not isinstance(mask_format(format), DicomMaskFormat):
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


def write_mask(
    path: Path,
    labels: LabelMap,
    classes: Sequence[tuple[str, int]],
    source: ScanSource,
    format: MaskFormat,
    overlapping: bool = False,
    algorithm: Algorithm = UNNAMED,
) -> list[Path]:
    """Write a prediction that lies on the scan's grid. `classes` holds each name and value."""
    names, writer = [name for name, _ in classes], mask_format(format)
    codes = Volume(labels.codes, labels.grid)
    if not isinstance(writer, VolumeFormat):
        descriptions = [
            Description(name, algorithm=algorithm, colour=class_colour(index), value=value)
            for index, (name, value) in enumerate(classes)
        ]
        write_named_mask(path, labels, descriptions, source, format)
    elif overlapping:
        named = path if suffix_among(path, writer.written) else Path(f"{path}{writer.written[0]}")
        files = class_paths(named, names)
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
    check_writable(source, format)
    writer = mask_format(format)
    if isinstance(writer, SegmentationFormat):
        writer.write(path, labels, descriptions)
    else:
        assert isinstance(writer, DicomMaskFormat)
        assert isinstance(source, DicomSource)
        writer.write(path, labels, descriptions, source)


def label_descriptions(labelling: LabelSchema) -> str:
    """ITK-SNAP's label description file, whose names end at a double quote or a line's end."""
    lines = [
        "# ITK-SnAP Label Description File",
        "# IDX R G B A VIS MSH LABEL",
        '0 0 0 0 0 0 0 "Clear Label"',
    ]
    for index, target in enumerate(labelling.classes):
        name = " ".join(target.name.replace('"', "'").splitlines())
        red, green, blue = class_colour(index)
        if target.value <= MAX_SNAP_VALUE:
            lines.append(f'{target.value} {red} {green} {blue} 1 1 1 "{name}"')
    return "\n".join(lines) + "\n"


def label_warnings(names: Sequence[str], format: MaskFormat) -> list[str]:
    """A warning, if the format will change any of the classes' names."""
    pairs = zip(names, dicom_labels(names), strict=True)
    changed = [f"{name!r} is written as {label!r}" for name, label in pairs if name != label]
    if changed and isinstance(mask_format(format), DicomMaskFormat):
        return [f"DICOM cannot hold every class's name: {'; '.join(changed)}."]
    return []


def save_labels(
    path: Path,
    labels: LabelMap,
    labelling: LabelSchema,
    source: ScanSource,
    format: MaskFormat,
    algorithm: Algorithm = UNNAMED,
) -> list[Path]:
    """`write_mask`, for a plan's classes."""
    classes = [(target.name, target.value) for target in labelling.classes]
    overlapping = labelling.arrangement == "overlapping"
    return write_mask(path, labels, classes, source, format, overlapping, algorithm)


def value_of_each_code(members: Array, values: Sequence[int]) -> Array:
    """What a mask holds for each code: the value of its innermost class."""
    table = np.zeros(len(members), np.min_scalar_type(max(values, default=0)))
    outermost_first = np.argsort(-members.sum(axis=0), kind="stable")
    for index in outermost_first:
        table[members[:, index]] = values[index]
    return table


def class_paths(path: Path, names: Sequence[str]) -> list[Path]:
    """A file for each class, in a folder named as `path` without its suffix."""
    suffix = suffix_among(path, image_format(path).written)
    folder = path.parent / path.name[: -len(suffix)]
    return [folder / (name + suffix) for name in unique_names(names)]


def image_format(path: Path) -> VolumeFormat:
    """The format in which an image is written to `path`, or a refusal."""
    for format in VOLUME_FORMATS:
        if suffix_among(path, format.written):
            return format
    suffixes = ", ".join(suffix for format in VOLUME_FORMATS for suffix in format.written)
    raise InputError(f"{path} names no image format. End it in {suffixes}.")


def write_image(path: Path, volume: Volume, source: ScanSource | None = None) -> None:
    """Write an (i, j, k) or (channel, i, j, k) volume in the format of `path`'s suffix.

    `source` is that of a scan on the same grid, whose header a NIfTI file then takes.
    """
    array = volume.array.view(np.uint8) if volume.array.dtype == np.bool_ else volume.array
    if array.ndim == 4 and len(array) == 1:
        array = array[0]
    image_format(path).write(path, Volume(array, volume.grid), source or ScanSource(), None)
