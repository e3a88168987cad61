"""Chooses where a step's patches lie, from the seed and the step alone. It reads no voxels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from segtrain.data.cache import POSITIONS_PER_CLASS, CachedCase
from segtrain.geometry import Array
from segtrain.plan import Plan
from segtrain.step.augmentation import AugmentParams, augments_in_plane, draw_augmentation

PASTED_SIDE = 2 / 3  # the side of a pasted box, as a fraction of the patch's side


@dataclass(frozen=True)
class Samples:
    """Where a batch's crops lie. Each array has a row for each sample."""

    cases: Array  # indices into `Sampler.cases`
    corners: Array  # each crop's first voxel, which may lie outside its scan
    flips: Array  # by axis: whether the crop is mirrored
    crop_shape: tuple[int, ...]  # large enough for every warp
    augmentation: AugmentParams
    paste: "Paste | None" = None


@dataclass(frozen=True)
class Paste:
    """Copy-paste augmentation: in some samples, a box is replaced with one from another scan."""

    rows: Array  # the samples that get a box
    crops: Samples  # the crop that each box comes from
    boxes: Array  # (row, start or stop, axis), in the crop


@dataclass(frozen=True)
class Sampler:
    cases: Sequence[CachedCase]
    plan: Plan
    rank: int = 0  # each rank takes its own share of the same batch
    ranks: int = 1
    pseudo_labelled: int = 0  # how many of the last cases have pseudo-labels

    def without_augmentation(self) -> "Sampler":
        recipe = self.plan.recipe.replace(augment="none", changes={}, mirror=())
        return replace(self, plan=self.plan.replace(recipe=recipe))

    def with_pseudo_labelled(self, cases: Sequence[CachedCase]) -> "Sampler":
        return replace(self, cases=[*self.cases, *cases], pseudo_labelled=len(cases))

    def at(self, step: int) -> Samples:
        """Return this rank's samples for a step.

        One sample in `anywhere_one_in` is placed uniformly, and the rest on a class. With
        pseudo-labels, each sample draws a labelled and a pseudo-labelled case. It takes its patch
        from one of the two, and may have a box from the other, its partner, pasted in.
        """
        recipe = self.plan.recipe
        size = recipe.batch_size
        random = np.random.default_rng([self.plan.seed, step])
        is_foreground = (step * size + np.arange(size)) % recipe.anywhere_one_in > 0
        labelled_count = len(self.cases) - self.pseudo_labelled
        cases, starts = self._draw_patches(random, is_foreground, range(labelled_count))
        is_pasted = np.zeros(size, bool)
        if recipe.self_training and self.pseudo_labelled:
            pool = range(labelled_count, len(self.cases))
            partners, partner_starts = self._draw_patches(random, is_foreground, pool)
            swapped = random.random(size) < recipe.self_training.pool_share
            cases[swapped], partners[swapped] = partners[swapped], cases[swapped]
            starts[swapped], partner_starts[swapped] = partner_starts[swapped], starts[swapped]
            is_pasted = random.random(size) < recipe.self_training.pasted_share

        wants_flip = random.random((size, 3)) < 0.5
        augmentation = draw_augmentation(
            random, self.plan, self._spacings_mm[cases], self._in_plane
        )
        crop_shape = augmentation.crop_shape(self.plan.patch)
        margin = (crop_shape - self._output) // 2

        def samples(cases: Array, starts: Array, rows: Array) -> Samples:
            flips = self._may_flip[cases[rows]] & wants_flip[rows]
            return Samples(
                cases[rows], starts[rows] - margin, flips, crop_shape, augmentation[rows]
            )

        rows = np.arange(self.rank, size, self.ranks)
        pasted = rows[is_pasted[rows]]
        if not len(pasted):
            return samples(cases, starts, rows)
        boxes = self._draw_boxes(random, crop_shape)[pasted]
        sources = samples(partners, partner_starts, pasted)
        paste = Paste(np.flatnonzero(is_pasted[rows]), sources, boxes)
        return replace(samples(cases, starts, rows), paste=paste)

    def _draw_patches(
        self, random: np.random.Generator, is_foreground: Array, case_range: range
    ) -> tuple[Array, Array]:
        """Return a case for each sample, and the first voxel of its patch."""
        cases = case_range.start + random.integers(len(case_range), size=len(is_foreground))
        by_class = self._cases_by_class[case_range.start > 0]
        rows = np.flatnonzero(is_foreground if by_class else [])
        voxels = np.zeros((len(rows), 3), int)
        # The class is drawn before the case, so that rare classes are sampled as often as others.
        draws = random.random(voxels.shape).tolist()
        for index, (for_class, for_case, for_voxel) in enumerate(draws):
            number, cases_with_class = by_class[int(for_class * len(by_class))]
            case = cases_with_class[int(for_case * len(cases_with_class))]
            cases[rows[index]] = case
            voxels[index] = self.cases[case].position(number, int(for_voxel * POSITIONS_PER_CLASS))

        slack = self.shapes[cases] - self._output
        lowest, highest = np.minimum(slack, 0), np.maximum(slack, 0)
        around = [voxels - (3 * self._output) // 4, voxels - self._output // 4]
        lowest[rows], highest[rows] = np.clip(around, lowest[rows], highest[rows])
        return cases, random.integers(lowest, highest + 1)

    def _draw_boxes(self, random: np.random.Generator, crop_shape: Sequence[int]) -> Array:
        """Return a box to paste into each sample's patch. In 2.5D, it spans all the slices."""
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
        """Whether each class is annotated in each case, as (case, class)."""
        classes = range(len(self.plan.labelling.classes))
        return np.array([[n not in case.header.unknown for n in classes] for case in self.cases])

    @cached_property
    def _spacings_mm(self) -> Array:
        return np.array([case.header.spacing_mm for case in self.cases])

    @cached_property
    def _in_plane(self) -> bool:
        return augments_in_plane(self.plan, self._spacings_mm)

    @cached_property
    def _may_flip(self) -> Array:
        mirror = self.plan.recipe.mirror
        return np.array([[axis in mirror for axis in case.header.axes] for case in self.cases])

    @cached_property
    def _cases_by_class(self) -> list[list[tuple[int, list[int]]]]:
        """Lists of (class, cases that have it), for labelled and for pseudo-labelled cases."""
        kinds: list[dict[int, list[int]]] = [{}, {}]
        for index, case in enumerate(self.cases):
            is_pseudo_labelled = index >= len(self.cases) - self.pseudo_labelled
            for number in case.header.present:
                kinds[is_pseudo_labelled].setdefault(number, []).append(index)
        return [sorted(by_class.items()) for by_class in kinds]
