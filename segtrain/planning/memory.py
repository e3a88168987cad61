"""Estimates a step's memory, and chooses the fastest execution that fits the device.

The estimate runs the real engine on fake tensors, which have shapes but no values. The tools that
count or measure peak memory work on any callable.
"""

import itertools
import math
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from segtrain.config import EngineConfig
from segtrain.device import Device
from segtrain.errors import InputError
from segtrain.model.building import build_network, seeded_network
from segtrain.model.network import SegmentationNetwork
from segtrain.plan import Plan, format_axes
from segtrain.step.batches import Batch
from segtrain.step.distributed import Ranks
from segtrain.step.engine import Engine
from segtrain.step.execution import PLAIN, Execution, StepPath, allowed_executions
from segtrain.units import format_bytes

M = TypeVar("M", bound=torch.nn.Module)

UPDATE_COPIES = 4  # gradient-sized tensors that the optimiser holds during an update


@dataclass(frozen=True)
class Footprint:
    """A step's tensor memory in bytes. The parts do not coexist, so the peak is not their sum."""

    peak: int
    weights: int
    gradients: int
    optimizer: int
    activations: dict[str, int]  # what each stage keeps for the backward pass


@dataclass(frozen=True)
class MemoryFit:
    """The execution to start with, its estimated memory, and the executions to fall back on."""

    execution: Execution
    fallbacks: list[Execution]
    footprint: Footprint
    is_resumed: bool = False  # If so, the run keeps the precision that it chose on this device.


def fit_to_memory(
    plan: Plan, config: EngineConfig, device: Device, ranks: int, earlier: Execution | None = None
) -> MemoryFit:
    """Choose the fastest execution that fits. A resumed run tries none faster than `earlier`."""
    if plan.recipe.batch_size < ranks:
        raise InputError(
            f"a batch of {plan.recipe.batch_size} cannot be shared among {ranks} ranks. Use fewer "
            "ranks, or start again with a larger train.batch_size."
        )
    precision = earlier.precision if earlier else device.precision(config.precision)
    executions = allowed_executions(plan, config, precision, not device.is_cpu, ranks)
    fit = first_fitting(plan, executions[executions.index(earlier) if earlier else 0 :], device)
    return replace(fit, is_resumed=earlier is not None)


def memory_setting(config: EngineConfig, device: Device, ranks: int) -> str:
    """Describe what the choice of execution depends on. If it changes, resuming chooses again."""
    keys = {"precision", "memory", "micro_batch", "checkpoint_activations", "offload_activations"}
    return f"{ranks} x {device.name} {config.model_dump_json(include=keys)}"


def first_fitting(plan: Plan, executions: list[Execution], device: Device) -> MemoryFit:
    for number, execution in enumerate(executions):
        footprint = estimate_footprint(plan, execution, device)
        if footprint.peak <= device.available_bytes:
            return MemoryFit(execution, executions[number + 1 :], footprint)
    raise InputError(does_not_fit(plan, executions[-1], device))


def does_not_fit(plan: Plan, execution: Execution, device: Device) -> str:
    """Return the error message for a plan that does not fit, with a patch size that would."""

    def axes(patch: tuple[int, ...]) -> str:
        return format_axes(patch[plan.network.spatial_axes])

    smaller = "the network" if plan.network.external else "model.features"
    remedy = f"No patch would fit, so make {smaller} smaller"
    patch = _fitting_patch(plan, execution, device)
    if patch:
        remedy = f"train.patch=[{axes(patch).replace(' x ', ',')}] is estimated to fit"
    return (
        f"A patch of {axes(plan.patch)} does not fit in {format_bytes(device.memory_bytes)} on "
        f"{device.name}, even with {execution}. {remedy}."
    )


def _fitting_patch(plan: Plan, execution: Execution, device: Device) -> tuple[int, ...] | None:
    """Shrink the patch, keeping its proportions, until it fits. Return None if none does."""
    divisors = np.array(plan.network.divisors)
    smallest, patch = np.array(plan.network.dry_run_patch), np.array(plan.patch)
    while (patch > smallest).any():
        target_voxels = 0.8 * patch.prod()
        while patch.prod() > target_voxels and (patch > smallest).any():
            axis = int(np.argmax(np.where(patch > smallest, patch / plan.patch, 0)))
            patch[axis] -= divisors[axis]
        smaller = plan.replace(patch=tuple(patch.tolist()))
        if estimate_footprint(smaller, execution, device).peak <= device.available_bytes:
            return smaller.patch
    return None


def estimate_footprint(
    plan: Plan, execution: Execution, device: Device, path: StepPath = PLAIN
) -> Footprint:
    """Estimate a step's memory on fake tensors. The effect of torch.compile is not modelled."""
    stand_in = (Device if device.is_cpu else _FakeAccelerator)(torch.device("cpu"), 0)
    # Built on real tensors, since a factory may read values, such as pretrained weights.
    real = seeded_network(plan.network, 0) if plan.network.external else None
    try:
        with estimating() as tally:
            network = build_network(plan.network) if real is None else _with_fake_weights(real)
            if not device.is_cpu:
                network.imitate_accelerator()
            return _tally_step(plan, network, stand_in, execution, path, tally)
    except Exception:
        if not plan.has_custom_code:
            raise
    return _extrapolate_footprint(plan, execution, path)


