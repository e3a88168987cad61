"""Find the scans in the inputs of `segtrain predict`, and choose an output path for each."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from segtrain.config import DataConfig
from segtrain.data.discovery.channel_names import order_by_name
from segtrain.data.discovery.patterns import (
    CHANNEL_NUMBER,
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

_NNUNET_IMAGE_FOLDER = re.compile("imagesT[rs]")
# In a longer series of files `x_0000`, `x_0001`..., the numbers are read as cases, not channels.
MAX_CHANNEL_FILES = 10


@dataclass(frozen=True)
class PredictionInput:
    """A scan to predict, and the path of its mask."""

    name: str  # the mask's path relative to the output folder, without its suffix
    images: tuple[Path, ...]  # in the model's channel order, or one 4D file
    output: Path


@dataclass(frozen=True)
class _Scan:
    name_parts: tuple[str, ...]  # the folders and the stem of its mask's name
    images: tuple[Path, ...]
    in_output_folder: bool = False  # A search of a parent folder found it in the output folder.


class ReservedPaths:
    """A set of files and their parent folders, compared as a case-insensitive file system would."""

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
    """Return each scan once, with an output path that no input or other output has.

    An input that is missing or holds no scan is returned too, so that it later fails on its own
    without stopping the others.

    `channel_patterns` holds each `--channel NAME=PATTERN`. `channels` and `layout` (see
    `layout_of`) are the model's. `companions` are the endings of each scan's outputs other than
    its mask, whose paths must be free too.
    """
    if "" in inputs:
        raise InputError("an input is an empty string. Give a path, or . for the current folder.")
    real_output = _real(output)
    scans = []
    for text in inputs:
        scans += _scans_at(text, real_output, layout, on_event) or [_single_scan(Path(text))]
    scans = _without_outputs(scans, on_event)
    _check_channel_count(scans, len(channels), on_event)
    scans = [_with_numbered_channels(scan, len(channels)) for scan in scans]
    if channel_patterns:
        by_channel = _scans_by_channel(channel_patterns, channels, real_output)
        scans += _without_outputs(by_channel, on_event)
    images = (image for scan in scans for image in scan.images)
    if not any(exists(image) and not _is_folder_without_scan(image) for image in images):
        searched = ", ".join([*inputs, *channel_patterns.values()]) or "an empty list of inputs"
        raise InputError(
            f"found no scan in {searched}. Give a NIfTI, NRRD or MHA file, a DICOM folder, "
            "a folder of scans or a pattern that exists."
        )
    scans = _with_distinct_names(_without_duplicates(scans, on_event))
    return _with_output_paths(scans, output, [suffix, *companions], on_event)


def find_named_scans(
    text: str, channels: int, layout: Sequence[str]
) -> list[tuple[str, tuple[Path, ...]]]:
    """Return the name and files of each scan in a folder or pattern, except segtrain's outputs."""
    scans = _without_outputs(_scans_at(text, Path(os.devnull), layout, ignore_event), ignore_event)
    scans = [_with_numbered_channels(scan, channels) for scan in scans]
    return [
        ("/".join(scan.name_parts), scan.images)
        for scan in _with_distinct_names(_without_duplicates(scans, ignore_event))
        if any(map(exists, scan.images))
    ]


def layout_of(data: DataConfig) -> tuple[str, ...]:
    """Return the image patterns to store in a model, so that `predict` can read similar folders.

    The leading folders are removed, because model files get shared. The result is empty if the
    patterns do not distinguish a case's images from other files.
    """
    texts = list(data.images.values()) if isinstance(data.images, dict) else [data.images or ""]
    texts = stars_as_fields([text.replace("\\", "/") for text in texts])
    field_sets = {frozenset(Pattern(text, Path()).fields) for text in texts}
    if len(field_sets) > 1 or not all(field_sets):
        return ()
    layout = [_from_first_field(text, extra_folders=0) for text in texts]
    if len(set(layout)) < len(layout):  # The channels differ only by their folders.
        layout = [_from_first_field(text, extra_folders=1) for text in texts]
    is_numbered = all(CHANNEL_NUMBER.fullmatch(split_suffix(text)[0]) for text in layout)
    folders, _, name = layout[0].rpartition("/")
    fits_any_file = len(layout) == 1 and (not folders or FIELD.fullmatch(split_suffix(name)[0]))
    leaves_root = any(text.startswith(("/", "../", "~")) for text in layout)
    if is_numbered or fits_any_file or leaves_root or len(set(layout)) < len(layout):
        return ()
    return tuple(layout)


