import gc

import numpy as np
import pytest
import SimpleITK as sitk
from numpy.testing import assert_allclose, assert_array_equal

from segtrain.errors import InputError
from segtrain.io import read_scan, scan_files
from tests.io.builders import AFFINE, ramp, save_nifti

NAMES = ["a.nrrd", "a.nhdr", "a.mha", "a.mhd"]


def save_itk(path, array, compress=False):
    nifti = save_nifti(path.with_name("plain.nii"), array)
    sitk.WriteImage(sitk.ReadImage(nifti), path, compress)
    return path


def save_nrrd(path, fields):
    header = f"NRRD0004\ntype: short\ndimension: 3\nendian: little\nencoding: raw\n{fields}\n\n"
    path.write_bytes(header.encode() + ramp().tobytes(order="F"))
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
