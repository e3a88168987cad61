import pytest
import torch

from segtrain.errors import SegtrainError
from segtrain.model.building import seeded_network
from segtrain.planning.compute_budget import Speed
from segtrain.runs import Run
from segtrain.runs.folder import Status
from segtrain.runs.history import read_history
from segtrain.training import preparation
from segtrain.training.checkpoint import read_checkpoint
from tests.training.builders import Events, config_of, saved_weights, train_only


@pytest.fixture
def network(monkeypatch):
    """A function that gives the network that is being trained."""
    made = []

    def make(*args):
        made.append(seeded_network(*args))
        return made[-1]

    monkeypatch.setattr(preparation, "seeded_network", make)
    return lambda: made[-1]


def test_a_model_that_finds_only_background_raises_a_warning_from_halfway(job, tmp_path, network):
    def favour_background(step):
        network().head.conv.bias.data[0] = 100

    run = train_only(config_of(job, tmp_path), events := Events(favour_background))
    assert events.warnings.count("predicts only background") == 1
    assert "At step 4, the model predicts only background" in "".join(Status.read(run).warnings)


def test_a_run_that_cannot_recover_stops_with_its_last_good_checkpoint(job, tmp_path, network):
    def spoil(step):
        if step == 3:
            network().head.conv.bias.data[0] = torch.nan

    config = config_of(job, tmp_path, "engine.save_every=0.000001s")
    with pytest.raises(SegtrainError, match="no longer finite at step 3"):
        train_only(config, Events(spoil))
    run = Run(tmp_path / "tiny")
    assert read_checkpoint(run.checkpoint).state.step == 2
    assert saved_weights(run).isfinite().all()


def test_a_budget_in_time_ends_at_the_first_step_past_it(job, tmp_path, monkeypatch):
    class Clock:
        seconds = 0

        def perf_counter(self):
            self.seconds += 7
            return self.seconds

    monkeypatch.setattr("segtrain.training.loop.time", Clock())
    monkeypatch.setattr("segtrain.planning.compute_budget.measure_speed", lambda *_: Speed(1e10, 0))
    run = train_only(config_of(job, tmp_path, "train.time=30s"))
    assert [row["seconds"] for row in read_history(run.history)] == [7, 14, 21, 28, 35]


def test_tensorboard_holds_the_history_and_a_healthy_run_raises_no_warning(job, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    config = config_of(job, tmp_path, "engine.tensorboard=true", "train.steps=80")
    run = train_only(config, events := Events())
    points = reader.EventAccumulator(str(run.folder / "tensorboard")).Reload().Scalars("loss")
    expected = {row["step"]: row["loss"] for row in read_history(run.history)}
    assert {point.step: point.value for point in points} == pytest.approx(expected, rel=1e-5)
    assert [warning for warning in events.warnings.splitlines() if "too small" not in warning] == []
