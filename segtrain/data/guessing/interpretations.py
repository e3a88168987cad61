"""Decide which file families are channels and which are masks, and check that against voxels."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from segtrain.data.discovery.patterns import (
    common_prefix_length,
    numbered_if_repeated,
    split_suffix,
)
from segtrain.data.guessing.evidence import (
    FITS_BY_INDEX,
    NO_FIT,
    Evidence,
    Sample,
    differ_in_contrast,
)
from segtrain.data.guessing.families import (
    PathFamily,
    best_pair,
    find_families,
    find_images_and_masks,
    sibling_families,
)
from segtrain.errors import InputError
from segtrain.events import OnEvent, Progress

MAX_ATTEMPTS = 4
MAX_IMAGE_FAMILIES = 16
WANTED_SAMPLES = 3  # cases whose masks are not empty
MAX_SAMPLES = 20


@dataclass(frozen=True)
class Interpretation:
    """One way to divide a case's files into channels and masks."""

    images: dict[str, str]  # a pattern for each channel name
    labels: str
    classes: tuple[str, ...] = ()  # given if `labels` matches other files too
    align_by_index: bool = False  # the masks have their scans' shapes, but not their positions
    unused: tuple[str, ...] = ()  # the patterns of the cases' other files


@dataclass(frozen=True)
class Interpretations:
    plausible: list[Interpretation]
    ambiguities: list[str]  # sentences that explain why there are several
    unmatched_masks: list[Path]


def find_interpretations(root: Path, on_event: OnEvent) -> Interpretations:
    """Try pairs of image and mask patterns, most cases first, until the voxels support one."""
    image_files, mask_files = find_images_and_masks(root, on_event)
    all_images, all_masks = find_families(image_files, mask_files)
    tried: list[set[str]] = []
    while len(tried) < MAX_ATTEMPTS and (pair := best_pair(all_images, all_masks, tried)):
        image, mask = pair
        cases = image.paths.keys() & mask.paths.keys()
        tried.append(cases)
        if _mixes_contrasts(image, cases):
            continue
        images = sibling_families(image, all_images, cases, len(cases) / 2)[:MAX_IMAGE_FAMILIES]
        masks = sibling_families(mask, all_masks, cases, 1)
        if len(cases) == 1 and len(masks) < len(mask_files):
            break  # If just one of several masks shares a word with an image, that is chance.
        evidence = _read_samples(images, masks, cases, on_event)
        interpreter = _Interpreter(images, masks, cases, evidence)
        plausible = interpreter.interpretations()
        if plausible:
            repeated = (family for family in masks if len(family.paths) > 1 or family is mask)
            matched = {path for family in repeated for path in family.paths.values()}
            unmatched = [file.path for file in mask_files if file.path not in matched]
            return Interpretations(plausible, interpreter.ambiguities, unmatched)
    raise InputError(
        f"the masks in {root} do not align with any scans of similar names: compare "
        f"{mask_files[0].path} with {image_files[0].path}. List them in a table with the columns "
        "`image` and `label`."
    )


def _mixes_contrasts(images: PathFamily, cases: set[str]) -> bool:
    """Return whether case names such as `x_T1w` and `x_T2w` are really contrasts of one case."""
    by_ending: dict[str, dict[str, Path]] = defaultdict(dict)
    for case in cases:
        match = re.fullmatch(r"(.+)[-_/. ]([^\W\d_][^\W_]*)", case)
        if match:
            by_ending[match[2]][match[1]] = images.paths[case]
    commonest = sorted(by_ending, key=lambda ending: (-len(by_ending[ending]), ending))[:3]
    for first, second in combinations([by_ending[ending] for ending in commonest], 2):
        stems = sorted(first.keys() & second.keys())[:WANTED_SAMPLES]
        if len(stems) > 1 and all(differ_in_contrast(first[s], second[s]) for s in stems):
            return True
    return False


