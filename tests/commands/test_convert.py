import nibabel
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from segtrain.commands.convert import convert
from segtrain.errors import InputError
from segtrain.events import Note, WarningEvent
from segtrain.io import read_scan
from tests.io.builders import (
    ramp,
    rectangle,
    rtstruct,
    save,
    save_nifti,
    save_series,
    series_affine,
)


@pytest.fixture
def series(tmp_path):
    return save_series(tmp_path / "ct", ramp())


def test_a_series_becomes_nifti(tmp_path, series):
    assert convert(series, tmp_path / "a.nii.gz") == [tmp_path / "a.nii.gz"]
    image = nibabel.load(tmp_path / "a.nii.gz")
    assert_array_equal(image.dataobj, ramp())
    assert_allclose(image.affine, series_affine())


def test_warnings_are_passed_on(tmp_path):
    events = []
    convert(save_series(tmp_path, ramp(), [0, 2, 4, 8]), tmp_path / "a.mha", on_event=events.append)
    assert [(type(event), "uneven" in event.message) for event in events] == [(WarningEvent, True)]


def test_segments_are_numbered_and_named(tmp_path, series):
    rois = {"left": [rectangle((0, 2), (0, 6), 1)], "right": [rectangle((2, 5), (0, 6), 1)]}
    events, expected = [], np.zeros((5, 6, 4))
    expected[:2, :, 1], expected[2:, :, 1] = 1, 2
    convert(save(rtstruct(rois), tmp_path / "RS"), tmp_path / "m.nii", series, events.append)
    assert_array_equal(nibabel.load(tmp_path / "m.nii").dataobj, expected)
    assert events == [Note("The values are left=1, right=2.")]


def test_overlapping_segments_get_a_file_each(tmp_path, series):
    rois = {"a/b": [rectangle((0, 3), (0, 6), 1)], "c": [rectangle((2, 4), (0, 6), 1)]}
    paths = convert(save(rtstruct(rois), tmp_path / "RS"), tmp_path / "m.nii", series)
    assert paths == [tmp_path / "m" / "a_b.nii", tmp_path / "m" / "c.nii"]
    assert [nibabel.load(path).get_fdata().sum() for path in paths] == [18, 12]


@pytest.mark.parametrize(
    ("ends", "expected"), [((2, 8), [2, 2, 8, 8]), ((-2.5, 3.5), [-2.5, -0.5, 1.5, 3.5])]
)
def test_masks_are_resampled_by_nearest_and_images_linearly(tmp_path, series, ends, expected):
    array = np.broadcast_to(np.float32(ends), (5, 6, 2))
    convert(save_nifti(tmp_path / "a.nii", array, series_affine(6)), tmp_path / "b.nii", series)
    assert_allclose(nibabel.load(tmp_path / "b.nii").get_fdata()[2, 2], expected)


@pytest.mark.parametrize(
    "labels",
    [
        np.take(np.int16([-1, 0, 4]), ramp((5, 6, 2)) % 3),
        np.take(np.float32([np.nan, 0, 4]), ramp((5, 6, 2)) % 3),
        ramp((10, 30, 2)).repeat(2, axis=0),
        ramp((5, 6, 2, 3)) % 2,
    ],
    ids=["negative", "NaN", "600 labels", "a channel a class"],
)
def test_invalid_label_values_are_not_interpolated_either(tmp_path, series, labels):
    convert(save_nifti(tmp_path / "a.nii", labels, series_affine(6)), tmp_path / "b.nii", series)
    assert_array_equal(nibabel.load(tmp_path / "b.nii").dataobj, labels[:5, :6, [0, 0, 1, 1]])


def test_an_image_of_whole_numbers_is_interpolated(tmp_path, series):
    image = 3 * ramp((20, 30, 2)) - 1000
    convert(save_nifti(tmp_path / "a.nii", image, series_affine(6)), tmp_path / "b.nii", series)
    assert_allclose(nibabel.load(tmp_path / "b.nii").dataobj[0, 0], [-1000, -999, -998, -997])


def test_refusals_write_nothing(tmp_path, series):
    image = save_nifti(tmp_path / "a.nii", -ramp())
    contours, content = save(rtstruct({"a": []}), tmp_path / "RS"), image.read_bytes()
    for arguments, cause in (
        ((image, tmp_path / "ct" / ".." / "a.nii"), "one of the inputs"),
        ((series, image, image), "one of the inputs"),
        ((image, tmp_path / "b.png"), "suffix of an image format"),
        ((contours, tmp_path / "b.nii"), "--like"),
        ((image, tmp_path / "b.nii", series), "does not overlap"),
    ):
        with pytest.raises(InputError, match=cause):
            convert(*arguments)
    assert {path.name for path in tmp_path.iterdir()} == {"ct", "a.nii", "RS"}
    assert image.read_bytes() == content


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".nrrd", ".MHA"])
def test_only_a_conversion_of_the_same_input_is_replaced(tmp_path, suffix):
    first, second = (save_nifti(tmp_path / f"{n}.nii", n * ramp()) for n in (1, 2))
    output, events = tmp_path / "out" / f"a{suffix}", []
    assert convert(first, output) == [output]
    save_nifti(first, 3 * ramp())
    assert convert(first, output) == [output]
    assert convert(second, output, on_event=events.append) == [output.with_name(f"a_2{suffix}")]
    assert ["is kept" in event.message for event in events] == [True]
    assert_array_equal(read_scan(output).volume.array[0], 3 * ramp())
    assert len(list(output.parent.iterdir())) == 2


def test_a_folder_of_segments_replaces_no_file(tmp_path, series):
    rois = {"a": [rectangle((0, 3), (0, 6), 1)], "c": [rectangle((2, 4), (0, 6), 1)]}
    (tmp_path / "m").mkdir()
    (tmp_path / "m/c.nii").write_text("mine")
    paths = convert(save(rtstruct(rois), tmp_path / "RS"), tmp_path / "m.nii", series)
    assert paths == [tmp_path / "m_2/a.nii", tmp_path / "m_2/c.nii"]
    assert [path.read_text() for path in (tmp_path / "m").iterdir()] == ["mine"]


def test_a_name_of_the_greatest_length_is_written(tmp_path, series):
    [path] = convert(series, tmp_path / f"{'é' * 125}.nii")
    assert_array_equal(nibabel.load(path).dataobj, ramp())


def test_an_error_suggests_no_config_key(tmp_path, series):
    mask = save_nifti(tmp_path / "m.nii", np.ones((5, 6, 4), np.uint8), np.eye(4))
    with pytest.raises(InputError, match=r"another affine.*save it again") as refusal:
        convert(mask, tmp_path / "a.nii", series)
    assert "data.align" not in str(refusal.value)
