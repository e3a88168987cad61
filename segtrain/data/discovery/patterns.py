"""Folder listings that are read once, and what the entries in them are.

Path patterns such as `{patient}/ct_*.nii.gz`, filled from known fields and matched on disk.
"""

import itertools
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path

from segtrain.errors import InputError
from segtrain.io import find_scans, is_junk, is_mask, is_scan, scan_files, split_selector
from segtrain.io.names import SLICER_SUFFIXES, VOLUME_SUFFIXES

# Below this many entries, trying every name is cheaper than an index.
SMALL_FOLDER = 64
_SUFFIXES = (*VOLUME_SUFFIXES, ".dcm", ".dicom", ".ima")

Fields = Mapping[str, str]
FIELD = re.compile(r"\{([^{}/]+)\}")

# A filled pattern marks what is still open with characters that no name holds, so that a brace
# or a star in a field's value stays text.
_STAR, _OPEN, _CLOSE = "\x01", "\x02", "\x03"
_WILD = re.compile(f"({_STAR}+|{_OPEN}[^{_CLOSE}]*{_CLOSE})")


class Listings:
    """Keeps matching linear in the number of cases when they all lie in one folder."""

    def __init__(self) -> None:
        self._names: dict[Path, list[str]] = {}
        self._trees: dict[Path, list[Path]] = {}
        self._by_fragment: dict[tuple[Path, int], dict[str, list[str]]] = {}

    def names(self, folder: Path) -> list[str]:
        """The sorted entries of a folder, without junk; none for what is not a folder."""
        if folder not in self._names:
            self._names[folder] = _read_names(folder)
        return self._names[folder]

    def tree(self, folder: Path) -> list[Path]:
        """A folder and all those below it, in order. Links are not followed."""
        if folder not in self._trees:
            paths = (folder / name for name in self.names(folder))
            inner = [path for path in paths if path.is_dir() and not path.is_symlink()]
            self._trees[folder] = [folder, *(below for path in inner for below in self.tree(path))]
        return self._trees[folder]

    def containing(self, folder: Path, fragments: Sequence[str]) -> list[str]:
        """A short list of entries, among them all whose names hold every fragment."""
        names = self.names(folder)
        if len(names) < SMALL_FOLDER:
            return names
        texts = [composed(fragment) for fragment in fragments if fragment]
        holders = (self._index(folder, len(text)).get(text, []) for text in texts)
        return min(holders, key=len, default=names)

    def _index(self, folder: Path, length: int) -> dict[str, list[str]]:
        if (folder, length) not in self._by_fragment:
            index = self._by_fragment[folder, length] = defaultdict(list)
            for name in self.names(folder):
                text = composed(name)
                for fragment in {text[at : at + length] for at in range(len(text) - length + 1)}:
                    index[fragment].append(name)
        return self._by_fragment[folder, length]


def _read_names(folder: Path) -> list[str]:
    try:
        return sorted(entry.name for entry in folder.iterdir() if not is_junk(entry.name))
    except PermissionError as error:
        if folder.name in ("lost+found", "System Volume Information"):
            return []
        raise InputError(f"cannot list {folder}: {error.strerror}. Check its owner.") from error
    except (OSError, ValueError):
        return []


def composed(text: str) -> str:
    """macOS stores an accent apart from its letter, and a keyboard types them as one."""
    return unicodedata.normalize("NFC", text)


def valid_text(name: str) -> str:
    r"""A name that can be stored: a byte of a file's name that is not UTF-8 is spelt as `\xfc`."""
    return re.sub("[\udc80-\udcff]", lambda byte: f"\\x{ord(byte[0]) & 0xFF:02x}", name)


def split_suffix(name: str) -> tuple[str, str]:
    """A file name as its stem and the suffix of a scan format, if it has one."""
    lower = name.lower()
    cut = len(name) - next((len(suffix) for suffix in _SUFFIXES if lower.endswith(suffix)), 0)
    return name[:cut], name[cut:]


def channel_file(path: Path, number: int) -> Path:
    """nnU-Net's name for one channel of the case `path`."""
    stem, suffix = split_suffix(path.name)
    return path.with_name(f"{stem}_{number:04d}{suffix}")


