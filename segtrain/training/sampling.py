"""Batches of patches, each a pure function of the seed and the step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from segtrain.data.cache import CachedCase, Header
from segtrain.geometry import Array
from segtrain.model.losses import IGNORED
from segtrain.plan import Plan
from segtrain.training.augment import Draw, draw_augmentation


@dataclass(frozen=True)
class Batch:
    """Crops on the host, large enough for the warps that their draws ask for."""

    images: Tensor  # (sample, channel, slice, row, column), fp16
    labels: Tensor  # (sample, 1 or class, slice, row, column), int16, as the loss takes them
    draws: tuple[Draw, ...]
    cases: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.draws)

    def split(self, size: int) -> list["Batch"]:
        spans = (slice(start, start + size) for start in range(0, len(self), size))
        return [Batch(self.images[s], self.labels[s], self.draws[s], self.cases[s]) for s in spans]


@dataclass(frozen=True)
class Sampler:
    cases: Sequence[CachedCase]
    plan: Plan
    rank: int = 0  # each rank reads its own share of the same batch
    ranks: int = 1

    @cached_property
    def _by_class(self) -> list[tuple[int, list[CachedCase]]]:
        by_class: dict[int, list[CachedCase]] = {}
        for case in self.cases:
            for number in case.header.present:
                by_class.setdefault(number, []).append(case)
        return sorted(by_class.items())

    def without_augmentation(self) -> "Sampler":
        recipe = self.plan.recipe.replace(augment="none", mirror=())
        return replace(self, plan=self.plan.replace(recipe=recipe))

    def at(self, step: int) -> Batch:
        plan, size = self.plan, self.plan.recipe.batch_size
        picks = [self._pick(number) for number in range(step * size, (step + 1) * size)]
        crop = np.max([draw.crop_shape(plan.patch) for *_, draw in picks], axis=0)
        picks = picks[self.rank :: self.ranks]
        label_crop = plan.network.output_shape(crop.tolist())
        images = np.zeros((len(picks), plan.network.in_channels, *crop), np.float16)
        labels = np.zeros((len(picks), plan.label_layers, *label_crop), np.int16)
        for row, (case, start, draw) in enumerate(picks):
            image, codes, _ = case.open()
            source, target = _overlap(start, plan.patch, crop.tolist(), codes.shape)
            np.flip(images[row], draw.flipped)[:, *target] = image[:, *source]
            source, target = _overlap(start, plan.patch, label_crop, codes.shape)
            table = self._label_table(case.header)
            np.flip(labels[row], draw.flipped)[:, *target] = table.take(codes[source], axis=1)
        draws, ids = tuple(draw for *_, draw in picks), tuple(case.id for case, *_ in picks)
        return Batch(torch.from_numpy(images), torch.from_numpy(labels), draws, ids)

    def _pick(self, number: int) -> tuple[CachedCase, Array, Draw]:
        """Sample `number`'s case, first voxel and augmentation. Every other one holds a class."""
        random = np.random.default_rng([self.plan.seed, number])
        patch = np.array(self.plan.patch)
        output = np.array(self.plan.network.output_shape(self.plan.patch))
        position = None
        if number % 2 and self._by_class:
            # The class comes before the case, so a class that few cases have is seen as often.
            wanted, cases = self._by_class[random.integers(len(self._by_class))]
            case = cases[random.integers(len(cases))]
            position = random.choice(case.open()[2][case.header.present.index(wanted)])
        else:
            case = self.cases[int(random.integers(len(self.cases)))]
        room = np.array(case.header.shape[1:]) - output
        lowest, highest = np.minimum(room, 0), np.maximum(room, 0)
        if position is not None:
            first, last = position - (3 * output) // 4, position - output // 4
            lowest, highest = np.clip([first, last], lowest, highest)
        start = random.integers(lowest, highest + 1) - (patch - output) // 2
        return case, start, draw_augmentation(random, self.plan, case.header)

    def _label_table(self, header: Header) -> Array:
        table = np.zeros((self.plan.label_layers, len(header.members)), np.int16)
        for code, classes in enumerate(header.members):
            if self.plan.loss.activation == "softmax":
                table[0, code] = classes[0] + 1 if classes else 0
            else:
                table[list(classes), code] = 1
        if header.ignored is not None:
            table[:, header.ignored] = IGNORED
        return table


def _overlap(
    start: Array, patch: Sequence[int], crop: Sequence[int], shape: Sequence[int]
) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """Where a crop with the patch's centre meets the scan: in the scan, and in the crop."""
    source, target = [], []
    for patch_start, patch_size, size, limit in zip(start, patch, crop, shape, strict=True):
        first = int(patch_start) + (patch_size - size) // 2
        low, high = max(first, 0), min(first + size, limit)
        source.append(slice(low, high))
        target.append(slice(low - first, high - first))
    return tuple(source), tuple(target)
