"""Names: a path's suffix, stem and selector, and class names that a file or DICOM can hold."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from segtrain.files import name_key, safe_name
from segtrain.io.formats import VOLUME_FORMATS
from segtrain.outputs import numbered

VOLUME_SUFFIXES = tuple(suffix for format in VOLUME_FORMATS.values() for suffix in format.readable)
ITK_SUFFIXES = VOLUME_FORMATS["nrrd"].readable
# When 3D Slicer saves a mask that it loaded from a.nii.gz, it writes "a" and one of these.
SLICER_SUFFIXES = (".nii.gz.seg.nrrd", ".nii.seg.nrrd", ".seg.nrrd")
DICOM_SUFFIXES = (".seg.dcm", ".rtstruct.dcm", ".dcm", ".dicom", ".ima")

# PS3.5 section 6.2 counts a Long String in characters, whatever their encoding.
MAX_LABEL_CHARACTERS = 64
LABEL_END_CHARACTERS = 20

JUNK_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}


def suffix_among(path: Path, suffixes: Iterable[str]) -> str:
    """Return the first of `suffixes` that the name ends with, ignoring case, or "" if none does."""
    return next((suffix for suffix in suffixes if path.name.lower().endswith(suffix)), "")


def volume_suffix(path: Path) -> str:
    return suffix_among(path, VOLUME_SUFFIXES)


def is_junk(name: str) -> bool:
    """Whether this is the name of a hidden file, or of an operating system's metadata file."""
    return name.startswith(".") or name.lower() in JUNK_NAMES


def split_selector(path: Path) -> tuple[Path, str | None]:
    """Split `PATH#SELECTOR` into its two parts. A path that exists as written has no selector."""
    text = str(path)
    positions = [match.start() for match in re.finditer("#", text)]
    # Unlike Path.exists, this does not raise for a name that is too long or out of reach.
    exists = os.path.exists
    if positions and not exists(text):
        for position in reversed(positions):
            if exists(text[:position] or "."):
                return Path(text[:position]), text[position + 1 :] or None
    return path, None


def scan_stem(path: Path) -> str:
    """Return a scan's file name without its suffix, followed by its selector if it has one."""
    base, selector = split_selector(path)
    name = base.resolve().name if base.name in ("", "..") else base.name
    suffix = suffix_among(base, VOLUME_SUFFIXES + DICOM_SUFFIXES)
    stem = name[: len(name) - len(suffix)]
    return safe_name(f"{stem}_{selector}") if selector else stem


def mask_stem(path: Path) -> str:
    """Like `scan_stem`, but also remove the suffixes that 3D Slicer adds to a mask's name."""
    suffix = suffix_among(path, SLICER_SUFFIXES)
    return path.name[: -len(suffix)] if suffix else scan_stem(path)


def unique_names(texts: Iterable[str]) -> list[str]:
    """Return safe file names that differ even where case and Unicode normalisation are ignored."""
    names: dict[str, str] = {}
    for text in texts:
        name = next(name for name in numbered(safe_name(text)) if name_key(name) not in names)
        names[name_key(name)] = name
    return list(names.values())


def dicom_text(text: str) -> str:
    """Replace the characters that a DICOM Long String may not contain with underscores."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\\\ud800-\udfff]", "_", text).strip()


def dicom_labels(names: Sequence[str]) -> list[str]:
    """Turn class names into distinct DICOM Long Strings. A name that is valid stays unchanged."""
    plain = [dicom_text(name) or "_" for name in names]
    labels: dict[int, str] = {}
    # Valid names go first, so that it is the altered names that get a number after a collision.
    for index in sorted(range(len(names)), key=lambda n: _shortened(plain[n]) != names[n]):
        taken = set(map(str.casefold, labels.values()))
        candidates = map(_shortened, numbered(plain[index]))
        labels[index] = next(label for label in candidates if label.casefold() not in taken)
    return [labels[index] for index in range(len(names))]


def _shortened(label: str) -> str:
    """Drop the middle of a label that is too long, since the end often holds a side or a number."""
    if len(label) <= MAX_LABEL_CHARACTERS:
        return label
    start = label[: MAX_LABEL_CHARACTERS - LABEL_END_CHARACTERS - 3]
    return f"{start}...{label[-LABEL_END_CHARACTERS:]}"
