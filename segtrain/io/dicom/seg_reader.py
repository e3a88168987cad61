"""The segments of a DICOM SEG: binary, fractional or a label map. Frames are decoded on demand."""

import itertools
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from segtrain.geometry import Array, Grid
from segtrain.io.dicom.datasets import items, number, text
from segtrain.io.dicom.frames import DicomFrame, read_frames
from segtrain.io.dicom.pixels import decode
from segtrain.io.dicom.planar_masks import (
    SAME_PLANE_MM,
    Annotation,
    PlanarMask,
    Structure,
    distinct,
)
from segtrain.io.scan import FLIP_LPS_RAS, damaged


def read_seg(path: Path, dataset: Dataset) -> Annotation:
    if "PixelData" not in dataset:
        raise damaged(path, "it is truncated")
    frames = read_frames(path, dataset)
    if not dataset.file_meta.TransferSyntaxUID.is_encapsulated:
        bits = len(frames) * dataset.Rows * dataset.Columns * dataset.BitsAllocated
        if 8 * len(dataset.PixelData) < bits:
            raise damaged(path, "its pixels are truncated")
    names = {
        int(item.SegmentNumber): text(item, "SegmentLabel") for item in dataset.SegmentSequence
    }
    masks: dict[int, list[PlanarMask]] = {segment: [] for segment in names if segment > 0}
    is_label_map = text(dataset, "SegmentationType") == "LABELMAP"
    for frame in frames:
        outline = _outline_mm(frame)
        for segment in masks if is_label_map else [_segment_number(frame, list(masks))]:
            masks[segment].append(PlanarMask(outline, partial(_draw, frame, segment)))
    series = items(dataset, "ReferencedSeriesSequence")
    return Annotation(
        regions=[Structure(names[n] or f"Segment {n}", n, each) for n, each in masks.items()],
        combine=np.logical_or,
        step_mm=_step_mm(frames),
        step_is_stated=_stated_step_mm(frames) > 0,
        frame_uids={text(dataset, "FrameOfReferenceUID")} - {""},
        series_uids={text(item, "SeriesInstanceUID") for item in series} - {""},
    )


def _segment_number(frame: DicomFrame, numbers: list[int]) -> int:
    only = numbers[0] if len(numbers) == 1 else None
    segment = frame.group("SegmentIdentificationSequence").get("ReferencedSegmentNumber", only)
    if segment not in numbers:
        raise damaged(frame.path, f"frame {frame.index + 1} belongs to none of its segments")
    return int(segment)


def _stated_step_mm(frames: list[DicomFrame]) -> float:
    return abs(number(frames[0].group("PixelMeasuresSequence"), "SpacingBetweenSlices", 0))


def _step_mm(frames: list[DicomFrame]) -> float | None:
    """Empty frames may be left out, so the gaps between frames are multiples of the step."""
    normal = np.cross(*frames[0].slice.orientation)
    heights = np.array([frame.slice.position_mm @ normal for frame in frames])
    gaps = np.diff(distinct(heights, SAME_PLANE_MM))
    claimed = frames[0].step_mm()
    if not len(gaps):
        return claimed
    smallest = float(gaps.min())
    return smallest / max(1, round(smallest / claimed)) if claimed else smallest


def _to_world(frame: DicomFrame, pixels: Array) -> Array:
    """(column, row) indices as RAS millimetres."""
    plane = frame.slice
    points = plane.position_mm + (pixels * plane.spacing_mm) @ plane.orientation
    return np.asarray(points @ FLIP_LPS_RAS[:3, :3])


def _outline_mm(frame: DicomFrame) -> Array:
    ends = [(-0.5, size - 0.5) for size in frame.shape[::-1]]
    return _to_world(frame, np.array(list(itertools.product(*ends))))


def _draw(frame: DicomFrame, segment: int, grid: Grid) -> NDArray[np.bool_]:
    from scipy import ndimage

    pixels = _is_in_segment(frame, segment).T
    origin, *ends = grid.to_index(_to_world(frame, np.array([[0, 0], [1, 0], [0, 1]])))[:, :2]
    to_frame = np.linalg.inv(np.transpose(ends - origin)).round(9)
    offset = -to_frame @ origin
    drift = np.abs(to_frame - np.eye(2)) @ grid.shape[:2] + np.abs(offset)
    if pixels.shape == grid.shape[:2] and drift.max() < 0.5:
        return pixels
    drawn = ndimage.affine_transform(
        pixels.view(np.uint8), to_frame, offset, grid.shape[:2], order=0, mode="grid-constant"
    )
    return np.asarray(drawn, np.bool_)


def _is_in_segment(frame: DicomFrame, segment: int) -> NDArray[np.bool_]:
    dataset = frame.header
    if dataset.BitsAllocated == 1 and not dataset.file_meta.TransferSyntaxUID.is_encapsulated:
        # Frames of bits are not padded, so one may start in the middle of a byte.
        size = frame.shape[0] * frame.shape[1]
        start, skip = divmod(frame.index * size, 8)
        packed = np.frombuffer(dataset.PixelData, np.uint8, (skip + size + 7) // 8, start)
        bits = np.unpackbits(packed, bitorder="little")[skip : skip + size]
        return bits.reshape(frame.shape).view(np.bool_)
    values = next(decode(frame.path, dataset, [frame.index]))
    kind = text(dataset, "SegmentationType")
    if kind == "FRACTIONAL":
        return np.asarray(values >= dataset.get("MaximumFractionalValue", 255) / 2)
    return np.asarray(values == segment if kind == "LABELMAP" else values > 0)
