"""Losses as functions of sums that add across samples.

`Loss.sums` reduces any part of a batch to a short vector, and the loss of the whole batch is a
function of the vectors' total. So micro-batches and ranks can give the whole batch's gradient,
batch Dice included.

Labels are (batch, 1, ...) class numbers for softmax, with 0 the background, and (batch, class,
...) zeros and ones for sigmoid. In both, -1 marks a voxel to ignore.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from segtrain.plan import Objective

IGNORED = -1
SMOOTH = 1e-5
FOCAL_GAMMA = 2
TVERSKY_FALSE_POSITIVE, TVERSKY_FALSE_NEGATIVE = 0.3, 0.7
# A term that nears zero would drive its learned weight to infinity. This holds it under e^3.
LOG_VARIANCE_LIMIT = 3.0


def term_count(loss_type: str) -> int:
    return 2 if loss_type in ("dice_ce", "dice_focal") else 1


class Loss(nn.Module):
    """An overlap term, and for `dice_ce` and `dice_focal` a term by voxel.

    The sums are: labelled voxels, samples, the voxel term, and then either each class's
    intersection, predicted and true volume (batch Dice) or the sum of the samples' overlap terms.
    """

    def __init__(self, spec: Objective, classes: int) -> None:
        super().__init__()
        self.spec = spec
        self.classes = classes
        if spec.weights == "learned":
            self.log_variances = nn.Parameter(torch.zeros(term_count(spec.type)))

    def sums(self, logits: Tensor, labels: Tensor) -> Tensor:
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
        if self.spec.batch_dice:
            overlap = volumes.sum(1).flatten()
        else:
            overlap = self._overlap(volumes).sum(0, keepdim=True)
        voxel_term = (self._by_voxel(cross_entropy) * labelled).sum() / cross_entropy.shape[1]
        return torch.cat([self._counts(labels), voxel_term[None], overlap])

    def label_sums(self, labels: Tensor) -> Tensor:
        """The sums that need no network. Without batch Dice, they fix the loss's slope."""
        return functional.pad(self._counts(labels), (0, 2))

    def forward(self, totals: Tensor) -> Tensor:
        terms = self.terms(totals)
        if self.spec.weights != "learned":
            return torch.stack([w * t for w, t in zip(self.spec.weights, terms, strict=True)]).sum()
        bounded = LOG_VARIANCE_LIMIT * torch.tanh(self.log_variances / LOG_VARIANCE_LIMIT)
        return (terms * torch.exp(-bounded) + bounded).sum()

    def terms(self, totals: Tensor) -> Tensor:
        voxels, samples, by_voxel, overlap = totals[0], totals[1], totals[2], totals[3:]
        if self.spec.batch_dice:
            overlap_term = self._overlap(overlap.view(3, -1))
        else:
            overlap_term = overlap[0] / samples
        terms = torch.stack([overlap_term, by_voxel / voxels.clamp(min=1)])
        return terms[: term_count(self.spec.type)]

    def truth(self, labels: Tensor) -> Tensor:
        """Labels (batch, *, voxel) as booleans (batch, class, voxel)."""
        if self.spec.activation == "sigmoid":
            return labels == 1
        numbers = torch.arange(1, self.classes + 1, dtype=labels.dtype, device=labels.device)
        return labels == numbers[:, None]

    def _counts(self, labels: Tensor) -> Tensor:
        voxels = (labels[:, 0] != IGNORED).sum().float()
        return torch.stack([voxels, torch.full_like(voxels, len(labels))])

    def _by_voxel(self, cross_entropy: Tensor) -> Tensor:
        if self.spec.type == "dice_focal":
            return cross_entropy * torch.expm1(-cross_entropy) ** FOCAL_GAMMA
        return cross_entropy

    def _overlap(self, volumes: Tensor) -> Tensor:
        """The overlap term of volumes (3, ..., class)."""
        both, predicted, true = volumes
        if self.spec.type == "tversky":
            errors = TVERSKY_FALSE_POSITIVE * (predicted - both)
            errors = errors + TVERSKY_FALSE_NEGATIVE * (true - both)
            score = (both + SMOOTH) / (both + errors + SMOOTH)
        elif self.spec.type == "generalized_dice":
            weights = _inverse_square_volumes(true.detach())
            both, total = ((weights * v).sum(-1, keepdim=True) for v in (both, predicted + true))
            score = (2 * both + SMOOTH) / (total + SMOOTH)
        else:
            score = (2 * both + SMOOTH) / (predicted + true + SMOOTH)
        loss: Tensor = 1 - score.mean(-1)
        if term_count(self.spec.type) == 1:
            # With nothing to overlap, the score is near 0 whatever is predicted, and has no
            # slope. No voxel term is there to punish false positives, so their volume does.
            loss = loss + (torch.log1p(predicted) * (true == 0)).mean(-1) / 100
        return loss


def _inverse_square_volumes(true: Tensor) -> Tensor:
    """Generalised Dice's weights. An absent class gets the largest; if all are absent, 1."""
    weights = torch.where(true > 0, true.clamp(min=1) ** -2, 0)
    largest = weights.amax(-1, keepdim=True)
    return torch.where(true > 0, weights, torch.where(largest > 0, largest, 1))
