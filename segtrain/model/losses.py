"""Losses as functions of sums that add across samples.

`Loss.sums` reduces any part of a batch to a short vector, and the loss of the whole batch is a
function of the vectors' total. So micro-batches and ranks can give the whole batch's gradient,
batch Dice included.

Labels are (batch, 1, ...) class numbers for softmax, with 0 the background, and (batch, class,
...) zeros and ones for sigmoid. In both, -1 marks a voxel to ignore.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from segtrain.plan import LossType, Objective

IGNORED = -1
SMOOTH = 1e-5
FOCAL_GAMMA = 2
TVERSKY_FALSE_POSITIVE, TVERSKY_FALSE_NEGATIVE = 0.3, 0.7
# A term that nears zero would drive its learned weight to infinity. This holds it under e^3.
LOG_VARIANCE_LIMIT = 3.0


def _dice(both: Tensor, predicted: Tensor, true: Tensor) -> Tensor:
    return (2 * both + SMOOTH) / (predicted + true + SMOOTH)


def _tversky(both: Tensor, predicted: Tensor, true: Tensor) -> Tensor:
    errors = TVERSKY_FALSE_POSITIVE * (predicted - both) + TVERSKY_FALSE_NEGATIVE * (true - both)
    return (both + SMOOTH) / (both + errors + SMOOTH)


def _generalized_dice(both: Tensor, predicted: Tensor, true: Tensor) -> Tensor:
    """Classes weigh their inverse square volume. An absent one weighs as the heaviest, or 1."""
    weights = torch.where(true > 0, true.detach().clamp(min=1) ** -2, 0)
    largest = weights.amax(-1, keepdim=True)
    weights = torch.where(true > 0, weights, torch.where(largest > 0, largest, 1))
    both, total = ((weights * v).sum(-1, keepdim=True) for v in (both, predicted + true))
    return (2 * both + SMOOTH) / (total + SMOOTH)


class Terms(NamedTuple):
    # A score from 0 to 1, of the intersection and the predicted and true volumes: (..., class).
    overlap: Callable[[Tensor, Tensor, Tensor], Tensor]
    by_voxel: Callable[[Tensor], Tensor] | None = None  # a voxel's loss, from its cross-entropy


LOSSES: dict[LossType, Terms] = {
    "dice_ce": Terms(_dice, lambda entropy: entropy),
    "dice_focal": Terms(_dice, lambda entropy: entropy * torch.expm1(-entropy) ** FOCAL_GAMMA),
    "dice": Terms(_dice),
    "generalized_dice": Terms(_generalized_dice),
    "tversky": Terms(_tversky),
}


class Sums(NamedTuple):
    """What adds across samples. As one vector, it is these parts end to end."""

    voxels: Tensor  # those that are not ignored
    samples: Tensor
    by_voxel: Tensor
    overlap: Tensor  # with batch Dice, each class's three volumes; else the samples' overlap terms

    def vector(self) -> Tensor:
        return torch.cat([part.flatten() for part in self])


def term_count(loss_type: LossType) -> int:
    return 2 if LOSSES[loss_type].by_voxel else 1


class Loss(nn.Module):
    """The weighted terms of one of `LOSSES`."""

    def __init__(self, spec: Objective, classes: int) -> None:
        super().__init__()
        self.spec, self.classes, self._terms = spec, classes, LOSSES[spec.type]
        if spec.weights == "learned":
            self.log_variances = nn.Parameter(torch.zeros(term_count(spec.type)))

    def sums(self, logits: Tensor, labels: Tensor) -> Tensor:
        """These samples' `Sums`, as a vector."""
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
        else:
            probabilities = logits.sigmoid()
            cross_entropy = functional.binary_cross_entropy_with_logits(
                logits, truth.float(), reduction="none"
            )
        volumes = torch.stack(
            [(probabilities * truth).sum(2), (probabilities * labelled).sum(2), truth.sum(2)]
        )
        overlap = volumes.sum(1) if self.spec.batch_dice else self._overlap(volumes).sum(0)
        sums = self._counts(labels)._replace(overlap=overlap)
        if by_voxel := self._terms.by_voxel:
            total = (by_voxel(cross_entropy) * labelled).sum()
            sums = sums._replace(by_voxel=total / cross_entropy.shape[1])
        return sums.vector()

    def label_sums(self, labels: Tensor) -> Tensor:
        """The sums that need no network. Without batch Dice, they fix the loss's derivative."""
        return self._counts(labels).vector()

    def forward(self, totals: Tensor) -> Tensor:
        """The loss of a batch, from the total of its parts' `sums`."""
        terms = self.terms(totals)
        if self.spec.weights != "learned":
            return torch.stack([w * t for w, t in zip(self.spec.weights, terms, strict=True)]).sum()
        bounded = LOG_VARIANCE_LIMIT * torch.tanh(self.log_variances / LOG_VARIANCE_LIMIT)
        return (terms * torch.exp(-bounded) + bounded).sum()

    def terms(self, totals: Tensor) -> Tensor:
        sums = Sums(totals[0], totals[1], totals[2], totals[3:])
        if self.spec.batch_dice:
            overlap_term = self._overlap(sums.overlap.view(3, -1))
        else:
            overlap_term = sums.overlap[0] / sums.samples
        terms = torch.stack([overlap_term, sums.by_voxel / sums.voxels.clamp(min=1)])
        return terms[: term_count(self.spec.type)]

    def truth(self, labels: Tensor) -> Tensor:
        """Labels (batch, *, voxel) as booleans (batch, class, voxel)."""
        if self.spec.activation == "sigmoid":
            return labels == 1
        numbers = torch.arange(1, self.classes + 1, dtype=labels.dtype, device=labels.device)
        return labels == numbers[:, None]

    def _counts(self, labels: Tensor) -> Sums:
        voxels = (labels[:, 0] != IGNORED).sum().float()
        zero = torch.zeros_like(voxels)
        return Sums(voxels, torch.full_like(voxels, len(labels)), zero, zero)

    def _overlap(self, volumes: Tensor) -> Tensor:
        """The overlap term of volumes (3, ..., class)."""
        both, predicted, true = volumes
        loss: Tensor = 1 - self._terms.overlap(both, predicted, true).mean(-1)
        if not self._terms.by_voxel:
            # With nothing to overlap, the score is near 0 whatever is predicted, and has no
            # gradient. No voxel term is there to punish false positives, so their volume does.
            loss = loss + torch.where(true == 0, torch.log1p(predicted), 0).mean(-1) / 100
        return loss
