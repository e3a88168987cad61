"""No patient is in two splits, no test case is trained on, and no case is dropped silently."""

import random
import re
from dataclasses import asdict

import numpy as np
import pytest

from segtrain.data.discovery.patients import join_by_scans, overruled_dicom_ids
from segtrain.data.splits import split_cases
from segtrain.errors import InputError, refuse_errors
from tests.commands import sites
from tests.data.discovery.trees import find, said, touch, write_json
from tests.io import builders


def plain_dataset(root, names, columns=None, **settings):
    touch(root, *(f"{folder}/{name}.nii" for folder in ("images", "labels") for name in names))
    if columns:
        rows = [["id", *columns], *zip(names, *columns.values(), strict=True)]
        settings["table"] = root / "cases.csv"
        settings["table"].write_text("".join(",".join(row) + "\n" for row in rows), "utf-8")
    return find(root, **settings)


def splits_of(dataset, fold=0, folds=3):
    refuse_errors(dataset.findings)
    split = split_cases(dataset, {}, folds, fold, 0)
    return {case: side for side, ids in asdict(split).items() for case in ids}


def patients(cases):
    """For each case, return the index of the first case of its patient."""
    groups = [case.group for case in cases]
    return [groups.index(group) for group in groups]


@pytest.mark.parametrize(
    ("title", "cells"),
    [
        ("set", ["train", "train", "train", "test"]),
        ("Cohort", ["Training set", "Training set", "Training set", "Hold-out set"]),
        ("cohort", ["development", "development", "development", "external test"]),
        ("use", ["", "", "", "test"]),
        ("use", ["", "", "", "\uff54\uff45\uff53\uff54"]),
        ("partition", ["A", "A", "B", "TEST"]),
        ("fold", ["0", "1", "2", "test"]),
        ("is_test", "0001"),
        ("Test set", ["no", "no", "", "yes"]),
        ("train", ["True", "True", "True", "False"]),
    ],
)
@pytest.mark.parametrize("fold", [0, "all"])
def test_what_a_column_calls_test_is_never_trained_on(tmp_path, title, cells, fold):
    dataset = plain_dataset(tmp_path, "abcd", {title: cells})
    assert [case for case, side in splits_of(dataset, fold).items() if side == "test"] == ["d"]
    assert "never trained on: d." in said(dataset, "note")[0]
    assert (
        splits_of(plain_dataset(tmp_path, "abcd", {title: cells}, split="none"), "all")["d"]
        == "train"
    )


def test_an_unknown_word_beside_train_is_refused(tmp_path):
    [error] = said(plain_dataset(tmp_path, "abc", {"set": ["train", "", "tset"]}), "error")
    assert "`set` has train, and also tset" in error


def test_a_column_of_any_title_holds_out_its_val_rows(tmp_path):
    dataset = plain_dataset(tmp_path, "abcd", {"usage": ["train", "dev", "train", "test"]})
    assert splits_of(dataset) == {"a": "train", "b": "val", "c": "train", "d": "test"}


@pytest.mark.parametrize(
    "columns",
    [
        {"split": ["train", "train", "val", "test"], "set": ["train", "train", "val", "test"]},
        {"split": ["train", "train", "val", "test"], "fold": "0012"},
        {"set": ["train"] * 4, "patient": "1234", "sex": "ffmm"},
        {"qc": ["valid", "", "valid", "poor"], "remark": ["the blood test is due", "", "", ""]},
        {"organ": ["testis", "liver", "latest", "testes"]},
    ],
)
def test_other_columns_hold_nothing_out(tmp_path, columns):
    dataset = plain_dataset(tmp_path, "abcd", columns)
    assert dataset.findings == ()
    assert [c.split for c in dataset.cases] == columns.get("split", columns.get("set", [None] * 4))


@pytest.mark.parametrize(("title", "cells"), [("fold", "0011"), ("partition", "AAAB")])
def test_a_column_that_names_no_split_is_reported_as_unused(tmp_path, title, cells):
    [warning] = said(plain_dataset(tmp_path, "abcd", {title: cells}), "warning")
    assert f"`{title}` calls no case" in warning


@pytest.mark.parametrize("other", ["split", "split1"])
def test_columns_that_disagree_are_refused_until_one_is_named(tmp_path, other):
    columns = {other: ["train", "train", "test"], "Set": ["test", "train", "train"]}
    with pytest.raises(InputError, match=f"a is train by `{other}`.*`data.split: {other}`"):
        splits_of(plain_dataset(tmp_path, "abc", columns))
    assert splits_of(plain_dataset(tmp_path, "abc", columns, split=other), "all")["c"] == "test"
    assert splits_of(plain_dataset(tmp_path, "abc", columns, split="Set"), "all")["a"] == "test"
    with pytest.raises(InputError, match=r"data\.split names 'sett'"):
        plain_dataset(tmp_path, "abc", columns, split="sett")


