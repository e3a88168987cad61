"""Measuring a whole data set: read every case, derive the classes, split, and run the checks.

With `data.unlabelled`, it also chooses the pool: the unlabelled scans that a run may train on.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from segtrain.config import Config, DataConfig
from segtrain.data import checks
from segtrain.data.case_stats import CaseStats, cached_stats
from segtrain.data.classes import (
    check_annotated,
    check_missing,
    declared_classes,
    find_label_schema,
    has_no_annotation,
    labelled_digest,
    present_classes,
    regions_of,
)
from segtrain.data.discovery.cases import Case, Dataset, column_value
from segtrain.data.discovery.patients import (
    describe_patients,
    join_by_scans,
    overruled_dicom_ids,
    scans_of_patients,
)
from segtrain.data.images import base_units
from segtrain.data.masks import MaskReading, has_plain_masks, sources_by_class
from segtrain.data.outliers import check_outliers, incompatible_scans, stated_modalities
from segtrain.data.splits import Split, describe_leaks, fold_config, fold_count, split_cases
from segtrain.errors import Finding, InputError, join_truncated, refuse_errors
from segtrain.events import OnEvent, Progress
from segtrain.plan import TRUE_READING, FileReading, LabelSchema, Plan, SplitManifest
from segtrain.threads import READERS, submit_ahead

T = TypeVar("T")


@dataclass(frozen=True)
class Pool:
    """The unlabelled scans that one split may train on, by id, and those that are left out."""

    scans: Mapping[str, Case] = field(default_factory=dict)
    stats: Mapping[str, CaseStats] = field(default_factory=dict)  # includes the scans left out
    copies: Sequence[str] = ()  # left out as duplicates of a labelled or an unlabelled scan
    held_out: Sequence[str] = ()  # left out as scans of validation or test patients

    @property
    def digests(self) -> dict[str, str]:
        return {scan: self.stats[scan].image_digest for scan in self.scans}


@dataclass(frozen=True)
class DatasetStats:
    """A data set that has been measured, split and checked."""

    dataset: Dataset
    case_stats: Mapping[str, CaseStats]  # only the cases that could be read
    labelling: LabelSchema
    split: Split
    findings: Sequence[Finding]
    fold_count: int = 1  # how many different splits there are
    pool: Pool = field(default_factory=Pool)

    def cases(self, ids: Sequence[str]) -> list[Case]:
        by_id = {case.id: case for case in self.dataset.cases}
        return [by_id[case] for case in ids]

    @property
    def split_manifest(self) -> SplitManifest:
        """The ids and content digests of this split's cases, as the plan stores them."""
        train, val = self._digests(self.split.train), self._digests(self.split.val)
        return SplitManifest(train=train, val=val, unlabelled=self.pool.digests)

    @property
    def class_fractions(self) -> list[float]:
        """The fraction of the training scans' voxels that each class occupies."""
        cases = [self.case_stats[case] for case in self.split.train]
        voxels = sum(math.prod(stats.shape) for stats in cases)
        return [
            sum(region.voxels for s in cases for region in regions_of(s, target.sources)) / voxels
            for target in self.labelling.classes
        ]

    @property
    def all_cases(self) -> SplitManifest:
        """The manifest of a whole cross-validation, which lists all except the test cases."""
        ids = [case for case in self.case_stats if case not in self.split.test]
        return SplitManifest(train=self._digests(ids), val={})

    def _digests(self, ids: Sequence[str]) -> dict[str, str]:
        return {case: labelled_digest(self.case_stats[case], self.labelling) for case in ids}


def measure_dataset(
    config: Config,
    dataset: Dataset,
    on_event: OnEvent,
    started: Plan | None = None,
    source: Plan | None = None,
) -> DatasetStats:
    """Measure every case that has no cached statistics, then check and split the data set.

    `started` is the plan of a run that is being resumed, and `source` that of a model to fine-tune.
    If either is given, its settings for reading files are used.
    """
    reading = mask_reading(config, dataset)
    file_reading = new_file_reading(config, source)
    if started:
        by_value = not MaskReading.for_classes(started.labelling, reading.align).uses_names
        reading = replace(reading, by_value=by_value)
        file_reading = started.preprocessing.reading
    read = partial(
        cached_stats, reading=reading, cache=cache_folder(config), file_reading=file_reading
    )
    unreadable: list[Finding] = []
    measured = read_cases(dataset.cases, read, unreadable, on_event)
    case_stats = {case.id: stats for case, stats in measured}
    checked = check_dataset(config, dataset, case_stats, unreadable)
    return with_unlabelled_pool(config, checked, file_reading, on_event)


