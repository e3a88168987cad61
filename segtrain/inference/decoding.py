"""From score slices on working grids to labels on the scan's own grid.

The result is that of resampling every class's scores linearly and then choosing. That is done where
the scores are, a slab at a time, and each slab comes to the host in one copy.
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
from segtrain.inference.probabilities import LEVELS, activated, measure_slab
from segtrain.inference.resampling import ResampledScores, ScanBox, argmax
from segtrain.labels import LabelMap, Painter, look_up
from segtrain.plan import Plan

Download = Callable[[], dict[str, Array]]


@dataclass(frozen=True)
class Callbacks:
    """Who hears of each slab, with its place in the scan. Voxels in no slab are background.

    `place.view(array)` gives the same voxels of any array on the scan's grid. After a retry in less
    memory or a safer precision, slices come again, perhaps in other slabs: the last one counts.
    """

    # With each class's probability in LEVELS, as (class, slice, row, column).
    on_probabilities: Callable[[ScanBox, NDArray[np.uint16]], None] | None = None
    # With the uncertainty in LEVELS, as (1, slice, row, column), and `measure_slab`'s tallies.
    on_uncertainty: Callable[[ScanBox, NDArray[np.uint16], Array], None] | None = None


NOBODY = Callbacks()


class NotFiniteError(Exception):
    """Some scores are infinite or NaN."""


def decode(
    sources: Mapping[ResampledScores, int],
    box: ScanBox,
    plan: Plan,
    device: Device,
    thickness: int,
    listeners: Callbacks,
) -> LabelMap:
    """`sources` gives the number of models behind each working grid's scores, the widest first."""
    decoder = _Decoder(sources, box, plan, device, listeners)
    # A slab is read once the next is queued, so the device has work while the host paints.
    queued: deque[tuple[ScanBox, Download]] = deque()
    for slab in slabs_of(box.shape[0], thickness, max(source.depth for source in sources)):
        queued.append((box.slab(slab), _download_together(decoder.choose(slab), device)))
        if len(queued) > 1:
            decoder.paint(*queued.popleft())
    decoder.paint(*queued.popleft())
    for source in sources:
        source.finish()
    return decoder.labels()


