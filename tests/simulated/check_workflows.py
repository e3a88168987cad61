"""The real train, validate and predict workflows on the simulated device."""

import gc

import nibabel
import numpy as np
import pytest
import torch

from segtrain import predict, train, validate
from segtrain.commands import selftest
from segtrain.data.phantoms import phantom
from segtrain.io import write_image
from segtrain.model.model_file import read_model
from segtrain.runs.folder import Run
from segtrain.runs.history import read_history
from segtrain.step import tuning
from segtrain.step.execution import StepPath
from segtrain.training.checkpoint import read_checkpoint
from tests.simulated_device import card, simulated
from tests.training.builders import (
    Events,
    config_of,
    relative_error,
    saved_weights,
    train_only,
)

DEVICE = simulated()
pytestmark = pytest.mark.usefixtures("as_the_default_device")
THIN = ("model.type=unet2.5d", "model.norm=batch", "train.patch=[16,16]", "train.optimizer=adam")
ONLY_DICE = ("loss.type=dice", "loss.weights=auto")  # It finds foreground within a few steps.
JOBS = {"fp16": THIN, "bf16": ("train.patch=[16,16,12]", "train.batch_size=2", *ONLY_DICE)}


@pytest.fixture(scope="module")
def trained(job, as_the_default_device):
    """By precision: the run, and after each step the waits so far and that step's peak."""

    def run(precision):
        readings = []

        def read(step):
            readings.append((card.waits, card.peak_bytes))
            DEVICE.reset_peak()

        settings = ("engine.device=auto", f"engine.precision={precision}", "train.steps=20")
        config = config_of(job, job.parent / precision, *settings, *JOBS[precision])
        train(config, on_event=Events(read))
        return Run(config.output / config.name), np.array(readings)

    return {precision: run(precision) for precision in JOBS}


@pytest.mark.parametrize("precision", JOBS)
def test_training_learns_in_flat_memory_and_waits_only_to_validate(trained, precision):
    run, readings = trained[precision]
    rows = read_history(run.history)
    assert read_checkpoint(run.checkpoint).execution.precision == precision
    assert (rows[0]["loss_scale"] > 1) == (precision == "fp16")
    assert np.mean([row["loss"] for row in rows[-5:]]) < np.mean([row["loss"] for row in rows[:5]])
    # Every other step validates, and waits for itself and for the score. The last one also saves.
    assert np.diff(readings[:-1, 0]).tolist() == [2, 0] * 9
    assert readings[10:, 1].max() <= 1.05 * readings[1:10, 1].max()
    assert len({row["memory_bytes"] for row in rows[12::2]}) == 1


@pytest.mark.parametrize("precision", JOBS)
def test_predictions_are_those_of_the_host(trained, job, tmp_path, precision):
    run, scan = trained[precision][0], job.parent / "data/imagesTs/new_scan.nii.gz"
    waits, masks = card.waits, []
    for device, own in (("auto", precision), ("cpu", "fp32")):
        predict(scan, run.folder, tmp_path / device, device=device, precision=own, tta=True)
        masks.append(nibabel.load(tmp_path / device / scan.name).get_fdata())
    assert card.waits > waits
    assert len(np.unique(masks[1])) > 1
    assert (masks[0] == masks[1]).mean() > 0.98


def test_the_peak_of_validation_does_not_grow_with_the_scan(trained, tmp_path):
    run, peaks = trained["fp16"][0], []
    for slices in (256, 128):  # Each is more than one batch of windows.
        image, mask = phantom(9, (16, 16, slices))
        write_image(tmp_path / f"{slices}/imagesTr/long_0000.nii.gz", image)
        write_image(tmp_path / f"{slices}/labelsTr/long.nii.gz", mask)
        gc.collect()
        DEVICE.reset_peak()
        before = card.used_bytes
        scans, masks = tmp_path / f"{slices}/imagesTr", tmp_path / f"masks_{slices}"
        predict(scans, run.folder, masks, precision="fp16")
        peaks.append(card.peak_bytes - before)
    assert peaks[1] == pytest.approx(peaks[0], rel=0.02)

    gc.collect()
    DEVICE.cap(card.used_bytes + peaks[0] // 2)
    network = read_model(run.model).network.to(DEVICE.handle)
    with pytest.raises(torch.OutOfMemoryError), torch.no_grad(), DEVICE.autocast("fp16"):
        network(torch.zeros(128, 1, 3, 16, 16, device=DEVICE.handle))  # The series as a batch.
    (tmp_path / "128/dataset.json").write_bytes(
        (run.folder.parents[1] / "data/dataset.json").read_bytes()
    )
    events = Events()
    capped = validate(
        run.folder, tmp_path / "128", tmp_path / "v", precision="fp16", on_event=events
    )
    assert "Out of memory. Continuing" in events.notes
    (scored,) = (capped.folder / "masks").iterdir()
    roomy = nibabel.load(next(masks.glob("long*"))).get_fdata()
    assert (nibabel.load(scored).get_fdata() == roomy).mean() > 0.999


def test_a_run_that_loses_memory_steps_down_and_resumes_there(job, tmp_path, monkeypatch):
    settings = ("engine.device=auto", "engine.precision=fp32", "train.steps=4", "train.patch=16")
    monkeypatch.setattr(tuning, "REPAID_AFTER_SECONDS", dict.fromkeys(StepPath.model_fields, 1e9))
    roomy = train_only(config_of(job, tmp_path / "roomy", *settings))

    def take_memory(step):
        if step == 2:
            DEVICE.cap(card.used_bytes + int(0.4 * (card.peak_bytes - card.used_bytes)))

    events = Events(take_memory)
    tight = train_only(config_of(job, tmp_path, *settings), events)
    assert "enough memory to validate" in events.notes
    assert "Out of memory. Redoing the step" in events.warnings
    assert relative_error(saved_weights(tight), saved_weights(roomy)) < 1e-4

    DEVICE.cap(DEVICE.memory_bytes)
    execution = read_checkpoint(tight.checkpoint).execution
    train_only(config_of(job, tmp_path, *settings, "train.steps=5"), events := Events())
    assert execution.micro_batch < 4
    assert f"Training on simgpu: {execution}," in events.notes


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return selftest.Bench(tmp_path_factory.mktemp("bench"), "auto", DEVICE)


@pytest.mark.parametrize("name", [name for name in selftest.CHECKS if name != "training learns"])
def test_the_self_test_passes(bench, name):
    passed, detail = selftest.CHECKS[name](bench)
    assert passed, detail
