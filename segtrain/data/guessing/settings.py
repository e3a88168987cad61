"""The `data` section for each reading of a folder: its patterns, and the table that fits them."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from segtrain.config import DataConfig
from segtrain.data.discovery.assigned_splits import marks_in_column, side_of
from segtrain.data.discovery.cases import Case, Dataset
from segtrain.data.discovery.finder import find_cases
from segtrain.data.discovery.pairing import id_column
from segtrain.data.discovery.patients import MAX_SCANS_A_PATIENT, NOT_A_PATIENT, PATIENT_COLUMN
from segtrain.data.discovery.patterns import FIELD, Listings, exists
from segtrain.data.discovery.table import KNOWN_COLUMNS, UNTITLED, Table, read_table
from segtrain.data.guessing.evidence import FITS_BY_INDEX, Evidence, Sample
from segtrain.data.guessing.readings import WANTED_SAMPLES, Reading, find_readings
from segtrain.errors import Finding, InputError, join_truncated
from segtrain.events import OnEvent

MAX_READINGS = 8
Settings = dict[str, Any]


@dataclass(frozen=True)
class Guess:
    settings: Settings  # all but the root; the table is given by its name
    dataset: Dataset  # what they find
    unused: tuple[str, ...] = ()  # the patterns of the cases' other files


def guess_settings(root: Path, on_event: OnEvent) -> tuple[list[Guess], list[str]]:
    """A guess for each reading that the evidence leaves, and what is in doubt."""
    tables = sorted(_tables(root), key=lambda table: "split" not in table.columns)
    for_training = [t for t in tables if side_of(t.path.stem, True) in (None, "train")]
    guess = _recognised(root, for_training)
    if guess:
        return [_without_test_cases(root, guess, tables)], []
    readings = find_readings(root, on_event)
    guesses = []
    for reading in readings.left[:MAX_READINGS]:
        guess = _without_test_cases(root, _from_reading(root, reading, for_training), tables)
        used = {path for case in guess.dataset.cases for path in case.paths}
        strays = [mask.relative_to(root) for mask in readings.strays if mask not in used]
        if strays:
            message = f"Left out, as the patterns do not fit them: {join_truncated(strays)}."
            guess = _with_finding(guess, Finding("warning", message))
        guesses.append(guess)
    return guesses, readings.doubts


def _tables(root: Path) -> Iterator[Table]:
    for name in Listings().names(root):
        is_test_list = name.lower().endswith(".txt") and side_of(name, True) == "test"
        if is_test_list or name.lower().endswith((".csv", ".tsv")):
            with suppress(InputError):
                yield read_table(root / name)


def tried(root: Path, settings: Settings, unused: tuple[str, ...] = ()) -> Guess:
    table = root / settings["table"] if "table" in settings else None
    data = DataConfig.model_validate({**settings, "root": root, "table": table})
    return Guess(settings, find_cases(data), unused)


def _with_finding(guess: Guess, finding: Finding) -> Guess:
    findings = (*guess.dataset.findings, finding)
    return replace(guess, dataset=replace(guess.dataset, findings=findings))


def _recognised(root: Path, tables: Sequence[Table]) -> Guess | None:
    """A table of paths, or a layout that needs no patterns, if there is one."""
    listed = []
    for table in tables:
        with suppress(InputError):
            listed.append(tried(root, {"table": table.path.name}))
    of_paths = [guess for guess in listed if {"image", "images"} & _columns(guess.dataset)]
    is_declared = bool(of_paths) or (exists(root / "dataset.json") and exists(root / "imagesTr"))
    try:
        guess = of_paths[0] if of_paths else tried(root, {})
    except InputError:
        if is_declared:
            raise
        return None
    if not of_paths:
        telling = (own for own in listed if _has_split(own.dataset) or _has_patients(own.dataset))
        guess = next((own for own in telling if _is_improved(own.dataset, guess.dataset)), guess)
    return guess if _is_borne_out(guess.dataset, is_declared) else None


def _is_borne_out(dataset: Dataset, is_declared: bool) -> bool:
    """Test a layout against the voxels. A declared one is not guessed anew, but may be refused."""
    cases = [case for case in dataset.cases if isinstance(case.labels, Path)]
    cases = cases[:: max(1, len(cases) // WANTED_SAMPLES)][:WANTED_SAMPLES]
    samples = [
        Sample({str(n): path for n, path in enumerate(case.images)}, {"mask": case.paths[-1]})
        for case in cases
    ]
    evidence = Evidence(samples)
    for number, path in enumerate(cases[0].images if cases else ()):
        is_mask = evidence.is_mask(str(number))
        if is_declared and is_mask and evidence.gives_away(str(number), "mask"):
            raise InputError(
                f"{path} is listed as an image, but is a mask much like {cases[0].labels}, so the "
                "model would be given the answer. Take it out of the list, or write the config "
                "by hand if it is meant."
            )
        if is_mask and not is_declared:
            return False
    return is_declared or not evidence.is_read("0") or evidence.fit("0", "mask") > FITS_BY_INDEX


def _columns(dataset: Dataset) -> set[str]:
    return {key for case in dataset.cases for key in case.fields}


def _has_split(dataset: Dataset) -> bool:
    return "split" in _columns(dataset) or any(case.split for case in dataset.cases)


def _has_patients(dataset: Dataset) -> bool:
    has_column = any(map(PATIENT_COLUMN.fullmatch, _columns(dataset)))
    return has_column and _patient_count(dataset) < len(dataset.cases)


def _patient_count(dataset: Dataset) -> int:
    return len({case.group for case in dataset.cases})


def _is_improved(listed: Dataset, plain: Dataset) -> bool:
    """A table is taken for its split or its patients, or if it costs no case and has no error."""
    is_clean = all(finding.severity != "error" for finding in listed.findings)
    adds_split = _has_split(listed) and not _has_split(plain)
    adds_patients = _has_patients(listed) and not _has_patients(plain)
    return adds_split or adds_patients or (is_clean and len(listed.cases) >= len(plain.cases))


def _without_test_cases(root: Path, guess: Guess, tables: Sequence[Table]) -> Guess:
    """Exclude the cases that a table other than the config's own calls test."""
    cases, excluded, sources = guess.dataset.cases, set[str](), []
    for table in tables:
        tested = set() if table.path.name == guess.settings.get("table") else _test_cells(table)
        found = {
            case.id
            for case in cases
            if case.split != "test"
            and tested & {case.id, case.group, case.fields.get("case"), *_spellings(root, case)}
        }
        if found:
            excluded |= found
            sources.append(table.path.name)
    if not excluded:
        return guess
    guess = tried(root, guess.settings | {"exclude": sorted(excluded)}, guess.unused)
    message = f"{join_truncated(sources)} calls {len(excluded)} cases test, so they are excluded."
    return _with_finding(guess, Finding("note", message))