def _extrapolate_footprint(plan: Plan, execution: Execution, path: StepPath) -> Footprint:
    """Scale up a real fp32 step on a small patch, for custom code that needs real values."""
    small = plan.replace(patch=plan.network.dry_run_patch)
    execution = execution.replace(precision="fp32", offload_activations=False)
    with Tally() as tally:
        network, cpu = seeded_network(plan.network, 0), Device(torch.device("cpu"), 0)
        measured = _tally_step(
            small, network, cpu, execution, path, tally, Engine.compute_gradients
        )
    ratio = math.prod(plan.patch) / math.prod(small.patch)
    fixed = measured.weights + measured.gradients + measured.optimizer
    activations = {stage: round(ratio * size) for stage, size in measured.activations.items()}
    transient = max(round(ratio * (measured.peak - fixed)), UPDATE_COPIES * measured.gradients)
    return replace(measured, peak=fixed + transient, activations=activations)


def _tally_step(
    plan: Plan,
    network: SegmentationNetwork,
    device: Device,
    execution: Execution,
    path: StepPath,
    tally: "Tally",
    work: Callable[[Engine, Batch], object] = Engine.take_step,
) -> Footprint:
    engine = Engine(plan, network, device, execution, Ranks(), StepPath(fused=path.fused))
    weights = sum(weight.nbytes for weight in network.parameters())
    gradients = sum(weight.nbytes for weight in network.parameters() if weight.requires_grad)
    optimizer = tally.live_bytes - weights - gradients
    batches = [blank_batch(plan) for _ in range(2 if path.captured else 1)]
    marks = [("inputs", tally.live_bytes)]
    activations: dict[str, int] = {}

    def mark(name: str) -> None:
        if torch.is_grad_enabled():
            activations.setdefault(name, max(0, tally.live_bytes - marks[-1][1]))
            marks.append((name, tally.live_bytes))

    network.register_forward_pre_hook(lambda *_: mark("inputs"))
    for name, stage in network.stages().items():
        stage.register_forward_hook(lambda *_, name=name: mark(name))
    engine.loss.register_forward_pre_hook(lambda *_: mark("head and loss"))
    # Two micro-batches are enough, since later ones need no more memory than the second.
    work(engine, batches[0][: 2 * execution.micro_batch])
    return Footprint(tally.peak_bytes, weights, gradients, optimizer, activations)


class _FakeAccelerator(Device):
    """Fake CUDA tensors cannot run a module, so fake CPU tensors stand in for them.

    The network and the loss choose their own types, so autocast gives the same sizes.
    """

    @property
    def is_cpu(self) -> bool:
        return False

    @property
    def host(self) -> torch.device:
        return torch.device("meta")  # `Tally` does not count meta tensors.


def blank_batch(plan: Plan) -> Batch:
    size, output = plan.recipe.batch_size, plan.network.output_shape(plan.patch)
    images = torch.zeros(size, plan.network.in_channels, *plan.patch)
    labels = torch.zeros(size, plan.label_layers, *output, dtype=torch.int16)
    known = None
    if plan.has_unknown_classes:
        known = torch.ones(size, len(plan.labelling.classes), dtype=torch.bool)
    return Batch(images, labels, ("",) * size, known)


class Tally(TorchDispatchMode):
    """Counts the bytes of the storages that torch operators return, for as long as they live.

    Tensors on the meta device are not counted, because in an estimate it stands for the host.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live_bytes = 0
        self.peak_bytes = 0
        self._counted: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is not torch.ops.prim.device.default:
            for leaf in tree_leaves(result):
                if isinstance(leaf, torch.Tensor) and leaf.device.type != "meta":
                    self._add(leaf.untyped_storage())
        return result

    def _add(self, storage: torch.UntypedStorage) -> None:
        key, size = storage._cdata, storage.nbytes()
        if key not in self._counted:
            self._counted.add(key)
            self.live_bytes += size
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)
            weakref.finalize(storage, self._forget, key, size)

    def _forget(self, key: int, size: int) -> None:
        self._counted.remove(key)
        self.live_bytes -= size


@contextmanager
def estimating() -> Iterator[Tally]:
    """Run code on fake tensors and tally them. Any size takes no memory and little time.

    For a GPU the tally is a lower bound: it omits workspaces, the context and fragmentation.
    """
    with FakeTensorMode(allow_non_fake_inputs=True), Tally() as tally:
        yield tally


def _with_fake_weights(module: M) -> M:
    """Replace a module's weights and buffers with fake tensors. Call it inside `estimating`."""
    fakes: dict[torch.Tensor, Any] = {}
    for layer in module.modules():
        for tensors in (layer._parameters, layer._buffers):
            for name, real in tensors.items():
                if real is not None:
                    fake = torch.empty(real.shape, dtype=real.dtype)
                    if isinstance(real, torch.nn.Parameter):
                        fake = torch.nn.Parameter(fake, real.requires_grad)
                    tensors[name] = fakes.setdefault(real, fake)
    return module


def count_peak(work: Callable[[], object]) -> int:
    """Run `work` and return the peak bytes of its tensors, without operators' scratch space."""
    with Tally() as tally:
        work()
    return int(tally.peak_bytes)


def measure_peak(work: Callable[[], object], device: Device) -> int:
    """Run `work` and return the peak bytes that it allocates, as the allocator reports them."""
    if not device.is_cpu:
        device.release_memory()
        before = device.used_bytes()
        device.reset_peak()
        work()
        return (device.peak_bytes() or before) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    return int(max(itertools.accumulate(changes), default=0))