def _read_samples(
    images: Sequence[PathFamily], masks: Sequence[PathFamily], cases: set[str], on_event: OnEvent
) -> Evidence:
    """Read evenly spread cases until every family is seen and a few masks have foreground."""
    names = sorted(cases)
    step = max(1, len(names) // WANTED_SAMPLES)
    waiting = [name for start in range(step) for name in names[start::step]]
    unseen = {*images, *masks}
    samples: list[Sample] = []
    while waiting and len(samples) < MAX_SAMPLES:
        case = max(waiting, key=lambda name: sum(name in family.paths for family in unseen))
        done = sum(sample.has_foreground for sample in samples)
        if done >= WANTED_SAMPLES and not any(case in family.paths for family in unseen):
            break
        on_event(Progress("Comparing", min(done, WANTED_SAMPLES), WANTED_SAMPLES + 1))
        waiting.remove(case)
        unseen = {family for family in unseen if case not in family.paths}
        image_paths = {f.pattern: f.paths[case] for f in images if case in f.paths}
        mask_paths = {f.pattern: f.paths[case] for f in masks if case in f.paths}
        samples.append(Sample(image_paths, mask_paths))
    on_event(Progress("Comparing", 1, 1))
    return Evidence(samples)


class _Interpreter:
    """Lists the interpretations of one set of cases. Images and masks are given as patterns."""

    def __init__(
        self,
        images: Sequence[PathFamily],
        masks: Sequence[PathFamily],
        cases: set[str],
        evidence: Evidence,
    ) -> None:
        self.evidence = evidence
        self.ambiguities: list[str] = []
        self.cases = {family.pattern: cases & family.paths.keys() for family in (*images, *masks)}
        patterns = (family.pattern for family in images)
        self.images = [p for p in patterns if evidence.is_readable(p) and not evidence.is_mask(p)]
        # Of two identical masks, the one nearer the root is kept.
        self.masks = sorted((family.pattern for family in masks), key=lambda p: p.count("/"))
        # A mask that under half of the cases have may be an extra class, but not the only one.
        self.common = {mask for mask in self.masks if 2 * len(self.cases[mask]) >= len(cases)}

    def interpretations(self) -> list[Interpretation]:
        masks_of = defaultdict(list)
        for mask in self.masks:
            for image in self._best_images(mask):
                masks_of[image].append(mask)
        annotated = [image for image in masks_of if self.common.intersection(masks_of[image])]
        # An image that is named in a mask's path is a task of its own, and not an extra channel.
        named = {i for i in annotated if any(self._shared_words(i, m) for m in masks_of[i])}
        options = [
            self._interpretation(image, masks, excluded=named - {image})
            for image in annotated
            for masks in self._mask_sets(image, masks_of[image])
        ]
        if len(annotated) > 1:
            self.ambiguities.insert(0, f"There are masks for each of {', '.join(annotated)}.")
        return [option for option in options if not option.align_by_index] or options

    def _best_images(self, mask: str) -> list[str]:
        """Return the images that a mask aligns with best, one per grid. Names break ties."""
        ranks = {i: (self.evidence.fit(i, mask), self._shared_words(i, mask)) for i in self.images}
        chosen: list[str] = []
        for image, rank in ranks.items():
            is_best = rank == max(ranks.values()) and rank[0] != NO_FIT
            if is_best and not any(self.evidence.share_grid(image, other) for other in chosen):
                chosen.append(image)
        return chosen

    def _shared_words(self, image: str, mask: str) -> int:
        """Count the words that two patterns share, other than those that every image has."""
        common = set.intersection(*map(_words, self.images))
        return len((_words(image) - common) & _words(mask))

    def _mask_sets(self, image: str, masks: list[str]) -> list[list[str]]:
        """Return each set of masks that could be the labels: one file, or one file per class."""
        evidence = self.evidence
        distinct: list[str] = []
        for mask in masks:
            if not any(evidence.are_equal(image, mask, other) for other in distinct):
                distinct.append(mask)
        binary = [mask for mask in distinct if evidence.is_binary(image, mask)]
        label_maps = [mask for mask in distinct if mask not in binary and mask in self.common]
        # Binary masks that together repeat a label map, such as KiTS's instances, add nothing.
        parts = {part for whole in label_maps for part in evidence.parts_of(image, whole, binary)}
        binary = [mask for mask in binary if mask not in parts]

        options = [[mask] for mask in (*label_maps, *binary)]
        nested = []  # These may be two raters, or real classes such as a GTV inside a CTV.
        for group in _parallel_patterns(binary):
            conflicts = [pair for pair in combinations(group, 2) if self._conflict(image, *pair)]
            options += [_without_conflicts(order, conflicts) for order in (group, group[::-1])]
            are_nested = conflicts and all(evidence.are_nested(image, *pair) for pair in conflicts)
            if are_nested and self.common.issuperset(group) and _class_affixes(group):
                nested.append(group)
        # Keep the largest sets that one pattern can express. A set with no common mask is dropped.
        kept: list[list[str]] = []
        for option in sorted(options, key=len, reverse=True):
            common = self.common.intersection(option)
            is_new = common and not any(common.issubset(other) for other in kept)
            if is_new and (len(option) == 1 or _class_affixes(option)):
                kept.append(option)
        return kept + nested

    def _conflict(self, image: str, mask: str, other: str) -> bool:
        """Return whether two masks may be the same structure, and if so record the reason."""
        if self.evidence.may_be_one_structure(image, mask, other):
            dice = self.evidence.dice(image, mask, other)
            reason = f"overlap with a Dice of {dice:.2f}, as two raters' outlines would"
        elif {mask, other} <= self.common and not self.cases[mask] & self.cases[other]:
            reason = "never occur in the same case, and may be two names for one structure"
        else:
            return False
        self.ambiguities.append(f"{mask} and {other} {reason}.")
        return True

    def _interpretation(self, image: str, masks: list[str], excluded: set[str]) -> Interpretation:
        """Combine the masks with `image` and with the other images on its grid, as channels."""
        evidence = self.evidence
        same_grid = [
            other
            for other in self.images
            if other not in excluded
            and evidence.share_grid(image, other)
            and self.cases[image] <= self.cases[other]
        ]
        # A channel must not reveal the mask. If all of them do, the scans are skull-stripped.
        safe = [i for i in same_grid if not any(evidence.reveals_mask(i, mask) for mask in masks)]
        channels = safe or same_grid
        images = dict(zip(_channel_names(channels), channels, strict=True))
        unused = tuple(pattern for pattern in self.cases if pattern not in (*channels, *masks))
        align_by_index = any(evidence.fit(image, mask) == FITS_BY_INDEX for mask in masks)
        affixes = _class_affixes(masks) if len(masks) > 1 else None
        if affixes is None:
            return Interpretation(images, masks[0], (), align_by_index, unused)
        classes: tuple[str, ...] = ()
        if any(_class_name(pattern, *affixes) for pattern in unused):
            classes = tuple(sorted(_class_name(mask, *affixes) for mask in masks))
        return Interpretation(images, "{class}".join(affixes), classes, align_by_index, unused)


def _words(pattern: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", re.sub(r"\{\w+\}", " ", split_suffix(pattern)[0]).lower()))


def _parallel_patterns(patterns: Sequence[str]) -> Iterator[list[str]]:
    """Yield the groups of patterns that differ in only one path component."""
    groups = defaultdict(list)
    for pattern in patterns:
        parts = pattern.split("/")
        for index in range(len(parts)):
            groups[tuple(parts[:index]), tuple(parts[index + 1 :])].append(pattern)
    return (group for group in groups.values() if len(group) > 1)


def _without_conflicts(masks: Sequence[str], conflicts: Sequence[tuple[str, str]]) -> list[str]:
    """Keep each mask that does not conflict with one that was kept before it."""
    kept: list[str] = []
    for mask in masks:
        if not any((mask, other) in conflicts or (other, mask) in conflicts for other in kept):
            kept.append(mask)
    return kept


def _class_affixes(masks: Sequence[str]) -> tuple[str, str] | None:
    """Return the text before and after `{class}` in a pattern that matches all the masks."""
    prefix, suffix = _common_affixes(masks)
    folder, slash, name_start = prefix.rpartition("/")
    if "{" not in name_start and not split_suffix(suffix)[0]:
        prefix = folder + slash  # The whole stem, `kidney_left`, is a better name than `left`.
    elif not all(_class_name(mask, prefix, suffix) for mask in masks):
        prefix = re.sub(r"[^\W_]+$", "", prefix)  # Beside `seg_node`, `seg` would have no name.
    return (prefix, suffix) if all(_class_name(mask, prefix, suffix) for mask in masks) else None


def _class_name(pattern: str, prefix: str, suffix: str) -> str:
    """Return the text between `prefix` and `suffix`, or "" if the pattern does not match them."""
    match = re.fullmatch(f"{re.escape(prefix)}([^/{{*]+){re.escape(suffix)}", pattern)
    return match[1] if match else ""


def _common_affixes(patterns: Sequence[str]) -> tuple[str, str]:
    """Return the patterns' common prefix and suffix, without splitting a word or a field."""
    rows = [re.findall(r"\{\w+\}|[^\W_]+|.", pattern) for pattern in patterns]
    leading = common_prefix_length(rows)
    trailing = common_prefix_length([row[leading:][::-1] for row in rows])
    return "".join(rows[0][:leading]), "".join(rows[0][len(rows[0]) - trailing :])


def _channel_names(patterns: Sequence[str]) -> list[str]:
    """Name each channel by the words that distinguish its pattern from the others."""
    prefix, suffix = _common_affixes(patterns)
    names = []
    for pattern in patterns:
        middle = split_suffix(pattern.removeprefix(prefix).removesuffix(suffix))[0]
        words = re.findall(r"[^\W_]+", re.sub(r"\{\w+\}", "", middle))
        names.append("_".join(dict.fromkeys(words)).lower() or "image")
    return numbered_if_repeated(names)
