"""`segtrain check`: every problem in the data in one pass, a summary, and pictures."""

import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from segtrain.config import Config
from segtrain.dataset.case_stats import CaseStats, measure_case
from segtrain.dataset.classes import Classes, declared_classes, default_name, regions_of
from segtrain.dataset.dataset_stats import DatasetStats, measure_dataset
from segtrain.dataset.regions import MaskReading, Regions, folded
from segtrain.dataset.splits import Split
from segtrain.discovery.cases import Case
from segtrain.discovery.finder import find_cases
from segtrain.errors import Finding, InputError
from segtrain.evaluation.figures import ContactSheets, Views, cut_views
from segtrain.events import OnEvent
from segtrain.labels import LabelMap


@dataclass(frozen=True)
class CheckResult:
    findings: Sequence[Finding]
    summary: dict[str, Any]
    contact_sheets: Sequence[Path]

    @property
    def errors(self) -> int:
        return sum(finding.severity == "error" for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        return {
            "ok": not self.errors,
            "findings": [asdict(finding) for finding in self.findings],
            "summary": self.summary,
            "contact_sheets": list(map(str, self.contact_sheets)),
        }


def check(config: Config, on_event: OnEvent) -> CheckResult:
    try:
        dataset = find_cases(config.data)
    except InputError as error:
        return CheckResult([Finding("error", str(error))], _counts(0, 0, Split((), (), ())), [])
    declared = declared_classes(config.data, dataset)
    pages = _Pages(config.output / f"{config.name}.check", declared or {}, dataset.cases)

    def measure_and_draw(case: Case, reading: MaskReading) -> CaseStats:
        views = None
        try:
            stats, scan, regions = measure_case(case, reading)
            views = cut_views(scan.volume, pages.coloured(regions), None)
            return stats
        finally:
            pages.add(case.id, views)

    dataset_stats = measure_dataset(config, dataset, on_event, measure_and_draw)
    return CheckResult(dataset_stats.findings, _summary(dataset_stats), pages.sheets.close())


class _Pages:
    """Contact sheets that threads fill, in the cases' order, before all the classes are known."""

    def __init__(self, folder: Path, declared: Classes, cases: Sequence[Case]) -> None:
        self._names = list(declared)
        self._sources = [folded(sources) for sources in declared.values()]
        self._due = deque(case.id for case in cases)
        self._ready: dict[str, Views | None] = {}
        self._lock = threading.Lock()
        self.sheets = ContactSheets(folder, self._names)

    def coloured(self, regions: Regions) -> LabelMap:
        with self._lock:
            for source in (source for sources in regions.sources for source in sources):
                if not any(folded([source]) & known for known in self._sources):
                    self._names.append(default_name(source))
                    self._sources.append(folded([source]))
            members = [[bool(folded(own) & c) for c in self._sources] for own in regions.sources]
        return LabelMap(regions.codes, regions.grid, np.array(members, bool), regions.ignored)

    def add(self, case: str, views: Views | None) -> None:
        with self._lock:
            self._ready[case] = views
            while self._due and self._due[0] in self._ready:
                if views := self._ready.pop(case := self._due.popleft()):
                    self.sheets.add(case, views)


def _counts(cases: int, readable: int, split: Split) -> dict[str, Any]:
    sides = {side: len(ids) for side, ids in asdict(split).items()}
    return {"cases": cases, "readable": readable, "split": sides}


def _summary(dataset_stats: DatasetStats) -> dict[str, Any]:
    case_stats = list(dataset_stats.case_stats.values())
    summary = _counts(len(dataset_stats.dataset.cases), len(case_stats), dataset_stats.split)
    if not case_stats:
        return summary

    def spread(values: Sequence[Sequence[float]]) -> dict[str, list[float]]:
        rows = np.percentile(values, [0, 50, 100], axis=0).round(3).tolist()
        return dict(zip(("least", "median", "most"), rows, strict=True))

    classes = {}
    for target in dataset_stats.labelling.classes:
        voxels = [
            sum(region.voxels for region in regions_of(s, target.sources)) for s in case_stats
        ]
        volumes_ml = [n * s.grid.voxel_ml for n, s in zip(voxels, case_stats, strict=True) if n]
        median_ml = float(np.median(volumes_ml)) if volumes_ml else None
        classes[target.name] = {
            "value": target.value,
            "cases": len(volumes_ml),
            "median_ml": median_ml,
        }
    return summary | {
        "channels": len(case_stats[0].channels),
        "shape": spread([stats.shape for stats in case_stats]),
        "spacing_mm": spread([stats.spacing_mm for stats in case_stats]),
        "classes": classes,
        "empty_masks": sum(not stats.regions for stats in case_stats),
    }
