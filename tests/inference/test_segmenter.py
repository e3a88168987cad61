from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from segtrain.data.preprocessing import Frame, working_slices
from segtrain.errors import InputError, SegtrainError
from segtrain.events import Note, Progress, WarningEvent
from segtrain.geometry import Orientation, Volume
from segtrain.inference import resampling, windows
from segtrain.inference.windows import Placement
from segtrain.planning.memory import Tally
from tests.inference.builders import (
    CPU,
    blobs,
    make_plan,
    normalised,
    resampled,
    segmenter,
    thresholding,
    untrained,
    volume,
    whole_volume_logits,
)

TIE = 1e-4
HU = blobs((13, 11, 18))
shapes = st.tuples(*[st.integers(1, 19)] * 3)
patches = st.tuples(*[st.sampled_from([4, 6, 8, 12])] * 3)
spacings = st.tuples(st.floats(0.6, 2), st.floats(0.6, 2), st.floats(2, 3))
orientations = st.builds(
    Orientation, st.permutations(range(3)).map(tuple), st.sets(st.integers(0, 2)).map(tuple)
)


@torch.no_grad()
def streamed(predictor, image, batch=3, slab="host"):
    slices = predictor.scores(image, *predictor.grids(image), Placement(batch, slab))
    return torch.stack(list(slices)).movedim(-1, 0)


def reference(model, hu=HU):
    return whole_volume_logits(model.network, model.plan, normalised(hu))


def reference_on_source(model, image):
    frame = Frame.of(image, model.plan.preprocessing)
    slices = working_slices(image, frame, model.plan.preprocessing.channels)
    logits = whole_volume_logits(model.network, model.plan, torch.stack(list(slices), 1).float())
    return resampled(logits, image.grid.shape)


def assert_winners(codes, logits):
    chosen = np.take_along_axis(logits, codes[None].astype(int), 0)[0]
    assert (logits.max(0) - chosen).max() < TIE


def assert_close(scores, expected):
    torch.testing.assert_close(scores, expected, atol=1e-4, rtol=0)


@given(
    shapes,
    patches,
    st.sampled_from([None, 1, 3, 5]),
    st.sampled_from([0, 0.25, 0.5, 0.7]),
    st.integers(1, 9),
    st.sampled_from(["host", "disk"]),
)
@example((17, 9, 35), (8, 6, 12), None, 0.5, 4, "disk")
@example((17, 9, 1), (8, 6, 12), 5, 0.5, 2, "host")
def test_streamed_scores_equal_monais(shape, patch, slices, overlap, batch, slab):
    model, hu = untrained(patch=patch, slices=slices), blobs(shape)
    scores = streamed(segmenter(model, overlap=overlap), volume(hu), batch, slab)
    assert_close(scores, whole_volume_logits(model.network, model.plan, normalised(hu), overlap))


@pytest.mark.parametrize("slices", [None, 3])
def test_each_channel_reaches_the_network(slices):
    model, other = untrained(slices=slices, channels=("a", "b")), blobs(HU.shape, seed=1)
    image = torch.cat([normalised(HU), normalised(other)])
    scores = streamed(segmenter(model), volume(np.stack([HU, other])))
    assert_close(scores, whole_volume_logits(model.network, model.plan, image))


@pytest.mark.parametrize("dense_above", [0, 1], ids=["every voxel", "boundaries only"])
@given(shapes, patches, spacings, orientations, st.sampled_from([None, 3]))
def test_labels_equal_those_of_resampling_every_score(
    dense_above, shape, patch, spacing_mm, turn, slices
):
    model = untrained(patch=patch, slices=slices, spacing_mm=(2.4, 1.3, 1.3))
    image = volume(blobs(shape), spacing_mm)
    stored = Volume(turn.apply(image.array), turn.apply_to_grid(image.grid))
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(resampling, "MAX_BOUNDARY_FRACTION", dense_above)
        labels = segmenter(model).segment(stored)
    assert labels.grid is stored.grid
    assert_winners(turn.undo(labels.codes), reference_on_source(model, image))


@pytest.mark.parametrize("arrangement", ["exclusive", "nested", "overlapping"])
def test_sigmoid_classes_are_where_their_resampled_logits_are_positive(arrangement):
    options = {"activation": "sigmoid", "arrangement": arrangement, "spacing_mm": (1.4, 0.7, 1.6)}
    model = untrained(seed=1, **options)
    model.network.head.conv.bias.data -= reference(model).flatten(1).median(1).values
    logits = reference_on_source(model, volume(HU))
    first, second = logits > 0
    assert len(np.unique(first + 2 * second)) == 4
    expected = {"exclusive": first & ~second, "nested": first | second, "overlapping": first}
    labels, clear = segmenter(model).segment(volume(HU)), np.abs(logits).min(0) > TIE
    assert np.array_equal(labels.mask(0)[clear], expected[arrangement][clear])
    assert np.array_equal(labels.mask(1)[clear], second[clear])


