"""Scoring on a data set other than the run's own, as `validate --data` does.

The data's classes and channels are matched to the model's, and each case is checked as it is read.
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
from segtrain.evaluation.scoring import CaseReader, Evaluation, LoadedCase, unmatched_values_warning
from segtrain.events import Note, OnEvent, WarningEvent, WarningLog, announce
from segtrain.inference.training_range import check_new_scan
from segtrain.io import Scan
from segtrain.io.names import volume_suffix
from segtrain.model.model_file import ModelFile
from segtrain.plan import LabelSchema, LabelSource, Plan

SPELLINGS = {"l": "left", "lt": "left", "r": "right", "rt": "right", "tumor": "tumour"}


def other_data_evaluation(
    config: Config, models: Sequence[ModelFile], model_runs: bool, log: WarningLog
) -> tuple[Evaluation, Iterator[LoadedCase]]:
    """Set up the scoring of the data's test cases, or of all its cases if none is marked `test`.

    The models define the classes or, if there are none, the data does. Unless `model_runs`,
    existing masks are scored. The iterator that is returned reads and checks each case once.
    """
    data = _inherit_missing_labels(config.data, models, log)
    dataset = find_labelled_cases(data)
    cases = [case for case in dataset.cases if case.split == "test"] or list(dataset.cases)
    declared = declared_classes(data, dataset)
    reading = mask_reading(config, dataset)
    if models:
        labelling, unscored = _match_classes(models[0].plan.labelling, declared or {}, cases, log)
        ignore = reading.ignore
        if ignore is None:
            ignore = _inherited_ignore(labelling, data, dataset)
        labelling = labelling.replace(ignore=ignore, missing=data.missing_labels or "absent")
        reader = CaseReader(labelling, data.align, unscored=unscored)
        reading = MaskReading.for_classes(labelling, data.align)
    else:  # With no model, the classes have to come from a first pass over all the masks.
        first_pass = read_cases(cases, lambda case: measure_case(case, reading)[0], [], log)
        case_stats = [stats for _, stats in first_pass]
        labelling = find_label_schema(declared, reading.ignore, case_stats, data.missing_labels)[0]
        reader = CaseReader(labelling, data.align)
    plans = [model.plan for model in models] if model_runs else []
    if plans:
        channels = [channel.name for channel in plans[0].preprocessing.channels]
        cases = _match_channels(cases, dataset.channels, channels, log)
        reader = replace(reader, preprocessings=[plan.preprocessing for plan in plans])
    evaluation = Evaluation(cases, reader, {case.id: models for case in cases if plans}, log)
    return evaluation, _read_and_check(evaluation, data, reading, [*dataset.findings], plans)


def _inherit_missing_labels(
    data: DataConfig, models: Sequence[ModelFile], on_event: OnEvent
) -> DataConfig:
    """If the config does not set `data.missing_labels`, use the model's setting."""
    is_inherited = models and "missing_labels" not in data.model_fields_set
    if not is_inherited or models[0].plan.labelling.missing == "absent":
        return data
    on_event(Note("As in training, a class is scored only in the cases where it is annotated."))
    return data.model_copy(update={"missing_labels": "unknown"})


def _inherited_ignore(labelling: LabelSchema, data: DataConfig, dataset: Dataset) -> int | None:
    """The model's ignore value, unless this data uses that value for a class."""
    classes = (*(data.classes or {}).values(), *(dataset.classes or {}).values())
    return None if any(labelling.ignore in sources for sources in classes) else labelling.ignore


def _read_and_check(
    evaluation: Evaluation,
    data: DataConfig,
    reading: MaskReading,
    findings: list[Finding],
    plans: Sequence[Plan],
) -> Iterator[LoadedCase]:
    """Yield each case that can be scored, and check the data set along the way.

    After the first error nothing more is yielded, but the remaining cases are still read, so that
    the `InputError` at the end lists every problem.
    """
    reader, log = evaluation.reader, evaluation.log
    labelling = reader.labelling
    channel_count = len(plans[0].preprocessing.channels) if plans else None
    distinct_plans = {(plan.preprocessing, plan.training_range): plan for plan in plans}.values()
    outliers = {}  # by case: how its scan differs from the training scans

    def read(case: Case) -> tuple[CaseStats, Scan, Regions]:
        scan, modalities = reader.read_scan(case)
        if len(scan.volume.array) == channel_count:
            differences = [
                text
                for plan in distinct_plans
                for text in check_new_scan(scan.volume, modalities, plan)
            ]
            if differences:
                outliers[case.id] = "; ".join(dict.fromkeys(differences))
        regions = read_regions(case.labels, scan, reading)
        return measure_scan(scan, modalities, regions), scan, regions

    case_stats = {}
    channel_errors: list[Finding] = []
    needs_missing_labels = has_other_values = False
    for case, (stats, scan, regions) in read_cases(evaluation.cases, read, findings, log, ahead=1):
        case_stats[case.id] = stats
        if plans:
            channel_errors += check_channels({case.id: stats}, channel_count)
        if regions.unwanted or regions.ignored is not None:
            has_other_values = True
        if data.missing_labels is None and unannotated_classes(stats.drawn, labelling):
            needs_missing_labels = True
        has_error = channel_errors or any(finding.severity == "error" for finding in findings)
        if not (has_error or needs_missing_labels or has_no_annotation(stats, labelling)):
            yield case, scan, reader.reference(regions)
    findings += check_missing(case_stats, labelling, data)
    has_class = any(present_classes(stats, labelling) for stats in case_stats.values())
    if has_other_values and not has_class:
        message = f"The masks are not empty, but none holds {join_truncated(labelling.names)}."
        findings.append(Finding("error", message, "Give their values or names in data.classes."))
    announce([*findings, *channel_errors, *check_reading(case_stats)], log)

    unwanted = {source for stats in case_stats.values() for source, _ in stats.unwanted}
    if unwanted:
        log(WarningEvent(unmatched_values_warning(unwanted)))
    if outliers:
        first = min(outliers)
        count = f"{len(outliers)} of these {len(evaluation.cases)} scans"
        problem = f"{count} are unlike the training scans ({join_truncated(sorted(outliers))})"
        log(WarningEvent(f"{problem}. For example, in {first}, {outliers[first]}."))


