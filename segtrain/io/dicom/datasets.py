"""Reading DICOM headers: their values, the kind of each file, and the geometry of each frame.

pydicom is wrapped so that harmless defects are tolerated and other defects raise `InputError`.
"""

import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.dataelem import RawDataElement
from pydicom.multival import MultiValue
from pydicom.tag import Tag

from segtrain.errors import InputError, SegtrainError
from segtrain.geometry import Array
from segtrain.io.dicom.sniffing import was_dicom
from segtrain.io.dicom.source import OPTIONAL_IDENTITY, REQUIRED_IDENTITY, Slice
from segtrain.io.scan import check_size, damaged

LIBRARY_MODULES = r"pydicom|highdicom|segtrain\.io\.dicom"
SYNTAX_OF_ENCODING = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}

# A "picture" is an image that is not part of a scan, such as a screenshot or a colour overlay.
Kind = Literal["image", "localiser", "picture", "annotation", "damaged", "other"]

PIXEL_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
# The attributes that distinguish the acquisitions within one series.
ACQUISITION_KEYWORDS = ("AcquisitionNumber", "EchoNumbers", "TemporalPositionIdentifier")
PADDING_KEYWORDS = (
    *("PixelPaddingValue", "PixelPaddingRangeLimit"),
    *("FloatPixelPaddingValue", "FloatPixelPaddingRangeLimit"),
    *("DoubleFloatPixelPaddingValue", "DoubleFloatPixelPaddingRangeLimit"),
)
PET_KEYWORDS = (
    *("Units", "SUVType", "CorrectedImage", "DecayCorrection", "DecayCorrectionDateTime"),
    *("AttenuationCorrected", "DecayCorrected", "ScatterCorrected", "Manufacturer"),
    *("SeriesDate", "SeriesTime", "AcquisitionDate", "AcquisitionTime"),
    *("PatientWeight", "PatientSize", "RadiopharmaceuticalInformationSequence"),
    *("ActualFrameDuration", "SeriesType"),
)
PRIVATE_TAGS = {  # by manufacturer
    "SUV factor": {"philips": Tag(0x7053, 0x1000)},
    "activity factor": {"philips": Tag(0x7053, 0x1009)},
    "scan start": {"ge": Tag(0x0009, 0x100D), "siemens": Tag(0x0071, 0x1022)},
    "complex component": {"ge": Tag(0x0043, 0x102F)},
}
HEADER_KEYWORDS = (
    *("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "SeriesDescription", "Modality"),
    *("ImageType", "ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing"),
    *("SliceThickness", "SpacingBetweenSlices", "RescaleSlope", "RescaleIntercept"),
    *("Rows", "Columns", "NumberOfFrames", "SamplesPerPixel", "PhotometricInterpretation"),
    *("BitsAllocated", "BitsStored", "PixelRepresentation", "LossyImageCompression"),
    *("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence", "ModalityLUTSequence"),
    *("DetectorInformationSequence", "SliceVector", "RealWorldValueMappingSequence"),
    *("TriggerTime", "FrameReferenceTime", "NominalPercentageOfCardiacPhase"),
    *("NominalPercentageOfRespiratoryPhase", "ComplexImageComponent"),
    *PADDING_KEYWORDS,
    *PET_KEYWORDS,
    *ACQUISITION_KEYWORDS,
    *PIXEL_KEYWORDS,
    *REQUIRED_IDENTITY,
    *OPTIONAL_IDENTITY,
)
HEADER_TAGS = [
    *map(Tag, HEADER_KEYWORDS),
    *(tag for by_manufacturer in PRIVATE_TAGS.values() for tag in by_manufacturer.values()),
]
IMAGE_OR_MASK_CLASS = re.compile("(Image|Segmentation|Structure Set) Storage")

# Direction cosines that are further than this from orthonormal are wrong, not merely rounded.
ORTHONORMAL_TOLERANCE = 0.02


def silence_libraries() -> None:
    """Hide pydicom's and highdicom's warnings, which quote invalid values such as patient names."""
    # warnings.catch_warnings is not thread-safe, so the filter is left in place.
    newest = warnings.filters[0][3] if warnings.filters else None
    if getattr(newest, "pattern", None) != LIBRARY_MODULES:
        warnings.filterwarnings("ignore", category=UserWarning, module=LIBRARY_MODULES)


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Report any parsing failure in the block as a damaged file.

    pydicom parses each value on first use, and a corrupt value can raise almost any exception.
    """
    silence_libraries()
    try:
        yield
    except (SegtrainError, MemoryError, PermissionError, FileNotFoundError):
        raise
    except Exception:
        # The cause is dropped because it may quote the file.
        raise damaged(path, "it is truncated, or not valid DICOM") from None


def read_dataset(path: Path, tags: Sequence[int] | None = None) -> Dataset:
    """Read the whole file, or only `tags`, in which case long values are loaded on first use."""
    with parsing(path):
        if tags is None:
            dataset = pydicom.dcmread(path, force=True)
        else:
            dataset = pydicom.dcmread(path, "1 KB", force=True, specific_tags=list(tags))
        if "TransferSyntaxUID" not in dataset.file_meta:
            implicit, little = dataset.original_encoding
            dataset.file_meta.TransferSyntaxUID = SYNTAX_OF_ENCODING[bool(implicit), bool(little)]
        return dataset


def text(dataset: Dataset, keyword: str) -> str:
    """Return an attribute as text, with backslashes between values. It is empty if absent."""
    value = dataset.get(keyword)
    if value is None:
        return ""
    parts = value if isinstance(value, MultiValue) else [value]
    return "\\".join(str(part) for part in parts).strip()


def decimals(dataset: Dataset, keyword: str) -> Array:
    """Parse a Decimal String into an array. This avoids pydicom's slow object for each number."""
    element = dataset.get_item(keyword)
    raw = element.value if isinstance(element, RawDataElement) else None
    content = text(dataset, keyword) if raw is None else raw.decode("ascii")
    content = content.strip(" \0").replace(",", ".")
    return np.array(content.split("\\") if content else [], np.float64)


def number(dataset: Dataset, keyword: str, default: float) -> float:
    values = decimals(dataset, keyword)
    return float(values[0]) if len(values) and np.isfinite(values[0]) else default


def items(dataset: Dataset, *keywords: str) -> list[Dataset]:
    """Return every item at the end of a path of nested sequences, any of which may be absent."""
    level: list[Any] = [dataset]
    for keyword in keywords:
        level = [item for parent in level for item in parent.get(keyword) or ()]
    return level


@dataclass(frozen=True, eq=False)
class Instance:
    """One DICOM file, as far as its header describes it."""

    path: Path
    kind: Kind
    header: Dataset = field(default_factory=Dataset, repr=False)
    series_uid: str = ""
    modality: str = ""
    description: str = ""
    study: tuple[str, str] = field(default=("", ""), repr=False)  # patient ID and study UID


def read_instances(files: Iterable[Path]) -> Iterator[Instance]:
    return (_read_instance(file) for file in files)


def _read_instance(path: Path) -> Instance:
    try:
        header = read_dataset(path, HEADER_TAGS)
        with parsing(path):
            modality, description = text(header, "Modality"), text(header, "SeriesDescription")
            kind = _kind(path, header, modality)
            series_uid = text(header, "SeriesInstanceUID")
            study = text(header, "PatientID"), text(header, "StudyInstanceUID")
        return Instance(path, kind, header, series_uid, modality, description, study)
    except InputError:
        return Instance(path, _kind_of_unreadable(path))


def _kind_of_unreadable(path: Path) -> Kind:
    return "damaged" if was_dicom(path) else "other"


def _kind(path: Path, header: Dataset, modality: str) -> Kind:
    if modality in ("SEG", "RTSTRUCT"):
        return "annotation"
    if not any(keyword in header for keyword in PIXEL_KEYWORDS):
        return _kind_without_pixels(path, header)
    if modality == "RTDOSE":
        return "other"
    if "LOCALIZER" in text(header, "ImageType"):
        return "localiser"
    placed = "ImagePositionPatient" in header or "PerFrameFunctionalGroupsSequence" in header
    if is_colour(header) or not (placed or _is_slice_class(header)):
        return "picture"
    return "image"


def _kind_without_pixels(path: Path, header: Dataset) -> Kind:
    class_uid = text(header.file_meta, "MediaStorageSOPClassUID") or text(header, "SOPClassUID")
    name = uid.UID(class_uid).name
    if IMAGE_OR_MASK_CLASS.search(name):
        return "damaged"
    is_intact = "Directory" in name or (class_uid and len(header))
    return "other" if is_intact else _kind_of_unreadable(path)


def _is_slice_class(header: Dataset) -> bool:
    """Whether the SOP class requires a position, so that a missing one means a faulty slice."""
    classes = (uid.CTImageStorage, uid.MRImageStorage, uid.PositronEmissionTomographyImageStorage)
    return is_spect(header) or (text(header, "SOPClassUID") in classes and not is_secondary(header))


def is_secondary(header: Dataset) -> bool:
    """Whether the image was derived after the examination, like screenshots and some volumes."""
    is_capture = "Secondary Capture" in uid.UID(text(header, "SOPClassUID")).name
    return is_capture or "SECONDARY" in text(header, "ImageType")


def is_spect(header: Dataset) -> bool:
    """Whether the file is a reconstructed nuclear medicine volume."""
    is_nuclear = text(header, "SOPClassUID") == uid.NuclearMedicineImageStorage
    return is_nuclear and "RECON" in text(header, "ImageType")


def is_colour(header: Dataset) -> bool:
    grey = text(header, "PhotometricInterpretation") in ("", "MONOCHROME1", "MONOCHROME2")
    return not grey or (header.get("SamplesPerPixel") or 1) != 1


def made_by(header: Dataset, manufacturer: str) -> bool:
    words = re.findall("[a-z]+", text(header, "Manufacturer").casefold())
    return manufacturer in words or f"{manufacturer}ms" in words  # GE also writes "GEMS".


def private_text(header: Dataset, name: str) -> str:
    """Return the value of one of `PRIVATE_TAGS`, or an empty string.

    The private creator element is not required, because exports often drop it.
    """
    for manufacturer, tag in PRIVATE_TAGS[name].items():
        if tag in header and made_by(header, manufacturer):
            value = header.get_item(tag).value or b""
            content = value.decode("latin-1") if isinstance(value, bytes) else str(value)
            return content.strip(" \0")
    return ""


@dataclass(frozen=True, eq=False)
class DicomFrame:
    """One 2D image: a classic single-frame file, or one frame of a multi-frame file."""

    path: Path
    index: int
    shape: tuple[int, int]  # rows, columns
    slice: Slice
    header: Dataset = field(repr=False)
    groups: list[Dataset] = field(repr=False)  # functional groups: per-frame, then shared

    def group(self, keyword: str) -> Dataset:
        return _group(self.header, self.groups, keyword)

    def step_mm(self) -> float | None:
        """Return the slice spacing that the header states, or else the slice thickness."""
        measures = self.group("PixelMeasuresSequence")
        stated = (number(measures, name, 0) for name in ("SpacingBetweenSlices", "SliceThickness"))
        return next((abs(value) for value in stated if value), None)


def read_frames(path: Path, header: Dataset) -> list[DicomFrame]:
    with parsing(path):
        shape = (int(header.Rows), int(header.Columns))
        count = int(number(header, "NumberOfFrames", 1))
        check_size(path, (*shape, count))
        shared = items(header, "SharedFunctionalGroupsSequence")
        per_frame = items(header, "PerFrameFunctionalGroupsSequence")
        if not per_frame:
            if count > 1 and is_spect(header):
                return _spect_frames(path, header, shape, count)
            if count > 1 and text(header, "Modality") == "NM":
                raise InputError(
                    f"{path} holds a gamma camera's projections, and no volume. "
                    "Give the series that was reconstructed from them."
                )
            if count > 1:
                raise _missing_geometry(path, f"position for each of its {count} frames")
            return [DicomFrame(path, 0, shape, _slice(path, header, shared, None), header, shared)]
        if len(per_frame) != count:
            raise damaged(path, f"it has {count} frames but describes {len(per_frame)}")
        groups = [[item, *shared] for item in per_frame]
        return [
            DicomFrame(path, n, shape, _slice(path, header, groups[n], n + 1), header, groups[n])
            for n in range(count)
        ]


def _spect_frames(
    path: Path, header: Dataset, shape: tuple[int, int], count: int
) -> list[DicomFrame]:
    """Position the slices from the detector's position and a signed spacing (PS3.3 C.8.4.15)."""
    detector = Dataset()
    if "ImagePositionPatient" not in header:
        detector.PlanePositionSequence = items(header, "DetectorInformationSequence")
        detector.PlaneOrientationSequence = items(header, "DetectorInformationSequence")
    first = _slice(path, header, [detector], None)
    step_mm = number(header, "SpacingBetweenSlices", 0)
    if not step_mm:
        raise _missing_geometry(path, "SpacingBetweenSlices")
    indices = np.ravel(header.get("SliceVector") or range(1, count + 1)) - 1
    if len(indices) != count:
        raise damaged(path, f"it has {count} frames but describes {len(indices)}")
    positions = first.position_mm + np.outer(indices * step_mm, np.cross(*first.orientation))
    slices = (replace(first, frame_number=n, position_mm=p) for n, p in enumerate(positions, 1))
    return [DicomFrame(path, n, shape, image, header, []) for n, image in enumerate(slices)]


def _group(header: Dataset, groups: list[Dataset], keyword: str) -> Dataset:
    """Return a functional group's attributes. A classic file has them at its top level."""
    return next((item for group in groups for item in items(group, keyword)), header)


def _slice(path: Path, header: Dataset, groups: list[Dataset], frame_number: int | None) -> Slice:
    vectors = []
    for group, keyword, length in (
        ("PlanePositionSequence", "ImagePositionPatient", 3),
        ("PlaneOrientationSequence", "ImageOrientationPatient", 6),
        ("PixelMeasuresSequence", "PixelSpacing", 2),
    ):
        vectors.append(decimals(_group(header, groups, group), keyword))
        if len(vectors[-1]) != length or not np.isfinite(vectors[-1]).all():
            raise _missing_geometry(path, keyword)
    position, orientation, spacing = vectors[0], vectors[1].reshape(2, 3), vectors[2][::-1]
    if np.abs(orientation @ orientation.T - np.eye(2)).max() > ORTHONORMAL_TOLERANCE:
        raise _missing_geometry(path, "ImageOrientationPatient")
    if spacing.min() <= 0:
        raise _missing_geometry(path, "PixelSpacing")
    class_uid, instance_uid = text(header, "SOPClassUID"), text(header, "SOPInstanceUID")
    return Slice(class_uid, instance_uid, frame_number, position, orientation, spacing)


def _missing_geometry(path: Path, missing: str) -> InputError:
    return InputError(
        f"{path} has no valid {missing}, so its pixels have no place in the patient. "
        "Export it again with its geometry, or convert it to NIfTI."
    )
