import torch

from segtrain.planning.memory import count_peak, estimating, measure_peak
from tests.training.builders import CPU


def three_alive_at_most(size=1000):
    first = torch.ones(size)
    second = (first * 2).view(10, -1).add_(1)  # Neither a view nor an update takes memory.
    del first
    return (second + 1) * 2


def test_the_estimate_the_count_and_the_allocator_agree_with_a_sum_on_paper():
    with estimating() as tally:
        three_alive_at_most(10**12)
    assert (tally.peak_bytes, tally.live_bytes) == (12 * 10**12, 0)
    assert count_peak(three_alive_at_most) == 12_000
    assert 12_000 <= measure_peak(three_alive_at_most, CPU) < 12_100


def test_the_meta_device_stands_for_the_host():
    with estimating() as tally:
        kept = torch.ones(100).to("meta")
        assert tally.live_bytes == 0
        kept = kept.to("cpu")
        assert tally.live_bytes == 400