def _match_classes(
    labelling: LabelSchema, declared: Classes, cases: Sequence[Case], on_event: OnEvent
) -> tuple[LabelSchema, frozenset[int]]:
    """Find what stands for each of the model's classes in the data's masks.

    If both the model and the data name their classes, they are matched by name alone. Otherwise a
    class is matched by the model's mask values, or by an ROI, segment or file with its name.

    Returns:
        The model's schema with the data's values and names, and the classes that the data lacks.
    """
    matches = [_matching_name(name, declared) for name in labelling.names]
    unmatched = {name: sources for name, sources in declared.items() if name not in matches}
    taken = set()
    if labelling.arrangement == "exclusive":
        taken = {source for name in matches if name for source in declared[name]}
    masks_hold_values = any(
        isinstance(case.labels, Path) and volume_suffix(case.labels) for case in cases
    )
    data_names_its_values = any(map(_is_real_name, declared)) and all(
        isinstance(source, int) for sources in declared.values() for source in sources
    )
    classes, conflicts = [], []
    lacking = set()
    for index, (target, match) in enumerate(zip(labelling.classes, matches, strict=True)):
        if match:
            classes.append(target.replace(sources=tuple(declared[match])))
            continue
        sources: list[LabelSource] = [*target.sources, target.name]
        if masks_hold_values and all(isinstance(source, str) for source in sources):
            sources += labelling.values_of(index)
        sources = [source for source in sources if source not in taken]
        if _is_real_name(target.name):
            values = {source for source in sources if isinstance(source, int)}
            same_value = [name for name in unmatched if values.intersection(unmatched[name])]
            for name in filter(_is_real_name, same_value):
                conflicts.append(f"{target.name} is the data's {name}")
            if data_names_its_values and not same_value:
                sources = [target.name]
                lacking.add(index)
        classes.append(target.replace(sources=tuple(sources)))
    if conflicts or len(lacking) == len(classes):
        raise _class_mismatch_error(labelling, declared, matches, conflicts)
    if lacking:
        names = join_truncated(labelling.names[index] for index in sorted(lacking))
        on_event(Note(f"Not scored, as the data has no class of that name: {names}."))
    return labelling.replace(classes=tuple(classes)), frozenset(lacking)


def _matching_name(name: str, declared: Classes) -> str | None:
    """The data's class with this name, or else the only one whose name has the same words."""
    same = [other for other in declared if folded([other]) == folded([name])]
    same = same or [other for other in declared if _words(other) == _words(name)]
    return same[0] if len(same) == 1 else None


def _words(name: str) -> list[str]:
    """Normalise a class name, so that `kidney_left`, `Left Kidney` and `KidneyL` are equal."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    # Numbers keep their order, which tells `segment 4 5` from `segment 5 4`.
    numbers = [word for word in words if word.isdecimal()]
    return [*sorted(SPELLINGS.get(word, word) for word in words if word not in numbers), *numbers]


def _is_real_name(name: str) -> bool:
    """Whether the name is more than a number or a placeholder such as `class_1`."""
    return not (PLACEHOLDER.fullmatch(name) or name.isdecimal())


def _class_mismatch_error(
    labelling: LabelSchema, declared: Classes, matches: Sequence[str | None], conflicts: list[str]
) -> InputError:
    pairs = (
        f"{name}: {list(declared[match] if match else labelling.values_of(index))}"
        for index, (name, match) in enumerate(zip(labelling.names, matches, strict=True))
    )
    by_value = f" By value alone, {join_truncated(conflicts)}." if conflicts else ""
    return InputError(
        f"the model's classes are {join_truncated(labelling.names)}, and the data's are "
        f"{join_truncated(declared)}.{by_value} Give the data's values for the model's names, as "
        f"in `data.classes: {{{', '.join(pairs)}}}`, and leave out any that the data lacks."
    )


def _match_channels(
    cases: list[Case],
    data_channels: Sequence[str],
    model_channels: Sequence[str],
    on_event: OnEvent,
) -> list[Case]:
    """Reorder each case's image files to match the model's channels."""
    if len(data_channels) != len(model_channels):  # `check_channels` reports this for each case.
        return cases
    order = channel_order(data_channels, model_channels)
    if order == sorted(order):
        return cases
    order_text = join_truncated(model_channels)
    if any(len(case.images) != len(order) for case in cases):
        raise InputError(
            f"the data's files hold the channels {join_truncated(data_channels)}, and the model "
            f"takes them as {order_text}. Save them in that order, or as one file per channel."
        )
    on_event(Note(f"Taking the channels in the model's order: {order_text}."))
    return [replace(c, images=tuple(c.images[index] for index in order)) for c in cases]
