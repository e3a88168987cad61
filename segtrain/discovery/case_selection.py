"""From candidates to cases: what is excluded, what is faulty, and each case's group and split."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from segtrain.config import DataConfig
from segtrain.discovery.cases import Candidate, Case, Side
from segtrain.discovery.grouping import group_in_id, is_id_pattern
from segtrain.discovery.patterns import field_key
from segtrain.errors import Finding, InputError, join_truncated
from segtrain.io.names import unique_names

MOST_LISTED = 10
_SPLITS: dict[str, Side | None] = {
    **dict.fromkeys(("train", "training", "tr"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "ts"), "test"),
    "": None,
}


def select_cases(
    candidates: list[Candidate], data: DataConfig
) -> tuple[tuple[Case, ...], list[Finding]]:
    """The candidates that are wanted and whole, as cases, and findings about the others."""
    unlisted = [candidate.id for candidate in candidates if candidate.lacks == "row"]
    candidates = [candidate for candidate in candidates if candidate.lacks != "row"]
    for column in data.exclude:
        require_column("data.exclude", column, candidates)
    if data.group:
        require_column("data.group", data.group, candidates)
    kept, findings = _without_excluded(candidates, data.exclude)
    if unlisted:
        source = data.table.name if data.table else "dataset.json"
        message = f"Left out, as {source} does not list them: {join_truncated(unlisted)}."
        findings.append(Finding("note", message))
    findings += _unpaired(kept)
    by_id = defaultdict(list)
    for candidate in kept:
        if not candidate.lacks:
            by_id[candidate.id].append(candidate)
    good = []
    for name in sorted(by_id):
        errors = list(_errors(by_id[name], data.group))
        findings += errors
        if not errors:
            good += by_id[name]
    stems = unique_names(candidate.id for candidate in good)
    cases = tuple(_case(*pair, data.group) for pair in zip(good, stems, strict=True))
    if data.group and is_id_pattern(data.group) and all(c.group == c.id for c in cases):
        message = f"No id fits data.group, {data.group!r}, so no cases are kept together."
        findings.append(Finding("warning", message, "Correct the pattern."))
    return cases, [*findings, *_shared_masks(cases), *_missing_class_files(cases, data)]


def column_value(candidate: Candidate | Case, column: str) -> str | None:
    if is_id_pattern(column):
        return group_in_id(column, candidate.id)
    key = field_key(column)
    return candidate.fields.get(key, candidate.id if key in ("id", "case") else None)


def require_column(setting: str, column: str, candidates: Sequence[Candidate | Case]) -> None:
    if candidates and all(column_value(candidate, column) is None for candidate in candidates):
        known = dict.fromkeys(["id", *(key for c in candidates for key in c.fields)])
        raise InputError(
            f"{setting} names {column!r}, which is no column of a table and no field of a "
            f"pattern. Choose from {', '.join(known)}, or add it as one."
        )


def _without_excluded(
    candidates: list[Candidate], exclude: Mapping[str, tuple[str, ...]]
) -> tuple[list[Candidate], list[Finding]]:
    kept, findings = candidates, []
    for column, values in exclude.items():
        unwanted = set(values)
        kept = [candidate for candidate in kept if column_value(candidate, column) not in unwanted]
        if idle := sorted(unwanted - {column_value(candidate, column) for candidate in candidates}):
            message = f"data.exclude names the {column} {join_truncated(idle)}, which no case has."
            findings.append(Finding("warning", message, "Check the spelling and leading zeros."))
    if len(kept) < len(candidates):
        count = f"{len(candidates) - len(kept)} of {len(candidates)}"
        findings.append(Finding("note", f"data.exclude leaves out {count} cases."))
    return kept, findings


def _unpaired(candidates: list[Candidate]) -> Iterator[Finding]:
    """Many collections are only partly labelled, so these do not stop the work."""
    for lacks, setting in (("mask", "labels"), ("image", "images")):
        if names := [candidate.id for candidate in candidates if candidate.lacks == lacks]:
            yield Finding(
                "warning",
                f"Left out for having no {lacks}: {join_truncated(names)}.",
                f"Add the files, correct data.{setting}, or list them in data.exclude.",
                names[0] if len(names) == 1 else None,
            )


def _errors(namesakes: list[Candidate], group: str | None) -> Iterator[Finding]:
    first = namesakes[0]
    remedy = "Correct that, or leave the case out with data.exclude."
    if len(namesakes) > 1:
        places = [c.place or str(c.images[0] if c.images else c.id) for c in namesakes]
        yield Finding("error", f"the id is repeated ({'; '.join(places)}).", remedy, first.id)
    problems = list(first.problems)
    if (split := first.fields.get("split", "")).lower() not in _SPLITS:
        problems.append(f"its split is {split!r}, and not train, val or test")
    if group and not column_value(first, group) and not problems:
        problems.append(f"it has no {group} to group it by")
    place = f" ({first.place})" if first.place and first.place != first.id else ""
    for problem in problems:
        yield Finding("error", f"{problem}{place}.", remedy, first.id)


def _case(candidate: Candidate, file_stem: str, group: str | None) -> Case:
    return Case(
        id=candidate.id,
        file_stem=file_stem,
        images=candidate.images,
        labels=candidate.labels,
        group=(column_value(candidate, group) if group else None) or candidate.id,
        split=_SPLITS[candidate.fields.get("split", "").lower()],
        fields=candidate.fields,
    )


def _shared_masks(cases: tuple[Case, ...]) -> Iterator[Finding]:
    users: dict[Path, list[tuple[Case, str]]] = defaultdict(list)
    for case in cases:
        files = {"": case.labels} if isinstance(case.labels, Path) else case.labels or {}
        for name, path in files.items():
            users[path].append((case, name))
    shared = []
    for path, own in users.items():
        if len({name for _, name in own}) > 1:
            uses = " and ".join(f"the class {name} of {case.id}" for case, name in own)
            remedy = "Rename the files, so that no id is the start of another."
            yield Finding("error", f"{path} fits data.labels as {uses}.", remedy)
        elif len({case.group for case, _ in own}) > 1:
            shared.append((path, [case.id for case, _ in own]))
    if shared:
        path, names = shared[0]
        others = f" So are {len(shared) - 1} other masks." if len(shared) > 1 else ""
        yield Finding(
            "warning",
            f"{path} is the mask of several cases: {join_truncated(names)}.{others}",
            "Correct data.labels, or keep such cases together with data.group.",
        )


def _missing_class_files(cases: tuple[Case, ...], data: DataConfig) -> Iterator[Finding]:
    if data.missing_labels == "unknown":
        return
    files = {case.id: case.labels for case in cases if isinstance(case.labels, Mapping)}
    names = {name for by_class in files.values() for name in by_class}
    if data.classes:
        wanted = {str(value).casefold() for values in data.classes.values() for value in values}
        names = {name for name in names if name.casefold() in wanted}
    without = {name: [case for case in files if name not in files[case]] for name in sorted(names)}
    yield from counted_as_absent("file", without)


def counted_as_absent(what: str, without: Mapping[str, Sequence[str]]) -> Iterator[Finding]:
    """One warning for all the classes, each with the cases that have no such `what` for it."""
    listed = [f"{name} for {join_truncated(ids, 3)}" for name, ids in without.items() if ids]
    if listed:
        more = f"; and {len(listed) - MOST_LISTED} more classes" if listed[MOST_LISTED:] else ""
        classes = "; ".join(listed[:MOST_LISTED]) + more
        yield Finding(
            "warning",
            f"A class with no {what} in a case counts as absent there: {classes}.",
            "If it was only not drawn, set data.missing_labels: unknown.",
        )
