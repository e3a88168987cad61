"""Writing a binary DICOM SEG on the original slices of a series.

highdicom builds the dataset with one empty frame, and the real frames are then added one at a time.
highdicom itself would need overlapping classes as one array of all classes and slices.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

import highdicom
import numpy as np
from pydicom import Dataset, uid
from pydicom.sr.coding import Code
from pydicom.valuerep import format_number_as_ds

from segtrain.geometry import Array, Grid
from segtrain.io.descriptions import Description, type_of_name
from segtrain.io.dicom import derived
from segtrain.io.dicom.datasets import silence_libraries
from segtrain.io.dicom.derived import item
from segtrain.io.dicom.source import DicomSource, Slice
from segtrain.labels import LabelMap

TISSUE = Code("85756007", "SCT", "Tissue")
RT_TARGET = Code("130041", "DCM", "RT Target")
SEGMENT_CODES = {  # the segmented property's category and type for each ROI type
    "GTV": (RT_TARGET, Code("228791009", "SCT", "GTV")),
    "CTV": (RT_TARGET, Code("228792002", "SCT", "CTV")),
    "PTV": (RT_TARGET, Code("228793007", "SCT", "PTV")),
    "ORGAN": (Code("91723000", "SCT", "Anatomical Structure"), Code("113343008", "SCT", "Organ")),
    "EXTERNAL": (
        Code("130047", "DCM", "External Body Model"),
        Code("130067", "DCM", "Patient Anatomy Model"),
    ),
}
SEGMENTATION = Code("113076", "DCM", "Segmentation")
SOURCE_IMAGE = Code("121322", "DCM", "Source image for image processing operation")


def write_seg(
    path: Path, labels: LabelMap, descriptions: Sequence[Description], source: DicomSource
) -> None:
    silence_libraries()
    seg = _empty_seg(labels.grid, descriptions, source)
    frames: list[Dataset] = []
    bits = _Bits()
    for class_index, n, mask in derived.class_planes(labels, source):
        frames.append(_frame(class_index + 1, n + 1, source.slices[n]))
        bits.append(mask.T)
    if not frames:
        # A SEG must have a frame.
        frames.append(_frame(1, 1, source.slices[0]))
        bits.append(np.zeros(labels.grid.shape[:2], np.bool_))
    _number_positions(frames)
    seg.PerFrameFunctionalGroupsSequence = frames
    seg.NumberOfFrames = len(frames)
    seg.PixelData = bits.to_bytes()
    seg.SegmentsOverlap = "YES" if labels.members.sum(axis=1).max() > 1 else "NO"
    derived.save(path, seg)


class _Bits:
    """Packs frames at one bit per pixel, with no padding between frames."""

    def __init__(self) -> None:
        self._packed = bytearray()
        self._left_over = np.zeros(0, np.bool_)

    def append(self, frame: Array) -> None:
        bits = np.concatenate([self._left_over, frame.ravel()])
        whole = len(bits) // 8 * 8
        self._packed += np.packbits(bits[:whole], bitorder="little").tobytes()
        self._left_over = bits[whole:]

    def to_bytes(self) -> bytes:
        packed = bytes(self._packed) + np.packbits(self._left_over, bitorder="little").tobytes()
        return packed + b"\0" * (len(packed) % 2)


def _decimals(values: Iterable[float]) -> list[str]:
    return [format_number_as_ds(float(value)) for value in values]


def _empty_seg(grid: Grid, descriptions: Sequence[Description], source: DicomSource) -> Dataset:
    seg = highdicom.seg.Segmentation(
        source_images=[_first_image(grid, source)],
        pixel_array=np.zeros((1, grid.shape[1], grid.shape[0]), np.uint8),
        segmentation_type="BINARY",
        segment_descriptions=[_segment(n, roi) for n, roi in enumerate(descriptions)],
        series_instance_uid=uid.generate_uid(),
        series_number=derived.SERIES_NUMBER,
        sop_instance_uid=uid.generate_uid(),
        instance_number=1,
        manufacturer=derived.PRODUCT,
        manufacturer_model_name=derived.PRODUCT,
        software_versions=derived.version(),
        device_serial_number="0",
        series_description=derived.series_description(descriptions),
        content_label="SEGTRAIN",
        omit_empty_frames=False,
    )
    seg.ReferencedSeriesSequence[0].ReferencedInstanceSequence = derived.instance_references(source)
    seg.SourceImageSequence = derived.instance_references(source)
    seg.ContentCreatorName = ""  # optional now, but older readers require it
    seg.pop("DimensionOrganizationType", None)
    return seg


def _first_image(grid: Grid, source: DicomSource) -> Dataset:
    """Return a stand-in header for the first slice, with only what highdicom reads from it."""
    first = source.slices[0]
    [step_mm] = _decimals([1 / np.linalg.norm(np.linalg.inv(grid.affine)[2, :3])])
    image = derived.identity(source)
    image.update(
        item(
            SOPClassUID=uid.CTImageStorage,
            SOPInstanceUID=first.instance_uid,
            SeriesInstanceUID=source.series_uid,
            Modality=source.modality,
            Rows=grid.shape[1],
            Columns=grid.shape[0],
            ImagePositionPatient=_decimals(first.position_mm),
            ImageOrientationPatient=_decimals(first.orientation.ravel()),
            PixelSpacing=_decimals(first.spacing_mm[::-1]),
            SliceThickness=step_mm,
            SpacingBetweenSlices=step_mm,
            LossyImageCompression="01" if source.lossy else "00",
        )
    )
    return image


def _segment(class_index: int, description: Description) -> highdicom.seg.SegmentDescription:
    roi_type = description.roi_type or type_of_name(description.name)
    category, kind = SEGMENT_CODES.get(roi_type, (TISSUE, TISSUE))
    segment = highdicom.seg.SegmentDescription(
        segment_number=class_index + 1,
        segment_label=description.name,
        segmented_property_category=category,
        segmented_property_type=kind,
        algorithm_type="MANUAL",  # For the other types, highdicom wants an identification.
        display_color=highdicom.color.CIELabColor.from_rgb(*description.colour),
    )
    if description.generation != "MANUAL":
        # SEG has no "unknown" type. SEMIAUTOMATIC neither claims nor denies a person's review.
        segment.SegmentAlgorithmType = description.generation or "SEMIAUTOMATIC"
        segment.SegmentAlgorithmName = derived.algorithm_line(description)
    if description.algorithm and description.algorithm.digest:
        identification = derived.algorithm_identification(description.algorithm)
        segment.update(item(SegmentationAlgorithmIdentificationSequence=identification))
    return segment


def _code(code: Code) -> list[Dataset]:
    scheme = code.scheme_designator
    return [item(CodeValue=code.value, CodingSchemeDesignator=scheme, CodeMeaning=code.meaning)]


def _frame(segment_number: int, slice_number: int, image: Slice) -> Dataset:
    origin = derived.reference(image)
    origin.PurposeOfReferenceCodeSequence = _code(SOURCE_IMAGE)
    origin.SpatialLocationsPreserved = "YES"
    derivation = item(SourceImageSequence=[origin], DerivationCodeSequence=_code(SEGMENTATION))
    return item(
        DerivationImageSequence=[derivation],
        FrameContentSequence=[item(DimensionIndexValues=[segment_number, slice_number])],
        PlanePositionSequence=[item(ImagePositionPatient=_decimals(image.position_mm))],
        SegmentIdentificationSequence=[item(ReferencedSegmentNumber=segment_number)],
    )


def _number_positions(frames: Sequence[Dataset]) -> None:
    """Renumber each dimension index to count from 1 over the frames present, as DICOM requires."""
    contents = [frame.FrameContentSequence[0] for frame in frames]
    indices = np.array([list(content.DimensionIndexValues) for content in contents])
    ranks = [np.unique(column, return_inverse=True)[1] + 1 for column in indices.T]
    for content, values in zip(contents, np.transpose(ranks).tolist(), strict=True):
        content.DimensionIndexValues = values
