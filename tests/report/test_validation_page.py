import base64
import hashlib
import json
import re
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from segtrain.geometry import Volume
from segtrain.metrics.lesions import Lesions
from segtrain.metrics.scores import ClassScore
from segtrain.metrics.summary import break_down, summarise
from segtrain.report import plots
from segtrain.report.html import format_amount
from segtrain.report.pictures import draw_class
from segtrain.report.validation_page import Report, write_report
from tests.metrics.builders import case_score, label_map, voxels

BARE = Report("run", None, None, [], {}, [], [], [])


class Page(HTMLParser):
    def __init__(self, report, folder):
        super().__init__()
        self.tags, self.links, self.text, self.unseen = [], [], "", {}
        write_report(folder / "report.html", report)
        self.source = (folder / "report.html").read_text(encoding="utf-8")
        self.feed(self.source)
        self.text = re.sub(r"\s+", " ", self.text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        if self.lasttag in ("script", "style", "template") and data.strip():
            self.unseen[self.lasttag] = data
        else:
            self.text += f" {data} "


def text_of(scores, names, folder):
    return Page(replace(BARE, summary=summarise(scores, names)), folder).text


def full_report(name):
    mask = label_map(voxels((5, 5, 5), (2, 2, 2)), 3)
    picture = draw_class(Volume(mask.codes[None], mask.grid), mask, mask, 0)
    scores = [case_score(name, 0.9, 0, None), case_score("b", 0.7, 0.5, None)]
    before = [case_score(name, 0.8, 0, None), scores[1]]
    names = [name, "tumour", "cyst"]
    summary = summarise(scores, names)
    history = [
        {"step": 1, "loss": 1.0, "loss_scale": 65536.0, "validation_dice": None},
        {"step": 2, "loss": float("nan"), "loss_scale": 0.0, "validation_dice": 0.5},
        {"step": 3, "loss": 1.0, "loss_scale": 512.0, "validation_dice": 0.6},
    ]
    return Report(
        name,
        replace(summary, by=break_down(summary, name, {name: name, "b": ""})),
        summarise(before, names),
        [("Worst", scores[0], picture)],
        {name: history, "fold 1": []},
        [(name, name, name)],
        [name],
        [(name, name)],
        {name: {0: picture}},
    )


def test_the_report_states_the_scores(tmp_path):
    text = Page(full_report("liver"), tmp_path).text
    assert "0.525 mean Dice" in text
    assert "0.500 before non-largest components were removed" in text
    assert "1 missed of 4 labelled structures" in text
    assert re.search(r"liver 2 0\.800 0\.700.0\.900† 0\.678 ", text)
    assert "from only 2 patients" in text
    assert "Worst: liver mean Dice 0.450; tumour, Dice 0.000 missed" in text
    assert "Reference volume (ml) Predicted volume (ml)" in text
    assert "lesions found" not in text
    assert not re.search(r"\b(None|nan)\b", text)


def test_names_stay_text_and_nothing_is_fetched(tmp_path):
    name = '"><script src="x">$\\bad$ 肝臓 {{ 1 }}'
    page = Page(full_report(name), tmp_path)
    plain = Page(full_report("PLAIN"), tmp_path)
    assert page.text == plain.text.replace("PLAIN", name)
    assert page.tags == plain.tags
    assert page.unseen["script"] == plain.unseen["script"]
    assert json.loads(page.unseen["template"])["names"][0] == name
    kinds = [link.split(";")[0] for link in page.links]
    assert kinds == ["data:image/webp"] * 6 + ["data:image/svg+xml"]
    charts = base64.b64decode(page.links[-1].split(",")[1])
    assert b"Loss scale" in charts
    assert b"Training loss" not in charts  # It never varied.


def test_the_page_lets_only_its_own_script_run(tmp_path):
    page = Page(full_report("liver"), tmp_path)
    digest = base64.b64encode(hashlib.sha256(page.unseen["script"].encode()).digest()).decode()
    assert f"script-src 'sha256-{digest}'\"" in page.source
    assert "default-src 'none'" in page.source


def test_the_headline_counts_lesions_where_there_are_several(tmp_path):
    cases = [case_score(case, 0.6, 0.9) for case in "abc"]
    for number, found in enumerate((1, 1, 0)):
        lesions = Lesions((0, 0, 0, found), (4, 1 - found, 0, 0), spurious=number)
        tumour, liver = cases[number].classes
        cases[number] = replace(cases[number], classes=(replace(tumour, lesions=lesions), liver))
    text = text_of(cases, ["tumour", "liver"], tmp_path)
    assert "2 of 15 lesions found 13 missed, in tumour" in text
    assert "3 spurious lesions lesion F1 0.200" in text
    assert "0 missed of 3 other labelled structures" in text


@pytest.mark.parametrize("count", [9, 10])
def test_an_interval_from_few_patients_is_marked(tmp_path, count):
    text = text_of([case_score(str(n), 0.9) for n in range(count)], ["tumour"], tmp_path)
    assert ("†" in text) == (count < 10)


def test_a_structure_with_no_overlap_is_missed(tmp_path):
    beside = replace(case_score("a", 0).classes[0], outcome="found")
    text = text_of([case_score("a", beside), case_score("b", 0.5)], ["liver"], tmp_path)
    assert "1 missed of 2 labelled structures" in text
    assert re.search(r" a 0\.000 [\d. ]+ no overlap b ", text)


def test_a_class_that_was_not_annotated_is_in_no_count(tmp_path):
    unannotated = ClassScore("unknown")
    cases = [case_score("a", 0.8, unannotated), case_score("b", unannotated, unannotated)]
    text = text_of(cases, ["liver", "larynx"], tmp_path)
    assert "0.800 mean Dice" in text
    assert "0 missed of 1 labelled structures" in text
    assert "Absent Not annotated liver 1 0 0 0 0 1 larynx 0 0 0 0 0 2" in text
    assert not re.search(r"\b(None|nan)\b", text)


@pytest.mark.parametrize(("volumes_ml", "is_plotted"), [([3, 3, 3], False), ([3, 4, 6], True)])
def test_plots_that_cannot_vary_are_left_out(tmp_path, volumes_ml, is_plotted):
    classes = [replace(case_score("", ml / 10).classes[0], predicted_ml=ml) for ml in volumes_ml]
    cases = [case_score(str(number), own) for number, own in enumerate(classes)]
    page = Page(replace(BARE, summary=summarise(cases, ["liver"])), tmp_path)
    assert page.tags.count("circle") == (6 if is_plotted else 0)
    assert ("Volume agreement" in page.text) == is_plotted


def test_small_amounts_keep_their_significant_figures():
    texts = [format_amount(ml) for ml in (1234.5, 12.34, -0.123, 0.0123, 0.000123, 1e-17)]
    assert texts == ["1,234", "12.3", "-0.12", "0.012", "0.00012", "0.00"]


def test_with_nothing_held_out_the_report_says_so(tmp_path):
    page = Page(replace(BARE, title="odd \udcff name", histories={"run": []}), tmp_path)
    assert "No case was held out" in page.text
    assert "not a medical device" in page.text
    assert not page.links


def test_downsampling_a_long_history_keeps_a_brief_peak_of_memory():
    history = [{"step": n, "memory_bytes": 2**30 * (9 if n == 777 else 1)} for n in range(5000)]
    chart = next(chart for chart in plots.TRAINING_CHARTS if chart.column == "memory_bytes")
    points = plots.chart_points(history, chart)
    assert len(points) == plots.MAX_POINTS
    assert points.max(axis=0) == pytest.approx([4999, 9])


def test_importing_the_report_loads_nothing_heavy():
    code = "import sys, segtrain.report.validation_page; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "matplotlib", "jinja2", "PIL", "scipy"} & set(loaded)
