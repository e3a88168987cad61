import csv
import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from segtrain.metrics.lesions import Lesions
from segtrain.metrics.scores import ClassScore
from segtrain.metrics.summary import Statistics, break_down, summarise, write_results
from tests.metrics.builders import case_score

DICE = np.random.default_rng(0).beta(8, 2, 40).tolist()


def test_the_mean_is_over_classes_of_the_mean_over_cases():
    scores = [case_score("a", 0.9, 0.2, None), case_score("b", 0.6, None, None)]
    summary = summarise([*scores, case_score("c", 0, None, None)], ["liver", "tumour", "cyst"])
    assert summary.mean_dice == pytest.approx((0.5 + 0.2) / 2)
    liver, tumour, cyst = summary.classes.values()
    assert liver.outcomes == {"found": 2, "missed": 1, "spurious": 0, "absent": 0}
    assert tumour.metrics["dice"] == Statistics(0.2, None, 1, None, 0.2, 0.2, 0.2)
    assert tumour.metrics["truth_ml"].mean == 4
    assert set(cyst.metrics.values()) == {Statistics(None, None)}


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


def test_lesions_are_pooled_and_their_interval_equals_scipys_bootstrap():
    found, missed, spurious = counts = np.random.default_rng(0).integers(0, 6, (3, 30))
    usual = case_score("", 0.5).classes[0]
    scores = [
        case_score(str(n), replace(usual, lesions=Lesions((hit, 0, 0, 0), (0, lost, 0, 0), extra)))
        for n, (hit, lost, extra) in enumerate(counts.T.tolist())
    ]

    def f1(found, missed, spurious, axis=-1):
        return 2 * found.sum(axis) / (2 * found + missed + spurious).sum(axis)

    own = summarise(scores, ["tumour"]).to_json()["classes"]["tumour"]
    assert list(own["lesions"].values()) == [*counts.sum(axis=1), f1(found, missed, spurious)]
    assert [size["sensitivity"] for size in own["lesions_by_size"]] == [1, 0, None, None]
    expected = stats.bootstrap(tuple(counts), f1, paired=True, method="percentile", random_state=1)
    assert own["lesion_f1_interval"] == pytest.approx(expected.confidence_interval, abs=0.01)


def test_volume_agreement_is_predicted_minus_reference():
    usual = case_score("", 0.5).classes[0]  # Its reference holds 4 ml.
    scores = [case_score(str(ml), replace(usual, predicted_ml=ml)) for ml in (3, 5, 7)]
    agreement = summarise([*scores, case_score("a", None)], ["liver"]).classes["liver"].agreement
    assert (agreement.bias, *agreement.limits) == pytest.approx((1, 1 - 3.92, 1 + 3.92))


def test_a_class_that_was_not_annotated_is_left_out_of_both_files(tmp_path):
    scores = [case_score("a", 0.9, ClassScore("unknown")), case_score("b", 0.7, 0.2)]
    content = write_results(tmp_path, summarise(scores, ["liver", "larynx"]))
    assert content["mean_dice"] == pytest.approx((0.8 + 0.2) / 2)
    assert [list(case["classes"]) for case in content["cases"]] == [["liver"], ["liver", "larynx"]]
    assert content["classes"]["larynx"]["truth_ml"]["mean"] == 4
    assert len((tmp_path / "cases.csv").read_text().splitlines()) == 1 + 3


@pytest.mark.parametrize("scores", [[], [case_score("a", None)]])
def test_nothing_to_score_gives_null(scores, tmp_path):
    write_results(tmp_path, summarise(scores, ["liver"]))
    assert json.loads((tmp_path / "metrics.json").read_text())["mean_dice"] is None


def test_results_read_back_and_names_stay_text(tmp_path):
    scores = [case_score("=SUM(A1)", 0.5, None, group="@x"), case_score('007,"肝"', 0, 1 / 3)]
    summary = summarise(scores, ["-liver", "tumour"])
    by = break_down(summary, "=site", {case.case: "+A" for case in scores})
    write_results(tmp_path, replace(summary, by=by), {"run": "demo"})
    content = json.loads((tmp_path / "metrics.json").read_text())
    assert (content["format_version"], content["run"]) == (1, "demo")
    assert [case["case"] for case in content["cases"]] == ["=SUM(A1)", '007,"肝"']
    with (tmp_path / "cases.csv").open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    assert (header[-1], {row[-1] for row in rows}) == ("by", {"'+A"})
    assert [row[:5] for row in rows[:3]] == [
        ["'=SUM(A1)", "'@x", "'-liver", "found", "0.5"],
        ["'=SUM(A1)", "'@x", "tumour", "absent", ""],
        ['007,"肝"', '007,"肝"', "'-liver", "missed", "0"],
    ]