def check_dataset(
    config: Config, dataset: Dataset, case_stats: checks.StatsByCase, unreadable: list[Finding]
) -> DatasetStats:
    """Derive the classes, split the measured cases, and collect the findings of every check."""
    findings = [*dataset.findings, *unreadable]
    ignore = mask_reading(config, dataset).ignore
    declared = declared_classes(config.data, dataset)
    labelling, overlaps = find_label_schema(
        declared, ignore, case_stats.values(), config.data.missing_labels
    )
    digests = {case: stats.image_digest for case, stats in case_stats.items()}
    dicom_ids = {case: stats.patient for case, stats in case_stats.items()}
    dataset = replace(dataset, cases=join_by_scans(dataset.cases, digests, dicom_ids))
    findings += overruled_dicom_ids(dataset.cases, dicom_ids)
    split = Split((), (), ())
    if case_stats:
        readable = [case for case in dataset.cases if case.id in case_stats]
        by_user = config.data.classes is not None
        findings += overlaps
        findings += checks.check_reading(case_stats)
        findings += checks.check_units(case_stats, config.data, dataset.channels)
        # One name may stand for a 4D file of any number of channels.
        named = len(dataset.channels)
        findings += checks.check_channels(case_stats, named if named > 1 else None)
        findings += checks.check_unwanted(readable, case_stats, labelling, by_user)
        findings += checks.check_labels(
            readable, case_stats, labelling, bool(declared), config.data
        )
        findings += check_missing(case_stats, labelling, config.data)
        findings += checks.check_shared_masks(readable, config.data)
        findings += check_outliers(case_stats, config.data, dataset)
        try:
            split = _split(config, dataset, case_stats, labelling)
            findings += check_annotated(case_stats, labelling, split.train)
            if split.train:  # Otherwise no training case is usable, which is already reported.
                findings += checks.check_classes(case_stats, labelling, split)
            findings += _report_patients(dataset, split)
        except InputError as error:
            findings.append(Finding("error", str(error)))
    count = fold_count(_grouped_for_split(dataset, config.data), config.data.folds)
    return DatasetStats(dataset, case_stats, labelling, split, findings, count)


def refuse_bad_folds(config: Config, stats: DatasetStats) -> None:
    """Before cross-validation, raise any error that a later fold would raise hours from now."""
    for fold in range(0 if config.is_one_fold else stats.fold_count):
        settings = fold_config(config, fold, stats.fold_count)
        train = _split(settings, stats.dataset, stats.case_stats, stats.labelling).train
        refuse_errors(check_annotated(stats.case_stats, stats.labelling, train, f" of fold {fold}"))


def read_cases(
    cases: Sequence[Case],
    read: Callable[[Case], T],
    findings: list[Finding],
    on_event: OnEvent,
    ahead: int = READERS,
) -> Iterator[tuple[Case, T]]:
    """Yield each readable case with the result of `read`. The others become `findings`."""
    with closing(submit_ahead(read, cases, ahead)) as futures:
        for done, case in enumerate(cases, start=1):
            try:
                yield case, next(futures).result()
            except InputError as error:
                remedy = "Or leave it out with data.exclude."
                findings.append(Finding("error", str(error), remedy, case.id))
            on_event(Progress("Reading", done, len(cases)))


def cache_folder(config: Config) -> Path:
    return config.output / ".cache" if config.engine.cache == "auto" else config.engine.cache


def mask_reading(config: Config, dataset: Dataset) -> MaskReading:
    """Return how to read the masks, according to the config or else to dataset.json."""
    classes = declared_classes(config.data, dataset) or {}
    ignore = dataset.ignore if config.data.ignore is None else config.data.ignore
    reading = MaskReading.of(classes.values(), ignore, config.data.align)
    by_value = not classes and has_plain_masks(dataset.cases)
    return replace(reading, by_value=by_value, by_class=sources_by_class(classes))


def new_file_reading(config: Config, source: Plan | None = None) -> FileReading:
    """Return how a new run reads scans. If it fine-tunes `source`, it reads as that model did."""
    reading = source.preprocessing.reading if source else TRUE_READING
    return reading.replace(true_values=True, suv=True) if config.data.suv else reading


def _split(
    config: Config, dataset: Dataset, case_stats: Mapping[str, CaseStats], labelling: LabelSchema
) -> Split:
    """Split the cases, then drop those that are unreadable or have no annotation."""
    present = {case: present_classes(stats, labelling) for case, stats in case_stats.items()}
    data = config.data
    split = split_cases(
        _grouped_for_split(dataset, data), present, data.folds, data.fold, data.split_seed
    )
    sides = (split.train, split.val, split.test)
    usable = {case for case, stats in case_stats.items() if not has_no_annotation(stats, labelling)}
    return Split(*(tuple(case for case in side if case in usable) for side in sides))


def _grouped_for_split(dataset: Dataset, data: DataConfig) -> Dataset:
    """With `data.split: legacy`, group cases by `data.group` alone, as earlier releases did."""
    if data.split != "legacy":
        return dataset
    column = data.group_column
    cases = (
        replace(case, group=(column and column_value(case, column)) or case.id)
        for case in dataset.cases
    )
    return replace(dataset, cases=tuple(cases))


