import nibabel
import numpy as np
import pytest
from hypothesis import given
from scipy.spatial.transform import Rotation

from segtrain.geometry import AXES, Grid, Orientation, Volume
from tests.io.builders import AFFINE, AXIS_ORDERS, grids, ramp


def reoriented(array, affine, order):
    image = nibabel.Nifti2Image(array, affine).as_reoriented(order)
    return Volume(np.asarray(image.dataobj), Grid(image.shape, image.affine))


@given(grids())
def test_orienting_moves_no_voxel_in_patient_space(grid):
    array = ramp(grid.shape)
    turned = Volume(array, grid).oriented(("SI", "LR", "AP"))
    indices = np.argwhere(np.ones(turned.grid.shape))
    home = grid.to_index(turned.grid.to_world(indices))
    np.testing.assert_allclose(home, np.rint(home), atol=1e-6)
    assert np.array_equal(array[tuple(np.rint(home).astype(int).T)], turned.array.ravel())
    assert np.array_equal(Orientation.towards(grid, ("SI", "LR", "AP")).undo(turned.array), array)


@pytest.mark.parametrize("degrees", [(0, 0), (20, 30), (45, 0), (45, 45)])
def test_all_48_axis_orders_orient_alike_even_at_45_degrees(degrees):
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_euler("zx", degrees, degrees=True).as_matrix()
    first, *rest = (reoriented(ramp(), affine @ AFFINE, o).oriented(AXES) for o in AXIS_ORDERS)
    for other in rest:
        assert np.array_equal(other.array, first.array)
        np.testing.assert_allclose(other.grid.affine, first.grid.affine, atol=1e-9)


@pytest.mark.parametrize(
    ("spacing_mm", "preferred", "expected"),
    [
        ((1, 1, 1), "AP", "AP"),
        ((1.09, 1, 1), "SI", "SI"),
        ((1.2, 1, 1), "SI", "LR"),
        ((3, 3, 1), "SI", "AP"),
    ],
)
def test_the_file_order_never_decides_the_slice_axis(spacing_mm, preferred, expected):
    stored = (reoriented(ramp(), np.diag([*spacing_mm, 1]), order) for order in AXIS_ORDERS)
    assert {volume.grid.slice_axis(preferred) for volume in stored} == {expected}


@pytest.mark.parametrize(
    ("shift_voxels", "matches", "overlaps"),
    [(0.01, True, True), (0.1, False, True), (3.9, False, True), (4.1, False, False)],
)
def test_a_shifted_grid_matches_then_only_overlaps_then_neither(shift_voxels, matches, overlaps):
    shift = nibabel.affines.from_matvec(np.eye(3), [0, 0, shift_voxels])
    grid, other = Grid((5, 6, 4), AFFINE), Grid((5, 6, 4), AFFINE @ shift)
    assert (grid.matches(other), grid.overlaps(other)) == (matches, overlaps)


def test_linear_resampling_keeps_a_linear_field_and_fills_the_outside():
    def field(grid):
        return grid.to_world(np.moveaxis(np.indices(grid.shape), 0, -1)) @ [1, -2, 3]

    source = Grid((20, 20, 10), AFFINE)
    axes = Rotation.from_euler("y", 25, degrees=True).as_matrix()
    inside = Grid((4, 5, 3), nibabel.affines.from_matvec(axes, source.to_world([10, 8, 4])))
    volume = Volume(field(source), source)
    np.testing.assert_allclose(volume.resampled(inside, "linear").array, field(inside), atol=1e-4)
    assert (volume.resampled(Grid((2, 2, 2), np.eye(4)), "linear", outside=-5).array == -5).all()
