"""A program that compiles, with no GPU, what the fused norm launches for a U-Net's shapes.

For each GPU and type, it prints each distinct kernel's name, size and widest load in bits.
"""

import json
import re
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from segtrain.device import kernels

SHAPES = [(2, 32, 128, 128, 128), (2, 320, 4, 4, 4), (9, 24, 40, 56, 40), (32, 1024, 8, 8)]
PAST_INT32 = (1, 32, 512, 512, 512)


def compiled_for(capability, dtype, shapes):
    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps a cache for each device.
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    run, compiled = triton.JITFunction.run, {}

    def compile_only(*args, **kwargs):
        kernel = run(*args, **kwargs | {"warmup": True})
        compiled[kernel.hash] = kernel

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        for shape in shapes:
            values = torch.empty(shape, dtype=dtype, device="meta")
            weight = torch.empty(shape[1], device="meta")
            statistics = kernels.forward(values, weight, weight, 1e-5, 0.01, values)
            kernels.backward(values, values, weight, weight, statistics, 0.01, values)
    return list(compiled.values())


def describe(kernel):
    loads = re.findall(r"ld\.global(?:\.v(\d))?\.[bfu](\d+)", kernel.asm["ptx"])
    widest = max(int(count or 1) * int(bits) for count, bits in loads)
    return {"name": kernel.name, "bytes": len(kernel.asm["cubin"]), "load_bits": widest}


if __name__ == "__main__":
    jobs = {
        f"sm_{capability} {dtype}": (capability, dtype, SHAPES)
        for capability in (75, 80, 90)
        for dtype in (torch.float16, torch.bfloat16)
    }
    jobs["past int32"] = (90, torch.bfloat16, [PAST_INT32])
    found = {name: list(map(describe, compiled_for(*job))) for name, job in jobs.items()}
    print(json.dumps(found))  # noqa: T201
