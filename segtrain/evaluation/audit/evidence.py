"""Predicting each held-out case, and measuring how well its mask agrees with the prediction.

The agreement is measured for the mask as it is, and also flipped, shifted and swapped with another
class. Arrays with a value for each axis are in the order LR, AP, SI.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from segtrain.data.discovery.cases import Case
from segtrain.evaluation.scoring import Evaluation
from segtrain.geometry import AXES, Array, Grid, Orientation, Volume
from segtrain.inference.decoding import Callbacks
from segtrain.inference.probabilities import LEVELS
from segtrain.inference.resampling import ScanBox
from segtrain.inference.segmenter import Segmenter
from segtrain.labels import LabelMap, memory_order
from segtrain.metrics.masks import PADDING, ClassMasks, Integers, VoxelRuns
from segtrain.model.model_file import ModelFile
from segtrain.threads import map_ahead

MAX_CONFIDENCE = 255  # Confidence maps are stored as uint8.
# The search for the best shift tries these step sizes, in these six directions.
STEPS_VOXELS = (4, 2, 1)
DIRECTIONS = np.vstack([np.eye(3, dtype=np.intp), -np.eye(3, dtype=np.intp)])


@dataclass(frozen=True, eq=False)
class HeldOutPrediction:
    """A held-out case, with the prediction of the model that was not trained on it."""

    case: Case
    image: Volume
    truth: LabelMap
    predicted: LabelMap  # without postprocessing
    # For each voxel, how far the least certain class's probability is from 0.5. It is scaled to
    # run from 0 to `MAX_CONFIDENCE`.
    confidence: Array


@dataclass(frozen=True)
class Shift:
    mm: Array  # the mask's offset from the prediction, in RAS
    dice: float  # after the mask is moved back


@dataclass(frozen=True)
class Swap:
    other: int  # the index of the other class whose prediction best matches the mask
    dice: float  # with that prediction


@dataclass(frozen=True)
class Fit:
    """How well a non-empty mask matches the predicted components that it touches."""

    dice: float
    touched_ml: float  # the volume of those components
    flipped_dice: Array  # (axis)
    shift: Shift
    swap: Swap | None
    # The fraction of the structure that is predicted in slices where the mask is empty: between
    # its annotated slices, and beyond each of its ends.
    gaps: Array  # (axis)
    truncation: Array  # (axis, end)


@dataclass(frozen=True)
class Evidence:
    """The measurements of one class in one case."""

    mask_ml: float
    predicted_ml: float
    largest_ml: float  # the largest predicted component
    # The model's mean confidence, from 0 to 1: where it predicts the class, and where it disagrees
    # with the mask.
    class_confidence: float
    disagreement_confidence: float
    fit: Fit | None  # None for an empty mask


def examine(
    evaluation: Evaluation, cases: Sequence[Case], load: Callable[[ModelFile], Segmenter]
) -> Iterator[HeldOutPrediction]:
    """Predict the cases fold by fold, so that only one model is loaded at a time."""
    by_model = defaultdict(list)
    for case in cases:
        by_model[evaluation.models[case.id][0].path].append(case)
    for fold_cases in by_model.values():
        segmenter = load(evaluation.models[fold_cases[0].id][0])
        for case, scan, truth in map_ahead(evaluation.reader.load, fold_cases, 1):
            yield HeldOutPrediction(case, scan.volume, truth, *_predict(segmenter, scan.volume))


def _predict(segmenter: Segmenter, image: Volume) -> tuple[LabelMap, Array]:
    confidence = np.full_like(image.array[0], MAX_CONFIDENCE, np.uint8)

    def on_probabilities(box: ScanBox, levels: Array) -> None:
        doubt = np.minimum(levels, LEVELS - levels).max(axis=0) * np.float32(2 / LEVELS)
        box.view(confidence)[...] = (MAX_CONFIDENCE * (1 - doubt)).round()

    return segmenter.segment(image, Callbacks(on_probabilities)), confidence


def gather(truth: LabelMap, predicted: LabelMap, confidence: Array) -> dict[int, Evidence]:
    """Measure each annotated class of a case, leaving out the ignored voxels."""
    grid = truth.grid
    classes = range(truth.members.shape[1])
    true_masks, predicted_masks = ClassMasks(truth), ClassMasks(predicted, truth)
    predictions = [_Prediction(VoxelRuns.of(predicted_masks[index], grid)) for index in classes]
    predicted_voxels = np.array([prediction.runs.lengths.sum() for prediction in predictions])
    pair_voxels, pair_confidence = _totals_by_code_pair(truth, predicted, confidence)
    shared_voxels = truth.members.T @ pair_voxels @ predicted.members  # (true, predicted class)
    ras_grid = Orientation.towards(grid, AXES).apply_to_grid(grid)

    def mean_confidence(pairs: Array) -> float:
        return float((pair_confidence * pairs).sum() / max((pair_voxels * pairs).sum(), 1))

    def best_swap(index: int, mask: _Reference) -> Swap | None:
        similarity = shared_voxels[index] / (mask.voxels + predicted_voxels)
        similarity[index] = 0
        other = int(similarity.argmax())
        if not similarity[other]:
            return None
        return Swap(other, predictions[other].dice(mask.runs, mask.voxels))

    evidence = {}
    for index, prediction in enumerate(predictions):
        if index in truth.unknown:
            continue
        mask = _Reference(VoxelRuns.of(true_masks[index], grid))
        is_predicted = predicted.members[:, index]
        evidence[index] = Evidence(
            mask_ml=mask.voxels * grid.voxel_ml,
            predicted_ml=float(predicted_voxels[index] * grid.voxel_ml),
            largest_ml=float(prediction.largest.lengths.sum() * grid.voxel_ml),
            class_confidence=mean_confidence(is_predicted),
            disagreement_confidence=mean_confidence(truth.members[:, [index]] != is_predicted),
            fit=_fit(mask, prediction, best_swap(index, mask), ras_grid) if mask.voxels else None,
        )
    return evidence


def _totals_by_code_pair(truth: LabelMap, predicted: LabelMap, confidence: Array) -> Array:
    """The voxel count and the summed confidence, each shaped (true code, predicted code).

    Voxels that are background in both masks are left out.
    """
    shape = len(truth.members), len(predicted.members)
    order = memory_order(truth.codes)
    sums = np.zeros((2, shape[0] * shape[1]))
    arrays = (array.transpose(order) for array in (truth.codes, predicted.codes, confidence))
    for true_slice, predicted_slice, confidence_slice in zip(*arrays, strict=True):
        counted = np.logical_or(true_slice, predicted_slice) & (true_slice != truth.ignored)
        pairs = np.ravel_multi_index((true_slice[counted], predicted_slice[counted]), shape)
        sums[0] += np.bincount(pairs, minlength=sums.shape[1])
        sums[1] += np.bincount(pairs, confidence_slice[counted] / MAX_CONFIDENCE, sums.shape[1])
    return sums.reshape(2, *shape)


def _fit(mask: "_Reference", prediction: "_Prediction", swap: Swap | None, ras_grid: Grid) -> Fit:
    touched = prediction.touching(mask.runs)
    correction = prediction.best_shift(mask)
    shifted_dice = prediction.dice(mask.shifted(correction), mask.voxels)
    skipped = np.array(list(map(_skipped_fractions, mask.runs.areas(), touched.areas())))
    return Fit(
        dice=prediction.dice(mask.runs, mask.voxels),
        touched_ml=float(touched.lengths.sum() * ras_grid.voxel_ml),
        flipped_dice=np.array([prediction.dice(mask.flipped(a), mask.voxels) for a in range(3)]),
        shift=Shift(-correction * ras_grid.spacing_mm, shifted_dice),
        swap=swap,
        gaps=skipped[:, 0],
        truncation=skipped[:, 1:],
    )


def _skipped_fractions(mask_areas: Integers, predicted_areas: Integers) -> Array:
    """The fractions of the structure that lie in the mask's gaps, before it and after it.

    The arguments are areas by slice, along one axis. A predicted area is capped at that of the
    nearest annotated slices, because a mask that tapers off has not been truncated.
    """
    annotated = np.flatnonzero(mask_areas)
    caps = np.interp(np.arange(len(mask_areas)), annotated, mask_areas[annotated])
    skipped = np.minimum(predicted_areas, caps) * (mask_areas == 0)
    before, between, after = np.split(skipped, annotated[[0, -1]])
    sums = np.array([between.sum(), before.sum(), after.sum()])
    return np.asarray(sums / (mask_areas.sum() + sums))


class _Reference:
    """One class of a reference mask, as runs that are cheap to flip and shift."""

    def __init__(self, runs: VoxelRuns) -> None:
        self.runs = runs
        self.voxels = int(runs.lengths.sum())
        self._sizes = np.subtract(runs.shape[::-1], PADDING)
        self._first_voxels = np.array(np.unravel_index(runs.starts, runs.shape)[::-1])

    def flipped(self, axis: int) -> VoxelRuns:
        """The mask, mirrored about the middle of the scan."""
        first_voxels = self._first_voxels.copy()
        lengths = self.runs.lengths if axis == 0 else 1
        first_voxels[axis] = self._sizes[axis] - first_voxels[axis] - lengths
        runs = self._moved_to(first_voxels)
        return runs[np.argsort(runs.starts)]

    def shifted(self, voxels: Integers) -> VoxelRuns:
        return self._moved_to(self._first_voxels + voxels[:, None])

    def _moved_to(self, first_voxels: Integers) -> VoxelRuns:
        """The runs, moved to start at these voxels and cropped to the scan."""
        columns, rows, planes = first_voxels
        width, height, depth = self._sizes
        left, right = np.maximum(columns, 0), np.minimum(columns + self.runs.lengths, width)
        is_in = (left < right) & (rows >= 0) & (rows < height) & (planes >= 0) & (planes < depth)
        origins = (planes * self.runs.shape[1] + rows) * self.runs.shape[2]
        return VoxelRuns(origins + left, origins + right, self.runs.shape)[is_in]


class _Prediction:
    """One class of a prediction. A mask is compared only with the components that it touches.

    A weak model predicts false positives all over the scan, and those say nothing about the mask.
    """

    def __init__(self, runs: VoxelRuns) -> None:
        self.runs = runs
        self._components = runs.components()
        self._component_voxels = np.bincount(self._components, runs.lengths)

    @cached_property
    def largest(self) -> VoxelRuns:
        if not len(self._components):
            return self.runs
        return self.runs[self._components == self._component_voxels.argmax()]

    def touching(self, mask: VoxelRuns) -> VoxelRuns:
        """The components that overlap the mask."""
        overlapping, _, _ = self.runs.overlaps(mask)
        return self.runs[np.isin(self._components, self._components[overlapping])]

    def dice(self, mask: VoxelRuns, mask_voxels: int) -> float:
        """The Dice with a mask. `mask_voxels` includes any part that was moved out of the scan."""
        overlapping, _, shared = self.runs.overlaps(mask)
        touched_voxels = self._component_voxels[np.unique(self._components[overlapping])].sum()
        return float(2 * shared.sum() / max(mask_voxels + touched_voxels, 1))

    def best_shift(self, mask: _Reference) -> Integers:
        """The shift, in voxels, that best aligns the mask with the prediction.

        The search starts both from no shift and from the shift that aligns the centroids.
        """
        starts = [np.zeros(3, np.intp)]
        if len(self._components):
            starts.append(np.rint(_centroid(self.largest) - _centroid(mask.runs)).astype(np.intp))
        ends = [self._hill_climb(mask, start) for start in starts]
        return max(ends, key=lambda shift: self.dice(mask.shifted(shift), mask.voxels))

    def _hill_climb(self, mask: _Reference, shift: Integers) -> Integers:
        def shared_voxels(candidate: Integers) -> int:
            return int(self.runs.overlaps(mask.shifted(candidate))[2].sum())

        best = shared_voxels(shift)
        for step in STEPS_VOXELS:
            while True:
                candidates = shift + step * DIRECTIONS
                shared = list(map(shared_voxels, candidates))
                if max(shared) <= best:
                    break
                best, shift = max(shared), candidates[np.argmax(shared)]
        return shift


def _centroid(runs: VoxelRuns) -> Array:
    return np.array([np.average(np.arange(len(areas)), weights=areas) for areas in runs.areas()])
