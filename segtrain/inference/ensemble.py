"""Models that predict together: which can, and their mean logits for a batch of patches."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from segtrain.device import Precision
from segtrain.errors import InputError
from segtrain.geometry import Axis
from segtrain.inference.forward import Forward
from segtrain.model.modelfile import Model
from segtrain.plan import Plan, format_axes


@dataclass(frozen=True)
class EnsembleGroup:
    """Models that see the very same patches, and so share a slab."""

    plan: Plan
    models: tuple[Model, ...]

    @property
    def window_shape(self) -> tuple[int, ...]:
        return self.plan.network.output_shape(self.plan.patch)

    def logits(
        self, patches: Tensor, forward: Forward, precision: Precision, mirror: Sequence[Axis]
    ) -> Tensor:
        """The mean over models and mirrorings. `mirror` gives each array axis's name, for TTA."""
        images = patches.to(torch.float32, memory_format=forward.layout)
        total: Tensor | None = None
        count = 0
        for model in self.models:
            axes = [n + 2 for n, axis in enumerate(mirror) if axis in model.plan.recipe.mirror]
            for flips in _subsets([axis for axis in axes if images.shape[axis] > 1]):
                logits = forward(model.network, images.flip(flips) if flips else images, precision)
                logits = (logits.flip(flips) if flips else logits).float()
                total = logits if total is None else total.add_(logits)
                count += 1
        assert total is not None
        return total.div_(count) if count > 1 else total


def _subsets(axes: list[int]) -> list[tuple[int, ...]]:
    return [s for size in range(len(axes) + 1) for s in itertools.combinations(axes, size)]


def group_models(models: Sequence[Model]) -> list[EnsembleGroup]:
    for other in models[1:]:
        ours, theirs = _what_must_agree(models[0].plan), _what_must_agree(other.plan)
        if differences := [
            f"{k} ({ours[k]} and {theirs[k]})" for k in ours if ours[k] != theirs[k]
        ]:
            raise InputError(
                f"these models cannot be combined: they differ in {'; '.join(differences)}. "
                "Predict with each on its own, or train them with the same settings."
            )
    groups: dict[object, list[Model]] = {}
    for model in models:
        plan = model.plan
        key = (plan.preprocessing, plan.patch, plan.network.slices, plan.recipe.mirror)
        groups.setdefault(key, []).append(model)
    return [EnsembleGroup(members[0].plan, tuple(members)) for members in groups.values()]


def _what_must_agree(plan: Plan) -> dict[str, str]:
    """What makes scores comparable. Networks, patches and intensity scaling may differ."""
    return {
        "classes": ", ".join(f"{c.name}={c.value}" for c in plan.labelling.classes),
        "how the classes lie": plan.labelling.arrangement,
        "channels": ", ".join(f"{c.name}: {c.modality}" for c in plan.preprocessing.channels),
        "data.spacing": format_axes(plan.preprocessing.spacing_mm),
        "slice axis": plan.preprocessing.slice_axis,
        "loss.activation": plan.loss.activation,
    }
