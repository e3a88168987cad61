"""Reading and writing NIfTI files.

nibabel parses the header. The voxels are streamed here, because nibabel's reading and writing each
hold a second copy of the volume.
"""

import gzip
import io
import math
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip, igzip_lib
from numpy.typing import DTypeLike

from segtrain.errors import InputError
from segtrain.geometry import Array, Grid, Shape, Volume
from segtrain.io.scan import (
    GZIP_MAGIC,
    UNKNOWN_ORIENTATION,
    Scan,
    ScanSource,
    check_size,
    damaged,
    describe_shape,
    is_invertible,
    reading,
    rescaled,
)
from segtrain.labels import look_up
from segtrain.outputs import staged

NiftiHeader = Any  # nibabel's Nifti1Header or Nifti2Header, which are untyped

MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # metres and microns; any other code means millimetres
SPACE_UNIT_BITS = 0b111
MAX_NIFTI1_SIZE = 2**15 - 1
# Tolerances for comparing the qform, whose quaternion is rounded to 32 bits, with the sform.
FORMS_AGREE_COSINE = 5e-3
FORMS_AGREE_VOXELS = 0.1
GEOMETRY_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "pixdim", "xyzt_units"),
)

MAX_DEFLATE_RATIO = 1032
CHUNK_BYTES = 1 << 20
SLAB_VOXELS = 1 << 22
DESCRIPTION_BYTES = 79

_GzipFile: Callable[..., gzip.GzipFile] = igzip.IGzipFile


@dataclass(frozen=True, eq=False)
class NiftiSource(ScanSource):
    header: NiftiHeader

    @property
    def is_flat(self) -> bool:
        return bool(self.header["dim"][0] == 2)

    def pixdim(self, apply_units: bool) -> Array:
        """Return pixdim, which other programs use as the spacing even if the affine differs."""
        return _pixdim(self.header) * (_mm_per_unit(self.header) if apply_units else 1)

    @property
    def value_step(self) -> float:
        return abs(_scaling(self.header)[0]) if self.header.get_data_dtype().kind in "iu" else 0.0


def read_nifti(path: Path) -> Scan:
    header_path, voxel_path = nifti_files(path)
    header = _read_header(header_path)
    i, j, k, channels = _shape(path, header)
    grid, warnings = _read_grid(path, header, (i, j, k))
    offset = float(header["vox_offset"])
    if not 0 <= offset < 2**31:
        raise damaged(path, f"its header puts the voxels at byte {offset:g}")
    if header_path == voxel_path:
        offset = max(offset, header.single_vox_offset)
    dtype = _dtype(path, header, channels)
    planes = _read_voxels(voxel_path, int(offset), (channels * k, j, i), dtype)
    if dtype.names:  # RGB or RGBA, which are never scaled
        array = planes.view(np.uint8).reshape(k, j, i, -1).T
    else:
        slope, intercept = _scaling(header)
        planes = rescaled(planes, [slope] * len(planes), [intercept] * len(planes))
        array = planes.reshape(channels, k, j, i).transpose(0, 3, 2, 1)
    return Scan(Volume(array, grid), NiftiSource(header), warnings=warnings)


def write_nifti(path: Path, volume: Volume, source: ScanSource, table: Array | None) -> None:
    array = volume.array
    dtype = (array if table is None else table).dtype
    header = _new_header(volume.grid, source, dtype, array.shape[:-3])
    channels = array if array.ndim == 4 else [array]
    parts = (slab for channel in channels for slab in slabs(channel))
    _write(path, header, parts if table is None else (look_up(table, slab) for slab in parts))


def write_channels(
    path: Path,
    channels: Iterable[Array],
    extra_axes: Sequence[int],
    grid: Grid,
    source: ScanSource,
    slope: float,
    description: str = "",
) -> None:
    """Write (i, j, k) uint16 arrays one at a time, as one NIfTI file with this scale `slope`.

    `extra_axes` gives the sizes of the axes after k. The arrays fill them with the first axis
    varying fastest.
    """
    header = _new_header(grid, source, np.uint16, extra_axes)
    header.set_slope_inter(slope, 0)
    header["descrip"] = description.encode(errors="replace")[:DESCRIPTION_BYTES]
    _write(path, header, (slab for channel in channels for slab in slabs(channel)))


