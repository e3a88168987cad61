"""What `predict` is pointed at: which scans there are, and where each one's mask goes."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from segtrain.config import DataConfig
from segtrain.data.discovery.channel_names import order_by_name
from segtrain.data.discovery.layouts import CHANNEL_NUMBER
from segtrain.data.discovery.patterns import (
    FIELD,
    Listings,
    Match,
    Pattern,
    channel_file,
    distinct_names,
    exists,
    may_be_image,
    split_suffix,
    stars_as_fields,
)
from segtrain.errors import InputError, join_truncated
from segtrain.events import Note, OnEvent, WarningEvent, ignore_event
from segtrain.files import name_key, safe_name
from segtrain.io import find_scans, scan_stem, split_selector
from segtrain.outputs import numbered, read_tag

NNUNET_IMAGES = re.compile("imagesT[rs]")
# Files that are numbered further than this are cases, and not one case's channels.
MAX_CHANNEL_FILES = 10


@dataclass(frozen=True)
class PredictionInput:
    """A scan to predict, and where its mask goes."""

    name: str  # the mask's path below the output folder, without its suffix
    images: tuple[Path, ...]  # in the model's channel order, or one 4D file
    output: Path


@dataclass(frozen=True)
class _Found:
    parts: tuple[str, ...]  # the folders and the stem that its mask would have
    images: tuple[Path, ...]
    is_among_outputs: bool = False  # a search from further up found it in the output folder


class ReservedPaths:
    """Files, and the folders that they lie in, compared as the least exacting disk does."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._files: set[Path] = set()
        self._folders: set[Path] = set()
        self.add(files)

    def add(self, files: Iterable[Path]) -> None:
        for key in map(self._key, files):
            self._files.add(key)
            self._folders.update(key.parents)

    def is_free(self, files: Iterable[Path]) -> bool:
        return not any(key in self._files or key in self._folders for key in map(self._key, files))

    @staticmethod
    def _key(path: Path) -> Path:
        return Path(name_key(os.path.realpath(path)))


def layout_of(data: DataConfig) -> tuple[str, ...]:
    """Each channel's pattern, without the folders that lead to the data: a model is shared.

    It is empty if the patterns do not tell a case's images from other files.
    """
    given = list(data.images.values()) if isinstance(data.images, dict) else [data.images or ""]
    texts = stars_as_fields([text.replace("\\", "/") for text in given])
    fields = {frozenset(Pattern(text, Path()).fields) for text in texts}
    if len(fields) > 1 or not all(fields):
        return ()
    parts = [text.split("/") for text in texts]
    starts = [next(n for n, part in enumerate(own) if FIELD.search(part)) for own in parts]
    layout = ["/".join(own[start:]) for own, start in zip(parts, starts, strict=True)]
    if len(set(layout)) < len(layout):  # Each channel has a folder.
        layout = ["/".join(own[max(n - 1, 0) :]) for own, n in zip(parts, starts, strict=True)]
    is_numbered = all(CHANNEL_NUMBER.fullmatch(split_suffix(text)[0]) for text in layout)
    folders, _, name = layout[0].rpartition("/")
    is_any_file = len(layout) == 1 and (not folders or FIELD.fullmatch(split_suffix(name)[0]))
    leads_out = any(text.startswith(("/", "../", "~")) for text in layout)
    if is_numbered or is_any_file or leads_out or len(set(layout)) < len(layout):
        return ()
    return tuple(layout)


def find_inputs(
    inputs: Sequence[str],
    channel_patterns: Mapping[str, str],
    channels: Sequence[str],
    output: Path,
    suffix: str,
    companions: Sequence[str] = (),
    on_event: OnEvent = ignore_event,
    layout: Sequence[str] = (),
) -> list[PredictionInput]:
    """Each scan once, with an output path of its own that is no input's.

    `companions` are the endings of further files that each scan gets, and are kept free too.
    `layout` is the model's, by which a folder's files are taken as channels.
    A path that is missing, or holds no scan, is returned too, so that it fails alone later.
    """
    if "" in inputs:
        raise InputError("one input is empty text. Give a path, or . for the working directory.")
    found = [
        scan
        for text in inputs
        for scan in _scans_of(text, _real(output), layout, on_event) or [_as_named(Path(text))]
    ]
    found = _without_outputs(found, on_event)
    _check_numbered(found, len(channels), on_event)
    found = [_with_siblings(scan, len(channels)) for scan in found]
    if channel_patterns:
        by_channel = _scans_by_channel(_in_model_order(channel_patterns, channels), _real(output))
        found += _without_outputs(by_channel, on_event)
    if not any(exists(image) and not _is_barren(image) for scan in found for image in scan.images):
        given = ", ".join([*inputs, *channel_patterns.values()]) or "an empty list of inputs"
        raise InputError(
            f"found no scan in {given}. Give a NIfTI, NRRD or MHA file, a DICOM folder, "
            "a folder of scans or a pattern that exists."
        )
    scans = _told_apart(_once_each(found, on_event))
    return _with_outputs(scans, output, [suffix, *companions], on_event)


