"""Reading a DICOM SEG of type BINARY, FRACTIONAL or LABELMAP. Frames are decoded on demand."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial, reduce
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from segtrain.geometry import Array, Grid
from segtrain.io.descriptions import SIDE_WORDS, name_words
from segtrain.io.dicom.datasets import DicomFrame, items, number, read_frames, text
from segtrain.io.dicom.pixels import decode
from segtrain.io.dicom.planar_masks import (
    SAME_PLANE_MM,
    Annotation,
    PlanarMask,
    Structure,
    distinct,
)
from segtrain.io.scan import FLIP_LPS_RAS, damaged

IsInside = Callable[[Array], NDArray[np.bool_]]  # selects a segment's pixels from a frame's values
TYPE_CODES = "SegmentedPropertyTypeCodeSequence"
BACKGROUND_CODE = "125040"
# Each concept has a SNOMED CT code, and the SNOMED RT code that older DICOM files use.
SIDE_CODES = {"7771000": "left", "G-A101": "left", "24028007": "right", "G-A100": "right"}
LESION_CODES = {"49755003", "M-01000"}  # Morphologically Altered Structure
ROI_TYPE_CODES = {  # The targets are from CID 9534: unspecified, nodal and primary.
    "GTV": {"228791009", "130051", "130052"},
    "CTV": {"228792002", "130049", "130050"},
    "PTV": {"228793007", "130053", "130054"},
    "EXTERNAL": {"130047"},
    "ORGAN": {"91723000", "123037004", "T-D000A"},  # Anatomical Structure, current and older codes
}


def read_seg(path: Path, dataset: Dataset) -> Annotation:
    if "PixelData" not in dataset:
        raise damaged(path, "it is truncated")
    frames = read_frames(path, dataset)
    if not dataset.file_meta.TransferSyntaxUID.is_encapsulated:
        bits = len(frames) * dataset.Rows * dataset.Columns * dataset.BitsAllocated
        if 8 * len(dataset.PixelData) < bits:
            raise damaged(path, "its pixels are truncated")
    segments = {int(item.SegmentNumber): item for item in dataset.SegmentSequence}
    names = _names(segments)
    kind = text(dataset, "SegmentationType")
    is_fractional = kind == "FRACTIONAL" and dataset.BitsAllocated > 1
    background, warnings = _background(dataset, names, frames)
    segment_frames: dict[int, list[DicomFrame]] = {n: [] for n in names if n not in background}
    for frame in frames:
        numbers = list(segment_frames)
        for n in numbers if kind == "LABELMAP" else [_segment_number(frame, numbers)]:
            segment_frames[n].append(frame)
    outlines = {frame: _outline_mm(frame) for frame in frames}
    regions = []
    for n, its_frames in segment_frames.items():
        minimum: float = 1
        if is_fractional:
            half = (dataset.get("MaximumFractionalValue") or 255) / 2
            minimum, threshold_warnings = _threshold(names[n], its_frames, half)
            warnings += threshold_warnings
        is_inside = partial(np.equal, n) if kind == "LABELMAP" else partial(np.less_equal, minimum)
        masks = [PlanarMask(outlines[f], partial(_rasterise, f, is_inside)) for f in its_frames]
        region = Structure(
            names[n],
            n,
            masks,
            _union,
            roi_type=_roi_type(segments[n]),
            algorithm=_algorithm(segments[n]),
            is_manual=text(segments[n], "SegmentAlgorithmType") == "MANUAL",
            label=text(segments[n], "SegmentLabel"),
        )
        regions.append(region)
    series = items(dataset, "ReferencedSeriesSequence")
    return Annotation(
        regions=regions,
        step_mm=_step_mm(frames),
        step_is_stated=_stated_step_mm(frames) > 0,
        frame_uids={text(dataset, "FrameOfReferenceUID")} - {""},
        series_uids={text(item, "SeriesInstanceUID") for item in series} - {""},
        has_contours=False,
        warnings=tuple(warnings),
    )


def _names(segments: dict[int, Dataset]) -> dict[int, str]:
    """Name each segment by its label, adding its coded side, and its type if labels collide."""
    labels = {n: text(segment, "SegmentLabel") for n, segment in segments.items()}
    types = {
        n: " ".join(text(code, "CodeMeaning") for code in items(segment, TYPE_CODES))
        for n, segment in segments.items()
    }
    names = {}
    for n, label in labels.items():
        name = label or f"Segment {n}"
        if len({types[other].casefold() for other in labels if labels[other] == label}) > 1:
            name = label if label.casefold() == types[n].casefold() else f"{label} {types[n]}"
        if not SIDE_WORDS.intersection(name_words(name)):
            name = f"{name} {_side(segments[n])}"
        names[n] = name.strip() or f"Segment {n}"
    return names


def _side(segment: Dataset) -> str:
    codes = items(segment, TYPE_CODES, "SegmentedPropertyTypeModifierCodeSequence")
    categories = items(segment, "SegmentedPropertyCategoryCodeSequence")
    # A lesion is the same class on either side, so the side of its organ is ignored.
    if not any(text(code, "CodeValue") in LESION_CODES for code in categories):
        codes += items(segment, "AnatomicRegionSequence", "AnatomicRegionModifierSequence")
    return next(filter(None, (SIDE_CODES.get(text(code, "CodeValue")) for code in codes)), "")


def _union(masks: Sequence[PlanarMask], grid: Grid) -> NDArray[np.bool_]:
    return reduce(np.logical_or, (mask.rasterise(grid) for mask in masks))


def _roi_type(segment: Dataset) -> str:
    codes = items(segment, TYPE_CODES)
    codes += items(segment, "SegmentedPropertyCategoryCodeSequence")
    values = [text(code, "CodeValue") for code in codes]
    return next(
        (kind for kind, kind_codes in ROI_TYPE_CODES.items() if kind_codes & set(values)), ""
    )


def _algorithm(segment: Dataset) -> str | None:
    is_computed = text(segment, "SegmentAlgorithmType").endswith("AUTOMATIC")
    return text(segment, "SegmentAlgorithmName") if is_computed else None


def _background(
    dataset: Dataset, names: dict[int, str], frames: Sequence[DicomFrame]
) -> tuple[set[int], list[str]]:
    """Return the numbers that are background in a label map, and a warning if they are guessed."""
    if text(dataset, "SegmentationType") != "LABELMAP":
        return set(), []
    named_background = {
        int(item.SegmentNumber)
        for item in dataset.SegmentSequence
        for code in items(item, TYPE_CODES) or [Dataset()]
        if text(code, "CodeValue") == BACKGROUND_CODE
        or text(item, "SegmentLabel").casefold() == "background"
    }
    padding = dataset.get("PixelPaddingValue")
    if padding is not None:
        return {int(padding)} | (named_background & {0}), []
    if 0 not in names or 0 in named_background:
        return {0}, []
    if named_background:
        return named_background, []
    corners = np.array([_values(frame)[[0, 0, -1, -1], [0, -1, 0, -1]] for frame in frames])
    if np.median(corners) != 0 and not names[0].casefold().startswith("unlabel"):
        return set(), []
    return {0}, [
        f"The label map names no background, so its segment 0 ({names[0]}) is taken as it."
    ]


def _threshold(name: str, frames: Sequence[DicomFrame], half: float) -> tuple[float, list[str]]:
    """Return the lowest value inside a fractional segment, and a warning if that is unclear."""
    levels: set[int] = set()
    for frame in frames:
        values = _values(frame)
        if values.max() >= half:
            return half, []
        levels.update(values[values > 0].tolist())
    # dcmjs writes a binary mask as 0 and 1, while stating a maximum of 255.
    if levels <= {1}:
        return 1, []
    problem = f"The fractional segment {name} never reaches half of its maximum"
    if len(levels) == 1:
        return 1, [f"{problem}. It has one value, so it is read as a plain mask."]
    return half, [f"{problem}, so it is empty."]


def _segment_number(frame: DicomFrame, numbers: list[int]) -> int:
    only = numbers[0] if len(numbers) == 1 else None
    segment = frame.group("SegmentIdentificationSequence").get("ReferencedSegmentNumber", only)
    if segment not in numbers:
        raise damaged(frame.path, f"frame {frame.index + 1} belongs to none of its segments")
    return int(segment)


def _stated_step_mm(frames: list[DicomFrame]) -> float:
    return abs(number(frames[0].group("PixelMeasuresSequence"), "SpacingBetweenSlices", 0))


def _step_mm(frames: list[DicomFrame]) -> float | None:
    """Infer the slice spacing. Empty frames may be omitted, so gaps are multiples of it."""
    normal = np.cross(*frames[0].slice.orientation)
    heights = np.array([frame.slice.position_mm @ normal for frame in frames])
    gaps = np.diff(distinct(heights, SAME_PLANE_MM))
    stated = frames[0].step_mm()
    if not len(gaps):
        return stated
    smallest = float(gaps.min())
    return smallest / max(1, round(smallest / stated)) if stated else smallest


def _to_world(frame: DicomFrame, pixels: Array) -> Array:
    """Convert (column, row) indices to RAS millimetres."""
    plane = frame.slice
    points = plane.position_mm + (pixels * plane.spacing_mm) @ plane.orientation
    return np.asarray(points @ FLIP_LPS_RAS[:3, :3])


def _outline_mm(frame: DicomFrame) -> Array:
    ends = [(-0.5, size - 0.5) for size in frame.shape[::-1]]
    return _to_world(frame, np.array(list(itertools.product(*ends))))


def _rasterise(frame: DicomFrame, is_inside: IsInside, grid: Grid) -> NDArray[np.bool_]:
    from scipy import ndimage

    pixels = is_inside(_values(frame)).T
    origin, *ends = grid.to_index(_to_world(frame, np.array([[0, 0], [1, 0], [0, 1]])))[:, :2]
    to_frame = np.linalg.inv(np.transpose(ends - origin)).round(9)
    offset = -to_frame @ origin
    drift = np.abs(to_frame - np.eye(2)) @ grid.shape[:2] + np.abs(offset)
    if pixels.shape == grid.shape[:2] and drift.max() < 0.5:
        return pixels
    resampled = ndimage.affine_transform(
        pixels.view(np.uint8), to_frame, offset, grid.shape[:2], order=0, mode="grid-constant"
    )
    return np.asarray(resampled, np.bool_)


def _values(frame: DicomFrame) -> Array:
    dataset = frame.header
    if dataset.BitsAllocated == 1 and not dataset.file_meta.TransferSyntaxUID.is_encapsulated:
        # One-bit frames are not padded, so one may start in the middle of a byte.
        size = frame.shape[0] * frame.shape[1]
        start, skip = divmod(frame.index * size, 8)
        packed = np.frombuffer(dataset.PixelData, np.uint8, (skip + size + 7) // 8, start)
        bits = np.unpackbits(packed, bitorder="little")[skip : skip + size]
        return bits.reshape(frame.shape)
    return next(decode(frame.path, dataset, [frame.index]))
