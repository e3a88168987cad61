import json
import shutil
from pathlib import Path

import pytest

from segtrain.commands.compare import compare
from segtrain.commands.main import run
from segtrain.errors import InputError
from segtrain.runs.resuming import changed_keys
from tests.commands import sites
from tests.commands.sites import Heard
from tests.report.test_study_files import rows_of, texts_of

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def scored(folder, dice, **about):
    """A validation folder. `dice` is by case and class, and `about` by key and case."""
    cases = [
        {
            "case": case,
            "group": case,
            "classes": {name: {"dice": value} for name, value in own.items()},
            **{key: values[case] for key, values in about.items()},
        }
        for case, own in dice.items()
    ]
    classes = {name: {} for own in dice.values() for name in own}
    write_json(Path(folder, "metrics.json"), {"classes": classes, "cases": cases})
    return Path(folder)


def level(dice, count=8, name="liver"):
    return {f"c{n}": {name: dice} for n in range(count)}


def nnunet_fold(folder, dice):
    cases = [
        {
            "reference_file": f"D:\\gt_segmentations\\{case}.nii.gz",
            "metrics": {key: {"Dice": value} for key, value in own.items()},
        }
        for case, own in dice.items()
    ]
    mean = {key: {} for key in cases[0]["metrics"]}
    write_json(Path(folder, "validation/summary.json"), {"mean": mean, "metric_per_case": cases})


