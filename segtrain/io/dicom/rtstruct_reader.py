"""The ROIs of an RTSTRUCT. Contours are placed by position: their slice references often rot."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from pydicom import Dataset

from segtrain.geometry import Array
from segtrain.io.dicom.datasets import decimals, items, text
from segtrain.io.dicom.planar_masks import (
    SAME_PLANE_MM,
    Annotation,
    PlanarMask,
    Structure,
    distinct,
    plane_axes,
)
from segtrain.io.dicom.polygons import fill_polygon
from segtrain.io.scan import FLIP_LPS_RAS, damaged

CLOSED_TYPES = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR", "INTERPOLATED_PLANAR", "")


def read_rtstruct(path: Path, dataset: Dataset) -> Annotation:
    # This sequence follows the contours, so a file that was cut among them lacks it.
    if "RTROIObservationsSequence" not in dataset and not _has_whole_contours(dataset):
        raise damaged(path, "it is truncated")
    masks: dict[int, list[PlanarMask]] = defaultdict(list)
    for roi in items(dataset, "ROIContourSequence"):
        for contour in items(roi, "ContourSequence"):
            points = decimals(contour, "ContourData").reshape(-1, 3) @ FLIP_LPS_RAS[:3, :3]
            if not np.isfinite(points).all():
                raise damaged(path, "a contour has a point that is not a number")
            if len(points) >= 3 and text(contour, "ContourGeometricType") in CLOSED_TYPES:
                masks[int(roi.ReferencedROINumber)].append(_planar_mask(points))
    rois = items(dataset, "StructureSetROISequence")
    names = {int(roi.ROINumber): text(roi, "ROIName") for roi in rois}
    frames = items(dataset, "ReferencedFrameOfReferenceSequence")
    frame_uids = {text(roi, "ReferencedFrameOfReferenceUID") for roi in rois} - {""}
    series = [
        item
        for frame in frames
        for item in items(frame, "RTReferencedStudySequence", "RTReferencedSeriesSequence")
    ]
    return Annotation(
        regions=[Structure(name or f"ROI {n}", n, masks[n]) for n, name in names.items()],
        combine=np.logical_xor,
        step_mm=_step_mm([mask for each in masks.values() for mask in each]),
        step_is_stated=False,
        frame_uids=frame_uids or {text(frame, "FrameOfReferenceUID") for frame in frames} - {""},
        series_uids={text(item, "SeriesInstanceUID") for item in series} - {""},
    )


def _has_whole_contours(dataset: Dataset) -> bool:
    """pydicom reads a sequence of stated length that was cut short without complaint."""
    element = dataset.get_item("ROIContourSequence")
    if element is None:
        return False
    return len(element.value or b"") >= getattr(element, "length", 0)


def _planar_mask(points_mm: Array) -> PlanarMask:
    return PlanarMask(
        points_mm, lambda grid: fill_polygon(grid.to_index(points_mm)[:, :2], grid.shape[:2])
    )


def _step_mm(masks: list[PlanarMask]) -> float | None:
    """The usual distance between contoured planes. A single distance may be just a gap."""
    if not masks:
        return None
    normal = plane_axes(masks)[2]
    heights = np.array([mask.outline_mm.mean(axis=0) @ normal for mask in masks])
    steps = np.diff(distinct(heights, 5 * SAME_PLANE_MM))
    return float(np.quantile(steps, 0.25, method="lower")) if len(steps) > 1 else None
