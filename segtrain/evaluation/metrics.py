"""How well one predicted mask matches its reference. docs/metrics.md states the conventions."""

from dataclasses import dataclass
from statistics import fmean
from typing import Literal

import numpy as np

from segtrain.evaluation.boxed_mask import BoxedMask, class_masks
from segtrain.evaluation.surfaces import surface_scores
from segtrain.geometry import Grid
from segtrain.labels import CHUNK_VOXELS, LabelMap

Outcome = Literal["found", "missed", "spurious", "absent"]


@dataclass(frozen=True)
class ClassScore:
    """One class in one case. None is undefined, and takes no part in a mean."""

    outcome: Outcome  # in both masks, only the reference, only the prediction, or neither
    dice: float | None = None
    iou: float | None = None
    precision: float | None = None
    recall: float | None = None
    hd95_mm: float | None = None
    surface_dice: float | None = None
    truth_ml: float = 0.0
    predicted_ml: float = 0.0
    volume_error_ml: float | None = None  # unsigned, so that errors do not cancel in a mean


@dataclass(frozen=True)
class CaseScore:
    case: str
    group: str
    classes: tuple[ClassScore, ...]

    @property
    def mean_dice(self) -> float | None:
        scores = [score.dice for score in self.classes if score.dice is not None]
        return fmean(scores) if scores else None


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
    return tuple(overlap.dice for overlap in _overlaps(predicted, truth))


def score_classes(predicted: LabelMap, truth: LabelMap) -> tuple[ClassScore, ...]:
    """Every metric for each class. Voxels that `truth` ignores are taken out of both masks."""
    overlaps = _overlaps(predicted, truth)
    masks = zip(class_masks(predicted, truth), class_masks(truth), strict=True)
    return tuple(
        _score(overlap, *pair, truth.grid) for overlap, pair in zip(overlaps, masks, strict=True)
    )


def _score(
    overlap: _Overlap, predicted: BoxedMask | None, truth: BoxedMask | None, grid: Grid
) -> ClassScore:
    outcome: Outcome
    if predicted and truth:
        outcome = "found"
        hd95_mm, surface_dice = surface_scores(predicted, truth, grid)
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
    corners = grid.corners_mm(margin_voxels=0.5)
    return float(np.linalg.norm(corners - corners[::-1], axis=1).max())