def read_description(path: Path) -> str:
    with reading(path):
        return str(_read_header(path)["descrip"].item().decode(errors="ignore"))


def nifti_files(path: Path) -> tuple[Path, Path]:
    """Return the header's file and the voxels' file. They differ only for a .hdr and .img pair."""
    pair = re.fullmatch(r"(.*)\.(hdr|img)(\.gz)?", path.name, re.IGNORECASE | re.DOTALL)
    if not pair:
        return path, path

    def partner(suffix: str) -> Path:
        spellings = (suffix, suffix.upper(), f"{suffix}.gz", f"{suffix}.gz".upper())
        candidates = [path.with_name(pair[1] + spelling) for spelling in spellings]
        return next((candidate for candidate in candidates if candidate.exists()), candidates[0])

    return (path, partner(".img")) if pair[2].lower() == "hdr" else (partner(".hdr"), path)


def needs_sform(grid: Grid, source: ScanSource) -> bool:
    """Whether a new header for this grid would have no qform, because the grid is sheared."""
    if isinstance(source, NiftiSource):
        return False
    return not _new_header(grid, source, np.uint8)["qform_code"]


def insert_tag(head: bytes, tag: bytes) -> bytes:
    """Put the provenance tag in the gzip comment, or else in the header's `descrip` field."""
    if head.startswith(GZIP_MAGIC):
        comment_flag = b"\x10"
        return head[:3] + comment_flag + head[4:10] + tag + b"\0" + head[10:]
    is_nifti2 = head[4:7] == b"n+2"
    start = 240 if is_nifti2 else 148
    return head[:start] + tag + head[start + len(tag) :]


