"""Each key of dataset.json and splits_final.json acts as it does in nnU-Net, or is reported."""

import os

import numpy as np
import pytest

from segtrain.data.classes import find_label_schema
from segtrain.data.preprocessing import Frame, working_slices
from segtrain.data.splits import Split, split_cases
from segtrain.errors import InputError
from segtrain.io import read_scan
from segtrain.plan import SplitManifest
from segtrain.runs.migration import parse_plan
from tests.commands import sites
from tests.data.discovery.trees import find, ids, said, touch, write_json
from tests.plans import planned


def nnunet(root, names="abcd", folds=None, ending=".nii", **keys):
    content = {"channel_names": {"0": "MR"}, "labels": {"background": 0, "organ": 1}}
    write_json(root / "dataset.json", content | {"file_ending": ending} | keys)
    for name in names:
        touch(root, f"imagesTr/{name}_0000{ending}", f"labelsTr/{name}{ending}")
    if folds:
        write_folds(root, folds)
    return root


def write_folds(root, folds):
    write_json(root / "splits_final.json", [{"train": [*t], "val": [*v]} for t, v in folds])


@pytest.mark.parametrize(
    ("regions", "order"),
    [
        ([[1, 2, 3], 3], [2, 3]),
        ([[1, 2, 3], [2, 3], [3]], [1, 2, 3]),
        ([[1, 2, 3], [2, 3], 2], [1, 3, 2]),
        ([[1, 2], [3, 4]], [2, 4]),
    ],
)
def test_regions_are_written_as_regions_class_order_says(tmp_path, regions, order):
    labels = {"background": 0, **dict(zip("xyz", regions, strict=False)), "ignore": 5}
    dataset = find(nnunet(tmp_path, labels=labels, regions_class_order=order))
    labelling, _ = find_label_schema(dataset.classes, dataset.ignore, [])
    assert ([target.value for target in labelling.classes], dataset.findings) == (order, ())


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"labels": {"x": [1, 2], "y": 2}, "regions_class_order": [7, 2]}, "regions_class_order"),
        ({"labels": {"x": [1, 2], "y": 2}, "regions_class_order": [2, 2]}, "regions_class_order"),
        ({"labels": {"x": [1, 2], "y": 2}, "regions_class_order": [1]}, "regions_class_order"),
        ({"labels": {"y": 2, "x": [1, 2]}, "regions_class_order": [2, 1]}, "regions_class_order"),
        ({"labels": {"x": [0, 1]}}, "the label 'x' is [0, 1]"),
        ({"channel_names": {"0": "rescale_to_0_1"}}, "`rescale_to_0_1` channel"),
        ({"overwrite_image_reader_writer": "MyIO"}, "overwrite_image_reader_writer"),
        ({"numTraining": 5}, "`numTraining` is 5, and there are 4"),
    ],
)
def test_a_key_that_is_not_followed_is_reported(tmp_path, keys, named):
    [warning] = said(find(nnunet(tmp_path, **keys)), "warning")
    assert named in warning


def test_keys_that_change_nothing_are_not_reported(tmp_path):
    keys = {"numTraining": 4, "overwrite_image_reader_writer": "NibabelIOWithReorient"}
    assert find(nnunet(tmp_path, regions_class_order=[9], **keys)).findings == ()


def test_the_paths_of_the_dataset_key_hold_environment_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("SCANS", str(tmp_path / "far"))
    touch(tmp_path, "far/ct.nii", "far/seg.nii")
    listed = {"one": {"images": ["$SCANS/ct.nii"], "label": "${SCANS}/seg.nii"}}
    dataset = find(nnunet(tmp_path / "near", "a", dataset=listed))
    assert [case.paths for case in dataset.cases] == [
        (tmp_path / "far/ct.nii", tmp_path / "far/seg.nii")
    ]
    assert said(dataset, "note") == ["Left out, as dataset.json does not list them: a."]


def test_a_test_case_that_is_also_listed_for_training_is_not_trained_on(tmp_path):
    training = [{"image": f"imagesTr/{n}_0000.nii", "label": f"labelsTr/{n}.nii"} for n in "ab"]
    dataset = find(nnunet(tmp_path, "ab", training=training, test=["./imagesTr/b_0000.nii"]))
    assert split_cases(dataset, {}, 5, "all", 0) == Split(("a_0000",), (), ("b_0000",))


@pytest.mark.parametrize(
    "names", [{"mri": "T2", "ct": "CT"}, {"1": "T2", "2": "CT"}, {"1": "CT", "0": "T2"}]
)
def test_channels_are_in_order_unless_their_keys_count_from_0(tmp_path, names):
    touch(tmp_path, "imagesTr/a_0001.nii")
    dataset = find(nnunet(tmp_path, "a", channel_names=names))
    assert (dataset.channels, dataset.modalities) == (("T2", "CT"), ("mr", "ct"))


