"""No case or patient is on two sides of a split, and no case vanishes, without a finding."""

import random
import re
from dataclasses import asdict
from types import SimpleNamespace

import pytest

from segtrain.config import load_config
from segtrain.dataset.leaks import check_leaks
from segtrain.dataset.splits import split_cases
from segtrain.discovery.finder import find_cases
from tests.discovery.trees import touch, write_json


def split_and_findings(root, **settings):
    """Each case's side, and all that is said, for scans that all differ and have no patient id."""
    data = load_config({"data": {"root": root, **settings}}).data
    dataset = find_cases(data)
    stats = {case.id: SimpleNamespace(image_digest=case.id, patient=None) for case in dataset.cases}
    split = split_cases(dataset, {}, data.folds, data.fold, 0)
    sides = {case: side for side, ids in asdict(split).items() for case in ids}
    return dataset, sides, [*dataset.findings, *check_leaks(dataset, stats, split, data)]


def warnings(root, names, columns=None, **settings):
    touch(root, *(f"{folder}/{name}.nii" for folder in ("images", "labels") for name in names))
    if columns:
        rows = [["id", *columns], *zip(names, *columns.values(), strict=True)]
        settings["table"] = root / "cases.csv"
        settings["table"].write_text("".join(",".join(row) + "\n" for row in rows))
    return [str(f) for f in split_and_findings(root, **settings)[2] if f.severity == "warning"]


@pytest.mark.parametrize(
    ("title", "cells"),
    [
        ("set", ["train", "train", "train", "test"]),
        ("Cohort", ["Training set", "Training set", "Training set", "Hold-out set"]),
        ("use", ["", "", "", "test"]),
        ("fold", "0011"),
        ("is_test", "0001"),
        ("partition", "AAAB"),
    ],
)
@pytest.mark.parametrize("fold", [0, "all"])
def test_a_column_that_seems_a_split_is_warned_of(tmp_path, title, cells, fold):
    [warning] = warnings(tmp_path, "abcd", {title: cells}, fold=fold, folds=4)
    assert f"`{title.lower().replace('_', '')}` seems to" in warning


@pytest.mark.parametrize(
    "columns",
    [
        {"split": ["train", "train", "val", "test"], "set": ["train", "train", "val", "test"]},
        {"split": ["train", "train", "val", "test"], "fold": "0012"},
        {"set": ["train"] * 4, "patient": "1234", "sex": "ffmm"},
        {"qc": ["valid", "", "valid", "poor"], "remark": ["the blood test is due", "", "", ""]},
    ],
)
def test_other_columns_raise_no_warning(tmp_path, columns):
    assert warnings(tmp_path, "abcd", columns) == []


def test_folders_that_seem_a_split_are_warned_of_until_they_are_one(tmp_path):
    for name in ("train/a", "train/b", "train/c", "test/d"):
        touch(tmp_path, f"{name}/ct.nii", f"{name}/seg.nii")

    def said(folder):
        patterns = {"images": folder + "/{id}/ct.nii", "labels": folder + "/{id}/seg.nii"}
        return list(map(str, split_and_findings(tmp_path, **patterns)[2]))

    assert "folders or files seems to hold out d (test)" in said("*")[0]
    assert "`part` seems to hold out test_d (test)" in said("{part}")[0]
    assert said("{split}") == []


def test_a_patient_column_is_warned_of_until_it_is_the_group_and_spelt_one_way(tmp_path):
    [warning] = warnings(tmp_path, "abcd", {"Patient ID": "1122"})
    assert "`data.group: patientid`" in warning
    assert warnings(tmp_path, "abcd", {"Patient ID": "1122"}, group="patientid") == []
    [warning] = warnings(tmp_path, "abcd", {"who": ["P1", "p01", "1-11", "11-1"]}, group="who")
    assert re.search(r": a .*spelling, the same who as b[ ().a-z]* Spell", warning)


def test_time_points_are_warned_of_with_a_group_that_keeps_them_together(tmp_path):
    names = [f"BraTS-GLI-0000{patient}-00{visit}" for patient in range(3) for visit in range(2)]
    [warning] = warnings(tmp_path, names)
    assert '`data.group: "{patient}-*"`' in warning
    assert warnings(tmp_path, names, group="{patient}-*") == []
    assert warnings(tmp_path, names, group="id") == []
    assert "No id fits" in warnings(tmp_path, names, group="{patient}_*")[0]


def test_given_folds_that_keep_patients_whole_raise_no_warning(tmp_path):
    names = [f"patient{patient}_{phase}" for patient in range(3) for phase in ("ED", "ES")]
    folds = [{"train": names[:n] + names[n + 2 :], "val": names[n : n + 2]} for n in (0, 2, 4)]
    write_json(tmp_path / "splits_final.json", folds)
    assert warnings(tmp_path, names) == []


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
def test_no_leak_and_no_loss_goes_unsaid(tmp_path, seed):
    rng, settings = random.Random(seed), {"folds": 3}
    settings["fold"] = rng.randrange(2)
    layout, name = rng.choice(sorted(LAYOUTS)), rng.choice(NAMES)
    source = rng.choice(["table", "table", "folds", "names"])
    # With neither a table nor a name to tell, each scan is a patient of its own.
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
        drawn = [rng.sample(sorted(patients), len(patients) - rng.randint(0, 1)) for _ in range(2)]
        write_json(tmp_path / "splits_final.json", [{"train": d[3:], "val": d[:3]} for d in drawn])
        train = drawn[settings["fold"]][3:]
        wanted = {case: "train" if case in train else "test" for case in patients}
    else:
        wanted = {}

    dataset, sides, findings = split_and_findings(tmp_path, **settings)
    warned = " ".join(str(finding) for finding in findings if finding.severity != "note")
    said = " ".join(map(str, findings))

    def is_named(case, text):
        return re.search(rf"(^| ){re.escape(case)}[ ,.:]", text)

    for case in dataset.cases:
        assert case.paths == tuple(tmp_path / file.format(id=case.id) for file in files)
    assert all(is_named(case, said) for case in patients.keys() - sides.keys())
    for case, side in sides.items():
        if side == "train" and wanted.get(case, "train") != "train":
            assert source == "table"
            assert re.search("`(set|usage)` seems to hold out", warned)
    apart = {(patients[case], side) for case, side in sides.items()}
    assert (len(apart) > len(dict(apart))) == ("The scores will be too high" in warned)


@pytest.mark.parametrize(
    ("folder", "is_patient"),
    [("patient0{}", True), ("sub-a{}", True), ("subset{}", False), ("patients202{}", False)],
)
def test_a_folder_may_name_the_patient(tmp_path, folder, is_patient):
    for number, name in enumerate("abcdef"):
        touch(tmp_path, f"{folder.format(number % 2)}/{name}.nii", f"masks/{name}.mha")
    findings = split_and_findings(tmp_path, images="*/{id}.nii", labels="masks/{id}.mha")[2]
    assert ["same patient" in str(finding) for finding in findings] == [True] * is_patient


def test_one_numbered_site_among_many_other_cases_is_no_patient(tmp_path):
    names = [f"Brats18_{site}_{n}_1" for site in ("TCIA01", "CBICA") for n in range(20)]
    assert warnings(tmp_path, names) == []
