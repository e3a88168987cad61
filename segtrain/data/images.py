"""A case's channels as one finite image on the first channel's grid."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

import numpy as np

from segtrain.errors import InputError, join_truncated
from segtrain.geometry import Volume
from segtrain.io import Scan, read_scan
from segtrain.io.itk import ItkSource, at_itk_positions
from segtrain.io.names import ITK_SUFFIXES, suffix_among
from segtrain.io.nifti import NiftiSource
from segtrain.plan import Channel, FileReading, Modality, Preprocessing

MAX_SUV = 100  # A window for Bq/ml reaches into the thousands.


def read_image(
    paths: Sequence[Path], file_reading: FileReading
) -> tuple[Scan, tuple[Modality | None, ...]]:
    """The image, and each channel's modality where its file names one."""
    return _joined(paths, [_read_channel(path, file_reading) for path in paths])


def read_time_series(
    paths: Sequence[Path], file_reading: FileReading
) -> tuple[Scan, tuple[Modality | None, ...]]:
    """`read_image` for a 4D scan of each channel. Its array is (frame, channel, i, j, k)."""
    scans = [_read_channel(path, file_reading, in_time=True) for path in paths]
    counts = [len(scan.volume.array) for scan in scans]
    if len(set(counts)) > 1:
        found = ", ".join(f"{path} has {n}" for path, n in zip(paths, counts, strict=True))
        raise InputError(f"the channels differ in their frames: {found}. Give each all of them.")

    def frame(scan: Scan, number: int) -> Scan:
        return replace(scan, volume=Volume(scan.volume.array[number, None], scan.volume.grid))

    frames = [_joined(paths, [frame(scan, n) for scan in scans]) for n in range(counts[0])]
    (first, modalities), array = frames[0], scans[0].volume.array[:, None]
    if len(scans) > 1:
        array = np.stack([own.volume.array for own, _ in frames])
    return replace(first, volume=Volume(array, first.volume.grid)), modalities


def _read_channel(path: Path, file_reading: FileReading, in_time: bool = False) -> Scan:
    scan = _finite_scan(read_scan(path, file_reading, in_time))
    return scan if file_reading.true_positions else at_itk_positions(scan)


def _joined(
    paths: Sequence[Path], scans: Sequence[Scan]
) -> tuple[Scan, tuple[Modality | None, ...]]:
    modalities = tuple(scan.modality for scan in scans for _ in scan.volume.array)
    units = tuple(own for scan in scans for own in scan.units or ("",) * len(scan.volume.array))
    first = replace(scans[0], units=units)
    if len(scans) == 1:
        return first, modalities
    grid = first.volume.grid
    for path, scan in zip(paths, scans, strict=True):
        if not scan.volume.grid.overlaps(grid):
            raise InputError(
                f"{path} does not overlap {paths[0]} in patient space. Register the channels to "
                "one another, or check that they are of the same study."
            )
    volumes = [scan.volume for scan in scans]
    arrays = [v.resampled(grid, "linear", outside=v.array.min()).array for v in volumes]
    warnings = tuple(dict.fromkeys(warning for scan in scans for warning in scan.warnings))
    if any(volume.reordered_like(grid) is None for volume in volumes):
        warnings += ("The channels are on different grids, and were resampled to the first's.",)
    volume = Volume(np.concatenate(arrays), grid)
    return replace(first, volume=volume, warnings=warnings), modalities


def read_for_models(
    paths: Sequence[Path], specs: Sequence[Preprocessing], in_time: bool = False
) -> tuple[Scan, tuple[Modality | None, ...]]:
    """An image or a time series, with the values that models of these preprocessings had."""
    read = read_time_series if in_time else read_image
    first, *others = dict.fromkeys(reading_for(paths, spec) for spec in specs)
    scan, modalities = read(paths, first)
    for other in others:
        volume = read(paths, other)[0].volume
        if not (
            volume.grid.matches(scan.volume.grid)
            and np.array_equal(volume.array, scan.volume.array)
        ):
            raise InputError(
                f"these models read other values from {join_truncated(paths)}: they differ in "
                "data.suv, or one is of an earlier release. Predict with each on its own."
            )
    for spec in specs:
        _refuse_other_scale(paths, scan.units, spec)
        if spec.nnunet and spec.nnunet.reader:
            scan = _with_reader_spacing(scan, spec.nnunet.reader)
    unlike = (warning for spec in specs for warning in unlike_units(scan.units, spec.units))
    return replace(scan, warnings=(*scan.warnings, *dict.fromkeys(unlike))), modalities


