"""Telling scans and masks from other files, without reading their voxels."""

from pathlib import Path

from segtrain.events import OnEvent, ignore_event
from segtrain.io.dicom.sniffing import dicom_files, walk_files
from segtrain.io.formats import volume_format
from segtrain.io.names import is_junk, split_selector, volume_suffix
from segtrain.io.scan import reading


def is_scan(path: Path) -> bool:
    """True of an image file, and of a folder that directly holds DICOM images."""
    base, selector = split_selector(path)
    if _is_named_as_volume(base):
        return selector is None
    if not (files := _dicom_files_at(base)):
        return False
    from segtrain.io.dicom.series_selection import holds_images

    return holds_images(files, selector)


def is_mask(path: Path) -> bool:
    """True of a volume file, a SEG or RTSTRUCT file, and a folder with exactly one of those two."""
    base, selector = split_selector(path)
    return selector is None if _is_named_as_volume(base) else _count_annotations(path) == 1


def is_annotation(path: Path) -> bool:
    """True if what `path` names is SEG or RTSTRUCT, with no images beside it."""
    return _count_annotations(path) > 0 and not is_scan(path)


def _count_annotations(path: Path) -> int:
    base, selector = split_selector(path)
    if not (files := _dicom_files_at(base)):
        return 0
    from segtrain.io.dicom.series_selection import find_annotations

    return len(find_annotations(files, selector))


def find_scans(folder: Path, on_event: OnEvent = ignore_event) -> list[Path]:
    """Every image file and DICOM series in a tree. `on_event` hears of the images left out."""
    with reading(folder):
        scans = [file for file in walk_files(folder) if _is_named_as_volume(file)]
        if files := dicom_files(folder):
            from segtrain.io.dicom.series_selection import series_paths

            scans += series_paths(files, on_event)
    return sorted(scans)


def scan_files(path: Path) -> list[Path]:
    """The files whose bytes define a scan or a mask."""
    base, _ = split_selector(path)
    with reading(path):
        if format := volume_format(path):
            return list(dict.fromkeys(format.files(base)))
        return dicom_files(base) if base.is_dir() else [base]


def _is_named_as_volume(path: Path) -> bool:
    suffix = volume_suffix(path)
    if not suffix or suffix.startswith(".img") or is_junk(path.name):
        return False
    return not path.is_dir()


def _dicom_files_at(path: Path) -> list[Path]:
    if is_junk(path.name) and path.name != "..":
        return []
    with reading(path):
        return dicom_files(path, nested=False)
