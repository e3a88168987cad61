"""The label schema: which classes there are, how they nest or overlap, and their output values.

The checks for partially annotated data sets, in which some cases lack some classes, are here too.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from segtrain.config import DataConfig
from segtrain.data.case_stats import CaseStats, RegionStats
from segtrain.data.discovery.cases import Dataset
from segtrain.data.masks import folded, unannotated_classes, unknown_classes
from segtrain.errors import Finding, join_truncated
from segtrain.hashing import json_digest
from segtrain.plan import Arrangement, LabelSchema, LabelSource, MissingLabels, Target

Classes = Mapping[str, Sequence[LabelSource]]
# When classes are outlined separately, neighbours overlap slightly and an inner class sticks out
# of its outer one. An overlap or an excess of up to this share of a class is taken as accidental.
OVERLAP_TOLERANCE = 0.05
MAX_LISTED_CLASSES = 10


def declared_classes(data: DataConfig, dataset: Dataset) -> Classes | None:
    """Return the config's classes, which may use dataset.json's names, or else dataset.json's."""
    if data.classes is None:
        return dataset.classes
    known = {folded([name]): values for name, values in (dataset.classes or {}).items()}
    return {
        name: [value for source in sources for value in known.get(folded([source]), [source])]
        for name, sources in data.classes.items()
    }


def find_label_schema(
    declared: Classes | None,
    ignore: int | None,
    case_stats: Collection[CaseStats],
    missing: MissingLabels | None = None,
) -> tuple[LabelSchema, list[Finding]]:
    """Build the schema of the declared classes, or else of those that occur in the masks.

    The masks decide whether the classes are exclusive, nested or overlapping. The findings warn
    of overlaps that are small enough to be taken as accidents.
    """
    voxels: Counter[tuple[LabelSource, ...]] = Counter()  # by combination of values or ROIs
    for stats in case_stats:
        for region in stats.regions:
            voxels[region.sources] += region.voxels
    classes = declared or _infer_classes(voxels)
    names = list(classes)
    sources = [tuple(classes[name]) for name in names]
    by_value = all(isinstance(source, int) for source in itertools.chain(*sources))
    if by_value:
        # Declared values define the nesting, even those that occur in no mask.
        voxels.update((value,) for value in itertools.chain(*sources))

    parts = [{part for part in voxels if folded(part) & folded(wanted)} for wanted in sources]
    inside: list[list[int]] = [[] for _ in names]
    findings = []
    overlapping = False
    for first, second in itertools.combinations(range(len(names)), 2):
        shared = sum(voxels[part] for part in parts[first] & parts[second])
        if not shared:
            continue
        sizes = {n: sum(voxels[part] for part in parts[n]) for n in (first, second)}
        if missing == "unknown":  # Only cases in which both are annotated can show nesting.
            sizes[first] -= _voxels_without(sources[first], sources[second], case_stats)
            sizes[second] -= _voxels_without(sources[second], sources[first], case_stats)
        outer, inner = sorted(sizes, key=sizes.__getitem__, reverse=True)
        # Classes that share a value overlap by design. Only outlines overlap by accident.
        slack = 0 if folded(sources[outer]) & folded(sources[inner]) else OVERLAP_TOLERANCE
        if (1 - slack) * sizes[inner] <= shared < (1 - slack) * sizes[outer]:
            inside[inner].append(outer)
        elif shared > slack * sizes[inner]:
            overlapping = True
        else:
            earlier, later = names[first], names[second]
            message = f"{earlier} and {later} overlap in {shared} voxels, which go to {later}."
            findings.append(Finding("warning", message, "Reorder data.classes to change that."))

    values = _declared_values(sources, inside) if by_value else _segment_values(sources, case_stats)
    arrangement: Arrangement = "nested" if any(inside) else "exclusive"
    if overlapping or len(set(values)) < len(values):
        arrangement = "overlapping"
        inside = [[] for _ in names]
        findings = []
    targets = tuple(
        Target(name=name, sources=sources[n], value=values[n], inside=tuple(inside[n]))
        for n, name in enumerate(names)
    )
    labelling = LabelSchema(
        classes=targets, arrangement=arrangement, ignore=ignore, missing=missing or "absent"
    )
    return labelling, findings


