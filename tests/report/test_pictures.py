import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path

from segtrain.geometry import Orientation, Volume
from segtrain.metrics.scores import CaseScore, score_classes
from segtrain.report import pictures
from segtrain.report.close_ups import Zoom
from segtrain.report.pictures import outline_path
from tests.metrics.builders import grid_of, label_map, voxels


def close_ups(truth, predicted, spacing_mm=(1, 1, 1)):
    masks = [label_map(mask, spacing_mm=spacing_mm) for mask in (truth, predicted)]
    return list(Zoom(Volume(truth[None], masks[0].grid), *masks).close_ups(0))


@given(st.permutations(range(3)), st.sets(st.integers(0, 2)))
def test_a_landmark_lies_beside_the_right_letters_in_any_file_order(order, flipped):
    # 1 voxel from the patient's right, 2 from the front and 3 from the top.
    orientation = Orientation(tuple(order), tuple(flipped))
    landmark = orientation.apply(voxels((12, 11, 10), (10, 8, 6)))
    grid = orientation.apply_to_grid(grid_of((12, 11, 10), (1, 1.5, 2)))
    mask = label_map(landmark, grid=grid)
    [close_up] = Zoom(Volume(landmark[None], grid), mask, mask).close_ups(0)
    in_file = np.argwhere(landmark)[0]
    expected = [
        ("RLAP", [2, 1], (1.5, 1), 2),
        ("RLSI", [3, 1], (2, 1), 1),
        ("APSI", [3, 2], (2, 1.5), 0),
    ]
    for part, (sides, at, spacing_mm, across) in zip(close_up.slices, expected, strict=True):
        assert (part.sides, part.spacing_mm) == (sides, spacing_mm)
        assert part.number == in_file[order.index(across)] + 1
        for array in (*part.images, part.truth, part.predicted):
            assert np.argwhere(array).tolist() == [at]


def test_views_are_zoomed_and_pass_through_a_structure_that_is_hollow_and_bent():
    shape = (150, 150, 40)
    bent = voxels(shape, np.s_[100:120, 10, 5], np.s_[119, 10:30, 5], np.s_[119, 29, 5:25])
    [close_up] = close_ups(bent, 0 * bent)
    assert [part.truth.sum() for part in close_up.slices] == [39, 20, 39]
    assert {part.images[0].shape[1] for part in close_up.slices} <= {28, 30}


def test_a_found_a_missed_and_a_spurious_component_each_get_a_close_up():
    shape = (60, 60, 12)
    found = voxels(shape, np.s_[1:9, 1:9, 1:9], np.s_[20:27, 1:9, 1:9], np.s_[40:46, 1:9, 1:9])
    missed, spurious = voxels(shape, np.s_[50:52, 50, 3]), voxels(shape, np.s_[1:11, 40:50, 1:11])
    shown = close_ups(found | missed, found | spurious)
    assert [(own.truth_ml, own.predicted_ml) for own in shown] == [
        pytest.approx(pair) for pair in [(0.512, 0.512), (0, 1), (0.002, 0)]
    ]
    assert all((part.truth | part.predicted).any() for own in shown for part in own.slices)


@pytest.mark.parametrize(("last", "numbers"), [(6, [4, 5, 6, 7]), (21, list(range(4, 23, 2)))])
def test_thick_slices_get_a_montage_from_end_to_end(last, numbers):
    truth = voxels((9, 30, 9), np.s_[2:5, 3:last, 2:5])
    predicted = voxels((9, 30, 9), np.s_[2:5, 4 : last + 1, 2:5])
    [close_up] = close_ups(truth, predicted, spacing_mm=(1, 5, 1))
    assert [(part.plane, part.number) for part in close_up.slices] == [
        ("Coronal", n) for n in numbers
    ]
    fewer = [part.number for part in close_up.with_fewer_slices().slices]
    assert (fewer[0], fewer[-1], len(fewer)) == (4, last + 1, min(len(numbers), 5))


@pytest.mark.parametrize("at", [1, 4, 20, 26])
def test_a_montage_of_a_long_prediction_does_not_skip_a_thin_reference(at):
    truth, predicted = voxels((9, 9, 28), (4, 4, at)), voxels((9, 9, 28), np.s_[4, 4, :])
    [close_up] = close_ups(truth, predicted, spacing_mm=(1, 1, 5))
    for own in (close_up, close_up.with_fewer_slices()):
        assert [part.number for part in own.slices if part.truth.any()] == [at + 1]
        assert (own.slices[0].number, own.slices[-1].number) == (1, 28)


@given(st.integers(0, 999))
def test_an_outline_encloses_just_the_masks_pixels(seed):
    mask = np.random.default_rng(seed).random((7, 9)) < 0.6
    centres = 2 * np.argwhere(np.ones_like(mask))[:, ::-1] + 1
    inside = np.zeros(mask.size, bool)
    for line in outline_path(mask).split("M")[1:]:
        moves = np.array(re.findall(r"-?\d+", line), int).reshape(-1, 2)
        inside ^= Path(moves.cumsum(axis=0)).contains_points(centres)
    assert (inside.reshape(mask.shape) == mask).all()


@pytest.mark.parametrize(("voxel_mm", "bar"), [(1, "5 mm"), (4, "20 mm"), (5e-6, "2e-05 mm")])
def test_the_scale_bar_has_the_stated_length(voxel_mm, bar):
    mask = label_map(voxels((20, 20, 20), (9, 9, 9)), spacing_mm=(voxel_mm,) * 3)
    html = pictures.draw_class(Volume(mask.codes[None], mask.grid), mask, mask, 0)
    assert (
        re.findall(r'h-([\d.]+)"/><text[^>]*>([^<]*)', html)
        == [("20" if voxel_mm < 1 else "25", bar)] * 3
    )


def test_cases_share_a_fixed_number_of_bytes_and_each_shows_its_worst_class(monkeypatch):
    rng = np.random.default_rng(0)
    codes = np.indices((60, 60, 60))[0] // 15
    truth, predicted = label_map(codes, 3), label_map(np.where(codes == 2, 0, codes), 3)
    scan = Volume(rng.random((1, *codes.shape)), truth.grid), truth, predicted
    classes, sizes = score_classes(predicted, truth), []
    for available_bytes in (10**6, 20_000):
        monkeypatch.setattr(pictures, "GALLERY_BYTES", available_bytes)
        gallery = pictures.Gallery(4)
        for case in "abcd":
            gallery.add(CaseScore(case, case, classes), *scan)
        assert [next(iter(own)) for own in gallery.pictures.values()] == [1] * 4
        sizes.append(sum(len(html) for own in gallery.pictures.values() for html in own.values()))
    assert sizes[1] <= 20_000 < sizes[0] / 4


def test_a_close_up_shows_every_channel_under_its_name():
    mask = label_map(voxels((9, 9, 9), (4, 4, 4)))
    image = Volume(np.stack([mask.codes, 1 - mask.codes]), mask.grid)
    [close_up] = Zoom(image, mask, mask).close_ups(0)
    assert [[own[part.truth].item() for own in part.images] for part in close_up.slices] == [
        [255, 0]
    ] * 3
    html = pictures.draw_class(image, mask, mask, 0, channels=["pet", "<ct>"])
    assert re.findall("<p>(pet|&lt;ct&gt;)</p>|<image", html) == [
        "pet",
        "",
        "",
        "",
        "&lt;ct&gt;",
        "",
        "",
        "",
    ]
