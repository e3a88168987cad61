"""The built-in losses, written as functions of sums over samples.

`Loss.sums` reduces any part of a batch to a short vector, and the loss of the whole batch is a
function of the total of those vectors. A batch that is split into micro-batches or across ranks
therefore has the same gradient as the whole batch, even with batch Dice.

For softmax, labels are class numbers of shape (batch, 1, ...), with 0 for the background. For
sigmoid, they are zeros and ones of shape (batch, class, ...). In both, -1 marks a voxel to ignore.
`known`, of shape (batch, class), marks the classes that are annotated in each sample. A class that
is not annotated counts as neither present nor absent there.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from segtrain.plan import LossType, Objective

IGNORED = -1
SMOOTH = 1e-5
FOCAL_GAMMA = 2
COUNT_BLOCK = 128  # voxels; small enough for their count to fit in a uint8
TVERSKY_FALSE_POSITIVE, TVERSKY_FALSE_NEGATIVE = 0.3, 0.7
# A term that nears zero would drive its learned weight to infinity. This keeps it below e^3.
LOG_VARIANCE_LIMIT = 3.0


def _mean(values: Tensor, weights: Tensor | None) -> Tensor:
    """Return the weighted mean over the last axis, or 0 if all the weights are 0."""
    if weights is None:
        return values.mean(-1)
    return _ratio((values * weights).sum(-1), weights.sum(-1))


def _ratio(total: Tensor, count: Tensor) -> Tensor:
    return total / torch.where(count > 0, count, 1)


def _dice(intersection: Tensor, predicted: Tensor, true: Tensor, weights: Tensor | None) -> Tensor:
    return (2 * intersection + SMOOTH) / (predicted + true + SMOOTH)


def _tversky(
    intersection: Tensor, predicted: Tensor, true: Tensor, weights: Tensor | None
) -> Tensor:
    false_positives = TVERSKY_FALSE_POSITIVE * (predicted - intersection)
    false_negatives = TVERSKY_FALSE_NEGATIVE * (true - intersection)
    errors = false_positives + false_negatives
    return (intersection + SMOOTH) / (intersection + errors + SMOOTH)


def _generalized_dice(
    intersection: Tensor, predicted: Tensor, true: Tensor, weights: Tensor | None
) -> Tensor:
    """Weight classes by inverse squared volume. An absent class gets the largest weight, or 1."""
    by_size = torch.where(true > 0, true.detach().clamp(min=1) ** -2, 0)
    largest = by_size.amax(-1, keepdim=True)
    by_size = torch.where(true > 0, by_size, torch.where(largest > 0, largest, 1))
    weights = by_size if weights is None else by_size * weights
    volumes = predicted + true
    intersection = (weights * intersection).sum(-1, keepdim=True)
    total = (weights * volumes).sum(-1, keepdim=True)
    return ((2 * intersection + SMOOTH) / (total + SMOOTH)).expand_as(true)


def _boosted(scores: Tensor, is_present: Tensor, level: float) -> Tensor:
    """Return the same scores, but give those below `level` the gradient of a score at `level`.

    The gradient of an overlap score is proportional to the score. Without this boost, the classes
    that are learned first dominate, and a class that falls behind is never predicted again.
    """
    fixed = scores.detach()
    factors = torch.where(is_present, (level / fixed).clamp(min=1), 1)
    return fixed + factors * (scores - fixed)


class Terms(NamedTuple):
    """The definition of a loss: an overlap term, and optionally a voxel-wise term.

    Attributes:
        description: What the report's methods paragraph calls the loss.
        overlap: Returns each class's score from 0 to 1, given its soft intersection, predicted
            volume, true volume and weight.
        by_voxel: Returns each voxel's loss, given its cross-entropy.
    """

    description: str
    overlap: Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
    by_voxel: Callable[[Tensor], Tensor] | None = None


LOSSES: dict[LossType, Terms] = {
    "dice_ce": Terms("a Dice and cross-entropy loss", _dice, lambda entropy: entropy),
    "dice_focal": Terms(
        "a Dice and focal loss",
        _dice,
        lambda entropy: entropy * torch.expm1(-entropy) ** FOCAL_GAMMA,
    ),
    "dice": Terms("a Dice loss", _dice),
    "generalized_dice": Terms("a generalised Dice loss", _generalized_dice),
    "tversky": Terms("a Tversky loss", _tversky),
}


class Sums(NamedTuple):
    """The quantities that are summed over samples. `vector` concatenates them."""

    voxels: Tensor  # the total weight of the voxels that are not ignored
    samples: Tensor  # the total weight of the samples
    by_voxel: Tensor  # the total of the voxel-wise term
    # With batch Dice, each class's three volumes and then, if `known` is given, the number of
    # samples in which it is annotated. Without batch Dice, the total of the samples' overlap terms.
    overlap: Tensor

    def vector(self) -> Tensor:
        return torch.cat([part.flatten() for part in self])


def term_count(loss_type: LossType) -> int:
    return 2 if LOSSES[loss_type].by_voxel else 1


class SummedLoss(nn.Module, ABC):
    """The interface of a loss. Calling it on the total of a batch's `sums` returns its value."""

    def __init__(self, spec: Objective, classes: int) -> None:
        super().__init__()
        self.spec, self.classes = spec, classes

    @abstractmethod
    def sums(self, logits: Tensor, labels: Tensor, known: Tensor | None = None) -> Tensor:
        """Reduce these samples to a short vector that can be added to those of other samples."""

    @abstractmethod
    def label_sums(self, labels: Tensor, known: Tensor | None = None) -> Tensor:
        """Return the sums that need no logits, such as the counts that normalise the loss.

        Without batch Dice, the loss's derivative with respect to `sums` depends only on these.
        """

    def truth(self, labels: Tensor) -> Tensor:
        """Convert labels of (batch, 1 or class, voxel) to booleans of (batch, class, voxel)."""
        if self.spec.activation == "sigmoid":
            return labels == 1
        numbers = torch.arange(1, self.classes + 1, dtype=labels.dtype, device=labels.device)
        return labels == numbers[:, None]


