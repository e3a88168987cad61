"""Guess a folder's `data` section: its patterns, its table of cases and the cases to exclude."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from segtrain.config import DataConfig
from segtrain.data.discovery.assigned_splits import parse_split, splits_in_column
from segtrain.data.discovery.cases import Case, Dataset
from segtrain.data.discovery.finder import find_cases
from segtrain.data.discovery.pairing import id_column
from segtrain.data.discovery.patients import MAX_SCANS_PER_PATIENT, NOT_A_PATIENT, PATIENT_COLUMN
from segtrain.data.discovery.patterns import FIELD, Listings, exists
from segtrain.data.discovery.table import KNOWN_COLUMNS, UNTITLED, Table, read_table
from segtrain.data.guessing.evidence import FITS_BY_INDEX, Evidence, Sample
from segtrain.data.guessing.interpretations import (
    WANTED_SAMPLES,
    Interpretation,
    find_interpretations,
)
from segtrain.errors import Finding, InputError, join_truncated
from segtrain.events import OnEvent

MAX_GUESSES = 8
Settings = dict[str, Any]


@dataclass(frozen=True)
class Guess:
    settings: Settings  # the `data` section without `root`; `table` is a file name in the root
    dataset: Dataset  # the cases that these settings find
    unused: tuple[str, ...] = ()  # the patterns of the cases' other files


def guess_settings(root: Path, on_event: OnEvent) -> tuple[list[Guess], list[str]]:
    """Return every plausible guess, and sentences that explain why there is more than one."""
    tables = sorted(_read_tables(root), key=lambda table: "split" not in table.columns)
    training_tables = [table for table in tables if _split_of(table.path) in (None, "train")]
    guess = _known_layout(root, training_tables)
    if guess:
        return [_without_test_cases(root, guess, tables)], []
    interpretations = find_interpretations(root, on_event)
    guesses = []
    for interpretation in interpretations.plausible[:MAX_GUESSES]:
        guess = _from_interpretation(root, interpretation, training_tables)
        guess = _without_test_cases(root, guess, tables)
        used = {path for case in guess.dataset.cases for path in case.paths}
        unmatched = [m.relative_to(root) for m in interpretations.unmatched_masks if m not in used]
        if unmatched:
            message = f"Left out, as the patterns do not fit them: {join_truncated(unmatched)}."
            guess = replace(guess, dataset=guess.dataset.with_findings(Finding("warning", message)))
        guesses.append(guess)
    return guesses, interpretations.ambiguities


def try_settings(root: Path, settings: Settings, unused: tuple[str, ...] = ()) -> Guess:
    """Find the cases that `settings` select. Raises `InputError` if there are none."""
    table = root / settings["table"] if "table" in settings else None
    data = DataConfig.model_validate({**settings, "root": root, "table": table})
    return Guess(settings, find_cases(data), unused)


def _read_tables(root: Path) -> Iterator[Table]:
    for name in Listings().names(root):
        is_test_list = name.lower().endswith(".txt") and _split_of(root / name) == "test"
        if is_test_list or name.lower().endswith((".csv", ".tsv")):
            with suppress(InputError):
                yield read_table(root / name)


def _split_of(table_path: Path) -> str | None:
    return parse_split(table_path.stem, strict=True)


def _known_layout(root: Path, tables: Sequence[Table]) -> Guess | None:
    """Return the guess for a table of paths or a layout that needs no patterns, if there is one."""
    with_tables = []
    for table in tables:
        with suppress(InputError):
            with_tables.append(try_settings(root, {"table": table.path.name}))
    for guess in with_tables:
        lists_paths = {"image", "images"} & _columns(guess.dataset)
        if lists_paths and _voxels_agree(guess.dataset, is_declared=True):
            return guess
    is_declared = exists(root / "dataset.json") and exists(root / "imagesTr")
    try:
        plain = try_settings(root, {})
    except InputError:
        if is_declared:
            raise
        return None
    informative = (g for g in with_tables if _has_split(g.dataset) or _has_patients(g.dataset))
    guess = next((g for g in informative if _table_helps(g.dataset, plain.dataset)), plain)
    return guess if _voxels_agree(guess.dataset, is_declared) else None


def _voxels_agree(dataset: Dataset, is_declared: bool) -> bool:
    """Check on a few cases that the images are not masks, and that the masks align with them.

    A layout declared by dataset.json or a table is trusted, unless a channel reveals the mask.
    """
    cases = [case for case in dataset.cases if isinstance(case.labels, Path)]
    cases = cases[:: max(1, len(cases) // WANTED_SAMPLES)][:WANTED_SAMPLES]
    samples = [
        Sample({str(n): path for n, path in enumerate(case.images)}, {"mask": case.paths[-1]})
        for case in cases
    ]
    evidence = Evidence(samples)
    for number, path in enumerate(cases[0].images if cases else ()):
        if not evidence.is_mask(str(number)):
            continue
        if not is_declared:
            return False
        if evidence.reveals_mask(str(number), "mask"):
            raise InputError(
                f"{path} is listed as an image, but is a mask much like {cases[0].labels}, so the "
                "model would be given the answer. Take it out of the list, or write the config "
                "by hand if this is intended."
            )
    return is_declared or not evidence.is_readable("0") or evidence.fit("0", "mask") > FITS_BY_INDEX


def _columns(dataset: Dataset) -> set[str]:
    return {key for case in dataset.cases for key in case.fields}


def _has_split(dataset: Dataset) -> bool:
    return "split" in _columns(dataset) or any(case.split for case in dataset.cases)


def _has_patients(dataset: Dataset) -> bool:
    has_column = any(map(PATIENT_COLUMN.fullmatch, _columns(dataset)))
    return has_column and _patient_count(dataset) < len(dataset.cases)


def _patient_count(dataset: Dataset) -> int:
    return len({case.group for case in dataset.cases})


def _table_helps(with_table: Dataset, plain: Dataset) -> bool:
    """Return whether a table adds splits or patients, or at least loses no case and is valid."""
    is_valid = all(finding.severity != "error" for finding in with_table.findings)
    adds_split = _has_split(with_table) and not _has_split(plain)
    adds_patients = _has_patients(with_table) and not _has_patients(plain)
    return adds_split or adds_patients or (is_valid and len(with_table.cases) >= len(plain.cases))


def _without_test_cases(root: Path, guess: Guess, tables: Sequence[Table]) -> Guess:
    """Exclude the cases that are marked as test by any table that the config does not use."""
    cases = [case for case in guess.dataset.cases if case.split != "test"]
    excluded: set[str] = set()
    sources = []
    for table in tables:
        if table.path.name == guess.settings.get("table"):
            continue
        test_names = _test_row_names(table)
        ids = {case.id for case in cases if not test_names.isdisjoint(_names_of(root, case))}
        if ids:
            excluded |= ids
            sources.append(table.path.name)
    if not excluded:
        return guess
    guess = try_settings(root, guess.settings | {"exclude": sorted(excluded)}, guess.unused)
    message = f"{join_truncated(sources)} calls {len(excluded)} cases test, so they are excluded."
    return replace(guess, dataset=guess.dataset.with_findings(Finding("note", message)))


def _names_of(root: Path, case: Case) -> list[str | None]:
    """Return the texts by which a table may refer to a case."""
    image = case.images[0]
    relative = Path(os.path.relpath(image, root)).as_posix()
    return [case.id, case.group, case.fields.get("case"), image.name, relative]


def _test_row_names(table: Table) -> set[str]:
    """Return the cells that may identify a table's test rows: ids, paths and patients."""
    rows = {str(row.line): row.cells for row in table.rows}
    test_lines, names = set(), set()
    if _split_of(table.path) == "test":
        test_lines = set(rows)
        names = set(table.columns.values())  # In a list with no header, the first line is a case.
    for key in table.columns:
        splits = splits_in_column(key, {line: cells[key] for line, cells in rows.items()})
        test_lines |= {line for line, split in splits.items() if split == "test"}
    first = next(key for key in table.columns if key != UNTITLED or len(table.columns) == 1)
    keys = [k for k in table.columns if k in (first, *KNOWN_COLUMNS) or PATIENT_COLUMN.fullmatch(k)]
    return names | {rows[line][key].removeprefix("./") for line in test_lines for key in keys}


