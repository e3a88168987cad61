import nibabel
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from segtrain.errors import InputError
from segtrain.geometry import Grid
from segtrain.io import ScanSource, read_mask, read_scan
from tests.io import builders
from tests.io.builders import AFFINE, AXIS_ORDERS, ramp, save_nifti

GRID = Grid((5, 6, 4), AFFINE)


@pytest.fixture
def read(tmp_path):
    def read(array, affine=AFFINE, grid=GRID, **options):
        return read_mask(
            save_nifti(tmp_path / "m.nii", array, affine), grid, ScanSource(), **options
        )

    return read


@pytest.mark.parametrize("shape", [(5, 6, 4), (4, 4, 4)])
def test_masks_in_every_axis_order_align(read, shape):
    for order in AXIS_ORDERS:
        stored = nibabel.Nifti1Image(ramp(shape), AFFINE).as_reoriented(order)
        mask = read(np.asarray(stored.dataobj), stored.affine, Grid(shape, AFFINE))
        assert_array_equal(mask.values.array, ramp(shape))
        assert mask.notes == mask.warnings == ()


def test_a_cropped_coarser_mask_is_resampled(read):
    coarse = ramp((2, 2, 1)) + 1
    to_image = np.array([[2, 0, 0, 1.5], [0, 2, 0, 0.5], [0, 0, 1, 2], [0, 0, 0, 1]])
    expected = np.zeros(GRID.shape)
    expected[1:5, 0:4, 2:3] = coarse.repeat(2, axis=0).repeat(2, axis=1)
    mask = read(coarse, AFFINE @ to_image)
    assert_array_equal(mask.values.array, expected)
    assert mask.notes == ("The mask is on another grid and was resampled.",)


@pytest.mark.parametrize(("shift", "warned"), [(2, []), (4, ["Under half"])])
def test_a_mask_that_lies_mostly_outside_its_image_raises_a_warning(read, shift, warned):
    mask = read(np.ones((4, 2, 2), np.uint8), AFFINE @ (np.eye(4) + shift * np.eye(4, k=3)))
    assert mask.values.array.sum() == 4 * (5 - shift)
    assert [warning.split(" of ")[0] for warning in mask.warnings] == warned


def test_rounded_cosines_are_the_same_grid(read):
    array = ramp((600, 2, 2)) % 7
    mask = read(array, AFFINE + 1.3e-3 * np.eye(4, k=-1) * [1, 0, 0, 0], Grid(array.shape, AFFINE))
    assert_array_equal(mask.values.array, array)


def test_a_mask_elsewhere_is_refused(read):
    with pytest.raises(InputError, match=r"m\.nii does not overlap"):
        read(ramp((3, 3, 3)), AFFINE + 500 * np.eye(4, k=3))


@pytest.mark.parametrize("image_affine", [AFFINE, np.eye(4) + np.eye(4, k=3)])
def test_a_mask_with_no_geometry_needs_align_index(read, image_affine):
    grid = Grid(GRID.shape, image_affine)
    with pytest.raises(InputError, match=r"data\.align: index"):
        read(ramp(), np.eye(4), grid)
    values = read(ramp(), np.eye(4), grid, align="index").values
    assert_array_equal(values.array, ramp())
    assert values.grid is grid


def test_a_transposed_array_under_its_images_affine_is_refused(read):
    with pytest.raises(InputError, match=r"another axis order.* 4x6x5 .* 5x6x4"):
        read(ramp().T)


def test_align_index_needs_equal_shapes(read):
    with pytest.raises(InputError, match=r"6x5x4 .* 5x6x4"):
        read(ramp((6, 5, 4)), align="index")


@pytest.mark.parametrize(
    ("stored", "value", "dtype"),
    [(0.9999, 1, np.uint8), (1.0, 1, np.uint8), (255, 255, np.uint8), (1000, 1000, np.uint16)],
)
def test_values_are_kept_in_the_smallest_type(read, stored, value, dtype):
    array = read(ramp() % 2 * np.array(stored)).values.array
    assert array.dtype == dtype
    assert_array_equal(array, ramp() % 2 * value)


@pytest.mark.parametrize("value", [0.5, -1, np.nan, np.inf])
def test_an_invalid_label_value_is_refused(read, value):
    array = np.zeros(GRID.shape, np.float32)
    array[-1, -1, -1] = value
    with pytest.raises(InputError, match=f"holds the value {value}"):
        read(array)


def test_an_atlas_is_a_mask_and_an_image_is_not(read):
    grid = Grid((8, 8, 8), AFFINE)
    assert read(ramp(grid.shape) % 210 * 9, grid=grid).values.array.max() == 209 * 9
    with pytest.raises(InputError, match="too many for a mask"):
        read(ramp(grid.shape), grid=grid)


def test_an_8_bit_image_is_told_from_an_atlas_and_from_noise(read):
    grid, random = Grid((32, 32, 16), AFFINE), np.random.default_rng(0)
    atlas = ramp((8, 8, 2), np.uint8).repeat(4, axis=0).repeat(4, axis=1).repeat(8, axis=2)
    for labels in (atlas, random.integers(0, 118, grid.shape, np.uint8)):
        assert_array_equal(read(labels, grid=grid).values.array, labels)
    with pytest.raises(InputError, match="as an image's do"):
        read(atlas + random.integers(0, 9, grid.shape, np.uint8), grid=grid)


def test_a_mask_has_one_channel(read):
    with pytest.raises(InputError, match="2 channels"):
        read(ramp((5, 6, 4, 2)))


def test_a_nifti_mask_aligns_with_a_dicom_series(tmp_path):
    scan = read_scan(builders.save_series(tmp_path / "ct", ramp()))
    in_ras = nibabel.as_closest_canonical(nibabel.Nifti1Image(ramp(), builders.series_affine()))
    in_ras.to_filename(tmp_path / "m.nii")
    mask = read_mask(tmp_path / "m.nii", scan.volume.grid, scan.source)
    assert_array_equal(mask.values.array, scan.volume.array[0])


@pytest.mark.parametrize("align", ["world", "index"])
def test_a_mask_with_a_plane_for_each_uneven_slice(tmp_path, align):
    scan = read_scan(builders.save_series(tmp_path / "ct", ramp(), [0, 2, 4, 12]))
    path = save_nifti(tmp_path / "m.nii", ramp(), builders.series_affine(step_mm=4))
    mask = read_mask(path, scan.volume.grid, scan.source, align)
    assert_array_equal(mask.values.array, ramp()[:, :, [0, 1, 2, 2, 2, 3, 3]])


def scaled_into(path, array, dtype):
    """nibabel chooses a slope and an intercept that spread the values over the type's range."""
    nibabel.Nifti1Image(array, AFFINE, dtype=dtype).to_filename(path)
    return path


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16])
@pytest.mark.parametrize("values", [(0, 1, 2, 12), (0, 7, 116, 117), (0, 1, -1, 12)])
def test_labels_that_were_scaled_into_integers(tmp_path, dtype, values):
    labels = np.take(values, ramp() % 4)
    path = scaled_into(tmp_path / "m.nii", labels.astype(float), dtype)
    mask = read_mask(path, GRID, ScanSource(), ignore=-1)
    assert_array_equal(mask.values.array, labels.astype(np.uint16))


def test_a_fraction_that_was_scaled_into_integers_is_still_refused(tmp_path):
    path = scaled_into(tmp_path / "m.nii", np.take([0, 1, 1.1, 12], ramp() % 4), np.uint8)
    with pytest.raises(InputError, match=r"holds the value 1\.08"):
        read_mask(path, GRID, ScanSource())