def find_named_scans(
    text: str, channels: int, layout: Sequence[str]
) -> list[tuple[str, tuple[Path, ...]]]:
    """The name and the files of each scan in a folder or a pattern, but for segtrain's outputs."""
    found = _without_outputs(_scans_of(text, Path(os.devnull), layout, ignore_event), ignore_event)
    scans = _once_each([_with_siblings(scan, channels) for scan in found], ignore_event)
    return [
        ("/".join(scan.parts), scan.images)
        for scan in _told_apart(scans)
        if any(map(exists, scan.images))
    ]


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _is_barren(path: Path) -> bool:
    return split_selector(path)[0].is_dir() and not may_be_image(split_selector(path)[0])


def _as_named(path: Path) -> _Found:
    return _Found((scan_stem(path),), (path,))


def _scans_of(text: str, output: Path, layout: Sequence[str], on_event: OnEvent) -> list[_Found]:
    pattern = Pattern(text, Path())
    path = Path(text) if exists(Path(text)) else pattern.path({})
    if exists(path) and path.is_dir():
        return _as_laid_out(_scans_in_tree(path, output, on_event), path, layout, output, on_event)
    if exists(path) or not (pattern.fields or "*" in text):
        return [_as_named(path)]
    for match in pattern.matches({}, Listings()):
        if _is_barren(match.path):
            find_scans(split_selector(match.path)[0], on_event)  # It names what is left out.
    searched = _fixed_folder(pattern)
    return [
        _Found(_name_of_match(pattern, m), (m.path,), _is_among_outputs(m.path, searched, output))
        for m in _image_matches(pattern, Listings())
    ]


def _scans_in_tree(folder: Path, output: Path, on_event: OnEvent) -> list[_Found]:
    scans = [
        _Found(_parts_below(folder, scan), (scan,), _is_among_outputs(scan, folder, output))
        for scan in find_scans(folder, on_event)
    ]
    # A folder of DICOM files is one scan. If it holds several series, its reader asks which.
    others = [scan for scan in scans if split_selector(scan.images[0])[0] != folder]
    if len(others) < len(scans) and all(
        scan.is_among_outputs or _is_output(scan.images[0]) for scan in others
    ):
        return [_as_named(folder), *others]
    return scans


def _as_laid_out(
    scans: list[_Found], folder: Path, layout: Sequence[str], output: Path, on_event: OnEvent
) -> list[_Found]:
    """The `scans` of a tree, as the cases that the training data's patterns find in it."""
    cases = _cases_in_tree(folder, layout, output) if layout else []
    if not cases:
        return scans
    used = {split_selector(image)[0] for case in cases for image in case.images}
    rest = [scan for scan in scans if split_selector(scan.images[0])[0] not in used]
    rest = [scan for scan in rest if not (scan.is_among_outputs or _is_output(scan.images[0]))]
    if len(layout) == 1:  # Any scan will do, unless it lies beside a patient's image.
        depth = layout[0].count("/")
        homes = {case.images[0].parents[depth - 1] for case in cases}
        rest = [scan for scan in rest if not homes.isdisjoint(scan.images[0].parents)]
        left_out = set(rest)
        cases = [scan for scan in scans if scan not in left_out]
    if rest:
        paths = join_truncated((scan.images[0] for scan in rest), 3)
        found = f"As in training, the scans are {' and '.join(layout)}. Left out: {paths}."
        on_event(Note(f"{found} To predict others, give their files or --channel."))
    return cases


def _cases_in_tree(folder: Path, layout: Sequence[str], output: Path) -> list[_Found]:
    """The folder may also lie above the patterns' root, or be one patient's."""
    listings, cases = Listings(), list[_Found]()
    for root in listings.tree(folder):
        if not _is_among_outputs(root / "scan", folder, output):
            above = root.relative_to(folder).parts
            found = _joined([Pattern(text, root) for text in layout], output, listings)
            cases += [_Found((*above, *own.parts), own.images) for own in found if own.parts]
    if not cases and all("/" in text and FIELD.search(text.split("/")[0]) for text in layout):
        patterns = [Pattern(text.partition("/")[2], folder) for text in layout]
        cases = [own for own in _joined(patterns, output, listings) if own.parts]
        if not patterns[0].fields:
            cases = [_Found((folder.resolve().name,), own.images) for own in cases]
    return cases


