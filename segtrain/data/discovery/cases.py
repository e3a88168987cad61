"""The types that describe a dataset before any voxel is read, and look-ups of a case's columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from segtrain.config import DataConfig
from segtrain.data.discovery.patterns import FIELD, field_key, fields_in_name
from segtrain.errors import Finding, InputError
from segtrain.plan import Modality

SplitName = Literal["train", "val", "test"]
PatientSource = Literal["group", "column", "dicom", "name", "copy"]
Normalisation = Literal["nonorm", "zscore", "rescale_to_0_1", "rgb_to_0_1"]  # nnU-Net's names
LabelFiles = Path | Mapping[str, Path] | None


@dataclass
class Candidate:
    """A possible case, as found by a layout, pattern or table, before it is checked."""

    id: str
    fields: Mapping[str, str] = field(default_factory=dict)  # table cells and pattern fields
    images: tuple[Path, ...] = ()
    labels: LabelFiles = None
    place: str = ""  # the table's name and line, if it comes from a table
    problems: list[str] = field(default_factory=list)  # errors, unless the case is excluded
    # Why it is left out of the labelled cases without an error. "draft" means that its mask is an
    # uncorrected prediction, and "unlisted" that the table or dataset.json does not list it.
    skipped: Literal["no mask", "no image", "draft", "unlisted"] | None = None
    joins_pool: bool = False  # it is skipped, but is used as an unlabelled scan


@dataclass(frozen=True)
class Case:
    """One scan and its mask."""

    id: str  # as shown to the user; unique, and may contain any character
    file_stem: str  # the id as a safe file name; unique, ignoring case
    images: tuple[Path, ...]  # one path per channel, or one 4D file
    labels: LabelFiles  # one file, one file per class, or None for an empty mask
    group: str  # the patient, as defined in patients.py; the case id if that is unknown
    split: SplitName | None = None
    fields: Mapping[str, str] = field(default_factory=dict, compare=False)  # as in `Candidate`
    group_source: PatientSource | None = None

    @property
    def patient(self) -> str | None:
        """The group, or None if nothing identifies the patient."""
        return self.group if self.group_source else None

    @property
    def paths(self) -> tuple[Path, ...]:
        """The image paths, followed by the mask paths."""
        labels = [self.labels] if isinstance(self.labels, Path) else (self.labels or {}).values()
        return (*self.images, *labels)


@dataclass(frozen=True)
class Dataset:
    """The cases that a config selects, with the metadata found in their folder."""

    cases: tuple[Case, ...]  # sorted by id
    channels: tuple[str, ...] = ()  # names, if the config or dataset.json gives any
    modalities: tuple[Modality | None, ...] = ()  # from dataset.json
    normalisations: tuple[Normalisation | None, ...] = ()  # from dataset.json
    classes: Mapping[str, tuple[int, ...]] | None = None  # from dataset.json, without background
    ignore: int | None = None  # from dataset.json
    folds: tuple[frozenset[str], ...] = ()  # each fold's validation ids, from splits_final.json
    # For each of those folds, the ids that are in neither its `train` nor its `val` list.
    unlisted: Mapping[int, frozenset[str]] = field(default_factory=dict)
    drafts: frozenset[str] = frozenset()  # ids left out because the mask is a raw prediction
    unlabelled: tuple[Case, ...] = ()  # scans with no mask, if data.unlabelled asks for them
    # Val and test scans that are in neither `cases` nor `unlabelled`. They are listed only so that
    # other scans of their patients can be kept out of the unlabelled pool.
    set_aside: tuple[Case, ...] = ()
    findings: tuple[Finding, ...] = ()

    def with_findings(self, *findings: Finding) -> "Dataset":
        return replace(self, findings=(*self.findings, *findings))


def is_id_pattern(column: str) -> bool:
    """Return whether `column` is a pattern to match against case ids, such as `{patient}_*`."""
    return bool(FIELD.search(column)) and not FIELD.fullmatch(column)


def column_value(case: Candidate | Case, column: str) -> str | None:
    """Return the case's table cell or pattern field named `column`, or None if it has none.

    If `column` is an id pattern, return the part of the id that its fields match, or the whole id
    if it does not match.
    """
    if is_id_pattern(column):
        return fields_in_name(column, case.id) or case.id
    key = field_key(column)
    return case.fields.get(key, case.id if key in ("id", "case") else None)


def require_column(setting: str, column: str, cases: Sequence[Candidate | Case]) -> None:
    """Raise an error about `setting` unless at least one case has a value for `column`."""
    if cases and all(column_value(case, column) is None for case in cases):
        known = dict.fromkeys(["id", *(key for case in cases for key in case.fields)])
        raise InputError(
            f"{setting} names {column!r}, which is neither a table column nor a pattern field. "
            f"Choose from {', '.join(known)}, or add it as one."
        )


def is_excluded(candidate: Candidate, data: DataConfig) -> bool:
    return any(column_value(candidate, key) in values for key, values in data.exclude.items())
