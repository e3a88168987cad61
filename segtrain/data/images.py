"""Reading a case's channels as one image, on the first channel's grid and with finite values."""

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
from segtrain.nnunet.resampling import with_reader_spacing
from segtrain.plan import Channel, FileReading, Modality, Preprocessing

MAX_SUV = 100  # An intensity window in SUV ends below this. One in Bq/ml reaches the thousands.


def read_image(
    paths: Sequence[Path], file_reading: FileReading
) -> tuple[Scan, tuple[Modality | None, ...]]:
    """Return the image, and the modality of each channel whose file states one."""
    return _stack_channels(paths, [_read_channel(path, file_reading) for path in paths])


def read_time_series(
    paths: Sequence[Path], file_reading: FileReading
) -> tuple[Scan, tuple[Modality | None, ...]]:
    """Like `read_image`, with a 4D file per channel. The array is (frame, channel, i, j, k)."""
    scans = [_read_channel(path, file_reading, as_time_series=True) for path in paths]
    counts = [len(scan.volume.array) for scan in scans]
    if len(set(counts)) > 1:
        found = ", ".join(f"{path} has {n}" for path, n in zip(paths, counts, strict=True))
        raise InputError(f"the channels must have the same number of frames, but {found}.")

    def frame(scan: Scan, number: int) -> Scan:
        return replace(scan, volume=Volume(scan.volume.array[number, None], scan.volume.grid))

    frames = [_stack_channels(paths, [frame(scan, n) for scan in scans]) for n in range(counts[0])]
    first, modalities = frames[0]
    if len(scans) == 1:
        array = scans[0].volume.array[:, None]  # A view saves copying the whole series.
    else:
        array = np.stack([scan.volume.array for scan, _ in frames])
    return replace(first, volume=Volume(array, first.volume.grid)), modalities


def read_for_models(
    paths: Sequence[Path], specs: Sequence[Preprocessing], as_time_series: bool = False
) -> tuple[Scan, tuple[Modality | None, ...]]:
    """Read an image or a time series for prediction, as the models' training scans were read.

    `specs` has each model's preprocessing. All of them must lead to the same values.
    """
    read = read_time_series if as_time_series else read_image
    first, *others = dict.fromkeys(reading_for(paths, spec) for spec in specs)
    scan, modalities = read(paths, first)
    for other in others:
        volume = read(paths, other)[0].volume
        if not (
            volume.grid.matches(scan.volume.grid)
            and np.array_equal(volume.array, scan.volume.array)
        ):
            raise InputError(
                f"these models read different values from {join_truncated(paths)}: they differ in "
                "data.suv, or one is from an earlier release. Predict with each on its own."
            )
    for spec in specs:
        _refuse_other_units(paths, scan.units, spec)
        if spec.nnunet and spec.nnunet.reader:
            scan = with_reader_spacing(scan, spec.nnunet.reader)
    warnings = (warning for spec in specs for warning in units_warnings(scan.units, spec.units))
    return replace(scan, warnings=(*scan.warnings, *dict.fromkeys(warnings))), modalities


def _read_channel(path: Path, file_reading: FileReading, as_time_series: bool = False) -> Scan:
    scan = read_scan(path, file_reading, as_time_series)
    volume, warnings = zero_non_finite(scan.volume)
    scan = replace(scan, volume=volume, warnings=scan.warnings + warnings)
    return scan if file_reading.true_positions else at_itk_positions(scan)


def _stack_channels(
    paths: Sequence[Path], scans: Sequence[Scan]
) -> tuple[Scan, tuple[Modality | None, ...]]:
    modalities = tuple(scan.modality for scan in scans for _ in scan.volume.array)
    units: list[str] = []
    for scan in scans:
        units += scan.units or [""] * len(scan.volume.array)
    first = replace(scans[0], units=tuple(units))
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


def reading_for(paths: Sequence[Path], spec: Preprocessing) -> FileReading:
    """Return how to read a new scan so that it matches a model's training scans."""
    reading = spec.reading
    if reading.true_values and _expects_suv(spec):
        reading = reading.replace(suv=True)
    if not reading.true_positions and _needs_true_positions(paths[0], spec):
        reading = reading.replace(true_positions=True)
    return reading


def _expects_suv(spec: Preprocessing) -> bool:
    """Whether a model expects SUV, going by its training scans' units or its intensity window."""
    for channel, units in zip_longest(spec.channels, spec.units[: len(spec.channels)]):
        if channel.modality == "pet":
            return units == ("SUV",) if units and channel.scaling else fits_suv(channel)
    return any(map(fits_suv, spec.channels))  # nnU-Net users often name an SUV channel "CT".


def fits_suv(channel: Channel) -> bool:
    """Whether the channel's intensity window is too narrow for Bq/ml, but plausible for SUV."""
    scaling = channel.scaling
    return scaling is not None and scaling.low > -MAX_SUV and scaling.high <= MAX_SUV


def _needs_true_positions(path: Path, spec: Preprocessing) -> bool:
    """Whether to apply an NRRD or MetaImage file's length units for a model of format 1.

    The release that wrote format 1 ignored the units. They are applied if they bring the spacing
    closer to the model's.
    """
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
    with_units, without = (abs(np.log(grid.spacing_mm.min() / trained_mm)) for grid in grids)
    return bool(with_units <= without)


def _refuse_other_units(paths: Sequence[Path], units: Sequence[str], spec: Preprocessing) -> None:
    for actual, known, channel in zip(units, spec.units, spec.channels, strict=False):
        has_window = channel.scaling and channel.modality != "ct"
        if has_window and actual and known and base_units(actual) not in map(base_units, known):
            raise InputError(
                f"{join_truncated(paths)} is in {actual}, and the model's window is for "
                f"{' and '.join(known)}. Export it in those units, or for PET train with data.suv."
            )


def base_units(units: str) -> str:
    """Strip the corrections from PET units: "Bq/ml without attenuation correction" is "Bq/ml"."""
    return re.sub(" (at|without) .*", "", units)


def units_warnings(units: Sequence[str], trained: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """Return a warning for each channel whose units none of the training scans had."""
    return tuple(
        f"The image's units are {actual}, and the model was trained on {' and '.join(known)}."
        for actual, known in zip(units, trained, strict=False)
        if actual and known and actual not in known
    )


def zero_non_finite(volume: Volume) -> tuple[Volume, tuple[str, ...]]:
    """Replace NaN and infinity with zero. Return the volume, and a warning if it had any."""
    array = volume.array
    if array.dtype.kind != "f" or np.isfinite([array.min(), array.max()]).all():
        return volume, ()
    cleaned = np.nan_to_num(array, nan=0, posinf=0, neginf=0)
    return Volume(cleaned, volume.grid), ("The image has NaN or infinite voxels, read as 0.",)
