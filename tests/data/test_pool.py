"""Which scans `data.unlabelled` finds, and which of them a run may learn from."""

import json
import shutil

import numpy as np
import pytest

from segtrain.commands.check import check
from segtrain.commands.init import init
from segtrain.commands.plan import plan
from segtrain.data.discovery.cases import Case
from segtrain.data.discovery.patients import assign_patients, scans_of_patients
from segtrain.errors import InputError
from segtrain.events import ignore_event
from tests.commands import sites
from tests.commands.sites import blocks, configured, measured, said, shaded, trained
from tests.io import builders


@pytest.fixture
def root(tmp_path):
    return sites.write_site(tmp_path / "site", range(3))


def scan(path, seed):
    return sites.save(path, shaded(blocks(seed), seed))


def pool_of(root, *overrides):
    stats = measured(root, *overrides)
    assert said(stats, "error") == []
    return list(stats.pool.scans)


@pytest.mark.parametrize(
    ("setting", "names"),
    [
        ("pool", ["a/ct", "b/ct"]),
        ("pool/*/ct.nii.gz", ["a/ct", "b/ct"]),
        ("pool/{patient}/ct.nii.gz", ["a", "b"]),
        ("{image: 'pool/{patient}/ct'}", ["a", "b"]),
    ],
)
def test_a_folder_or_a_pattern_names_the_pool(root, setting, names):
    for seed, name in enumerate("ab", start=10):
        scan(root / "pool" / name / "ct.nii.gz", seed)
    assert pool_of(root, f"data.unlabelled={setting}") == names
    assert pool_of(root, f"data.unlabelled={setting}", f"data.exclude=[{names[0]}]") == names[1:]


@pytest.mark.parametrize("setting", ["true", "images", "images/{id}.nii.gz"])
def test_the_datas_own_scans_with_no_mask_are_the_pool(root, setting):
    scan(root / "images" / "new.nii.gz", 10)
    assert "set `data.unlabelled: true`" in said(measured(root), "warning")[0]
    stats = measured(root, f"data.unlabelled={setting}")
    assert (list(stats.pool.scans), said(stats, "warning")) == (["new"], [])
    assert stats.split == measured(root).split


def test_a_row_with_an_empty_label_is_unlabelled_unless_it_is_held_out(root):
    rows = [
        f"c{n},images/c{n}.nii.gz,masks/c{n}.nii.gz,P{n},{side}"
        for n, side in enumerate(["train", "val", "test"])
    ]
    others = [
        ("free", "P9", ""),
        ("of_train", "P0", ""),
        ("of_val", "p1", ""),
        ("of_test", "P2", "train"),
    ]
    for seed, (name, patient, side) in enumerate(
        [*others, ("test", "P8", "test"), ("of_it", "P8", "")], 10
    ):
        scan(root / "images" / f"{name}.nii.gz", seed)
        rows.append(f"{name},images/{name}.nii.gz,,{patient},{side}")
    (root / "cases.csv").write_text("\n".join(["id,image,label,patient,split", *rows]))
    table = f"data.table={root / 'cases.csv'}"
    assert "`data.unlabelled: true` would allow" in said(measured(root, table), "error")[0]
    assert pool_of(root, table, "data.unlabelled=true") == ["free", "of_train"]
    (root / "masks" / "c0.nii.gz").unlink()
    assert "c0.nii.gz is missing" in said(measured(root, table, "data.unlabelled=true"), "error")[0]


@pytest.mark.parametrize("fold", range(3))
def test_no_scan_of_a_held_out_patient_is_learned_from(root, fold):
    for n in range(3):
        scan(root / "pool" / f"c{n}_followup.nii.gz", 10 + n)
        scan(root / "pool" / f"C0{n}" / "later.nii.gz", 20 + n)
        shutil.copy(root / "images" / f"c{n}.nii.gz", root / "pool" / f"copy{n}.nii.gz")
    scan(root / "pool" / "c10.nii.gz", 30)
    shutil.copy(root / "pool" / "c10.nii.gz", root / "pool" / "twin.nii.gz")
    stats = measured(root, "data.unlabelled=pool", f"data.fold={fold}")
    allowed = [name for c in stats.split.train for name in (f"{c}_followup", f"C0{c[1]}/later")]
    assert sorted(stats.pool.scans) == sorted([*allowed, "c10"])
    assert stats.pool.copies == ["copy0", "copy1", "copy2", "twin"]


def test_a_test_folder_is_learned_from_only_if_it_is_named_itself(root):
    scan(root / "more" / "train" / "a.nii.gz", 10)
    scan(root / "more" / "test" / "b.nii.gz", 11)
    assert pool_of(root, "data.unlabelled=more") == ["train/a"]
    assert pool_of(root, "data.unlabelled=more/test") == ["b"]


