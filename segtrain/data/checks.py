"""Checks on measured cases: their channels, their labels and the units of their values.

Each `check_` function yields findings instead of raising, so that one pass reports every problem.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from segtrain.config import DataConfig
from segtrain.data.case_stats import (
    AIR_BELOW_HU,
    INTERCEPT_HU,
    CaseStats,
    Intensities,
    intensities,
)
from segtrain.data.classes import has_no_annotation, never_annotated, present_classes
from segtrain.data.discovery.cases import Case
from segtrain.data.images import base_units
from segtrain.data.masks import PLACEHOLDER, folded
from segtrain.data.splits import Split
from segtrain.errors import Finding, InputError, join_truncated
from segtrain.geometry import Array
from segtrain.plan import LabelSchema, LabelSource, Plan

StatsByCase = Mapping[str, CaseStats]

FIX_OR_EXCLUDE = "Fix it, or leave it out with data.exclude."
USE_NAMES = "Give the segments' names in data.classes, in place of values."
NUMBERS = re.compile(r"\d+(\.0*)?([,;\s]+\d+)*")
# With fewer masks than this, it is not suspicious that only one of them has a class.
MIN_MASKS_TO_SUSPECT_A_CLASS = 5


def check_reading(case_stats: StatsByCase) -> Iterator[Finding]:
    """Report the warnings and notes that came up while each case was read."""
    for case, stats in case_stats.items():
        yield from (Finding("warning", warning, case=case) for warning in stats.warnings)
        yield from (Finding("note", note, case=case) for note in stats.notes)


def check_channels(case_stats: StatsByCase, expected: int | None) -> Iterator[Finding]:
    """Check that each case has `expected` channels, or by default as many as most cases have."""
    counts = Counter(len(stats.channels) for stats in case_stats.values())
    for case, stats in case_stats.items():
        expected = expected or counts.most_common(1)[0][0]
        if len(stats.channels) != expected:
            message = f"The image's number of channels is {len(stats.channels)}, not {expected}."
            yield Finding("error", message, FIX_OR_EXCLUDE, case)


def check_shared_masks(cases: Sequence[Case], data: DataConfig) -> Iterator[Finding]:
    """Report a mask that several patients share: either the pattern or the grouping is wrong."""
    cases_by_mask = defaultdict(list)
    for case in cases:
        for path in case.paths[len(case.images) :]:
            cases_by_mask[path].append(case)
    shared = [
        path for path, sharing in cases_by_mask.items() if len({case.group for case in sharing}) > 1
    ]
    if shared and data.group != "none":
        names = join_truncated(case.id for case in cases_by_mask[shared[0]])
        others = f" So are {len(shared) - 1} other masks." if len(shared) > 1 else ""
        yield Finding(
            data.doubt,
            f"{shared[0]} is the mask of several patients' cases: {names}.{others}",
            "Correct data.labels, or keep such cases together with data.group. If this is "
            "intended, set `data.group: none`.",
        )


def check_unwanted(
    cases: Sequence[Case], case_stats: StatsByCase, labelling: LabelSchema, chosen_by_user: bool
) -> Iterator[Finding]:
    """Report mask values and ROIs that belong to no class.

    If the user listed the classes, these are background. Otherwise they are errors in the data.
    """
    sources = [source for target in labelling.classes for source in target.sources]
    if chosen_by_user:
        unwanted = {source for stats in case_stats.values() for source, _ in stats.unwanted}
        if unwanted:
            listed = join_truncated(sorted(unwanted, key=lambda s: (isinstance(s, str), s)))
            yield Finding("note", f"Not in data.classes, and so background: {listed}.")
        for name, stats in case_stats.items():
            rois = [source for source, _ in stats.unwanted if isinstance(source, str)]
            if rois and not stats.regions and not has_no_annotation(stats, labelling):
                message = (
                    f"No ROI is {join_truncated(sources)}, so the mask is empty. "
                    f"It has {join_truncated(rois)}."
                )
                yield Finding("warning", message, "Add other spellings to data.classes.", name)
        return
    known = join_truncated(f"{target.name}={target.value}" for target in labelling.classes)
    for case in cases:
        for value, voxels in case_stats[case.id].unwanted:
            yield Finding(
                "error",
                f"{case.labels} holds the value {value} ({voxels} voxels), which is in no class.",
                f"The classes are {known}. Add it to data.classes or set data.ignore: {value}.",
                case.id,
            )


def check_classes(
    case_stats: StatsByCase, labelling: LabelSchema, split: Split
) -> Iterator[Finding]:
    """Check that each class occurs in the training cases, and does not use the ignored value."""
    present = {n for case in split.train for n in present_classes(case_stats[case], labelling)}
    if not present:
        unwanted = {source for stats in case_stats.values() for source, _ in stats.unwanted}
        hint = f" The masks hold {join_truncated(sorted(unwanted, key=str))}." if unwanted else ""
        message = f"No training case has a voxel of any class.{hint}"
        yield Finding("error", message, "Check data.labels and data.classes.")
        return
    # `check_annotated` reports these.
    unannotated = never_annotated(case_stats, labelling, split.train)
    for number, target in enumerate(labelling.classes):
        if number not in present | unannotated:
            message = f"No training case has the class {target.name}, so it cannot be learned."
            yield Finding("warning", message, "Check its value or name in data.classes.")
        if labelling.ignore in folded(target.sources):
            message = f"{labelling.ignore} is both data.ignore and a value of {target.name}."
            yield Finding("error", message, "Remove it from one of them.")


def check_labels(
    cases: Sequence[Case],
    case_stats: StatsByCase,
    labelling: LabelSchema,
    declared: bool,
    data: DataConfig,
) -> Iterator[Finding]:
    """Check that all masks and the classes mean the same thing by each value and name."""
    yield from _check_quotes(cases, case_stats, labelling, data)
    yield from _check_segment_names(case_stats, labelling, data)
    if declared:
        yield from _check_other_values(case_stats, data)
    else:
        yield from _check_inferred_classes(case_stats, data)


def _sources_in_classes(stats: CaseStats) -> frozenset[LabelSource]:
    return folded([source for region in stats.regions for source in region.sources])


def _sources_in_no_class(stats: CaseStats) -> frozenset[LabelSource]:
    return folded([source for source, _ in stats.unwanted])


def _all_sources(stats: CaseStats) -> frozenset[LabelSource]:
    return _sources_in_classes(stats) | _sources_in_no_class(stats)


def _check_quotes(
    cases: Sequence[Case],
    case_stats: StatsByCase,
    labelling: LabelSchema,
    data: DataConfig,
) -> Iterator[Finding]:
    """Catch wrong quoting in data.classes, where 1 is a mask value and "1" is a name."""
    matched = {source for stats in case_stats.values() for source in _sources_in_classes(stats)}
    values = matched.union(*map(_sources_in_no_class, case_stats.values()))
    files = {name for case in cases if isinstance(case.labels, Mapping) for name in case.labels}
    for target in labelling.classes:
        for source in folded(target.sources) - matched:
            if isinstance(source, str) and NUMBERS.fullmatch(source):
                numbers = [int(float(text)) for text in re.split(r"[,;\s]+", source)]
                if values.intersection(numbers):
                    yield Finding(
                        "error",
                        f'{target.name} is "{source}" in data.classes. In quotes, that is the '
                        "name of a segment or a file, and no mask has that name.",
                        f"For the masks' values write {numbers}, without quotes.",
                    )
            elif str(source) in files and str(source) not in target.sources:
                message = f"{target.name} is the value {source}, but each class has its own file."
                yield Finding(data.doubt, message, f'For the file, write "{source}" in quotes.')


def _check_segment_names(
    case_stats: StatsByCase, labelling: LabelSchema, data: DataConfig
) -> Iterator[Finding]:
    """Check that classes given by value refer to the same segment in every mask.

    3D Slicer numbers segments in the order of their creation, which may differ between cases.
    """
    targets = {
        folded([target.name]): target
        for target in labelling.classes
        if all(isinstance(source, int) for source in target.sources)
    }
    first_cases: dict[tuple[int, str], str] = {}
    in_classes: set[LabelSource] = set()
    for case, stats in case_stats.items():
        in_mask = _all_sources(stats)
        in_classes |= _sources_in_classes(stats)
        for value, name in stats.names:
            if value in in_mask and not PLACEHOLDER.fullmatch(name):
                first_cases.setdefault((value, name.casefold()), case)
            target = targets.get(folded([name]))
            if target and value not in target.sources:
                yield Finding(
                    "error",
                    f"The segment {name} has the value {value}, but the class {target.name} is "
                    f"{join_truncated(target.sources)}.",
                    USE_NAMES,
                    case,
                )
    clashes = []
    for (value, name), case in sorted(first_cases.items()):
        for other_value, other_name in first_cases:
            is_inconsistent = (value == other_value) != (name == other_name)
            if is_inconsistent and in_classes & {value, other_value}:
                clashes.append(f"{name} is {value} in {case}")
                break
    if clashes:
        yield Finding(
            data.doubt,
            "The masks are read by value, but they give their values different names: "
            f"{join_truncated(clashes)}.",
            USE_NAMES,
        )


def _check_other_values(case_stats: StatsByCase, data: DataConfig) -> Iterator[Finding]:
    """Report masks that count as empty because of their values, such as 255 among masks of 1."""
    labelled = [stats for stats in case_stats.values() if stats.regions]
    usual = {source for stats in labelled for source in _all_sources(stats)}
    for case, stats in case_stats.items():
        values = sorted(source for source in _sources_in_no_class(stats) if isinstance(source, int))
        if labelled and values and not usual.intersection(values) and not stats.regions:
            yield Finding(
                "warning" if data.missing_labels == "absent" else data.doubt,
                f"The mask holds only {join_truncated(values)}, so it counts as empty. No mask "
                "that contains a class has these values.",
                "If that is another value for a class, add it to the class in data.classes. If "
                "the classes are not in this scan, set `data.missing_labels: absent`.",
                case,
            )


def _check_inferred_classes(case_stats: StatsByCase, data: DataConfig) -> Iterator[Finding]:
    """Report inferred classes that look like a commoner class's other spelling, or a mistake.

    Two classes that never occur in the same mask may well be one.
    """
    cases_with: defaultdict[LabelSource, set[str]] = defaultdict(set)
    for case, stats in case_stats.items():
        for source in _sources_in_classes(stats):
            cases_with[source].add(case)
    labelled = {case for cases in cases_with.values() for case in cases}
    ranked = sorted(cases_with, key=lambda source: (-len(cases_with[source]), str(source)))
    for rank, source in enumerate(ranked):
        cases = cases_with[source]
        synonyms = [
            other
            for other in ranked[:rank]
            if not cases & cases_with[other]
            and (other == ranked[0] or cases | cases_with[other] == labelled)
        ]
        if synonyms:
            message = f"The mask has the class {source}, which never occurs with {synonyms[0]}."
            remedy = (
                "If they are the same class, set data.classes: "
                f"{{NAME: [{synonyms[0]}, {source}]}}. If not, list both there."
            )
        elif len(cases) == 1 and len(labelled) >= MIN_MASKS_TO_SUSPECT_A_CLASS:
            message = f"The mask has the class {source}, which no other mask has."
            remedy = "Fix it, or list the intended classes in data.classes."
        else:
            continue
        # Some tools save a binary mask as 1, and others as 255.
        is_one_class = bool(synonyms) and {source, synonyms[0]} == {1, 255}
        severity = data.doubt if is_one_class else "warning"
        yield from (Finding(severity, message, remedy, case) for case in sorted(cases))


def units_by_channel(case_stats: StatsByCase) -> tuple[tuple[str, ...], ...]:
    """Return the units that occur in each channel, the most common first."""
    columns = zip(*(stats.units for stats in case_stats.values()), strict=False)
    counts = (Counter(filter(None, column)) for column in columns)
    return tuple(tuple(units for units, _ in count.most_common()) for count in counts)


def check_units(
    case_stats: StatsByCase, data: DataConfig, channels: Sequence[str]
) -> Iterator[Finding]:
    """Report cases whose units differ from the most common ones.

    This is an error with a fixed window, which cannot fit both Bq/ml and SUV. Otherwise it is a
    warning, because normalising each scan on its own removes the difference in scale.
    """
    remedy = "Export all in the same units. For PET in both Bq/ml and SUV, set data.suv: true."
    for number, ranked in enumerate(units_by_channel(case_stats)):
        name = channels[number] if number < len(channels) else "image"
        window = data.window_of(name)
        for case, stats in case_stats.items():
            units = stats.units[number]
            if units and units != ranked[0]:
                message = f"The image's units are {units}, and those of other cases {ranked[0]}."
                is_other_scale = base_units(units) != base_units(ranked[0])
                if window and is_other_scale and stats.channels[number].modality != "ct":
                    yield Finding("error", f"{message} No data.window fits both.", remedy, case)
                else:
                    yield Finding("warning", message, remedy, case)


def require_hounsfield_units(image: Array, plan: Plan) -> None:
    """Raise if a model needs Hounsfield units, and this (channel, i, j, k) image is not in them."""
    for number, channel in enumerate(plan.preprocessing.channels):
        if channel.modality != "ct":
            continue
        values = intensities(image[number])
        if mismatches_ct_window(values, plan, number):
            raise InputError(
                f"the scan's {channel.name} runs from {values.low:.4g} to {values.high:.4g}, so "
                "it is not in Hounsfield units, as the model's training scans were. Check that it "
                f"is a CT, and export it with its rescale intercept (often -{INTERCEPT_HU}) "
                "applied once."
            )


def mismatches_ct_window(values: Intensities, plan: Plan, number: int) -> bool:
    """Whether the model's channel `number` has a CT window, but `values` are in other units."""
    channel, ranges = plan.preprocessing.channels[number], plan.training_range.intensity
    if channel.modality != "ct" or not channel.scaling:
        return False
    if not ranges:  # An imported model records its window, but not its training scans' range.
        return values.lacks_hounsfield(channel.scaling.low, needs_air=False)
    highest_low = ranges[number][1]
    return values.lacks_hounsfield(highest_low, needs_air=highest_low < AIR_BELOW_HU)
