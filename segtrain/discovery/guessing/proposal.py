"""Choosing among the families: which masks, which images go with them, and what else could."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from segtrain.discovery.guessing.families import PathFamily, find_families
from segtrain.discovery.guessing.items import find_items, mask_values, words
from segtrain.discovery.listing import numbered_if_repeated, shared_length, split_suffix
from segtrain.errors import InputError
from segtrain.geometry import Grid
from segtrain.io import read_mask, read_scan

MAX_CHOICES = 8
_VERSION = re.compile(
    r"(rater|reader|observer|annotator|expert|version|v)?[\W_]*\d*", re.IGNORECASE
)


@dataclass(frozen=True)
class Proposal:
    """The best patterns for a folder, and others that could replace them."""

    images: dict[str, str]  # a pattern for each channel name
    labels: str
    other_images: dict[str, str]
    other_labels: tuple[str, ...]
    cases: frozenset[str]  # the values of `{case}`
    strays: tuple[Path, ...]  # masks that fit no pattern


@dataclass(frozen=True)
class _Trial:
    """How one case's image, of one family, takes that case's mask."""

    grid: Grid | None = None
    faults: int = 2  # 0 on the mask's own grid, 1 with remarks, 2 if it cannot be read


def propose_patterns(root: Path) -> Proposal:
    image_items, mask_items = find_items(root)
    if not image_items or not mask_items:
        raise InputError(
            f"found {len(image_items)} images and {len(mask_items)} masks in {root}, and training "
            "needs both. Give the folder that holds all of them, as NIfTI, NRRD, MHA or DICOM."
        )
    images, masks = find_families(image_items, mask_items)
    if not (pair := _best_pair(images, masks)):
        raise InputError(
            f"no image in {root} shares a name with a mask: compare {image_items[0].path} with "
            f"{mask_items[0].path}. List them in a table with the columns `image` and `label`."
        )
    cases = pair[0].paths.keys() & pair[1].paths.keys()
    images, masks = _distinct(pair[0], images, cases), _distinct(pair[1], masks, cases)
    names = _distinguishing([family.pattern for family in images])
    chosen = _channels(images[:MAX_CHOICES], masks[0], cases)
    by_class = _class_pattern(masks, set(names), cases)
    named = dict(zip(names, images[:MAX_CHOICES], strict=False))
    fitting = {path for family in masks for path in family.paths.values()}
    return Proposal(
        images={names[images.index(family)]: family.pattern for family in chosen},
        labels=by_class or masks[0].pattern,
        other_images={name: f.pattern for name, f in named.items() if f not in chosen},
        other_labels=() if by_class else tuple(f.pattern for f in masks[1:MAX_CHOICES]),
        cases=frozenset(cases),
        strays=tuple(item.path for item in mask_items if item.path not in fitting),
    )


def _best_pair(
    images: list[PathFamily], masks: list[PathFamily]
) -> tuple[PathFamily, PathFamily] | None:
    """The most cases; then the strictest patterns, the longest case names, the shallowest masks."""

    def rank(pair: tuple[PathFamily, PathFamily]) -> tuple[int, int, int, int, str, str]:
        image, mask = pair
        cases = image.paths.keys() & mask.paths.keys()
        looseness = image.looseness + mask.looseness
        depth = mask.pattern.count("/")
        return -len(cases), looseness, -sum(map(len, cases)), depth, mask.pattern, image.pattern

    holders: dict[str, list[PathFamily]] = {}
    for image in sorted(images, key=lambda family: -len(family.paths)):
        for case in image.paths:
            holders.setdefault(case, []).append(image)
    best = None
    for mask in sorted(masks, key=lambda family: -len(family.paths)):
        least = -rank(best)[0] if best else 1
        if len(mask.paths) < least:
            break
        partners = {f for case in mask.paths for f in holders.get(case, ())[: MAX_CHOICES**2]}
        # One pattern for both, as `{case}/*.nii` is, would not tell the two apart.
        pairs = [(f, mask) for f in partners if len(f.paths) >= least and f.pattern != mask.pattern]
        best = min([*pairs, *([best] if best else [])], key=rank, default=None)
    return best


def _distinct(first: PathFamily, families: list[PathFamily], cases: set[str]) -> list[PathFamily]:
    """`first`, and every family of other files that at least half of the cases have."""
    shared = {family: len(cases & family.paths.keys()) for family in families}
    common = [family for family in families if 2 * shared[family] >= len(cases)]
    chosen, seen = [first], set(first.paths.values())
    for family in sorted(common, key=lambda f: (-shared[f], f.looseness, f.pattern)):
        if seen.isdisjoint(family.paths.values()):
            chosen.append(family)
            seen.update(family.paths.values())
    return chosen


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


def _channels(images: list[PathFamily], masks: PathFamily, cases: set[str]) -> list[PathFamily]:
    """The family that suits the masks best, and with it those on its grid."""
    if len(images) == 1:
        return images
    case = max(sorted(cases), key=lambda case: sum(case in image.paths for image in images))
    trials = {image: _try(image.paths.get(case), masks.paths[case]) for image in images}
    hints = set(words(masks.pattern))
    first = min(images, key=lambda f: (trials[f].faults, -len(hints & set(words(f.pattern)))))
    grid = trials[first].grid
    return [first] + [
        image
        for image, trial in trials.items()
        if image is not first
        and cases & first.paths.keys() <= image.paths.keys()
        and grid
        and trial.grid
        and grid.matches(trial.grid)
    ]


def _try(image: Path | None, mask: Path) -> _Trial:
    with suppress(InputError):
        if image:
            scan = read_scan(image)
            read = read_mask(mask, scan.volume.grid, scan.source)
            return _Trial(scan.volume.grid, int(bool(read.warnings or read.notes)))
    return _Trial()


def _class_pattern(masks: list[PathFamily], channels: set[str], cases: set[str]) -> str | None:
    """Binary masks side by side are a file a class, unless they go by image or by rater."""
    folder = masks[0].pattern.rpartition("/")[0]
    beside = [family for family in masks if family.pattern.rpartition("/")[0] == folder]
    siblings = beside if len(beside) > 1 else masks
    if len(siblings) < 2:
        return None
    head, tail = _common_ends([family.pattern for family in siblings])
    names = [f.pattern[len(head) : len(f.pattern) - len(tail)] for f in siblings]
    if any(re.search(r"[/{*]", n) or _VERSION.fullmatch(n) or n.lower() in channels for n in names):
        return None
    samples = (family.paths[min(cases & family.paths.keys())] for family in siblings[:3])
    is_binary = all((values := mask_values(p)) is not None and len(values) < 2 for p in samples)
    return f"{head}{{class}}{tail}" if is_binary else None
