"""Where the names of a mask's values come from, if the file has none: the user, or a run.

A mask as named segments. The names are the file's own, the user's, or those of a run.

Writing named segments as a SEG, an RTSTRUCT or a .seg.nrrd.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from segtrain import io
from segtrain.errors import InputError, join_truncated
from segtrain.events import Note, OnEvent, WarningEvent
from segtrain.files import name_key
from segtrain.geometry import Grid
from segtrain.io import Mask, Scan, Segment
from segtrain.io.descriptions import UNNAMED, Algorithm, Description
from segtrain.io.dicom.derived import type_of_name
from segtrain.io.mask_files import class_name
from segtrain.io.names import suffix_among, unique_names
from segtrain.io.origins import is_draft
from segtrain.labels import LabelMap, Painter, class_colour
from segtrain.plan import Plan, Target
from segtrain.runs.folder import Run
from segtrain.runs.provenance import ModelHeader

NAME_THEM = "--class NAME=VALUE"

Classes = dict[str, set[int]]  # each one's values in the mask

# What 3D Slicer calls the value N of a file that it opens, and what segtrain does.
PLACEHOLDER = re.compile(r"(?:Segment|class)_(\d{1,9})")
REMEDY = f"give --run the run that predicted it, or {NAME_THEM}"

Unnamed = Mapping[int, Segment]  # by value

NAMED_FORMATS: tuple[io.MaskFormat, ...] = ("seg.nrrd", "seg", "rtstruct")
FORMAT_WORDS: dict[str, io.DicomFormat] = {
    "seg": "seg",
    "rtstruct": "rtstruct",
    "rtss": "rtstruct",
    "rs": "rtstruct",
}


def parse_classes(texts: Sequence[str]) -> Classes:
    """Of `NAME=VALUE` or `NAME=VALUE,VALUE` each."""
    classes: Classes = {}
    for text in texts:
        name, _, listed = (part.strip() for part in text.rpartition("="))
        values = [value.strip() for value in listed.split(",")]
        if not name or not all(value.isdecimal() and int(value) for value in values):
            raise InputError(
                f"--class {text} is not a name and a value from 1 up. Write it as liver=1, or as "
                "liver=1,2 for a class of several values."
            )
        classes.setdefault(name, set()).update(map(int, values))
    return classes


@dataclass(frozen=True)
class NamingRun:
    """A run whose classes a mask has."""

    path: Path
    plan: Plan

    @classmethod
    def read(cls, path: Path) -> Self:
        """Only the plan is read, so neither torch nor the model's own code is needed."""
        if Run(path).plan.exists():
            return cls(path, Run(path).read_plan())
        header = ModelHeader.read(Run(path).model if path.is_dir() else path)
        if not header:
            raise InputError(
                f"{path} is neither a run folder nor a model file. Give --run the one that "
                f"predicted the mask, or name its values with {NAME_THEM}."
            )
        return cls(path, header.plan)

    @property
    def classes(self) -> Classes:
        """None have values if they overlap, since each is then predicted as a file of its own."""
        labelling = self.plan.labelling
        if labelling.arrangement == "overlapping":
            return {}
        return {name: set(labelling.values_of(n)) for n, name in enumerate(labelling.names)}


