import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from segtrain.geometry import Grid, Orientation, Volume
from segtrain.labels import LabelMap, class_colour
from segtrain.report.lettering import draw_text, shortened, text_width
from segtrain.report.previews import ContactSheets, draw_panel, write_preview
from segtrain.report.views import slice_views
from tests.metrics.builders import grid_of, label_map, voxels

SHAPE = (20, 30, 10)
ODD_NAMES = [r"$\frac{$", "<script>", "печень 肝臓\n\udcff"]


def scan(array, spacing_mm=(1, 1, 1)):
    return Volume(array[None], grid_of(array.shape, spacing_mm))


def block(*box, shape=SHAPE):
    return voxels(shape, tuple(slice(*side) for side in box))


def pixels_of(picture, colour):
    return np.argwhere((np.asarray(picture) == colour).all(axis=-1))


@given(st.permutations(range(3)), st.sets(st.integers(0, 2)))
def test_a_landmark_lies_beside_the_right_letters_in_any_file_order(order, flipped):
    # 1 voxel from the patient's right, 2 from the front and 3 from the top.
    landmark = voxels(SHAPE, (18, 27, 6))
    orientation = Orientation(tuple(order), tuple(flipped))
    grid = orientation.apply_to_grid(grid_of(SHAPE, (1, 2, 3)))
    image = Volume(orientation.apply(landmark)[None], grid)
    masks = (
        label_map(orientation.apply(landmark), grid=grid),
        label_map(landmark, spacing_mm=(1, 2, 3)),
    )
    expected = [("RLAP", [2, 1], (20, 60)), ("RLSI", [3, 1], (20, 30)), ("APSI", [3, 2], (60, 30))]
    for view, (sides, at, size_mm) in zip(slice_views(image, *masks).slices, expected, strict=True):
        assert (view.sides, view.size_mm) == (sides, size_mm)
        for array in (view.image, view.truth.codes, view.predicted.codes):
            assert np.argwhere(array).tolist() == [at]


def test_slices_pass_through_an_organ_and_not_between_two():
    mask = block((1, 4), (1, 4), (1, 3)) | block((16, 19), (26, 29), (7, 9))
    views = slice_views(scan(mask), label_map(mask), None)
    assert [view.truth.codes.sum() for view in views.slices] == [9, 6, 6]


def test_slices_pass_through_a_missed_lesion_beside_a_larger_one_that_was_found():
    found, missed = block((1, 6), (1, 6), (0, 4)), block((14, 18), (24, 28), (6, 9))
    views = slice_views(scan(found), label_map(found | missed), label_map(found))
    assert [(c.truth.codes.sum(), c.predicted.codes.sum()) for c in views.slices] == [
        (16, 0),
        (12, 0),
        (12, 0),
    ]


def test_ignored_voxels_do_not_attract_the_slices():
    codes = 2 * block((0, 20), (0, 30), (0, 7)) + voxels(SHAPE, (3, 3, 9))
    truth = LabelMap(codes, grid_of(SHAPE), np.array([[0], [1], [0]], bool), ignored=2)
    views = slice_views(scan(codes), truth, label_map(codes > 0))
    assert [view.truth.classes for view in views.slices] == [[0]] * 3


def test_views_of_a_large_scan_are_small_and_keep_a_single_voxel():
    mask = voxels((600, 520, 3), (301, 77, 1))
    views = slice_views(scan(mask), label_map(mask), None)
    assert [view.truth.codes.sum() for view in views.slices] == [1, 1, 1]
    assert views.slices[0].size_mm == pytest.approx((600, 520), abs=3)
    assert len(pickle.dumps(views)) < 2 * 256**2
    assert not any(np.shares_memory(view.truth.codes, mask) for view in views.slices)


@pytest.mark.parametrize(("organ_hu", "grey"), [(40, 128), (-780, 26)])
def test_ct_is_windowed_for_what_is_labelled(organ_hu, grey):
    mask = block((5, 15), (5, 25), (2, 8))
    image = scan(np.where(mask, organ_hu, -1000).astype(np.int16))
    assert slice_views(image, label_map(mask), None).slices[0].image[15, 10] == grey


def test_outliers_and_nan_do_not_set_the_window():
    image = np.random.default_rng(0).uniform(0, 1e5, SHAPE)
    image[:3, 0, 5] = np.nan, np.inf, 1e12
    assert np.median(slice_views(scan(image), None, None).slices[0].image) == pytest.approx(
        128, abs=15
    )


