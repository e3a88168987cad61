"""A data set that has been found, surveyed, split and checked."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from segtrain.config import Config
from segtrain.dataset import checks
from segtrain.dataset.case_stats import CaseStats, cached_stats
from segtrain.dataset.classes import declared_classes, find_labelling, present_classes
from segtrain.dataset.regions import MaskReading
from segtrain.dataset.splits import Split, fold_count, split_cases
from segtrain.discovery.cases import Case, Dataset
from segtrain.errors import Finding, InputError
from segtrain.events import OnEvent, Progress
from segtrain.plan import Cohort, Labelling
from segtrain.threads import map_ahead

Measurer = Callable[[Case, MaskReading], CaseStats]


@dataclass(frozen=True)
class DatasetStats:
    dataset: Dataset
    case_stats: Mapping[str, CaseStats]  # of the cases that could be read
    labelling: Labelling
    split: Split
    findings: Sequence[Finding]

    def cases(self, ids: Sequence[str]) -> list[Case]:
        by_id = {case.id: case for case in self.dataset.cases}
        return [by_id[case] for case in ids]

    @property
    def cohort(self) -> Cohort:
        train, val = (
            {case: self.case_stats[case].digest for case in ids}
            for ids in (self.split.train, self.split.val)
        )
        return Cohort(train=train, val=val)


def cache_folder(config: Config) -> Path:
    return config.output / ".cache" if config.engine.cache == "auto" else config.engine.cache


def mask_reading(config: Config, dataset: Dataset) -> MaskReading:
    classes = declared_classes(config.data, dataset) or {}
    ignore = dataset.ignore if config.data.ignore is None else config.data.ignore
    return MaskReading.of(classes.values(), ignore, config.data.align)


def measure_cases(
    cases: Sequence[Case], stats: Callable[[Case], CaseStats], on_event: OnEvent
) -> tuple[dict[str, CaseStats], list[Finding]]:
    """The surveys of the cases that can be read, and a finding for each of the others."""

    def attempt(case: Case) -> CaseStats | Finding:
        try:
            return stats(case)
        except InputError as error:
            return Finding("error", str(error), "Or leave it out with data.exclude.", case.id)

    case_stats, findings = {}, []
    for done, (case, result) in enumerate(zip(cases, map_ahead(attempt, cases), strict=True), 1):
        if isinstance(result, Finding):
            findings.append(result)
        else:
            case_stats[case.id] = result
        on_event(Progress("Reading", done, len(cases)))
    return case_stats, findings


def measure_dataset(
    config: Config, dataset: Dataset, on_event: OnEvent, measurer: Measurer | None = None
) -> DatasetStats:
    """Read every case, and gather all that is wrong without stopping at the first."""
    reading = mask_reading(config, dataset)

    measurer = measurer or partial(cached_stats, folder=cache_folder(config) / "surveys")
    case_stats, unreadable = measure_cases(
        dataset.cases, lambda case: measurer(case, reading), on_event
    )
    findings = [*dataset.findings, *unreadable]
    declared = declared_classes(config.data, dataset)
    labelling, overlaps = find_labelling(declared, reading.ignore, case_stats.values())
    split = Split((), (), ())
    if case_stats:
        readable = [case for case in dataset.cases if case.id in case_stats]
        by_user = config.data.classes is not None
        findings += overlaps
        findings += checks.check_reading(case_stats)
        # One name may stand for a 4D file of any number of channels.
        named = len(dataset.channels)
        findings += checks.check_channels(case_stats, named if named > 1 else None)
        findings += checks.check_unwanted(readable, case_stats, labelling, by_user)
        try:
            split = _split(config, dataset, case_stats, labelling)
            if split.train:  # Or none could be read, which is said already.
                findings += checks.check_classes(case_stats, labelling, split)
            findings += checks.check_leaks(case_stats, split)
            if split.val and fold_count(dataset, config.data.folds) > 1:
                trained = set(split.train)
                findings += checks.check_groups(
                    [c for c in readable if c.id in trained], case_stats
                )
        except InputError as error:
            findings.append(Finding("error", str(error)))
    return DatasetStats(dataset, case_stats, labelling, split, findings)


def _split(
    config: Config, dataset: Dataset, case_stats: Mapping[str, CaseStats], labelling: Labelling
) -> Split:
    present = {case.id: frozenset[int]() for case in dataset.cases}
    present |= {case: present_classes(stats, labelling) for case, stats in case_stats.items()}
    split = split_cases(dataset, present, config.data.folds, config.data.fold, config.seed)
    sides = (split.train, split.val, split.test)
    return Split(*(tuple(case for case in side if case in case_stats) for side in sides))
