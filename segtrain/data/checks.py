"""What can be wrong with measured data. Each check returns findings, and none raises.

Masks and classes that do not mean the same by a value or a name.

Scans whose values have other units, or corrections, than the training scans have.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from segtrain.config import DataConfig
from segtrain.data.case_stats import (
    AIR_BELOW_HU,
    INTERCEPT_HU,
    CaseStats,
    Intensities,
    intensities,
)
from segtrain.data.classes import has_no_annotation, never_drawn, present_classes
from segtrain.data.discovery.cases import Case
from segtrain.data.images import scale_of
from segtrain.data.masks import PLACEHOLDER, folded
from segtrain.data.splits import Split
from segtrain.errors import Finding, InputError, join_truncated
from segtrain.geometry import Array
from segtrain.plan import LabelSchema, LabelSource, Plan

StatsByCase = Mapping[str, CaseStats]

NUMBERS = re.compile(r"\d+(\.0*)?([,;\s]+\d+)*")
# Among fewer masks, a class that only one of them has is no surprise.
MIN_MASKS_FOR_A_STRAY = 5


def check_reading(case_stats: StatsByCase) -> Iterator[Finding]:
    for case, stats in case_stats.items():
        yield from (Finding("warning", warning, case=case) for warning in stats.warnings)
        yield from (Finding("note", note, case=case) for note in stats.notes)


def check_channels(case_stats: StatsByCase, expected: int | None) -> Iterator[Finding]:
    """With no number `expected`, that of most cases is."""
    counts = Counter(len(stats.channels) for stats in case_stats.values())
    for case, stats in case_stats.items():
        expected = expected or counts.most_common(1)[0][0]
        if len(stats.channels) != expected:
            message = f"The image's number of channels is {len(stats.channels)}, not {expected}."
            yield Finding("error", message, "Mend it, or leave it out with data.exclude.", case)


def check_shared_masks(cases: Sequence[Case], data: DataConfig) -> Iterator[Finding]:
    """One mask for several patients is a wrong pattern, or else a patient who is not known."""
    users = defaultdict(list)
    for case in cases:
        for path in case.paths[len(case.images) :]:
            users[path].append(case)
    shared = [path for path, own in users.items() if len({case.group for case in own}) > 1]
    if shared and data.group != "none":
        names = join_truncated(case.id for case in users[shared[0]])
        others = f" So are {len(shared) - 1} other masks." if len(shared) > 1 else ""
        yield Finding(
            data.doubt,
            f"{shared[0]} is the mask of several patients' cases: {names}.{others}",
            "Correct data.labels, or keep such cases together with data.group. If it is meant, "
            "set `data.group: none`.",
        )


def check_unwanted(
    cases: Sequence[Case], case_stats: StatsByCase, labelling: LabelSchema, chosen_by_user: bool
) -> Iterator[Finding]:
    """Values and ROIs that are in no class: background by choice, or an error in the data."""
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
    present = {n for case in split.train for n in present_classes(case_stats[case], labelling)}
    if not present:
        found = {source for stats in case_stats.values() for source, _ in stats.unwanted}
        held = f" The masks hold {join_truncated(sorted(found, key=str))}." if found else ""
        message = f"No training case has a voxel of any class.{held}"
        yield Finding("error", message, "Check data.labels and data.classes.")
        return
    refused = never_drawn(case_stats, labelling, split.train)
    for number, target in enumerate(labelling.classes):
        if number not in present | refused:
            message = f"No training case has the class {target.name}, so it cannot be learned."
            yield Finding("warning", message, "Check its value or name in data.classes.")
        if labelling.ignore in folded(target.sources):
            message = f"{labelling.ignore} is both data.ignore and a value of {target.name}."
            yield Finding("error", message, "Remove it from one of them.")


def check_labels(
    cases: Sequence[Case],
    case_stats: Mapping[str, CaseStats],
    labelling: LabelSchema,
    declared: bool,
    data: DataConfig,
) -> Iterator[Finding]:
    yield from _check_quotes(cases, case_stats, labelling, data)
    yield from _check_segment_names(case_stats, labelling, data)
    if declared:
        yield from _check_other_values(case_stats, data)
    else:
        yield from _check_found_classes(case_stats, data)


def _classed(stats: CaseStats) -> frozenset[LabelSource]:
    return folded([source for region in stats.regions for source in region.sources])


def _unclassed(stats: CaseStats) -> frozenset[LabelSource]:
    return folded([source for source, _ in stats.unwanted])


def _check_quotes(
    cases: Sequence[Case],
    case_stats: Mapping[str, CaseStats],
    labelling: LabelSchema,
    data: DataConfig,
) -> Iterator[Finding]:
    """A number is a mask's value, and text is a name, even if it spells a number."""
    held = {source for stats in case_stats.values() for source in _classed(stats)}
    values = held.union(*map(_unclassed, case_stats.values()))
    files = {name for c in cases if not isinstance(c.labels, Path) for name in c.labels or ()}
    for target in labelling.classes:
        for source in folded(target.sources) - held:
            if isinstance(source, str) and NUMBERS.fullmatch(source):
                numbers = [int(float(text)) for text in re.split(r"[,;\s]+", source)]
                if values.intersection(numbers):
                    yield Finding(
                        "error",
                        f'{target.name} is "{source}" in data.classes, which as text is the name '
                        "of a segment or a file, and no mask has that name.",
                        f"For the masks' values write {numbers}, without quotes.",
                    )
            elif str(source) in files and str(source) not in target.sources:
                message = f"{target.name} is the value {source}, but the masks are a file a class."
                yield Finding(data.doubt, message, f'For the file, write "{source}" in quotes.')


