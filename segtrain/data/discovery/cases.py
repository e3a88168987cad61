"""What a data set is made of, before any voxel is read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from segtrain.data.discovery.patterns import FIELD, field_key, fields_in_name
from segtrain.errors import Finding, InputError
from segtrain.plan import Modality

Side = Literal["train", "val", "test"]
PatientSource = Literal["group", "column", "dicom", "name", "copy"]
Normalisation = Literal["nonorm", "zscore", "rescale_to_0_1", "rgb_to_0_1"]  # nnU-Net's words
LabelFiles = Path | Mapping[str, Path] | None


@dataclass
class Candidate:
    """A case as a layout, a pattern or a table proposes it, before exclusion and grouping."""

    id: str
    fields: Mapping[str, str] = field(default_factory=dict)  # its table cells and matched fields
    images: tuple[Path, ...] = ()
    labels: LabelFiles = None
    place: str = ""  # the table row, if any
    problems: list[str] = field(default_factory=list)  # errors, unless the case is excluded
    # It is no case for that, with no error. One that is `unlabelled` joins the pool.
    lacks: Literal["mask", "correction", "image", "row", "unlabelled"] | None = None


@dataclass(frozen=True)
class Case:
    """One labelled scan."""

    id: str  # as the user knows it; unique, and may hold any text
    file_stem: str  # the id made safe as one file name; unique, ignoring case
    images: tuple[Path, ...]  # a path a channel, or one 4D file
    labels: LabelFiles  # one file, a file a class, or an empty mask
    group: str  # its patient, as patients.py finds it; the id where nothing tells
    split: Side | None = None
    fields: Mapping[str, str] = field(default_factory=dict, compare=False)  # as its candidate's
    group_source: PatientSource | None = None

    @property
    def patient(self) -> str | None:
        """The group, if anything says who the patient is."""
        return self.group if self.group_source else None

    @property
    def paths(self) -> tuple[Path, ...]:
        labels = [self.labels] if isinstance(self.labels, Path) else (self.labels or {}).values()
        return (*self.images, *labels)


@dataclass(frozen=True)
class Dataset:
    """The cases that a config names, with what their folder declares about them."""

    cases: tuple[Case, ...]  # sorted by id
    channels: tuple[str, ...] = ()  # names, if the config or dataset.json gives any
    modalities: tuple[Modality | None, ...] = ()  # from dataset.json
    normalisations: tuple[Normalisation | None, ...] = ()  # from dataset.json
    classes: Mapping[str, tuple[int, ...]] | None = None  # from dataset.json; no background
    ignore: int | None = None  # from dataset.json
    folds: tuple[frozenset[str], ...] = ()  # each fold's held-out ids, from splits_final.json
    unlisted: Mapping[int, frozenset[str]] = field(default_factory=dict)  # on no side, by fold
    drafts: frozenset[str] = frozenset()  # left out, as their masks are uncorrected predictions
    unlabelled: tuple[Case, ...] = ()  # scans with no mask, if data.unlabelled asks for them
    set_aside: tuple[Case, ...] = ()  # beside a pool: val and test scans that are neither of these
    findings: tuple[Finding, ...] = ()


def is_id_pattern(column: str) -> bool:
    """Whether a column is given as a pattern for the id, such as `{patient}_*`."""
    return bool(FIELD.search(column)) and not FIELD.fullmatch(column)


def column_value(case: Candidate | Case, column: str) -> str | None:
    """A cell or a field. A pattern gives what its fields span in the id, or else the whole id."""
    if is_id_pattern(column):
        return fields_in_name(column, case.id) or case.id
    key = field_key(column)
    return case.fields.get(key, case.id if key in ("id", "case") else None)


def require_column(setting: str, column: str, cases: Sequence[Candidate | Case]) -> None:
    if cases and all(column_value(case, column) is None for case in cases):
        known = dict.fromkeys(["id", *(key for case in cases for key in case.fields)])
        raise InputError(
            f"{setting} names {column!r}, which is no column of a table and no field of a "
            f"pattern. Choose from {', '.join(known)}, or add it as one."
        )