def _is_among_outputs(scan: Path, searched: Path, output: Path) -> bool:
    place = _real(scan.parent) / split_selector(scan)[0].name
    return place.is_relative_to(output) and not _real(searched).is_relative_to(output)


def _is_output(path: Path) -> bool:
    tag = read_tag(path)
    return tag is not None and tag.kind in ("mask", "class", "extra", "validate")


def _without_outputs(found: list[_Found], on_event: OnEvent) -> list[_Found]:
    """Earlier predictions are no scans, unless nothing else is given."""
    files = {scan: list(filter(exists, scan.images)) for scan in found}
    own = {s for s in found if files[s] and all(_is_output(file) for file in files[s])}
    if len(own) == len(files):
        own = {scan for scan in own if scan.is_among_outputs}
    if own:
        paths = join_truncated((scan.images[0] for scan in found if scan in own), 3)
        on_event(Note(f"Left out as segtrain's own output: {paths}."))
    found = [scan for scan in found if scan not in own]
    if inside := [scan.images[0] for scan in found if scan.is_among_outputs]:
        message = f"Left out for lying in the output folder: {join_truncated(inside)}."
        on_event(WarningEvent(f"{message} To predict them, choose another with -o."))
    return [scan for scan in found if not scan.is_among_outputs]


def _once_each(found: list[_Found], on_event: OnEvent) -> list[_Found]:
    unique: dict[tuple[Path, ...], _Found] = {}
    links = []
    for scan in found:
        first = unique.setdefault(tuple(map(_real, scan.images)), scan).images[0]
        if os.path.abspath(first) != os.path.abspath(scan.images[0]):  # noqa: PTH100
            links.append(f"{scan.images[0]} is {first}")
    if links:
        on_event(WarningEvent(f"A scan with two paths gets one mask: {join_truncated(links)}."))
    return list(unique.values())


def _parts_below(folder: Path, scan: Path) -> tuple[str, ...]:
    return (*split_selector(scan)[0].relative_to(folder).parts[:-1], scan_stem(scan))


def _fixed_folder(pattern: Pattern) -> Path:
    """The folder before the pattern's first field or star."""
    path = pattern.path({})
    return next(p for p in path.parents if "*" not in str(p) and not FIELD.search(str(p)))


def _image_matches(pattern: Pattern, listings: Listings) -> list[Match]:
    return [match for match in pattern.matches({}, listings) if may_be_image(match.path)]


def _name_of_match(pattern: Pattern, match: Match) -> tuple[str, ...]:
    if pattern.fields:
        return ("_".join(match.fields[key] for key in pattern.fields),)
    return _parts_below(_fixed_folder(pattern), match.path)


def _check_numbered(found: list[_Found], channels: int, on_event: OnEvent) -> None:
    """More files `x_0000`, `x_0001`... than the model has channels are cases, or a mistake."""
    numbers = defaultdict(set)
    for path in (scan.images[0] for scan in found):
        stem, suffix = split_suffix(path.name)
        if suffix and (match := CHANNEL_NUMBER.fullmatch(stem)):
            numbers[path.absolute().parent, match[1]].add(int(match[2]))
    doubtful = defaultdict(list)
    for (folder, case), own in numbers.items():
        if own == set(range(len(own))) and channels < len(own) <= MAX_CHANNEL_FILES:
            doubtful[folder].append(f"{case}_0000 to {case}_{len(own) - 1:04}")
    for folder, runs in doubtful.items():
        seen = (
            f"In {folder}, {join_truncated(runs, 3)} are named as one scan's channels, "
            f"and the model takes only {channels}."
        )
        remedy = "Use a model of those channels, or give one number's files, such as '*_0000.*'."
        if len(runs) > 1 or NNUNET_IMAGES.fullmatch(folder.name):
            raise InputError(f"{seen} {remedy}")
        on_event(WarningEvent(f"{seen} Each is taken as a scan. If that is wrong: {remedy}"))


