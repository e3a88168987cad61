import gc
import gzip
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from numpy.testing import assert_allclose, assert_array_equal

from segtrain.errors import InputError
from segtrain.io import read_mask, read_scan, scan_files, write_image
from tests.io.builders import AFFINE, ramp, save_nifti

NAMES = ["a.nrrd", "a.nhdr", "a.mha", "a.mhd"]


def save_itk(path, array, compress=False):
    nifti = save_nifti(path.with_name("plain.nii"), array)
    sitk.WriteImage(sitk.ReadImage(nifti), path, compress)
    return path


def save_nrrd(path, fields, dimension=3, encoding="raw", pack=bytes):
    header = f"NRRD0004\ntype: short\ndimension: {dimension}\nendian: little\nencoding: {encoding}"
    path.write_bytes(f"{header}\n{fields}\n\n".encode() + pack(ramp().tobytes(order="F")))
    return path


@pytest.mark.parametrize("name", NAMES)
def test_equals_the_nifti_that_it_was_made_from(tmp_path, name):
    scan = read_scan(save_itk(tmp_path / name, ramp()))
    gc.collect()
    assert_array_equal(scan.volume.array[0], ramp())
    assert_allclose(scan.volume.grid.affine, AFFINE, atol=1e-5)
    assert scan.warnings == ()
    assert len(scan_files(tmp_path / name)) == (2 if "hd" in name else 1)


@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
def test_capitals_and_a_fourth_axis(tmp_path, suffix):
    array = ramp((5, 6, 4, 2))
    path = save_itk(tmp_path / f"a{suffix}", array).rename(tmp_path / f"É{suffix.upper()}")
    assert_array_equal(read_scan(path).volume.array, np.moveaxis(array, -1, 0))


def test_nrrd_in_ras(tmp_path):
    space = "space: RAS\nspace directions: (-0.8,0,0) (0,1.2,0) (0,0,2.5)\nspace origin: (30,-20,7)"
    scan = read_scan(save_nrrd(tmp_path / "a.nrrd", f"sizes: 5 6 4\n{space}"))
    assert_allclose(scan.volume.grid.affine, AFFINE)


def test_nrrd_with_no_space_warns(tmp_path):
    scan = read_scan(save_nrrd(tmp_path / "a.nrrd", "sizes: 5 6 4\nspacings: 1 2 3"))
    assert_allclose(scan.volume.grid.spacing_mm, [1, 2, 3])
    assert "no orientation" in scan.warnings[0]


def test_a_huge_header_is_refused(tmp_path):
    with pytest.raises(InputError, match="limit"):
        read_scan(save_nrrd(tmp_path / "a.nrrd", "sizes: 30000 30000 30000"))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("kept", [0, 0.8])
def test_truncated_files_are_refused(tmp_path, name, compress, kept):
    voxels = scan_files(save_itk(tmp_path / name, ramp((20, 20, 20)), compress))[-1]
    voxels.write_bytes(voxels.read_bytes()[: int(kept * voxels.stat().st_size)])
    with pytest.raises(InputError, match=f"{name} is damaged"):
        read_scan(tmp_path / name)


@pytest.mark.parametrize("name", [*NAMES, "a.nii.gz"])
@pytest.mark.parametrize("zeroed", [0.5, 0.01])
def test_a_compressed_file_that_ends_in_zeros_is_refused(tmp_path, name, zeroed):
    array = np.random.default_rng(0).integers(1, 1000, (40, 40, 20), np.int16)
    path = save_itk(tmp_path / name, array, compress=True)
    assert_array_equal(read_scan(path).volume.array[0], array)
    voxels = scan_files(path)[-1]
    raw = voxels.read_bytes()
    voxels.write_bytes(raw[: -int(zeroed * len(raw))].ljust(len(raw), b"\0"))
    with pytest.raises(InputError, match=f"{name} is damaged"):
        read_scan(path)


@pytest.mark.parametrize("name", ["a.nrrd", "a.mha"])
def test_a_stream_that_inflates_to_many_chunks_is_accepted(tmp_path, name):
    array = np.zeros((200, 200, 100), np.uint8)
    array[-1, -1, -1] = 7
    assert read_scan(save_itk(tmp_path / name, array, compress=True)).volume.array.sum() == 7


def test_gzip_in_two_members_after_a_skipped_line(tmp_path):
    def pack(raw):
        return b"skipped\n" + gzip.compress(raw[:100]) + gzip.compress(raw[100:]) + b"\n"

    path = save_nrrd(tmp_path / "a.nrrd", "sizes: 5 6 4\nline skip: 1", encoding="gzip", pack=pack)
    assert_array_equal(read_scan(path).volume.array[0], ramp())


IN_RAS = "sizes: 5 6 4\nspace: RAS\nspace directions: (-0.8,0,0) (0,1.2,0) (0,0,2.5)"
IN_RAS += "\nspace origin: (30,-20,7)"


