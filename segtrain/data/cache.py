"""Reading one preprocessed case, and noticing when its file is no longer what was written.

Preprocessed cases on disk, read through memory maps.

A case is two files, named by a hash of its content and its preprocessing, so runs and folds share
them and an edited scan gets new ones. The `.bin` holds the fp16 image, the label codes and a
sample of each class's voxel positions. The `.json` describes it and holds its checksum, and is
written last.
"""

import math
import mmap
import os
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeVar

import numpy as np
from pydantic import ValidationError
from scipy import ndimage

from segtrain.data.case_stats import CaseStats
from segtrain.data.classes import labelled_digest
from segtrain.data.discovery.cases import Case
from segtrain.data.images import read_image
from segtrain.data.masks import MaskReading, read_regions
from segtrain.data.preprocessing import Frame, scaled_shape, working_slices
from segtrain.errors import InputError, SegtrainError
from segtrain.events import Note, OnEvent, Progress, WarningEvent
from segtrain.geometry import AXES, Array, Axis, rounded_mm
from segtrain.hashing import checksum, file_chunks, json_digest
from segtrain.labels import LabelMap, enclosing, look_up
from segtrain.outputs import staged, write_text
from segtrain.outputs.staging import PARTIAL_PREFIX
from segtrain.plan import Align, Frozen, Plan, Preprocessing, format_axes
from segtrain.threads import map_ahead
from segtrain.units import format_bytes

T = TypeVar("T")
Stamp = tuple[int, int, int]  # It changes whenever a file does.
POSITIONS_A_CLASS = 1000
POSITION_BYTES = 12  # three int32

CACHE_VERSION = 2
# Past this size, the cache loses the cases that no run has used for this long.
PRUNED_ABOVE_BYTES, PRUNED_AFTER_DAYS = 20 * 2**30, 30


class CacheHeader(Frozen):
    shape: tuple[int, ...]  # (channel, slice, row, column)
    axes: tuple[Axis, ...]
    spacing_mm: tuple[float, ...]
    code_type: str
    members: tuple[tuple[int, ...], ...]  # each code's classes
    ignored: int | None
    present: tuple[int, ...]  # the classes that have positions
    lost: tuple[int, ...]  # the classes that the working grid is too coarse to hold
    crc32: int
    unknown: tuple[int, ...] = ()  # the classes that were not drawn


class CacheError(SegtrainError):
    """A cached case is damaged, and cannot be made again."""


@dataclass
class CachedCase:
    """A preprocessed case on disk. Read it inside `repairing`."""

    id: str
    path: Path
    header: CacheHeader
    rewrite: Callable[[], CacheHeader]
    _stamp: Stamp | None = None

    @classmethod
    def found(
        cls, name: str, path: Path, rewrite: Callable[[], CacheHeader], **more: Any
    ) -> Self | None:
        """The case, if its files are there and whole."""
        with suppress(OSError, ValidationError):
            header = CacheHeader.model_validate_json(path.with_suffix(".json").read_bytes())
            case = cls(name, path, header, rewrite, **more)
            return case if case.verify() else None
        return None

    def verify(self) -> bool:
        """Whether the file holds what its header says. If so, it is trusted until it changes."""
        with suppress(OSError):
            with self.path.open("rb") as file:  # Windows gives other times for a path's `stat`.
                stamp = _stamp(os.fstat(file.fileno()))
            if _checksum(self.path, stamp) == self.header.crc32:
                self._stamp = stamp
                return True
        return False

    def repair(self) -> None:
        if self.verify():  # It was only touched, or another job wrote the same.
            return
        lost = f"{self.id} was deleted from the cache or damaged there"
        try:
            is_same = self.rewrite() == self.header
        except SegtrainError as error:
            raise CacheError(f"{lost}, and cannot be made again: {error}") from error
        if not is_same:
            self.path.with_suffix(".json").unlink(missing_ok=True)  # Its name is the old scan's.
            raise CacheError(f"{lost}, and its files have changed since the run began.")
        self.verify()

    @contextmanager
    def opened(self) -> Iterator[tuple[Array, Array]]:
        """The image and the codes. What is copied from them is sound if the block ends normally.

        The map closes with its last view, so a large data set holds no files open.
        """
        shape, (codes_start, codes_end) = self.header.shape, self._codes_span
        with self._unchanged() as file:
            raw = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
            yield (
                raw[:codes_start].view(np.float16).reshape(shape),
                raw[codes_start:codes_end].view(self.header.code_type).reshape(shape[1:]),
            )

    def position(self, class_number: int, sample: int) -> Array:
        """One of the `POSITIONS_A_CLASS` voxels that were sampled from a class that is present."""
        row = self.header.present.index(class_number) * POSITIONS_A_CLASS + sample
        with self._unchanged() as file:
            file.seek(self._codes_span[1] + row * POSITION_BYTES)
            return np.frombuffer(file.read(POSITION_BYTES), np.int32)

    @contextmanager
    def _unchanged(self) -> Iterator[BinaryIO]:
        """Look before reading, and again afterwards, whether or not the reading failed."""
        try:
            file = self.path.open("rb", buffering=0)
        except FileNotFoundError as error:
            raise _ChangedError(self) from error
        with file:
            stamp = self._stamp
            try:
                if _stamp(os.fstat(file.fileno())) != stamp:
                    raise _ChangedError(self)
                yield file
            finally:
                if _stamp(os.fstat(file.fileno())) != stamp:
                    raise _ChangedError(self)

    @property
    def _codes_span(self) -> tuple[int, int]:
        channels, voxels = self.header.shape[0], math.prod(self.header.shape[1:])
        start = 2 * channels * voxels
        return start, start + np.dtype(self.header.code_type).itemsize * voxels


