"""`segtrain selftest`: proves the engine on this machine's device, with no outside data."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from segtrain.config import Config, format_bytes, load_config
from segtrain.data.cache import fill_cache
from segtrain.data.discovery import find_cases
from segtrain.data.phantoms import write_phantoms
from segtrain.data.study import cache_folder, study_data
from segtrain.device import WORKSPACE_FACTOR, Device, Precision, find_device, first_line
from segtrain.errors import SegtrainError
from segtrain.events import OnEvent, Progress, ignore_event
from segtrain.memory import count_peak, measure_peak
from segtrain.model.unet import seeded_unet
from segtrain.planning.planner import make_plan
from segtrain.runs import Run
from segtrain.training.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from segtrain.training.engine import Engine
from segtrain.training.execution import Execution, ladder
from segtrain.training.footprint import estimate_footprint
from segtrain.training.guard import Guard
from segtrain.training.ranks import Ranks
from segtrain.training.sampling import Sampler
from segtrain.training.schedule import Budget, State
from segtrain.workflows.status import AlarmLog, Status
from segtrain.workflows.train import train

Outcome = tuple[bool, str]
LEAST_DICE = 0.7


@dataclass(frozen=True)
class Verdict:
    check: str
    passed: bool
    detail: str


def selftest(device_name: str, on_event: OnEvent) -> tuple[str, list[Verdict]]:
    device = find_device(device_name, "auto", on_event)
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
    return device.name, verdicts


@dataclass(frozen=True)
class Bench:
    """Phantoms and a plan for them. A GPU's are larger, so that activations dominate."""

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
        study = study_data(self.config, find_cases(self.config.data), ignore_event)
        plan = make_plan(self.config, study, self.device, ignore_event)
        cases, folder = study.cases(study.split.train), cache_folder(self.config)
        cached = fill_cache(folder, cases, study.surveys, plan, "world", ignore_event)
        return Sampler(list(cached.values()), plan)

    @property
    def tolerance(self) -> float:
        """For fp32. A GPU's convolutions round their inputs to TF32."""
        return 1e-2 if self.device.kind == "cuda" else 1e-4

    def rungs(self, precision: Precision = "fp32") -> list[Execution]:
        return ladder(self.sampler.plan, self.config.engine, precision, not self.device.is_cpu)

    def engine(self, execution: Execution) -> Engine:
        plan = self.sampler.plan
        return Engine(plan, seeded_unet(plan.network, 0), self.device, execution, Ranks())

    def gradient(self, engine: Engine) -> Tensor:
        # A loss scale starts high and falls to its level. This one is safe from the first step.
        engine.scaler = torch.amp.GradScaler(
            self.device.kind, init_scale=2.0**10, enabled=engine.scaler.is_enabled()
        )
        engine.compute_gradients(self.sampler.at(0))
        parts = [p.grad.flatten().cpu() for p in engine.network.parameters() if p.grad is not None]
        return torch.cat(parts) / engine.scaler.get_scale()

    def two_steps(self, execution: Execution) -> Callable[[], None]:
        """Work to measure. The second step finds the optimiser's state."""
        batch = self.sampler.without_augmentation().at(0)

        def work() -> None:
            engine = self.engine(execution)
            for _ in range(2):
                engine.step(batch, 1e-3)

        if self.device.kind == "cuda":
            work()  # cuDNN and cuBLAS allocate for themselves on first use.
        return work


def _error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm())


def mixed_precision_agrees(bench: Bench) -> Outcome:
    expected = bench.gradient(bench.engine(bench.rungs()[0]))
    precisions: list[Precision] = ["fp16", "bf16"] if bench.device.has_bf16 else ["fp16"]
    cosines = {
        name: float(
            torch.cosine_similarity(bench.gradient(bench.engine(bench.rungs(name)[0])), expected, 0)
        )
        for name in precisions
    }
    found = ", ".join(f"{name} {cosine:.4f}" for name, cosine in cosines.items())
    passed = all(cosine > 0.95 for cosine in cosines.values())
    return passed, f"cosine with fp32's gradient: {found}"


