"""The geometry and identifiers of a DICOM series, which are kept in order to write its masks."""

from dataclasses import dataclass, field

import numpy as np

from segtrain.geometry import Array
from segtrain.hashing import sha256
from segtrain.io.scan import ScanSource

# A SEG or an RTSTRUCT copies these from its series. They must be present, even if empty.
REQUIRED_IDENTITY = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "ReferringPhysicianName"),
    *("StudyInstanceUID", "StudyID", "StudyDate", "StudyTime", "AccessionNumber"),
    *("FrameOfReferenceUID", "PositionReferenceIndicator"),
)
OPTIONAL_IDENTITY = ("IssuerOfPatientID", "StudyDescription")


@dataclass(frozen=True, eq=False)
class Slice:
    """One original image of a series. Its vectors are in LPS millimetres, as in the file."""

    class_uid: str
    instance_uid: str
    frame_number: int | None  # counted from 1; None unless the file is multi-frame
    position_mm: Array
    orientation: Array  # (2, 3): along a row, then down a column
    spacing_mm: Array  # along a row, then down a column


@dataclass(frozen=True, eq=False)
class DicomSource(ScanSource):
    series_uid: str
    modality: str
    slices: tuple[Slice, ...]  # in order along the grid's last axis
    slice_k: Array  # each slice's index on that axis: 0, 1, 2, ... unless the spacing is uneven
    lossy: bool
    identity: dict[str, str] = field(repr=False)

    @property
    def patient_digest(self) -> str | None:
        patient = self.identity.get("PatientID")
        return sha256([patient.encode(errors="replace")])[:16] if patient else None

    @property
    def is_even(self) -> bool:
        return np.array_equal(self.slice_k, np.arange(len(self.slices)))

    @property
    def has_uids(self) -> bool:
        return bool(self.series_uid) and all(s.class_uid and s.instance_uid for s in self.slices)

    def grid_slices(self) -> list[int]:
        """Return the index of the nearest grid slice for each original slice."""
        return [round(k) for k in self.slice_k.tolist()]


def nearest(wanted: Array, available: Array) -> Array:
    """Return the index of the nearest available position to each wanted one; the first if tied."""
    return np.asarray(np.abs(wanted[:, None] - available).round(3).argmin(axis=1))
