"""Slices that a contourer skipped, and the shapes that belong on them.

Flat pieces of a mask, contours or SEG frames, and how they are drawn on an image's grid.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from segtrain.geometry import Array, Grid, Orientation, Volume
from segtrain.io.dicom.source import nearest

# Contours further apart than this, or than so many of their usual gaps, are separate structures.
MAX_GAP_MM = 30
MAX_GAP_RATIO = 2.5
# Round one missed slice, the contours are at least this alike. Separate structures taper off.
MIN_DICE_ROUND_ONE_SLICE = 0.7

Plane = NDArray[np.bool_]

# A mask whose points all lie within this many slices of one another is parallel to them.
FLAT_SLICES = 0.5
ON_SLICE = 0.1
SAME_PLANE_MM = 0.02


def are_sparse(gaps_mm: Array, is_open: Array) -> Array:
    """Which gaps between an ROI's planes come of contouring only every so many slices.

    `is_open` says which gaps hold a slice. Such a gap is sparse if the next or the last is too.
    """
    is_open = is_open & (gaps_mm <= MAX_GAP_MM)
    padded = np.pad(is_open, 1)
    chained = is_open & (padded[:-2] | padded[2:])
    if not chained.any():
        return np.asarray(chained)
    return np.asarray(chained & (gaps_mm <= MAX_GAP_RATIO * np.median(gaps_mm[chained])))


def are_alike(below: Plane, above: Plane) -> bool:
    return bool(2 * (below & above).sum() > MIN_DICE_ROUND_ONE_SLICE * (below.sum() + above.sum()))


def interpolated(
    below: Plane, above: Plane, shares: Array, pixel_mm: Array, gap_mm: float
) -> Plane:
    """The planes (i, j, share) at these shares of the way up, by blending signed distances.

    A connected component with no counterpart within half the gap ends on its own slice.
    """
    from scipy import ndimage

    result = np.zeros((*below.shape, len(shares)), np.bool_)
    if not (below.any() and above.any()):
        return result
    [around] = ndimage.find_objects((below | above).view(np.uint8))
    near = np.zeros_like(below)
    near[around] = ndimage.distance_transform_edt(~(below | above)[around], pixel_mm) <= gap_mm / 4
    groups, _ = ndimage.label(near, np.ones((3, 3)))
    for number, box in enumerate(ndimage.find_objects(groups), start=1):
        ends = [plane[box] & (groups[box] == number) for plane in (below, above)]
        if not (ends[0].any() and ends[1].any()):
            continue
        # Shapes that hardly overlap would fade out and in again, so they are moved as well.
        move = np.zeros(2)
        if 2 * (ends[0] & ends[1]).sum() <= min(end.sum() for end in ends):
            move = np.subtract(ndimage.center_of_mass(ends[1]), ndimage.center_of_mass(ends[0]))
        lower, upper = (_signed_distance_mm(end, pixel_mm) for end in ends)
        for n, share in enumerate(shares):
            blend = (1 - share) * ndimage.shift(lower, share * move, order=1, mode="nearest")
            blend += share * ndimage.shift(upper, (share - 1) * move, order=1, mode="nearest")
            result[..., n][box] |= blend[1:-1, 1:-1] >= 0
    return result


def _signed_distance_mm(shape: Plane, pixel_mm: Array) -> Array:
    """Positive inside, and with a margin of one pixel."""
    from scipy import ndimage

    inside = np.pad(shape, 1)
    distances = [ndimage.distance_transform_edt(each, pixel_mm) for each in (inside, ~inside)]
    half_pixel_mm = pixel_mm.min() / 2  # from the nearest centre back to the edge
    return np.asarray(np.where(inside, distances[0] - half_pixel_mm, half_pixel_mm - distances[1]))


@dataclass(frozen=True, eq=False)
class PlanarMask:
    outline_mm: Array  # (point, 3), RAS
    draw: Callable[[Grid], NDArray[np.bool_]]  # as (i, j), on a grid whose slices are parallel


Join = Callable[[Sequence[PlanarMask], Grid], NDArray[np.bool_]]


@dataclass(frozen=True, eq=False)
class Structure:
    name: str
    number: int
    masks: list[PlanarMask]
    join: Join  # draws those of its masks that share a plane
    roi_type: str = ""
    algorithm: str | None = None  # this and the next two are as a Segment's
    is_manual: bool = False
    label: str = ""
    may_skip_slices: bool = False  # as a person who draws contours does


@dataclass(frozen=True, eq=False)
class Annotation:
    """The content of a SEG, or that of an RTSTRUCT in one frame of reference."""

    regions: list[Structure]
    step_mm: float | None  # between the planes of the scan that it was drawn on, where known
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
    """An image's grid, and where its original slices lie along the last axis."""

    grid: Grid
    slice_k: Array

    @classmethod
    def regular(cls, grid: Grid) -> "Canvas":
        return cls(grid, np.arange(grid.shape[2], dtype=np.float64))

    @property
    def step_mm(self) -> float:
        return float(1 / np.linalg.norm(np.linalg.inv(self.grid.affine)[2, :3]))

    def heights(self, masks: Sequence[PlanarMask]) -> Array:
        return self.grid.to_index([mask.outline_mm.mean(axis=0) for mask in masks])[:, 2]

    def is_parallel(self, masks: Sequence[PlanarMask]) -> bool:
        to_k = np.linalg.inv(self.grid.affine)[2, :3]
        return all(np.ptp(mask.outline_mm @ to_k) <= FLAT_SLICES for mask in masks)

    def has_slices_at(self, heights: Array) -> bool:
        """Whether there is a slice at every one of these heights that is within the image."""
        inside = heights[(heights > -0.5) & (heights < self.grid.shape[2] - 0.5)]
        slices = np.union1d(self.slice_k, np.arange(self.grid.shape[2]))
        return bool((np.abs(slices[nearest(inside, slices)] - inside) <= ON_SLICE).all())

    def turned_to(self, masks: Sequence[PlanarMask]) -> "tuple[Canvas, Orientation] | None":
        """This canvas with the axis across the masks last, if they are parallel to a face."""
        for order in ((0, 1, 2), (0, 2, 1), (1, 2, 0)):
            turn = Orientation(order, ())
            canvas = self if order[2] == 2 else Canvas.regular(turn.apply_to_grid(self.grid))
            if canvas.is_parallel(masks):
                return canvas, turn
        return None