@pytest.mark.parametrize("value", [0, np.nan])
def test_a_blank_single_slice_with_an_empty_mask_is_drawn(tmp_path, value):
    views = slice_views(scan(np.full((9, 9, 1), value)), label_map(voxels((9, 9, 1))), None)
    write_preview(tmp_path / "blank.png", views, "blank", ["liver"])
    with Image.open(tmp_path / "blank.png") as picture:
        assert not pixels_of(picture, class_colour(0)).size


def test_a_cube_on_thick_slices_is_drawn_square():
    mask = block((4, 16), (4, 16), (3, 6))
    views = slice_views(scan(mask, (1, 1, 4)), None, label_map(mask, spacing_mm=(1, 1, 4)))
    for view in views.slices:
        height, width = np.ptp(pixels_of(draw_panel(view, 300), class_colour(0)), axis=0)
        assert height == pytest.approx(width, abs=1)


def test_the_prediction_is_outlined_and_the_reference_is_shaded():
    right, left = block((12, 18), (5, 25), (2, 8)), block((2, 8), (5, 25), (2, 8))
    views = slice_views(scan(np.zeros(SHAPE)), label_map(right), label_map(left))
    panel = np.asarray(draw_panel(views.slices[0], 300))
    assert pixels_of(panel, class_colour(0))[:, 1].min() > 150
    assert panel[150, 106].tolist() == pytest.approx(0.38 * np.array(class_colour(0)), abs=1)
    assert not panel[150, 194].any()


def test_a_mask_on_another_grid_is_placed_in_patient_space():
    affine = np.eye(4)
    affine[:3, 3] = 18, 27, 6
    mask = replace(label_map(np.ones((1, 1, 1))), grid=Grid((1, 1, 1), affine))
    axial = slice_views(scan(np.zeros(SHAPE)), mask, None).slices[0]
    assert np.argwhere(axial.truth.codes).tolist() == [[2, 1]]


def test_any_names_are_drawn_and_every_class_has_a_swatch(tmp_path):
    codes = np.indices(SHAPE)[0] % 4
    views = slice_views(scan(codes), label_map(codes, 3), label_map(codes, 3))
    write_preview(tmp_path / "case.png", views, " ".join(ODD_NAMES), ODD_NAMES)
    with Image.open(tmp_path / "case.png") as picture:
        legend = np.asarray(picture)[-70:]
    assert [len(pixels_of(legend, class_colour(index))) for index in range(3)] == [14 * 14] * 3


def test_names_stay_distinct_even_if_no_font_has_their_characters():
    pictures = [Image.new("RGB", (200, 20)) for _ in range(2)]
    for picture, name in zip(pictures, ("肝臓", "脾臓"), strict=True):
        draw_text(picture, (0, 10), name, 15)
    assert not np.array_equal(*pictures)


def test_a_long_name_keeps_both_ends():
    short = shortened("first" + "-" * 500 + "last", 15, 200)
    assert (short[:5], short[-4:]) == ("first", "last")
    assert 180 < text_width(short, 15) <= 200


def test_sheets_are_written_as_they_fill(tmp_path):
    mask = block((5, 15), (5, 25), (2, 8))
    views = slice_views(scan(mask), label_map(mask), None)
    sheets = ContactSheets(tmp_path, ["liver"])
    for number in range(25):
        sheets.add(f"{ODD_NAMES[0]} {number}", views)
    assert (tmp_path / "contact-sheet-001.png").is_file()
    paths = sheets.close()
    assert paths == sorted(tmp_path.iterdir())
    outlines = []
    for path in paths:
        with Image.open(path) as picture:
            outlines.append(len(pixels_of(picture, class_colour(0))) - 14 * 14)
    assert outlines == [24 * outlines[1], outlines[1]]
    assert outlines[1] > 0


def test_every_channel_is_drawn_in_a_window_of_its_own():
    mask = voxels(SHAPE, (5, 5, 5))
    image = Volume(np.stack([1000.0 * mask, 1.0 - mask]), grid_of(SHAPE))
    views = slice_views(image, label_map(mask), None, ["pet", "t1"])
    shown = [(view.channel, view.image[view.truth.codes > 0].item()) for view in views.slices]
    assert shown == [("pet", 255)] * 3 + [("t1", 0)] * 3
