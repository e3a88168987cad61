"""NRRD and MetaImage files, through SimpleITK."""

import re
import threading
from pathlib import Path
from typing import Any

import numpy as np

from segtrain.errors import InputError
from segtrain.files import atomic_write
from segtrain.geometry import Array, Grid, Volume
from segtrain.io.rescaling import rescaled
from segtrain.io.scan import (
    FLIP_LPS_RAS,
    UNKNOWN_ORIENTATION,
    Scan,
    ScanSource,
    check_size,
    damaged,
    is_invertible,
)
from segtrain.labels import look_up

MAX_HEADER_BYTES = 1 << 16
DATA_FILE = re.compile(rb"^(?:ElementDataFile\s*=|data ?file:)\s*(.+?)\s*$", re.MULTILINE)
ORIENTATION = re.compile(
    rb"^(space directions:|(TransformMatrix|Orientation|Rotation)\s*=)", re.MULTILINE
)
# The NRRD and MetaImage libraries keep their error messages and settings in globals.
_LIBRARY_LOCK = threading.Lock()


class _Voxels:
    """Lends an image's buffer to numpy, and keeps the image alive for as long as the array."""

    def __init__(self, image: Any) -> None:
        import SimpleITK as sitk

        self.image = image
        interface = sitk.GetArrayViewFromImage(image).__array_interface__
        self.__array_interface__ = {**interface, "data": (interface["data"][0], False)}


def read_itk(path: Path) -> Scan:
    header = _header_bytes(path)
    image = _read_image(path)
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
    affine = _affine(image)
    if not is_invertible(affine):
        raise damaged(path, "its axes do not span a volume")
    warnings = () if ORIENTATION.search(header) else (UNKNOWN_ORIENTATION,)
    return Scan(Volume(array, Grid((i, j, k), affine)), ScanSource(), warnings=warnings)


def itk_files(path: Path) -> list[Path]:
    """The header's file, and the file of voxels that a detached header names."""
    match = DATA_FILE.search(_header_bytes(path))
    detached = path.parent / match[1].decode(errors="replace") if match else path
    return [path, detached] if detached.is_file() else [path]


def _header_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_HEADER_BYTES)


def _image_io(path: Path) -> str:
    return "NrrdImageIO" if path.suffix.lower() in (".nrrd", ".nhdr") else "MetaImageIO"


def _read_image(path: Path) -> Any:
    import SimpleITK as sitk

    reader = sitk.ImageFileReader()
    reader.SetImageIO(_image_io(path))
    reader.SetFileName(str(path))
    try:
        with _LIBRARY_LOCK:
            reader.ReadImageInformation()
            check_size(path, reader.GetSize())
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


def write_itk(path: Path, volume: Volume, source: ScanSource, table: Array | None) -> None:
    import SimpleITK as sitk

    array = volume.array if table is None else look_up(table, volume.array)
    image = sitk.GetImageFromArray(array.T, isVector=array.ndim == 4)
    affine, spacing_mm = FLIP_LPS_RAS @ volume.grid.affine, volume.grid.spacing_mm
    image.SetSpacing(spacing_mm.tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    image.SetDirection((affine[:3, :3] / spacing_mm).ravel().tolist())
    with atomic_write(path) as partial:
        # ITK chooses by a lower-case suffix whether the header and the voxels share a file.
        lower = partial.with_suffix(partial.suffix.lower())
        try:
            with _LIBRARY_LOCK:
                sitk.WriteImage(image, str(lower), useCompression=True, compressionLevel=1)
        except RuntimeError as error:
            lower.unlink(missing_ok=True)
            raise OSError("the write failed") from error
        lower.replace(partial)
