"""Ensembles: which models can be combined, what they share, and how their scores are averaged."""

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
from segtrain.inference.probabilities import EnsembleVariance
from segtrain.model.model_file import Model
from segtrain.plan import ArrayAxis, Plan


@dataclass(frozen=True)
class EnsembleGroup:
    """Models that take identical patches, so their logits are averaged within each window."""

    plan: Plan
    models: tuple[Model, ...]

    def scores(
        self,
        patches: Tensor,
        forward: Forward,
        precision: Precision,
        tta_axes: Sequence[Axis],
        with_variance: bool,
    ) -> Tensor:
        """Return the mean logits over models and flips, as (patch, slice, row, column, output).

        `tta_axes` is the anatomical name of each array axis, or is empty for no TTA.
        `with_variance` appends the models' `EnsembleVariance` to the outputs as one more channel.
        """
        images = patches.to(torch.float32, memory_format=forward.layout)
        flips = self._flips(images.shape, tta_axes)
        count = len(self.models) * len(flips)
        if count == 1 and not with_variance:  # With nothing to sum, half precision is enough.
            return forward(self.models[0].network, images, precision).movedim(1, -1)
        variance = EnsembleVariance(self.plan.loss.activation)
        total: Tensor | None = None
        for model in self.models:
            model_total: Tensor | None = None
            for dims in flips:
                logits = forward(model.network, images.flip(dims) if dims else images, precision)
                logits = (logits.flip(dims) if dims else logits).float().movedim(1, -1)
                if with_variance:
                    model_total = (
                        logits.clone() if model_total is None else model_total.add_(logits)
                    )
                total = logits if total is None else total.add_(logits)
            if model_total is not None:
                variance.add(model_total.div_(len(flips)), 1 / len(self.models))
        assert total is not None
        mean = total.div_(count)
        return torch.cat([mean, variance.result()[..., None]], -1) if with_variance else mean

    def _flips(self, shape: Sequence[int], tta_axes: Sequence[Axis]) -> list[tuple[int, ...]]:
        """Return every subset of the batch's dimensions that training mirrored."""
        dims = []
        # The config may name an axis by anatomy or by its position in the array.
        for dim, names in enumerate(zip(tta_axes, get_args(ArrayAxis), strict=False), start=2):
            if shape[dim] > 1 and set(names) & set(self.plan.recipe.mirror):
                dims.append(dim)
        sizes = range(len(dims) + 1)
        return [subset for size in sizes for subset in itertools.combinations(dims, size)]


@dataclass(frozen=True)
class WorkingGrid:
    """A working grid and the groups that use it. Their scores are averaged before resampling."""

    frame: Frame
    groups: tuple[EnsembleGroup, ...]

    @property
    def plans(self) -> list[Plan]:
        return [group.plan for group in self.groups]

    @property
    def model_counts(self) -> list[int]:
        return [len(group.models) for group in self.groups]


def group_models(models: Sequence[Model]) -> list[EnsembleGroup]:
    require_compatible_plans([model.plan for model in models])
    groups: dict[object, list[Model]] = {}
    for model in models:
        plan = model.plan
        key = (plan.preprocessing, plan.patch, plan.network.slices, plan.recipe.mirror)
        groups.setdefault(key, []).append(model)
    return [EnsembleGroup(members[0].plan, tuple(members)) for members in groups.values()]


def require_compatible_plans(plans: Sequence[Plan]) -> None:
    """Raise an `InputError` unless the scores of models with these plans can be averaged."""
    for first, second in itertools.pairwise(map(_settings_that_must_agree, plans)):
        differences = [
            f"{name} ({first[name]} and {second[name]})"
            for name in first
            if first[name] != second[name]
        ]
        if differences:
            raise InputError(
                f"these models cannot be combined: they differ in {'; '.join(differences)}. "
                "Predict with each on its own, or train them with the same settings."
            )


def _settings_that_must_agree(plan: Plan) -> dict[str, str]:
    return {
        "classes": ", ".join(f"{c.name}={c.value}" for c in plan.labelling.classes),
        "class arrangement": plan.labelling.arrangement,
        "channels": ", ".join(f"{c.name}: {c.modality}" for c in plan.preprocessing.channels),
        "loss.activation": plan.loss.activation,
    }


def working_grids(groups: Sequence[EnsembleGroup], image: Volume) -> list[WorkingGrid]:
    """Return the distinct working grids on which these groups see a scan."""
    specs = dict.fromkeys(group.plan.preprocessing for group in groups)
    frames = {spec: Frame.of(image, spec) for spec in specs}
    grids: list[WorkingGrid] = []
    for frame in frames.values():
        if not any(grid.frame == frame for grid in grids):
            members = (group for group in groups if frames[group.plan.preprocessing] == frame)
            grids.append(WorkingGrid(frame, tuple(members)))
    return grids


def mean_scores(parts: Sequence[Tensor], model_counts: Sequence[int], plan: Plan) -> Tensor:
    """Average scores of (..., output), weighted by their numbers of models, without changing them.

    If they have a variance channel, the variance between the parts is added to it.
    """
    if len(parts) == 1:
        return parts[0]
    weights = [count / sum(model_counts) for count in model_counts]
    mean = parts[0] * weights[0]
    for part, weight in zip(parts[1:], weights[1:], strict=True):
        mean.add_(part, alpha=weight)
    outputs = plan.network.out_channels
    if mean.shape[-1] > outputs:
        between = EnsembleVariance(plan.loss.activation)
        for part, weight in zip(parts, weights, strict=True):
            between.add(part[..., :outputs], weight)
        mean[..., outputs].add_(between.result())
    return mean
