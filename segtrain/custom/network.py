"""Wraps a network that a factory builds: MONAI's SegResNet or MedNeXt, or a custom module."""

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

# Imported on demand, since MONAI takes seconds to import and the U-Net does not need it.
BUILT_IN = {"segresnet": "monai.networks.nets:SegResNet", "mednext": "monai.networks.nets:MedNeXt"}
FILTERS = (nn.Conv2d, nn.Conv3d, nn.Linear)
# Stages are small, since a checkpointed stage holds all its activations while it is recomputed.
MAX_FILTERS_PER_STAGE = 4


class ExternalNetwork(SegmentationNetwork):
    """Adapts a factory's module. In 2.5D, the module is 2D and gets the slices as channels."""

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
        """Return the module's logits, or the first of them if it has several outputs."""
        images = images.flatten(1, 2) if self.spec.slices else images
        if self.spec.custom_factory:
            # A copy, since the module may change its input, and a batch may be needed again.
            images = images.clone(memory_format=torch.contiguous_format)
        output = self.net(images)
        while not isinstance(output, Tensor):
            output = next(iter(output.values())) if isinstance(output, Mapping) else output[0]
        # MONAI's DynUNet stacks its outputs along axis 1.
        return output[:, 0] if output.ndim == images.ndim + 1 else output

    def stages(self) -> dict[str, nn.Module]:
        return dict(_stages(self.net, "net"))

    def hidden_filters(self) -> list[nn.Parameter]:
        """Return the weights for Muon: all filters but the first, the output and grouped ones.

        The rows of a grouped filter read different inputs, so orthogonalising them has no meaning.
        """
        layers = [module for module in self.modules() if isinstance(module, FILTERS)][1:]
        weights = dict.fromkeys(
            layer.weight
            for layer in layers
            if len(layer.weight) != self.spec.out_channels and getattr(layer, "groups", 1) == 1
        )
        return [w for w in weights if isinstance(w, nn.Parameter) and w.requires_grad]

    def use_checkpointing(self, is_on: bool) -> None:
        for stage in self.stages().values():
            wrapper = vars(stage).get("forward")
            if isinstance(wrapper, _Checkpointed):
                stage.forward = wrapper.forward
            if is_on:
                stage.forward = _Checkpointed(stage.forward, self.spec.is_random)

    def place(self, device: Device, channels_last: bool = False) -> None:
        """Move the network. A custom module keeps its layout, since `view` may fail in another."""
        if not self.spec.custom_factory:
            super().place(device, channels_last)
        elif next(self.parameters()).device != device.handle:
            self.to(device.handle)


class _Checkpointed:
    """A stage's `forward` that is recomputed in the backward pass, with the same random draws."""

    def __init__(self, forward: Any, is_random: bool) -> None:
        self.forward = forward
        self._is_random = is_random

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        tensors = [value for value in (*inputs, *named.values()) if isinstance(value, Tensor)]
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
    arguments = {
        "spatial_dims": 2 if spec.slices else 3,
        "in_channels": spec.in_channels * (spec.slices or 1),
        "out_channels": spec.out_channels,
    }
    shown = ", ".join(f"{name}={value}" for name, value in arguments.items())
    with reporting_custom_errors(
        f"{factory.name} failed", f"It is called with {shown} and model.options."
    ):
        module = make(**arguments, **copy.deepcopy(factory.options))
    if not isinstance(module, nn.Module):
        raise InputError(
            f"{factory.name} returns {type(module).__name__}. It must return a torch.nn.Module."
        )
    if not spec.custom_factory:
        _replace_group_norms(module)
        subsample_first(module)
    elif any(w.dtype != torch.float32 or not w.is_cpu for w in module.parameters()):
        module.to("cpu", torch.float32)
    return module


def _replace_group_norms(module: nn.Module) -> None:
    """Swap in the equivalent GroupNorm of `model/norm.py`, which says why it is preferred."""
    for name, child in module.named_children():
        if isinstance(child, nn.GroupNorm) and child.affine:
            setattr(module, name, GroupNorm(child.num_groups, child.num_channels, child.eps))
        _replace_group_norms(child)


def _stages(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    """Yield the units of checkpointing: the largest submodules that have few filters."""
    for child_name, child in module.named_children():
        layers = [m for m in child.modules() if next(m.children(), None) is None]
        filters = sum(isinstance(m, (nn.modules.conv._ConvNd, nn.Linear)) for m in layers)
        has_forward = type(child).forward is not nn.Module.forward
        if filters > MAX_FILTERS_PER_STAGE or not has_forward:
            yield from _stages(child, f"{name}.{child_name}")
        elif filters and len(layers) > 1:
            yield f"{name}.{child_name}", child
