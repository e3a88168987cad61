import math
import shutil
from dataclasses import fields, replace

import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from segtrain.geometry import Grid, Orientation
from segtrain.labels import LabelMap
from segtrain.metrics.scores import SCORES, ClassScore, dice_scores, score_classes
from tests.metrics.builders import case_score, grid_of, label_map, voxels

SHAPE = (4, 6, 4)
SPACING_MM = (1, 2, 3)  # a box of 4 x 12 x 12 mm, and 6 microlitres a voxel
DIAGONAL_MM = math.sqrt(4**2 + 12**2 + 12**2)
# The order of the values that `on_paper` takes.
ON_PAPER = ("outcome", "dice", "iou", "precision", "recall", "hd95_mm", "surface_dice")
ON_PAPER += ("truth_ml", "predicted_ml", "volume_error_ml")


def monai_scores(predicted, truth, spacing_mm):
    import torch
    from monai import metrics as theirs

    pair = [torch.from_numpy(np.ascontiguousarray(mask))[None, None] for mask in (predicted, truth)]
    options = {"include_background": True, "spacing": [float(step) for step in spacing_mm]}
    confusion = theirs.get_confusion_matrix(*(mask.float() for mask in pair))
    scores = {
        "dice": theirs.compute_dice(*pair),
        "iou": theirs.compute_iou(*(mask.float() for mask in pair)),
        "precision": theirs.compute_confusion_matrix_metric("precision", confusion),
        "recall": theirs.compute_confusion_matrix_metric("recall", confusion),
        "hd95_mm": theirs.compute_hausdorff_distance(*pair, percentile=95, **options),
        "surface_dice": theirs.compute_surface_dice(*pair, [2.0], **options),
    }
    return {name: score.item() for name, score in scores.items()}


def assert_equals_monai(predicted, truth):
    scores = score_classes(predicted, truth)
    assert dice_scores(predicted, truth) == tuple(score.dice for score in scores)
    for index, score in enumerate(scores):
        expected = monai_scores(predicted.mask(index), truth.mask(index), truth.grid.spacing_mm)
        assert {name: getattr(score, name) for name in expected} == pytest.approx(
            expected, abs=1e-4
        )


def blobs(seed, shape=(14, 17, 11), codes=3):
    noise = np.random.default_rng(seed).normal(size=(codes, *shape))
    return ndimage.gaussian_filter(noise, (0, 1.5, 1.5, 1.5)).argmax(axis=0).astype(np.uint8)


def read_mask(path, class_count):
    image = nibabel.load(path)
    grid = Grid(image.shape, image.affine)
    return label_map(np.asarray(image.dataobj), class_count, grid=grid)


def perturbed(labels):
    codes = ndimage.grey_dilation(np.roll(labels.codes, (2, -1, 1), (0, 1, 2)), (1, 3, 1))
    codes[:2, :2, :2] = 1
    return replace(labels, codes=codes)


def numbers(score):
    return {name: getattr(score, name) for name in ("outcome", *SCORES)}


def score_one(predicted, truth, tolerance_mm=2):
    maps = (label_map(voxels(SHAPE, *at), spacing_mm=SPACING_MM) for at in (predicted, truth))
    [score] = score_classes(*maps, tolerance_mm)
    return {name: getattr(score, name) for name in ON_PAPER}


def on_paper(*values):
    return pytest.approx(dict(zip(ON_PAPER, values, strict=True)))


def test_every_number_of_a_class_score_has_a_row_in_the_table():
    assert {field.name for field in fields(ClassScore)} == {"outcome", "lesions", *SCORES}


