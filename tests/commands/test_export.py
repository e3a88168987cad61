import json

import numpy as np
import pytest
import torch

from segtrain.commands.main import run
from segtrain.outputs import write_text
from tests.inference.builders import saved, thresholding, untrained

onnxruntime = pytest.importorskip("onnxruntime")


@pytest.mark.parametrize(("slices", "folds"), [(None, 1), (3, 2)], ids=["3D", "2.5D folds"])
def test_onnx_scores_equal_torchs_and_carry_the_recipe(tmp_path, slices, folds):
    options = {"patch": (8, 12, 16), "spacing_mm": (3, 2, 1), "channels": ("a", "b")}
    models = [untrained(seed, slices=slices, **options) for seed in range(folds)]
    for number, model in enumerate(models):
        saved(model, tmp_path / f"run/fold_{number}/model.safetensors")
    path = tmp_path / "model.onnx"
    assert run(["export", str(tmp_path / "run"), "-o", str(path)]) == 0

    session = onnxruntime.InferenceSession(path)
    image = 3 * torch.randn(3, 2, slices or 8, 12, 16, generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        expected = sum(model.network(image) for model in models).numpy() / folds
    (logits,) = session.run(["logits"], {"image": image.numpy()})
    np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=0, strict=True)

    metadata = session.get_modelmeta().custom_metadata_map
    preprocessing = json.loads(metadata["segtrain.preprocessing"])
    assert preprocessing["spacing_mm"] == [1, 2, 3]
    assert preprocessing["channels"][1]["scaling"]["deviation"] == 100
    assert json.loads(metadata["segtrain.classes"]) == {"organ": 3, "lesion": 7}
    assert b"unet.py" not in path.read_bytes()


def test_only_an_export_of_the_same_run_is_replaced(tmp_path, monkeypatch, capsys):
    def export_onnx(models, path):
        write_text(path, f"\x08\x0a{models[0].plan.patch}")
        return 0

    monkeypatch.setattr("segtrain.commands.export.export_onnx", export_onnx)
    monkeypatch.chdir(tmp_path)
    for name, size in (("a", 4), ("b", 6), ("a", 8)):
        saved(untrained(patch=(size,) * 3), tmp_path / name / "model.safetensors")
        assert run(["export", name, "-o", "out/m.onnx"]) == 0
    endings = {path.name: path.read_text()[-9:] for path in (tmp_path / "out").iterdir()}
    assert endings == {"m.onnx": "(8, 8, 8)", "m_2.onnx": "(6, 6, 6)"}
    printed = capsys.readouterr()
    assert printed.err.count("is kept") == printed.out.count("Wrote out/m_2.onnx") == 1


def test_a_conversion_that_changes_the_scores_is_not_written(tmp_path, monkeypatch, capsys):
    convert, wrong = torch.onnx.export, thresholding(((0, 0), (1, -0.501), (2, -2))).network
    monkeypatch.setattr(torch.onnx, "export", lambda _, *args, **kw: convert(wrong, *args, **kw))
    model = saved(thresholding(), tmp_path / "model.safetensors")
    assert run(["export", str(model), "-o", str(tmp_path / "out/model.onnx")]) == 1
    assert "differ from torch's by 0.001" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("output", "message"), [("model.pt", "End it in .onnx"), ("model.onnx", "different patches")]
)
def test_what_cannot_be_exported_is_refused(tmp_path, capsys, output, message):
    saved(untrained(), tmp_path / "fold_0/model.safetensors")
    saved(untrained(patch=(4, 4, 4)), tmp_path / "fold_1/model.safetensors")
    assert run(["export", str(tmp_path), "-o", str(tmp_path / output)]) == 2
    assert message in capsys.readouterr().err
