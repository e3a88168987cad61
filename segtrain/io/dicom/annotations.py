"""Reading a SEG or an RTSTRUCT as the mask of an image, once it is shown to belong to it."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from segtrain.errors import InputError, join_truncated
from segtrain.geometry import Grid
from segtrain.io.dicom.datasets import parsing, read_dataset
from segtrain.io.dicom.planar_masks import (
    Annotation,
    Canvas,
    PlanarMask,
    Structure,
    fill,
    heights_mm,
)
from segtrain.io.dicom.rtstruct import read_rtstruct
from segtrain.io.dicom.seg_reader import read_seg
from segtrain.io.dicom.series_selection import choose_annotation
from segtrain.io.dicom.source import DicomSource
from segtrain.io.scan import RESAMPLED, Mask, ScanSource, Segment

# Planes this many of the image's slices apart, or more, were drawn on a coarser scan.
COARSER_SLICES = 1.5
# Fewer planes than this, far apart, are more likely separate lesions.
MIN_SPARSE_PLANES = 4
THIN_VOXELS = 2
SEVERAL_FRAMES = (
    "The ROIs are in more than one frame of reference, and the image names none. "
    "Those that lie on its slices are placed by position."
)


def read_annotation(path: Path, selector: str | None, grid: Grid, source: ScanSource) -> Mask:
    instance = choose_annotation(path, selector)
    path, dataset = instance.path, read_dataset(instance.path)
    with parsing(path):
        if instance.modality == "SEG":
            annotations = [read_seg(path, dataset)]
        else:
            annotations = read_rtstruct(path, dataset, grid)
    series = source if isinstance(source, DicomSource) else None
    if len(annotations) == 1:
        return _place(path, annotations[0], grid, series)
    is_in_doubt = not series and len({uid for each in annotations for uid in each.frame_uids}) > 1
    parts = [_place_one_frame(path, each, grid, series, is_in_doubt) for each in annotations]
    warnings = [warning for part in parts for warning in part.warnings]
    if is_in_doubt:
        warnings.append(SEVERAL_FRAMES)
    return Mask(
        segments=tuple(sorted((s for p in parts for s in p.segments), key=lambda s: s.number)),
        warnings=tuple(dict.fromkeys(warnings)),
        notes=tuple(dict.fromkeys(note for part in parts for note in part.notes)),
    )


def _place_one_frame(
    path: Path, annotation: Annotation, grid: Grid, series: DicomSource | None, is_in_doubt: bool
) -> Mask:
    """ROIs that belong to another scan are refused only when they are drawn."""
    names = join_truncated(region.name for region in annotation.regions)
    try:
        if is_in_doubt and not _is_on_slices(annotation, Canvas.regular(grid), False):
            raise InputError(
                f"{path} has several frames of reference, and the image names none and has other "
                "slices. Give the DICOM series that they were drawn on."
            )
        mask = _place(path, annotation, grid, series)
    except InputError as error:
        message = f"As to the ROIs {names}: {error} Or leave them out of data.classes."
    else:
        return replace(mask, warnings=tuple(f"As to the ROIs {names}: {w}" for w in mask.warnings))

    def refuse() -> NDArray[np.bool_]:
        raise InputError(message)

    return Mask(segments=tuple(Segment(r.name, r.number, refuse) for r in annotation.regions))


def _place(path: Path, annotation: Annotation, grid: Grid, series: DicomSource | None) -> Mask:
    canvas = Canvas(grid, series.slice_k) if series else Canvas.regular(grid)
    names_series = series is not None and series.series_uid in annotation.series_uids
    on_slices = _is_on_slices(annotation, canvas, names_series)
    warnings = annotation.warnings
    if series:
        warnings += _check_frame(path, annotation, series, names_series or on_slices)
    if annotation.masks and not any(_reaches(mask, grid) for mask in annotation.masks):
        raise InputError(
            f"{path} does not overlap its image in patient space. "
            "Check that the two belong together."
        )
    thickness_mm = None if on_slices else annotation.step_mm or canvas.step_mm

    def draw(region: Structure) -> NDArray[np.bool_]:
        with parsing(path):
            return fill(region, canvas, thickness_mm)

    notes: tuple[str, ...] = () if on_slices else (RESAMPLED,)
    for region in annotation.regions:
        if _has_gaps(region, thickness_mm or canvas.step_mm):
            as_contoured = draw(replace(region, may_skip_slices=False))
            if not np.array_equal(draw(region), as_contoured):
                notes += (f"The ROI {region.name} skips slices, which are filled by shape.",)
        if annotation.has_contours and _is_thin(region, grid) and not draw(region).any():
            warnings += (f"The ROI {region.name} holds no voxel's centre, so it is empty.",)
    segments = tuple(
        Segment(r.name, r.number, partial(draw, r), r.roi_type, r.algorithm, r.is_manual, r.label)
        for r in annotation.regions
    )
    return Mask(segments=segments, warnings=warnings, notes=notes)


def _has_gaps(region: Structure, step_mm: float) -> bool:
    if not (region.may_skip_slices and region.masks):
        return False
    return bool(
        np.diff(np.sort(heights_mm(region.masks))).max(initial=0) > COARSER_SLICES * step_mm
    )


def _is_thin(region: Structure, grid: Grid) -> bool:
    """Whether it may slip between the voxels. Drawing every ROI to see would be slow."""
    widths = (np.median(np.ptp(grid.to_index(mask.outline_mm), axis=0)) for mask in region.masks)
    return bool(region.masks) and all(width < THIN_VOXELS for width in widths)


def _is_on_slices(annotation: Annotation, image: Canvas, names_series: bool) -> bool:
    """Whether the masks were drawn on the image's own slices, and not on another scan's."""
    if not (masks := annotation.masks):
        return True
    if not (turned := image.turned_to(masks)):
        return False
    canvas = turned[0]
    heights = canvas.heights(masks)
    if not canvas.has_slices_at(heights):
        return False
    image_step_mm = canvas.step_mm * np.diff(canvas.slice_k).max(initial=1)
    if annotation.has_contours or (annotation.step_mm or 0) < COARSER_SLICES * image_step_mm:
        return True
    if annotation.step_is_stated and not names_series:
        return False
    return len(np.unique(heights.round())) < MIN_SPARSE_PLANES


def _check_frame(
    path: Path, annotation: Annotation, series: DicomSource, fits: bool
) -> tuple[str, ...]:
    frame_uid = series.identity["FrameOfReferenceUID"]
    if not frame_uid or not annotation.frame_uids or frame_uid in annotation.frame_uids:
        return ()
    if not fits:
        raise InputError(
            f"{path} is in another frame of reference than its image, and neither names that "
            "series nor lies on its slices. Give the series that it was drawn on."
        )
    return (
        "The mask is in another frame of reference than its image. "
        "It names the series or lies on its slices, so it is placed by position.",
    )


def _reaches(mask: PlanarMask, grid: Grid) -> bool:
    indices = grid.to_index(mask.outline_mm)
    return bool((indices.max(0) >= -0.5).all() and (indices.min(0) + 0.5 <= grid.shape).all())
