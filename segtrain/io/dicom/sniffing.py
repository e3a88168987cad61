"""Finding the files that may be DICOM, by their first bytes."""

import os
from collections.abc import Iterator
from pathlib import Path

from segtrain.io.names import DICOM_SUFFIXES, is_junk, suffix_among, volume_suffix

PREAMBLE_BYTES = 128
MAGIC = b"DICM"
# With no preamble, a file starts with a tag of group 2 or 8.
BARE_STARTS = (b"\x02\x00", b"\x08\x00")


def walk_files(folder: Path) -> Iterator[Path]:
    """Yield a tree's files in sorted order, skipping junk. Links are followed unless they loop."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = sorted(
            n for n in folders if not is_junk(n) and not _is_link_to_ancestor(Path(parent, n))
        )
        yield from (Path(parent, name) for name in sorted(names) if not is_junk(name))


def _is_link_to_ancestor(folder: Path) -> bool:
    return folder.is_symlink() and any(map(folder.samefile, folder.absolute().parents))


def dicom_files(path: Path, nested: bool = True) -> list[Path]:
    """List the files at or under `path` that may be DICOM. `nested` includes subfolders."""
    if not path.is_dir():
        files = [path]
    elif nested:
        files = list(walk_files(path))
    else:
        files = sorted(file for file in path.iterdir() if not is_junk(file.name))
    return [file for file in files if _may_be_dicom(file)]


def _may_be_dicom(path: Path) -> bool:
    if path.name.upper() == "DICOMDIR" or not path.is_file():
        return False
    if volume_suffix(path) not in ("", ".img"):
        return False
    if suffix_among(path, DICOM_SUFFIXES):
        return True
    start = _first_bytes(path)
    return start[PREAMBLE_BYTES:] == MAGIC or (start[:2] in BARE_STARTS and start[3:4] == b"\0")


def was_dicom(path: Path) -> bool:
    """Whether an unreadable file starts like DICOM, or with zeros as after a failed copy."""
    start = _first_bytes(path)
    return start[PREAMBLE_BYTES:] == MAGIC or not any(start[:PREAMBLE_BYTES])


def _first_bytes(path: Path) -> bytes:
    with path.open("rb", buffering=0) as file:
        return file.read(PREAMBLE_BYTES + len(MAGIC))
