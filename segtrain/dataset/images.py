"""A case's channels as one finite image on the first channel's grid."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from segtrain.errors import InputError, join_truncated
from segtrain.geometry import Volume
from segtrain.io import Scan, read_scan
from segtrain.io.itk import at_itk_positions
from segtrain.plan import FileReading, Modality, Preprocessing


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
    first, *others = dict.fromkeys(spec.reading for spec in specs)
    scan, modalities = read(paths, first)
    for other in others:
        if not np.array_equal(read(paths, other)[0].volume.array, scan.volume.array):
            raise InputError(
                f"these models read other values from {join_truncated(paths)}: they differ in "
                "data.suv, or one is of an earlier release. Predict with each on its own."
            )
    unlike = (warning for spec in specs for warning in unlike_units(scan.units, spec.units))
    return replace(scan, warnings=(*scan.warnings, *dict.fromkeys(unlike))), modalities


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
