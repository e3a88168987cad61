"""Match path patterns such as `{patient}/ct_*.nii.gz` on disk, and name the paths found."""

import itertools
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from segtrain.errors import InputError
from segtrain.io import find_scans, is_junk, is_mask, is_scan, scan_files, split_selector
from segtrain.io.names import SLICER_SUFFIXES, VOLUME_SUFFIXES

Fields = Mapping[str, str]  # values of pattern fields and table cells, by `field_key`
FIELD = re.compile(r"\{([^{}/]+)\}")
CHANNEL_NUMBER = re.compile(r"(.+)_(\d{4})")  # nnU-Net's `case_0000`
# Below this many entries, trying every name is cheaper than building an index.
SMALL_FOLDER = 64
_SUFFIXES = (*VOLUME_SUFFIXES, ".dcm", ".dicom", ".ima")

# During matching, stars and unfilled fields are written with control characters, which no file
# name contains. A brace or a star in a field's value is then literal text.
_STAR, _OPEN, _CLOSE = "\x01", "\x02", "\x03"
_WILDCARD = re.compile(f"({_STAR}+|{_OPEN}[^{_CLOSE}]*{_CLOSE})")


@dataclass(frozen=True)
class Match:
    path: Path  # with its `#SELECTOR`, if the pattern has one
    fields: Fields  # both the known fields and the newly matched ones


@dataclass(frozen=True)
class Pattern:
    """A path relative to `root` that may contain `{field}`, `*`, `**` and a final `#SELECTOR`."""

    text: str
    root: Path

    @cached_property
    def fields(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(field_key, FIELD.findall(self.text))))

    @cached_property
    def specificity(self) -> int:
        """The number of fixed characters in the stem. A field set by a folder counts as one."""
        folders, _, name = self.text.rpartition("/")
        name = FIELD.sub(lambda field: "x" if field[0] in folders else "", split_suffix(name)[0])
        return len(name.replace("*", ""))

    def path(self, fields: Fields) -> Path:
        """Return the path with `fields` filled in. Stars and other fields are left as written."""
        text = FIELD.sub(lambda field: fields.get(field_key(field[1]), field[0]), self.text)
        return self.root / _expanded(text)

    def matches(self, fields: Fields, listings: "Listings") -> list[Match]:
        """Return the files and folders that match, in name order, given the known `fields`."""

        def fill(part: re.Match[str]) -> str:
            key = field_key(part[1] or "")
            return _STAR if part[0] == "*" else fields.get(key, _OPEN + key + _CLOSE)

        filled = Path(_expanded(re.sub(rf"{FIELD.pattern}|\*", fill, self.text)))
        parts = filled.parts[1:] if filled.anchor else filled.parts
        return list(_walk(self.root / filled.anchor, parts, fields, listings))

    def image_matches(self, fields: Fields, listings: "Listings") -> list[Match]:
        return [match for match in self.matches(fields, listings) if may_be_image(match.path)]


class Listings:
    """A cache of folder listings, indexed so that matching all the cases takes linear time."""

    def __init__(self) -> None:
        self._names: dict[Path, list[str]] = {}
        self._trees: dict[Path, list[Path]] = {}
        self._by_fragment: dict[tuple[Path, int], dict[str, list[str]]] = {}

    def names(self, folder: Path) -> list[str]:
        """Return a folder's sorted entries without hidden and system files, or [] for a file."""
        if folder not in self._names:
            self._names[folder] = _read_names(folder)
        return self._names[folder]

    def tree(self, folder: Path) -> list[Path]:
        """Return a folder and all the folders below it, depth first. Links are not followed."""
        if folder not in self._trees:
            paths = (folder / name for name in self.names(folder))
            inner = [path for path in paths if path.is_dir() and not path.is_symlink()]
            self._trees[folder] = [folder, *(below for path in inner for below in self.tree(path))]
        return self._trees[folder]

    def containing(self, folder: Path, fragments: Sequence[str]) -> list[str]:
        """Return every entry whose name contains all the `fragments`, and possibly others."""
        names = self.names(folder)
        if len(names) < SMALL_FOLDER:
            return names
        texts = [composed(fragment) for fragment in fragments if fragment]
        hits = (self._index(folder, len(text)).get(text, []) for text in texts)
        return min(hits, key=len, default=names)

    def _index(self, folder: Path, length: int) -> dict[str, list[str]]:
        """Map each substring of this length to the entries whose names contain it."""
        if (folder, length) not in self._by_fragment:
            index = self._by_fragment[folder, length] = defaultdict(list)
            for name in self.names(folder):
                text = composed(name)
                for fragment in {text[at : at + length] for at in range(len(text) - length + 1)}:
                    index[fragment].append(name)
        return self._by_fragment[folder, length]


