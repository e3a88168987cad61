import json
import os
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import tests.simulated_kernels  # noqa: F401
from segtrain.device import FastPathError
from segtrain.device import fused_norm as operators
from tests.device.norm_comparisons import (
    COMPARISONS,
    TOLERANCE,
    channels_last,
    compare_network,
    compare_operator,
)

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
FORWARD, BACKWARD = torch.ops.segtrain.fused_norm, torch.ops.segtrain.fused_norm_backward
PASSES_OVER_VOXELS = ["_part_moments", "_normalise", "_part_sums", "_input_gradient"]
AT_TRUE_SIZE = {
    "top stage": partial(compare_operator, shape=(2, 32, 96, 96, 96), dtype=torch.float16),
    "lowest stage": partial(compare_operator, shape=(2, 320, 4, 4, 4)),
    "lowest 2.5D stage": partial(compare_operator, shape=(32, 1024, 8, 8)),
    "3D U-Net": compare_network,
}


def printed_by(*arguments, **environment):
    """Triton chooses between interpreting and compiling when imported, so each has a process."""
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@needs_triton
def test_the_kernels_equal_torch_under_the_interpreter():
    errors = printed_by("-m", "tests.device.norm_comparisons", TRITON_INTERPRET="1")
    assert errors.keys() == COMPARISONS.keys()
    assert {name: error for name, error in errors.items() if not error < TOLERANCE} == {}


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.filterwarnings("default")
@needs_triton
@pytest.mark.parametrize("name", COMPARISONS | AT_TRUE_SIZE)
def test_the_kernels_equal_torch_on_a_gpu(name):
    assert (COMPARISONS | AT_TRUE_SIZE)[name]("cuda") < TOLERANCE


@needs_triton
def test_six_kernels_with_wide_loads_serve_all_shapes_on_each_gpu(tmp_path):
    environment = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    jobs = printed_by("-m", "tests.device.compile_kernels", **environment)
    assert len(jobs) == 3 * 2 + 1
    for kernels in jobs.values():
        assert len(kernels) == 6
        assert all(kernel["bytes"] for kernel in kernels)
        assert [k["name"] for k in kernels if k["load_bits"] == 128] == PASSES_OVER_VOXELS


def test_a_cpu_predicts_with_neither_triton_nor_the_compiler_imported():
    program = """
import json, sys, torch
from segtrain.model.norm import GroupNorm
import segtrain.model.model_file
GroupNorm(2, 2)(torch.ones(1, 2, 3, 3))
print(json.dumps(sorted({"triton", "torch._dynamo"} & {*sys.modules})))
"""
    assert printed_by("-c", program) == []


@needs_triton  # Some comparisons set the kernels' own constants.
@pytest.mark.parametrize("name", COMPARISONS)
def test_the_stand_in_equals_torch(name):
    assert COMPARISONS[name]("cpu") < TOLERANCE


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 3, 4, 5, 6)])
def test_fake_results_have_the_real_ones_shapes_types_and_strides(shape, layout):
    values, weight = layout(torch.randn(shape, dtype=torch.bfloat16)), torch.randn(3)
    statistics = FORWARD(values, weight, weight, 1e-5, 0.01)[1]
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(FORWARD, (values, weight, weight, 1e-5, 0.01), test_utils=checks)
    arguments = (values, values, weight, weight, statistics, 0.01)
    torch.library.opcheck(BACKWARD, arguments, test_utils=checks)


def test_the_backward_pass_keeps_the_input_and_nothing_else_of_its_size():
    values, weight, saved = torch.randn(2, 3, 8, 8, requires_grad=True), torch.ones(3), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        operators.fused_norm(values, weight, weight, 1e-5, 0.01)
    assert saved[0] is values
    assert [tensor.shape for tensor in saved[1:]] == [(3,), (3,), (2, 2, 3)]


def launch():
    """What a GPU would run. The stand-in has taken the operator's place on a CPU."""
    operators._forward(torch.ones(1, 2, 3, 3), torch.ones(2), torch.ones(2), 1e-5, 0.01)


def test_a_missing_triton_is_a_failed_fast_path(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "segtrain.device.kernels", raising=False)
    monkeypatch.delattr("segtrain.device.kernels", raising=False)
    with pytest.raises(FastPathError, match=r"^Triton failed: import of triton.*\.$"):
        launch()


@needs_triton
def test_a_failed_launch_gives_its_cause_in_a_line_unless_memory_ran_out(monkeypatch):
    def fail_to_compile(*_):
        raise SyntaxError("at 3:4:") from ValueError("no such type\nin this line")

    def run_out(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("segtrain.device.kernels.forward", fail_to_compile)
    with pytest.raises(FastPathError, match=r"^Triton failed: no such type\.$"):
        launch()
    monkeypatch.setattr("segtrain.device.kernels.forward", run_out)
    with pytest.raises(torch.OutOfMemoryError):
        launch()
