"""A network's forward pass: with fused norms where they prove right, else in plain torch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from segtrain.device import Device, FastPathError, Precision, first_line
from segtrain.events import Note, OnEvent, WarningEvent
from segtrain.model.modelfile import Model
from segtrain.model.network import SegmentationNetwork

# How far rounding may move the logits, as a share of their spread. A GPU's fp32 convolutions round
# their factors as fp16 does.
TOLERANCES = {"fp32": 0.04, "fp16": 0.04, "bf16": 0.1}


class Forward:
    """Places the models' networks, and runs them.

    Each network's first batch of a shape and a precision goes through it both plain and fused.
    Only if the two agree do later ones run fused.
    """

    def __init__(self, models: Sequence[Model], device: Device, on_event: OnEvent) -> None:
        self._device, self._on_event = device, on_event
        self._fusing: list[SegmentationNetwork] = []
        self._proven: set[tuple[nn.Module, Precision, torch.Size]] = set()
        for model in models:
            network = model.network.eval()
            if isinstance(network, SegmentationNetwork):
                network.fuse_norms(False)
                if network.spec.norm == "instance" and device.no_triton_reason is None:
                    self._fusing.append(network)
                network.place(device, channels_last=network in self._fusing)
            else:
                device.place(network)

    @property
    def layout(self) -> torch.memory_format:
        """That of the input. With one channel it is ambiguous, and torch would choose otherwise."""
        is_last = self._device.is_cpu or self._fusing
        return torch.channels_last_3d if is_last else torch.contiguous_format

    def __call__(self, network: nn.Module, images: Tensor, precision: Precision) -> Tensor:
        if isinstance(network, SegmentationNetwork) and network in self._fusing:
            try:
                if (network, precision, images.shape) in self._proven:
                    return self._fused(network, images, precision)
                return self._trial(network, images, precision)
            except FastPathError as error:
                cause = first_line(error)
            self._give_up(Note(f"The fused norm cannot run: {cause} Going on in plain torch."))
        return self._run(network, images, precision)

    def _run(self, network: nn.Module, images: Tensor, precision: Precision) -> Tensor:
        with self._device.autocast(precision):
            logits: Tensor = network(images)
        return logits

    def _fused(self, network: SegmentationNetwork, images: Tensor, precision: Precision) -> Tensor:
        network.fuse_norms(True)
        try:
            return self._run(network, images, precision)
        finally:
            network.fuse_norms(False)

    def _trial(self, network: SegmentationNetwork, images: Tensor, precision: Precision) -> Tensor:
        """The plain logits. The fused ones are only compared with them."""
        plain = self._run(network, images, precision)
        errors = self._fused(network, images, precision).float().sub_(plain).abs_()
        plain = plain.float()
        spread = plain.var((2, 3, 4), correction=0).mean().sqrt()
        lowest, highest = plain.aminmax()
        readings = (
            # The first finds a small error everywhere, and the second a large one in a few voxels.
            torch.linalg.vector_norm(errors) / (spread * math.sqrt(errors.numel())),
            errors.max() / (highest - lowest),
            spread,
            images.var((2, 3, 4), correction=0).max(),
        )
        typical, worst, logit_spread, contrast = torch.stack(readings).tolist()
        if not (contrast > 0 and 0 < logit_spread < math.inf):
            return plain  # Blank windows prove nothing, and nor do scores that overflow.
        if typical <= TOLERANCES[precision] and worst <= TOLERANCES[precision]:
            self._proven.add((network, precision, images.shape))
        else:
            self._give_up(
                WarningEvent(
                    f"On {self._device.name}, the fused norm gives other scores than plain torch "
                    f"(off by {max(typical, worst):.0%} in {precision}). Going on in plain torch."
                )
            )
        return plain

    def _give_up(self, reason: Note | WarningEvent) -> None:
        for network in self._fusing:
            self._device.place(network)
        self._fusing = []
        self._on_event(reason)
