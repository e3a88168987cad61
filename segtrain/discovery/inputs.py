"""What `predict` is pointed at: which scans there are, and where each one's mask goes."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from segtrain.discovery.layouts import CHANNEL_NUMBER
from segtrain.discovery.listing import (
    Listings,
    channel_file,
    distinct_names,
    exists,
    may_be_image,
    split_suffix,
)
from segtrain.discovery.patterns import FIELD, Match, Pattern, stars_as_fields
from segtrain.errors import InputError
from segtrain.events import OnEvent, ignore_event
from segtrain.files import safe_name
from segtrain.io import find_scans, scan_stem, split_selector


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


def find_inputs(
    inputs: Sequence[str],
    channel_patterns: Mapping[str, str],
    channels: Sequence[str],
    output: Path,
    suffix: str,
    companions: Sequence[str] = (),
    on_event: OnEvent = ignore_event,
) -> list[PredictionInput]:
    """Each scan once, with an output path of its own that is no input's.

    `companions` are the suffixes of further files that each scan gets, and are kept free too.
    A path that is missing, or holds no scan, is returned too, so that it fails alone later.
    """
    if "" in inputs:
        raise InputError("one input is empty text. Give a path, or . for the working directory.")
    found = [
        _with_siblings(scan, len(channels))
        for text in inputs
        for scan in _scans_of(text, _real(output), on_event) or [_as_named(Path(text))]
    ]
    if channel_patterns:
        found += _scans_by_channel(_in_model_order(channel_patterns, channels), _real(output))
    if not any(exists(image) and not _is_barren(image) for scan in found for image in scan.images):
        given = ", ".join([*inputs, *channel_patterns.values()]) or "an empty list of inputs"
        raise InputError(
            f"found no scan in {given}. Give a NIfTI, NRRD or MHA file, a DICOM folder, "
            "a folder of scans or a pattern that exists."
        )
    unique: dict[tuple[Path, ...], _Found] = {}
    for scan in found:
        unique.setdefault(tuple(map(_real, scan.images)), scan)
    return list(_with_outputs(_told_apart(list(unique.values())), output, [suffix, *companions]))


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _is_barren(path: Path) -> bool:
    return split_selector(path)[0].is_dir() and not may_be_image(split_selector(path)[0])


def _as_named(path: Path) -> _Found:
    return _Found((scan_stem(path),), (path,))


def _scans_of(text: str, output: Path, on_event: OnEvent) -> list[_Found]:
    pattern = Pattern(text, Path())
    path = Path(text) if exists(Path(text)) else pattern.path({})
    if exists(path):
        return _scans_in_tree(path, output, on_event) if path.is_dir() else [_as_named(path)]
    if not pattern.fields and "*" not in text:
        return [_as_named(path)]
    for match in pattern.matches({}, Listings()):
        if _is_barren(match.path):
            find_scans(split_selector(match.path)[0], on_event)  # It names what is left out.
    matches = _image_matches(pattern, output, Listings())
    return [_Found(_name_of_match(pattern, match), (match.path,)) for match in matches]


def _scans_in_tree(folder: Path, output: Path, on_event: OnEvent) -> list[_Found]:
    scans = [s for s in find_scans(folder, on_event) if not _is_earlier_output(s, folder, output)]
    # A folder of DICOM files is one scan. If it holds several series, its reader asks which.
    if scans and all(split_selector(scan)[0] == folder for scan in scans):
        return [_as_named(folder)]
    return [_Found(_parts_below(folder, scan), (scan,)) for scan in scans]


def _is_earlier_output(scan: Path, searched: Path, output: Path) -> bool:
    place = _real(scan.parent) / split_selector(scan)[0].name
    return place.is_relative_to(output) and not _real(searched).is_relative_to(output)


def _parts_below(folder: Path, scan: Path) -> tuple[str, ...]:
    return (*split_selector(scan)[0].relative_to(folder).parts[:-1], scan_stem(scan))


def _fixed_folder(pattern: Pattern) -> Path:
    """The folder before the pattern's first field or star."""
    path = pattern.path({})
    return next(p for p in path.parents if "*" not in str(p) and not FIELD.search(str(p)))


