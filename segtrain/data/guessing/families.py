"""The images and the masks in a tree, told apart by their voxels, and not by their names.

Families of paths that differ only in the name of their case.

Any piece of text that an image's path shares with a mask's may name a case. Putting `{case}` in
its place gives a pattern, and the right patterns are those that most cases have in common.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from segtrain.data.discovery.assigned_splits import side_of
from segtrain.data.discovery.patients import VISIT
from segtrain.data.discovery.patterns import split_suffix
from segtrain.data.guessing.evidence import is_label_map
from segtrain.errors import InputError
from segtrain.events import OnEvent, Progress
from segtrain.io import is_junk, is_mask, is_scan, read_scan
from segtrain.threads import map_ahead

MODALITIES = ("CT", "MR", "PT")
MAX_PROBES = 6
# More folders than this, side by side, are the cases.
MAX_KINDS_OF_FOLDER = 30
_DICOM_ENDINGS = ("", ".dcm", ".dicom", ".ima")

MAX_TOKENS = 8
_TOKEN = re.compile(r"\d+|[^\W\d_]+")
_FIELD_OR_TOKEN = re.compile(rf"\{{\w+\}}|{_TOKEN.pattern}")
MAX_PARTNERS = 64


@dataclass(frozen=True)
class FoundFile:
    path: Path
    parts: tuple[str, ...]  # below the root
    modality: str | None = None  # of a DICOM series
    shares_folder: bool = False  # with a series of another modality


def find_items(root: Path, on_event: OnEvent) -> tuple[list[FoundFile], list[FoundFile]]:
    """The images, and the masks. Having none of either is an error."""
    volumes: list[FoundFile] = []
    series: list[FoundFile] = []
    annotations: list[FoundFile] = []
    for folder, files in _folders(root):
        named = [file for file in files if split_suffix(file.name)[1].lower() not in _DICOM_ENDINGS]
        volumes += [_item(root, file) for file in named if is_scan(file)]
        probes = _probes(sorted(set(files) - set(named)))
        annotations += [_item(root, file) for file in probes if is_mask(file)]
        if folder != root:
            series += _series_in(root, folder, [file for file in probes if is_scan(file)])
    verdicts = _verdicts(volumes, on_event)
    images = [volume for volume in volumes if verdicts[volume] is False] + series
    masks = [volume for volume in volumes if verdicts[volume] is True] + annotations
    if not images or not masks:
        errors = [error for error in verdicts.values() if isinstance(error, InputError)]
        unread = f" {len(errors)} files cannot be read: {errors[0]}" if errors else ""
        raise InputError(
            f"found {len(images)} images and {len(masks)} masks in {root}, and training needs "
            "both. A mask holds whole numbers on a background of 0. Give the folder that holds "
            f"all of them, as NIfTI, NRRD, MHA or DICOM.{unread}"
        )
    return images, masks


def _item(root: Path, path: Path) -> FoundFile:
    return FoundFile(path, path.relative_to(root).parts)


def _folders(root: Path) -> Iterator[tuple[Path, list[Path]]]:
    seen = set()
    for place, folders, files in os.walk(root, followlinks=True):
        is_new = (real := os.path.realpath(place)) not in seen
        seen.add(real)
        folders[:] = sorted(name for name in folders if is_new and not is_junk(name))
        # A run's own masks are no part of the data.
        if "plan.json" in files:
            folders.clear()
        elif is_new:
            paths = (Path(place, name) for name in sorted(files) if not is_junk(name))
            yield Path(place), [path for path in paths if path.is_file()]


def _probes(files: list[Path]) -> list[Path]:
    """Enough files to find an RTSTRUCT among slices: it differs in name, or else in size."""
    if len(files) <= MAX_PROBES:
        return files
    by_shape = {re.sub(r"[\d.]+", "", file.name): file for file in files}
    by_size = sorted(files, key=lambda file: file.stat().st_size)
    return sorted({*list(by_shape.values())[:MAX_PROBES], by_size[0], by_size[-1]})


def _series_in(root: Path, folder: Path, slices: list[Path]) -> list[FoundFile]:
    if not slices:
        return []
    found = [name for name in MODALITIES if any(is_scan(Path(f"{s}#{name}")) for s in slices)]
    parts = folder.relative_to(root).parts
    if len(found) < 2:
        return [FoundFile(folder, parts, found[0] if found else None)]
    return [FoundFile(Path(f"{folder}#{name}"), parts, name, shares_folder=True) for name in found]


def _verdicts(
    volumes: Sequence[FoundFile], on_event: OnEvent
) -> dict[FoundFile, bool | InputError]:
    """Whether each is a mask. Three files speak for all of a kind, unless they disagree."""
    kinds = _kinds(volumes)
    verdicts: dict[FoundFile, bool | InputError] = {}
    for done, own in enumerate(map_ahead(_judge_kind, kinds), start=1):
        verdicts |= own
        on_event(Progress("Reading", done, len(kinds)))
    return verdicts


def _judge_kind(kind: Sequence[FoundFile]) -> dict[FoundFile, bool | InputError]:
    verdicts = {volume: _judge(volume) for volume in dict.fromkeys([*kind[:2], kind[-1]])}
    readable = {verdict for verdict in verdicts.values() if isinstance(verdict, bool)}
    if len(readable) == 1:
        return dict.fromkeys(kind, readable.pop())
    return {volume: _judge(volume) for volume in kind}


def _judge(volume: FoundFile) -> bool | InputError:
    try:
        return is_label_map(read_scan(volume.path))
    except InputError as error:
        return InputError(str(error))  # Its traceback would keep the voxels in memory.


def _kinds(volumes: Sequence[FoundFile]) -> list[list[FoundFile]]:
    """The sets of files whose paths differ only in their digits and in their case's folder."""
    folders = defaultdict(set)
    for volume in volumes:
        for at, part in enumerate(volume.parts[:-1]):
            folders[volume.parts[:at]].add(part)
    kinds = defaultdict(list)
    for volume in volumes:
        text = "/".join(volume.parts)
        for at, part in enumerate(volume.parts[:-1]):
            if len(folders[volume.parts[:at]]) > MAX_KINDS_OF_FOLDER:
                text = text.replace(part, "0")
        kinds[re.sub(r"\d+", "0", text)].append(volume)
    return list(kinds.values())


