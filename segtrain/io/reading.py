"""Reading a scan of any format."""

from pathlib import Path

from segtrain.errors import InputError
from segtrain.io.itk import read_itk
from segtrain.io.names import ITK_SUFFIXES, split_selector, volume_suffix
from segtrain.io.nifti import read_nifti
from segtrain.io.scan import Scan, reading


def read_scan(path: Path) -> Scan:
    """Read a NIfTI, NRRD or MetaImage file, or a DICOM series with an optional `#SELECTOR`."""
    base, selector = split_selector(path)
    with reading(path):
        if is_volume_file(path):
            return read_itk(base) if volume_suffix(base) in ITK_SUFFIXES else read_nifti(base)
        from segtrain.io.dicom.series import read_series

        return read_series(base, selector)


def is_volume_file(path: Path) -> bool:
    """Whether a path that must exist is NIfTI, NRRD or MetaImage, as opposed to DICOM."""
    base, selector = split_selector(path)
    if not base.exists():
        raise InputError(f"{base} does not exist. Check the path.")
    if not (base.is_file() or base.is_dir()):
        raise InputError(f"{base} is neither a file nor a folder. Save the scan to a file.")
    is_volume = base.is_file() and bool(volume_suffix(base))
    if is_volume and selector:
        raise InputError(f"{base} is not DICOM, so it has no series. Remove #{selector}.")
    return is_volume
