import os
from unittest import mock

import nibabel
import numpy as np
import pytest
import safetensors
import SimpleITK
from matplotlib.image import imread
from scipy.spatial.transform import Rotation
from scipy.special import expit, softmax

import segtrain
from segtrain.commands.main import run
from segtrain.data.preprocessing import Frame
from segtrain.errors import InputError
from segtrain.io import read_mask, read_scan
from tests.inference.builders import blobs, saved, thresholding, untrained
from tests.io.builders import AFFINE, AXIS_ORDERS, save_nifti, save_raw_nifti, save_series

HU = blobs((13, 11, 9))
OVERLAPPING = {"lines": ((1, 0), (-1, 1)), "activation": "sigmoid", "arrangement": "overlapping"}


def mask_of(hu):
    return np.array([0, 3, 7])[np.digitize(hu, [50, 150])]


def voxels(path):
    return np.asarray(nibabel.load(path).dataobj)


def files(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.*"))


@pytest.fixture
def predict(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder, and gives all that it printed."""
    monkeypatch.chdir(tmp_path)
    saved(thresholding(), tmp_path / "model.safetensors")
    save_nifti(tmp_path / "scan.nii.gz", HU)

    def command(*arguments, status=0):
        found = run(["predict", *arguments, "--run", "model.safetensors", "--device", "cpu"])
        printed = "".join(capsys.readouterr())
        assert found == status, printed
        return printed

    return command


def use(model, tmp_path):
    saved(model, tmp_path / "model.safetensors")


def test_the_mask_holds_the_users_values_and_volumes_are_in_millilitres(predict):
    printed = predict("scan.nii.gz")
    assert np.array_equal(voxels("predictions/scan.nii.gz"), mask_of(HU))
    organ, lesion = (np.sum(mask_of(HU) == value) * 0.8 * 1.2 * 2.5 / 1000 for value in (3, 7))
    assert f"organ {organ:.2f} ml, lesion {lesion:.2f} ml" in printed
    assert "warning" not in printed
    (prediction,) = segtrain.predict("scan.nii.gz", "model.safetensors", "again")
    assert prediction.volumes_ml == pytest.approx({"organ": organ, "lesion": lesion})


@pytest.mark.parametrize("slices", [None, 3], ids=["3D", "2.5D"])
@pytest.mark.parametrize(
    ("spacing_mm", "degrees"),
    [((1, 1, 1), 0), ((0.8, 1.1, 2.5), 0), ((2.5, 0.9, 0.9), 20)],
    ids=["isotropic", "axial", "oblique sagittal"],
)
def test_all_48_axis_orders_give_one_mask(predict, tmp_path, slices, spacing_mm, degrees):
    use(untrained(slices=slices, spacing_mm=(1.7, 1.2, 1.2), scaling=None), tmp_path)
    rotation = Rotation.from_euler("xz", [degrees, -degrees], degrees=True).as_matrix()
    affine = nibabel.affines.from_matvec(rotation * spacing_mm, [30, -20, 7])
    original = nibabel.Nifti1Image(np.pad(HU, ((1, 0), (0, 2), (0, 0))), affine)
    (tmp_path / "scans").mkdir()
    for number, order in enumerate(AXIS_ORDERS):
        stored = original.as_reoriented(order)
        stored.set_qform(stored.affine, code=1)
        stored.to_filename(f"scans/{number}.nii")
    predict("scans")

    expected = voxels("predictions/0.nii.gz")
    assert len(np.unique(expected)) == 3
    for number in range(48):
        scan, mask = map(nibabel.load, (f"scans/{number}.nii", f"predictions/{number}.nii.gz"))
        assert mask.shape == scan.shape
        for form in ("get_qform", "get_sform"):
            np.testing.assert_equal(*(getattr(x, form)(coded=True) for x in (mask, scan)))
        assert np.array_equal(nibabel.as_closest_canonical(mask).dataobj, expected)


@pytest.mark.parametrize("slices", [None, 3], ids=["3D", "2.5D"])
@pytest.mark.parametrize("shape", [(9, 7, 1), (9, 7), (3, 2, 5), (1, 1, 1), (17, 9, 11, 1)])
def test_any_size_works_with_no_padding_by_the_user(predict, tmp_path, shape, slices):
    use(thresholding(slices=slices), tmp_path)
    hu = blobs(shape) + np.int16(100)
    save_nifti("scan.nii.gz", hu)
    predict("scan.nii.gz")
    assert np.array_equal(voxels("predictions/scan.nii.gz").squeeze(), mask_of(hu).squeeze())


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"qform": np.diag([1, 2, 3, 1])}, "disagree"),
        ({"sform": np.eye(4), "pixdim": [1, 1.5, 1.5, 3, 0, 0, 0, 0]}, "taken from pixdim"),
        ({"sform": None}, "left and right are unknown"),
        ({"sform": AFFINE * [[1e-3], [1e-3], [1e-3], [1]], "xyzt_units": 1, "byte_order": ">"}, ""),
    ],
)
def test_an_odd_header_is_kept_and_its_scaling_is_not(predict, tmp_path, fields, warning):
    scan = save_raw_nifti(tmp_path / "odd.nii", HU // 2, scl_slope=2, scl_inter=1, **fields)
    printed = predict("odd.nii")
    assert warning in printed
    assert printed.count("warning:") == bool(warning)
    before, after = (nibabel.load(path).header for path in (scan, "predictions/odd.nii.gz"))
    for name in ("qform_code", "sform_code", "srow_x", "srow_z", "quatern_c", "pixdim"):
        assert np.array_equal(after[name], before[name])
    assert np.array_equal(voxels("predictions/odd.nii.gz"), mask_of(HU))


def test_nan_voxels_and_a_constant_scan_give_a_mask_and_a_warning(predict):
    holed = np.where(HU > 200, np.nan, HU).astype(np.float32)
    save_nifti("holed.nii", holed)
    save_nifti("blank.nii", np.zeros_like(HU))
    printed = predict("holed.nii", "blank.nii")
    assert "holed: The image has NaN" in printed
    assert "blank: The scan is unlike" in printed
    assert np.array_equal(voxels("predictions/holed.nii.gz"), mask_of(np.nan_to_num(holed)))
    assert not voxels("predictions/blank.nii.gz").any()


@pytest.mark.parametrize(
    "arguments",
    [
        ["case.nii"],
        ["case_0000.nii"],
        ["--channel", "pet=case_0001.nii", "--channel", "ct={name}_0000.nii"],
    ],
    ids=["4D", "siblings", "patterns"],
)
def test_channels_reach_the_model_in_its_order(predict, tmp_path, arguments):
    use(thresholding(channels=("ct", "pet")), tmp_path)
    save_nifti("case.nii", np.stack([-HU, HU], axis=-1))
    save_nifti("case_0000.nii", -HU)
    nibabel.Nifti1Image(HU, AFFINE).as_reoriented(AXIS_ORDERS[21]).to_filename("case_0001.nii")
    predict(*arguments)
    assert np.array_equal(voxels("predictions/case.nii.gz"), mask_of(HU))


@pytest.mark.parametrize(("value", "options"), [(300, {}), (255, {"activation": "sigmoid"})])
def test_a_single_class_keeps_its_value(predict, tmp_path, value, options):
    lines = ((1, -0.5),) if options else ((0, 0), (1, -0.5))
    use(thresholding(lines, values=(value,), **options), tmp_path)
    predict("scan.nii.gz")
    assert np.array_equal(voxels("predictions/scan.nii.gz"), value * (HU > 50))


def test_nested_classes_share_a_file_and_the_outer_volume_counts_the_inner(predict, tmp_path):
    use(thresholding(((1, -0.5), (1, -1.5)), activation="sigmoid", arrangement="nested"), tmp_path)
    assert f"organ {np.sum(HU > 50) * 0.0024:.2f} ml" in predict("scan.nii.gz")
    assert np.array_equal(voxels("predictions/scan.nii.gz"), mask_of(HU))


def test_overlapping_classes_get_a_file_each(predict, tmp_path):
    use(thresholding(**OVERLAPPING), tmp_path)
    predict("scan.nii.gz", "--probabilities")
    assert np.array_equal(voxels("predictions/scan/organ.nii.gz"), HU > 0)
    assert np.array_equal(voxels("predictions/scan/lesion.nii.gz"), HU < 100)
    expected = expit(np.stack([HU / 100, 1 - HU / 100], axis=-1))
    assert voxels("predictions/scan.probabilities.nii.gz") == pytest.approx(expected, abs=1e-3)
    assert "Skipping 1 of 1" in predict("scan.nii.gz", "--skip-existing")


def test_probabilities_lie_on_the_scans_grid(predict):
    order, border = AXIS_ORDERS[29], ((2, 0), (0, 1), (1, 1))
    nibabel.Nifti1Image(np.pad(HU, border), AFFINE).as_reoriented(order).to_filename("scan.nii.gz")
    predict("scan.nii.gz", "--probabilities")
    logits = np.stack([0 * HU, HU / 100 - 0.5, HU / 50 - 2], axis=-1)
    expected = np.pad(softmax(logits, axis=-1)[..., 1:], (*border, (0, 0)))
    expected = nibabel.apply_orientation(expected, order)
    assert voxels("predictions/scan.probabilities.nii.gz") == pytest.approx(expected, abs=1e-3)
    assert np.array_equal(voxels("predictions/scan.nii.gz"), mask_of(voxels("scan.nii.gz")))


@pytest.mark.parametrize(
    ("options", "removed"),
    [([], [100]), (["--postprocess", "none"], []), (["--postprocess", "largest"], [100, 200])],
)
def test_non_largest_components_are_removed_where_the_model_or_the_user_says(
    predict, tmp_path, options, removed
):
    use(thresholding(largest_component_only=(0,)), tmp_path)
    hu = np.full((9, 9, 9), -1, np.int16)
    hu[:3, :3, :3], hu[5, :2, 0] = 100, 200
    expected = mask_of(hu)
    for place, value in (((8, 8, 8), 100), ((8, 0, 0), 200)):
        hu[place], expected[place] = value, 0 if value in removed else mask_of(value)
    save_nifti("scan.nii.gz", hu)
    predict("scan.nii.gz", *options)
    assert np.array_equal(voxels("predictions/scan.nii.gz"), expected)


def test_the_preview_shows_the_mask_in_colour(predict):
    save_nifti("empty.nii", np.minimum(HU, 49))
    predict("scan.nii.gz", "empty.nii", "--preview")
    full, empty = (imread(f"predictions/{name}.png")[..., :3] for name in ("scan", "empty"))
    assert np.mean(np.ptp(full, axis=-1) > 0.2) > 2 * np.mean(np.ptp(empty, axis=-1) > 0.2)


@pytest.mark.parametrize("format", ["seg", "rtstruct"])
def test_a_dicom_series_gets_a_dicom_mask(predict, tmp_path, format):
    scan = read_scan(save_series(tmp_path / "series", HU))
    predict("series", "--format", format)
    mask = read_mask(tmp_path / f"predictions/series.{format}.dcm", scan.volume.grid, scan.source)
    assert [segment.name for segment in mask.segments] == ["organ", "lesion"]
    for segment, value in zip(mask.segments, (3, 7), strict=True):
        assert np.array_equal(segment.fill(), mask_of(HU) == value)
    with safetensors.safe_open("model.safetensors", "numpy") as file:
        name_and_digest = [tmp_path.name, file.metadata()["crc32"]]
    assert mask.segments[0].algorithm.split()[:2] == name_and_digest


def test_a_dicom_series_gets_an_nrrd_mask_that_itk_lays_on_it(predict, tmp_path):
    series = save_series(tmp_path / "series", HU)
    predict("series", "--format", "nrrd")
    image = SimpleITK.ReadImage([str(series / f"{n}.dcm") for n in range(HU.shape[2])])
    mask = SimpleITK.Resample(SimpleITK.ReadImage("predictions/series.nrrd"), image)
    assert np.array_equal(SimpleITK.GetArrayFromImage(mask).T, mask_of(HU))


def test_one_bad_scan_is_listed_and_the_rest_are_written(predict, tmp_path):
    (tmp_path / "scans/deep").mkdir(parents=True)
    save_nifti("scans/a.nii.gz", HU)
    save_nifti("scans/deep/c.nii.gz", -HU)
    (tmp_path / "scans/b.nii.gz").write_bytes((tmp_path / "scan.nii.gz").read_bytes()[:900])
    printed = predict("scans", status=2)
    assert "1 of 3 scans failed" in printed
    assert "b.nii.gz is damaged" in printed
    assert files(tmp_path / "predictions") == [
        "a.nii.gz",
        "deep/c.nii.gz",
        "labels.txt",
        "volumes.csv",
    ]
    assert np.array_equal(voxels("predictions/deep/c.nii.gz"), mask_of(-HU))


def test_a_scan_that_exhausts_the_memory_does_not_stop_the_rest(predict, monkeypatch):
    def range_warnings(image, *_):
        if image.grid.shape == HU.shape:
            raise MemoryError
        return ()

    monkeypatch.setattr("segtrain.inference.pipeline.range_warnings", range_warnings)
    save_nifti("small.nii", HU[:5])
    assert "1 of 2 scans failed" in predict("scan.nii.gz", "small.nii", status=1)
    assert np.array_equal(voxels("predictions/small.nii.gz"), mask_of(HU[:5]))


def test_skip_existing_does_only_what_is_missing(predict, tmp_path):
    predict("scan.nii.gz")
    os.utime("predictions/scan.nii.gz", (1, 1))
    save_nifti("next.nii", -HU)
    assert "Skipping 1 of 2" in predict("scan.nii.gz", "next.nii", "--skip-existing")
    assert (tmp_path / "predictions/scan.nii.gz").stat().st_mtime == 1
    assert np.array_equal(voxels("predictions/next.nii.gz"), mask_of(-HU))
    assert "Skipping 0 of 1" in predict("scan.nii.gz", "--skip-existing", "--probabilities")


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(28, "No space")], ids=repr)
def test_a_write_that_stops_halfway_leaves_no_mask(predict, tmp_path, monkeypatch, failure):
    def halfway(array):
        yield array[..., :1]
        raise failure

    monkeypatch.setattr("segtrain.io.nifti.slabs", halfway)
    predict("scan.nii.gz", status=1 if isinstance(failure, OSError) else 130)
    assert files(tmp_path / "predictions") == []


def test_an_input_is_never_overwritten(predict):
    predict("scan.nii.gz", "-o", ".")
    assert np.array_equal(voxels("scan.nii.gz"), HU)
    assert np.array_equal(voxels("scan_pred.nii.gz"), mask_of(HU))


@pytest.mark.parametrize("output", [".", "predictions"])
def test_probabilities_replace_no_input_or_mask(predict, tmp_path, output):
    save_nifti("case.nii", HU)
    save_nifti("case.probabilities.nii.gz", -HU)
    before = len(files(tmp_path))
    predict("case.nii", "case.probabilities.nii.gz", "-o", output, "--probabilities")
    assert np.array_equal(voxels("case.probabilities.nii.gz"), -HU)
    assert len(files(tmp_path)) == before + 4 + len(["labels.txt", "volumes.csv"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["four.nii"], "has 2 channels, and the model takes 1"),
        (["four.nii"], "use `predict --frames`"),
        (["four.nii", "--frames", "--format", "seg"], "cannot write as SEG"),
        (["huge.nii"], "over the limit"),
        (["metres.nii"], "Check its spacing and units"),
        (["nowhere.nii"], "found no scan"),
        (["scan.nii.gz", "--format", "seg"], "this scan is not DICOM"),
        (["scan.nii.gz", "--overlap", "1"], "from 0 to 0.9"),
        (["scan.nii.gz", "--memory", "lots"], "lots"),
        (["scan.nii.gz", "--precision", "fp8"], "fp8"),
    ],
)
def test_bad_input_is_refused_with_nothing_written(predict, tmp_path, arguments, message):
    use(thresholding(spacing_mm=(1, 1, 1)), tmp_path)
    save_nifti("four.nii", np.stack([HU, HU], axis=-1))
    save_raw_nifti(tmp_path / "huge.nii", HU, dim=[3, 30000, 30000, 30000, 1, 1, 1, 1])
    save_raw_nifti(tmp_path / "metres.nii", HU, xyzt_units=1)
    assert message in predict(*arguments, status=2)
    assert not (tmp_path / "predictions").exists()


def test_an_unwritable_folder_fails_as_any_write_does(predict, tmp_path):
    assert "is not a writable folder" in predict("scan.nii.gz", "-o", "scan.nii.gz/masks", status=1)
    assert not (tmp_path / "predictions").exists()


def test_a_damaged_or_newer_model_file_is_refused(predict, tmp_path):
    path = tmp_path / "model.safetensors"
    whole = path.read_bytes()
    for damaged in (whole[:-9], whole[:-1] + bytes([whole[-1] ^ 1]), b""):
        path.write_bytes(damaged)
        assert "model.safetensors is damaged" in predict("scan.nii.gz", status=2)
    use(thresholding(format_version=99), tmp_path)
    assert "format version 99" in predict("scan.nii.gz", status=2)


def test_repeating_run_combines_the_models(predict, tmp_path):
    saved(thresholding(((0, 0), (1, -1.5), (2, -4))), tmp_path / "strict.safetensors")
    predict("scan.nii.gz", "--run", "strict.safetensors")
    assert np.array_equal(voxels("predictions/scan.nii.gz"), mask_of(HU - 50))


@pytest.mark.parametrize(
    ("hu", "spacing_mm", "message"),
    [
        (HU, (1, 1, 8), "its spacing is 1 x 1 x 8 mm"),
        (np.tile(HU, (5, 1, 1)), (3, 1, 1), "its field of view"),
        (HU + np.int16(1024), (1, 1, 1), "its intensities in ct run from"),
    ],
)
def test_an_unfamiliar_scan_gets_a_mask_and_a_warning(predict, hu, spacing_mm, message):
    save_nifti("scan.nii.gz", hu, np.diag([*spacing_mm, 1]))
    assert f"scan: The scan is unlike the training scans: {message}" in predict("scan.nii.gz")
    assert np.array_equal(voxels("predictions/scan.nii.gz"), mask_of(hu))


def test_a_scan_of_another_modality_gets_a_warning(predict, tmp_path):
    save_series(tmp_path / "series", HU, Modality="MR")
    assert "its modality is mr (training: ct)" in predict("series")


def test_the_python_function_raises_what_the_command_prints(predict):
    with pytest.raises(InputError, match="the format 'png' is unknown"):
        segtrain.predict("scan.nii.gz", "model.safetensors", format="png")
    with pytest.raises(InputError, match="post-processing 'all' is unknown"):
        segtrain.predict("scan.nii.gz", "model.safetensors", postprocess="all")


def test_a_scans_working_grid_is_computed_once(project):
    with mock.patch.object(Frame, "of", wraps=Frame.of) as of:
        [prediction] = segtrain.predict("site/images/c3.nii.gz", probabilities=True, preview=True)
    assert (of.call_count, len(prediction.masks)) == (1, 1)
