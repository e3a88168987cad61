"""Check segtrain's SEG and RTSTRUCT output with programs that share no code with it.

For each series, write both formats from a mask with holes, islands, overlap and an empty class: as
an ensemble's prediction, and through `convert` from that prediction and from a file per class.
Read the RTSTRUCT back with plastimatch and the SEG with dcmqi, and validate both with dciodvfy.
The status is 1 if a voxel differs, or if dciodvfy finds an error that the series itself lacks.

    apt install plastimatch dicom3tools; pip install dcmqi
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from segtrain import io
from segtrain.commands.convert import convert
from segtrain.geometry import Grid
from segtrain.io.descriptions import Algorithm
from segtrain.labels import LabelMap

PROGRAMS = ("plastimatch", "segimage2itkimage", "dciodvfy")
CLASSES = [("Body", 1), ("GTV", 2), ("Liver", 3)]
ENSEMBLE = Algorithm("a+b", "89abcdef", (("a", "0123abcd"), ("b", "4567cdef")))
MEMBERS = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [1, 1, 0]], bool)


def awkward_labels(grid: Grid) -> LabelMap:
    """A hollow ball off the centre with an island inside it, and specks that cross it."""
    i, j, k = np.meshgrid(*(np.linspace(-1, 1, size) for size in grid.shape), indexing="ij")
    radius = np.sqrt((i - 0.1) ** 2 + (j + 0.2) ** 2 + ((k - 0.2) / 3) ** 2)
    shell = (radius < 0.2) | (radius > 0.45) & (radius < 0.7)
    specks = (np.random.default_rng(0).random(grid.shape) < 0.7) & (np.hypot(i + 0.4, j) < 0.2)
    return LabelMap((shell + 2 * specks).astype(np.uint8), grid, MEMBERS)


def run(*command: str | Path, check: bool = True) -> str:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if check and result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stdout}{result.stderr}")
    return result.stdout + result.stderr


def validation_errors(file: Path) -> set[str]:
    lines = run("dciodvfy", file, check=False).splitlines()
    return {line for line in lines if line.startswith("Error")}


def read_with_plastimatch(file: Path, scan: io.Scan, folder: Path) -> list[Path]:
    io.write_image(folder / "scan.nrrd", scan.volume)
    options = ("--fixed", folder / "scan.nrrd", "--output-prefix", folder / "roi")
    run("plastimatch", "convert", "--input", file, *options, "--prefix-format", "nrrd")
    return [folder / "roi" / f"{name}.nrrd" for name, _ in CLASSES]


def read_with_dcmqi(file: Path, scan: io.Scan, folder: Path) -> list[Path]:
    run("segimage2itkimage", "--inputDICOM", file, "--outputDirectory", folder, "-t", "nrrd")
    return [folder / f"{number}.nrrd" for number in range(1, len(CLASSES) + 1)]


def count_wrong_voxels(files: list[Path], labels: LabelMap) -> int:
    wrong = 0
    for index, file in enumerate(files):
        found = False
        if file.exists():
            found = io.read_scan(file).volume.resampled(labels.grid, "nearest").array[0] > 0
        wrong += int((found != labels.mask(index)).sum())
    return wrong


def written(series: Path, scan: io.Scan, labels: LabelMap, folder: Path) -> Iterator[Path]:
    io.write_mask(folder / "classes", labels, CLASSES, scan.source, "nrrd", overlapping=True)
    for format in ("seg", "rtstruct"):
        # plastimatch reads every DICOM file that lies beside the one that it is given.
        predicted, again, converted = (
            folder / format / name / f"{name}{io.SUFFIXES[format]}"
            for name in ("predicted", "predicted_and_converted", "converted")
        )
        yield from io.write_mask(
            predicted, labels, CLASSES, scan.source, format, algorithm=ENSEMBLE
        )
        yield from convert(predicted, again, series)
        yield from convert(folder / "classes", converted, series)


def check_series(series: Path, folder: Path) -> bool:
    scan = io.read_scan(series)
    labels = awkward_labels(scan.volume.grid)
    inherited = validation_errors(io.scan_files(series)[0])
    passed = True
    for file in written(series, scan, labels, folder):
        read = read_with_dcmqi if file.name.endswith(".seg.dcm") else read_with_plastimatch
        with tempfile.TemporaryDirectory() as scratch:
            wrong = count_wrong_voxels(read(file, scan, Path(scratch)), labels)
        # A missing attribute is ours to supply; only a bad value can be inherited.
        errors = validation_errors(file) - {e for e in inherited if "Missing" not in e}
        print(
            f"{series} {file.name}: {wrong} of {labels.class_voxels.sum()} labelled voxels differ; "
            f"{len(errors)} dciodvfy errors"
        )
        for error in sorted(errors):
            print(f"  {error}")
        passed &= not wrong and not errors
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("series", nargs="+", type=Path, help="evenly spaced DICOM series")
    arguments = parser.parse_args()
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        parser.error(f"not on the PATH: {', '.join(missing)}. --help says where to get them.")
    results = []
    for series in arguments.series:
        with tempfile.TemporaryDirectory() as folder:
            results.append(check_series(series, Path(folder)))
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
