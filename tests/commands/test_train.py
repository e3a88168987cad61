import gzip
import logging

import numpy as np
import pytest

import segtrain
from segtrain.commands.check import check
from segtrain.errors import InputError
from segtrain.events import ignore_event
from tests.commands import sites
from tests.commands.sites import CLASSES, Heard, contents, trained
from tests.io import builders


def test_moved_data_is_recognised_by_its_content(project):
    before = contents(project / "runs/site/validation")
    moved, heard = (project / "site").rename(project / "moved"), Heard()
    trained(moved, "name=site", "data.table=cases.csv", CLASSES, on_event=heard)
    assert heard.notes("has spent its budget")
    assert contents(project / "runs/site/validation") == before
    assert segtrain.validate(on_event=ignore_event).mean_dice > 0.9


def test_with_nothing_held_out_all_cases_are_trained_on_and_warnings_are_logged(tmp_path, caplog):
    root = sites.write_site(tmp_path / "site", range(2))
    result = segtrain.train(sites.configured(root, "data.fold=all", "train.steps=1"))
    split = sites.read_json(result.run / "plan.json")["split"]
    assert (list(split["train"]), split["val"], result.metrics) == (["c0", "c1"], {}, None)
    assert "No case was held out" in (result.folder / "report.html").read_text("utf-8")
    assert ("segtrain", logging.WARNING) in [record[:2] for record in caplog.record_tuples]
    with pytest.raises(InputError, match=r"held nothing out.*--data"):
        segtrain.validate(result.run)


def test_a_plain_run_is_not_continued_as_a_cross_validation(project):
    with pytest.raises(InputError, match="was trained without --cv"):
        trained(project / "site", cv=True)


def test_no_patients_name_or_birth_date_is_stored_or_printed(tmp_path):
    for seed in range(3):
        folder, mask = tmp_path / "site" / f"c{seed}", np.zeros(sites.SHAPE, np.uint8)
        mask[3:9, 4:10, 2:6] = 1
        image = sites.shaded(mask, seed).astype(np.int16)
        builders.save_series(folder / "ct", image, PatientID=f"mrn-{seed // 2}")
        contours = [builders.rectangle((3, 9), (4, 10), k) for k in range(2, 6)]
        builders.save(builders.rtstruct({"GTV": contours}), folder / "rs.dcm")
    heard, patterns = Heard(), ("data.images={id}/ct", "data.labels={id}/rs.dcm")
    result = trained(tmp_path / "site", *patterns, on_event=heard)
    assert result.metrics["classes"]["GTV"]["dice"]["mean"] > 0.9
    assert heard.notes("By DICOM's Patient ID, the 3 cases are of 2 patients")
    heard.append(check(sites.configured(tmp_path / "site", *patterns), heard).to_json())
    written = [repr(heard).encode(), *contents(tmp_path / "runs").values()]
    written += [gzip.decompress(data) for data in written if data.startswith(b"\x1f\x8b\x08")]
    secrets = [b"ller^Test", builders.BIRTH_DATE.encode()]
    assert all(secret in (folder / "rs.dcm").read_bytes() for secret in secrets)
    assert not [secret for secret in secrets for data in written if secret in data]
