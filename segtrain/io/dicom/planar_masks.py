"""Rasterising planar masks, which are RTSTRUCT contours or SEG frames, on an image's grid.

If an ROI was contoured on only some slices, the slices between are filled by shape-based
interpolation.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from segtrain.geometry import Array, Grid, Orientation, Volume
from segtrain.io.dicom.source import nearest

# A mask is parallel to the slices if its points span no more than this many slices.
FLAT_SLICES = 0.5
ON_SLICE = 0.1  # A plane within this fraction of a step from a slice is on that slice.
SAME_PLANE_MM = 0.02
# Contours further apart than this distance, or this multiple of their median gap, are not joined.
MAX_GAP_MM = 30
MAX_GAP_RATIO = 2.5
# A single skipped slice is filled only if the contours on either side have this Dice. Separate
# structures taper towards their ends, and so overlap less.
MIN_DICE_AROUND_GAP = 0.7

Plane = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class PlanarMask:
    """One contour, or one SEG frame."""

    outline_mm: Array  # (point, 3), RAS
    rasterise: Callable[[Grid], NDArray[np.bool_]]  # to (i, j), on a grid with parallel slices


Join = Callable[[Sequence[PlanarMask], Grid], NDArray[np.bool_]]


@dataclass(frozen=True, eq=False)
class Structure:
    """One ROI or segment before it is rasterised. The descriptive fields are as in `Segment`."""

    name: str
    number: int
    masks: list[PlanarMask]
    join: Join  # rasterises the masks that share a plane into one (i, j) array
    roi_type: str = ""
    algorithm: str | None = None
    is_manual: bool = False
    label: str = ""
    may_skip_slices: bool = False  # true of contours, which people often draw on only some slices


@dataclass(frozen=True, eq=False)
class Annotation:
    """The content of a SEG, or the ROIs of an RTSTRUCT that share a frame of reference."""

    regions: list[Structure]
    step_mm: float | None  # the slice spacing of the scan that was annotated, if known
    step_is_stated: bool  # as opposed to inferred from the gaps between masks
    frame_uids: set[str]
    series_uids: set[str]
    has_contours: bool
    warnings: tuple[str, ...]

    @property
    def masks(self) -> list[PlanarMask]:
        return [mask for region in self.regions for mask in region.masks]


@dataclass(frozen=True, eq=False)
class Canvas:
    """An image's grid, and the indices of its original slices on the last axis."""

    grid: Grid
    slice_k: Array

    @classmethod
    def regular(cls, grid: Grid) -> "Canvas":
        return cls(grid, np.arange(grid.shape[2], dtype=np.float64))

    @property
    def step_mm(self) -> float:
        return float(1 / np.linalg.norm(np.linalg.inv(self.grid.affine)[2, :3]))

    def heights(self, masks: Sequence[PlanarMask]) -> Array:
        """Return the fractional slice index of each mask."""
        return self.grid.to_index([mask.outline_mm.mean(axis=0) for mask in masks])[:, 2]

    def is_parallel(self, masks: Sequence[PlanarMask]) -> bool:
        to_k = np.linalg.inv(self.grid.affine)[2, :3]
        return all(np.ptp(mask.outline_mm @ to_k) <= FLAT_SLICES for mask in masks)

    def has_slices_at(self, heights: Array) -> bool:
        """Whether there is a slice at every one of these heights that is within the image."""
        inside = heights[(heights > -0.5) & (heights < self.grid.shape[2] - 0.5)]
        slices = np.union1d(self.slice_k, np.arange(self.grid.shape[2]))
        return bool((np.abs(slices[nearest(inside, slices)] - inside) <= ON_SLICE).all())

    def reoriented_to(self, masks: Sequence[PlanarMask]) -> "tuple[Canvas, Orientation] | None":
        """Permute the axes so that the slices are parallel to the masks. None if oblique."""
        for order in ((0, 1, 2), (0, 2, 1), (1, 2, 0)):
            orientation = Orientation(order, ())
            canvas = self if order[2] == 2 else Canvas.regular(orientation.apply_to_grid(self.grid))
            if canvas.is_parallel(masks):
                return canvas, orientation
        return None


