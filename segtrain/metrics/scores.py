"""The scores of one predicted mask against its reference. docs/reference/metrics.md defines them.

To add a score, give it a row in `SCORES` and a field in `ClassScore`, and compute it in
`_score_class`. The statistics, the files, the report and `compare` all follow the table.
"""

from dataclasses import dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import NDArray

from segtrain.geometry import Grid
from segtrain.labels import CHUNK_VOXELS, LabelMap
from segtrain.metrics.lesions import Lesions, match_lesions
from segtrain.metrics.masks import BoxedMask, ClassMasks, Floats, Integers

if TYPE_CHECKING:
    from scipy.spatial import KDTree

SURFACE_TOLERANCE_MM = 2.0
# Headers round their affines, which must not push a distance of exactly the tolerance over it.
ROUNDING_MM = 1e-5
PERCENTILE = 95
# A barely trained model predicts surface voxels all over the scan, and a search from each of them
# takes minutes. Above this many, distances are first estimated for cubic cells of voxels.
MANY_VOXELS = 50_000
CELL_VOXELS = 4

Outcome = Literal[
    "found",  # The class is in both masks, whether or not they overlap.
    "missed",  # It is only in the reference.
    "spurious",  # It is only in the prediction.
    "absent",  # It is in neither.
    "unknown",  # It was not annotated in this case.
]


@dataclass(frozen=True)
class ScoreSpec:
    """How a score is named, explained and shown.

    Attributes:
        title: The heading of its columns and plots, with the unit if it has one.
        meaning: Its explanation in the report's key.
        better: Which direction is an improvement. None if neither is, as for a volume.
        is_fraction: Whether it runs from 0 to 1. Otherwise it runs from 0 with no upper limit.
        uses_tolerance: Whether it depends on `validate --tolerance`.
        is_primary: Whether it is in the report's first table and gets a box plot.
        in_case_table: Whether the report's table of cases has a column for it.
    """

    title: str
    meaning: str
    better: Literal["higher", "lower"] | None = "higher"
    is_fraction: bool = True
    uses_tolerance: bool = False
    is_primary: bool = False
    in_case_table: bool = False

    def title_at(self, tolerance_mm: float) -> str:
        """The title, followed by the tolerance if the score depends on it."""
        return f"{self.title} at {tolerance_mm:g} mm" if self.uses_tolerance else self.title


# Each key is a field of `ClassScore`, a key in metrics.json and a column of cases.csv. Add new
# rows at the end, so that the existing scores keep their columns.
SCORES = {
    "dice": ScoreSpec(
        "Dice",
        "The overlap of the two masks, from 0 (none) to 1 (identical). Small structures score "
        "lower for the same error at their edge. Mean Dice gives every class the same weight.",
        is_primary=True,
        in_case_table=True,
    ),
    "iou": ScoreSpec(
        "IoU", "The volume that is in both masks, divided by the volume that is in either."
    ),
    "precision": ScoreSpec(
        "Precision",
        "The fraction of the predicted volume that is in the reference. It falls when the model "
        "segments too much.",
    ),
    "recall": ScoreSpec(
        "Recall",
        "The fraction of the reference that was predicted. It falls when the model segments too "
        "little.",
    ),
    "hd95_mm": ScoreSpec(
        "HD95 (mm)",
        "The 95th percentile Hausdorff distance: 95% of each surface lies within this distance of "
        "the other surface.",
        better="lower",
        is_fraction=False,
        is_primary=True,
        in_case_table=True,
    ),
    "surface_dice": ScoreSpec(
        "Surface Dice",
        "The fraction of the two surfaces that lies within this tolerance of the other surface.",
        uses_tolerance=True,
        is_primary=True,
        in_case_table=True,
    ),
    "truth_ml": ScoreSpec(
        "Reference volume (ml)",
        "The volume of the class in the reference.",
        better=None,
        is_fraction=False,
        in_case_table=True,
    ),
    "predicted_ml": ScoreSpec(
        "Predicted volume (ml)",
        "The volume of the class in the prediction.",
        better=None,
        is_fraction=False,
        in_case_table=True,
    ),
    "volume_error_ml": ScoreSpec(
        "Volume error (ml)",
        "The absolute difference between the two volumes. Errors in opposite directions cancel in "
        "the bias of the volume agreement, but not here.",
        better="lower",
        is_fraction=False,
    ),
}
PRIMARY_SCORES = {name: spec for name, spec in SCORES.items() if spec.is_primary}
# This one is not in the table, because it comes from counts that are summed over cases.
LESION_F1 = ScoreSpec(
    "Lesion F1",
    "The F1 score of lesion detection, from 0 to 1. It falls with both missed and spurious "
    "lesions. Two lesions predicted as one count as one found and one missed. One lesion "
    "predicted as two counts as one found and one spurious.",
)


@dataclass(frozen=True)
class ClassScore:
    """The scores of one class in one case. None means undefined, and is left out of means."""

    outcome: Outcome
    dice: float | None = None
    iou: float | None = None
    precision: float | None = None
    recall: float | None = None
    hd95_mm: float | None = None
    surface_dice: float | None = None
    truth_ml: float = 0.0
    predicted_ml: float = 0.0
    volume_error_ml: float | None = None
    lesions: Lesions = field(default_factory=Lesions)

    @property
    def is_scored(self) -> bool:
        return self.outcome not in ("absent", "unknown")

    @property
    def failure(self) -> str | None:
        """Why the masks share no voxel, as the report puts it. None if they do, or if unscored."""
        if self.outcome == "found":
            return None if self.dice else "no overlap"
        return self.outcome if self.is_scored else None


