"""Every test run loads this file, so the simulated device is imported inside the fixtures."""

import sys

import pytest

from segtrain.device import find_device
from segtrain.step import tuning


@pytest.fixture(autouse=True)
def _no_cap():
    from tests.simulated_device import card

    yield
    card.cap_bytes = float("inf")


@pytest.fixture(scope="module")
def clock_favours_fast_paths():
    """The simulation has no speed. By this clock, each part of a path halves a step of a minute."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning.Tuner, "time_step", lambda t: 60 / 2 ** len(t.engine.path.parts))
        patch.setitem(tuning.REPAID_AFTER_SECONDS, "compiled", float("inf"))
        yield


@pytest.fixture(scope="module")
def as_the_default_device(clock_favours_fast_paths):
    """Every command gets the simulated device, unless it names the CPU."""
    from tests.simulated_device import simulated

    def find(asked, *args, **options):
        return find_device(asked, *args, **options) if asked == "cpu" else simulated()

    with pytest.MonkeyPatch.context() as patch:
        for name, module in list(sys.modules.items()):
            is_above = name.startswith("segtrain.") and not name.startswith("segtrain.device")
            if is_above and "find_device" in vars(module):
                patch.setattr(module, "find_device", find)
        yield