def _with_reader_spacing(scan: Scan, reader: str) -> Scan:
    """nnU-Net takes a NIfTI's pixdim. Of all units, only a NIfTI's count, and only to ITK."""
    if isinstance(scan.source, NiftiSource):
        spacing = scan.source.pixdim(heeds_units=reader == "itk")
    elif isinstance(scan.source, ItkSource):
        spacing = scan.source.itk_grid.spacing_mm
    else:
        return scan
    grid = replace(scan.volume.grid, reader_spacing=tuple(spacing.tolist()))
    return replace(scan, volume=Volume(scan.volume.array, grid))


def reading_for(paths: Sequence[Path], spec: Preprocessing) -> FileReading:
    """How to read a new scan so that it is like a model's training scans."""
    reading = spec.reading
    if reading.true_values and _takes_suv(spec):
        reading = reading.replace(suv=True)
    if not reading.true_positions and _needs_true_positions(paths[0], spec):
        reading = reading.replace(true_positions=True)
    return reading


def _takes_suv(spec: Preprocessing) -> bool:
    """Whether it has a window on SUV: by its scans' headers, or too narrow for Bq/ml."""
    for channel, units in zip_longest(spec.channels, spec.units[: len(spec.channels)]):
        if channel.modality == "pet":
            return units == ("SUV",) if units and channel.scaling else fits_suv(channel)
    return any(map(fits_suv, spec.channels))  # nnU-Net's users call SUV "CT", to have a window.


def fits_suv(channel: Channel) -> bool:
    """Whether its window is one that SUV can have."""
    scaling = channel.scaling
    return scaling is not None and scaling.low > -MAX_SUV and scaling.high <= MAX_SUV


def _needs_true_positions(path: Path, spec: Preprocessing) -> bool:
    """For a model of format 1, which saw its scans' numbers whatever their headers' units."""
    if not suffix_among(path, ITK_SUFFIXES):
        return False
    scan = read_scan(path)
    assert isinstance(scan.source, ItkSource)
    assert scan.source.to_mm is not None
    if (scan.source.to_mm < 0).any():
        raise InputError(
            f"{path} has a space with a time axis, such as RAST. This model's release read those "
            "with left and right swapped, and did not record whether it trained on any. If it did, "
            "train again with --restart. If not, save the scan with `segtrain convert` first."
        )
    if (scan.source.to_mm == 1).all():
        return False
    # A model that keeps each scan's spacing sees the same voxels either way.
    trained_mm = min(filter(None, spec.spacing_mm), default=1)
    grids = (scan.volume.grid, scan.source.itk_grid)
    true, bare = (abs(np.log(grid.spacing_mm.min() / trained_mm)) for grid in grids)
    return bool(true <= bare)


def _refuse_other_scale(paths: Sequence[Path], units: Sequence[str], spec: Preprocessing) -> None:
    for own, known, channel in zip(units, spec.units, spec.channels, strict=False):
        has_window = channel.scaling and channel.modality != "ct"
        if has_window and own and known and scale_of(own) not in map(scale_of, known):
            raise InputError(
                f"{join_truncated(paths)} is in {own}, and the model's window is for "
                f"{' and '.join(known)}. Export it in those units, or for PET train with data.suv."
            )


def scale_of(units: str) -> str:
    """Units without the corrections that follow a PET's."""
    return re.sub(" (at|without) .*", "", units)


def unlike_units(units: Sequence[str], trained: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """A warning for each channel whose units none of the training scans had."""
    return tuple(
        f"The image's units are {own}, and the model was trained on {' and '.join(known)}."
        for own, known in zip(units, trained, strict=False)
        if own and known and own not in known
    )


def finite(volume: Volume) -> tuple[Volume, tuple[str, ...]]:
    """The volume with zeros for NaN and infinity, and a warning if it had any."""
    array = volume.array
    if array.dtype.kind != "f" or np.isfinite([array.min(), array.max()]).all():
        return volume, ()
    cleaned = np.nan_to_num(array, nan=0, posinf=0, neginf=0)
    return Volume(cleaned, volume.grid), ("The image has NaN or infinite voxels, read as 0.",)


def _finite_scan(scan: Scan) -> Scan:
    volume, warnings = finite(scan.volume)
    return replace(scan, volume=volume, warnings=scan.warnings + warnings)
