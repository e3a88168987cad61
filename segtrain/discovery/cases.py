"""What a data set is made of, before any voxel is read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from segtrain.errors import Finding
from segtrain.plan import Modality

Side = Literal["train", "val", "test"]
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
    lacks: Literal["mask", "image", "row"] | None = None  # left out for that, with no error


@dataclass(frozen=True)
class Case:
    """One labelled scan."""

    id: str  # as the user knows it; unique, and may hold any text
    file_stem: str  # the id made safe as one file name; unique, ignoring case
    images: tuple[Path, ...]  # a path a channel, or one 4D file
    labels: LabelFiles  # one file, a file a class, or an empty mask
    group: str  # the id, unless `data.group` is set
    split: Side | None = None
    fields: Mapping[str, str] = field(default_factory=dict, compare=False)  # as its candidate's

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
    findings: tuple[Finding, ...] = ()
