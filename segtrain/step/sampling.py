"""Chooses a step's patches, as a pure function of the seed and the step. It reads no voxel."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from segtrain.data.cache import POSITIONS_PER_CLASS, CachedCase
from segtrain.geometry import Array
from segtrain.plan import Plan
from segtrain.step.augmentation import AugmentParams, draw_augmentation, keeps_to_planes

PASTED_SIDE = 2 / 3  # of the patch's


@dataclass(frozen=True)
class Samples:
    """Where a batch's crops lie. Each array has a row for each sample."""

    cases: Array  # places in the sampler's list
    corners: Array  # each crop's first voxel, which may lie outside its scan
    flips: Array  # by axis: whether the crop is mirrored
    crop_shape: tuple[int, ...]  # large enough for every warp
    augmentation: AugmentParams
    paste: "Paste | None" = None


@dataclass(frozen=True)
class Paste:
    """Boxes from other crops, which replace those parts of some samples."""

    rows: Array  # the samples
    crops: Samples  # a row for each of those
    boxes: Array  # (row, start or stop, axis), in the crop


@dataclass(frozen=True)
class Sampler:
    cases: Sequence[CachedCase]
    plan: Plan
    rank: int = 0  # each rank takes its own share of the same batch
    ranks: int = 1
    pseudo_labelled: int = 0  # so many cases, at the end of the list

    def without_augmentation(self) -> "Sampler":
        recipe = self.plan.recipe.replace(augment="none", changes={}, mirror=())
        return replace(self, plan=self.plan.replace(recipe=recipe))

    def with_pseudo_labelled(self, cases: Sequence[CachedCase]) -> "Sampler":
        return replace(self, cases=[*self.cases, *cases], pseudo_labelled=len(cases))

    def at(self, step: int) -> Samples:
        """Samples take turns to lie anywhere and to hold a class.

        With pseudo-labels, each sample has a place in both kinds of case. It lies at one of them,
        and may have a box from the other pasted in.
        """
        plan, size, mixing = self.plan, self.plan.recipe.batch_size, self.plan.recipe.self_training
        random = np.random.default_rng([plan.seed, step])
        is_foreground = (step * size + np.arange(size)) % plan.recipe.anywhere_one_in > 0
        true_count = len(self.cases) - self.pseudo_labelled
        cases, starts = self._places(random, is_foreground, range(true_count))
        is_pasted = np.zeros(size, bool)
        if mixing and self.pseudo_labelled:
            others, other_starts = self._places(
                random, is_foreground, range(true_count, len(self.cases))
            )
            swapped = random.random(size) < mixing.pool_share
            cases[swapped], others[swapped] = others[swapped], cases[swapped]
            starts[swapped], other_starts[swapped] = other_starts[swapped], starts[swapped]
            is_pasted = random.random(size) < mixing.pasted_share

        wants_flip = random.random((size, 3)) < 0.5
        augmentation = draw_augmentation(random, plan, self._spacings_mm[cases], self._in_plane)
        crop_shape = augmentation.crop_shape(plan.patch)
        margin = (crop_shape - self._output) // 2

        def samples(cases: Array, starts: Array, rows: Array) -> Samples:
            flips = self._may_flip[cases[rows]] & wants_flip[rows]
            return Samples(
                cases[rows], starts[rows] - margin, flips, crop_shape, augmentation[rows]
            )

        own = np.arange(self.rank, size, self.ranks)
        if not is_pasted[own].any():
            return samples(cases, starts, own)
        pasted = own[is_pasted[own]]
        boxes = self._boxes(random, crop_shape)[pasted]
        paste = Paste(np.flatnonzero(is_pasted[own]), samples(others, other_starts, pasted), boxes)
        return replace(samples(cases, starts, own), paste=paste)

    def _places(
        self, random: np.random.Generator, is_foreground: Array, among: range
    ) -> tuple[Array, Array]:
        """A case for each sample, and its patch's first voxel."""
        cases = among.start + random.integers(len(among), size=len(is_foreground))
        by_class = self._cases_by_class[among.start > 0]
        aimed = np.flatnonzero(is_foreground if by_class else [])
        voxels = np.zeros((len(aimed), 3), int)
        # The class comes first, so rare ones are seen too.
        for row, (for_class, for_case, for_voxel) in enumerate(
            random.random(voxels.shape).tolist()
        ):
            number, having = by_class[int(for_class * len(by_class))]
            cases[aimed[row]] = case = having[int(for_case * len(having))]
            voxels[row] = self.cases[case].position(number, int(for_voxel * POSITIONS_PER_CLASS))

        room = self.shapes[cases] - self._output
        lowest, highest = np.minimum(room, 0), np.maximum(room, 0)
        around = [voxels - (3 * self._output) // 4, voxels - self._output // 4]
        lowest[aimed], highest[aimed] = np.clip(around, lowest[aimed], highest[aimed])
        return cases, random.integers(lowest, highest + 1)

    def _boxes(self, random: np.random.Generator, crop_shape: Sequence[int]) -> Array:
        """A box in each sample's patch. In 2.5D, it goes through all the slices."""
        patch = np.array(self.plan.patch)
        sides = np.round(PASTED_SIDE * patch).astype(int)
        if self.plan.network.slices:
            sides[0] = patch[0]
        starts = random.integers(patch - sides + 1, size=(self.plan.recipe.batch_size, 3))
        starts += (crop_shape - patch) // 2
        return np.stack([starts, starts + sides], axis=1)

    @cached_property
    def _output(self) -> Array:
        return np.array(self.plan.network.output_shape(self.plan.patch))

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
    def _cases_by_class(self) -> list[list[tuple[int, list[int]]]]:
        """Each class with the cases that have it: of the labelled ones, and of the others."""
        kinds: list[dict[int, list[int]]] = [{}, {}]
        for place, case in enumerate(self.cases):
            is_pseudo_labelled = place >= len(self.cases) - self.pseudo_labelled
            for number in case.header.present:
                kinds[is_pseudo_labelled].setdefault(number, []).append(place)
        return [sorted(by_class.items()) for by_class in kinds]
