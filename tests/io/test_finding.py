from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from segtrain import io
from segtrain.files import safe_name
from tests.io.builders import images, ramp, rtstruct, save, save_all, save_series


@pytest.fixture
def tree(tmp_path):
    for name in ("a.nii.gz", "._a.nii.gz", ".DS_Store", "Thumbs.db", "b.hdr", "b.img", "notes"):
        (tmp_path / name).write_text("text")
    save_series(tmp_path / "one" / "ct", ramp())
    save(rtstruct({"a": []}), tmp_path / "one" / "rs" / "RS")
    save_series(tmp_path / "one" / "scout", ramp(), SeriesInstanceUID="1.4", ImageType="LOCALIZER")
    save_series(tmp_path / "two", ramp(), SeriesInstanceUID="1.5")
    save_all(images(ramp(), SeriesInstanceUID="1.6", Modality="PT"), tmp_path / "two", "pet")
    for n, image in enumerate(images(ramp(), SeriesInstanceUID="1.7")):
        save(image, tmp_path / "split" / str(n) / "IM")
    save_series(tmp_path / ".hidden", ramp())
    return tmp_path


def test_find_scans_gives_readable_paths(tree):
    names = ["a.nii.gz", "b.hdr", "one/ct", "split", "two#1.5", "two#1.6"]
    assert io.find_scans(tree) == [tree / name for name in names]
    assert all(io.read_scan(tree / name).volume.grid.shape == (5, 6, 4) for name in names[2:])


def test_links_are_followed_unless_they_loop(tree):
    expected = io.find_scans(tree)
    (tree / "one" / "up").symlink_to(tree, target_is_directory=True)
    (tree / "z").symlink_to(tree / "one" / "ct", target_is_directory=True)
    assert io.find_scans(tree) == [*expected, tree / "z"]


def test_a_series_with_only_damaged_files_is_still_found(tmp_path):
    (tmp_path / "0.dcm").touch()
    assert io.find_scans(tmp_path) == [tmp_path]


def test_scans_and_masks_are_told_from_the_rest(tree):
    scans = {"a.nii.gz", "b.hdr", "one/ct", "one/ct/0.dcm", "two", "two#pet"}
    masks = {"a.nii.gz", "b.hdr", "one/rs", "one/rs/RS"}
    others = {"._a.nii.gz", "Thumbs.db", "b.img", "notes", "one", "one/scout", "two#MR", "absent"}
    names = scans | masks | others | {".hidden"}
    assert {name for name in names if io.is_scan(tree / name)} == scans
    assert {name for name in names if io.is_mask(tree / name)} == masks


def test_scan_files(tree):
    assert io.scan_files(tree / "a.nii.gz") == [tree / "a.nii.gz"]
    assert io.scan_files(tree / "b.hdr") == [tree / "b.hdr", tree / "b.img"]
    assert io.scan_files(tree / "split#CT") == [tree / "split" / n / "IM" for n in "0123"]


def test_a_path_that_exists_has_no_selector(tmp_path):
    (tmp_path / "case#1").mkdir()
    assert io.split_selector(tmp_path / "case#1") == (tmp_path / "case#1", None)
    assert io.split_selector(tmp_path / "case#1#T1 w/ Gd #2") == (
        tmp_path / "case#1",
        "T1 w/ Gd #2",
    )
    assert io.scan_stem(tmp_path / "case#1#T1 w/ Gd") == "case#1_T1 w_ Gd"


@pytest.mark.parametrize(
    ("name", "stem"), [("a.1.NII.GZ", "a.1"), ("a.seg.dcm", "a"), ("1.2.840", "1.2.840")]
)
def test_scan_stem(name, stem):
    assert io.scan_stem(Path(name)) == stem


@given(st.text() | st.sampled_from(["..", "../x", ".x", "a\\b", "NUL", "é" * 300, ". ."]))
def test_any_text_becomes_one_visible_name(text):
    name = safe_name(text)
    assert 0 < len(name.encode()) < 200
    assert not any(part in name for part in ("/", "\\", "..", ":", "\0"))
    assert not name.startswith(".")
    assert name != "NUL"
