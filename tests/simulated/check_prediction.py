"""Prediction on the simulated device: its operations, waits and memory, and its match to a CPU."""

import gc
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from segtrain.data.preprocessing import Frame, working_slices
from segtrain.device import Device, FastPathError
from segtrain.events import Note, Progress, WarningEvent
from segtrain.geometry import Volume
from segtrain.inference import windows
from segtrain.inference.decoding import NO_CALLBACKS, Callbacks
from segtrain.inference.probabilities import LEVELS
from segtrain.inference.windows import Placement
from segtrain.model import norm
from segtrain.plan import LabelSchema, Target
from tests.inference.builders import (
    CPU,
    blobs,
    heard,
    segmenter,
    thresholding,
    unlike_models,
    untrained,
    volume,
)
from tests.inference.test_adaptive_overlap import specks, telling_windows_apart
from tests.inference.test_segmenter import (
    HU,
    assert_close,
    assert_winners,
    fail_above,
    orientations,
    patches,
    reference,
    reference_on_source,
    shapes,
    spacings,
    streamed,
    thirty_class_plan,
)
from tests.simulated_device import KIND, Simulated, card

WRONG_NORMS = {
    "a little everywhere": lambda output: output + 0.3,
    "much in one voxel": lambda output: output.index_put_(ONE_VOXEL, output.max() * 20),
    "not a number": lambda output: output * math.nan,
}
ONE_VOXEL = (torch.tensor([0]),) * 5


class Fusing(Simulated):
    """Each download counts as a wait, however late it is read."""

    download_later = Device.download_later


def fusing(memory_bytes=2**30):
    return Fusing(torch.device(KIND, 0), memory_bytes, KIND)


DEVICE = fusing()


def count_outside_the_network(model, image, device, callbacks=NO_CALLBACKS):
    """Return the numbers of device operations and host waits, without the network's own."""
    predictor, counts = segmenter(model, device=device, precision="bf16"), np.zeros(2, int)

    def tally(sign):
        counts[:] += sign * np.array([card.operations, card.waits])

    model.network.register_forward_pre_hook(lambda *_: tally(1))
    model.network.register_forward_hook(lambda *_: tally(-1))
    tally(-1)
    predictor.segment(image, callbacks)
    tally(1)
    return counts.tolist()


def batch_shapes(model):
    seen = []
    model.network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape))
    return seen


def replace_fused_norm(monkeypatch, change=lambda output: output):
    """The list gets an entry for each fused norm that runs."""
    fused_norm, calls = norm.fused_norm, []

    def changed(*args):
        calls.append(args[0].dtype)
        return change(fused_norm(*args))

    monkeypatch.setattr(norm, "fused_norm", changed)
    return calls