def fill(region: Structure, canvas: Canvas, thickness_mm: float | None) -> NDArray[np.bool_]:
    """Rasterise a structure. Each mask fills a slab of `thickness_mm`, or if None, one slice."""
    if not region.masks:
        return np.zeros(canvas.grid.shape, np.bool_, order="F")
    reoriented = canvas.reoriented_to(region.masks)
    if reoriented:
        parallel, orientation = reoriented
        return orientation.undo(_fill_parallel(region, parallel, thickness_mm))
    # Oblique masks are rasterised on a grid that is parallel to them, and then resampled.
    grid = _grid_around(region.masks, canvas.grid, thickness_mm or canvas.step_mm)
    oblique = Canvas.regular(grid)
    filled = _fill_parallel(region, oblique, oblique.step_mm).view(np.uint8)
    return Volume(filled, grid).resampled(canvas.grid, "nearest").array.view(np.bool_)


def _fill_parallel(
    region: Structure, canvas: Canvas, thickness_mm: float | None
) -> NDArray[np.bool_]:
    heights = canvas.heights(region.masks)
    planes = distinct(heights, SAME_PLANE_MM / canvas.step_mm)
    plane_of_mask = nearest(heights, planes)
    plane_of_slice = _plane_of_each_slice(planes, canvas, thickness_mm)

    def rasterise(plane: int) -> NDArray[np.bool_]:
        masks = itertools.compress(region.masks, plane_of_mask == plane)
        return region.join(list(masks), canvas.grid)

    result = np.zeros(canvas.grid.shape, np.bool_, order="F")
    for plane in np.intersect1d(plane_of_mask, plane_of_slice):
        result[:, :, plane_of_slice == plane] = rasterise(plane)[..., None]
    if not region.may_skip_slices:
        return result

    empty = np.flatnonzero(plane_of_slice < 0)
    gaps_mm = np.diff(planes) * canvas.step_mm
    skipped = [empty[(low < empty) & (empty < high)] for low, high in itertools.pairwise(planes)]
    is_sparse = _sparse_gaps(gaps_mm, np.array([len(slices) > 0 for slices in skipped], np.bool_))
    for gap, slices in enumerate(skipped):
        if is_sparse[gap] or (
            len(slices) == 1 and _are_similar(rasterise(gap), rasterise(gap + 1))
        ):
            fractions = (slices - planes[gap]) / (planes[gap + 1] - planes[gap])
            result[:, :, slices] = _interpolate_shapes(
                rasterise(gap),
                rasterise(gap + 1),
                fractions,
                canvas.grid.spacing_mm[:2],
                gaps_mm[gap],
            )
    return result


def _plane_of_each_slice(planes: Array, canvas: Canvas, thickness_mm: float | None) -> Array:
    """Return, for each slice of the grid, the index of the plane to copy into it, or -1."""
    slices = np.arange(canvas.grid.shape[2], dtype=np.float64)
    if thickness_mm is not None:
        closest = nearest(slices, planes)
        offsets = (slices - planes[closest]) * canvas.step_mm / thickness_mm
        # Between two planes a slab is slightly thicker, so that rounding leaves no gap.
        between = (slices > planes[0]) & (slices < planes[-1])
        within = (offsets > -0.5) & (offsets <= 0.5) | between & (np.abs(offsets) <= 0.51)
        return np.where(within, closest, -1)
    # An original slice with no mask on it is known to be empty. An interpolated one is not.
    is_empty = np.abs(canvas.slice_k - planes[nearest(canvas.slice_k, planes)]) > FLAT_SLICES
    known = np.concatenate([planes, canvas.slice_k[is_empty]])
    order = np.argsort(known)
    closest = order[nearest(slices, known[order])]
    return np.where(closest < len(planes), closest, -1)


def distinct(values: Array, tolerance: float) -> Array:
    """Sort the values, dropping any that is within `tolerance` of the one before."""
    ordered = np.sort(values)
    return np.asarray(ordered[np.diff(ordered, prepend=-np.inf) > tolerance])


def _plane_axes(masks: Sequence[PlanarMask]) -> Array:
    """Return three orthonormal rows: two in the plane of the largest mask, then its normal."""
    largest = max((mask.outline_mm for mask in masks), key=lambda points: points.var(0).sum())
    return np.asarray(np.linalg.svd(largest - largest.mean(axis=0), full_matrices=False)[2])


