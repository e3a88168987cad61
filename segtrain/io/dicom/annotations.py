"""Reading a SEG or an RTSTRUCT as an image's mask, after checking that it belongs to the image."""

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

# Planes that are at least this many image slices apart were annotated on a coarser scan.
COARSER_SLICES = 1.5
# With fewer planes than this, wide gaps more likely separate lesions than indicate a coarser scan.
MIN_SPARSE_PLANES = 4
THIN_VOXELS = 2
SEVERAL_FRAMES = (
    "The ROIs are in more than one frame of reference, and the image names none. "
    "Those that lie on its slices are placed by position."
)


def read_annotation(path: Path, selector: str | None, grid: Grid, source: ScanSource) -> Mask:
    instance = choose_annotation(path, selector)
    path = instance.path
    dataset = read_dataset(path)
    with parsing(path):
        if instance.modality == "SEG":
            annotations = [read_seg(path, dataset)]
        else:
            annotations = read_rtstruct(path, dataset, grid)
    series = source if isinstance(source, DicomSource) else None
    if len(annotations) == 1:
        return _place(path, annotations[0], grid, series)
    frame_uids = {uid for annotation in annotations for uid in annotation.frame_uids}
    is_ambiguous = not series and len(frame_uids) > 1
    parts = [_place_one_frame(path, group, grid, series, is_ambiguous) for group in annotations]
    segments = [segment for part in parts for segment in part.segments]
    warnings = [warning for part in parts for warning in part.warnings]
    if is_ambiguous:
        warnings.append(SEVERAL_FRAMES)
    return Mask(
        segments=tuple(sorted(segments, key=lambda segment: segment.number)),
        warnings=tuple(dict.fromkeys(warnings)),
        notes=tuple(dict.fromkeys(note for part in parts for note in part.notes)),
    )


def _place_one_frame(
    path: Path, annotation: Annotation, grid: Grid, series: DicomSource | None, is_ambiguous: bool
) -> Mask:
    """Place the ROIs of one frame of reference, in an RTSTRUCT that has several.

    If they belong to another scan, the error is deferred to `Segment.fill`, so that ROIs which are
    not used as classes do no harm.
    """
    names = join_truncated(region.name for region in annotation.regions)
    try:
        if is_ambiguous and not _is_on_slices(annotation, Canvas.regular(grid)):
            raise InputError(
                f"{path} has several frames of reference, and the image names none and has other "
                "slices. Give the DICOM series that they were annotated on."
            )
        mask = _place(path, annotation, grid, series)
    except InputError as error:
        message = f"For the ROIs {names}: {error} Or leave them out of data.classes."
    else:
        return replace(mask, warnings=tuple(f"For the ROIs {names}: {w}" for w in mask.warnings))

    def refuse() -> NDArray[np.bool_]:
        raise InputError(message)

    return Mask(segments=tuple(Segment(r.name, r.number, refuse) for r in annotation.regions))


def _place(path: Path, annotation: Annotation, grid: Grid, series: DicomSource | None) -> Mask:
    canvas = Canvas(grid, series.slice_k) if series else Canvas.regular(grid)
    refers_to_series = series is not None and series.series_uid in annotation.series_uids
    on_slices = _is_on_slices(annotation, canvas, refers_to_series)
    warnings = annotation.warnings
    if series:
        warnings += _check_frame(path, annotation, series, refers_to_series or on_slices)
    if annotation.masks and not any(_overlaps(mask, grid) for mask in annotation.masks):
        raise InputError(
            f"{path} does not overlap its image in patient space. "
            "Check that the two belong together."
        )
    thickness_mm = None if on_slices else annotation.step_mm or canvas.step_mm

    def rasterise(region: Structure) -> NDArray[np.bool_]:
        with parsing(path):
            return fill(region, canvas, thickness_mm)

    notes: tuple[str, ...] = () if on_slices else (RESAMPLED,)
    for region in annotation.regions:
        if _has_gaps(region, thickness_mm or canvas.step_mm):
            as_contoured = rasterise(replace(region, may_skip_slices=False))
            if not np.array_equal(rasterise(region), as_contoured):
                notes += (
                    f"The ROI {region.name} skips slices, which are filled by interpolation.",
                )
        if annotation.has_contours and _is_thin(region, grid) and not rasterise(region).any():
            warnings += (f"The ROI {region.name} contains no voxel centre, so it is empty.",)
    segments = tuple(
        Segment(
            r.name, r.number, partial(rasterise, r), r.roi_type, r.algorithm, r.is_manual, r.label
        )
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
    """Whether the ROI is thin enough to miss every voxel centre. Rasterising all ROIs is slow."""
    widths = (np.median(np.ptp(grid.to_index(mask.outline_mm), axis=0)) for mask in region.masks)
    return bool(region.masks) and all(width < THIN_VOXELS for width in widths)


def _is_on_slices(annotation: Annotation, image: Canvas, refers_to_series: bool = False) -> bool:
    """Whether the masks were annotated on this image's slices, and not on another scan's."""
    masks = annotation.masks
    if not masks:
        return True
    reoriented = image.reoriented_to(masks)
    if not reoriented:
        return False
    canvas, _ = reoriented
    heights = canvas.heights(masks)
    if not canvas.has_slices_at(heights):
        return False
    image_step_mm = canvas.step_mm * np.diff(canvas.slice_k).max(initial=1)
    if annotation.has_contours or (annotation.step_mm or 0) < COARSER_SLICES * image_step_mm:
        return True
    if annotation.step_is_stated and not refers_to_series:
        return False
    return len(np.unique(heights.round())) < MIN_SPARSE_PLANES


def _check_frame(
    path: Path, annotation: Annotation, series: DicomSource, fits: bool
) -> tuple[str, ...]:
    """If the frames of reference differ, return a warning if the mask `fits`, and else raise."""
    frame_uid = series.identity["FrameOfReferenceUID"]
    if not frame_uid or not annotation.frame_uids or frame_uid in annotation.frame_uids:
        return ()
    if not fits:
        raise InputError(
            f"{path} is in another frame of reference than its image, and neither names that "
            "series nor lies on its slices. Give the series that it was annotated on."
        )
    return (
        "The mask is in another frame of reference than its image. "
        "It names the series or lies on its slices, so it is placed by position.",
    )


def _overlaps(mask: PlanarMask, grid: Grid) -> bool:
    indices = grid.to_index(mask.outline_mm)
    return bool((indices.max(0) >= -0.5).all() and (indices.min(0) + 0.5 <= grid.shape).all())
