import csv
import shutil
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from segtrain import Predictor, predict, validate
from segtrain.commands.compare import compare
from segtrain.commands.main import run
from segtrain.errors import InputError
from segtrain.events import ignore_event
from segtrain.model.model_file import read_model, write_model
from tests.commands import sites
from tests.commands.sites import AFFINE, Heard, blocks, contents, dice, load, read_json
from tests.io import builders


def test_scores_are_those_of_the_saved_masks(site_run):
    metrics = read_json(site_run / "validation" / "metrics.json")
    assert [(c["case"], c["patient"]) for c in metrics["cases"]] == [("c3", None), ("c4", None)]
    expected = [
        dice(load(site_run / "validation" / "masks" / f"c{seed}.nii.gz") == n, blocks(seed) == n)
        for seed in (3, 4)
        for n in (1, 2)
    ]
    with (site_run / "validation" / "cases.csv").open() as file:
        assert [float(row["dice"]) for row in csv.DictReader(file)] == pytest.approx(expected)
    assert metrics["mean_dice"] == pytest.approx(np.mean(expected))
    assert metrics["mean_dice"] > 0.9


def test_only_the_class_that_gains_keeps_its_largest_component_and_the_model_stores_it(site_run):
    metrics = read_json(site_run / "validation" / "metrics.json")
    assert metrics["largest_component_only"] == ["organ"]
    assert metrics["mean_dice_with_all_components"] < metrics["mean_dice"] - 0.03
    report = (site_run / "validation" / "report.html").read_text("utf-8")
    assert f"{metrics['mean_dice_with_all_components']:.3f} before non-largest" in report
    image, truth = sites.with_a_stray(8)
    mask = Predictor(site_run / "model.safetensors", on_event=ignore_event).predict(image, AFFINE)
    assert dice(mask == 1, truth == 1) > 0.9
    assert ndimage.label(mask == 1, np.ones((3, 3, 3)))[1] == 1


def test_the_newest_run_is_validated_again_to_the_same_result(project):
    before, heard = read_json(project / "runs/site/validation/metrics.json"), Heard()
    result = validate(preview=True, on_event=heard)
    assert heard.notes("Using the newest run")
    assert not heard.warnings()
    assert result.metrics == before == read_json(result.folder / "metrics.json")
    with Image.open(result.folder / "previews" / "c3.png") as picture:
        assert (np.asarray(picture) == (0xFF, 0x9F, 0x1C)).all(axis=-1).sum() > 1000


def test_other_data_is_scored_without_cases_trained_on_and_leaves_the_held_out_results(project):
    other = sites.write_site(project / "other", [0, 8])
    for folder in ("images", "masks"):
        (other / folder / "c0.nii.gz").rename(other / folder / "renamed.nii.gz")
    held_out, heard = contents(project / "runs/site/validation"), Heard()
    result = validate("runs/site", other, on_event=heard)
    assert heard.warnings("1 of these 2 cases were trained on (renamed)")
    assert result.metrics["trained_on"] == ["renamed"]
    assert [case["case"] for case in result.metrics["cases"]] == ["c8"]
    assert "were trained on" in (result.folder / "report.html").read_text("utf-8")
    assert result.folder.resolve() == project / "runs/site/validation-other"
    assert result.mean_dice > 0.9
    assert contents(project / "runs/site/validation") == held_out


def test_training_scores_get_a_warning_and_are_not_compared(project):
    heard = Heard()
    result = validate("runs/site", sites.write_site(project / "seen", [0]), on_event=heard)
    assert heard.warnings("(c0), so these are training scores")
    with pytest.raises(InputError, match="was trained on c0"):
        compare([result.folder, result.folder], on_event=heard)


