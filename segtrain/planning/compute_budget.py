"""Chooses how many FLOPs one step may cost, from the training budget and the device's speed.

The aim is enough steps to converge, each as large as the budget then allows. The speed is measured
by timing whole steps of synthetic jobs, which need no data.
"""

from dataclasses import dataclass, replace

import torch

from segtrain.device import Device, is_out_of_memory
from segtrain.events import OnEvent, ignore_event
from segtrain.model.building import seeded_network, training_flops
from segtrain.plan import LabelSchema, Objective, Plan, Preprocessing, Recipe, Target, TrainingRange
from segtrain.planning.architecture import Family
from segtrain.planning.memory import blank_batch
from segtrain.runs.budget import Budget
from segtrain.step.batches import Batch
from segtrain.step.distributed import Ranks
from segtrain.step.engine import Engine
from segtrain.step.execution import Execution
from segtrain.step.tuning import Tuner

# A budget of REFERENCE_FLOPS is best spent in REFERENCE_STEPS. The number of steps grows with the
# cube root of the budget, and the rest goes to larger steps. This rule spans two minutes on a CPU
# to an hour on a GPU, where it gives nnU-Net's network.
REFERENCE_FLOPS, REFERENCE_STEPS, STEPS_EXPONENT = 1.5e13, 900, 1 / 3
SMALLEST_STEP_FLOPS, LARGEST_STEP_FLOPS = 2e9, 4e13
# A budget in steps must be reproducible, so it gets a fixed step size and nothing is timed.
CPU_STEP_FLOPS, GPU_STEP_FLOPS = 2e10, 6e12


@dataclass(frozen=True)
class Speed:
    """A linear model of step time: a fixed overhead for launches and the update, plus the FLOPs."""

    flops_per_second: float
    fixed_seconds: float

    def step_seconds(self, flops: float) -> float:
        return self.fixed_seconds + flops / self.flops_per_second


ASSUMED_GPU_SPEED = Speed(flops_per_second=2e13, fixed_seconds=0.002)


@dataclass(frozen=True)
class ComputeBudget:
    """The FLOPs that one step may cost. `speed` is None if the budget is a number of steps."""

    step_flops: float
    budget: Budget
    speed: Speed | None
    reason: str  # completes "sized for ..."

    def steps(self, step_flops: float) -> int:
        """Return how many steps of this cost fit in the budget."""
        if self.speed is None:
            return int(self.budget.amount)
        return max(1, int(self.budget.amount / self.speed.step_seconds(step_flops)))

    def slowed(self, factor: float) -> "ComputeBudget":
        """Keep the number of steps for a network whose FLOPs take `factor` times as long."""
        assert self.speed is not None
        return replace(
            self,
            step_flops=self.step_flops / factor,
            speed=replace(self.speed, flops_per_second=self.speed.flops_per_second / factor),
            reason=f"{self.reason}, with this network at {1 / factor:.0%} of that speed",
        )


def plan_compute_budget(
    budget: Budget, device: Device, precision: str, slices: int | None, ranks: int
) -> ComputeBudget:
    if budget.seconds is None:
        flops, kind = (CPU_STEP_FLOPS, "CPU") if device.is_cpu else (GPU_STEP_FLOPS, "GPU")
        reason = f"the default {kind} step of {flops / 1e9:,.0f} GFLOP"
        return ComputeBudget(flops, budget, None, reason)
    speed, how = ASSUMED_GPU_SPEED, "assumed, as this GPU is not here"
    if device.present:
        speed, how = measure_speed(device, precision, slices, budget.seconds, ranks), "measured"
    reason = f"{budget} of training at {speed.flops_per_second / 1e9:,.0f} GFLOP/s ({how})"
    speed = replace(speed, flops_per_second=speed.flops_per_second * ranks)
    total = speed.flops_per_second * budget.seconds
    steps = REFERENCE_STEPS * (total / REFERENCE_FLOPS) ** STEPS_EXPONENT
    # Below this cost the fixed overhead dominates, so a smaller step would hardly be faster.
    overhead_flops = speed.flops_per_second * speed.fixed_seconds
    flops = min(max(total / steps, overhead_flops, SMALLEST_STEP_FLOPS), LARGEST_STEP_FLOPS)
    return ComputeBudget(flops, budget, speed, reason)


def measure_speed(
    device: Device, precision: str, slices: int | None, budget_seconds: float, ranks: int
) -> Speed:
    """Time a small and a large step of one network, each on its fastest path.

    torch.compile is left out, since it takes minutes. A compiled run therefore gets more steps than
    planned.
    """
    features = (16, 32, 64, 128) if device.is_cpu else (32, 64, 128, 256, 320)
    # The speed comes from the difference of two times, so the large step must take far longer.
    sides = (16, 48) if device.is_cpu else (32, 64)
    jobs = [
        Job(2, (side, side, side), features, slim=device.is_cpu)
        if slices is None
        else Job(16, (slices, 2 * side, 2 * side), features, slices, slim=device.is_cpu)
        for side in sides
    ]
    excluded = {"compiled", "captured"} if ranks > 1 else {"compiled"}

    def seconds(job: Job) -> float:
        tuner = job.tuner(device, precision, ignore_event)
        parts = tuple(part for part in tuner.parts_for(budget_seconds) if part not in excluded)
        return tuner.tune(parts).chosen.seconds if parts else tuner.time_step()

    speed = line_through(*((job.flops, seconds(job)) for job in jobs))
    device.release_memory()
    return speed


