"""Time the reading of a DICOM series against SimpleITK's, and measure its peak memory.

Every reading has a fresh process, with its imports done before the clock starts. The status is 1
if segtrain takes over 1.5 times SimpleITK's time, or over twice the volume's size in memory.
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.processes import in_fresh_process, watch_memory

MAX_TIME_RATIO = 1.5
MAX_MEMORY_RATIO = 2.0
SIDE = 512
Reader = Callable[[Path], np.ndarray]


class Reading(NamedTuple):
    seconds: float
    peak_bytes: int
    slice_sums: list[int]


def write_series(folder: Path, slices: int) -> None:
    """A CT series with the header of a real one, in shuffled file order."""
    import pydicom
    from pydicom.data import get_testdata_file

    image = pydicom.dcmread(get_testdata_file("CT_small.dcm", download=False))
    image.Rows = image.Columns = SIDE
    random = np.random.default_rng(0)
    for name, k in enumerate(random.permutation(slices)):
        image.SOPInstanceUID = pydicom.uid.generate_uid()
        image.ImagePositionPatient = [-250, -250, float(k)]
        image.PixelData = random.integers(0, 3000, (SIDE, SIDE), np.int16).tobytes()
        image.save_as(folder / f"{name}.dcm", enforce_file_format=True)


def segtrain_reader() -> Reader:
    import segtrain.io.dicom.series

    return lambda folder: segtrain.io.read_scan(folder).volume.array[0].T


def simpleitk_reader() -> Reader:
    import SimpleITK as sitk

    images = []  # an array that is a view does not keep its image alive

    def read(folder: Path) -> np.ndarray:
        images.append(sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder))))
        return sitk.GetArrayViewFromImage(images[-1])

    return read


def measure(make_reader: Callable[[], Reader], folder: Path) -> Reading:
    read = make_reader()
    array, seconds, resident = watch_memory(lambda: read(folder))
    peak_bytes = max(resident) - resident[0]
    return Reading(seconds, peak_bytes, array.sum(axis=(1, 2), dtype=np.int64).tolist())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slices", type=int, default=500)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as folder:
        write_series(Path(folder), arguments.slices)
        for _ in range(arguments.repeats):
            ours.append(in_fresh_process(measure, segtrain_reader, Path(folder)))
            theirs.append(in_fresh_process(measure, simpleitk_reader, Path(folder)))
    if ours[0].slice_sums != theirs[0].slice_sums:
        sys.exit("The two readers disagree on the voxels.")

    volume_bytes = arguments.slices * SIDE * SIDE * 2
    print(f"{arguments.slices} slices of {SIDE}x{SIDE}, {volume_bytes / 2**20:.0f} MiB as int16")
    seconds, peak_bytes = {}, {}
    for name, readings in (("segtrain", ours), ("SimpleITK", theirs)):
        seconds[name] = statistics.median(reading.seconds for reading in readings)
        peak_bytes[name] = max(reading.peak_bytes for reading in readings)
        print(f"{name:10} median {seconds[name]:.2f} s, peak {peak_bytes[name] / 2**20:.0f} MiB")
    time_ratio = seconds["segtrain"] / seconds["SimpleITK"]
    memory_ratio = peak_bytes["segtrain"] / volume_bytes
    print(f"time:   {time_ratio:.2f} x SimpleITK's (target: {MAX_TIME_RATIO} or less)")
    print(f"memory: {memory_ratio:.2f} x the volume (target: {MAX_MEMORY_RATIO} or less)")
    return int(time_ratio > MAX_TIME_RATIO or memory_ratio > MAX_MEMORY_RATIO)


if __name__ == "__main__":
    sys.exit(main())
