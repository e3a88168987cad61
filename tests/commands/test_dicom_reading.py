"""A model gets the values that it was trained on, in every command."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import segtrain
from segtrain.commands.check import check
from segtrain.data import dataset_stats
from segtrain.data.images import read_for_models
from segtrain.errors import InputError
from segtrain.inference.segmenter import Segmenter
from segtrain.plan import TRUE_READING, Preprocessing
from segtrain.runs.folder import Run
from tests.commands.sites import SHAPE, Heard, configured, measured, said
from tests.io.builders import images, pet_attributes, rtstruct, save, save_all, to_lps
from tests.runs.test_migration import FIRST_READING

PADDING, PEAK = 30000, 8000
WINDOW = "data.window={center: 0, width: 12}"
LAYOUT = ("data.images='{p}/pet'", "data.labels='{p}/RS'", "data.folds=2", "train.steps=1")


def write_patient(root, n, **attributes):
    """A PET with padding, and a contour through the centres of the lesion's edge voxels."""
    stored = np.full(SHAPE, 1000 + n, np.int16)
    stored[4:8, 4:8, 2], stored[0, 0] = PEAK, PADDING
    series = images(stored, PatientID=str(n), **pet_attributes(**attributes))
    for image in series:
        image.add_new("PixelPaddingValue", "SS", PADDING)
    contour = to_lps([(4, 4, 2), (7, 4, 2), (7, 7, 2), (4, 7, 2)])
    save(rtstruct({"lesion": [contour]}), root / f"p{n}" / "RS")
    return save_all(series, root / f"p{n}" / "pet")


@pytest.fixture
def root(tmp_path):
    for n in range(2):
        write_patient(tmp_path / "data", n)
    return tmp_path / "data"


def test_differing_units_and_corrections_are_reported(root):
    write_patient(root, 2, CorrectedImage=["DECY", "ATTN", "SCAT", "RADL"])
    write_patient(root, 3, Units="GML")
    assert [w.split(". ")[0] for w in said(measured(root, *LAYOUT), "warning")] == [
        "p3: The image's units are SUV, and those of other cases Bq/ml"
    ]
    [error] = said(measured(root, *LAYOUT, WINDOW), "error")
    assert "No data.window fits both" in error
    assert check(configured(root, *LAYOUT, WINDOW, "data.suv=true"), Heard()).findings == []
    write_patient(root, 3, CorrectedImage=["DECY", "SCAT"])
    [warning] = said(measured(root, *LAYOUT, WINDOW), "warning")
    assert "p3: The image's units are Bq/ml without attenuation correction" in warning


def test_check_reads_as_the_model_to_fine_tune_did(root):
    write_patient(root, 2, Units="GML")
    settings = [*LAYOUT, WINDOW]
    source = segtrain.train(configured(root, *settings, "data.suv=true"), on_event=Heard()).run
    [error] = check(configured(root, *settings), Heard()).findings
    assert "No data.window fits both" in str(error)
    assert check(configured(root, *settings, f"train.init_from={source}"), Heard()).findings == []


def test_models_that_read_other_values_do_not_predict_together(root):
    old = Preprocessing(channels=(), slice_axis="SI", spacing_mm=(1, 1, 1), reading=FIRST_READING)
    specs = [old, old.replace(reading=TRUE_READING, units=(("SUV",),))]
    with pytest.raises(InputError, match="Predict with each on its own"):
        read_for_models([root / "p0" / "pet"], specs)
    plain = save_all(images(np.ones(SHAPE, np.int16), **pet_attributes()), root / "plain")
    assert read_for_models([plain], specs[::-1])[0].warnings == (
        "The image's units are Bq/ml, and the model was trained on SUV.",
    )


@pytest.mark.parametrize("is_old", [True, False])
def test_every_command_reads_as_the_plan_says(root, monkeypatch, is_old):
    settings = [*LAYOUT, WINDOW] + ["data.suv=true"] * (not is_old)
    peaks, segment = [], Segmenter.segment

    def watched(self, image, *arguments, **options):
        peaks.append(image.array.max())
        return segment(self, image, *arguments, **options)

    monkeypatch.setattr(Segmenter, "segment", watched)
    with monkeypatch.context() as patch:
        if is_old:
            patch.setattr(dataset_stats, "TRUE_READING", FIRST_READING)
        run = Run(segtrain.train(configured(root, *settings), on_event=Heard()).run)
    if is_old:
        stored = json.loads(run.plan.read_text())
        del stored["preprocessing"]["reading"], stored["preprocessing"]["units"]
        run.plan.write_text(json.dumps(stored | {"format_version": 1}))

    heard, scan, commands = Heard(), root / "p0" / "pet", {"device": "cpu", "on_event": Heard()}
    segtrain.train(configured(root, *settings, "train.steps=2"), on_event=heard)
    assert heard.notes("Resuming at step 1")
    segtrain.validate(run.folder, configured(root, *LAYOUT), **commands)
    segtrain.predict(scan, run.folder, root.parent / "out", **commands)
    predictor = segtrain.Predictor(run.folder, **commands)
    predictor.predict(*predictor.read(scan))
    assert_allclose(peaks, [PADDING if is_old else PEAK / 1000] * 6, rtol=1e-6)

    cached = [np.fromfile(file, np.uint8) for file in (root.parent / "runs/.cache").glob("*.bin")]
    count = np.prod(SHAPE)
    assert {int(raw[2 * count : 3 * count].sum()) for raw in cached} == {16}
    corners = [raw[: 2 * count].view(np.float16).min() for raw in cached]
    assert_allclose(corners, 3**0.5 if is_old else 0, atol=1e-3)

    tuning = dataset_stats.new_file_reading(configured(root, *LAYOUT), run.read_plan())
    assert tuning == (FIRST_READING if is_old else TRUE_READING.replace(suv=True))
