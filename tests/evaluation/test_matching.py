"""Other data's classes are matched to a model's, and its scans are read as `predict` does."""

from pathlib import Path

import numpy as np
import pytest

import segtrain
from segtrain.errors import InputError
from segtrain.outputs import write_text
from tests.commands import sites
from tests.commands.test_predict import mask_of
from tests.inference.builders import blobs, saved, thresholding

HU = blobs((9, 8, 6))
MASK = mask_of(HU)  # 3 for the model's first class, and 7 for its second


@pytest.fixture(autouse=True)
def _with_no_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "segtrain.evaluation.results.write_report", lambda path, _: write_text(path, "<p>\n")
    )


def scored(classes, values, names=("organ", "lesion"), ignore=None, image=HU):
    """Each class's Dice, and the events, on a case whose mask has these two values."""
    labelling = thresholding().plan.labelling
    targets = tuple(c.replace(name=name) for c, name in zip(labelling.classes, names, strict=True))
    model = thresholding(labelling=labelling.replace(classes=targets, ignore=ignore))
    mask = np.select([MASK == 3, MASK == 7], values).astype(np.uint8)
    sites.write_case(Path("data"), "a", image, mask)
    config = segtrain.load_config({"data": {"root": "data", "classes": classes}})
    heard = sites.Heard()
    result = segtrain.validate(saved(model, Path("model.safetensors")), config, on_event=heard)
    return {name: own["dice"] for name, own in result.metrics["cases"][0]["classes"].items()}, heard


@pytest.mark.parametrize(
    ("left", "right"),
    [("left kidney", "right kidney"), ("Kidney_L", "Kidney_R"), ("LtKidney", "RtKidney")],
)
def test_the_same_words_are_the_same_class_whatever_its_value(left, right):
    dice, _ = scored({right: 3, left: 7}, (7, 3), names=("kidney_left", "kidney_right"))
    assert dice == {"kidney_left": 1, "kidney_right": 1}


@pytest.mark.parametrize("classes", [{"spleen": 3, "Lesion": 7}, {"spleen": 1, "aorta": 2}])
def test_a_value_under_another_name_is_refused_with_the_setting_that_fixes_it(classes):
    with pytest.raises(InputError, match=r"`data.classes: \{organ: \[3\], lesion: \[7\]\}`"):
        scored(classes, (3, 7))


def test_values_decide_where_one_side_has_no_names():
    assert scored({"spleen": 3, "cyst": 7}, (3, 7), ("class_3", "class_7"))[0]["class_7"] == 1
    assert scored([3, 7], (3, 7))[0] == {"organ": 1, "lesion": 1}


def test_a_class_that_the_data_does_not_have_is_not_scored_and_is_named():
    dice, heard = scored({"organ": 1}, (1, 0))
    assert dice == {"organ": 1}
    assert heard.warnings("lesion in its reference mask, so it is never tested")


def test_a_class_that_the_model_never_finds_is_named():
    dice, heard = scored({"organ": 3, "lesion": 7}, (3, 7), image=np.minimum(HU, 149))
    assert dice["lesion"] == 0 < dice["organ"]
    assert heard.warnings("The model never finds lesion.")


def test_the_models_ignore_value_is_dropped_if_the_data_uses_it_for_a_class():
    assert scored({"organ": 255, "lesion": 1}, (255, 1), ignore=255)[0] == {"organ": 1, "lesion": 1}
    assert scored(None, (3, 255), ignore=255)[0] == {"organ": 1, "lesion": None}


@pytest.mark.parametrize("ignore", [None, 255])
def test_masks_that_hold_only_other_values_are_refused(ignore):
    with pytest.raises(InputError, match="not empty, but none holds organ, lesion"):
        scored(None, (255, 255), ignore=ignore)


def test_a_ct_that_predict_refuses_is_refused():
    model, raised = thresholding(), np.where(HU < -50, 24, HU + 1024).astype(np.int16)
    in_air = model.plan.training_range.replace(intensity=((-1000, -990, 100, 300),))
    path = saved(thresholding(training_range=in_air), Path("model.safetensors"))
    sites.write_case(Path("data"), "a", raised, MASK.astype(np.uint8))
    with pytest.raises(InputError, match="not in Hounsfield units"):
        segtrain.predict("data/images", path)
    with pytest.raises(InputError, match=r"a: .*not in Hounsfield units"):
        segtrain.validate(path, "data", "scores")
    assert not Path("scores").exists()
