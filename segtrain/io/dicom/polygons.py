"""Exact conversion between polygons and pixels.

A pixel is inside a polygon if its centre is, by the even-odd rule.
"""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from segtrain.geometry import Array

Corner = tuple[int, int]  # corner (i, j) is the one before pixel (i, j) on both axes
Edges = dict[Corner, list[Corner]]


def fill_polygon(points: Array, shape: tuple[int, int]) -> NDArray[np.bool_]:
    """Return the pixels inside a polygon of (i, j) points. For its edges, add `path_pixels`."""
    crossing, j = _crossings(points, shape[1])
    i = np.ceil(crossing).clip(0, shape[0]).astype(int)
    inside = np.zeros((shape[0] + 1, shape[1]), np.bool_)
    if len(j):
        np.logical_xor.at(inside, (i, j), True)
        box = inside[i.min() : i.max() + 1, j.min() : j.max() + 1]
        np.logical_xor.accumulate(box, axis=0, out=box)
    return inside[:-1]


def path_pixels(points: Array, shape: tuple[int, ...]) -> Array:
    """Return the (i, j) indices of the pixels whose centres lie on a polygon's edges."""
    across = np.column_stack(_crossings(points, shape[1]))
    along = np.column_stack(_crossings(points[:, ::-1], shape[0])[::-1])
    candidates = np.concatenate([points.round(6), across, along])
    is_centre = (candidates == candidates.round()) & (candidates >= 0) & (candidates < shape)
    return np.asarray(candidates[is_centre.all(axis=1)], np.intp)


def polygon_area(points: Array) -> float:
    i, j = (points - points[0]).T
    return abs(float(i @ np.roll(j, 1) - j @ np.roll(i, 1))) / 2


def _crossings(points: Array, count: int) -> tuple[Array, Array]:
    """Return the i and j at which the edges cross the scan lines j = 0 to `count` - 1."""
    # Rounding removes the affine's floating-point error from a vertex that is on a pixel centre.
    start = points.round(6)
    end = np.roll(start, -1, axis=0)
    first, stop = np.ceil(np.sort([start[:, 1], end[:, 1]], axis=0)).clip(0, count).astype(int)
    counts = stop - first
    edge = np.repeat(np.arange(len(start)), counts)
    j = first[edge] + np.arange(len(edge)) - (counts.cumsum() - counts)[edge]
    run = (end - start)[edge]
    return (start[edge, 0] + (j - start[edge, 1]) * run[:, 0] / run[:, 1]).round(6), j


def trace_outlines(mask: NDArray[np.bool_]) -> list[Array]:
    """Trace a mask as closed (i, j) polygons that follow the pixel edges.

    Each hole is joined to the outline around it by a channel of zero width (the keyhole technique).
    The polygons therefore fill to `mask` whether a reader takes their union or their XOR.
    """
    if not mask.any():
        return []
    i, j = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    padded = np.pad(mask[i[0] : i[-1] + 1, j[0] : j[-1] + 1], 1)
    edges = _boundary_edges(padded)
    _join_holes(padded, edges)
    circuits = [_circuit(edges, corner) for corner in list(edges) if edges[corner]]
    offset = np.array([i[0], j[0]]) - 1.5  # the padding, and half a pixel from centre to corner
    return [_turning_points(circuit) + offset for circuit in circuits]


def _boundary_edges(padded: Array) -> Edges:
    """Return the pixel edges that face the background, directed with the pixel on the same side."""
    edges: Edges = defaultdict(list)
    for outwards, start, end in (
        ((-1, 0), (0, 1), (0, 0)),
        ((0, -1), (0, 0), (1, 0)),
        ((1, 0), (1, 0), (1, 1)),
        ((0, 1), (1, 1), (0, 1)),
    ):
        neighbour = np.roll(padded, np.negative(outwards), axis=(0, 1))
        for i, j in np.argwhere(padded & ~neighbour).tolist():
            edges[i + start[0], j + start[1]].append((i + end[0], j + end[1]))
    return edges


def _join_holes(padded: Array, edges: Edges) -> None:
    from scipy import ndimage

    background, _ = ndimage.label(~padded, np.ones((3, 3)))
    # Label 1 is the outside, since the padding comes first.
    for label, (rows, _) in enumerate(ndimage.find_objects(background)[1:], start=2):
        i, j = rows.start, int(np.argmax(background[rows.start] == label))
        top = i
        while padded[top - 1, j - 1] and padded[top - 1, j]:
            top -= 1
        edges[i, j].append((top, j))
        edges[top, j].append((i, j))


def _circuit(edges: Edges, start: Corner) -> Array:
    """Remove all edges reachable from `start`, and return them as a loop (Hierholzer's method)."""
    trail, circuit = [start], []
    while trail:
        onwards = edges[trail[-1]]
        if onwards:
            trail.append(onwards.pop())
        else:
            circuit.append(trail.pop())
    return np.array(circuit[1:])


def _turning_points(corners: Array) -> Array:
    heading = np.sign(np.roll(corners, -1, axis=0) - corners)
    return np.asarray(corners[(heading != np.roll(heading, 1, axis=0)).any(axis=1)])
