"""The cache of preprocessed cases, which training reads through memory maps.

Each case is two files, named by a hash of its content and its preprocessing. Runs and folds
therefore share them, and an edited scan gets new ones. The `.bin` holds the fp16 image, the label
codes and a sample of each class's voxel positions. The `.json` is written last, and holds the
layout and checksum of the `.bin`. A file that is deleted or corrupted during training is rebuilt.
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
Stamp = tuple[int, int, int]  # a file's size, mtime and ctime, which change whenever it does

CACHE_VERSION = 2
POSITIONS_PER_CLASS = 1000  # voxels sampled from each class, for foreground oversampling
POSITION_BYTES = 12  # three int32
# Once the cache exceeds this size, cases that have been unused for this long are removed.
PRUNE_ABOVE_BYTES = 20 * 2**30
PRUNE_AFTER_DAYS = 30


class CacheHeader(Frozen):
    """The contents of a cached case's `.json` file."""

    shape: tuple[int, ...]  # (channel, slice, row, column)
    axes: tuple[Axis, ...]
    spacing_mm: tuple[float, ...]
    code_type: str
    members: tuple[tuple[int, ...], ...]  # for each label code, the classes that it belongs to
    ignored: int | None  # the code of the voxels that the loss ignores
    present: tuple[int, ...]  # the classes that have sampled positions
    lost: tuple[int, ...]  # the classes that vanished in cropping or resampling
    crc32: int
    unknown: tuple[int, ...] = ()  # the classes that were not annotated


class CacheError(SegtrainError):
    """A cached case is corrupted, and cannot be rebuilt from its source files."""


@dataclass
class CachedCase:
    """A preprocessed case on disk. Its file may change, so use `read_with_repair`."""

    id: str
    path: Path
    header: CacheHeader
    rewrite: Callable[[], CacheHeader]
    _stamp: Stamp | None = None

    @classmethod
    def load_if_valid(
        cls, name: str, path: Path, rewrite: Callable[[], CacheHeader], **more: Any
    ) -> Self | None:
        """Return the case if its files exist and pass their checksum, and otherwise None."""
        header = CacheHeader.read_if_valid(path.with_suffix(".json"))
        if header is None:
            return None
        case = cls(name, path, header, rewrite, **more)
        return case if case.verify() else None

    def verify(self) -> bool:
        """Whether the file matches its checksum. If so, it is trusted until its stamp changes."""
        with suppress(OSError):
            with self.path.open("rb") as file:  # Windows gives other times for a path's `stat`.
                stamp = _stamp(os.fstat(file.fileno()))
            if _checksum(self.path, stamp) == self.header.crc32:
                self._stamp = stamp
                return True
        return False

    def repair(self) -> None:
        """Rebuild the file if it fails its checksum. Raise `CacheError` if that is impossible."""
        if self.verify():  # Only its timestamps changed, or another job has already rebuilt it.
            return
        problem = f"{self.id} was deleted from the cache or damaged there"
        try:
            is_same = self.rewrite() == self.header
        except SegtrainError as error:
            raise CacheError(f"{problem}, and cannot be rebuilt: {error}") from error
        if not is_same:
            # The file is named by the old content's hash, so stop other runs from using it.
            self.path.with_suffix(".json").unlink(missing_ok=True)
            raise CacheError(f"{problem}, and its files have changed since the run began.")
        self.verify()

    @contextmanager
    def opened(self) -> Iterator[tuple[Array, Array]]:
        """Yield the image and the label codes. Discard anything read if the block raises.

        The memory map closes with its last view, so a large data set holds no files open.
        """
        shape = self.header.shape
        codes_start, codes_end = self._codes_span
        with self._unchanged() as file:
            raw = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
            yield (
                raw[:codes_start].view(np.float16).reshape(shape),
                raw[codes_start:codes_end].view(self.header.code_type).reshape(shape[1:]),
            )

    def position(self, class_number: int, sample: int) -> Array:
        """Return the position of the `sample`th voxel that was sampled from a class."""
        row = self.header.present.index(class_number) * POSITIONS_PER_CLASS + sample
        with self._unchanged() as file:
            file.seek(self._codes_span[1] + row * POSITION_BYTES)
            return np.frombuffer(file.read(POSITION_BYTES), np.int32)

    @contextmanager
    def _unchanged(self) -> Iterator[BinaryIO]:
        """Open the file, and raise `_ChangedError` if it changes before or during the block."""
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
        """The byte offsets at which the label codes start and end."""
        channels, voxels = self.header.shape[0], math.prod(self.header.shape[1:])
        start = 2 * channels * voxels
        return start, start + np.dtype(self.header.code_type).itemsize * voxels


