"""Ensembles with different working grids, compared with each model's whole-volume logits."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from scipy import ndimage
from scipy.special import softmax

from segtrain.data.preprocessing import Frame, working_slices
from segtrain.errors import InputError, SegtrainError
from segtrain.events import Progress
from segtrain.geometry import Orientation, Volume
from segtrain.inference import windows
from segtrain.inference.resampling import ScanBox
from segtrain.inference.streaming import resliced
from segtrain.planning.memory import Tally
from tests.inference.builders import (
    CPU,
    blobs,
    heard,
    segmenter,
    thresholding,
    unlike_models,
    untrained,
    volume,
    whole_volume_logits,
)
from tests.inference.test_segmenter import assert_winners, orientations
from tests.io.builders import AXIS_ORDERS

HU = blobs((10, 9, 12))


def logits_alone(model, image):
    """Return one model's logits as (output, i, j, k), resampled by scipy, NaN outside its crop."""
    frame = Frame.of(image, model.plan.preprocessing)
    slices = working_slices(image, frame, model.plan.preprocessing.channels)
    logits = whole_volume_logits(model.network, model.plan, torch.stack(list(slices), 1).float())
    zoom = (1, *np.divide(frame.box_shape, frame.shape))
    whole = np.full((len(logits), *image.grid.shape), np.nan)
    frame.view(whole)[...] = ndimage.zoom(logits, zoom, order=1, mode="nearest", grid_mode=True)
    return whole


@given(orientations)
@settings(max_examples=4)
def test_different_models_give_the_mean_of_their_logits_on_the_scans_grid(turn):
    models, image = unlike_models(), volume(HU)
    image = Volume(turn.apply(image.array), turn.apply_to_grid(image.grid))
    expected = np.mean([logits_alone(model, image) for model in models], axis=0)
    predictor = segmenter(*models)
    assert len(predictor.grids(image)) == 3
    assert_winners(predictor.segment(image).codes, expected)
    np.testing.assert_allclose(heard(predictor, image)[1], softmax(expected, 0)[1:], atol=1e-4)


def test_each_voxel_is_decided_by_the_models_whose_crops_hold_it(monkeypatch):
    frame_of = Frame.of

    def cropped(image, spec):
        frame = frame_of(image, spec)
        if spec.slice_axis == "SI":
            return replace(frame, box=(slice(0, 11), slice(1, 9), slice(0, 10)), shape=(7, 7, 13))
        if spec.slice_axis == "LR":
            return replace(frame, box=(slice(3, 6), slice(3, 6), slice(3, 6)), shape=(4, 4, 4))
        flipped = Orientation(frame.orientation.order, (0, 2))
        return replace(frame, orientation=flipped, box=(slice(1, 8), slice(2, 10), slice(2, 9)))

    monkeypatch.setattr(Frame, "of", cropped)
    models = [untrained(n, slice_axis=axis) for n, axis in enumerate(("SI", "AP", "LR"))]
    image = volume(HU)
    alone = np.ma.masked_invalid([logits_alone(model, image) for model in models])
    assert np.bincount(alone[:, 0].count(0).ravel()).tolist() == [200, 880 - 392, 392 - 27, 27]
    expected = np.nan_to_num(softmax(alone.mean(0).filled(np.nan), 0))
    for order in (models, models[::-1]):
        codes, probabilities, *_ = heard(segmenter(*order), image)
        np.testing.assert_allclose(probabilities, expected[1:], atol=1e-4)
        assert np.array_equal(codes, expected.argmax(0))


def test_a_model_that_crops_the_air_does_not_erase_what_another_finds_there():
    hu = np.full((12, 12, 12), -1000, np.float32)
    hu[7:10, 7:10, 7:10], hu[1:3, 1:3, 1:3] = 100, -600
    finder = thresholding(lines=((0, 0), (1, 8), (0, -9)))
    spec = finder.plan.preprocessing.replace(air_channel=0)
    cropping = replace(finder, plan=finder.plan.replace(preprocessing=spec))
    assert segmenter(cropping).segment(volume(hu)).codes.sum() == 27
    assert np.array_equal(segmenter(cropping, finder).segment(volume(hu)).codes, hu > -1000)


def test_crops_that_do_not_overlap_are_refused():
    frame = Frame.of(volume(HU), untrained().plan.preprocessing)
    whole = ScanBox.spanned_by(frame, frame.orientation)
    one, other = whole.slab(slice(0, 6)), whole.slab(slice(6, 12))
    with pytest.raises(InputError, match="do not overlap"):
        one.intersection(other)


def test_slices_are_reoriented_into_all_48_axis_orders(tmp_path):
    scores = torch.arange(120.0).view(3, 4, 5, 2)
    for order in AXIS_ORDERS:
        axes, signs = np.asarray(order, int).T
        turn = Orientation(tuple(axes.tolist()), tuple(np.flatnonzero(signs < 0).tolist()))
        slices = list(resliced(iter(scores), scores.shape, turn, CPU, tmp_path))
        expected = turn.apply(scores.movedim(-1, 0).numpy())
        assert np.array_equal(torch.stack(slices).movedim(-1, 0), expected)
    assert list(tmp_path.iterdir()) == []


def test_too_little_disk_space_for_reslicing_is_reported(tmp_path):
    slices = resliced(iter(()), (2**20, 2**20, 2**20, 3), Orientation((1, 0, 2), ()), CPU, tmp_path)
    with pytest.raises(SegtrainError, match="Free some disk space"):
        next(slices)


def test_progress_counts_the_windows_of_every_model(monkeypatch):
    monkeypatch.setattr("segtrain.inference.segmenter.LARGE_SCAN_VOXELS", 0)
    models, events = [untrained(), untrained(slices=1, slice_axis="LR")], []
    segmenter(*models, on_event=events.append).segment(volume(blobs((5, 8, 12))))
    assert events[-1] == Progress("Windows", 2 + 5 * 2, 2 + 5 * 2)


def test_tensor_memory_does_not_grow_with_the_scan(monkeypatch):
    monkeypatch.setattr(windows, "CPU_BATCH_VOXELS", 1)
    monkeypatch.setattr(windows, "CPU_PAIRED_VOXELS", 0)
    spacings = ((1, 1, 1), (2, 1.5, 1.5))
    predictor = segmenter(*(thresholding(patch=(8, 32, 32), spacing_mm=s) for s in spacings))

    def peak_bytes(length):
        image = volume(blobs((32, 32, length)))
        with Tally() as tally:
            predictor.segment(image)
        return tally.peak_bytes

    scores_of_one_slice = 4 * 3 * 32 * 32
    assert peak_bytes(88) - peak_bytes(56) < scores_of_one_slice
