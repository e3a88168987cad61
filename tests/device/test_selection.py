import pytest
import torch

from segtrain import device
from segtrain.device import GIB, find_device, rules
from segtrain.errors import InputError
from tests.training.builders import Events


@pytest.mark.parametrize(
    ("asked", "kind", "has_bf16", "expected"),
    [
        ("auto", "cuda", True, "bf16"),
        ("auto", "cuda", False, "fp16"),
        ("auto", "cpu", True, "fp32"),
        ("auto", "mps", True, "fp32"),
        ("fp16", "cpu", True, "fp16"),
        ("fp32", "cuda", True, "fp32"),
    ],
)
def test_the_precision_suits_the_gpu(asked, kind, has_bf16, expected):
    assert rules.choose_precision(asked, kind, has_bf16) == expected


@pytest.mark.parametrize(("asked", "message"), [("bf16", "has no bf16"), ("fp8", "unknown")])
def test_a_precision_that_the_gpu_lacks_is_refused(asked, message):
    with pytest.raises(InputError, match=message):
        rules.choose_precision(asked, "cuda", has_bf16=False)


def test_an_overflow_leads_to_a_wider_range():
    assert rules.safer_precision("fp16", "cuda", has_bf16=True) == "bf16"
    assert rules.safer_precision("fp16", "cuda", has_bf16=False) == "fp32"
    assert rules.safer_precision("fp16", "cpu", has_bf16=True) == "fp32"
    assert rules.safer_precision("bf16", "cuda", has_bf16=True) == "fp32"
    assert rules.safer_precision("fp32", "cuda", has_bf16=True) is None


def test_only_half_precision_in_3d_suffers_from_some_cudnn_versions():
    versions = [None, 90701, 90800, 91499, 91500]
    assert [v for v in versions if rules.avoids_cudnn(v, "bf16", True)] == [90800, 91499]
    assert not rules.avoids_cudnn(91000, "fp32", True)
    assert not rules.avoids_cudnn(91000, "fp16", False)


def test_expandable_segments_need_linux_s_own_driver():
    assert rules.may_expand_segments("linux", "6.8.0-generic")
    assert not rules.may_expand_segments("linux", "5.15.167.4-microsoft-standard-WSL2")
    assert not rules.may_expand_segments("win32", "11")


@pytest.mark.parametrize(("free_gib", "spare_gib"), [(4, 0.39), (24, 0.96), (80, 3.2)])
def test_some_of_a_gpu_stays_spare(free_gib, spare_gib):
    for_tensors = rules.usable_bytes(free_gib * GIB, 0) - rules.CONTEXT_BYTES
    assert free_gib - for_tensors / GIB == pytest.approx(spare_gib, abs=0.01)


def test_triton_must_be_installed_and_the_gpu_new_enough():
    assert rules.missing_triton_reason(True, (7, 5)) is None
    assert "not installed" in rules.missing_triton_reason(False, (9, 0))
    assert "capability 6.1" in rules.missing_triton_reason(True, (6, 1))


def test_a_gpu_reserves_memory_for_its_context_and_workspaces():
    assert rules.available_tensor_bytes("cuda", 16 * GIB) / GIB == pytest.approx(12.85, abs=0.01)
    assert rules.available_tensor_bytes("cuda", GIB // 2) == 0
    assert rules.available_tensor_bytes("cpu", GIB) == GIB


def test_each_rank_takes_its_own_gpu():
    rank = {"LOCAL_RANK": "3", "LOCAL_WORLD_SIZE": "4"}
    assert [rules.gpu_index(*case) for case in (("", {}), ("1", {}), ("", rank))] == [0, 1, 3]
    with pytest.raises(InputError, match="cannot share a GPU"):
        rules.gpu_index("1", rank)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("CUDA error: out of memory", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("FIND was unable to find an engine to execute this computation", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_lack_of_memory_is_recognised_by_each_message(message, expected):
    assert device.is_out_of_memory(RuntimeError(message)) == expected


def test_the_host_s_own_lack_of_memory_is_known():
    with pytest.raises(RuntimeError) as failure:
        torch.empty(2**60, dtype=torch.uint8)
    assert device.is_out_of_memory(failure.value)


def pretend(monkeypatch, built, count):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "")


@pytest.mark.parametrize(
    ("built", "count", "asked", "message"),
    [
        (False, 0, "cuda", "built without CUDA"),
        (True, 0, "cuda", "finds no GPU"),
        (True, 2, "cuda:2", "there is no GPU 2: torch finds 2"),
        (True, 0, "tpu", "there is no device 'tpu'"),
    ],
)
def test_a_missing_gpu_is_refused_with_the_reason(monkeypatch, built, count, asked, message):
    pretend(monkeypatch, built, count)
    with pytest.raises(InputError, match=message):
        find_device(asked, "auto", Events())


def test_only_auto_falls_back_and_only_a_plan_imagines_a_gpu(monkeypatch):
    pretend(monkeypatch, True, 0)
    events = Events()
    assert find_device("auto", "auto", events).is_cpu
    remedy = "Check nvidia-smi and CUDA_VISIBLE_DEVICES."
    assert events.notes == f"Using the CPU: torch finds no GPU. {remedy}"
    imagined = find_device("cuda", 4 * GIB, events, may_be_absent=True)
    assert (imagined.kind, imagined.present, imagined.memory_bytes) == ("cuda", False, 4 * GIB)
    assert [imagined.precision(asked) for asked in ("auto", "bf16")] == ["fp16", "bf16"]


def test_a_gpu_that_is_counted_but_does_not_work_is_refused(monkeypatch):
    def fail(_):
        raise RuntimeError("The NVIDIA driver on your system is too old.\nPlease update it")

    pretend(monkeypatch, True, 1)
    monkeypatch.setattr(torch.cuda, "set_device", fail)
    with pytest.raises(InputError, match=r"GPU 0 cannot be used: The NVIDIA .* too old\. Check"):
        find_device("auto", "auto", Events())


def test_a_mac_is_told_of_its_built_in_gpu(monkeypatch):
    pretend(monkeypatch, False, 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    events = Events()
    assert find_device("auto", "auto", events).is_cpu
    assert "set the device to mps" in events.notes
