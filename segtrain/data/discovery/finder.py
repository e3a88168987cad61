"""Turn the `data` section of a config into a `Dataset`.

A layout, the patterns or a table propose candidates. Those that are complete and not excluded
become cases, and each case is then assigned its patient and its split.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from segtrain.config import DataConfig
from segtrain.data.discovery.assigned_splits import assign_splits, parse_split, split_column
from segtrain.data.discovery.cases import (
    Candidate,
    Case,
    Dataset,
    column_value,
    is_excluded,
    is_id_pattern,
    require_column,
)
from segtrain.data.discovery.layouts import (
    Declaration,
    declared_candidates,
    plain_layout_patterns,
    read_declaration,
)
from segtrain.data.discovery.pairing import join_table, pair_files
from segtrain.data.discovery.patients import assign_patients, normalised_id
from segtrain.data.discovery.patterns import Listings, Pattern, exists, field_key, valid_text
from segtrain.data.discovery.table import Table, read_table
from segtrain.data.discovery.unlabelled import find_unlabelled, mark_pool_members, with_pool
from segtrain.errors import Finding, InputError, join_truncated, refuse_errors
from segtrain.io.names import unique_names
from segtrain.io.origins import is_draft
from segtrain.nnunet.splits import with_nnunet_folds


def find_cases(data: DataConfig, *, needs_pool: bool = True) -> Dataset:
    """Return the usable cases, with a finding for each case that is left out.

    Raises:
        InputError: No case is usable, or the folder, patterns or table cannot be understood.
    """
    if not exists(data.root) or not data.root.is_dir():
        fault = "is a file" if exists(data.root) else "does not exist"
        raise InputError(f"{data.root} {fault}. Set `data`, or data.root, to the folder of scans.")
    table = read_table(data.table, _expected_columns(data)) if data.table else None
    declaration = _declaration(data)
    channels = _channel_names(data, declaration)
    candidates = [
        _without_drafts(_with_storable_names(candidate), data)
        for candidate in _candidates(data, table, declaration)
    ]
    drafts = frozenset(candidate.id for candidate in candidates if candidate.skipped == "draft")
    try:
        unlabelled = find_unlabelled(data, channels)
    except InputError:
        if needs_pool:
            raise
        unlabelled = []
    mark_pool_members(candidates, unlabelled, data)

    cases, findings = _select_cases(candidates, unlabelled, data)
    if not cases:
        refuse_errors(findings)
        remedy = "Check its folders and data.exclude."
        if drafts:
            remedy = f"These masks are uncorrected predictions: {join_truncated(sorted(drafts))}."
        raise InputError(f"no case is left in {data.root}. {remedy}")
    dataset = Dataset(cases, channels, drafts=drafts, findings=tuple(findings))
    if declaration:
        dataset = replace(
            dataset,
            classes=declaration.classes,
            ignore=declaration.ignore,
            # dataset.json says nothing about channels that data.images selects.
            modalities=() if data.images else declaration.modalities,
            normalisations=() if data.images else declaration.normalisations,
            findings=(*findings, *declaration.findings),
        )
    if data.unlabelled and needs_pool:
        dataset = with_pool(dataset, candidates, unlabelled, data)
    return with_nnunet_folds(dataset, data, {candidate.id for candidate in candidates})


def find_labelled_cases(data: DataConfig) -> Dataset:
    """Like `find_cases`, but for scoring: the unlabelled scans are omitted and need not exist."""
    return find_cases(data, needs_pool=False)


def _image_patterns(data: DataConfig) -> list[str]:
    if isinstance(data.images, dict):
        return list(data.images.values())
    return [data.images] if data.images else []


def _expected_columns(data: DataConfig) -> set[str]:
    """Return the keys of the columns and pattern fields that the config mentions."""
    columns = [*data.exclude, data.group_column, split_column(data)]
    keys = {field_key(column) for column in columns if column}
    for text in (*_image_patterns(data), data.labels or ""):
        keys.update(Pattern(text, data.root).fields)
    return keys


def _declaration(data: DataConfig) -> Declaration | None:
    """Read dataset.json. It describes labelsTr, so it is ignored if data.labels is elsewhere."""
    path = data.root / "dataset.json"
    applies = data.labels is None or data.labels.removeprefix("./").startswith("labelsTr/")
    return read_declaration(path) if applies and exists(path) else None


def _channel_names(data: DataConfig, declaration: Declaration | None) -> tuple[str, ...]:
    if isinstance(data.images, dict):
        return tuple(data.images)
    return declaration.channels if declaration and not data.images else ()


def _candidates(
    data: DataConfig, table: Table | None, declaration: Declaration | None
) -> list[Candidate]:
    """Propose cases from the patterns, else from a table of paths, else from a known layout."""
    images, labels, root = _image_patterns(data), data.labels, data.root
    has_pool = bool(data.unlabelled)
    if table:
        # A column of paths is treated as a pattern that consists of one field.
        image_column = table.first_of("image", "images")
        if image_column and not images:
            images = [f"{{{image_column}}}"]
            root = _root_of_table_paths(root, table, images[0])
        label_column = table.first_of("label", "labels", "mask")
        if label_column and images and not labels:
            labels = f"{{{label_column}}}"
    if images and labels:
        return pair_files(root, images, labels, table, data.missing_labels, has_pool)
    columns = f" {table.describe_columns()}" if table else ""
    if images or labels:
        present, missing = ("images", "labels") if images else ("labels", "images")
        raise InputError(
            f"the {present} are given, but not the {missing}.{columns} Set data.{missing} to a "
            f"pattern, or give a table with the column `{missing[:-1]}`."
        )

    candidates = declared_candidates(root, declaration, has_pool) if declaration else []
    if not candidates:
        patterns = plain_layout_patterns(root)
        if patterns is None:
            contents = join_truncated(Listings().names(root)) or "nothing"
            columns += " No column is named `image`." if table else ""
            raise InputError(
                f"found no cases in {root}, which holds {contents}. It is not a Decathlon or "
                f"nnU-Net folder, and has no images/ beside labels/.{columns} "
                f"Set data.images and data.labels, or run `segtrain init {root}`."
            )
        candidates = pair_files(root, *patterns, table=None)
    return join_table(candidates, table, has_pool) if table else candidates


def _root_of_table_paths(root: Path, table: Table, pattern: str) -> Path:
    """Return data.root, or the table's folder if the table's paths exist only relative to that."""
    for folder in (root, table.path.parent):
        if any(exists(Pattern(pattern, folder).path(row.cells)) for row in table.rows):
            return folder
    return root


def _with_storable_names(candidate: Candidate) -> Candidate:
    """Escape bytes of file names that are not UTF-8, since the names go into plans and reports."""
    labels = candidate.labels
    if isinstance(labels, Mapping):
        labels = {valid_text(name): path for name, path in labels.items()}
    fields = {key: valid_text(value) for key, value in candidate.fields.items()}
    return replace(candidate, id=valid_text(candidate.id), fields=fields, labels=labels)


def _without_drafts(candidate: Candidate, data: DataConfig) -> Candidate:
    """Skip a candidate whose mask is an uncorrected prediction, which is not ground truth.

    With one file per class, dropping only the drafts would make their classes count as absent. The
    other files are therefore kept only if `data.missing_labels` is `unknown`.
    """
    labels = candidate.labels
    if candidate.skipped or not labels:
        return candidate
    if isinstance(labels, Path):
        return replace(candidate, skipped="draft") if is_draft(labels) else candidate
    annotated = {name: path for name, path in labels.items() if not is_draft(path)}
    if len(annotated) == len(labels) or (annotated and data.missing_labels == "unknown"):
        return replace(candidate, labels=annotated)
    return replace(candidate, skipped="draft")


def _select_cases(
    candidates: list[Candidate], unlabelled: list[Candidate], data: DataConfig
) -> tuple[tuple[Case, ...], list[Finding]]:
    """Return the candidates that are complete and not excluded, and findings about the rest.

    The `unlabelled` scans are needed because `data.exclude` may refer to them too.
    """
    unlisted = [candidate.id for candidate in candidates if candidate.skipped == "unlisted"]
    candidates = [candidate for candidate in candidates if candidate.skipped != "unlisted"]
    for column in data.exclude:
        require_column("data.exclude", column, candidates + unlabelled)
    if data.group_column:
        require_column("data.group", data.group_column, candidates)
    if data.split not in ("auto", "none", "legacy"):
        require_column("data.split", data.split, candidates)

    findings = list(_unmatched_exclusions(candidates + unlabelled, data))
    kept = [candidate for candidate in candidates if not is_excluded(candidate, data)]
    if len(kept) < len(candidates):
        count = f"{len(candidates) - len(kept)} of {len(candidates)}"
        findings.append(Finding("note", f"data.exclude leaves out {count} cases."))
    if unlisted:
        source = data.table.name if data.table else "dataset.json"
        message = f"Left out, as {source} does not list them: {join_truncated(unlisted)}."
        findings.append(Finding("note", message))
    findings += _skip_warnings([candidate for candidate in kept if not candidate.joins_pool])

    by_id = defaultdict(list)
    for candidate in kept:
        if not candidate.skipped:
            by_id[candidate.id].append(candidate)
    valid = []
    for case_id in sorted(by_id):
        errors = list(_case_errors(by_id[case_id], data))
        findings += errors
        if not errors:
            valid += by_id[case_id]
    stems = unique_names(candidate.id for candidate in valid)
    ungrouped = [
        Case(case.id, stem, case.images, case.labels, group=case.id, fields=case.fields)
        for case, stem in zip(valid, stems, strict=True)
    ]
    cases, split_findings = assign_splits(assign_patients(ungrouped, data.group), data)
    if data.group and is_id_pattern(data.group) and all(case.group == case.id for case in cases):
        message = f"No id fits data.group, {data.group!r}, so no cases would be kept together."
        remedy = "Correct the pattern, or set `data.group: none`."
        findings.append(Finding(data.doubt, message, remedy))
    return cases, [*findings, *split_findings, *_ambiguous_class_files(cases)]


def _unmatched_exclusions(candidates: list[Candidate], data: DataConfig) -> Iterator[Finding]:
    """Report values of `data.exclude` that match no case. A near miss (18 for 018) is an error."""
    for column, values in data.exclude.items():
        present = {column_value(candidate, column) or "" for candidate in candidates}
        unmatched = sorted(set(values) - present)
        remaining = {normalised_id(value): value for value in present - set(values)}
        near_misses = [remaining[key] for key in map(normalised_id, unmatched) if key in remaining]
        message = f"data.exclude names the {column} {join_truncated(unmatched)}, which no case has."
        if near_misses:
            remedy = f"Write {join_truncated(map(repr, near_misses))} there, or remove it."
            yield Finding(data.doubt, message, remedy)
        elif unmatched:
            yield Finding("warning", message, "Check the spelling.")


def _skip_warnings(candidates: list[Candidate]) -> Iterator[Finding]:
    """Report the skipped candidates. These are not errors: many datasets are partly labelled."""
    for reason, setting, hint in (
        ("no mask", "data.labels", " To learn from them, set `data.unlabelled: true`."),
        ("no image", "data.images", ""),
    ):
        ids = [candidate.id for candidate in candidates if candidate.skipped == reason]
        if ids:
            yield Finding(
                "warning",
                f"Left out for having {reason}: {join_truncated(ids)}.",
                f"Add the files, correct {setting}, or list them in data.exclude.{hint}",
                ids[0] if len(ids) == 1 else None,
            )
    drafts = [candidate.id for candidate in candidates if candidate.skipped == "draft"]
    if drafts:
        message = f"Left out, as their masks are uncorrected predictions: {join_truncated(drafts)}."
        yield Finding("warning", message, "To use one, review it in a viewer and save it again.")


def _case_errors(same_id: list[Candidate], data: DataConfig) -> Iterator[Finding]:
    """Yield the errors of one case, given all the candidates that have its id."""
    case = same_id[0]
    remedy = "Correct that, or leave the case out with data.exclude."
    if len(same_id) > 1:
        places = [c.place or str(c.images[0] if c.images else c.id) for c in same_id]
        yield Finding("error", f"the id is repeated ({'; '.join(places)}).", remedy, case.id)
    problems = list(case.problems)
    split = case.fields.get(split_column(data) or "", "")
    if split and not parse_split(split):
        problems.append(f"its split is {split!r}, and not train, val or test")
    if data.group_column and not column_value(case, data.group_column) and not problems:
        problems.append(f"it has no {data.group_column} to group it by")
    place = f" ({case.place})" if case.place and case.place != case.id else ""
    for problem in problems:
        yield Finding("error", f"{problem}{place}.", remedy, case.id)


def _ambiguous_class_files(cases: tuple[Case, ...]) -> Iterator[Finding]:
    """Report files that match as two classes, as `a_2_liver` does for the cases `a` and `a_2`."""
    uses_by_path = defaultdict(list)
    for case in cases:
        if isinstance(case.labels, Mapping):
            for name, path in case.labels.items():
                uses_by_path[path].append((case.id, name))
    for path, uses in uses_by_path.items():
        if len({name for _, name in uses}) > 1:
            described = " and ".join(f"the class {name} of {case_id}" for case_id, name in uses)
            remedy = "Rename the files, so that no id is the start of another."
            yield Finding("error", f"{path} fits data.labels as {described}.", remedy)
