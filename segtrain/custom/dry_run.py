"""Finds out what an external network takes and does, by running it on a little noise."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from segtrain.custom.loading import reporting_custom_errors
from segtrain.custom.network import ExternalNetwork
from segtrain.device.randomness import RandomState, seeded
from segtrain.errors import InputError, join_truncated
from segtrain.events import Note, OnEvent
from segtrain.model.building import seeded_network
from segtrain.plan import Network, format_axes
from segtrain.planning.memory import count_peak

CPU = torch.device("cpu")
SIDES_3D, SIDES_2D = (16, 32, 64), (16, 32, 64, 128, 256)
LEAST_DIVISOR = 8
# Twice the maps that a forward pass is seen to hold, in the units of `inference/placement.py`.
MAPS_A_WIDTH = 4
GRADIENT_TOLERANCE = 1e-4


class _WrongOutputError(InputError):
    """No other patch would mend it."""


class DryRun:
    def __init__(self, spec: Network) -> None:
        assert spec.external is not None
        network = seeded_network(spec, seed=0)
        assert isinstance(network, ExternalNetwork)
        self._spec, self._external, self._network = spec, spec.external, network
        self._name = spec.external.factory.name
        self._refuse_odd_state()

    def with_patches(self, asked: Sequence[int] | None) -> Network:
        """The network with the patches that it takes. `asked` is the config's, if it has one."""
        with seeded(CPU, 0):
            try:
                least, divisors = self._search()
            except InputError:
                if asked is None:
                    raise
                self._forward(asked)  # It may take one size only.
                least = divisors = tuple(asked)
            if asked and not _is_among(asked, least, divisors) and self._takes(asked):
                least = tuple(map(min, least, asked))
                divisors = tuple(map(math.gcd, divisors, asked))
        if self._spec.slices:
            least, divisors = (1, *least[1:]), (1, *divisors[1:])
        external = self._external.replace(least_patch=least, divisors=divisors)
        return self._spec.replace(external=external)

    def with_behaviour(self, on_event: OnEvent) -> Network:
        """The network with all that the engine must know of it."""
        network, patch = self._network, self._spec.dry_run_patch
        with seeded(CPU, 0):
            floats = count_peak(lambda: self._forward(patch)) / 4
            images = self._noise(patch, samples=2)
            with self._blamed(patch):
                in_prediction = self._gradient(images, is_training=False)
                before = RandomState(CPU)
                plain = self._gradient(images, is_training=True)
            is_random = before.has_moved()
            # Outputs that are stacked behind the first leave a gradient of zeros.
            used = in_prediction.keys() | {name for name in plain if plain[name].any()}
            unused = [
                name
                for name, weight in network.named_parameters()
                if weight.requires_grad and name not in used
            ]
            external = self._external.replace(
                width=math.ceil(floats / math.prod(self._spec.output_shape(patch)) / MAPS_A_WIDTH),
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
                can_checkpoint = self._checkpoints_to(plain, images)
        if unused:
            layers = dict.fromkeys(name.rpartition(".")[0] for name in unused)
            found = f"Only the first output of {self._name} is trained and used"
            on_event(Note(f"{found}, so these stay as they are: {join_truncated(layers)}."))
        return spec.replace(external=external.replace(can_checkpoint=can_checkpoint))

    def _search(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The least patch, and the steps by which each of its sides may grow."""
        sides = SIDES_2D if self._spec.slices else SIDES_3D
        side = next((side for side in sides if self._takes([side] * 3)), None)
        if side is None:
            self._forward([sides[-1]] * 3)  # Raises, with the cause.
            side = sides[-1]

        def grows(axis: int, step: int) -> bool:
            return self._takes([side + step * (own == axis) for own in range(3)])

        steps = [step for step in (LEAST_DIVISOR, *sides) if step <= side]
        found = [next((s for s in steps if grows(axis, s)), None) for axis in range(3)]
        if None in found:
            raise InputError(
                f"{self._name} takes patches with a side of {side}, and no larger ones. "
                f"Set train.patch: {side}."
            )
        divisors = tuple(step or side for step in found)
        least = tuple(min(side, 2 * step) for step in divisors)
        return least if self._takes(least) else (side,) * 3, divisors

    def _takes(self, patch: Sequence[int]) -> bool:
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
        with self._blamed(patch):
            found = tuple(self._network.eval().first_output(self._noise(patch, samples=1)).shape)
        wanted = (1, spec.out_channels, *patch[spec.spatial_axes])
        if found != wanted:
            kind = InputError if found[:2] == wanted[:2] else _WrongOutputError
            raise kind(
                f"{self._name} gives an output of the shape {found}, and {wanted} is needed: "
                "logits for each of out_channels, at the size of the input. Of several outputs, "
                "that one must come first."
            )

    def _blamed(self, patch: Sequence[int]) -> AbstractContextManager[None]:
        size = format_axes(patch[self._spec.spatial_axes])
        remedy = "Mend it, or if it takes one size only, give that as train.patch."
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

    def _checkpoints_to(self, plain: dict[str, Tensor], images: Tensor) -> bool:
        """A stage that changes its input in place, or keeps a state, cannot be run twice."""
        self._network.use_checkpointing(True)
        try:
            again = self._gradient(images, is_training=True)
        except RuntimeError:
            return False
        if again.keys() != plain.keys():
            return False
        ours, theirs = (torch.cat([g.flatten() for g in own.values()]) for own in (plain, again))
        return bool((ours - theirs).norm() <= GRADIENT_TOLERANCE * ours.norm())

    def _refuse_activation(self, images: Tensor) -> None:
        last = self._network.eval().first_output(images[:1]).grad_fn
        if last and (name := last.name().partition("Backward")[0]) in ("Softmax", "Sigmoid"):
            found = f"{self._name} ends in a {name.lower()}, which would be applied twice"
            raise InputError(f"{found} and spoil the training. Let it return logits.")

    def _refuse_odd_state(self) -> None:
        weights = list(self._network.parameters())
        if any(map(nn.parameter.is_lazy, weights)):
            cause = "has lazy layers. Run it once in the factory, so that they get their sizes"
        elif not any(weight.requires_grad for weight in weights):
            cause = "has no weight to train. Leave at least one layer unfrozen"
        elif not all(isinstance(own, Tensor) for own in self._network.state_dict().values()):
            cause = "has more than tensors in its state_dict, and a model file holds only those"
        else:
            return
        raise InputError(f"the network of {self._name} {cause}.")


def _is_among(patch: Sequence[int], least: Sequence[int], divisors: Sequence[int]) -> bool:
    sides = zip(patch, least, divisors, strict=True)
    return all(side >= smallest and side % step == 0 for side, smallest, step in sides)
