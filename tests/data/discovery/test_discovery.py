import shutil
from pathlib import Path

import pytest

from segtrain.errors import InputError
from tests.data.discovery.trees import (
    find,
    ids,
    said,
    touch,
    write_json,
    write_rtstruct,
    write_series,
)

PATTERNS = {"images": "{patient}/ct.nii", "labels": "{patient}/seg.nii"}


def patients(root, *names):
    touch(root, *(f"{name}/{file}.nii" for name in names for file in ("ct", "seg")))


def table(root, text):
    (root / "cases.csv").write_text(text)
    return root / "cases.csv"


def decathlon(root, *names, **more):
    listed = [{"image": f"./imagesTr/{n}.nii.gz", "label": f"./labelsTr/{n}.nii.gz"} for n in names]
    labels = {"0": "background", "2": "tumour", "1": "liver"}
    content = {"modality": {"0": "CT"}, "labels": labels, "training": listed}
    write_json(root / "dataset.json", content | more)
    touch(root, *(path for case in listed for path in case.values()))


def test_decathlon(tmp_path):
    decathlon(tmp_path, "b", "a", "._a", "lost")
    (tmp_path / "labelsTr/lost.nii.gz").unlink()
    dataset = find(tmp_path)
    assert ids(dataset) == ["a", "b"]
    assert dataset.cases[0].images == (tmp_path / "imagesTr/a.nii.gz",)
    assert dataset.cases[0].labels == tmp_path / "labelsTr/a.nii.gz"
    assert list(dataset.classes.items()) == [("liver", (1,)), ("tumour", (2,))]
    assert (dataset.channels, dataset.modalities) == (("CT",), ("ct",))
    assert [(f.severity, f.case) for f in dataset.findings] == [("error", "lost")]
    assert said(find(tmp_path, exclude=["lost"]), "error") == []


def test_nnunet_v1_lists_names_without_channel_numbers(tmp_path):
    decathlon(tmp_path, "a", modality={"1": "ADC", "0": "T2"})
    (tmp_path / "imagesTr/a.nii.gz").unlink()
    touch(tmp_path, "imagesTr/a_0000.nii.gz", "imagesTr/a_0001.nii.gz")
    dataset = find(tmp_path)
    assert [path.name for path in dataset.cases[0].images] == ["a_0000.nii.gz", "a_0001.nii.gz"]
    assert (ids(dataset), dataset.channels) == (["a"], ("T2", "ADC"))


@pytest.mark.parametrize("splits", ["nnUNet_raw", "nnUNet_preprocessed"])
def test_nnunet_v2(tmp_path, splits):
    root = tmp_path / "nnUNet_raw/Dataset001"
    labels = {"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}
    content = {"channel_names": {"0": "CT", "1": "SUV"}, "labels": labels, "file_ending": ".mha"}
    write_json(root / "dataset.json", content)
    for name in ("a_0001", "b", "c"):
        touch(
            root, f"imagesTr/{name}_0000.mha", f"imagesTr/{name}_0001.mha", f"labelsTr/{name}.mha"
        )
    touch(root, "imagesTr/half_0000.mha", "labelsTr/half.mha", "imagesTr/c_0002.mha")
    touch(root, "imagesTr/bare_0000.mha", "imagesTr/bare_0001.mha", "imagesTr/Thumbs.db")
    folds = [{"train": ["b"], "val": ["a_0001", "gone"]}, {"train": ["a_0001"], "val": ["b"]}]
    write_json(tmp_path / splits / "Dataset001/splits_final.json", folds)
    dataset = find(root)
    assert ids(dataset) == ["a_0001", "b"]
    assert [path.name for path in dataset.cases[1].images] == ["b_0000.mha", "b_0001.mha"]
    assert (dataset.classes, dataset.ignore) == ({"whole": (1, 2), "core": (2,)}, 3)
    assert (dataset.modalities, dataset.folds) == (("ct", "pet"), ({"a_0001"}, {"b"}))
    assert [f.case for f in dataset.findings if f.severity == "error"] == ["bare", "c", "half"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"labels": {,}}', "line 2"),
        ("[]", "JSON object"),
        ('{"labels": {"a": 1, "a": 2}}', "twice"),
        ('{"labels": {"a": 0.5}}', "'a' has the value 0.5"),
        ('{"training": ["a.nii"]}', "Give each as"),
    ],
)
def test_a_bad_dataset_json_is_refused(tmp_path, text, message):
    (tmp_path / "dataset.json").write_text(text)
    with pytest.raises(InputError, match=rf"dataset\.json.*{message}"):
        find(tmp_path)


def test_a_table_splits_and_groups_a_decathlon_folder(tmp_path):
    decathlon(tmp_path, "a", "b", "unlisted")
    path = table(tmp_path, "scan,person,split\na,p,Train\nb,q,validation\n")
    cases = find(tmp_path, table=path, group="person").cases
    assert [(c.id, c.group, c.split) for c in cases] == [("a", "p", "train"), ("b", "q", "val")]


