import csv
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK

import segtrain
from segtrain.errors import InputError
from segtrain.io import read_scan
from tests.commands.test_predict import OVERLAPPING, mask_of, predict, use, voxels  # noqa: F401
from tests.inference.builders import blobs, thresholding, untrained
from tests.io import builders
from tests.io.builders import AFFINE, save_nifti

# ruff: noqa: F811

SERIES = np.stack([blobs((7, 6, 4), seed) for seed in range(3)], axis=-1)


def save_cine(folder, timing, series=SERIES):
    """`timing` gives a frame's attributes. Files are named in no order."""
    for frame in range(series.shape[3]):
        images = builders.images(series[..., frame], **timing(frame))
        builders.save_all(images, Path(folder), prefix="cab"[frame])
    return Path(folder)


def test_each_frame_equals_that_frame_predicted_alone(predict, tmp_path):
    use(untrained(spacing_mm=(2, 1, 1), scaling=None, largest_component_only=(1,)), tmp_path)
    series = SERIES * np.int16([1, 3, 2])
    series[:2, :, :, 1] = 0  # Each frame has its own scale and crop.
    cine = nibabel.Nifti1Image(series, AFFINE)
    cine.header.set_xyzt_units("mm", "msec")
    cine.header["pixdim"][4], cine.header["toffset"] = 35, 10
    cine.to_filename("cine.nii")
    alone = [save_nifti(tmp_path / f"{n}.nii", series[..., n]) for n in range(3)]
    options = {"run": "model.safetensors", "probabilities": True, "uncertainty": True}
    [together] = segtrain.predict("cine.nii", frames=True, **options)
    apart = segtrain.predict(alone, **options)

    assert len(np.unique(voxels("predictions/cine.nii.gz"))) == 3
    for ending in ("", ".probabilities", ".uncertainty"):
        expected = np.stack([voxels(f"predictions/{n}{ending}.nii.gz") for n in range(3)], axis=3)
        assert np.array_equal(voxels(f"predictions/cine{ending}.nii.gz"), expected)
        header = nibabel.load(f"predictions/cine{ending}.nii.gz").header
        for field in ("pixdim", "xyzt_units", "toffset", "srow_y"):
            assert np.array_equal(header[field], cine.header[field])
    assert together.uncertainty == max(own.uncertainty for own in apart)
    assert together.volumes_ml_by_frame["organ"] == [own.volumes_ml["organ"] for own in apart]


def test_volumes_by_frame_are_in_a_table_that_a_rerun_replaces(predict, tmp_path):
    save_nifti("cine.nii", SERIES)
    predict("cine.nii", "--frames")
    printed = predict("cine.nii", "--frames")
    assert "warning" not in printed
    ml = {v: (mask_of(SERIES) == v).sum((0, 1, 2)) * 0.0024 for v in (3, 7)}
    assert f"organ {ml[3].min():.2f} to {ml[3].max():.2f} ml" in printed
    with Path("predictions/cine.volumes.csv").open(newline="") as file:
        found = [(r["frame"], r["class"], float(r["volume_ml"])) for r in csv.DictReader(file)]
    classes = (("organ", 3), ("lesion", 7))
    assert found == [(str(n), c, pytest.approx(ml[v][n])) for n in range(3) for c, v in classes]


def test_each_channel_has_a_4d_file_and_overlapping_classes_get_one_each(predict, tmp_path):
    use(thresholding(channels=("ct", "pet"), **OVERLAPPING), tmp_path)
    series = SERIES.copy()
    series[..., 0] = -5  # so that the frames meet other combinations of classes
    save_nifti("case_0000.nii", -series)
    save_nifti("case_0001.nii", series)
    predict("case_0000.nii", "--frames")
    assert np.array_equal(voxels("predictions/case/organ.nii.gz"), series > 0)
    assert np.array_equal(voxels("predictions/case/lesion.nii.gz"), series < 100)
    save_nifti("case_0001.nii", series[..., :2])
    assert "same number of frames" in predict("case_0000.nii", "--frames", status=2)


