"""How much work one step may be: enough steps to converge, each as large as the budget allows."""

import time
from dataclasses import dataclass

import torch

from segtrain.device import Device, Precision
from segtrain.model.unet import seeded_unet
from segtrain.planning.architecture import Family, training_flops
from segtrain.training.schedule import Budget

# A budget of REFERENCE_FLOPS is best spent in REFERENCE_STEPS. Of a larger one, a third goes to
# more steps and two thirds to larger ones, on a log scale. That leads from two minutes of a CPU to
# nnU-Net's own network at an hour of a GPU.
REFERENCE_FLOPS, REFERENCE_STEPS, STEPS_EXPONENT = 1.5e13, 900, 1 / 3
SMALLEST_STEP_FLOPS, LARGEST_STEP_FLOPS = 2e9, 4e13
# With a budget in steps, no timing may decide.
CPU_STEP_FLOPS, GPU_STEP_FLOPS = 2e10, 6e12
ASSUMED_GPU_FLOPS_A_SECOND = 2e13
TIMING_SECONDS = 1.5


@dataclass(frozen=True)
class Effort:
    step_flops: float
    budget: Budget
    flops_a_second: float | None
    reason: str

    def steps(self, step_flops: float) -> int:
        if self.flops_a_second is None:
            return int(self.budget.amount)
        return max(1, int(self.budget.amount * self.flops_a_second / step_flops))


def plan_effort(
    budget: Budget, device: Device, precision: Precision, slices: int | None, ranks: int
) -> Effort:
    if budget.seconds is None:
        flops, kind = (CPU_STEP_FLOPS, "CPU") if device.is_cpu else (GPU_STEP_FLOPS, "GPU")
        return Effort(flops, budget, None, f"the usual step on a {kind}")
    speed, how = ASSUMED_GPU_FLOPS_A_SECOND, "an assumed"
    if device.present:
        speed, how = measure_speed(device, precision, slices), "a measured"
    total = speed * ranks * budget.seconds
    steps = REFERENCE_STEPS * (total / REFERENCE_FLOPS) ** STEPS_EXPONENT
    flops = min(max(total / steps, SMALLEST_STEP_FLOPS), LARGEST_STEP_FLOPS)
    return Effort(flops, budget, speed * ranks, f"{budget} at {how} {speed / 1e9:,.0f} GFLOP/s")


def measure_speed(device: Device, precision: Precision, slices: int | None) -> float:
    """FLOPs a second, in training a network of about the size that this device is given."""
    width, side = (16, 32) if device.is_cpu else (32, 64)
    features = tuple(width * 2**level for level in range(4))
    family = Family(1, 2, slices, "instance", features, True, device.is_cpu, False)
    batch, patch = (16, (slices, 2 * side, 2 * side)) if slices else (2, (side, side, side))
    network = seeded_unet(family.network(patch, (1, 1, 1)), seed=0)
    device.place(network)
    images = device.upload(torch.rand(batch, 1, *patch, generator=torch.Generator()))
    seconds: list[float] = []
    while len(seconds) < 2 or sum(seconds[1:]) < TIMING_SECONDS:
        started = time.perf_counter()
        with device.autocast(precision):
            loss = network(images).float().square().mean()
        loss.backward()
        loss.item()
        seconds.append(time.perf_counter() - started)
    return batch * training_flops(network.spec, patch) / min(seconds[1:])
