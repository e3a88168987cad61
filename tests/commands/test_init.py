import cProfile
import shutil
from pathlib import Path

import pytest

from segtrain.commands.init import init
from segtrain.config import load_config
from segtrain.data.discovery.finder import find_cases
from segtrain.data.guessing.interpretations import find_interpretations
from segtrain.errors import InputError
from segtrain.events import ignore_event
from tests.commands.sites import Heard
from tests.data.discovery.trees import (
    touch,
    write_image,
    write_labels,
    write_rtstruct,
    write_series,
)

NUMBERS = ("001", "002", "010")


def initialised(root):
    config = load_config(init(root, root.parent / "config.yaml"))
    return config.data, find_cases(config.data)


def files_of(dataset, root):
    def relative(paths):
        return [path.relative_to(root).as_posix() for path in paths]

    return sorted(
        (
            relative(c.images),
            relative([c.labels] if isinstance(c.labels, Path) else c.labels.values()),
        )
        for c in dataset.cases
    )


@pytest.mark.parametrize(
    ("images", "masks", "others"),
    [
        (["images/@.nii"], ["labels/@.nii.gz"], []),
        (["img/img@.nii"], ["label/label@.nii"], []),
        (["volume-@.nii"], ["segmentation-@.nii"], []),
        (["p@.nii"], ["p@_seg.nii"], []),
        (["B_@/B_@_flair.nii", "B_@/B_@_t1.nii", "B_@/B_@_t1ce.nii"], ["B_@/B_@_seg.nii"], []),
        (["c_@/imaging.nii"], ["c_@/segmentation.nii"], ["c_@/instances/a_annotation-1.nii"]),
        (["s@/ct.nii"], [f"s@/segmentations/{name}.nii" for name in ("aorta", "rib_1")], []),
        (["s@/ct.nii"], ["s@/liver.nii", "s@/spleen.nii"], []),
        (["seg_@/scan.nii"], ["seg_@/seg_rater1.nii"], ["seg_@/seg_rater2.nii"]),
        (["sub-@/anat/sub-@_T1w.nii"], ["derivatives/sub-@/anat/sub-@_mask.nii"], []),
    ],
)
def test_layouts(tmp_path, images, masks, others):
    root = tmp_path / "scans"
    for number in NUMBERS:
        for name in images:
            write_image(root / name.replace("@", number))
        for row, name in [*enumerate(masks), *((0, copy) for copy in others)]:
            write_labels(root / name.replace("@", number), row=row)
    touch(root, "README.md", ".DS_Store")
    _, dataset = initialised(root)
    assert files_of(dataset, root) == [
        tuple([name.replace("@", number) for name in names] for names in (images, masks))
        for number in NUMBERS
    ]
    assert dataset.findings == ()


@pytest.mark.parametrize("scan", ["{p}/{p}_frame{n}", "{p}/visit{n}/scan"])
def test_the_scans_of_one_patient_are_grouped(tmp_path, scan):
    for name in (scan.format(p=f"pat{p}", n=n) for p in NUMBERS for n in ("01", "12")):
        write_image(tmp_path / f"scans/{name}.nii")
        write_labels(tmp_path / f"scans/{name}_gt.nii")
    _, dataset = initialised(tmp_path / "scans")
    assert [case.group for case in dataset.cases] == sorted(2 * [f"pat{p}" for p in NUMBERS])


def test_folders_of_splits_and_of_sites_lose_no_case(tmp_path):
    for name, folder in zip(("ann", "bo", "cy"), ("train", "train", "val"), strict=True):
        write_image(tmp_path / f"a/scans/{folder}/images/{name}.nii")
        write_labels(tmp_path / f"a/scans/{folder}/labels/{name}.nii")
        write_image(tmp_path / f"b/scans/{folder[0]}ville/{name}/ct.nii")
        write_labels(tmp_path / f"b/scans/{folder[0]}ville/{name}/seg.nii")
    assert [c.split for c in initialised(tmp_path / "a/scans")[1].cases] == [
        "train",
        "train",
        "val",
    ]
    assert [c.id for c in initialised(tmp_path / "b/scans")[1].cases] == ["ann", "bo", "cy"]


def test_dicom_series_with_masks_named_after_some_of_them(tmp_path):
    for patient, series in ((10, 501), (10, 502), (11, 503), (12, 504)):
        write_series(tmp_path / f"scans/train_images/{patient}/{series}")
    for series in (501, 502, 503):
        write_labels(tmp_path / f"scans/segmentations/{series}.nii")
    _, dataset = initialised(tmp_path / "scans")
    assert [(c.group, c.images[0].name, c.labels.stem) for c in dataset.cases] == [
        ("10", "501", "501"),
        ("10", "502", "502"),
        ("11", "503", "503"),
    ]


