"""Families of paths that differ only in the name of their case.

Any piece of text that an image's path shares with a mask's may name a case. Putting `{case}` in
its place gives a pattern, and the right patterns are those that most cases have in common.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from segtrain.discovery.guessing.items import FoundFile
from segtrain.discovery.listing import split_suffix

MAX_TOKENS = 8
_TOKEN = re.compile(r"\d+|[^\W\d_]+")
_FIELD_OR_TOKEN = re.compile(rf"\{{\w+\}}|{_TOKEN.pattern}")
_SPLIT_FOLDER = re.compile(r"train(ing)?|val(id|idation)?|test(ing)?", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class PathFamily:
    pattern: str
    paths: dict[str, Path]  # by the name of the case

    @property
    def looseness(self) -> int:
        return len(re.findall(r"\*|#|\{patient\}", self.pattern))


def find_families(
    images: Sequence[FoundFile], masks: Sequence[FoundFile]
) -> tuple[list[PathFamily], ...]:
    """The families of the images, and those of the masks."""
    names = {item: _names(item) for item in (*images, *masks)}
    shared = {n for item in images for n in names[item]} & {n for m in masks for n in names[m]}
    splits = {part for mask in masks for part in mask.parts[:-1] if _SPLIT_FOLDER.fullmatch(part)}
    by_split = splits if len(splits) > 1 else set()
    return tuple(
        _families({item: names[item] & shared for item in items}, by_split)
        for items in (images, masks)
    )


def _families(names: dict[FoundFile, set[str]], splits: set[str]) -> list[PathFamily]:
    members: dict[tuple[str, bool], dict[str, set[Path]]] = defaultdict(lambda: defaultdict(set))
    for item, own in names.items():
        parts = ["{split}" if part in splits else part for part in item.parts]
        for name in sorted(own):
            for pattern, case in _patterns(parts, name):
                for selector in _selectors(item):
                    members[pattern + selector, case == name][case].add(item.path)
    families = (
        PathFamily(pattern, {case: min(paths) for case, paths in cases.items() if len(paths) == 1})
        for (pattern, _), cases in members.items()
    )
    return [family for family in families if family.paths]


def _selectors(item: FoundFile) -> list[str]:
    selectors = [] if item.shares_folder else [""]
    return [*selectors, f"#{item.modality}"] if item.modality else selectors


def _names(item: FoundFile) -> set[str]:
    return {name for part in item.parts for name in _token_runs(part)}


def _token_runs(part: str) -> tuple[str, ...]:
    """The stem, and the stretches of it that start and end where a word or a number does."""
    stem = split_suffix(part)[0]
    spans = [token.span() for token in _TOKEN.finditer(stem)]
    runs = (
        stem[spans[first][0] : spans[last][1]]
        for first in range(len(spans))
        for last in range(first, len(spans))
        if len(spans) <= MAX_TOKENS or first == 0 or last == len(spans) - 1
    )
    return (stem, *runs)


def _with_field(part: str, name: str, field: str) -> str:
    """`part` with `field` in place of `name`, where that is made of whole words and numbers."""
    if name not in part:
        return part
    stem, suffix = split_suffix(part)
    # A regex for each name would be compiled afresh for every stray file.
    fenced_stem, fenced_name = (_FIELD_OR_TOKEN.sub("\0\\g<0>\0", text) for text in (stem, name))
    return fenced_stem.replace(fenced_name, field).replace("\0", "") + suffix


def _patterns(path: Sequence[str], name: str) -> Iterator[tuple[str, str]]:
    """Each pattern that `path` fits when `name` is its case, with what identifies it there."""
    parts = [_with_field(part, name, "{case}") for part in path]
    depth = next((at for at, part in enumerate(parts) if "{case}" in part), None)
    if depth is None:
        return
    for variant in _loosened(parts, depth):
        yield "/".join(variant), name
        above = path[depth - 1] if depth else ""
        if re.search(r"\d", above):
            pattern = "/".join(_with_field(part, above, "{patient}") for part in variant)
            yield pattern, name
            # Visits are numbered afresh for each patient; folders named T1 or CT are no visits.
            if re.search(r"(?<![Tt])\d|\d\d", name):
                yield pattern, f"{above}/{name}"
        elif depth > 1 or (depth and depth < len(parts) - 1):
            yield "/".join(["*", *variant[1:]]), name


def _loosened(parts: list[str], depth: int) -> Iterator[list[str]]:
    """The path itself; then with stars for the numbers, and the names, below the case's folder."""
    yield parts
    head, tail = parts[: depth + 1], [split_suffix(part) for part in parts[depth + 1 :]]
    yield head + [re.sub(r"\d[\d.]{2,}", "*", stem) + suffix for stem, suffix in tail]
    yield head + [f"*{suffix}" for _, suffix in tail]
