"""Classes that are annotated in only some cases, from the files to the scores."""

import csv
import shutil

import numpy as np
import pytest

from segtrain import validate
from segtrain.commands.check import check
from segtrain.commands.init import init
from segtrain.config import load_config
from segtrain.errors import InputError
from tests.commands import sites
from tests.commands.sites import SHAPE, Heard, blocks, configured, dice, load, measured, said
from tests.data.test_slicer_files import save_segmentation
from tests.io import builders

LAYOUT = ("data.images={id}/ct.nii", "data.labels={id}/masks/{class}.nii")
UNKNOWN = (*LAYOUT, "data.missing_labels=unknown")
NUMBERS = {"organ": 1, "rare": 2}


def write_case(root, seed, *drawn):
    """Every image shows both classes."""
    sites.save(root / f"c{seed}/ct.nii", sites.shaded(blocks(seed), seed))
    for name in drawn:
        mask = blocks(seed) == NUMBERS.get(name)
        sites.save(root / f"c{seed}/masks/{name}.nii", mask.astype(np.uint8))


@pytest.fixture
def root(tmp_path):
    return tmp_path / "site"


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    """Of four training cases, one has `rare` annotated. So has the held-out c4, and c5 has not."""
    root = tmp_path_factory.mktemp("partial") / "site"
    for seed in range(6):
        write_case(root, seed, "organ", *["rare"][: seed % 4 == 0])
    write_case(root, 6)
    rows = "".join(f"c{seed},{'val' if seed > 3 else 'train'}\n" for seed in range(7))
    (root / "cases.csv").write_text(f"id,split\n{rows}")
    return sites.trained(root, *UNKNOWN, f"data.table={root / 'cases.csv'}")


def test_a_class_is_learned_from_where_it_is_annotated_and_scored_only_there(result):
    masks = {seed: load(result.folder / f"masks/c{seed}.nii.gz") for seed in (4, 5)}
    assert dice(masks[5] == 2, blocks(5) == 2) > 0.7, "it is predicted where nobody drew it"
    scored = {case["case"]: list(case["classes"]) for case in result.metrics["cases"]}
    assert scored == {"c4": ["organ", "rare"], "c5": ["organ"]}
    rare = result.metrics["classes"]["rare"]
    assert rare["dice"]["mean"] == pytest.approx(dice(masks[4] == 2, blocks(4) == 2))
    assert sum(rare["outcomes"].values()) == 1
    with (result.folder / "cases.csv").open() as table:
        rows = [(row["case"], row["class"]) for row in csv.DictReader(table)]
    assert rows == [("c4", "organ"), ("c4", "rare"), ("c5", "organ")]


def test_other_data_and_other_tools_masks_are_scored_where_they_are_annotated(
    result, root, tmp_path
):
    write_case(root, 5, "organ")
    write_case(root, 7, "other")

    def rare_in_c5(run, *settings, **options):
        config, heard = configured(root, *settings), Heard()
        output = tmp_path / str(len(list(tmp_path.iterdir())))
        cases = validate(run, config, output, on_event=heard, **options).metrics["cases"]
        assert (len(cases) == 1) == bool(heard.warnings("none of the classes annotated: c7"))
        return cases[0]["classes"].get("rare", {}).get("outcome")

    assert rare_in_c5(result.run, *LAYOUT) is None
    assert rare_in_c5(result.run, *LAYOUT, "data.missing_labels=absent") == "spurious"
    masks = shutil.copytree(result.folder / "masks", tmp_path / "theirs")
    named = (*UNKNOWN, "data.classes=organ,rare")
    assert rare_in_c5(None, *named, predictions=masks) is None, "c7 needs no mask"
    (masks / "c5.nii.gz").unlink()
    with pytest.raises(InputError, match="has no mask for c5"):
        rare_in_c5(None, *named, predictions=masks)
    with pytest.raises(InputError, match="none of the classes annotated: c7"):
        rare_in_c5(result.run, *LAYOUT, "data.exclude=c5")


@pytest.mark.parametrize(
    ("classes", "named"),
    [
        ("auto", "for rare in c1."),
        ("{both: [organ, rare]}", "for a part of both in c1."),
        ("[organ, rar]", "for rar in every case"),
        ("[organ]", None),
    ],
)
def test_what_a_missing_file_means_is_asked_only_if_one_is_missing(root, classes, named):
    write_case(root, 0, "organ", "rare")
    write_case(root, 1, "organ")
    settings = (*LAYOUT, "data.fold=all", f"data.classes={classes}")
    errors = said(measured(root, *settings), "error")
    assert [named in error and "data.missing_labels" in error for error in errors] == [True] * bool(
        named
    )
    assert said(measured(root, *settings, "data.missing_labels=absent"), "error") == []