@pytest.mark.parametrize("wild", ["*", "**", "{part}"])
@pytest.mark.parametrize(
    ("train", "test"), [("train", "test"), ("dataTr", "dataTs"), ("all", "Test1Set")]
)
def test_what_a_folder_calls_test_is_never_trained_on(tmp_path, wild, train, test):
    root = tmp_path / "test"  # Folders above the data must not assign a split.
    for name in (f"{train}/a", f"{train}/b", f"{train}/c", f"{test}/d"):
        touch(root, f"{name}/ct.nii", f"{name}/seg.nii")
    patterns = {"images": wild + "/{id}/ct.nii", "labels": wild + "/{id}/seg.nii"}
    sides = splits_of(find(root, **patterns), "all")
    assert [case[-1] for case, side in sides.items() if side == "test"] == ["d"]
    assert set(splits_of(find(root, **patterns, split="none"), "all").values()) == {"train"}


def test_a_table_may_split_a_train_folder_but_not_train_on_a_test_folder(tmp_path):
    for name in ("train/a", "train/b", "test/c"):
        touch(tmp_path, f"{name}/ct.nii", f"{name}/seg.nii")
    table = tmp_path / "cases.csv"
    settings = {"images": "*/{id}/ct.nii", "labels": "*/{id}/seg.nii", "table": table}
    table.write_text("id,split\na,train\nb,val\nc,\n")
    assert splits_of(find(tmp_path, **settings)) == {"a": "train", "b": "val", "c": "test"}
    table.write_text("id,split\na,train\nb,val\nc,train\n")
    with pytest.raises(InputError, match=r"c is train by `split`, and test by the folder"):
        splits_of(find(tmp_path, **settings))
    assert splits_of(find(tmp_path, **settings, split="split"))["c"] == "train"


def test_files_named_test_stay_out_of_nnunet_folds_too(tmp_path):
    names = ["case_a", "case_b", "test_c"]
    write_json(tmp_path / "splits_final.json", [{"train": names[1:], "val": names[:1]}])
    assert splits_of(plain_dataset(tmp_path, names)) == {
        "case_a": "val",
        "case_b": "train",
        "test_c": "test",
    }


@pytest.mark.parametrize("title", ["patient", "Patient ID", "Subject", "participant_id", "MRN"])
def test_a_patient_column_joins_cases_however_it_spells_them(tmp_path, title):
    columns = {title: ["P1", "p01", "1-11", "11-1"]}
    assert patients(plain_dataset(tmp_path, "abcd", columns).cases) == [0, 0, 2, 3]
    assert patients(plain_dataset(tmp_path, "abcd", columns, group="none").cases) == [0, 1, 2, 3]


def test_a_patients_name_joins_cases_and_is_not_kept(tmp_path):
    cases = plain_dataset(tmp_path, "abc", {"Patient name": ["Ann Lee", "Bo Li", "ann lee"]}).cases
    assert [case.patient for case in cases] == ["a", "b", "a"]


@pytest.mark.parametrize(
    ("columns", "group", "expected"),
    [
        ({"who": "1122", "patient": "1223"}, "who", [0, 0, 2, 2]),
        ({"patient": "1223"}, None, [0, 1, 1, 3]),
        ({"patient": ["1", "2", "2", ""]}, None, [0, 1, 1, 0]),
        (None, None, [0, 1, 2, 0]),
        (None, "none", [0, 1, 2, 3]),
    ],
)
def test_the_group_overrides_a_column_which_overrides_dicom(tmp_path, columns, group, expected):
    cases = plain_dataset(tmp_path, "abcd", columns, group=group).cases
    dicom_ids = dict(zip("abcd", "xyzx", strict=True))
    joined = join_by_scans(cases, {}, dicom_ids)
    assert patients(joined) == expected
    assert len(overruled_dicom_ids(joined, dicom_ids)) == (columns == {"patient": "1223"})


def test_a_patient_field_that_spans_a_visit_still_joins_the_visits(tmp_path):
    names = ["patient1_ED", "patient1_ES", "patient2_ED"]
    dataset = plain_dataset(tmp_path, names, images="images/{patient}", labels="labels/{patient}")
    assert patients(dataset.cases) == [0, 0, 2]


