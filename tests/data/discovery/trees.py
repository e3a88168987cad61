"""Helpers that build small folders of scans for the discovery tests."""

import json

import nibabel as nib
import numpy as np
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, RTStructureSetStorage, generate_uid

from segtrain.config import load_config
from segtrain.data.discovery.finder import find_cases


def touch(root, *names):
    """Create empty files. They are enough, because finding cases reads no voxels."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def find(root, **settings):
    return find_cases(load_config({"data": {"root": root, **settings}}).data)


def ids(dataset):
    return [case.id for case in dataset.cases]


def said(dataset, severity):
    return [str(finding) for finding in dataset.findings if finding.severity == severity]


def write_image(path, size=6):
    _save(path, np.random.default_rng(0).normal(size=(size, size, 3)).astype(np.float32))


def write_labels(path, values=(1,), row=0):
    array = np.zeros((6, 6, 3), np.uint8)
    array[: len(values), row, 0] = values
    _save(path, array)


def _save(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(array, np.diag([-1.0, -1.0, 1.0, 1.0])), path)


def write_series(folder, modality="CT", slices=3):
    """Write a DICOM series on the grid of `write_labels`."""
    series = generate_uid(entropy_srcs=[str(folder), modality])
    for index in range(slices):
        image = _dicom(CTImageStorage, modality, series)
        image.ImagePositionPatient = [0, 0, index]
        image.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
        image.PixelSpacing = [1, 1]
        image.set_pixel_data(np.full((6, 6), index, np.int16), "MONOCHROME2", 16)
        _save_dicom(folder / f"{modality}.{index}.dcm", image)


def write_rtstruct(path, name="GTV"):
    structures = _dicom(RTStructureSetStorage, "RTSTRUCT", generate_uid())
    roi, outline, contour = Dataset(), Dataset(), Dataset()
    roi.ROINumber, roi.ROIName = 1, name
    roi.ReferencedFrameOfReferenceUID = structures.FrameOfReferenceUID
    contour.ContourGeometricType, contour.NumberOfContourPoints = "CLOSED_PLANAR", 3
    contour.ContourData = [0.5, 0.5, 1, 4.5, 0.5, 1, 0.5, 4.5, 1]
    outline.ReferencedROINumber, outline.ContourSequence = 1, [contour]
    structures.StructureSetROISequence, structures.ROIContourSequence = [roi], [outline]
    _save_dicom(path, structures)


def _dicom(sop_class, modality, series):
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    dataset.SOPClassUID, dataset.SOPInstanceUID = sop_class, generate_uid()
    dataset.Modality, dataset.SeriesInstanceUID = modality, series
    dataset.StudyInstanceUID, dataset.FrameOfReferenceUID = "1.2.3", "1.2.4"
    return dataset


def _save_dicom(path, dataset):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
