"""`segtrain plan`: shows what `train` would do, why, and how much memory it needs."""

from dataclasses import asdict, dataclass
from typing import Any

from segtrain.config import Config
from segtrain.custom.training import import_custom_code, with_trusted_network
from segtrain.data.dataset_stats import measure_dataset
from segtrain.data.discovery.finder import find_cases
from segtrain.device import Device, find_device
from segtrain.events import OnEvent, announce
from segtrain.inference.windows import window_bytes
from segtrain.plan import Plan
from segtrain.planning.compute_budget import ASSUMED_GPU_SPEED
from segtrain.planning.fine_tuning import read_source
from segtrain.planning.memory import MemoryFit, fit_to_memory
from segtrain.planning.planner import make_plan


@dataclass(frozen=True)
class PlanReport:
    plan: Plan
    device: Device
    fit: MemoryFit
    has_time_budget: bool  # If so, the network and patch sizes depend on the device's speed.

    @property
    def assumption(self) -> str | None:
        """A caveat about the assumed speed, when planning for a GPU that this machine lacks."""
        if self.device.present or not self.has_time_budget:
            return None
        return (
            "This machine has no such GPU, so the sizes assume "
            f"{ASSUMED_GPU_SPEED.flops_per_second / 1e12:g} TFLOP/s. `train` measures the real "
            "speed, and on a faster GPU it chooses a larger network and patch."
        )

    @property
    def validation_window_bytes(self) -> int:
        return window_bytes(self.plan, self.fit.execution.precision)

    def to_json(self) -> dict[str, Any]:
        device = self.device
        return self.plan.model_dump(mode="json") | {
            "device": {
                "name": device.name,
                "present": device.present,
                "bytes": device.memory_bytes,
                "assumption": self.assumption,
            },
            "execution": self.fit.execution.model_dump(),
            "estimated_bytes": asdict(self.fit.footprint)
            | {"room": device.available_bytes, "validation_window": self.validation_window_bytes},
        }


def plan(config: Config, on_event: OnEvent, trust_code: bool = False) -> PlanReport:
    config = with_trusted_network(config, trust_code)
    import_custom_code(config)
    device = find_device(config.engine.device, config.engine.memory, on_event, may_be_absent=True)
    source = read_source(config, on_event)
    dataset = find_cases(config.data)
    dataset_stats = measure_dataset(
        config, dataset, on_event, source=source.plan if source else None
    )
    announce(dataset_stats.findings, on_event)
    planned = make_plan(config, dataset_stats, device, on_event, source)
    fit = fit_to_memory(planned, config.engine, device, ranks=1)
    fit.execution.warn_if_split(planned, 1, on_event)
    return PlanReport(planned, device, fit, config.train.time is not None)