def _report_patients(dataset: Dataset, split: Split) -> list[Finding]:
    """Describe the patients, or warn of a leak, which only `data.split: legacy` lets through."""
    sides = dict.fromkeys(split.train, "train") | dict.fromkeys(split.val, "val")
    leaks = describe_leaks(dataset.cases, sides)
    if leaks:
        remedy = "To fix the split, train with --restart and without `data.split: legacy`."
        return [Finding("warning", f"This run keeps its split, which puts {leaks}.", remedy)]
    return describe_patients(dataset.cases)


def with_unlabelled_pool(
    config: Config, stats: DatasetStats, file_reading: FileReading, on_event: OnEvent
) -> DatasetStats:
    """Measure and check the unlabelled scans, and add those that this split may train on."""
    dataset = stats.dataset
    findings = list(stats.findings)
    if not config.data.unlabelled or not stats.case_stats:
        return stats
    no_masks = MaskReading.of([], None, "world")
    read = partial(
        cached_stats, reading=no_masks, cache=cache_folder(config), file_reading=file_reading
    )
    measured = read_cases(dataset.unlabelled, read, findings, on_event)
    pool_stats = {scan.id: scan_stats for scan, scan_stats in measured}
    # These scans only identify held-out patients, so an unreadable one is not an error.
    set_aside = {
        scan.id: scan_stats
        for scan, scan_stats in read_cases(dataset.set_aside, read, [], on_event)
    }
    pool = _choose_pool(dataset, stats.case_stats, pool_stats, set_aside, stats.split, config.data)
    findings += _check_pool(pool, stats.case_stats, dataset, config.data)
    return replace(stats, pool=pool, findings=findings)


def _choose_pool(
    dataset: Dataset,
    case_stats: Mapping[str, CaseStats],
    pool_stats: Mapping[str, CaseStats],
    set_aside_stats: Mapping[str, CaseStats],
    split: Split,
    data: DataConfig,
) -> Pool:
    """Choose the unlabelled scans, without duplicates or scans of validation and test patients."""
    readable = [scan for scan in dataset.unlabelled if scan.id in pool_stats]
    stats = {**case_stats, **pool_stats, **set_aside_stats}
    held_out_ids = {*split.val, *split.test, *(scan.id for scan in dataset.set_aside)}
    held_out_ids |= {c.id for c in dataset.cases if c.split == "test"}
    held_out_ids |= {scan.id for scan in readable if scan.split in ("val", "test")}
    forbidden = scans_of_patients(
        held_out_ids,
        [*dataset.cases, *dataset.set_aside],
        readable,
        data.group,
        {scan: measured.image_digest for scan, measured in stats.items()},
        {scan: measured.patient for scan, measured in stats.items()},
    )
    seen = {measured.image_digest for measured in case_stats.values()}
    scans, copies, held_out = {}, [], []
    for scan in readable:
        if pool_stats[scan.id].image_digest in seen:
            copies.append(scan.id)
        elif scan.id in forbidden:
            held_out.append(scan.id)
        else:
            scans[scan.id] = scan
            seen.add(pool_stats[scan.id].image_digest)
    return Pool(scans, pool_stats, copies, held_out)


def _check_pool(
    pool: Pool, case_stats: checks.StatsByCase, dataset: Dataset, data: DataConfig
) -> Iterator[Finding]:
    """Check that the unlabelled scans are like the labelled ones, and report those left out."""
    labelled = list(case_stats.values())
    channels = len(labelled[0].channels)
    comparable = {}
    problems = []
    for scan, stats in pool.stats.items():
        yield from (Finding("warning", warning, case=scan) for warning in stats.warnings)
        count = len(stats.channels)
        if count == channels:
            comparable[scan] = stats
        else:
            problems.append((scan, f"has {count} channels, and the labelled ones have {channels}"))
    problems += incompatible_scans(comparable, labelled, stated_modalities(data, dataset))
    if data.window:
        problems += _scans_in_other_units(comparable, labelled)
    for scan, problem in problems:
        yield Finding("error", f"This unlabelled scan {problem}.", checks.FIX_OR_EXCLUDE, scan)

    if pool.copies:
        listed = join_truncated(pool.copies)
        yield Finding("note", f"These unlabelled scans are copies, and count once: {listed}.")
    if pool.held_out:
        listed = join_truncated(pool.held_out)
        yield Finding(
            "note", f"These scans are not used, as their patients are held out: {listed}."
        )
    if not pool.scans and len(pool.stats) == len(dataset.unlabelled):
        yield Finding("warning", "No unlabelled scan is left, so only labelled cases are used.")


def _scans_in_other_units(
    pool: checks.StatsByCase, labelled: Sequence[CaseStats]
) -> Iterator[tuple[str, str]]:
    """Yield each scan whose units no labelled scan has, with a description of the problem."""
    for number, labelled_units in enumerate(zip(*(s.units for s in labelled), strict=False)):
        known = {base_units(units) for units in labelled_units if units}
        for scan, stats in pool.items():
            units = stats.units[number]
            if units and known and base_units(units) not in known:
                yield scan, f"is in {units}, so the labelled scans' data.window does not fit it"