def line_through(small: tuple[float, float], large: tuple[float, float]) -> Speed:
    """Fit a `Speed` to two measurements of (FLOPs, seconds).

    If the host is the bottleneck, both take equally long, and the result is only a lower bound.
    """
    (small_flops, small_seconds), (large_flops, large_seconds) = small, large
    work_seconds = (large_seconds - small_seconds) * large_flops / (large_flops - small_flops)
    work_seconds = min(max(work_seconds, large_seconds / 3), large_seconds)
    return Speed(large_flops / work_seconds, large_seconds - work_seconds)


def slowdown(
    plan: Plan, execution: Execution, device: Device, speed: Speed, precision: str
) -> float:
    """Return the ratio of the plan's measured compute time to the time that `speed` predicts."""
    blank = blank_batch(plan)[: execution.micro_batch]
    images = torch.randn(blank.images.shape, generator=torch.Generator().manual_seed(0))
    try:
        batch = replace(blank, images=images)
        seconds = _tuner(plan, batch, execution, device, precision, ignore_event).time_step()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return 1.0  # Training will fall back to an execution that needs less memory.
    work_seconds = max(seconds - speed.fixed_seconds, seconds / 2)
    patch_flops = training_flops(plan.network, plan.patch)
    return work_seconds * speed.flops_per_second / len(images) / patch_flops


def _tuner(
    plan: Plan,
    batch: Batch,
    execution: Execution,
    device: Device,
    precision: str,
    on_event: OnEvent,
) -> Tuner:
    """Upload the images and labels, and build a tuner in the precision that a run would choose."""
    batch = Batch(device.upload(batch.images), device.upload(batch.labels), batch.cases)
    engine = Engine(plan, seeded_network(plan.network, 0), device, execution, Ranks())
    tuner = Tuner(engine, batch, on_event)
    if device.may_try_bf16(precision):
        tuner.try_bf16(by_speed=True)
    return tuner


@dataclass(frozen=True)
class Job:
    """A synthetic training job for timing and self-tests, with one channel and two classes."""

    batch_size: int
    patch: tuple[int, int, int]
    features: tuple[int, ...]
    slices: int | None = None
    slim: bool = False

    def __str__(self) -> str:
        sides = self.patch[1:] if self.slices else self.patch
        shape = "x".join(map(str, sides)) + (" in 2.5D" if self.slices else "")
        return f"{self.batch_size} x {shape}, features {self.features[0]} to {self.features[-1]}"

    @property
    def plan(self) -> Plan:
        family = Family(
            1,
            3,
            self.slices,
            "instance",
            self.features,
            all_stages=True,
            slim=self.slim,
            residual=False,
        )
        classes = tuple(Target(name=str(n), sources=(n,), value=n) for n in (1, 2))
        return Plan(
            seed=0,
            preprocessing=Preprocessing(channels=(), slice_axis="SI", spacing_mm=(1, 1, 1)),
            labelling=LabelSchema(classes=classes),
            network=family.network(self.patch, (1, 1, 1)),
            patch=self.patch,
            loss=Objective(type="dice_ce", activation="softmax", batch_dice=True, weights=(1, 1)),
            recipe=Recipe(
                batch_size=self.batch_size,
                optimizer="muon",
                lr=0.01,
                weight_decay=0.05,
                clip_norm=1,
                warmup_steps=1,
                augment="strong",
                mirror=("LR", "AP", "SI"),
                validation_batches=1,
            ),
            training_range=TrainingRange(spacing_mm=((), ()), extent_mm=((), ()), intensity=()),
        )

    @property
    def flops(self) -> float:
        return self.batch_size * training_flops(self.plan.network, self.patch)

    def tuner(self, device: Device, precision: str, on_event: OnEvent) -> Tuner:
        """Build a tuner on a batch of noise, whose brightest voxels are the foreground."""
        generator = torch.Generator().manual_seed(0)
        images = torch.randn(self.batch_size, 1, *self.patch, generator=generator)
        labelled = images[:, :, self.slices // 2, None] if self.slices else images
        batch = Batch(images, labelled.clamp(0, 2).to(torch.int16), ("",) * self.batch_size)
        execution = Execution(precision=device.precision(precision), micro_batch=self.batch_size)
        return _tuner(self.plan, batch, execution, device, precision, on_event)


GPU_JOBS = {
    "small 3D": Job(9, (40, 56, 40), (32, 64, 128, 256)),
    "128^3": Job(2, (128, 128, 128), (32, 64, 128, 256, 320, 320)),
    "2.5D": Job(32, (3, 256, 256), (32, 64, 128, 256, 512, 512), slices=3),
}
SCALED_DOWN_JOBS = {
    "small 3D": Job(9, (16, 24, 16), (8, 16, 32)),
    "128^3": Job(2, (48, 48, 48), (8, 16, 32, 64)),
    "2.5D": Job(8, (3, 64, 64), (8, 16, 32, 64), slices=3),
}