@dataclass(frozen=True)
class CaseScore:
    """The scores of every class in one case."""

    case: str
    group: str
    classes: tuple[ClassScore, ...]
    patient: str | None = None  # None if the data does not identify the patient

    @property
    def unit(self) -> str:
        """The sampling unit for statistics: the patient if known, or else the case's group."""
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
        """The indices of the scored classes, in order of increasing Dice."""
        scored = [index for index, score in enumerate(self.classes) if score.is_scored]
        return sorted(scored, key=lambda index: self.classes[index].dice or 0)


@dataclass(frozen=True)
class _Overlap:
    """How many voxels of one class are in the prediction, in the reference and in both."""

    predicted: int
    truth: int
    both: int

    @property
    def dice(self) -> float | None:
        total = self.predicted + self.truth
        return 2 * self.both / total if total else None


def score_classes(
    predicted: LabelMap, truth: LabelMap, tolerance_mm: float = SURFACE_TOLERANCE_MM
) -> tuple[ClassScore, ...]:
    """Compute every score for each class. Voxels that `truth` ignores are left out of both."""
    predicted = predicted.without(truth.unknown)
    overlaps = _count_overlaps(predicted, truth)
    predicted_masks, true_masks = ClassMasks(predicted, truth), ClassMasks(truth)
    scores = []
    for index, overlap in enumerate(overlaps):
        if index in truth.unknown:
            scores.append(ClassScore("unknown"))
        else:
            masks = predicted_masks[index], true_masks[index]
            scores.append(_score_class(overlap, *masks, truth.grid, tolerance_mm))
    return tuple(scores)


def dice_scores(predicted: LabelMap, truth: LabelMap) -> tuple[float | None, ...]:
    """Compute only the Dice of each class, which takes one pass over the voxels."""
    overlaps = _count_overlaps(predicted.without(truth.unknown), truth)
    return tuple(overlap.dice for overlap in overlaps)


def _score_class(
    overlap: _Overlap,
    predicted: BoxedMask | None,
    truth: BoxedMask | None,
    grid: Grid,
    tolerance_mm: float,
) -> ClassScore:
    """Score one class. A mask is None if it does not contain the class."""
    outcome: Outcome
    if predicted and truth:
        outcome = "found"
        hd95_mm, surface_dice = _surface_scores(predicted, truth, grid, tolerance_mm)
    elif predicted or truth:
        outcome = "missed" if truth else "spurious"
        hd95_mm, surface_dice = _diagonal_mm(grid), 0.0
    else:
        return ClassScore("absent")
    return ClassScore(
        outcome,
        dice=overlap.dice,
        iou=overlap.both / (overlap.predicted + overlap.truth - overlap.both),
        # If a miss were left out as 0/0, predicting nothing on hard cases would raise the mean.
        precision=overlap.both / overlap.predicted if predicted else 0.0,
        recall=overlap.both / overlap.truth if truth else None,
        hd95_mm=hd95_mm,
        surface_dice=surface_dice,
        truth_ml=overlap.truth * grid.voxel_ml,
        predicted_ml=overlap.predicted * grid.voxel_ml,
        volume_error_ml=abs(overlap.predicted - overlap.truth) * grid.voxel_ml,
        lesions=match_lesions(predicted, truth, grid),
    )


def _count_overlaps(predicted: LabelMap, truth: LabelMap) -> list[_Overlap]:
    true_code_count, class_count = truth.members.shape
    if predicted.members.shape[1] != class_count or not predicted.grid.matches(truth.grid):
        raise ValueError("masks are scored on one grid and with the same classes")
    counts = np.zeros((3, class_count), np.int64)
    for predicted_codes, true_codes in np.nditer(
        [predicted.codes, truth.codes], ["external_loop", "buffered"], buffersize=CHUNK_VOXELS
    ):
        # Masks are mostly long runs of one code, so counting runs is much faster than voxels.
        changes = predicted_codes[1:] != predicted_codes[:-1]
        changes |= true_codes[1:] != true_codes[:-1]
        starts = np.flatnonzero(np.r_[True, changes])
        lengths = np.diff(starts, append=len(true_codes)) * (true_codes[starts] != truth.ignored)
        run_pairs = predicted_codes[starts].astype(np.int64) * true_code_count + true_codes[starts]
        voxels_by_pair = np.bincount(run_pairs, lengths).astype(np.int64)
        pairs = np.flatnonzero(voxels_by_pair)
        in_predicted = predicted.members[pairs // true_code_count]
        in_truth = truth.members[pairs % true_code_count]
        in_both = in_predicted & in_truth
        counts += voxels_by_pair[pairs] @ np.stack([in_predicted, in_truth, in_both])
    return [_Overlap(*column) for column in counts.T.tolist()]


def _diagonal_mm(grid: Grid) -> float:
    """The length of the scan's longest diagonal. For a single slice, it is measured in-plane."""
    edges_mm = grid.affine[:3, :3] * [size if size > 1 else 0 for size in grid.shape]
    signs = np.array([[1, 1, 1], [1, 1, -1], [1, -1, 1], [1, -1, -1]])
    return float(np.linalg.norm(signs @ edges_mm.T, axis=1).max())


def _surface_scores(
    predicted: BoxedMask, truth: BoxedMask, grid: Grid, tolerance_mm: float
) -> tuple[float, float]:
    """Return HD95 in millimetres and surface Dice, from the distances between the surfaces."""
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
