import json
from pathlib import Path

import pytest
import torch

from segtrain.commands.main import run
from segtrain.device import GIB
from tests.training.builders import write_tiny_job

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return write_tiny_job(tmp_path_factory.mktemp("job"))


@pytest.fixture
def plan(job, tmp_path, monkeypatch):
    """Plans for an absent GPU. The configs set their patches, so small scans change no size."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    places = [f"data.root={job.parent / 'data'}", f"output={tmp_path}", "data.folds=4"]
    return lambda config, *rest: run(["plan", str(config), *places, "engine.device=cuda", *rest])


def test_the_128_cubed_job_fits_4gb(plan, capsys, tmp_path):
    assert plan(CONFIGS / "patch128_16gb.yaml", "engine.memory=4GB", "--json") == 0
    found = json.loads(capsys.readouterr().out)
    estimated = found["estimated_bytes"]
    assert (found["patch"], found["recipe"]["batch_size"]) == ([128] * 3, 2)
    assert (found["device"]["present"], found["execution"]["micro_batch"]) == (False, 1)
    top_stage_bytes = 4 * 32 * 128**3 * 2  # Four maps of 32 features, in fp16.
    assert 2 * top_stage_bytes < estimated["peak"] < estimated["room"] < 4 * GIB
    assert not (tmp_path / "patch128_16gb").exists()


def test_the_table_says_what_takes_the_memory(plan, job, capsys):
    assert plan(job) == 0
    table = capsys.readouterr().out
    assert all(part in table for part in ("weights", "gradients", "optimiser", "encoder 1"))


def test_the_sizes_for_an_absent_gpu_say_what_speed_they_assume(plan, capsys):
    assert plan(CONFIGS / "hippocampus.yaml", "train.time=10m", "--json") == 0
    found = json.loads(capsys.readouterr().out)
    reasons = {decision["setting"]: decision["reason"] for decision in found["decisions"]}
    assert "20,000 GFLOP/s (assumed, as this GPU is not here)" in reasons["train.patch"]
    assert "20 TFLOP/s" in found["device"]["assumption"]
