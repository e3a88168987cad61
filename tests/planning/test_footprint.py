import json
import re
from dataclasses import replace

import pytest

from segtrain.errors import InputError
from segtrain.planning.memory import estimate_footprint, first_fitting, measure_peak
from segtrain.step.execution import Execution
from tests.training.builders import CPU, engine_for, random_batch, tiny_plan


@pytest.mark.parametrize(
    ("options", "fallback"),
    [
        ({"side": 32}, {"micro_batch": 2}),
        ({"side": 128, "slices": 3, "norm": "batch"}, {"checkpoint_activations": True}),
    ],
)
def test_the_estimate_is_within_a_tenth_of_the_measured_peak(options, fallback):
    plan = tiny_plan(features=(16, 32), optimizer="adamw", **options)
    batch = random_batch(plan)

    def two_steps():
        engine = engine_for(plan, **fallback)
        engine.step(batch, 0.01)
        engine.step(batch, 0.01)

    engine = engine_for(plan, **fallback)
    footprint = estimate_footprint(plan, engine.execution, CPU)
    assert footprint.peak == pytest.approx(measure_peak(two_steps, CPU), rel=0.1)
    assert footprint.weights == 4 * sum(p.numel() for p in engine.network.parameters())
    assert footprint.optimizer == pytest.approx(2 * footprint.weights, rel=0.01)


def test_activations_by_stage_are_what_each_keeps():
    plan = tiny_plan(side=32, batch_size=2)
    found = estimate_footprint(plan, Execution(precision="fp32", micro_batch=2), CPU).activations
    top_map = 2 * 4 * 32**3 * 4
    # Two convolutions, each keeping its output and its activation's; a decoder, its input too.
    expected = {"encoder 0": 4 * top_map, "encoder 1": top_map, "decoder 0": 6 * top_map}
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=0.01)


def test_if_no_fallback_fits_the_patch_that_is_offered_does():
    plan, fallback = tiny_plan(side=32, batch_size=1), Execution(precision="fp32", micro_batch=1)
    device = replace(CPU, memory_bytes=int(0.7 * estimate_footprint(plan, fallback, CPU).peak))
    with pytest.raises(InputError, match="32 x 32 x 32 does not fit") as refusal:
        first_fitting(plan, [fallback], device)
    patch = json.loads(re.search(r"train\.patch=(\[.*?\])", str(refusal.value))[1])
    footprint = first_fitting(plan.replace(patch=tuple(patch[::-1])), [fallback], device).footprint
    assert footprint.peak > 0.7 * device.memory_bytes
