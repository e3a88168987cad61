"""Values and lengths on another scale than a model, or the planner, expects."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from segtrain.data.case_stats import intensities
from segtrain.data.checks import require_hounsfield_units
from segtrain.data.images import read_for_models
from segtrain.errors import InputError
from segtrain.plan import TRUE_READING, Channel, Preprocessing, Scaling
from tests.io.builders import pet_attributes, ramp, save_series
from tests.io.test_itk import IN_RAS, save_nrrd
from tests.plans import planned, sampler_for, write_cases
from tests.runs.test_migration import FIRST_READING

RADIUS = np.linalg.norm(np.indices((24, 24, 24)) - 11.5, axis=0)
NOISE = np.random.default_rng(0).normal(0, 20, RADIUS.shape)


def shells(*values):
    """From the middle outwards. The last fills the corners."""
    return np.select([r > RADIUS for r in (4, 8, 9, 11)], values[:-1], values[-1]) + NOISE


CT = shells(40, 0, 1200, -90, -1000)


def padded(image, value):
    return np.where(RADIUS > 14, value, image)


@pytest.fixture(scope="module")
def ct_plan(tmp_path_factory):
    data = write_cases(tmp_path_factory.mktemp("ct"), [(CT, RADIUS < 4)])
    return planned(data, "model.features=4,4")[1]


@pytest.mark.parametrize(
    "image",
    [CT + 1024, CT + 1000, padded(CT + 1024, -2000), CT + 32768, CT - 1024, CT / 1000],
    ids=["no intercept", "air at 0", "padded", "unsigned", "intercept twice", "normalised"],
)
def test_a_ct_model_refuses_what_is_not_in_hounsfield_units(ct_plan, image):
    with pytest.raises(InputError, match="not in Hounsfield units"):
        require_hounsfield_units(image[None], ct_plan)


def test_a_ct_model_accepts_any_padding_or_clipping(ct_plan):
    for image in (CT, padded(CT, -2048), padded(CT, -3024), CT.clip(-160, 240)):
        require_hounsfield_units(image[None], ct_plan)


def test_with_no_air_in_training_a_crop_needs_none_but_its_water_must_be_at_zero(ct_plan):
    crops = ct_plan.training_range.replace(intensity=((-120, -80, 200, 300),))
    for known in (crops, crops.replace(intensity=())):
        channel = ct_plan.preprocessing.channels[0]
        channel = channel.replace(scaling=channel.scaling.replace(low=-100))
        spec = ct_plan.preprocessing.replace(channels=(channel,))
        plan = ct_plan.replace(training_range=known, preprocessing=spec)
        require_hounsfield_units(NOISE[None] + 100, plan)
        with pytest.raises(InputError, match="not in Hounsfield units"):
            require_hounsfield_units(NOISE[None] + 1124, plan)


@pytest.mark.parametrize("gain", [0.4, 0.6, 1, 2])
def test_phase_sensitive_mr_has_no_air(gain):
    assert not intensities(gain * shells(-1600, 700, -1600, 1600, 0)).has_air


def test_skull_stripped_phase_sensitive_mr_has_no_air():
    assert not intensities(shells(-1600, 700, -1600, 200, 0) * (RADIUS < 11)).has_air


def test_a_ct_has_air_if_it_is_padded_cropped_or_masked():
    lung = shells(-850, -850, 40, 40, 40)
    for image in (CT, CT + 5 * NOISE, padded(CT, -3024), lung, lung * (RADIUS < 8)):
        assert intensities(image).has_air


@pytest.mark.parametrize("microns", [(0.24, 0.24, 0.24), (0.004, 0.04, 0.004)])
def test_voxels_under_a_micron_keep_their_spacing(tmp_path, microns):
    spacing_mm = np.divide(microns, 1000)
    data = write_cases(tmp_path, [(CT, RADIUS < 4)], spacing_mm)
    sampler = sampler_for(data, "model.features=4,4", "model.type=unet3d")
    expected = sorted(spacing_mm, reverse=True)
    assert_allclose(sampler.plan.preprocessing.spacing_mm, expected, rtol=1e-3)
    assert_allclose(sampler.plan.training_range.spacing_mm[0], expected, rtol=1e-3)
    assert_allclose(sampler.cases[0].header.spacing_mm, expected, rtol=1e-3)


def pet_model(high, *units):
    scaling = Scaling(low=0, high=high, mean=0, deviation=1)
    channels = (Channel(name="pet", modality="pet", scaling=scaling),)
    spec = Preprocessing(channels=channels, slice_axis="SI", spacing_mm=(1, 1, 1))
    return spec.replace(reading=TRUE_READING, units=(units,))


@pytest.mark.parametrize(
    ("spec", "factor"),
    [(pet_model(15), 1e-3), (pet_model(500, "SUV"), 1e-3), (pet_model(9000, "Bq/ml"), 1)],
)
def test_a_model_with_a_window_on_suv_is_fed_suv(tmp_path, spec, factor):
    scan, _ = read_for_models([save_series(tmp_path, ramp(), **pet_attributes())], [spec])
    assert_allclose(scan.volume.array[0], ramp() * factor, rtol=1e-6)


def test_a_model_with_a_window_on_other_units_refuses_the_scan(tmp_path):
    save_series(tmp_path, ramp(), **pet_attributes(Units="GML"))
    with pytest.raises(InputError, match="is in SUV, and the model's window is for Bq/ml"):
        read_for_models([tmp_path], [pet_model(9000, "Bq/ml")])


def format_1(step_mm):
    spec = Preprocessing(channels=(), slice_axis="SI", spacing_mm=(step_mm,) * 3)
    return [spec.replace(reading=FIRST_READING)]


@pytest.mark.parametrize(("trained_mm", "scale"), [(10, 10), (1, 1)])
def test_a_format_1_model_gets_a_scan_at_the_size_of_its_own(tmp_path, trained_mm, scale):
    path = save_nrrd(tmp_path / "a.nrrd", f'{IN_RAS}\nspace units: "cm" "cm" "cm"')
    grid = read_for_models([path], format_1(trained_mm))[0].volume.grid
    assert_allclose(grid.spacing_mm, np.multiply([0.8, 1.2, 2.5], scale))


def test_a_format_1_model_without_resampling_gets_metres_as_millimetres(tmp_path):
    path = save_nrrd(
        tmp_path / "a.nrrd", 'sizes: 5 6 4\nspacings: .001 .002 .003\nunits: "m" "m" "m"'
    )
    assert_allclose(read_for_models([path], format_1(None))[0].volume.grid.spacing_mm, [1, 2, 3])


def test_a_format_1_model_refuses_a_space_that_its_release_mirrored(tmp_path):
    fields = "sizes: 5 6 2 2\nspace: RAST\nspace directions: "
    fields += "(1,0,0,0) (0,1,0,0) (0,0,1,0) (0,0,0,1)"
    with pytest.raises(InputError, match="left and right"):
        read_for_models([save_nrrd(tmp_path / "a.nrrd", fields, dimension=4)], format_1(1))
