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
    scans = [_finite_scan(read_scan(path, file_reading)) for path in paths]
    if not file_reading.true_positions:
        scans = list(map(at_itk_positions, scans))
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
    paths: Sequence[Path], specs: Sequence[Preprocessing]
) -> tuple[Scan, tuple[Modality | None, ...]]:
    """`read_image`, with the values that models of these preprocessings were trained on."""
    first, *others = dict.fromkeys(spec.reading for spec in specs)
    scan, modalities = read_image(paths, first)
    for other in others:
        if not np.array_equal(read_image(paths, other)[0].volume.array, scan.volume.array):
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