def test_a_monai_label_folder_has_only_its_approved_masks(tmp_path):
    touch(tmp_path, "a.nii", "b.nii", "labels/final/a.nii")
    touch(tmp_path, "labels/original/a.nii", "labels/original/b.nii")
    assert [case.paths for case in find(tmp_path).cases] == [
        (tmp_path / "a.nii", tmp_path / "labels/final/a.nii")
    ]


def test_plain_folders_pair_by_name_in_any_format(tmp_path):
    touch(tmp_path, "Images/a.mha", "masks/a.nii.gz", "Images/b.nii", "masks/b.nii", "Images/x.txt")
    touch(tmp_path, "Images/bare.nii", "masks/orphan.nii")
    dataset = find(tmp_path)
    assert [(c.id, c.images[0].name, c.labels.name) for c in dataset.cases] == [
        ("a", "a.mha", "a.nii.gz"),
        ("b", "b.nii", "b.nii"),
    ]
    assert [(f.severity, f.case) for f in dataset.findings] == [
        ("warning", "bare"),
        ("warning", "orphan"),
    ]


@pytest.mark.parametrize(
    ("images", "labels", "image", "mask"),
    [
        ("{id}.nii", "{id}_seg.nii", "{}.nii", "{}_seg.nii"),
        ("{id}_ct.nii", "{id}.nii", "{}_ct.nii", "{}.nii"),
        ("{id}/*.nii", "{id}/seg.nii", "{}/scan.nii", "{}/seg.nii"),
        ("ct/*.nii", "seg/*_gt.nii", "ct/{}.nii", "seg/{}_gt.nii"),
        ("*/{id}/ct.nii", "*/{id}/m_*.nii", "site/{}/ct.nii", "site/{}/m_1.nii"),
    ],
)
def test_a_mask_is_never_an_image_nor_an_image_a_mask(tmp_path, images, labels, image, mask):
    touch(tmp_path, *(name.format(case) for name in (image, mask) for case in "ab"))
    dataset = find(tmp_path, images=images, labels=labels)
    assert [(case.id, case.images, case.labels) for case in dataset.cases] == [
        (case, (tmp_path / image.format(case),), tmp_path / mask.format(case)) for case in "ab"
    ]
    assert dataset.findings == ()


def test_channels_keep_their_order_and_must_all_be_there(tmp_path):
    touch(tmp_path, "a/t2.nii", "a/t1.nii", "a/seg.nii", "b/t2.nii", "b/seg.nii")
    dataset = find(tmp_path, images={"t2": "{c}/t2.nii", "t1": "{c}/t1.nii"}, labels="{c}/seg.nii")
    assert dataset.channels == ("t2", "t1")
    assert [[path.name for path in case.images] for case in dataset.cases] == [["t2.nii", "t1.nii"]]
    assert str(tmp_path / "b/t1.nii") in said(dataset, "error")[0]


def test_one_file_per_class_beside_the_image(tmp_path):
    touch(tmp_path, "a/ct.nii", "a/liver.nii", "a/spleen.nii", "b/ct.nii", "b/liver.nii")
    dataset = find(tmp_path, images="{p}/ct.nii", labels="{p}/{class}.nii")
    assert [case.labels for case in dataset.cases] == [
        {"liver": tmp_path / "a/liver.nii", "spleen": tmp_path / "a/spleen.nii"},
        {"liver": tmp_path / "b/liver.nii"},
    ]


@pytest.mark.parametrize("listed", [False, True])
def test_dicom_series_of_which_some_are_labelled(tmp_path, listed):
    for series in ("p/1", "p/2", "q/3", "q/4"):
        write_series(tmp_path / "ct" / series)
    touch(tmp_path, "masks/1.nii", "masks/2.nii", "masks/3.nii", "ct/p/notes/a.txt")
    settings = {"images": "ct/{patient}/{series}", "labels": "masks/{series}.nii"}
    path = table(tmp_path, "patient\np\nq\n") if listed else None
    dataset = find(tmp_path, **settings, group="patient", table=path)
    assert [(c.id, c.group) for c in dataset.cases] == [("p_1", "p"), ("p_2", "p"), ("q_3", "q")]
    assert [(f.severity, f.case) for f in dataset.findings] == [("warning", "q_4")]


def test_a_selector_picks_among_folders_and_a_star_among_dicom_files(tmp_path):
    write_series(tmp_path / "a/1.2.5", "CT")
    write_series(tmp_path / "a/1.2.6", "PT")
    write_rtstruct(tmp_path / "a/1.2.5/RS.9.dcm")
    (case,) = find(tmp_path, images="{p}/*#PT", labels="{p}/*/*.dcm").cases
    assert (case.images, case.labels) == ((tmp_path / "a/1.2.6#PT",), tmp_path / "a/1.2.5/RS.9.dcm")