class _ChangedError(Exception):
    def __init__(self, case: CachedCase) -> None:
        self.case = case


def fill_cache(
    folder: Path,
    cases: Sequence[Case],
    case_stats: Mapping[str, CaseStats],
    plan: Plan,
    align: Align,
    on_event: OnEvent,
) -> dict[str, CachedCase]:
    """Return the cached cases by id, after preprocessing those that are missing or corrupted.

    Several processes may fill the same cache at once.
    """
    settings = [CACHE_VERSION, plan.preprocessing.model_dump(), plan.labelling.model_dump()]
    paths = {}
    for case in cases:
        content = labelled_digest(case_stats[case.id], plan.labelling)
        paths[case.id] = folder / f"{json_digest([content, settings])}.bin"

    def write(case: Case) -> CacheHeader:
        return _preprocess(paths[case.id], case, plan, align)

    def rewrite(case: Case) -> CacheHeader:
        on_event(WarningEvent(f"Files in {folder} were deleted or damaged, and are being rebuilt."))
        return write(case)

    def verified(case: Case) -> CachedCase | None:
        with suppress(OSError):  # A cache may be read-only.
            os.utime(paths[case.id].with_suffix(".json"))  # This marks it as used, for `prune`.
        return CachedCase.load_if_valid(case.id, paths[case.id], partial(rewrite, case))

    ready = {}
    cases_by_missing_file = defaultdict(list)  # Identical cases share a file.
    for done, (case, cached) in enumerate(zip(cases, map_ahead(verified, cases), strict=True), 1):
        if cached:
            ready[case.id] = cached
        else:
            cases_by_missing_file[paths[case.id]].append(case)
        on_event(Progress("Checking the cache", done, len(cases)))

    missing = [copies[0] for copies in cases_by_missing_file.values()]
    needed_bytes = sum(cached_bytes(case_stats[case.id], plan.preprocessing) for case in missing)
    prune(folder, PRUNE_ABOVE_BYTES - needed_bytes, on_event)
    all_stats = [case_stats[case.id] for case in cases]
    _require_disk_space(folder, needed_bytes, all_stats, plan.preprocessing)

    written = zip(cases_by_missing_file, map_ahead(write, missing), strict=True)
    for done, (path, header) in enumerate(written, start=1):
        for case in cases_by_missing_file[path]:
            ready[case.id] = CachedCase(case.id, path, header, partial(rewrite, case))
            ready[case.id].repair()  # This verifies the new file, and records its stamp.
        on_event(Progress("Preprocessing", done, len(missing)))
    return {case.id: ready[case.id] for case in cases}


def read_with_repair(read: Callable[[], T]) -> T:
    """Call `read`. If a cached file has changed meanwhile, rebuild that case and call it again."""
    while True:
        try:
            return read()
        except _ChangedError as error:
            error.case.repair()


def working_geometry(stats: CaseStats, spec: Preprocessing) -> tuple[list[int], list[float]]:
    """Return a case's shape after cropping and its spacing, both as (slice, row, column)."""
    order = [AXES.index(axis) for axis in spec.axes(stats.grid)]
    shape = stats.shape if spec.crop_zeros else stats.whole_shape
    if stats.body and spec.air_channel is not None:
        shape = stats.body.shape
    return [shape[axis] for axis in order], [stats.spacing_mm[axis] for axis in order]


def cached_bytes(stats: CaseStats, spec: Preprocessing) -> int:
    """Estimate a case's size in the cache: per voxel, 2 bytes per channel and 1 for labels."""
    shape = scaled_shape(*working_geometry(stats, spec), spec.spacing_mm)
    return math.prod(shape) * (2 * len(spec.channels) + 1)