def test_an_nnunet_folder_offers_its_unmasked_scans_but_not_its_test_scans(tmp_path):
    root = tmp_path / "site"
    for name, seed in (("imagesTr/a", 0), ("imagesTr/b", 1), ("imagesTr/c", 2), ("imagesTs/d", 3)):
        for channel in range(2):
            scan(root / f"{name}_000{channel}.nii.gz", seed + 10 * channel)
    for seed, name in enumerate("ab"):
        sites.save(root / "labelsTr" / f"{name}.nii.gz", blocks(seed))
    declared = {"channel_names": {0: "T1", 1: "T2"}, "labels": {"background": 0, "x": 1, "y": 2}}
    (root / "dataset.json").write_text(json.dumps(declared))
    assert pool_of(root, "data.unlabelled=true") == ["c"]
    assert (
        "the 1 scans that have no mask too:\n  # unlabelled: true" in init(root, root).read_text()
    )
    (root / "labelsTr" / "c.nii.gz").write_bytes((root / "labelsTr" / "a.nii.gz").read_bytes())
    by_channel = "{T2: 'imagesTs/{id}_0001', T1: 'imagesTs/{id}_0000'}"
    for setting in ("imagesTs", by_channel):
        [found] = measured(root, f"data.unlabelled={setting}").pool.scans.values()
        assert [path.name for path in found.images] == ["d_0000.nii.gz", "d_0001.nii.gz"]


def test_bad_scans_are_named_by_check_and_stop_training(root):
    scan(root / "pool" / "good.nii.gz", 10)
    (root / "pool" / "broken.nii.gz").write_bytes((root / "pool/good.nii.gz").read_bytes()[:500])
    sites.save(root / "pool" / "two.nii.gz", np.stack([shaded(blocks(n)) for n in (11, 12)], -1))
    sites.save(root / "pool" / "ct.nii.gz", shaded(blocks(13), 0, (-1000, 40, 90)))
    result = check(configured(root, "data.unlabelled=pool"), ignore_event)
    errors = {f.case: f.message for f in result.findings if f.severity == "error"}
    assert sorted(errors) == ["broken", "ct", "two"]
    assert "2 channels" in errors["two"]
    assert "Hounsfield" in errors["ct"]
    with pytest.raises(InputError, match="3 problems"):
        trained(root, "data.unlabelled=pool")
    assert not (root.parent / "runs" / "site" / "plan.json").exists()


@pytest.mark.parametrize(
    ("stated", "refused"),
    [("auto", ["ct", "pet"]), ("mr", ["ct", "pet"]), ("pet", ["ct", "mr"])],
)
def test_a_pool_scan_needs_a_modality_that_a_labelled_scan_has(root, stated, refused):
    sites.save(root / "pool" / "ct.nii.gz", shaded(blocks(10), 0, (-1000, 40, 90)))
    for seed, (name, modality) in enumerate([("mr", "MR"), ("pet", "PT")], 11):
        values = shaded(blocks(seed), seed).astype(np.int16)
        for number, image in enumerate(builders.images(values, Modality=modality)):
            builders.save(image, root / "pool" / name / f"{number}.dcm")
    findings = measured(root, "data.unlabelled=pool", f"data.modality={stated}").findings
    assert sorted(f.case for f in findings if f.severity == "error") == refused


def test_a_mixture_of_modalities_takes_a_pool_of_either(root):
    sites.save(root / "images" / "c0.nii.gz", shaded(blocks(0), 0, (-1000, 40, 90)))
    sites.save(root / "pool" / "ct.nii.gz", shaded(blocks(10), 0, (-1000, 40, 90)))
    scan(root / "pool" / "mr.nii.gz", 11)
    assert pool_of(root, "data.unlabelled=pool", "data.modality=mr") == ["ct", "mr"]


@pytest.mark.parametrize("setting", ["nowhere", "images/{id}_x.nii", "true"])
def test_a_pool_that_matches_nothing_is_refused(root, setting):
    with pytest.raises(InputError, match=r"data\.unlabelled"):
        measured(root, f"data.unlabelled={setting}")


def test_a_large_pool_is_used_as_far_as_the_budget_and_the_disk_allow(root, monkeypatch):
    for seed in range(10, 60):
        scan(root / "pool" / f"u{seed}.nii.gz", seed)
    config = configured(root, "data.unlabelled=pool")
    spec = plan(config, ignore_event).plan.recipe.self_training
    assert (spec.scans, spec.scans_per_round, len(spec.rounds)) == (20, 10, 2)
    monkeypatch.setattr("segtrain.planning.recipe.MAX_CACHE_BYTES", 3 * 16 * 16 * 8 * 5)
    planned = plan(config, ignore_event).plan
    assert planned.recipe.self_training.scans == 5
    assert any(decision.value.startswith("5 of 50 scans") for decision in planned.decisions)


