"""What `predict` and `validate` replace and keep, and how `validate` finds what `predict` wrote."""

import gzip
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK

import segtrain
from segtrain.data.discovery.finder import find_cases
from segtrain.errors import InputError
from segtrain.evaluation.mask_folder import find_predictions
from segtrain.events import ignore_event
from segtrain.outputs import read_tag
from tests.commands import sites
from tests.commands.sites import Heard, contents, load
from tests.commands.test_predict import OVERLAPPING, mask_of
from tests.inference.builders import blobs, make_plan, saved, thresholding
from tests.io.builders import save_series, series_affine

HU = blobs((9, 8, 6))
FORMATS = ["nifti", "nrrd", "seg.nrrd", "seg", "rtstruct"]
MODEL = "model.safetensors"


@pytest.fixture(autouse=True)
def _with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(thresholding(), Path(MODEL))


def save(path, array):
    return sites.save(Path(path), array, series_affine())


def predict(inputs, output="out", **options):
    """The names that the masks got, and the warnings."""
    found = segtrain.predict(inputs, MODEL, output, on_event=(heard := Heard()), **options)
    return [prediction.name for prediction in found], heard.warnings()


def scans_files():
    """What the output folder holds, without the two files that describe all of it."""
    whole = ("volumes.csv", "labels.txt")
    return {path: own for path, own in contents(Path("out")).items() if path.name not in whole}


@pytest.mark.parametrize("format", FORMATS)
def test_a_mask_is_replaced_only_by_one_of_the_same_patient(format):
    save_series(Path("A/image"), HU)
    save_series(Path("B/image"), -HU)
    options = {"format": format, "probabilities": True, "preview": format == "nifti"}
    predict("A/image", **options)
    first = scans_files()
    assert predict("A/image", skip_existing=True, **options) == ([], [])

    names, [warning] = predict("B/image", skip_existing=True, **options)
    assert names == ["image_2"]
    assert all(part in warning for part in ("is kept", "image_2", "B/image"))
    assert first.items() < scans_files().items()
    assert predict("B/image", skip_existing=True, **options)[0] == []
    assert predict("B/image", **options)[0] == ["image_2"]

    saved(thresholding(((0, 0), (1, -1.5), (2, -4))), Path(MODEL))
    assert predict("A/image", **options) == (["image"], [])
    assert not first.items() & scans_files().items()
    assert len(scans_files()) == 2 * len(first)


@pytest.mark.parametrize("name", ["a.nii.gz", "a.nrrd", "a.probabilities.nii.gz", "a.png"])
@pytest.mark.parametrize("library", ["nibabel", "ITK"])
def test_another_programs_file_is_kept(name, library):
    save("a.nii", HU)
    mask = save("out/theirs.nii.gz", mask_of(HU).astype(np.uint8))
    if library == "ITK" and name != "a.png":
        image = SimpleITK.ReadImage(mask)
        for key in image.GetMetaDataKeys():
            image.EraseMetaData(key)
        SimpleITK.WriteImage(image, f"out/{name}", useCompression=True)
    else:
        mask.rename(f"out/{name}")
    before, format = contents(Path("out")), "nrrd" if "nrrd" in name else "nifti"
    options = {"probabilities": "prob" in name, "preview": "png" in name}
    assert predict("a.nii", format=format, **options)[0] == ["a_2"]
    assert before.items() < contents(Path("out")).items()


@pytest.mark.parametrize("format", ["nifti", "rtstruct"])
def test_a_corrected_mask_is_kept_and_counts_as_done(format):
    [path] = segtrain.predict(save_series(Path("s"), HU), MODEL, "out", format=format)[0].masks
    if format == "nifti":
        mask = nibabel.load(path)
        nibabel.save(nibabel.Nifti1Image(load(path) % 7, None, mask.header), path)
    else:
        contours = pydicom.dcmread(path)
        del contours.ROIContourSequence[0].ContourSequence[0]
        contours.save_as(path)
    corrected = path.read_bytes()
    assert predict("s", format=format, skip_existing=True)[0] == []
    assert predict("s", format=format)[0] == ["s_2"]
    assert path.read_bytes() == corrected


def test_a_correction_is_kept_however_its_viewer_compressed_it():
    predict(save("a.nii", HU))
    path = Path("out/a.nii.gz")
    voxels = gzip.decompress(path.read_bytes())[:-1] + bytes([9])
    with path.open("wb") as file, gzip.GzipFile("", "wb", 6, file, mtime=0) as packed:
        packed.write(voxels)
    assert predict("a.nii")[0] == ["a_2"]
    assert load(path)[-1, -1, -1] == 9


def test_a_corrected_mask_is_not_that_of_another_scan_on_its_grid():
    predict(save("A/ct.nii", HU))
    save("out/ct.nii.gz", np.ones(HU.shape, np.uint8))
    assert predict("A/ct.nii", skip_existing=True)[0] == []
    assert predict(save("B/ct.nii", -HU), skip_existing=True)[0] == ["ct_2"]
    assert np.array_equal(load("out/ct_2.nii.gz"), mask_of(-HU))
    assert load("out/ct.nii.gz").all()


