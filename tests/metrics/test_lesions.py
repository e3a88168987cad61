import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from segtrain.geometry import Orientation
from segtrain.metrics.scores import score_classes
from tests.metrics.builders import grid_of, label_map, voxels


def lesions_of(predicted, truth, **options):
    return score_classes(label_map(predicted, **options), label_map(truth, **options))[0].lesions


def line(text):
    return np.array([[[mark == "#" for mark in text]]])


@pytest.mark.parametrize(
    ("truth", "predicted", "found", "missed", "spurious", "f1"),
    [
        pytest.param("###.###", "#######", 1, 1, 0, 2 / 3, id="merged"),
        pytest.param("#######", "###.###", 1, 0, 1, 2 / 3, id="split"),
        pytest.param("###....", "...###.", 0, 1, 1, 0, id="touching, with no overlap"),
        pytest.param("#########.", "........##", 1, 0, 0, 1, id="an IoU of 1/10"),
        pytest.param("#########..", "........###", 0, 1, 1, 0, id="an IoU of 1/11"),
        pytest.param("#.#........", "###########", 0, 2, 1, 0, id="swamped"),
        # From the left, the IoUs are 2/6, 3/10 and 2/7 here, and 1/8, 6/11 and 2/9 below.
        pytest.param("######.##.", "##.#######", 2, 0, 0, 1, id="a chain that pairs off"),
        pytest.param("########.##", "#.#########", 1, 1, 1, 1 / 2, id="the best pair goes first"),
        pytest.param("#.#.#", ".....", 0, 3, 0, 0, id="nothing predicted"),
        pytest.param(".....", "#.#.#", 0, 0, 3, 0, id="nothing to find"),
        pytest.param(".....", ".....", 0, 0, 0, None, id="nothing at all"),
    ],
)
def test_counts_worked_out_on_paper(truth, predicted, found, missed, spurious, f1):
    expected = {"found": found, "missed": missed, "spurious": spurious, "f1": f1}
    assert lesions_of(line(predicted), line(truth)).to_json() == expected


def test_voxels_that_touch_at_a_face_edge_or_corner_are_one_lesion():
    shape = (3, 3, 3)
    for other in itertools.product(range(3), repeat=3):
        expected = 1 if max(other) < 2 else 2
        assert lesions_of(voxels(shape), voxels(shape, (0, 0, 0), other)).missed == expected


def test_sensitivity_is_by_the_diameter_of_a_sphere_of_that_volume():
    # Balls of 5, 10 and 20 mm hold 65.4, 523.6 and 4188.8 microlitres, and a voxel here holds 60.
    lengths = (1, 2, 8, 9, 69, 70)
    truth = line(".".join("#" * length for length in lengths))
    predicted = line(".".join(mark * n for mark, n in zip(".#.##.", lengths, strict=True)))
    sizes = lesions_of(predicted, truth, spacing_mm=(3, 4, 5)).by_size()
    assert [tuple(size.values()) for size in sizes] == [
        ([0, 5], 0, 1, 0),
        ([5, 10], 1, 1, 0.5),
        ([10, 20], 2, 0, 1),
        ([20, None], 0, 1, 0),
    ]


def test_a_component_on_ignored_voxels_is_not_spurious():
    truth = label_map(line("##....") + 2 * line("...###"))
    truth = replace(truth, members=np.array([[0], [1], [0]], bool), ignored=2)
    assert score_classes(label_map(line("##..##")), truth)[0].lesions.f1 == 1


def plain_counts(predicted, truth):
    """The same rule on labelled voxels, a pair at a time."""
    (ours, our_count), (theirs, their_count) = (
        ndimage.label(mask, np.ones((3, 3, 3))) for mask in (predicted, truth)
    )
    pairs = {
        (a, b): np.sum((ours == a) & (theirs == b)) / np.sum((ours == a) | (theirs == b))
        for a, b in set(zip(ours[predicted & truth], theirs[predicted & truth], strict=True))
    }
    found = 0
    while pairs and max(pairs.values()) >= 0.1:
        a, b = max(pairs, key=pairs.get)
        pairs = {pair: iou for pair, iou in pairs.items() if pair[0] != a and pair[1] != b}
        found += 1
    return found, their_count - found, our_count - found


@settings(max_examples=10)
@given(st.integers(0, 999), st.permutations(range(3)), st.sets(st.integers(0, 2)))
def test_counts_equal_those_from_scipys_labels_in_any_file_order(seed, order, flipped):
    shared, *own = np.random.default_rng(seed).normal(size=(3, 13, 17, 11))
    masks = [ndimage.gaussian_filter(shared + noise, 0.8) > 0.4 for noise in own]
    orientation = Orientation(tuple(order), tuple(flipped))
    lesions = lesions_of(
        *map(orientation.apply, masks), grid=orientation.apply_to_grid(grid_of(shared.shape))
    )
    assert (lesions.found, lesions.missed, lesions.spurious) == plain_counts(*masks)
    assert min(lesions.found, lesions.missed, lesions.spurious) > 0
