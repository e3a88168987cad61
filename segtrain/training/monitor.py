"""Validation during training, on a fixed set of patches, so that it costs the same for any scan."""

from dataclasses import dataclass

import torch
from torch import Tensor

from segtrain.model.losses import IGNORED
from segtrain.training.engine import Engine
from segtrain.training.sampling import Sampler


@dataclass(frozen=True)
class PatchScore:
    dice: float | None  # the mean over classes, each with its voxels pooled over the patches
    only_background: bool


def score_patches(engine: Engine, sampler: Sampler, batches: int) -> PatchScore:
    counts = engine.ranks.sum(engine.ranks.together(lambda: _count(engine, sampler, batches)))
    classes = list(zip(*counts.tolist(), strict=True))
    scores = [2 * both / (predicted + true) for both, predicted, true in classes if true]
    nothing_found = bool(scores) and not any(predicted for _, predicted, _ in classes)
    return PatchScore(sum(scores) / len(scores) if scores else None, nothing_found)


@torch.no_grad()
def _count(engine: Engine, sampler: Sampler, batches: int) -> Tensor:
    """Each class's voxels: found and true, predicted, and true."""
    counts = torch.zeros(3, engine.loss.classes, dtype=torch.int64, device=engine.device.handle)
    engine.network.eval()
    try:
        for step in range(batches):
            for part in sampler.at(step).split(engine.execution.micro_batch):
                images, labels = engine.augment(part.images, part.labels, part.draws)
                with engine.device.autocast(engine.execution.precision):
                    logits = engine.network(images).flatten(2)
                labels = labels.flatten(2)
                is_softmax = engine.plan.loss.activation == "softmax"
                chosen = logits.max(1, keepdim=True).indices if is_softmax else logits > 0
                predicted = engine.loss.truth(chosen) & (labels[:, :1] != IGNORED)
                true = engine.loss.truth(labels)
                counts += torch.stack([m.sum((0, 2)) for m in (predicted & true, predicted, true)])
    finally:
        engine.network.train()
    return counts
