"""`--overlap auto`: one pass over every voxel, and overlapping windows only near foreground."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from segtrain.errors import InputError
from segtrain.events import Progress
from segtrain.inference import windows
from segtrain.inference.segmenter import InferenceOptions
from segtrain.inference.windows import Placement, Windows
from segtrain.plan import Interpolation, NnunetPreprocessing
from segtrain.planning.memory import Tally
from tests.inference.builders import CPU, heard, make_plan, segmenter, thresholding, volume

SURE = ((0, 0), (10, -10), (-1, -30))  # The organ is above 100 HU, and 1 HU is clearly background.
WINDOW = (16, 16, 16)


@pytest.fixture(scope="class", params=[0, 9], ids=["staggered", "sparse"])
def first_pass(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("segtrain.inference.windows.MAX_SPARSE_FRACTION", request.param)
        yield


def adaptive(*models, **options):
    return segmenter(*models, overlap="auto", **options)


def telling_windows_apart(lines=SURE, **options):
    """A thresholding model whose logits also depend a little on the position in the window."""
    model = thresholding(lines, **options)

    def tilt(_, inputs, logits):
        count = torch.ones_like(logits[0, 0]).flatten().cumsum(0)
        ramp = (count / len(count) - 0.5).view(logits.shape[2:])
        return torch.cat([logits[:, :-1] + ramp, logits[:, -1:]], 1)

    model.network.register_forward_hook(tilt)
    return model


def specks(shape, places):
    hu = np.ones(shape, np.int16)
    for place in places:
        hu[tuple(np.mod(place, shape))] = 201
    return hu


def patches_seen(model):
    seen = []
    model.network.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    return seen


@torch.no_grad()
def scores(predictor, hu, place):
    slices = predictor.scores(volume(hu), *predictor.grids(volume(hu)), place)
    return torch.stack(list(slices)).numpy().transpose(2, 1, 0, 3)


@pytest.mark.usefixtures("first_pass")
@given(
    st.tuples(st.integers(1, 60), st.integers(40, 70), st.integers(1, 60)),
    st.tuples(*[st.sampled_from([3, 15, 16, 20])] * 3),
    st.sampled_from([None, 1, 3]),
    st.lists(st.tuples(*[st.integers(0, 69)] * 3), max_size=3),
    st.builds(Placement, st.integers(1, 9), st.sampled_from(["host", "disk"]), st.integers(1, 5)),
)
@example((52, 52, 52), (16, 16, 16), None, [(13, 13, 13), (38, 26, 24)], Placement(4, "host"))
@example((52, 52, 49), (16, 16, 16), None, [(8, 16, 48)], Placement(2, "disk"))
@example((64, 64, 9), (16, 16, 16), 3, [(13, 13, 5)], Placement(8, "host", 4))
@settings(max_examples=12)
def test_foreground_has_the_scores_of_half_overlap_in_any_placement(
    shape, patch, slices, places, place
):
    # Few enough windows to be quick: the scan is smaller along an axis whose windows are.
    shape = [min(size, 4 * side) for size, side in zip(shape, patch[::-1], strict=True)]
    shape[2] = min(shape[2], 9) if slices else shape[2]
    model, hu = telling_windows_apart(patch=patch, slices=slices), specks(shape, places)
    found = scores(adaptive(model), hu, place)
    expected = scores(segmenter(model, overlap=0.5), hu, place)
    # The tilt spans 1, and the first pass weighs a thousandth.
    np.testing.assert_allclose(found[hu > 1], expected[hu > 1], atol=1e-3)
    np.testing.assert_allclose(found[..., -1], expected[..., -1], atol=1e-3)  # It has no tilt.
    assert np.array_equal(found.argmax(-1), hu > 1)
    np.testing.assert_allclose(found, scores(adaptive(model), hu, Placement(1, "host")), atol=1e-4)


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize(
    ("slices", "shape", "places", "count"),
    [
        # Of 5^3 windows, 3^3 cover the scan, 2^3 lie on their corners, and 4 at each side.
        (None, (48, 48, 48), [], 59),
        (None, (48, 48, 48), [(24, 24, 24)], 59 + 6),  # Two of a voxel's eight are among them.
        (3, (48, 48, 4), [], 4 * (3**2 + 2**2)),
        (3, (48, 48, 4), [(24, 24, 2)], 4 * (3**2 + 2**2) + 2),
    ],
)
def test_only_windows_that_touch_foreground_are_added(activation, slices, shape, places, count):
    lines = SURE if activation == "softmax" else SURE[1:]
    model = thresholding(lines, patch=WINDOW, slices=slices, activation=activation)
    seen, hu = patches_seen(model), specks(shape, places)
    assert np.array_equal(adaptive(model).segment(volume(hu)).codes, hu > 1)
    assert sum(seen) == count


def test_an_imported_nnunet_model_runs_all_its_windows():
    model = thresholding(SURE, patch=WINDOW)
    linear = Interpolation(order=1)
    nnunet = NnunetPreprocessing(file_axes=(2, 1, 0), image=linear, scores=linear)
    plan = model.plan.replace(preprocessing=model.plan.preprocessing.replace(nnunet=nnunet))
    seen = patches_seen(model)
    adaptive(replace(model, plan=plan)).segment(volume(specks((48, 48, 48), [])))
    assert sum(seen) == 5**3


def test_a_large_scan_has_a_sparse_first_pass():
    model = thresholding(SURE, patch=(32, 32, 32))
    seen, hu = patches_seen(model), specks((144, 144, 144), [(64, 64, 64)])
    assert np.array_equal(adaptive(model).segment(volume(hu)).codes, hu > 1)
    assert sum(seen) == 5**3 + 8  # of 8^3


@pytest.mark.usefixtures("first_pass")
@given(st.tuples(*[st.integers(1, 100)] * 3), st.sampled_from([(16, 16, 16), (1, 20, 15)]))
def test_no_voxel_is_at_an_edge_of_all_its_first_windows(shape, window):
    """Trained networks can miss targets there. No overlap can help at the scan's own faces."""
    plan = make_plan(patch=window, slices=1 if window[0] == 1 else None)
    windows = Windows(shape, plan, "auto")
    fewest_borders, masks = np.full(shape, 4), []
    for batch in windows.rounds(1, CPU, lambda: np.zeros((len(masks), *window), bool), int):
        masks[:] = batch
        for one in masks:
            places = [span.in_scan for span in (one.slices, one.rows, one.columns)]
            borders = []
            for place, size, side in zip(places, shape, window, strict=True):
                along = np.arange(place.start, place.stop)
                is_low = (along < place.start + 2) & (place.start > 0)
                is_high = (along >= place.stop - 2) & (place.stop < size)
                borders.append((is_low | is_high) & (side > 1))
            there = fewest_borders[tuple(places)]
            np.minimum(there, sum(np.meshgrid(*borders, indexing="ij")), out=there)
    assert fewest_borders.max() <= 1


