"""A paired permutation test over patients, its confidence interval, and Holm's correction.

If two models are equally good, swapping their scores for any subset of the patients gives an
equally likely result. The test compares the observed difference with those of all such swaps. The
interval inverts the test: it contains every constant shift of the later model's scores that the
test does not reject, so the interval and the p-value always agree.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from segtrain.metrics.masks import Floats, Integers

ALPHA = 0.05
EXACT_PATIENTS = 16  # With more patients, 2**16 subsets are drawn at random.
ENOUGH_PATIENTS = 6  # With five, the smallest possible p is 2 / 2**5, which is above ALPHA.
SUBSETS_PER_BATCH = 4096
TIE_TOLERANCE = 1e-12


@dataclass(frozen=True)
class Difference:
    """The later model's mean score minus the first's. Values are None if either has no score."""

    mean: float | None
    interval: tuple[float, float] | None
    confidence: float | None  # the interval's level: 1 - ALPHA, or less with too few patients
    p: float | None  # two-sided, and not corrected
    patients: int
    exact: bool  # whether every subset was tried


def mean_score(scores: Floats) -> float | None:
    """Average (case, class) scores over cases and then over classes, skipping NaN."""
    mean = _mean(np.nansum(scores, axis=0), np.isfinite(scores).sum(axis=0))
    return float(mean) if np.isfinite(mean) else None


def paired_difference(
    first: Floats, later: Floats, patients: Sequence[int], max_difference: float = 1
) -> Difference:
    """Compare two models' (case, class) scores. `patients` has a number for each case.

    The interval is clipped to `max_difference` in each direction.
    """
    is_scored = np.isfinite([first, later]).any(axis=(0, 2))
    _, rows = np.unique(np.asarray(patients)[is_scored], return_inverse=True)
    count = len(set(rows))
    exact = count <= EXACT_PATIENTS
    before, after = mean_score(first), mean_score(later)
    if before is None or after is None:
        return Difference(None, None, None, None, count, exact)
    first_totals, later_totals = _totals(first[is_scored], rows), _totals(later[is_scored], rows)
    shifts = np.sort(_critical_shifts(first_totals, later_totals))
    subsets = len(shifts) + 1  # The empty subset swaps nothing, so it always ties.
    below = np.count_nonzero(shifts <= TIE_TOLERANCE)
    above = np.count_nonzero(shifts >= -TIE_TOLERANCE)
    tail = 1 + min(below, above)
    p = min(1.0, 2 * int(tail) / subsets)
    if not len(shifts) or count < 2:
        return Difference(after - before, None, None, p, count, exact)
    rank = max(1, int(ALPHA / 2 * subsets))
    low, high = shifts[[rank - 1, -rank]].clip(-max_difference, max_difference).round(12).tolist()
    confidence = min(1 - ALPHA, 1 - 2 / subsets)
    return Difference(after - before, (low, high), confidence, p, count, exact)


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Apply Holm's correction for multiple comparisons. A None does not count as a test."""
    corrected: list[float | None] = [None] * len(p_values)
    tests = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    highest = 0.0
    for rank, (p, index) in enumerate(tests):
        highest = max(highest, min(1.0, (len(tests) - rank) * p))
        corrected[index] = highest
    return corrected


def _totals(scores: Floats, rows: Integers) -> Floats:
    """The sum and the number of each patient's scores: (2, patient, class)."""
    totals = np.zeros((2, rows.max() + 1, scores.shape[1]))
    np.add.at(totals[0], rows, np.nan_to_num(scores))
    np.add.at(totals[1], rows, np.isfinite(scores))
    return totals


def _critical_shifts(first: Floats, later: Floats) -> Floats:
    """For each subset, the shift at which swapping it leaves the difference in means unchanged.

    The shift is subtracted from all the later model's scores. The arguments come from `_totals`.
    """
    # A third total counts the scores that came from the later model, since only those are shifted.
    first = np.stack([*first, np.zeros_like(first[1])])
    later = np.stack([*later, later[1]])

    def differences(swapped: Floats) -> Floats:
        """(2, subset): the difference in means, and how much a unit shift changes it."""
        moved = swapped @ (later - first)
        before = first.sum(axis=1, keepdims=True) + moved
        after = later.sum(axis=1, keepdims=True) - moved
        return _mean(after[::2], after[1]) - _mean(before[::2], before[1])

    observed, _ = differences(np.zeros((1, first.shape[1])))
    permuted, slope = np.hstack([differences(batch) for batch in _subsets(first.shape[1])])
    shifts = (observed - permuted) / (1 - slope)
    return np.asarray(shifts[np.isfinite(shifts)])


def _subsets(patients: int) -> Iterator[Floats]:
    """Yield the non-empty subsets in batches (subset, patient), with a 1 for each member."""
    random = np.random.default_rng(0)
    count = 2 ** min(patients, EXACT_PATIENTS)
    for start in range(1, count, SUBSETS_PER_BATCH):
        numbers = np.arange(start, min(start + SUBSETS_PER_BATCH, count))
        if patients <= EXACT_PATIENTS:
            members = (numbers[:, None] >> np.arange(patients) & 1).astype(bool)
        else:
            members = random.integers(2, size=(len(numbers), patients), dtype=bool)
        yield members[members.any(axis=1)].astype(float)


def _mean(sums: Floats, counts: Floats) -> Floats:
    """The mean of the class means along the last axis, skipping classes with no score."""
    classes = np.count_nonzero(counts, axis=-1)
    means = sums / np.maximum(counts, 1)
    return np.asarray(means.sum(axis=-1) / np.where(classes, classes, np.nan))
