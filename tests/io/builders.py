"""Small files for the tests, written by nibabel and pydicom and not by the code under test."""

import itertools

import nibabel
import numpy as np
from hypothesis import strategies as st
from pydicom import Dataset, FileMetaDataset, uid
from scipy.spatial.transform import Rotation

from segtrain.geometry import Grid
from segtrain.labels import LabelMap

AFFINE = np.array([[-0.8, 0, 0, 30], [0, 1.2, 0, -20], [0, 0, 2.5, 7], [0, 0, 0, 1]])
AXIS_ORDERS = [
    np.column_stack([order, flips])
    for order in itertools.permutations(range(3))
    for flips in itertools.product((1, -1), repeat=3)
]

ORIGIN_LPS = np.array([-10.0, 20.0, 100.0])
AXIAL = (1, 0, 0, 0, 1, 0)
COLUMN_MM, ROW_MM, STEP_MM = 0.5, 0.75, 2.0
SERIES_UID, FRAME_UID, STUDY_UID = "1.2.3.1", "1.2.3.2", "1.2.3.3"
PATIENT_NAME, BIRTH_DATE = "Müller^Test", "19470315"


def ramp(shape=(5, 6, 4), dtype=np.int16):
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


def save_nifti(path, array, affine=AFFINE):
    nibabel.save(nibabel.Nifti1Image(array, affine, dtype=array.dtype), path)
    return path


def save_raw_nifti(path, array, *, qform=None, sform=AFFINE, byte_order="<", **fields):
    """A file with exactly these header fields, which nibabel's saving would tidy."""
    header = nibabel.Nifti1Header(endianness=byte_order)
    header.set_data_shape(array.shape)
    header.set_data_dtype(array.dtype)
    header.set_qform(qform, code=0 if qform is None else 1)
    header.set_sform(sform, code=0 if sform is None else 2)
    for name, value in {"vox_offset": 352, **fields}.items():
        header[name] = value
    voxels = array.astype(header.get_data_dtype()).tobytes(order="F")
    path.write_bytes(header.binaryblock + bytes(4) + voxels)
    return path


def exclusive_labels(codes, grid, classes):
    return LabelMap(codes.astype(np.uint8), grid, np.eye(classes + 1, dtype=bool)[:, 1:])


@st.composite
def grids(draw):
    """Any rotation, handedness, spacing and shear."""
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    axes = Rotation.from_quat(random.normal(size=4)).as_matrix() * random.choice([-1, 1], 3)
    axes[:, 2] += draw(st.sampled_from([0, 1e-3, 0.3])) * axes[:, 1]
    affine = np.eye(4)
    affine[:3] = np.column_stack([axes * random.uniform(0.2, 8, 3), random.uniform(-300, 300, 3)])
    return Grid(draw(st.tuples(*[st.integers(1, 7)] * 3)), affine)


def item(**attributes):
    dataset = Dataset()
    dataset.update({name: value for name, value in attributes.items() if value is not None})
    return dataset


def decimals(values):
    return [f"{value:.8f}" for value in np.ravel(values)]


def dicom(**attributes):
    defaults = {
        "SpecificCharacterSet": "ISO_IR 100",
        "PatientName": PATIENT_NAME,
        "PatientBirthDate": BIRTH_DATE,
        "PatientID": "007",
        "StudyInstanceUID": STUDY_UID,
        "FrameOfReferenceUID": FRAME_UID,
        "SeriesInstanceUID": SERIES_UID,
        "SOPInstanceUID": uid.generate_uid(),
    }
    dataset = item(**defaults | attributes)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return dataset


