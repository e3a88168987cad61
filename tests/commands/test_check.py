import numpy as np
import pytest
from PIL import Image

from segtrain.commands.check import check
from segtrain.events import ignore_event
from tests.commands import sites
from tests.commands.sites import AFFINE, blocks, said, save, shaded


@pytest.fixture
def root(tmp_path):
    return sites.write_site(tmp_path / "site", range(6))


def checked(root, *overrides):
    return check(sites.configured(root, *overrides), ignore_event)


def test_clean_data_is_summarised_and_drawn(root):
    save(root / "masks/c5.nii.gz", np.zeros(sites.SHAPE, np.uint8))
    result = checked(root, sites.CLASSES, "data.folds=3")
    assert not result.findings
    assert result.summary["split"] == {"train": 4, "val": 2, "test": 0}
    assert result.summary["spacing_mm"]["median"] == [2, 2, 3]
    assert result.summary["empty_masks"] == 1
    assert result.summary["classes"]["lesion"] == {
        "value": 2,
        "cases": 5,
        "median_ml": pytest.approx(125 * 12 / 1000),
    }
    [sheet] = result.contact_sheets
    with Image.open(sheet) as picture:
        for colour in ("ff9f1c", "2ec4ff"):
            assert (np.asarray(picture) == list(bytes.fromhex(colour))).all(axis=-1).sum() > 500


def test_every_problem_is_found_in_one_pass(root):
    (root / "images/c0.nii.gz").write_bytes((root / "images/c0.nii.gz").read_bytes()[:900])
    save(root / "masks/c1.nii.gz", blocks(1)[:-1], AFFINE + 900 * np.eye(4, k=3))
    save(root / "masks/c2.nii.gz", blocks(2), np.eye(4))
    save(root / "images/c3.nii.gz", np.stack([shaded(blocks(3))] * 2, axis=-1))
    result = checked(root)
    errors = {f.case: str(f) for f in result.findings if f.severity == "error"}
    assert sorted(errors) == ["c0", "c1", "c2", "c3"]
    assert "does not overlap" in errors["c1"]
    assert "data.align: index" in errors["c2"]
    assert "channels is 2, not 1" in errors["c3"]
    assert all("data.exclude" in error for error in errors.values())
    assert not checked(root, "data.exclude=[c0, c1, c2, c3]").errors


def test_with_no_readable_case_each_is_still_listed(root):
    for path in root.glob("masks/*"):
        path.write_bytes(b"")
    result = checked(root)
    assert (result.errors, result.summary["readable"], result.contact_sheets) == (6, 0, [])


@pytest.mark.parametrize("fold", range(2))
def test_one_scan_under_two_names_stays_on_one_side(root, fold):
    root = sites.write_site(root.parent / "few", range(2))
    flipped = AFFINE @ np.array([[-1, 0, 0, 15], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    save(root / "images/copy.nii", shaded(blocks(0))[::-1], flipped)
    save(root / "masks/copy.nii", blocks(0))
    stats = sites.measured(root, f"data.fold={fold}")
    assert {stats.split.train, stats.split.val} == {("c0", "copy"), ("c1",)}
    assert "By identical scans, the 3 cases are of 2 patients" in said(stats, "note")[0]
    (root / "cases.csv").write_text("id,split\nc0,train\nc1,val\ncopy,test\n")
    [error] = said(checked(root, f"data.table={root / 'cases.csv'}"), "error")
    assert "c0 (train) with copy (test)" in error


def test_what_check_has_read_is_not_read_again_until_it_changes(root, scans_read):
    checked(root)
    assert scans_read == {f"c{seed}.nii.gz": 1 for seed in range(6)}
    scans_read.clear()
    save(root / "masks/c2.nii.gz", blocks(2, count=1))
    assert len(sites.measured(root).case_stats["c2"].regions) == 1
    assert scans_read == {"c2.nii.gz": 1}


def test_the_sheets_of_other_data_of_the_same_name_are_kept(tmp_path):
    def sheets(site):
        root = sites.write_site(tmp_path / site / "data", range(2))
        return check(sites.configured(root, f"output={tmp_path}"), heard).contact_sheets

    heard = sites.Heard()
    assert sheets("a") == sheets("a") == [tmp_path / "data.check/contact-sheet-001.png"]
    assert not heard.warnings()
    assert sheets("b") == [tmp_path / "data.check_2/contact-sheet-001.png"]
    assert heard.warnings("contact-sheet-001.png is kept")


def test_a_class_has_its_final_colour_before_the_others_are_seen(tmp_path):
    root = sites.write_site(tmp_path / "site", range(2))
    save(root / "masks/c0.nii.gz", 2 * (blocks(0) == 2).astype(np.uint8))
    with Image.open(checked(root).contact_sheets[0]) as sheet:
        first_case = np.asarray(sheet)[:200, :540]
    colours = (list(bytes.fromhex(colour)) for colour in ("ff9f1c", "2ec4ff"))
    assert [(first_case == own).all(axis=-1).any() for own in colours] == [False, True]
