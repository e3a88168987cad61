"""Runs with a custom network: trust, resuming, fine-tuning and `info`."""

import json
import shutil
import signal
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from segtrain import Predictor, SegtrainError, load_config, predict, train, validate
from segtrain.commands.check import check
from segtrain.commands.export import export
from segtrain.commands.info import info
from segtrain.commands.main import run as command
from segtrain.custom.loading import _import_file
from segtrain.errors import Interrupted
from segtrain.inference.predictor import load_models
from segtrain.model.model_file import read_model_file, write_model
from segtrain.runs.folder import Run
from tests.commands import sites
from tests.runs.test_resuming import needs_posix, signal_at, train_until_killed
from tests.training.builders import (
    Events,
    config_of,
    exit_status,
    saved_weights,
    start_process,
    train_only,
    write_tiny_job,
)

CODE = (Path(__file__).parent / "networks.py").read_text()
# Whoever imports the file leaves this beside it.
WITNESS = "\nopen(__file__ + '.imported', 'w').close()\n"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    job = write_tiny_job(tmp_path_factory.mktemp("job"))
    (job.parent / "net.py").write_text(CODE)
    model = "{network: net.py:Small, options: {dropout: 0.2}}"
    text = job.read_text().replace("{features: [4, 8]}", model)
    job.write_text(text.replace("{device: cpu}", "{device: cpu, checkpoint_activations: true}"))
    return job


@pytest.fixture(scope="module")
def trained(job):
    return train_only(config_of(job, job.parent / "runs"))


@pytest.fixture
def scan(job):
    return min((job.parent / "data").rglob("*.nii.gz"))


@needs_posix
def test_with_dropout_and_a_frozen_layer_a_killed_run_ends_on_the_same_bits(job, trained, tmp_path):
    process = start_process(train_until_killed, job, tmp_path, "update", 4)
    assert exit_status(process) == -signal.SIGKILL
    assert saved_weights(train_only(config_of(job, tmp_path))).equal(saved_weights(trained))


def test_no_code_runs_without_trust(job, trained, scan, tmp_path):
    code, model = tmp_path / "evil.py", tmp_path / "model.safetensors"
    code.write_text(CODE + WITNESS)
    file = read_model_file(trained.model)
    factory = file.plan.network.custom_factory.replace(reference=f"{code}:Small")
    plan = file.plan.replace(network=file.plan.network.with_factory(factory))
    write_model(model, replace(file, plan=plan))
    plain = load_config(
        {"data": job.parent / "data", "output": tmp_path}, [f"train.init_from={model}"]
    )
    for use in (
        lambda: predict(scan, model, tmp_path / "out"),
        lambda: Predictor(model),
        lambda: validate(model, job.parent / "data", tmp_path / "out"),
        lambda: export(model, tmp_path / "model.onnx", Events()),
        lambda: train_only(plain),
    ):
        with pytest.raises(SegtrainError, match=r"importing .*evil\.py:Small.* --trust-code"):
            use()
    assert info(model, Events())["network"]["imports"] == f"{code}:Small"
    assert not list(tmp_path.glob("*.imported"))
    Predictor(model, trust_code=True, on_event=(events := Events()))
    assert list(tmp_path.glob("*.imported"))
    assert "evil.py has changed since" in events.warnings


def test_a_stored_plan_cannot_make_training_import_other_code(job, trained, tmp_path):
    run = Run(shutil.copytree(trained.folder, tmp_path / "tiny"))
    (run.folder / "net.py").write_text(CODE + WITNESS + "# moved")
    run.plan.write_text(run.plan.read_text().replace(str(job.parent), str(run.folder)))
    train_only(config_of(job, tmp_path, "train.steps=9"))
    run.plan.write_text(run.plan.read_text().replace("net.py:", "other.py:"))
    with pytest.raises(SegtrainError, match=r"importing .*other\.py:Small"):
        train_only(config_of(job, tmp_path, "train.steps=10"))
    assert not list(run.folder.glob("*.imported"))


def test_a_run_outlives_edits_to_its_network_s_file(job, trained, scan, tmp_path):
    def mask(run, events):
        predictor = Predictor(run, trust_code=True, on_event=events)
        return predictor.predict(*predictor.read(scan))

    expected, code = mask(trained.folder, Events()), job.parent / "net.py"
    try:
        code.write_text(CODE.replace("width=4", "width=6"))
        assert (mask(trained.folder, events := Events()) == expected).all()
        assert "the file as it was in training" in events.notes
        alone, beside = (Path(shutil.copy(path, tmp_path)) for path in (trained.model, code))
        with pytest.raises(SegtrainError, match="now builds a different network"):
            mask(alone, Events())
        beside.unlink()
        with pytest.raises(SegtrainError, match=r"Put net\.py beside the model file"):
            mask(alone, Events())
    finally:
        code.write_text(CODE)


