"""Models that predict together: which can, and the mean of their scores."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

import torch
from torch import Tensor

from segtrain.data.preprocessing import Frame
from segtrain.device import Precision
from segtrain.errors import InputError
from segtrain.geometry import Axis, Volume
from segtrain.inference.forward import Forward
from segtrain.inference.probabilities import Spread
from segtrain.model.model_file import Model
from segtrain.plan import ArrayAxis, Plan


@dataclass(frozen=True)
class EnsembleGroup:
    """Models that see the very same patches, and so share a slab."""

    plan: Plan
    models: tuple[Model, ...]

    @property
    def window_shape(self) -> tuple[int, ...]:
        return self.plan.network.output_shape(self.plan.patch)

    def scores(
        self,
        patches: Tensor,
        forward: Forward,
        precision: Precision,
        mirror: Sequence[Axis],
        with_spread: bool,
    ) -> Tensor:
        """The mean logits over models and mirrorings, as (patch, slice, row, column, output).

        `mirror` gives each array axis's name, for TTA. A `Spread`'s variance follows the outputs.
        """
        images = patches.to(torch.float32, memory_format=forward.layout)
        names = enumerate(zip(mirror, get_args(ArrayAxis), strict=False))
        axes = [n + 2 for n, own in names if set(own) & set(self.plan.recipe.mirror)]
        mirrorings = _subsets([axis for axis in axes if images.shape[axis] > 1])
        count = len(self.models) * len(mirrorings)
        if count == 1 and not with_spread:  # With nothing to sum, half precision can stay.
            return forward(self.models[0].network, images, precision).movedim(1, -1)
        spread = Spread(self.plan.loss.activation)
        total: Tensor | None = None
        for model in self.models:
            own: Tensor | None = None
            for flips in mirrorings:
                logits = forward(model.network, images.flip(flips) if flips else images, precision)
                logits = (logits.flip(flips) if flips else logits).float().movedim(1, -1)
                if with_spread:
                    own = logits.clone() if own is None else own.add_(logits)
                total = logits if total is None else total.add_(logits)
            if own is not None:
                spread.add(own.div_(len(mirrorings)), 1 / len(self.models))
        assert total is not None
        mean = total.div_(count)
        return torch.cat([mean, spread.variance()[..., None]], -1) if with_spread else mean


@dataclass(frozen=True)
class WorkingGrid:
    """Where in a scan some groups predict. Their scores are averaged before they are resampled."""

    frame: Frame
    groups: tuple[EnsembleGroup, ...]

    @property
    def plans(self) -> list[Plan]:
        return [group.plan for group in self.groups]

    @property
    def model_counts(self) -> list[int]:
        return [len(group.models) for group in self.groups]


def working_grids(groups: Sequence[EnsembleGroup], image: Volume) -> list[WorkingGrid]:
    specs = dict.fromkeys(group.plan.preprocessing for group in groups)
    frames = {spec: Frame.of(image, spec) for spec in specs}
    distinct: list[Frame] = []
    for frame in frames.values():
        if frame not in distinct:
            distinct.append(frame)
    return [
        WorkingGrid(frame, tuple(g for g in groups if frames[g.plan.preprocessing] == frame))
        for frame in distinct
    ]


def mean_scores(parts: Sequence[Tensor], models: Sequence[int], plan: Plan) -> Tensor:
    """The mean of scores (..., output), each that of so many models. It leaves them unchanged.

    If a variance follows their outputs, it grows by that between them.
    """
    if len(parts) == 1:
        return parts[0]
    shares, outputs = [count / sum(models) for count in models], plan.network.out_channels
    mean = parts[0] * shares[0]
    for part, share in zip(parts[1:], shares[1:], strict=True):
        mean.add_(part, alpha=share)
    if mean.shape[-1] > outputs:
        between = Spread(plan.loss.activation)
        for part, share in zip(parts, shares, strict=True):
            between.add(part[..., :outputs], share)
        mean[..., outputs].add_(between.variance())
    return mean


def _subsets(axes: list[int]) -> list[tuple[int, ...]]:
    return [s for size in range(len(axes) + 1) for s in itertools.combinations(axes, size)]


def refuse_unlike_plans(plans: Sequence[Plan]) -> None:
    for other in plans[1:]:
        ours, theirs = _what_must_agree(plans[0]), _what_must_agree(other)
        if differences := [
            f"{k} ({ours[k]} and {theirs[k]})" for k in ours if ours[k] != theirs[k]
        ]:
            raise InputError(
                f"these models cannot be combined: they differ in {'; '.join(differences)}. "
                "Predict with each on its own, or train them with the same settings."
            )


def group_models(models: Sequence[Model]) -> list[EnsembleGroup]:
    refuse_unlike_plans([model.plan for model in models])
    groups: dict[object, list[Model]] = {}
    for model in models:
        plan = model.plan
        key = (plan.preprocessing, plan.patch, plan.network.slices, plan.recipe.mirror)
        groups.setdefault(key, []).append(model)
    return [EnsembleGroup(members[0].plan, tuple(members)) for members in groups.values()]


def _what_must_agree(plan: Plan) -> dict[str, str]:
    """What makes scores comparable. Networks, patches and all of preprocessing may differ."""
    return {
        "classes": ", ".join(f"{c.name}={c.value}" for c in plan.labelling.classes),
        "how the classes lie": plan.labelling.arrangement,
        "channels": ", ".join(f"{c.name}: {c.modality}" for c in plan.preprocessing.channels),
        "loss.activation": plan.loss.activation,
    }