class Loss(SummedLoss):
    """A built-in loss: the weighted sum of the terms that `LOSSES` defines for it."""

    class_weights: Tensor | None

    def __init__(self, spec: Objective, classes: int) -> None:
        super().__init__(spec, classes)
        assert spec.type != "own"
        self._terms, self._count = LOSSES[spec.type], term_count(spec.type)
        weights = torch.tensor(spec.class_weights).float() if spec.class_weights else None
        self.register_buffer("class_weights", weights, persistent=False)
        if spec.weights == "learned":
            self.log_variances = nn.Parameter(torch.zeros(self._count))

    def sums(self, logits: Tensor, labels: Tensor, known: Tensor | None = None) -> Tensor:
        # fp16 sums overflow above about 40^3 voxels; Dice then has zero gradient and nothing
        # turns NaN.
        logits = logits.flatten(2).to(torch.float32, memory_format=torch.contiguous_format)
        labels = labels.flatten(2)
        labelled = labels[:, :1] != IGNORED
        truth = self.truth(labels)
        if self.spec.activation == "softmax":
            log_probabilities = logits.log_softmax(dim=1)
            probabilities = log_probabilities[:, 1:].exp()
            cross_entropy = -log_probabilities.gather(1, labels.clamp(min=0).long())
            if known is not None:
                unannotated = -merged_background(log_probabilities, known)
                cross_entropy = torch.where(labels == 0, unannotated, cross_entropy)
        else:
            probabilities = logits.sigmoid()
            cross_entropy = functional.binary_cross_entropy_with_logits(
                logits, truth.float(), reduction="none"
            )
        intersection = (probabilities * truth).sum(2)
        predicted = (probabilities * labelled).sum(2)
        volumes = torch.stack([intersection, predicted, count_true(truth)])
        weights = self._voxel_weights(labels, known)
        sums = self._counts(weights, known)._replace(overlap=self._overlap_sums(volumes, known))
        if self._terms.by_voxel:
            total = (self._terms.by_voxel(cross_entropy) * weights).sum()
            sums = sums._replace(by_voxel=total / cross_entropy.shape[1])
        return sums.vector()

    def label_sums(self, labels: Tensor, known: Tensor | None = None) -> Tensor:
        return self._counts(self._voxel_weights(labels.flatten(2), known), known).vector()

    def forward(self, totals: Tensor) -> Tensor:
        """Return the loss of a batch, given the total of its parts' `sums`."""
        terms = self.terms(totals)
        if self.spec.weights != "learned":
            return torch.stack([w * t for w, t in zip(self.spec.weights, terms, strict=True)]).sum()
        bounded = LOG_VARIANCE_LIMIT * torch.tanh(self.log_variances / LOG_VARIANCE_LIMIT)
        return (terms * torch.exp(-bounded) + bounded).sum()

    def terms(self, totals: Tensor) -> Tensor:
        sums = Sums(totals[0], totals[1], totals[2], totals[3:])
        if self.spec.batch_dice:
            rows = sums.overlap.view(-1, self.classes)
            known = rows[3] > 0 if len(rows) > 3 else None
            overlap_term = self._overlap(rows[:3], known)
        else:
            overlap_term = _ratio(sums.overlap[0], sums.samples)
        terms = torch.stack([overlap_term, _ratio(sums.by_voxel, sums.voxels)])
        return terms[: self._count]

    def _weights(self, known: Tensor | None) -> Tensor | None:
        """Return each class's weight, as (..., class), or None if all are equal."""
        if known is None:
            return self.class_weights
        return known.float() if self.class_weights is None else known * self.class_weights

    def _voxel_weights(self, labels: Tensor, known: Tensor | None) -> Tensor:
        """Return the weight of each cross-entropy value, as (batch, 1 or class, voxel)."""
        labelled = labels[:, :1] != IGNORED
        if self.spec.activation == "sigmoid":
            weights = self._weights(known)
            return labelled if weights is None else labelled * weights[..., None]
        if self.class_weights is None:
            return labelled
        by_label = functional.pad(self.class_weights, (1, 0), value=1)
        return labelled * by_label[labels.clamp(min=0).long()]

    def _sample_weights(self, known: Tensor) -> Tensor:
        """Weight a sample by its fraction of annotated classes, so structures count equally."""
        return _mean(known.float(), self.class_weights)

    def _counts(self, voxel_weights: Tensor, known: Tensor | None) -> Sums:
        voxels = voxel_weights.sum().float() / voxel_weights.shape[1]
        samples = torch.full_like(voxels, len(voxel_weights))
        zero = torch.zeros_like(voxels)
        if known is not None:
            samples = self._sample_weights(known).sum()
        return Sums(voxels, samples, zero, zero)

    def _overlap_sums(self, volumes: Tensor, known: Tensor | None) -> Tensor:
        """Return `Sums.overlap`, given volumes of (3, batch, class)."""
        if known is None:
            return volumes.sum(1) if self.spec.batch_dice else self._overlap(volumes, None).sum(0)
        if self.spec.batch_dice:
            return torch.cat([volumes * known, known[None]]).sum(1)
        return (self._overlap(volumes, known) * self._sample_weights(known)).sum()

    def _overlap(self, volumes: Tensor, known: Tensor | None) -> Tensor:
        """Return the overlap term, given the three volumes as (3, ..., class)."""
        intersection, predicted, true = volumes
        weights = self._weights(known)
        scores = self._terms.overlap(intersection, predicted, true, weights)
        loss: Tensor = 1 - _mean(_boosted(scores, true > 0, self.spec.boost_below), weights)
        if not self._terms.by_voxel:
            # An absent class scores near 0 whatever is predicted, and has no gradient. With no
            # voxel-wise term to penalise its false positives, their volume is penalised instead.
            loss = loss + _mean(torch.where(true == 0, torch.log1p(predicted), 0), weights) / 100
        return loss


def count_true(mask: Tensor) -> Tensor:
    """Count along the last axis, in blocks, because `sum` would copy the whole mask to int64."""
    whole = mask.shape[-1] - mask.shape[-1] % COUNT_BLOCK
    blocks = mask[..., :whole].reshape(*mask.shape[:-1], whole // COUNT_BLOCK, COUNT_BLOCK)
    return blocks.sum(-1, dtype=torch.uint8).sum(-1) + mask[..., whole:].sum(-1)


def merged_background(logits: Tensor, known: Tensor) -> Tensor:
    """Return the combined logit of the background and all the classes that are not annotated."""
    ruled_out = functional.pad(torch.where(known, -math.inf, 0), (1, 0))
    return (logits + ruled_out[..., None]).logsumexp(1, keepdim=True)
