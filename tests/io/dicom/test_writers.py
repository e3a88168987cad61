from types import SimpleNamespace

import highdicom
import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path as Polygon
from numpy.testing import assert_allclose, assert_array_equal

from segtrain import io
from segtrain.errors import InputError
from segtrain.io.descriptions import Algorithm
from segtrain.io.dicom.polygons import trace_outlines
from segtrain.labels import LabelMap
from tests.io import builders
from tests.io.builders import grids, ramp, save_series

FORMATS = ["seg", "rtstruct"]
# Two classes that overlap, and one that is always empty.
MEMBERS = np.array([[0, 0, 0], [1, 0, 0], [0, 0, 1], [1, 0, 1]], bool)
CLASSES = [("liver", 1), ("absent", 2), ("腫瘍", 7)]


def write(folder, scan, format, share=0.5, seed=0):
    random, grid = np.random.default_rng(seed), scan.volume.grid
    codes = random.integers(1, 4, grid.shape, np.uint8) * (random.random(grid.shape) < share)
    labels = LabelMap(codes, grid, MEMBERS)
    [path] = io.write_mask(folder / f"m{io.SUFFIXES[format]}", labels, CLASSES, scan.source, format)
    return path, np.moveaxis(MEMBERS[codes], -1, 0)


def read(path, scan):
    mask = io.read_mask(path, scan.volume.grid, scan.source)
    assert [segment.name for segment in mask.segments] == [name for name, _ in CLASSES]
    assert mask.warnings == mask.notes == ()
    return np.array([segment.fill() for segment in mask.segments])


@pytest.mark.parametrize("format", FORMATS)
@given(grid=grids(), share=st.sampled_from([0.8, 0.1, 0, 1]), seed=st.integers(0, 99))
def test_any_mask_on_any_series_survives(tmp_path_factory, format, grid, share, seed):
    folder = tmp_path_factory.mktemp("series")
    axes = grid.affine[:3, :3].T
    save_series(
        folder,
        ramp(grid.shape),
        range(grid.shape[2]),
        direction=axes[2],
        ImageOrientationPatient=builders.decimals(axes[:2] / grid.spacing_mm[:2, None]),
        PixelSpacing=builders.decimals(grid.spacing_mm[1::-1]),
    )
    scan = io.read_scan(folder)
    path, expected = write(folder, scan, format, share, seed)
    assert_array_equal(read(path, scan), expected)


@given(seed=st.integers(0, 999), share=st.sampled_from([0.5, 0.8, 0.95]))
def test_outlines_fill_right_for_a_reader_that_knows_no_holes(seed, share):
    mask = np.random.default_rng(seed).random((14, 12)) < share
    centres = np.argwhere(np.ones_like(mask))
    covered = sum(Polygon(outline).contains_points(centres) for outline in trace_outlines(mask))
    assert_array_equal(covered.reshape(mask.shape), mask)


@pytest.mark.parametrize("enhanced", [False, True])
def test_highdicom_finds_each_frame_by_its_source(tmp_path, enhanced):
    series = [builders.enhanced(ramp(), [3, 2, 1, 0])] if enhanced else builders.images(ramp())
    path, expected = write(tmp_path, io.read_scan(builders.save_all(series, tmp_path)), "seg")
    seg, uids = highdicom.seg.segread(path), [image.SOPInstanceUID for image in series]
    if enhanced:
        pixels = seg.get_pixels_by_source_frame(uids[0], [4, 3, 2, 1])
    else:
        pixels = seg.get_pixels_by_source_instance(uids)
    assert_array_equal(pixels.T, expected)
    assert {segment.SegmentAlgorithmType for segment in seg.SegmentSequence} == {"AUTOMATIC"}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("heights", [[0, 5, 10, 20], [0, 3, 7, 11]])