@pytest.mark.parametrize("group", [None, "none", "patient"])
def test_identical_scans_are_always_one_patient(tmp_path, group):
    cases = plain_dataset(tmp_path, "abcd", {"patient": "1223"}, group=group).cases
    joined = patients(join_by_scans(cases, dict(zip("abcd", "xxyz", strict=True)), {}))
    assert joined == ([0, 0, 2, 3] if group == "none" else [0, 0, 0, 3])


def test_dicom_patients_stay_together_and_one_id_for_all_is_refused(tmp_path):
    def measured(ids, *overrides):
        root = tmp_path / ids
        for seed, patient in enumerate(ids):
            image = sites.shaded(sites.blocks(seed), seed).astype(np.int16)
            builders.save_series(root / f"c{seed}/ct", image, PatientID=patient)
            contours = {"GTV": [builders.rectangle((1, 3), (1, 3), 0)]}
            builders.save(builders.rtstruct(contours), root / f"c{seed}/rs.dcm")
        return sites.measured(root, "data.images={id}/ct", "data.labels={id}/rs.dcm", *overrides)

    stats = measured("xyyx")
    assert {stats.split.train, stats.split.val} == {("c0", "c3"), ("c1", "c2")}
    assert stats.fold_count == 2
    [error] = sites.said(measured("xx"), "error")
    assert re.search("by DICOM's Patient ID, all 2 cases.*`data.group: none`", error)
    assert len(measured("xx", "data.group=none").split.val) == 1


@pytest.mark.parametrize(
    "name", ["BraTS-GLI-0000{p}-00{v}", "patient{p}{a}", "{p}_visit{v}", "sub-r1s{p}_ses-{a}"]
)
def test_names_join_the_scans_of_a_patient_unless_the_config_says_no(tmp_path, name):
    names = [name.format(p=p, v=v, a="ab"[v]) for p in range(3) for v in range(2)]
    assert patients(plain_dataset(tmp_path, names).cases) == [0, 0, 2, 2, 4, 4]
    assert patients(plain_dataset(tmp_path, names, group="none").cases) == [0, 1, 2, 3, 4, 5]


def test_a_pattern_for_the_id_must_fit_some_id(tmp_path):
    names = ["a-x", "a-y", "b-x"]
    assert patients(plain_dataset(tmp_path, names, group="{patient}-*").cases) == [0, 0, 2]
    assert "No id fits" in said(plain_dataset(tmp_path, names, group="{patient}_*"), "error")[0]


def test_nnunet_folds_must_keep_patients_whole(tmp_path):
    names = [f"patient{patient}_{phase}" for patient in range(3) for phase in ("ED", "ES")]
    folds = [{"train": names[:n] + names[n + 2 :], "val": names[n : n + 2]} for n in (0, 1)]
    write_json(tmp_path / "splits_final.json", folds)
    assert splits_of(plain_dataset(tmp_path, names))["patient0_ES"] == "val"
    with pytest.raises(InputError, match=r"By their names.*patient0_ED \(train\) with patient0_ES"):
        splits_of(plain_dataset(tmp_path, names), fold=1)
    assert splits_of(plain_dataset(tmp_path, names, group="none"), fold=1)["patient0_ED"] == "train"


def test_one_mask_for_several_patients_is_refused(tmp_path):
    for seed, name in enumerate(["a/ct_x", "a/ct_y", "b/ct_x"]):
        sites.save(tmp_path / f"{name}.nii", sites.shaded(sites.blocks(0), seed))
        sites.save(tmp_path / name[0] / "seg.nii", sites.blocks(0))
    layout = ("data.images={p}/ct_{n}.nii", "data.labels={p}/seg.nii", f"output={tmp_path}/runs")
    [error] = sites.said(sites.measured(tmp_path, *layout, "data.group=n"), "error")
    assert "is the mask of several patients' cases: a_x, a_y" in error
    assert sites.said(sites.measured(tmp_path, *layout, "data.group=p"), "error") == []


LAYOUTS = {  # a case's image and mask, and whether the config needs them as patterns
    "plain": ("images/{id}.nii", "masks/{id}.nii.gz", False),
    "nnunet": ("imagesTr/{id}_0000.nii.gz", "labelsTr/{id}.nii.gz", False),
    "beside": ("{id}.nii", "{id}_seg.nii", True),
    "folders": ("{id}/ct.mha", "{id}/mask.nrrd", True),
}
NAMES = [
    "{n}",
    "{n:03}",
    "case {n}",
    "Zoë[{n}]",
    "{p:03}_{v}",
    "P{p}_visit{v}",
    "BraTS-{p:05}-00{v}",
]