def _from_interpretation(root: Path, option: Interpretation, tables: Sequence[Table]) -> Guess:
    """Turn an interpretation into settings, with the first table that helps, if any does."""
    plain = _try_patterns(root, option, {})
    if _patients_are_sites(plain.dataset):
        option = _with_fields_replaced(option, {"{patient}": "{site}"})
        plain = _try_patterns(root, option, {})
    for table in tables:
        for guess in _guesses_with_table(root, option, plain.dataset, table):
            if _table_helps(guess.dataset, plain.dataset):
                return guess
    case_pattern = _case_with_patient(plain.dataset)
    return _try_patterns(root, option, {"{case}": case_pattern}) if case_pattern else plain


def _patients_are_sites(dataset: Dataset) -> bool:
    """Return whether the `{patient}` folders look like sites or batches: few, with many scans."""
    pairs = [(case.fields.get("patient", ""), case.fields["case"]) for case in dataset.cases]
    scan_counts = Counter(folder for folder, _ in pairs)
    if "" in scan_counts:
        return False
    most_scans = max(scan_counts.values())
    if most_scans > MAX_SCANS_PER_PATIENT or all(map(NOT_A_PATIENT.search, scan_counts)):
        return True
    are_visits = len({name for _, name in pairs}) < len(pairs)
    names_contain_folder = all(folder in name for folder, name in pairs)
    return most_scans > len(scan_counts) and not (are_visits or names_contain_folder)


