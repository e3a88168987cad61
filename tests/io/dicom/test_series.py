import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pydicom import dcmwrite, uid
from pydicom.encaps import encapsulate

from segtrain.errors import InputError
from segtrain.io import read_scan
from tests.io import builders
from tests.io.builders import images, item, ramp, save, save_all, save_series, series_affine


def assert_plain(path, array=None):
    scan = read_scan(path)
    assert_array_equal(scan.volume.array[0], ramp() if array is None else array)
    assert_allclose(scan.volume.grid.affine, series_affine(), atol=1e-6)
    assert scan.warnings == ()
    return scan


def assert_refused(path, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        read_scan(path)
    assert "ller^" not in str(refusal.value)
    assert builders.BIRTH_DATE not in str(refusal.value)


def test_slices_are_sorted_by_position_among_unrelated_files(tmp_path):
    for image, name, n in zip(
        images(ramp()), ["z", "b/a", "b/c/d", "a"], [2, 4, 1, 3], strict=True
    ):
        image.InstanceNumber = n
        save(image, tmp_path / name)
    save(builders.dicom(SOPClassUID=uid.MediaStorageDirectoryStorage), tmp_path / "DICOMDIR")
    save(builders.dicom(SOPClassUID=uid.BasicTextSRStorage, Modality="SR"), tmp_path / "report")
    save(builders.rtstruct({"a": []}), tmp_path / "RS.dcm")
    for name in ("notes.txt", "notes.dcm", "._z"):
        (tmp_path / name).write_text("not DICOM " * 30)
    shutil.copy(tmp_path / "z", tmp_path / "z copy")
    scan = assert_plain(tmp_path)
    assert (scan.modality, scan.volume.array.dtype) == ("ct", np.int16)
    assert "ller^" not in repr(scan.source)


@pytest.mark.parametrize(
    "other",
    [
        {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]},
        {
            "ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"],
            "SeriesInstanceUID": builders.SERIES_UID,
        },
        {"SeriesDescription": "3-plane Localizer"},
        {"SOPClassUID": uid.SecondaryCaptureImageStorage, "ImagePositionPatient": None},
        {"SOPClassUID": uid.RTDoseStorage, "Modality": "RTDOSE"},
    ],
)
def test_files_that_are_not_scans_are_skipped(tmp_path, other):
    save_all(images(ramp((3, 3, 2)), **{"SeriesInstanceUID": "1.5"} | other), tmp_path, "other")
    assert_plain(save_series(tmp_path, ramp()))


def test_a_selector_chooses_among_several_series(tmp_path):
    save_series(tmp_path, ramp(), SeriesDescription="Venous")
    pet = images(-ramp(), SeriesInstanceUID="1.5", Modality="PT", SeriesDescription="Venous late")
    save_all(pet, tmp_path, "pet")
    assert_refused(tmp_path, r"(?s)1\.2\.3\.1  CT  'Venous'  4 files.*1\.5  PT.*#SELECTOR")
    for selector, sign in {"1.2.3.1": 1, "ct": 1, "venous": 1, "PET": -1, "late": -1}.items():
        assert_plain(tmp_path.with_name(f"{tmp_path.name}#{selector}"), sign * ramp())
    assert_refused(tmp_path.with_name(f"{tmp_path.name}#ven"), "several series")
    assert_refused(tmp_path.with_name(f"{tmp_path.name}#MR"), "no series that matches #MR")


def test_rounded_positions_give_the_true_step(tmp_path):
    scan = read_scan(save_series(tmp_path, ramp((2, 2, 41)), (0.625 * np.arange(41)).round(2)))
    assert_allclose(scan.volume.grid.affine, series_affine(0.625))
    assert scan.warnings == ()


