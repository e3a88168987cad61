"""`segtrain convert`: write an image or a mask as segtrain reads it, or a mask with its names."""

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
from segtrain.io.origins import is_draft, origin_of
from segtrain.outputs import Tag, deliver, staging_folder
from segtrain.outputs.tags import UNKNOWN_MODEL

# The readers' last sentence may offer a key of the config, and this command has no config.
CONFIG_REMEDY = re.compile(r"(?<=\. )[^.]*\b[Ss]et data\.\w+.*")
OWN_REMEDY = "Check that it belongs to the image, and save it again with the image's geometry."


def convert(
    source: Path,
    output: Path,
    like: Path | None = None,
    on_event: OnEvent = ignore_event,
    run: Path | None = None,
    classes: Sequence[str] = (),
) -> list[Path]:
    """Write `source` in the format of `output`'s suffix, on the grid of `like` if that is given.

    For SEG, RTSTRUCT and .seg.nrrd, `run` or `classes`, each `NAME=VALUE`, name a mask's values.
    """
    format, suffix = named_format(output) or (None, _image_suffix(output))
    if not format and (run or classes):
        raise InputError(f"{output} holds no names, so it takes neither --run nor --class.")
    files_by_class = class_files(source) if format else {}
    sources = [*files_by_class.values()] or [source]
    inputs = [*sources, like] if like else sources
    _refuse_overwriting(output, source, inputs)
    with staging_folder(output.parent) as stage:
        try:
            if format:
                files = _to_named(source, stage / output.name, format, like, run, classes, on_event)
            else:
                files = _convert(source, stage / output.name, like, on_event)
        except InputError as error:
            raise InputError(CONFIG_REMEDY.sub(OWN_REMEDY, str(error))) from error
        model = UNKNOWN_MODEL if all(map(is_draft, sources)) else ""
        tag = Tag("convert", origin_of(inputs), model)
        return deliver(files, stage, output, suffix, tag, on_event)


def _image_suffix(output: Path) -> str:
    try:
        return suffix_among(output, io.image_format(output).written)
    except InputError as error:
        raise InputError(
            f"{error} A mask may also end in .seg.nrrd, .rtstruct.dcm or .seg.dcm."
        ) from error


def _to_named(
    source: Path,
    output: Path,
    format: io.MaskFormat,
    like: Path | None,
    run: Path | None,
    classes: Sequence[str],
    on_event: OnEvent,
) -> list[Path]:
    given, naming_run = parse_classes(classes), NamingRun.read(run.expanduser()) if run else None
    target = _read(like, on_event) if like else None
    files = class_files(source)
    if format == "seg.nrrd":
        target = target or _read(next(iter(files.values()), source), ignore_event)
    elif not (target and isinstance(target.source, DicomSource)):
        raise InputError(
            f"{format.upper()} refers to the slices of a DICOM series. Give the series that the "
            "mask was drawn on as --like SERIES."
        )
    if files:
        mask = read_class_files(files, target.volume.grid, target.source)
    else:
        mask = io.read_mask(source, target.volume.grid, target.source)
    _report_mask(source, mask, on_event)
    namer = Namer(source, target, given, naming_run, on_event)
    segments = namer.segments(mask)
    _report(source, io.label_warnings([segment.name for segment in segments], format), on_event)
    write_segments(output, format, source, segments, target, namer.known_classes(mask))
    return [output]


def _convert(source: Path, output: Path, like: Path | None, on_event: OnEvent) -> list[Path]:
    if like is None:
        own = _read(source, on_event)
        _report(source, io.shear_warnings(output, own.volume.grid, own.source), on_event)
        io.write_image(output, own.volume, own.source)
        return [output]
    target = _read(like, on_event)
    grid = target.volume.grid
    _report(like, io.shear_warnings(output, grid, target.source), on_event)
    scan = None if io.is_annotation(source) else io.read_scan(source)
    if scan is None or (not scan.modality and io.holds_labels(scan)):
        mask = io.read_mask(source, grid, target.source)
    elif not scan.modality and io.is_label_map(scan):
        mask = io.align_labels(source, scan, grid, target.source)
    else:
        _report(source, scan.warnings, on_event)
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
    _report(path, scan.warnings, on_event)
    return scan


def _report(path: Path, warnings: Sequence[str], on_event: OnEvent) -> None:
    for warning in warnings:
        on_event(WarningEvent(f"{path}: {warning}"))


def _report_mask(path: Path, mask: io.Mask, on_event: OnEvent) -> None:
    _report(path, mask.warnings, on_event)
    for note in mask.notes:
        on_event(Note(f"{path}: {note}"))


def _refuse_overwriting(output: Path, source: Path, inputs: Sequence[Path]) -> None:
    """A mask in the folder of a series is no part of that series."""
    paths = [source] if output.exists() and io.is_annotation(output) else inputs
    files = [file for path in paths for file in io.scan_files(path)]
    if output.exists() and any(file.exists() and output.samefile(file) for file in files):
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