def test_only_test_rows_are_scored_and_classes_are_matched_by_name(project):
    other = sites.write_site(project / "other", [7, 8], values=(2, 1))
    (other / "cases.csv").write_text("id,split\nc7,train\nc8,test\n")
    config = sites.configured(other, "data.table=cases.csv", "data.classes={lesion: 1, organ: 2}")
    result = validate("runs/site/model.safetensors", config, "out", on_event=ignore_event)
    assert [case["case"] for case in result.metrics["cases"]] == ["c8"]
    assert result.mean_dice > 0.9
    assert dice(load(project / "out/masks/c8.nii.gz") == 1, blocks(8) == 1) > 0.9
    again = validate("runs/site", config, predictions="out/masks", on_event=ignore_event)
    assert again.metrics["cases"] == result.metrics["cases"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": "site", "output": "runs/site/validation"}, "holds a run's held-out results"),
        ({"output": "runs/twin/validation"}, "holds a run's held-out results"),
        ({"data": "site", "output": "site"}, "written among the data"),
        ({"output": "site"}, "written among the data"),
        ({"predictions": "nowhere"}, "nowhere is not a folder"),
        ({"predictions": "runs/.cache"}, "has no mask for c3, c4"),
        ({"run": "runs/site/model.safetensors"}, "names no cases.*--data"),
    ],
)
def test_refusals_write_over_nothing(project, options, message):
    shutil.copytree("runs/site", "runs/twin")
    before = contents(project)
    with pytest.raises(InputError, match=message):
        validate(**{"run": "runs/site", **options}, on_event=ignore_event)
    assert contents(project) == before


def test_every_invalid_case_is_listed_and_nothing_is_written(project):
    other = sites.write_site(project / "other", [6, 7, 8])
    sites.save(other / "images/c7.nii.gz", np.stack([sites.shaded(blocks(7))] * 2, axis=-1))
    (other / "masks/c8.nii.gz").write_bytes(b"")
    with pytest.raises(InputError, match=r"(?s)2 problems.*c8: .*c7: .*channels is 2, not 1"):
        validate("runs/site", other, "out", on_event=ignore_event)
    assert not (project / "out").exists()


def test_another_tools_masks_are_scored_with_no_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sites.write_site(tmp_path / "site", range(2))
    sites.save(tmp_path / "theirs/c0.nii", np.roll(blocks(0), 1, axis=0))
    sites.save(tmp_path / "theirs/c1/segmentation.nii.gz", blocks(1, count=1))
    result = validate(data="site", predictions="theirs", on_event=ignore_event)
    dices = [[own["dice"] for own in c["classes"].values()] for c in result.metrics["cases"]]
    assert dices == [[0.8, 0.8], [1, 0]]
    assert result.metrics["cases"][0]["classes"]["class_1"]["hd95_mm"] == pytest.approx(2)
    assert read_json(tmp_path / "validation-theirs/metrics.json")["mean_dice"] == pytest.approx(
        0.65
    )


def test_another_tools_255_for_1_is_refused_until_the_classes_have_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    site = sites.write_site(tmp_path / "site", range(2), values=[1])
    sites.save(tmp_path / "theirs/c0.nii", 255 * blocks(0, count=1))
    sites.save(tmp_path / "theirs/c1.nii", 0 * blocks(1))
    with pytest.raises(InputError, match="The predictions hold 255, and none of class_1=1"):
        validate(data=site, predictions="theirs", on_event=ignore_event)
    assert not (tmp_path / "validation-theirs").exists()
    config = sites.configured(site, "data.classes={organ: [1, 255]}")
    assert validate(data=config, predictions="theirs", on_event=ignore_event).mean_dice == 0.5


def test_a_run_moved_with_its_data_is_validated_and_without_it_says_what_to_do(
    project, tmp_path, monkeypatch
):
    before = read_json(project / "runs/site/validation/metrics.json")
    monkeypatch.chdir(tmp_path)
    moved = project.rename(tmp_path / "moved")
    assert validate(moved / "runs/site", on_event=ignore_event).metrics == before
    (moved / "site").rename(tmp_path / "elsewhere")
    with pytest.raises(InputError, match=r"If the data has moved, correct data\.root"):
        validate(moved / "runs/site", on_event=ignore_event)


def test_other_data_that_is_unlike_the_training_scans_gets_one_warning(project):
    other, heard = sites.write_site(project / "other", [7]), Heard()
    for seed in (8, 9):
        sites.write_case(other, f"c{seed}", 100 * sites.shaded(blocks(seed)), blocks(seed))
    validate("runs/site", other, on_event=heard)
    [warning] = heard.warnings("unlike")
    assert "2 of these 3 scans are unlike the training scans (c8, c9)" in warning
    assert "its intensities" in warning


