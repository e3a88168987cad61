"""What can be told of a file that has no mark, such as those that release 0.1 wrote."""

import gzip
import tempfile
from contextlib import suppress
from pathlib import Path

from segtrain.errors import InputError
from segtrain.io.dicom.source import DicomSource
from segtrain.io.formats import read_scan
from segtrain.io.marks import head_of, read_mark
from segtrain.io.mask_files import holds_labels
from segtrain.io.nifti_header import new_header
from segtrain.io.scan import Scan
from segtrain.io.writing import write_image

# No name, time or level, and no system. nibabel gives a level, and ITK and gzip a system.
GZIP_HEADER = bytes.fromhex("1f8b08000000000000ff")
NIFTI_HEADER_BYTES = 348
LIBRARIES = ("pydicom", "highdicom")
PAGE_DATA_START = b"IDAT\x78\x5e"  # no other chunk before the pixels, and a low compression level
PAGE_COLOUR = (28, 32, 38)
PROBABILITIES = ".probabilities.nii.gz"


def is_old_output(path: Path) -> bool:
    """Whether the file is a mask, probabilities or a picture just as that release wrote them."""
    if head_of(path) and not read_mark(path):
        with suppress(InputError, OSError):
            if path.name.endswith(PROBABILITIES):
                return head_of(path).startswith(GZIP_HEADER)
            if path.name.endswith(".nii.gz"):
                return _is_old_nifti(path)
            if path.suffix == ".nrrd":
                return _is_old_nrrd(path)
            if path.suffix == ".png":
                return _is_old_page(path)
            return path.suffix == ".dcm" and _is_old_dicom(path)
    return False


def is_old_twin(old: Path, new: Path) -> bool:
    """Whether `old` is that release's, and lies on the same grid or DICOM slices as `new`."""
    if not is_old_output(old):
        return False
    if old.suffix == ".gz":
        return _nifti_header(old) == _nifti_header(new)
    if old.suffix == ".nrrd":
        return read_scan(old).volume.grid.matches(read_scan(new).volume.grid)
    return old.suffix == ".png" or _referenced_images(old) == _referenced_images(new)


def lies_on(path: Path, scan: Scan) -> bool:
    """Whether any program's file is a mask on this scan's own grid, or refers to its slices."""
    with suppress(InputError):
        if path.suffix == ".dcm":
            slices = scan.source.slices if isinstance(scan.source, DicomSource) else ()
            return bool(_referenced_images(path) & {each.instance_uid for each in slices})
        mask = read_scan(path)
        return holds_labels(mask) and mask.volume.reordered_like(scan.volume.grid) is not None
    return False


def _nifti_header(path: Path) -> bytes:
    with suppress(Exception), gzip.open(path) as file:  # Damage has many kinds of error.
        return file.read(NIFTI_HEADER_BYTES)
    return b""


def _is_old_nifti(path: Path) -> bool:
    if not head_of(path).startswith(GZIP_HEADER):
        return False
    scan = read_scan(path)
    dtype = scan.volume.array.dtype
    own = new_header(scan.volume.grid, scan.source, dtype).binaryblock
    return dtype.kind == "u" and own.startswith(_nifti_header(path)) and holds_labels(scan)


def _is_old_nrrd(path: Path) -> bool:
    """Its header is that of any ITK program, so only the compressed voxels can tell."""
    scan = read_scan(path)
    if scan.volume.array.dtype.kind != "u" or not holds_labels(scan):
        return False
    with tempfile.TemporaryDirectory() as folder:
        write_image(again := Path(folder, "again.nrrd"), scan.volume)
        header, _, voxels = path.read_bytes().partition(b"\n\n")
        return b":=" not in header and again.read_bytes().partition(b"\n\n")[2] == voxels


def _is_old_page(path: Path) -> bool:
    from PIL import Image

    with Image.open(path) as page:
        return head_of(path)[37:43] == PAGE_DATA_START and page.getpixel((0, 0)) == PAGE_COLOUR


def _is_old_dicom(path: Path) -> bool:
    from segtrain.io.dicom.datasets import parsing, read_dataset, text
    from segtrain.io.dicom.derived import PRODUCT

    dataset = read_dataset(path)
    with parsing(path):
        last_saved_by = text(dataset.file_meta, "ImplementationVersionName").lower()
        return text(dataset, "Manufacturer") == PRODUCT and last_saved_by.startswith(LIBRARIES)


def _referenced_images(path: Path) -> set[str]:
    """The UIDs of the images that a SEG or an RTSTRUCT refers to."""
    from segtrain.io.dicom.datasets import items, parsing, read_dataset, text

    dataset = read_dataset(path)
    with parsing(path):
        images = items(dataset, "ReferencedSeriesSequence", "ReferencedInstanceSequence") + items(
            dataset,
            "ReferencedFrameOfReferenceSequence",
            "RTReferencedStudySequence",
            "RTReferencedSeriesSequence",
            "ContourImageSequence",
        )
        return {text(image, "ReferencedSOPInstanceUID") for image in images}