def test_output_lands_on_the_original_slices_of_its_patient(tmp_path, format, heights):
    series = builders.images(ramp(), heights)
    scan = io.read_scan(builders.save_all(series, tmp_path))
    path, expected = write(tmp_path, scan, format)
    written = pydicom.dcmread(path)
    for name in ("PatientName", "PatientID", "StudyInstanceUID", "FrameOfReferenceUID"):
        assert written[name].value == series[0][name].value
    if format == "seg":
        places = [
            (
                f.DerivationImageSequence[0].SourceImageSequence[0],
                f.PlanePositionSequence[0].ImagePositionPatient,
            )
            for f in written.PerFrameFunctionalGroupsSequence
        ]
    else:
        assert written.StructureSetROISequence[0].ROIGenerationAlgorithm == "AUTOMATIC"
        contours = written.ROIContourSequence[0].ContourSequence
        places = [(each.ContourImageSequence[0], each.ContourData) for each in contours]
    assert {(image.ReferencedSOPInstanceUID, point[2]) for image, point in places} == {
        (image.SOPInstanceUID, image.ImagePositionPatient[2]) for image in series
    }
    slices = np.rint(np.array(heights) / scan.volume.grid.spacing_mm[2]).astype(int)
    assert_allclose(read(path, scan)[..., slices], expected[..., slices])


@pytest.mark.parametrize("format", FORMATS)
def test_a_sparse_or_invalid_identity_is_made_valid(tmp_path, format):
    absent = dict.fromkeys(["PatientName", "PatientID", "StudyInstanceUID", "FrameOfReferenceUID"])
    for file in save_series(tmp_path, ramp(), PatientSex="U", **absent).iterdir():
        file.write_bytes(file.read_bytes().replace(builders.BIRTH_DATE.encode(), b"REMOVED "))
    written = pydicom.dcmread(write(tmp_path, io.read_scan(tmp_path), format)[0])
    assert written.PatientName == written.PatientBirthDate == written.PatientSex == ""
    assert written.StudyInstanceUID.is_valid
    assert written.FrameOfReferenceUID.is_valid


def test_a_series_with_no_uids_cannot_be_referred_to(tmp_path):
    scan = io.read_scan(save_series(tmp_path, ramp(), SeriesInstanceUID=None))
    with pytest.raises(InputError, match="UIDs"):
        io.check_writable(scan.source, "seg")


@pytest.mark.parametrize("format", FORMATS)
def test_no_two_classes_share_a_label(tmp_path, format):
    scan = io.read_scan(save_series(tmp_path, ramp()))
    names = [
        "肝" * 63 + "左",
        "肝" * 63 + "右",
        "a\\b",
        "a_b",
        *("x" * 60 + n + "y" * 30 for n in "12"),
    ]
    labels = builders.exclusive_labels(np.zeros((5, 6, 4), np.uint8), scan.volume.grid, 6)
    classes = [(name, value) for value, name in enumerate(names, start=1)]
    written = pydicom.dcmread(
        io.write_mask(tmp_path / "m", labels, classes, scan.source, format)[0]
    )
    if format == "seg":
        found = [segment.SegmentLabel for segment in written.SegmentSequence]
    else:
        found = [roi.ROIName for roi in written.StructureSetROISequence]
    assert found[:4] == [*names[:2], "a_b_2", "a_b"]
    assert len(set(found)) == 6
    assert max(map(len, found)) == 64


def test_an_ensemble_is_named_by_its_members_and_keeps_its_digest_whole(tmp_path):
    names = {"0123abcd": "肝" * 40, "4567cdef": "a\\b"}
    models = [SimpleNamespace(name=name, digest=digest) for digest, name in names.items()]
    algorithm = Algorithm.of(models)
    assert algorithm == Algorithm.of(models[::-1])
    assert algorithm.digest not in (*names, Algorithm.of(models[:1] * 2).digest)
    scan = io.read_scan(save_series(tmp_path, ramp()))
    labels = builders.exclusive_labels(np.ones((5, 6, 4)), scan.volume.grid, 1)
    io.write_mask(tmp_path / "m", labels, CLASSES[:1], scan.source, "seg", algorithm=algorithm)
    [segment] = pydicom.dcmread(tmp_path / "m").SegmentSequence
    [identification] = segment.SegmentationAlgorithmIdentificationSequence
    assert identification.AlgorithmParameters == f"a_b=4567cdef,{'肝' * 40}=0123abcd"
    assert f" {algorithm.digest} (segtrain " in segment.SegmentAlgorithmName
    assert len(segment.SegmentAlgorithmName.encode()) <= 64
