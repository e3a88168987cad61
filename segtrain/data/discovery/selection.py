"""From candidates to cases: what is excluded, what is faulty, and each case's patient and side.

The unlabelled scans that `data.unlabelled` names.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from segtrain.config import DataConfig
from segtrain.data.discovery.assigned_splits import deciding_column, side_of, with_sides
from segtrain.data.discovery.cases import (
    Candidate,
    Case,
    Dataset,
    column_value,
    is_id_pattern,
    require_column,
)
from segtrain.data.discovery.channel_names import order_by_name
from segtrain.data.discovery.patients import name_patients, spelling
from segtrain.data.discovery.patterns import (
    Listings,
    Pattern,
    exists,
    may_be_image,
    stars_as_fields,
    valid_text,
)
from segtrain.data.discovery.prediction_inputs import find_named_scans, layout_of
from segtrain.errors import Finding, InputError, join_truncated
from segtrain.io.names import unique_names

TEST_FOLDER = "imagesTs"


def select_cases(
    candidates: list[Candidate], data: DataConfig, named: list[Candidate]
) -> tuple[tuple[Case, ...], list[Finding]]:
    """The candidates that are wanted and whole, as cases, and findings about the others.

    `data.exclude` may also be meant for the unlabelled scans that the config has `named`.
    """
    unlisted = [candidate.id for candidate in candidates if candidate.lacks == "row"]
    candidates = [candidate for candidate in candidates if candidate.lacks != "row"]
    for column in data.exclude:
        require_column("data.exclude", column, candidates + named)
    if data.group_column:
        require_column("data.group", data.group_column, candidates)
    if data.split not in ("auto", "none", "legacy"):
        require_column("data.split", data.split, candidates)
    kept, findings = _without_excluded(candidates, named, data)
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
        errors = list(_errors(by_id[name], data))
        findings += errors
        if not errors:
            good += by_id[name]
    stems = unique_names(candidate.id for candidate in good)
    plain = [
        Case(own.id, stem, own.images, own.labels, own.id, fields=own.fields)
        for own, stem in zip(good, stems, strict=True)
    ]
    cases, of_sides = with_sides(name_patients(plain, data.group), data)
    if data.group and is_id_pattern(data.group) and all(c.group == c.id for c in cases):
        message = f"No id fits data.group, {data.group!r}, so no cases would be kept together."
        remedy = "Correct the pattern, or set `data.group: none`."
        findings.append(Finding(data.doubt, message, remedy))
    return cases, [*findings, *of_sides, *_files_of_two_classes(cases)]


def is_excluded(candidate: Candidate, data: DataConfig) -> bool:
    return any(column_value(candidate, key) in values for key, values in data.exclude.items())


def _without_excluded(
    candidates: list[Candidate], named: list[Candidate], data: DataConfig
) -> tuple[list[Candidate], list[Finding]]:
    kept, findings = [own for own in candidates if not is_excluded(own, data)], []
    for column, values in data.exclude.items():
        unwanted = set(values)
        present = {column_value(candidate, column) or "" for candidate in candidates + named}
        by_spelling = {spelling(value): value for value in present - unwanted}
        idle = sorted(unwanted - present)
        meant = [by_spelling[spelling(value)] for value in idle if spelling(value) in by_spelling]
        message = f"data.exclude names the {column} {join_truncated(idle)}, which no case has."
        if meant:
            remedy = f"Write {join_truncated(map(repr, meant))} there, or remove it."
            findings.append(Finding(data.doubt, message, remedy))
        elif idle:
            findings.append(Finding("warning", message, "Check the spelling."))
    if len(kept) < len(candidates):
        count = f"{len(candidates) - len(kept)} of {len(candidates)}"
        findings.append(Finding("note", f"data.exclude leaves out {count} cases."))
    return kept, findings


def _unpaired(candidates: list[Candidate]) -> Iterator[Finding]:
    """Many collections are only partly labelled, so these do not stop the work."""
    for lacks, setting in (("mask", "labels"), ("image", "images")):
        if names := [candidate.id for candidate in candidates if candidate.lacks == lacks]:
            offer = " To learn from them, set `data.unlabelled: true`." if lacks == "mask" else ""
            yield Finding(
                "warning",
                f"Left out for having no {lacks}: {join_truncated(names)}.",
                f"Add the files, correct data.{setting}, or list them in data.exclude.{offer}",
                names[0] if len(names) == 1 else None,
            )
    drafts = [candidate.id for candidate in candidates if candidate.lacks == "correction"]
    if drafts:
        message = f"Left out, as their masks are uncorrected predictions: {join_truncated(drafts)}."
        yield Finding("warning", message, "To use one, check it in a viewer and save it there.")


def _errors(namesakes: list[Candidate], data: DataConfig) -> Iterator[Finding]:
    first, group = namesakes[0], data.group_column
    remedy = "Correct that, or leave the case out with data.exclude."
    if len(namesakes) > 1:
        places = [c.place or str(c.images[0] if c.images else c.id) for c in namesakes]
        yield Finding("error", f"the id is repeated ({'; '.join(places)}).", remedy, first.id)
    problems = list(first.problems)
    split = first.fields.get(deciding_column(data) or "", "")
    if split and not side_of(split):
        problems.append(f"its split is {split!r}, and not train, val or test")
    if group and not column_value(first, group) and not problems:
        problems.append(f"it has no {group} to group it by")
    place = f" ({first.place})" if first.place and first.place != first.id else ""
    for problem in problems:
        yield Finding("error", f"{problem}{place}.", remedy, first.id)


def _files_of_two_classes(cases: tuple[Case, ...]) -> Iterator[Finding]:
    users: dict[Path, list[tuple[Case, str]]] = defaultdict(list)
    for case in cases:
        for name, path in case.labels.items() if isinstance(case.labels, Mapping) else ():
            users[path].append((case, name))
    for path, own in users.items():
        if len({name for _, name in own}) > 1:
            uses = " and ".join(f"the class {name} of {case.id}" for case, name in own)
            remedy = "Rename the files, so that no id is the start of another."
            yield Finding("error", f"{path} fits data.labels as {uses}.", remedy)


def named_scans(data: DataConfig, channels: Sequence[str]) -> list[Candidate]:
    """What a folder, a pattern or a pattern for each channel holds. Matching nothing is refused."""
    if isinstance(data.unlabelled, bool):
        return []
    if isinstance(data.unlabelled, str):
        found = _scans_of(Pattern(data.unlabelled, data.root), len(channels), layout_of(data))
    else:
        found = _scans_by_channel(data.root, _in_order(data.unlabelled, channels))
    if not found:
        raise InputError(
            f"no scan matches data.unlabelled, {data.unlabelled!r}, in {data.root}. Give a folder "
            "of scans or a pattern, from data.root."
        )
    return found


def _scans_of(pattern: Pattern, channels: int, layout: Sequence[str]) -> list[Candidate]:
    if not pattern.fields:
        scans = find_named_scans(str(pattern.path({})), channels, layout)
        return [Candidate(name, images=images) for name, images in scans]
    return _scans_by_channel(pattern.root, [pattern.text])


def _in_order(patterns: dict[str, str], channels: Sequence[str]) -> list[str]:
    texts = list(patterns.values())
    if len(texts) == 1 and len(channels) <= 1:
        return texts
    order = order_by_name(list(patterns), channels)
    if order is None:
        raise InputError(
            f"data.unlabelled has the channels {', '.join(patterns)}, and the labelled scans have "
            f"{', '.join(channels) or 'one file each'}. Give the same channels."
        )
    return [texts[index] for index in order]


def _scans_by_channel(root: Path, texts: Sequence[str]) -> list[Candidate]:
    """Every channel proposes scans, so that one without its first channel is not passed over."""
    patterns, listings = [Pattern(text, root) for text in stars_as_fields(texts)], Listings()
    by_name = {
        "_".join(match.fields.get(key, "") for key in patterns[0].fields): match.fields
        for pattern in reversed(patterns)
        for match in pattern.matches({}, listings)
        if may_be_image(match.path)
    }
    scans = [Candidate(name, by_name[name]) for name in sorted(by_name)]
    for scan in scans:
        for pattern in patterns:
            paths = [m.path for m in pattern.matches(scan.fields, listings) if may_be_image(m.path)]
            if len(paths) > 1:
                scan.problems.append(f"both {paths[0]} and {paths[1]} match one channel")
            scan.images += (paths[0] if paths else pattern.path(scan.fields),)
    return scans


def with_pool(
    dataset: Dataset, candidates: Sequence[Candidate], named: Sequence[Candidate], data: DataConfig
) -> Dataset:
    """The data set with its unlabelled scans: the `named` ones, and candidates with no mask.

    A named scan that is a candidate too counts as that, with its cells and its exclusion.
    """
    own = [c for c in candidates if c.lacks == "unlabelled" and not is_excluded(c, data)]
    known = {candidate.images[0].resolve() for candidate in candidates if candidate.images}
    others = [c for c in named if c.images[0].resolve() not in known and not is_excluded(c, data)]
    if not own and not named:
        raise InputError(
            "data.unlabelled is true, but every scan has a mask. Name the folder or the pattern of "
            "the unlabelled scans there, or leave it out."
        )
    for scan in [*own, *others]:
        problems = scan.problems + [f"{p} is missing" for p in scan.images if not exists(p)]
        if problems:
            raise InputError(
                f"the unlabelled scan {scan.id}: {problems[0]}. Correct that, or leave it out "
                "with data.exclude."
            )
    scans = _as_cases([*own, *others], dataset.cases)
    # A folder that is named is asked for, even if it is imagesTs. So its scans get their sides
    # from one another, and the candidates from the cases beside them.
    beside_cases, _ = with_sides([*dataset.cases, *scans[: len(own)]], data)
    apart, _ = with_sides(scans[len(own) :], data)
    dataset = replace(dataset, unlabelled=(*beside_cases[len(dataset.cases) :], *apart))
    return replace(dataset, set_aside=_set_aside(dataset, candidates, data))


def _set_aside(
    dataset: Dataset, candidates: Sequence[Candidate], data: DataConfig
) -> tuple[Case, ...]:
    """The val and test scans that have no mask or are excluded, whose patients are held out."""
    used = [*dataset.cases, *dataset.unlabelled]
    paths = {scan.images[0].resolve() for scan in used}

    def unused(scans: Sequence[Candidate]) -> list[Candidate]:
        return [scan for scan in scans if scan.images and scan.images[0].resolve() not in paths]

    left_out, tested = unused(candidates), []
    if data.split != "none" and (data.root / TEST_FOLDER).is_dir():
        tested = unused(_scans_of(Pattern(TEST_FOLDER, data.root), len(dataset.channels), ()))
    scans = _as_cases([*left_out, *tested], used)
    with_cases, _ = with_sides([*dataset.cases, *scans[: len(left_out)]], data)
    held_out = [s for s in with_cases[len(dataset.cases) :] if s.split in ("val", "test")]
    return (*held_out, *scans[len(left_out) :])


def _as_cases(scans: Sequence[Candidate], labelled: Sequence[Case]) -> list[Case]:
    """With ids that no labelled case has, and no other scan."""
    taken, cases = {case.id for case in labelled}, []
    for scan in scans:
        name = valid_text(scan.id)
        while name in taken:
            name += " (unlabelled)"
        taken.add(name)
        cases.append(Case(name, "", scan.images, None, name, fields=scan.fields))
    return cases