def test_a_target_with_low_odds_in_the_first_pass_gets_the_other_windows():
    model, hu = thresholding(SURE, patch=WINDOW), specks((48, 48, 48), [])
    hu[24, 24, 24] = 79  # odds of 0.12
    seen = patches_seen(model)
    assert not adaptive(model).segment(volume(hu)).codes.any()
    assert sum(seen) == 59 + 6


@pytest.mark.usefixtures("first_pass")
def test_an_ensembles_probabilities_and_uncertainty_are_those_of_half_overlap():
    hu = specks((52, 52, 52), [(8, 8, 8)])
    hu[7, 7, 7] = 99  # on which the models disagree
    others = ((0, 0), (10, -8), (-1, -30))
    models = [
        telling_windows_apart(patch=WINDOW),
        telling_windows_apart(others, patch=WINDOW),
        telling_windows_apart(others, patch=WINDOW, slices=3),
    ]
    found, expected = (heard(segmenter(*models, overlap=o), volume(hu)) for o in ("auto", 0.5))
    assert expected[2].max() > 0.05
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3)


@pytest.mark.parametrize(("slices", "total"), [(None, 4**3 + 6**3), (3, 52 * 6**2)])
def test_progress_completes_though_windows_are_skipped(monkeypatch, slices, total):
    monkeypatch.setattr("segtrain.inference.segmenter.LARGE_SCAN_VOXELS", 0)
    events, image = [], volume(specks((52, 52, 52), [(3, 12, 20)]))
    adaptive(thresholding(SURE, patch=WINDOW, slices=slices), on_event=events.append).segment(image)
    assert events[-1] == Progress("Windows", total, total)


@pytest.mark.parametrize("overlap", [-0.1, 0.95, math.nan, "half", None])
def test_an_invalid_overlap_is_refused(overlap):
    with pytest.raises(InputError, match=r"Give auto, or a fraction from 0 to 0\.9"):
        InferenceOptions(overlap=overlap)


@pytest.mark.usefixtures("first_pass")
@pytest.mark.parametrize("slices", [None, 3])
def test_tensor_memory_does_not_grow_with_the_scan(monkeypatch, slices):
    monkeypatch.setattr(windows, "CPU_BATCH_VOXELS", 1)
    predictor = adaptive(thresholding(SURE, patch=WINDOW, slices=slices))

    def peak_bytes(length):
        image = volume(specks((52, 52, length), [(20, 20, k) for k in range(0, length, 7)]))
        with Tally() as tally:
            predictor.segment(image)
        return tally.peak_bytes

    scores_of_one_slice = 4 * 3 * 52 * 52
    short, long = (12, 24) if slices else (88, 136)
    assert peak_bytes(long) - peak_bytes(short) < scores_of_one_slice
