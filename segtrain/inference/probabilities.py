"""Values from 0 to 1 on the scan's grid, gathered on disk and written a volume at a time.

How unsure a prediction is: at each voxel, for each class, and for the whole scan.

Several models are as unsure as they disagree. One has only its own probabilities to go by.
docs/prediction.md defines the numbers.
"""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from segtrain.errors import SegtrainError
from segtrain.geometry import Array, Grid
from segtrain.inference.resampling import ScanBox
from segtrain.plan import Activation

LEVELS = 65535

Measure = Literal["entropy", "disagreement"]
SLIGHT_LOSS = 0.01  # of Dice; added for the geometric mean, which one sure class would make 0


class StoredSlabs:
    """Slices arrive with all their classes, and NIfTI wants classes with all their slices."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._slabs: list[tuple[ScanBox, int]] = []  # with where each begins in the file

    def add(self, place: ScanBox, levels: NDArray[np.uint16]) -> None:
        """Keep a slab (class, slice, row, column)."""
        self._slabs.append((place, self._file.tell()))
        self._file.write(levels.tobytes())

    def volume(self, number: int, grid: Grid) -> Array:
        """One class, once every slab is there."""
        volume = np.zeros(grid.shape, np.uint16, order="F")
        for place, start in self._slabs:
            size_bytes = 2 * math.prod(place.shape)
            self._file.seek(start + number * size_bytes)
            levels = np.frombuffer(self._file.read(size_bytes), np.uint16)
            place.view(volume)[...] = levels.reshape(place.shape)
        return volume


@contextmanager
def gathering(folder: Path) -> Iterator[IO[bytes]]:
    """A temporary file for `StoredSlabs`, which several may fill in turn."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            yield file
    except OSError as error:
        raise SegtrainError(
            f"cannot gather probabilities or uncertainty in {folder}: {error.strerror}. They need "
            "two bytes of disk for each voxel and class."
        ) from error


def activated(logits: Tensor, activation: Activation) -> Tensor:
    """The probabilities of logits (..., output)."""
    return logits.softmax(-1) if activation == "softmax" else logits.sigmoid()


class Spread:
    """The variance of several models' probabilities, summed over the outputs.

    Variances within and between groups of models add up. So this one number a voxel can follow the
    mean logits as a further channel, and no model needs a slab of its own. Between groups, the
    probabilities of a group's mean logits stand in for its mean probabilities.
    """

    def __init__(self, activation: Activation) -> None:
        self._activation = activation
        self._mean: Tensor | None = None
        self._mean_square: Tensor | float = 0.0

    def add(self, logits: Tensor, share: float) -> None:
        """Take logits (..., output). All the shares must sum to 1."""
        own = activated(logits, self._activation)
        self._mean_square = self._mean_square + share * _squared_length(own)
        self._mean = own.mul_(share) if self._mean is None else self._mean.add_(own, alpha=share)

    def variance(self) -> Tensor:
        assert self._mean is not None
        return (self._mean_square - _squared_length(self._mean)).clamp_(min=0)


def _squared_length(vectors: Tensor) -> Tensor:
    length: Tensor = torch.linalg.vector_norm(vectors, dim=-1)
    return length.square_()


def measure_slab(
    logits: Tensor, variance: Tensor | None, activation: Activation, models: int
) -> tuple[Tensor, Tensor]:
    """A slab's uncertainty from 0 to 1, and the tallies of each slice for `Tallies`.

    The logits are (slice, row, column, output), and a `Spread`'s variance has no last axis.
    """
    is_softmax, probabilities = activation == "softmax", activated(logits, activation)
    chosen = logits == logits.amax(-1, keepdim=True) if is_softmax else logits > 0
    if variance is None:
        voxels = _entropy(probabilities, is_softmax)
        doubt = (probabilities - chosen.float()).abs_()
    else:
        # For models that are each sure, this is the chance that two of them differ. With sigmoid,
        # the variance of "not this class" is as large again, and has no output.
        voxels = (variance * (1 if is_softmax else 2) * models / (models - 1)).clamp_(max=1)
        doubt = voxels[..., None] * _contested(logits, is_softmax)
    plane = (1, 2)
    count = chosen.sum(plane, dtype=torch.float32)
    tallies = torch.stack([count, probabilities.sum(plane), doubt.sum(plane), doubt.amax(plane)])
    return voxels, tallies[..., 1:] if is_softmax else tallies


def _entropy(probabilities: Tensor, is_softmax: bool) -> Tensor:
    """As a share of the most that it can be. With sigmoid, that of the least certain class."""
    terms = -torch.xlogy(probabilities, probabilities)
    if is_softmax:
        return (terms.sum(-1) / math.log(probabilities.shape[-1])).clamp_(max=1)
    rest = 1 - probabilities
    return ((terms - torch.xlogy(rest, rest)).amax(-1) / math.log(2)).clamp_(max=1)


def _contested(logits: Tensor, is_softmax: bool) -> Tensor:
    """What a disagreement is about: the two likeliest outputs, or the one nearest to a half."""
    if is_softmax:
        return logits >= logits.topk(2).values[..., 1:]
    margins = logits.abs()
    return margins == margins.amin(-1, keepdim=True)


@dataclass(frozen=True)
class Uncertainty:
    """The Dice that a mask is expected to lose, from 0 to 1."""

    score: float
    by_class: tuple[float, ...]


class Tallies:
    """Gathers those of `measure_slab`. A slice that comes again replaces itself."""

    def __init__(self) -> None:
        self._by_slice: dict[int, Array] = {}

    def add(self, place: ScanBox, tallies: Array) -> None:
        """They are (tally, slice, class)."""
        self._by_slice.update(enumerate(tallies.swapaxes(0, 1).copy(), place.box[0].start))

    def uncertainty(self) -> Uncertainty:
        tallies = np.stack(list(self._by_slice.values()), axis=1)
        chosen, expected, doubt = tallies[:3].sum(axis=1, dtype=np.float64)
        is_predicted = chosen > 0
        # An empty mask loses all its Dice if the class is there, and has none to lose otherwise.
        chance_of_a_miss = tallies[3].max(axis=0)
        lost = np.minimum(1, doubt / np.maximum(1, chosen + expected))
        by_class = np.where(is_predicted, lost, chance_of_a_miss)
        counts = np.where(is_predicted, 1, chance_of_a_miss)
        # In a plain mean, the class that is always the hardest would rank the scans alone.
        logs = np.log1p(np.where(is_predicted, lost, 1) / SLIGHT_LOSS)
        mean = SLIGHT_LOSS * np.expm1(np.average(logs, weights=counts)) if counts.any() else 0
        return Uncertainty(float(mean * min(1, counts.sum())), tuple(by_class.tolist()))