def prune(folder: Path, max_bytes: int, on_event: OnEvent) -> None:
    """Remove long-unused cases, oldest first, until the cache is no larger than `max_bytes`.

    The folder may hold other files, so only those with the cache's own naming are touched.
    """
    entries = []
    for path in folder.glob("*.bin"):
        if re.fullmatch(rf"({re.escape(PARTIAL_PREFIX)}\w{{8}}-)?[0-9a-f]{{24}}", path.stem):
            with suppress(OSError):  # Another job may be writing or pruning too.
                header_path = path.with_suffix(".json")
                files = [header_path, path] if header_path.exists() else [path]
                entries.append((max(f.stat().st_mtime for f in files), path.stat().st_size, files))
    excess_bytes = sum(size for _, size, _ in entries) - max_bytes
    freed_bytes = 0
    for last_used, size_bytes, files in sorted(entries):
        if freed_bytes < excess_bytes and time.time() - last_used > PRUNE_AFTER_DAYS * 24 * 3600:
            with suppress(OSError):
                for file in files:
                    file.unlink()
                freed_bytes += size_bytes
    if freed_bytes:
        freed = format_bytes(freed_bytes)
        on_event(Note(f"Removed {freed} from {folder}, unused for over {PRUNE_AFTER_DAYS} days."))


def _stamp(stat: os.stat_result) -> Stamp:
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


@cache
def _checksum(path: Path, _stamp: Stamp) -> int:
    """Checksum a file. The stamp is only there to key the memoised result."""
    return checksum(file_chunks([path]))


def _require_disk_space(
    folder: Path, needed_bytes: int, case_stats: Sequence[CaseStats], spec: Preprocessing
) -> None:
    free_bytes = shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free
    if needed_bytes <= 0.95 * free_bytes:
        return
    remedy = "Free some disk space or set engine.cache to another disk"
    fitting = _spacing_that_fits(case_stats, spec, 0.8 * free_bytes)
    if fitting:
        remedy += f", or set data.spacing={format_axes(fitting).replace(' x ', ',')}, which fits"
    raise InputError(
        f"the cache needs {format_bytes(needed_bytes)}, and the disk of {folder} has "
        f"{format_bytes(free_bytes)} free. {remedy}."
    )


def _spacing_that_fits(
    case_stats: Sequence[CaseStats], spec: Preprocessing, available_bytes: float
) -> tuple[float, ...] | None:
    """Return the finest multiple of the planned spacing at which the cache fits, if any does."""
    medians_mm = np.median([working_geometry(s, spec)[1] for s in case_stats], axis=0).tolist()
    start_mm = [step or median for step, median in zip(spec.spacing_mm, medians_mm, strict=True)]
    for factor in np.geomspace(1, 16, 30).tolist():
        spacing_mm = tuple(float(f"{step * factor:.3g}") for step in start_mm)
        coarser = spec.replace(spacing_mm=spacing_mm)
        if sum(cached_bytes(stats, coarser) for stats in case_stats) <= available_bytes:
            return spacing_mm
    return None


def _preprocess(path: Path, case: Case, plan: Plan, align: Align) -> CacheHeader:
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
    """Write a case's two files. `codes` are those of `labels`, resampled to the image's grid."""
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
    """Sample voxel positions from each class that is present, keyed by the class's number."""
    random = np.random.default_rng(0)
    code_boxes = ndimage.find_objects(codes, len(members) - 1)
    positions = {}
    for number, is_member in enumerate(members.T):
        boxes = [code_boxes[code - 1] for code in np.flatnonzero(is_member) if code_boxes[code - 1]]
        if boxes:
            box = enclosing(boxes)
            mask = look_up(is_member, codes[box])
            flat_indices = random.choice(np.flatnonzero(mask), POSITIONS_PER_CLASS)
            in_box = np.stack(np.unravel_index(flat_indices, mask.shape), 1)
            positions[number] = (in_box + [span.start for span in box]).astype(np.int32)
    return positions