def write_random_table(root, rng, listed, patients, wanted):
    """Columns of any usual title, in any order, perhaps after a row number."""
    columns = {"id": listed}
    columns[rng.choice(["patient", "Subject ID", "PatientID", "MRN"])] = [
        rng.choice(["P{}", "p{}", "P{:02}"][: rng.choice([1, 1, 3])]).format(patients[c])
        for c in listed
    ]
    columns[rng.choice(["split", "Split", "set", "usage"])] = [wanted[case] for case in listed]
    titles = rng.sample(sorted(columns), len(columns))
    if (counter := rng.choice([None, "", "No"])) is not None:
        titles.insert(0, counter)
        columns[counter] = [str(number + 1) for number in range(len(listed))]
    rows = [titles, *zip(*(columns[title] for title in titles), strict=True)]
    lines = map(rng.choice(",;\t").join, rows)
    (root / "cases.csv").write_text("\n".join(lines), rng.choice(["utf-8", "utf-8-sig"]))


@pytest.mark.parametrize("seed", range(100))
def test_nothing_leaks_and_every_dropped_case_is_reported(tmp_path, seed):
    rng, settings = random.Random(seed), {}
    fold = rng.randrange(2)
    layout, name = rng.choice(sorted(LAYOUTS)), rng.choice(NAMES)
    source = rng.choice(["table", "table", "folds", "names"])
    # If neither a table nor the names identify patients, each scan is a separate patient.
    most = 3 if source == "table" or "{p" in name else 1
    visits = [(p, v) for p in range(1, rng.randint(8, 11)) for v in range(rng.randint(1, most))]
    patients = {name.format(n=n, p=p, v=v): p for n, (p, v) in enumerate(visits, 1)}
    side_of = {p: rng.choice(["train", "val", "test"]) if p > 5 else "train" for p, _ in visits}
    wanted = {case: side_of[patient] for case, patient in patients.items()}

    listed = rng.sample(sorted(patients), len(patients) - rng.randint(0, 1))

    *files, needs_patterns = LAYOUTS[layout]
    touch(tmp_path, *(file.format(id=case) for case in patients for file in files))
    if rng.random() < 0.3:
        (tmp_path / rng.choice(files).format(id=listed[0])).unlink()
    if needs_patterns:
        settings |= {"images": files[0], "labels": files[1]}
    if layout == "nnunet":
        write_json(tmp_path / "dataset.json", {"labels": {"background": 0, "organ": 1}})
    if source == "table":
        write_random_table(tmp_path, rng, listed, patients, wanted)
        settings["table"] = tmp_path / "cases.csv"
    elif source == "folds":
        sampled = [
            rng.sample(sorted(patients), len(patients) - rng.randint(0, 1)) for _ in range(2)
        ]
        write_json(
            tmp_path / "splits_final.json", [{"train": d[3:], "val": d[:3]} for d in sampled]
        )
        train = sampled[fold][3:]
        wanted = {case: "train" if case in train else "test" for case in patients}
    else:
        wanted = {}

    dataset = find(tmp_path, **settings)
    if source == "folds":
        held_out = set(sampled[fold][:3])
        pairs = {(patients[c.id], c.id in held_out) for c in dataset.cases if c.id in sampled[fold]}
        if len(pairs) > len(dict(pairs)):
            with pytest.raises(InputError, match="one patient on several sides"):
                split_cases(dataset, {}, 3, fold, 0)
            return
    split = split_cases(dataset, {}, 3, fold, 0)
    sides = {case: side for side, ids in asdict(split).items() for case in ids}
    text = " ".join(map(str, dataset.findings))

    for case in dataset.cases:
        assert case.paths == tuple(tmp_path / file.format(id=case.id) for file in files)
    for case in patients.keys() - sides.keys():
        assert re.search(rf"(^| ){re.escape(case)}[ ,.:]", text)
    assert all(wanted.get(case, "train") == "train" for case in split.train)
    assert not {patients[case] for case in split.train} & {patients[case] for case in split.val}


@pytest.mark.parametrize(
    ("folder", "is_patient"),
    [("patient0{}", True), ("sub-a{}", True), ("subset{}", False), ("patients202{}", False)],
)
def test_a_folder_may_name_the_patient(tmp_path, folder, is_patient):
    for number, name in enumerate("abcdef"):
        touch(tmp_path, f"{folder.format(number % 2)}/{name}.nii", f"masks/{name}.mha")
    cases = find(tmp_path, images="*/{id}.nii", labels="masks/{id}.mha").cases
    assert patients(cases) == ([0, 1] * 3 if is_patient else [*range(6)])


def test_one_numbered_site_among_many_other_cases_is_no_patient(tmp_path):
    names = [f"Brats18_{site}_{n}_1" for site in ("TCIA01", "CBICA") for n in range(20)]
    assert patients(plain_dataset(tmp_path, names).cases) == [*range(40)]
