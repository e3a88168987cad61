"""A paired permutation test over patients, its interval, and Holm's correction.

If two models are equally good, it is chance which of a patient's two sets of scores is whose. The
test swaps them, for every subset of the patients. The interval holds each shift of the later
model's scores that this test does not reject, so the two always agree.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

ALPHA = 0.05
EXACT_PATIENTS = 16  # With more, as many subsets are drawn at random as these have.
ENOUGH_PATIENTS = 6  # The least p of five is 2 / 2**5, which is above ALPHA.
BATCH = 4096
TIE = 1e-12

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Difference:
    """In the mean score, later minus first. It is undefined where either model has none."""

    mean: float | None
    interval: tuple[float, float] | None
    confidence: float | None  # of the interval: 1 - ALPHA, unless there are too few patients
    p: float | None  # two-sided, and not corrected
    patients: int
    exact: bool


def mean_score(scores: Floats) -> float | None:
    """Of (case, class) scores, as metrics.json has it: over cases, then classes, without NaN."""
    mean = _mean(np.nansum(scores, axis=0), np.isfinite(scores).sum(axis=0))
    return float(mean) if np.isfinite(mean) else None


def paired_difference(
    first: Floats, later: Floats, patients: Sequence[int], most: float = 1
) -> Difference:
    """Compare two models' (case, class) scores. `patients` has a number for each case.

    No difference can be larger than `most`.
    """
    is_scored = np.isfinite([first, later]).any(axis=(0, 2))
    _, rows = np.unique(np.asarray(patients)[is_scored], return_inverse=True)
    count = len(set(rows))
    exact = count <= EXACT_PATIENTS
    before, after = mean_score(first), mean_score(later)
    if before is None or after is None:
        return Difference(None, None, None, None, count, exact)
    shifts = np.sort(_tying_shifts(*(_totals(s[is_scored], rows) for s in (first, later))))
    subsets = len(shifts) + 1  # with the empty one, which ties at any shift
    tail = 1 + min(np.count_nonzero(shifts <= TIE), np.count_nonzero(shifts >= -TIE))
    p = min(1.0, 2 * int(tail) / subsets)
    if not len(shifts) or count < 2:
        return Difference(after - before, None, None, p, count, exact)
    rank = max(1, int(ALPHA / 2 * subsets))
    low, high = shifts[[rank - 1, -rank]].clip(-most, most).round(12).tolist()
    confidence = min(1 - ALPHA, 1 - 2 / subsets)
    return Difference(after - before, (low, high), confidence, p, count, exact)


def holm(ps: Sequence[float | None]) -> list[float | None]:
    """The p-values, corrected for their number. None is no test."""
    corrected: list[float | None] = [None] * len(ps)
    tests = sorted((p, index) for index, p in enumerate(ps) if p is not None)
    highest = 0.0
    for rank, (p, index) in enumerate(tests):
        corrected[index] = highest = max(highest, min(1.0, (len(tests) - rank) * p))
    return corrected


def _totals(scores: Floats, rows: NDArray[np.intp]) -> Floats:
    """The sum and the number of each patient's scores: (2, patient, class)."""
    totals = np.zeros((2, rows.max() + 1, scores.shape[1]))
    np.add.at(totals[0], rows, np.nan_to_num(scores))
    np.add.at(totals[1], rows, np.isfinite(scores))
    return totals


def _tying_shifts(first: Floats, later: Floats) -> Floats:
    """For each subset, what to take from the later scores for its swap to change nothing."""
    # A third total counts the scores that were the later model's, and so carry the shift.
    first, later = np.stack([*first, np.zeros_like(first[1])]), np.stack([*later, later[1]])

    def differences(swapped: Floats) -> Floats:
        """(2, subset): the difference in the mean, and how much of a shift shows in it."""
        moved = swapped @ (later - first)
        before = first.sum(axis=1, keepdims=True) + moved
        after = later.sum(axis=1, keepdims=True) - moved
        return _mean(after[::2], after[1]) - _mean(before[::2], before[1])

    observed, _ = differences(np.zeros((1, first.shape[1])))
    permuted, carried = np.hstack([differences(batch) for batch in _subsets(first.shape[1])])
    shifts = (observed - permuted) / (1 - carried)
    return np.asarray(shifts[np.isfinite(shifts)])


def _subsets(patients: int) -> Iterator[Floats]:
    """Batches of (subset, patient), with a 1 for each member. None is empty."""
    random, count = np.random.default_rng(0), 2 ** min(patients, EXACT_PATIENTS)
    for start in range(1, count, BATCH):
        numbers = np.arange(start, min(start + BATCH, count))
        if patients <= EXACT_PATIENTS:
            members = (numbers[:, None] >> np.arange(patients) & 1).astype(bool)
        else:
            members = random.integers(2, size=(len(numbers), patients), dtype=bool)
        yield members[members.any(axis=1)].astype(float)


def _mean(sums: Floats, counts: Floats) -> Floats:
    """Over the last axis, of the classes that have a score."""
    classes = np.count_nonzero(counts, axis=-1)
    means = sums / np.maximum(counts, 1)
    return np.asarray(means.sum(axis=-1) / np.where(classes, classes, np.nan))