class _Decoder:
    """`choose` is the device's part of a slab, and `paint` the host's."""

    def __init__(
        self,
        sources: Mapping[ResampledScores, int],
        box: ScanBox,
        plan: Plan,
        device: Device,
        listeners: Callbacks,
    ) -> None:
        self._sources, self._box, self._plan, self._listeners = sources, box, plan, listeners
        self._labelling, self._is_softmax = plan.labelling, plan.loss.activation == "softmax"
        self._are_masks = not self._is_softmax and plan.labelling.arrangement == "overlapping"
        self._has_short_cut = (
            device.is_cpu and self._is_softmax and len(sources) == 1 and listeners == NOBODY
        )
        classes = len(plan.labelling.classes)
        shape = box.orientation.apply_to_grid(box.grid).shape
        self._painter = Painter(np.zeros(shape, np.min_scalar_type(classes)))

        # With sigmoid, a voxel goes to the class that comes last in the painting order.
        order = np.array(plan.labelling.precedence or plan.labelling.painting_order)
        ranks = (np.argsort(order) + 1).astype(np.uint8 if classes < 256 else np.int16)
        self._code_of_rank = np.array([0, *(order + 1)], self._painter.codes.dtype)
        (self._ranks,) = device.upload_together([ranks])

    def choose(self, slab: slice) -> dict[str, Tensor]:
        """The choice, a total that shows if the scores are finite, and what the listeners want."""
        if self._has_short_cut and slab.stop - slab.start == 1:
            (source,) = self._sources
            if found := source.winners(slab.start):
                return {"total": found[0], "choice": found[1]}

        models, activation = list(self._sources.values()), self._plan.loss.activation
        totals: list[Tensor] = []
        parts: list[Tensor] = []
        for source in self._sources:
            if source.is_cropped:  # Beyond its crop, a model leaves the choice to those that see.
                wider = mean_scores(parts, models[: len(parts)], self._plan)
                total, part = source.scores_over(slab, wider)
            else:
                total, part = source.scores(slab)
            totals.append(total)
            parts.append(part)
        scores, outputs = mean_scores(parts, models, self._plan), self._plan.network.out_channels
        logits = scores[..., :outputs]
        tensors = {"total": sum(totals[1:], totals[0]), "choice": self._choice(logits)}
        if self._listeners.on_probabilities:
            probabilities = activated(logits, activation)[..., -len(self._labelling.classes) :]
            tensors["probabilities"] = _levels(probabilities)
        if self._listeners.on_uncertainty:
            variance = scores[..., outputs] if sum(models) > 1 else None
            voxels, tensors["tallies"] = measure_slab(logits, variance, activation, sum(models))
            tensors["uncertainty"] = _levels(voxels[..., None])
        return tensors

    def _choice(self, logits: Tensor) -> Tensor:
        if self._is_softmax:
            return argmax(logits)
        if self._are_masks:
            return (logits > 0).movedim(-1, 1)
        return torch.where(logits > 0, self._ranks, 0).amax(-1)

    def paint(self, place: ScanBox, download: Download) -> None:
        arrays = download()
        if not np.isfinite(arrays["total"]):
            raise NotFiniteError
        if on_probabilities := self._listeners.on_probabilities:
            on_probabilities(place, arrays["probabilities"].view(np.uint16))
        if on_uncertainty := self._listeners.on_uncertainty:
            on_uncertainty(place, arrays["uncertainty"].view(np.uint16), arrays["tallies"])
        for index, chosen in enumerate(arrays["choice"], start=place.box[0].start):
            where: tuple[int | slice, ...] = (index, *place.box[1:])
            if self._is_softmax:
                self._painter.codes[where] = chosen
            elif self._are_masks:
                for number in self._labelling.painting_order:
                    if chosen[number].any():
                        self._painter.add(number, chosen[number], where)
            else:
                self._painter.codes[where] = look_up(self._code_of_rank, chosen)

    def labels(self) -> LabelMap:
        classes, painter = self._labelling.classes, self._painter
        rows = [set(), *({number, *target.inside} for number, target in enumerate(classes))]
        found = painter.combinations if self._labelling.arrangement == "overlapping" else rows
        members = np.array([[number in row for number in range(len(classes))] for row in found])
        return LabelMap(self._box.orientation.undo(painter.codes), self._box.grid, members)


def _levels(shares: Tensor) -> Tensor:
    """Values from 0 to 1, which are used up, in LEVELS and with their last axis first."""
    levels = shares.mul_(LEVELS).round_().int()
    # Devices have little uint16. These are the same bits.
    return levels.movedim(-1, 0).to(torch.int16, memory_format=torch.contiguous_format)


def _download_together(tensors: Mapping[str, Tensor], device: Device) -> Download:
    """Queue one copy of several tensors. The function waits for it."""
    if device.is_cpu:
        return lambda: {name: tensor.contiguous().numpy() for name, tensor in tensors.items()}
    # The widest types go first, so that each part is aligned.
    names = sorted(tensors, key=lambda name: -tensors[name].itemsize)
    layouts = [(name, tensors[name].dtype, tensors[name].shape) for name in names]
    sizes = [tensors[name].nbytes for name in names]
    # Even a contiguous tensor may have any stride along an axis of one, which `view` refuses.
    flat = (tensors[name].contiguous() for name in names)
    raw = [part.as_strided([part.numel()], [1]).view(torch.uint8) for part in flat]
    wait = device.download_later(torch.cat(raw))

    def arrays() -> dict[str, Array]:
        parts = zip(wait().split(sizes), layouts, strict=True)
        return {name: part.view(dtype).view(shape).numpy() for part, (name, dtype, shape) in parts}

    return arrays
