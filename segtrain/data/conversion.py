"""Converting a mask to a format with named classes: SEG, RTSTRUCT or .seg.nrrd.

A class takes its name from the mask's file, from `--class`, or from the run given as `--run`.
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
from segtrain.io.descriptions import UNNAMED, Algorithm, Description, type_of_name
from segtrain.io.formats import FORMATS, VOLUME_FORMATS
from segtrain.io.mask_files import class_name
from segtrain.io.names import suffix_among, unique_names
from segtrain.io.origins import is_draft
from segtrain.labels import LabelMap, Painter, class_colour
from segtrain.plan import Plan, Target
from segtrain.runs.folder import Run
from segtrain.runs.provenance import ModelHeader

Classes = dict[str, set[int]]  # each class's name, and its values in the mask
Unnamed = Mapping[int, Segment]  # the segments that have no real name, by value

# The default name for the value N: Segment_N in 3D Slicer, and class_N in segtrain.
PLACEHOLDER = re.compile(r"(?:Segment|class)_(\d{1,9})")
CLASS_FLAG = "--class NAME=VALUE"
REMEDY = f"give --run the run that predicted it, or {CLASS_FLAG}"
# The words that select a format in a name such as rs.dcm.
FORMAT_WORDS: dict[str, io.MaskFormat] = {
    "seg": "seg",
    "rtstruct": "rtstruct",
    "rtss": "rtstruct",
    "rs": "rtstruct",
}


def parse_classes(texts: Sequence[str]) -> Classes:
    """Parse `--class` arguments, each `NAME=VALUE` or `NAME=VALUE,VALUE`."""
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
    """The run or model file that supplies a mask's class names."""

    path: Path
    plan: Plan

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read only the plan, so that neither torch nor a model's custom code is needed."""
        if Run(path).plan.exists():
            return cls(path, Run(path).read_plan())
        header = ModelHeader.read(Run(path).model if path.is_dir() else path)
        if not header:
            raise InputError(
                f"{path} is neither a run folder nor a model file. Give --run the one that "
                f"predicted the mask, or name its values with {CLASS_FLAG}."
            )
        return cls(path, header.plan)

    @property
    def classes(self) -> Classes:
        """Each class's values. Empty if the classes overlap, since each then has its own file."""
        labelling = self.plan.labelling
        if labelling.arrangement == "overlapping":
            return {}
        return {name: set(labelling.values_of(n)) for n, name in enumerate(labelling.names)}


