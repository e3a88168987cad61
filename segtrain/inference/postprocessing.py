"""Removing stray components from a mask.

Choosing the classes that keep only their largest component. docs/metrics.md states the rule.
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

# Smaller changes of Dice, for a patient and in any one case, are taken as noise.
GAIN_DICE = 1e-4
HARM_DICE = 0.01
SIGNIFICANCE = 0.05  # It takes five patients, if none loses.
SEVERAL_PIECES = 1.1  # on average, however small: the filter would lose them for good
LESION_ML = math.pi / 6  # A ball of 10 mm is no stray, however large the piece beside it.


def classes_to_filter(
    postprocess: Postprocess, classes: int, plans: Sequence[Plan]
) -> tuple[int, ...]:
    """Those that keep only their largest component. Left to the models, all must say so."""
    if postprocess == "auto" and plans:
        return tuple(n for n in range(classes) if all(n in p.largest_component_only for p in plans))
    return tuple(range(classes)) if postprocess == "largest" else ()


def keep_largest(labels: LabelMap, classes: Collection[int]) -> LabelMap:
    """Take each of `classes` away from the voxels outside its largest 26-connected component.

    Those voxels also lose the classes that are nested inside it, and keep any others.
    """
    if not classes:
        return labels
    boxes = code_boxes(labels)
    members, codes = labels.members, labels.codes.copy(order="K")
    # Voxels only ever lose classes, so the boxes of the input hold throughout. Outer classes go
    # first, or an inner class could keep only a part that is then removed with its surroundings.
    for index in sorted(classes, key=lambda c: (-_nested_in(labels.members, c).sum(), c)):
        own = [box for code, box in boxes.items() if labels.members[code, index]]
        if not own:
            continue
        box = enclosing(own)
        strays = _strays(look_up(members[:, index], codes[box]), labels.grid)
        old_codes = codes[box][strays]
        members, new_code = _without(members, old_codes, _nested_in(labels.members, index))
        codes = codes.astype(np.promote_types(codes.dtype, new_code.dtype), copy=False)
        codes[box][strays] = new_code[old_codes]
    return replace(labels, codes=codes, members=members)


def _nested_in(members: NDArray[np.bool_], outer: int) -> NDArray[np.bool_]:
    """The classes that no code has without `outer`, which is one of them."""
    return np.asarray(~members[~members[:, outer]].any(axis=0))


def _strays(mask: NDArray[np.bool_], grid: Grid) -> NDArray[np.bool_]:
    """The voxels outside the largest component."""
    from scipy import ndimage

    # Components are numbered as they are met. In anatomical order, the first of several equally
    # large ones is therefore the same whatever the file's order.
    orientation = Orientation.towards(grid, ("SI", "AP", "LR"))
    components, count = ndimage.label(orientation.apply(mask), np.ones((3, 3, 3)))
    if count < 2:
        return np.zeros_like(mask)
    largest = 1 + count_codes(components, count + 1)[1:].argmax()
    return np.asarray(mask & orientation.undo(components != largest))


def _without(
    members: NDArray[np.bool_], codes: Array, lost: NDArray[np.bool_]
) -> tuple[NDArray[np.bool_], Array]:
    """The table, grown as needed, and what each of `codes` becomes on losing some classes."""
    new_code = np.zeros(len(members), np.intp)
    for code in np.unique(codes):
        remaining = members[code] & ~lost
        if not (members == remaining).all(axis=1).any():
            members = np.vstack([members, remaining])
        new_code[code] = (members == remaining).all(axis=1).argmax()
    return members, new_code.astype(np.min_scalar_type(len(members) - 1))


def classes_that_gain(
    scores: Sequence[CaseScore], filtered: Sequence[Sequence[float | None]]
) -> tuple[int, ...]:
    """`filtered` is the Dice with only the largest components, as (case, class)."""
    gaining = []
    for number, dices in enumerate(zip(*filtered, strict=True)):
        changes = defaultdict(list)
        for case, after in zip(scores, dices, strict=True):
            if (before := case.classes[number].dice) is not None and after is not None:
                changes[case.unit].append(after - before)
        if changes and _is_evidence(list(changes.values())):
            gaining.append(number)
    return tuple(gaining)


def _is_evidence(changes_by_patient: Sequence[Sequence[float]]) -> bool:
    """Whether the mean rises, no case is harmed, and a sign test over the patients agrees."""
    changes = [change for own in changes_by_patient for change in own]
    means = np.array([fmean(own) for own in changes_by_patient])
    gains, losses = int(np.sum(means > GAIN_DICE)), int(np.sum(means < -GAIN_DICE))
    is_harmless = fmean(changes) > GAIN_DICE and min(changes) >= -HARM_DICE
    if not (is_harmless and gains):
        return False
    from scipy.stats import binomtest  # It is slow to load.

    return bool(binomtest(gains, gains + losses, alternative="greater").pvalue <= SIGNIFICANCE)


def single_component_classes(
    classes: Collection[int], references: Iterable[LabelMap]
) -> tuple[int, ...]:
    """Those of `classes` that come in one piece, and whose perfect mask the filter would not harm.

    The references are read only for as long as some class is left.
    """
    pieces: dict[int, list[int]] = {number: [] for number in classes}
    for reference in references:
        masks = ClassMasks(reference)
        for number in list(pieces):
            if mask := masks[number]:
                runs = VoxelRuns.of(mask, reference.grid)
                voxels = np.bincount(runs.pieces(), runs.lengths)
                pieces[number].append(len(voxels))
                lost_dice = 1 - 2 * voxels.max() / (voxels.max() + voxels.sum())
                lesions = np.sum(voxels * reference.grid.voxel_ml >= LESION_ML)
                if lost_dice > HARM_DICE or lesions > 1:
                    del pieces[number]
        if not pieces:
            break
    return tuple(n for n, counts in pieces.items() if counts and fmean(counts) < SEVERAL_PIECES)
