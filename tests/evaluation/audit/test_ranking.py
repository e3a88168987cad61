from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy import ndimage

from segtrain.evaluation.audit.evidence import MAX_CONFIDENCE, gather
from segtrain.evaluation.audit.ranking import expected_ml, rank, z_scores
from segtrain.geometry import Grid
from tests.metrics.builders import label_map

NAMES = ("liver", "kidney")
SHAPE, SPACING_MM = (40, 36, 32), (1, 1, 2)


def organs(seed, jitter=0):
    """Two ellipsoids off the scan's middle. With `jitter`, as a model might predict them."""
    random, error = np.random.default_rng(seed), np.random.default_rng([seed, 1])
    codes, at = np.zeros(SHAPE, np.uint8), np.moveaxis(np.indices(SHAPE), 0, 3)
    for code, centre in enumerate([(11, 12, 11), (28, 22, 19)], start=1):
        centre = centre + random.uniform(-1, 1, 3) + jitter * error.uniform(-1, 1, 3)
        radii = random.uniform(5, 7, 3) + jitter * error.uniform(-1, 1, 3)
        codes[(((at - centre) / radii) ** 2).sum(3) < 1] = code
    return codes


def evidence(truth, predicted, confidence=MAX_CONFIDENCE, **changes):
    truth, predicted = (label_map(codes, 2, SPACING_MM) for codes in (truth, predicted))
    return gather(replace(truth, **changes), predicted, np.full(SHAPE, confidence, np.uint8))


@cache
def correct_cases():
    return {f"c{seed}": evidence(organs(seed), organs(seed, 0.4)) for seed in range(1, 20)}


def verdicts_with(own):
    return rank({**correct_cases(), "odd": own}, NAMES)


def with_liver(codes, mask):
    return np.where(mask, 1, codes * (codes != 1))


def blanked(codes, where):
    mask = codes == 1
    mask[where] = False
    return with_liver(codes, mask)


FAULTS = {
    "swapped with": lambda codes: np.array([0, 2, 1])[codes],
    "flipped along LR": lambda codes: codes[::-1],
    "flipped along SI": lambda codes: codes[:, :, ::-1],
    "shifted by 4 mm, towards the left": lambda codes: np.roll(codes, -4, 0),
    "shifted by 6 mm, towards the top": lambda c: with_liver(c, np.roll(c == 1, 3, 2)),
    "missing": lambda codes: blanked(codes, ...),
    "too large": lambda c: with_liver(c, ndimage.binary_dilation(c == 1, iterations=2)),
    "too small": lambda c: with_liver(c, ndimage.binary_erosion(c == 1, iterations=2)),
    "slices left out": lambda codes: blanked(codes, np.s_[..., ::2]),
    "slices left out: it ends early at the top": lambda codes: blanked(codes, np.s_[..., 13:]),
}


def test_correct_masks_are_not_suspects():
    verdicts = rank(correct_cases(), NAMES)
    assert len(verdicts) == 2 * 19
    assert {verdict.reason for verdict in verdicts} == {"nothing unusual"}


@pytest.mark.parametrize("words", FAULTS)
def test_a_fault_comes_first_and_is_named(words):
    verdicts = verdicts_with(evidence(FAULTS[words](organs(0)), organs(0)))
    assert verdicts[0].reason.startswith(words)
    assert {verdict.case for verdict in verdicts if verdict.is_suspect} == {"odd"}


def test_a_reason_does_not_depend_on_how_the_file_is_stored():
    affine = np.diag([*SPACING_MM, 1.0])[:, [2, 0, 1, 3]] * [1, -1, 1, 1]
    grid = Grid((32, 40, 36), affine)
    truth, predicted = (
        label_map(codes[::-1].transpose(2, 0, 1), 2, grid=grid)
        for codes in (np.roll(organs(0), -4, 0), organs(0))
    )
    own = gather(truth, predicted, np.full(grid.shape, MAX_CONFIDENCE, np.uint8))
    assert verdicts_with(own)[0].reason.startswith("shifted by 4 mm, towards the left")


def test_an_uncertain_model_gives_lower_scores():
    shifted = np.roll(organs(0), 4, 0)
    sure, unsure = (
        verdicts_with(evidence(shifted, organs(0), s))
        for s in (MAX_CONFIDENCE, MAX_CONFIDENCE // 5)
    )
    own = [next(v.score for v in verdicts if v.case == "odd") for verdicts in (sure, unsure)]
    assert own[1] == pytest.approx(own[0] / 5)


def test_with_a_weak_model_a_small_shift_is_not_suspect():
    def is_suspect(thinned):
        """The model predicts each organ in its place, but less of it."""
        cases = {f"c{n}": evidence(organs(n), thinned(organs(n))) for n in range(1, 20)}
        cases["odd"] = evidence(np.roll(organs(0), 2, 0), thinned(organs(0)))
        return any(verdict.is_suspect for verdict in rank(cases, NAMES))

    assert is_suspect(lambda codes: codes)
    assert not is_suspect(lambda codes: codes * ndimage.binary_erosion(codes))


def test_distant_false_positives_do_not_count_against_a_mask():
    predicted = organs(0, 0.4)
    predicted[:, 30:, 26:] = 1
    assert not any(verdict.is_suspect for verdict in verdicts_with(evidence(organs(0), predicted)))


def test_an_unannotated_class_is_not_judged():
    own = evidence(blanked(organs(0), ...), organs(0), unknown=frozenset({0}))
    verdicts = verdicts_with(own)
    assert [v.class_index for v in verdicts if v.case == "odd"] == [1]
    assert not any(verdict.is_suspect for verdict in verdicts)


def test_an_empty_mask_is_not_suspect_if_many_are_empty():
    empty = {f"e{n}": evidence(blanked(organs(n), ...), organs(n)) for n in range(12)}
    assert not any(verdict.is_suspect for verdict in rank(correct_cases() | empty, NAMES))


def test_a_class_that_is_never_annotated_or_predicted_scores_nothing():
    nothing = np.zeros(SHAPE, np.uint8)
    assert [v.score for v in rank({"c": evidence(nothing, nothing)}, NAMES)] == [0, 0]


def test_one_outlier_among_few_does_not_set_the_standard_deviation():
    assert z_scores([0.0, 0.1, 0.2, 10.1, 0.1], 0.05) == pytest.approx([-1, 0, 1, 100, 0])


def test_the_expected_volume_follows_the_prediction_only_if_they_correlate():
    mask_ml = np.array([10.0, 20, 40, 80, 160])
    assert expected_ml(mask_ml, 0.9 * mask_ml) == pytest.approx(mask_ml)
    assert expected_ml(mask_ml, mask_ml[::-1]) == pytest.approx([40] * 5)
