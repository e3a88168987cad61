"""`segtrain check`: every problem in the data in one pass, a summary, and pictures."""

import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from segtrain.config import Config
from segtrain.data.cases import Case
from segtrain.data.classes import Classes, declared_classes, default_name, regions_of
from segtrain.data.discovery import find_cases
from segtrain.data.masks import MaskReading, Regions, folded
from segtrain.data.splits import Split
from segtrain.data.study import Study, study_data
from segtrain.data.survey import Survey, survey_case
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

    def survey_and_draw(case: Case, reading: MaskReading) -> Survey:
        views = None
        try:
            survey, scan, regions = survey_case(case, reading)
            views = cut_views(scan.volume, pages.coloured(regions), None)
            return survey
        finally:
            pages.add(case.id, views)

    study = study_data(config, dataset, on_event, survey_and_draw)
    return CheckResult(study.findings, _summary(study), pages.sheets.close())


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


def _summary(study: Study) -> dict[str, Any]:
    surveys = list(study.surveys.values())
    summary = _counts(len(study.dataset.cases), len(surveys), study.split)
    if not surveys:
        return summary

    def spread(values: Sequence[Sequence[float]]) -> dict[str, list[float]]:
        rows = np.percentile(values, [0, 50, 100], axis=0).round(3).tolist()
        return dict(zip(("least", "median", "most"), rows, strict=True))

    classes = {}
    for target in study.labelling.classes:
        voxels = [sum(region.voxels for region in regions_of(s, target.sources)) for s in surveys]
        volumes_ml = [n * s.grid.voxel_ml for n, s in zip(voxels, surveys, strict=True) if n]
        median_ml = float(np.median(volumes_ml)) if volumes_ml else None
        classes[target.name] = {
            "value": target.value,
            "cases": len(volumes_ml),
            "median_ml": median_ml,
        }
    return summary | {
        "channels": len(surveys[0].channels),
        "shape": spread([survey.shape for survey in surveys]),
        "spacing_mm": spread([survey.spacing_mm for survey in surveys]),
        "classes": classes,
        "empty_masks": sum(not survey.regions for survey in surveys),
    }