def test_a_scans_maps_go_with_the_model_that_made_them():
    maps = {"probabilities": True, "uncertainty": True, "preview": True}
    predict(save("a.nii", HU), **maps)
    before = contents(Path("out"))
    predict("a.nii")
    assert contents(Path("out")) == before
    saved(thresholding(((0, 0), (1, -1.5), (2, -4))), Path(MODEL))
    assert predict("a.nii") == (["a"], [])
    assert list(scans_files()) == [Path("a.nii.gz")]


def test_a_changed_map_keeps_its_mask_beside_it():
    predict(save("a.nii", HU), probabilities=True)
    save("out/a.probabilities.nii.gz", HU)
    before = scans_files()
    saved(thresholding(((0, 0), (1, -1.5), (2, -4))), Path(MODEL))
    assert predict("a.nii")[0] == ["a_2"]
    assert before.items() < scans_files().items()


def test_another_models_class_files_do_not_stay_in_the_mask():
    saved(thresholding(**OVERLAPPING), Path(MODEL))
    predict(save("a.nii", HU))
    saved(thresholding(**OVERLAPPING | {"lines": ((1, 0),), "values": (3,)}), Path(MODEL))
    predict("a.nii")
    assert list(scans_files()) == [Path("a/organ.nii.gz")]


def test_a_scan_that_was_moved_or_edited_is_the_same_input():
    predict(save("old/a.nii", HU))
    Path("old").rename("new")
    assert predict("new/a.nii") == (["a"], [])
    assert predict(save("new/a.nii", -HU)) == (["a"], [])
    assert np.array_equal(load("out/a.nii.gz"), mask_of(-HU))


def test_a_mask_is_out_of_date_once_its_scan_has_changed_or_grown():
    save("scans/a.nii.gz", HU)
    save_series(Path("scans/b"), HU)
    last = max(
        Path("scans/b").iterdir(), key=lambda path: pydicom.dcmread(path).ImagePositionPatient[2]
    )
    last.rename("late.dcm")
    predict("scans")
    assert predict("scans", skip_existing=True) == ([], [])
    save("scans/a.nii.gz", -HU)
    Path("late.dcm").rename(last)
    assert predict("scans", skip_existing=True) == (["a", "b"], [])
    assert load(Path("out/b.nii.gz")).shape == HU.shape


def test_validate_refuses_a_mask_of_an_earlier_scan_at_the_same_place():
    sites.write_case(Path("data"), "a", HU, mask_of(HU))
    predict("data/images")
    sites.write_case(Path("data"), "a", -HU, mask_of(-HU))
    cases = find_cases(segtrain.load_config("data").data).cases
    with pytest.raises(InputError, match="was predicted from other files"):
        find_predictions(Path("out"), cases, make_plan().labelling, ignore_event)


def test_another_patient_on_the_same_drive_is_another_input():
    predict(save_series(Path("cd"), HU))
    assert predict(save_series(Path("cd"), -HU, PatientID="008"))[0] == ["cd_2"]


def test_a_file_that_appears_during_a_batch_is_kept():
    def on_prediction(prediction):
        if prediction.name == "a":
            Path("out/d.nii.gz").write_text("another job's")

    names, _ = predict([save(f"{name}.nii", HU) for name in "abcd"], on_prediction=on_prediction)
    assert names == ["a", "b", "c", "d_2"]


@pytest.mark.parametrize("options", [{}, OVERLAPPING], ids=["one file", "a file a class"])
def test_masks_among_their_scans_are_not_taken_for_scans(options):
    saved(thresholding(**options), Path(MODEL))
    save("s/a.nii.gz", HU)
    names, _ = predict("s", "s", probabilities=True)
    before = contents(Path("s"))
    assert predict("s", "s", probabilities=True, skip_existing=True)[0] == []
    assert predict(list(Path("s").rglob("*.gz")), "s", probabilities=True)[0] == names
    assert contents(Path("s")).keys() == before.keys()


def test_a_mask_among_the_slices_leaves_them_one_scan():
    save_series(Path("s"), HU)
    assert predict("s", "s") == predict("s", "s") == (["s"], [])


def test_other_readers_ignore_the_tag():
    save("a.nii", HU)
    for format, path in (("nifti", "out/a.nii.gz"), ("nrrd", "out/a.nrrd")):
        predict("a.nii", format=format)
        assert read_tag(Path(path))
        assert np.array_equal(SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path)).T, mask_of(HU))


def patients(**classes):
    """Two series of one name and one grid. Their masks are what the model predicts."""
    for patient, hu in (("A", HU), ("B", -HU)):
        save_series(Path(f"data/{patient}/image"), hu)
        save(f"data/{patient}/truth.nii", mask_of(hu).astype(np.uint8))
    data = {"root": "data", "images": "{id}/image", "labels": "{id}/truth.nii"}
    return segtrain.load_config({"data": data | {"classes": classes or {"organ": 3, "lesion": 7}}})


