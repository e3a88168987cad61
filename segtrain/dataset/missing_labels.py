"""Classes that are drawn in only some cases: what that leaves out, and what it would teach."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from segtrain.dataset.case_stats import CaseStats
from segtrain.dataset.classes import has_nothing_drawn, present_classes
from segtrain.dataset.regions import folded, undrawn_classes, unknown_classes
from segtrain.discovery.case_selection import counted_as_absent
from segtrain.discovery.cases import Case
from segtrain.errors import Finding, join_truncated
from segtrain.plan import Labelling


def never_drawn(
    case_stats: Mapping[str, CaseStats], labelling: Labelling, cases: Collection[str]
) -> frozenset[int]:
    """The classes that are unknown in all of these cases."""
    unknown = (unknown_classes(case_stats[case].drawn, labelling) for case in cases)
    candidates = range(len(labelling.classes) if labelling.missing == "unknown" else 0)
    return frozenset(candidates).intersection(*unknown)


def check_drawn(
    case_stats: Mapping[str, CaseStats],
    labelling: Labelling,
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
    cases: Sequence[Case], case_stats: Mapping[str, CaseStats], labelling: Labelling
) -> Iterator[Finding]:
    if labelling.missing == "absent":
        # Finding the cases has already told of missing files.
        yield from _suggest_unknown(
            {case.id: case_stats[case.id] for case in cases if isinstance(case.labels, Path)},
            labelling,
        )
        return
    if blank := [case for case, own in case_stats.items() if has_nothing_drawn(own, labelling)]:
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
    yield from _check_parts(case_stats, labelling)


def _suggest_unknown(
    case_stats: Mapping[str, CaseStats], labelling: Labelling
) -> Iterator[Finding]:
    undrawn = {case: undrawn_classes(stats.drawn, labelling) for case, stats in case_stats.items()}
    without = {
        name: [case for case, classes in undrawn.items() if number in classes]
        for number, name in enumerate(labelling.names)
    }
    # A name that no case has, and a case with no class, are told of elsewhere.
    if any(0 < len(classes) < len(without) for classes in undrawn.values()):
        partly = {name: cases for name, cases in without.items() if len(cases) < len(undrawn)}
        yield from counted_as_absent("ROI or segment", partly)


def _check_empty(case_stats: Mapping[str, CaseStats], labelling: Labelling) -> Iterator[Finding]:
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


def _check_parts(case_stats: Mapping[str, CaseStats], labelling: Labelling) -> Iterator[Finding]:
    """Names that some case has together are a class's parts, and not spellings of one thing."""
    for number, target in enumerate(labelling.classes):
        parts = {
            case: folded(stats.drawn) & folded(target.sources)
            for case, stats in case_stats.items()
            if len(target.sources) > 1
            and stats.drawn is not None
            and number not in unknown_classes(stats.drawn, labelling)
        }
        # An outer class's own outline holds the inner ones, drawn or not.
        inner = folded([s for c in labelling.classes if number in c.inside for s in c.sources])
        fullest = {own - inner for own in parts.values()}
        if partly := [c for c, own in parts.items() if any(own - inner < f for f in fullest)]:
            yield Finding(
                "warning",
                f"{target.name} has only some of its parts ({join_truncated(target.sources)}) in "
                f"{join_truncated(partly)}, so the others count as absent there.",
                "If they were only not drawn, make each part a class.",
            )
