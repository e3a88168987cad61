"""A network that a factory builds: MONAI's SegResNet or MedNeXt, or any module of the user's."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from segtrain.custom.loading import load_factory, reporting_custom_errors
from segtrain.device import Device
from segtrain.device.randomness import RandomState
from segtrain.errors import InputError
from segtrain.model.network import SegmentationNetwork, subsample_first
from segtrain.model.norm import GroupNorm
from segtrain.plan import Network

# By name, since importing MONAI takes seconds and the U-Net does without it.
BUILT_IN = {"segresnet": "monai.networks.nets:SegResNet", "mednext": "monai.networks.nets:MedNeXt"}
FILTERS = (nn.Conv2d, nn.Conv3d, nn.Linear)
# A stage keeps only its input when it is checkpointed, and all its activations while it is redone.
MOST_FILTERS_A_STAGE = 4


class ExternalNetwork(SegmentationNetwork):
    """In 2.5D, the module is a 2D one that gets each channel's slices as channels."""

    def __init__(self, spec: Network) -> None:
        super().__init__(spec)
        assert spec.external is not None
        self.net = _build(spec)
        for name, weight in self.named_parameters():
            if name in spec.external.unused:
                weight.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        logits = self.first_output(images)
        return logits.unsqueeze(2) if self.spec.slices else logits

    def first_output(self, images: Tensor) -> Tensor:
        images = images.flatten(1, 2) if self.spec.slices else images
        if self.spec.custom_factory:
            # A copy, since the module may change its input, and a batch may be needed again.
            images = images.clone(memory_format=torch.contiguous_format)
        output = self.net(images)
        while not isinstance(output, Tensor):
            output = next(iter(output.values())) if isinstance(output, Mapping) else output[0]
        # MONAI's DynUNet stacks its outputs behind the batch's axis.
        return output[:, 0] if output.ndim == images.ndim + 1 else output

    def stages(self) -> dict[str, nn.Module]:
        return dict(_stages(self.net, "net"))

    def hidden_filters(self) -> list[nn.Parameter]:
        """Less those at the two ends, and depthwise ones, whose rows have nothing in common."""
        layers = [module for module in self.modules() if isinstance(module, FILTERS)][1:]
        weights = dict.fromkeys(
            layer.weight
            for layer in layers
            if len(layer.weight) != self.spec.out_channels and getattr(layer, "groups", 1) == 1
        )
        return [w for w in weights if isinstance(w, nn.Parameter) and w.requires_grad]

    def use_checkpointing(self, is_on: bool) -> None:
        for stage in self.stages().values():
            if isinstance(wrapper := vars(stage).get("forward"), _Checkpointed):
                stage.forward = wrapper.forward
            if is_on:
                stage.forward = _Checkpointed(stage.forward, self.spec.is_random)

    def place(self, device: Device, channels_last: bool = False) -> None:
        """A user's module keeps its layout: `view`, for one, fails in any other."""
        if not self.spec.custom_factory:
            super().place(device, channels_last)
        elif next(self.parameters()).device != device.handle:
            self.to(device.handle)


class _Checkpointed:
    """A stage's `forward`, run again in the backward pass with the same random draws."""

    def __init__(self, forward: Any, is_random: bool) -> None:
        self.forward, self._is_random = forward, is_random

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        tensors = [own for own in (*inputs, *named.values()) if isinstance(own, Tensor)]
        if not (torch.is_grad_enabled() and tensors):
            return self.forward(*inputs, **named)
        run = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)
        if self._is_random:
            draws = RandomState(tensors[0].device)
            run = partial(run, context_fn=lambda: (nullcontext(), draws.replayed()))
        return run(partial(self.forward, **named), *inputs)


def _build(spec: Network) -> nn.Module:
    assert spec.external is not None
    factory = spec.external.factory
    make = (
        load_factory(factory) if spec.custom_factory else resolve_name(BUILT_IN[factory.reference])
    )
    ends = {
        "spatial_dims": 2 if spec.slices else 3,
        "in_channels": spec.in_channels * (spec.slices or 1),
        "out_channels": spec.out_channels,
    }
    given = ", ".join(f"{name}={value}" for name, value in ends.items())
    with reporting_custom_errors(
        f"{factory.name} failed", f"It is called with {given} and model.options."
    ):
        module = make(**ends, **copy.deepcopy(factory.options))
    if not isinstance(module, nn.Module):
        raise InputError(
            f"{factory.name} returns {type(module).__name__}. It must return a torch.nn.Module."
        )
    if not spec.custom_factory:
        _use_our_norms(module)
        subsample_first(module)
    elif any(w.dtype != torch.float32 or not w.is_cpu for w in module.parameters()):
        module.to("cpu", torch.float32)
    return module


def _use_our_norms(module: nn.Module) -> None:
    """They compute the same from the same weights. `norm.py` says why they are better here."""
    for name, child in module.named_children():
        if isinstance(child, nn.GroupNorm) and child.affine:
            setattr(module, name, GroupNorm(child.num_groups, child.num_channels, child.eps))
        _use_our_norms(child)


def _stages(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    """The largest parts that have a few filters and more than one layer."""
    for own, child in module.named_children():
        layers = [m for m in child.modules() if next(m.children(), None) is None]
        filters = sum(isinstance(m, (nn.modules.conv._ConvNd, nn.Linear)) for m in layers)
        is_called = type(child).forward is not nn.Module.forward
        if filters > MOST_FILTERS_A_STAGE or not is_called:
            yield from _stages(child, f"{name}.{own}")
        elif filters and len(layers) > 1:
            yield f"{name}.{own}", child
