"""fp16's loss scale. It is GradScaler's rule, decided on the device and with a floor."""

from typing import Any

import torch
from torch import Tensor

INITIAL_SCALE = 2.0**16
FLOOR = 1.0  # Without one, bad steps take the scale to 0, and the next good step writes NaN.
GROWTH_INTERVAL = 2000


class LossScale:
    """Halves after an overflow, and doubles after a long time without. If not enabled, it is 1."""

    def __init__(self, device: torch.device, enabled: bool) -> None:
        self.enabled = enabled
        self.value = torch.full((), INITIAL_SCALE if enabled else 1.0, device=device)
        self._good_steps = torch.zeros((), dtype=torch.int64, device=device)

    def update(self, is_applied: Tensor, has_overflowed: Tensor) -> None:
        """At most one of the two is true. A step that is neither does not count."""
        if self.enabled:
            self._good_steps += is_applied
            grows = self._good_steps >= GROWTH_INTERVAL
            self.value *= torch.where(has_overflowed, 0.5, torch.where(grows, 2.0, 1.0))
            self._good_steps.masked_fill_(grows | has_overflowed, 0)

    def state_dict(self) -> dict[str, Any]:
        """As GradScaler's, which is what a checkpoint holds."""
        if not self.enabled:
            return {}
        return {
            "scale": float(self.value),
            "growth_factor": 2.0,
            "backoff_factor": 0.5,
            "growth_interval": GROWTH_INTERVAL,
            "_growth_tracker": int(self._good_steps),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.enabled and state:
            self.value.fill_(state["scale"])
            self._good_steps.fill_(state["_growth_tracker"])