def _spellings(root: Path, case: Case) -> list[str]:
    """How a table may name a case's first image."""
    image = case.images[0]
    return [image.name, Path(os.path.relpath(image, root)).as_posix()]


def _test_cells(table: Table) -> set[str]:
    """What may identify the test rows: their cells in the columns that tell the rows apart."""
    rows = {str(row.line): row.cells for row in table.rows}
    tested = set(rows) if side_of(table.path.stem, True) == "test" else set()
    names = set(table.columns.values()) if tested else set()  # A bare list has no header.
    for key in table.columns:
        marks = marks_in_column(key, {line: cells[key] for line, cells in rows.items()})
        tested |= {line for line, side in marks.items() if side == "test"}
    first = next(key for key in table.columns if key != UNTITLED or len(table.columns) == 1)
    keys = [k for k in table.columns if k in (first, *KNOWN_COLUMNS) or PATIENT_COLUMN.fullmatch(k)]
    return names | {rows[line][key].removeprefix("./") for line in tested for key in keys}


def _from_reading(root: Path, reading: Reading, tables: Sequence[Table]) -> Guess:
    plain = _proposed(root, reading, {})
    if _has_folders_of_sites(plain.dataset):
        reading = _filled(reading, {"{patient}": "{site}"})
        plain = _proposed(root, reading, {})
    listed = (guess for table in tables for guess in _with_table(root, reading, plain, table))
    guess = next((guess for guess in listed if _is_improved(guess.dataset, plain.dataset)), None)
    if guess:
        return guess
    case = _case_after_patient(plain.dataset)
    return _proposed(root, reading, {"{case}": case}) if case else plain


