"""Finding scans and masks among other files, and reading a scan in any of the formats."""

from pathlib import Path

from segtrain.errors import InputError
from segtrain.events import OnEvent, ignore_event
from segtrain.io.dicom.sniffing import dicom_files, walk_files
from segtrain.io.formats import VOLUME_FORMATS, VolumeFormat
from segtrain.io.names import is_junk, split_selector, suffix_among, volume_suffix
from segtrain.io.scan import Scan, reading
from segtrain.plan import TRUE_READING, FileReading


def read_scan(
    path: Path, file_reading: FileReading = TRUE_READING, as_time_series: bool = False
) -> Scan:
    """Read a volume file, or a DICOM series with an optional `#SELECTOR`.

    With `as_time_series`, a DICOM series may have several time points. They are returned on the
    channel axis, like the fourth dimension of a volume file.
    """
    base, selector = split_selector(path)
    with reading(path):
        format = volume_format(path)
        if format:
            return format.read(base)
        from segtrain.io.dicom.series import read_series

        return read_series(base, selector, file_reading, as_time_series)


def volume_format(path: Path) -> VolumeFormat | None:
    """Return the format of an existing path, or None for DICOM, whose files need no suffix."""
    base, selector = split_selector(path)
    if not base.exists():
        raise InputError(f"{base} does not exist. Check the path.")
    if not (base.is_file() or base.is_dir()):
        raise InputError(f"{base} is neither a file nor a folder. Save the scan to a file.")
    for format in VOLUME_FORMATS.values():
        if base.is_file() and suffix_among(base, format.readable):
            if selector:
                raise InputError(f"{base} is not DICOM, so it has no series. Remove #{selector}.")
            return format
    return None


def is_scan(path: Path) -> bool:
    """Whether `path` is a volume file, or a folder that directly contains DICOM images."""
    base, selector = split_selector(path)
    if _is_named_as_volume(base):
        return selector is None
    files = _dicom_files_at(base)
    if not files:
        return False
    from segtrain.io.dicom.series_selection import holds_images

    return holds_images(files, selector)


def is_mask(path: Path) -> bool:
    """Whether `path` is a volume file, or is or contains exactly one SEG or RTSTRUCT."""
    base, selector = split_selector(path)
    return selector is None if _is_named_as_volume(base) else _count_annotations(path) == 1


def is_annotation(path: Path) -> bool:
    """Whether `path` is or contains a SEG or RTSTRUCT, and no DICOM images."""
    return _count_annotations(path) > 0 and not is_scan(path)


def find_scans(folder: Path, on_event: OnEvent = ignore_event) -> list[Path]:
    """List the volume files and DICOM series in a tree. Skipped images go to `on_event`."""
    with reading(folder):
        scans = [file for file in walk_files(folder) if _is_named_as_volume(file)]
        files = dicom_files(folder)
        if files:
            from segtrain.io.dicom.series_selection import series_paths

            scans += series_paths(files, on_event)
    return sorted(scans)


def scan_files(path: Path) -> list[Path]:
    """List the files that a scan or a mask is read from."""
    base, _ = split_selector(path)
    with reading(path):
        format = volume_format(path)
        if format:
            return list(dict.fromkeys(format.files(base)))
        return dicom_files(base) if base.is_dir() else [base]


def _count_annotations(path: Path) -> int:
    base, selector = split_selector(path)
    files = _dicom_files_at(base)
    if not files:
        return 0
    from segtrain.io.dicom.series_selection import find_annotations

    return len(find_annotations(files, selector))


def _is_named_as_volume(path: Path) -> bool:
    """Whether `path` has a volume file's name. Of a .hdr and .img pair, only the .hdr counts."""
    suffix = volume_suffix(path)
    if not suffix or suffix.startswith(".img") or is_junk(path.name):
        return False
    return not path.is_dir()


def _dicom_files_at(path: Path) -> list[Path]:
    if is_junk(path.name) and path.name != "..":
        return []
    with reading(path):
        return dicom_files(path, nested=False)
