"""`precision: auto` on a CPU with bf16 instructions. Others emulate them, with the same values."""

import os
import re
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch

from segtrain.device import find_device, selection
from segtrain.errors import Interrupted
from segtrain.inference import forward
from segtrain.model import norm
from segtrain.planning.compute_budget import Job
from segtrain.step.tuning import Tuner
from tests.inference.builders import CPU, blobs, heard, segmenter, untrained, volume
from tests.training.builders import Events, config_of, saved_weights, train_only

CAPABLE = replace(CPU, has_bf16_instructions=True)
JOB = Job(2, (8, 8, 8), (4, 8))
IMAGE = volume(blobs((8, 8, 12)))


def clock(monkeypatch, **seconds):
    """Work takes as long as is given for its precision."""
    monkeypatch.setattr(Tuner, "time_step", lambda t: seconds[t.engine.execution.precision])
    monkeypatch.setattr(
        forward.Forward, "_timed", lambda f, *work: (f._run(*work), seconds[work[-1]])
    )


def corrupt_bf16(monkeypatch, change):
    real = norm.GroupNorm.forward

    def corrupted(self, input):
        return change(real(self, input)) if input.dtype == torch.bfloat16 else real(self, input)

    monkeypatch.setattr(norm.GroupNorm, "forward", corrupted)


FAULTS = {"is off by|are off by": lambda x: x.roll(1, -1), "BFloat16": lambda x: x.detach().numpy()}


@pytest.mark.parametrize(
    ("features", "in_onednn", "expected"),
    [
        ({"avx512_bf16": True}, True, True),
        ({"amx_bf16": True}, True, True),
        ({"avx512_bf16": True}, False, False),
        ({"avx512_f": True, "avx512_bf16": False}, True, False),
        ({"neon": True}, False, False),
    ],
)
def test_only_cpus_with_the_instructions_try_bf16(monkeypatch, features, in_onednn, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: in_onednn)
    device = find_device("cpu", "auto", Events())
    assert [device.may_try_bf16(asked) for asked in ("auto", "fp32")] == [expected, False]
    assert ("bf16" in device.name) == expected


@pytest.mark.parametrize(("seconds", "expected"), [(0.5, "bf16"), (2, "fp32")])
def test_the_faster_precision_is_taken(monkeypatch, seconds, expected):
    clock(monkeypatch, fp32=1, bf16=seconds)
    assert JOB.tuner(CAPABLE, "auto", Events()).engine.execution.precision == expected
    model, types = untrained(), []
    model.network.register_forward_hook(lambda _, __, logits: types.append(logits.dtype))
    found = heard(segmenter(model, device=CAPABLE, precision="auto"), IMAGE)
    assert types[-1] == (torch.bfloat16 if expected == "bf16" else torch.float32)
    np.testing.assert_allclose(found[1], heard(segmenter(model), IMAGE)[1], atol=0.03)


@pytest.mark.parametrize("message", FAULTS)
def test_bf16_that_is_wrong_or_fails_is_not_used(monkeypatch, message):
    clock(monkeypatch, fp32=1, bf16=0.5)
    corrupt_bf16(monkeypatch, FAULTS[message])
    events = Events()
    assert JOB.tuner(CAPABLE, "auto", events).engine.execution.precision == "fp32"
    predictor = segmenter(untrained(), device=CAPABLE, precision="auto", on_event=events.append)
    assert np.array_equal(heard(predictor, IMAGE)[1], heard(segmenter(untrained()), IMAGE)[1])
    assert len(re.findall(f"bf16 is not used: .*({message})", events.notes)) == 2


def test_a_first_scan_gets_the_same_mask_as_later_even_if_it_starts_blank(monkeypatch):
    clock(monkeypatch, fp32=1, bf16=0.5)
    hu = blobs((8, 8, 24))
    hu[..., :12] = 1
    predictor = segmenter(untrained(), device=CAPABLE, precision="auto")
    first, second = (heard(predictor, volume(hu))[1] for _ in range(2))
    assert np.array_equal(first, second)
    assert not np.array_equal(first, heard(segmenter(untrained()), volume(hu))[1])


def test_a_budget_in_steps_ignores_the_clock_and_resumes_to_the_bit(job, tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "_has_bf16_instructions", lambda: True)
    clock(monkeypatch, fp32=1, bf16=2)
    settings = ("train.steps=4", "train.batch_size=2")
    unbroken = train_only(config_of(job, tmp_path / "unbroken", *settings), events := Events())
    assert "with bf16): bf16" in events.notes

    clock(monkeypatch, fp32=2, bf16=1)
    config = config_of(job, tmp_path / "stopped", *settings)
    with pytest.raises(Interrupted):
        train_only(config, Events(lambda step: step == 1 and os.kill(os.getpid(), signal.SIGINT)))
    monkeypatch.delattr(Tuner, "try_bf16")  # The run has chosen.
    assert torch.equal(saved_weights(train_only(config)), saved_weights(unbroken))


def test_a_run_that_moves_to_another_cpu_goes_on_in_fp32(job, tmp_path, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(selection, "_has_bf16_instructions", lambda: True)
        train_only(config_of(job, tmp_path, "train.steps=1"))
    train_only(config_of(job, tmp_path, "train.steps=2"), events := Events())
    assert "): fp32" in events.notes
