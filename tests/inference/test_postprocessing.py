import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from segtrain.geometry import Orientation
from segtrain.inference.postprocessing import keep_largest
from segtrain.labels import LabelMap
from tests.metrics.builders import grid_of, label_map, voxels

NESTED = [[0, 0], [1, 0], [1, 1]]


def line(codes, members):
    codes = np.array(codes, np.uint8).reshape(-1, 1, 1)
    codes.flags.writeable = False
    return LabelMap(codes, grid_of(codes.shape), np.array(members, bool))


@pytest.mark.parametrize(
    ("members", "codes", "classes", "expected"),
    [
        ([[0, 0], [1, 0], [0, 1]], [1, 0, 1, 1, 2, 0, 2], [0], [0, 0, 1, 1, 2, 0, 2]),
        (NESTED, [2, 0, 1, 2, 1], [0], [0, 0, 1, 2, 1]),
        (NESTED, [2, 1, 2, 2], [1], [1, 1, 2, 2]),
        (NESTED, [2, 2, 0, 1, 2, 1], [1, 0], [0, 0, 0, 1, 2, 1]),
        (NESTED, [2, 0, 1, 1], [0, 1], [0, 0, 1, 1]),
        (NESTED, [1, 0, 1], [1], [1, 0, 1]),
        (NESTED, [1, 0, 1], [], [1, 0, 1]),
    ],
)
def test_non_largest_components_lose_their_class_and_those_nested_in_it(
    members, codes, classes, expected
):
    assert keep_largest(line(codes, members), classes).codes.ravel().tolist() == expected


@pytest.mark.parametrize("spare_codes", [0, 252])
def test_a_new_combination_gets_a_new_code(spare_codes):
    members = [[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 1]] + [[0, 0, 0]] * spare_codes
    result = keep_largest(line([1, 1, 0, 2, 3], members), [0])
    classes = result.members[result.codes.ravel()].astype(int).tolist()
    assert classes == [[1, 0, 0], [1, 0, 0], [0, 0, 0], [0, 1, 0], [0, 1, 1]]


def test_voxels_that_share_a_corner_are_connected():
    diagonal = [(2, 2, 2), (3, 3, 3), (4, 4, 4)]
    result = keep_largest(label_map(voxels((5, 5, 5), (0, 0, 0), (0, 0, 1), *diagonal)), [0])
    assert np.array_equal(result.codes, voxels((5, 5, 5), *diagonal))


@given(st.permutations(range(3)), st.sets(st.integers(0, 2)))
def test_a_tie_does_not_depend_on_the_files_order(order, flipped):
    codes = voxels((4, 5, 6), (3, 0, 0), (0, 4, 0), (0, 0, 5))
    turn = Orientation(tuple(order), tuple(flipped))
    labels = label_map(turn.apply(codes), grid=turn.apply_to_grid(grid_of(codes.shape)))
    assert np.argwhere(turn.undo(keep_largest(labels, [0]).codes)).tolist() == [[3, 0, 0]]