def heights_mm(masks: Sequence[PlanarMask]) -> Array:
    """Return each mask's position along the masks' normal."""
    normal = _plane_axes(masks)[2]
    return np.array([mask.outline_mm.mean(axis=0) @ normal for mask in masks])


def _grid_around(masks: Sequence[PlanarMask], image: Grid, thickness_mm: float) -> Grid:
    """Return a grid that is parallel to the masks, with pixels half the size of the image's."""
    axes = _plane_axes(masks)
    points = np.concatenate([mask.outline_mm for mask in masks]) @ axes.T
    corners = image.corners_mm(0.5) @ axes.T
    low, high = points.min(axis=0), points.max(axis=0)
    low[:2], high[:2] = np.clip([low, high], corners.min(axis=0), corners.max(axis=0))[:, :2]
    pixel_mm = image.spacing_mm.min() / 2
    spacing = np.array([pixel_mm, pixel_mm, thickness_mm])
    affine = np.eye(4)
    affine[:3] = np.column_stack([axes.T * spacing, low @ axes])
    i, j, k = np.ceil((high - low) / spacing) + 1
    return Grid((i, j, k), affine)


def _sparse_gaps(gaps_mm: Array, holds_slice: Array) -> Array:
    """Return which gaps between an ROI's planes result from contouring only every Nth slice.

    Such a gap contains a slice, as does at least one of the gaps next to it.
    """
    holds_slice = holds_slice & (gaps_mm <= MAX_GAP_MM)
    padded = np.pad(holds_slice, 1)
    chained = holds_slice & (padded[:-2] | padded[2:])
    if not chained.any():
        return np.asarray(chained)
    return np.asarray(chained & (gaps_mm <= MAX_GAP_RATIO * np.median(gaps_mm[chained])))


def _are_similar(below: Plane, above: Plane) -> bool:
    return bool(2 * (below & above).sum() > MIN_DICE_AROUND_GAP * (below.sum() + above.sum()))


def _interpolate_shapes(
    below: Plane, above: Plane, fractions: Array, pixel_mm: Array, gap_mm: float
) -> Plane:
    """Interpolate between two planes by blending their signed distance maps.

    Returns an (i, j, n) array, with a plane for each fraction of the way from `below` to `above`. A
    connected component with no counterpart within half the gap is not extended.
    """
    from scipy import ndimage

    result = np.zeros((*below.shape, len(fractions)), np.bool_)
    if not (below.any() and above.any()):
        return result
    [extent] = ndimage.find_objects((below | above).view(np.uint8))
    near = np.zeros_like(below)
    near[extent] = ndimage.distance_transform_edt(~(below | above)[extent], pixel_mm) <= gap_mm / 4
    groups, _ = ndimage.label(near, np.ones((3, 3)))
    for number, box in enumerate(ndimage.find_objects(groups), start=1):
        ends = [plane[box] & (groups[box] == number) for plane in (below, above)]
        if not (ends[0].any() and ends[1].any()):
            continue
        # Shapes that hardly overlap would fade out and in again, so they are also translated.
        shift = np.zeros(2)
        if 2 * (ends[0] & ends[1]).sum() <= min(end.sum() for end in ends):
            shift = np.subtract(ndimage.center_of_mass(ends[1]), ndimage.center_of_mass(ends[0]))
        lower, upper = (_signed_distance_mm(end, pixel_mm) for end in ends)
        for n, fraction in enumerate(fractions):
            blend = (1 - fraction) * ndimage.shift(lower, fraction * shift, order=1, mode="nearest")
            blend += fraction * ndimage.shift(
                upper, (fraction - 1) * shift, order=1, mode="nearest"
            )
            result[..., n][box] |= blend[1:-1, 1:-1] >= 0
    return result


def _signed_distance_mm(shape: Plane, pixel_mm: Array) -> Array:
    """Return the distance to the shape's edge, positive inside, padded by one pixel."""
    from scipy import ndimage

    inside = np.pad(shape, 1)
    distances = [ndimage.distance_transform_edt(side, pixel_mm) for side in (inside, ~inside)]
    half_pixel_mm = pixel_mm.min() / 2  # from the nearest centre back to the edge
    return np.asarray(np.where(inside, distances[0] - half_pixel_mm, half_pixel_mm - distances[1]))