def _has_folders_of_sites(dataset: Dataset) -> bool:
    """Whether the folders that were taken for patients are sites or batches: few, and full."""
    pairs = [(case.fields.get("patient", ""), case.fields["case"]) for case in dataset.cases]
    scans = Counter(folder for folder, _ in pairs)
    if "" in scans:
        return False
    if max(scans.values()) > MAX_SCANS_A_PATIENT or all(map(NOT_A_PATIENT.search, scans)):
        return True
    are_visits = len({name for _, name in pairs}) < len(pairs)
    are_named_after = all(folder in name for folder, name in pairs)
    return max(scans.values()) > len(scans) and not (are_visits or are_named_after)


def _case_after_patient(dataset: Dataset) -> str | None:
    """What to write for `{case}`, so that the id of `001/001_ED` is not `001_001_ED`."""
    pairs = [
        (case.fields.get("patient", case.id), case.fields.get("case", "")) for case in dataset.cases
    ]
    for separator in "_-. ":
        if all(name.startswith(patient + separator) for patient, name in pairs):
            return f"{{patient}}{separator}{{case}}"
        if all(name.endswith(separator + patient) for patient, name in pairs):
            return f"{{case}}{separator}{{patient}}"
    return None


def _with_table(root: Path, reading: Reading, plain: Guess, table: Table) -> Iterator[Guess]:
    """The reading with the table's column of the cases, and then with that of the patients."""
    longer = _case_after_patient(plain.dataset)
    with suppress(InputError):
        if column := _field_for("case", plain.dataset, table):
            if longer:  # The ids hold the patient, whose folder need not be named again.
                starred = _proposed(root, reading, {"{case}": column, "{patient}": "*"}, table)
                if _patient_count(starred.dataset) == _patient_count(plain.dataset):
                    yield starred
            yield _proposed(root, reading, {"{case}": column}, table)
    with suppress(InputError):
        if column := _field_for("patient", plain.dataset, table):
            case = (longer or "{case}").replace("{patient}", column)
            yield _proposed(root, reading, {"{case}": case, "{patient}": column}, table)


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
    root: Path, reading: Reading, fields: Mapping[str, str], table: Table | None = None
) -> Guess:
    """The reading's patterns, with other text for some of their `fields`."""
    reading = _filled(reading, fields)
    first, *others = reading.images.values()
    settings: Settings = {"table": table.path.name} if table else {}
    settings |= {"images": reading.images if others else first, "labels": reading.labels}
    patient = FIELD.fullmatch(fields.get("{patient}", ""))
    if patient:  # The table's title for the patient may be any word.
        settings["group"] = patient[1]
    if reading.classes:
        settings["classes"] = list(reading.classes)
    if reading.is_by_index:
        settings["align"] = "index"
    return tried(root, settings, reading.unused)


def _filled(reading: Reading, fields: Mapping[str, str]) -> Reading:
    def fill(pattern: str) -> str:
        return FIELD.sub(lambda found: fields.get(found[0], found[0]), pattern)

    images = {name: fill(pattern) for name, pattern in reading.images.items()}
    unused = tuple(map(fill, reading.unused))
    return replace(reading, images=images, labels=fill(reading.labels), unused=unused)
