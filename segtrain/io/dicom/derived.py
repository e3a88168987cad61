"""What kind of ROI a name stands for, in the terms of RT ROI Interpreted Type.

Names are read as radiotherapy abbreviates them (`Glnd_Submand_L`), or in plain English. A planning
system acts on the type, so a name that says more than a known organ and its side gets none.

What a written SEG and a written RTSTRUCT have in common.
"""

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

# An internal target (IGTV) is of its base's type. A classifier such as p or n may follow.
TARGET = re.compile(r"(?i:i?([gcp]tv)(?:p|n|t|sb|par|v|vas)?)(?![a-z])")
# Aids to planning that are made from a target, or differences such as PTV-GTV, are no target.
NO_TARGET = re.compile(r"ring|shell|avoid|opt|minus|-\s*[a-z]", re.IGNORECASE)
SIDE_WORDS = frozenset({"l", "r", "left", "right", "lt", "rt"})
FILLERS = SIDE_WORDS | {"glnd", "gland", "glands", "bone"}
EXTERNALS = ("external", "body")
ORGAN_NAMES = """
    brain, brainstem, brain stem, cerebellum, hippocampus, hippocampi, pituitary, lobe temporal,
    spinal cord, spinalcord, spinal canal, cauda equina, brachial plex, brachial plexus,
    eye, lens, retina, cornea, lacrimal, optic nrv, optic nerve, optic chiasm, chiasm, cochlea,
    parotid, submand, submandibular, thyroid, cavity oral, lips, tongue, mandible, larynx, pharynx,
    glottis, musc constrict, esophagus, oesophagus, trachea, bronchus, lung, heart, pericardium,
    aorta, a aorta, breast, chestwall, chest wall, rib, liver, gallbladder, gall bladder, spleen,
    pancreas, stomach, duodenum, jejunum, ileum, bowel, bowel small, bowel large, bag bowel, colon,
    colon sigmoid, sigmoid, rectum, anus, canal anal, kidney, adrenal, ureter, urethra, bladder,
    urinary bladder, prostate, seminal ves, seminal vesicle, penile bulb, testis, uterus, cervix,
    ovary, vagina, femur, femur head, femoral head, humerus, sacrum, skin
"""
ORGANS = {frozenset(name.split()) for name in ORGAN_NAMES.split(",")}

PRODUCT = "segtrain"
LONG_STRING_BYTES, LONG_TEXT_BYTES = 64, 10240
SERIES_NUMBER = 900
UTF8 = "ISO_IR 192"
# Anonymisers leave words in these attributes, and old scanners put separators.
VALID_VALUES = {
    "PatientSex": "[MFO]",
    "PatientBirthDate": r"\d{8}",
    "StudyDate": r"\d{8}",
    "StudyTime": r"(\d\d){1,2}|\d{6}(\.\d{1,6})?",
}


def roi_types(descriptions: Sequence[Description]) -> list[str]:
    """Each ROI's own type, or that of its name, or an empty one."""
    types = [each.roi_type or type_of_name(each.name) for each in descriptions]
    if types.count("EXTERNAL") > 1:  # A planning system takes one, and names cannot say which.
        pairs = zip(descriptions, types, strict=True)
        return [each.roi_type if kind == "EXTERNAL" else kind for each, kind in pairs]
    return types


def type_of_name(name: str) -> str:
    if target := TARGET.match(name):
        return "" if NO_TARGET.search(name) else target[1].upper()
    words = [word for word in name_words(name) if word not in FILLERS]
    if len(words) == 1 and words[0] in EXTERNALS:
        return "EXTERNAL"
    if "prv" in words:  # a planning organ-at-risk volume, which its margin may follow
        return "AVOIDANCE" if _is_organ(words[: words.index("prv")]) else ""
    return "ORGAN" if _is_organ(words) else ""


def name_words(name: str) -> list[str]:
    """`LeftParotid` and `Parotid_L` are two words. Any sign but a separator is a word too."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[a-z]+|[^a-z\s_.-]+", spaced.lower())


def _is_organ(words: Sequence[str]) -> bool:
    return frozenset(words) in ORGANS or frozenset(w.removesuffix("s") for w in words) in ORGANS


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
    """An archive lists a series by this, so it tells two models' masks apart."""
    if any(each.generation != "AUTOMATIC" for each in descriptions):
        return f"Segmentation converted by {PRODUCT}"
    start, algorithm = f"Automatic segmentation by {PRODUCT}", descriptions[0].algorithm
    if algorithm and algorithm.digest:
        return f"{start}: {fitted(algorithm.name, LONG_STRING_BYTES - len(start) - 2)}"
    return start


def fitted(text: str, limit_bytes: int = LONG_STRING_BYTES) -> str:
    """Valid text, without its middle if it is too long. Some readers count a limit in bytes."""
    encoded = dicom_text(text).encode()
    if len(encoded) > limit_bytes:
        half = max(1, (limit_bytes - 3) // 2)
        encoded = encoded[:half] + b"..." + encoded[-half:]
    return encoded.decode(errors="ignore")


def algorithm_line(description: Description) -> str:
    """What viewers show of the algorithm. Only a model's name may be cut short."""
    algorithm = description.algorithm or UNNAMED
    if algorithm.digest:
        rest = f" {algorithm.digest} ({PRODUCT} {version()})"
        return fitted(fitted(algorithm.name, LONG_STRING_BYTES - len(rest)) + rest)
    return fitted(algorithm.name) or ("unknown" if description.may_be_corrected else PRODUCT)


def algorithm_identification(algorithm: Algorithm) -> list[Dataset]:
    """Of a model whose weights are known. Their digest is its version."""
    family = item(
        CodeValue="123110", CodingSchemeDesignator="DCM", CodeMeaning="Artificial Intelligence"
    )
    identification = item(
        AlgorithmFamilyCodeSequence=[family],
        AlgorithmName=fitted(algorithm.name) or PRODUCT,
        AlgorithmVersion=fitted(algorithm.digest),
        AlgorithmSource=fitted(f"{PRODUCT} {version()}"),
    )
    if algorithm.members:
        members = ",".join(f"{name}={digest}" for name, digest in algorithm.members)
        identification.AlgorithmParameters = fitted(members, LONG_TEXT_BYTES)
    return [identification]


def identity(source: DicomSource) -> Dataset:
    """The source's patient, study and frame of reference."""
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
    """Class index, original slice index and (i, j) mask, by class, for each plane not empty."""
    planes = [labels.codes[:, :, k] for k in source.grid_slices()]
    codes_present = np.array([count_codes(plane, len(labels.members)) > 0 for plane in planes])
    for class_index, member in enumerate(labels.members.T):
        for n in np.flatnonzero(codes_present @ member).tolist():
            yield class_index, n, look_up(member, planes[n])


def save(path: Path, dataset: Dataset) -> None:
    with staged(path) as partial:
        dataset.save_as(partial, enforce_file_format=True)
