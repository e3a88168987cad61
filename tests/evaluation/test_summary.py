import csv
import json

import numpy as np
import pytest
from scipy import stats

from segtrain.evaluation.summary import Estimate, summarise, write_results
from tests.evaluation.builders import case_score

DICE = np.random.default_rng(0).beta(8, 2, 40).tolist()


def test_the_mean_is_over_classes_of_the_mean_over_cases():
    scores = [case_score("a", 0.9, 0.2, None), case_score("b", 0.6, None, None)]
    summary = summarise([*scores, case_score("c", 0, None, None)], ["liver", "tumour", "cyst"])
    assert summary.mean_dice == pytest.approx((0.5 + 0.2) / 2)
    liver, tumour, cyst = summary.classes.values()
    assert liver.outcomes == {"found": 2, "missed": 1, "spurious": 0, "absent": 0}
    assert tumour.metrics["dice"] == Estimate(0.2, None)
    assert tumour.metrics["truth_ml"].mean == 4
    assert set(cyst.metrics.values()) == {Estimate(None, None)}


def test_the_interval_equals_scipys_percentile_bootstrap():
    summary = summarise([case_score(str(n), dice) for n, dice in enumerate(DICE)], ["liver"])
    expected = stats.bootstrap([DICE], np.mean, method="percentile", random_state=1)
    assert summary.mean_dice_interval == pytest.approx(expected.confidence_interval, abs=0.004)
    assert summary.classes["liver"].metrics["dice"].interval == summary.mean_dice_interval


def test_repeating_a_patients_scans_does_not_narrow_the_interval():
    once = [case_score(str(n), dice) for n, dice in enumerate(DICE)]
    repeated = [case_score(f"{n}-{k}", d, group=str(n)) for k in "abc" for n, d in enumerate(DICE)]
    interval = summarise(once, ["liver"]).mean_dice_interval
    assert summarise(repeated[::-1], ["liver"]).mean_dice_interval == pytest.approx(interval)


@pytest.mark.parametrize("scores", [[], [case_score("a", None)]])
def test_nothing_to_score_gives_null(scores, tmp_path):
    write_results(tmp_path, summarise(scores, ["liver"]))
    assert json.loads((tmp_path / "metrics.json").read_text())["mean_dice"] is None


def test_results_read_back_and_names_stay_text(tmp_path):
    scores = [case_score("=SUM(A1)", 0.5, None, group="@x"), case_score('007,"肝"', 0, 1 / 3)]
    write_results(tmp_path, summarise(scores, ["-liver", "tumour"]), {"run": "demo"})
    content = json.loads((tmp_path / "metrics.json").read_text())
    assert (content["format_version"], content["run"]) == (1, "demo")
    assert [case["case"] for case in content["cases"]] == ["=SUM(A1)", '007,"肝"']
    with (tmp_path / "cases.csv").open(encoding="utf-8", newline="") as file:
        rows = [list(row.values())[:5] for row in csv.DictReader(file)]
    assert rows[:3] == [
        ["'=SUM(A1)", "'@x", "'-liver", "found", "0.5"],
        ["'=SUM(A1)", "'@x", "tumour", "absent", ""],
        ['007,"肝"', '007,"肝"', "'-liver", "missed", "0"],
    ]
