import numpy as np
import pytest

from segtrain import labels
from segtrain.geometry import Grid
from segtrain.labels import LabelMap, Painter, code_boxes, count_codes, enclosing, look_up

CODES = np.random.default_rng(0).integers(0, 4, (5, 6, 7), np.uint8)


@pytest.mark.parametrize(
    "codes", [CODES, CODES.T, CODES[::-1, 1:, ::2], CODES[:0]], ids=["C", "F", "strided", "empty"]
)
def test_counting_and_looking_up_in_chunks_equal_numpys(monkeypatch, codes):
    monkeypatch.setattr(labels, "CHUNK_VOXELS", 16)
    table = np.array([0, 300, 7, 7], np.uint16)
    assert np.array_equal(count_codes(codes, 6), np.bincount(codes.ravel(), minlength=6))
    np.testing.assert_array_equal(look_up(table, codes), table[codes], strict=True)


def test_a_voxel_counts_for_every_class_that_its_code_stands_for():
    members = np.array([[0, 0], [1, 0], [1, 1], [0, 0]], bool)
    nested = LabelMap(CODES, Grid(CODES.shape, np.eye(4)), members)
    assert np.array_equal(nested.mask(0), np.isin(CODES, [1, 2]))
    assert nested.class_voxels.tolist() == [np.isin(CODES, [1, 2]).sum(), np.sum(CODES == 2)]


@pytest.mark.parametrize("order", ["C", "F"])
def test_boxes_are_in_the_arrays_own_axes(order):
    codes = np.zeros((5, 6, 7), np.uint8, order)
    codes[1:3, 0, 4:], codes[4, 5, 0] = 1, 3
    boxes = code_boxes(LabelMap(codes, Grid(codes.shape, np.eye(4)), np.eye(4, dtype=bool)[:, 1:]))
    assert boxes == {1: np.s_[1:3, 0:1, 4:7], 3: np.s_[4:5, 5:6, 0:1]}
    assert enclosing(list(boxes.values())) == np.s_[1:5, 0:6, 0:7]


def test_the_painter_keeps_every_overlap_even_past_255_combinations():
    masks = np.random.default_rng(0).random((9, 2, 30, 30)) < 0.5
    painter = Painter(np.zeros(masks.shape[1:], np.uint8))
    for index in range(2):
        for number, mask in enumerate(masks):
            painter.add(number, mask[index], (index,))
    assert len(painter.combinations) > 256
    for number, mask in enumerate(masks):
        has = np.array([number in combination for combination in painter.combinations])
        assert np.array_equal(has[painter.codes], mask)
