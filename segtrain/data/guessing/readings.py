"""The ways to read a folder: proposed from its paths, and kept if its voxels bear them out."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path

from segtrain.data.discovery.patterns import numbered_if_repeated, shared_length, split_suffix
from segtrain.data.guessing.evidence import (
    FITS_BY_INDEX,
    NO_FIT,
    Evidence,
    Sample,
    differ_in_kind,
)
from segtrain.data.guessing.families import (
    PathFamily,
    best_pair,
    find_families,
    find_items,
    siblings,
)
from segtrain.errors import InputError
from segtrain.events import OnEvent, Progress
from segtrain.io import read_scan

MAX_NAMINGS = 4
MAX_IMAGES = 16
WANTED_SAMPLES = 3  # that show some label
MAX_SAMPLES = 20


@dataclass(frozen=True)
class Reading:
    """Which files are the channels, and which the masks."""

    images: dict[str, str]  # a pattern for each channel name
    labels: str
    classes: tuple[str, ...] = ()  # given if `labels` matches other files too
    is_by_index: bool = False  # the masks have their scans' shapes, but not their positions
    unused: tuple[str, ...] = ()  # the patterns of the cases' other files


@dataclass
class Readings:
    left: list[Reading]
    doubts: list[str] = field(default_factory=list)  # why there are several
    strays: list[Path] = field(default_factory=list)  # masks that fit no pattern


def find_readings(root: Path, on_event: OnEvent) -> Readings:
    """Try ways to name the cases, that with the most cases first, until the voxels agree."""
    image_items, mask_items = find_items(root, on_event)
    images, masks = find_families(image_items, mask_items)
    tried: list[set[str]] = []
    while len(tried) < MAX_NAMINGS and (pair := best_pair(images, masks, tried)):
        image, mask = pair
        cases = image.paths.keys() & mask.paths.keys()
        tried.append(cases)
        if _mixes_kinds(image, cases):
            continue
        own_images = siblings(image, images, cases, len(cases) / 2)[:MAX_IMAGES]
        own_masks = siblings(mask, masks, cases, 1)
        if len(cases) == 1 and len(own_masks) < len(mask_items):
            break  # One shared word among other masks is chance.
        evidence = _examine(own_images, own_masks, cases, on_event)
        found = _Reader(own_images, own_masks, cases, evidence).readings()
        if found.left:
            common = (family for family in own_masks if len(family.paths) > 1 or family is mask)
            fitting = {path for family in common for path in family.paths.values()}
            found.strays = [item.path for item in mask_items if item.path not in fitting]
            return found
    raise InputError(
        f"the masks in {root} do not lie on scans of their names: compare {mask_items[0].path} "
        f"with {image_items[0].path}. List them in a table with the columns `image` and `label`."
    )


def _mixes_kinds(images: PathFamily, cases: set[str]) -> bool:
    """Whether names such as `x_T1w` and `x_T2w` are one case's contrasts, and not two cases."""
    by_ending: dict[str, dict[str, Path]] = defaultdict(dict)
    for case in cases:
        match = re.fullmatch(r"(.+)[-_/. ]([^\W\d_][^\W_]*)", case)
        if match:
            by_ending[match[2]][match[1]] = images.paths[case]
    commonest = sorted(by_ending, key=lambda ending: (-len(by_ending[ending]), ending))[:3]
    for first, second in combinations(map(by_ending.__getitem__, commonest), 2):
        starts = sorted(first.keys() & second.keys())
        if len(starts) > 1 and all(_differ(first[s], second[s]) for s in starts[:WANTED_SAMPLES]):
            return True
    return False


def _differ(first: Path, second: Path) -> bool:
    try:
        return differ_in_kind(read_scan(first), read_scan(second))
    except InputError:
        return False


