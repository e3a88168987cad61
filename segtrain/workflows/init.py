"""`segtrain init`: a short, commented config for a folder of labelled scans."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from segtrain.config import DataConfig
from segtrain.config.values import absolute_path, folder_name
from segtrain.discovery.cases import Case, Dataset
from segtrain.discovery.finder import find_cases
from segtrain.discovery.guessing.proposal import Proposal, propose_patterns
from segtrain.discovery.listing import Listings, exists
from segtrain.discovery.patterns import field_key
from segtrain.discovery.table import Table, read_table
from segtrain.errors import InputError
from segtrain.events import Note, OnEvent, WarningEvent, ignore_event
from segtrain.files import write_text
from segtrain.io import read_mask, read_scan

MAX_REPORTED_FINDINGS = 5
_PATIENT_COLUMNS = ("patient", "patientid", "subject", "subjectid")
_TRAINING_SECTIONS = """\
train:
  time: 1h  # for example 10m or 8h
# model:
#   type: unet2.5d  # for thick slices, or little memory
"""

Settings = dict[str, Any]


def init(data: Path, output: Path | None = None, on_event: OnEvent = ignore_event) -> Path:
    """Write a config for the folder `data`, and return its path. No file is overwritten."""
    root, output = absolute_path(str(data)), output or Path("config.yaml")
    if output.is_dir():
        output /= "config.yaml"
    if os.path.lexists(output):
        raise InputError(f"{output} already exists. Remove it, or name another file with -o.")
    if not exists(root) or not root.is_dir():
        raise InputError(f"{data} is not a folder. Give the folder that holds the scans and masks.")
    settings, comments = _recognise(root)
    dataset = _find(root, settings)
    comments += _class_comments(dataset)
    write_text(output, _config_text(root, output, settings, comments))
    on_event(Note(f"Found {len(dataset.cases)} labelled cases in {data}."))
    problems = [finding for finding in dataset.findings if finding.severity != "note"]
    for finding in problems[:MAX_REPORTED_FINDINGS]:
        on_event(WarningEvent(str(finding)))
    if more := problems[MAX_REPORTED_FINDINGS:]:
        on_event(WarningEvent(f"`segtrain check {output}` lists {len(more)} more problems."))
    return output


def _find(root: Path, settings: Settings) -> Dataset:
    table = root / settings["table"] if "table" in settings else None
    return find_cases(DataConfig.model_validate({**settings, "root": root, "table": table}))


def _recognise(root: Path) -> tuple[Settings, list[str]]:
    """The settings of the `data` section, and lines that could stand in for them."""
    tables = list(_tables(root))
    for table in tables:
        if table.first_of("image", "images", "split"):
            with suppress(InputError):
                settings = {"table": table.path.name, **_grouping(table)}
                _find(root, settings)
                return settings, []
    try:
        _find(root, {})
    except InputError:
        if exists(root / "dataset.json") and exists(root / "imagesTr"):
            raise
        return _from_proposal(root, propose_patterns(root), tables)
    return {}, []


def _tables(root: Path) -> Iterator[Table]:
    for name in Listings().names(root):
        if name.lower().endswith((".csv", ".tsv")):
            with suppress(InputError):
                yield read_table(root / name)


def _grouping(table: Table) -> Settings:
    column = table.first_of(*_PATIENT_COLUMNS)
    patients = [row.cells[column] for row in table.rows] if column else []
    is_repeated = all(patients) and len(set(patients)) < len(patients)
    return {"group": table.columns[column]} if column and is_repeated else {}


def _from_proposal(
    root: Path, proposal: Proposal, tables: list[Table]
) -> tuple[Settings, list[str]]:
    plain = _patterns(proposal, "case")
    for table, column in _tables_of(proposal.cases, tables):
        field = re.sub(r"\W+", "_", table.columns[column].lower()).strip("_")
        if field_key(field) != "case" and f"{{{field}}}" in str(plain):
            continue
        settings = {"table": table.path.name, **_patterns(proposal, field), **_grouping(table)}
        with suppress(InputError):
            if _is_improved(_find(root, settings), proposal):
                return settings, _alternatives(proposal, field)
    return plain, _alternatives(proposal, "case")


def _tables_of(cases: frozenset[str], tables: list[Table]) -> Iterator[tuple[Table, str]]:
    """The tables that list most of the cases, each with the column in which it does."""
    for table in sorted(tables, key=lambda table: "split" not in table.columns):
        hits = {key: len(cases & {row.cells[key] for row in table.rows}) for key in table.columns}
        column = max(hits, key=hits.__getitem__)
        if 2 * hits[column] > len(cases):
            yield table, column


def _is_improved(dataset: Dataset, proposal: Proposal) -> bool:
    """A table is taken for its split, or else if it costs no case and raises no error."""
    is_whole = len(dataset.cases) >= len(proposal.cases)
    is_clean = all(finding.severity != "error" for finding in dataset.findings)
    return any(case.split for case in dataset.cases) or (is_whole and is_clean)


def _renamed(patterns: Any, field: str) -> Any:
    if isinstance(patterns, Mapping):
        return {name: _renamed(pattern, field) for name, pattern in patterns.items()}
    return patterns.replace("{case}", f"{{{field}}}")


def _patterns(proposal: Proposal, field: str) -> Settings:
    first, *others = proposal.images.values()
    patterns = {"images": proposal.images if others else first, "labels": proposal.labels}
    settings: Settings = _renamed(patterns, field)
    return settings | {"group": "patient"} if "{patient}" in first else settings


def _alternatives(proposal: Proposal, field: str) -> list[str]:
    images: list[Any] = list(proposal.other_images.values())
    if images:
        images.append(proposal.images | proposal.other_images)
    lines = [f"images: {_scalar(_renamed(patterns, field))}" for patterns in images]
    lines += [f"labels: {_scalar(_renamed(text, field))}" for text in proposal.other_labels]
    return ["Also found; any of these can replace its line above:", *lines] if lines else []


def _class_comments(dataset: Dataset) -> list[str]:
    labelled = next((case for case in dataset.cases if case.labels), None)
    if dataset.classes or not labelled:
        return []
    with suppress(InputError):
        if classes := _classes_of(labelled):
            intro = "Every class in the masks is trained. To choose or name them, edit this line:"
            return [intro, f"classes: {_scalar(classes)}"]
    return []


def _classes_of(case: Case) -> list[str] | dict[str, int]:
    if not isinstance(case.labels, Path):
        return list(case.labels or ())
    scan = read_scan(case.images[0])
    mask = read_mask(case.labels, scan.volume.grid, scan.source)
    if mask.values is None:
        return [segment.name for segment in mask.segments]
    return {f"class_{value}": int(value) for value in np.unique(mask.values.array) if value}


def _scalar(value: Any) -> str:
    """JSON is YAML, and its quotes keep a pattern's braces from being read as a mapping."""
    return json.dumps(value, ensure_ascii=False)


def _config_text(root: Path, output: Path, settings: Settings, comments: list[str]) -> str:
    folder = absolute_path(str(output.parent))
    # A config that lies with its data can be moved with it.
    place = root.relative_to(folder) if root.is_relative_to(folder) else root
    name = root.name if output.stem == "config" else output.stem
    lines = [
        "# Run `segtrain check` on this file, then `segtrain train`.",
        f"name: {_scalar(folder_name(name))}",
        "data:",
    ]
    if "table" in settings:
        settings = {**settings, "table": (place / settings["table"]).as_posix()}
    for key, value in {"root": place.as_posix(), **settings}.items():
        if isinstance(value, Mapping):
            lines.append(f"  {key}:  # a pattern a channel; the first sets the grid")
            lines += [f"    {_scalar(name)}: {_scalar(text)}" for name, text in value.items()]
        else:
            lines.append(f"  {key}: {_scalar(value)}")
    lines += [f"  # {comment}" for comment in comments]
    return "\n".join([*lines, _TRAINING_SECTIONS])
