"""From score slices on the working grid to labels on the scan's own grid.

The result is that of resampling every class's scores linearly and then choosing. Where all the
neighbours of a voxel agree on the winner, interpolation cannot change it, so scores are
interpolated only at the boundaries.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from segtrain.data.preprocessing import Frame, centres
from segtrain.geometry import Array
from segtrain.labels import LabelMap, Painter
from segtrain.plan import Plan

# With more boundary than this, as from an untrained model, it is quicker to interpolate it all.
DENSE_ABOVE_SHARE = 0.1
OnProbabilities = Callable[[int, Tensor], None]  # a slice of the box, and (row, column, class)


@dataclass(frozen=True)
class Neighbours:
    """For each source voxel along an axis: the working voxels on either side, and its place."""

    lower: Tensor
    upper: Tensor
    fraction: Tensor

    @classmethod
    def along(cls, count: int, working_count: int, device: torch.device) -> "Neighbours":
        places = np.clip(centres(count, working_count), 0, working_count - 1)
        lower, upper = (torch.from_numpy(f(places)).long().to(device) for f in (np.floor, np.ceil))
        return cls(lower, upper, torch.from_numpy(places % 1).float().to(device))


@dataclass(frozen=True)
class ScoreSlice:
    scores: Tensor  # (row, column, class)

    @cached_property
    def winners(self) -> Tensor:
        return _argmax(self.scores)


def decode(
    scores: Iterator[Tensor], frame: Frame, plan: Plan, on_probabilities: OnProbabilities | None
) -> LabelMap:
    labelling, plane = plan.labelling, frame.box_shape[1:]
    is_softmax = plan.loss.activation == "softmax"
    oriented_shape = frame.orientation.apply_to_grid(frame.grid).shape
    painter = Painter(np.zeros(oriented_shape, np.min_scalar_type(len(labelling.classes))))
    for index, (lower, upper, fraction) in enumerate(_bracketed(scores, frame)):
        where = (frame.box[0].start + index, *frame.box[1:])
        if is_softmax and not on_probabilities:
            painter.codes[where] = _winners(lower, upper, fraction, plane).cpu().numpy()
            continue
        logits = _interpolated(lower, upper, fraction, plane)
        if on_probabilities:
            on_probabilities(index, logits.softmax(-1)[..., 1:] if is_softmax else logits.sigmoid())
        if is_softmax:
            painter.codes[where] = _argmax(logits).cpu().numpy()
            continue
        found = (logits > 0).cpu().numpy()
        for number in labelling.painting_order:
            if labelling.arrangement == "overlapping":
                painter.add(number, found[..., number], where)
            else:
                painter.codes[where][found[..., number]] = number + 1
    return LabelMap(frame.orientation.undo(painter.codes), frame.grid, _members(painter, plan))


def _members(painter: Painter, plan: Plan) -> Array:
    classes = plan.labelling.classes
    rows = [set(), *({number, *target.inside} for number, target in enumerate(classes))]
    found = painter.combinations if plan.labelling.arrangement == "overlapping" else rows
    return np.array([[number in row for number in range(len(classes))] for row in found])


def _bracketed(
    scores: Iterator[Tensor], frame: Frame
) -> Iterator[tuple[ScoreSlice, ScoreSlice, float]]:
    """For each source slice, the score slices on either side, and its place between them."""
    held: dict[int, ScoreSlice] = {}
    numbered = enumerate(map(ScoreSlice, scores))
    for place in np.clip(centres(frame.box_shape[0], frame.shape[0]), 0, frame.shape[0] - 1):
        lower, upper = int(np.floor(place)), int(np.ceil(place))
        while upper not in held:
            held = {index: kept for index, kept in held.items() if index >= lower}
            held.update([next(numbered)])
        yield held[lower], held[upper], float(place - lower)
    deque(numbered, maxlen=0)  # A coarse scan needs no last few, but their progress must end.


def _interpolated(
    lower: ScoreSlice, upper: ScoreSlice, fraction: float, plane: tuple[int, ...]
) -> Tensor:
    scores = torch.lerp(lower.scores, upper.scores, fraction) if fraction else lower.scores
    if scores.shape[:2] == plane:
        return scores
    channels_last = scores[None].permute(0, 3, 1, 2)
    return functional.interpolate(channels_last, plane, mode="bilinear")[0].permute(1, 2, 0)


def _winners(
    lower: ScoreSlice, upper: ScoreSlice, fraction: float, plane: tuple[int, ...]
) -> Tensor:
    if lower is upper and lower.scores.shape[:2] == plane:
        return lower.winners
    height, width, _ = lower.scores.shape
    rows = Neighbours.along(plane[0], height, lower.scores.device)
    columns = Neighbours.along(plane[1], width, lower.scores.device)

    # The winner where the neighbours agree, and -1 where they do not, one axis after another.
    winners = _agreed(lower.winners, upper.winners)
    winners = _agreed(winners[:, columns.lower], winners[:, columns.upper])
    winners = _agreed(winners[rows.lower], winners[rows.upper])
    row, column = torch.nonzero(winners < 0, as_tuple=True)
    if len(row) > DENSE_ABOVE_SHARE * winners.numel():
        return _argmax(_interpolated(lower, upper, fraction, plane))

    def in_plane(scores: Tensor) -> Tensor:
        def in_row(at: Tensor) -> Tensor:
            left, right = (
                scores.flatten(0, 1).index_select(0, at * width + side[column])
                for side in (columns.lower, columns.upper)
            )
            return left.lerp_(right, columns.fraction[column, None])

        return in_row(rows.lower[row]).lerp_(in_row(rows.upper[row]), rows.fraction[row, None])

    winners[row, column] = _argmax(in_plane(lower.scores).lerp_(in_plane(upper.scores), fraction))
    return winners


def _agreed(one: Tensor, other: Tensor) -> Tensor:
    return torch.where(one == other, one, -1)


def _argmax(scores: Tensor) -> Tensor:
    return scores.max(-1).indices.to(torch.int16)
