"""Reading and writing NRRD and MetaImage files.

SimpleITK handles the voxels. The header is also parsed here, because ITK ignores its units, some of
its spaces, and the checksum of compressed data.
"""

import os
import re
import shutil
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from isal import igzip_lib, isal_zlib

from segtrain.errors import InputError
from segtrain.geometry import Array, Grid, Volume
from segtrain.io.scan import (
    FLIP_LPS_RAS,
    GZIP_MAGIC,
    UNKNOWN_ORIENTATION,
    Scan,
    ScanSource,
    TimeAxis,
    check_size,
    damaged,
    is_invertible,
    rescaled,
)
from segtrain.labels import look_up
from segtrain.outputs import staged
from segtrain.outputs.tags import insert_line

MAX_HEADER_LINES = 100_000
MAX_LINE_BYTES = CHUNK_BYTES = 1 << 20
FIELD = re.compile(r"([^:=]+)(:=|:|=)(.*)")
DATA_FILE = re.compile(rb"(?im)^(data ?file: *|ElementDataFile *= *)[^\r\n]*")
ORIENTATION_FIELDS = {"spacedirections", "transformmatrix", "orientation", "rotation"}
MM_PER_UNIT = {
    "mm|millimet(er|re)s?": 1.0,
    "m|met(er|re)s?": 1000.0,
    "cm|centimet(er|re)s?": 10.0,
    "[u\N{MICRO SIGN}\N{GREEK SMALL LETTER MU}]m|microns?|micromet(er|re)s?": 1e-3,
    "nm|nanomet(er|re)s?": 1e-6,
    "\N{LATIN SMALL LETTER A WITH RING ABOVE}|angstroms?": 1e-7,
    "in|inch(es)?": 25.4,
}
NO_UNIT = re.compile("px|pixels?|voxels?|none|unknown", re.IGNORECASE)
# ITK converts the RAS and LAS spaces to LPS, but not their variants with a time axis.
SIGNS_TO_LPS = {
    "rast": (-1, -1, 1),
    "rightanteriorsuperiortime": (-1, -1, 1),
    "last": (1, -1, 1),
    "leftanteriorsuperiortime": (1, -1, 1),
}
ZLIB_OR_GZIP = 32 + isal_zlib.MAX_WBITS

# The NRRD and MetaImage libraries keep their error messages and settings in globals.
_LIBRARY_LOCK = threading.Lock()


@dataclass(frozen=True)
class ItkHeader:
    """The text header of a NRRD or MetaImage file. Keys are in lower case, without spaces."""

    path: Path
    fields: Mapping[str, str]
    custom: Mapping[str, str]  # NRRD's `key:=value` pairs
    size_bytes: int

    @classmethod
    def read(cls, path: Path) -> Self:
        fields: dict[str, str] = {}
        custom: dict[str, str] = {}
        with path.open("rb") as file:
            for _ in range(MAX_HEADER_LINES):
                raw = file.readline(MAX_LINE_BYTES)
                line = _decoded(raw).strip()
                if not raw or (not line and is_nrrd(path)):
                    break
                match = FIELD.fullmatch(line)
                if match:
                    key, separator, value = match.groups()
                    key = "".join(key.lower().split())
                    if separator == ":=":
                        custom[key] = _unescaped(value.strip())
                    else:
                        fields[key] = value.strip()
                if "elementdatafile" in fields and not is_nrrd(path):
                    break
            return cls(path, fields, custom, file.tell())

    @property
    def has_orientation(self) -> bool:
        return bool(ORIENTATION_FIELDS & self.fields.keys())

    @property
    def voxel_file(self) -> Path | None:
        """The file that holds the voxels, or None if it is missing or there are several."""
        name = self.fields.get("datafile" if is_nrrd(self.path) else "elementdatafile", "LOCAL")
        path = self.path if name.upper() == "LOCAL" else self.path.parent / name
        return path if path.is_file() else None

    def to_lps_mm(self) -> tuple[Array, tuple[str, ...]]:
        """Return the per-axis factors that convert ITK's positions to LPS mm, and any warnings."""
        text = self.fields.get("spaceunits") or self.fields.get("distanceunits", "")
        units = re.findall(r'[^\s"?]+', text)[:3]
        if not units:  # `units` has an entry per array axis, including channel and time axes.
            units = list(filter(_mm_per, re.findall(r'[^\s"]+', self.fields.get("units", ""))))
        space = re.sub(r"[\s_-]", "", self.fields.get("space", "").lower())
        signs = np.array(SIGNS_TO_LPS.get(space, (1, 1, 1)), np.float64)
        factors = [factor for unit in units if (factor := _mm_per(unit))]
        if any(not _mm_per(unit) and not NO_UNIT.fullmatch(unit) for unit in units):
            raise InputError(
                f"{self.path} gives its positions in {text}, which is no known unit of length. "
                "Save it in mm, cm, m, um or nm."
            )
        if len(factors) < len(units):
            return signs, (f"The header's unit is unknown ({text}), and is taken for mm.",)
        return signs * np.resize(factors or [1.0], 3), ()

    def verify_checksum(self) -> None:
        """Decompress the whole stream to verify its checksum.

        ITK stops as soon as it has enough voxels, so it would accept a corrupt stream.
        """
        is_gzip = self.fields.get("encoding", "").lower() in ("gz", "gzip")
        is_zlib = self.fields.get("compresseddata", "").lower().startswith(("t", "1"))
        path = self.voxel_file if is_gzip or is_zlib else None
        if not path:
            return
        with path.open("rb") as file:
            header_bytes = self.size_bytes if path == self.path else 0
            file.seek(max(header_bytes, self.number(self.fields, "headersize")))
            for _ in range(self.number(self.fields, "lineskip")):
                file.readline()
            stream, pending = isal_zlib.decompressobj(ZLIB_OR_GZIP), b""
            while True:
                pending = pending or file.read(CHUNK_BYTES)
                try:
                    inflated = stream.decompress(pending, CHUNK_BYTES)
                except igzip_lib.IsalError as error:  # type: ignore[misc]
                    raise damaged(self.path, "its compressed data is corrupt") from error
                if stream.eof:
                    pending = stream.unused_data + file.read(len(GZIP_MAGIC))
                    if not pending.startswith(GZIP_MAGIC):  # Otherwise another gzip member follows.
                        return
                    stream = isal_zlib.decompressobj(ZLIB_OR_GZIP)
                elif pending or inflated:
                    pending = stream.unconsumed_tail
                else:
                    raise damaged(self.path, "its compressed data is truncated or corrupt")

    def number(self, texts: Mapping[str, str], key: str, default: int = 0) -> int:
        """Read an integer from `texts`, which is either `fields` or `custom`."""
        try:
            return int(texts.get(key, default))
        except ValueError:
            raise damaged(self.path, f"its header's {key} is no whole number") from None