@pytest.mark.parametrize("ending", [".tif", ".png"])
def test_a_format_that_is_not_read_is_refused_by_name(tmp_path, ending):
    with pytest.raises(InputError, match=f"`file_ending` is {ending}.*Convert"):
        find(nnunet(tmp_path, ending=ending))
    (tmp_path / "dataset.json").unlink()
    touch(tmp_path / "plain", f"images/a{ending}", f"masks/a{ending}")
    for root in (tmp_path, tmp_path / "plain"):
        with pytest.raises(InputError, match=f"holds {ending} files.*Convert"):
            find(root)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("noNorm", lambda image: image),
        ("rgb_to_0_1", lambda image: image.clip(0) / 255),
        ("zscore", lambda image: (image - image.mean()) / image.std()),
    ],
)
def test_a_channels_name_says_how_it_is_normalised(tmp_path, name, expected):
    nnunet(tmp_path, "", channel_names={"0": name})
    mask = sites.blocks(0, 1)
    image = sites.shaded(mask, levels=(-1000, 200))
    path = sites.save(tmp_path / "imagesTr/a_0000.nii", image)
    sites.save(tmp_path / "labelsTr/a.nii", mask)
    plan = planned({"root": tmp_path, "fold": "all"}, "data.spacing=native", "model.features=4,4")[
        1
    ]
    spec, volume = parse_plan(plan.model_dump_json(), "").preprocessing, read_scan(path).volume
    seen = np.stack(list(working_slices(volume, Frame.of(volume, spec), spec.channels)))
    np.testing.assert_allclose(np.sort(seen, None), np.sort(expected(image), None), rtol=2e-3)


def test_a_fold_trains_on_its_train_list_alone(tmp_path):
    dataset = find(nnunet(tmp_path, folds=[("ab", "c"), ("acd", "b")]))
    assert split_cases(dataset, {}, 5, 0, 0) == Split(("a", "b"), ("c",), ("d",))
    assert split_cases(dataset, {}, 5, 1, 0) == Split(("a", "c", "d"), ("b",), ())
    assert split_cases(dataset, {}, 5, "all", 0) == Split(tuple("abcd"), (), ())
    assert "neither train on nor score: d." in said(dataset, "warning")[0]
    assert "No fold holds out a, d" in said(dataset, "note")[1]


@pytest.mark.parametrize(
    ("folds", "message"),
    [
        ([("cd", "ab"), ("ad", "bc")], "scores once, by the last of them: b."),
        ([("abc", "cd")], "only held out: c."),
        ([("abz", "cd")], "not in the data: z."),
    ],
)
def test_inconsistent_folds_are_reported(tmp_path, folds, message):
    [warning] = said(find(nnunet(tmp_path, folds=folds), exclude=["a"]), "warning")
    assert message in warning


def test_ignored_fold_files_are_reported(tmp_path, monkeypatch):
    root = nnunet(tmp_path / "Dataset1")
    monkeypatch.setenv("nnUNet_preprocessed", str(tmp_path / "fast"))
    write_folds(tmp_path / "fast/Dataset1", [("ab", "cd")])
    assert "splits_final.json is not read" in said(find(root), "warning")[0]
    write_folds(root, [("ab", "cd")])
    (root / "cases.csv").write_text("id,split\na,val\nb,\nc,\nd,\n")
    assert "is not used" in said(find(root, table=root / "cases.csv"), "warning")[0]


def test_a_name_that_is_not_utf8_gives_an_id_that_can_be_stored(tmp_path):
    name = os.fsdecode(b"M\xfcller")
    try:
        touch(tmp_path, f"{name}/ct.nii", f"{name}/{name}.nii")
    except (OSError, UnicodeError):
        pytest.skip("this file system holds only Unicode names")
    dataset = find(tmp_path, images="{p}/ct.nii", labels="{p}/{class}.nii", group="p")
    [case] = dataset.cases
    assert [case.id, case.group, *case.labels] == [r"M\xfcller"] * 3
    manifest = SplitManifest(train=dict.fromkeys(ids(dataset), ""), val={})
    assert SplitManifest.model_validate_json(manifest.model_dump_json()) == manifest


@pytest.mark.parametrize(("stored", "typed"), [("Zoe\u0308", "Zo\xeb"), ("Zo\xeb", "Zoe\u0308")])
def test_an_accent_matches_however_it_is_composed(tmp_path, stored, typed):
    nnunet(tmp_path, ["a", stored], folds=[(["a"], [typed])])
    (tmp_path / "cases.csv").write_text(f"id\na\n{typed}\n", "utf-8")
    dataset = find(tmp_path, table=tmp_path / "cases.csv")
    assert (ids(dataset), dataset.folds) == ([stored, "a"], ({stored},))


def test_an_empty_dataset_key_beside_a_table_is_refused(tmp_path):
    nnunet(tmp_path, "a", dataset={})
    (tmp_path / "cases.csv").write_text("id\na\n")
    with pytest.raises(InputError, match="no case is left"):
        find(tmp_path, table=tmp_path / "cases.csv")