def _from_first_field(pattern: str, extra_folders: int) -> str:
    parts = pattern.split("/")
    start = next(index for index, part in enumerate(parts) if FIELD.search(part))
    return "/".join(parts[max(start - extra_folders, 0) :])


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _is_folder_without_scan(path: Path) -> bool:
    base, _ = split_selector(path)
    return base.is_dir() and not may_be_image(base)


def _single_scan(path: Path) -> _Scan:
    return _Scan((scan_stem(path),), (path,))


def _relative_name(folder: Path, scan: Path) -> tuple[str, ...]:
    return (*split_selector(scan)[0].relative_to(folder).parts[:-1], scan_stem(scan))


def _fixed_folder(pattern: Pattern) -> Path:
    """Return the folder that precedes the pattern's first field or star."""
    parents = pattern.path({}).parents
    return next(path for path in parents if "*" not in str(path) and not FIELD.search(str(path)))


def _scans_at(text: str, output: Path, layout: Sequence[str], on_event: OnEvent) -> list[_Scan]:
    """Return the scans of one input, which is a file, a folder or a pattern."""
    pattern = Pattern(text, Path())
    path = Path(text) if exists(Path(text)) else pattern.path({})
    if exists(path) and path.is_dir():
        scans = _scans_in_folder(path, output, on_event)
        return _apply_layout(scans, path, layout, output, on_event) if layout else scans
    if exists(path) or not (pattern.fields or "*" in text):
        return [_single_scan(path)]
    searched = _fixed_folder(pattern)
    scans = []
    for match in pattern.matches({}, Listings()):
        if _is_folder_without_scan(match.path):
            find_scans(split_selector(match.path)[0], on_event)  # This reports the skipped files.
        if may_be_image(match.path):
            from_fields = ("_".join(match.fields[key] for key in pattern.fields),)
            name = from_fields if pattern.fields else _relative_name(searched, match.path)
            scans.append(_Scan(name, (match.path,), _in_output(match.path, searched, output)))
    return scans


def _scans_in_folder(folder: Path, output: Path, on_event: OnEvent) -> list[_Scan]:
    scans = [
        _Scan(_relative_name(folder, path), (path,), _in_output(path, folder, output))
        for path in find_scans(folder, on_event)
    ]
    # A folder of DICOM files is one scan. If it holds several series, the reader asks for one.
    others = [scan for scan in scans if split_selector(scan.images[0])[0] != folder]
    if len(others) < len(scans) and all(map(_is_output, others)):
        return [_single_scan(folder), *others]
    return scans


def _apply_layout(
    scans: list[_Scan], folder: Path, layout: Sequence[str], output: Path, on_event: OnEvent
) -> list[_Scan]:
    """Regroup a folder's `scans` by the training data's patterns, if those match anything in it."""
    cases = _layout_matches(folder, layout, output)
    if not cases:
        return scans
    used = {split_selector(image)[0] for case in cases for image in case.images}
    unused = [s for s in scans if split_selector(s.images[0])[0] not in used and not _is_output(s)]
    if len(layout) == 1:
        # With one channel any scan can be predicted, so only a case's other files are left out.
        depth = layout[0].count("/")
        case_folders = {case.images[0].parents[depth - 1] for case in cases}
        unused = [scan for scan in unused if not case_folders.isdisjoint(scan.images[0].parents)]
        left_out = set(unused)
        cases = [scan for scan in scans if scan not in left_out]
    if unused:
        paths = join_truncated((scan.images[0] for scan in unused), 3)
        message = f"As in training, the scans are {' and '.join(layout)}. Left out: {paths}."
        on_event(Note(f"{message} To predict others, give their files or --channel."))
    return cases


def _layout_matches(folder: Path, layout: Sequence[str], output: Path) -> list[_Scan]:
    """Match the layout in `folder` and below it. If that fails, treat `folder` as a single case."""
    listings = Listings()

    def match(root: Path, texts: Sequence[str]) -> list[_Scan]:
        scans = _match_channels([Pattern(text, root) for text in texts], output, listings)
        return [scan for scan in scans if not scan.in_output_folder]

    cases = []
    for root in listings.tree(folder):
        if not _in_output(root / "scan", folder, output):
            above = root.relative_to(folder).parts
            cases += [_Scan(above + scan.name_parts, scan.images) for scan in match(root, layout)]
    if not cases and all("/" in text and FIELD.search(text.split("/")[0]) for text in layout):
        inner = [text.partition("/")[2] for text in layout]
        cases = match(folder, inner)
        if not FIELD.search(inner[0]):
            cases = [_Scan((folder.resolve().name,), scan.images) for scan in cases]
    return cases