@dataclass(frozen=True)
class Namer:
    """Assigns class names to the mask at `path`, which belongs to `scan`."""

    path: Path
    scan: Scan
    requested: Classes  # from --class
    run: NamingRun | None
    on_event: OnEvent

    def segments(self, mask: Mask) -> list[Segment]:
        """Return the mask as named segments. Values that belong to one class are merged."""
        named, unnamed = _split_by_naming(mask)
        if self.path.is_dir():
            named = [replace(s, name=self._run_class_of(s.name) or s.name) for s in named]
        if named and not unnamed:
            if self.requested:
                self.on_event(WarningEvent(f"{self.path} names its classes: --class is not used."))
            return named
        classes = self._classes(unnamed.keys(), is_partly_named=bool(named))
        if named:  # If a class has no unnamed value left, the user has renamed it in a viewer.
            classes = {name: values for name, values in classes.items() if values & unnamed.keys()}
        assigned = set().union(*classes.values())
        unassigned = {value: segment for value, segment in unnamed.items() if value not in assigned}
        if not (classes or unassigned):
            raise InputError(f"{self.path} is empty and names no class. To write it, {REMEDY}.")
        self._check_unnamed(unassigned)
        merged = []
        for name, values in classes.items():
            parts = [unnamed[value] for value in sorted(values & unnamed.keys())]
            parts += [segment for segment in named if segment.name == name]
            merged.append(self._merged(name, parts))
        others = [segment for segment in named if segment.name not in classes]
        return [*merged, *others, *unassigned.values()]

    def known_classes(self, mask: Mask) -> Sequence[Target]:
        """Return the run's classes, or else those that the mask's header lists, in order."""
        if self.run:
            return self.run.plan.labelling.classes
        return [
            Target(name=name, sources=(), value=value)
            for value, name in mask.names
            if not (self.requested and PLACEHOLDER.fullmatch(name))
        ]

    def _classes(self, values: Collection[int], is_partly_named: bool) -> Classes:
        """Choose classes for unnamed values, from the file's name, the run and `--class`."""
        if len(values) == 1 and not (self.requested or is_partly_named):
            name = self._class_from_file_name()
            if name:
                self.on_event(Note(f"The class is {name}, from the file's name."))
                return {name: set(values)}
        if not self.run:
            return self.requested
        taken = set().union(*self.requested.values())
        classes = {name: held for name, held in self.run.classes.items() if not held <= taken}
        classes |= self.requested
        self.on_event(Note(f"The classes are {_describe(classes) or 'not identified by value'}."))
        return classes

    def _class_from_file_name(self) -> str | None:
        """Return the file's stem if it names a run's class or, with no run, a known structure."""
        name = class_name(self.path)
        if self.run:
            return self._run_class_of(name)
        return name if type_of_name(name) else None

    def _run_class_of(self, stem: str) -> str | None:
        """Return the run's class for which `predict` writes a file with this stem, if any."""
        names = self.run.plan.labelling.names if self.run else ()
        return dict(zip(map(name_key, unique_names(names)), names, strict=True)).get(name_key(stem))

    def _check_unnamed(self, unassigned: Unnamed) -> None:
        if unassigned and self.run:
            raise InputError(
                f"{self.path} holds the value {join_truncated(unassigned)}, which is in no class "
                f"of {self.run.path}. To name it, {REMEDY}."
            )
        if unassigned:
            names = join_truncated(segment.name for segment in unassigned.values())
            problem = f"{self.path} has no name for what is written as {names}"
            self.on_event(WarningEvent(f"{problem}. To name it, {REMEDY}."))

    def _merged(self, name: str, parts: Sequence[Segment]) -> Segment:
        def fill() -> NDArray[np.bool_]:
            inside = np.zeros(self.scan.volume.grid.shape, np.bool_, order="F")
            for part in parts:
                inside |= part.fill()
            return inside

        if len(parts) == 1:
            return replace(parts[0], name=name)
        return Segment(name, min((part.number for part in parts), default=0), fill)


def _split_by_naming(mask: Mask) -> tuple[list[Segment], Unnamed]:
    """Split a mask into segments with real names, and segments with placeholder names."""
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
        placeholder = PLACEHOLDER.fullmatch(segment.name)
        if placeholder and int(placeholder[1]) not in unnamed:
            unnamed[int(placeholder[1])] = segment
        else:
            named.append(segment)
    return named, unnamed


def _describe(classes: Classes) -> str:
    return join_truncated(
        f"{name}={','.join(map(str, sorted(values)))}" for name, values in classes.items()
    )


def named_format(output: Path) -> tuple[io.MaskFormat, str] | None:
    """Return the format and suffix of an output that stores class names, or None for any other."""
    for format in FORMATS:
        suffix = suffix_among(output, [io.SUFFIXES[format]])
        if suffix and format not in VOLUME_FORMATS:
            return format, suffix
    if not suffix_among(output, [".dcm"]):
        return None
    words = re.findall("[a-z]+", output.name.lower())
    formats = {FORMAT_WORDS[word] for word in words if word in FORMAT_WORDS}
    if len(formats) != 1:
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
    """Write the segments of the mask `source`, which belongs to the scan `on`.

    A segment that is one of the `known` classes gets that class's colour and value. Segments are
    recorded as automatic only if `source` is an unedited prediction.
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
    io.write_named_mask(
        output, _label_map(segments, on.volume.grid), descriptions, on.source, format
    )


def _label_map(segments: Sequence[io.Segment], grid: Grid) -> LabelMap:
    painter = Painter(np.zeros(grid.shape, np.uint8, order="F"))
    for number, segment in enumerate(segments):
        painter.add(number, segment.fill())
    members = [
        [n in combination for n in range(len(segments))] for combination in painter.combinations
    ]
    return LabelMap(painter.codes, grid, np.array(members))