def _infer_classes(combinations: Collection[tuple[LabelSource, ...]]) -> Classes:
    """Make a class of each mask value, and then of each name."""
    distinct = {folded([source]): source for source in itertools.chain(*combinations)}.values()
    values = sorted(source for source in distinct if isinstance(source, int))
    names = sorted((source for source in distinct if isinstance(source, str)), key=str.casefold)
    return {**{f"class_{value}": [value] for value in values}, **{name: [name] for name in names}}


def _voxels_without(
    sources: Collection[LabelSource],
    other: Collection[LabelSource],
    case_stats: Collection[CaseStats],
) -> int:
    """Count a class's voxels in the cases where the `other` class was not annotated."""
    cases = (s for s in case_stats if s.drawn is not None and not folded(s.drawn) & folded(other))
    return sum(region.voxels for stats in cases for region in regions_of(stats, sources))


def _declared_values(sources: list[tuple[LabelSource, ...]], inside: list[list[int]]) -> list[int]:
    """Choose each class's output value: the first of its values that no inner class has."""
    values = []
    for number, candidates in enumerate(sources):
        inner = [n for n, outer in enumerate(inside) if number in outer]
        taken = {source for n in inner for source in sources[n]}
        values.append(int(next((s for s in candidates if s not in taken), candidates[0])))
    return values


def _segment_values(
    sources: list[tuple[LabelSource, ...]], case_stats: Collection[CaseStats]
) -> list[int]:
    """Choose named classes' output values: those in the NRRD masks if all agree, or else 1 to N."""
    segments = {(value, folded([name])) for stats in case_stats for value, name in stats.names}
    values: list[int] = []
    for class_sources in sources:
        candidates = {value for value, name in segments if name <= folded(class_sources)}
        if len(candidates) == 1:
            values += candidates
    return values if len(set(values)) == len(sources) else list(range(1, len(sources) + 1))


def regions_of(stats: CaseStats, sources: Collection[LabelSource]) -> list[RegionStats]:
    """Return a case's regions that have any of these mask values or names."""
    wanted = folded(sources)
    return [region for region in stats.regions if wanted & folded(region.sources)]


def present_classes(stats: CaseStats, labelling: LabelSchema) -> frozenset[int]:
    """Return the numbers of the classes that have voxels in a case."""
    in_mask = folded([source for region in stats.regions for source in region.sources])
    present = frozenset(n for n, c in enumerate(labelling.classes) if in_mask & folded(c.sources))
    return present - unknown_classes(stats.drawn, labelling)


def has_no_annotation(stats: CaseStats, labelling: LabelSchema) -> bool:
    """Whether every class is unknown in a case, so that nothing can be learned from it."""
    return 0 < len(labelling.classes) == len(unknown_classes(stats.drawn, labelling))


def labelled_digest(stats: CaseStats, labelling: LabelSchema) -> str:
    """Hash a case's image, its mask, and the set of classes that are unknown in it.

    That set matters because adding an empty mask file changes no voxel, but makes a class known.
    """
    unknown = unknown_classes(stats.drawn, labelling)
    return json_digest([stats.digest, sorted(unknown)]) if unknown else stats.digest


def never_annotated(
    case_stats: Mapping[str, CaseStats], labelling: LabelSchema, cases: Collection[str]
) -> frozenset[int]:
    """Return the classes that are unknown in every one of these cases."""
    unknown = (unknown_classes(case_stats[case].drawn, labelling) for case in cases)
    candidates = range(len(labelling.classes) if labelling.missing == "unknown" else 0)
    return frozenset(candidates).intersection(*unknown)


def check_annotated(
    case_stats: Mapping[str, CaseStats],
    labelling: LabelSchema,
    train: Collection[str],
    place: str = "",
) -> Iterator[Finding]:
    """Refuse classes that no training case annotates: the network could predict them anywhere."""
    for number in sorted(never_annotated(case_stats, labelling, train)):
        others = [
            c for c in case_stats if number not in never_annotated(case_stats, labelling, [c])
        ]
        remedy = "Check its name in data.classes, or remove it from there."
        if others:
            remedy = (
                f"It is annotated only in {join_truncated(others)}. Annotate it in more cases, or "
                "leave it out of data.classes."
            )
        name = labelling.names[number]
        problem = f"No training case{place} has the class {name} annotated"
        yield Finding("error", f"{problem}, so it cannot be learned.", remedy)


