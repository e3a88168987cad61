"""Keeping only a class's largest connected component, and choosing the classes to do that for.

docs/reference/metrics.md states the rule for choosing.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from segtrain.geometry import Array, Grid, Orientation
from segtrain.labels import LabelMap, code_boxes, count_codes, enclosing, look_up
from segtrain.metrics.masks import ClassMasks, VoxelRuns
from segtrain.metrics.scores import CaseScore
from segtrain.plan import Plan, Postprocess

MIN_DICE_CHANGE = 1e-4  # A smaller change in mean Dice counts as no change.
MAX_DICE_LOSS = 0.01  # No single case may lose more than this.
SIGNIFICANCE = 0.05  # The sign test needs at least five patients to reach this.
# A class is not filtered if its reference masks average at least this many components.
MAX_MEAN_COMPONENTS = 1.1
# Nor is it if a reference mask has two components of at least this volume, a 10 mm sphere's.
MIN_LESION_ML = math.pi / 6


def keep_largest(labels: LabelMap, classes: Collection[int]) -> LabelMap:
    """Remove each of `classes` from the voxels outside its largest 26-connected component.

    Those voxels also lose the classes that are nested inside it, and keep any others.
    """
    if not classes:
        return labels
    # Voxels only lose classes, so the input's bounding boxes stay valid throughout.
    boxes = code_boxes(labels)
    members, codes = labels.members, labels.codes.copy(order="K")
    # Outer classes go first. Otherwise an inner class might keep only a component that is then
    # removed with the outer class around it.
    for index in sorted(classes, key=lambda c: (-_nested_in(labels.members, c).sum(), c)):
        class_boxes = [box for code, box in boxes.items() if labels.members[code, index]]
        if not class_boxes:
            continue
        box = enclosing(class_boxes)
        removed = _outside_largest(look_up(members[:, index], codes[box]), labels.grid)
        old_codes = codes[box][removed]
        members, new_code = _remove_classes(members, old_codes, _nested_in(labels.members, index))
        codes = codes.astype(np.promote_types(codes.dtype, new_code.dtype), copy=False)
        codes[box][removed] = new_code[old_codes]
    return replace(labels, codes=codes, members=members)


def _nested_in(members: NDArray[np.bool_], outer: int) -> NDArray[np.bool_]:
    """Mark the classes that never occur without `outer`, including `outer` itself."""
    return np.asarray(~members[~members[:, outer]].any(axis=0))


def _outside_largest(mask: NDArray[np.bool_], grid: Grid) -> NDArray[np.bool_]:
    """Return the voxels of the mask that are outside its largest connected component."""
    from scipy import ndimage

    # Components are numbered in scan order. Using anatomical order breaks a tie between equally
    # large components in the same way for any orientation of the file.
    orientation = Orientation.towards(grid, ("SI", "AP", "LR"))
    components, count = ndimage.label(orientation.apply(mask), np.ones((3, 3, 3)))
    if count < 2:
        return np.zeros_like(mask)
    largest = 1 + count_codes(components, count + 1)[1:].argmax()
    return np.asarray(mask & orientation.undo(components != largest))


def _remove_classes(
    members: NDArray[np.bool_], codes: Array, removed: NDArray[np.bool_]
) -> tuple[NDArray[np.bool_], Array]:
    """Return `members` with any new combinations added, and a table from old codes to new."""
    new_code = np.zeros(len(members), np.intp)
    for code in np.unique(codes):
        remaining = members[code] & ~removed
        if not (members == remaining).all(axis=1).any():
            members = np.vstack([members, remaining])
        new_code[code] = (members == remaining).all(axis=1).argmax()
    return members, new_code.astype(np.min_scalar_type(len(members) - 1))


def classes_to_filter(
    postprocess: Postprocess, class_count: int, plans: Sequence[Plan]
) -> tuple[int, ...]:
    """Return the classes to pass to `keep_largest`. With `auto`, all models must choose a class."""
    classes = range(class_count)
    if postprocess == "auto" and plans:
        return tuple(n for n in classes if all(n in plan.largest_component_only for plan in plans))
    return tuple(classes) if postprocess == "largest" else ()


def classes_that_gain(
    scores: Sequence[CaseScore], filtered: Sequence[Sequence[float | None]]
) -> tuple[int, ...]:
    """Return the classes whose Dice is significantly improved by keeping the largest component.

    `filtered` is the Dice after that filter, by case and class.
    """
    improved = []
    for number, dices in enumerate(zip(*filtered, strict=True)):
        changes_by_patient = defaultdict(list)
        for case, after in zip(scores, dices, strict=True):
            before = case.classes[number].dice
            if before is not None and after is not None:
                changes_by_patient[case.unit].append(after - before)
        if changes_by_patient and _is_significant_gain(changes_by_patient.values()):
            improved.append(number)
    return tuple(improved)


def _is_significant_gain(changes_by_patient: Collection[Sequence[float]]) -> bool:
    """Return whether mean Dice rises, no case is harmed, and a sign test over patients agrees."""
    changes = [change for patient in changes_by_patient for change in patient]
    means = [fmean(patient) for patient in changes_by_patient]
    gains = sum(mean > MIN_DICE_CHANGE for mean in means)
    losses = sum(mean < -MIN_DICE_CHANGE for mean in means)
    if not (gains and fmean(changes) > MIN_DICE_CHANGE and min(changes) >= -MAX_DICE_LOSS):
        return False
    from scipy.stats import binomtest  # It is slow to import.

    return bool(binomtest(gains, gains + losses, alternative="greater").pvalue <= SIGNIFICANCE)


def single_component_classes(
    classes: Collection[int], references: Iterable[LabelMap]
) -> tuple[int, ...]:
    """Return those of `classes` whose reference masks the filter would leave almost unchanged.

    It stops reading `references` once every class has been ruled out.
    """
    component_counts: dict[int, list[int]] = {number: [] for number in classes}
    for reference in references:
        masks = ClassMasks(reference)
        for number in list(component_counts):
            mask = masks[number]
            if not mask:
                continue
            runs = VoxelRuns.of(mask, reference.grid)
            sizes = np.bincount(runs.components(), runs.lengths)
            component_counts[number].append(len(sizes))
            lost_dice = 1 - 2 * sizes.max() / (sizes.max() + sizes.sum())
            lesions = np.sum(sizes * reference.grid.voxel_ml >= MIN_LESION_ML)
            if lost_dice > MAX_DICE_LOSS or lesions > 1:
                del component_counts[number]
        if not component_counts:
            break
    return tuple(
        number
        for number, counts in component_counts.items()
        if counts and fmean(counts) < MAX_MEAN_COMPONENTS
    )
