"""How much memory a step takes, found by running the real engine on fake tensors."""

from dataclasses import dataclass

import numpy as np
import torch

from segtrain.device import Device
from segtrain.errors import InputError
from segtrain.memory import estimating
from segtrain.model.unet import UNet
from segtrain.plan import Plan, format_axes
from segtrain.training.batches import Batch
from segtrain.training.engine import Engine
from segtrain.training.execution import Execution
from segtrain.training.paths import PLAIN, StepPath
from segtrain.training.ranks import Ranks
from segtrain.units import format_bytes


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
    return Batch(images, labels, ("",) * size)


def estimate_footprint(
    plan: Plan, execution: Execution, device: Device, path: StepPath = PLAIN
) -> Footprint:
    """Compiling changes the tensors in ways that cannot be seen here, and is left out."""
    stand_in = (Device if device.is_cpu else _FakeAccelerator)(torch.device("cpu"), 0)
    with estimating() as tally:
        network = UNet(plan.network)
        if not device.is_cpu:
            network.imitate_accelerator()
        engine = Engine(plan, network, stand_in, execution, Ranks(), StepPath(fused=path.fused))
        weights = sum(weight.nbytes for weight in network.parameters())
        optimizer = tally.live_bytes - 2 * weights
        batches = [blank_batch(plan) for _ in range(2 if path.captured else 1)]
        marks = [("inputs", tally.live_bytes)]
        stages = [(f"encoder {n}", stage) for n, stage in enumerate(network.encoder)]
        stages += [(f"decoder {n}", stage) for n, stage in enumerate(network.decoder)]
        activations: dict[str, int] = {}

        def mark(name: str) -> None:
            if torch.is_grad_enabled():
                activations.setdefault(name, max(0, tally.live_bytes - marks[-1][1]))
                marks.append((name, tally.live_bytes))

        network.register_forward_pre_hook(lambda *_: mark("inputs"))
        for name, stage in stages:
            stage.register_forward_hook(lambda *_, name=name: mark(name))
        engine.loss.register_forward_pre_hook(lambda *_: mark("head and loss"))
        # A third micro-batch takes no more than the second.
        engine.take_step(batches[0][: 2 * execution.micro_batch])
        return Footprint(tally.peak_bytes, weights, weights, optimizer, activations)


def first_fitting(plan: Plan, rungs: list[Execution], device: Device) -> tuple[int, Footprint]:
    """The first rung that is estimated to fit, with its footprint."""
    for number, execution in enumerate(rungs):
        footprint = estimate_footprint(plan, execution, device)
        if footprint.peak <= device.room_bytes:
            return number, footprint
    raise InputError(does_not_fit(plan, rungs[-1], device))


def does_not_fit(plan: Plan, execution: Execution, device: Device) -> str:
    def axes(patch: tuple[int, ...]) -> str:
        return format_axes(patch[1:] if plan.network.slices else patch)

    remedy = "No patch would: make model.features smaller"
    if patch := fitting_patch(plan, execution, device):
        remedy = f"train.patch=[{axes(patch).replace(' x ', ',')}] is estimated to fit"
    return (
        f"A patch of {axes(plan.patch)} does not fit in {format_bytes(device.memory_bytes)} on "
        f"{device.name}, even with {execution}. {remedy}."
    )


def fitting_patch(plan: Plan, execution: Execution, device: Device) -> tuple[int, ...] | None:
    """A smaller patch, as like the plan's as can be, that is estimated to fit."""
    divisors = np.array(plan.network.divisors)
    smallest = np.array(plan.patch if plan.network.slices else 2 * divisors)
    smallest[1:] = 2 * divisors[1:]
    patch = np.array(plan.patch)
    while (patch > smallest).any():
        target_voxels = 0.8 * patch.prod()
        while patch.prod() > target_voxels and (patch > smallest).any():
            axis = int(np.argmax(np.where(patch > smallest, patch / plan.patch, 0)))
            patch[axis] -= divisors[axis]
        smaller = plan.replace(patch=tuple(patch.tolist()))
        if estimate_footprint(smaller, execution, device).peak <= device.room_bytes:
            return smaller.patch
    return None
