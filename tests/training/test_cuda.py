"""The self-test's checks, on a real card: pytest -m cuda"""

import pytest
import torch

from segtrain.commands.selftest import CHECKS, Bench
from segtrain.device import find_device
from segtrain.events import ignore_event

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
    pytest.mark.filterwarnings("default"),  # Drivers and cuDNN warn of things that are not ours.
]


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(
        tmp_path_factory.mktemp("bench"), "cuda", find_device("cuda", "auto", ignore_event)
    )


@pytest.mark.parametrize("name", CHECKS)
def test_on_a_real_card(bench, name):
    passed, detail = CHECKS[name](bench)
    assert passed, detail
