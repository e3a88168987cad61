"""Writing masks, images and class probabilities in any format."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import numpy as np

from segtrain.errors import InputError
from segtrain.geometry import Array, Grid, Volume
from segtrain.io.dicom.source import DicomSource
from segtrain.io.itk import write_itk
from segtrain.io.names import suffix_among, unique_names
from segtrain.io.nifti import slabs, write_nifti
from segtrain.io.nifti_header import new_header
from segtrain.io.scan import ScanSource
from segtrain.labels import LabelMap, look_up

MaskFormat = Literal["nifti", "nrrd", "seg", "rtstruct"]
SUFFIXES: dict[MaskFormat, str] = {
    "nifti": ".nii.gz",
    "nrrd": ".nrrd",
    "seg": ".seg.dcm",
    "rtstruct": ".rtstruct.dcm",
}
IMAGE_SUFFIXES = (".nii.gz", ".nii", ".nrrd", ".mha")


def check_writable(source: ScanSource, format: MaskFormat) -> None:
    if format not in ("seg", "rtstruct"):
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
) -> list[Path]:
    """Write labels that lie on the scan's grid. `classes` holds each class's name and value."""
    check_writable(source, format)
    names = [name for name, _ in classes]
    if format == "seg" and isinstance(source, DicomSource):
        from segtrain.io.dicom.seg_writer import write_seg

        write_seg(path, labels, names, source)
    elif format == "rtstruct" and isinstance(source, DicomSource):
        from segtrain.io.dicom.rtstruct_writer import write_rtstruct

        write_rtstruct(path, labels, names, source)
    elif overlapping:
        return _write_class_files(path, labels, names, source, format)
    else:
        table = value_of_each_code(labels.members, [value for _, value in classes])
        _write_values(path, labels, table, source, format)
    return [path]


def value_of_each_code(members: Array, values: Sequence[int]) -> Array:
    """What a mask holds for each code: the value of its innermost class."""
    table = np.zeros(len(members), np.min_scalar_type(max(values, default=0)))
    outermost_first = np.argsort(-members.sum(axis=0), kind="stable")
    for index in outermost_first:
        table[members[:, index]] = values[index]
    return table


def _write_values(
    path: Path, labels: LabelMap, table: Array, source: ScanSource, format: MaskFormat
) -> None:
    if format == "nrrd":
        write_itk(path, Volume(look_up(table, labels.codes), labels.grid))
    else:
        header = new_header(labels.grid, source, table.dtype, channels=None)
        write_nifti(path, header, (look_up(table, slab) for slab in slabs(labels.codes)))


def _write_class_files(
    path: Path, labels: LabelMap, names: Sequence[str], source: ScanSource, format: MaskFormat
) -> list[Path]:
    named = path if suffix_among(path, IMAGE_SUFFIXES) else Path(f"{path}{SUFFIXES[format]}")
    with all_or_none() as written:
        for file, member in zip(class_paths(named, names), labels.members.T, strict=True):
            _write_values(file, labels, member.astype(np.uint8), source, format)
            written.append(file)
    return written


def class_paths(path: Path, names: Sequence[str]) -> list[Path]:
    """A file for each class, in a folder named as `path` without its suffix."""
    suffix = image_suffix(path)
    folder = path.parent / path.name[: -len(suffix)]
    return [folder / (name + suffix) for name in unique_names(names)]


@contextmanager
def all_or_none() -> Iterator[list[Path]]:
    """Yield a list for the files written. A failure removes them, lest a part pass for all."""
    written: list[Path] = []
    try:
        yield written
    except BaseException:
        for file in written:
            file.unlink()
        raise


def image_suffix(path: Path) -> str:
    """The suffix of a path that an image can be written to, or a refusal."""
    if suffix := suffix_among(path, IMAGE_SUFFIXES):
        return suffix
    raise InputError(f"{path} names no image format. End it in {', '.join(IMAGE_SUFFIXES)}.")


def write_channels(
    path: Path, channels: Iterable[Array], count: int, grid: Grid, source: ScanSource, slope: float
) -> None:
    """Write `count` (i, j, k) uint16 arrays, one at a time, as a 4D NIfTI scaled by `slope`."""
    header = new_header(grid, source, np.uint16, count)
    header.set_slope_inter(slope, 0)
    write_nifti(path, header, (slab for channel in channels for slab in slabs(channel)))


def write_image(path: Path, volume: Volume, source: ScanSource | None = None) -> None:
    """Write an (i, j, k) or (channel, i, j, k) volume in the format of `path`'s suffix.

    `source` is that of a scan on the same grid, whose header a NIfTI file then takes.
    """
    array = volume.array.view(np.uint8) if volume.array.dtype == np.bool_ else volume.array
    channels = array if array.ndim == 4 else array[None]
    count = len(channels) if len(channels) > 1 else None
    if image_suffix(path).startswith(".nii"):
        header = new_header(volume.grid, source or ScanSource(), array.dtype, count)
        write_nifti(path, header, (slab for channel in channels for slab in slabs(channel)))
    else:
        write_itk(path, Volume(channels if count else channels[0], volume.grid))
