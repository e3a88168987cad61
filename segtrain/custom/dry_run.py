"""Runs an external network on noise, to find the patch sizes that it accepts and its behaviour.

An external network is one that a factory builds: a custom network, or one of MONAI's.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache

import torch
from torch import Tensor, nn

from segtrain.custom.loading import reporting_custom_errors
from segtrain.custom.network import ExternalNetwork
from segtrain.device.randomness import RandomState, seeded
from segtrain.errors import InputError, join_truncated
from segtrain.events import Event, Note, OnEvent
from segtrain.model.building import seeded_network
from segtrain.plan import Network, format_axes
from segtrain.planning.memory import count_peak

CPU = torch.device("cpu")
SIDES_3D, SIDES_2D = (16, 32, 64), (16, 32, 64, 128, 256)
MIN_DIVISOR = 8
# Converts a forward pass's peak floats per voxel to the width of a U-Net that needs as much memory
# to predict. It includes a safety factor of two.
MAPS_PER_FEATURE = 4
GRADIENT_TOLERANCE = 1e-4


@cache
def with_patch_sizes(spec: Network, requested: tuple[int, ...] | None) -> Network:
    """A cached `DryRun.with_patches`, since the planner asks for many candidate sizes."""
    return DryRun(spec).with_patches(requested)


def with_dry_run_results(spec: Network, on_event: OnEvent) -> Network:
    """A cached `DryRun.with_behaviour`. The built-in U-Net needs no dry run."""
    if spec.external is None:
        return spec
    spec, events = _dry_run(spec)
    for event in events:
        on_event(event)
    return spec


@cache
def _dry_run(spec: Network) -> tuple[Network, list[Event]]:
    events: list[Event] = []
    return DryRun(spec).with_behaviour(events.append), events


class _WrongOutputError(InputError):
    """The output has the wrong batch size or channels, which no other patch size would fix."""


class DryRun:
    """Builds an external network on the CPU, and refuses one that cannot be trained."""

    def __init__(self, spec: Network) -> None:
        assert spec.external is not None
        network = seeded_network(spec, seed=0)
        assert isinstance(network, ExternalNetwork)
        self._spec = spec
        self._external = spec.external
        self._network = network
        self._name = spec.external.factory.name
        self._refuse_unusable_weights()

    def with_patches(self, requested: Sequence[int] | None) -> Network:
        """Return the spec with its smallest patch and divisors. `requested` is `train.patch`."""
        with seeded(CPU, 0):
            try:
                smallest, divisors = self._search_patches()
            except InputError:
                if requested is None:
                    raise
                self._forward(requested)  # It may accept only this size.
                smallest = divisors = tuple(requested)
            if (
                requested
                and not _is_allowed(requested, smallest, divisors)
                and self._accepts(requested)
            ):
                smallest = tuple(map(min, smallest, requested))
                divisors = tuple(map(math.gcd, divisors, requested))
        if self._spec.slices:
            smallest, divisors = (1, *smallest[1:]), (1, *divisors[1:])
        external = self._external.replace(least_patch=smallest, divisors=divisors)
        return self._spec.replace(external=external)

    def with_behaviour(self, on_event: OnEvent) -> Network:
        """Return the spec with what the engine must know about the network.

        That is its memory use, its norm, whether it draws random numbers, which weights are unused
        or frozen, and whether activation checkpointing works.
        """
        network, patch = self._network, self._spec.dry_run_patch
        with seeded(CPU, 0):
            floats = count_peak(lambda: self._forward(patch)) / 4
            images = self._noise(patch, samples=2)
            with self._reporting_errors(patch):
                in_prediction = self._gradient(images, is_training=False)
                before = RandomState(CPU)
                plain = self._gradient(images, is_training=True)
            is_random = before.has_moved()
            # Weights that feed only later outputs of a stacked tensor get a gradient of zeros.
            used = in_prediction.keys() | {name for name in plain if plain[name].any()}
            unused = [
                name
                for name, weight in network.named_parameters()
                if weight.requires_grad and name not in used
            ]
            external = self._external.replace(
                width=math.ceil(
                    floats / math.prod(self._spec.output_shape(patch)) / MAPS_PER_FEATURE
                ),
                is_random=is_random,
                unused=tuple(unused),
                frozen=tuple(n for n, w in network.named_parameters() if not w.requires_grad),
            )
            has_batch_norm = any(
                isinstance(module, nn.modules.batchnorm._BatchNorm) for module in network.modules()
            )
            spec = self._spec.replace(
                external=external, norm="batch" if has_batch_norm else "group"
            )
            self._refuse_activation(images)
            network.spec = spec
            with before.replayed():
                can_checkpoint = self._can_checkpoint(plain, images)
        if unused:
            layers = dict.fromkeys(name.rpartition(".")[0] for name in unused)
            cause = f"Only the first output of {self._name} is trained and used"
            on_event(Note(f"{cause}, so these layers are not trained: {join_truncated(layers)}."))
        return spec.replace(external=external.replace(can_checkpoint=can_checkpoint))

    def _search_patches(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the smallest patch, and the step by which each of its sides may grow."""
        sides = SIDES_2D if self._spec.slices else SIDES_3D
        side = next((side for side in sides if self._accepts([side] * 3)), None)
        if side is None:
            self._forward([sides[-1]] * 3)  # Raises an error that shows the cause.
            side = sides[-1]

        def grows(axis: int, step: int) -> bool:
            patch = [side] * 3
            patch[axis] += step
            return self._accepts(patch)

        steps = [step for step in (MIN_DIVISOR, *sides) if step <= side]
        step_by_axis = [next((s for s in steps if grows(axis, s)), None) for axis in range(3)]
        if None in step_by_axis:
            raise InputError(
                f"{self._name} takes patches with a side of {side}, and no larger ones. "
                f"Set train.patch: {side}."
            )
        divisors = tuple(step or side for step in step_by_axis)
        smallest = tuple(min(side, 2 * step) for step in divisors)
        return smallest if self._accepts(smallest) else (side,) * 3, divisors

    def _accepts(self, patch: Sequence[int]) -> bool:
        try:
            self._forward(patch)
        except _WrongOutputError:
            raise
        except InputError:
            return False
        return True

    @torch.no_grad()
    def _forward(self, patch: Sequence[int]) -> None:
        spec = self._spec
        with self._reporting_errors(patch):
            shape = tuple(self._network.eval().first_output(self._noise(patch, samples=1)).shape)
        wanted = (1, spec.out_channels, *patch[spec.spatial_axes])
        if shape != wanted:
            error_type = InputError if shape[:2] == wanted[:2] else _WrongOutputError
            raise error_type(
                f"{self._name} gives an output of the shape {shape}, and {wanted} is needed: "
                "logits for each of out_channels, at the size of the input. Of several outputs, "
                "that one must come first."
            )

    def _reporting_errors(self, patch: Sequence[int]) -> AbstractContextManager[None]:
        size = format_axes(patch[self._spec.spatial_axes])
        remedy = "Fix it, or if it accepts only one size, give that as train.patch."
        return reporting_custom_errors(f"{self._name} fails on a patch of {size}", remedy)

    def _noise(self, patch: Sequence[int], samples: int) -> Tensor:
        spec = self._spec
        return torch.randn(samples, spec.in_channels, spec.slices or patch[0], *patch[1:])

    def _gradient(self, images: Tensor, is_training: bool) -> dict[str, Tensor]:
        network = self._network.train(is_training)
        network.zero_grad()
        logits = network(images)
        wanted = (len(images), self._spec.out_channels, *self._spec.output_shape(images.shape[2:]))
        if logits.shape != wanted or not logits.requires_grad:
            raise InputError(
                f"in {'training' if is_training else 'prediction'}, the first output of "
                f"{self._name} must have the shape {wanted} and a gradient. It has the shape "
                f"{tuple(logits.shape)} and {'one' if logits.requires_grad else 'none'}."
            )
        logits.square().mean().backward()
        return {n: w.grad for n, w in network.named_parameters() if w.grad is not None}

    def _can_checkpoint(self, plain: dict[str, Tensor], images: Tensor) -> bool:
        """Whether activation checkpointing reproduces the `plain` gradient.

        It runs each stage twice, which fails if a stage keeps state or changes its input in place.
        """
        self._network.use_checkpointing(True)
        try:
            again = self._gradient(images, is_training=True)
        except RuntimeError:
            return False
        if again.keys() != plain.keys():
            return False
        expected = torch.cat([gradient.flatten() for gradient in plain.values()])
        actual = torch.cat([gradient.flatten() for gradient in again.values()])
        return bool((expected - actual).norm() <= GRADIENT_TOLERANCE * expected.norm())

    def _refuse_activation(self, images: Tensor) -> None:
        last = self._network.eval().first_output(images[:1]).grad_fn
        name = last.name().partition("Backward")[0] if last else None
        if name in ("Softmax", "Sigmoid"):
            raise InputError(
                f"{self._name} ends in a {name.lower()}, which would be applied twice and harm "
                "training. Make it return logits."
            )

    def _refuse_unusable_weights(self) -> None:
        weights = list(self._network.parameters())
        if any(map(nn.parameter.is_lazy, weights)):
            cause = "has lazy layers. Run it once in the factory, so that they get their sizes"
        elif not any(weight.requires_grad for weight in weights):
            cause = "has no weight to train. Leave at least one layer unfrozen"
        elif not all(isinstance(value, Tensor) for value in self._network.state_dict().values()):
            cause = "has more than tensors in its state_dict, and a model file holds only those"
        else:
            return
        raise InputError(f"the network of {self._name} {cause}.")


def _is_allowed(patch: Sequence[int], smallest: Sequence[int], divisors: Sequence[int]) -> bool:
    sides = zip(patch, smallest, divisors, strict=True)
    return all(side >= minimum and side % step == 0 for side, minimum, step in sides)
