"""Which unlabelled scans a run may learn from, and what is wrong with them.

A data set that has been found, measured, split and checked.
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
from segtrain.data.checks import check_labels, check_units
from segtrain.data.classes import (
    check_drawn,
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
from segtrain.data.images import scale_of
from segtrain.data.masks import MaskReading, has_plain_masks, sources_by_class
from segtrain.data.outliers import check_outliers, misfits, stated_modalities
from segtrain.data.splits import Split, fold_config, fold_count, parted_patients, split_cases
from segtrain.errors import Finding, InputError, join_truncated, refuse_errors
from segtrain.events import OnEvent, Progress
from segtrain.plan import TRUE_READING, FileReading, LabelSchema, Plan, SplitManifest
from segtrain.threads import READERS, submit_ahead

REMEDY = "Mend it, or leave it out with data.exclude."

T = TypeVar("T")


@dataclass(frozen=True)
class Pool:
    """The unlabelled scans of one split, by id, and those that are left out of it."""

    scans: Mapping[str, Case] = field(default_factory=dict)
    stats: Mapping[str, CaseStats] = field(default_factory=dict)  # of all that could be read
    copies: Sequence[str] = ()  # of a labelled scan, or of another unlabelled one
    held_out: Sequence[str] = ()  # of held-out and test patients

    @property
    def digests(self) -> dict[str, str]:
        return {scan: self.stats[scan].image_digest for scan in self.scans}


def choose_pool(
    dataset: Dataset,
    case_stats: Mapping[str, CaseStats],
    pool_stats: Mapping[str, CaseStats],
    set_aside_stats: Mapping[str, CaseStats],
    split: Split,
    data: DataConfig,
) -> Pool:
    """Each image once, and none of a patient who is held out or tested on."""
    readable = [scan for scan in dataset.unlabelled if scan.id in pool_stats]
    stats = {**case_stats, **pool_stats, **set_aside_stats}
    unseen = {*split.val, *split.test, *(scan.id for scan in dataset.set_aside)}
    unseen |= {c.id for c in dataset.cases if c.split == "test"}
    unseen |= {scan.id for scan in readable if scan.split in ("val", "test")}
    forbidden = scans_of_patients(
        unseen,
        [*dataset.cases, *dataset.set_aside],
        readable,
        data.group,
        {scan: own.image_digest for scan, own in stats.items()},
        {scan: own.patient for scan, own in stats.items()},
    )
    seen = {own.image_digest for own in case_stats.values()}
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


def check_pool(
    pool: Pool, case_stats: Mapping[str, CaseStats], dataset: Dataset, data: DataConfig
) -> Iterator[Finding]:
    labelled = list(case_stats.values())
    stated, channels = stated_modalities(data, dataset), len(labelled[0].channels)
    for scan, stats in pool.stats.items():
        yield from (Finding("warning", warning, case=scan) for warning in stats.warnings)
        if len(stats.channels) != channels:
            found = f"has {len(stats.channels)} channels, and the labelled ones have {channels}"
            yield Finding("error", f"This unlabelled scan {found}.", REMEDY, scan)
    alike = {scan: own for scan, own in pool.stats.items() if len(own.channels) == channels}
    for scan, how in misfits(alike, labelled, stated):
        yield Finding("error", f"This unlabelled scan {how}.", REMEDY, scan)
    if data.window:
        yield from _other_units(alike, labelled)

    if pool.copies:
        listed = join_truncated(pool.copies)
        yield Finding("note", f"These unlabelled scans are copies, and count once: {listed}.")
    if pool.held_out:
        listed = join_truncated(pool.held_out)
        yield Finding("note", f"Not learned from, as their patients are held out: {listed}.")
    if not pool.scans and len(pool.stats) == len(dataset.unlabelled):
        yield Finding("warning", "No unlabelled scan is left, so only the masks are learned from.")


def _other_units(pool: Mapping[str, CaseStats], labelled: Sequence[CaseStats]) -> Iterator[Finding]:
    for number, units in enumerate(zip(*(stats.units for stats in labelled), strict=False)):
        scales = {scale_of(own) for own in units if own}
        for scan, stats in pool.items():
            own = stats.units[number]
            if own and scales and scale_of(own) not in scales:
                found = f"is in {own}, so the labelled scans' data.window does not fit it"
                yield Finding("error", f"This unlabelled scan {found}.", REMEDY, scan)


@dataclass(frozen=True)
class DatasetStats:
    dataset: Dataset
    case_stats: Mapping[str, CaseStats]  # of the cases that could be read
    labelling: LabelSchema
    split: Split
    findings: Sequence[Finding]
    fold_count: int = 1  # how many different splits there are
    pool: Pool = field(default_factory=Pool)

    def cases(self, ids: Sequence[str]) -> list[Case]:
        by_id = {case.id: case for case in self.dataset.cases}
        return [by_id[case] for case in ids]

    @property
    def cohort(self) -> SplitManifest:
        train, val = (
            {case: labelled_digest(self.case_stats[case], self.labelling) for case in ids}
            for ids in (self.split.train, self.split.val)
        )
        return SplitManifest(train=train, val=val, unlabelled=self.pool.digests)

    @property
    def class_shares(self) -> list[float]:
        """How much of the training scans each class fills."""
        cases = [self.case_stats[case] for case in self.split.train]
        voxels = sum(math.prod(stats.shape) for stats in cases)
        return [
            sum(region.voxels for s in cases for region in regions_of(s, target.sources)) / voxels
            for target in self.labelling.classes
        ]

    @property
    def all_cases(self) -> SplitManifest:
        """What every fold is drawn from, with none held out."""
        cases = {case: own for case, own in self.case_stats.items() if case not in self.split.test}
        digests = {case: labelled_digest(own, self.labelling) for case, own in cases.items()}
        return SplitManifest(train=digests, val={})


def cache_folder(config: Config) -> Path:
    return config.output / ".cache" if config.engine.cache == "auto" else config.engine.cache


def mask_reading(config: Config, dataset: Dataset) -> MaskReading:
    """What to take from the masks, by the config or else by dataset.json."""
    classes = declared_classes(config.data, dataset) or {}
    ignore = dataset.ignore if config.data.ignore is None else config.data.ignore
    reading = MaskReading.of(classes.values(), ignore, config.data.align)
    by_value = not classes and has_plain_masks(dataset.cases)
    return replace(reading, by_value=by_value, by_class=sources_by_class(classes))


def new_file_reading(config: Config, source: Plan | None = None) -> FileReading:
    """For a new run. One that fine-tunes `source` reads scans as that model did."""
    reading = source.preprocessing.reading if source else TRUE_READING
    return reading.replace(true_values=True, suv=True) if config.data.suv else reading


def read_cases(
    cases: Sequence[Case],
    read: Callable[[Case], T],
    findings: list[Finding],
    on_event: OnEvent,
    ahead: int = READERS,
) -> Iterator[tuple[Case, T]]:
    """Each case that can be read, with its result. The others add an error to `findings`."""
    with closing(submit_ahead(read, cases, ahead)) as futures:
        for done, case in enumerate(cases, start=1):
            try:
                yield case, next(futures).result()
            except InputError as error:
                remedy = "Or leave it out with data.exclude."
                findings.append(Finding("error", str(error), remedy, case.id))
            on_event(Progress("Reading", done, len(cases)))


def measure_dataset(
    config: Config,
    dataset: Dataset,
    on_event: OnEvent,
    started: Plan | None = None,
    source: Plan | None = None,
) -> DatasetStats:
    """Read every case that has no cached statistics, then check and split them.

    A run that has been `started` reads them as its plan did. A new one may fine-tune a `source`.
    """
    reading, file_reading = mask_reading(config, dataset), new_file_reading(config, source)
    if started:
        by_value = not MaskReading.for_classes(started.labelling, reading.align).uses_names
        reading, file_reading = replace(reading, by_value=by_value), started.preprocessing.reading
    read = partial(
        cached_stats, reading=reading, cache=cache_folder(config), file_reading=file_reading
    )
    unreadable: list[Finding] = []
    measured = read_cases(dataset.cases, read, unreadable, on_event)
    case_stats = {case.id: stats for case, stats in measured}
    checked = check_dataset(config, dataset, case_stats, unreadable)
    return with_measured_pool(config, checked, file_reading, on_event)


def with_measured_pool(
    config: Config, stats: DatasetStats, file_reading: FileReading, on_event: OnEvent
) -> DatasetStats:
    """Read and check the unlabelled scans, and choose those that this split may learn from."""
    dataset, findings = stats.dataset, list(stats.findings)
    if not config.data.unlabelled or not stats.case_stats:
        return stats
    no_masks = MaskReading.of([], None, "world")
    read = partial(
        cached_stats, reading=no_masks, cache=cache_folder(config), file_reading=file_reading
    )
    measured = read_cases(dataset.unlabelled, read, findings, on_event)
    pool_stats = {scan.id: own for scan, own in measured}
    # These only tell who is held out, so one that cannot be read is no error.
    set_aside = {scan.id: own for scan, own in read_cases(dataset.set_aside, read, [], on_event)}
    pool = choose_pool(dataset, stats.case_stats, pool_stats, set_aside, stats.split, config.data)
    findings += check_pool(pool, stats.case_stats, dataset, config.data)
    return replace(stats, pool=pool, findings=findings)


def check_dataset(
    config: Config, dataset: Dataset, case_stats: checks.StatsByCase, unreadable: list[Finding]
) -> DatasetStats:
    """Split the measured cases, and gather all that is wrong without stopping at the first."""
    findings, reading = [*dataset.findings, *unreadable], mask_reading(config, dataset)
    declared = declared_classes(config.data, dataset)
    labelling, overlaps = find_label_schema(
        declared, reading.ignore, case_stats.values(), config.data.missing_labels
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
        findings += check_units(case_stats, config.data, dataset.channels)
        # One name may stand for a 4D file of any number of channels.
        named = len(dataset.channels)
        findings += checks.check_channels(case_stats, named if named > 1 else None)
        findings += checks.check_unwanted(readable, case_stats, labelling, by_user)
        findings += check_labels(readable, case_stats, labelling, bool(declared), config.data)
        findings += check_missing(case_stats, labelling, config.data)
        findings += checks.check_shared_masks(readable, config.data)
        findings += check_outliers(case_stats, config.data, dataset)
        try:
            split = _split(config, dataset, case_stats, labelling)
            findings += check_drawn(case_stats, labelling, split.train)
            if split.train:  # Or none could be read, which is said already.
                findings += checks.check_classes(case_stats, labelling, split)
            findings += _report_patients(dataset, split)
        except InputError as error:
            findings.append(Finding("error", str(error)))
    count = fold_count(_as_dealt(dataset, config.data), config.data.folds)
    return DatasetStats(dataset, case_stats, labelling, split, findings, count)


def refuse_bad_folds(config: Config, stats: DatasetStats) -> None:
    """For cross-validation: raise now what a later fold would raise after hours of training."""
    for fold in range(0 if config.is_one_fold else stats.fold_count):
        own = fold_config(config, fold, stats.fold_count)
        train = _split(own, stats.dataset, stats.case_stats, stats.labelling).train
        refuse_errors(check_drawn(stats.case_stats, stats.labelling, train, f" of fold {fold}"))


def _split(
    config: Config, dataset: Dataset, case_stats: Mapping[str, CaseStats], labelling: LabelSchema
) -> Split:
    present = {case: present_classes(stats, labelling) for case, stats in case_stats.items()}
    data = config.data
    split = split_cases(_as_dealt(dataset, data), present, data.folds, data.fold, data.split_seed)
    sides = (split.train, split.val, split.test)
    usable = {case for case, stats in case_stats.items() if not has_no_annotation(stats, labelling)}
    return Split(*(tuple(case for case in side if case in usable) for side in sides))


def _as_dealt(dataset: Dataset, data: DataConfig) -> Dataset:
    """A run of an earlier release keeps its folds, in which only `data.group` joined cases."""
    if data.split != "legacy":
        return dataset
    column = data.group_column
    cases = (
        replace(case, group=(column and column_value(case, column)) or case.id)
        for case in dataset.cases
    )
    return replace(dataset, cases=tuple(cases))


def _report_patients(dataset: Dataset, split: Split) -> list[Finding]:
    """Only `data.split: legacy` can have parted a patient: any other such split is refused."""
    sides = dict.fromkeys(split.train, "train") | dict.fromkeys(split.val, "val")
    if found := parted_patients(dataset.cases, sides):
        remedy = "For a sound split, train with --restart, and without `data.split: legacy`."
        return [Finding("warning", f"This run keeps its split, which puts {found}.", remedy)]
    return describe_patients(dataset.cases)
