"""Reading DICOM pixels, and converting them to real-world values.

Uncompressed pixels are copied straight from the file, and pydicom decodes the rest. The conversion
covers the rescale, modality look-up tables, real world value mappings and padding.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from pydicom import Dataset, uid
from pydicom.dataelem import RawDataElement
from pydicom.pixels.processing import apply_modality_lut
from pydicom.pixels.utils import iter_pixels

from segtrain.errors import InputError
from segtrain.geometry import Array
from segtrain.io.dicom.datasets import (
    PADDING_KEYWORDS,
    DicomFrame,
    items,
    number,
    parsing,
    read_dataset,
    text,
)
from segtrain.io.scan import damaged, rescaled

UNCOMPRESSED_SYNTAXES = (uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian)

AIR_HU = -1024
IDENTITY = (1.0, 0.0)
SAME_SLOPE_RATIO = 1e-3
MAPPINGS = "RealWorldValueMappingSequence"


def true_values(frames: Sequence[DicomFrame]) -> Array:
    """Return real-world values as (frame, row, column). Padding becomes air in CT, and else 0."""
    planes = read_planes(frames)
    paddings = {}
    for n, frame in enumerate(frames):
        with parsing(frame.path):
            padding = _padding(frame.header, planes[n])
            if padding is not None:
                paddings[n] = np.packbits(padding)
                planes[n][padding] = 0  # Rescaling the padding value could overflow 16 bits.
    if any(_mappings_to_apply(frame) or "ModalityLUTSequence" in frame.header for frame in frames):
        values = np.empty(planes.shape, np.float32)
        for n, frame in enumerate(frames):
            with parsing(frame.path):
                values[n] = _mapped(frame, planes[n])
    else:
        slopes, intercepts = zip(*map(_rescale, frames), strict=True)
        values = rescaled(planes, slopes, intercepts)
    blank = AIR_HU if text(frames[0].header, "Modality") == "CT" else 0
    if paddings and blank:
        values = values.astype(np.promote_types(values.dtype, np.int16), copy=False)
    for n, packed in paddings.items():
        values[n].ravel()[np.unpackbits(packed, count=values[n].size).view(np.bool_)] = blank
    return values


def rescaled_values(frames: Sequence[DicomFrame]) -> Array:
    """Return values with only the rescale applied, as models from the first release expect."""
    slopes, intercepts = zip(*map(_rescale, frames), strict=True)
    return rescaled(read_planes(frames), slopes, intercepts)


def mapped_units(frame: DicomFrame) -> str:
    """Return the unit code of the values that `true_values` gives, if a mapping states one."""
    fitting = _mappings_to_apply(frame) or [
        m for m in _all_mappings(frame) if _is_rescale(m, frame)
    ]
    return _units_code(fitting[0]) if fitting else ""


def unapplied_mappings(frames: Sequence[DicomFrame]) -> tuple[str, ...]:
    """Return a warning if a mapping that is not applied would give different values."""
    for frame in frames:
        applied = _mappings_to_apply(frame)
        if not all(m in applied or _is_rescale(m, frame) for m in _all_mappings(frame)):
            used = "the first" if applied else "the rescale"
            return (f"The series has several value mappings that differ, and {used} is used.",)
    return ()


def read_planes(frames: Sequence[DicomFrame]) -> Array:
    """Return the stored values, before any rescale, as (frame, row, column)."""
    frames_by_file: dict[Path, list[int]] = defaultdict(list)
    for n, frame in enumerate(frames):
        frames_by_file[frame.path].append(n)
    dtypes = {path: _stored_dtype(frames[numbers[0]]) for path, numbers in frames_by_file.items()}
    planes = np.empty((len(frames), *frames[0].shape), np.result_type(*set(dtypes.values())))
    for path, numbers in frames_by_file.items():
        header = frames[numbers[0]].header
        targets = {frames[n].index: planes[n] for n in numbers}
        with parsing(path):
            pixels = _uncompressed_pixels(header) if dtypes[path] == planes.dtype else None
            if pixels:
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


def _uncompressed_pixels(header: Dataset) -> RawDataElement | None:
    if header.file_meta.TransferSyntaxUID not in UNCOMPRESSED_SYNTAXES or header.BitsAllocated % 8:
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
            unused = 8 * plane.itemsize - bits_stored if bits_stored else 0
            if unused > 0:
                plane <<= unused
                plane >>= unused


def _mappings_to_apply(frame: DicomFrame) -> list[Dataset]:
    """Return the real world value mappings that have the same units as the first.

    A mapping and the rescale both start from stored values, so only one can apply. If the frame has
    a rescale other than the identity, the rescale is used and the result is empty.
    """
    mappings = _all_mappings(frame)
    if all(_is_rescale(other, frame) for other in mappings) or _rescale(frame) != IDENTITY:
        return []
    return [other for other in mappings if _units_code(other) == _units_code(mappings[0])]


def _is_rescale(mapping: Dataset, frame: DicomFrame) -> bool:
    line = [mapping.get("RealWorldValueSlope"), mapping.get("RealWorldValueIntercept")]
    return None not in line and np.allclose(np.array(line), _rescale(frame), SAME_SLOPE_RATIO, 0)


def _units_code(mapping: Dataset) -> str:
    codes = items(mapping, "MeasurementUnitsCodeSequence")
    return text(codes[0], "CodeValue") if codes else ""


def _all_mappings(frame: DicomFrame) -> list[Dataset]:
    with parsing(frame.path):
        holders = (holder for holder in (*frame.groups, frame.header) if MAPPINGS in holder)
        return next((items(holder, MAPPINGS) for holder in holders), [])


def _rescale(frame: DicomFrame) -> tuple[float, float]:
    with parsing(frame.path):
        rescale = frame.group("PixelValueTransformationSequence")
        return number(rescale, "RescaleSlope", 1) or 1, number(rescale, "RescaleIntercept", 0)


def _mapped(frame: DicomFrame, stored: Array) -> Array:
    mappings = _mappings_to_apply(frame)
    if not mappings:
        if "ModalityLUTSequence" in frame.header:
            return np.asarray(apply_modality_lut(stored, frame.header))
        slope, intercept = _rescale(frame)
        return stored * np.float64(slope) + intercept
    # The stated ranges are often too narrow, so the first mapping also applies outside its range.
    values = _apply(mappings[0], stored)
    for mapping in mappings[1:]:
        first = mapping.get("RealWorldValueFirstValueMapped", 0)
        last = mapping.get("RealWorldValueLastValueMapped", 0)
        values = np.where((stored >= first) & (stored <= last), _apply(mapping, stored), values)
    return values


def _apply(mapping: Dataset, stored: Array) -> Array:
    if "RealWorldValueLUTData" in mapping:
        indices = stored.astype(np.int64) - mapping.RealWorldValueFirstValueMapped
        return np.asarray(np.take(mapping.RealWorldValueLUTData, indices, mode="clip"))
    intercept = float(mapping.get("RealWorldValueIntercept") or 0)
    return stored.astype(np.float64) * float(mapping.RealWorldValueSlope) + intercept


def _padding(header: Dataset, stored: Array) -> Array | None:
    """Return a mask of the plane's padding pixels, or None if it has none."""
    stated = (header.get(keyword) for keyword in PADDING_KEYWORDS if keyword in header)
    ends = [end for end in stated if end is not None]
    if not ends:
        return None
    # The cast corrects a negative value that was written as unsigned.
    low, high = np.sort(np.array(ends).astype(stored.dtype))[[0, -1]]
    # Padding lies outside the range of real pixels (PS3.3 C.7.5.1.1.2). A value inside is tissue.
    if not (low <= stored.min() <= high or low <= stored.max() <= high):
        return None
    return np.asarray((stored >= low) & (stored <= high))