@pytest.mark.parametrize(
    ("patch", "slices", "spacing_mm", "activation", "arrangement"),
    [
        ((128, 8, 8), None, 1.5, "softmax", "exclusive"),
        ((128, 8, 8), None, None, "sigmoid", "overlapping"),
        ((3, 16, 16), 3, 1.5, "sigmoid", "nested"),
        ((3, 8, 8), 3, None, "softmax", "exclusive"),
    ],
)
def test_300_slices_take_at_most_2500_operations_and_40_waits(
    monkeypatch, patch, slices, spacing_mm, activation, arrangement
):
    """The benchmark's CT at a sixteenth of its width, with as many windows and similar slabs."""
    monkeypatch.setattr(windows, "GPU_BATCH_VOXELS", windows.GPU_BATCH_VOXELS // 16**2)
    monkeypatch.setattr(windows, "MAX_THICKNESS", 16)
    options = {"activation": activation, "arrangement": arrangement, "slices": slices}
    model = untrained(patch=patch, spacing_mm=(spacing_mm,) * 3, **options)
    image, seen = volume(blobs((32, 32, 300)), (0.8, 0.8, 1)), batch_shapes(model)
    operations, waits = count_outside_the_network(model, image, DEVICE, Callbacks(lambda *_: None))
    assert len(seen) < operations <= 2500
    assert 0 < waits <= 40
    assert len(set(seen)) == 1


def test_a_slab_over_half_of_the_memory_does_not_wait_for_each_window(monkeypatch):
    """The benchmark's CT at native spacing, at a sixteenth of its width and with scaled memory."""
    monkeypatch.setattr(windows, "GPU_BATCH_VOXELS", windows.GPU_BATCH_VOXELS // 16**2)
    device = fusing(int(12.85 * 2**30) // 16**2)  # what a 16 GB GPU has available for tensors
    centres = np.linspace(-3, 2.8, 30)  # Each voxel gets the class with the nearest intensity.
    classes = [Target(name=f"c{n}", sources=[n], value=n) for n in range(1, 30)]
    labelling = LabelSchema(classes=classes, arrangement="exclusive")
    network = thirty_class_plan().network
    lines = [(centre, -(centre**2) / 2) for centre in centres]
    model = thresholding(lines, patch=(128, 8, 8), labelling=labelling, network=network)
    model = replace(model, plan=model.plan.replace(network=network))  # sized as for a real U-Net
    image = volume(blobs((32, 32, 300)))
    expected = np.abs(image.array[0, ..., None] / 100 - centres).argmin(-1)
    assert np.array_equal(segmenter(model, device=device).segment(image).codes, expected)
    _, waits = count_outside_the_network(model, image, device)
    assert waits <= 60  # for about 200 windows


@given(shapes, patches, spacings, orientations, st.sampled_from([None, 1, 3]))
@example((1, 1, 1), (4, 4, 4), (1, 1, 2), None, 3)
@example((9, 7, 75), (12, 4, 6), (1, 1, 2), None, None)
@example((9, 7, 75), (12, 4, 6), (1, 1, 3), None, 3)
@settings(max_examples=10)
def test_labels_and_probabilities_are_those_of_resampling_every_score(
    shape, patch, spacing_mm, turn, slices
):
    model = untrained(patch=patch, slices=slices, spacing_mm=(2.4, 1.3, 1.3))
    stored = image = volume(blobs(shape), spacing_mm)
    if turn:
        stored = Volume(turn.apply(image.array), turn.apply_to_grid(image.grid))
    logits, slabs = reference_on_source(model, image), {}
    callbacks = Callbacks(lambda place, levels: slabs.update({place.box[0].start: levels}))
    labels = segmenter(model, device=DEVICE).segment(stored, callbacks)
    assert_winners(turn.undo(labels.codes) if turn else labels.codes, logits)
    levels = np.concatenate(list(slabs.values()), 1)
    assert list(slabs) == np.cumsum([0, *(s.shape[1] for s in slabs.values())])[:-1].tolist()
    expected = torch.tensor(logits).softmax(0)[1:].numpy()
    np.testing.assert_allclose(levels.transpose(0, 3, 2, 1) / LEVELS, expected, atol=1e-4)


@pytest.mark.parametrize("arrangement", ["exclusive", "nested", "overlapping"])
def test_sigmoid_classes_are_those_of_the_cpu(arrangement):
    options = {"activation": "sigmoid", "arrangement": arrangement, "spacing_mm": (1.4, 0.7, 1.6)}
    model, image = thresholding(((1, 0.2), (-1, 0.4)), **options), volume(blobs((13, 11, 50)))
    expected, labels = (
        segmenter(model).segment(image),
        segmenter(model, device=DEVICE).segment(image),
    )
    assert len(np.unique(expected.codes)) > 1
    assert np.array_equal(labels.codes, expected.codes)
    assert np.array_equal(labels.members, expected.members)


@pytest.mark.parametrize("dtype", ["u1", "i2", ">i2", "u2", "u4", "i8", "f2", ">f4", "f8"])
def test_any_stored_type_reaches_the_device_as_one_that_it_supports(dtype):
    uploaded = []

    class Watched(Fusing):
        def upload(self, tensor):
            uploaded.append(tensor.dtype)
            return super().upload(tensor)

    model = untrained(spacing_mm=(1.5, 1.5, 1.5), scaling=None)
    stored = np.abs(HU).astype(dtype)[::-1, :, ::-1]
    stored.flags.writeable = False
    spec = model.plan.preprocessing
    frame, channels = Frame.of(volume(stored), spec), spec.channels
    slices = working_slices(volume(stored), frame, channels, Watched(DEVICE.handle, 0), 8)
    expected = working_slices(volume(stored.astype(np.float32)), frame, channels)
    assert torch.equal(torch.stack(list(slices)).cpu(), torch.stack(list(expected)))
    assert set(uploaded) <= {torch.uint8, torch.int16, torch.float32}


@pytest.mark.parametrize(
    "place", [Placement(16, "device", 4), Placement(2, "host"), Placement(1, "disk")]
)
def test_a_mixed_ensemble_with_tta_scores_as_on_the_cpu(place):
    models = [untrained(0, mirror=("LR",)), untrained(1, mirror=("LR",)), untrained(2, slices=3)]
    expected = streamed(segmenter(*models, tta=True), volume(HU[:8]))
    predictor = segmenter(*models, device=DEVICE, tta=True)
    with torch.no_grad():
        slices = list(predictor.scores(volume(HU[:8]), *predictor.grids(volume(HU[:8])), place))
    assert (slices[0].device == DEVICE.handle) == (place.slab == "device")
    assert_close(torch.stack(slices).cpu().movedim(-1, 0), expected)


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_different_working_grids_give_the_cpus_probabilities_and_uncertainty(activation):
    image = volume(blobs((9, 8, 40)))
    expected, found = (
        heard(segmenter(*unlike_models(activation=activation), device=device), image)
        for device in (CPU, DEVICE)
    )
    for ours, theirs in zip(found[1:], expected[1:], strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3)


@pytest.mark.parametrize("slices", [1, 12])
def test_a_one_class_softmax_model_gives_the_cpus_uncertainty(slices):
    image = volume(blobs((9, 8, slices)))
    found, expected = (
        heard(segmenter(untrained(values=(1,)), device=device), image) for device in (DEVICE, CPU)
    )
    for ours, theirs in zip(found[1:], expected[1:], strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3)


def test_progress_does_not_count_the_windows_that_fill_a_batch(monkeypatch):
    monkeypatch.setattr("segtrain.inference.segmenter.LARGE_SCAN_VOXELS", 0)
    events, image = [], volume(blobs((16, 8, 37)))
    predictor = segmenter(untrained(slices=3), device=DEVICE, on_event=events.append, overlap=0.5)
    predictor.segment(image)
    assert events == [Progress("Windows", done, 3 * 37) for done in (64, 101, 111)]


@pytest.mark.parametrize("slices", [None, 3])
@pytest.mark.parametrize("spacing_mm", [None, 0.6, 2])
def test_memory_is_flat_and_within_the_estimate(monkeypatch, slices, spacing_mm):
    monkeypatch.setattr(windows, "MAX_WINDOWS", 4)
    monkeypatch.setattr(windows, "MAX_THICKNESS", 4)
    model = thresholding(patch=(8, 24, 24), slices=slices, spacing_mm=(spacing_mm,) * 3)
    predictor, peaks, seen = segmenter(model, device=DEVICE), [], batch_shapes(model)
    for length in (72, 136):
        image = volume(blobs((32, 32, round(length * (spacing_mm or 1)))))
        gc.collect()
        DEVICE.reset_peak()
        before = card.used_bytes
        predictor.segment(image, Callbacks(lambda *_: None))
        peaks.append(card.peak_bytes - before)
    shape = Frame.of(image, model.plan.preprocessing).shape
    estimate = windows.slab_bytes(model.plan, shape, "auto")
    estimate += 4 * windows.slice_bytes([model.plan], math.prod(shape[1:]), 32 * 32)
    estimate += seen[-1][0] * windows.window_bytes(model.plan, "fp32")
    assert peaks[1] == pytest.approx(peaks[0], rel=0.02)
    assert estimate / 4 < peaks[1] < estimate


def test_running_out_of_memory_thins_the_slabs_and_then_moves_them_to_the_host():
    model, events, hu = thresholding(), [], blobs((40, 40, 20))
    predictor = segmenter(model, device=DEVICE, on_event=events.append)
    gc.collect()
    DEVICE.cap(card.used_bytes + 4 * 3 * 8 * 40 * 40)  # what the slab alone would take
    assert np.array_equal(predictor.segment(volume(hu)).codes, np.digitize(hu, [50, 150]))
    assert "32 windows and 16 slices at a time" in events[0].message
    assert "on the host" in events[-1].message


def test_a_memory_check_falls_back_and_does_not_fuse_norms(monkeypatch):
    model, calls = untrained(), replace_fused_norm(monkeypatch)
    fail_above(model, 8)
    assert segmenter(model, device=DEVICE).check_memory((40, 16, 16)) == Placement(8, "device", 4)
    assert calls == []


def test_an_overflow_in_the_last_slice_is_found():
    model, events = thresholding(((0, 0), (1e4, -5e3), (2e4, -2e4))), []
    hu = blobs((8, 8, 70)).clip(-199, 199)
    hu[0, 0, -1] = 999
    labels = segmenter(model, device=DEVICE, precision="fp16", on_event=events.append).segment(
        volume(hu)
    )
    assert events == [WarningEvent("The scores overflow in fp16. Continuing in bf16.")]
    assert (labels.codes == np.digitize(hu, [50, 150])).mean() > 0.99
    assert labels.codes[0, 0, -1] == 2


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_a_correct_fused_norm_is_verified_once_and_then_used(monkeypatch, precision):
    monkeypatch.setattr(windows, "MAX_WINDOWS", 8)
    model, events, calls = untrained(), [], replace_fused_norm(monkeypatch)
    seen = batch_shapes(model)
    options = {"device": DEVICE, "precision": precision, "overlap": 0.5}
    segmenter(model, on_event=events.append, **options).segment(volume(HU))
    assert events == []
    assert (len(seen), len(calls)) == (3 + 1, 3 * 3)  # three batches, and three norms
    assert model.network.encoder[1][0].conv.weight.is_contiguous(
        memory_format=torch.channels_last_3d
    )


@pytest.mark.parametrize("fault", WRONG_NORMS)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_wrong_fused_norm_is_reported_and_never_used(monkeypatch, fault, precision):
    monkeypatch.setattr(windows, "MAX_WINDOWS", 8)
    models, events = [untrained(0), untrained(1)], []
    options = {"device": DEVICE, "precision": precision}
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(Fusing, "no_triton_reason", "Triton is not installed")
        expected = segmenter(*models, **options).segment(volume(HU))
    calls = replace_fused_norm(monkeypatch, WRONG_NORMS[fault])
    labels = segmenter(*models, on_event=events.append, **options).segment(volume(HU))
    assert [type(event) for event in events] == [WarningEvent]
    assert "different scores from plain torch" in events[0].message
    assert len(calls) == 3
    assert (labels.codes == expected.codes).mean() > 0.99


def test_blank_windows_do_not_verify_a_fused_norm(monkeypatch):
    monkeypatch.setattr(windows, "MAX_WINDOWS", 1)
    model, events, hu = untrained(), [], blobs((8, 8, 24))
    hu[..., :8] = 1
    calls = replace_fused_norm(monkeypatch, lambda output: output + 0.3 * (len(calls) > 3))
    segmenter(model, device=DEVICE, on_event=events.append).segment(volume(hu))
    assert [type(event) for event in events] == [WarningEvent]


@pytest.mark.parametrize("good_calls", [0, 4], ids=["while verified", "later"])
def test_a_fused_norm_that_cannot_run_gives_a_note_and_plain_scores(monkeypatch, good_calls):
    def fail(output):
        if len(calls) > good_calls:
            raise FastPathError("Triton failed: no compiler.")
        return output

    model, events, calls = untrained(), [], replace_fused_norm(monkeypatch, fail)
    expected = reference(model)
    scores = streamed(segmenter(model, device=DEVICE, on_event=events.append), volume(HU))
    assert_close(scores, expected)
    assert [type(event) for event in events] == [Note]
    assert "Triton failed: no compiler." in events[0].message
    assert len(calls) == good_calls + 1


@pytest.mark.parametrize("slices", [None, 3])
def test_an_adaptive_overlap_waits_once_a_layer_and_gives_the_cpus_scores(slices):
    model = telling_windows_apart(patch=(16, 16, 16), slices=slices)
    image = volume(specks((88, 88, 64), [(13, 13, 13), (60, 40, 50)]))
    expected = streamed(segmenter(model), image)
    predictor, waits = segmenter(model, device=DEVICE), card.waits
    with torch.no_grad():
        found = list(predictor.scores(image, *predictor.grids(image), Placement(64, "device", 16)))
    assert card.waits - waits == (4 if slices else 7)  # for thousands and hundreds of windows
    assert_close(torch.stack(found).cpu().movedim(-1, 0), expected)