def test_every_faulty_row_is_listed_and_the_rest_are_kept(tmp_path):
    patients(tmp_path, "007", "twice", "odd", "unlisted")
    touch(tmp_path, "bare/ct.nii")
    rows = "007,val\ntwice,\nabsent,\nbare,\ntwice,\nodd,trian\n,val\n"
    dataset = find(tmp_path, table=table(tmp_path, f"Patient,Split\n{rows}"), **PATTERNS)
    assert [(case.id, case.split) for case in dataset.cases] == [("007", "val")]
    errors = {f.case: str(f) for f in dataset.findings if f.severity == "error"}
    assert set(errors) == {"absent", "bare", "twice", "odd", "cases.csv, line 8"}
    assert "line 3; cases.csv, line 6" in errors["twice"]
    assert str(tmp_path / "bare/seg.nii") in errors["bare"]
    assert all("data.exclude" in error for error in errors.values())


def test_exclusion_is_by_exact_text_and_reports_values_that_match_nothing(tmp_path):
    patients(tmp_path, "017", "17", "018")
    dataset = find(tmp_path, exclude={"Patient": ["017", 18]}, **PATTERNS)
    assert ids(dataset) == ["018", "17"]
    assert "Patient 18, which no case has. Write '018'" in said(dataset, "error")[0]
    assert "id gone" in said(find(tmp_path, exclude=["gone"], **PATTERNS), "warning")[0]


def test_a_table_of_paths(tmp_path):
    patients(tmp_path / "here/scans", "a", "b")
    rows = "scans\\a\\ct.nii,scans/a/seg.nii\n{}/scans/b/ct.nii,None\n"
    for root in (tmp_path / "here", tmp_path / "moved"):
        shutil.move(tmp_path / "here", root)
        dataset = find(root, table=table(root, "Image,Label\n" + rows.format(root)))
        assert [(case.id, case.images, case.labels) for case in dataset.cases] == [
            ("a", (root / "scans/a/ct.nii",), root / "scans/a/seg.nii"),
            ("b", (root / "scans/b/ct.nii",), None),
        ]


def test_any_id_gives_a_safe_and_unique_file_name(tmp_path):
    names = ["../up", "<script>", "=SUM(A1)", "A", "a"]
    patients(tmp_path, *range(5))
    rows = "".join(f"{name},{n}/ct.nii,{n}/seg.nii\n" for n, name in enumerate(names))
    dataset = find(tmp_path, table=table(tmp_path, f"id,image,label\n{rows}"))
    assert ids(dataset) == names
    stems = {case.file_stem.casefold() for case in dataset.cases}
    assert len(stems) == 5
    assert all(Path(stem).name == stem and "<" not in stem for stem in stems)


def test_an_ambiguous_mask_is_reported(tmp_path):
    touch(tmp_path, "a/ct1.nii", "a/ct2.nii", "a/seg.nii", "b/ct1.nii", "b/seg.nii", "b/seg2.nii")
    dataset = find(tmp_path, images="{p}/ct{n}.nii", labels="{p}/seg*.nii")
    assert ids(dataset) == ["a_1", "a_2"]
    assert "b_1: several files match" in said(dataset, "error")[0]


def test_absolute_patterns(tmp_path):
    patients(tmp_path / "scans", "a")
    (tmp_path / "elsewhere").mkdir()
    patterns = {key: f"{tmp_path}/scans/{text}" for key, text in PATTERNS.items()}
    assert find(tmp_path / "elsewhere", **patterns).cases[0].images == (
        tmp_path / "scans/a/ct.nii",
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "segtrain init"),
        ({"images": "{patient}/ct.nii"}, "Set data.labels"),
        (PATTERNS | {"images": "{patient}/mr.nii"}, "a holds ct.nii, seg.nii"),
        (PATTERNS | {"labels": "{patient}/mask.nii"}, "none of the 1 images has a mask"),
        (PATTERNS | {"group": "site"}, "Choose from id, patient"),
        (PATTERNS | {"exclude": {"site": "x"}}, "data.exclude names 'site'"),
        (PATTERNS | {"exclude": ["a"]}, "no case is left"),
        (PATTERNS | {"table": "cases.csv"}, "The columns of cases.csv are subject"),
    ],
)
def test_settings_that_find_no_cases_are_refused(tmp_path, settings, message):
    patients(tmp_path, "a")
    table(tmp_path, "subject\na\n")
    with pytest.raises(InputError, match=message):
        find(tmp_path, **settings)


def test_hippocampus(shared_data):
    dataset = find(shared_data / "hippocampus")
    assert (len(dataset.cases), dataset.findings, dataset.modalities) == (208, (), ("mr",))
    assert dataset.classes == {"Anterior": (1,), "Posterior": (2,)}


def test_the_label_none_excuses_a_missing_mask_but_never_hides_one(tmp_path):
    patients(tmp_path, "a")
    touch(tmp_path, "b/ct.nii")
    dataset = find(tmp_path, table=table(tmp_path, "patient,label\na,none\nb,none\n"), **PATTERNS)
    assert [case.labels for case in dataset.cases] == [tmp_path / "a/seg.nii", None]


def test_harmless_gaps_in_a_dataset_json_are_tolerated(tmp_path):
    decathlon(tmp_path, "a", modality={"0": None, "1": "MRI", "2": "MRI"}, release=float("nan"))
    dataset = find(tmp_path)
    assert dataset.channels == ("channel_0", "MRI_1", "MRI_2")
    assert dataset.modalities == (None, "mr", "mr")