@dataclass(frozen=True, eq=False)
class PathFamily:
    pattern: str
    paths: dict[str, Path]  # by the name of the case

    @property
    def looseness(self) -> int:
        """A star is looser than a field, which keeps the folder's name."""
        return 2 * self.pattern.count("*") + len(re.findall(r"#|\{patient\}", self.pattern))


def find_families(
    images: Sequence[FoundFile], masks: Sequence[FoundFile]
) -> tuple[list[PathFamily], ...]:
    """The families of the images, and those of the masks."""
    names = {item: _names(item) for item in (*images, *masks)}
    shared = {n for item in images for n in names[item]} & {n for m in masks for n in names[m]}
    by_split = _split_folders(images) & _split_folders(masks)
    if len(set(map(side_of, by_split))) < 2:
        by_split = set()
    return tuple(
        _families({item: names[item] & shared for item in items}, by_split)
        for items in (images, masks)
    )


def best_pair(
    images: Sequence[PathFamily], masks: Sequence[PathFamily], tried: Sequence[set[str]]
) -> tuple[PathFamily, PathFamily] | None:
    """The most cases; then the strictest patterns, the longest case names, the shallowest masks.

    A pair whose cases are all among those of a naming that was `tried` is passed over.
    """

    def rank(pair: tuple[PathFamily, PathFamily]) -> tuple[int, int, int, int, str, str]:
        image, mask = pair
        cases = image.paths.keys() & mask.paths.keys()
        looseness = image.looseness + mask.looseness
        depth = mask.pattern.count("/")
        return -len(cases), looseness, -sum(map(len, cases)), depth, mask.pattern, image.pattern

    holders = defaultdict(list)
    for image in sorted(images, key=lambda family: -len(family.paths)):
        for case in image.paths:
            holders[case].append(image)
    pairs: list[tuple[PathFamily, PathFamily]] = []
    for mask in sorted(masks, key=lambda family: -len(family.paths)):
        least = -rank(pairs[0])[0] if pairs else 1
        if len(mask.paths) < least:
            break
        for image in {f for case in mask.paths for f in holders[case][:MAX_PARTNERS]}:
            cases = image.paths.keys() & mask.paths.keys()
            is_new = not any(cases <= earlier for earlier in tried)
            # One pattern for both, as `{case}/*.nii` is, would not tell the two apart.
            if len(cases) >= least and is_new and image.pattern != mask.pattern:
                pairs.append((image, mask))
        pairs = sorted(pairs, key=rank)[:1]
    return pairs[0] if pairs else None


