import numpy as np
import pytest
import SimpleITK as sitk
from numpy.testing import assert_allclose

from segtrain import predict
from segtrain.commands.convert import convert
from tests.commands.sites import Heard
from tests.inference.builders import saved, thresholding
from tests.io import builders

DOWN = np.array([0, np.cos(0.3), -np.sin(0.3)])


@pytest.fixture
def tilted(tmp_path):
    orientation = builders.decimals([1, 0, 0, *DOWN])
    return builders.save_series(
        tmp_path / "ct", builders.ramp(), ImageOrientationPatient=orientation
    )


def test_a_nifti_that_itk_refuses_gives_a_warning_and_the_remedy_works(tmp_path, tilted):
    heard = Heard()
    convert(tilted, tmp_path / "a.nrrd", on_event=heard)
    assert not heard
    corner = sitk.ReadImage(tmp_path / "a.nrrd").TransformIndexToPhysicalPoint((4, 5, 3))
    assert_allclose(corner, builders.to_lps((4, 0, 3)) + 5 * builders.ROW_MM * DOWN, atol=1e-4)
    convert(tilted, tmp_path / "a.nii.gz", on_event=heard)
    convert(tmp_path / "a.nrrd", tmp_path / "b.nii.gz", like=tilted, on_event=heard)
    assert len(heard.warnings("Write NRRD for them")) == 2


@pytest.mark.parametrize(("format", "count"), [("nifti", 1), ("nrrd", 0)])
def test_a_predicted_mask_of_a_tilted_series_gives_a_warning(tmp_path, tilted, format, count):
    heard, model = Heard(), tmp_path / "model.safetensors"
    saved(thresholding(), model)
    predict(tilted, model, tmp_path / "out", format=format, on_event=heard)
    assert len(heard.warnings("gantry tilt")) == count
