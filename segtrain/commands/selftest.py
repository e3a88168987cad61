"""`segtrain selftest`: tests the training engine on this machine's device, using phantoms."""

import math
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from segtrain.commands.train import train
from segtrain.config import Config, load_config
from segtrain.data.cache import fill_cache
from segtrain.data.dataset_stats import cache_folder, measure_dataset
from segtrain.data.discovery.finder import find_cases
from segtrain.data.phantoms import write_phantoms
from segtrain.device import WORKSPACE_FACTOR, Device, first_line
from segtrain.errors import SegtrainError
from segtrain.events import Event, OnEvent, Progress, WarningEvent, WarningLog, ignore_event
from segtrain.model.building import seeded_network
from segtrain.planning.compute_budget import GPU_JOBS, SCALED_DOWN_JOBS
from segtrain.planning.memory import count_peak, estimate_footprint, measure_peak
from segtrain.planning.planner import make_plan
from segtrain.runs.budget import Budget, State
from segtrain.runs.folder import Run, Status
from segtrain.step.batches import Batch, Batches
from segtrain.step.distributed import Ranks
from segtrain.step.engine import Engine
from segtrain.step.execution import PLAIN, Execution, StepPath, allowed_executions
from segtrain.step.sampling import Sampler
from segtrain.step.tuning import Tuner
from segtrain.training.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from segtrain.training.recovery import Recovery
from segtrain.units import format_bytes

Outcome = tuple[bool, str]  # whether a check passed, and what it measured
MIN_DICE = 0.7
RESIDENT_STEPS = 8


@dataclass(frozen=True)
class Verdict:
    check: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class Timing:
    job: str
    shape: str
    path: str
    patches_per_second: float
    chosen: bool


def selftest(device: Device, device_name: str, on_event: OnEvent) -> list[Verdict]:
    """Run every check in `CHECKS`. One that raises fails, and the others still run."""
    verdicts = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        bench = Bench(Path(folder), device_name, device)
        for done, (name, check) in enumerate(CHECKS.items()):
            on_event(Progress("Testing", done, len(CHECKS)))
            try:
                verdicts.append(Verdict(name, *check(bench)))
            except (SegtrainError, RuntimeError) as error:
                verdicts.append(Verdict(name, False, first_line(error)))
        on_event(Progress("Testing", len(CHECKS), len(CHECKS)))
    return verdicts


def time_paths(device: Device, on_event: OnEvent) -> list[Timing]:
    """Time each step path on the standard jobs. A path that fails is reported and left out."""
    timings = []
    precision = device.precision("auto")
    for name, job in (GPU_JOBS if device.kind == "cuda" else SCALED_DOWN_JOBS).items():
        device.tune(precision, job.slices is None, on_event)
        try:
            tuner = job.tuner(device, "auto", on_event)
            choice = tuner.tune(tuner.parts_for(math.inf))
        except RuntimeError as error:
            on_event(WarningEvent(f"The {name} job cannot be timed: {first_line(error)}"))
            continue
        for trial in choice.trials:
            speed = job.batch_size / trial.seconds
            timings.append(Timing(name, str(job), trial.path.name, speed, trial == choice.chosen))
    return timings


