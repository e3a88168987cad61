import csv
from pathlib import Path

import numpy as np
import pytest

from tests.commands.test_predict import files, predict, voxels  # noqa: F401
from tests.inference.builders import saved, thresholding
from tests.io.builders import save_nifti

SHARP = ((0, 0), (5, -2.5))


def rows(path="predictions/uncertainty.csv"):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def run(predict, tmp_path):  # noqa: F811
    """Predicts scans whose organs have these intensities. The model's threshold is 50."""
    saved(thresholding(SHARP, values=(1,)), tmp_path / "model.safetensors")

    def command(brightness_by_name, *options):
        for name, hu in brightness_by_name.items():
            Path("scans", name).parent.mkdir(parents=True, exist_ok=True)
            organ = np.pad(np.full((3, 3, 3), hu, np.int16), 1, constant_values=-200)
            save_nifti(f"scans/{name}.nii", organ)
        return predict("scans", "--uncertainty", *options)

    return command


def test_the_table_ranks_every_scan_of_the_folder_over_reruns(run):
    assert "uncertainty 0.039" in run({"clear": 200, "=faint": 60, "site/fair": 100})
    assert [row["scan"] for row in rows()] == ["'=faint", "site/fair", "clear"]
    assert "Skipping 3 of 4" in run({"dim": 80}, "--skip-existing")
    whole = rows()
    assert [row["scan"] for row in whole] == ["'=faint", "dim", "site/fair", "clear"]
    sure = 1 / (1 + np.exp(-1.5))
    assert float(whole[1]["uncertainty"]) == pytest.approx((1 - sure) / (1 + sure), abs=1e-3)
    assert (whole[1]["least_certain_class"], whole[1]["measure"]) == ("organ", "entropy")
    assert voxels("predictions/dim.uncertainty.nii.gz").shape == (5, 5, 5)

    Path("predictions/uncertainty.csv").unlink()
    assert "Skipping 4 of 4" in run({}, "--skip-existing")
    assert rows() == whole


def test_a_table_that_was_edited_is_kept(run, tmp_path):
    run({"a": 100})
    table = tmp_path / "predictions/uncertainty.csv"
    table.write_bytes(edited := table.read_bytes() + b"reviewed\r\n")
    assert "uncertainty.csv is kept" in run({"b": 60})
    assert table.read_bytes() == edited
    assert [row["scan"] for row in rows("predictions/uncertainty_2.csv")] == ["b", "a"]


def test_several_models_rank_by_their_disagreement(run, tmp_path):
    saved(thresholding(((0, 0), (5, -7.5)), values=(1,)), tmp_path / "strict.safetensors")
    run({"agreed": 300, "disputed": 110}, "--run", "strict.safetensors")
    found = [(row["scan"], row["measure"]) for row in rows()]
    assert found == [("disputed", "disagreement"), ("agreed", "disagreement")]


def test_maps_beside_the_scans_are_not_taken_for_scans(run, tmp_path):
    run({"a": 100}, "-o", "scans")
    before = files(tmp_path / "scans")
    run({}, "-o", "scans")
    assert files(tmp_path / "scans") == before
