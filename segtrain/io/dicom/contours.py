"""What the contours of one ROI on one plane enclose together (PS3.3 C.8.8.6.3).

The points on a contour's path are in the ROI, those on the edge of a hole included.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from segtrain.geometry import Array, Grid
from segtrain.io.dicom.planar_masks import PlanarMask
from segtrain.io.dicom.polygons import fill_polygon, path_pixels, polygon_area

# A hole in a thin wall may cross the outline round it by this share of its pixels.
STRAY_SHARE = 0.05
# Contours whose areas are this close are one drawn twice: if one is within the other, and if not.
REPEATED_AREA_RATIO = 1e-3
REDRAWN_AREA_RATIO = 0.1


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