@pytest.fixture
def custom_config(job, tmp_path):
    """Makes configs for net.py in a folder of its own, which imports a file beside it."""
    home = tmp_path / "code"
    home.mkdir()
    (home / f"{tmp_path.name}.py").write_text("GAIN = 1\n")
    code = CODE.replace("self.first(image)", "self.first(image) * GAIN")
    (home / "net.py").write_text(f"from {tmp_path.name} import GAIN\n{code}")
    return partial(config_of, job, tmp_path, f"model.network={home}/net.py:Small")


def rewrite(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("edit", [("width=4", "width=6"), (".requires_grad_(False)", "")])
def test_resuming_with_other_weights_is_refused_and_loses_nothing(custom_config, tmp_path, edit):
    run = train_only(custom_config("train.steps=1"))
    before = sites.contents(run.folder)
    rewrite(tmp_path / "code/net.py", *edit)
    with pytest.raises(SegtrainError, match="other weights to train"):
        train_only(custom_config("train.steps=2"))
    assert sites.contents(run.folder) == before


def test_a_network_that_gains_dropout_is_resumed_as_a_random_one(custom_config, tmp_path):
    rewrite(code := tmp_path / "code/net.py", "Dropout(dropout)", "Dropout(0)")
    assert not train_only(custom_config("train.steps=1")).read_plan().is_random
    rewrite(code, "Dropout(0)", "Dropout(0.5)")
    assert train_only(custom_config("train.steps=2")).read_plan().is_random


def test_a_run_holds_what_its_network_imports_and_resumes_without_its_source(
    custom_config, job, tmp_path, monkeypatch
):
    home, name = tmp_path / "code", tmp_path.name
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (home / f"{name}_parts").mkdir()
    (home / f"{name}_parts/__init__.py").write_text("from .gains import GAIN\n")
    (home / f"{name}_parts/gains.py").write_text("GAIN = 1\n")
    (home / f"{name}.py").write_text(f"from {name}_parts import GAIN\n")
    (home / "unused.py").touch()

    def as_a_new_process():
        sys.path[:] = [folder for folder in sys.path if name not in folder]
        for module in [module for module in sys.modules if module.startswith(name)]:
            del sys.modules[module]
        _import_file.cache_clear()

    moved = train_only(custom_config("train.steps=1")).folder.rename(tmp_path / "moved")
    shutil.rmtree(home)
    assert len(list(moved.rglob("*.py"))) == 4
    as_a_new_process()
    Predictor(moved, trust_code=True, on_event=(events := Events()))
    assert not events.warnings
    assert info(moved, Events())["network"]["imports"] == f"{moved}/net.py:Small"

    def tuned(steps, **options):
        settings = {"data": job.parent / "data", "output": tmp_path, "engine": {"device": "cpu"}}
        overrides = [f"train.init_from={moved}", f"train.steps={steps}"]
        return train_only(load_config(settings, overrides), **options)

    tuned(1, trust_code=True)
    shutil.rmtree(moved)
    as_a_new_process()
    with pytest.raises(SegtrainError, match="--trust-code"):
        tuned(2)
    run = tuned(2, trust_code=True)

    rewrite(run.folder / f"code/{name}_parts/gains.py", "1", "-1.5")
    as_a_new_process()
    with pytest.raises(SegtrainError, match="now computes different scores"):
        Predictor(run.folder, trust_code=True)


def test_2_5d_folds_predict_together_and_export_on_the_command_line(job, scan, tmp_path, capsys):
    onnxruntime = pytest.importorskip("onnxruntime")
    thin = "model.type=unet2.5d", "train.patch=16,16", "train.steps=1", "data.folds=2"
    folder = str(train(config_of(job, tmp_path, *thin), cv=True, on_event=Events()).run)
    for use in (
        ["predict", str(scan), "--run", folder, "-o", str(tmp_path / "masks")],
        ["audit", folder],
        ["export", folder, "-o", str(tmp_path / "model.onnx")],
    ):
        assert command(use) == 2
        assert "--trust-code" in capsys.readouterr().err
        assert command([*use, "--trust-code"]) == 0
    image = torch.randn(3, 1, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    expected = sum(model.network(image) for model in load_models(folder, Events(), True)) / 2
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    found = torch.from_numpy(session.run(None, {"image": image.numpy()})[0])
    assert torch.allclose(found, expected, atol=1e-4)
    assert str(job.parent).encode() not in (tmp_path / "model.onnx").read_bytes()


def test_fine_tuning_reuses_a_head_that_mixes_its_outputs(job, tmp_path):
    settings = {"output": tmp_path, "engine": {"device": "cpu"}, "data": job.parent / "data"}
    options = {"channels": [4, 8], "strides": [2], "num_res_units": 2}
    settings["model"] = {"network": "monai.networks.nets:UNet", "options": options}
    first = train_only(load_config(settings, ["name=first", "train.steps=1", "train.patch=16"]))
    tuning = [f"train.init_from={first.folder}", "train.steps=1", "train.lr=1e-12"]
    source = read_model_file(first.model)
    last = source.plan.labelling.classes[-1]
    classes = f"data.classes={{'{last.name}': {last.value}}}", "loss.activation=softmax"
    tuned = read_model_file(train_only(load_config(settings, [*tuning, *classes])).model)
    ours, theirs = (own.weights["net.model.2.1.conv.unit0.conv.weight"] for own in (tuned, source))
    assert torch.allclose(ours, theirs[[0, -1]][:, [0, -1]])


def test_fine_tuning_keeps_all_but_the_outputs_of_new_classes(job, trained, tmp_path):
    source = read_model_file(trained.model)
    last = source.plan.labelling.classes[-1]
    settings = {
        "data": {"root": job.parent / "data", "classes": {last.name: last.value, "new": 1}},
        "train": {"init_from": trained.folder, "steps": 1, "lr": 1e-12},
    }
    config = load_config(settings | {"output": tmp_path, "engine": {"device": "cpu"}})
    tuned = read_model_file(train_only(config, trust_code=True).model).weights
    assert torch.allclose(tuned["net.up.0.weight"], source.weights["net.up.0.weight"])
    ours, theirs = tuned["net.out.weight"], source.weights["net.out.weight"]
    assert torch.allclose(ours[:2], theirs[[0, -1]])
    assert not any(torch.allclose(ours[2], row) for row in theirs)


def test_a_bad_network_is_refused_before_preprocessing(job, tmp_path):
    reference = f"model.network={job.parent}/net.py:halving"
    config = config_of(job, tmp_path, reference, f"engine.cache={tmp_path}/cache")
    with pytest.raises(SegtrainError, match="halving gives an output of the shape"):
        train_only(config)
    assert [path.name for path in (tmp_path / "cache").iterdir()] == ["statistics"]
    assert "halving gives an output" in str(check(config, Events()).findings[-1])


def test_an_unfinished_run_predicts_and_validates_and_says_so(site_run, tmp_path):
    root = site_run.parents[1] / "site"
    config = sites.configured(root, f"output={tmp_path}", "train.steps=4", "data.folds=5")
    with pytest.raises(Interrupted):
        train_only(config, signal_at(2, signal.SIGINT))
    run, events = Run(tmp_path / "site"), Events()
    predictor = Predictor(run.folder, on_event=events)
    assert "not finished, so its last checkpoint is used: step 3, after 75%" in events.warnings
    with run.locked():  # as while it trains
        result = validate(run.folder, on_event=Events())
    assert not run.metrics.exists()
    assert "last checkpoint" in (result.folder / "report.html").read_text()
    [mask] = (result.folder / "masks").iterdir()
    assert (
        sites.load(mask) == predictor.predict(*predictor.read(root / "images" / mask.name))
    ).all()
    assert info(run.folder, Events())["finished"] is False


def test_info_describes_a_run_and_its_model_file_alone(site_run, tmp_path, capsys):
    run = Run(site_run)
    for path in (run.folder, shutil.copy(run.model, tmp_path)):
        assert command(["info", str(path), "--json"]) == 0
        found = json.loads(capsys.readouterr().out)
        assert (found["name"], found["classes"]) == ("site", {"organ": 1, "lesion": 2})
        assert (found["training"]["steps"], found["training"]["cases"]) == (70, 3)
        assert found["scores"]["mean_dice"] == run.read_metrics()["mean_dice"]
        assert found["versions"]["torch"] == torch.__version__
        assert found["versions"] == sites.read_json(run.status)["versions"]
        assert found["versions"].keys() == {"segtrain", "torch", "monai"}
    assert command(["info", str(site_run)]) == 0
    assert "3D U-Net of 8 to 8 features" in capsys.readouterr().out