@pytest.mark.parametrize(
    ("unit", "mm"), [("microns", 1e-3), ("µm", 1e-3), ("cm", 10), ("m", 1000), ("mm", 1), ("", 1)]
)
def test_nrrd_space_units(tmp_path, unit, mm):
    units = f'space units: "{unit}" "{unit}" "{unit}"'
    scan = read_scan(save_nrrd(tmp_path / "a.nrrd", f"{IN_RAS}\n{units}"))
    assert_allclose(scan.volume.grid.affine[:3], AFFINE[:3] * mm)
    assert scan.warnings == ()


def test_units_by_axis_and_unknown_units(tmp_path):
    fields = 'sizes: 5 6 4\nspacings: 1 2 3\nunits: "cm" "cm" "mm"'
    assert_allclose(
        read_scan(save_nrrd(tmp_path / "a.nrrd", fields)).volume.grid.spacing_mm, [10, 20, 3]
    )
    scan = read_scan(save_nrrd(tmp_path / "a.nrrd", f'{IN_RAS}\nspace units: "px" "px" "px"'))
    assert_allclose(scan.volume.grid.affine, AFFINE)
    assert "unit is unknown" in scan.warnings[0]
    with pytest.raises(InputError, match="no known unit of length"):
        read_scan(save_nrrd(tmp_path / "a.nrrd", f'{IN_RAS}\nspace units: "ft" "ft" "ft"'))


@pytest.mark.parametrize(("unit", "mm"), [("um", 1e-3), ("cm", 10), ("?", 1)])
def test_metaimage_distance_units(tmp_path, unit, mm):
    path = save_itk(tmp_path / "a.mha", ramp())
    path.write_bytes(
        path.read_bytes().replace(b"DimSize", f"DistanceUnits = {unit}\nDimSize".encode())
    )
    assert_allclose(read_scan(path).volume.grid.affine[:3], AFFINE[:3] * mm, rtol=1e-6)


@pytest.mark.parametrize(
    ("space", "x", "y"), [("RAST", 1, 1), ("left-anterior-superior-time", -1, 1), ("LPST", -1, -1)]
)
def test_a_space_with_time_keeps_left_and_right(tmp_path, space, x, y):
    directions = f"({-0.8 * x},0,0,0) (0,{1.2 * y},0,0) (0,0,2.5,0) (0,0,0,1)"
    fields = f"sizes: 5 6 2 2\nspace: {space}\nspace directions: {directions}"
    fields += f'\nspace origin: ({30 * x},{-20 * y},7,0)\nspace units: "mm" "mm" "mm" "s"'
    scan = read_scan(save_nrrd(tmp_path / "a.nrrd", fields, dimension=4))
    assert_allclose(scan.volume.grid.affine, AFFINE)
    assert scan.warnings == ()


@pytest.mark.parametrize("name", ["m.nrrd", "m.nii"])
def test_a_mask_aligns_whether_or_not_its_tool_applied_the_unit(tmp_path, name):
    image = save_nrrd(tmp_path / "a.nrrd", f'{IN_RAS}\nspace units: "um" "um" "um"')
    scan, path = read_scan(image), tmp_path / name
    for write in (
        lambda: sitk.WriteImage(sitk.ReadImage(image), path),
        lambda: write_image(path, scan.volume, scan.source),
    ):
        write()
        mask = read_mask(path, scan.volume.grid, scan.source)
        assert_array_equal(mask.values.array, ramp())


@pytest.mark.parametrize("shape", [(5, 6), (5, 6, 1)])
@pytest.mark.parametrize("names", [("a.nii", "m.nii"), ("a.nrrd", "m.nii"), ("a.mha", "m.nrrd")])
def test_what_is_written_for_one_slice_has_the_scans_dimensions(tmp_path, shape, names):
    image, output = (tmp_path / name for name in names)
    scan = read_scan(save_itk(image, ramp(shape)))
    write_image(output, scan.volume, scan.source)
    assert_array_equal(sitk.GetArrayFromImage(sitk.ReadImage(output)).T, ramp(shape), strict=True)
    assert read_scan(output).volume.grid.matches(scan.volume.grid)
    if output.suffix == ".nii":
        assert nibabel.load(output).shape == shape


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("has_links", [True, False])
def test_itk_is_given_no_path_that_windows_could_not_open(tmp_path, monkeypatch, name, has_links):
    def ascii_only(function):
        def checked(first, path, *more, **options):
            assert str(path).isascii()
            return function(first, path, *more, **options)

        return checked

    def refuse(*_):
        raise OSError

    (tmp_path / "患者").mkdir()
    path = save_itk(tmp_path / "患者" / f"é{name}", ramp(), compress=True)
    reader = sitk.ImageFileReader
    monkeypatch.setattr(reader, "SetFileName", ascii_only(reader.SetFileName))
    monkeypatch.setattr(sitk, "WriteImage", ascii_only(sitk.WriteImage))
    if not has_links:
        monkeypatch.setattr(Path, "symlink_to", refuse)
    output = path.with_name("ü.mha" if ".m" in name else "ü.nrrd")
    write_image(output, read_scan(path).volume)
    assert_array_equal(read_scan(output).volume.array[0], ramp())
