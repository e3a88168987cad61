"""Probabilities from logits, and the uncertainty of each voxel, each class and the whole scan.

An ensemble's uncertainty is the disagreement between its models. A single model's is the entropy
of its probabilities. docs/reference/metrics.md defines the numbers.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from segtrain.geometry import Array
from segtrain.inference.resampling import ScanBox
from segtrain.plan import Activation

Measure = Literal["entropy", "disagreement"]
LEVELS = 65535  # Values from 0 to 1 are passed on and stored as integers from 0 to this.
# Added to each class's score, since one certain class would make the geometric mean 0.
GEOMETRIC_MEAN_OFFSET = 0.01


def to_probabilities(logits: Tensor, activation: Activation) -> Tensor:
    """Apply the activation to logits of (..., output)."""
    return logits.softmax(-1) if activation == "softmax" else logits.sigmoid()


class EnsembleVariance:
    """Accumulates the variance of several models' probabilities, summed over the outputs.

    The variances within and between groups of models add up. This one number per voxel can
    therefore be blended as an extra channel of the mean logits, and no model needs its own slab.
    Between groups, the probabilities of a group's mean logits approximate its mean probabilities.
    """

    def __init__(self, activation: Activation) -> None:
        self._activation = activation
        self._mean: Tensor | None = None
        self._mean_square: Tensor | float = 0.0

    def add(self, logits: Tensor, weight: float) -> None:
        """Add logits of (..., output). The weights of all calls must sum to 1."""
        probabilities = to_probabilities(logits, self._activation)
        self._mean_square = self._mean_square + weight * _squared_norm(probabilities)
        if self._mean is None:
            self._mean = probabilities.mul_(weight)
        else:
            self._mean.add_(probabilities, alpha=weight)

    def result(self) -> Tensor:
        assert self._mean is not None
        return (self._mean_square - _squared_norm(self._mean)).clamp_(min=0)


def _squared_norm(vectors: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(vectors, dim=-1)
    return norm.square_()


def slab_uncertainty(
    logits: Tensor, variance: Tensor | None, activation: Activation, model_count: int
) -> tuple[Tensor, Tensor]:
    """Return each voxel's uncertainty from 0 to 1, and the statistics for `UncertaintyTotals`.

    `logits` is (slice, row, column, output), and an ensemble's `variance` is (slice, row, column).
    The statistics are (4, slice, class): the number of predicted voxels, the sum of the
    probabilities, and the sum and the maximum of the voxels' expected error.
    """
    is_softmax = activation == "softmax"
    probabilities = to_probabilities(logits, activation)
    predicted = logits == logits.amax(-1, keepdim=True) if is_softmax else logits > 0
    if variance is None:
        voxels = _entropy(probabilities, is_softmax)
        error = (probabilities - predicted.float()).abs_()
    else:
        # If each model is confident, this is the probability that two of them disagree. Sigmoid
        # has no output for "not this class", whose variance is the same, hence the factor of 2.
        factor = 1 if is_softmax else 2
        voxels = (variance * factor * model_count / (model_count - 1)).clamp_(max=1)
        error = voxels[..., None] * _contested_outputs(logits, is_softmax)
    plane = (1, 2)
    count = predicted.sum(plane, dtype=torch.float32)
    statistics = torch.stack([count, probabilities.sum(plane), error.sum(plane), error.amax(plane)])
    return voxels, statistics[..., 1:] if is_softmax else statistics


def _entropy(probabilities: Tensor, is_softmax: bool) -> Tensor:
    """Return the entropy divided by its maximum. With sigmoid, use the least certain class."""
    terms = -torch.xlogy(probabilities, probabilities)
    if is_softmax:
        return (terms.sum(-1) / math.log(probabilities.shape[-1])).clamp_(max=1)
    complement = 1 - probabilities
    return ((terms - torch.xlogy(complement, complement)).amax(-1) / math.log(2)).clamp_(max=1)


def _contested_outputs(logits: Tensor, is_softmax: bool) -> Tensor:
    """Mark the two likeliest outputs, or with sigmoid the one whose probability is nearest 0.5."""
    if is_softmax:
        return logits >= logits.topk(2).values[..., 1:]
    margins = logits.abs()
    return margins == margins.amin(-1, keepdim=True)


@dataclass(frozen=True)
class Uncertainty:
    """One minus the expected Dice of a mask, overall and for each class."""

    score: float
    by_class: tuple[float, ...]


class UncertaintyTotals:
    """Collects the statistics of `slab_uncertainty`. A repeated slice replaces its earlier ones."""

    def __init__(self) -> None:
        self._by_slice: dict[int, Array] = {}

    def add(self, region: ScanBox, statistics: Array) -> None:
        self._by_slice.update(enumerate(statistics.swapaxes(0, 1).copy(), region.box[0].start))

    def uncertainty(self) -> Uncertainty:
        statistics = np.stack(list(self._by_slice.values()), axis=1)
        predicted, expected, error = statistics[:3].sum(axis=1, dtype=np.float64)
        is_predicted = predicted > 0
        dice_loss = np.minimum(1, error / np.maximum(1, predicted + expected))
        # An empty mask has a Dice of 0 if the class was missed, and otherwise loses nothing.
        miss_probability = statistics[3].max(axis=0)
        by_class = np.where(is_predicted, dice_loss, miss_probability)
        weights = np.where(is_predicted, 1, miss_probability)
        # The mean is geometric, or else the hardest class alone would decide the scans' ranking.
        logs = np.log1p(np.where(is_predicted, dice_loss, 1) / GEOMETRIC_MEAN_OFFSET)
        mean_log = np.average(logs, weights=weights) if weights.any() else 0
        score = GEOMETRIC_MEAN_OFFSET * np.expm1(mean_log) * min(1, weights.sum())
        return Uncertainty(float(score), tuple(by_class.tolist()))