def test_a_3d_scan_is_one_frame(predict):
    assert "no fourth axis" in predict("scan.nii.gz", "--frames")
    assert np.array_equal(voxels("predictions/scan.nii.gz"), mask_of(voxels("scan.nii.gz")))


@pytest.mark.parametrize("is_list", [False, True], ids=["a fourth axis", "a list"])
def test_an_nrrd_mask_has_its_scans_form(predict, is_list):
    array = SERIES.transpose(2, 1, 0, 3) if is_list else SERIES.T
    scan = SimpleITK.GetImageFromArray(array, isVector=is_list)
    scan.SetSpacing([0.8, 1.2, 2.5, 40][: scan.GetDimension()])
    scan.SetOrigin([1, 2, 3, 4][: scan.GetDimension()])
    SimpleITK.WriteImage(scan, "cine.nrrd")
    predict("cine.nrrd", "--frames", "--format", "nrrd")
    mask = SimpleITK.ReadImage("predictions/cine.nrrd")
    for name in ("GetSize", "GetSpacing", "GetOrigin", "GetDirection"):
        assert getattr(mask, name)() == pytest.approx(getattr(scan, name)())
    assert np.array_equal(SimpleITK.GetArrayFromImage(mask), mask_of(array))


def test_a_dicom_cine_gets_a_4d_mask_with_its_timing(predict):
    save_cine("cine", lambda frame: {"TriggerTime": 90 + 40 * frame})
    assert "predict --frames" in predict("cine", status=2)
    predict("cine", "--frames")
    mask = nibabel.load("predictions/cine.nii.gz")
    assert np.array_equal(mask.dataobj, mask_of(SERIES))
    assert mask.affine == pytest.approx(builders.series_affine())
    assert (mask.header.get_zooms()[3], mask.header.get_xyzt_units()) == (40, ("mm", "msec"))


@pytest.mark.parametrize(
    "timing",
    [
        lambda frame: {"TriggerTime": 0, "TemporalPositionIdentifier": 9 + frame},
        lambda frame: {"AcquisitionTime": ("235950", "235955.5", "000010")[frame]},
    ],
    ids=["temporal position", "over midnight"],
)
def test_other_time_attributes_order_a_series_too(tmp_path, timing):
    scan = read_scan(save_cine(tmp_path, timing), as_time_series=True)
    assert np.array_equal(np.moveaxis(scan.volume.array, 0, 3), SERIES)
    assert scan.source.time_axis is None


def test_an_enhanced_cine_is_ordered_by_its_frames_own_times(tmp_path):
    order = [(k, frame) for frame in (2, 0, 1) for k in range(4)]
    groups = builders.functional_groups([builders.to_lps((0, 0, k)) for k, _ in order])
    for group, (k, frame) in zip(groups["PerFrameFunctionalGroupsSequence"], order, strict=True):
        delay = builders.item(NominalCardiacTriggerDelayTime=frame * (30.0 + k))
        group.CardiacSynchronizationSequence = [delay]
    pixels = np.stack([SERIES.T[frame, k] for k, frame in order])
    builders.save(builders.image(pixels, builders.ORIGIN_LPS, **groups), tmp_path / "cine.dcm")
    scan = read_scan(tmp_path / "cine.dcm", as_time_series=True)
    assert np.array_equal(np.moveaxis(scan.volume.array, 0, 3), SERIES)
    assert scan.source.time_axis.step == 31.5


def test_an_incomplete_time_series_is_refused(tmp_path):
    echoes = save_cine(tmp_path / "echoes", lambda n: {"EchoNumbers": n, "TriggerTime": n})
    unordered = save_cine(tmp_path / "unordered", lambda n: {"InstanceNumber": n})
    (save_cine(tmp_path / "gap", lambda n: {"TriggerTime": n}) / "a2.dcm").unlink()
    for folder, cause in (
        (echoes, "echoes"),
        (unordered, "in order"),
        (tmp_path / "gap", "lack a"),
    ):
        with pytest.raises(InputError, match=cause):
            read_scan(folder, as_time_series=True)
