import html
from pathlib import Path

import numpy as np
import pytest

from segtrain import validate
from segtrain.commands.compare import compare
from segtrain.commands.printing import print_result
from segtrain.errors import InputError
from segtrain.events import ignore_event
from segtrain.metrics.scores import SCORES
from tests.commands import sites
from tests.commands.sites import blocks


@pytest.fixture
def scored(tmp_path, monkeypatch):
    """Scores four masks: two are right, one lies a voxel (2 mm) aside, and one is empty."""
    monkeypatch.chdir(tmp_path)
    root = sites.write_site(tmp_path / "site", range(4))
    rows = ["id,Scanner Make,patient", "c0,[red]A,ann", "c1,[red]A,bob", "c2,B,bob", "c3,,cy"]
    (root / "cases.csv").write_text("\n".join(rows))
    for seed, mask in enumerate([blocks(0), np.roll(blocks(1), 1, 0), blocks(2), 0 * blocks(3)]):
        sites.save(tmp_path / f"theirs/c{seed}.nii", mask)

    def score(*settings, **options):
        config = sites.configured(root, f"data.table={root / 'cases.csv'}", *settings)
        return validate(None, config, "out", predictions="theirs", on_event=ignore_event, **options)

    return score


def test_a_pattern_that_fits_no_id_is_refused(scored):
    with pytest.raises(InputError, match="fits none of the ids: c0"):
        scored(by="*-{phase}")


def test_each_value_of_a_column_is_scored_separately(scored, capsys):
    result = scored(by="scanner_make")
    values = result.metrics["by"]["values"]
    assert {value: (own["cases"], own["mean_dice"]) for value, own in values.items()} == {
        "[red]A": (["c0", "c1"], pytest.approx(0.9)),
        "B": (["c2"], 1),
        "": (["c3"], 0),
    }
    print_result(result)
    words = " ".join(capsys.readouterr().out.split())
    assert "[red]A 2 0.900 0.800 to 1.000 only 2 patients" in words
    assert "Scores by scanner_make" in (result.folder / "report.html").read_text("utf-8")


def test_patients_come_from_the_groups_or_else_from_their_column(scored):
    metrics = scored().metrics
    assert [case["patient"] for case in metrics["cases"]] == ["ann", "bob", "bob", "cy"]
    assert metrics["patients"] == 3
    metrics = scored("data.group=Scanner Make", "data.exclude=[c3]").metrics
    assert [case["patient"] for case in metrics["cases"]] == ["[red]A", "[red]A", "B"]


def test_the_tolerance_is_used_and_recorded(scored):
    for tolerance, is_near in ((2, True), (1.5, False)):
        result = scored(tolerance=tolerance)
        assert result.metrics["surface_tolerance_mm"] == tolerance
        assert (result.metrics["cases"][1]["classes"]["class_1"]["surface_dice"] == 1) == is_near
        assert f"Dice at {tolerance}&nbsp;mm" in (result.folder / "report.html").read_text("utf-8")


def test_every_score_in_the_table_is_in_the_files_the_report_and_compare(scored):
    result = scored()
    page = html.unescape((result.folder / "report.html").read_text("utf-8"))
    columns = (result.folder / "cases.csv").read_text().splitlines()[0].split(",")
    for name, spec in SCORES.items():
        assert name in columns
        assert page.count(f"<th>{spec.title}") >= 2  # in the table of every score, and in the key
        assert spec.meaning in page
        comparison = compare([result.folder] * 2, Path(name), ignore_event, name)
        mean = result.metrics["classes"]["class_1"][name]["mean"]
        assert comparison.content["runs"][1]["classes"]["class_1"] == pytest.approx(mean)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "scaner"}, "--by names 'scaner'.*scannermake"),
        ({"tolerance": -1}, "0 mm or more"),
        ({"tolerance": float("nan")}, "0 mm or more"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(scored, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        scored(**options)
    assert not (tmp_path / "out").exists()
