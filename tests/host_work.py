"""Counts what captured steps ask of the host, on the simulated device."""

from contextlib import closing

import numpy as np

from segtrain.events import ignore_event
from segtrain.step.batches import Batches
from segtrain.step.execution import StepPath
from segtrain.training.recovery import Recovery
from tests.simulated_device import card, simulated
from tests.training.builders import engine_for

COUNTS = ("operations", "uploads", "uploaded_bytes", "waits")


def most_in_a_step(sampler, steps):
    """The most of each count in any of these steps, which follow the one that is captured."""
    device, readings, card.is_hollow = simulated(2**36), [], True
    engine = engine_for(sampler.plan, "bf16", device, path=StepPath(fused=True, captured=True))
    try:
        with closing(Batches(sampler, device)) as batches:
            batches.move_to_device(device.available_bytes, ignore_event)
            recovery = Recovery(engine, batches, [], ignore_event)
            for step in [0, *steps]:
                recovery.step(step, 0.01)
                readings.append([getattr(card, name) for name in COUNTS])
    finally:
        card.is_hollow = False
    return dict(zip(COUNTS, np.diff(readings, axis=0).max(0).tolist(), strict=True))


def busiest_steps(sampler, count, among=2000):
    """The steps that draw the most kinds of change, and of those the largest crops."""

    def work(step):
        samples = sampler.at(step)
        kinds = sum(drawn.any() for drawn in samples.augmentation.drawn.values())
        return kinds, np.prod(samples.crop_shape)

    return sorted(range(among), key=work)[-count:]
