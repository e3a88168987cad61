"""Reading a case's mask from any format, and mapping it to classes.

A *source* is what a mask calls a structure: a value in a label map, or the name of an ROI, a
segment or a per-class file. A class has one or more sources. A *region* is the set of voxels that
have the same combination of sources. Masks are read into regions, which do not depend on how the
classes nest, and `Regions.as_classes` then assigns the regions to classes.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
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

MATCHED_BY_NUMBER = (
    "No ROI or segment has the name of a class, so they are matched by their numbers."
)
PLACEHOLDER = re.compile(r"(segment|class|label|roi)[ _]?\d+", re.IGNORECASE)
UNNAMED_CLASS = re.compile(r"class_([1-9]\d{0,8})")


@dataclass(frozen=True)
class MaskReading:
    """Which sources to read from a mask, and how to match its segments to them."""

    wanted: frozenset[LabelSource] | None  # normalised by `folded`; None means everything
    ignore: int | None = None
    align: Align = "world"
    names_first: bool = False  # every class has a name, so a segment's number is a last resort
    by_value: bool = False  # with no classes given, the names in NRRD files are not used
    by_class: Mapping[str, LabelSource] = field(default_factory=dict)  # see `sources_by_class`

    @classmethod
    def of(
        cls, classes: Collection[Collection[LabelSource]], ignore: int | None, align: Align
    ) -> "MaskReading":
        """Build the reading for classes with these sources. With none, it reads everything."""
        wanted = folded([source for sources in classes for source in sources])
        is_named = all(any(isinstance(s, str) for s in sources) for sources in classes)
        return cls(wanted or None, ignore, align, is_named)

    @classmethod
    def for_classes(cls, labelling: LabelSchema, align: Align) -> "MaskReading":
        classes = {target.name: target.sources for target in labelling.classes}
        reading = cls.of(classes.values(), labelling.ignore, align)
        return replace(reading, by_class=sources_by_class(classes))

    def has_class_names(self, names: Collection[str]) -> bool:
        """Whether a file's segments are all named after classes, as in a corrected prediction."""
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
        """Return the source that a segment counts as, if any. `names` are all those in its file."""
        if self.has_class_names(names):
            return self._source_of_class(name)
        by_name = self.names_first and any(map(self.wants, names))
        candidates: list[LabelSource] = [name] if by_name else [name, number]
        return next(filter(self.wants, candidates), None)


@dataclass(frozen=True, eq=False)
class Regions:
    """A mask as one code per voxel, with the set of sources that each code stands for."""

    codes: Array
    grid: Grid
    sources: tuple[frozenset[LabelSource], ...]
    ignored: int | None = None  # the code of unlabelled voxels
    # The sources that are in no class, each with its number of voxels, or 0 if not counted.
    unwanted: Mapping[LabelSource, int] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    names: tuple[tuple[int, str], ...] = ()  # the names that an NRRD mask gives its values
    # The wanted files, ROIs or segments that exist, even if empty. None for a plain label map.
    drawn: tuple[LabelSource, ...] | None = None

    def as_classes(self, labelling: LabelSchema) -> LabelMap:
        """Assign regions to classes. Unless classes may overlap, the innermost or last one wins."""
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


def read_regions(files: LabelFiles, scan: Scan, reading: MaskReading) -> Regions:
    """Read a case's mask files onto its scan's grid."""
    grid = scan.volume.grid
    paths: dict[LabelSource | None, Path] = {}  # The key None is for one file with all classes.
    if isinstance(files, Path):
        paths = {None: files}
    elif files is not None:
        paths = {name: path for name, path in files.items() if reading.wants(name)}

    painter = Painter(np.zeros(grid.shape, np.uint8, order="F"))
    sources: list[LabelSource] = []
    unwanted: dict[LabelSource, int] = {}
    warnings: dict[str, None] = {}
    notes: dict[str, None] = {}
    unlabelled = -1  # painted in place of an index into `sources`
    for name, path in paths.items():
        mask = read_mask(path, grid, scan.source, reading.align, reading.ignore)
        if name is None:
            if mask.segments and volume_suffix(path):
                _refuse_layers_by_value(path, mask, reading)
            mask = _match_segment_names(path, mask, reading)
            if mask.values is not None:
                return _regions_of_label_map(mask, mask.values.array, grid, reading)
        warnings |= dict.fromkeys(mask.warnings)
        notes |= dict.fromkeys(mask.notes)
        for source, voxels in _binary_masks(mask, name, reading, unwanted):
            if source is not None:
                sources.append(source)
            painter.add(unlabelled if source is None else len(sources) - 1, voxels)

    codes = painter.codes
    ignored = None
    ignored_codes = [code for code, parts in enumerate(painter.combinations) if unlabelled in parts]
    if ignored_codes:  # All combinations that include unlabelled voxels merge into one code.
        ignored = ignored_codes[0]
        table = np.arange(len(painter.combinations), dtype=codes.dtype)
        table[ignored_codes] = ignored
        codes = look_up(table, codes)
    by_code = tuple(
        frozenset(() if unlabelled in parts else (sources[n] for n in parts))
        for parts in painter.combinations
    )
    annotated = None if files is None else tuple(dict.fromkeys(sources))
    return Regions(
        codes, grid, by_code, ignored, unwanted, tuple(warnings), tuple(notes), drawn=annotated
    )


