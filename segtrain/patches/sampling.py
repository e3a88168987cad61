"""Chooses a step's patches, as a pure function of the seed and the step. It reads no voxel."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from segtrain.dataset.cached_case import POSITIONS_A_CLASS, CachedCase
from segtrain.geometry import Array
from segtrain.patches.augment import AugmentParams, draw_augmentation, keeps_to_planes
from segtrain.plan import Plan


@dataclass(frozen=True)
class Samples:
    """Where a batch's crops lie. Each array has a row for each sample."""

    cases: Array  # places in the sampler's list
    corners: Array  # each crop's first voxel, which may lie outside its scan
    flips: Array  # by axis: whether the crop is mirrored
    crop_shape: tuple[int, ...]  # large enough for every warp
    augmentation: AugmentParams


@dataclass(frozen=True)
class Sampler:
    cases: Sequence[CachedCase]
    plan: Plan
    rank: int = 0  # each rank takes its own share of the same batch
    ranks: int = 1

    def without_augmentation(self) -> "Sampler":
        recipe = self.plan.recipe.replace(augment="none", mirror=())
        return replace(self, plan=self.plan.replace(recipe=recipe))

    def at(self, step: int) -> Samples:
        """Samples take turns to lie anywhere and to hold a class."""
        plan, size = self.plan, self.plan.recipe.batch_size
        random = np.random.default_rng([plan.seed, step])
        cases = random.integers(len(self.cases), size=size)
        is_aimed = (step * size + np.arange(size)) % plan.recipe.anywhere_one_in > 0
        aimed = np.flatnonzero(is_aimed if self._cases_by_class else [])
        cases[aimed], voxels = self._foreground(random, len(aimed))

        output = np.array(plan.network.output_shape(plan.patch))
        room = self.shapes[cases] - output
        lowest, highest = np.minimum(room, 0), np.maximum(room, 0)
        around = [voxels - (3 * output) // 4, voxels - output // 4]
        lowest[aimed], highest[aimed] = np.clip(around, lowest[aimed], highest[aimed])
        starts = random.integers(lowest, highest + 1)

        flips = self._may_flip[cases] & (random.random((size, 3)) < 0.5)
        augmentation = draw_augmentation(random, plan, self._spacings_mm[cases], self._in_plane)
        crop_shape = augmentation.crop_shape(plan.patch)
        corners = starts - (crop_shape - output) // 2
        own = slice(self.rank, None, self.ranks)
        return Samples(cases[own], corners[own], flips[own], crop_shape, augmentation[own])

    def _foreground(self, random: np.random.Generator, count: int) -> tuple[list[int], Array]:
        """Cases, and a class's voxel in each. The class comes first, so rare ones are seen too."""
        cases, voxels = [], np.zeros((count, 3), int)
        for row, (for_class, for_case, for_voxel) in enumerate(random.random((count, 3)).tolist()):
            number, having = self._cases_by_class[int(for_class * len(self._cases_by_class))]
            cases.append(having[int(for_case * len(having))])
            voxels[row] = self.cases[cases[-1]].position(number, int(for_voxel * POSITIONS_A_CLASS))
        return cases, voxels

    @cached_property
    def shapes(self) -> Array:
        """Each case's size in voxels."""
        return np.array([case.header.shape[1:] for case in self.cases])

    @cached_property
    def known(self) -> Array:
        """Whether each class was drawn in each case."""
        classes = range(len(self.plan.labelling.classes))
        return np.array([[n not in case.header.unknown for n in classes] for case in self.cases])

    @cached_property
    def _spacings_mm(self) -> Array:
        return np.array([case.header.spacing_mm for case in self.cases])

    @cached_property
    def _in_plane(self) -> bool:
        return keeps_to_planes(self.plan, self._spacings_mm)

    @cached_property
    def _may_flip(self) -> Array:
        mirror = self.plan.recipe.mirror
        return np.array([[axis in mirror for axis in case.header.axes] for case in self.cases])

    @cached_property
    def _cases_by_class(self) -> list[tuple[int, list[int]]]:
        by_class: dict[int, list[int]] = {}
        for place, case in enumerate(self.cases):
            for number in case.header.present:
                by_class.setdefault(number, []).append(place)
        return sorted(by_class.items())
