"""Stored pixel values: copied straight from the file where they are plain, else decoded.

From stored pixels to true values: the rescale, value mappings and padding.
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

PLAIN_SYNTAXES = (uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian)

AIR_HU = -1024
IDENTITY = (1.0, 0.0)
SAME_SLOPE_RATIO = 1e-3
MAPPINGS = "RealWorldValueMappingSequence"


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


def rescaled_values(frames: Sequence[DicomFrame]) -> Array:
    """The values as the first release read them, with nothing but the rescale applied."""
    slopes, intercepts = zip(*map(_rescale, frames), strict=True)
    return rescaled(read_planes(frames), slopes, intercepts)


def true_values(frames: Sequence[DicomFrame]) -> Array:
    """(frame, row, column) values. Padding is air in a CT, and zero in anything else."""
    planes = read_planes(frames)
    paddings = {}
    for n, frame in enumerate(frames):
        with parsing(frame.path):
            if (padding := _padding(frame.header, planes[n])) is not None:
                paddings[n] = np.packbits(padding)
                planes[n][padding] = 0  # Or its value could overflow 16 bits in the rescale.
    if any(_mappings(frame) or "ModalityLUTSequence" in frame.header for frame in frames):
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


def mapped_units(frame: DicomFrame) -> str:
    """The code of the units that a mapping gives to the values as they are read, if any."""
    fitting = _mappings(frame) or [m for m in _all_mappings(frame) if _is_rescale(m, frame)]
    return _units_code(fitting[0]) if fitting else ""


def unapplied_mappings(frames: Sequence[DicomFrame]) -> tuple[str, ...]:
    """A warning, if a mapping would give other values than those that are read."""
    for frame in frames:
        applied = _mappings(frame)
        if not all(m in applied or _is_rescale(m, frame) for m in _all_mappings(frame)):
            used = "the first" if applied else "the rescale"
            return (f"The series has several value mappings that differ, and {used} is used.",)
    return ()


def _mappings(frame: DicomFrame) -> list[Dataset]:
    """The real world value mappings to apply: those in the first one's units.

    They map stored values, as the rescale does. A frame that has both is read by its rescale.
    """
    found = _all_mappings(frame)
    if all(_is_rescale(each, frame) for each in found) or _rescale(frame) != IDENTITY:
        return []
    return [each for each in found if _units_code(each) == _units_code(found[0])]


def _is_rescale(mapping: Dataset, frame: DicomFrame) -> bool:
    line = [mapping.get("RealWorldValueSlope"), mapping.get("RealWorldValueIntercept")]
    return None not in line and np.allclose(np.array(line), _rescale(frame), SAME_SLOPE_RATIO, 0)


def _units_code(mapping: Dataset) -> str:
    codes = items(mapping, "MeasurementUnitsCodeSequence")
    return text(codes[0], "CodeValue") if codes else ""


def _all_mappings(frame: DicomFrame) -> list[Dataset]:
    with parsing(frame.path):
        holders = (each for each in (*frame.groups, frame.header) if MAPPINGS in each)
        return next((items(each, MAPPINGS) for each in holders), [])


def _rescale(frame: DicomFrame) -> tuple[float, float]:
    with parsing(frame.path):
        rescale = frame.group("PixelValueTransformationSequence")
        return number(rescale, "RescaleSlope", 1) or 1, number(rescale, "RescaleIntercept", 0)


def _mapped(frame: DicomFrame, stored: Array) -> Array:
    if not (found := _mappings(frame)):
        if "ModalityLUTSequence" in frame.header:
            return np.asarray(apply_modality_lut(stored, frame.header))
        slope, intercept = _rescale(frame)
        return stored * np.float64(slope) + intercept
    # Writers often state a range too narrow, so the first mapping also serves outside its own.
    values = _apply(found[0], stored)
    for mapping in found[1:]:
        first, last = (
            mapping.get(f"RealWorldValue{end}ValueMapped", 0) for end in ("First", "Last")
        )
        values = np.where((stored >= first) & (stored <= last), _apply(mapping, stored), values)
    return values


def _apply(mapping: Dataset, stored: Array) -> Array:
    if "RealWorldValueLUTData" in mapping:
        places = stored.astype(np.int64) - mapping.RealWorldValueFirstValueMapped
        return np.asarray(np.take(mapping.RealWorldValueLUTData, places, mode="clip"))
    intercept = float(mapping.get("RealWorldValueIntercept") or 0)
    return stored.astype(np.float64) * float(mapping.RealWorldValueSlope) + intercept


def _padding(header: Dataset, stored: Array) -> Array | None:
    """Where a plane is padding, if anywhere."""
    ends = [header.get(keyword) for keyword in PADDING_KEYWORDS if keyword in header]
    if not (ends := [end for end in ends if end is not None]):
        return None
    # The cast mends a negative value that was written as unsigned.
    low, high = np.sort(np.array(ends).astype(stored.dtype))[[0, -1]]
    # Padding lies outside the image's own range (PS3.3 C.7.5.1.1.2). A value within it is tissue.
    if not (low <= stored.min() <= high or low <= stored.max() <= high):
        return None
    return np.asarray((stored >= low) & (stored <= high))
