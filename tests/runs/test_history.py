import numpy as np
import pytest

from segtrain.runs.history import History, is_recorded, read_history, steady_growth_bytes
from tests.training.builders import Events

MIB, STEPS = 2**20, np.arange(200)


@pytest.mark.parametrize(
    "extra_mib",
    [
        0 * STEPS,
        500 * (STEPS > 90),
        900 * (STEPS % 10 == 0) * STEPS / 200,
        0.1 * STEPS,
        400 * (1 - np.exp(-STEPS / 15)),
    ],
    ids=["flat", "one step up", "spikes", "slight", "settling"],
)
def test_harmless_memory_use_is_not_reported_as_a_leak(extra_mib):
    assert steady_growth_bytes(list(MIB * (1000 + extra_mib))) is None


def test_a_leak_raises_one_warning_with_its_size():
    history = History([], events := Events())
    for step in range(200):
        history.add_row({"step": step, "memory_bytes": MIB * (99 + step), "host_memory_bytes": 1})
    history.watch_memory()
    history.watch_memory()
    assert len(events) == 1
    assert "growing steadily, by 80 MB so far: see memory_bytes" in events.warnings


def test_a_row_holds_the_mean_of_the_finite_losses_since_the_last(tmp_path):
    history = History([], Events())
    for step, losses in enumerate([(1.0, float("nan"), 2.0), (float("inf"),), (4.0,)]):
        for loss in losses:
            history.record_loss(loss)
        history.add_row({"step": step, "memory_bytes": 12_345_678_901})
    history.write(tmp_path / "history.csv")
    rows = read_history(tmp_path / "history.csv")
    assert [row["loss"] for row in rows] == [1.5, None, 4]
    assert rows[0]["memory_bytes"] == 12_345_678_901


def test_a_million_steps_make_a_few_thousand_rows():
    recorded = [step for step in range(1, 1_000_001) if is_recorded(step)]
    assert recorded[:101] == [*range(1, 101), 110]
    assert len(recorded) == 100 + 990 + 900 + 900
