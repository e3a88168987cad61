"""Stored pixel values: copied straight from the file where they are plain, else decoded."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from pydicom import Dataset, uid
from pydicom.dataelem import RawDataElement
from pydicom.pixels.utils import iter_pixels

from segtrain.errors import InputError
from segtrain.geometry import Array
from segtrain.io.dicom.datasets import parsing, read_dataset
from segtrain.io.dicom.frames import DicomFrame
from segtrain.io.scan import damaged

PLAIN_SYNTAXES = (uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian)


def read_planes(frames: Sequence[DicomFrame]) -> Array:
    """The stored values, as (frame, row, column)."""
    places: dict[Path, list[int]] = defaultdict(list)
    for n, frame in enumerate(frames):
        places[frame.path].append(n)
    dtypes = {path: _stored_dtype(frames[ns[0]]) for path, ns in places.items()}
    planes = np.empty((len(frames), *frames[0].shape), np.result_type(*set(dtypes.values())))
    for path, ns in places.items():
        header = frames[ns[0]].header
        targets = {frames[n].index: planes[n] for n in ns}
        with parsing(path):
            if dtypes[path] == planes.dtype and (pixels := _plain_pixels(header)):
                _copy_planes(path, pixels, targets, header.get("BitsStored"))
            else:
                indices = sorted(targets)
                decoded = decode(path, read_dataset(path), indices)
                for index, plane in zip(indices, decoded, strict=True):
                    targets[index][...] = plane
    return planes


def decode(path: Path, dataset: Dataset, indices: Sequence[int]) -> Iterator[Array]:
    syntax = dataset.file_meta.TransferSyntaxUID
    try:
        yield from iter_pixels(dataset, indices=indices, raw=True)
    except (RuntimeError, ValueError, AttributeError):
        raise InputError(
            f"{path} has pixels ({syntax.name}) that are truncated, corrupt or not supported. "
            "Export it again, uncompressed."
        ) from None


def _stored_dtype(frame: DicomFrame) -> np.dtype[np.generic]:
    with parsing(frame.path):
        if "PixelData" not in frame.header:
            return np.dtype(np.float32)
        kind = "i" if frame.header.get("PixelRepresentation") else "u"
        return np.dtype(f"<{kind}{max(1, frame.header.BitsAllocated // 8)}")


def _plain_pixels(header: Dataset) -> RawDataElement | None:
    if header.file_meta.TransferSyntaxUID not in PLAIN_SYNTAXES or header.BitsAllocated % 8:
        return None
    element = header.get_item("PixelData", keep_deferred=True)
    return element if isinstance(element, RawDataElement) else None


def _copy_planes(
    path: Path, pixels: RawDataElement, targets: dict[int, Array], bits_stored: int | None
) -> None:
    with path.open("rb") as file:
        for index, plane in targets.items():
            file.seek(pixels.value_tell + index * plane.nbytes)
            declared = (index + 1) * plane.nbytes <= pixels.length < 0xFFFFFFFF
            if not declared or file.readinto(plane.data.cast("B")) < plane.nbytes:
                raise damaged(path, "its pixels are truncated")
            # The unused bits may hold anything. Shifting them out also extends the sign.
            if bits_stored and (unused := 8 * plane.itemsize - bits_stored) > 0:
                plane <<= unused
                plane >>= unused
