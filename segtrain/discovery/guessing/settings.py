"""The `data` section for a folder: its patterns, the table that goes with them, and the group."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from segtrain.config import DataConfig
from segtrain.discovery import hints
from segtrain.discovery.cases import Dataset
from segtrain.discovery.finder import find_cases
from segtrain.discovery.grouping import id_pattern_for
from segtrain.discovery.guessing.proposal import Proposal, propose_patterns
from segtrain.discovery.joining import id_column
from segtrain.discovery.listing import Listings, exists
from segtrain.discovery.patterns import FIELD
from segtrain.discovery.table import Table, read_table
from segtrain.errors import Finding, InputError, join_truncated

Settings = dict[str, Any]


@dataclass(frozen=True)
class Guess:
    settings: Settings  # all but the root; the table is given by its name
    dataset: Dataset  # what they find
    alternatives: list[tuple[str, Any]] = field(default_factory=list)  # settings, with other values


def guess_settings(root: Path) -> Guess:
    tables = sorted(_tables(root), key=lambda table: "split" not in table.columns)
    guess = _recognised(root, tables)
    if "group" not in guess.settings and (group := _group(guess.dataset)):
        guess = _tried(root, guess.settings | {"group": group}, guess.alternatives)
        message = f"Some cases seem to be of one patient, so data.group is {group!r}."
        guess = _with_finding(guess, Finding("note", message))
    for table in tables:
        has_split = any(map(hints.SPLIT_COLUMN.fullmatch, table.columns))
        if has_split and table.path.name != guess.settings.get("table"):
            message = f"{table.path.name} seems to hold a split, but is not used."
            guess = _with_finding(guess, Finding("warning", message, "See data.table."))
    return guess


def _tables(root: Path) -> Iterator[Table]:
    for name in Listings().names(root):
        if name.lower().endswith((".csv", ".tsv")):
            with suppress(InputError):
                yield read_table(root / name)


def _tried(root: Path, settings: Settings, alternatives: list[tuple[str, Any]]) -> Guess:
    table = root / settings["table"] if "table" in settings else None
    data = DataConfig.model_validate({**settings, "root": root, "table": table})
    return Guess(settings, find_cases(data), alternatives)


def _with_finding(guess: Guess, finding: Finding) -> Guess:
    findings = (*guess.dataset.findings, finding)
    return replace(guess, dataset=replace(guess.dataset, findings=findings))


def _recognised(root: Path, tables: list[Table]) -> Guess:
    listed = []
    for table in tables:
        with suppress(InputError):
            listed.append(_tried(root, {"table": table.path.name}, []))
            if table.first_of("image", "images", "split"):
                return listed[-1]
    try:
        plain = _tried(root, {}, [])
    except InputError:
        if exists(root / "dataset.json") and exists(root / "imagesTr"):
            raise
        return _from_proposal(root, propose_patterns(root), tables)
    telling = (g for g in listed if _has_split(g.dataset) or _patient_column(g.dataset))
    return next((guess for guess in telling if _is_improved(guess.dataset, plain.dataset)), plain)


def _has_split(dataset: Dataset) -> bool:
    """Whether there seems to be a split, which `check` then follows or warns of."""
    return any(
        hints.SPLIT_COLUMN.fullmatch(key) or hints.marks_in_column(dataset.cases, key)
        for key in dataset.cases[0].fields
    )


def _is_improved(listed: Dataset, plain: Dataset) -> bool:
    """A table is taken for its split, or else if it costs no case and raises no error."""
    is_clean = all(finding.severity != "error" for finding in listed.findings)
    return _has_split(listed) or (is_clean and len(listed.cases) >= len(plain.cases))


def _patient_column(dataset: Dataset) -> str | None:
    for key in filter(hints.PATIENT_COLUMN.fullmatch, dataset.cases[0].fields):
        patients = [case.fields.get(key) for case in dataset.cases]
        if all(patients) and len(set(patients)) < len(patients):
            return key
    return None


def _group(dataset: Dataset) -> str | None:
    """A column that names each case's patient, or else a pattern that finds it in the id."""
    by_name = hints.patients_by_name({case.id: case.id for case in dataset.cases})
    return _patient_column(dataset) or (id_pattern_for(by_name) if by_name else None)


