"""The scores of one predicted mask against its reference. docs/reference/metrics.md defines them.

To add a score, give it a row in `SCORES` and a field in `ClassScore`, and compute it in
`_score_class`. The statistics, the files, the report and `compare` all follow the table.
"""

from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal

import numpy as np

from segtrain.geometry import Grid
from segtrain.labels import CHUNK_VOXELS, LabelMap
from segtrain.metrics.lesions import Lesions, match_lesions
from segtrain.metrics.masks import BoxedMask, ClassMasks
from segtrain.metrics.surfaces import surface_scores

SURFACE_TOLERANCE_MM = 2.0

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