@dataclass(frozen=True)
class Namer:
    """Names the classes of the mask at `path`, which is to lie on `scan`."""

    path: Path
    scan: Scan
    given: Classes
    run: NamingRun | None
    on_event: OnEvent

    def segments(self, mask: Mask) -> list[Segment]:
        named, unnamed = _split(mask)
        if self.path.is_dir():
            named = [replace(each, name=self._run_name(each.name) or each.name) for each in named]
        if named and not unnamed:
            if self.given:
                self.on_event(WarningEvent(f"{self.path} names its classes: --class is not used."))
            return named
        classes = self._classes(unnamed.keys(), is_partly_named=bool(named))
        if named:  # A class of which no value is left has been renamed.
            classes = {name: own for name, own in classes.items() if own & unnamed.keys()}
        rest = {v: s for v, s in unnamed.items() if not any(v in own for own in classes.values())}
        if not (classes or rest):
            raise InputError(f"{self.path} is empty and names no class. To write it, {REMEDY}.")
        self._check_unnamed(rest)
        parts = {
            name: [unnamed[value] for value in sorted(values & unnamed.keys())]
            + [each for each in named if each.name == name]
            for name, values in classes.items()
        }
        united = [self._united(name, own) for name, own in parts.items()]
        return [*united, *(each for each in named if each.name not in parts), *rest.values()]

    def known_classes(self, mask: Mask) -> Sequence[Target]:
        """The run's classes, or else those that the mask's header lists, in their order."""
        if self.run:
            return self.run.plan.labelling.classes
        named = (pair for pair in mask.names if not (self.given and PLACEHOLDER.fullmatch(pair[1])))
        return [Target(name=name, sources=(), value=value) for value, name in named]

    def _classes(self, values: Collection[int], is_partly_named: bool) -> Classes:
        if len(values) == 1 and not (self.given or is_partly_named) and (name := self._file_name()):
            self.on_event(Note(f"The class is {name}, as the file is called."))
            return {name: set(values)}
        if self.run:
            taken = set().union(*self.given.values())
            others = {name: own for name, own in self.run.classes.items() if not own <= taken}
            classes = others | self.given
            self.on_event(Note(f"The classes are {_listed(classes) or 'not told by value'}."))
            return classes
        return self.given

    def _file_name(self) -> str | None:
        """That of a file of one class, if it is a class of the run or a known structure."""
        name = class_name(self.path)
        if self.run:
            return self._run_name(name)
        return name if type_of_name(name) else None

    def _run_name(self, stem: str) -> str | None:
        """Where `predict` writes a file a class, its stem is the name, made safe for a file."""
        names = self.run.plan.labelling.names if self.run else ()
        return dict(zip(map(name_key, unique_names(names)), names, strict=True)).get(name_key(stem))

    def _check_unnamed(self, rest: Unnamed) -> None:
        if rest and self.run:
            raise InputError(
                f"{self.path} holds the value {join_truncated(rest)}, which is in no class of "
                f"{self.run.path}. To name it, {REMEDY}."
            )
        if rest:
            names = join_truncated(each.name for each in rest.values())
            found = f"{self.path} has no name for what is written as {names}"
            self.on_event(WarningEvent(f"{found}. To name it, {REMEDY}."))

    def _united(self, name: str, parts: Sequence[Segment]) -> Segment:
        def fill() -> NDArray[np.bool_]:
            inside = np.zeros(self.scan.volume.grid.shape, np.bool_, order="F")
            for part in parts:
                inside |= part.fill()
            return inside

        if len(parts) == 1:
            return replace(parts[0], name=name)
        return Segment(name, min((part.number for part in parts), default=0), fill)


def _split(mask: Mask) -> tuple[list[Segment], Unnamed]:
    """The segments that have real names, and the others."""
    segments = list(mask.segments)
    if mask.values:
        array, names = mask.values.array, dict(mask.names)
        values = sorted({*names, *np.unique(array[array > 0]).tolist()})
        segments = [
            Segment(names.get(value, f"class_{value}"), value, partial(np.equal, array, value))
            for value in values
        ]
    named, unnamed = [], {}
    for segment in segments:
        if (found := PLACEHOLDER.fullmatch(segment.name)) and int(found[1]) not in unnamed:
            unnamed[int(found[1])] = segment
        else:
            named.append(segment)
    return named, unnamed


def _listed(classes: Classes) -> str:
    return join_truncated(f"{n}={','.join(map(str, sorted(own)))}" for n, own in classes.items())


def named_format(output: Path) -> tuple[io.MaskFormat, str] | None:
    """The format and the suffix of a file that names its classes. None for any other file."""
    for format in NAMED_FORMATS:
        if suffix := suffix_among(output, [io.SUFFIXES[format]]):
            return format, suffix
    if not suffix_among(output, [".dcm"]):
        return None
    words = re.findall("[a-z]+", output.name.lower())
    if len(formats := {FORMAT_WORDS[word] for word in words if word in FORMAT_WORDS}) != 1:
        raise InputError(
            f"{output} could be an RTSTRUCT or a SEG. End its name in .rtstruct.dcm or .seg.dcm."
        )
    return formats.pop(), ".dcm"


def write_segments(
    output: Path,
    format: io.MaskFormat,
    source: Path,
    segments: Sequence[io.Segment],
    on: io.Scan,
    known: Sequence[Target],
) -> None:
    """A segment that is one of the `known` classes takes its colour and value.

    A mask is a model's work alone only while it is an unchanged draft.
    """
    is_predicted = is_draft(source)
    values = {target.name: target.value for target in known}
    for segment in segments:
        is_free = segment.number > 0 and segment.number not in values.values()
        unused = segment.number if is_free else max(values.values(), default=0) + 1
        values.setdefault(segment.name, unused)
    descriptions = []
    for segment in segments:
        algorithm = None if segment.algorithm is None else Algorithm(segment.algorithm)
        if is_predicted:
            algorithm = algorithm or UNNAMED
        descriptions.append(
            Description(
                segment.name,
                segment.roi_type,
                algorithm,
                may_be_corrected=not is_predicted,
                is_manual=segment.is_manual,
                colour=class_colour(list(values).index(segment.name)),
                value=values[segment.name],
            )
        )
    io.write_named_mask(output, _painted(segments, on.volume.grid), descriptions, on.source, format)


def _painted(segments: Sequence[io.Segment], grid: Grid) -> LabelMap:
    painter = Painter(np.zeros(grid.shape, np.uint8, order="F"))
    for number, segment in enumerate(segments):
        painter.add(number, segment.fill())
    members = [[n in own for n in range(len(segments))] for own in painter.combinations]
    return LabelMap(painter.codes, grid, np.array(members))