@pytest.mark.parametrize(
    ("series", "structures"),
    [("p@", "p@/RS.1.2.9@.dcm"), ("p@/1.2.8@/1.3.7@", "p@/1.2.8@/1.4.6@/1-1.dcm")],
)
def test_dicom_exports_with_rtstructs(tmp_path, series, structures):
    root = tmp_path / "scans"
    uids = {"001": "77", "002": "88", "010": "99"}
    expected = [
        tuple([name.replace("@", n, 1).replace("@", uid)] for name in (series, structures))
        for n, uid in uids.items()
    ]
    for (folder,), (file,) in expected:
        write_series(root / folder, slices=8)
        write_rtstruct(root / file)
    assert files_of(initialised(root)[1], root) == expected
    assert '# classes: ["GTV"]' in (tmp_path / "config.yaml").read_text()


def test_a_table_is_picked_up_and_the_unused_files_are_listed(tmp_path):
    root = tmp_path / "scans"
    for number in NUMBERS:
        write_image(root / f"P{number}/ct.nii")
        write_image(root / f"P{number}/pet.nii", size=4)
        write_labels(root / f"P{number}/ct_mask.nii")
        write_labels(root / f"P{number}/pet_mask.nii")
    (root / "meta.csv").write_text(
        "age;Patient ID;split\n50;P001;train\n60;P002;val\n7;P010;test\n"
    )
    data, dataset = initialised(root)
    assert (data.images, data.labels) == ("{patient_id}/ct.nii", "{patient_id}/ct_mask.nii")
    assert [case.split for case in dataset.cases] == ["train", "val", "test"]
    assert "# Not used: {patient_id}/pet.nii" in (tmp_path / "config.yaml").read_text()


def test_a_config_moves_with_its_data_and_is_never_overwritten(tmp_path, monkeypatch):
    write_image(tmp_path / "here/scans/x.nii")
    write_labels(tmp_path / "here/scans/y.nii")
    (tmp_path / "here/scans/list.csv").write_text("image,label\nx.nii,y.nii\n")
    monkeypatch.chdir(tmp_path / "here")
    text = init(Path("scans")).read_text()
    with pytest.raises(InputError, match="already exists"):
        init(Path("scans"))
    assert Path("config.yaml").read_text() == text
    shutil.copytree(tmp_path / "here", tmp_path / "moved")
    (case,) = find_cases(load_config(tmp_path / "moved/config.yaml").data).cases
    assert case.labels == tmp_path / "moved/scans/y.nii"


def test_a_folder_without_pairs_is_refused_and_nothing_is_written(tmp_path):
    write_image(tmp_path / "scans/x.nii")
    with pytest.raises(InputError, match="1 images and 0 masks"):
        initialised(tmp_path / "scans")
    write_labels(tmp_path / "scans/mask.nii")
    with pytest.raises(InputError, match="List them in a table"):
        initialised(tmp_path / "scans")
    assert not (tmp_path / "config.yaml").exists()


def test_hippocampus(shared_data, tmp_path):
    data = load_config(init(shared_data / "hippocampus", tmp_path)).data
    assert data.model_fields_set == {"root"}
    assert len(find_cases(data).cases) == 208


@pytest.mark.parametrize(("file", "name"), [("liver.yaml", "liver"), ("config.yaml", "Task03")])
def test_the_run_is_named_after_a_file_that_the_user_named(tmp_path, file, name):
    write_image(tmp_path / "Task03/images/a.nii")
    write_labels(tmp_path / "Task03/labels/a.nii")
    assert load_config(init(tmp_path / "Task03", tmp_path / file)).name == name


def test_the_work_is_linear_in_the_number_of_unrelated_files(tmp_path):
    def calls(unrelated):
        root = tmp_path / str(unrelated)
        for number in NUMBERS:
            write_image(root / f"p{number}/ct.nii")
            write_labels(root / f"p{number}/seg.nii")
        (root / "old").mkdir()
        for n in range(unrelated):
            name = f"old/x{n // 2}_{n}{('', '_seg')[n % 2]}.nii"
            shutil.copy(root / ("p001/ct.nii", "p001/seg.nii")[n % 2], root / name)
        with cProfile.Profile() as profile:
            [interpretation] = find_interpretations(root, ignore_event).plausible
        assert interpretation.labels == "{case}/seg.nii"
        return sum(entry.callcount for entry in profile.getstats())

    calls(10)  # The first call also imports.
    assert calls(1200) < 10 * calls(120)