def field_key(name: str) -> str:
    """Normalise a field or column name, so that `Patient ID` and `patient_id` compare equal."""
    return re.sub(r"[\W_]", "", composed(name).casefold())


def stars_as_fields(texts: Sequence[str]) -> list[str]:
    """If no pattern has a field, number their stars, so that `ct/*.nii` pairs with `seg/*.nii`."""

    def number_stars(text: str) -> str:
        numbers = itertools.count(1)
        return re.sub(r"(?<!\*)\*(?!\*)", lambda _: f"{{star{next(numbers)}}}", text)

    if any(set(FIELD.findall(text)) - {"class"} for text in texts):
        return list(texts)
    return [number_stars(text) for text in texts]


def fields_in_name(pattern: str, name: str) -> str | None:
    """Return the part of `name` from the pattern's first field to its last, if it matches."""
    marked = FIELD.sub(lambda field: _OPEN + field_key(field[1]) + _CLOSE, pattern)
    match = _regex(marked.replace("*", _STAR)).fullmatch(name)
    return name[match.start(1) : match.end(len(match.groups()))] if match else None


def _expanded(text: str) -> str:
    return os.path.expanduser(text.replace("\\", "/"))  # noqa: PTH111 (Path.expanduser can raise)


def _read_names(folder: Path) -> list[str]:
    try:
        return sorted(entry.name for entry in folder.iterdir() if not is_junk(entry.name))
    except PermissionError as error:
        if folder.name in ("lost+found", "System Volume Information"):
            return []
        raise InputError(f"cannot list {folder}: {error.strerror}. Check its owner.") from error
    except (OSError, ValueError):
        return []


def _walk(
    folder: Path, parts: Sequence[str], fields: Fields, listings: Listings
) -> Iterator[Match]:
    """Match the remaining path components of a pattern below `folder`."""
    if not parts:
        yield Match(folder, fields)
        return
    # A field that an earlier component has matched is now fixed.
    part = _WILDCARD.sub(lambda wild: fields.get(wild[0][1:-1] or _STAR, wild[0]), parts[0])
    if len(parts) == 1:
        yield from _match_last_part(folder, part, fields, listings)
    elif part == _STAR * 2:
        for below in listings.tree(folder):
            yield from _walk(below, parts[1:], fields, listings)
    elif not _WILDCARD.search(part) and os.path.lexists(folder / part):
        yield from _walk(folder / part, parts[1:], fields, listings)
    else:
        regex = _regex(part)
        for name in listings.containing(folder, _WILDCARD.split(part)[::2]):
            match = regex.fullmatch(composed(name))
            if match:
                yield from _walk(folder / name, parts[1:], _add_fields(fields, match), listings)


def _match_last_part(folder: Path, part: str, fields: Fields, listings: Listings) -> list[Match]:
    """Match a file name as written, else with a 3D Slicer suffix, else as `NAME#SELECTOR`."""
    extra_suffixes = () if split_suffix(part)[1] else SLICER_SUFFIXES
    for suffix in ("", *extra_suffixes):
        matches = list(_match_entries(folder, part + suffix, fields, listings))
        if matches:
            return matches
    name, separator, selector = part.rpartition("#")
    if not separator or _WILDCARD.search(selector):
        return []
    return [
        Match(Path(f"{match.path}#{selector}"), match.fields)
        for match in _match_entries(folder, name, fields, listings)
    ]


def _match_entries(folder: Path, part: str, fields: Fields, listings: Listings) -> Iterator[Match]:
    """Match a folder's entries. A suffix ignores case, and no suffix matches every scan format."""
    if not _WILDCARD.search(part) and os.path.lexists(folder / part):
        yield Match(folder / part, fields)
        return
    stem, suffix = split_suffix(part)
    regex = _regex(stem)
    for name in listings.containing(folder, _WILDCARD.split(stem)[::2]):
        entry_stem, entry_suffix = split_suffix(composed(name))
        if suffix:
            match = regex.fullmatch(entry_stem) if entry_suffix.lower() == suffix.lower() else None
        else:
            match = regex.fullmatch(entry_stem) or regex.fullmatch(composed(name))
        if match:
            yield Match(folder / name, _add_fields(fields, match))