def rungs_give_one_gradient(bench: Bench) -> Outcome:
    def gradient(rung: Execution) -> Tensor:
        engine = bench.engine(rung)
        # Kernels round differently at each batch size. If that tips one value over the bend of
        # an activation, the gradient moves by more than a real fault might. So take the bend out.
        for module in engine.network.modules():
            if isinstance(module, torch.nn.LeakyReLU):
                module.negative_slope = 1.0
        return bench.gradient(engine)

    whole, *others = map(gradient, bench.rungs())
    worst = max(_error(gradient, whole) for gradient in others)
    return worst < bench.tolerance, f"{len(others) + 1} rungs, largest relative error {worst:.1e}"


def rungs_work_under_a_cap(bench: Bench) -> Outcome:
    """Each rung takes less than the one above. Under a cap that suits it, a step goes down."""
    device, rungs = bench.device, bench.rungs()
    # A CPU's kernels unfold a small lone sample into more scratch than its tensors take.
    measure = count_peak if device.is_cpu else partial(measure_peak, device=device)
    peaks = [measure(bench.two_steps(rung)) for rung in rungs]
    found = "peaks of " + ", ".join(map(format_bytes, peaks))
    passed = peaks == sorted(set(peaks), reverse=True)
    for peak_bytes in peaks[1:]:
        if not device.cap(device.used_bytes() + int(WORKSPACE_FACTOR * peak_bytes)):
            return passed, f"{found}; this device takes no cap"
        try:
            engine = bench.engine(rungs[0])
            guard = Guard(engine, rungs[1:], ignore_event)
            passed &= all(guard.step(n, bench.sampler.at(n), 1e-3).applied for n in range(2))
            passed &= engine.execution != rungs[0]
            del engine, guard
        finally:
            device.cap(device.memory_bytes)
    return passed, f"{found}; stepped down under {len(rungs) - 1} caps"


def estimate_matches(bench: Bench) -> Outcome:
    whole = bench.rungs(bench.device.precision("auto"))[0]
    estimated = estimate_footprint(bench.sampler.plan, whole, bench.device).peak
    measured = measure_peak(bench.two_steps(whole), bench.device)
    most = WORKSPACE_FACTOR if bench.device.kind == "cuda" else 1.1
    found = f"estimated {format_bytes(estimated)}, measured {format_bytes(measured)}"
    return 0.9 <= measured / estimated <= most, found


def overflow_is_survived(bench: Bench) -> Outcome:
    engine, log = bench.engine(bench.rungs("fp16")[0]), AlarmLog(ignore_event)
    with torch.no_grad():
        next(engine.network.parameters()).mul_(1e6)
    result = Guard(engine, [], log).step(0, bench.sampler.at(0), 1e-3)
    is_named = any("encoder.0" in alarm for alarm in log.alarms)
    return result.applied and is_named, f"went on in {engine.execution.precision}"


def resuming_continues(bench: Bench) -> Outcome:
    execution, path = bench.rungs()[0], bench.folder / "checkpoint.pt"
    first, second = bench.engine(execution), bench.engine(execution)
    first.step(bench.sampler.at(0), 1e-3)
    state = State(budget=Budget.of(bench.config.train))
    write_checkpoint(path, Checkpoint(state, execution, "", first.state_dict(), []))
    second.load_state_dict(read_checkpoint(path).engine)

    def update(engine: Engine) -> Tensor:
        before = torch.cat([p.detach().flatten().cpu() for p in engine.network.parameters()])
        engine.step(bench.sampler.at(1), 1e-3)
        return torch.cat([p.detach().flatten().cpu() for p in engine.network.parameters()]) - before

    error = _error(update(second), update(first))
    most = 0 if bench.device.is_cpu else 5 * bench.tolerance
    return error <= most, f"relative error of the next update {error:.1e}"


def training_learns(bench: Bench) -> Outcome:
    result = train(bench.config, on_event=ignore_event)
    status = Status.read(Run(bench.config.output / bench.config.name))
    speed = status.steps * bench.sampler.plan.recipe.batch_size / status.seconds
    side = bench.sampler.plan.patch[0]
    found = f"Dice {result.mean_dice:.3f}, {speed:.0f} patches of {side}^3 a second"
    return (result.mean_dice or 0) >= LEAST_DICE, found


CHECKS: dict[str, Callable[[Bench], Outcome]] = {
    "mixed precision agrees with fp32": mixed_precision_agrees,
    "every rung gives the same gradient": rungs_give_one_gradient,
    "every rung saves memory": rungs_work_under_a_cap,
    "the memory estimate holds": estimate_matches,
    "an overflow is survived": overflow_is_survived,
    "resuming continues exactly": resuming_continues,
    "training learns": training_learns,
}