def siblings(
    first: PathFamily, families: Sequence[PathFamily], cases: set[str], least: float
) -> list[PathFamily]:
    """`first`, and every family of other files that at least so many of the cases have."""
    shared = {family: len(cases & family.paths.keys()) for family in families}
    common = [family for family in families if shared[family] >= least]
    chosen, seen = [first], set(first.paths.values())
    for family in sorted(common, key=lambda f: (-shared[f], f.looseness, f.pattern)):
        is_new = all(family.pattern != other.pattern for other in chosen)
        if is_new and seen.isdisjoint(family.paths.values()):
            chosen.append(family)
            seen.update(family.paths.values())
    return chosen


def _split_folders(items: Sequence[FoundFile]) -> set[str]:
    """A folder such as `training01` is a case."""
    folders = {part for item in items for part in item.parts[:-1]}
    return {folder for folder in folders if side_of(folder) and not folder[-1].isdigit()}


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
    # The name starts with the patient's folder, and may go on: `sub-01/anat/sub-01_run-2_T1w`.
    owner = next((folder for folder in path[:-1] if name.startswith(folder)), None)
    if owner and "{case}" in parts[-1]:
        folders = ["*" if own in _token_runs(name) else own for own in path[:-1]]
        folders[path.index(owner)] = "{patient}"
        yield "/".join([*folders, parts[-1]]), name

    head, above = parts[: depth + 1], path[depth - 1] if depth else ""
    variants = list(_loosened(parts, depth))
    if name.isdigit():  # The case 1 is not meant by `T1` or by `rib_1`.
        apart = (re.sub(r"(?<=[^\W_])\{case\}", name, part) for part in parts[depth + 1 :])
        variants += [[*head, *apart], [*head, *path[depth + 1 :]]]
    is_visit = bool(re.fullmatch(VISIT, f"/{name}", re.IGNORECASE))
    for variant in dict.fromkeys(map(tuple, variants)):
        yield "/".join(variant), name
        if re.search(r"\d", above) or (above and is_visit):
            pattern = "/".join(_with_field(part, above, "{patient}") for part in variant)
            yield pattern, name
            # Visits are numbered afresh for each patient; folders named T1 or CT are no visits.
            if is_visit or re.search(r"(?<![Tt])\d|\d\d", name):
                yield pattern, f"{above}/{name}"
        elif depth > 1 or (depth and depth < len(parts) - 1):
            yield "/".join(["*", *variant[1:]]), name
        if depth > 1:
            yield "/".join([variant[0], "**", *variant[depth:]]), name


def _loosened(parts: list[str], depth: int) -> Iterator[list[str]]:
    """The path itself; then with stars for the numbers, and the names, below the case's folder."""
    yield parts
    head, tail = parts[: depth + 1], [split_suffix(part) for part in parts[depth + 1 :]]
    yield head + [re.sub(r"\d[\d.]{2,}", "*", stem) + suffix for stem, suffix in tail]
    yield head + [f"*{suffix}" for _, suffix in tail]