def _case_with_patient(dataset: Dataset) -> str | None:
    """If every case name includes its patient, return a replacement for `{case}` that says so.

    Without it, `001/001_ED` would get the id `001_001_ED`.
    """
    pairs = [(c.fields.get("patient", c.id), c.fields.get("case", "")) for c in dataset.cases]
    for separator in "_-. ":
        if all(name.startswith(patient + separator) for patient, name in pairs):
            return f"{{patient}}{separator}{{case}}"
        if all(name.endswith(separator + patient) for patient, name in pairs):
            return f"{{case}}{separator}{{patient}}"
    return None


def _guesses_with_table(
    root: Path, option: Interpretation, plain: Dataset, table: Table
) -> Iterator[Guess]:
    """Yield guesses that join the table by its column of cases, and then by that of patients."""
    case_pattern = _case_with_patient(plain)
    with suppress(InputError):
        column = _column_as_field("case", plain, table)
        if column and case_pattern:  # The ids include the patient, so its folder can be a star.
            starred = _try_patterns(root, option, {"{case}": column, "{patient}": "*"}, table)
            if _patient_count(starred.dataset) == _patient_count(plain):
                yield starred
        if column:
            yield _try_patterns(root, option, {"{case}": column}, table)
    with suppress(InputError):
        column = _column_as_field("patient", plain, table)
        if column:
            case = (case_pattern or "{case}").replace("{patient}", column)
            yield _try_patterns(root, option, {"{case}": case, "{patient}": column}, table)


def _column_as_field(key: str, dataset: Dataset, table: Table) -> str | None:
    """Return `{title}` for the column that lists over half of the values of the field `key`."""
    values = {case.fields[key] for case in dataset.cases if key in case.fields}
    column = id_column(table, values) if values else None
    if not column or 2 * len(values & {row.cells[column] for row in table.rows}) <= len(values):
        return None
    if column != key and column in dataset.cases[0].fields:
        return None
    return "{" + re.sub(r"\W+", "_", table.columns[column].lower()).strip("_") + "}"


def _try_patterns(
    root: Path, option: Interpretation, replacements: Mapping[str, str], table: Table | None = None
) -> Guess:
    """Try an interpretation's patterns, after replacing some of their fields."""
    option = _with_fields_replaced(option, replacements)
    first, *others = option.images.values()
    settings: Settings = {"table": table.path.name} if table else {}
    settings |= {"images": option.images if others else first, "labels": option.labels}
    patient = FIELD.fullmatch(replacements.get("{patient}", ""))
    if patient:  # The column's title may not be one that is recognised as a patient's.
        settings["group"] = patient[1]
    if option.classes:
        settings["classes"] = list(option.classes)
    if option.align_by_index:
        settings["align"] = "index"
    return try_settings(root, settings, option.unused)


def _with_fields_replaced(option: Interpretation, texts: Mapping[str, str]) -> Interpretation:
    def fill(pattern: str) -> str:
        return FIELD.sub(lambda field: texts.get(field[0], field[0]), pattern)

    images = {name: fill(pattern) for name, pattern in option.images.items()}
    unused = tuple(map(fill, option.unused))
    return replace(option, images=images, labels=fill(option.labels), unused=unused)
