"""Which classes there are, how they lie to one another, and what values predictions carry.

Classes that are drawn in only some cases: what that leaves out, and what it would teach.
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
# Drawn one by one, neighbours overlap a little, and an inner class pokes out a little.
SLIVER_SHARE = 0.05

MOST_LISTED = 10


def declared_classes(data: DataConfig, dataset: Dataset) -> Classes | None:
    """The config's classes, or dataset.json's. The config may use dataset.json's names."""
    if data.classes is None:
        return dataset.classes
    known = {folded([name]): values for name, values in (dataset.classes or {}).items()}
    return {
        name: [value for source in sources for value in known.get(folded([source]), [source])]
        for name, sources in data.classes.items()
    }


def regions_of(stats: CaseStats, sources: Collection[LabelSource]) -> list[RegionStats]:
    wanted = folded(sources)
    return [region for region in stats.regions if wanted & folded(region.sources)]


def present_classes(stats: CaseStats, labelling: LabelSchema) -> frozenset[int]:
    """The numbers of the classes that a case holds."""
    found = folded([source for region in stats.regions for source in region.sources])
    held = frozenset(n for n, c in enumerate(labelling.classes) if found & folded(c.sources))
    return held - unknown_classes(stats.drawn, labelling)


def has_no_annotation(stats: CaseStats, labelling: LabelSchema) -> bool:
    return 0 < len(labelling.classes) == len(unknown_classes(stats.drawn, labelling))


def labelled_digest(stats: CaseStats, labelling: LabelSchema) -> str:
    """Of all that a case teaches. An empty file changes no voxel, but makes a class known."""
    unknown = unknown_classes(stats.drawn, labelling)
    return json_digest([stats.digest, sorted(unknown)]) if unknown else stats.digest


def find_label_schema(
    declared: Classes | None,
    ignore: int | None,
    case_stats: Collection[CaseStats],
    missing: MissingLabels | None = None,
) -> tuple[LabelSchema, list[Finding]]:
    """The classes, declared or else found, and whether they exclude, nest or overlap."""
    voxels: Counter[tuple[LabelSource, ...]] = Counter()
    for region in (region for stats in case_stats for region in stats.regions):
        voxels[region.sources] += region.voxels
    classes = declared or _classes_found(voxels)
    by_value = all(isinstance(s, int) for sources in classes.values() for s in sources)
    if by_value:
        # Declared values say how classes lie, even those that no mask holds.
        voxels.update((value,) for sources in classes.values() for value in sources)

    names, sources = list(classes), [tuple(sources) for sources in classes.values()]
    parts = [{part for part in voxels if folded(part) & folded(own)} for own in sources]
    inside: list[list[int]] = [[] for _ in names]
    findings, overlapping = [], False
    for pair in itertools.combinations(range(len(names)), 2):
        if not (shared := sum(voxels[part] for part in parts[pair[0]] & parts[pair[1]])):
            continue
        sizes = {n: sum(voxels[part] for part in parts[n]) for n in pair}
        if missing == "unknown":  # Only a case that has both drawn can show how they lie.
            for n, other in (pair, pair[::-1]):
                sizes[n] -= _voxels_without(sources[n], sources[other], case_stats)
        outer, inner = sorted(pair, key=sizes.__getitem__, reverse=True)
        # Classes that share a value were meant to. Only drawn outlines overlap by accident.
        slack = 0 if folded(sources[outer]) & folded(sources[inner]) else SLIVER_SHARE
        if shared >= (1 - slack) * sizes[inner] and shared < (1 - slack) * sizes[outer]:
            inside[inner].append(outer)
        elif shared > slack * sizes[inner]:
            overlapping = True
        else:
            first, second = (names[n] for n in pair)
            message = f"{first} and {second} overlap in {shared} voxels, which go to {second}."
            findings.append(Finding("warning", message, "Reorder data.classes to change that."))

    values = _own_values(sources, inside) if by_value else _named_values(sources, case_stats)
    arrangement: Arrangement = "exclusive"
    if overlapping or len(set(values)) < len(values):
        arrangement, inside, findings = "overlapping", [[] for _ in names], []
    elif any(inside):
        arrangement = "nested"
    targets = (
        Target(name=name, sources=own, value=value, inside=tuple(outer))
        for name, own, value, outer in zip(names, sources, values, inside, strict=True)
    )
    labelling = LabelSchema(
        classes=tuple(targets), arrangement=arrangement, ignore=ignore, missing=missing or "absent"
    )
    return labelling, findings


def _voxels_without(
    own: Collection[LabelSource], other: Collection[LabelSource], case_stats: Collection[CaseStats]
) -> int:
    """A class's voxels in the cases where another was not drawn."""
    cases = (s for s in case_stats if s.drawn is not None and not folded(s.drawn) & folded(other))
    return sum(region.voxels for stats in cases for region in regions_of(stats, own))


def _classes_found(combinations: Collection[tuple[LabelSource, ...]]) -> Classes:
    found = {folded([source]): source for sources in combinations for source in sources}
    values = sorted(source for source in found.values() if isinstance(source, int))
    names = sorted((s for s in found.values() if isinstance(s, str)), key=str.casefold)
    ordered: list[LabelSource] = [*values, *names]
    return {default_name(source): [source] for source in ordered}


def default_name(source: LabelSource) -> str:
    return source if isinstance(source, str) else f"class_{source}"