class _ChangedError(Exception):
    def __init__(self, case: CachedCase) -> None:
        self.case = case


def repairing(read: Callable[[], T]) -> T:
    """Do `read`. If a case's file has changed under it, make that case again, and start over."""
    while True:
        try:
            return read()
        except _ChangedError as error:
            error.case.repair()


def _stamp(stat: os.stat_result) -> Stamp:
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


@cache
def _checksum(path: Path, _stamp: Stamp) -> int:
    return checksum(file_chunks([path]))


def working_geometry(stats: CaseStats, spec: Preprocessing) -> tuple[list[int], list[float]]:
    """A measured case's shape and spacing, as (slice, row, column)."""
    order = [AXES.index(axis) for axis in spec.axes(stats.grid)]
    shape = stats.shape if spec.crop_zeros else stats.whole_shape
    if stats.body and spec.air_channel is not None:
        shape = stats.body.shape
    return [shape[axis] for axis in order], [stats.spacing_mm[axis] for axis in order]


def cached_bytes(stats: CaseStats, spec: Preprocessing) -> int:
    shape = scaled_shape(*working_geometry(stats, spec), spec.spacing_mm)
    return math.prod(shape) * (2 * len(spec.channels) + 1)


def fill_cache(
    folder: Path,
    cases: Sequence[Case],
    case_stats: Mapping[str, CaseStats],
    plan: Plan,
    align: Align,
    on_event: OnEvent,
) -> dict[str, CachedCase]:
    """Preprocess the cases that are missing or damaged. Several processes may do so at once."""
    recipe = [CACHE_VERSION, plan.preprocessing.model_dump(), plan.labelling.model_dump()]
    digests = {case.id: labelled_digest(case_stats[case.id], plan.labelling) for case in cases}
    paths = {case: folder / f"{json_digest([own, recipe])}.bin" for case, own in digests.items()}

    def rewrite(case: Case) -> CacheHeader:
        on_event(WarningEvent(f"Files in {folder} were deleted or damaged, and are made again."))
        return _write(paths[case.id], case, plan, align)

    def verified(case: Case) -> CachedCase | None:
        with suppress(OSError):  # A cache may be read-only.
            os.utime(paths[case.id].with_suffix(".json"))  # for `prune`
        return CachedCase.found(case.id, paths[case.id], partial(rewrite, case))

    found = {}
    for done, cached in enumerate(map_ahead(verified, cases), start=1):
        if cached:
            found[cached.id] = cached
        on_event(Progress("Checking the cache", done, len(cases)))
    copies = defaultdict(list)  # Cases of the same content share a file, which is written once.
    for case in cases:
        if case.id not in found:
            copies[paths[case.id]].append(case)
    missing = [alike[0] for alike in copies.values()]
    needed_bytes = sum(cached_bytes(case_stats[case.id], plan.preprocessing) for case in missing)
    prune(folder, PRUNED_ABOVE_BYTES - needed_bytes, on_event)
    _require_room(folder, needed_bytes, [case_stats[case.id] for case in cases], plan.preprocessing)

    written = map_ahead(lambda case: _write(paths[case.id], case, plan, align), missing)
    for done, (path, header) in enumerate(zip(copies, written, strict=True), start=1):
        for case in copies[path]:
            found[case.id] = CachedCase(case.id, path, header, partial(rewrite, case))
            found[case.id].repair()
        on_event(Progress("Preprocessing", done, len(missing)))
    return {case.id: found[case.id] for case in cases}