def _with_siblings(scan: _Found, channels: int) -> _Found:
    """Join nnU-Net's `case_0000`, `case_0001` and so on, unless the numbers count cases."""
    path = scan.images[0]
    stem, suffix = split_suffix(path.name)
    match = CHANNEL_NUMBER.fullmatch(stem)
    channels = max(channels, 1)
    if not match or not suffix or int(match[2]) >= channels:
        return scan
    case = path.with_name(match[1] + suffix)
    *siblings, one_too_many = (channel_file(case, number) for number in range(channels + 1))
    if exists(one_too_many):
        return scan
    parts = (*scan.parts[:-1], scan.parts[-1].removesuffix(f"_{match[2]}"))
    if sum(map(exists, siblings)) < 2:
        return _Found(parts, scan.images) if int(match[2]) == 0 else scan
    return _Found(parts, tuple(siblings))


def _in_model_order(patterns: Mapping[str, str], channels: Sequence[str]) -> list[str]:
    if (order := order_by_name(list(patterns), channels)) is None:
        wanted = " ".join(f"--channel {name}=PATTERN" for name in channels)
        raise InputError(
            f"--channel names {', '.join(patterns)}, but the model's channels are "
            f"{', '.join(channels)}. Give {wanted}."
        )
    return [list(patterns.values())[index] for index in order]


def _scans_by_channel(texts: Sequence[str], output: Path) -> list[_Found]:
    if all(exists(Path(text)) or not ("*" in text or FIELD.search(text)) for text in texts):
        paths = [Path(t) if exists(Path(t)) else Pattern(t, Path()).path({}) for t in texts]
        return [_Found((scan_stem(paths[0]),), tuple(paths))]
    return _joined([Pattern(text, Path()) for text in stars_as_fields(texts)], output, Listings())


def _joined(patterns: Sequence[Pattern], output: Path, listings: Listings) -> list[_Found]:
    cases: dict[tuple[str, ...], Match] = {}
    outputs = []
    # Every channel proposes cases, so that one without its first channel fails and is not lost.
    for pattern in patterns:
        if set(pattern.fields) == set(patterns[0].fields):
            for match in _image_matches(pattern, listings):
                if _is_among_outputs(match.path, _fixed_folder(pattern), output):
                    outputs.append(_Found((), (match.path,), is_among_outputs=True))
                else:
                    cases.setdefault(tuple(match.fields[key] for key in patterns[0].fields), match)
    return outputs + [
        _Found(
            ("_".join(values) or scan_stem(match.path),),
            tuple(_only_match(pattern, match, listings) for pattern in patterns),
        )
        for values, match in sorted(cases.items())
    ]


def _only_match(pattern: Pattern, case: Match, listings: Listings) -> Path:
    paths = [m.path for m in pattern.matches(case.fields, listings) if may_be_image(m.path)]
    if len(paths) > 1:
        raise InputError(
            f"both {paths[0]} and {paths[1]} match one channel of one scan. "
            "Narrow the pattern, or give every channel the same fields."
        )
    return paths[0] if paths else pattern.path(case.fields)


def _told_apart(scans: list[_Found]) -> list[_Found]:
    """Scans with one name take in front of it the folders in which their paths differ."""
    namesakes = defaultdict(list)
    for index, scan in enumerate(scans):
        namesakes[name_key("/".join(scan.parts))].append(index)
    renamed = list(scans)
    for indices in namesakes.values():
        folders = [scans[index].images[0].absolute().parent for index in indices]
        if len(set(folders)) > 1:
            for index, prefix in zip(indices, distinct_names(folders), strict=True):
                *above, stem = scans[index].parts
                renamed[index] = _Found((*above, f"{prefix}_{stem}"), scans[index].images)
    return renamed


def _with_outputs(
    scans: list[_Found], output: Path, endings: Sequence[str], on_event: OnEvent
) -> list[PredictionInput]:
    def files(name: str) -> list[Path]:
        return [output / (name + ending) for ending in endings]

    images = [image for scan in scans for image in scan.images]
    inputs, taken = ReservedPaths(images), ReservedPaths(images)
    usual = ["/".join(map(safe_name, scan.parts)) for scan in scans]
    names = list(usual)
    # Folders are settled first, since a file can give way to a folder but not the reverse.
    for index in sorted(range(len(scans)), key=lambda index: -len(scans[index].parts)):
        wanted = usual[index] if inputs.is_free(files(usual[index])) else f"{usual[index]}_pred"
        names[index] = next(name for name in numbered(wanted) if taken.is_free(files(name)))
        taken.add(files(names[index]))
    rows = list(zip(scans, usual, names, strict=True))
    if renamed := [f"{name} for {scan.images[0]}" for scan, own, name in rows if name != own]:
        message = "An input or another mask has the usual name, so the mask's is"
        on_event(WarningEvent(f"{message} {join_truncated(renamed)}."))
    return [PredictionInput(name, scan.images, files(name)[0]) for scan, _, name in rows]
