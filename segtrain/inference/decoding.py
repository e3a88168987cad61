"""From score slices on the working grid to labels on the scan's own grid.

The result is that of resampling every class's scores linearly and then choosing. That is done where
the scores are, a slab at a time, and each slab comes to the host in one copy.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from segtrain.dataset.preprocessing import Frame
from segtrain.dataset.slabs import SliceBuffer, slabs_of, stacked
from segtrain.device import Device
from segtrain.geometry import Array
from segtrain.inference.boundaries import Neighbours, ScoreSlice, argmax, winners_between
from segtrain.inference.probabilities import LEVELS
from segtrain.labels import LabelMap, Painter, look_up
from segtrain.plan import Plan

# A slab's first slice in the box, and its probabilities in LEVELS as (class, slice, row, column).
OnProbabilities = Callable[[int, NDArray[np.uint16]], None]
Download = Callable[[], list[Array]]


class NotFiniteError(Exception):
    """Some scores are infinite or NaN."""


def decode(
    scores: Iterator[Tensor],
    frame: Frame,
    plan: Plan,
    device: Device,
    thickness: int,
    on_probabilities: OnProbabilities | None,
) -> LabelMap:
    decoder = _Decoder(scores, frame, plan, device, on_probabilities)
    # A slab is read once the next is queued, so the device has work while the host paints.
    queued: deque[tuple[slice, Download]] = deque()
    for slab in slabs_of(frame.box_shape[0], thickness, frame.shape[0]):
        queued.append((slab, _download_together(decoder.choose(slab), device)))
        if len(queued) > 1:
            decoder.paint(*queued.popleft())
    decoder.paint(*queued.popleft())
    deque(scores, maxlen=0)  # A coarse scan needs no last few, but their progress must end.
    return decoder.labels()


class _Decoder:
    """`choose` is the device's part of a slab, and `paint` the host's."""

    def __init__(
        self,
        scores: Iterator[Tensor],
        frame: Frame,
        plan: Plan,
        device: Device,
        on_probabilities: OnProbabilities | None,
    ) -> None:
        self._scores = SliceBuffer(map(ScoreSlice, scores))
        self._frame, self._labelling, self._device = frame, plan.labelling, device
        self._on_probabilities = on_probabilities
        self._is_softmax = plan.loss.activation == "softmax"
        self._are_masks = not self._is_softmax and plan.labelling.arrangement == "overlapping"
        classes = len(plan.labelling.classes)
        shape = frame.orientation.apply_to_grid(frame.grid).shape
        self._painter = Painter(np.zeros(shape, np.min_scalar_type(classes)))
        self._slices = Neighbours.along(frame.box_shape[0], frame.shape[0])

        # With sigmoid, a voxel goes to the class that comes last in the painting order.
        order = np.array(plan.labelling.painting_order)
        ranks = (np.argsort(order) + 1).astype(np.uint8 if classes < 256 else np.int16)
        self._code_of_rank = np.array([0, *(order + 1)], self._painter.codes.dtype)
        self._ranks, self._fractions = device.upload_together(
            [ranks, self._slices.fraction.numpy()[:, None, None, None]]
        )

    def choose(self, slab: slice) -> list[Tensor]:
        """The sum of the scores, which shows if they are finite; any probabilities; the choice."""
        count, plane = slab.stop - slab.start, self._frame.box_shape[1:]
        sides = self._slices.lower[slab].tolist() + self._slices.upper[slab].tolist()
        held = self._scores.get(sides)
        if self._device.is_cpu and count == 1 and self._is_softmax and not self._on_probabilities:
            lower, upper = held
            winners = winners_between(lower, upper, float(self._fractions[slab]), plane)
            if winners is not None:
                return [lower.total + upper.total, winners[None]]

        logits = stacked([one.scores for one in held[:count]])
        if sides[:count] != sides[count:]:
            logits = logits.lerp(
                stacked([one.scores for one in held[count:]]), self._fractions[slab]
            )
        total = logits.sum()
        if logits.shape[1:3] != plane:
            logits = functional.interpolate(logits.movedim(-1, 1), plane, mode="bilinear")
            logits = logits.movedim(1, -1)
        if not self._on_probabilities:
            return [total, self._choice(logits)]
        return [total, self._levels(logits), self._choice(logits)]

    def _choice(self, logits: Tensor) -> Tensor:
        if self._is_softmax:
            return argmax(logits)
        if self._are_masks:
            return (logits > 0).movedim(-1, 1)
        return torch.where(logits > 0, self._ranks, 0).amax(-1)

    def _levels(self, logits: Tensor) -> Tensor:
        levels = logits.softmax(-1)[..., 1:] if self._is_softmax else logits.sigmoid()
        levels = levels.mul_(LEVELS).round_().int()
        # Devices have little uint16. These are the same bits.
        return levels.movedim(-1, 0).to(torch.int16, memory_format=torch.contiguous_format)

    def paint(self, slab: slice, download: Download) -> None:
        total, *levels, choice = download()
        if not np.isfinite(total):
            raise NotFiniteError
        if self._on_probabilities:
            self._on_probabilities(slab.start, levels[0].view(np.uint16))
        box = self._frame.box
        for index, chosen in enumerate(choice, start=box[0].start + slab.start):
            where: tuple[int | slice, ...] = (index, *box[1:])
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
        return LabelMap(self._frame.orientation.undo(painter.codes), self._frame.grid, members)


def _download_together(tensors: Sequence[Tensor], device: Device) -> Download:
    """Queue one copy of several tensors, the widest types first. The function waits for it."""
    if device.is_cpu:
        return lambda: [tensor.contiguous().numpy() for tensor in tensors]
    layouts = [(tensor.dtype, tensor.shape) for tensor in tensors]
    sizes = [tensor.nbytes for tensor in tensors]
    wait = device.download_later(torch.cat([t.reshape(-1).view(torch.uint8) for t in tensors]))

    def arrays() -> list[Array]:
        parts = zip(wait().split(sizes), layouts, strict=True)
        return [part.view(dtype).view(shape).numpy() for part, (dtype, shape) in parts]

    return arrays
