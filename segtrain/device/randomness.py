"""Makes a network's random draws, such as dropout's, repeatable.

A network may draw from the global generators of torch, NumPy or Python. The caller's state of each
is restored afterwards.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


class RandomState:
    """A snapshot of the global random generators."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._python = random.getstate()
        self._numpy = np.random.get_state()
        self._torch = [torch.get_rng_state()]
        if device.type != "cpu":
            self._torch.append(torch.get_device_module(device).get_rng_state(device))

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch[0])
        if self._device.type != "cpu":
            torch.get_device_module(self._device).set_rng_state(self._torch[1], self._device)

    def has_moved(self) -> bool:
        """Whether any random number has been drawn since the snapshot."""
        now = RandomState(self._device)
        is_same = (
            now._python == self._python
            and all(map(np.array_equal, now._numpy, self._numpy))
            and all(map(torch.equal, now._torch, self._torch))
        )
        return not is_same

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """Repeat the draws that followed the snapshot, and restore the current state on exit."""
        before = RandomState(self._device)
        self.restore()
        try:
            yield
        finally:
            before.restore()


@contextmanager
def seeded(device: torch.device, *key: int) -> Iterator[None]:
    """Make the draws depend only on `key`, and restore the current state on exit."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    with RandomState(device).replayed():
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
        yield
