import html
import shutil
from pathlib import Path

import numpy as np
import pytest

from segtrain import load_config, predict, train, validate
from segtrain.commands.compare import compare
from segtrain.commands.info import info
from segtrain.data.dataset_stats import measure_dataset
from segtrain.errors import InputError
from segtrain.events import Progress, ignore_event
from segtrain.inference.segmenter import Segmenter
from segtrain.model.model_file import read_model
from segtrain.runs.folder import Run
from segtrain.runs.provenance import current_metrics
from segtrain.training.run import Trainer
from tests.commands import sites
from tests.commands.sites import Heard, blocks, contents, dice, load, read_json, trained
from tests.data.discovery.trees import write_json
from tests.metrics.builders import label_map
from tests.report.test_study_files import assert_summary_is_of_cases
from tests.training.builders import Events, config_of

FOLDS = "data.folds=2"


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """Fold 1 alone, as in an array job, and then the rest. Each gives its result and its events."""
    root = sites.write_site(tmp_path_factory.mktemp("cv") / "site")
    first, second = Heard(), Heard()
    alone = trained(root, FOLDS, "data.fold=1", cv=True, on_event=first)
    file = root.parent / "site.yaml"
    file.write_text("data: {root: site, fold: 0}")
    config = load_config(file, sites.arguments(root, FOLDS)[1:])
    return (alone, first), (train(config, cv=True, on_event=second), second)


@pytest.fixture
def run(jobs):
    return jobs[1][0].run


@pytest.fixture
def copied(run, tmp_path):
    return shutil.copytree(run.parents[1], tmp_path / "copy") / "site"


def test_one_fold_at_a_time_and_then_the_rest_without_training_it_again(jobs):
    (alone, first), (pooled, second) = jobs
    assert alone.run == pooled.run / "fold_1"
    assert first.notes("The pooled result waits for fold_0.")
    assert len(second.notes("has spent its budget")) == 1


def test_the_pooled_result_scores_each_case_once_by_the_fold_that_held_it_out(run):
    pooled = read_json(run / "validation/metrics.json")
    assert sorted(case["case"] for case in pooled["cases"]) == ["c0", "c1", "c2", "c3"]
    dices = []
    for fold in ("fold_0", "fold_1"):
        split = read_json(run / fold / "plan.json")["split"]
        assert len(split["train"].keys() - split["val"].keys()) == len(split["val"]) == 2
        for case in split["val"]:
            mask = load(run / fold / "validation/masks" / f"{case}.nii.gz")
            dices += [dice(mask == n, blocks(int(case[1])) == n) for n in (1, 2)]
    unfiltered = pooled.get("mean_dice_with_all_components", pooled["mean_dice"])
    assert unfiltered == pytest.approx(np.mean(dices))
    assert unfiltered > 0.85


def test_the_planners_warnings_reach_the_reports_of_later_jobs(jobs, run):
    [warning] = jobs[0][1].warnings("too small")
    for part in (run, run / "fold_0"):
        assert warning in html.unescape((part / "validation/report.html").read_text("utf-8"))


def test_validate_predicts_the_pooled_result_again(run, tmp_path):
    result = validate(run, output=tmp_path, on_event=ignore_event)
    assert result.metrics == read_json(run / "validation/metrics.json")


def test_predicting_from_the_run_uses_all_folds(run, tmp_path):
    scan = sites.save(tmp_path / "new.nii.gz", sites.shaded(blocks(9)))

    def probabilities(model, name):
        predict(scan, model, tmp_path / name, probabilities=True, on_event=ignore_event)
        return np.stack([load(path) for path in sorted((tmp_path / name).rglob("*probab*"))])

    folds, together = [run / "fold_0", run / "fold_1"], probabilities(run, "all")
    np.testing.assert_array_equal(together, probabilities(folds, "repeated"))
    for fold in folds:
        assert np.abs(together - probabilities(fold, fold.name)).max() > 0.02


@pytest.mark.parametrize(
    ("overrides", "cv", "message"),
    [
        ([], False, "was trained with --cv"),
        (["data.fold=all"], True, "holds each fold out in turn"),
        (["data.folds=3"], True, "data.folds was 2 and is now 3"),
        (["data.fold=1", "loss.type=dice"], True, "loss.type was dice_ce"),
    ],
)
def test_other_settings_are_refused(copied, overrides, cv, message):
    before = contents(copied.parent / "runs/site")
    with pytest.raises(InputError, match=message):
        trained(copied, FOLDS, *overrides, cv=cv)
    assert contents(copied.parent / "runs/site") == before


def fold_masks(run):
    return sorted(run.glob("fold_*/validation/masks/*"))


def test_postprocessing_is_chosen_on_all_folds_together_and_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("segtrain.inference.postprocessing.SIGNIFICANCE", 0.1)  # four patients
    root, run = tmp_path / "site", Run(tmp_path / "runs/site")
    for seed in range(4):
        sites.write_case(root, f"c{seed}", *sites.with_a_stray(seed))

    def by_brightness(_segmenter, image):
        bright = image.array[0]
        return label_map(np.select([bright > 400, bright < 200], [1, 2]), 2, grid=image.grid)

    def assert_filtered(**options):
        metrics = trained(root, FOLDS, "train.steps=1", *options.pop("more", ()), **options).metrics
        assert (metrics["largest_component_only"], metrics["mean_dice"]) == (["class_1"], 1)
        assert metrics["mean_dice_with_all_components"] == pytest.approx((250 / 286 + 1) / 2)
        for fold in run.folds():
            assert read_model(fold.model).plan.largest_component_only == (0,)
            assert current_metrics(fold)["mean_dice"] == 1
        assert all(np.array_equal(load(p), blocks(int(p.name[1]))) for p in fold_masks(run.folder))

    monkeypatch.setattr(Segmenter, "segment", by_brightness)
    assert_filtered(cv=True)
    validate(run.fold(0).folder, on_event=ignore_event)
    assert_filtered(cv=True, restart=True, more=["data.fold=1"])


