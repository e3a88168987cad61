import numpy as np
import pytest
from scipy import stats

from segtrain.metrics.permutation import holm, paired_difference


def simulated(random, patients, classes=2, gain=0.0):
    """Two models' scores, with 1 to 5 scans a patient. Each patient suits one of them better."""
    owners = np.repeat(np.arange(patients), random.integers(1, 6, patients))
    usual = random.uniform(0.5, 0.8, (patients, classes))[owners]
    leaning = random.normal(0, 0.03, (2, patients, 1))[:, owners]
    first, later = usual + leaning + random.normal(0, 0.01, (2, len(owners), classes))
    return first, later + gain, owners


def scipys_p(first, later, owners, resamples=np.inf):
    """SciPy swaps each patient's 0 and 1, which say whose scores go to which model."""

    def difference(is_swapped, _, axis):
        swapped = is_swapped[..., owners, None] == 1
        before, after = np.where(swapped, later, first), np.where(swapped, first, later)
        return (np.nanmean(after, axis=-2) - np.nanmean(before, axis=-2)).mean(axis=-1)

    sides = np.zeros(owners.max() + 1), np.ones(owners.max() + 1)
    options = {"permutation_type": "samples", "n_resamples": resamples, "vectorized": True}
    return stats.permutation_test(sides, difference, random_state=0, **options).pvalue


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("undefined", [0, 0.15])
def test_p_equals_scipys(seed, undefined):
    random = np.random.default_rng(seed)
    first, later, owners = simulated(random, 4 + seed, gain=0.02)
    first, later = first.round(2), later.round(2)  # for ties
    for scores in (first, later):
        scores[random.random(scores.shape) < undefined] = np.nan
    found = paired_difference(first, later, owners)
    assert found.p == pytest.approx(scipys_p(first, later, owners), abs=1e-12)
    assert found.mean == pytest.approx((np.nanmean(later, 0) - np.nanmean(first, 0)).mean())
    assert (found.patients, found.exact) == (4 + seed, True)


def test_with_many_patients_p_equals_scipys_within_sampling_error():
    first, later, owners = simulated(np.random.default_rng(0), 20, classes=1, gain=0.01)
    found = paired_difference(first, later, owners)
    assert not found.exact
    assert 0.01 < found.p < 0.5
    assert found.p == pytest.approx(scipys_p(first, later, owners, 9999), abs=0.02)


def test_equal_models_are_called_different_one_time_in_twenty():
    random = np.random.default_rng(0)
    pairs = [simulated(random, 10) for _ in range(1000)]
    assert 0.03 <= np.mean([paired_difference(*pair).p <= 0.05 for pair in pairs]) <= 0.07
    by_scan = [stats.ttest_rel(a.mean(axis=1), b.mean(axis=1)).pvalue for a, b, _ in pairs[:100]]
    assert np.mean(np.less(by_scan, 0.05)) > 0.15  # These scores do mislead a test over scans.


def test_the_interval_ends_where_scipys_test_begins_to_reject():
    first, later, owners = simulated(np.random.default_rng(1), 9)
    first[0, 0] = later[3, 1] = np.nan
    low, high = paired_difference(first, later, owners).interval
    shifts = (low - 1e-6, low + 1e-6, high - 1e-6, high + 1e-6)
    rejected = [scipys_p(first, later - shift, owners) <= 0.05 for shift in shifts]
    assert rejected == [True, False, False, True]


def test_few_patients_give_a_lower_confidence_level():
    first, later = np.full((3, 1), 0.5), np.array([[0.6], [0.7], [0.9]])
    three = paired_difference(first, later, [0, 1, 2])
    assert (three.p, three.interval, three.confidence) == (2 / 8, (0.1, 0.4), 0.75)
    one = paired_difference(first, later, [0, 0, 0])
    assert (one.p, one.interval) == (1, None)
    assert paired_difference(first * np.nan, later, [0, 1, 2]).p is None


def test_holm_as_worked_out_on_paper():
    corrected = holm([0.04, None, 0.01, 0.03, 0.6])
    assert corrected == pytest.approx([0.09, None, 0.04, 0.09, 0.6])