def _check_segment_names(
    case_stats: Mapping[str, CaseStats], labelling: LabelSchema, data: DataConfig
) -> Iterator[Finding]:
    """Slicer numbers segments as they are made, so by value one may pass for another."""
    targets = {
        folded([target.name]): target
        for target in labelling.classes
        if all(isinstance(source, int) for source in target.sources)
    }
    first_cases: dict[tuple[int, str], str] = {}
    taken: set[LabelSource] = set()
    for case, stats in case_stats.items():
        by_value = _classed(stats) | _unclassed(stats)
        taken |= _classed(stats)
        for value, name in stats.names:
            if value in by_value and not PLACEHOLDER.fullmatch(name):
                first_cases.setdefault((value, name.casefold()), case)
            if (target := targets.get(folded([name]))) and value not in target.sources:
                yield Finding(
                    "error",
                    f"The segment {name} has the value {value}, but the class {target.name} is "
                    f"{join_truncated(target.sources)}.",
                    "Give the segments' names in data.classes, in place of values.",
                    case,
                )
    clashes = [
        f"{name} is {value} in {case}"
        for (value, name), case in sorted(first_cases.items())
        if any(
            (value == other) != (name == its_name) and taken & {value, other}
            for other, its_name in first_cases
        )
    ]
    if clashes:
        yield Finding(
            data.doubt,
            "The masks are read by value, but do not name their values alike: "
            f"{join_truncated(clashes)}.",
            "Give the segments' names in data.classes, in place of values.",
        )


def _check_other_values(case_stats: Mapping[str, CaseStats], data: DataConfig) -> Iterator[Finding]:
    """Masks that share no value with any mask that has a class, as 255 among masks of 1."""
    labelled = [stats for stats in case_stats.values() if stats.regions]
    usual = {source for stats in labelled for source in _classed(stats) | _unclassed(stats)}
    for case, stats in case_stats.items():
        values = sorted(source for source in _unclassed(stats) if isinstance(source, int))
        if labelled and values and not usual.intersection(values) and not stats.regions:
            yield Finding(
                "warning" if data.missing_labels == "absent" else data.doubt,
                f"The mask holds only {join_truncated(values)}, which no mask with a class does, "
                "so it counts as empty.",
                "If that is another value for a class, add it to the class in data.classes. If "
                "the classes are not in this scan, set `data.missing_labels: absent`.",
                case,
            )


