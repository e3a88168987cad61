"""`segtrain convert`: write an image or a mask as segtrain reads it."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from segtrain import io
from segtrain.errors import InputError
from segtrain.events import Note, OnEvent, WarningEvent, ignore_event
from segtrain.geometry import Array, Grid, Volume
from segtrain.io.marks import origin_of
from segtrain.io.names import suffix_among
from segtrain.io.replacing import deliver, staging

# The readers' last sentence may offer a key of the config, and this command has no config.
CONFIG_REMEDY = re.compile(r"(?<=\. )[^.]*\b[Ss]et data\.\w+.*")
OWN_REMEDY = "Check that it belongs to the image, and save it again with the image's geometry."


def convert(
    source: Path, output: Path, like: Path | None = None, on_event: OnEvent = ignore_event
) -> list[Path]:
    """Write `source` in the format of `output`'s suffix, on the grid of `like` if that is given."""
    suffix = suffix_among(output, io.image_format(output).written)
    inputs = [source, like] if like else [source]
    _refuse_overwriting(output, [file for path in inputs for file in io.scan_files(path)])
    with staging(output.parent) as stage:
        try:
            files = _convert(source, stage / output.name, like, on_event)
        except InputError as error:
            raise InputError(CONFIG_REMEDY.sub(OWN_REMEDY, str(error))) from error
        return deliver(files, output, suffix, "convert", origin_of(inputs), on_event)


def _convert(source: Path, output: Path, like: Path | None, on_event: OnEvent) -> list[Path]:
    if like is None:
        scan = _read(source, on_event)
        _report(source, io.shear_warnings(output, scan.volume.grid, scan.source), on_event)
        io.write_image(output, scan.volume, scan.source)
        return [output]
    target = _read(like, on_event)
    grid = target.volume.grid
    _report(like, io.shear_warnings(output, grid, target.source), on_event)
    if not io.is_annotation(source):
        scan = io.read_scan(source)
        if scan.modality or not io.holds_labels(scan):
            _report(source, scan.warnings, on_event)
            io.write_image(output, _resampled(source, scan.volume, like, grid), target.source)
            return [output]
    mask = io.read_mask(source, grid, target.source)
    _report(source, mask.warnings, on_event)
    for note in mask.notes:
        on_event(Note(f"{source}: {note}"))
    if mask.values is not None:
        io.write_image(output, mask.values, target.source)
        return [output]
    return _write_segments(output, mask.segments, target, on_event)


def _read(path: Path, on_event: OnEvent) -> io.Scan:
    if io.is_annotation(path):
        raise InputError(
            f"{path} is a DICOM mask, which has no grid of its own. "
            "Give it as the input, and its image as --like IMAGE."
        )
    scan = io.read_scan(path)
    _report(path, scan.warnings, on_event)
    return scan


def _report(path: Path, warnings: Sequence[str], on_event: OnEvent) -> None:
    for warning in warnings:
        on_event(WarningEvent(f"{path}: {warning}"))


def _refuse_overwriting(output: Path, inputs: Sequence[Path]) -> None:
    if output.exists() and any(file.exists() and output.samefile(file) for file in inputs):
        raise InputError(f"{output} is one of the inputs. Choose another output.")


def _resampled(path: Path, image: Volume, like: Path, grid: Grid) -> Volume:
    if not image.grid.overlaps(grid):
        raise InputError(
            f"{path} does not overlap {like} in patient space. Check that the two belong together."
        )
    # The darkest value stands for air in CT as in MR.
    return image.resampled(grid, "linear", outside=float(np.fmin.reduce(image.array, axis=None)))


def _write_segments(
    output: Path,
    segments: Sequence[io.Segment],
    target: io.Scan,
    on_event: OnEvent,
) -> list[Path]:
    grid = target.volume.grid
    if (values := _numbered(segments, grid)) is not None:
        io.write_image(output, Volume(values, grid), target.source)
        names = ", ".join(f"{segment.name}={n}" for n, segment in enumerate(segments, start=1))
        on_event(Note(f"The values are {names}." if names else "The mask has no segments."))
        return [output]
    paths = io.class_paths(output, [segment.name for segment in segments])
    for path, segment in zip(paths, segments, strict=True):
        io.write_image(path, Volume(segment.fill(), grid), target.source)
    on_event(Note("The segments overlap, so each has a file of its own."))
    return paths


def _numbered(segments: Sequence[io.Segment], grid: Grid) -> Array | None:
    """The segments as the values 1 to N, unless they overlap."""
    values = np.zeros(grid.shape, np.min_scalar_type(len(segments)), order="F")
    for number, segment in enumerate(segments, start=1):
        inside = segment.fill()
        if values.any(where=inside):
            return None
        np.copyto(values, number, where=inside)
    return values
