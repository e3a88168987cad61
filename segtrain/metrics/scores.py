"""How far apart the surfaces of two masks lie, in patient space.

How well one predicted mask matches its reference. docs/metrics.md states the conventions.
"""

from dataclasses import dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import NDArray

from segtrain.geometry import Grid
from segtrain.labels import CHUNK_VOXELS, LabelMap
from segtrain.metrics.lesions import Lesions, match_lesions
from segtrain.metrics.masks import BoxedMask, ClassMasks

if TYPE_CHECKING:
    from scipy.spatial import KDTree

SURFACE_TOLERANCE_MM = 2.0
# Headers round their affines, which must not push a distance of exactly the tolerance over it.
ROUNDING_MM = 1e-5
PERCENTILE = 95
# A barely trained model scatters surface over the whole scan. Searching from each such voxel takes
# minutes, so beyond this many, distances are first estimated for cubic cells of them.
MANY_VOXELS = 50_000
CELL_VOXELS = 4

Voxels = NDArray[np.intp]  # (n, 3)
Distances = NDArray[np.float64]

# In both masks, touching or not; only in the reference; only in the prediction; or in neither.
# It is unknown if nobody drew the class in this case.
Outcome = Literal["found", "missed", "spurious", "absent", "unknown"]


def surface_scores(
    predicted: BoxedMask, truth: BoxedMask, grid: Grid, tolerance_mm: float
) -> tuple[float, float]:
    """HD95 in millimetres, and surface Dice."""
    ours, theirs = (mask.surface(grid.shape).indices() for mask in (predicted, truth))
    near_mm = tolerance_mm + ROUNDING_MM
    distances_mm = [_nearest_mm(*pair, grid, near_mm) for pair in ((ours, theirs), (theirs, ours))]
    hd95_mm = max(float(np.percentile(one_way, PERCENTILE)) for one_way in distances_mm)
    return hd95_mm, float(np.mean(np.concatenate(distances_mm) <= near_mm))


def _nearest_mm(sources: Voxels, targets: Voxels, grid: Grid, near_mm: float) -> Distances:
    """From each source to its nearest target; exact wherever it could change either score."""
    from scipy.spatial import KDTree

    tree = KDTree(grid.to_world(targets), leafsize=32, balanced_tree=False, compact_nodes=False)
    if len(sources) > MANY_VOXELS:
        distances_mm, error_mm = _estimate_by_cell(sources, tree, grid)
        needed = _could_matter(distances_mm, error_mm, near_mm)
    else:
        distances_mm, needed = np.zeros(len(sources)), np.ones(len(sources), bool)
    distances_mm[needed] = tree.query(grid.to_world(sources[needed]))[0]
    return distances_mm


