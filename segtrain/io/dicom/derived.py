"""The DICOM attributes and helpers that the SEG and RTSTRUCT writers share."""

import re
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.uid import generate_uid

from segtrain.io.descriptions import UNNAMED, Algorithm, Description
from segtrain.io.dicom.source import REQUIRED_IDENTITY, DicomSource, Slice
from segtrain.io.names import dicom_text
from segtrain.labels import LabelMap, count_codes, look_up
from segtrain.outputs import staged

PRODUCT = "segtrain"
LONG_STRING_BYTES, LONG_TEXT_BYTES = 64, 10240
SERIES_NUMBER = 900
UTF8 = "ISO_IR 192"
# These are often invalid: anonymisers write words into them, and old scanners add separators.
VALID_VALUES = {
    "PatientSex": "[MFO]",
    "PatientBirthDate": r"\d{8}",
    "StudyDate": r"\d{8}",
    "StudyTime": r"(\d\d){1,2}|\d{6}(\.\d{1,6})?",
}


def version() -> str:
    try:
        return metadata.version(PRODUCT)
    except metadata.PackageNotFoundError:
        return "unknown"


def item(**attributes: Any) -> Dataset:
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def series_description(descriptions: Sequence[Description]) -> str:
    """Return a SeriesDescription that names the model, since a PACS lists series by it."""
    if any(roi.generation != "AUTOMATIC" for roi in descriptions):
        return f"Segmentation converted by {PRODUCT}"
    start = f"Automatic segmentation by {PRODUCT}"
    algorithm = descriptions[0].algorithm
    if algorithm and algorithm.digest:
        return f"{start}: {_fit_text(algorithm.name, LONG_STRING_BYTES - len(start) - 2)}"
    return start


def algorithm_line(description: Description) -> str:
    """Return the algorithm's name as viewers show it. The digest and version are never trimmed."""
    algorithm = description.algorithm or UNNAMED
    if algorithm.digest:
        rest = f" {algorithm.digest} ({PRODUCT} {version()})"
        return _fit_text(_fit_text(algorithm.name, LONG_STRING_BYTES - len(rest)) + rest)
    return _fit_text(algorithm.name) or ("unknown" if description.may_be_corrected else PRODUCT)


def algorithm_identification(algorithm: Algorithm) -> list[Dataset]:
    """Identify a model whose weights are known. Their digest serves as its version."""
    family = item(
        CodeValue="123110", CodingSchemeDesignator="DCM", CodeMeaning="Artificial Intelligence"
    )
    identification = item(
        AlgorithmFamilyCodeSequence=[family],
        AlgorithmName=_fit_text(algorithm.name) or PRODUCT,
        AlgorithmVersion=_fit_text(algorithm.digest),
        AlgorithmSource=_fit_text(f"{PRODUCT} {version()}"),
    )
    if algorithm.members:
        members = ",".join(f"{name}={digest}" for name, digest in algorithm.members)
        identification.AlgorithmParameters = _fit_text(members, LONG_TEXT_BYTES)
    return [identification]


def identity(source: DicomSource) -> Dataset:
    """Return a dataset with the series' patient, study and frame of reference, made valid."""
    known = {name: value for name, value in source.identity.items() if value}
    dataset = item(SpecificCharacterSet=UTF8, **dict.fromkeys(REQUIRED_IDENTITY, "") | known)
    for keyword, pattern in VALID_VALUES.items():
        value = re.sub(r"[-/:]", "", source.identity[keyword])
        setattr(dataset, keyword, value if re.fullmatch(pattern, value) else "")
    for keyword in ("StudyInstanceUID", "FrameOfReferenceUID"):
        if keyword not in known:
            setattr(dataset, keyword, generate_uid(entropy_srcs=[source.series_uid, keyword]))
    return dataset


def reference(image: Slice) -> Dataset:
    dataset = item(
        ReferencedSOPClassUID=image.class_uid, ReferencedSOPInstanceUID=image.instance_uid
    )
    if image.frame_number is not None:
        dataset.ReferencedFrameNumber = image.frame_number
    return dataset


def instance_references(source: DicomSource) -> list[Dataset]:
    classes = {image.instance_uid: image.class_uid for image in source.slices}
    return [item(ReferencedSOPClassUID=c, ReferencedSOPInstanceUID=i) for i, c in classes.items()]


def class_planes(
    labels: LabelMap, source: DicomSource
) -> Iterator[tuple[int, int, NDArray[np.bool_]]]:
    """Yield (class index, original slice index, 2D mask) for each non-empty slice of each class."""
    planes = [labels.codes[:, :, k] for k in source.grid_slices()]
    codes_present = np.array([count_codes(plane, len(labels.members)) > 0 for plane in planes])
    for class_index, member in enumerate(labels.members.T):
        for n in np.flatnonzero(codes_present @ member).tolist():
            yield class_index, n, look_up(member, planes[n])


def save(path: Path, dataset: Dataset) -> None:
    with staged(path) as partial:
        dataset.save_as(partial, enforce_file_format=True)


def _fit_text(text: str, limit_bytes: int = LONG_STRING_BYTES) -> str:
    """Return valid DICOM text, dropping its middle if too long. Some readers count in bytes."""
    encoded = dicom_text(text).encode()
    if len(encoded) > limit_bytes:
        half = max(1, (limit_bytes - 3) // 2)
        encoded = encoded[:half] + b"..." + encoded[-half:]
    return encoded.decode(errors="ignore")