def exists(path: Path) -> bool:
    """Whether a path, without its selector, is there. It never raises, as `Path.exists` can."""
    return os.path.exists(split_selector(path)[0])  # noqa: PTH110


def may_be_image(path: Path) -> bool:
    """False only of what is surely no image: a damaged one is for its reader to refuse."""
    base, selector = split_selector(path)
    try:
        if is_scan(path) or _is_lone_img(path):
            return True
        if not base.is_dir() or (selector and is_scan(base)):
            return False
        return any(split_selector(scan)[0].is_dir() for scan in find_scans(base))
    except (InputError, OSError):
        return True


def may_be_mask(path: Path) -> bool:
    """False only of what is surely no mask."""
    base, _ = split_selector(path)
    try:
        if is_mask(path) or _is_lone_img(path):
            return True
        return base.is_dir() and not is_scan(base) and bool(scan_files(base))
    except (InputError, OSError):
        return True


def _is_lone_img(path: Path) -> bool:
    """An Analyze pair is known by its .hdr, so only a .img without one is worth a refusal."""
    return path.suffix.lower() == ".img" and not any(
        exists(path.with_suffix(suffix)) for suffix in (".hdr", ".HDR", ".mhd", ".nhdr")
    )


def distinct_names(paths: Sequence[Path]) -> list[str]:
    """A name for each path: its stem, or if stems repeat, the parts in which the paths differ."""
    parts = [(*path.parent.parts, split_suffix(path.name)[0]) for path in paths]
    different = set(parts)
    if len({own[-1] for own in different}) == len(different):
        return [own[-1] for own in parts]
    first = shared_length(parts)
    parts = [own[min(first, len(own) - 1) :] for own in parts]
    last = shared_length([own[::-1] for own in parts])
    return ["_".join(own[: max(len(own) - last, 1)]) for own in parts]


def distinct_parts(paths: Mapping[str, Path]) -> dict[str, list[str]]:
    """Each path's folders and stem, without those that all the paths have."""
    parts = {key: [*p.parent.parts, split_suffix(p.name)[0]] for key, p in paths.items()}
    shared = shared_length(list(parts.values()))
    parts = {key: own[shared:] for key, own in parts.items()}
    counts = Counter(part for own in parts.values() for part in set(own))
    return {key: [part for part in own if counts[part] < len(parts)] for key, own in parts.items()}


def numbered_if_repeated(names: Sequence[str]) -> list[str]:
    counts = Counter(names)
    return [f"{name}_{at}" if counts[name] > 1 else name for at, name in enumerate(names)]


def shared_length(rows: Sequence[Sequence[str]]) -> int:
    """How many items all the rows start with."""
    return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))))


def field_key(name: str) -> str:
    """What `Patient ID`, `PatientID` and `patient_id` have in common."""
    return re.sub(r"[\W_]", "", composed(name).casefold())


@dataclass(frozen=True)
class Match:
    path: Path  # with its `#SELECTOR`, if the pattern has one
    fields: Fields  # those given and those found, by `field_key`


@dataclass(frozen=True)
class Pattern:
    """A path below `root` that may hold `{field}`, `*`, `**` and a final `#SELECTOR`."""

    text: str
    root: Path

    @cached_property
    def fields(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(field_key, FIELD.findall(self.text))))

    @cached_property
    def strictness(self) -> int:
        """How much of a file's name the pattern fixes, given the folders that lead to it."""
        folders, _, name = self.text.rpartition("/")
        name = FIELD.sub(lambda field: "x" if field[0] in folders else "", split_suffix(name)[0])
        return len(name.replace("*", ""))

    def path(self, fields: Fields) -> Path:
        """Where the file would be. What is still open stays as it was written."""
        text = FIELD.sub(lambda field: fields.get(field_key(field[1]), field[0]), self.text)
        return self.root / _expanded(text)

    def matches(self, fields: Fields, listings: Listings) -> list[Match]:
        """The files and folders that fit, in order."""

        def fill(part: re.Match[str]) -> str:
            key = field_key(part[1] or "")
            return _STAR if part[0] == "*" else fields.get(key, _OPEN + key + _CLOSE)

        filled = Path(_expanded(re.sub(rf"{FIELD.pattern}|\*", fill, self.text)))
        parts = filled.parts[1:] if filled.anchor else filled.parts
        return list(_walk(self.root / filled.anchor, parts, fields, listings))


