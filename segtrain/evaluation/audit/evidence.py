"""How well a mask fits a predicted one: as it is, flipped or shifted. Axes are LR, AP and SI.

What one case's masks and predictions show, in a few numbers a class. Axes are LR, AP and SI.

A run's held-out cases, each with its mask and what the model that never saw it predicts.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from segtrain.data.discovery.cases import Case
from segtrain.evaluation.scoring import Evaluation
from segtrain.geometry import AXES, Array, Orientation, Volume
from segtrain.inference.decoding import Callbacks
from segtrain.inference.probabilities import LEVELS
from segtrain.inference.resampling import ScanBox
from segtrain.inference.segmenter import Segmenter
from segtrain.labels import LabelMap, memory_order
from segtrain.metrics.masks import PADDING, ClassMasks, Integers, VoxelRuns
from segtrain.model.model_file import ModelFile
from segtrain.threads import map_ahead

STEPS_VOXELS = (4, 2, 1)
NEIGHBOURS = np.vstack([np.eye(3, dtype=np.intp), -np.eye(3, dtype=np.intp)])

SURE = 255  # the highest value in a map of sureness


class Mask:
    """One class of a reference, whose runs are quick to move."""

    def __init__(self, runs: VoxelRuns) -> None:
        self.runs, self.voxels = runs, int(runs.lengths.sum())
        self._sizes = np.subtract(runs.shape[::-1], PADDING)
        self._firsts = np.array(np.unravel_index(runs.starts, runs.shape)[::-1])

    def flipped(self, axis: int) -> VoxelRuns:
        """About the middle of the scan."""
        firsts = self._firsts.copy()
        firsts[axis] = self._sizes[axis] - firsts[axis] - (self.runs.lengths if axis == 0 else 1)
        runs = self._placed(firsts)
        return runs[np.argsort(runs.starts)]

    def shifted(self, voxels: Integers) -> VoxelRuns:
        return self._placed(self._firsts + voxels[:, None])

    def _placed(self, firsts: Integers) -> VoxelRuns:
        """The runs with these first voxels, less what lies outside the scan."""
        (columns, rows, planes), (width, height, depth) = firsts, self._sizes
        left, right = np.maximum(columns, 0), np.minimum(columns + self.runs.lengths, width)
        is_in = (left < right) & (rows >= 0) & (rows < height) & (planes >= 0) & (planes < depth)
        origins = (planes * self.runs.shape[1] + rows) * self.runs.shape[2]
        return VoxelRuns(origins + left, origins + right, self.runs.shape)[is_in]


class Predicted:
    """One class of a prediction. Only the pieces that a mask touches count against that mask.

    A weak model strews pieces over the scan, and they say nothing of an outline elsewhere.
    """

    def __init__(self, runs: VoxelRuns) -> None:
        self.runs, self._pieces = runs, runs.pieces()
        self._piece_voxels = np.bincount(self._pieces, runs.lengths)

    @cached_property
    def largest(self) -> VoxelRuns:
        if not len(self._pieces):
            return self.runs
        return self.runs[self._pieces == self._piece_voxels.argmax()]

    def touching(self, mask: VoxelRuns) -> VoxelRuns:
        ours, _, _ = self.runs.overlaps(mask)
        return self.runs[np.isin(self._pieces, self._pieces[ours])]

    def shared_voxels(self, mask: VoxelRuns) -> int:
        return int(self.runs.overlaps(mask)[2].sum())

    def dice(self, mask: VoxelRuns, voxels: int) -> float:
        """`voxels` is the mask's size, with any part that was moved out of the scan."""
        ours, _, shared = self.runs.overlaps(mask)
        touched = self._piece_voxels[np.unique(self._pieces[ours])].sum()
        return float(2 * shared.sum() / max(voxels + touched, 1))

    def best_shift(self, mask: Mask) -> Integers:
        """What moves the mask onto the prediction, sought from where it is and from the centre."""
        starts = [np.zeros(3, np.intp)]
        if len(self._pieces):
            starts.append(np.rint(_centre(self.largest) - _centre(mask.runs)).astype(np.intp))
        ends = [self._climb(mask, start) for start in starts]
        return max(ends, key=lambda shift: self.dice(mask.shifted(shift), mask.voxels))

    def _climb(self, mask: Mask, shift: Integers) -> Integers:
        best = self.shared_voxels(mask.shifted(shift))
        for step in STEPS_VOXELS:
            while True:
                tried = shift + step * NEIGHBOURS
                shared = [self.shared_voxels(mask.shifted(each)) for each in tried]
                if max(shared) <= best:
                    break
                best, shift = max(shared), tried[np.argmax(shared)]
        return shift


def _centre(runs: VoxelRuns) -> Array:
    return np.array([np.average(np.arange(len(areas)), weights=areas) for areas in runs.areas()])


@dataclass(frozen=True)
class Shift:
    mm: Array  # how far the mask lies from the prediction, in RAS
    dice: float  # once it is moved back


@dataclass(frozen=True)
class Swap:
    other: int
    dice: float  # with the other class's prediction


@dataclass(frozen=True)
class Fit:
    """A mask against the predicted pieces that it touches."""

    dice: float
    touched_ml: float
    flipped_dice: Array  # (axis)
    shift: Shift
    swap: Swap | None
    # Shares of the class that are predicted in slices which the mask leaves out.
    gaps: Array  # (axis)
    cut_ends: Array  # (axis, end)


@dataclass(frozen=True)
class Evidence:
    mask_ml: float
    predicted_ml: float
    largest_ml: float  # of the predicted pieces
    # The model's mean sureness, from 0 to 1: where it has the class, and where the two differ.
    sure_of_class: float
    sure_of_dispute: float
    fit: Fit | None  # None for an empty mask