def _image_matches(pattern: Pattern, output: Path, listings: Listings) -> list[Match]:
    searched = _fixed_folder(pattern)
    return [
        match
        for match in pattern.matches({}, listings)
        if not _is_earlier_output(match.path, searched, output) and may_be_image(match.path)
    ]


def _name_of_match(pattern: Pattern, match: Match) -> tuple[str, ...]:
    if pattern.fields:
        return ("_".join(match.fields[key] for key in pattern.fields),)
    return _parts_below(_fixed_folder(pattern), match.path)


def _with_siblings(scan: _Found, channels: int) -> _Found:
    """Join nnU-Net's `case_0000`, `case_0001` and so on, unless the numbers count cases."""
    path = scan.images[0]
    stem, suffix = split_suffix(path.name)
    numbered = CHANNEL_NUMBER.fullmatch(stem)
    channels = max(channels, 1)
    if not numbered or not suffix or int(numbered[2]) >= channels:
        return scan
    case = path.with_name(numbered[1] + suffix)
    *siblings, one_too_many = (channel_file(case, number) for number in range(channels + 1))
    if exists(one_too_many):
        return scan
    parts = (*scan.parts[:-1], scan.parts[-1].removesuffix(f"_{numbered[2]}"))
    if sum(map(exists, siblings)) < 2:
        return _Found(parts, scan.images) if int(numbered[2]) == 0 else scan
    return _Found(parts, tuple(siblings))


def _in_model_order(patterns: Mapping[str, str], channels: Sequence[str]) -> list[str]:
    by_name = {name.casefold(): text for name, text in patterns.items()}
    if len(by_name) != len(patterns) or set(by_name) != {name.casefold() for name in channels}:
        wanted = " ".join(f"--channel {name}=PATTERN" for name in channels)
        raise InputError(
            f"--channel names {', '.join(patterns)}, but the model's channels are "
            f"{', '.join(channels)}. Give {wanted}."
        )
    return [patterns.get(name) or by_name[name.casefold()] for name in channels]


def _scans_by_channel(texts: Sequence[str], output: Path) -> list[_Found]:
    if all(exists(Path(text)) or not ("*" in text or FIELD.search(text)) for text in texts):
        paths = [Path(t) if exists(Path(t)) else Pattern(t, Path()).path({}) for t in texts]
        return [_Found((scan_stem(paths[0]),), tuple(paths))]
    patterns, listings = [Pattern(text, Path()) for text in stars_as_fields(texts)], Listings()
    cases: dict[tuple[str, ...], Match] = {}
    # Every channel proposes cases, so that one without its first channel fails and is not lost.
    for pattern in patterns:
        if set(pattern.fields) == set(patterns[0].fields):
            for match in _image_matches(pattern, output, listings):
                cases.setdefault(tuple(match.fields[key] for key in patterns[0].fields), match)
    return [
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
        namesakes["/".join(scan.parts).casefold()].append(index)
    renamed = list(scans)
    for indices in namesakes.values():
        folders = [scans[index].images[0].absolute().parent for index in indices]
        if len(set(folders)) > 1:
            for index, prefix in zip(indices, distinct_names(folders), strict=True):
                *above, stem = scans[index].parts
                renamed[index] = _Found((*above, f"{prefix}_{stem}"), scans[index].images)
    return renamed


def _with_outputs(
    scans: list[_Found], output: Path, suffixes: Sequence[str]
) -> Iterator[PredictionInput]:
    def key(path: Path) -> str:
        return str(_real(path)).casefold()

    def keys(name: str) -> set[str]:
        return {key(output / (name + suffix)) for suffix in suffixes}

    inputs = {key(image) for scan in scans for image in scan.images}
    taken = set(inputs)
    for scan in scans:
        wanted = "/".join(map(safe_name, scan.parts))
        if keys(wanted) & inputs:
            wanted += "_pred"
        name, copy = wanted, 1
        while keys(name) & taken:
            copy += 1
            name = f"{wanted}_{copy}"
        taken |= keys(name)
        yield PredictionInput(name, scan.images, output / (name + suffixes[0]))