def test_other_tools_masks_are_not_scored_until_missing_labels_is_set(root, tmp_path):
    write_case(root, 0, "organ", "rare")
    write_case(root, 1, "organ")
    for seed in range(2):
        sites.save(tmp_path / f"theirs/c{seed}.nii", blocks(seed))
    with pytest.raises(InputError, match=r"rare in c1\. Set `data\.missing_labels"):
        validate(None, configured(root, *LAYOUT), tmp_path / "out", predictions=tmp_path / "theirs")
    assert not (tmp_path / "out/metrics.json").exists()


def test_an_empty_file_means_absent_and_differs_from_a_missing_file(root):
    write_case(root, 0, "organ", "rare")
    write_case(root, 1, "organ")
    before = measured(root, *UNKNOWN, "data.fold=all")
    sites.save(root / "c1/masks/rare.nii", np.zeros(SHAPE, np.uint8))
    after = measured(root, *UNKNOWN, "data.fold=all")
    assert before.findings == []
    assert "rare is empty in c1, so it counts as absent" in said(after, "note")[0]
    assert before.split_manifest.train["c0"] == after.split_manifest.train["c0"]
    assert before.split_manifest.train["c1"] != after.split_manifest.train["c1"]


def test_a_class_that_no_training_case_has_annotated_is_refused_before_any_fold(root):
    for seed in range(3):
        write_case(root, seed, "organ", *["rare"][: seed == 0])
    write_case(root, 3, "other")
    settings = (*UNKNOWN, "data.folds=2", "data.classes=organ,rare")
    stats = measured(root, *settings)
    [error] = said(stats, "error")
    assert "No training case has the class rare annotated" in error
    assert "annotated only in c0" in error
    assert "none of the classes annotated: c3" in said(stats, "warning")[0]
    assert sorted(stats.split.train + stats.split.val) == ["c0", "c1", "c2"]
    config = configured(root, *settings, "data.fold=1").model_dump(mode="json", exclude_unset=True)
    with pytest.raises(InputError, match="No training case of fold 0 has the class rare annotated"):
        sites.train(config, cv=True, on_event=Heard())


def test_classes_nest_if_the_outer_is_rarely_annotated_and_a_part_does_not_annotate_it(root):
    for seed in range(3):
        write_case(root, seed, "rare")
    sites.save(root / "c0/masks/body.nii", (blocks(0) > 0).astype(np.uint8))
    for classes in ("[body, rare]", "{body: [body, rare], rare: rare}"):
        config = configured(root, *UNKNOWN, "data.fold=all", f"data.classes={classes}")
        drawn = [own["drawn"] for own in check(config, Heard()).summary["classes"].values()]
        assert drawn == [1, 3]
    labelling = measured(root, *UNKNOWN, "data.fold=all").labelling
    assert (labelling.arrangement, labelling.classes[1].inside) == ("nested", (0,))


def test_a_class_with_only_some_of_its_parts_is_refused_and_a_label_map_gives_a_warning(root):
    write_case(root, 0, "organ", "rare")
    write_case(root, 1, "organ")
    stats = measured(root, *UNKNOWN, "data.fold=all", "data.classes={both: [organ, rare]}")
    assert "both has only some of its parts (organ, rare) in c1" in said(stats, "error")[0]
    maps = measured(sites.write_site(root / "maps"), "data.missing_labels=unknown")
    assert "changes nothing here" in said(maps, "warning")[0]


def write_rtstruct(path, names):
    contours = {name: [builders.rectangle((1, 3), (1, 3), n)] for n, name in enumerate(names)}
    builders.save(builders.rtstruct(contours), path / "mask.dcm")


def write_seg(path, names):
    plane = np.ones(SHAPE[:2], np.uint8)
    frames = [(n + 1, builders.to_lps([(0, 0, n)])[0], plane) for n in range(len(names))]
    builders.save(builders.seg(names, frames), path / "mask.dcm")


def write_slicer(path, names):
    sites.save(path / "ct.nii", sites.shaded(blocks(0), len(names)))
    segments = [(name, n, 0) for n, name in enumerate(names, start=1)]
    save_segmentation(path / "mask.seg.nrrd", [blocks(0, len(names))], segments)


@pytest.mark.parametrize("write", [write_rtstruct, write_seg, write_slicer])
def test_check_and_init_count_and_suggest_for_rois_and_segments(root, tmp_path, write):
    for seed, names in enumerate([["organ"], ["organ", "rare"]]):
        if write is not write_slicer:
            image = sites.shaded(blocks(seed), seed).astype(np.int16)
            builders.save_series(root / f"c{seed}/ct", image, PatientID=str(seed))
        write(root / f"c{seed}", names)
    written = init(root, tmp_path / "site.yaml")
    assert '# classes: ["organ", "rare"]' in written.read_text()
    settings = [f"output={tmp_path}", "data.fold=all"]
    checked = check(load_config(written, settings), Heard())
    assert {name: own["drawn"] for name, own in checked.summary["classes"].items()} == {
        "organ": 2,
        "rare": 1,
    }
    assert "rare in c0. Set `data.missing_labels: unknown`" in said(checked, "error")[0]
    written.write_text(written.read_text().replace("# missing_labels", "missing_labels"))
    assert check(load_config(written, settings), Heard()).findings == []