def fill(region: Structure, canvas: Canvas, thickness_mm: float | None) -> NDArray[np.bool_]:
    """Draw its masks, each as a slab of `thickness_mm`, or if that is None on its own slice."""
    if not region.masks:
        return np.zeros(canvas.grid.shape, np.bool_, order="F")
    if turned := canvas.turned_to(region.masks):
        return turned[1].undo(_fill_parallel(region, turned[0], thickness_mm))
    own = Canvas.regular(_grid_around(region.masks, canvas.grid, thickness_mm or canvas.step_mm))
    drawn = _fill_parallel(region, own, own.step_mm).view(np.uint8)
    return Volume(drawn, own.grid).resampled(canvas.grid, "nearest").array.view(np.bool_)


def _fill_parallel(
    region: Structure, canvas: Canvas, thickness_mm: float | None
) -> NDArray[np.bool_]:
    heights = canvas.heights(region.masks)
    planes = distinct(heights, SAME_PLANE_MM / canvas.step_mm)
    plane_of_mask = nearest(heights, planes)
    plane_of_slice = _plane_of_each_slice(planes, canvas, thickness_mm)

    def draw(plane: int) -> NDArray[np.bool_]:
        own = itertools.compress(region.masks, plane_of_mask == plane)
        return region.join(list(own), canvas.grid)

    result = np.zeros(canvas.grid.shape, np.bool_, order="F")
    for plane in np.intersect1d(plane_of_mask, plane_of_slice):
        result[:, :, plane_of_slice == plane] = draw(plane)[..., None]
    if not region.may_skip_slices:
        return result

    empty, gaps_mm = np.flatnonzero(plane_of_slice < 0), np.diff(planes) * canvas.step_mm
    skipped = [empty[(low < empty) & (empty < high)] for low, high in itertools.pairwise(planes)]
    is_sparse = are_sparse(gaps_mm, np.array([len(slices) > 0 for slices in skipped], np.bool_))
    for gap, slices in enumerate(skipped):
        if is_sparse[gap] or (len(slices) == 1 and are_alike(draw(gap), draw(gap + 1))):
            shares = (slices - planes[gap]) / (planes[gap + 1] - planes[gap])
            result[:, :, slices] = interpolated(
                draw(gap), draw(gap + 1), shares, canvas.grid.spacing_mm[:2], gaps_mm[gap]
            )
    return result


def _plane_of_each_slice(planes: Array, canvas: Canvas, thickness_mm: float | None) -> Array:
    """For each slice of the grid, the index of the plane that it shows, or -1."""
    slices = np.arange(canvas.grid.shape[2], dtype=np.float64)
    if thickness_mm is not None:
        closest = nearest(slices, planes)
        offsets = (slices - planes[closest]) * canvas.step_mm / thickness_mm
        # Between two planes the reach is a little longer, so that rounding opens no gap.
        between = (slices > planes[0]) & (slices < planes[-1])
        within = (offsets > -0.5) & (offsets <= 0.5) | between & (np.abs(offsets) <= 0.51)
        return np.where(within, closest, -1)
    # An original slice with nothing drawn on it is known to be empty. An interpolated one is not.
    is_empty = np.abs(canvas.slice_k - planes[nearest(canvas.slice_k, planes)]) > FLAT_SLICES
    known = np.concatenate([planes, canvas.slice_k[is_empty]])
    order = np.argsort(known)
    closest = order[nearest(slices, known[order])]
    return np.where(closest < len(planes), closest, -1)


def distinct(values: Array, tolerance: float) -> Array:
    ordered = np.sort(values)
    return np.asarray(ordered[np.diff(ordered, prepend=-np.inf) > tolerance])


def plane_axes(masks: Sequence[PlanarMask]) -> Array:
    """Orthonormal rows: two in the plane of the largest mask, then its normal."""
    largest = max((mask.outline_mm for mask in masks), key=lambda points: points.var(0).sum())
    return np.asarray(np.linalg.svd(largest - largest.mean(axis=0), full_matrices=False)[2])


def heights_mm(masks: Sequence[PlanarMask]) -> Array:
    """Where each lies along their normal."""
    normal = plane_axes(masks)[2]
    return np.array([mask.outline_mm.mean(axis=0) @ normal for mask in masks])


def _grid_around(masks: Sequence[PlanarMask], image: Grid, thickness_mm: float) -> Grid:
    """A grid parallel to the masks, fine enough to be resampled to the image's."""
    axes = plane_axes(masks)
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
