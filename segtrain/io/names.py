"""What a path's name says: its format, its stem and its selector."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from segtrain.files import name_key, safe_name

NIFTI_SUFFIXES = (".nii.gz", ".nii", ".hdr.gz", ".hdr", ".img.gz", ".img")
ITK_SUFFIXES = (".nrrd", ".nhdr", ".mha", ".mhd")
VOLUME_SUFFIXES = NIFTI_SUFFIXES + ITK_SUFFIXES
DICOM_SUFFIXES = (".seg.dcm", ".rtstruct.dcm", ".dcm", ".dicom", ".ima")

JUNK_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}


def suffix_among(path: Path, suffixes: Iterable[str]) -> str:
    """The first of `suffixes` that ends the name, in any case; else an empty string."""
    return next((suffix for suffix in suffixes if path.name.lower().endswith(suffix)), "")


def volume_suffix(path: Path) -> str:
    return suffix_among(path, VOLUME_SUFFIXES)


def is_junk(name: str) -> bool:
    """True of hidden files, and of those that operating systems leave in folders."""
    return name.startswith(".") or name.lower() in JUNK_NAMES


def split_selector(path: Path) -> tuple[Path, str | None]:
    """`PATH#SELECTOR` as its two parts. A path that exists has no selector."""
    text = str(path)
    marks = [match.start() for match in re.finditer("#", text)]
    # Unlike Path.exists, this does not raise for a name that is too long or out of reach.
    exists = os.path.exists
    if marks and not exists(text):
        for mark in reversed(marks):
            if exists(text[:mark] or "."):
                return Path(text[:mark]), text[mark + 1 :] or None
    return path, None


def scan_stem(path: Path) -> str:
    """A scan's name without its suffix, and with its selector."""
    base, selector = split_selector(path)
    name = base.resolve().name if base.name in ("", "..") else base.name
    suffix = suffix_among(base, VOLUME_SUFFIXES + DICOM_SUFFIXES)
    stem = name[: len(name) - len(suffix)]
    return safe_name(f"{stem}_{selector}") if selector else stem


def unique_names(texts: Iterable[str]) -> list[str]:
    """Safe names that differ even where the file system ignores case or Unicode's forms."""
    names: dict[str, str] = {}
    for text in texts:
        name, copy = safe_name(text), 1
        while name_key(name) in names:
            copy += 1
            name = f"{safe_name(text)}_{copy}"
        names[name_key(name)] = name
    return list(names.values())
