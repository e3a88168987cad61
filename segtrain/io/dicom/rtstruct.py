"""Reading and writing RTSTRUCT files.

Contours are placed by position, because their references to slices are often stale. Points on a
contour's path are inside the ROI, including those on the edge of a hole (PS3.3 C.8.8.6.3). Written
contours lie on the original slices of the series.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, FileMetaDataset, uid

from segtrain.geometry import Array, Grid
from segtrain.io.descriptions import Description, roi_types
from segtrain.io.dicom import derived
from segtrain.io.dicom.datasets import decimals, items, silence_libraries, text
from segtrain.io.dicom.derived import PRODUCT, item
from segtrain.io.dicom.planar_masks import (
    SAME_PLANE_MM,
    Annotation,
    PlanarMask,
    Structure,
    distinct,
    heights_mm,
)
from segtrain.io.dicom.polygons import fill_polygon, path_pixels, polygon_area, trace_outlines
from segtrain.io.dicom.source import DicomSource, Slice
from segtrain.io.scan import FLIP_LPS_RAS, damaged
from segtrain.labels import LabelMap

XOR_TYPE = "CLOSEDPLANAR_XOR"
CLOSED_TYPES = ("CLOSED_PLANAR", XOR_TYPE, "INTERPOLATED_PLANAR", "")
# If every point is within this many voxels of a voxel centre, the offsets are rounding error.
ON_CENTRE = 0.05
CODE_STRING = re.compile(r"[A-Z0-9_ ]{1,16}")
# A contour still counts as a hole if this fraction of its pixels is outside the enclosing one.
MAX_OUTSIDE_FRACTION = 0.05
# Two contours are duplicates if their areas differ by less than these fractions. The first applies
# if one is entirely inside the other, and the second if they cross.
REPEATED_AREA_RATIO = 1e-3
REDRAWN_AREA_RATIO = 0.1

# This SOP class is retired, but planning systems still expect it in a reference to a study.
DETACHED_STUDY_MANAGEMENT = "1.2.840.10008.3.1.2.3.1"


class Contour(NamedTuple):
    type: str
    points_mm: Array  # (point, 3), RAS


def read_rtstruct(path: Path, dataset: Dataset, grid: Grid) -> list[Annotation]:
    """Return the ROIs, grouped into one annotation per frame of reference."""
    contours, types = _contours(path, dataset), _stated_roi_types(dataset)
    frames = items(dataset, "ReferencedFrameOfReferenceSequence")
    listed_uids = {text(frame, "FrameOfReferenceUID") for frame in frames}
    groups: dict[str, list[Dataset]] = defaultdict(list)
    for roi in items(dataset, "StructureSetROISequence"):
        groups[text(roi, "ReferencedFrameOfReferenceUID")].append(roi)
    annotations = []
    for frame_uid, rois in groups.items():
        by_number = {int(roi.ROINumber): roi for roi in rois}
        regions = [
            replace(
                _structure(text(roi, "ROIName") or f"ROI {n}", n, contours[n], grid),
                roi_type=types.get(n, ""),
                algorithm=_algorithm(roi),
                is_manual=text(roi, "ROIGenerationAlgorithm") == "MANUAL",
                may_skip_slices=text(dataset, "Manufacturer") != PRODUCT,
            )
            for n, roi in by_number.items()
        ]
        series = []
        for frame in frames:
            if len(groups) == 1 or text(frame, "FrameOfReferenceUID") == frame_uid:
                series += items(frame, "RTReferencedStudySequence", "RTReferencedSeriesSequence")
        annotations.append(
            Annotation(
                regions=regions,
                step_mm=_step_mm([m for r in regions for m in r.masks if len(m.outline_mm) >= 3]),
                step_is_stated=False,
                frame_uids={frame_uid} if frame_uid else listed_uids - {""},
                series_uids={text(item, "SeriesInstanceUID") for item in series} - {""},
                has_contours=True,
                warnings=tuple(_unclosed_warnings(regions, contours)),
            )
        )
    return annotations


def _stated_roi_types(dataset: Dataset) -> dict[int, str]:
    """Return the ROI types by ROI number, skipping invalid entries."""
    types = {}
    for observation in items(dataset, "RTROIObservationsSequence"):
        number = text(observation, "ReferencedROINumber")
        kind = text(observation, "RTROIInterpretedType").upper()
        if number.isdecimal() and CODE_STRING.fullmatch(kind):
            types[int(number)] = kind
    return types


def _algorithm(roi: Dataset) -> str | None:
    is_computed = text(roi, "ROIGenerationAlgorithm").endswith("AUTOMATIC")
    return text(roi, "ROIGenerationDescription") if is_computed else None


def _contours(path: Path, dataset: Dataset) -> dict[int, list[Contour]]:
    # This sequence follows the contours, so a file that is truncated within them lacks it.
    if "RTROIObservationsSequence" not in dataset and not _has_complete_contours(dataset):
        raise damaged(path, "it is truncated")
    contours = defaultdict(list)
    for roi in items(dataset, "ROIContourSequence"):
        for contour in items(roi, "ContourSequence"):
            points = decimals(contour, "ContourData").reshape(-1, 3) @ FLIP_LPS_RAS[:3, :3]
            if not np.isfinite(points).all():
                raise damaged(path, "a contour has a point that is not a number")
            if len(points):
                kind = text(contour, "ContourGeometricType")
                contours[int(roi.ReferencedROINumber)].append(Contour(kind, points))
    return contours


def _structure(name: str, number: int, contours: list[Contour], grid: Grid) -> Structure:
    outlines = _snap_to_centres([c.points_mm for c in contours if _is_closed(c)], grid)
    join = _join_by_xor if any(c.type == XOR_TYPE for c in contours) else _join_by_nesting
    return Structure(name, number, list(map(_planar_mask, outlines)), join)


def _is_closed(contour: Contour) -> bool:
    kind, points = contour
    ends_at_start = len(points) > 3 and np.array_equal(points[0], points[-1])
    return kind in CLOSED_TYPES or (kind == "OPEN_PLANAR" and ends_at_start)


def _snap_to_centres(outlines: list[Array], grid: Grid) -> list[Array]:
    """Undo rounding in contours that were traced through the centres of a mask's edge voxels.

    Such writers store a single voxel as one point and a line as two. In any other contours, fewer
    than three points are an accidental click, and are dropped.
    """
    if not outlines:
        return []
    indices = [grid.to_index(points) for points in outlines]
    all_indices = np.concatenate(indices)
    is_integer_axis = (np.abs(all_indices - all_indices.round()) <= ON_CENTRE).all(axis=0)
    if is_integer_axis.sum() < 2:
        return [points for points in outlines if len(points) >= 3]
    return [
        grid.to_world(np.where(is_integer_axis, outline.round(), outline)) for outline in indices
    ]


def _unclosed_warnings(
    regions: list[Structure], contours: dict[int, list[Contour]]
) -> Iterator[str]:
    for region in regions:
        if not region.masks and any(c.type != "POINT" for c in contours[region.number]):
            yield f"The ROI {region.name} has no contour that encloses an area, so it is empty."


def _has_complete_contours(dataset: Dataset) -> bool:
    """Check the sequence against its stated length, since pydicom accepts a truncated one."""
    element = dataset.get_item("ROIContourSequence")
    if element is None:
        return False
    return len(element.value or b"") >= getattr(element, "length", 0)


def _planar_mask(points_mm: Array) -> PlanarMask:
    return PlanarMask(
        points_mm, lambda grid: fill_polygon(grid.to_index(points_mm)[:, :2], grid.shape[:2])
    )


def _step_mm(masks: list[PlanarMask]) -> float | None:
    """Estimate the spacing of the contoured planes. None for two planes, which may span a gap."""
    if not masks:
        return None
    steps = np.diff(distinct(heights_mm(masks), 5 * SAME_PLANE_MM))
    return float(np.quantile(steps, 0.25, method="lower")) if len(steps) > 1 else None


def _join_by_xor(contours: Sequence[PlanarMask], grid: Grid) -> NDArray[np.bool_]:
    """Rasterise CLOSEDPLANAR_XOR contours: a pixel is inside if an odd number contain it."""
    shape, polygons = grid.shape[:2], _polygons(contours, grid)
    inside = np.zeros(shape, np.bool_)
    for points in polygons:
        inside ^= fill_polygon(points, shape)
    return _with_paths(inside, polygons)


def _join_by_nesting(contours: Sequence[PlanarMask], grid: Grid) -> NDArray[np.bool_]:
    """Rasterise CLOSED_PLANAR contours: one inside another is a hole, and others form a union."""
    if len(contours) == 1:
        return _join_by_xor(contours, grid)
    shape, polygons = grid.shape[:2], _polygons(contours, grid)
    depths = np.zeros(shape[0] * shape[1], np.int32)  # the nesting depth at each pixel
    areas = np.zeros(len(depths))  # the area of the smallest contour around each pixel
    for points in sorted(polygons, key=polygon_area, reverse=True):
        pixels = np.flatnonzero(fill_polygon(points, shape))
        if not len(pixels):
            continue
        area = polygon_area(points)
        under = np.sort(depths[pixels])
        ratio = REPEATED_AREA_RATIO if under[0] == under[-1] else REDRAWN_AREA_RATIO
        if np.array_equal(points, points.round()):
            ratio = 0  # A one-pixel wall that is traced through its centres has almost no area.
        if 0 < np.median(areas[pixels]) <= area * (1 + ratio):
            depth = under[len(under) // 2]
        else:
            depth = under[int(MAX_OUTSIDE_FRACTION * len(under))] + 1
        depths[pixels], areas[pixels] = np.maximum(depths[pixels], depth), area
    return _with_paths(depths.reshape(shape) % 2 == 1, polygons)


def _polygons(contours: Sequence[PlanarMask], grid: Grid) -> list[Array]:
    return [grid.to_index(contour.outline_mm)[:, :2].round(6) for contour in contours]


def _with_paths(inside: NDArray[np.bool_], polygons: Sequence[Array]) -> NDArray[np.bool_]:
    for points in polygons:
        inside[*path_pixels(points, inside.shape).T] = True
    return inside


def write_rtstruct(
    path: Path, labels: LabelMap, descriptions: Sequence[Description], source: DicomSource
) -> None:
    silence_libraries()
    dataset = _header(source)
    dataset.SeriesDescription = derived.series_description(descriptions)
    contours: list[list[Dataset]] = [[] for _ in descriptions]
    for class_index, n, mask in derived.class_planes(labels, source):
        contours[class_index] += [_contour(line, source.slices[n]) for line in trace_outlines(mask)]
    dataset.StructureSetROISequence = [
        _roi(n, roi, dataset.FrameOfReferenceUID) for n, roi in enumerate(descriptions, start=1)
    ]
    dataset.ROIContourSequence = [
        _roi_contours(n, descriptions[n], roi_contours) for n, roi_contours in enumerate(contours)
    ]
    dataset.RTROIObservationsSequence = [
        item(
            ObservationNumber=n, ReferencedROINumber=n, RTROIInterpretedType=kind, ROIInterpreter=""
        )
        for n, kind in enumerate(roi_types(descriptions), start=1)
    ]
    derived.save(path, dataset)


def _roi(number: int, description: Description, frame_uid: str) -> Dataset:
    roi = item(
        ROINumber=number,
        ReferencedFrameOfReferenceUID=frame_uid,
        ROIName=description.name,
        ROIGenerationAlgorithm=description.generation or "",
    )
    algorithm = description.algorithm
    if algorithm:
        roi.ROIGenerationDescription = derived.algorithm_line(description)
        if algorithm.digest:
            identification = derived.algorithm_identification(algorithm)
            roi.ROIDerivationAlgorithmIdentificationSequence = identification
    return roi


def _header(source: DicomSource) -> Dataset:
    dataset = derived.identity(source)
    now = datetime.now()
    series = item(
        SeriesInstanceUID=source.series_uid,
        ContourImageSequence=[derived.reference(image) for image in source.slices],
    )
    study = item(
        ReferencedSOPClassUID=DETACHED_STUDY_MANAGEMENT,
        ReferencedSOPInstanceUID=dataset.StudyInstanceUID,
        RTReferencedSeriesSequence=[series],
    )
    frame = item(FrameOfReferenceUID=dataset.FrameOfReferenceUID, RTReferencedStudySequence=[study])
    dataset.update(
        item(
            SOPClassUID=uid.RTStructureSetStorage,
            SOPInstanceUID=uid.generate_uid(),
            Modality="RTSTRUCT",
            SeriesInstanceUID=uid.generate_uid(),
            SeriesNumber=derived.SERIES_NUMBER,
            OperatorsName="",
            Manufacturer=derived.PRODUCT,
            ManufacturerModelName=derived.PRODUCT,
            SoftwareVersions=derived.version(),
            InstanceNumber=1,
            StructureSetLabel=derived.PRODUCT,
            StructureSetDate=now.strftime("%Y%m%d"),
            StructureSetTime=now.strftime("%H%M%S"),
            ReferencedFrameOfReferenceSequence=[frame],
            ApprovalStatus="UNAPPROVED",
        )
    )
    dataset.file_meta = FileMetaDataset()
    # Explicit VR would limit a contour to 64 kB.
    dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    return dataset


def _roi_contours(class_index: int, description: Description, contours: list[Dataset]) -> Dataset:
    roi = item(ReferencedROINumber=class_index + 1, ROIDisplayColor=list(description.colour))
    if contours:
        roi.ContourSequence = contours
    return roi


def _contour(outline: Array, image: Slice) -> Dataset:
    points_mm = image.position_mm + (outline * image.spacing_mm) @ image.orientation
    if np.allclose(points_mm[0, :2], points_mm[-1, :2], atol=1e-3):
        # plastimatch would take the last point for a repeat of the first, and drop it.
        points_mm = np.roll(points_mm, 1, axis=0)
    contour = item(
        ContourImageSequence=[derived.reference(image)],
        ContourGeometricType="CLOSED_PLANAR",
        NumberOfContourPoints=len(points_mm),
    )
    content = "\\".join(map(str, points_mm.round(5).ravel().tolist())).encode()
    # Implicit VR records no VR, so the text can be stored as bytes, with no object per number.
    contour.add_new("ContourData", "OB", content + b" " * (len(content) % 2))
    return contour
