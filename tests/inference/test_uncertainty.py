import numpy as np
import pytest
from scipy.special import expit, softmax
from scipy.stats import entropy

from tests.inference.builders import blobs, heard, segmenter, thresholding, volume

HU = blobs((9, 8, 11))
LINES = [((0, 0), (1, -0.5), (2, -2)), ((0, 0), (2, -0.5), (3, -4)), ((0, 0), (1, 0.5), (3, -2))]
SURE = 1000  # With such a slope, every probability is 0 or 1.


def logits_of(lines):
    return np.stack([slope * HU / 100 + intercept for slope, intercept in lines])


def above(threshold_hu, **options):
    """A model that confidently predicts one class wherever the scan is brighter than this."""
    lines = [(SURE, -SURE * threshold_hu / 100)]
    is_softmax = options.get("activation") != "sigmoid"
    return thresholding([(0, 0), *lines] if is_softmax else lines, values=(1,), **options)


def test_one_model_gives_its_entropy_and_one_minus_its_expected_dice():
    codes, _, voxels, score = heard(segmenter(thresholding()), volume(HU))
    probabilities = softmax(logits_of(LINES[0]), 0)
    assert voxels == pytest.approx(entropy(probabilities, base=3), abs=1e-3)
    dices = [
        2 * probabilities[n][codes == n].sum() / (probabilities[n].sum() + np.sum(codes == n))
        for n in (1, 2)
    ]
    assert score == pytest.approx(np.sqrt(np.prod(1.01 - np.array(dices))) - 0.01, abs=1e-3)


def test_with_sigmoid_the_least_certain_class_counts():
    lines = ((1, 0), (-1, 1))
    model = thresholding(lines, activation="sigmoid", arrangement="overlapping")
    present = expit(logits_of(lines))
    expected = entropy([present, 1 - present], base=2).max(0)
    assert heard(segmenter(model), volume(HU))[2] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    "options",
    [[{}] * 3, [{}, {}, {"slices": 3}], [{}, {"slice_axis": "AP"}, {"slice_axis": "LR"}]],
    ids=["folds", "other patches", "other axes"],
)
def test_several_models_give_the_variance_of_their_probabilities(options):
    # A group is represented by its mean logits, so its members here are identical.
    chosen = LINES if not any(options) else [LINES[0], LINES[bool(options[1])], LINES[2]]
    models = [thresholding(lines, **more) for lines, more in zip(chosen, options, strict=True)]
    codes, _, voxels, _ = heard(segmenter(*models), volume(HU))
    probabilities = [softmax(logits_of(lines), 0) for lines in chosen]
    assert voxels == pytest.approx(np.var(probabilities, axis=0, ddof=1).sum(0), abs=1e-3)
    assert np.array_equal(codes, segmenter(*models).segment(volume(HU)).codes)


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_two_confident_models_give_where_they_differ_and_one_minus_their_dice(activation):
    models = [above(threshold, activation=activation) for threshold in (40, 60)]
    codes, _, voxels, score = heard(segmenter(*models), volume(HU))
    differing = (HU > 40) != (HU > 60)
    assert voxels == pytest.approx(differing.astype(float), abs=1e-3)
    assert score == pytest.approx(differing.sum() / (2 * codes.sum()), abs=1e-4)


def test_equal_models_agree_however_uncertain_they_are():
    models = [thresholding(spacing_mm=(1.5,) * 3, mirror=("LR",)) for _ in range(2)]
    _, _, voxels, score = heard(segmenter(*models, tta=True), volume(HU))
    assert voxels.max() == 0
    assert score < 1e-6


def test_an_empty_mask_is_as_uncertain_as_its_likeliest_voxel():
    hu = np.full((4, 4, 4), -900, np.int16)
    hu[1, 2, 3] = -50
    model = thresholding(((0, 0), (1, -0.5)), values=(1,))
    assert heard(segmenter(model), volume(hu))[3] == pytest.approx(expit(-1), abs=1e-4)
