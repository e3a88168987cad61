"""Turning streams of scores into labels on the scan's grid.

The result equals resampling every class's scores linearly and then choosing the labels. This is
done one slab at a time on the device that holds the scores, with one copy to the host per slab.
"""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from segtrain.data.slabs import slabs_of
from segtrain.device import Device
from segtrain.geometry import Array
from segtrain.inference.ensemble import mean_scores
from segtrain.inference.probabilities import LEVELS, slab_uncertainty, to_probabilities
from segtrain.inference.resampling import ResampledScores, ScanBox, argmax
from segtrain.labels import LabelMap, Painter, look_up
from segtrain.plan import Plan

Download = Callable[[], dict[str, Array]]  # Waits for a queued copy, and returns its arrays.


@dataclass(frozen=True)
class Callbacks:
    """Callbacks that receive each decoded slab and its region of the scan.

    `region.view(array)` selects the slab's voxels in any array on the scan's grid. Voxels outside
    all slabs are background. After a retry with less memory or a safer precision, slices are sent
    again, possibly grouped into different slabs, and the latest values are the valid ones.

    Attributes:
        on_probabilities: Receives the probabilities from 0 to `LEVELS`, as
            (class, slice, row, column).
        on_uncertainty: Receives the uncertainty from 0 to `LEVELS`, as (1, slice, row, column),
            and the statistics for `UncertaintyTotals`.
    """

    on_probabilities: Callable[[ScanBox, NDArray[np.uint16]], None] | None = None
    on_uncertainty: Callable[[ScanBox, NDArray[np.uint16], Array], None] | None = None


NO_CALLBACKS = Callbacks()


class NotFiniteError(Exception):
    """Some scores are infinite or NaN."""


def decode(
    sources: Mapping[ResampledScores, int],
    box: ScanBox,
    plan: Plan,
    device: Device,
    thickness: int,
    callbacks: Callbacks,
) -> LabelMap:
    """Average the working grids' scores within `box`, and return the scan's labels.

    `sources` maps each grid's scores to its number of models. The largest crop must come first.
    """
    decoder = _Decoder(sources, box, plan, device, callbacks)
    # Each slab is read only after the next is queued, so the GPU works while the host stores it.
    queued: deque[tuple[ScanBox, Download]] = deque()
    for slab in slabs_of(box.shape[0], thickness, max(source.depth for source in sources)):
        queued.append((box.slab(slab), _download_together(decoder.compute(slab), device)))
        if len(queued) > 1:
            decoder.paint(*queued.popleft())
    decoder.paint(*queued.popleft())
    for source in sources:
        source.finish()
    return decoder.labels()


