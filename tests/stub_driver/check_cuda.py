"""segtrain under torch's real CUDA allocator, graphs and compiler. scripts/check_cuda.sh runs this.

No kernel runs, so these checks are of memory, launches and failures, and never of values.
"""

import ctypes
import subprocess
import sys
from contextlib import closing

import pytest
import torch

from segtrain.commands import selftest
from segtrain.device import GIB, find_device
from segtrain.device.cuda import PINNED_BUFFER_BYTES, PINNED_BUFFERS
from segtrain.device.rules import CONTEXT_BYTES
from segtrain.events import ignore_event
from segtrain.inference.decoding import Callbacks
from segtrain.model.losses import count_true
from segtrain.planning.compute_budget import GPU_JOBS, Job
from segtrain.planning.memory import measure_peak
from segtrain.step.batches import Batches
from segtrain.step.execution import StepPath
from segtrain.training.recovery import Recovery
from tests.inference.builders import blobs, segmenter, untrained, volume
from tests.stub_driver import convolutions  # noqa: F401 (It registers itself.)
from tests.training.builders import Events, GivenBatches

MIB = 2**20
DRIVER = ctypes.CDLL("libcuda.so.1")
FASTEST = StepPath(fused=True, captured=True)


def counted(name):
    return ctypes.c_long.in_dll(DRIVER, name).value


@pytest.fixture
def device():
    found = find_device("cuda", "auto", ignore_event)
    yield found
    found.cap(found.memory_bytes)


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    found = find_device("cuda", "auto", ignore_event)
    return selftest.Bench(tmp_path_factory.mktemp("bench"), "cuda", found)


def stepping(job, device, precision, path):
    tuner = job.tuner(device, precision, ignore_event)
    tuner.engine.use(tuner.engine.execution, path)
    return tuner.engine, tuner.batch


def test_a_vgpu_with_no_virtual_memory_management_is_used():
    program = """
import ctypes, torch
ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), "has_virtual_memory").value = 0
from segtrain.device import find_device
for _ in range(2):
    device = find_device("auto", "auto", print)
    held = torch.zeros(2**30, device=device.handle)
print(device.name)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "Stub GPU\n", done.stderr


def test_other_gpus_get_expandable_segments(device):
    held = torch.empty(GIB, dtype=torch.uint8, device=device.handle)
    assert all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
    assert device.used_bytes() >= held.nbytes


def test_the_automatic_cap_leaves_memory_spare(device):
    device.tune("bf16", True, ignore_event)
    held = []
    with pytest.raises(torch.OutOfMemoryError):
        held.extend(torch.empty(40 * MIB, dtype=torch.uint8, device="cuda") for _ in range(999))
    assert 400 * MIB < torch.cuda.mem_get_info()[0] < 1.1 * GIB
    assert device.used_bytes() > device.memory_bytes - CONTEXT_BYTES - 100 * MIB


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("name", GPU_JOBS)
def test_a_whole_step_is_captured_and_never_makes_the_host_wait(device, name, precision):
    broken, escaped = counted("broken_captures"), counted("escaped_launches")
    engine, batch = stepping(GPU_JOBS[name], device, precision, FASTEST)
    engine.step(batch, 1e-3)
    # Torch fills its generator's seed and offset as the capture begins, on the capturing stream.
    assert (counted("broken_captures"), counted("escaped_launches")) == (broken, escaped)
    replays, waits = counted("replays"), counted("waits")
    for _ in range(3):
        engine.launch(batch, 1e-3)
    assert (counted("replays"), counted("waits")) == (replays + 3, waits)


def test_giving_up_a_graph_releases_its_memory(device):
    engine, batch = stepping(GPU_JOBS["128^3"], device, "bf16", FASTEST)
    before = counted("device_bytes")
    engine.step(batch, 1e-3)
    assert counted("device_bytes") > before + 2 * GIB
    engine.use(engine.execution, engine.path.simpler())
    assert counted("device_bytes") < before + 200 * MIB
    assert counted("live_graphs") == 0


def test_a_broken_capture_leaves_the_run_its_memory(device):
    engine, batch = stepping(GPU_JOBS["small 3D"], device, "bf16", FASTEST)
    before = device.reserved_bytes()
    device.reset_peak()
    engine.step(batch, 1e-3)
    engine.free_graph()
    device.cap(int(1.5 * device.peak_bytes()))

    def wait_in_a_capture(*_):
        if torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()

    def uploaded(_):
        device.upload(torch.zeros(batch.images.shape))
        return batch

    engine.network.head.register_forward_hook(wait_in_a_capture)
    recovery = Recovery(engine, GivenBatches(uploaded), [], events := Events())
    for step in range(30):
        recovery.step(step, 1e-3)
    assert "A captured step failed" in events.notes
    assert (events.warnings, engine.path) == ("", StepPath(fused=True))
    assert device.reserved_bytes() < before + 200 * MIB


@pytest.mark.filterwarnings("default::UserWarning")  # The compiler warns of its own choices.
def test_a_run_compiles_once_though_its_cache_moves_to_the_device(bench):
    engine = bench.engine(bench.executions("auto")[0], FASTEST.replace(compiled=True))
    with closing(Batches(bench.sampler, bench.device)) as batches:
        engine.step(batches.at(0, 2), 1e-3)
        # The stub's values would fail the comparison with the host's patches.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "equal", lambda *_: True)
            batches.move_to_device(GIB, ignore_event)
        engine.free_graph()
        with torch.compiler.set_stance("fail_on_recompile"):
            engine.step(batches.at(1, 2), 1e-3)
        assert batches.free_device_cache()
    assert engine.path.parts == ["fused", "captured", "compiled"]


@pytest.mark.parametrize("check", ["every fallback saves memory", "the memory estimate holds"])
def test_the_self_tests_memory_checks_pass_beside_gaps_in_the_allocator(bench, check):
    pieces = [torch.empty(2 * MIB, dtype=torch.uint8, device="cuda") for _ in range(200)]
    del pieces[1::10], pieces[::2]
    passed, detail = selftest.CHECKS[check](bench)
    assert passed, detail


def test_counting_a_hundred_classes_makes_no_wider_copy(device):
    truth = torch.zeros(2, 104, 128**3, dtype=torch.bool, device=device.handle)
    assert measure_peak(lambda: count_true(truth), device) < 1.1 * truth.nbytes


@pytest.mark.parametrize("slices", [None, 3])
@pytest.mark.parametrize("values", [(1,), (1, 2, 3)])
def test_prediction_pins_only_its_fixed_pool(device, monkeypatch, slices, values):
    monkeypatch.setattr("segtrain.inference.decoding._Decoder.paint", lambda _, __, wait: wait())
    model = untrained(patch=(64, 64, 64), slices=slices, values=values)
    predictor = segmenter(model, device=device, precision="bf16")
    predictor.segment(volume(blobs((256, 256, 100))), Callbacks(print, print))
    assert counted("pinned_bytes") - PINNED_BUFFERS * PINNED_BUFFER_BYTES in range(MIB)


def test_the_tuner_runs_through(device):
    tuner = Job(2, (32, 32, 32), (8, 16, 32)).tuner(device, "bf16", events := Events())
    trials = tuner.tune(("fused", "captured")).trials
    assert [trial.path.name for trial in trials] == ["plain", "fused", "captured"], events.notes