def prune(folder: Path, most_bytes: int, on_event: OnEvent) -> None:
    """Remove long unused cases, the oldest first, until the cache is no larger than this.

    Only files that are named as the cache names them are touched: the folder may hold others.
    """
    entries = []
    for path in folder.glob("*.bin"):
        if re.fullmatch(rf"({re.escape(PARTIAL_PREFIX)}\w{{8}}-)?[0-9a-f]{{24}}", path.stem):
            with suppress(OSError):  # Another job may be writing or pruning too.
                header_path = path.with_suffix(".json")
                files = [header_path, path] if header_path.exists() else [path]
                entries.append((max(f.stat().st_mtime for f in files), path.stat().st_size, files))
    excess_bytes, freed_bytes = sum(size for _, size, _ in entries) - most_bytes, 0
    for used, size_bytes, files in sorted(entries):
        if freed_bytes < excess_bytes and time.time() - used > PRUNED_AFTER_DAYS * 24 * 3600:
            with suppress(OSError):
                for file in files:
                    file.unlink()
                freed_bytes += size_bytes
    if freed_bytes:
        freed = format_bytes(freed_bytes)
        on_event(Note(f"Removed {freed} from {folder}, unused for over {PRUNED_AFTER_DAYS} days."))


def _require_room(
    folder: Path, needed_bytes: int, case_stats: Sequence[CaseStats], spec: Preprocessing
) -> None:
    free_bytes = shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free
    if needed_bytes <= 0.95 * free_bytes:
        return
    remedy = "Free some room or set engine.cache to another disk"
    if fitting := _spacing_that_fits(case_stats, spec, 0.8 * free_bytes):
        remedy += f", or set data.spacing={format_axes(fitting).replace(' x ', ',')}, which fits"
    raise InputError(
        f"the cache needs {format_bytes(needed_bytes)}, and the disk of {folder} has "
        f"{format_bytes(free_bytes)} free. {remedy}."
    )


def _spacing_that_fits(
    case_stats: Sequence[CaseStats], spec: Preprocessing, available_bytes: float
) -> tuple[float, ...] | None:
    own_mm = np.median([working_geometry(s, spec)[1] for s in case_stats], axis=0)
    start_mm = [step or float(own) for step, own in zip(spec.spacing_mm, own_mm, strict=True)]
    for factor in np.geomspace(1, 16, 30).tolist():
        spacing_mm = tuple(float(f"{step * factor:.3g}") for step in start_mm)
        if (
            sum(cached_bytes(s, spec.replace(spacing_mm=spacing_mm)) for s in case_stats)
            <= available_bytes
        ):
            return spacing_mm
    return None


def _write(path: Path, case: Case, plan: Plan, align: Align) -> CacheHeader:
    scan, _ = read_image(case.images, plan.preprocessing.reading)
    reading = MaskReading.for_classes(plan.labelling, align)
    regions = read_regions(case.labels, scan, reading)
    labels = regions.as_classes(plan.labelling)
    frame = Frame.of(scan.volume, plan.preprocessing)
    image = np.empty((len(scan.volume.array), *frame.shape), np.float16)
    for index, planes in enumerate(working_slices(scan.volume, frame, plan.preprocessing.channels)):
        image[:, index] = planes.numpy()
    spacing_mm = tuple(rounded_mm(frame.spacing_mm, 4).tolist())
    return write_case(
        path, image, frame.working_codes(labels.codes), labels, frame.axes, spacing_mm
    )


def write_case(
    path: Path,
    image: Array,
    codes: Array,
    labels: LabelMap,
    axes: tuple[Axis, ...],
    spacing_mm: tuple[float, ...],
) -> CacheHeader:
    """Write an image and the `codes` that `labels` have on its grid."""
    codes = np.ascontiguousarray(codes)
    positions = _sample_positions(codes, labels.members)

    arrays = [array.data for array in (image, codes, *positions.values())]
    with staged(path) as unfinished, unfinished.open("wb") as file:
        file.writelines(arrays)
    header = CacheHeader(
        shape=image.shape,
        axes=axes,
        spacing_mm=spacing_mm,
        code_type=codes.dtype.name,
        members=tuple(tuple(np.flatnonzero(row).tolist()) for row in labels.members),
        ignored=labels.ignored,
        present=tuple(positions),
        lost=tuple(n for n in np.flatnonzero(labels.class_voxels).tolist() if n not in positions),
        crc32=checksum(arrays),
        unknown=tuple(sorted(labels.unknown)),
    )
    write_text(path.with_suffix(".json"), header.model_dump_json())
    return header


def _sample_positions(codes: Array, members: Array) -> dict[int, Array]:
    random = np.random.default_rng(0)
    boxes = ndimage.find_objects(codes, len(members) - 1)
    positions = {}
    for number, is_member in enumerate(members.T):
        if own := [box for code in np.flatnonzero(is_member) if (box := boxes[code - 1])]:
            box = enclosing(own)
            mask = look_up(is_member, codes[box])
            chosen = np.unravel_index(
                random.choice(np.flatnonzero(mask), POSITIONS_A_CLASS), mask.shape
            )
            positions[number] = (np.stack(chosen, 1) + [s.start for s in box]).astype(np.int32)
    return positions
