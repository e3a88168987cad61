"""What one case's masks and predictions show, in a few numbers a class. Axes are LR, AP and SI."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from segtrain.audit.matching import Mask, Predicted
from segtrain.evaluation.boxed_mask import ClassMasks
from segtrain.evaluation.voxel_runs import Integers, VoxelRuns
from segtrain.geometry import AXES, Array, Orientation
from segtrain.labels import LabelMap, memory_order

SURE = 255  # the highest value in a map of sureness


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