@pytest.mark.filterwarnings("ignore::FutureWarning:monai")
class TestAgainstMonai:
    def test_real_hippocampus_masks(self, shared_data):
        for path in sorted((shared_data / "hippocampus" / "labelsTr").glob("h*.nii*"))[:5]:
            truth = read_mask(path, 2)
            assert_equals_monai(perturbed(truth), truth)

    @pytest.mark.parametrize("modality", ["CT", "PET"])
    def test_real_anisotropic_masks(self, shared_data, tmp_path, modality):
        for archive in sorted((shared_data / "sarcoma").glob("STS_*"))[:2]:
            shutil.unpack_archive(archive, tmp_path)
        paths = list(tmp_path.glob(f"*/{modality}_mask.nii.gz"))
        assert len(paths) == 2
        for path in paths:
            truth = read_mask(path, 1)
            assert np.ptp(truth.grid.spacing_mm) > 0.5
            assert_equals_monai(perturbed(truth), truth)

    @given(st.integers(0, 999), st.tuples(*[st.sampled_from([0.7, 1, 1.5, 5])] * 3))
    def test_built_masks_that_touch_the_border(self, seed, spacing_mm):
        assert_equals_monai(*(label_map(blobs(s), 2, spacing_mm) for s in (seed, seed + 1)))

    def test_overlapping_classes_with_different_tables(self):
        grid = grid_of((14, 17, 11), SPACING_MM)
        nested = np.array([[0, 0], [1, 0], [1, 1]], bool)
        other = np.array([[0, 0], [0, 1], [1, 1], [1, 0], [0, 1]], bool)
        predicted = LabelMap(blobs(0, codes=5).astype(np.uint16), grid, other)
        assert_equals_monai(predicted, LabelMap(blobs(1), grid, nested))


def test_a_class_in_neither_mask_is_absent():
    assert score_one([], []) == on_paper("absent", *[None] * 6, 0, 0, None)


def test_a_miss_takes_the_worst_of_every_score():
    expected = on_paper("missed", 0, 0, 0, 0, DIAGONAL_MM, 0, 0.006, 0, 0.006)
    assert score_one([], [(1, 1, 1)]) == expected


def test_a_spurious_class_takes_the_worst_and_has_no_recall():
    expected = on_paper("spurious", 0, 0, 0, None, DIAGONAL_MM, 0, 0, 0.006, 0.006)
    assert score_one([(1, 1, 1)], []) == expected


def test_the_same_voxel_is_perfect():
    expected = on_paper("found", 1, 1, 1, 1, 0, 1, 0.006, 0.006, 0)
    assert score_one([(0, 5, 3)], [(0, 5, 3)]) == expected


@pytest.mark.parametrize(
    ("voxel", "distance_mm", "surface_dice"),
    [((0, 1, 0), 2, 1), ((0, 0, 1), 3, 0), ((0, 2, 1), 5, 0)],
)
def test_two_voxels_apart(voxel, distance_mm, surface_dice):
    expected = on_paper("found", 0, 0, 0, 0, distance_mm, surface_dice, 0.006, 0.006, 0)
    assert score_one([voxel], [(0, 0, 0)]) == expected


@pytest.mark.parametrize(
    ("tolerance_mm", "expected"), [(0, 2 / 4), (2.9, 2 / 4), (3, 3 / 4), (6, 1)]
)
def test_the_tolerance_decides_what_is_near(tolerance_mm, expected):
    # The reference's voxel is hit, and the other two that are predicted lie 3 and 6 mm from it.
    predicted = [(0, 0, 0), (0, 0, 1), (0, 0, 2)]
    assert score_one(predicted, [(0, 0, 0)], tolerance_mm)["surface_dice"] == expected


def test_one_voxel_too_many():
    # The predicted voxels lie 0 and 6 mm away, and the 95th percentile of those is 5.7.
    expected = on_paper("found", 2 / 3, 1 / 2, 1 / 2, 1, 5.7, 2 / 3, 0.006, 0.012, 0.006)
    assert score_one([(0, 0, 0), (0, 0, 2)], [(0, 0, 0)]) == expected


