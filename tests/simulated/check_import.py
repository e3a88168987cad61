"""An imported model on the simulated device."""

import gc

import pytest

from segtrain.events import ignore_event
from segtrain.inference import windows
from segtrain.inference.predictor import load_models
from tests.inference.builders import segmenter, volume
from tests.nnunet.reference import Tiny
from tests.nnunet.test_import import assert_alike, imported, scan
from tests.simulated.check_prediction import DEVICE
from tests.simulated_device import card


@pytest.mark.parametrize("spacing", [(0.9, 0.9, 1.7), (1.2, 4, 2)])
def test_its_masks_are_nnunets_in_memory_that_does_not_grow(tmp_path, monkeypatch, spacing):
    monkeypatch.setattr(windows, "MAX_WINDOWS", 4)
    monkeypatch.setattr(windows, "MAX_THICKNESS", 4)
    tiny, peaks = Tiny(patch=(16, 16, 16), residual=True), []
    predictor = segmenter(*load_models(imported(tiny, tmp_path), ignore_event), device=DEVICE)
    for length in (50, 90):
        image = scan((15, 9, length))
        gc.collect()
        DEVICE.reset_peak()
        before = card.used_bytes
        labels = predictor.segment(volume(image, spacing))
        peaks.append(card.peak_bytes - before)
    assert_alike(labels.codes, tiny.predict(image, spacing))
    assert peaks[1] < 1.05 * peaks[0]