def test_an_empty_border_is_background_and_changes_nothing_inside():
    predictor = segmenter(untrained(spacing_mm=(1.5, 1.5, 1.5)))
    border = ((3, 0), (1, 4), (2, 5))
    expected = np.pad(predictor.segment(volume(HU)).codes, border)
    assert expected.any()
    assert np.array_equal(predictor.segment(volume(np.pad(HU, border))).codes, expected)


def test_an_ensemble_is_the_mean_of_its_members_whatever_their_patches():
    models = [untrained(0), untrained(1), untrained(2, patch=(4, 12, 6)), untrained(3, slices=3)]
    expected = torch.stack([reference(model) for model in models]).mean(0)
    assert_close(streamed(segmenter(*models), volume(HU)), expected)


@pytest.mark.parametrize(
    ("difference", "named"),
    [
        ({"values": (3, 8)}, r"classes \(organ=3, lesion=7 and organ=3, lesion=8\)"),
        ({"channels": ("ct", "pet")}, "channels"),
        ({"activation": "sigmoid"}, r"loss.activation \(softmax and sigmoid\)"),
    ],
)
def test_models_that_cannot_be_combined_are_refused_with_the_difference(difference, named):
    with pytest.raises(InputError, match=named):
        segmenter(untrained(), untrained(**difference))


@pytest.mark.parametrize(
    ("mirror", "slices", "flips"),
    [
        (("LR",), None, [[], [4]]),
        (("AP", "SI"), None, [[], [2], [3], [2, 3]]),
        (("SI",), 3, [[], [2]]),
        ((), None, [[]]),
    ],
)
def test_tta_mirrors_only_along_the_axes_that_training_mirrored(mirror, slices, flips):
    model, events = untrained(mirror=mirror, slices=slices), []

    def mirrored(patches):
        return sum(model.network(patches.flip(axes)).flip(axes) for axes in flips) / len(flips)

    scores = streamed(segmenter(model, tta=True, on_event=events.append), volume(HU))
    assert_close(scores, whole_volume_logits(mirrored, model.plan, normalised(HU)))
    assert any("TTA changes nothing" in event.message for event in events) == (not mirror)


def test_tta_follows_the_anatomy_of_a_sagittal_scan():
    model, image = untrained(mirror=("LR",)), volume(HU[:8, :8, :8], (3, 1, 1))
    predictor = segmenter(model, tta=True)
    mirrored = streamed(predictor, replace(image, array=image.array[:, ::-1]))
    assert_close(mirrored.flip(1), streamed(predictor, image))


def fail_above(model, most_windows):
    def check(_, inputs):
        if len(inputs[0]) > most_windows:
            raise torch.OutOfMemoryError("out of memory")

    return model.network.register_forward_pre_hook(check)


def test_running_out_of_memory_falls_back_once_for_all_scans():
    model, events = untrained(), []
    logits = resampled(reference(model), HU.shape)
    fail_above(model, 2)
    predictor = segmenter(model, on_event=events.append)
    assert_winners(predictor.segment(volume(HU)).codes, logits)
    assert "2 windows at a time" in events[-1].message
    events.clear()
    assert_winners(predictor.segment(volume(HU)).codes, logits)
    assert events == []


def test_when_nothing_fits_it_says_so_and_the_next_scan_starts_afresh():
    model, events = thresholding(), []
    hook, predictor = fail_above(model, 0), segmenter(model, on_event=events.append)
    with pytest.raises(SegtrainError, match="even one window at a time"):
        predictor.segment(volume(HU))
    assert "on the disk" in events[-1].message
    hook.remove()
    assert np.array_equal(predictor.segment(volume(HU)).codes, np.digitize(HU, [50, 150]))


def test_a_slab_too_large_for_the_memory_goes_to_disk_and_leaves_nothing(tmp_path):
    scratch, small = tmp_path / "scratch", replace(CPU, memory_bytes=10_000)
    labels = segmenter(thresholding(), device=small, scratch=scratch).segment(volume(HU))
    assert np.array_equal(labels.codes, np.digitize(HU, [50, 150]))
    assert list(scratch.iterdir()) == []


@pytest.mark.parametrize(
    ("kind", "device_gib", "slab_gib", "places"),
    [
        ("cuda", 16, 1, ["device", "host", "disk"]),
        ("cuda", 4, 3, ["host", "disk"]),
        ("cuda", 4, 20, ["disk"]),
        ("cpu", 12, 5, ["host", "disk"]),
        ("cpu", 4, 5, ["disk"]),
    ],
)
def test_the_slab_goes_where_it_fits(monkeypatch, kind, device_gib, slab_gib, places):
    monkeypatch.setattr(windows, "free_host_bytes", lambda: 16 * 2**30)
    device = replace(CPU, handle=torch.device(kind), memory_bytes=device_gib * 2**30)
    plan = untrained(patch=(128, 128, 128)).plan
    options = windows.placements([plan], slab_gib * 2**30, 2**20, device, "fp16")
    assert [option.slab for option in options if option.window_batch == 1] == places
    assert options[0].window_batch == (4 if kind == "cuda" else 1)