def stars_as_fields(texts: Sequence[str]) -> list[str]:
    """Patterns with no field are paired by their stars, in order: `ct/*.nii` and `seg/*.nii`."""
    if any(set(FIELD.findall(text)) - {"class"} for text in texts):
        return list(texts)
    return [_number_stars(text) for text in texts]


def fields_in_name(pattern: str, name: str) -> str | None:
    """The stretch of `name` from the first field of `pattern` to the last, if it fits."""
    marked = FIELD.sub(lambda field: _OPEN + field_key(field[1]) + _CLOSE, pattern)
    if not (found := _regex(marked.replace("*", _STAR)).fullmatch(name)):
        return None
    return name[found.start(1) : found.end(len(found.groups()))]


def _number_stars(text: str) -> str:
    numbers = itertools.count(1)
    return re.sub(r"(?<!\*)\*(?!\*)", lambda _: f"{{star{next(numbers)}}}", text)


def _expanded(text: str) -> str:
    return os.path.expanduser(text.replace("\\", "/"))  # noqa: PTH111 (Path's own can raise)


def _walk(
    folder: Path, parts: Sequence[str], fields: Fields, listings: Listings
) -> Iterator[Match]:
    if not parts:
        yield Match(folder, fields)
        return
    part = _WILD.sub(lambda wild: fields.get(wild[0][1:-1] or _STAR, wild[0]), parts[0])
    if len(parts) == 1:
        yield from _last_part(folder, part, fields, listings)
    elif part == _STAR * 2:
        for below in listings.tree(folder):
            yield from _walk(below, parts[1:], fields, listings)
    elif not _WILD.search(part) and os.path.lexists(folder / part):
        yield from _walk(folder / part, parts[1:], fields, listings)
    else:
        regex = _regex(part)
        for name in listings.containing(folder, _WILD.split(part)[::2]):
            if found := regex.fullmatch(composed(name)):
                yield from _walk(folder / name, parts[1:], _with(fields, found), listings)


def _last_part(folder: Path, part: str, fields: Fields, listings: Listings) -> list[Match]:
    matches = list(_entries(folder, part, fields, listings))
    for suffix in () if split_suffix(part)[1] else SLICER_SUFFIXES:
        matches = matches or list(_entries(folder, part + suffix, fields, listings))
    if matches or "#" not in part:
        return matches
    name, _, selector = part.rpartition("#")
    if _WILD.search(selector):
        return []
    return [
        Match(Path(f"{match.path}#{selector}"), match.fields)
        for match in _entries(folder, name, fields, listings)
    ]


def _entries(folder: Path, part: str, fields: Fields, listings: Listings) -> Iterator[Match]:
    """A pattern's suffix matches in any case; without one it matches that of every format."""
    if not _WILD.search(part) and os.path.lexists(folder / part):
        yield Match(folder / part, fields)
        return
    stem, suffix = split_suffix(part)
    regex = _regex(stem)
    for name in listings.containing(folder, _WILD.split(stem)[::2]):
        own_stem, own_suffix = split_suffix(composed(name))
        if suffix:
            found = regex.fullmatch(own_stem) if own_suffix.lower() == suffix.lower() else None
        else:
            found = regex.fullmatch(own_stem) or regex.fullmatch(composed(name))
        if found:
            yield Match(folder / name, _with(fields, found))


def _regex(part: str) -> re.Pattern[str]:
    pieces: list[str] = []
    for piece in _WILD.split(composed(part)):
        if piece.startswith(_OPEN):
            # Group names must be identifiers, which a field's name need not be.
            group = "f" + piece[1:-1].encode().hex()
            first = f"(?P<{group}>.+)"
            pieces.append(f"(?P={group})" if first in pieces else first)
        else:
            pieces.append(".*" if piece.startswith(_STAR) else re.escape(piece))
    return re.compile("".join(pieces))


def _with(fields: Fields, found: re.Match[str]) -> Fields:
    new = {bytes.fromhex(group[1:]).decode(): value for group, value in found.groupdict().items()}
    return {**fields, **new}
