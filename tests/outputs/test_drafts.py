"""An unedited segtrain prediction (a draft) is never used as ground truth."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import segtrain
from segtrain.commands.convert import convert
from segtrain.data.discovery.finder import find_cases
from segtrain.errors import InputError
from segtrain.events import ignore_event
from segtrain.io.origins import is_draft
from tests.commands import sites
from tests.commands.test_predict import OVERLAPPING, mask_of
from tests.inference.builders import blobs, saved, thresholding
from tests.io.builders import save_series

HU = blobs((9, 8, 6))


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def predicted(scans, output, format="nifti", **options):
    model = saved(thresholding(**options), Path("model.safetensors"))
    return segtrain.predict(scans, model, output, format=format, on_event=ignore_event)


def found(**data):
    return find_cases(segtrain.load_config({"data": {"root": "data", **data}}).data)


def test_only_the_corrected_drafts_are_cases():
    for name in "abc":
        sites.save(Path(f"data/images/{name}.nii.gz"), HU)
    predicted("data/images", "data/masks")
    with pytest.raises(InputError, match=r"uncorrected predictions: a, b, c"):
        found()
    sites.save(Path("data/masks/b.nii.gz"), mask_of(-HU).astype(np.uint8))
    dataset = found()
    assert [case.id for case in dataset.cases] == ["b"]
    assert "uncorrected predictions: a, c" in str(dataset.findings[0])


@pytest.mark.parametrize("format", ["nifti", "nrrd", "seg", "rtstruct"])
def test_conversion_keeps_a_draft_a_draft_and_a_correction_a_correction(format):
    series = save_series(Path("ct"), HU)
    [mask] = predicted(series, "out", format)[0].masks
    for name in ("a.nii", "b.seg.dcm", "c.mha", "folder/d.rtstruct.dcm"):
        assert is_draft(mask)
        [mask] = convert(mask, Path(name), series)
    assert is_draft(mask.parent)
    corrected = bytearray(Path("a.nii").read_bytes())
    corrected[-1] ^= 1
    Path("a.nii").write_bytes(corrected)
    assert not is_draft(Path("a.nii"))
    assert not is_draft(convert(Path("a.nii"), Path("e.nrrd"))[0])


def test_a_draft_of_one_class_is_never_taken_as_annotated_or_as_absent():
    for name in "ab":
        sites.save(Path(f"data/images/{name}.nii.gz"), HU)
    predicted("data/images", "data/masks", **OVERLAPPING)
    for name in ("a/organ", "a/lesion", "b/organ"):
        sites.save(Path(f"data/masks/{name}.nii.gz"), (HU > 0).astype(np.uint8))
    layout = {"images": "images/{id}.nii.gz", "labels": "masks/{id}/{class}.nii.gz"}
    assert [case.id for case in found(**layout, missing_labels="absent").cases] == ["a"]
    cases = found(**layout, missing_labels="unknown").cases
    assert [sorted(case.labels) for case in cases] == [["lesion", "organ"], ["organ"]]


def test_a_held_out_mask_that_was_swapped_for_its_prediction_is_not_scored(project):
    shutil.copy("runs/site/validation/masks/c3.nii.gz", "site/masks")
    result = segtrain.validate(on_event=(heard := sites.Heard()))
    assert [case["case"] for case in result.metrics["cases"]] == ["c4"]
    assert heard.warnings("uncorrected predictions: c3")