def _examine(
    images: Sequence[PathFamily], masks: Sequence[PathFamily], cases: set[str], on_event: OnEvent
) -> Evidence:
    """Read a few cases: enough to see every mask, and some that are not empty."""
    names = sorted(cases)
    step = max(1, len(names) // WANTED_SAMPLES)
    waiting = [name for start in range(step) for name in names[start::step]]
    unseen, samples = {*images, *masks}, list[Sample]()
    while waiting and len(samples) < MAX_SAMPLES:
        case = max(waiting, key=lambda name: sum(name in family.paths for family in unseen))
        done = sum(sample.shows_labels for sample in samples)
        if done >= WANTED_SAMPLES and not any(case in family.paths for family in unseen):
            break
        on_event(Progress("Comparing", min(done, WANTED_SAMPLES), WANTED_SAMPLES + 1))
        waiting.remove(case)
        unseen = {family for family in unseen if case not in family.paths}
        image_paths, mask_paths = (
            {family.pattern: family.paths[case] for family in families if case in family.paths}
            for families in (images, masks)
        )
        samples.append(Sample(image_paths, mask_paths))
    on_event(Progress("Comparing", 1, 1))
    return Evidence(samples)


class _Reader:
    """Holds the families of one naming of the cases. A family is known by its pattern."""

    def __init__(
        self,
        images: Sequence[PathFamily],
        masks: Sequence[PathFamily],
        cases: set[str],
        evidence: Evidence,
    ) -> None:
        self.evidence, self.doubts = evidence, list[str]()
        self.cases = {family.pattern: cases & family.paths.keys() for family in (*images, *masks)}
        patterns = (family.pattern for family in images)
        self.images = [p for p in patterns if evidence.is_read(p) and not evidence.is_mask(p)]
        # Of two equal masks, that nearer the root is taken.
        self.masks = sorted((family.pattern for family in masks), key=lambda p: p.count("/"))
        # A mask that few cases have may be one more class, but is no reading by itself.
        self.common = {mask for mask in self.masks if 2 * len(self.cases[mask]) >= len(cases)}

    def readings(self) -> Readings:
        masks_of = defaultdict(list)
        for mask in self.masks:
            for image in self._scans_under(mask):
                masks_of[image].append(mask)
        homes = [image for image in masks_of if self.common.intersection(masks_of[image])]
        named = {i for i in homes if any(self._hints(i, mask) for mask in masks_of[i])}
        left = [
            self._reading(image, chosen, named - {image})
            for image in homes
            for chosen in self._choices(image, masks_of[image])
        ]
        if len(homes) > 1:
            self.doubts.insert(0, f"There are masks for each of {', '.join(homes)}.")
        return Readings([own for own in left if not own.is_by_index] or left, self.doubts)

    def _scans_under(self, mask: str) -> list[str]:
        """Those that it fits best, and of those the ones that its path names. One for each grid."""
        ranks = {i: (self.evidence.fit(i, mask), self._hints(i, mask)) for i in self.images}
        chosen: list[str] = []
        for image, rank in ranks.items():
            is_best = rank == max(ranks.values()) and rank[0] != NO_FIT
            if is_best and not any(self.evidence.share_grid(image, other) for other in chosen):
                chosen.append(image)
        return chosen

    def _hints(self, image: str, mask: str) -> int:
        """How many words of a mask's path set this image apart from the others."""
        common = set.intersection(*map(_words, self.images))
        return len((_words(image) - common) & _words(mask))

    def _choices(self, image: str, masks: list[str]) -> list[list[str]]:
        """Each set of masks that could be the labels: one file, or a file a class."""
        evidence, distinct = self.evidence, list[str]()
        for mask in masks:
            if not any(evidence.are_equal(image, mask, other) for other in distinct):
                distinct.append(mask)
        binary = [mask for mask in distinct if evidence.is_binary(image, mask)]
        maps = [mask for mask in distinct if mask not in binary and mask in self.common]
        parts = {part for whole in maps for part in evidence.parts_of(image, whole, binary)}
        binary = [mask for mask in binary if mask not in parts]

        sets = [[mask] for mask in (*maps, *binary)]
        nested = []
        for group in _side_by_side(binary):
            rivals = [pair for pair in combinations(group, 2) if self._are_rivals(image, *pair)]
            sets += [_without_rivals(order, rivals) for order in (group, group[::-1])]
            if rivals and all(evidence.are_nested(image, *pair) for pair in rivals):
                nested += [group] if self.common.issuperset(group) else []
        sets = [own for own in sets if self.common.intersection(own)]
        sets = [own for own in sets if len(own) == 1 or _class_pattern(own)]
        kept: list[list[str]] = []
        for own in sorted(sets, key=len, reverse=True):
            if not any(self.common.intersection(own) <= set(other) for other in kept):
                kept.append(own)
        return kept + [group for group in nested if _class_pattern(group)]

    def _are_rivals(self, image: str, mask: str, other: str) -> bool:
        if self.evidence.may_be_one_structure(image, mask, other):
            dice = self.evidence.dice(image, mask, other)
            found = f"overlap with a Dice of {dice:.2f}, as two raters' outlines would"
        elif {mask, other} <= self.common and not self.cases[mask] & self.cases[other]:
            found = "are never in one case, and may be two names for one structure"
        else:
            return False
        self.doubts.append(f"{mask} and {other} {found}.")
        return True

    def _reading(self, image: str, masks: list[str], have_own_masks: set[str]) -> Reading:
        evidence = self.evidence
        beside = [
            other
            for other in self.images
            if other not in have_own_masks
            and evidence.share_grid(image, other)
            and self.cases[image] <= self.cases[other]
        ]
        # Where every scan is blank outside the mask, they are skull-stripped or the like.
        honest = [own for own in beside if not any(evidence.gives_away(own, m) for m in masks)]
        channels = honest or beside
        named = dict(zip(_distinguishing(channels), channels, strict=True))
        unused = tuple(pattern for pattern in self.cases if pattern not in (*channels, *masks))
        is_by_index = any(evidence.fit(image, mask) == FITS_BY_INDEX for mask in masks)
        reading = Reading(named, masks[0], (), is_by_index, unused)
        ends = _class_pattern(masks) if len(masks) > 1 else None
        if ends is None:
            return reading
        head, tail = ends
        reading = replace(reading, labels=f"{head}{{class}}{tail}")
        if any(_middle(pattern, head, tail) for pattern in unused):
            return replace(reading, classes=tuple(sorted(_middle(m, head, tail) for m in masks)))
        return reading


def _words(pattern: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", re.sub(r"\{\w+\}", " ", split_suffix(pattern)[0]).lower()))


def _side_by_side(patterns: Sequence[str]) -> Iterator[list[str]]:
    """The sets of patterns that differ only in their file's name, or in one folder's."""
    groups = defaultdict(list)
    for pattern in patterns:
        parts = pattern.split("/")
        for at in range(len(parts)):
            groups[tuple(parts[:at]), tuple(parts[at + 1 :])].append(pattern)
    return (group for group in groups.values() if len(group) > 1)


def _without_rivals(masks: Sequence[str], rivals: Sequence[tuple[str, str]]) -> list[str]:
    kept: list[str] = []
    for mask in masks:
        if not any((mask, other) in rivals or (other, mask) in rivals for other in kept):
            kept.append(mask)
    return kept


def _class_pattern(masks: Sequence[str]) -> tuple[str, str] | None:
    """What stands before and after the class's name in all these patterns, if one pattern fits."""
    head, tail = _common_ends(masks)
    folder, slash, start = head.rpartition("/")
    # `kidney_left` is a better name than `left`, and `seg` beside `seg_node` needs a name too.
    if "{" not in start and not split_suffix(tail)[0]:
        head = folder + slash
    elif not all(_middle(mask, head, tail) for mask in masks):
        head = re.sub(r"[^\W_]+$", "", head)
    return (head, tail) if all(_middle(mask, head, tail) for mask in masks) else None


def _middle(pattern: str, head: str, tail: str) -> str:
    """What `{class}` would stand for in a pattern. It is empty if the pattern does not fit."""
    match = re.fullmatch(f"{re.escape(head)}([^/{{*]+){re.escape(tail)}", pattern)
    return match[1] if match else ""


def _common_ends(patterns: Sequence[str]) -> tuple[str, str]:
    """The text, in whole words, that all the patterns start with, and that they all end with."""
    pieces = [re.findall(r"\{\w+\}|[^\W_]+|.", pattern) for pattern in patterns]
    head = shared_length(pieces)
    tail = shared_length([own[head:][::-1] for own in pieces])
    return "".join(pieces[0][:head]), "".join(pieces[0][len(pieces[0]) - tail :])


def _distinguishing(patterns: Sequence[str]) -> list[str]:
    """A short name for each pattern, from the words that set it apart."""
    head, tail = _common_ends(patterns)
    middles = (split_suffix(p[len(head) : len(p) - len(tail)])[0] for p in patterns)
    parts = (dict.fromkeys(re.findall(r"[^\W_]+", re.sub(r"\{\w+\}", "", m))) for m in middles)
    names = ["_".join(own).lower() or "image" for own in parts]
    return numbered_if_repeated(names)
