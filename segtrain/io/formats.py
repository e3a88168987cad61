"""The table of file formats: each one's suffixes, reader, writer and provenance tag.

To add a format, write its functions in a module of this package, then add a row to `FORMATS` and
its name to `MaskFormat`. Finding scans, `predict --format` and `convert` all follow the table.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from segtrain.errors import InputError
from segtrain.geometry import Array, Volume
from segtrain.io import itk, nifti
from segtrain.io.scan import Scan, ScanSource
from segtrain.outputs.tags import TagInserter, register_inserter


@dataclass(frozen=True)
class Format:
    """The properties that all file formats share.

    Attributes:
        written: The suffixes that segtrain can write. A predicted mask gets the first.
        insert_tag: Puts the provenance tag into the first bytes of a finished file.
        is_dicom: Whether a file refers to the slices of a DICOM series instead of having a grid.
    """

    written: tuple[str, ...]
    insert_tag: TagInserter
    is_dicom: bool = field(default=False, kw_only=True)


@dataclass(frozen=True)
class VolumeFormat(Format):
    """A format that stores an array and its grid, and so can hold an image or a label map.

    Attributes:
        readable: The suffixes that segtrain can read, in lower case.
        read: Returns the scan as a (channel, i, j, k) array with an affine in RAS millimetres.
        write: Writes an (i, j, k) or (channel, i, j, k) volume. If its last argument is a look-up
            table, it writes `table[array]`.
        files: Lists the files that a scan consists of, if the header and voxels can be separate.
    """

    readable: tuple[str, ...]
    read: Callable[[Path], Scan]
    write: Callable[[Path, Volume, ScanSource, Array | None], None]
    files: Callable[[Path], Sequence[Path]] = lambda path: [path]


@dataclass(frozen=True)
class NamedMaskFormat(Format):
    """A format that stores a mask as named classes, which may overlap.

    Attributes:
        writer: The "module:function" that takes a path, a `LabelMap`, a `Description` of each class
            and the scan's source. It is imported on use, because highdicom and pydicom load slowly.
    """

    writer: str


def _insert_in_dicom_preamble(head: bytes, tag: bytes) -> bytes:
    return tag + head[len(tag) :]


MaskFormat = Literal["nifti", "nrrd", "seg.nrrd", "seg", "rtstruct"]
FORMATS: dict[MaskFormat, Format] = {
    "nifti": VolumeFormat(
        readable=(".nii.gz", ".nii", ".hdr.gz", ".hdr", ".img.gz", ".img"),
        written=(".nii.gz", ".nii"),
        read=nifti.read_nifti,
        write=nifti.write_nifti,
        files=nifti.nifti_files,
        insert_tag=nifti.insert_tag,
    ),
    "nrrd": VolumeFormat(
        readable=(".nrrd", ".nhdr", ".mha", ".mhd"),
        written=(".nrrd", ".mha"),
        read=itk.read_itk,
        write=itk.write_itk,
        files=itk.itk_files,
        insert_tag=itk.insert_tag,
    ),
    "seg.nrrd": NamedMaskFormat(
        written=(".seg.nrrd",),
        writer="segtrain.io.nrrd_segments:write_segmentation",
        insert_tag=itk.insert_tag,
    ),
    "seg": NamedMaskFormat(
        written=(".seg.dcm", ".dcm"),
        writer="segtrain.io.dicom.seg_writer:write_seg",
        is_dicom=True,
        insert_tag=_insert_in_dicom_preamble,
    ),
    "rtstruct": NamedMaskFormat(
        written=(".rtstruct.dcm", ".dcm"),
        writer="segtrain.io.dicom.rtstruct:write_rtstruct",
        is_dicom=True,
        insert_tag=_insert_in_dicom_preamble,
    ),
}

VOLUME_FORMATS = {name: row for name, row in FORMATS.items() if isinstance(row, VolumeFormat)}
SUFFIXES = {name: row.written[0] for name, row in FORMATS.items()}

# `outputs` is a lower layer than `io`, so it cannot read this table itself.
for _row in FORMATS.values():
    register_inserter(_row.written, _row.insert_tag)


def mask_format(name: MaskFormat) -> Format:
    """Return the format of this name, or raise `InputError`."""
    if name not in FORMATS:
        raise InputError(f"the format {name!r} is unknown. Use {', '.join(FORMATS)}.")
    return FORMATS[name]