def scored(config, predictions="out", output="scores"):
    heard = Heard()
    return segtrain.validate(None, config, output, predictions=predictions, on_event=heard), heard


@pytest.mark.parametrize("format", FORMATS)
def test_validate_finds_each_mask_whatever_its_name(format):
    model, long = thresholding(), "lesion " * 10 + "left"
    organ, lesion = (labelling := model.plan.labelling).classes
    labelling = labelling.replace(classes=(organ, lesion.replace(name=long)))
    saved(thresholding(labelling=labelling), Path(MODEL))
    config = patients(organ=3, **{long: 7})
    for patient in "BA":
        _, warnings = predict(f"data/{patient}/image", format=format, probabilities=True)
    assert any("is written as" in text for text in warnings) == (format in ("seg", "rtstruct"))
    result, heard = scored(config)
    assert (result.mean_dice, heard.warnings()) == (1, [])


def test_validate_finds_a_file_for_each_class():
    saved(thresholding(**OVERLAPPING), Path(MODEL))
    config = patients(organ=[3, 7], lesion=[7, 9])
    for patient, hu in (("B", -HU), ("A", HU)):
        predict(f"data/{patient}/image")
        save(f"data/{patient}/truth.nii", np.select([hu >= 100, hu > 0], [3, 7], 9).astype("u1"))
    assert scored(config)[0].mean_dice == 1


@pytest.mark.parametrize(
    "name", ["{}_pred.nii", "{}/image.nii", "{}_image.nii", "data/{}/image.nii", "{}/x/y.nii"]
)
def test_validate_finds_untagged_masks_by_the_names_that_predict_gives(name):
    cases = find_cases(patients().data).cases
    masks = {case: save(Path("out", name.format(case)), HU) for case in "AB"}
    assert find_predictions(Path("out"), cases, make_plan().labelling, ignore_event) == masks


def test_two_masks_of_a_case_are_refused_whoever_wrote_them():
    config = patients()
    for name in ("A.nii", "A.nii.gz", "B.nii"):
        save(f"out/{name}", np.zeros(HU.shape, np.uint8))
    with pytest.raises(InputError, match=r"A: its mask may be any of out/A\.nii, out/A\.nii\.gz"):
        scored(config)
    predict("data/{id}/image")
    with pytest.raises(InputError, match=r"B: its mask may be any of out/B\.nii\.gz, out/B\.nii\."):
        scored(config)


def test_one_prediction_in_two_formats_is_one_mask_and_two_models_are_not():
    config = patients()
    for format in ("nifti", "nrrd"):
        predict("data/{id}/image", format=format)
    result, heard = scored(config)
    assert (result.mean_dice, heard.warnings()) == (1, [])
    saved(thresholding(lines=((0, 0), (1, -1), (2, -3))), Path(MODEL))
    predict("data/{id}/image", "out/second")
    with pytest.raises(InputError, match=r"A: its mask may be any of .*out/second/A\.nii\.gz"):
        scored(config)


def test_a_correction_under_slicers_name_conflicts_with_its_draft():
    config = patients()
    predict("data/{id}/image")
    Path("out/A.nii.seg.nrrd").touch()
    with pytest.raises(InputError, match=r"A: its mask may be any of .*A\.nii\.seg\.nrrd"):
        scored(config)


def test_references_beside_the_predictions_do_not_conflict_with_them():
    config = patients()
    predict("data/{id}/image", "data")
    assert scored(config, "data")[0].mean_dice == 1


def test_validate_replaces_only_its_results_of_the_same_input():
    config = patients()
    segtrain.validate(MODEL, config, "scores")
    assert segtrain.validate(MODEL, config, "scores").folder == Path("scores")
    before = contents(Path("scores"))
    shutil.copytree("scores/masks", "out")
    result, heard = scored(config)
    assert result.folder == Path("scores/validation")
    assert heard.warnings("is kept")
    assert before.items() < contents(Path("scores")).items()


@pytest.mark.parametrize("name", ["cases.csv", "masks/A.nii.gz"])
def test_validate_keeps_a_file_that_was_changed(name):
    config = patients()
    path = segtrain.validate(MODEL, config).folder / name
    path.write_text("mine")
    assert segtrain.validate(MODEL, config).folder == Path("validation-data_2")
    assert path.read_text() == "mine"


@pytest.mark.parametrize("name", ["cases.csv", "masks/c3.nii.gz"])
def test_a_changed_file_of_a_runs_own_results_is_moved_aside(project, name):
    own = project / "runs/site/validation"
    before, heard = contents(own), Heard()
    (own / name).write_text("mine")
    (own / "masks/c3_corrected.nii.gz").write_text("mine too")
    assert segtrain.validate("runs/site", on_event=heard).folder.resolve() == own
    assert (project / "runs/site/validation.kept" / name).read_text() == "mine"
    assert heard.warnings("validation.kept")
    assert (own / name).read_bytes() == before[Path(name)]
    assert (own / "masks/c3_corrected.nii.gz").exists()