def _check_found_classes(
    case_stats: Mapping[str, CaseStats], data: DataConfig
) -> Iterator[Finding]:
    """Classes that look like another spelling of a commoner one, or like a slip of the pen."""
    holders: defaultdict[LabelSource, set[str]] = defaultdict(set)
    for case, stats in case_stats.items():
        for source in _classed(stats):
            holders[source].add(case)
    labelled = {case for cases in holders.values() for case in cases}
    ranked = sorted(holders, key=lambda source: (-len(holders[source]), str(source)))
    for rank, source in enumerate(ranked):
        own = holders[source]
        rivals = [
            other
            for other in ranked[:rank]
            if not own & holders[other] and (other == ranked[0] or own | holders[other] == labelled)
        ]
        if rivals:
            message = f"The mask has the class {source}, which no mask has beside {rivals[0]}."
            remedy = (
                f"If they are one, set data.classes: {{NAME: [{rivals[0]}, {source}]}}. "
                "If not, list both there."
            )
        elif len(own) == 1 and len(labelled) >= MIN_MASKS_FOR_A_STRAY:
            message = f"The mask has the class {source}, which no other mask has."
            remedy = "Mend it, or list the classes that are meant in data.classes."
        else:
            continue
        # Some tools save a binary mask as 1, and others as 255.
        is_one_class = bool(rivals) and {source, rivals[0]} == {1, 255}
        severity = data.doubt if is_one_class else "warning"
        yield from (Finding(severity, message, remedy, case) for case in sorted(own))


def units_by_channel(case_stats: Mapping[str, CaseStats]) -> tuple[tuple[str, ...], ...]:
    """The units that any case has in each channel, the commonest first."""
    columns = zip(*(stats.units for stats in case_stats.values()), strict=False)
    counts = (Counter(filter(None, column)) for column in columns)
    return tuple(tuple(units for units, _ in count.most_common()) for count in counts)


def check_units(
    case_stats: Mapping[str, CaseStats], data: DataConfig, channels: Sequence[str]
) -> Iterator[Finding]:
    """Normalising by scan evens out a scale. One window cannot hold both Bq/ml and SUV."""
    remedy = "Export all alike. For PET in Bq/ml beside SUV, set data.suv: true."
    for number, found in enumerate(units_by_channel(case_stats)):
        name = channels[number] if number < len(channels) else "image"
        window = data.window.get(name) if isinstance(data.window, dict) else data.window
        for case, stats in case_stats.items():
            if (own := stats.units[number]) and own != found[0]:
                message = f"The image's units are {own}, and those of other cases {found[0]}."
                is_other_scale = scale_of(own) != scale_of(found[0])
                if window and is_other_scale and stats.channels[number].modality != "ct":
                    yield Finding("error", f"{message} No data.window fits both.", remedy, case)
                else:
                    yield Finding("warning", message, remedy, case)


def refuse_other_than_hounsfield(image: Array, plan: Plan) -> None:
    """Refuse a (channel, i, j, k) image that a model's window on Hounsfield units cannot hold."""
    for number, channel in enumerate(plan.preprocessing.channels):
        if channel.modality != "ct":
            continue
        found = intensities(image[number])
        if misfits_ct_window(found, plan, number):
            raise InputError(
                f"the scan's {channel.name} runs from {found.low:.4g} to {found.high:.4g}, so it "
                "is not in Hounsfield units, as the model's training scans were. Check that it is "
                f"a CT, and export it with its rescale intercept (often -{INTERCEPT_HU}) applied "
                "once."
            )


def misfits_ct_window(found: Intensities, plan: Plan, number: int) -> bool:
    """Whether the model's channel `number` has a window on Hounsfield units, and these are none."""
    channel, ranges = plan.preprocessing.channels[number], plan.training_range.intensity
    if channel.modality != "ct" or not channel.scaling:
        return False
    if not ranges:  # Of an imported model's training scans, only the window is known.
        return found.lacks_hounsfield(channel.scaling.low, needs_air=False)
    most_low = ranges[number][1]
    return found.lacks_hounsfield(most_low, needs_air=most_low < AIR_BELOW_HU)