@dataclass(frozen=True, eq=False)
class ItkSource(ScanSource):
    header: ItkHeader
    dimensions: int
    itk_grid: Grid  # the grid as ITK reads it, without units
    to_mm: Array | None  # per-axis factors from `itk_grid` to the scan's grid; None if not applied

    @property
    def is_flat(self) -> bool:
        return self.dimensions == 2


def read_itk(path: Path) -> Scan:
    header = ItkHeader.read(path)
    with _under_ascii_name(header) as readable:
        image = _read_image(header, readable)
    i, j, k = (*image.GetSize(), 1)[:3]
    voxels = np.asarray(_Voxels(image))
    components = image.GetNumberOfComponentsPerPixel()
    if voxels.dtype.kind == "c" or image.GetDimension() + (components > 1) > 4:
        raise InputError(
            f"{path} has complex voxels or over four dimensions. Save it as real numbers, 3D or 4D."
        )
    planes = voxels.reshape(-1, j, i * components)
    planes = rescaled(planes, [1] * len(planes), [0] * len(planes))
    if components > 1:
        array = planes.reshape(k, j, i, components).T
    else:
        array = planes.reshape(-1, k, j, i).transpose(0, 3, 2, 1)
    to_mm, warnings = header.to_lps_mm()
    itk_grid = Grid((i, j, k), _affine(image))
    affine = np.diag([*to_mm, 1]) @ itk_grid.affine
    if not is_invertible(affine):
        raise damaged(path, "its axes do not span a volume")
    if not header.has_orientation:
        warnings += (UNKNOWN_ORIENTATION,)
    rank = image.GetDimension()
    time_axis = TimeAxis(image.GetSpacing()[3], image.GetOrigin()[3]) if rank == 4 else None
    source = ItkSource(header, rank, itk_grid, to_mm, time_axis=time_axis)
    return Scan(Volume(array, Grid((i, j, k), affine)), source, warnings=warnings)


def write_itk(path: Path, volume: Volume, source: ScanSource, table: Array | None) -> None:
    import SimpleITK as sitk

    array = volume.array if table is None else look_up(table, volume.array)
    affine, spacing_mm = FLIP_LPS_RAS @ volume.grid.affine, volume.grid.spacing_mm
    spacing, origin = spacing_mm.tolist(), affine[:3, 3].tolist()
    direction = np.eye(4)
    direction[:3, :3] = affine[:3, :3] / spacing_mm
    # A 4D mask stores its frames as its scan does: on a fourth axis, or as a vector per voxel.
    is_4d_mask = table is not None and array.ndim == 4
    time = source.time_axis
    if is_4d_mask and isinstance(source, ItkSource) and time:
        image = sitk.GetImageFromArray(array.transpose(0, 3, 2, 1), isVector=False)
        spacing, origin = [*spacing, time.step], [*origin, time.start]
    else:
        image = sitk.GetImageFromArray(array.T, isVector=array.ndim == 4)
    image.SetSpacing(spacing)
    image.SetOrigin(origin)
    image.SetDirection(direction[: len(spacing), : len(spacing)].ravel().tolist())
    if isinstance(source, ItkSource) and source.is_flat:
        image = image[:, :, 0]
    with staged(path) as partial, ExitStack() as stack:
        # ITK writes the header and the voxels to one file only if the suffix is in lower case.
        written = partial.with_suffix(partial.suffix.lower())
        if not str(written.absolute()).isascii():
            written = stack.enter_context(_ascii_folder()) / f"scan{written.suffix}"
        try:
            with _LIBRARY_LOCK:
                sitk.WriteImage(image, str(written), useCompression=True, compressionLevel=1)
        except RuntimeError as error:
            written.unlink(missing_ok=True)
            raise OSError("the write failed") from error
        shutil.move(written, partial)


