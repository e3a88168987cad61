from pathlib import Path

import numpy as np
import pytest

import segtrain
from segtrain.errors import InputError
from tests.commands import sites
from tests.commands.test_predict import mask_of
from tests.inference.builders import blobs, saved, thresholding

HU = blobs((9, 8, 6))


@pytest.fixture
def model(tmp_path, monkeypatch):
    """Its second channel, t2, decides the mask."""
    monkeypatch.chdir(tmp_path)
    for name, array in {"t1": -HU, "t2": HU, "mask": mask_of(HU).astype(np.uint8)}.items():
        sites.save(Path(f"data/a/{name}.nii"), array)
    return saved(thresholding(channels=("t1", "t2")), Path("model.safetensors"))


def validated(model, **files):
    images = {name: f"{{id}}/{file}.nii" for name, file in files.items()}
    data = {"root": "data", "images": images, "labels": "{id}/mask.nii"}
    result = segtrain.validate(
        model, segtrain.load_config({"data": data}), on_event=(heard := sites.Heard())
    )
    return result.mean_dice, heard.warnings("by position")


def test_channels_are_matched_by_name(model):
    assert validated(model, T2="t2", t1="t1") == (1, [])


def test_another_spelling_is_matched_by_name(model):
    assert validated(model, t2="t2", T1w="t1") == (1, [])
    assert validated(model, t2w="t2", t1w="t1") == (1, [])


@pytest.mark.parametrize("files", [{"flair": "t1", "t2": "t2"}, {"t2": "t2", "flair": "t1"}])
def test_another_name_is_refused_at_any_position(model, files):
    with pytest.raises(InputError, match="none is known to be its t1"):
        validated(model, **files)


def test_arrays_are_matched_by_name(model):
    predictor = segtrain.Predictor(model)
    assert np.array_equal(predictor.predict({"T2": HU, "t1": -HU}, sites.AFFINE), mask_of(HU))
    for image in ({"t2": HU, "flair": HU}, {"t1": HU, "t2": HU[1:]}, {}):
        with pytest.raises(InputError, match="Give t1, t2, of one 3D shape"):
            predictor.predict(image, sites.AFFINE)


def test_two_channels_of_other_names_could_be_swapped_and_are_refused(model):
    with pytest.raises(InputError, match="none is known to be its t1"):
        validated(model, dwi="t2", flair="t1")
