"""The tables and figures that a paper takes from a validation."""

import csv
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest

from segtrain.metrics.scores import SCORES, CaseScore, ClassScore, score_classes
from segtrain.metrics.summary import break_down, summarise, write_results
from tests.metrics.builders import case_score, label_map, voxels
from tests.report.test_validation_page import BARE, Page

NAME = '=a "b" <c>&|$\\d$ 肝臓'


def rows_of(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def texts_of(path):
    found = ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")
    return [text.text.strip() for text in found if text.text]


def assert_summary_is_of_cases(folder):
    cases, rows = rows_of(folder / "cases.csv"), rows_of(folder / "summary.csv")
    for row in rows:
        own = [c for c in cases if c["class"] == row["class"] and c["outcome"] != "absent"]
        own = [c for c in own if row.get("fold", "all") in ("all", c.get("fold"))]
        values = [float(c[row["score"]]) for c in own if c[row["score"]]]
        assert int(row["n"]) == len(values)
        expected = [np.mean(values), *np.percentile(values, [50, 25, 75])]
        assert [float(row[k]) for k in ("mean", "median", "q1", "q3")] == pytest.approx(expected)
        if len(values) > 1:
            assert float(row["sd"]) == pytest.approx(np.std(values, ddof=1), abs=1e-12)
    return rows


def test_the_summary_equals_numpys_figures_from_the_cases_in_each_fold(tmp_path):
    dice = np.random.default_rng(0).random((12, 2)).tolist()
    dice[0][1], dice[1][1], dice[2][1] = None, 0, ClassScore("unknown")
    summary = summarise([case_score(f"c{n}", *own) for n, own in enumerate(dice)], [NAME, "b"])
    folds = break_down(summary, "fold", {f"c{n}": str(n % 2) for n in range(12)})
    metrics = write_results(tmp_path, replace(summary, folds=folds))
    rows = assert_summary_is_of_cases(tmp_path)
    count = 2 * len(SCORES)
    assert [row["fold"] for row in rows] == ["all"] * count + ["0"] * count + ["1"] * count
    assert (rows[0]["class"], rows[0]["score"]) == (f"'{NAME}", "dice")
    ends = [float(rows[0]["low"]), float(rows[0]["high"])]
    assert ends == metrics["classes"][NAME]["dice"]["interval"]


def test_the_page_opens_with_a_papers_table_and_its_figures_keep_their_text(tmp_path):
    scores = [replace(case_score("", d).classes[0], predicted_ml=9 * d) for d in (0.5, 0.6, 1)]
    summary = summarise(
        [case_score(str(n), own, 0.5) for n, own in enumerate(scores)], [NAME, "\a"]
    )
    history = [{"step": 1, "loss": 1.0}, {"step": 2, "loss": 0.5}]
    page = Page(replace(BARE, summary=summary, histories={NAME: history, "_b": history}), tmp_path)
    first = page.text.split("Methods")[0]
    assert f"{NAME} 3 0.700 ± 0.265 0.600 [0.550, 0.800] 8.30 ± 0.26 8.40 [8.20, 8.45]" in first
    figures = {path.stem: texts_of(path) for path in (tmp_path / "figures").iterdir()}
    assert {f"{NAME} (n = 3)", "\\x07 (n = 3)", "Dice"} <= set(figures.pop("dice"))
    assert {NAME, "_b", "Training loss"} <= set(figures.pop("learning-curves"))
    assert "HD95 (mm)" in figures.pop("hd95_mm")
    assert "Surface Dice at 2 mm" in figures.pop("surface_dice")
    [volumes] = figures.values()
    assert volumes[0] == NAME
    box = ElementTree.parse(tmp_path / "figures/dice.svg").find(".//{*}g/{*}rect")
    assert [float(box.get(key)) / 400 for key in ("x", "width")] == pytest.approx([0.55, 0.25])


@pytest.mark.parametrize(
    ("sides_by_case", "is_multifocal"),
    [
        ([(9, 1, 1, 2)] * 5, False),  # small fragments
        ([(9, 8)] * 5, False),  # a pair of organs
        ([(9,)] * 4 + [(9, 8)], False),  # one broken mask
        ([(9,)] * 3 + [(9, 5)] * 2, True),
        ([(2, 2, 1)] * 5, True),
    ],
)
def test_lesion_counts_come_first_only_for_multifocal_classes(
    tmp_path, sides_by_case, is_multifocal
):
    cases = []
    for number, sides in enumerate(sides_by_case):
        cubes = (np.s_[10 * n : 10 * n + side, :side, :side] for n, side in enumerate(sides))
        mask = label_map(voxels((40, 9, 9), *cubes), spacing_mm=(5, 5, 5))
        cases.append(CaseScore(str(number), str(number), score_classes(mask, mask)))
    text = Page(replace(BARE, summary=summarise(cases, ["it"])), tmp_path).text
    assert ("lesion" in text.split("Methods")[0]) == is_multifocal