def test_pooling_reuses_the_folds_scores_whatever_became_of_their_masks(copied, monkeypatch):
    run = Run(copied.parent / "runs/site")
    before, (lost, *corrected) = run.read_metrics(), fold_masks(run.folder)
    pooled_masks = contents(run.validation / "masks")
    assert pooled_masks == {Path(path.name): path.read_bytes() for path in (lost, *corrected)}
    lost.unlink()
    for path in corrected:
        sites.save(path, 0 * blocks(0))
    shutil.rmtree(run.validation)
    monkeypatch.setattr("segtrain.evaluation.scoring.score_classes", None)
    assert trained(copied, FOLDS, cv=True).metrics == before
    assert not any(load(path).any() for path in corrected)
    assert contents(run.validation / "masks") == pooled_masks


def test_the_pooled_result_is_not_kept_once_a_fold_changes(copied):
    run = Run(copied.parent / "runs/site")
    shutil.rmtree(run.fold(1).folder)
    assert info(run.folder, ignore_event)["scores"] is None
    heard = Heard()
    assert validate(run.folder, on_event=heard).folder.name == "validation-unfinished"
    assert heard.warnings("left out: fold_1")
    compare([run.folder, run.fold(0).folder], copied.parent / "comparison", heard)
    assert heard.warnings("no scores yet for fold_1")


@pytest.mark.parametrize(
    ("seeds", "overrides", "message"),
    [([4], [], r"other data \(new: c4"), ([], ["loss.type=dice"], "loss.type was dice_ce")],
)
def test_a_job_must_agree_with_one_that_has_saved_nothing_yet(copied, seeds, overrides, message):
    run = Run(copied.parent / "runs/site")
    for fold in run.folds():
        shutil.rmtree(fold.folder)
        fold.folder.mkdir()
    sites.write_site(copied, seeds)
    with run.fold(0).locked(), pytest.raises(InputError, match=message):
        trained(copied, FOLDS, "data.fold=1", *overrides, cv=True)


def test_a_later_job_refuses_cases_that_the_earlier_folds_did_not_have(copied):
    shutil.rmtree(copied.parent / "runs/site/fold_0")
    sites.write_site(copied, [4])
    with pytest.raises(InputError, match=r"fold_1 was trained on other data \(new: c4"):
        trained(copied, FOLDS, "data.fold=0", cv=True)


def test_restarting_a_plain_run_as_one_fold_moves_all_of_it_aside(project):
    before, heard = contents(project / "runs/site"), Heard()
    overrides = FOLDS, "data.fold=0", "train.steps=1"
    trained(project / "site", *overrides, cv=True, restart=True, on_event=heard)
    [old] = (project / "runs").glob("site.old-*")
    assert contents(old) == before
    assert heard.notes("waits for fold_1")


def test_a_first_cross_validation_measures_the_data_once_a_fold(job, tmp_path):
    events = Events()
    train(config_of(job, tmp_path, "train.steps=1", FOLDS), cv=True, on_event=events)
    readings = [e for e in events if isinstance(e, Progress) and e.task == "Reading"]
    assert sum(event.done == event.total for event in readings) == 2


def test_every_fold_of_a_splits_file_is_trained_or_refused_before_any_work(tmp_path, monkeypatch):
    root = sites.write_site(tmp_path / "site", range(7))
    names = [f"c{number}" for number in range(7)]
    folds = [{"train": sorted({*names} - {name}), "val": [name]} for name in names]
    held_out = []

    def note_the_split(_trainer, _run, config, dataset, *_):
        held_out.extend(measure_dataset(config, dataset, ignore_event).split.val)

    monkeypatch.setattr(Trainer, "train", note_the_split)
    write_json(root / "splits_final.json", [*folds, {"train": names, "val": []}])
    with pytest.raises(InputError, match=r"fold 7 of splits_final.json holds out none"):
        trained(root, cv=True)
    assert not (tmp_path / "runs").exists()
    write_json(root / "splits_final.json", folds)
    trained(root, cv=True)
    assert held_out == names


def test_folds_that_kept_only_their_models_are_not_planned_again(copied):
    run = copied.parent / "runs/site"
    for checkpoint in run.glob("fold_*/checkpoint.pt"):
        checkpoint.unlink()
    before = contents(run)
    with pytest.raises(InputError, match=r"model\.features was"):
        trained(copied, FOLDS, "model.features=[4,4]", cv=True)
    assert contents(run) == before


def test_the_pooled_summary_is_by_fold_too_and_the_methods_say_what_was_done(run):
    rows = assert_summary_is_of_cases(run / "validation")
    assert {(row["fold"], row["n"]) for row in rows} == {("all", "4"), ("0", "2"), ("1", "2")}
    assert "fold" not in assert_summary_is_of_cases(run / "fold_0/validation")[0]
    page = html.unescape((run / "validation/report.html").read_text("utf-8"))
    methods = page.split('class="methods">')[1].split("</p>")[0]
    for fact in ("2 patches of 16 x 16 x 8", "Adam optimiser", "rate was 0.03", "took 70 steps"):
        assert fact in methods
    assert "Each was trained on 2 cases. In a 2-fold cross-validation, 4 cases were" in methods
    assert not any(word in methods for word in ("augmented", "mirrored", "resampled", "patients"))