class _Decoder:
    """Decodes each slab in two steps: `compute` on the device, and then `paint` on the host."""

    def __init__(
        self,
        sources: Mapping[ResampledScores, int],
        box: ScanBox,
        plan: Plan,
        device: Device,
        callbacks: Callbacks,
    ) -> None:
        self._sources, self._box, self._plan, self._callbacks = sources, box, plan, callbacks
        self._labelling = plan.labelling
        self._is_softmax = plan.loss.activation == "softmax"
        self._classes_overlap = plan.labelling.arrangement == "overlapping"
        self._can_use_fast_argmax = (
            device.is_cpu and self._is_softmax and len(sources) == 1 and callbacks == NO_CALLBACKS
        )
        class_count = len(plan.labelling.classes)
        shape = box.orientation.apply_to_grid(box.grid).shape
        self._painter = Painter(np.zeros(shape, np.min_scalar_type(class_count)))

        # With sigmoid, a voxel with several positive classes takes the last of them in `order`.
        order = np.array(plan.labelling.precedence or plan.labelling.painting_order)
        ranks = (np.argsort(order) + 1).astype(np.uint8 if class_count < 256 else np.int16)
        self._code_of_rank = np.array([0, *(order + 1)], self._painter.codes.dtype)
        (self._ranks,) = device.upload_together([ranks])

    def compute(self, slab: slice) -> dict[str, Tensor]:
        """Return the slab's `labels`, the `total` of its scores, and what the callbacks need."""
        if self._can_use_fast_argmax and slab.stop - slab.start == 1:
            (source,) = self._sources
            result = source.fast_argmax(slab.start)
            if result:
                total, labels = result
                return {"total": total, "labels": labels}

        model_counts = list(self._sources.values())
        totals: list[Tensor] = []
        parts: list[Tensor] = []
        for source in self._sources:
            if source.is_cropped:  # Outside its crop, the models with larger crops decide.
                others = mean_scores(parts, model_counts[: len(parts)], self._plan)
                total, part = source.filled_scores(slab, others)
            else:
                total, part = source.scores(slab)
            totals.append(total)
            parts.append(part)
        scores = mean_scores(parts, model_counts, self._plan)
        outputs, activation = self._plan.network.out_channels, self._plan.loss.activation
        logits = scores[..., :outputs]
        tensors = {"total": sum(totals[1:], totals[0]), "labels": self._choose_labels(logits)}
        if self._callbacks.on_probabilities:
            probabilities = to_probabilities(logits, activation)
            tensors["probabilities"] = _quantise(probabilities[..., -len(self._labelling.names) :])
        if self._callbacks.on_uncertainty:
            models = sum(model_counts)
            variance = scores[..., outputs] if models > 1 else None
            voxels, tensors["statistics"] = slab_uncertainty(logits, variance, activation, models)
            tensors["uncertainty"] = _quantise(voxels[..., None])
        return tensors

    def _choose_labels(self, logits: Tensor) -> Tensor:
        """Return the argmax for softmax. For sigmoid, return binary masks or the highest rank."""
        if self._is_softmax:
            return argmax(logits)
        if self._classes_overlap:
            return (logits > 0).movedim(-1, 1)
        return torch.where(logits > 0, self._ranks, 0).amax(-1)

    def paint(self, region: ScanBox, download: Download) -> None:
        """Wait for a slab, pass it to the callbacks, and write its labels into the mask."""
        arrays, callbacks = download(), self._callbacks
        if not np.isfinite(arrays["total"]):
            raise NotFiniteError
        if callbacks.on_probabilities:
            callbacks.on_probabilities(region, arrays["probabilities"].view(np.uint16))
        if callbacks.on_uncertainty:
            levels = arrays["uncertainty"].view(np.uint16)
            callbacks.on_uncertainty(region, levels, arrays["statistics"])
        for index, labels in enumerate(arrays["labels"], start=region.box[0].start):
            where: tuple[int | slice, ...] = (index, *region.box[1:])
            if self._is_softmax:
                self._painter.codes[where] = labels
            elif self._classes_overlap:
                for number in self._labelling.painting_order:
                    if labels[number].any():
                        self._painter.add(number, labels[number], where)
            else:
                self._painter.codes[where] = look_up(self._code_of_rank, labels)

    def labels(self) -> LabelMap:
        classes = self._labelling.classes
        nested = [set(), *({number, *target.inside} for number, target in enumerate(classes))]
        combinations = self._painter.combinations if self._classes_overlap else nested
        members = np.zeros((len(combinations), len(classes)), bool)
        for code, combination in enumerate(combinations):
            members[code, list(combination)] = True
        return LabelMap(self._box.orientation.undo(self._painter.codes), self._box.grid, members)


def _quantise(fractions: Tensor) -> Tensor:
    """Scale values from 0..1 to 0..LEVELS, overwriting the input, and move the last axis first."""
    levels = fractions.mul_(LEVELS).round_().int()
    # Torch has little support for uint16. int16 has the same bits, which the host reinterprets.
    return levels.movedim(-1, 0).to(torch.int16, memory_format=torch.contiguous_format)


def _download_together(tensors: Mapping[str, Tensor], device: Device) -> Download:
    """Queue a single copy of several tensors to the host."""
    if device.is_cpu:
        return lambda: {name: tensor.contiguous().numpy() for name, tensor in tensors.items()}
    # The widest types go first, so that each part is aligned.
    names = sorted(tensors, key=lambda name: -tensors[name].itemsize)
    layouts = [(name, tensors[name].dtype, tensors[name].shape) for name in names]
    sizes = [tensors[name].nbytes for name in names]
    # Even a contiguous tensor may have any stride along an axis of size 1, which `view` refuses.
    flat = (tensors[name].contiguous() for name in names)
    raw = [part.as_strided([part.numel()], [1]).view(torch.uint8) for part in flat]
    wait = device.download_later(torch.cat(raw))

    def arrays() -> dict[str, Array]:
        parts = zip(wait().split(sizes), layouts, strict=True)
        return {name: part.view(dtype).view(shape).numpy() for part, (name, dtype, shape) in parts}

    return arrays
