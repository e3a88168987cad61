"""How much memory a step takes, found by running the real engine on fake tensors."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from segtrain.device import Device
from segtrain.memory import Tally, estimating, faked
from segtrain.model.building import build_network, seeded_network
from segtrain.model.network import SegmentationNetwork
from segtrain.patches.batches import Batch
from segtrain.plan import Plan
from segtrain.step.distributed import Ranks
from segtrain.step.engine import Engine
from segtrain.step.execution import PLAIN, Execution, StepPath

UPDATE_COPIES = 4  # of the gradient, which the optimiser holds while it updates


@dataclass(frozen=True)
class Footprint:
    """Bytes of tensors. The parts do not all live at once, so they do not add up to the peak."""

    peak: int
    weights: int
    gradients: int
    optimizer: int
    activations: dict[str, int]  # what each stage keeps for the backward pass


class _FakeAccelerator(Device):
    """Fake CUDA tensors cannot run a module, so fake CPU tensors stand in for them.

    The network and the loss choose their own types, so autocast gives the same sizes.
    """

    @property
    def is_cpu(self) -> bool:
        return False

    @property
    def host(self) -> torch.device:
        return torch.device("meta")  # which is not tallied


def blank_batch(plan: Plan) -> Batch:
    size, output = plan.recipe.batch_size, plan.network.output_shape(plan.patch)
    images = torch.zeros(size, plan.network.in_channels, *plan.patch)
    labels = torch.zeros(size, plan.label_layers, *output, dtype=torch.int16)
    known = None
    if plan.labelling.missing == "unknown":
        known = torch.ones(size, len(plan.labelling.classes), dtype=torch.bool)
    return Batch(images, labels, ("",) * size, known)


def estimate_footprint(
    plan: Plan, execution: Execution, device: Device, path: StepPath = PLAIN
) -> Footprint:
    """Compiling changes the tensors in ways that cannot be seen here, and is left out."""
    stand_in = (Device if device.is_cpu else _FakeAccelerator)(torch.device("cpu"), 0)
    # A factory may read values as it builds, such as a pretrained network's.
    real = seeded_network(plan.network, 0) if plan.network.external else None
    try:
        with estimating() as tally:
            network = build_network(plan.network) if real is None else faked(real)
            if not device.is_cpu:
                network.imitate_accelerator()
            return _count(plan, network, stand_in, execution, path, tally)
    except Exception:
        if not plan.has_own_code:
            raise
    return _scaled_up(plan, execution, path)


def _scaled_up(plan: Plan, execution: Execution, path: StepPath) -> Footprint:
    """For code that looks at values: from a real step on a small patch, in fp32."""
    small = plan.replace(patch=plan.network.trial_patch)
    execution = execution.replace(precision="fp32", offload_activations=False)
    with Tally() as tally:
        network, cpu = seeded_network(plan.network, 0), Device(torch.device("cpu"), 0)
        found = _count(small, network, cpu, execution, path, tally, Engine.compute_gradients)
    ratio = math.prod(plan.patch) / math.prod(small.patch)
    fixed = found.weights + found.gradients + found.optimizer
    activations = {stage: round(ratio * size) for stage, size in found.activations.items()}
    passing = max(round(ratio * (found.peak - fixed)), UPDATE_COPIES * found.gradients)
    return replace(found, peak=fixed + passing, activations=activations)


def _count(
    plan: Plan,
    network: SegmentationNetwork,
    device: Device,
    execution: Execution,
    path: StepPath,
    tally: Tally,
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
    # A third micro-batch takes no more than the second.
    work(engine, batches[0][: 2 * execution.micro_batch])
    return Footprint(tally.peak_bytes, weights, gradients, optimizer, activations)