def _own_values(sources: list[tuple[LabelSource, ...]], inside: list[list[int]]) -> list[int]:
    """Each class's first value that no inner class has."""
    values = []
    for number, own in enumerate(sources):
        taken = {s for n, outer in enumerate(inside) if number in outer for s in sources[n]}
        values.append(int(next((s for s in own if s not in taken), own[0])))
    return values


def _named_values(
    sources: list[tuple[LabelSource, ...]], case_stats: Collection[CaseStats]
) -> list[int]:
    """The values that Slicer's files give the classes, if they all agree. Otherwise 1 to N."""
    named = {(value, folded([name])) for stats in case_stats for value, name in stats.names}
    found = [{value for value, name in named if name <= folded(own)} for own in sources]
    values = [min(own) for own in found if len(own) == 1]
    return values if len(set(values)) == len(sources) else list(range(1, len(sources) + 1))


def never_drawn(
    case_stats: Mapping[str, CaseStats], labelling: LabelSchema, cases: Collection[str]
) -> frozenset[int]:
    """The classes that are unknown in all of these cases."""
    unknown = (unknown_classes(case_stats[case].drawn, labelling) for case in cases)
    candidates = range(len(labelling.classes) if labelling.missing == "unknown" else 0)
    return frozenset(candidates).intersection(*unknown)


def check_drawn(
    case_stats: Mapping[str, CaseStats],
    labelling: LabelSchema,
    train: Collection[str],
    place: str = "",
) -> Iterator[Finding]:
    """With no evidence against it, a class that is never drawn could be predicted anywhere."""
    for number in sorted(never_drawn(case_stats, labelling, train)):
        others = [c for c in case_stats if number not in never_drawn(case_stats, labelling, [c])]
        remedy = "Check its name in data.classes, or leave it out of them."
        if others:
            remedy = (
                f"It is drawn only in {join_truncated(others)}. Draw it in more cases, or leave it "
                "out of data.classes."
            )
        name = labelling.names[number]
        message = f"No training case{place} has the class {name} drawn, so it cannot be learned."
        yield Finding("error", message, remedy)


def check_missing(
    case_stats: Mapping[str, CaseStats], labelling: LabelSchema, data: DataConfig
) -> Iterator[Finding]:
    """Ask for `data.missing_labels` where it matters, and say what `unknown` leaves out."""
    if data.missing_labels is None:
        yield from _ask(case_stats, labelling)
    if data.missing_labels != "unknown":
        return
    blank = [case for case, own in case_stats.items() if has_no_annotation(own, labelling)]
    if blank:
        yield Finding(
            "warning" if len(blank) < len(case_stats) else "error",
            f"Left out for having none of the classes drawn: {join_truncated(blank)}.",
            "If they are there under other names, add those to data.classes.",
        )
    if case_stats and all(stats.drawn is None for stats in case_stats.values()):
        yield Finding(
            "warning",
            "data.missing_labels: unknown changes nothing here. The masks are label maps, which "
            "cannot tell a class that is absent from one that was not drawn.",
            "Save a file for each class that was drawn, and put {class} in data.labels.",
        )
    yield from _check_empty(case_stats, labelling)
    for number, target in enumerate(labelling.classes):
        partly = _lacking_parts(case_stats, labelling, number)
        if partly:
            yield Finding(
                data.doubt,
                f"{target.name} has only some of its parts ({join_truncated(target.sources)}) in "
                f"{join_truncated(partly)}, so the others would count as absent there.",
                "Make each part a class in data.classes, or leave the cases out with data.exclude.",
            )


def _ask(case_stats: Mapping[str, CaseStats], labelling: LabelSchema) -> Iterator[Finding]:
    undrawn = {
        case: unannotated_classes(stats.drawn, labelling) for case, stats in case_stats.items()
    }
    listed = []
    for number, name in enumerate(labelling.names):
        without = [case for case, classes in undrawn.items() if number in classes]
        partly = _lacking_parts(case_stats, labelling, number)
        if without and len(without) == len(case_stats):
            listed.append(f"{name} in every case (check its name in data.classes)")
        elif without:
            listed.append(f"{name} in {join_truncated(without, 3)}")
        elif partly:
            listed.append(f"a part of {name} in {join_truncated(partly, 3)}")
    if listed:
        more = f"; and {len(listed) - MOST_LISTED} more classes" if listed[MOST_LISTED:] else ""
        yield Finding(
            "error",
            f"There is no file, ROI or segment for {'; '.join(listed[:MOST_LISTED])}{more}.",
            "Set `data.missing_labels: unknown` if it was only not drawn there, or "
            "`data.missing_labels: absent` if it is not in the scan.",
        )


def _check_empty(case_stats: Mapping[str, CaseStats], labelling: LabelSchema) -> Iterator[Finding]:
    """A planning system's template leaves an empty ROI for each organ that nobody drew."""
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
            "If it was only not drawn, remove its file, ROI or segment.",
        )


def _lacking_parts(
    case_stats: Mapping[str, CaseStats], labelling: LabelSchema, number: int
) -> list[str]:
    """Names that some case has together are a class's parts, and not spellings of one thing."""
    sources = folded(labelling.classes[number].sources)
    # An outer class's own outline holds the inner ones, drawn or not.
    inner = folded([s for c in labelling.classes if number in c.inside for s in c.sources])
    parts = {
        case: (folded(stats.drawn) & sources) - inner
        for case, stats in case_stats.items()
        if len(sources) > 1
        and stats.drawn is not None
        and number not in unannotated_classes(stats.drawn, labelling)
    }
    kinds = set(parts.values())
    return [case for case, own in parts.items() if any(own < other for other in kinds)]
