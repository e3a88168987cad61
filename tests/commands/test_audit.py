import csv
import shutil
from pathlib import Path

import numpy as np
import pytest

from segtrain.commands.audit import audit
from segtrain.commands.main import run
from segtrain.errors import InputError
from tests.commands import sites
from tests.commands.sites import Heard

MARKUP = "=<b>c1"
LEARNED = ("site/images/c0.nii.gz", "site/masks/c0.nii.gz")


def rows_of(folder):
    with (folder / "cases.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_each_fold_audits_its_held_out_cases_and_a_corrected_mask_leaves_the_list(tmp_path, capsys):
    root = sites.write_site(tmp_path / "site", range(10))
    for kind in ("images", "masks"):
        (root / kind / "c1.nii.gz").rename(root / kind / f"{MARKUP}.nii.gz")
    mask = root / "masks" / f"{MARKUP}.nii.gz"
    right = sites.load(mask)
    sites.save(mask, np.array([0, 2, 1], right.dtype)[right])
    folder = sites.trained(root, sites.CLASSES, "data.folds=2", cv=True).run

    assert run(["audit", str(folder), "--device", "cpu"]) == 0
    rows = rows_of(folder / "audit")
    assert list(rows[0]) == ["case", "class", "score", "reason"]
    assert len(rows) == 20
    assert {(row["case"], row["class"], row["reason"].split(":")[0]) for row in rows[:2]} == {
        (f"'{MARKUP}", "organ", "swapped with lesion"),
        (f"'{MARKUP}", "lesion", "swapped with organ"),
    }
    scores = [float(row["score"]) for row in rows]
    assert scores == sorted(scores, reverse=True)
    page = (folder / "audit" / "report.html").read_text("utf-8")
    assert "=&lt;b&gt;c1" in page
    assert MARKUP not in page
    assert page.count("<details") == sum(score >= 4 for score in scores)
    assert 'class="close-up"' in page
    assert MARKUP in capsys.readouterr().out

    sites.save(mask, right)
    result = audit(folder, device="cpu", on_event=Heard())
    assert result.page.parent.name == "audit"
    assert not any(verdict.is_suspect for verdict in result.verdicts if verdict.case == MARKUP)


def test_few_cases_give_a_warning_and_an_edited_table_is_kept(project):
    heard = Heard()
    folder = audit(device="cpu", on_event=heard).page.parent
    assert heard.warnings("Only 2 cases were held out")
    assert {row["case"] for row in rows_of(folder)} == {"c3", "c4"}
    noted = (folder / "cases.csv").read_text() + "c3 is fine\n"
    (folder / "cases.csv").write_text(noted)
    assert audit(device="cpu", on_event=heard).page.parent.name == "audit_2"
    assert heard.warnings("is kept")
    assert (folder / "cases.csv").read_text() == noted


def test_overlapping_classes_ignored_voxels_and_a_scan_seen_in_training(site_run, tmp_path):
    root, heard = sites.write_site(tmp_path / "site", range(2), values=(1, 2, 9)), Heard()
    classes = "data.classes={organ: [1, 2], lesion: 2}", "data.ignore=9", "data.folds=2"
    sites.write_case(root, "c0", *(sites.load(site_run.parents[1] / path) for path in LEARNED))
    tuning = f"train.init_from={site_run}", "train.steps=1"
    folder = sites.trained(root, *classes, *tuning, cv=True).run
    assert len(audit(folder, device="cpu", on_event=heard).verdicts) == 4
    assert heard.warnings("The model was trained on c0")


def test_a_run_with_nothing_held_out_is_told_to_cross_validate(tmp_path):
    root = sites.write_site(tmp_path / "site", range(2))
    folder = sites.trained(root, "data.fold=all", "train.steps=1").run
    with pytest.raises(InputError, match=r"held nothing out.*--cv"):
        audit(folder, device="cpu", on_event=Heard())
    assert not (folder / "audit").exists()


def test_a_model_file_is_refused(site_run, tmp_path):
    model = Path(shutil.copy(site_run / "model.safetensors", tmp_path))
    with pytest.raises(InputError, match="is a model file"):
        audit(model, device="cpu", on_event=Heard())