@pytest.mark.parametrize(("side", "batch"), [(32, 4), (48, 2), (96, 2), (128, 1)])
def test_on_a_cpu_only_large_windows_have_a_batch_of_one(side, batch):
    plan = untrained(patch=(side, side, side)).plan
    device = replace(CPU, memory_bytes=8 * 2**30)
    assert windows.placements([plan], 2**20, 2**20, device, "fp32")[0].window_batch == batch


@pytest.mark.parametrize(("device_gib", "classes"), [(8, 3), (16, 30), (80, 30), (1000, 600)])
def test_slabs_and_batches_fit_the_gpu_and_32_bit_indices(device_gib, classes):
    device = replace(CPU, handle=torch.device("cuda"), memory_bytes=device_gib * 2**30)
    plan = untrained(patch=(128, 128, 128)).plan
    plan = plan.replace(network=plan.network.replace(out_channels=classes))
    slab_bytes = windows.slab_bytes(plan, (200, 273, 273), "auto")
    slice_bytes = windows.slice_bytes([plan], 273**2, 512**2)
    first, *later = windows.placements([plan], slab_bytes, slice_bytes, device, "fp16")
    batch_bytes = first.window_batch * windows.window_bytes(plan, "fp16")
    assert first.thickness > 1
    assert slab_bytes + first.thickness * slice_bytes + batch_bytes <= device.available_bytes
    assert classes * max(first.thickness * 512**2, first.window_batch * 128**3) < 2**31
    assert Placement(1, "device", 1) in later


def thirty_class_plan():
    plan = make_plan(patch=(128, 128, 128))
    top, below = plan.network.stages
    stages = (top.replace(features=32), below.replace(features=64))
    return plan.replace(network=plan.network.replace(out_channels=30, stages=stages))


def test_a_slab_over_half_of_the_gpu_stays_there_beside_a_smaller_batch():
    device = replace(CPU, handle=torch.device("cuda"), memory_bytes=16 * 2**30)
    plan = thirty_class_plan()
    slab_bytes = windows.slab_bytes(plan, (300, 512, 512), "auto")
    slice_bytes = windows.slice_bytes([plan], 512**2, 512**2)
    assert slab_bytes > device.available_bytes / 2
    first = windows.placements([plan], slab_bytes, slice_bytes, device, "bf16")[0]
    assert (first.slab, first.window_batch) == ("device", 2)
    batch_bytes = first.window_batch * windows.window_bytes(plan, "bf16")
    assert slab_bytes + first.thickness * slice_bytes + batch_bytes <= device.available_bytes


@pytest.mark.parametrize(("overlap", "depth", "channels"), [("auto", 255, 31), (0.5, 128, 30)])
def test_the_slabs_estimate_has_the_depth_that_the_overlap_needs(overlap, depth, channels):
    score_bytes = 4 * channels * depth * 512**2
    estimate = windows.slab_bytes(thirty_class_plan(), (300, 512, 512), overlap)
    assert score_bytes < estimate < 1.1 * score_bytes  # The rest is the image.


def test_scores_that_overflow_fp16_are_recomputed_in_fp32():
    model, events = thresholding(((0, 0), (1e5, -5e4), (2e5, -2e5))), []
    labels = segmenter(model, precision="fp16", on_event=events.append).segment(volume(HU))
    assert np.array_equal(labels.codes, np.digitize(HU, [50, 150]))
    assert [type(event) for event in events if "fp32" in event.message] == [Note, WarningEvent]


def test_a_diverged_model_gives_an_error_and_no_mask():
    with pytest.raises(SegtrainError, match="not finite"):
        segmenter(thresholding(((0, 0), (np.nan, 0), (0, 0)))).segment(volume(HU))


def test_slices_are_finished_while_the_scan_is_still_being_read():
    model, seen = untrained(), []
    model.network.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    predictor, image = segmenter(model), volume(blobs((8, 8, 200)))
    with torch.no_grad():
        next(predictor.scores(image, *predictor.grids(image), Placement(1, "host")))
    assert sum(seen) == 2


def test_progress_counts_windows_and_ends_though_the_last_slices_are_not_needed(monkeypatch):
    monkeypatch.setattr("segtrain.inference.segmenter.LARGE_SCAN_VOXELS", 0)
    model, events = untrained(slices=1, spacing_mm=(1, 1, 1)), []
    fail_above(model, 1)
    segmenter(model, on_event=events.append).segment(volume(blobs((12, 8, 2)), (1, 1, 5)))
    shown = [(event.done, event.total) for event in events if isinstance(event, Progress)]
    assert shown == [(done, 20) for done in range(1, 21)]


@pytest.mark.parametrize("slices", [None, 3])
def test_tensor_memory_does_not_grow_with_the_scan(monkeypatch, slices):
    monkeypatch.setattr(windows, "CPU_BATCH_VOXELS", 1)
    monkeypatch.setattr(windows, "CPU_PAIRED_VOXELS", 0)
    predictor = segmenter(untrained(patch=(8, 32, 32), slices=slices))

    def peak_bytes(length):
        image = volume(blobs((32, 32, length)))
        with Tally() as tally:
            predictor.segment(image)
        return tally.peak_bytes

    scores_of_one_slice = 4 * 3 * 32 * 32
    assert peak_bytes(48) - peak_bytes(16) < scores_of_one_slice
