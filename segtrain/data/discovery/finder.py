"""From the `data` section of a config to its cases, without reading a voxel."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from segtrain.config import DataConfig
from segtrain.data.discovery.assigned_splits import deciding_column
from segtrain.data.discovery.cases import Candidate, Dataset
from segtrain.data.discovery.layouts import (
    Declaration,
    declared_candidates,
    plain_patterns,
    read_declaration,
)
from segtrain.data.discovery.pairing import join_table, pair_files
from segtrain.data.discovery.patterns import Listings, Pattern, exists, field_key, valid_text
from segtrain.data.discovery.selection import named_scans, select_cases, with_pool
from segtrain.data.discovery.table import Table, read_table
from segtrain.errors import InputError, join_truncated, refuse_errors
from segtrain.io.origins import is_draft
from segtrain.nnunet.splits import with_given_folds


def find_cases(data: DataConfig) -> Dataset:
    """The usable cases, with a finding for each of the rest. Having none at all is an error."""
    return _find(data, needs_pool=True)


def find_labelled_cases(data: DataConfig) -> Dataset:
    """The same cases without the unlabelled scans, which scoring does not need to be there."""
    return _find(data, needs_pool=False)


def _find(data: DataConfig, needs_pool: bool) -> Dataset:
    if not exists(data.root) or not data.root.is_dir():
        found = "is a file" if exists(data.root) else "does not exist"
        raise InputError(f"{data.root} {found}. Set `data`, or data.root, to the folder of scans.")
    table = read_table(data.table, _expected_columns(data)) if data.table else None
    declaration = _declaration(data)
    proposed = _candidates(data, table, declaration)
    candidates = [_without_drafts(_storable(candidate), data) for candidate in proposed]
    drafts = frozenset(own.id for own in candidates if own.lacks == "correction")
    try:
        named = named_scans(data, _channels(data, declaration))
    except InputError:
        if needs_pool:
            raise
        named = []
    candidates = _with_unlabelled(candidates, named, data)
    cases, findings = select_cases(candidates, data, named)
    if not cases:
        refuse_errors(findings)
        remedy = "Check its folders and data.exclude."
        if drafts:
            remedy = f"These masks are uncorrected predictions: {join_truncated(sorted(drafts))}."
        raise InputError(f"no case is left in {data.root}. {remedy}")
    dataset = Dataset(cases, _channels(data, declaration), drafts=drafts, findings=tuple(findings))
    if declaration:
        dataset = _as_declared(dataset, declaration, data)
    if data.unlabelled and needs_pool:
        dataset = with_pool(dataset, candidates, named, data)
    return with_given_folds(dataset, data, {candidate.id for candidate in candidates})


def _storable(candidate: Candidate) -> Candidate:
    """Names go into the plan and the reports, and those of files may be any bytes."""
    labels = candidate.labels
    if isinstance(labels, Mapping):
        labels = {valid_text(name): path for name, path in labels.items()}
    fields = {key: valid_text(value) for key, value in candidate.fields.items()}
    return replace(candidate, id=valid_text(candidate.id), fields=fields, labels=labels)


def _without_drafts(candidate: Candidate, data: DataConfig) -> Candidate:
    """A prediction that nobody changed is no ground truth, and no evidence of absence either."""
    labels = candidate.labels
    if candidate.lacks or not labels:
        return candidate
    if isinstance(labels, Path):
        return replace(candidate, lacks="correction") if is_draft(labels) else candidate
    drawn = {name: path for name, path in labels.items() if not is_draft(path)}
    if len(drawn) == len(labels) or (drawn and data.missing_labels == "unknown"):
        return replace(candidate, labels=drawn)
    return replace(candidate, lacks="correction")


def _with_unlabelled(
    candidates: list[Candidate], named: list[Candidate], data: DataConfig
) -> list[Candidate]:
    """Mark those that join the pool: drafts, and scans with no mask if they are asked for."""
    asked = {scan.images[0].resolve() for scan in named}

    def joins(candidate: Candidate) -> bool:
        if candidate.lacks == "mask":
            return data.unlabelled is True or candidate.images[0].resolve() in asked
        return candidate.lacks == "correction"

    if not data.unlabelled:
        return candidates
    return [replace(own, lacks="unlabelled") if joins(own) else own for own in candidates]


def _channels(data: DataConfig, declaration: Declaration | None) -> tuple[str, ...]:
    if isinstance(data.images, dict):
        return tuple(data.images)
    return declaration.channels if declaration and not data.images else ()


def _as_declared(dataset: Dataset, declaration: Declaration, data: DataConfig) -> Dataset:
    dataset = replace(
        dataset,
        classes=declaration.classes,
        ignore=declaration.ignore,
        findings=(*dataset.findings, *declaration.findings),
    )
    if data.images:
        return dataset
    return replace(
        dataset,
        modalities=declaration.modalities,
        normalisations=declaration.normalisations,
    )


def _image_patterns(data: DataConfig) -> list[str]:
    if isinstance(data.images, dict):
        return list(data.images.values())
    return [data.images] if data.images else []


def _expected_columns(data: DataConfig) -> set[str]:
    patterns = [Pattern(text, data.root) for text in (*_image_patterns(data), data.labels or "")]
    named = map(field_key, filter(None, (*data.exclude, data.group_column, deciding_column(data))))
    return {*named, *(key for pattern in patterns for key in pattern.fields)}


def _declaration(data: DataConfig) -> Declaration | None:
    """A dataset.json describes the masks of labelsTr, and no others that a pattern may name."""
    path = data.root / "dataset.json"
    applies = data.labels is None or data.labels.removeprefix("./").startswith("labelsTr/")
    return read_declaration(path) if applies and exists(path) else None


def _candidates(
    data: DataConfig, table: Table | None, declaration: Declaration | None
) -> list[Candidate]:
    images, labels, root = _image_patterns(data), data.labels, data.root
    if table and not images and (column := table.first_of("image", "images")):
        images, root = [f"{{{column}}}"], _root_of_paths(data.root, table, column)
    if table and not labels and images and (column := table.first_of("label", "labels", "mask")):
        labels = f"{{{column}}}"
    if images and labels:
        return pair_files(root, images, labels, table, data.missing_labels, bool(data.unlabelled))
    if images or labels:
        given, missing = ("images", "labels") if images else ("labels", "images")
        columns = f" {table.describe_columns()}" if table else ""
        raise InputError(
            f"the {given} are given, but not the {missing}.{columns} Set data.{missing} to a "
            f"pattern, or give a table with the column `{missing[:-1]}`."
        )
    candidates = _layout_candidates(root, declaration, table, bool(data.unlabelled))
    return join_table(candidates, table, bool(data.unlabelled)) if table else candidates


def _root_of_paths(root: Path, table: Table, column: str) -> Path:
    """Paths in a table start at the root, or at the table if only that finds any."""
    for folder in (root, table.path.parent):
        if any(exists(Pattern(f"{{{column}}}", folder).path(row.cells)) for row in table.rows):
            return folder
    return root


def _layout_candidates(
    root: Path, declaration: Declaration | None, table: Table | None, has_pool: bool
) -> list[Candidate]:
    if declaration and (candidates := declared_candidates(root, declaration, has_pool)):
        return candidates
    if patterns := plain_patterns(root):
        return pair_files(root, *patterns, table=None)
    columns = f" {table.describe_columns()} None is `image`." if table else ""
    raise InputError(
        f"found no cases in {root}, "
        f"which holds {join_truncated(Listings().names(root)) or 'nothing'}. "
        f"It is no Decathlon or nnU-Net folder, nor images/ beside labels/.{columns} "
        f"Set data.images and data.labels, or run `segtrain init {root}`."
    )
