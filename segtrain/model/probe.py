"""A few of a network's logits, kept in its model file, that show when a user's code has changed.

A checksum covers one file, and not what that imports. Weights still load after a change of an
activation, say.
"""

import numpy as np
import torch

from segtrain.device.randomness import seeded
from segtrain.plan import Network

COUNT = 16
TOLERANCE = 1e-3  # of the largest; other processors round otherwise


@torch.no_grad()
def probe(network: torch.nn.Module, spec: Network) -> tuple[float, ...]:
    """Of a network on the CPU, for a fixed pattern. Only a user's own has any."""
    if spec.own_factory is None:
        return ()
    shape = (1, spec.in_channels, *spec.trial_patch)
    pattern = torch.from_numpy(np.sin(np.arange(np.prod(shape)) ** 1.5)).float().view(shape)
    with seeded(torch.device("cpu"), 0):
        logits = network.eval()(pattern).flatten().nan_to_num()
    return tuple(logits[np.linspace(0, len(logits) - 1, COUNT, dtype=int)].tolist())


def is_as_probed(network: torch.nn.Module, spec: Network, stored: tuple[float, ...]) -> bool:
    """A checkpoint has no probe, and passes."""
    if not stored:
        return True
    return np.allclose(probe(network, spec), stored, 0, TOLERANCE * max(1, *map(abs, stored)))