def test_a_model_of_named_rois_is_scored_on_masks_that_hold_its_values(project):
    model = read_model(project / "runs/site/model.safetensors")
    labelling = model.plan.labelling
    rois = tuple(c.replace(sources=(f"ROI {c.name}",)) for c in labelling.classes)
    plan = model.plan.replace(labelling=labelling.replace(classes=rois))
    write_model(project / "rois.safetensors", replace(model, plan=plan))
    other = sites.write_site(project / "other", [8])
    assert validate("rois.safetensors", other, on_event=ignore_event).mean_dice > 0.9


def test_a_value_that_other_data_gives_to_one_class_is_not_also_anothers(project):
    other = sites.write_site(project / "other", [8], values=(2, 0))
    sites.save(project / "theirs/c8.nii", (blocks(8) == 1).astype(np.uint8))
    config = sites.configured(other, "data.classes={organ: 2}")
    result = validate("runs/site", config, predictions="theirs", on_event=ignore_event)
    assert [own["dice"] for own in result.metrics["cases"][0]["classes"].values()] == [1]


def test_another_tools_rois_go_by_name_before_number(tmp_path):
    truth, heard = np.zeros((4, 4, 2), np.uint8), Heard()
    truth[:2, :2, 0] = 10
    sites.save(tmp_path / "site/images/a.nii", builders.ramp((4, 4, 2)), builders.series_affine())
    sites.save(tmp_path / "site/masks/a.nii", truth, builders.series_affine())
    rois = {"BODY": [builders.rectangle((0, 4), (0, 4), 0)]}  # ROI number 10
    rois["Lesion"] = [builders.rectangle((0, 2), (0, 2), 0)]
    builders.save(builders.rtstruct(rois), tmp_path / "theirs/a.dcm")
    config = sites.configured(tmp_path / "site", "data.classes={lesion: 10}")
    result = validate(
        None, config, tmp_path / "out", predictions=tmp_path / "theirs", on_event=heard
    )
    assert result.mean_dice == pytest.approx(1)
    assert heard.warnings("scored as background: BODY")


def test_other_data_is_read_once_except_for_the_three_cases_in_the_report(project, scans_read):
    other = sites.write_site(project / "other", range(10, 16))
    result = validate("runs/site", other, on_event=ignore_event)
    assert sorted(scans_read.values()) == [1, 1, 1, 2, 2, 2]
    assert len(list((result.folder / "masks").iterdir())) == 6


def test_other_windows_and_mirroring_leave_the_runs_own_results_alone(project):
    own = project / "runs/site/validation/metrics.json"
    before = own.read_bytes()
    assert run(["validate", "--overlap", "0", "--tta", "--device", "cpu"]) == 0
    assert own.read_bytes() == before
    scan, folder = project / "site/images/c3.nii.gz", "runs/site/validation-tta-overlap-0"
    (expected,) = predict(scan, tta=True, overlap=0, device="cpu", on_event=ignore_event)
    assert np.array_equal(load(project / folder / "masks/c3.nii.gz"), load(expected.masks[0]))


def test_options_of_a_model_are_refused_where_none_runs(project):
    with pytest.raises(InputError, match="with --predictions no model runs"):
        validate(predictions="runs/site/validation/masks", tta=True, on_event=ignore_event)


def test_a_model_file_of_a_smaller_budget_gets_a_warning_and_is_then_replaced(project):
    settings = f"data.table={project / 'site/cases.csv'}", sites.CLASSES, "train.steps=71"
    with mock.patch("segtrain.training.run.finish_run"):  # as if killed in the last validation
        sites.trained(project / "site", *settings)
    validate(on_event=(heard := Heard()))
    assert heard.warnings("is from step 70, and its run has trained further")
    with pytest.raises(InputError, match="has no scores: it is unfinished"):
        compare([project / "runs/site"] * 2)
    result = sites.trained(project / "site", *settings)
    model = read_model(project / "runs/site/model.safetensors")
    assert model.provenance.steps == 71
    assert result.metrics["made_from"]["weights"] == [model.digest]