BRATS = "BraTS-GLI-00{p}-{v}"


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize(
    ("case", "visits", "images", "mask"),
    [
        (BRATS, ["000", "001"], ["{c}/{c}-t1c.nii", "{c}/{c}-t2f.nii"], "{c}/{c}-seg.nii"),
        ("{p}_{v}", ["ED", "ES"], ["{p}/{c}.nii"], "{p}/{c}_gt.nii"),
        ("{p}_{v}", ["ED", "ES"], ["images/{c}.nii"], "labels/{c}.nii"),
        ("pat{p}_{v}", ["frame01", "frame12"], ["pat{p}/{c}.nii"], "pat{p}/{c}_gt.nii"),
        ("{p}_{v}", ["a", "b"], ["imagesTr/{c}_0000.nii"], "labelsTr/{c}.nii"),
        ("case_{p}{v}", ["", "_followup"], ["images/{c}.nii"], "labels/{c}.nii"),
    ],
)
def test_time_points_keep_their_names_and_stay_together(
    tmp_path, case, visits, images, mask, listed
):
    root, names = tmp_path / "scans", []
    for patient in NUMBERS:
        for visit in visits:
            names.append(case.format(p=patient, v=visit))
            for image in images:
                write_image(root / image.format(p=patient, c=names[-1]))
            write_labels(root / mask.format(p=patient, c=names[-1]))
    if listed:
        (root / "cases.csv").write_text("\n".join(["id,split", *names]))
    data, dataset = initialised(root)
    assert ([case.id for case in dataset.cases], bool(data.table)) == (names, listed)
    groups = [case.group for case in dataset.cases]
    assert [groups.index(group) for group in groups] == [0, 0, 2, 2, 4, 4]


@pytest.mark.parametrize("name", ["site{a}_{b}", "CH{a}_00{b}", "liver_{a}{b}"])
def test_the_cases_of_a_site_are_not_one_patient(tmp_path, name):
    names = [name.format(a=a, b=b) for a in range(2) for b in range(3)]
    touch(tmp_path / "scans", *(f"{f}/{name}.nii" for f in ("images", "labels") for name in names))
    assert [case.group for case in initialised(tmp_path / "scans")[1].cases] == names


@pytest.mark.parametrize(
    ("text", "groups"),
    [("id,Subject ID\na,1\nb,1\nc,2\n", "112"), ("id,use\na,train\nb,test\n", "ab")],
)
def test_a_table_of_patients_or_splits_is_used_in_any_layout(tmp_path, text, groups):
    root = tmp_path / "scans"
    touch(root, *(f"{folder}/{name}.nii" for folder in ("images", "labels") for name in "abc"))
    (root / "cases.csv").write_text(text)
    data, dataset = initialised(root)
    assert (data.table, [case.group for case in dataset.cases]) == (root / "cases.csv", [*groups])


def test_an_unrelated_pair_is_reported_and_does_not_loosen_the_patterns(tmp_path):
    root, heard = tmp_path / "scans", Heard()
    for image, mask in [*((f"p{n}/ct", f"p{n}/seg") for n in NUMBERS), ("old/x", "old/x_mask")]:
        write_image(root / f"{image}.nii")
        write_labels(root / f"{mask}.nii")
    data = load_config(init(root, tmp_path, heard)).data
    assert (data.images, data.labels) == ("{case}/ct.nii", "{case}/seg.nii")
    assert heard.warnings("x_mask.nii")


def test_a_table_of_patients_splits_their_visits_and_an_unrelated_table_is_ignored(tmp_path):
    root, heard = tmp_path / "scans", Heard()
    for name in (f"{p}/{p}_{phase}" for p in NUMBERS for phase in ("ED", "ES")):
        write_image(root / f"{name}.nii")
        write_labels(root / f"{name}_gt.nii")
    (root / "cases.csv").write_text("Subject,split\n001,train\n002,val\n010,test\n")
    (root / "old.csv").write_text("name,fold\nx,0\n")
    cases = find_cases(load_config(init(root, tmp_path, heard)).data).cases
    assert [(case.id, case.group, case.split) for case in cases[1:3]] == [
        ("001_ES", "001", "train"),
        ("002_ED", "002", "val"),
    ]
    assert heard.warnings() == []


@pytest.mark.parametrize(
    "tables",
    [
        {"train.csv": "id\n001\n002\n", "test.csv": "id\n010\n"},
        {"test_ids.txt": "010\n099\n"},
        {"ages.csv": "id,age\n001,3\n002,5\n010,9\n", "x.csv": "file,set\n010.nii,test\n"},
        {
            "test.csv": "image,label\nimages/010.nii,labels/010.nii\n",
            "train.csv": "image,label\nimages/001.nii,labels/001.nii\nimages/002,labels/002",
        },
    ],
)
def test_a_case_that_any_table_calls_test_is_not_trained_on(tmp_path, tables):
    root = tmp_path / "scans"
    touch(root, *(f"{folder}/{name}.nii" for folder in ("images", "labels") for name in NUMBERS))
    for name, text in tables.items():
        (root / name).write_text(text)
    assert [c.id for c in initialised(root)[1].cases if c.split != "test"] == ["001", "002"]