@pytest.mark.parametrize("heights", [[0, 2, 6, 8], [0, 5, 10, 20, 30, 40], [0, 3, 6, 10, 14]])
def test_uneven_steps_are_resampled_by_true_position(tmp_path, heights):
    array = np.broadcast_to(10 * np.array(heights, np.int16), (3, 2, len(heights)))
    scan = read_scan(save_series(tmp_path, array, heights))
    grid = scan.volume.grid
    z = grid.to_world([(0, 0, k) for k in range(grid.shape[2])])[:, 2] - builders.ORIGIN_LPS[2]
    assert_allclose(scan.volume.array[0, 0, 0], 10 * z, atol=1e-3)
    assert_allclose(z[[0, -1]], [0, heights[-1]], atol=1e-6)
    assert grid.spacing_mm[2] <= np.diff(heights).min()
    assert "uneven" in scan.warnings[0]


def test_gantry_tilt_shears_the_affine(tmp_path):
    down = np.array([0, np.cos(0.3), -np.sin(0.3)])
    orientation = builders.decimals([1, 0, 0, *down])
    grid = read_scan(save_series(tmp_path, ramp(), ImageOrientationPatient=orientation)).volume.grid
    expected = builders.to_lps((4, 0, 3)) + 5 * builders.ROW_MM * down
    assert_allclose(grid.to_world((4, 5, 3)), expected * [-1, -1, 1], atol=1e-5)


def test_each_slice_has_its_own_rescale(tmp_path):
    series = images(ramp(), Modality="PT", PhotometricInterpretation="MONOCHROME1")
    for k, image in enumerate(series):
        image.RescaleSlope, image.RescaleIntercept = 0.25 * (k + 1), -k
    expected = ramp() * 0.25 * np.arange(1, 5) - np.arange(4)
    assert assert_plain(save_all(series, tmp_path), expected).modality == "pet"


def test_unsigned_ct_stays_in_16_bits(tmp_path):
    save_series(tmp_path, ramp(dtype=np.uint16), RescaleSlope=1, RescaleIntercept=-1024)
    assert assert_plain(tmp_path, ramp() - 1024).volume.array.dtype == np.int16


def test_signed_12_bits_in_16(tmp_path):
    values = 30 * ramp() - 2000
    assert_plain(save_series(tmp_path, values & 0xFFF | 0x4000, BitsStored=12, HighBit=11), values)


@pytest.mark.parametrize("compress", [False, True])
def test_enhanced_frames_in_any_order(tmp_path, compress):
    order = [2, 0, 3, 1]
    dataset = builders.enhanced(ramp(), order)
    for k, group in zip(order, dataset.PerFrameFunctionalGroupsSequence, strict=True):
        group.PixelValueTransformationSequence = [item(RescaleSlope=k + 1, RescaleIntercept=0)]
    if compress:
        dataset.compress(uid.RLELossless, encoding_plugin="pydicom")
    assert_plain(save(dataset, tmp_path / "IM"), ramp() * [1, 2, 3, 4])
    assert_plain(tmp_path, ramp() * [1, 2, 3, 4])


@pytest.mark.parametrize(
    "syntax", ["JPEGLosslessProcess14_1", "JPEGLSLossless", "JPEG2000Lossless", "RLELossless"]
)
def test_compressed_pixels(tmp_path, syntax):
    import gdcm

    array = ramp((40, 36, 3), np.uint16)
    for file in save_series(tmp_path, array).iterdir():
        reader, change = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax()
        reader.SetFileName(str(file))
        assert reader.Read()
        change.SetTransferSyntax(gdcm.TransferSyntax(getattr(gdcm.TransferSyntax, syntax)))
        change.SetInput(reader.GetImage())
        assert change.Change()
        writer = gdcm.ImageWriter()
        writer.SetFileName(str(file))
        writer.SetFile(reader.GetFile())
        writer.SetImage(change.GetOutput())
        assert writer.Write()
    assert_plain(tmp_path, array)


@pytest.mark.parametrize(
    "syntax",
    [uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian, uid.ExplicitVRBigEndian],
)
def test_other_encodings(tmp_path, syntax):
    array = ramp((40, 36, 3))
    for n, image in enumerate(images(array.astype("<i2" if syntax.is_little_endian else ">i2"))):
        image.file_meta.TransferSyntaxUID = syntax
        dcmwrite(tmp_path / str(n), image, enforce_file_format=True)
    assert_plain(tmp_path, array)


