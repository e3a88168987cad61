"""A case's mask, however it is stored, as regions; and regions as classes."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from segtrain.data.discovery.cases import Case, LabelFiles
from segtrain.errors import InputError, join_truncated
from segtrain.geometry import Array, Grid
from segtrain.io import Mask, Scan, lists_segments, read_mask
from segtrain.io.mask_files import as_label
from segtrain.io.names import volume_suffix
from segtrain.labels import LabelMap, Painter, count_codes, look_up
from segtrain.plan import Align, LabelSchema, LabelSource

BY_NUMBER = "No ROI or segment has the name of a class, so they are matched by their numbers."
PLACEHOLDER = re.compile(r"(segment|class|label|roi)[ _]?\d+", re.IGNORECASE)
UNNAMED_CLASS = re.compile(r"class_([1-9]\d{0,8})")


def folded(sources: Collection[LabelSource]) -> frozenset[LabelSource]:
    """Sources as they are compared: names ignore case and outer spaces."""
    return frozenset(s.strip().casefold() if isinstance(s, str) else s for s in sources)


def sources_by_class(classes: Mapping[str, Collection[LabelSource]]) -> dict[str, LabelSource]:
    """By its folded name, a source that puts a voxel in each class, and in none but outer ones."""
    every, found = [folded(sources) for sources in classes.values()], dict[str, LabelSource]()
    for (name, sources), own in zip(classes.items(), every, strict=True):
        for source in sources:
            if all(own <= other for other in every if folded([source]) & other):
                found.setdefault(name.strip().casefold(), source)
    return found


def unannotated_classes(
    drawn: Collection[LabelSource] | None, labelling: LabelSchema
) -> frozenset[int]:
    """The classes that have none of these files, ROIs or segments. None stands for a label map.

    A class is not drawn by the parts that it shares with inner classes, unless it has no other.
    """
    if drawn is None:
        return frozenset()
    there, sources = folded(drawn), [folded(target.sources) for target in labelling.classes]

    def is_drawn(number: int) -> bool:
        inner = [n for n, target in enumerate(labelling.classes) if number in target.inside]
        own = sources[number].difference(*(sources[n] for n in inner))
        return bool(own & there) if own else all(map(is_drawn, inner))

    return frozenset(number for number in range(len(sources)) if not is_drawn(number))


def unknown_classes(
    drawn: Collection[LabelSource] | None, labelling: LabelSchema
) -> frozenset[int]:
    """The classes of which a case gives no evidence, for or against."""
    return unannotated_classes(drawn, labelling) if labelling.missing == "unknown" else frozenset()


@dataclass(frozen=True)
class MaskReading:
    """What to take from a mask."""

    wanted: frozenset[LabelSource] | None  # folded; None takes everything
    ignore: int | None = None
    align: Align = "world"
    names_first: bool = False  # every class has a name, so a segment's number is a last resort
    by_value: bool = False  # with no classes given, the names in NRRD files are not used
    by_class: Mapping[str, LabelSource] = field(default_factory=dict)  # see `sources_by_class`

    @classmethod
    def of(
        cls, classes: Collection[Collection[LabelSource]], ignore: int | None, align: Align
    ) -> "MaskReading":
        """For classes with these sources. With no classes, it takes everything."""
        wanted = folded([source for sources in classes for source in sources])
        is_named = all(any(isinstance(s, str) for s in sources) for sources in classes)
        return cls(wanted or None, ignore, align, is_named)

    @classmethod
    def for_classes(cls, labelling: LabelSchema, align: Align) -> "MaskReading":
        classes = {target.name: target.sources for target in labelling.classes}
        reading = cls.of(classes.values(), labelling.ignore, align)
        return replace(reading, by_class=sources_by_class(classes))

    def goes_by_class(self, names: Collection[str]) -> bool:
        """Whether all of a file's segments have classes' names, as in a corrected prediction."""
        if self.uses_names and all(map(self.wants, names)):
            return False
        return bool(names) and all(self._source_of_class(name) is not None for name in names)

    def _source_of_class(self, name: str) -> LabelSource | None:
        unnamed = UNNAMED_CLASS.fullmatch(name)
        if unnamed and self.wanted is None:
            return int(unnamed[1])
        return self.by_class.get(name.strip().casefold())

    def wants(self, source: LabelSource) -> bool:
        return self.wanted is None or bool(folded([source]) & self.wanted)

    @property
    def uses_names(self) -> bool:
        if self.wanted is None:
            return not self.by_value
        return any(isinstance(source, str) for source in self.wanted)

    def source_of(self, name: str, number: int, names: Collection[str]) -> LabelSource | None:
        """What a segment is taken as, in a file whose segments have these `names`."""
        if self.goes_by_class(names):
            return self._source_of_class(name)
        by_name = self.names_first and any(map(self.wants, names))
        own: list[LabelSource] = [name] if by_name else [name, number]
        return next(filter(self.wants, own), None)


@dataclass(frozen=True, eq=False)
class Regions:
    """A code a voxel, and for each code the mask values or ROIs that its voxels have."""

    codes: Array
    grid: Grid
    sources: tuple[frozenset[LabelSource], ...]
    ignored: int | None = None
    unwanted: Mapping[LabelSource, int] = field(default_factory=dict)  # with its voxels, if counted
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    names: tuple[tuple[int, str], ...] = ()  # of the values that it holds, in NRRD files
    # The wanted files, ROIs or segments that it has, empty or not. A label map lists none.
    drawn: tuple[LabelSource, ...] | None = None

    def as_classes(self, labelling: LabelSchema) -> LabelMap:
        members = np.zeros((len(self.sources), len(labelling.classes)), bool)
        for code, sources in enumerate(self.sources):
            claims = [
                number
                for number in labelling.painting_order
                if folded(labelling.classes[number].sources) & folded(sources)
            ]
            if claims and labelling.arrangement != "overlapping":
                claims = [claims[-1], *labelling.classes[claims[-1]].inside]
            members[code, claims] = True
        unknown = unknown_classes(self.drawn, labelling)
        return LabelMap(self.codes, self.grid, members, self.ignored, unknown).without(unknown)


def has_plain_masks(cases: Collection[Case]) -> bool:
    """Whether any mask has values without names, by which named ones must then be matched."""
    for path in (case.labels for case in cases if isinstance(case.labels, Path)):
        with suppress(InputError):  # Reading the case will say what is wrong.
            if volume_suffix(path) and not lists_segments(path):
                return True
    return False


def read_regions(files: LabelFiles, scan: Scan, reading: MaskReading) -> Regions:
    """Read a case's mask files onto its scan's grid."""
    grid = scan.volume.grid
    named: dict[LabelSource | None, Path] = {}
    if isinstance(files, Path):
        named = {None: files}
    elif files is not None:
        named = {name: path for name, path in files.items() if reading.wants(name)}

    painter = Painter(np.zeros(grid.shape, np.uint8, order="F"))
    sources: list[LabelSource] = []
    unwanted: dict[LabelSource, int] = {}
    warnings: dict[str, None] = {}
    notes: dict[str, None] = {}
    unlabelled = -1
    for name, path in named.items():
        mask = read_mask(path, grid, scan.source, reading.align, reading.ignore)
        if name is None:
            if mask.segments and volume_suffix(path):
                _refuse_layers_by_value(path, mask, reading)
            mask = _matched(path, mask, reading)
            if mask.values is not None:
                return _regions_of_values(mask, mask.values.array, grid, reading)
        warnings |= dict.fromkeys(mask.warnings)
        notes |= dict.fromkeys(mask.notes)
        for source, voxels in _parts(mask, name, reading, unwanted):
            if source is not None:
                sources.append(source)
            painter.add(unlabelled if source is None else len(sources) - 1, voxels)

    codes, ignored = painter.codes, None
    if is_ignored := [n for n, found in enumerate(painter.combinations) if unlabelled in found]:
        ignored = is_ignored[0]
        table = np.arange(len(painter.combinations), dtype=codes.dtype)
        table[is_ignored] = ignored
        codes = look_up(table, codes)
    found = tuple(
        frozenset(() if unlabelled in numbers else (sources[n] for n in numbers))
        for numbers in painter.combinations
    )
    drawn = None if files is None else tuple(dict.fromkeys(sources))
    return Regions(codes, grid, found, ignored, unwanted, tuple(warnings), tuple(notes), (), drawn)


def _matched(path: Path, mask: Mask, reading: MaskReading) -> Mask:
    """The mask, once it is clear which class each of its names is.

    A class that has a SEG's bare label, such as Kidney, takes that of either side.
    """
    segments = tuple(
        replace(each, name=each.label)
        if not reading.wants(each.name) and reading.wants(each.label)
        else each
        for each in mask.segments
    )
    names = [*mask.names, *((each.number, each.name) for each in segments)]
    texts = [name for _, name in names]
    by_number = [name for n, name in names if reading.source_of(name, n, texts) == n]
    if reading.goes_by_class(texts) or not (by_number and reading.names_first):
        return replace(mask, segments=segments)
    wanted = sorted(source for source in reading.wanted or () if isinstance(source, str))
    if not any(all(map(PLACEHOLDER.fullmatch, own)) for own in (by_number, wanted)):
        raise InputError(
            f"{path} has {join_truncated(texts)}, and none is named as a class is: "
            f"{join_truncated(wanted)}. Add the names that are meant to data.classes."
        )
    return replace(mask, segments=segments, warnings=(*mask.warnings, BY_NUMBER))


def _refuse_layers_by_value(path: Path, mask: Mask, reading: MaskReading) -> None:
    names = [segment.name for segment in mask.segments]
    if reading.goes_by_class(names):
        return
    taken = (reading.source_of(segment.name, segment.number, names) for segment in mask.segments)
    if not reading.uses_names or any(isinstance(source, int) for source in taken):
        raise InputError(
            f"{path} has overlapping segments in layers, each numbered by itself, so a value does "
            f"not tell them apart. Give their names in data.classes: {join_truncated(names)}."
        )


def _parts(
    mask: Mask, name: LabelSource | None, reading: MaskReading, unwanted: dict[LabelSource, int]
) -> Iterator[tuple[LabelSource | None, NDArray[np.bool_]]]:
    """The wanted parts of a class's file, a SEG or an RTSTRUCT. None is the unlabelled part."""
    if mask.values is not None:
        yield name, mask.values.array != 0
        if reading.ignore is not None:
            yield None, mask.values.array == as_label(reading.ignore)
    names = [segment.name for segment in mask.segments]
    for segment in mask.segments:
        source = reading.source_of(segment.name, segment.number, names) if name is None else name
        if source is not None:
            yield source, segment.fill()
        else:
            unwanted[segment.name] = 0