def _from_proposal(root: Path, proposal: Proposal, tables: list[Table]) -> Guess:
    plain = _proposed(root, proposal, {})
    listed = (guess for table in tables for guess in _with_table(root, proposal, plain, table))
    guess = next((guess for guess in listed if _is_improved(guess.dataset, plain.dataset)), None)
    if guess is None:
        case = _case_after_patient(plain.dataset)
        guess = _proposed(root, proposal, {"{case}": case}) if case else plain
    used = {path for case in plain.dataset.cases for path in case.paths}
    if strays := [mask.relative_to(root) for mask in proposal.strays if mask not in used]:
        message = f"Left out, as the patterns do not fit them: {join_truncated(strays)}."
        return _with_finding(guess, Finding("warning", message))
    return guess


def _case_after_patient(dataset: Dataset) -> str | None:
    """What to write for `{case}`, so that the id of `001/001_ED` is not `001_001_ED`."""
    pairs = [(case.group, case.fields.get("case", "")) for case in dataset.cases]
    for separator in "_-. ":
        if all(name.startswith(patient + separator) for patient, name in pairs):
            return f"{{patient}}{separator}{{case}}"
        if all(name.endswith(separator + patient) for patient, name in pairs):
            return f"{{case}}{separator}{{patient}}"
    return None


def _with_table(root: Path, proposal: Proposal, plain: Guess, table: Table) -> Iterator[Guess]:
    """The proposal with the table's column of the cases, and then with that of the patients."""
    longer = _case_after_patient(plain.dataset)
    with suppress(InputError):
        if column := _field_for("case", plain.dataset, table):
            if longer:  # The ids hold the patient, whose folder need not be named again.
                starred = _proposed(root, proposal, {"{case}": column, "{patient}": "*"}, table)
                if _group(starred.dataset):
                    yield starred
            yield _proposed(root, proposal, {"{case}": column}, table)
    with suppress(InputError):
        if column := _field_for("patient", plain.dataset, table):
            case = (longer or "{case}").replace("{patient}", column)
            yield _proposed(root, proposal, {"{case}": case, "{patient}": column}, table)


def _field_for(key: str, dataset: Dataset, table: Table) -> str | None:
    """The field for the column that lists most of the values that the cases have for `key`."""
    values = {case.fields[key] for case in dataset.cases if key in case.fields}
    column = id_column(table, values) if values else None
    if not column or 2 * len(values & {row.cells[column] for row in table.rows}) <= len(values):
        return None
    if column != key and column in dataset.cases[0].fields:
        return None
    return "{" + re.sub(r"\W+", "_", table.columns[column].lower()).strip("_") + "}"


def _proposed(
    root: Path, proposal: Proposal, fields: Mapping[str, str], table: Table | None = None
) -> Guess:
    """The proposal's patterns, with other text for some of their `fields`."""

    def filled(patterns: Any) -> Any:
        if isinstance(patterns, Mapping):
            return {name: filled(pattern) for name, pattern in patterns.items()}
        return FIELD.sub(lambda found: fields.get(found[0], found[0]), patterns)

    first, *others = proposal.images.values()
    settings: Settings = {"table": table.path.name} if table else {}
    settings |= filled({"images": proposal.images if others else first, "labels": proposal.labels})
    if "{patient}" in first and (patient := FIELD.fullmatch(filled("{patient}"))):
        settings["group"] = patient[1]
    images: list[Any] = list(proposal.other_images.values())
    if images:
        images.append(proposal.images | proposal.other_images)
    alternatives = [("images", filled(patterns)) for patterns in images]
    alternatives += [("labels", filled(pattern)) for pattern in proposal.other_labels]
    return _tried(root, settings, alternatives)