def test_distances_on_a_sheared_grid_are_measured_in_patient_space():
    affine = np.eye(4)
    affine[1, 2] = 3
    maps = (label_map(voxels(SHAPE, at), grid=Grid(SHAPE, affine)) for at in [(0, 3, 0), (0, 0, 1)])
    assert score_classes(*maps)[0].hd95_mm == pytest.approx(1)


def test_what_is_predicted_on_ignored_voxels_changes_nothing():
    codes = blobs(0, codes=2)
    codes[:, :6] = 2
    members = np.array([[0, 0], [1, 0], [0, 0]], bool)
    truth = LabelMap(codes, grid_of(codes.shape), members, ignored=2)
    predicted = label_map(np.where(codes == 2, blobs(1), codes), 2)
    first, second = score_classes(predicted, truth)
    assert (first.dice, first.hd95_mm, first.volume_error_ml) == (1, 0, 0)
    assert second.outcome == "absent"
    assert dice_scores(predicted, truth) == (1, None)


@given(st.permutations(range(3)), st.sets(st.integers(0, 2)))
def test_axis_order_strides_and_chunks_do_not_matter(order, flipped):
    predicted, truth = (label_map(blobs(seed), 2, SPACING_MM) for seed in (0, 1))
    expected = [pytest.approx(numbers(score)) for score in score_classes(predicted, truth)]
    turn = Orientation(tuple(order), tuple(flipped))
    grid = turn.apply_to_grid(truth.grid)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("segtrain.metrics.scores.CHUNK_VOXELS", 100)
        scores = score_classes(
            label_map(turn.apply(predicted.codes), 2, grid=grid),
            label_map(turn.apply(truth.codes).copy(order="F"), 2, grid=grid),
        )
    assert [numbers(score) for score in scores] == expected


def test_masks_on_different_grids_are_not_compared():
    with pytest.raises(ValueError, match="one grid"):
        dice_scores(label_map(voxels(SHAPE)), label_map(voxels(SHAPE), spacing_mm=SPACING_MM))


def test_a_case_mean_counts_misses_and_leaves_out_absent_classes():
    assert case_score("a", 0.8, 0, None).mean_dice == pytest.approx(0.4)
    assert case_score("a", None).mean_dice is None


@given(st.integers(0, 999), st.floats(0, 0.3), st.floats(-1, 1))
def test_estimating_distances_by_cell_changes_no_score(seed, noise, shear):
    shape = (50, 41, 19)
    affine = np.diag([0.8, 1.1, 2.5, 1])
    affine[1, 2] = shear
    codes = np.zeros(shape, np.uint8)
    codes[3:17, 5:22, 2:13] = blobs(seed, codes=2)
    scattered = np.roll(codes, 2, 0) | (np.random.default_rng(seed).random(shape) < noise)
    pair = [label_map(array, grid=Grid(shape, affine)) for array in (scattered, codes)]
    tolerance_mm = seed % 9
    exact = score_classes(*pair, tolerance_mm)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("segtrain.metrics.scores.MANY_VOXELS", 0)
        assert score_classes(*pair, tolerance_mm) == exact


@pytest.mark.parametrize("axis", range(3))
def test_a_single_slice_is_scored_by_the_distances_between_2d_outlines(axis):
    radius = np.hypot(*np.mgrid[-16:16, -16:16])
    discs = radius < 8, radius < 12
    one, other = (disc & ~ndimage.binary_erosion(disc) for disc in discs)
    distances = [ndimage.distance_transform_edt(~b)[a] for a, b in ((one, other), (other, one))]
    predicted, truth, empty = (
        label_map(np.expand_dims(disc, axis).astype(np.uint8), 1) for disc in (*discs, radius < 0)
    )
    [score] = score_classes(predicted, truth, tolerance_mm=3.7)
    assert score.hd95_mm == pytest.approx(max(np.percentile(own, 95) for own in distances))
    assert score.surface_dice == pytest.approx(np.mean(np.concatenate(distances) <= 3.7))
    assert score_classes(empty, truth)[0].hd95_mm == pytest.approx(math.hypot(32, 32))