@pytest.mark.parametrize("implicit", [True, False])
def test_no_preamble_and_few_tags(tmp_path, implicit):
    absent = dict.fromkeys(["SeriesInstanceUID", "SOPInstanceUID", "Modality", "ImageType"])
    for n, image in enumerate(images(ramp(), **absent)):
        del image.file_meta
        image.save_as(tmp_path / str(n), implicit_vr=implicit)
    assert assert_plain(tmp_path).modality is None


def test_values_that_break_the_standard_are_forgiven_silently(tmp_path):
    for file in save_series(tmp_path, ramp()).iterdir():
        file.write_bytes(
            file.read_bytes().replace(b"1.2.3.3", b"1.02.x3").replace(b"IR 100", b"IR 999")
        )
    assert_plain(tmp_path)


def test_one_file_of_a_series_is_one_slice_with_a_warning(tmp_path):
    scan = read_scan(save_series(tmp_path, ramp()) / "0.dcm")
    assert_array_equal(scan.volume.array[0], ramp()[:, :, :1])
    assert_allclose(scan.volume.grid.affine, series_affine(7))
    assert "give its folder" in scan.warnings[0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"ImagePositionPatient": list(builders.ORIGIN_LPS)}, "several images at one position"),
        ({"ImagePositionPatient": list(builders.to_lps((4, 0, 2)))}, "shifted sideways"),
        ({"ImagePositionPatient": ""}, r"2\.dcm has no valid ImagePositionPatient"),
        ({"ImageOrientationPatient": [0, 1, 0, 0, 0, -1]}, r"mixed orientations.*2\.dcm"),
        ({"ImageOrientationPatient": [0] * 6}, "no valid ImageOrientationPatient"),
        ({"PixelSpacing": [1, 1]}, "mixed pixel spacings"),
        ({"Rows": 3}, "mixed sizes"),
        ({"PixelData": bytes(10)}, "truncated"),
        ({"NumberOfFrames": 2}, "position for each"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "MOSAIC"]}, "mosaic"),
    ],
)
def test_one_wrong_slice_is_refused(tmp_path, change, cause):
    series = images(ramp())
    series[2].update(change)
    assert_refused(save_all(series, tmp_path), cause)


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"heights_mm": [0, 0, 2, 2], "SOPInstanceUID": "1.1"}, "several images at one position"),
        ({"PhotometricInterpretation": "RGB", "SamplesPerPixel": 3}, "colour"),
        ({"ImageType": "LOCALIZER"}, "only localisers"),
        ({"Rows": 40000, "Columns": 40000}, "limit"),
    ],
)
def test_a_wrong_series_is_refused(tmp_path, attributes, cause):
    assert_refused(save_series(tmp_path, ramp(), **attributes), cause)


def test_a_last_slice_truncated_anywhere_is_never_dropped_silently(tmp_path):
    file = save_series(tmp_path, ramp((5, 6, 2))) / "1.dcm"
    content = file.read_bytes()
    for length in range(0, len(content), 5):
        file.write_bytes(content[:length])
        assert_refused(tmp_path, r"1\.dcm is damaged")


def test_corrupt_compressed_pixels_are_refused(tmp_path):
    [image] = images(ramp((5, 6, 1)), PixelData=encapsulate([bytes(80)]))
    image.file_meta.TransferSyntaxUID = uid.RLELossless
    assert_refused(save(image, tmp_path / "IM"), "RLE Lossless")


def test_a_file_that_is_not_an_image_is_refused(tmp_path):
    assert_refused(tmp_path, "holds no image")
    assert_refused(save(builders.rtstruct({"a": []}), tmp_path / "RS"), "is a DICOM mask")


def test_threads_can_read_concurrently(tmp_path):
    folders = [save_series(tmp_path / str(n), ramp() + n) for n in range(8)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(assert_plain, folders, [ramp() + n for n in range(8)]))