def check_missing(
    case_stats: Mapping[str, CaseStats], labelling: LabelSchema, data: DataConfig
) -> Iterator[Finding]:
    """Require `data.missing_labels` where it matters, and report the effects of `unknown`."""
    if data.missing_labels is None:
        yield from _require_missing_labels(case_stats, labelling)
    if data.missing_labels != "unknown":
        return
    unannotated = [
        case for case, stats in case_stats.items() if has_no_annotation(stats, labelling)
    ]
    if unannotated:
        yield Finding(
            "warning" if len(unannotated) < len(case_stats) else "error",
            f"Left out for having none of the classes annotated: {join_truncated(unannotated)}.",
            "If they are there under other names, add those to data.classes.",
        )
    if case_stats and all(stats.drawn is None for stats in case_stats.values()):
        yield Finding(
            "warning",
            "data.missing_labels: unknown changes nothing here. The masks are label maps, which "
            "cannot tell a class that is absent from one that was not annotated.",
            "Save a file for each class that was annotated, and put {class} in data.labels.",
        )
    yield from _check_empty(case_stats, labelling)
    for number, target in enumerate(labelling.classes):
        incomplete = _cases_lacking_parts(case_stats, labelling, number)
        if incomplete:
            yield Finding(
                data.doubt,
                f"{target.name} has only some of its parts ({join_truncated(target.sources)}) in "
                f"{join_truncated(incomplete)}, so the others would count as absent there.",
                "Make each part a class in data.classes, or leave the cases out with data.exclude.",
            )


def _require_missing_labels(
    case_stats: Mapping[str, CaseStats], labelling: LabelSchema
) -> Iterator[Finding]:
    """Report classes that some cases have no file, ROI or segment for, which is ambiguous."""
    unannotated = {
        case: unannotated_classes(stats.drawn, labelling) for case, stats in case_stats.items()
    }
    listed = []
    for number, name in enumerate(labelling.names):
        without = [case for case, classes in unannotated.items() if number in classes]
        incomplete = _cases_lacking_parts(case_stats, labelling, number)
        if without and len(without) == len(case_stats):
            listed.append(f"{name} in every case (check its name in data.classes)")
        elif without:
            listed.append(f"{name} in {join_truncated(without, 3)}")
        elif incomplete:
            listed.append(f"a part of {name} in {join_truncated(incomplete, 3)}")
    if listed:
        if len(listed) > MAX_LISTED_CLASSES:
            listed[MAX_LISTED_CLASSES:] = [f"and {len(listed) - MAX_LISTED_CLASSES} more classes"]
        yield Finding(
            "error",
            f"There is no file, ROI or segment for {'; '.join(listed)}.",
            "Set `data.missing_labels: unknown` if it was just not annotated there, or "
            "`data.missing_labels: absent` if it is not in the scan.",
        )


def _check_empty(case_stats: Mapping[str, CaseStats], labelling: LabelSchema) -> Iterator[Finding]:
    """Report empty ROIs. A planning system's template leaves one for each unannotated organ."""
    empty = defaultdict(list)
    for case, stats in case_stats.items():
        if stats.drawn is not None:
            known = set(range(len(labelling.classes))) - unknown_classes(stats.drawn, labelling)
            for number in known - present_classes(stats, labelling):
                empty[number].append(case)
    for number, cases in sorted(empty.items()):
        yield Finding(
            "note",
            f"{labelling.names[number]} is empty in {join_truncated(cases)}, so it counts as "
            "absent there.",
            "If it was just not annotated, remove its file, ROI or segment.",
        )


def _cases_lacking_parts(
    case_stats: Mapping[str, CaseStats], labelling: LabelSchema, number: int
) -> list[str]:
    """Return the cases that annotate only some of the parts of class `number`.

    A class's names may be its parts, or alternative spellings. They are taken as parts if some case
    has several of them.
    """
    sources = folded(labelling.classes[number].sources)
    # An outer class's outline contains the inner classes, whether or not they are annotated.
    inner = folded([s for c in labelling.classes if number in c.inside for s in c.sources])
    parts = {
        case: (folded(stats.drawn) & sources) - inner
        for case, stats in case_stats.items()
        if len(sources) > 1
        and stats.drawn is not None
        and number not in unannotated_classes(stats.drawn, labelling)
    }
    combinations = set(parts.values())
    return [case for case, names in parts.items() if any(names < other for other in combinations)]