def test_each_later_run_is_tested_against_the_first(capsys):
    scored("a", level(0.5)), scored("b", level(0.75)), scored("c", level(0.5))
    assert run(["compare", "a", "b", "c", "-o", "out", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed == sites.read_json(Path("out/comparison.json"))
    keys = ("run", "mean_dice", "interval", "p", "p_corrected", "verdict")
    assert [[each[key] for key in keys] for each in printed["differences"]] == [
        ["b", 0.25, [0.25, 0.25], 2 / 256, 4 / 256, "better"],
        ["c", 0, [0, 0], 1, 1, "not shown"],
    ]
    assert run(["compare", "b", "a"]) == 0
    assert "worse" in capsys.readouterr().out
    assert "-0.2500" in Path("comparison/comparison.html").read_text("utf-8")


@pytest.mark.parametrize("key", ["group", "patient"])
def test_scans_of_one_patient_count_once_if_any_run_says_so(key):
    owners = {f"c{n}": f"c{n // 2 * 2}" for n in range(8)}
    folders = [scored("a", level(0.5)), scored("b", level(0.75), **{key: owners})]
    [difference] = compare(folders, on_event=(heard := Heard())).content["differences"]
    assert (difference["patients"], difference["p"]) == (4, 2 / 16)
    assert difference["verdict"] == "too few patients"
    assert heard.warnings("too few patients (4)")


def test_patients_come_from_case_names_if_no_run_records_them():
    dice = {f"p{n}_{phase}": {"lv": 0.5} for n in range(3) for phase in ("ED", "ES")}
    assert compare([scored("a", dice), scored("b", dice)]).content["patients"] == 3
    alone = scored("c", dice, patient={case: case for case in dice})
    assert compare([Path("a"), alone]).content["patients"] == 6


def test_cases_that_were_trained_on_or_have_another_reference_are_left_out():
    folders = [scored("a", level(0.5, 4)), scored("b", level(0.5, 4) | level(1.0, 2))]

    def edit(folder, volume_ml, trained_on):
        metrics = sites.read_json(folder / "metrics.json")
        metrics["cases"][1]["classes"]["liver"]["truth_ml"] = volume_ml
        write_json(folder / "metrics.json", metrics | {"trained_on": trained_on})

    edit(folders[0], 10, [])
    edit(folders[1], 12, ["c0"])
    content = compare(folders).content
    assert (content["cases"], content["differences"][0]["mean_dice"]) == (["c2", "c3"], 0)
    edit(folders[1], 10, [*level(0, 4)])
    with pytest.raises(InputError, match="no case is left to compare, as b was trained on c0"):
        compare(folders)


def test_a_class_that_was_not_annotated_is_left_out_of_every_run():
    absent = {"x": {"cord": 0.5, "larynx": 0.0}, "y": {"cord": 0.5, "larynx": 0.5}}
    unknown = {"x": {"cord": 0.75}, "y": {"cord": 0.75, "larynx": 0.5}}
    folders = [scored("a", absent), scored("b", unknown)]
    content = compare(folders, on_event=(heard := Heard())).content
    [difference] = content["differences"]
    assert [each["mean_dice"] for each in content["runs"]] == [0.5, 0.625]
    assert [(c["mean_dice"], c["patients"]) for c in difference["classes"].values()] == [
        (0.25, 2),
        (0, 1),
    ]
    assert heard.warnings("larynx in x")


def test_the_cases_that_changed_most_include_a_new_false_positive():
    first = level(0.5) | {"healthy": {"liver": None}}
    later = level(0.5) | {"healthy": {"liver": 0.0}, "c1": {"liver": 0.25}, "c2": {"liver": 1.0}}
    [difference] = compare([scored("a", first), scored("b", later)]).content["differences"]
    changes = [(each["case"], each["change"]) for each in difference["changed_most"]]
    assert changes == [("healthy", -1), ("c1", -0.25), ("c2", 0.5)]


def test_other_splits_are_compared_on_their_common_cases():
    folders = [scored("a", level(0.5, 6)), scored("b", level(0.75, 6) | {"extra": {"liver": 0}})]
    content = compare(folders, on_event=(heard := Heard())).content
    assert content["differences"][0]["mean_dice"] == 0.25
    assert content["warnings"] == heard.warnings("different splits")
    assert "b has extra" in content["warnings"][0]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("other_cases", "no case in common: a has c0, c1; other_cases has z"),
        ("other_class", "no class in common: a has liver; other_class has spleen"),
        ("missing", "missing does not exist"),
        ("empty", "neither a run nor a validation folder"),
        ("percent", "is damaged"),
        ("model.safetensors", "is a file, with no scores"),
        (None, "two runs"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(second, message):
    scored("other_cases", {"z": {"liver": 1}}), scored("other_class", level(1, name="spleen"))
    scored("percent", level(80)), Path("empty").mkdir(), Path("model.safetensors").touch()
    with pytest.raises(InputError, match=message):
        compare([scored("a", level(0.5, 2)), *([Path(second)] if second else [])])
    assert not Path("comparison").exists()


def test_names_are_escaped(capsys):
    name = "<script>[red]"
    scored("<i>a", {name: {name: 0.5}}), scored("b", {name: {name: 0.75}})
    assert run(["compare", "<i>a", "b"]) == 0
    assert name in capsys.readouterr().out
    page = Path("comparison/comparison.html").read_text("utf-8")
    assert "&lt;script&gt;[red]" in page
    assert "<script" not in page
    assert "<i>" not in page


def test_only_its_own_comparison_of_the_same_runs_is_replaced():
    a, b, c = (scored(name, level(0.5)) for name in "abc")
    pages = [compare(folders).page.parent.name for folders in ([a, b], [b, a], [a, c])]
    assert pages == ["comparison", "comparison", "comparison_2"]
    Path("comparison/comparison.json").write_text("mine")
    assert compare([a, b], Path("comparison")).page.parent == Path("comparison/comparison")
    assert Path("comparison/comparison.json").read_text() == "mine"


def test_nnunets_folds_are_pooled_and_named_by_its_dataset_json():
    nnunet_fold("nn/fold_0", {"c0": {"(1, 2)": 0.75, "2": float("nan")}})
    nnunet_fold("nn/fold_1", {"c1": {"(1, 2)": 0.25, "2": 1.0}})
    Path("nn/fold_2").mkdir()
    labels = {"background": 0, "whole": [1, 2], "core": 2}
    write_json(Path("nn/dataset.json"), {"labels": labels, "regions_class_order": [1, 2]})
    ours = scored("a", {"c0": {"whole": 0.25, "core": None}, "c1": {"whole": 0.25, "core": 0.5}})
    content = compare([ours, Path("nn")], on_event=(heard := Heard())).content
    assert content["runs"][1]["classes"] == {"whole": 0.5, "core": 1}
    assert heard.warnings("no scores yet for fold_2")
    one_fold = compare([ours, Path("nn/fold_1/validation")]).content
    assert (one_fold["cases"], one_fold["differences"][0]["mean_dice"]) == (["c1"], 0.25)


def test_a_run_is_compared_with_a_variant_other_masks_and_nnunet(project):
    variant = shutil.copytree("runs/site", "runs/variant")
    config = Path(variant, "config.yaml")
    config.write_text(f"{config.read_text()}seed: 7\n")
    assert run(["validate", "runs/site", "--predictions", "site/masks"]) == 0
    nnunet_fold("nn", {case: {"1": 0.5, "2": 0.25} for case in ("c3", "c4")})
    folders = ["runs/site", variant, "runs/site/validation-masks", "nn/validation"]
    comparison = compare([Path(folder) for folder in folders])
    runs = comparison.content["runs"]
    own = sites.read_json(project / "runs/site/validation/metrics.json")["mean_dice"]
    assert [each["mean_dice"] for each in runs] == pytest.approx([own, own, 1, 0.375])
    assert [each["settings"] for each in runs] == [{"seed": "0"}, {"seed": "7"}, {}, {}]
    assert [each["steps"] for each in runs] == [70, 70, None, None]
    assert runs[3]["classes"] == {"organ": 0.5, "lesion": 0.25}
    assert "Learning curves" in comparison.page.read_text("utf-8")


def test_another_postprocessing_is_a_setting_that_differs(project):
    assert run(["validate", "runs/site", "--postprocess", "none"]) == 0
    runs = compare([Path("runs/site"), Path("runs/site/validation-postprocess-none")]).content[
        "runs"
    ]
    assert [each["settings"]["largest_component_only"] for each in runs] == ["organ", "none"]


def test_the_first_releases_results_are_read():
    folder = FIXTURES / "format_1/runs/tiny"
    content = compare([folder, folder / "validation"]).content
    mean_dice = sites.read_json(folder / "validation/metrics.json")["mean_dice"]
    assert [each["mean_dice"] for each in content["runs"]] == pytest.approx([mean_dice] * 2)
    assert content["differences"][0]["mean_dice"] == 0


def test_only_the_split_seed_changes_the_folds(tmp_path):
    root = sites.write_site(tmp_path / "site", range(6))

    def held_out(*overrides):
        return sites.measured(root, "data.folds=2", *overrides).split.val

    assert held_out("seed=1") == held_out("seed=0") != held_out("data.split_seed=1")
    plain = sites.configured(root)
    assert not changed_keys(plain, sites.configured(root, "data.split_seed=0"))
    assert "data.split_seed" in changed_keys(plain, sites.configured(root, "data.split_seed=1"))


def test_by_a_distance_lower_is_better_and_the_table_and_figure_follow(capsys):
    for name, first in (("a", 20), ("=b", 5)):
        path = scored(name, level(0.5)) / "metrics.json"
        metrics = sites.read_json(path)
        for number, case in enumerate(metrics["cases"]):
            case["classes"]["liver"]["hd95_mm"] = first + number
        write_json(path, metrics)
    assert run(["compare", "a", "=b", "--score", "hd95_mm", "--json"]) == 0
    [found] = json.loads(capsys.readouterr().out)["differences"]
    assert (found["mean"], found["interval"], found["verdict"]) == (-15, [-15, -15], "better")
    assert "mean_dice" not in found
    rows = rows_of(Path("comparison/summary.csv"))
    assert [(r["run"], r["score"], float(r["mean"]), float(r["q1"])) for r in rows] == [
        ("a", "hd95_mm", 23.5, 21.75),
        ("'=b", "hd95_mm", 8.5, 6.75),
    ]
    assert "8.50 ± 2.45" in Path("comparison/comparison.html").read_text("utf-8")
    [figure] = Path("comparison/figures").iterdir()
    assert "HD95 (mm): =b minus a" in texts_of(figure)
    with pytest.raises(InputError, match="Choose from dice, iou"):
        compare([Path("a"), Path("=b")], score="hd")