def gather(truth: LabelMap, predicted: LabelMap, sureness: Array) -> dict[int, Evidence]:
    """For each class that was drawn. Ignored voxels count for nothing."""
    grid, numbers = truth.grid, range(truth.members.shape[1])
    drawn, guessed = ClassMasks(truth), ClassMasks(predicted, truth)
    masks = {n: Mask(VoxelRuns.of(drawn[n], grid)) for n in numbers if n not in truth.unknown}
    guesses = {n: Predicted(VoxelRuns.of(guessed[n], grid)) for n in numbers}
    voxels, sure = _by_pair_of_codes(truth, predicted, sureness)
    fits = _fits(masks, guesses, truth.members.T @ voxels @ predicted.members, truth)

    def mean_sureness(pairs: Array) -> float:
        return float((sure * pairs).sum() / max((voxels * pairs).sum(), 1))

    return {
        n: Evidence(
            mask_ml=mask.voxels * grid.voxel_ml,
            predicted_ml=float(guesses[n].runs.lengths.sum() * grid.voxel_ml),
            largest_ml=float(guesses[n].largest.lengths.sum() * grid.voxel_ml),
            sure_of_class=mean_sureness(predicted.members[:, n]),
            sure_of_dispute=mean_sureness(truth.members[:, [n]] != predicted.members[:, n]),
            fit=fits.get(n),
        )
        for n, mask in masks.items()
    }


def _by_pair_of_codes(truth: LabelMap, predicted: LabelMap, sureness: Array) -> Array:
    """The voxels, and their summed sureness, by the two codes. Agreed background is left out."""
    shape, order = (len(truth.members), len(predicted.members)), memory_order(truth.codes)
    sums = np.zeros((2, shape[0] * shape[1]))
    arrays = (array.transpose(order) for array in (truth.codes, predicted.codes, sureness))
    for true, guessed, sure in zip(*arrays, strict=True):
        where = np.logical_or(true, guessed) & (true != truth.ignored)
        pairs = np.ravel_multi_index((true[where], guessed[where]), shape)
        sums[0] += np.bincount(pairs, minlength=sums.shape[1])
        sums[1] += np.bincount(pairs, sure[where] / SURE, sums.shape[1])
    return sums.reshape(2, *shape)


def _fits(
    masks: Mapping[int, Mask], guesses: Mapping[int, Predicted], shared: Array, truth: LabelMap
) -> dict[int, Fit]:
    """`shared` has the voxels that each class's mask has in each class's prediction."""
    masks = {n: mask for n, mask in masks.items() if mask.voxels}
    grid = Orientation.towards(truth.grid, AXES).apply_to_grid(truth.grid)
    predicted_voxels = np.array([guess.runs.lengths.sum() for guess in guesses.values()])

    def swap(n: int) -> Swap | None:
        likeness = shared[n] / (masks[n].voxels + predicted_voxels)
        likeness[n] = 0
        if not likeness[other := int(likeness.argmax())]:
            return None
        return Swap(other, guesses[other].dice(masks[n].runs, masks[n].voxels))

    def fit(n: int) -> Fit:
        mask, guess = masks[n], guesses[n]
        touched, back = guess.touching(mask.runs), guess.best_shift(mask)
        left_out = np.array(list(map(_left_out, mask.runs.areas(), touched.areas())))
        return Fit(
            dice=guess.dice(mask.runs, mask.voxels),
            touched_ml=float(touched.lengths.sum() * grid.voxel_ml),
            flipped_dice=np.array([guess.dice(mask.flipped(a), mask.voxels) for a in range(3)]),
            shift=Shift(-back * grid.spacing_mm, guess.dice(mask.shifted(back), mask.voxels)),
            swap=swap(n),
            gaps=left_out[:, 0],
            cut_ends=left_out[:, 1:],
        )

    return {n: fit(n) for n in masks}


def _left_out(drawn: Integers, predicted: Integers) -> Array:
    """Given the areas by slice: the shares in gaps, before the first slice and after the last.

    A slice counts for no more than the nearest drawn ones, since a mask that tapers was not cut.
    """
    filled = np.flatnonzero(drawn)
    lost = np.minimum(predicted, np.interp(np.arange(len(drawn)), filled, drawn[filled]))
    before, between, after = np.split(lost * (drawn == 0), filled[[0, -1]])
    sums = np.array([between.sum(), before.sum(), after.sum()])
    return np.asarray(sums / (drawn.sum() + sums))


@dataclass(frozen=True, eq=False)
class Examined:
    case: Case
    image: Volume
    truth: LabelMap
    predicted: LabelMap  # with every component
    sureness: Array  # up to SURE: how far the least certain class's probability is from a half


def examine(
    evaluation: Evaluation, cases: Sequence[Case], load: Callable[[ModelFile], Segmenter]
) -> Iterator[Examined]:
    """Fold by fold, so that one model is loaded at a time."""
    by_model = defaultdict(list)
    for case in cases:
        by_model[evaluation.models[case.id][0].path].append(case)
    for own in by_model.values():
        segmenter = load(evaluation.models[own[0].id][0])
        for case, scan, truth in map_ahead(evaluation.reader.load, own, 1):
            yield Examined(case, scan.volume, truth, *_predict(segmenter, scan.volume))


def _predict(segmenter: Segmenter, image: Volume) -> tuple[LabelMap, Array]:
    sureness = np.full_like(image.array[0], SURE, np.uint8)

    def on_probabilities(place: ScanBox, levels: Array) -> None:
        nearest = np.minimum(levels, LEVELS - levels).max(axis=0)
        place.view(sureness)[...] = (SURE * (1 - nearest * np.float32(2 / LEVELS))).round()

    return segmenter.segment(image, Callbacks(on_probabilities)), sureness
