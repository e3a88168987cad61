"""An outlier scan is reported, and the plan is made from the other scans."""

import numpy as np
import pytest

from segtrain.data.case_stats import intensities
from segtrain.geometry import Grid, Volume
from segtrain.inference.training_range import differences
from tests.commands import sites
from tests.commands.sites import AFFINE, blocks, measured, said, save, shaded
from tests.plans import planned

THICK = np.diag([0.7, 0.7, 5, 1])


def ct(seed):
    image = shaded(blocks(seed), seed, levels=(-100, 60, 200))
    image[:, 0] = -1000
    return image


def padded(image, value):
    image = image.copy()
    image[0] = value
    return image


def write(root, seed, image, affine=THICK, mask=None):
    save(root / f"images/c{seed}.nii", image, affine)
    save(root / f"masks/c{seed}.nii", blocks(seed) if mask is None else mask, affine)


def plan_of(root, *overrides):
    return planned({"root": root, "fold": "all"}, "model.features=4,4", *overrides)


@pytest.fixture
def root(tmp_path):
    for seed in range(5):
        write(tmp_path / "site", seed, ct(seed))
    return tmp_path / "site"


@pytest.mark.parametrize(
    ("image", "affine", "how"),
    [
        ((ct(5) + 1000) * 100, THICK, "hardly a negative value"),
        (ct(5) + 1024, THICK, "hardly a negative value"),
        ((ct(5) - ct(5).mean()) / ct(5).std(), THICK, "hardly a negative value"),
        (ct(5) * 100, THICK, "range of values"),
        (ct(5) * 0, THICK, "the same value in every voxel"),
        (ct(5) * (ct(5) == ct(5).max()), THICK, "is blank, or nearly so"),
        (ct(5), np.diag([700, 700, 5000, 1]), "700 x 700 x 5000 mm, and the median 0.7 x 0.7 x 5"),
        (ct(5), np.diag([0.07, 0.07, 0.5, 1]), "The spacing is"),
        (ct(5), np.eye(4), "The spacing is 1 x 1 x 1 mm"),
    ],
    ids=[
        "MR",
        "offset",
        "z-scored",
        "scaled",
        "blank",
        "speck",
        "microns",
        "centimetres",
        "no spacing",
    ],
)
def test_an_outlier_is_reported_and_does_not_change_the_plan(root, image, affine, how):
    before = plan_of(root)[1]
    write(root, 5, image, affine)
    stats, plan = plan_of(root)
    assert {finding.case for finding in stats.findings} == {"c5"}
    assert how in str(stats.findings[-1])
    is_no_ct = "negative" in how or "range of values" in how
    assert stats.findings[-1].severity == ("error" if is_no_ct else "warning")
    assert "c5" in plan.split.train
    for part in ("preprocessing", "training_range", "patch", "network"):
        assert getattr(plan, part) == getattr(before, part)


@pytest.mark.parametrize("offset", [1024 - 30, -1024], ids=["noise below 0", "intercept twice"])
def test_a_ct_that_prediction_would_refuse_is_not_trained_on(root, offset):
    image = ct(5) + 100
    image[:, :2], image[:, -1] = -1000, 1400  # air and bone
    write(root, 5, image + offset)
    [error] = said(measured(root), "error")
    assert error.startswith("c5: ")
    assert not said(measured(root, "data.modality=mr"), "error")


def test_a_blank_case_does_not_silence_the_warnings_of_prediction(root):
    write(root, 5, ct(5) * 0)
    plan = plan_of(root)[1]
    for image, count in ((ct(9), 0), (ct(9) * 0, 1), ((ct(9) + 1000) / 1200, 1)):
        volume = Volume(image[None], Grid(image.shape, THICK))
        assert len(list(differences(volume, (), plan))) == count


def test_a_declared_ct_without_air_keeps_its_window(root):
    for seed in range(5):
        write(root, seed, ct(seed) + 1024)
    before = plan_of(root, "data.modality=ct")[1]
    write(root, 5, (ct(5) + 1024) * 100)
    stats, plan = plan_of(root, "data.modality=ct")
    assert said(stats, "error")[0].startswith("c5: ")
    assert plan.preprocessing == before.preprocessing


