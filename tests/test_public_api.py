"""Every public name has a complete docstring, and its example runs as written."""

import ast
import dataclasses
import doctest
import inspect
import re
import shutil
import subprocess
import sys
from itertools import pairwise
from operator import attrgetter

import pytest

import segtrain
from segtrain import events
from tests.commands import sites

CONFIG = """
name: demo
data: {root: scans, classes: {organ: 1, lesion: 2}, spacing: native}
model: {features: [8, 8], residual: false}
train: {steps: 70, patch: [16, 16, 8], batch_size: 2, augment: none, optimizer: adam, lr: 0.03}
engine: {device: cpu}
"""
PREDICTOR_MEMBERS = [f"Predictor.{name}" for name in vars(segtrain.Predictor) if name[0] != "_"]
NAMES = [*segtrain.__all__, *PREDICTOR_MEMBERS]


def member(name):
    return attrgetter(name)(segtrain)


def docstring(name):
    if name != "Event":
        return inspect.getdoc(member(name))
    # A union has no `__doc__` of its own. Editors show the string that follows its assignment.
    statements = pairwise(ast.parse(inspect.getsource(events)).body)
    return next(b.value.value for a, b in statements if ast.unparse(a).startswith("Event ="))


def section(name, title):
    found = re.search(rf"^{title}:\n((?:    .*\n?)+)", docstring(name), re.MULTILINE)
    assert found, f"the docstring of {name} has no {title} section"
    return found[1]


def entries(name, title):
    return set(re.findall(r"^    \*?(\w+):", section(name, title), re.MULTILINE))


@pytest.fixture(scope="module")
def trained_folder(tmp_path_factory):
    """What the examples may use: scans/, config.yaml, runs/demo and volume.nii.gz."""
    folder = tmp_path_factory.mktemp("examples")
    sites.write_site(folder / "scans", range(5))
    sites.save(folder / "volume.nii.gz", sites.shaded(sites.blocks(9)))
    (folder / "config.yaml").write_text(CONFIG)
    segtrain.train(segtrain.load_config(folder / "config.yaml", [f"output={folder / 'runs'}"]))
    return folder


@pytest.fixture
def example_folder(trained_folder, tmp_path, monkeypatch):
    """Work in a copy of that folder, so that no example depends on another."""
    folder = shutil.copytree(trained_folder, tmp_path / "examples")
    config = folder / "runs/demo/config.yaml"
    config.write_text(config.read_text().replace(trained_folder.as_posix(), folder.as_posix()))
    monkeypatch.chdir(folder)


def test_the_public_names():
    functions = ["load_config", "predict", "train", "validate"]
    results = ["Config", "DetailedPrediction", "Prediction", "Result"]
    names = [*functions, *results, "Note", "Progress", "WarningEvent", "Predictor", "SegtrainError"]
    assert segtrain.__all__ == sorted([*names, "Event"]) == dir(segtrain)
    assert [getattr(segtrain, name).__name__ for name in names] == names
    with pytest.raises(segtrain.SegtrainError, match="does not exist"):
        segtrain.train("no-such-config.yaml")


def test_the_config_and_the_events_need_no_torch():
    code = "import sys; from segtrain import Config, Event; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", NAMES)
def test_the_docstring_is_complete(name):
    public = member(name)
    assert ">>> " in section(name, "Example")
    if inspect.isfunction(public) or public is segtrain.Predictor:
        assert entries(name, "Args") == inspect.signature(public).parameters.keys() - {"self"}
        assert "SegtrainError" in section(name, "Raises")
    if inspect.isfunction(public):
        assert section(name, "Returns")
    if dataclasses.is_dataclass(public):
        assert entries(name, "Attributes") >= {field.name for field in dataclasses.fields(public)}
    if public is segtrain.Config:
        assert entries(name, "Attributes") == public.model_fields.keys()


@pytest.mark.usefixtures("example_folder")
@pytest.mark.parametrize("name", NAMES)
def test_the_example_runs(name):
    test = doctest.DocTestParser().get_doctest(docstring(name), {"segtrain": segtrain}, name, "", 0)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    failed, attempted = runner.run(test)
    assert attempted
    assert not failed