def insert_tag(head: bytes, tag: bytes) -> bytes:
    """Put the provenance tag in a comment on the header's second line."""
    return insert_line(head, b"# " + tag if head.startswith(b"NRRD") else b"Comment = " + tag)


def at_itk_positions(scan: Scan) -> Scan:
    """Return the scan on ITK's grid, which ignores the header's units and spaces such as RAST.

    Models from earlier releases were trained on scans that were read this way.
    """
    source = scan.source
    if not isinstance(source, ItkSource):
        return scan
    volume = Volume(scan.volume.array, source.itk_grid)
    return replace(scan, volume=volume, source=replace(source, to_mm=None))


def itk_files(path: Path) -> list[Path]:
    """Return the header's file and the voxels' file. They differ only for a detached header."""
    return [path, ItkHeader.read(path).voxel_file or path]


def is_nrrd(path: Path) -> bool:
    return path.suffix.lower() in (".nrrd", ".nhdr")


@contextmanager
def _ascii_folder() -> Iterator[Path]:
    """Yield a temporary folder with an ASCII path, since ITK on Windows can open no other."""
    parent = tempfile.gettempdir()
    if not parent.isascii() and "SYSTEMROOT" in os.environ:
        parent = str(Path(os.environ["SYSTEMROOT"], "Temp"))
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        yield Path(folder)


@contextmanager
def _under_ascii_name(header: ItkHeader) -> Iterator[Path]:
    """Yield an ASCII path to the file: the file itself, a link to it, or a copy of it."""
    path, voxel_file = header.path, header.voxel_file
    if voxel_file is None or f"{path.absolute()}{voxel_file}".isascii():
        yield path
        return
    with _ascii_folder() as folder:
        readable = link = folder / f"scan{path.suffix}"
        if voxel_file != path:
            link = folder / "voxels"
            readable.write_bytes(DATA_FILE.sub(rb"\1voxels", path.read_bytes()))
        try:
            link.symlink_to(voxel_file.absolute())
        except OSError:  # On Windows, creating a link needs a privilege.
            shutil.copyfile(voxel_file, link)
        yield readable


def _read_image(header: ItkHeader, readable: Path) -> Any:
    import SimpleITK as sitk

    path, reader = header.path, sitk.ImageFileReader()
    reader.SetImageIO("NrrdImageIO" if is_nrrd(path) else "MetaImageIO")
    reader.SetFileName(str(readable))
    try:
        with _LIBRARY_LOCK:
            reader.ReadImageInformation()
        check_size(path, reader.GetSize())
        header.verify_checksum()
        with _LIBRARY_LOCK:
            return reader.Execute()
    except RuntimeError as error:
        raise damaged(path, "it is truncated, or its header is not valid") from error


def _affine(image: Any) -> Array:
    rank = image.GetDimension()
    axes = np.reshape(image.GetDirection(), (rank, rank)) * image.GetSpacing()
    spatial = min(rank, 3)
    affine = np.eye(4)
    affine[:spatial, :spatial] = axes[:spatial, :spatial]
    affine[:spatial, 3] = image.GetOrigin()[:spatial]
    return FLIP_LPS_RAS @ affine


class _Voxels:
    """Exposes an image's buffer to NumPy without a copy, and keeps the image alive meanwhile."""

    def __init__(self, image: Any) -> None:
        import SimpleITK as sitk

        self.image = image
        interface = sitk.GetArrayViewFromImage(image).__array_interface__
        self.__array_interface__ = {**interface, "data": (interface["data"][0], False)}


def _mm_per(unit: str) -> float | None:
    return next((mm for name, mm in MM_PER_UNIT.items() if re.fullmatch(name, unit.lower())), None)


def _unescaped(value: str) -> str:
    """NRRD escapes a newline and a backslash, and nothing else."""
    return re.sub(r"\\([n\\])", lambda match: "\n" if match[1] == "n" else "\\", value)


def _decoded(line: bytes) -> str:
    try:
        return line.decode()
    except UnicodeDecodeError:
        return line.decode("latin-1")