def test_ordinary_variation_is_neither_reported_nor_left_out(root):
    write(root, 5, ct(5).clip(-120), THICK)
    write(root, 6, padded(ct(6), -3024), np.diag([0.5, 0.5, 0.5, 1]))
    write(root, 7, padded(ct(7), -32768), THICK)
    stats, plan = plan_of(root)
    assert not stats.findings
    assert plan.training_range.spacing_mm[0] == (0.5, 0.5, 0.5)
    assert plan.training_range.intensity[0][:2] == (-3024, -120)


def test_mr_may_have_any_scale_but_a_ct_among_it_is_named(root):
    for seed in range(5):
        write(root, seed, shaded(blocks(seed), seed) * 10.0**seed)
    write(root, 5, ct(5))
    [warning] = said(measured(root), "warning")
    assert warning.startswith("c5: The image reaches down to the Hounsfield value of air")


@pytest.mark.parametrize("value", [-4000, -8192, -32768])
def test_a_ct_is_recognised_with_any_padding(root, value):
    before = plan_of(root)[1].preprocessing.channels[0]
    for seed in range(5):
        write(root, seed, padded(ct(seed), value))
    plan = plan_of(root)[1]
    assert plan.preprocessing.channels == (before,)
    assert before.modality == "ct"

    volume = Volume(padded(ct(9), value)[None], Grid(sites.SHAPE, THICK))
    with_padding = plan.training_range.replace(intensity=((value, value, 200, 220),))
    for each in (plan, plan.replace(training_range=with_padding)):
        assert not list(differences(volume, (), each))


@pytest.mark.parametrize("width", [4096, 30_000, 1e6])
def test_a_signed_mr_has_no_air(width):
    assert not intensities(np.random.default_rng(0).uniform(-width, width, (30, 30, 30))).has_air


def relabelled(root, *values_by_case):
    for seed, values in enumerate(values_by_case):
        write(
            root, seed, ct(seed), AFFINE, np.take(np.uint8([0, *values]), blocks(seed, len(values)))
        )
    return root


@pytest.mark.parametrize(
    ("values", "classes", "named", "how"),
    [
        ([[1], [1], [1], [255], [255]], "auto", ["c3", "c4"], "{NAME: [1, 255]}"),
        ([[1, 3], [1, 3], [1, 3], [1, 4], [1, 4]], "auto", ["c3", "c4"], "{NAME: [3, 4]}"),
        ([[1], [1], [1], [1], [1, 7]], "auto", ["c4"], "7, which no other mask has"),
        ([[1], [1], [1], [1], [255]], "{a: 1}", ["c4"], "holds only 255"),
        ([[1], [1], [1], [255], [255]], "{a: [1, 255]}", [], ""),
        ([[1, 2], [1, 2], [1], [2], []], "auto", [], ""),
        ([[1, 2], [1, 2], [1, 2], [1, 2], [2, 3]], "{a: 1}", [], ""),
    ],
)
def test_outlier_label_values(root, values, classes, named, how):
    stats = measured(relabelled(root, *values), "data.fold=all", f"data.classes={classes}")
    warnings = [finding for finding in stats.findings if finding.severity != "note"]
    assert [finding.case for finding in warnings] == named
    assert all(how in str(finding) for finding in warnings)


@pytest.mark.parametrize(
    ("setting", "decided"),
    [
        ("data.classes=auto", "data.classes={a: [1, 255]}"),
        ("data.classes={a: 1}", "data.missing_labels=absent"),
    ],
)
def test_masks_of_255_among_masks_of_1_are_asked_about(root, setting, decided):
    relabelled(root, [1], [1], [1], [1], [255])
    assert said(measured(root, setting), "error")[0].startswith("c4: ")
    assert not said(measured(root, setting, decided), "error")


@pytest.mark.parametrize(
    ("classes", "meant"),
    [('{a: "1"}', "[1]"), ('{a: 1, b: "2"}', "[2]"), ('{a: "1, 2"}', "[1, 2]")],
)
def test_a_value_in_quotes_is_refused_with_the_cause(root, classes, meant):
    assert (
        f"write {meant}, without quotes"
        in said(measured(root, f"data.classes={classes}"), "error")[0]
    )


def test_a_file_whose_name_is_a_number_needs_the_quotes(root):
    for seed in range(5):
        save(root / f"organs/c{seed}/1.nii", blocks(seed, 1), THICK)
    patterns = "data.images=images/{id}.nii", "data.labels=organs/{id}/{class}.nii"
    assert not measured(root, *patterns, 'data.classes={a: "1"}').findings
    assert (
        'write "1" in quotes' in said(measured(root, *patterns, "data.classes={a: 1}"), "error")[0]
    )
