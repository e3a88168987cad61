import pytest

from segtrain.commands import demo
from segtrain.commands.main import run
from segtrain.data.phantoms import phantom
from tests.commands.sites import dice, load


def test_the_demo_finds_the_organ_in_a_new_scan(tmp_path, monkeypatch, capsys):
    small = "steps: 40\n  patch: 24\n  batch_size: 2\nmodel:\n  features: [8, 8]"
    monkeypatch.setattr(demo, "CONFIG", demo.CONFIG.replace("time: 1m", small))
    monkeypatch.setattr(demo, "CASES", 3)
    monkeypatch.chdir(tmp_path)
    assert run(["demo"]) == 0
    assert "Mean Dice" in capsys.readouterr().out
    mask = load(tmp_path / "segtrain-demo/predictions/new_scan.nii.gz")
    assert dice(mask > 0, phantom(3)[1].array > 0) > 0.7

    edited = tmp_path / "segtrain-demo/phantoms/dataset.json"
    edited.write_text(text := edited.read_text() + "\n")
    assert run(["demo"]) == 0
    assert edited.read_text() == text
    assert "is kept" not in capsys.readouterr().err


@pytest.mark.parametrize("name", ["config.yaml", "phantoms"])
def test_the_demo_overwrites_none_of_the_users_files(tmp_path, name):
    (tmp_path / name).write_text("mine")
    assert run(["demo", str(tmp_path)]) == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