def _scans_by_channel(
    patterns: Mapping[str, str], channels: Sequence[str], output: Path
) -> list[_Scan]:
    """Return the scans that the `--channel` options describe, in the model's channel order."""
    order = order_by_name(list(patterns), channels)
    if order is None:
        options = " ".join(f"--channel {name}=PATTERN" for name in channels)
        raise InputError(
            f"--channel names {', '.join(patterns)}, but the model's channels are "
            f"{', '.join(channels)}. Give {options}."
        )
    texts = [list(patterns.values())[index] for index in order]
    if all(exists(Path(text)) or not ("*" in text or FIELD.search(text)) for text in texts):
        paths = [Path(t) if exists(Path(t)) else Pattern(t, Path()).path({}) for t in texts]
        return [_Scan((scan_stem(paths[0]),), tuple(paths))]
    numbered_stars = [Pattern(text, Path()) for text in stars_as_fields(texts)]
    return _match_channels(numbered_stars, output, Listings())


def _match_channels(patterns: Sequence[Pattern], output: Path, listings: Listings) -> list[_Scan]:
    """Match one pattern per channel, and join the files whose fields agree into one scan."""
    keys = patterns[0].fields
    cases: dict[tuple[str, ...], Match] = {}
    scans = []
    # Every channel is searched, so that a scan that lacks its first channel is reported.
    for pattern in patterns:
        if set(pattern.fields) == set(keys):
            for match in pattern.image_matches({}, listings):
                if _in_output(match.path, _fixed_folder(pattern), output):
                    scans.append(_Scan((), (match.path,), in_output_folder=True))
                else:
                    cases.setdefault(tuple(match.fields[key] for key in keys), match)
    for values, match in sorted(cases.items()):
        images = tuple(_only_match(pattern, match, listings) for pattern in patterns)
        scans.append(_Scan(("_".join(values) or scan_stem(match.path),), images))
    return scans


def _only_match(pattern: Pattern, case: Match, listings: Listings) -> Path:
    """Return the case's file for one channel, or the path where it should be if it is missing."""
    paths = [match.path for match in pattern.image_matches(case.fields, listings)]
    if len(paths) > 1:
        raise InputError(
            f"both {paths[0]} and {paths[1]} match one channel of one scan. "
            "Narrow the pattern, or give every channel the same fields."
        )
    return paths[0] if paths else pattern.path(case.fields)


def _in_output(scan: Path, searched: Path, output: Path) -> bool:
    """Return whether a scan is in the output folder although the searched folder is not."""
    location = _real(scan.parent) / split_selector(scan)[0].name
    return location.is_relative_to(output) and not _real(searched).is_relative_to(output)


def _has_output_tag(path: Path) -> bool:
    tag = read_tag(path)
    return tag is not None and tag.kind in ("mask", "class", "extra", "validate")


def _is_output(scan: _Scan) -> bool:
    return scan.in_output_folder or _has_output_tag(scan.images[0])


def _without_outputs(scans: list[_Scan], on_event: OnEvent) -> list[_Scan]:
    """Drop files in the output folder, and earlier predictions unless they are the only inputs."""
    files = {scan: list(filter(exists, scan.images)) for scan in scans}
    predicted = {scan for scan in scans if files[scan] and all(map(_has_output_tag, files[scan]))}
    if len(predicted) == len(files):
        predicted = {scan for scan in predicted if scan.in_output_folder}
    if predicted:
        paths = join_truncated((scan.images[0] for scan in scans if scan in predicted), 3)
        on_event(Note(f"Left out as segtrain's own output: {paths}."))
    scans = [scan for scan in scans if scan not in predicted]
    inside = [scan.images[0] for scan in scans if scan.in_output_folder]
    if inside:
        message = (
            f"These scans are in the output folder, and are left out: {join_truncated(inside)}."
        )
        on_event(WarningEvent(f"{message} To predict them, choose another folder with -o."))
    return [scan for scan in scans if not scan.in_output_folder]


def _without_duplicates(scans: list[_Scan], on_event: OnEvent) -> list[_Scan]:
    unique: dict[tuple[Path, ...], _Scan] = {}
    links = []
    for scan in scans:
        first = unique.setdefault(tuple(map(_real, scan.images)), scan).images[0]
        if os.path.abspath(first) != os.path.abspath(scan.images[0]):  # noqa: PTH100
            links.append(f"{scan.images[0]} is {first}")
    if links:
        on_event(WarningEvent(f"A scan with two paths gets one mask: {join_truncated(links)}."))
    return list(unique.values())


