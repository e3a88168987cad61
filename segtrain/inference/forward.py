"""A network's forward pass: by the device's fast path where that proves right, else plainly."""

import math
import time
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from segtrain.device import Device, FastPathError, Precision, first_line
from segtrain.events import Note, OnEvent, WarningEvent
from segtrain.model.model_file import Model
from segtrain.model.network import SegmentationNetwork

# How far rounding may move the logits, as a share of their spread. A GPU's fp32 convolutions round
# their factors as fp16 does.
TOLERANCES = {"fp32": 0.04, "fp16": 0.04, "bf16": 0.1}
# A first pass also prepares its kernels, so a quick one is timed several times.
TIMED_PASSES, TIMING_SECONDS = 3, 0.3
# bf16 is given up only if it is clearly slower, so that noise on the clock changes no mask.
SLOWER_FACTOR = 1.3


class Forward:
    """Places the models' networks, and runs them.

    A GPU's fast path is fused norms, and a CPU's is bf16. Each network's first batch goes both
    ways, on a GPU for each shape and precision. Only if the two agree is the fast path used.
    """

    def __init__(
        self, models: Sequence[Model], device: Device, on_event: OnEvent, tries_bf16: bool
    ) -> None:
        self._device, self._on_event, self._tries_bf16 = device, on_event, tries_bf16
        self._fusing: list[SegmentationNetwork] = []
        self._proven: set[tuple[nn.Module, Precision, torch.Size]] = set()
        self._cpu_precisions: dict[nn.Module, Precision] = {}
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
        if self._tries_bf16:
            if network not in self._cpu_precisions:
                self._cpu_precisions[network] = self._cpu_precision(network, images[:2])
            return self._run(network, images, self._cpu_precisions[network])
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
        error = _error(self._fused(network, images, precision), plain, images)
        if error is None:
            return plain
        if error <= TOLERANCES[precision]:
            self._proven.add((network, precision, images.shape))
        else:
            self._give_up(
                WarningEvent(
                    f"On {self._device.name}, the fused norm gives other scores than plain torch "
                    f"(off by {error:.0%} in {precision}). Going on in plain torch."
                )
            )
        return plain

    def _give_up(self, reason: Note | WarningEvent) -> None:
        for network in self._fusing:
            self._device.place(network)
        self._fusing = []
        self._device.release_memory()
        self._on_event(reason)

    def _cpu_precision(self, network: nn.Module, images: Tensor) -> Precision:
        """bf16 if it gives fp32's logits, and is not slower."""
        if not _contrast(images) > 0:
            images = images + torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
        plain, plain_seconds = self._timed(network, images, "fp32")
        try:
            fast, seconds = self._timed(network, images, "bf16")
        except Exception as failure:  # A user's network may fail in any way, and has run in fp32.
            reason = first_line(failure)
        else:
            error = _error(fast, plain, images)
            if error is None:
                reason = "the scores are constant or not finite, so it cannot be checked."
            elif not error <= TOLERANCES["bf16"]:
                reason = f"its scores are off by {error:.0%}."
            elif seconds > SLOWER_FACTOR * plain_seconds:
                reason = "it is slower for this network."
            else:
                return "bf16"
        self._on_event(Note(f"bf16 is not used: {reason}"))
        return "fp32"

    def _timed(
        self, network: nn.Module, images: Tensor, precision: Precision
    ) -> tuple[Tensor, float]:
        seconds: list[float] = []
        while len(seconds) < TIMED_PASSES and sum(seconds) < TIMING_SECONDS:
            started = time.perf_counter()
            logits = self._run(network, images, precision)
            seconds.append(time.perf_counter() - started)
        return logits, min(seconds)


def _error(found: Tensor, expected: Tensor, images: Tensor) -> float | None:
    """As a share of the logits' spread. None for blank windows, or logits that overflow."""
    expected = expected.float()
    errors = (found - expected).abs_()
    spread = expected.var((2, 3, 4), correction=0).mean().sqrt()
    lowest, highest = expected.aminmax()
    # The first finds a small error everywhere, and the second a large one in a few voxels.
    typical = torch.linalg.vector_norm(errors) / (spread * math.sqrt(errors.numel()))
    worst = errors.max() / (highest - lowest)
    readings = [typical.maximum(worst), spread, _contrast(images)]
    error, logit_spread, contrast = torch.stack(readings).tolist()
    return error if contrast > 0 and 0 < logit_spread < math.inf else None


def _contrast(images: Tensor) -> Tensor:
    return images.var((2, 3, 4), correction=0).max()
