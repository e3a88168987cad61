"""A run of the user's own network: trust, resuming, fine-tuning, and what describes it."""

import json
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from segtrain import Predictor, SegtrainError, load_config, predict, validate
from segtrain.cli.main import run as command
from segtrain.errors import Interrupted
from segtrain.model.modelfile import read_model_file, write_model
from segtrain.runs.folder import Run
from segtrain.workflows.check import check
from segtrain.workflows.export import export
from segtrain.workflows.info import info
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
from tests.workflows import sites

CODE = (Path(__file__).parents[1] / "own_networks.py").read_text()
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
    factory = file.plan.network.own_factory.replace(reference=f"{code}:Small")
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
        alone = shutil.copy(trained.model, tmp_path)
        with pytest.raises(SegtrainError, match="now builds another network"):
            mask(alone, Events())
        code.unlink()
        with pytest.raises(SegtrainError, match=r"Put net\.py beside the model file"):
            mask(alone, Events())
    finally:
        code.write_text(CODE)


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