def save(dataset, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def image(pixels, position, **attributes):
    """A CT image of (row, column) pixels. An attribute of None is left out."""
    defaults = {
        "SOPClassUID": uid.CTImageStorage,
        "Modality": "CT",
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "ImagePositionPatient": decimals(position),
        "ImageOrientationPatient": decimals(AXIAL),
        "PixelSpacing": [ROW_MM, COLUMN_MM],
        "SliceThickness": 7,
        "Rows": pixels.shape[-2],
        "Columns": pixels.shape[-1],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 8 * pixels.itemsize,
        "BitsStored": 8 * pixels.itemsize,
        "HighBit": 8 * pixels.itemsize - 1,
        "PixelRepresentation": int(pixels.dtype.kind == "i"),
        "PixelData": pixels.tobytes(),
    }
    return dicom(**defaults | attributes)


def images(array, heights_mm=None, direction=(0, 0, 1), **attributes):
    """A series for an (i, j, k) array."""
    heights_mm = STEP_MM * np.arange(array.shape[2]) if heights_mm is None else heights_mm
    return [
        image(plane, ORIGIN_LPS + height * np.array(direction), **attributes)
        for plane, height in zip(array.T, heights_mm, strict=True)
    ]


def pet_attributes(drug=(), **attributes):
    """The attributes of a PET in which 1 SUV is 1000 Bq/ml. `drug` overrides the tracer's."""
    injection = {
        "RadiopharmaceuticalStartTime": "110000",
        "RadionuclideTotalDose": 140e6,
        "RadionuclideHalfLife": 3600,
    }
    return {
        "SOPClassUID": uid.PositronEmissionTomographyImageStorage,
        "Modality": "PT",
        "Units": "BQML",
        "CorrectedImage": ["DECY", "ATTN", "SCAT"],
        "DecayCorrection": "START",
        "SeriesDate": "20200102",
        "SeriesTime": "120000",
        "PatientWeight": 70,
        "RadiopharmaceuticalInformationSequence": [item(**injection | dict(drug))],
    } | attributes


def save_all(datasets, folder, prefix=""):
    for n, dataset in enumerate(datasets):
        save(dataset, folder / f"{prefix}{n}.dcm")
    return folder


def save_series(folder, array, heights_mm=None, **options):
    return save_all(images(array, heights_mm, **options), folder)


def series_affine(step_mm=STEP_MM):
    affine = np.diag([-COLUMN_MM, -ROW_MM, step_mm, 1])
    affine[:3, 3] = ORIGIN_LPS * [-1, -1, 1]
    return affine


def functional_groups(positions, orientation=AXIAL, **measures):
    measures = {"PixelSpacing": [ROW_MM, COLUMN_MM], **measures}
    shared = item(
        PlaneOrientationSequence=[item(ImageOrientationPatient=decimals(orientation))],
        PixelMeasuresSequence=[item(**measures)],
    )
    return {
        "NumberOfFrames": len(positions),
        "SharedFunctionalGroupsSequence": [shared],
        "PerFrameFunctionalGroupsSequence": [
            item(PlanePositionSequence=[item(ImagePositionPatient=decimals(each))])
            for each in positions
        ],
        **dict.fromkeys(("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing")),
    }


def enhanced(array, order):
    groups = functional_groups([to_lps((0, 0, k)) for k in order])
    return image(array.T[order], ORIGIN_LPS, SOPClassUID=uid.EnhancedCTImageStorage, **groups)


def to_lps(indices):
    return ORIGIN_LPS + np.multiply(indices, (COLUMN_MM, ROW_MM, STEP_MM))


def rectangle(i, j, k):
    """The contour around the voxels [i[0]:i[1], j[0]:j[1], k] of the default series."""
    corners = [(i[0], j[0]), (i[1], j[0]), (i[1], j[1]), (i[0], j[1])]
    return to_lps([(a - 0.5, b - 0.5, k) for a, b in corners])


def rtstruct(rois, frame_uid=FRAME_UID, series_uid="1.9"):
    """`rois` maps names to contours. Their slice references match no image."""
    stale = item(ReferencedSOPClassUID=uid.CTImageStorage, ReferencedSOPInstanceUID="1.9.9")
    study = item(RTReferencedSeriesSequence=[item(SeriesInstanceUID=series_uid)])

    def contour(points):
        return item(
            ContourImageSequence=[stale],
            ContourGeometricType="CLOSED_PLANAR",
            ContourData=decimals(points),
        )

    return dicom(
        SOPClassUID=uid.RTStructureSetStorage,
        Modality="RTSTRUCT",
        SeriesInstanceUID="1.2.3.8",
        ReferencedFrameOfReferenceSequence=[
            item(FrameOfReferenceUID=frame_uid, RTReferencedStudySequence=[study])
        ],
        StructureSetROISequence=[
            item(ROINumber=10 + n, ROIName=name, ReferencedFrameOfReferenceUID=frame_uid)
            for n, name in enumerate(rois)
        ],
        ROIContourSequence=[
            item(ReferencedROINumber=10 + n, ContourSequence=[contour(each) for each in contours])
            for n, contours in enumerate(rois.values())
        ],
    )


def seg(names, frames, orientation=AXIAL, step_mm=STEP_MM, **attributes):
    """A binary SEG. `frames` holds a segment number, a position and (row, column) pixels each."""
    numbers, positions, planes = zip(*frames, strict=True)
    groups = functional_groups(positions, orientation, SpacingBetweenSlices=step_mm)
    for group, number in zip(groups["PerFrameFunctionalGroupsSequence"], numbers, strict=True):
        group.SegmentIdentificationSequence = [item(ReferencedSegmentNumber=number)]
    defaults = {
        "SOPClassUID": uid.SegmentationStorage,
        "Modality": "SEG",
        "SeriesInstanceUID": "1.2.3.9",
        "SegmentationType": "BINARY",
        "SegmentSequence": [item(SegmentNumber=n, SegmentLabel=s) for n, s in enumerate(names, 1)],
        "BitsAllocated": 1,
        "BitsStored": 1,
        "HighBit": 0,
        "PixelData": np.packbits(np.array(planes, bool), bitorder="little").tobytes(),
    }
    return image(np.array(planes, np.uint8), ORIGIN_LPS, **groups | defaults | attributes)
