"""A data set that has been found, surveyed, split and checked."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from segtrain.config import Config
from segtrain.data import checks
from segtrain.data.cases import Case, Dataset
from segtrain.data.classes import declared_classes, find_labelling, present_classes
from segtrain.data.masks import MaskReading
from segtrain.data.splits import Split, fold_count, split_cases
from segtrain.data.survey import Survey, remembered_survey
from segtrain.errors import Finding, InputError
from segtrain.events import OnEvent, Progress
from segtrain.plan import Cohort, Labelling
from segtrain.threads import map_ahead

Surveyor = Callable[[Case, MaskReading], Survey]


@dataclass(frozen=True)
class Study:
    dataset: Dataset
    surveys: Mapping[str, Survey]  # of the cases that could be read
    labelling: Labelling
    split: Split
    findings: Sequence[Finding]

    def cases(self, ids: Sequence[str]) -> list[Case]:
        by_id = {case.id: case for case in self.dataset.cases}
        return [by_id[case] for case in ids]

    @property
    def cohort(self) -> Cohort:
        train, val = (
            {case: self.surveys[case].digest for case in ids}
            for ids in (self.split.train, self.split.val)
        )
        return Cohort(train=train, val=val)


def cache_folder(config: Config) -> Path:
    return config.output / ".cache" if config.engine.cache == "auto" else config.engine.cache


def mask_reading(config: Config, dataset: Dataset) -> MaskReading:
    classes = declared_classes(config.data, dataset) or {}
    ignore = dataset.ignore if config.data.ignore is None else config.data.ignore
    return MaskReading.of(classes.values(), ignore, config.data.align)


def survey_all(
    cases: Sequence[Case], survey: Callable[[Case], Survey], on_event: OnEvent
) -> tuple[dict[str, Survey], list[Finding]]:
    """The surveys of the cases that can be read, and a finding for each of the others."""

    def attempt(case: Case) -> Survey | Finding:
        try:
            return survey(case)
        except InputError as error:
            return Finding("error", str(error), "Or leave it out with data.exclude.", case.id)

    surveys, findings = {}, []
    for done, (case, result) in enumerate(zip(cases, map_ahead(attempt, cases), strict=True), 1):
        if isinstance(result, Finding):
            findings.append(result)
        else:
            surveys[case.id] = result
        on_event(Progress("Reading", done, len(cases)))
    return surveys, findings


def study_data(
    config: Config, dataset: Dataset, on_event: OnEvent, surveyor: Surveyor | None = None
) -> Study:
    """Read every case, and gather all that is wrong without stopping at the first."""
    reading = mask_reading(config, dataset)

    surveyor = surveyor or partial(remembered_survey, folder=cache_folder(config) / "surveys")
    surveys, unreadable = survey_all(dataset.cases, lambda case: surveyor(case, reading), on_event)
    findings = [*dataset.findings, *unreadable]
    declared = declared_classes(config.data, dataset)
    labelling, overlaps = find_labelling(declared, reading.ignore, surveys.values())
    split = Split((), (), ())
    if surveys:
        readable = [case for case in dataset.cases if case.id in surveys]
        by_user = config.data.classes is not None
        findings += overlaps
        findings += checks.check_reading(surveys)
        # One name may stand for a 4D file of any number of channels.
        named = len(dataset.channels)
        findings += checks.check_channels(surveys, named if named > 1 else None)
        findings += checks.check_unwanted(readable, surveys, labelling, by_user)
        try:
            split = _split(config, dataset, surveys, labelling)
            if split.train:  # Or none could be read, which is said already.
                findings += checks.check_classes(surveys, labelling, split)
            findings += checks.check_leaks(surveys, split)
            if split.val and fold_count(dataset, config.data.folds) > 1:
                trained = set(split.train)
                findings += checks.check_groups([c for c in readable if c.id in trained], surveys)
        except InputError as error:
            findings.append(Finding("error", str(error)))
    return Study(dataset, surveys, labelling, split, findings)


def _split(
    config: Config, dataset: Dataset, surveys: Mapping[str, Survey], labelling: Labelling
) -> Split:
    present = {case.id: frozenset[int]() for case in dataset.cases}
    present |= {case: present_classes(survey, labelling) for case, survey in surveys.items()}
    split = split_cases(dataset, present, config.data.folds, config.data.fold, config.seed)
    sides = (split.train, split.val, split.test)
    return Split(*(tuple(case for case in side if case in surveys) for side in sides))