def _regex(part: str) -> re.Pattern[str]:
    terms: list[str] = []
    for token in _WILDCARD.split(composed(part)):
        if token.startswith(_OPEN):
            # A group name must be an identifier, so the field's name is encoded in hex.
            group = "f" + token[1:-1].encode().hex()
            capture = f"(?P<{group}>.+)"
            terms.append(f"(?P={group})" if capture in terms else capture)
        else:
            terms.append(".*" if token.startswith(_STAR) else re.escape(token))
    return re.compile("".join(terms))


def _add_fields(fields: Fields, match: re.Match[str]) -> Fields:
    new = {bytes.fromhex(group[1:]).decode(): value for group, value in match.groupdict().items()}
    return {**fields, **new}


def exists(path: Path) -> bool:
    """Return whether a path exists, ignoring its selector. Unlike `Path.exists`, never raises."""
    return os.path.exists(split_selector(path)[0])  # noqa: PTH110


def may_be_image(path: Path) -> bool:
    """Return False only for what is clearly not an image, so the reader can report damaged ones."""
    base, selector = split_selector(path)
    try:
        if is_scan(path) or _is_img_without_header(path):
            return True
        if not base.is_dir() or (selector and is_scan(base)):
            return False
        return any(split_selector(scan)[0].is_dir() for scan in find_scans(base))
    except (InputError, OSError):
        return True


def may_be_mask(path: Path) -> bool:
    """Return False only for what is clearly not a mask."""
    base, _ = split_selector(path)
    try:
        if is_mask(path) or _is_img_without_header(path):
            return True
        return base.is_dir() and not is_scan(base) and bool(scan_files(base))
    except (InputError, OSError):
        return True


def _is_img_without_header(path: Path) -> bool:
    """An Analyze pair is listed by its header. A .img with none is listed so as to be reported."""
    return path.suffix.lower() == ".img" and not any(
        exists(path.with_suffix(suffix)) for suffix in (".hdr", ".HDR", ".mhd", ".nhdr")
    )


def composed(text: str) -> str:
    """Normalise to NFC. macOS stores a letter and its accent apart; keyboards type them as one."""
    return unicodedata.normalize("NFC", text)


def valid_text(name: str) -> str:
    r"""Escape the bytes of a file name that are not UTF-8, as in `\xfc`, so it can be stored."""
    return re.sub("[\udc80-\udcff]", lambda byte: f"\\x{ord(byte[0]) & 0xFF:02x}", name)


def split_suffix(name: str) -> tuple[str, str]:
    """Split a file name into its stem and the suffix of a scan format, which may be empty."""
    lower = name.lower()
    end = len(name) - next((len(suffix) for suffix in _SUFFIXES if lower.endswith(suffix)), 0)
    return name[:end], name[end:]


def channel_file(path: Path, number: int) -> Path:
    """Return nnU-Net's file for one channel of a case: `case.nii` gives `case_0000.nii`."""
    stem, suffix = split_suffix(path.name)
    return path.with_name(f"{stem}_{number:04d}{suffix}")


def distinct_names(paths: Sequence[Path]) -> list[str]:
    """Name each path by its stem or, if stems repeat, by the components in which paths differ."""
    rows = [(*path.parent.parts, split_suffix(path.name)[0]) for path in paths]
    unique = set(rows)
    if len({row[-1] for row in unique}) == len(unique):
        return [row[-1] for row in rows]
    leading = common_prefix_length(rows)
    rows = [row[min(leading, len(row) - 1) :] for row in rows]
    trailing = common_prefix_length([row[::-1] for row in rows])
    return ["_".join(row[: max(len(row) - trailing, 1)]) for row in rows]


def distinct_parts(paths: Mapping[str, Path]) -> dict[str, list[str]]:
    """Return each path's folders and stem, without the components that all the paths contain."""
    rows = {key: [*path.parent.parts, split_suffix(path.name)[0]] for key, path in paths.items()}
    leading = common_prefix_length(list(rows.values()))
    rows = {key: row[leading:] for key, row in rows.items()}
    counts = Counter(part for row in rows.values() for part in set(row))
    return {key: [part for part in row if counts[part] < len(rows)] for key, row in rows.items()}


def numbered_if_repeated(names: Sequence[str]) -> list[str]:
    """Append its index to each name that occurs more than once."""
    counts = Counter(names)
    return [f"{name}_{index}" if counts[name] > 1 else name for index, name in enumerate(names)]


def common_prefix_length(rows: Sequence[Sequence[str]]) -> int:
    columns = zip(*rows, strict=False)
    return len(list(itertools.takewhile(lambda column: len(set(column)) == 1, columns)))