@pytest.mark.parametrize(
    ("steps", "patch", "first", "pasted"),
    [(4, 32, 0.66, 0), (100_000, 32, 0.3, 1), (100_000, 4, 0.3, 0)],
)
def test_rounds_and_pasting_follow_the_budget_and_the_patch(root, steps, patch, first, pasted):
    scan(root / "pool" / "u.nii.gz", 10)
    settings = f"train.steps={steps}", f"train.patch={patch}"
    config = configured(root, "data.unlabelled=pool", *settings)
    spec = plan(config, ignore_event).plan.recipe.self_training
    assert (spec.rounds[0], spec.pasted_share) == (first, pasted)
    assert spec.ignored_background == (1 if pasted else 0.5)


def test_a_run_that_can_label_few_scans_labels_them_in_two_rounds(root, monkeypatch):
    for seed in range(10, 60):
        scan(root / "pool" / f"u{seed}.nii.gz", seed)
    config = configured(root, "data.unlabelled=pool", "train.steps=10000", "train.patch=32")
    ample = plan(config, ignore_event).plan.recipe.self_training
    assert (len(ample.rounds), ample.scans_per_round) == (5, 50)
    monkeypatch.setattr("segtrain.planning.recipe.LABELLING_PER_POOL_SHARE", 0.002)
    few = plan(config, ignore_event).plan.recipe.self_training
    assert few.rounds == (0.54, 0.78)
    assert 8 < few.scans_per_round < 50


def test_a_short_run_spends_little_on_the_pool_unless_it_is_robust(root, monkeypatch):
    monkeypatch.setattr("segtrain.planning.recipe.MIN_SCANS_PER_ROUND", 1)
    for seed in range(10, 60):
        scan(root / "pool" / f"u{seed}.nii.gz", seed)

    def spec_for(steps, *settings):
        config = configured(root, "data.unlabelled=pool", f"train.steps={steps}", *settings)
        return plan(config, ignore_event).plan.recipe.self_training

    short, robust = spec_for(2), spec_for(2, "train.augment=robust")
    assert (short.pool_share, robust.pool_share) == (0.05, 0.5)
    assert spec_for(100_000).pool_share == 0.5
    longer, robust = (spec_for(40, f"train.augment={name}") for name in ("auto", "robust"))
    assert 0.05 < longer.pool_share < 0.5
    assert longer.scans < robust.scans


def test_a_smaller_share_of_pool_samples_gets_as_much_less_pasting(root):
    scan(root / "pool" / "u.nii.gz", 10)
    config = configured(root, "data.unlabelled=pool", "train.steps=40", "train.patch=32")
    spec = plan(config, ignore_event).plan.recipe.self_training
    assert 0 < spec.pasted_share == 2 * spec.pool_share < 1
    assert 0.5 < spec.ignored_background < 1


def test_a_folder_that_is_laid_out_as_the_data_gives_its_channels(tmp_path):
    root = tmp_path / "site"
    for seed, patient in enumerate(["drawn/a", "drawn/b", "pool/c"]):
        scan(root / patient / "t1.nii.gz", seed)
        scan(root / patient / "flair.nii.gz", seed + 10)
        if seed < 2:
            sites.save(root / patient / "mask.nii.gz", blocks(seed))
    images = [f"data.images.{name}=drawn/{{patient}}/{name}.nii.gz" for name in ("t1", "flair")]
    stats = measured(root, *images, "data.labels=drawn/{patient}/mask", "data.unlabelled=pool")
    assert [path.name for path in stats.pool.scans["c"].images] == ["t1.nii.gz", "flair.nii.gz"]


def write_table(root, *more_rows):
    """Cases c0, c1 and c2, of the patients P0, P1 and P2, for training, validation and test."""
    rows = [
        f"c{n},images/c{n}.nii.gz,masks/c{n}.nii.gz,P{n},{side}"
        for n, side in enumerate(["train", "val", "test"])
    ]
    (root / "cases.csv").write_text(
        "\n".join(["id,image,label,Subject ID,split", *rows, *more_rows])
    )
    return f"data.table={root / 'cases.csv'}"


@pytest.mark.parametrize("setting", ["pool/{site}/{patient}.nii.gz", "pool/{site}/{id}.nii.gz"])
def test_a_patient_is_known_whatever_the_field_is_called(root, setting):
    for n in range(3):
        scan(root / "pool" / "north" / f"P{n}.nii.gz", 10 + n)
    assert pool_of(root, write_table(root), f"data.unlabelled={setting}") == ["north_P0"]


