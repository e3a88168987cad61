import nibabel
import numpy as np
import pytest

from segtrain import Predictor, SegtrainError, predict
from tests.inference.builders import blobs, saved, thresholding, untrained
from tests.io.builders import AFFINE, save_nifti

HU = blobs((13, 11, 9))


def predictor_of(model, tmp_path, **options):
    return Predictor(saved(model, tmp_path / "model.safetensors"), device="cpu", **options)


def test_it_gives_the_mask_that_predict_writes(tmp_path):
    model = untrained(channels=("a", "b"), spacing_mm=(2, 1, 1), mirror=("AP",))
    predictor = predictor_of(model, tmp_path, tta=True, overlap=0.25)
    image = np.stack([HU, blobs(HU.shape, seed=1)], axis=-1)
    scan, run = save_nifti(tmp_path / "scan.nii", image), tmp_path / "model.safetensors"
    (written,) = predict(scan, run, tmp_path, tta=True, overlap=0.25, device="cpu")
    mask = predictor.predict(image, AFFINE)
    assert set(np.unique(mask)) == {0, 3, 7}
    assert np.array_equal(mask, nibabel.load(written.masks[0]).dataobj)
    assert (predictor.classes, predictor.channels) == ({"organ": 3, "lesion": 7}, ("a", "b"))


def test_an_array_has_the_spacing_of_its_affine(tmp_path):
    predictor = predictor_of(untrained(spacing_mm=(2, 1, 1)), tmp_path)
    image, affine = predictor.read(save_nifti(tmp_path / "scan.nii", HU))
    coarse = affine @ np.diag([2, 2, 1, 1])
    nibabel.save(nibabel.Nifti1Image(HU, coarse), tmp_path / "coarse.nii")
    (written,) = predict(tmp_path / "coarse.nii", tmp_path / "model.safetensors", tmp_path / "out")
    mask = predictor.predict(image, coarse)
    assert np.array_equal(mask, nibabel.load(written.masks[0]).dataobj)
    assert not np.array_equal(mask, predictor.predict(image, affine))


@pytest.mark.parametrize("dtype", ["i2", ">i2", "i8", "f2", "f8"])
def test_any_numeric_dtype_is_accepted_and_the_input_is_unchanged(tmp_path, dtype):
    image = HU.astype(dtype)
    image.flags.writeable = False
    mask = predictor_of(thresholding(), tmp_path).predict(image, AFFINE.tolist())
    assert np.array_equal(mask, np.array([0, 3, 7])[np.digitize(HU, [50, 150])])


def test_overlapping_classes_come_as_a_last_axis(tmp_path):
    model = thresholding(((1, 0), (-1, 1)), activation="sigmoid", arrangement="overlapping")
    mask = predictor_of(model, tmp_path).predict(HU, AFFINE)
    assert np.array_equal(mask, np.stack([HU > 0, HU < 100], axis=-1))


def test_warnings_go_to_the_log(tmp_path, caplog):
    predictor_of(thresholding(), tmp_path).predict(HU, np.diag([1, 1, 9, 1]))
    assert "its spacing is 1 x 1 x 9 mm" in caplog.text


@pytest.mark.parametrize(
    ("image", "affine", "message"),
    [
        (HU[0], AFFINE, "shape"),
        (HU[:0], AFFINE, "shape"),
        (HU.astype(complex), AFFINE, "complex"),
        (np.stack([HU, HU], axis=-1), AFFINE, "2 channels"),
        (HU, np.eye(3), "4x4"),
        (HU, np.zeros((4, 4)), "invertible"),
        (HU, None, "4x4"),
    ],
)
def test_a_wrong_array_is_refused(tmp_path, image, affine, message):
    with pytest.raises(SegtrainError, match=message):
        predictor_of(thresholding(), tmp_path).predict(image, affine)


def test_probabilities_and_uncertainty_are_those_that_predict_writes(tmp_path):
    predictor = predictor_of(untrained(spacing_mm=(2, 1, 1)), tmp_path)
    scan, run = save_nifti(tmp_path / "a.nii", HU), tmp_path / "model.safetensors"
    (written,) = predict(scan, run, tmp_path, probabilities=True, uncertainty=True, device="cpu")
    found = predictor.predict_detailed(HU, AFFINE)
    arrays = {
        "": found.mask,
        ".probabilities": found.probabilities,
        ".uncertainty": found.uncertainty_map,
    }
    for ending, array in arrays.items():
        assert nibabel.load(tmp_path / f"a{ending}.nii.gz").get_fdata() == pytest.approx(
            array, abs=1e-4
        )
    assert found.uncertainty == pytest.approx(written.uncertainty, abs=1e-4)
    one, other = found.uncertainty_by_class.values()
    assert found.uncertainty == pytest.approx(np.sqrt((one + 0.01) * (other + 0.01)) - 0.01)
    assert predictor.predict_detailed(HU, AFFINE, probabilities=False).probabilities is None