def _channel_number(path: Path) -> re.Match[str] | None:
    """Match a scan file named like `case_0000.nii`. The groups are the case and the number."""
    stem, suffix = split_suffix(path.name)
    return CHANNEL_NUMBER.fullmatch(stem) if suffix else None


def _check_channel_count(scans: list[_Scan], channels: int, on_event: OnEvent) -> None:
    """Check for more files `x_0000`, `x_0001`... than the model has channels.

    In a single series the numbers may stand for cases, so that is only a warning. Several series,
    or one in an nnU-Net folder, mean that the model is the wrong one.
    """
    numbers_by_case = defaultdict(set)
    for scan in scans:
        match = _channel_number(scan.images[0])
        if match:
            numbers_by_case[scan.images[0].absolute().parent, match[1]].add(int(match[2]))
    series_by_folder = defaultdict(list)
    for (folder, case), numbers in numbers_by_case.items():
        if numbers == set(range(len(numbers))) and channels < len(numbers) <= MAX_CHANNEL_FILES:
            series_by_folder[folder].append(f"{case}_0000 to {case}_{max(numbers):04}")
    for folder, series in series_by_folder.items():
        message = (
            f"In {folder}, {join_truncated(series, 3)} are named like the channels of one scan, "
            f"but the model takes only {channels}."
        )
        remedy = "Use a model with that many channels, or select one, as with '*_0000.*'."
        if len(series) > 1 or _NNUNET_IMAGE_FOLDER.fullmatch(folder.name):
            raise InputError(f"{message} {remedy}")
        on_event(WarningEvent(f"{message} Each is taken as a scan. If that is wrong: {remedy}"))


def _with_numbered_channels(scan: _Scan, channels: int) -> _Scan:
    """Join nnU-Net's `case_0000`, `case_0001`... into one scan, unless the numbers count cases."""
    path = scan.images[0]
    match = _channel_number(path)
    channels = max(channels, 1)
    if not match or int(match[2]) >= channels:
        return scan
    case = path.with_name(match[1] + split_suffix(path.name)[1])
    *files, one_too_many = (channel_file(case, number) for number in range(channels + 1))
    if exists(one_too_many):
        return scan
    name = (*scan.name_parts[:-1], scan.name_parts[-1].removesuffix(f"_{match[2]}"))
    if sum(map(exists, files)) < 2:
        return _Scan(name, scan.images) if int(match[2]) == 0 else scan
    return _Scan(name, tuple(files))


def _with_distinct_names(scans: list[_Scan]) -> list[_Scan]:
    """If several scans share a name, prefix each with the folders that distinguish its path."""
    indices_by_name = defaultdict(list)
    for index, scan in enumerate(scans):
        indices_by_name[name_key("/".join(scan.name_parts))].append(index)
    renamed = list(scans)
    for indices in indices_by_name.values():
        folders = [scans[index].images[0].absolute().parent for index in indices]
        if len(set(folders)) > 1:
            for index, prefix in zip(indices, distinct_names(folders), strict=True):
                *above, stem = scans[index].name_parts
                renamed[index] = _Scan((*above, f"{prefix}_{stem}"), scans[index].images)
    return renamed


def _with_output_paths(
    scans: list[_Scan], output: Path, endings: Sequence[str], on_event: OnEvent
) -> list[PredictionInput]:
    """Name the outputs, adding `_pred` if an input has the name, and a number if that is taken."""

    def files(name: str) -> list[Path]:
        return [output / (name + ending) for ending in endings]

    images = [image for scan in scans for image in scan.images]
    inputs, taken = ReservedPaths(images), ReservedPaths(images)
    defaults = ["/".join(map(safe_name, scan.name_parts)) for scan in scans]
    names = list(defaults)
    # The deepest names go first: if a file and a folder collide, only the file can be renamed.
    for index in sorted(range(len(scans)), key=lambda index: -len(scans[index].name_parts)):
        wanted = defaults[index]
        if not inputs.is_free(files(wanted)):
            wanted += "_pred"
        names[index] = next(name for name in numbered(wanted) if taken.is_free(files(name)))
        taken.add(files(names[index]))
    rows = list(zip(scans, defaults, names, strict=True))
    renamed = [f"{name} for {scan.images[0]}" for scan, default, name in rows if name != default]
    if renamed:
        message = "The default name is taken by an input or another mask, so the mask is named"
        on_event(WarningEvent(f"{message} {join_truncated(renamed)}."))
    return [PredictionInput(name, scan.images, files(name)[0]) for scan, _, name in rows]
