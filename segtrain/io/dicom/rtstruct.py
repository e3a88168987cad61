"""The ROIs of an RTSTRUCT. Contours are placed by position: their slice references often rot.

The points on a contour's path are in the ROI, those on the edge of a hole included
(PS3.3 C.8.8.6.3).

Writing an RTSTRUCT whose contours lie on the original slices of a series.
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
from segtrain.io.descriptions import Description
from segtrain.io.dicom import derived
from segtrain.io.dicom.datasets import decimals, items, silence_libraries, text
from segtrain.io.dicom.derived import PRODUCT, item, roi_types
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
# Points that are all within this many voxels of voxel centres were there, but for rounding.
ON_CENTRE = 0.05
CODE_STRING = re.compile(r"[A-Z0-9_ ]{1,16}")
# A hole in a thin wall may cross the outline round it by this share of its pixels.
STRAY_SHARE = 0.05
# Contours whose areas are this close are one drawn twice: if one is within the other, and if not.
REPEATED_AREA_RATIO = 1e-3
REDRAWN_AREA_RATIO = 0.1

# Retired as a service, but still what planning systems expect a study to be referred to as.
DETACHED_STUDY_MANAGEMENT = "1.2.840.10008.3.1.2.3.1"


class Contour(NamedTuple):
    type: str
    points_mm: Array  # (point, 3), RAS


def read_rtstruct(path: Path, dataset: Dataset, grid: Grid) -> list[Annotation]:
    """An annotation for each frame of reference."""
    contours, types = _contours(path, dataset), _roi_types(dataset)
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
        own = [frame for frame in frames if text(frame, "FrameOfReferenceUID") == frame_uid]
        series = [
            item
            for frame in (own if len(groups) > 1 else frames)
            for item in items(frame, "RTReferencedStudySequence", "RTReferencedSeriesSequence")
        ]
        frame_uids = {text(roi, "ReferencedFrameOfReferenceUID") for roi in rois} - {""}
        annotations.append(
            Annotation(
                regions=regions,
                step_mm=_step_mm([m for r in regions for m in r.masks if len(m.outline_mm) >= 3]),
                step_is_stated=False,
                frame_uids=frame_uids or listed_uids - {""},
                series_uids={text(item, "SeriesInstanceUID") for item in series} - {""},
                has_contours=True,
                warnings=tuple(_unclosed(regions, contours)),
            )
        )
    return annotations


def _roi_types(dataset: Dataset) -> dict[int, str]:
    """By ROI number. A damaged observation must not cost the contours, and gives no type."""
    found = (
        (text(each, "ReferencedROINumber"), text(each, "RTROIInterpretedType").upper())
        for each in items(dataset, "RTROIObservationsSequence")
    )
    return {int(n): kind for n, kind in found if n.isdecimal() and CODE_STRING.fullmatch(kind)}


def _algorithm(roi: Dataset) -> str | None:
    is_computed = text(roi, "ROIGenerationAlgorithm").endswith("AUTOMATIC")
    return text(roi, "ROIGenerationDescription") if is_computed else None


def _contours(path: Path, dataset: Dataset) -> dict[int, list[Contour]]:
    # This sequence follows the contours, so a file that was cut among them lacks it.
    if "RTROIObservationsSequence" not in dataset and not _has_whole_contours(dataset):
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
    outlines = _on_centres([each.points_mm for each in contours if _is_closed(each)], grid)
    join = join_by_xor if any(each.type == XOR_TYPE for each in contours) else join_by_nesting
    return Structure(name, number, list(map(_planar_mask, outlines)), join)


def _is_closed(contour: Contour) -> bool:
    kind, points = contour
    returns = len(points) > 3 and np.array_equal(points[0], points[-1])
    return kind in CLOSED_TYPES or (kind == "OPEN_PLANAR" and returns)


def _on_centres(outlines: list[Array], grid: Grid) -> list[Array]:
    """Some writers trace a mask through the centres of its edge voxels. Undo their rounding.

    They write a lone voxel as one point and a line as two, which elsewhere are slips of the pen.
    """
    if not outlines:
        return []
    indices = [grid.to_index(points) for points in outlines]
    every = np.concatenate(indices)
    is_whole = (np.abs(every - every.round()) <= ON_CENTRE).all(axis=0)
    if is_whole.sum() < 2:
        return [points for points in outlines if len(points) >= 3]
    return [grid.to_world(np.where(is_whole, each.round(), each)) for each in indices]


def _unclosed(regions: list[Structure], contours: dict[int, list[Contour]]) -> Iterator[str]:
    for region in regions:
        if not region.masks and any(each.type != "POINT" for each in contours[region.number]):
            yield f"The ROI {region.name} has no contour round an area, so it is empty."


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
    steps = np.diff(distinct(heights_mm(masks), 5 * SAME_PLANE_MM))
    return float(np.quantile(steps, 0.25, method="lower")) if len(steps) > 1 else None


def join_by_xor(contours: Sequence[PlanarMask], grid: Grid) -> NDArray[np.bool_]:
    """For CLOSEDPLANAR_XOR."""
    shape, polygons = grid.shape[:2], _polygons(contours, grid)
    inside = np.zeros(shape, np.bool_)
    for points in polygons:
        inside ^= fill_polygon(points, shape)
    return _with_paths(inside, polygons)


def join_by_nesting(contours: Sequence[PlanarMask], grid: Grid) -> NDArray[np.bool_]:
    """For CLOSED_PLANAR: a contour within another is a hole, and any others are united."""
    if len(contours) == 1:
        return join_by_xor(contours, grid)
    shape, polygons = grid.shape[:2], _polygons(contours, grid)
    depths = np.zeros(shape[0] * shape[1], np.int32)  # how many contours nest round each pixel
    areas = np.zeros(len(depths))  # of the smallest contour round it
    for points in sorted(polygons, key=polygon_area, reverse=True):
        if not len(pixels := np.flatnonzero(fill_polygon(points, shape))):
            continue
        area, under = polygon_area(points), np.sort(depths[pixels])
        ratio = REPEATED_AREA_RATIO if under[0] == under[-1] else REDRAWN_AREA_RATIO
        if np.array_equal(points, points.round()):
            ratio = 0  # Traced through centres, a wall of one pixel has next to no area.
        if 0 < np.median(areas[pixels]) <= area * (1 + ratio):
            depth = under[len(under) // 2]
        else:
            depth = under[int(STRAY_SHARE * len(under))] + 1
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
        contours[class_index] += [_contour(each, source.slices[n]) for each in trace_outlines(mask)]
    dataset.StructureSetROISequence = [
        _roi(n, each, dataset.FrameOfReferenceUID) for n, each in enumerate(descriptions, start=1)
    ]
    dataset.ROIContourSequence = [
        _roi_contours(n, descriptions[n], own) for n, own in enumerate(contours)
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
    if algorithm := description.algorithm:
        roi.ROIGenerationDescription = derived.algorithm_line(description)
        if algorithm.digest:
            identification = derived.algorithm_identification(algorithm)
            roi.ROIDerivationAlgorithmIdentificationSequence = identification
    return roi


def _header(source: DicomSource) -> Dataset:
    dataset, now = derived.identity(source), datetime.now()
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
    # Implicit VR records no VR, so the text can go in as bytes and spare an object a number.
    contour.add_new("ContourData", "OB", content + b" " * (len(content) % 2))
    return contour
