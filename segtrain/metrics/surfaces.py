"""HD95 and surface Dice, from the distances between two masks' surfaces in patient space."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from segtrain.geometry import Grid
from segtrain.metrics.masks import BoxedMask, Floats, Integers

if TYPE_CHECKING:
    from scipy.spatial import KDTree

# Headers round their affines, which must not push a distance of exactly the tolerance over it.
ROUNDING_MM = 1e-5
PERCENTILE = 95
# A barely trained model predicts surface voxels all over the scan, and a search from each of them
# takes minutes. Above this many, distances are first estimated for cubic cells of voxels.
MANY_VOXELS = 50_000
CELL_VOXELS = 4


def surface_scores(
    predicted: BoxedMask, truth: BoxedMask, grid: Grid, tolerance_mm: float
) -> tuple[float, float]:
    """Return HD95 in millimetres, and surface Dice."""
    predicted_surface = predicted.surface(grid.shape).indices()
    true_surface = truth.surface(grid.shape).indices()
    near_mm = tolerance_mm + ROUNDING_MM
    distances_mm = [
        _nearest_mm(predicted_surface, true_surface, grid, near_mm),
        _nearest_mm(true_surface, predicted_surface, grid, near_mm),
    ]
    hd95_mm = max(float(np.percentile(one_way, PERCENTILE)) for one_way in distances_mm)
    return hd95_mm, float(np.mean(np.concatenate(distances_mm) <= near_mm))


def _nearest_mm(sources: Integers, targets: Integers, grid: Grid, near_mm: float) -> Floats:
    """The distance from each source voxel to its nearest target voxel. Both are (n, 3).

    A distance may be an estimate, but only where its error cannot change either score.
    """
    from scipy.spatial import KDTree

    tree = KDTree(grid.to_world(targets), leafsize=32, balanced_tree=False, compact_nodes=False)
    if len(sources) <= MANY_VOXELS:
        return np.asarray(tree.query(grid.to_world(sources))[0])
    distances_mm, error_mm = _estimate_by_cell(sources, tree, grid)
    needed = _must_be_exact(distances_mm, error_mm, near_mm)
    distances_mm[needed] = tree.query(grid.to_world(sources[needed]))[0]
    return distances_mm


def _estimate_by_cell(sources: Integers, tree: "KDTree", grid: Grid) -> tuple[Floats, float]:
    """Estimate each source's distance by that of its cell's centre, and bound the error."""
    shape = tuple(size // CELL_VOXELS + 1 for size in grid.shape)
    cell_of_source = np.ravel_multi_index(tuple(sources.T // CELL_VOXELS), shape)
    by_cell = np.zeros(shape)
    by_cell.flat[cell_of_source] = 1
    centres = np.argwhere(by_cell) * CELL_VOXELS + (CELL_VOXELS - 1) / 2
    by_cell[by_cell > 0] = tree.query(grid.to_world(centres))[0]
    corners_mm = Grid((CELL_VOXELS,) * 3, grid.affine).corners_mm()
    radius_mm = np.linalg.norm(corners_mm - corners_mm.mean(axis=0), axis=1).max()
    return by_cell.take(cell_of_source), float(radius_mm)


def _must_be_exact(estimates_mm: Floats, error_mm: float, near_mm: float) -> NDArray[np.bool_]:
    """Which estimates may be within the tolerance, or on the wrong side of the percentile."""
    # The margin is two errors, because the estimated percentile may itself be off by one.
    low = np.percentile(estimates_mm, PERCENTILE, method="lower") - 2 * error_mm
    high = np.percentile(estimates_mm, PERCENTILE, method="higher") + 2 * error_mm
    near_percentile = (low <= estimates_mm) & (estimates_mm <= high)
    return np.asarray(near_percentile | (estimates_mm <= near_mm + error_mm))
