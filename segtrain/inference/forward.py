"""Running the networks. A device's fast path is used once its logits have been checked."""

import math
import time
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from segtrain.device import Device, FastPathError, Precision, first_line
from segtrain.events import Note, OnEvent, WarningEvent
from segtrain.model.model_file import Model
from segtrain.model.network import SegmentationNetwork

# The largest `_relative_error` that rounding can explain. fp32 has the tolerance of fp16 because a
# GPU's fp32 convolutions use TF32, whose mantissa is as short as that of fp16.
TOLERANCES = {"fp32": 0.04, "fp16": 0.04, "bf16": 0.1}
# The first forward pass also prepares its kernels, so a short one is timed several times.
TIMED_PASSES, TIMING_SECONDS = 3, 0.3
# bf16 is rejected only if it is clearly slower, so that timing noise does not change a mask.
SLOWER_FACTOR = 1.3


class Forward:
    """Moves the models' networks to a device, and runs their forward passes.

    The fast path is fused norms on a GPU, and bf16 on a CPU. Each network's first batch runs both
    with and without it, and it is used only if the results agree. On a GPU, this check is repeated
    for each shape and precision.
    """

    def __init__(
        self, models: Sequence[Model], device: Device, on_event: OnEvent, tries_bf16: bool
    ) -> None:
        self._device, self._on_event, self._tries_bf16 = device, on_event, tries_bf16
        self._fused_networks: list[SegmentationNetwork] = []
        self._verified: set[tuple[nn.Module, Precision, torch.Size]] = set()
        self._cpu_precisions: dict[nn.Module, Precision] = {}
        for model in models:
            network = model.network.eval()
            if isinstance(network, SegmentationNetwork):
                network.fuse_norms(False)
                if network.spec.norm == "instance" and device.no_triton_reason is None:
                    self._fused_networks.append(network)
                network.place(device, channels_last=network in self._fused_networks)
            else:
                device.place(network)

    @property
    def layout(self) -> torch.memory_format:
        """The memory format for inputs. Torch cannot infer it from an image with one channel."""
        is_channels_last = self._device.is_cpu or self._fused_networks
        return torch.channels_last_3d if is_channels_last else torch.contiguous_format

    def __call__(self, network: nn.Module, images: Tensor, precision: Precision) -> Tensor:
        if self._tries_bf16:
            if network not in self._cpu_precisions:
                self._cpu_precisions[network] = self._choose_cpu_precision(network, images[:2])
            return self._run(network, images, self._cpu_precisions[network])
        if isinstance(network, SegmentationNetwork) and network in self._fused_networks:
            try:
                if (network, precision, images.shape) in self._verified:
                    return self._run_fused(network, images, precision)
                return self._verify(network, images, precision)
            except FastPathError as error:
                cause = first_line(error)
            self._disable_fusing(
                Note(f"The fused norm cannot run: {cause} Continuing in plain torch.")
            )
        return self._run(network, images, precision)

    def _run(self, network: nn.Module, images: Tensor, precision: Precision) -> Tensor:
        with self._device.autocast(precision):
            logits: Tensor = network(images)
        return logits

    def _run_fused(
        self, network: SegmentationNetwork, images: Tensor, precision: Precision
    ) -> Tensor:
        network.fuse_norms(True)
        try:
            return self._run(network, images, precision)
        finally:
            network.fuse_norms(False)

    def _verify(self, network: SegmentationNetwork, images: Tensor, precision: Precision) -> Tensor:
        """Check the fused norm against plain torch, and return the logits of plain torch."""
        plain = self._run(network, images, precision)
        error = _relative_error(self._run_fused(network, images, precision), plain, images)
        if error is None:
            return plain
        if error <= TOLERANCES[precision]:
            self._verified.add((network, precision, images.shape))
        else:
            self._disable_fusing(
                WarningEvent(
                    f"On {self._device.name}, the fused norm gives different scores from plain "
                    f"torch (off by {error:.0%} in {precision}). Continuing in plain torch."
                )
            )
        return plain

    def _disable_fusing(self, reason: Note | WarningEvent) -> None:
        for network in self._fused_networks:
            self._device.place(network)
        self._fused_networks = []
        self._device.release_memory()
        self._on_event(reason)

    def _choose_cpu_precision(self, network: nn.Module, images: Tensor) -> Precision:
        """Return bf16 if its logits match those of fp32 and it is not slower, or else fp32."""
        if not _max_variance(images) > 0:  # A blank window would not show an error.
            images = images + torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
        plain, plain_seconds = self._timed(network, images, "fp32")
        try:
            fast, seconds = self._timed(network, images, "bf16")
        except Exception as failure:  # A custom network may raise anything. It did run in fp32.
            reason = first_line(failure)
        else:
            error = _relative_error(fast, plain, images)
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


def _relative_error(actual: Tensor, expected: Tensor, images: Tensor) -> float | None:
    """Return the error relative to the logits' spread, or None for blank input or an overflow."""
    expected = expected.float()
    errors = (actual - expected).abs_()
    std = expected.var((2, 3, 4), correction=0).mean().sqrt()
    lowest, highest = expected.aminmax()
    # The RMS error detects a small error everywhere, and the maximum a large one in a few voxels.
    rms = torch.linalg.vector_norm(errors) / (std * math.sqrt(errors.numel()))
    worst = errors.max() / (highest - lowest)
    readings = [rms.maximum(worst), std, _max_variance(images)]
    error, logit_std, image_variance = torch.stack(readings).tolist()
    return error if image_variance > 0 and 0 < logit_std < math.inf else None


def _max_variance(images: Tensor) -> Tensor:
    return images.var((2, 3, 4), correction=0).max()
