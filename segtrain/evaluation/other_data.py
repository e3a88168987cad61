"""Matching other data's classes and channels to a model's.

Data other than a run's own: its cases for a model, checked as they are read.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from segtrain.config import Config, DataConfig
from segtrain.data.case_stats import CaseStats, measure_case, measure_scan
from segtrain.data.checks import check_channels, check_reading
from segtrain.data.classes import (
    Classes,
    check_missing,
    declared_classes,
    find_label_schema,
    has_no_annotation,
    present_classes,
)
from segtrain.data.dataset_stats import mask_reading, read_cases
from segtrain.data.discovery.cases import Case, Dataset
from segtrain.data.discovery.channel_names import channel_order
from segtrain.data.discovery.finder import find_labelled_cases
from segtrain.data.masks import (
    PLACEHOLDER,
    MaskReading,
    Regions,
    folded,
    read_regions,
    unannotated_classes,
)
from segtrain.errors import Finding, InputError, join_truncated
from segtrain.evaluation.scoring import CaseReader, Evaluation, LoadedCase, in_no_class
from segtrain.events import Note, OnEvent, WarningEvent, WarningLog, announce
from segtrain.inference.training_range import check_new_scan
from segtrain.io import Scan
from segtrain.io.names import volume_suffix
from segtrain.model.model_file import ModelFile
from segtrain.plan import LabelSchema, LabelSource, Plan

SPELLINGS = {"l": "left", "lt": "left", "r": "right", "rt": "right", "tumor": "tumour"}


def match_classes(
    labelling: LabelSchema, declared: Classes, cases: Sequence[Case], on_event: OnEvent
) -> tuple[LabelSchema, frozenset[int]]:
    """The model's classes, each with what stands for it in the data; and those that it lacks.

    Where both sides name their classes, only the names count. Otherwise a class goes by the
    model's values, or as the ROI, segment or file of its name.
    """
    namesakes = [_namesake(name, declared) for name in labelling.names]
    others = {name: own for name, own in declared.items() if name not in namesakes}
    is_exclusive = labelling.arrangement == "exclusive"
    taken = {source for name in namesakes if name and is_exclusive for source in declared[name]}
    holds_values = any(isinstance(c.labels, Path) and volume_suffix(c.labels) for c in cases)
    names_values = any(map(_is_name, declared)) and all(
        isinstance(source, int) for own in declared.values() for source in own
    )
    classes, lacking, disputed = [], set(), []
    for number, (target, namesake) in enumerate(zip(labelling.classes, namesakes, strict=True)):
        sources: list[LabelSource] = [*target.sources, target.name]
        if holds_values and all(isinstance(source, str) for source in sources):
            sources += labelling.values_of(number)
        sources = [source for source in sources if source not in taken]
        if namesake:
            sources = list(declared[namesake])
        elif _is_name(target.name):
            values = {source for source in sources if isinstance(source, int)}
            rivals = [name for name, own in others.items() if values.intersection(own)]
            disputed += [f"{target.name} is the data's {r}" for r in rivals if _is_name(r)]
            if names_values and not rivals:
                sources = [target.name]
                lacking.add(number)
        classes.append(target.replace(sources=tuple(sources)))
    if disputed or len(lacking) == len(classes):
        raise _unmatched(labelling, declared, namesakes, disputed)
    if lacking:
        names = join_truncated(labelling.names[number] for number in sorted(lacking))
        on_event(Note(f"Not scored, as the data has no class of that name: {names}."))
    return labelling.replace(classes=tuple(classes)), frozenset(lacking)


def _namesake(name: str, declared: Classes) -> str | None:
    """The declared class of this name, or else the only one of the same words."""
    same = [other for other in declared if folded([other]) == folded([name])]
    same = same or [other for other in declared if _words(other) == _words(name)]
    return same[0] if len(same) == 1 else None


def _words(name: str) -> list[str]:
    """What `kidney_left`, `Left Kidney` and `KidneyL` have in common."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    # Numbers keep their order, which tells `segment 4 5` from `segment 5 4`.
    numbers = [word for word in words if word.isdecimal()]
    return [*sorted(SPELLINGS.get(word, word) for word in words if word not in numbers), *numbers]


def _is_name(name: str) -> bool:
    return not (PLACEHOLDER.fullmatch(name) or name.isdecimal())


def _unmatched(
    labelling: LabelSchema, declared: Classes, namesakes: Sequence[str | None], disputed: list[str]
) -> InputError:
    pairs = (
        f"{name}: {list(declared[namesake] if namesake else labelling.values_of(number))}"
        for number, (name, namesake) in enumerate(zip(labelling.names, namesakes, strict=True))
    )
    by_value = f" By value alone, {join_truncated(disputed)}." if disputed else ""
    return InputError(
        f"the model's classes are {join_truncated(labelling.names)}, and the data's are "
        f"{join_truncated(declared)}.{by_value} Give the data's values for the model's names, as "
        f"in `data.classes: {{{', '.join(pairs)}}}`, and leave out any that the data lacks."
    )


def match_channels(
    cases: list[Case], given: Sequence[str], wanted: Sequence[str], on_event: OnEvent
) -> list[Case]:
    """The cases, with their images in the order of the model's channels."""
    order = channel_order(given, wanted) if len(given) == len(wanted) else []
    if order == sorted(order):
        return cases
    if any(len(case.images) != len(order) for case in cases):
        raise InputError(
            f"the data's files hold the channels {join_truncated(given)}, "
            "and the model takes them as "
            f"{join_truncated(wanted)}. Save them in that order, or as a file each."
        )
    on_event(Note(f"Taking the channels in the model's order: {join_truncated(wanted)}."))
    return [replace(c, images=tuple(c.images[index] for index in order)) for c in cases]


