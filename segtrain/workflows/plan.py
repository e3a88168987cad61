"""`segtrain plan`: what `train` would do, why, and where the memory goes."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from segtrain.config import Config
from segtrain.dataset.dataset_stats import measure_dataset
from segtrain.device import Device, find_device
from segtrain.discovery.finder import find_cases
from segtrain.events import OnEvent, WarningEvent, announce
from segtrain.inference.placement import window_bytes
from segtrain.plan import Plan
from segtrain.planning.planner import make_plan
from segtrain.planning.transfer import read_source
from segtrain.training.execution import SPLIT_STATISTICS
from segtrain.training.trainer import Fit, fit_execution


@dataclass(frozen=True)
class Outlook:
    plan: Plan
    device: Device
    fit: Fit

    @property
    def validation_window_bytes(self) -> int:
        return window_bytes(self.plan, self.fit.execution.precision)

    def to_json(self) -> dict[str, Any]:
        device = self.device
        return json.loads(self.plan.model_dump_json()) | {  # type: ignore[no-any-return]
            "device": {
                "name": device.name,
                "present": device.present,
                "bytes": device.memory_bytes,
            },
            "execution": self.fit.execution.model_dump(),
            "estimated_bytes": asdict(self.fit.footprint)
            | {"room": device.room_bytes, "validation_window": self.validation_window_bytes},
        }


def plan(config: Config, on_event: OnEvent) -> Outlook:
    device = find_device(config.engine.device, config.engine.memory, on_event, may_be_absent=True)
    dataset_stats = measure_dataset(config, find_cases(config.data), on_event)
    announce(dataset_stats.findings, on_event)
    source = read_source(config, on_event)
    planned = make_plan(config, dataset_stats, device, on_event, source.plan if source else None)
    fit = fit_execution(planned, config.engine, device, ranks=1)
    if fit.execution.splits_statistics(planned, ranks=1):
        on_event(WarningEvent(SPLIT_STATISTICS))
    return Outlook(planned, device, fit)
