"""`Cuda` itself, on host memory, with stand-ins that record its calls to torch.cuda."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from segtrain.device import GIB, FastPathError, cuda, is_out_of_memory


@pytest.fixture
def calls(monkeypatch):
    calls, current, modes = [], ["work"], [0]

    class Stream(str):
        def wait_stream(self, other):
            calls.append(f"{self} waits for {other}")

    @contextmanager
    def on_stream(stream):
        current.append(stream)
        try:
            yield
        finally:
            current.pop()

    @contextmanager
    def graph(_graph, pool, stream, capture_error_mode):
        calls.append(f"capture on {stream}")
        try:
            yield
        except RuntimeError:
            raise RuntimeError("operation failed due to a previous error during capture")  # noqa: B904

    def event():
        own = object()
        return SimpleNamespace(
            synchronize=lambda: calls.append(("wait", own)),
            record=lambda stream: calls.append((f"record on {stream}", own)),
        )

    stand_ins = {
        "Stream": lambda _: Stream("side"),
        "current_stream": lambda _=None: Stream(current[-1]),
        "stream": on_stream,
        "Event": event,
        "graph": graph,
        "graph_pool_handle": lambda: (0, 1),
        "CUDAGraph": lambda: SimpleNamespace(replay=lambda: calls.append("replay")),
        "get_sync_debug_mode": lambda: modes[-1],
        "set_sync_debug_mode": modes.append,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    for name in ("_cuda_endAllocateToPool", "_cuda_releasePool"):
        monkeypatch.setattr(torch._C, name, lambda *_, name=name: calls.append(name), raising=False)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, s: calls.append(f"used on {s}"))
    return calls


@pytest.fixture
def gpu():
    return cuda.Cuda(torch.device("cpu"), GIB)


def test_uploads_of_any_size_go_through_one_small_pinned_pool(gpu, calls, monkeypatch):
    pinned_bytes, empty = [], torch.empty

    def pinning_empty(*args, pin_memory=False, **options):
        tensor = empty(*args, **options)
        pinned_bytes.extend([tensor.nbytes] * pin_memory)
        return tensor

    monkeypatch.setattr(torch, "empty", pinning_empty)
    monkeypatch.setattr(cuda, "PINNED_BUFFER_BYTES", 64)
    with torch.inference_mode():
        gpu.upload(torch.ones(1))
    large = torch.arange(1001).half()
    for tensor in (large, large[::2], large[:60].view(6, 10).T, torch.tensor(7), large[:0]):
        calls.clear()
        assert torch.equal(gpu.upload(tensor), tensor)
        *copies, joined, kept = calls
        assert copies[::2] == [("wait", own) for _, own in copies[1::2]]
        assert {call for call, _ in copies[1::2]} == {"record on side"}
        assert (joined, kept) == ("work waits for side", "used on work")
    assert pinned_bytes == [cuda.PINNED_BUFFERS * 64]


def test_a_capture_is_warmed_up_on_its_own_stream_with_waits_refused(gpu, calls):
    def work():
        calls.append((torch.cuda.current_stream(), torch.cuda.get_sync_debug_mode()))
        return "result"

    gpu.warm_up(work)
    assert calls == ["side waits for work", ("side", 0), ("side", "error"), "work waits for side"]
    calls.clear()
    assert gpu.capture(work)() == "result"
    assert calls[1:4] == ["capture on side", ("side", 0), "work waits for side"]
    assert calls[4:] == ["replay", "side waits for work"]


@pytest.mark.parametrize("cause", ["CUDA out of memory", "operation not permitted"])
def test_a_failed_capture_names_its_first_cause_and_leaves_its_stream(gpu, calls, cause):
    def work():
        raise RuntimeError(cause)

    with pytest.raises(RuntimeError, match=cause) as failure:
        gpu.capture(work)
    assert is_out_of_memory(failure.value) == ("memory" in cause)
    assert isinstance(failure.value, FastPathError) == ("memory" not in cause)
    assert torch.cuda.current_stream() == "work"
    assert calls[-1] == "_cuda_releasePool"