def _regions_of_values(mask: Mask, values: Array, grid: Grid, reading: MaskReading) -> Regions:
    if values.dtype.itemsize > 2:
        distinct, inverse = np.unique(values, return_inverse=True)
        values = inverse.reshape(values.shape)
    else:
        distinct = np.arange(int(values.max()) + 1)
    counts = count_codes(values, len(distinct))
    table = np.zeros(len(distinct), np.uint8)
    sources: list[frozenset[LabelSource]] = [frozenset()]
    unwanted: Counter[LabelSource] = Counter()
    by_class = reading.goes_by_class([name for _, name in mask.names])
    names = dict(mask.names) if reading.uses_names or by_class else {}
    ignored = None
    for index in np.flatnonzero(counts):
        value = int(distinct[index])
        if value == as_label(reading.ignore):
            table[index] = ignored = len(sources)
            sources.append(frozenset())
        elif value:
            source: LabelSource | None = value if reading.wants(value) else None
            if value in names:
                source = reading.source_of(names[value], value, names.values())
            if source is None:
                unwanted[names.get(value, value)] += int(counts[index])
            else:
                table[index] = len(sources)
                sources.append(frozenset([source]))
    held = set(distinct[counts > 0].tolist()) - {0, as_label(reading.ignore)}
    named = tuple((value, name) for value, name in mask.names if value in held and not by_class)
    codes = look_up(table, values)
    listed = (
        reading.source_of(name, value, names.values()) if names else value
        for value, name in mask.names
    )
    drawn = (*filter(None, listed), *(s for own in sources for s in own)) if mask.names else None
    return Regions(
        codes, grid, tuple(sources), ignored, unwanted, mask.warnings, mask.notes, named, drawn
    )