@dataclass(frozen=True)
class Bench:
    """The phantoms and the plan that the checks share.

    On a GPU the patches and the network are larger, so that activations dominate the memory.
    """

    folder: Path
    device_name: str
    device: Device

    @cached_property
    def config(self) -> Config:
        side, width = (96, 16) if self.device.kind == "cuda" else (24, 8)
        write_phantoms(self.folder / "data", 6, (side + 8, side + 8, side))
        return load_config(
            {
                "output": self.folder,
                "data": self.folder / "data",
                "model": {"features": [width, 2 * width, 4 * width]},
                "loss": {"batch_dice": True},
                "train": {"steps": 150, "patch": side, "batch_size": 2, "augment": "light"},
                "engine": {"device": self.device_name},
            }
        )

    @cached_property
    def sampler(self) -> Sampler:
        dataset_stats = measure_dataset(self.config, find_cases(self.config.data), ignore_event)
        plan = make_plan(self.config, dataset_stats, self.device, ignore_event)
        cases = dataset_stats.cases(dataset_stats.split.train)
        folder = cache_folder(self.config)
        cached = fill_cache(folder, cases, dataset_stats.case_stats, plan, "world", ignore_event)
        return Sampler(list(cached.values()), plan)

    @property
    def tolerance(self) -> float:
        """The relative error allowed in fp32. GPU convolutions round their inputs to TF32."""
        return 1e-2 if self.device.kind == "cuda" else 1e-4

    def executions(self, precision: str = "fp32") -> list[Execution]:
        """Return the whole-batch execution, and then its fallbacks that use less memory."""
        plan, device = self.sampler.plan, self.device
        return allowed_executions(
            plan, self.config.engine, device.precision(precision), not device.is_cpu
        )

    @property
    def fastest_path(self) -> StepPath:
        """The fastest step path without compilation, which would take minutes."""
        device = self.device
        return StepPath(fused=device.no_triton_reason is None, captured=device.can_capture)

    def engine(self, execution: Execution, path: StepPath = PLAIN) -> Engine:
        plan = self.sampler.plan
        return Engine(plan, seeded_network(plan.network, 0), self.device, execution, Ranks(), path)

    def recovering_steps(self, engine: Engine, fallbacks: list[Execution], log: OnEvent) -> bool:
        """Take two steps, recovering from failures, and return whether both were applied."""
        with self.batches() as batches:
            recovery = Recovery(engine, batches, fallbacks, log)
            results = recovery.step(0, 1e-3) | recovery.step(1, 1e-3) | recovery.finish()
        return all(result.applied for result in results.values())

    def batches(self) -> closing[Batches]:
        return closing(Batches(self.sampler, self.device))

    def batch(self, step: int) -> Batch:
        with self.batches() as batches:
            return batches.at(step, self.sampler.plan.recipe.batch_size)

    def gradient(self, engine: Engine) -> Tensor:
        # The loss scale starts high enough to overflow. This value is safe from the first step.
        engine.loss_scale.value.clamp_(max=2.0**10)
        engine.compute_gradients(self.batch(0))
        return torch.cat([part.flatten() for part in engine.gradient().values()])

    def two_steps(self, execution: Execution, path: StepPath = PLAIN) -> Callable[[], None]:
        """Return a function that builds an engine and takes two steps, to measure its memory."""

        def work() -> None:
            batch = self.batch(0)
            engine = self.engine(execution, path)
            for _ in range(2):
                engine.step(batch, 1e-3)

        if self.device.kind == "cuda":
            work()  # cuDNN and cuBLAS allocate their workspaces on first use.
        return work


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())


def _mixed_precision_agrees(bench: Bench) -> Outcome:
    names = ["fp32", "fp16", "bf16"] if bench.device.has_bf16 else ["fp32", "fp16"]
    expected, *others = (bench.gradient(bench.engine(bench.executions(n)[0])) for n in names)
    cosines = [float(torch.cosine_similarity(other, expected, 0)) for other in others]
    detail = ", ".join(f"{n} {cosine:.4f}" for n, cosine in zip(names[1:], cosines, strict=True))
    return all(cosine > 0.95 for cosine in cosines), f"cosine with fp32's gradient: {detail}"


def _fallbacks_give_one_gradient(bench: Bench) -> Outcome:
    def gradient(fallback: Execution) -> Tensor:
        engine = bench.engine(fallback)
        # Kernels round differently at each batch size. If that flips the sign of a LeakyReLU's
        # input, the gradient changes more than a real bug might change it. So make them linear.
        for module in engine.network.modules():
            if isinstance(module, torch.nn.LeakyReLU):
                module.negative_slope = 1.0
        return bench.gradient(engine)

    whole, *others = map(gradient, bench.executions())
    worst = max(_relative_error(gradient, whole) for gradient in others)
    return worst < bench.tolerance, f"{len(others)} fallbacks, largest relative error {worst:.1e}"


def _fallbacks_work_under_a_cap(bench: Bench) -> Outcome:
    """Check that each fallback uses less memory, and that a memory cap triggers a fallback."""
    device = bench.device
    whole, *fallbacks = bench.executions()
    # For one small sample, CPU kernels use more scratch memory than the tensors, so count tensors.
    measure = count_peak if device.is_cpu else partial(measure_peak, device=device)
    peaks = [measure(bench.two_steps(fallback)) for fallback in (whole, *fallbacks)]
    detail = "peaks of " + ", ".join(map(format_bytes, peaks))
    passed = peaks == sorted(set(peaks), reverse=True)
    for peak_bytes in peaks[1:]:
        if not device.cap(device.reserved_bytes() + int(WORKSPACE_FACTOR * peak_bytes)):
            return passed, f"{detail}; this device's memory cannot be capped"
        try:
            engine = bench.engine(whole)
            passed &= bench.recovering_steps(engine, fallbacks, ignore_event)
            passed &= engine.execution != whole
            del engine
        finally:
            device.cap(device.memory_bytes)
    return passed, f"{detail}; fell back under {len(fallbacks)} caps"


