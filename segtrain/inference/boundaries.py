"""A CPU's short cut to the winners of a resampled slice.

Where all the neighbours of a voxel agree on the winner, interpolation cannot change it, so scores
are interpolated only at the boundaries. A GPU would have to stop and count those voxels.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from segtrain.dataset.preprocessing import centres

# With more boundary than this, as from an untrained model, it is quicker to interpolate it all.
DENSE_ABOVE_SHARE = 0.1


@dataclass(frozen=True)
class Neighbours:
    """For each source voxel along an axis: the working voxels on either side, and its place."""

    lower: Tensor
    upper: Tensor
    fraction: Tensor

    @classmethod
    def along(cls, count: int, working_count: int) -> "Neighbours":
        places = np.clip(centres(count, working_count), 0, working_count - 1)
        lower, upper = (torch.from_numpy(f(places)).long() for f in (np.floor, np.ceil))
        return cls(lower, upper, torch.from_numpy(places % 1).float())


@dataclass(frozen=True)
class ScoreSlice:
    scores: Tensor  # (row, column, class)

    @cached_property
    def winners(self) -> Tensor:
        return argmax(self.scores)

    @cached_property
    def total(self) -> Tensor:
        return self.scores.sum()


def winners_between(
    lower: ScoreSlice, upper: ScoreSlice, fraction: float, plane: tuple[int, ...]
) -> Tensor | None:
    """The winners on a plane of this size, or None if there is too much boundary."""
    if lower is upper and lower.scores.shape[:2] == plane:
        return lower.winners
    height, width, _ = lower.scores.shape
    rows, columns = Neighbours.along(plane[0], height), Neighbours.along(plane[1], width)

    # The winner where the neighbours agree, and -1 where they do not, one axis after another.
    winners = _agreed(lower.winners, upper.winners)
    winners = _agreed(winners[:, columns.lower], winners[:, columns.upper])
    winners = _agreed(winners[rows.lower], winners[rows.upper])
    row, column = torch.nonzero(winners < 0, as_tuple=True)
    if len(row) > DENSE_ABOVE_SHARE * winners.numel():
        return None

    def in_plane(scores: Tensor) -> Tensor:
        def in_row(at: Tensor) -> Tensor:
            left, right = (
                scores.flatten(0, 1).index_select(0, at * width + side[column])
                for side in (columns.lower, columns.upper)
            )
            return left.lerp_(right, columns.fraction[column, None])

        return in_row(rows.lower[row]).lerp_(in_row(rows.upper[row]), rows.fraction[row, None])

    winners[row, column] = argmax(in_plane(lower.scores).lerp_(in_plane(upper.scores), fraction))
    return winners


def _agreed(one: Tensor, other: Tensor) -> Tensor:
    return torch.where(one == other, one, -1)


def argmax(scores: Tensor) -> Tensor:
    return scores.max(-1).indices.to(torch.int16)
