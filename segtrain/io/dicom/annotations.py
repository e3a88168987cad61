"""Reading a SEG or an RTSTRUCT as the mask of an image, once it is shown to belong to it."""

from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from segtrain.errors import InputError
from segtrain.geometry import Grid
from segtrain.io.dicom.datasets import parsing, read_dataset
from segtrain.io.dicom.planar_masks import Annotation, Canvas, PlanarMask, fill
from segtrain.io.dicom.rtstruct_reader import read_rtstruct
from segtrain.io.dicom.seg_reader import read_seg
from segtrain.io.dicom.series_selection import choose_annotation
from segtrain.io.dicom.source import DicomSource
from segtrain.io.scan import RESAMPLED, Mask, ScanSource, Segment

SliceFit = Literal["on", "sparse", "off"]

# Planes this many of the image's slices apart, or more, were drawn on a coarser scan.
COARSER_SLICES = 1.5
# Fewer planes than this, far apart, are more likely separate lesions.
MIN_SPARSE_PLANES = 4
SPARSE = (
    "The mask skips slices, which are left empty. "
    "It may have been drawn on a coarser scan, or never interpolated."
)


def read_annotation(path: Path, selector: str | None, grid: Grid, source: ScanSource) -> Mask:
    instance = choose_annotation(path, selector)
    read = read_seg if instance.modality == "SEG" else read_rtstruct
    with parsing(instance.path):
        annotation = read(instance.path, read_dataset(instance.path))
    series = source if isinstance(source, DicomSource) else None
    canvas = Canvas(grid, series.slice_k) if series else Canvas.regular(grid)
    names_series = series is not None and series.series_uid in annotation.series_uids
    fit = _fit_to_slices(annotation, canvas, names_series)
    on_slices = fit != "off"
    fits = names_series or on_slices
    warnings = _check_frame(instance.path, annotation, series, fits) if series else ()
    if fit == "sparse":
        warnings += (SPARSE,)
    if annotation.masks and not any(_reaches(mask, grid) for mask in annotation.masks):
        raise InputError(
            f"{instance.path} does not overlap its image in patient space. "
            "Check that the two belong together."
        )
    thickness_mm = None if on_slices else annotation.step_mm or canvas.step_mm

    def draw(masks: list[PlanarMask]) -> NDArray[np.bool_]:
        with parsing(instance.path):
            return fill(masks, annotation.combine, canvas, thickness_mm)

    segments = tuple(Segment(r.name, r.number, partial(draw, r.masks)) for r in annotation.regions)
    return Mask(segments=segments, warnings=warnings, notes=() if on_slices else (RESAMPLED,))


def _fit_to_slices(annotation: Annotation, image: Canvas, names_series: bool) -> SliceFit:
    """Whether the masks lie on every slice in their range, only on some, or off the slices."""
    if not (masks := annotation.masks):
        return "on"
    if not (turned := image.turned_to(masks)):
        return "off"
    canvas = turned[0]
    heights = canvas.heights(masks)
    if not canvas.has_slices_at(heights):
        return "off"
    image_step_mm = canvas.step_mm * np.diff(canvas.slice_k).max(initial=1)
    if names_series or (annotation.step_mm or 0) < COARSER_SLICES * image_step_mm:
        return "on"
    if annotation.step_is_stated:
        return "off"
    return "sparse" if len(np.unique(heights.round())) >= MIN_SPARSE_PLANES else "on"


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
