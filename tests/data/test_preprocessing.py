import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from segtrain.data.preprocessing import Frame, occupied_box, working_slices
from segtrain.geometry import Grid, Volume
from segtrain.plan import Channel, Preprocessing, Scaling
from tests.inference.builders import blobs, volume

UNSCALED = Scaling(low=-1e9, high=1e9, mean=0, deviation=1)


def prepared(image, spacing_mm=(None, None, None), scaling=UNSCALED, nonzero_only=False):
    """The frame, and the first channel on the working grid."""
    channel = Channel(name="a", modality="mr", scaling=scaling, nonzero_only=nonzero_only)
    spec = Preprocessing(channels=[channel], slice_axis="SI", spacing_mm=spacing_mm)
    frame = Frame.of(image, spec)
    return frame, torch.cat(list(working_slices(image, frame, spec.channels))).float().numpy()


@given(st.tuples(*[st.integers(2, 20)] * 3), st.tuples(*[st.floats(0.4, 3)] * 3))
def test_resampling_is_linear_and_averages_when_it_shrinks(shape, spacing_mm):
    hu = blobs(shape)
    frame, working = prepared(volume(hu), spacing_mm)
    assert (
        np.abs(np.multiply(frame.shape, spacing_mm) - shape[::-1]).max() <= max(spacing_mm) / 1.99
    )
    expected = torch.tensor(hu.T.copy()).double()
    for size in frame.shape:
        expected = expected.movedim(0, -1)
        lines = expected.reshape(1, 1, -1, expected.shape[-1])
        lines = functional.interpolate(
            lines, (lines.shape[2], size), mode="bilinear", antialias=True
        )
        expected = lines.reshape(*expected.shape[:2], size)
    np.testing.assert_allclose(working, expected, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("spacing_mm", [(0.5, 0.7, 0.9), (2, 1.5, 3)])
def test_the_image_and_its_mask_stay_together(spacing_mm):
    mask = np.zeros((30, 24, 36), np.uint8)
    mask[6:18, 9:21, 12:24] = 1
    frame, working = prepared(volume(1 + 10 * mask), spacing_mm)
    for found in (working > 6, frame.working_codes(mask)):
        centre_mm = (np.argwhere(found).mean(0) + 0.5) * frame.spacing_mm
        assert (np.abs(centre_mm - [18, 15, 12]) <= frame.spacing_mm / 2).all()


@given(st.integers(1, 40), st.floats(0.2, 6), st.integers(2, 9))
def test_the_thickness_of_a_slab_changes_no_bit(length, step_mm, thickness):
    image = volume(blobs((7, 6, length)))
    frame, working = prepared(image, (step_mm, 1.4, 0.8))
    channels = [Channel(name="a", modality="mr", scaling=UNSCALED)]
    slices = working_slices(image, frame, channels, thickness=thickness)
    assert np.array_equal(torch.cat(list(slices)).float().numpy(), working)


def test_the_coarsest_axis_becomes_the_first():
    hu = blobs((4, 5, 6))
    frame, working = prepared(volume(hu, (1, 5, 1)))
    assert frame.axes == ("AP", "SI", "LR")
    assert np.array_equal(working, hu.transpose(1, 2, 0))


def test_a_window_clips_then_scales():
    hu = np.array([-1000, -100, 50, 3000], np.int16).reshape(4, 1, 1)
    _, working = prepared(volume(hu), scaling=Scaling(low=-150, high=250, mean=50, deviation=100))
    assert working.ravel().tolist() == [-2, -1.5, 0, 2]


@pytest.mark.parametrize("gain", [1e-3, 1, 1e6])
@pytest.mark.parametrize("nonzero_only", [False, True])
def test_a_scan_is_normalised_by_its_own_statistics(gain, nonzero_only):
    array = gain * (500 + blobs((8, 8, 8)).astype(np.float32))
    array[2:6, 2:6] = 0
    counted = array[array != 0] if nonzero_only else array
    expected = (array - counted.mean()) / counted.std() * ((array != 0) | (not nonzero_only))
    _, working = prepared(volume(array), scaling=None, nonzero_only=nonzero_only)
    np.testing.assert_allclose(working.T, expected, atol=3e-3)


@pytest.mark.parametrize(("value", "expected"), [(0, 0), (7, 1), (-1e30, -1)])
def test_a_constant_scan_stays_finite(value, expected):
    _, working = prepared(volume(np.full((3, 3, 3), value, np.float32)), scaling=None)
    assert (working == expected).all()


def test_the_box_holds_what_is_not_zero_in_any_channel():
    image = np.zeros((2, 6, 7, 8))
    assert occupied_box(image) == np.s_[0:6, 0:7, 0:8]
    image[0, 1, 5, 2] = image[1, 3, 2, 7] = -1
    assert occupied_box(image) == np.s_[1:4, 2:6, 2:8]


def test_a_class_smaller_than_a_working_voxel_keeps_the_voxel_that_it_lies_in():
    codes = np.zeros((12, 12, 12), np.uint8)
    codes[3, 6, 11], codes[:3, :3, :3] = 1, 2
    image = Volume(np.ones((1, *codes.shape)), Grid(codes.shape, np.eye(4)))
    spec = Preprocessing(channels=(), slice_axis="SI", spacing_mm=(3, 3, 3))
    working = Frame.of(image, spec).working_codes(codes)
    assert np.argwhere(working == 1).tolist() == [[3, 2, 1]]
    assert np.argwhere(working == 2).tolist() == [[0, 0, 0]]