def other_data_evaluation(
    config: Config, models: Sequence[ModelFile], model_runs: bool, log: WarningLog
) -> tuple[Evaluation, Iterator[LoadedCase]]:
    """Of the data's test cases, or else all; and an iterator that reads and checks each once.

    The classes are those of the `models`, if there are any. Without `model_runs` that is all
    they give, and another tool's masks are scored.
    """
    data = _with_models_missing_labels(config.data, models, log)
    dataset = find_labelled_cases(data)
    cases = [case for case in dataset.cases if case.split == "test"] or list(dataset.cases)
    declared, reading = declared_classes(data, dataset), mask_reading(config, dataset)
    if models:
        labelling, unscored = match_classes(models[0].plan.labelling, declared or {}, cases, log)
        ignore = reading.ignore
        if ignore is None:
            ignore = _inherited_ignore(labelling, data, dataset)
        labelling = labelling.replace(ignore=ignore, missing=data.missing_labels or "absent")
        reader = CaseReader(labelling, data.align, unscored=unscored)
        reading = MaskReading.for_classes(labelling, data.align)
    else:  # With no model, only a first pass over all the masks can say what the classes are.
        first_pass = read_cases(cases, lambda case: measure_case(case, reading)[0], [], log)
        case_stats = [stats for _, stats in first_pass]
        labelling = find_label_schema(declared, reading.ignore, case_stats, data.missing_labels)[0]
        reader = CaseReader(labelling, data.align)
    plans = [model.plan for model in models] if model_runs else []
    if plans:
        channels = [channel.name for channel in plans[0].preprocessing.channels]
        cases = match_channels(cases, dataset.channels, channels, log)
        reader = replace(reader, preprocessings=[plan.preprocessing for plan in plans])
    evaluation = Evaluation(cases, reader, {case.id: models for case in cases if plans}, log)
    return evaluation, _checked(evaluation, data, reading, [*dataset.findings], plans)


def _with_models_missing_labels(
    data: DataConfig, models: Sequence[ModelFile], on_event: OnEvent
) -> DataConfig:
    """Data that do not say what a missing label means are read as the model's own were."""
    is_inherited = models and "missing_labels" not in data.model_fields_set
    if not is_inherited or models[0].plan.labelling.missing == "absent":
        return data
    on_event(Note("As in training, a class is scored only in the cases where it was drawn."))
    return data.model_copy(update={"missing_labels": "unknown"})


def _inherited_ignore(labelling: LabelSchema, data: DataConfig, dataset: Dataset) -> int | None:
    """The model's value for unlabelled voxels, unless this data has a class of that value."""
    classes = (*(data.classes or {}).values(), *(dataset.classes or {}).values())
    return None if any(labelling.ignore in sources for sources in classes) else labelling.ignore


def _checked(
    evaluation: Evaluation,
    data: DataConfig,
    reading: MaskReading,
    findings: list[Finding],
    plans: Sequence[Plan],
) -> Iterator[LoadedCase]:
    """After an error it yields no more, reads on, and raises one that lists every problem."""
    reader, labelling, log = evaluation.reader, evaluation.reader.labelling, evaluation.log
    channels = len(plans[0].preprocessing.channels) if plans else None
    distinct = {(plan.preprocessing, plan.training_range): plan for plan in plans}.values()
    case_stats, unlike, is_undecided, has_others = {}, {}, False, False

    def read(case: Case) -> tuple[CaseStats, Scan, Regions]:
        scan, modalities = reader.read_scan(case)
        if len(scan.volume.array) == channels:
            found = [t for own in distinct for t in check_new_scan(scan.volume, modalities, own)]
            if found:
                unlike[case.id] = "; ".join(dict.fromkeys(found))
        regions = read_regions(case.labels, scan, reading)
        return measure_scan(scan, modalities, regions), scan, regions

    unfit: list[Finding] = []
    for case, (stats, scan, regions) in read_cases(evaluation.cases, read, findings, log, ahead=1):
        case_stats[case.id] = stats
        if plans:
            unfit += check_channels({case.id: stats}, channels)
        if regions.unwanted or regions.ignored is not None:
            has_others = True
        if data.missing_labels is None and unannotated_classes(stats.drawn, labelling):
            is_undecided = True
        if unfit or is_undecided or any(finding.severity == "error" for finding in findings):
            continue
        if not has_no_annotation(stats, labelling):
            yield case, scan, reader.reference(regions)
    findings += check_missing(case_stats, labelling, data)
    if has_others and not any(present_classes(stats, labelling) for stats in case_stats.values()):
        message = f"The masks are not empty, but none holds {join_truncated(labelling.names)}."
        findings.append(Finding("error", message, "Give their values or names in data.classes."))
    announce([*findings, *unfit, *check_reading(case_stats)], log)

    unwanted = {source for stats in case_stats.values() for source, _ in stats.unwanted}
    if unwanted:
        log(WarningEvent(in_no_class(unwanted)))
    if unlike:
        first = min(unlike)
        count = f"{len(unlike)} of these {len(evaluation.cases)} scans"
        found = f"{count} are unlike the training scans ({join_truncated(sorted(unlike))})"
        log(WarningEvent(f"{found}. As for {first}, {unlike[first]}."))
