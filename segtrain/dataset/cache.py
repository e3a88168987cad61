"""Preprocessed cases on disk, read through memory maps.

A case is two files, named by a hash of its content and its preprocessing, so runs and folds share
them and an edited scan gets new ones. The `.bin` holds the fp16 image, the label codes and a
sample of each class's voxel positions. The `.json` describes it, and is written last.
"""

import math
import mmap
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import ValidationError
from scipy import ndimage

from segtrain.dataset.case_stats import CaseStats, short_hash
from segtrain.dataset.images import read_image
from segtrain.dataset.preprocessing import Frame, scaled_shape, working_slices
from segtrain.dataset.regions import MaskReading, read_regions
from segtrain.discovery.cases import Case
from segtrain.errors import InputError
from segtrain.events import OnEvent, Progress
from segtrain.files import atomic_write, write_text
from segtrain.geometry import AXES, Array, Axis, working_axes
from segtrain.labels import enclosing, look_up
from segtrain.plan import Align, Frozen, Plan, Preprocessing, format_axes
from segtrain.threads import map_ahead
from segtrain.units import format_bytes

CACHE_VERSION = 1
POSITIONS_A_CLASS = 1000
POSITION_BYTES = 12  # three int32


class CacheHeader(Frozen):
    shape: tuple[int, ...]  # (channel, slice, row, column)
    axes: tuple[Axis, ...]
    spacing_mm: tuple[float, ...]
    code_type: str
    members: tuple[tuple[int, ...], ...]  # each code's classes
    ignored: int | None
    present: tuple[int, ...]  # the classes that have positions
    lost: tuple[int, ...]  # the classes that the working grid is too coarse to hold
    size_bytes: int


@dataclass(frozen=True)
class CachedCase:
    """A preprocessed case on disk."""

    id: str
    path: Path
    header: CacheHeader

    def open(self) -> tuple[Array, Array]:
        """The image and the codes.

        The map closes with its last view, so a large data set holds no files open.
        """
        with self.path.open("rb", buffering=0) as file:
            raw = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        shape, (codes_start, codes_end) = self.header.shape, self._codes_span
        return (
            raw[:codes_start].view(np.float16).reshape(shape),
            raw[codes_start:codes_end].view(self.header.code_type).reshape(shape[1:]),
        )

    def position(self, class_number: int, sample: int) -> Array:
        """One of the `POSITIONS_A_CLASS` voxels that were sampled from a class that is present."""
        row = self.header.present.index(class_number) * POSITIONS_A_CLASS + sample
        with self.path.open("rb", buffering=0) as file:
            file.seek(self._codes_span[1] + row * POSITION_BYTES)
            return np.frombuffer(file.read(POSITION_BYTES), np.int32)

    @property
    def _codes_span(self) -> tuple[int, int]:
        channels, voxels = self.header.shape[0], math.prod(self.header.shape[1:])
        start = 2 * channels * voxels
        return start, start + np.dtype(self.header.code_type).itemsize * voxels


def working_geometry(stats: CaseStats, slice_axis: Axis) -> tuple[list[int], list[float]]:
    """A measured case's shape and spacing, as (slice, row, column)."""
    order = [AXES.index(axis) for axis in working_axes(stats.grid.slice_axis(slice_axis))]
    return [stats.shape[axis] for axis in order], [stats.spacing_mm[axis] for axis in order]


def cached_bytes(stats: CaseStats, spec: Preprocessing) -> int:
    shape = scaled_shape(*working_geometry(stats, spec.slice_axis), spec.spacing_mm)
    return math.prod(shape) * (2 * len(spec.channels) + 1)


def fill_cache(
    folder: Path,
    cases: Sequence[Case],
    case_stats: Mapping[str, CaseStats],
    plan: Plan,
    align: Align,
    on_event: OnEvent,
) -> dict[str, CachedCase]:
    """Preprocess the cases that are not there yet. Several processes may do so at once."""
    recipe = [CACHE_VERSION, plan.preprocessing.model_dump(), plan.labelling.model_dump()]
    paths = {c.id: folder / f"{short_hash([case_stats[c.id].digest, recipe])}.bin" for c in cases}
    headers = {case: _read_header(path) for case, path in paths.items()}
    missing = [case for case in cases if headers[case.id] is None]
    needed_bytes = sum(cached_bytes(case_stats[case.id], plan.preprocessing) for case in missing)
    _require_room(folder, needed_bytes, [case_stats[case.id] for case in cases], plan.preprocessing)

    written = map_ahead(lambda case: _write(paths[case.id], case, plan, align), missing)
    for done, (case, header) in enumerate(zip(missing, written, strict=True), start=1):
        headers[case.id] = header
        on_event(Progress("Preprocessing", done, len(missing)))
    return {case: CachedCase(case, paths[case], h) for case, h in headers.items() if h is not None}


def _read_header(path: Path) -> CacheHeader | None:
    with suppress(OSError, ValidationError):
        header = CacheHeader.model_validate_json(path.with_suffix(".json").read_bytes())
        if path.stat().st_size == header.size_bytes:
            return header
    return None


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
    case_stats: Sequence[CaseStats], spec: Preprocessing, room_bytes: float
) -> tuple[float, ...] | None:
    own_mm = np.median([working_geometry(s, spec.slice_axis)[1] for s in case_stats], axis=0)
    start_mm = [step or float(own) for step, own in zip(spec.spacing_mm, own_mm, strict=True)]
    for factor in np.geomspace(1, 16, 30).tolist():
        spacing_mm = tuple(float(f"{step * factor:.3g}") for step in start_mm)
        if (
            sum(cached_bytes(s, spec.replace(spacing_mm=spacing_mm)) for s in case_stats)
            <= room_bytes
        ):
            return spacing_mm
    return None


def _write(path: Path, case: Case, plan: Plan, align: Align) -> CacheHeader:
    scan, _ = read_image(case.images)
    reading = MaskReading.for_classes(plan.labelling, align)
    labels = read_regions(case.labels, scan, reading).as_classes(plan.labelling)
    frame = Frame.of(scan.volume, plan.preprocessing)
    image = np.empty((len(scan.volume.array), *frame.shape), np.float16)
    for index, planes in enumerate(working_slices(scan.volume, frame, plan.preprocessing.channels)):
        image[:, index] = planes.numpy()
    codes = np.ascontiguousarray(frame.working_codes(labels.codes))
    positions = _sample_positions(codes, labels.members)

    with atomic_write(path) as partial, partial.open("wb") as file:
        for array in (image, codes, *positions.values()):
            file.write(array.data)
        size_bytes = file.tell()
    header = CacheHeader(
        shape=image.shape,
        axes=frame.axes,
        spacing_mm=tuple(np.round(frame.spacing_mm, 4).tolist()),
        code_type=codes.dtype.name,
        members=tuple(tuple(np.flatnonzero(row).tolist()) for row in labels.members),
        ignored=labels.ignored,
        present=tuple(positions),
        lost=tuple(n for n in np.flatnonzero(labels.class_voxels).tolist() if n not in positions),
        size_bytes=size_bytes,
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