def _estimate_by_cell(sources: Voxels, tree: "KDTree", grid: Grid) -> tuple[Distances, float]:
    """The distance from the centre of each source's cell, and the most that this can be off."""
    shape = tuple(size // CELL_VOXELS + 1 for size in grid.shape)
    cell_of_source = np.ravel_multi_index(tuple(sources.T // CELL_VOXELS), shape)
    by_cell = np.zeros(shape)
    by_cell.flat[cell_of_source] = 1
    centres = np.argwhere(by_cell) * CELL_VOXELS + (CELL_VOXELS - 1) / 2
    by_cell[by_cell > 0] = tree.query(grid.to_world(centres))[0]
    corners_mm = Grid((CELL_VOXELS,) * 3, grid.affine).corners_mm()
    radius_mm = np.linalg.norm(corners_mm - corners_mm.mean(axis=0), axis=1).max()
    return by_cell.take(cell_of_source), float(radius_mm)


def _could_matter(estimates_mm: Distances, error_mm: float, near_mm: float) -> NDArray[np.bool_]:
    """The estimates that may be within the tolerance, or on the wrong side of the percentile."""
    # The true percentile is itself within one error of the estimated one, hence two.
    low = np.percentile(estimates_mm, PERCENTILE, method="lower") - 2 * error_mm
    high = np.percentile(estimates_mm, PERCENTILE, method="higher") + 2 * error_mm
    near_percentile = (low <= estimates_mm) & (estimates_mm <= high)
    return np.asarray(near_percentile | (estimates_mm <= near_mm + error_mm))


@dataclass(frozen=True)
class ClassScore:
    """One class in one case. None is undefined, and takes no part in a mean."""

    outcome: Outcome
    dice: float | None = None
    iou: float | None = None
    precision: float | None = None
    recall: float | None = None
    hd95_mm: float | None = None
    surface_dice: float | None = None
    truth_ml: float = 0.0
    predicted_ml: float = 0.0
    volume_error_ml: float | None = None  # unsigned, so that errors do not cancel in a mean
    lesions: Lesions = field(default_factory=Lesions)

    @property
    def is_scored(self) -> bool:
        return self.outcome not in ("absent", "unknown")

    @property
    def failure(self) -> str | None:
        """In the report's words, why the masks share no voxel."""
        if self.outcome == "found":
            return None if self.dice else "no overlap"
        return self.outcome if self.is_scored else None


@dataclass(frozen=True)
class CaseScore:
    case: str
    group: str
    classes: tuple[ClassScore, ...]
    patient: str | None = None  # where the data says

    @property
    def unit(self) -> str:
        """What an interval resamples whole: the case itself, unless more is known."""
        return self.patient or self.group

    @property
    def mean_dice(self) -> float | None:
        scores = [score.dice for score in self.classes if score.dice is not None]
        return fmean(scores) if scores else None

    @property
    def lesions(self) -> Lesions:
        return sum((score.lesions for score in self.classes), Lesions())

    @property
    def worst_first(self) -> list[int]:
        """The classes that were scored, from the lowest Dice."""
        scored = [index for index, score in enumerate(self.classes) if score.is_scored]
        return sorted(scored, key=lambda index: self.classes[index].dice or 0)


@dataclass(frozen=True)
class _Overlap:
    """Voxel counts of one class."""

    predicted: int
    truth: int
    both: int

    @property
    def dice(self) -> float | None:
        total = self.predicted + self.truth
        return 2 * self.both / total if total else None


def dice_scores(predicted: LabelMap, truth: LabelMap) -> tuple[float | None, ...]:
    """Each class's Dice alone, in one pass over the voxels."""
    return tuple(overlap.dice for overlap in _overlaps(predicted.without(truth.unknown), truth))


def score_classes(
    predicted: LabelMap, truth: LabelMap, tolerance_mm: float = SURFACE_TOLERANCE_MM
) -> tuple[ClassScore, ...]:
    """Every metric for each class. Voxels that `truth` ignores are taken out of both masks."""
    predicted = predicted.without(truth.unknown)
    overlaps = _overlaps(predicted, truth)
    ours, theirs = ClassMasks(predicted, truth), ClassMasks(truth)
    return tuple(
        ClassScore("unknown")
        if index in truth.unknown
        else _score(overlap, ours[index], theirs[index], truth.grid, tolerance_mm)
        for index, overlap in enumerate(overlaps)
    )


def _score(
    overlap: _Overlap,
    predicted: BoxedMask | None,
    truth: BoxedMask | None,
    grid: Grid,
    tolerance_mm: float,
) -> ClassScore:
    outcome: Outcome
    if predicted and truth:
        outcome = "found"
        hd95_mm, surface_dice = surface_scores(predicted, truth, grid, tolerance_mm)
    elif predicted or truth:
        outcome = "missed" if truth else "spurious"
        hd95_mm, surface_dice = _diagonal_mm(grid), 0.0
    else:
        return ClassScore("absent")
    return ClassScore(
        outcome,
        dice=overlap.dice,
        iou=overlap.both / (overlap.predicted + overlap.truth - overlap.both),
        # Were a miss left out as 0/0, predicting nothing on hard cases would raise the mean.
        precision=overlap.both / overlap.predicted if predicted else 0.0,
        recall=overlap.both / overlap.truth if truth else None,
        hd95_mm=hd95_mm,
        surface_dice=surface_dice,
        truth_ml=overlap.truth * grid.voxel_ml,
        predicted_ml=overlap.predicted * grid.voxel_ml,
        volume_error_ml=abs(overlap.predicted - overlap.truth) * grid.voxel_ml,
        lesions=match_lesions(predicted, truth, grid),
    )


def _overlaps(predicted: LabelMap, truth: LabelMap) -> list[_Overlap]:
    class_count = truth.members.shape[1]
    if predicted.members.shape[1] != class_count or not predicted.grid.matches(truth.grid):
        raise ValueError("masks are scored on one grid and with the same classes")
    counts = np.zeros((3, class_count), np.int64)
    for ours, theirs in np.nditer(
        [predicted.codes, truth.codes], ["external_loop", "buffered"], buffersize=CHUNK_VOXELS
    ):
        # Masks are mostly long runs of one code, and counting runs is far quicker than voxels.
        starts = np.flatnonzero(np.r_[True, (ours[1:] != ours[:-1]) | (theirs[1:] != theirs[:-1])])
        lengths = np.diff(starts, append=len(ours)) * (theirs[starts] != truth.ignored)
        run_pairs = ours[starts].astype(np.int64) * len(truth.members) + theirs[starts]
        voxels = np.bincount(run_pairs, lengths).astype(np.int64)
        pairs = np.flatnonzero(voxels)
        in_predicted = predicted.members[pairs // len(truth.members)]
        in_truth = truth.members[pairs % len(truth.members)]
        counts += voxels[pairs] @ np.stack([in_predicted, in_truth, in_predicted & in_truth])
    return [_Overlap(*column) for column in counts.T.tolist()]


def _diagonal_mm(grid: Grid) -> float:
    """The scan's longest diagonal. That of a flat scan lies in its plane."""
    edges_mm = grid.affine[:3, :3] * [size if size > 1 else 0 for size in grid.shape]
    signs = np.array([[1, 1, 1], [1, 1, -1], [1, -1, 1], [1, -1, -1]])
    return float(np.linalg.norm(signs @ edges_mm.T, axis=1).max())