@pytest.mark.parametrize("exclude", ["[]", "{split: test}"])
def test_a_test_patient_who_is_no_case_stays_out_of_a_named_pool(root, exclude):
    scan(root / "images" / "later.nii.gz", 10)
    table = write_table(root, "later,images/later.nii.gz,,P8,test")
    for seed, name in enumerate(["P2_again", "P8_again", "P9"], 11):
        scan(root / "pool" / f"{name}.nii.gz", seed)
    scan(root / "pool" / "renamed.nii.gz", 10)
    assert pool_of(root, table, "data.unlabelled=pool", f"data.exclude={exclude}") == ["P9"]


def test_the_patients_of_imagests_stay_out_of_another_pool(root):
    for path, seed in (("imagesTs/t7_0000", 10), ("pool/renamed", 10), ("pool/t7_later", 11)):
        scan(root / f"{path}.nii.gz", seed)
    for seed, name in enumerate(["t8", "t9"], 12):
        scan(root / "pool" / f"{name}.nii.gz", seed)
    (root / "imagesTs" / "broken.nii.gz").write_bytes(b"no scan")
    assert pool_of(root, "data.unlabelled=pool") == ["t8", "t9"]
    assert len(pool_of(root, "data.unlabelled=pool", "data.split=none")) == 4
    for path in (root / "imagesTs").iterdir():
        path.unlink()
    assert len(pool_of(root, "data.unlabelled=pool")) == 4


def scans_named(*names, **fields):
    return [
        Case(name, name, (), None, name, fields={key: own[n] for key, own in fields.items()})
        for n, name in enumerate(names)
    ]


@pytest.mark.parametrize(("trained_id", "found"), [("B", {"x"}), ("A", set())])
def test_dicom_patient_id_counts_beside_a_field_unless_it_is_a_placeholder(trained_id, found):
    cases, pool = scans_named("a", "b", patient="ab"), scans_named("x", "y", patient="xy")
    dicom_ids = {"a": "A", "b": trained_id, "x": "A", "y": "C"}
    assert scans_of_patients({"a"}, cases, pool, None, {}, dicom_ids) == found


@pytest.mark.parametrize(
    ("fields", "dicom_ids"),
    [({"patient": "ab"}, {}), ({}, {"017_ES": "A", "018_ES": "B"})],
    ids=["a column for the cases", "DICOM for the pool"],
)
def test_file_names_identify_patients_if_only_one_side_has_better_evidence(fields, dicom_ids):
    cases, pool = scans_named("017_ED", "018_ED", **fields), scans_named("017_ES", "018_ES")
    assert scans_of_patients({"017_ED"}, cases, pool, None, {}, dicom_ids) == {"017_ES"}


@pytest.mark.parametrize("group", [None, "{patient}_*"])
@pytest.mark.parametrize(
    "layout", ["lge/{}_LGE", "lge/{}_ES", "{}-LGE", "{}/later", "{}_t{:02}", "cine/{}_t{:02}"]
)
@pytest.mark.parametrize("visits", [["ED"], ["ED", "ES"]])
def test_a_patient_is_held_out_whatever_follows_the_number(visits, layout, group):
    patients = ["015", "016", "017", "170"]
    cases = assign_patients(scans_named(*(f"{p}_{v}" for p in patients for v in visits)), group)
    names = {p: {layout.format(p, frame) for frame in range(25)} for p in patients}
    pool = scans_named(*sorted(set().union(*names.values())))
    held_out = {f"017_{visit}" for visit in visits}
    assert scans_of_patients(held_out, cases, pool, group, {}, {}) == names["017"]


def test_a_held_out_site_is_not_taken_for_a_patient():
    held_out = [f"B2_P{n}" for n in range(4)]
    cases = assign_patients(scans_named(*(f"A1_P{n}" for n in range(4)), *held_out), None)
    pool = scans_named("B2_P3_later", "B2_P4", "B2_P5")
    assert scans_of_patients(held_out, cases, pool, None, {}, {}) == {"B2_P3_later"}


@pytest.mark.parametrize(("trained_id", "found"), [("B", {"series_1"}), ("A", set())])
def test_dicom_patient_id_counts_beside_data_group(trained_id, found):
    cases, pool = scans_named("a_ED", "b_ED"), scans_named("series_1", "other_1")
    dicom_ids = {"a_ED": "A", "b_ED": trained_id, "series_1": "A", "other_1": "C"}
    assert scans_of_patients({"a_ED"}, cases, pool, "{patient}_*", {}, dicom_ids) == found
