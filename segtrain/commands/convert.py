"""`segtrain convert`: writes an image or a mask in another format, or on another grid."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from segtrain import io
from segtrain.data.conversion import Namer, NamingRun, named_format, parse_classes, write_segments
from segtrain.errors import InputError
from segtrain.events import Note, OnEvent, WarningEvent, ignore_event
from segtrain.geometry import Array, Grid, Volume
from segtrain.io.dicom.source import DicomSource
from segtrain.io.mask_files import class_files, read_class_files
from segtrain.io.names import suffix_among
from segtrain.io.origins import is_draft, location_and_content_digests
from segtrain.outputs import Tag, deliver, staging_folder
from segtrain.outputs.tags import UNKNOWN_MODEL

# A reader's error may end by suggesting a config key, but this command takes no config.
CONFIG_REMEDY = re.compile(r"(?<=\. )[^.]*\b[Ss]et data\.\w+.*")
FILE_REMEDY = "Check that it belongs to the image, and save it again with the image's geometry."


def convert(
    source: Path,
    output: Path,
    like: Path | None = None,
    on_event: OnEvent = ignore_event,
    run: Path | None = None,
    classes: Sequence[str] = (),
) -> list[Path]:
    """Write `source` in the format of `output`'s suffix, on the grid of `like` if that is given.

    SEG, RTSTRUCT and .seg.nrrd store class names. These come from `run`, or from `classes`, whose
    items are `NAME=VALUE`. Returns the paths that were written.
    """
    format, suffix = named_format(output) or (None, _image_suffix(output))
    if not format and (run or classes):
        raise InputError(
            f"{output} cannot store class names, so it takes neither --run nor --class."
        )
    files_by_class = class_files(source) if format else {}
    sources = [*files_by_class.values()] or [source]
    inputs = [*sources, like] if like else sources
    _refuse_overwriting(output, source, inputs)
    with staging_folder(output.parent) as stage:
        staged = stage / output.name
        try:
            if format:
                files = _write_named_mask(source, staged, format, like, run, classes, on_event)
            else:
                files = _write_image(source, staged, like, on_event)
        except InputError as error:
            raise InputError(CONFIG_REMEDY.sub(FILE_REMEDY, str(error))) from error
        model = UNKNOWN_MODEL if all(map(is_draft, sources)) else ""
        tag = Tag("convert", frozenset(location_and_content_digests(inputs)), model)
        return deliver(files, stage, output, suffix, tag, on_event)


def _image_suffix(output: Path) -> str:
    try:
        return suffix_among(output, io.image_format(output).written)
    except InputError as error:
        raise InputError(
            f"{error} A mask may also end in .seg.nrrd, .rtstruct.dcm or .seg.dcm."
        ) from error


def _write_named_mask(
    source: Path,
    output: Path,
    format: io.MaskFormat,
    like: Path | None,
    run: Path | None,
    classes: Sequence[str],
    on_event: OnEvent,
) -> list[Path]:
    """Write a mask in a format that stores class names: SEG, RTSTRUCT or .seg.nrrd."""
    named_values = parse_classes(classes)
    naming_run = NamingRun.read(run.expanduser()) if run else None
    target = _read(like, on_event) if like else None
    files = class_files(source)
    if format == "seg.nrrd":
        target = target or _read(next(iter(files.values()), source), ignore_event)
    elif not (target and isinstance(target.source, DicomSource)):
        raise InputError(
            f"{format.upper()} refers to the slices of a DICOM series. Give the series that the "
            "mask belongs to as --like SERIES."
        )
    if files:
        mask = read_class_files(files, target.volume.grid, target.source)
    else:
        mask = io.read_mask(source, target.volume.grid, target.source)
    _report_mask(source, mask, on_event)
    namer = Namer(source, target, named_values, naming_run, on_event)
    segments = namer.segments(mask)
    _warn(source, io.label_warnings([segment.name for segment in segments], format), on_event)
    write_segments(output, format, source, segments, target, namer.known_classes(mask))
    return [output]


def _write_image(source: Path, output: Path, like: Path | None, on_event: OnEvent) -> list[Path]:
    """Write an image or a mask as a plain volume. Only an image is resampled linearly."""
    if like is None:
        image = _read(source, on_event)
        _warn(source, io.shear_warnings(output, image.volume.grid, image.source), on_event)
        io.write_image(output, image.volume, image.source)
        return [output]
    target = _read(like, on_event)
    grid = target.volume.grid
    _warn(like, io.shear_warnings(output, grid, target.source), on_event)
    scan = None if io.is_annotation(source) else io.read_scan(source)
    if scan is None or (not scan.modality and io.holds_labels(scan)):
        mask = io.read_mask(source, grid, target.source)
    elif not scan.modality and io.is_label_map(scan):
        mask = io.align_labels(source, scan, grid, target.source)
    else:
        _warn(source, scan.warnings, on_event)
        io.write_image(output, _resampled(source, scan.volume, like, grid), target.source)
        return [output]
    _report_mask(source, mask, on_event)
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
    _warn(path, scan.warnings, on_event)
    return scan


def _warn(path: Path, warnings: Sequence[str], on_event: OnEvent) -> None:
    for warning in warnings:
        on_event(WarningEvent(f"{path}: {warning}"))


def _report_mask(path: Path, mask: io.Mask, on_event: OnEvent) -> None:
    _warn(path, mask.warnings, on_event)
    for note in mask.notes:
        on_event(Note(f"{path}: {note}"))


def _refuse_overwriting(output: Path, source: Path, inputs: Sequence[Path]) -> None:
    if not output.exists():
        return
    # A DICOM mask in the folder of a series is not one of that series' files.
    paths = [source] if io.is_annotation(output) else inputs
    files = [file for path in paths for file in io.scan_files(path)]
    if any(file.exists() and output.samefile(file) for file in files):
        raise InputError(f"{output} is one of the inputs. Choose another output.")


def _resampled(path: Path, image: Volume, like: Path, grid: Grid) -> Volume:
    if not image.grid.overlaps(grid):
        raise InputError(
            f"{path} does not overlap {like} in patient space. Check that the two belong together."
        )
    # Voxels outside the image get its minimum, which is air in both CT and MR.
    return image.resampled(grid, "linear", outside=float(np.fmin.reduce(image.array, axis=None)))


def _write_segments(
    output: Path,
    segments: Sequence[io.Segment],
    target: io.Scan,
    on_event: OnEvent,
) -> list[Path]:
    """Write the segments as one label map, or as a file each if they overlap."""
    grid = target.volume.grid
    values = _as_label_map(segments, grid)
    if values is not None:
        io.write_image(output, Volume(values, grid), target.source)
        names = ", ".join(f"{segment.name}={n}" for n, segment in enumerate(segments, start=1))
        on_event(Note(f"The values are {names}." if names else "The mask has no segments."))
        return [output]
    paths = io.class_paths(output, [segment.name for segment in segments])
    for path, segment in zip(paths, segments, strict=True):
        io.write_image(path, Volume(segment.fill(), grid), target.source)
    on_event(Note("The segments overlap, so each has a file of its own."))
    return paths


def _as_label_map(segments: Sequence[io.Segment], grid: Grid) -> Array | None:
    """Return the segments as the values 1 to N, or None if they overlap."""
    values = np.zeros(grid.shape, np.min_scalar_type(len(segments)), order="F")
    for number, segment in enumerate(segments, start=1):
        inside = segment.fill()
        if values.any(where=inside):
            return None
        np.copyto(values, number, where=inside)
    return values