def _estimate_matches(bench: Bench) -> Outcome:
    whole = bench.executions("auto")[0]
    max_ratio = WORKSPACE_FACTOR if bench.device.kind == "cuda" else 1.1
    passed = True
    details = []
    for path in dict.fromkeys([PLAIN, bench.fastest_path]):
        estimated = estimate_footprint(bench.sampler.plan, whole, bench.device, path).peak
        measured = measure_peak(bench.two_steps(whole, path), bench.device)
        passed &= 0.9 <= measured / estimated <= max_ratio
        details.append(
            f"{path.name}: {format_bytes(measured)}, estimated {format_bytes(estimated)}"
        )
    return passed, "; ".join(details)


def _fast_paths_agree(bench: Bench) -> Outcome:
    """Check the fused and captured paths. If one fails, training falls back to a slower one."""
    path = bench.fastest_path
    if path == PLAIN:
        return True, "this device has only the plain path"
    engine = bench.engine(bench.executions("auto")[0])
    notes: list[Event] = []
    trials = Tuner(engine, bench.batch(0), notes.append).tune(tuple(path.parts)).trials
    messages = " ".join(event.message for event in notes if not isinstance(event, Progress))
    return trials[-1].path == path, messages or ", ".join(trial.path.name for trial in trials)


def _resident_cache_agrees(bench: Bench) -> Outcome:
    with bench.batches() as batches:
        batches.move_to_device(bench.device.available_bytes, ignore_event)
        same = 0
        for step in range(RESIDENT_STEPS):
            actual = batches.at(step, len(bench.sampler.cases))
            expected = bench.batch(step)
            same += actual.images.equal(expected.images) and actual.labels.equal(expected.labels)
        if not batches.free_device_cache():
            return False, "the cache was not kept on the device"
    return same == RESIDENT_STEPS, f"{same} of {RESIDENT_STEPS} batches equal the host's"


def _overflow_is_survived(bench: Bench) -> Outcome:
    engine = bench.engine(bench.executions("fp16")[0], bench.fastest_path)
    with torch.no_grad():
        next(engine.network.parameters()).mul_(1e6)
    log = WarningLog(ignore_event)
    survives = bench.recovering_steps(engine, [], log)
    names_layer = any("encoder.0" in warning for warning in log.warnings)
    return survives and names_layer, f"continued in {engine.execution.precision}"


def _resuming_continues(bench: Bench) -> Outcome:
    execution = bench.executions()[0]
    path = bench.folder / "checkpoint.pt"
    first = bench.engine(execution, bench.fastest_path.replace(captured=False))
    # Only the second engine uses a CUDA graph, so the graph's update is checked too.
    second = bench.engine(execution, bench.fastest_path)
    second.step(bench.batch(2), 0.0)
    first.step(bench.batch(0), 1e-3)
    state = State(budget=Budget.of(bench.config.train))
    write_checkpoint(path, Checkpoint(state, execution, "", first.state_dict(), []))
    second.load_state_dict(read_checkpoint(path).engine)

    def update(engine: Engine) -> Tensor:
        before = torch.cat([p.detach().flatten().cpu() for p in engine.network.parameters()])
        engine.step(bench.batch(1), 1e-3)
        return torch.cat([p.detach().flatten().cpu() for p in engine.network.parameters()]) - before

    error = _relative_error(update(second), update(first))
    max_error = 0 if bench.device.is_cpu else 5 * bench.tolerance
    return error <= max_error, f"relative error of the next update {error:.1e}"


def _training_learns(bench: Bench) -> Outcome:
    result = train(bench.config, on_event=ignore_event)
    status = Status.read(Run(bench.config.output / bench.config.name))
    speed = status.steps * bench.sampler.plan.recipe.batch_size / status.seconds
    side = bench.sampler.plan.patch[0]
    detail = f"Dice {result.mean_dice:.3f}, {speed:.0f} patches of {side}^3 per second"
    return (result.mean_dice or 0) >= MIN_DICE, detail


CHECKS: dict[str, Callable[[Bench], Outcome]] = {
    "mixed precision agrees with fp32": _mixed_precision_agrees,
    "every fallback gives the same gradient": _fallbacks_give_one_gradient,
    "every fallback saves memory": _fallbacks_work_under_a_cap,
    "the fast paths give the same gradient": _fast_paths_agree,
    "the device samples the same patches": _resident_cache_agrees,
    "the memory estimate holds": _estimate_matches,
    "an overflow is survived": _overflow_is_survived,
    "resuming continues exactly": _resuming_continues,
    "training learns": _training_learns,
}
