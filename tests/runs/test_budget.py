from types import SimpleNamespace

import pytest

from segtrain.config import load_config
from segtrain.errors import InputError
from segtrain.runs.budget import Budget, State

RECIPE = SimpleNamespace(lr=0.01, warmup_steps=10)


def steps(amount):
    return Budget(unit="steps", amount=amount)


@pytest.mark.parametrize(
    ("setting", "unit", "amount"),
    [("time=2m", "seconds", 120), ("steps=7", "steps", 7), ("epochs=2", "steps", 500)],
)
def test_budgets(tmp_path, setting, unit, amount):
    config = load_config({"data": tmp_path}, [f"train.{setting}"])
    assert Budget.of(config.train) == Budget(unit=unit, amount=amount)


@pytest.mark.parametrize(
    ("step", "lr"), [(0, 0.001), (9, 0.01), (300, 0.01), (650, 0.005), (993, 0.0001)]
)
def test_the_rate_warms_up_stays_and_falls_to_zero(step, lr):
    assert State(budget=steps(1000), step=step, seconds=1e6).lr(RECIPE) == pytest.approx(lr)


def test_a_budget_in_time_follows_the_clock():
    state = State(budget=Budget(unit="seconds", amount=100), step=50, seconds=65)
    assert state.lr(RECIPE) == pytest.approx(0.005)
    assert not state.is_finished
    assert state.advanced(100.2).is_finished


def test_a_larger_budget_warms_up_again_and_ends_at_zero():
    state = State(budget=steps(100), step=100).with_budget(steps(200))
    assert state.lr(RECIPE) == pytest.approx(0.001)
    assert state.replace(step=165).lr(RECIPE) == pytest.approx(0.005)


def test_a_budget_cannot_shrink():
    with pytest.raises(InputError, match="may only grow"):
        State(budget=steps(100), step=10).with_budget(steps(50))