def slabs(array: Array) -> Iterator[Array]:
    """Split an (i, j, k) array along k into views of about `SLAB_VOXELS` voxels each."""
    depth = max(1, SLAB_VOXELS // (array.shape[0] * array.shape[1]))
    return (array[:, :, start : start + depth] for start in range(0, array.shape[2], depth))


def _read_header(path: Path) -> NiftiHeader:
    import nibabel

    with _opened(path) as file:
        block = file.read(nibabel.Nifti2Header.sizeof_hdr)
    if not block:
        raise damaged(path, "it is empty")
    kinds: list[NiftiHeader] = [nibabel.Nifti1Header, nibabel.Nifti2Header]
    for kind in kinds:
        for byte_order in "<>":
            if block[:4] != struct.pack(f"{byte_order}i", kind.sizeof_hdr):
                continue
            if len(block) < kind.sizeof_hdr:
                raise damaged(path, "it is truncated")
            header = kind(block[: kind.sizeof_hdr], byte_order, check=False)
            if header["magic"].item() not in (kind.single_magic, kind.pair_magic):
                _clear_analyze_fields(header)
            return header
    raise InputError(f"{path} has no NIfTI header. Check its format, or export it again.")


def _clear_analyze_fields(header: NiftiHeader) -> None:
    """Analyze 7.5 stores unrelated data in the bytes where NIfTI has its geometry."""
    for field in set(GEOMETRY_FIELDS) - {"pixdim"}:
        header[field] = 0


def _shape(path: Path, header: NiftiHeader) -> tuple[int, int, int, int]:
    rank, *sizes = (int(size) for size in header["dim"])
    if not 1 <= rank <= len(sizes):
        raise damaged(path, f"its header gives {rank} dimensions")
    i, j, k, *rest = sizes[:rank] + [1] * (3 - rank)
    check_size(path, (i, j, k, *rest))
    if sum(size > 1 for size in rest) > 1:
        raise InputError(
            f"{path} has the shape {describe_shape(sizes[:rank])}. "
            "Save it as 3D, or as 4D with the channels last."
        )
    return i, j, k, math.prod(rest)


def _dtype(path: Path, header: NiftiHeader, channels: int) -> np.dtype[np.generic]:
    try:
        dtype: np.dtype[np.generic] = header.get_data_dtype()
    except KeyError:
        raise damaged(path, f"its data type, {header['datatype']}, is unknown") from None
    is_colour_volume = dtype.names and channels == 1
    if dtype.kind not in "iuf" and not is_colour_volume:
        raise InputError(
            f"{path} holds {header.get_value_label('datatype')} voxels. "
            "Save it with one real number per voxel and channel."
        )
    return dtype


def _read_voxels(
    path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype[np.generic]
) -> Array:
    size_bytes = math.prod(shape) * dtype.itemsize
    truncated = damaged(path, f"it is truncated, with less than its {size_bytes:,} bytes of voxels")
    if offset + size_bytes > path.stat().st_size * (MAX_DEFLATE_RATIO if _is_gzip(path) else 1):
        raise truncated
    raw = np.empty(size_bytes, np.uint8)
    with _opened(path) as file:
        file.seek(offset)
        for start in range(0, size_bytes, CHUNK_BYTES):
            chunk = raw.data[start : start + CHUNK_BYTES]
            if file.readinto(chunk) < len(chunk):
                raise truncated
        while file.read(CHUNK_BYTES):  # gzip verifies its checksum only on reaching the end
            pass
    array = raw.view(dtype.newbyteorder("=")).reshape(shape)
    return array if dtype.isnative else array.byteswap(inplace=True)


@contextmanager
def _opened(path: Path) -> Iterator[io.BufferedIOBase]:
    try:
        with _GzipFile(path, "rb") if _is_gzip(path) else path.open("rb") as file:
            yield file
    except EOFError as error:
        raise damaged(path, "it is truncated") from error
    except (gzip.BadGzipFile, igzip_lib.IsalError) as error:  # type: ignore[misc]
        raise damaged(path, "its compressed data is corrupt") from error


def _is_gzip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == GZIP_MAGIC


def _scaling(header: NiftiHeader) -> tuple[float, float]:
    """Return the slope and the intercept, with the identity in place of invalid values."""
    slope, intercept = float(header["scl_slope"]), float(header["scl_inter"])
    if slope == 0 or not math.isfinite(slope):
        return 1.0, 0.0
    return slope, intercept if math.isfinite(intercept) else 0.0


def _read_grid(path: Path, header: NiftiHeader, shape: Shape) -> tuple[Grid, tuple[str, ...]]:
    """Return the grid, and a warning for each assumption that was needed to get it."""
    affine, warnings = _choose_affine(header)
    if not is_invertible(affine):
        raise InputError(
            f"{path} has an affine that is not invertible, so its voxels have no positions. "
            "Export it again with a valid qform or sform."
        )
    affine[:3] *= _mm_per_unit(header)
    return Grid(shape, affine), warnings


def _mm_per_unit(header: NiftiHeader) -> float:
    return MM_PER_UNIT.get(int(header["xyzt_units"]) & SPACE_UNIT_BITS, 1.0)


def _choose_affine(header: NiftiHeader) -> tuple[Array, tuple[str, ...]]:
    qform = _qform(header) if header["qform_code"] > 0 else None
    sform = header.get_sform() if header["sform_code"] > 0 else None
    pixdim = _pixdim(header)
    if sform is None:
        if qform is None:
            return np.diag([*pixdim, 1.0]), (UNKNOWN_ORIENTATION,)
        return qform, ()
    if qform is None:
        unit_length = np.allclose(np.linalg.norm(sform[:3, :3], axis=0), 1, atol=1e-3)
        if unit_length and not np.allclose(pixdim, 1, atol=1e-3):
            warning = "The sform has axes of unit length, so the spacing is taken from pixdim."
            return sform * [*pixdim, 1.0], (warning,)
        return sform, ()
    if not is_invertible(sform):
        return qform, ("The sform is not invertible, so the qform is used.",)
    if not _forms_agree(qform, sform):
        return sform, ("The qform and the sform disagree. The sform is used.",)
    return sform, ()


def _pixdim(header: NiftiHeader) -> Array:
    pixdim = np.abs(header["pixdim"][1:4].astype(np.float64))
    return np.where(np.isfinite(pixdim) & (pixdim > 0), pixdim, 1.0)


def _qform(header: NiftiHeader) -> Array:
    """Compute the qform by the standard. nibabel rejects a qfac of 0 and a rounded quaternion."""
    from nibabel.quaternions import quat2mat

    vector = np.array([header[f"quatern_{part}"] for part in "bcd"], np.float64)
    real_squared = 1 - vector @ vector
    real = np.sqrt(real_squared) if real_squared > 1e-7 else 0.0
    handedness = -1 if header["pixdim"][0] < 0 else 1
    affine = np.eye(4)
    with np.errstate(invalid="ignore"):
        affine[:3, :3] = quat2mat([real, *vector]) * _pixdim(header) * [1, 1, handedness]
    affine[:3, 3] = [header[f"qoffset_{axis}"] for axis in "xyz"]
    return affine


def _forms_agree(qform: Array, sform: Array) -> bool:
    change = np.abs(qform - sform)[:3]
    spacing = np.linalg.norm(sform[:3, :3], axis=0)
    return bool(
        (change[:, :3] <= FORMS_AGREE_COSINE * spacing).all()
        and (change[:, 3] <= FORMS_AGREE_VOXELS * spacing.min()).all()
    )


def _new_header(
    grid: Grid, source: ScanSource, dtype: DTypeLike, extra_axes: Sequence[int] = ()
) -> NiftiHeader:
    """Return a header that has only a shape, a type and geometry.

    The geometry fields are copied from `source` if that is a NIfTI file, and else come from `grid`.
    """
    import nibabel

    original = source.header if isinstance(source, NiftiSource) else None
    large = isinstance(original, nibabel.Nifti2Header) or max(grid.shape) > MAX_NIFTI1_SIZE
    header = nibabel.Nifti2Header() if large else nibabel.Nifti1Header()
    header.set_data_dtype(dtype)
    shape = grid.shape[:2] if source.is_flat else grid.shape
    header.set_data_shape((*grid.shape, *extra_axes) if extra_axes else shape)
    header.set_data_offset(header.single_vox_offset)
    if original is not None:
        for field in GEOMETRY_FIELDS:
            header[field] = original[field]
        if extra_axes and original["dim"][0] > 3:
            header["toffset"] = original["toffset"]
        return header
    header.set_xyzt_units("mm")
    header.set_sform(grid.affine, code="scanner")
    header.set_qform(grid.affine, code="scanner")
    time = source.time_axis
    if extra_axes and time:
        header.set_xyzt_units("mm", time.unit)
        header["pixdim"][4], header["toffset"] = time.step, time.start
    # A qform cannot hold shear. ITK would still use it, and silently misplace the voxels.
    if not _forms_agree(_qform(header), grid.affine):
        header["qform_code"] = 0
    return header


def _write(path: Path, header: NiftiHeader, parts: Iterable[Array]) -> None:
    """Write the header, then each (i, j, k) slab of `parts`."""
    dtype = header.get_data_dtype()
    with staged(path) as partial, partial.open("wb") as raw:
        compress = path.suffix.lower() == ".gz"
        # With no name and no time in the gzip header, equal voxels give equal files.
        with _GzipFile("", "wb", 1, raw, mtime=0) if compress else raw as file:
            file.write(header.binaryblock.ljust(header.single_vox_offset, b"\0"))
            written = 0
            for part in parts:
                file.write(np.ascontiguousarray(part.T, dtype).data.cast("B"))
                written += part.size
        if written != math.prod(header.get_data_shape()):
            raise ValueError(f"{written} voxels for a shape of {header.get_data_shape()}")
