"""The frames of a DICOM file, classic or enhanced, and where each lies."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from pydicom import Dataset

from segtrain.errors import InputError
from segtrain.io.dicom.datasets import decimals, items, number, parsing, text
from segtrain.io.dicom.instances import is_spect
from segtrain.io.dicom.source import Slice
from segtrain.io.scan import check_size, damaged

# Direction cosines further than this from unit length and right angles are wrong, not rounded.
ORTHONORMAL_TOLERANCE = 0.02


@dataclass(frozen=True, eq=False)
class DicomFrame:
    path: Path
    index: int
    shape: tuple[int, int]  # rows, columns
    slice: Slice
    header: Dataset = field(repr=False)
    groups: list[Dataset] = field(repr=False)  # the frame's own, then the shared ones

    def group(self, keyword: str) -> Dataset:
        return _group(self.header, self.groups, keyword)

    def step_mm(self) -> float | None:
        """The distance between slices that the header claims."""
        measures = self.group("PixelMeasuresSequence")
        claims = (number(measures, name, 0) for name in ("SpacingBetweenSlices", "SliceThickness"))
        return next((abs(claim) for claim in claims if claim), None)


def read_frames(path: Path, header: Dataset) -> list[DicomFrame]:
    with parsing(path):
        shape, count = (
            (int(header.Rows), int(header.Columns)),
            int(number(header, "NumberOfFrames", 1)),
        )
        check_size(path, (*shape, count))
        shared = items(header, "SharedFunctionalGroupsSequence")
        own = items(header, "PerFrameFunctionalGroupsSequence")
        if not own:
            if count > 1 and is_spect(header):
                return _spect_frames(path, header, shape, count)
            if count > 1 and text(header, "Modality") == "NM":
                raise InputError(
                    f"{path} holds a gamma camera's projections, and no volume. "
                    "Give the series that was reconstructed from them."
                )
            if count > 1:
                raise _unplaced(path, f"position for each of its {count} frames")
            return [DicomFrame(path, 0, shape, _slice(path, header, shared, None), header, shared)]
        if len(own) != count:
            raise damaged(path, f"it has {count} frames but describes {len(own)}")
        groups = [[item, *shared] for item in own]
        return [
            DicomFrame(path, n, shape, _slice(path, header, groups[n], n + 1), header, groups[n])
            for n in range(count)
        ]


def _spect_frames(
    path: Path, header: Dataset, shape: tuple[int, int], count: int
) -> list[DicomFrame]:
    """The detector places the first slice, and a signed step the rest (PS3.3 C.8.4.15)."""
    detector = Dataset()
    if "ImagePositionPatient" not in header:
        detector.PlanePositionSequence = items(header, "DetectorInformationSequence")
        detector.PlaneOrientationSequence = items(header, "DetectorInformationSequence")
    first = _slice(path, header, [detector], None)
    if not (step_mm := number(header, "SpacingBetweenSlices", 0)):
        raise _unplaced(path, "SpacingBetweenSlices")
    places = np.ravel(header.get("SliceVector") or range(1, count + 1)) - 1
    if len(places) != count:
        raise damaged(path, f"it has {count} frames but describes {len(places)}")
    positions = first.position_mm + np.outer(places * step_mm, np.cross(*first.orientation))
    slices = (replace(first, frame_number=n, position_mm=p) for n, p in enumerate(positions, 1))
    return [DicomFrame(path, n, shape, each, header, []) for n, each in enumerate(slices)]


def _group(header: Dataset, groups: list[Dataset], keyword: str) -> Dataset:
    """A functional group's attributes. A classic file has them at its top level."""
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
            raise _unplaced(path, keyword)
    position, orientation, spacing = vectors[0], vectors[1].reshape(2, 3), vectors[2][::-1]
    if np.abs(orientation @ orientation.T - np.eye(2)).max() > ORTHONORMAL_TOLERANCE:
        raise _unplaced(path, "ImageOrientationPatient")
    if spacing.min() <= 0:
        raise _unplaced(path, "PixelSpacing")
    class_uid, instance_uid = text(header, "SOPClassUID"), text(header, "SOPInstanceUID")
    return Slice(class_uid, instance_uid, frame_number, position, orientation, spacing)


def _unplaced(path: Path, missing: str) -> InputError:
    return InputError(
        f"{path} has no valid {missing}, so its pixels have no place in the patient. "
        "Export it again with its geometry, or convert it to NIfTI."
    )
