import base64
import re
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from segtrain.evaluation.figures import curves, cut_views
from segtrain.evaluation.report import Report, write_report
from segtrain.evaluation.summary import summarise
from segtrain.geometry import Volume
from tests.evaluation.builders import case_score, label_map, voxels

BARE = Report("run", None, None, [], {}, [], [], [])


class Page(HTMLParser):
    def __init__(self, report, folder):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        write_report(folder / "report.html", report)
        self.feed((folder / "report.html").read_text(encoding="utf-8"))
        self.text = re.sub(r"\s+", " ", self.text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += f" {data} "


def full_report(name):
    mask = label_map(voxels((5, 5, 5), (2, 2, 2)), 3)
    views = cut_views(Volume(mask.codes[None], mask.grid), mask, mask)
    scores = [case_score(name, 0.9, 0, None), case_score("b", 0.7, 0.5, None)]
    before = [case_score(name, 0.8, 0, None), scores[1]]
    names = [name, "tumour", "cyst"]
    history = [
        {"step": 1, "loss": 1.0, "loss_scale": 65536.0, "validation_dice": None},
        {"step": 2, "loss": float("nan"), "loss_scale": 0.0, "validation_dice": 0.5},
    ]
    return Report(
        name,
        summarise(scores, names),
        summarise(before, names),
        [("Worst", scores[0], views)],
        {name: history, "fold 1": []},
        [(name, name, name)],
        [name],
        [(name, name)],
    )


def test_the_report_states_the_scores(tmp_path):
    text = Page(full_report("liver"), tmp_path).text
    assert "0.525 mean Dice" in text
    assert "0.500 before stray parts were removed" in text
    assert "1 missed of 4 labelled structures" in text
    assert re.search(r"liver 0\.800 0\.700.0\.900 0\.750 ", text)
    assert "Worst: liver mean Dice 0.450" in text
    assert "liver 0.900 tumour missed" in text
    assert not re.search(r"\b(None|nan)\b", text)


def test_names_stay_text_and_nothing_is_fetched(tmp_path):
    name = '"><script src="x">$\\bad$ 肝臓 {{ 1 }}'
    page = Page(full_report(name), tmp_path)
    plain = Page(full_report("PLAIN"), tmp_path)
    assert page.text == plain.text.replace("PLAIN", name)
    assert "script" not in page.tags
    kinds = [link.split(";")[0] for link in page.links]
    assert kinds == ["data:image/png"] * 3 + ["data:image/svg+xml"]
    assert b"Loss scale" in base64.b64decode(page.links[-1].split(",")[1])


def test_with_nothing_held_out_the_report_says_so(tmp_path):
    page = Page(replace(BARE, title="odd \udcff name", histories={"run": []}), tmp_path)
    assert "No case was held out" in page.text
    assert "not a medical device" in page.text
    assert not page.links


def test_thinning_a_long_history_keeps_a_brief_peak_of_memory():
    history = [{"step": n, "memory_bytes": 2**30 * (9 if n == 777 else 1)} for n in range(5000)]
    chart = next(chart for chart in curves.CHARTS if chart.key == "memory_bytes")
    points = curves.chart_points(history, chart)
    assert len(points) == curves.MAX_POINTS
    assert points.max(axis=0) == pytest.approx([4999, 9])


def test_importing_the_report_loads_nothing_heavy():
    code = "import sys, segtrain.evaluation.report; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "matplotlib", "jinja2", "PIL", "scipy"} & set(loaded)