def _match_segment_names(path: Path, mask: Mask, reading: MaskReading) -> Mask:
    """Match a mask's segment names to the classes, and raise if none of them can be matched.

    A class that is named by a DICOM SEG's bare label, such as Kidney, takes both the left and the
    right one. Segments are matched by number only if their names, or the classes', are placeholders
    such as Segment_1.
    """
    segments = tuple(
        replace(segment, name=segment.label)
        if not reading.wants(segment.name) and reading.wants(segment.label)
        else segment
        for segment in mask.segments
    )
    numbered = [*mask.names, *((segment.number, segment.name) for segment in segments)]
    names = [name for _, name in numbered]
    by_number = [name for n, name in numbered if reading.source_of(name, n, names) == n]
    if reading.has_class_names(names) or not (by_number and reading.names_first):
        return replace(mask, segments=segments)
    wanted = sorted(source for source in reading.wanted or () if isinstance(source, str))
    if not any(all(map(PLACEHOLDER.fullmatch, group)) for group in (by_number, wanted)):
        raise InputError(
            f"{path} has {join_truncated(names)}, and none has a class's name: "
            f"{join_truncated(wanted)}. Add the intended names to data.classes."
        )
    return replace(mask, segments=segments, warnings=(*mask.warnings, MATCHED_BY_NUMBER))


def _refuse_layers_by_value(path: Path, mask: Mask, reading: MaskReading) -> None:
    names = [segment.name for segment in mask.segments]
    if reading.has_class_names(names):
        return
    taken = (reading.source_of(segment.name, segment.number, names) for segment in mask.segments)
    if not reading.uses_names or any(isinstance(source, int) for source in taken):
        raise InputError(
            f"{path} has overlapping segments in separately numbered layers, so a value does not "
            f"identify a segment. Give their names in data.classes: {join_truncated(names)}."
        )


def _binary_masks(
    mask: Mask, name: LabelSource | None, reading: MaskReading, unwanted: dict[LabelSource, int]
) -> Iterator[tuple[LabelSource | None, NDArray[np.bool_]]]:
    """Yield each wanted source with its voxels, from a per-class file, a SEG or an RTSTRUCT.

    The source None marks unlabelled voxels. Segments that are in no class are added to `unwanted`.
    """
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


def _regions_of_label_map(mask: Mask, values: Array, grid: Grid, reading: MaskReading) -> Regions:
    """Make a region of each wanted value in a label map."""
    if values.dtype.itemsize > 2:
        distinct, inverse = np.unique(values, return_inverse=True)
        values = inverse.reshape(values.shape)
    else:
        distinct = np.arange(int(values.max()) + 1)
    counts = count_codes(values, len(distinct))
    table = np.zeros(len(distinct), np.uint8)
    sources: list[frozenset[LabelSource]] = [frozenset()]
    unwanted: Counter[LabelSource] = Counter()
    by_class = reading.has_class_names([name for _, name in mask.names])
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
    present = set(distinct[counts > 0].tolist()) - {0, as_label(reading.ignore)}
    named = tuple((value, name) for value, name in mask.names if value in present and not by_class)
    annotated = None
    if mask.names:  # The header lists its segments, including the empty ones.
        listed = (
            reading.source_of(name, value, names.values()) if names else value
            for value, name in mask.names
        )
        annotated = (*filter(None, listed), *chain(*sources))
    codes = look_up(table, values)
    return Regions(
        codes, grid, tuple(sources), ignored, unwanted, mask.warnings, mask.notes, named, annotated
    )


def folded(sources: Collection[LabelSource]) -> frozenset[LabelSource]:
    """Normalise sources for comparison: names ignore case and surrounding spaces."""
    return frozenset(s.strip().casefold() if isinstance(s, str) else s for s in sources)


def sources_by_class(classes: Mapping[str, Collection[LabelSource]]) -> dict[str, LabelSource]:
    """Map each class's normalised name to a source that stands for that class.

    That is its first source that belongs to no other class, except those that contain it.
    """
    all_classes = [folded(sources) for sources in classes.values()]
    by_name: dict[str, LabelSource] = {}
    for name, sources in classes.items():
        for source in sources:
            sharing = [other for other in all_classes if folded([source]) & other]
            if all(folded(sources) <= other for other in sharing):
                by_name.setdefault(name.strip().casefold(), source)
    return by_name


def unannotated_classes(
    annotated: Collection[LabelSource] | None, labelling: LabelSchema
) -> frozenset[int]:
    """Return the classes that have none of a case's `annotated` files, ROIs or segments.

    None stands for a label map, which annotates every class. An outer class needs one of its own
    sources. If it only has those of its inner classes, then all of these must be annotated.
    """
    if annotated is None:
        return frozenset()
    available = folded(annotated)
    sources = [folded(target.sources) for target in labelling.classes]

    def is_annotated(number: int) -> bool:
        inner = [n for n, target in enumerate(labelling.classes) if number in target.inside]
        exclusive = sources[number].difference(*(sources[n] for n in inner))
        return bool(exclusive & available) if exclusive else all(map(is_annotated, inner))

    return frozenset(number for number in range(len(sources)) if not is_annotated(number))


def unknown_classes(
    annotated: Collection[LabelSource] | None, labelling: LabelSchema
) -> frozenset[int]:
    """Return the classes that count as neither present nor absent in a case."""
    if labelling.missing == "unknown":
        return unannotated_classes(annotated, labelling)
    return frozenset()


def has_plain_masks(cases: Collection[Case]) -> bool:
    """Whether any mask is a label map without names. If so, all masks are matched by value."""
    for path in (case.labels for case in cases if isinstance(case.labels, Path)):
        with suppress(InputError):  # The error is reported when the case is read.
            if volume_suffix(path) and not lists_segments(path):
                return True
    return False
