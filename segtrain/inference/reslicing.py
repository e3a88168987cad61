"""A stream of score slices, turned to run along another axis or the other way."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from segtrain.device import Device
from segtrain.geometry import Orientation
from segtrain.inference.streaming import scratch_file


def resliced(
    slices: Iterator[Tensor],
    shape: Sequence[int],
    turn: Orientation,
    device: Device,
    scratch: Path | None,
) -> Iterator[Tensor]:
    """The slices of fp32 scores of `shape` (slice, row, column, class), once they are turned.

    Unless each slice keeps its place, the first needs the last, so they all wait in a file.
    """
    if turn == Orientation((0, 1, 2), ()):
        return slices
    if turn.order[0] == 0 and 0 not in turn.flipped:
        return (_turned(scores, turn)[0] for scores in slices)
    return map(device.upload, _through_a_file(slices, shape, turn, scratch))


def _through_a_file(
    slices: Iterator[Tensor], shape: Sequence[int], turn: Orientation, scratch: Path | None
) -> Iterator[Tensor]:
    """The file holds the new slices in order. Each old slice is one of them, or a line of each."""
    count, axis = shape[0], turn.order.index(0)
    with scratch_file(scratch, 4 * math.prod(shape)) as file:
        for number, scores in enumerate(slices):
            place = count - 1 - number if axis in turn.flipped else number
            for part, values in enumerate(_turned(scores, turn).cpu().numpy()):
                file.seek((part * count + place) * values.nbytes)
                file.write(values.data)
        file.seek(0)
        depth, rows, columns = (shape[own] for own in turn.order)
        for _ in range(depth):
            scores = torch.empty(*((columns, rows) if axis == 2 else (rows, columns)), shape[3])
            file.readinto(scores.numpy().data)
            yield scores.transpose(0, 1).contiguous() if axis == 2 else scores


def _turned(scores: Tensor, turn: Orientation) -> Tensor:
    """A slice as a turned volume, one voxel thick."""
    turned = scores[None].permute(*turn.order, 3)
    return turned.flip(turn.flipped).contiguous()
