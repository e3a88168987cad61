"""`--overlap auto` against `--overlap 0.5`: the whole command's time, the Dice and the lesions.

With a RUN, it validates the run's held-out scans both ways. With none, it trains a model with 32^3
windows on phantoms, and predicts one of 224 x 224 x 384 with two small targets. The smaller has 19
voxels, and lies where eight windows of the first pass meet.
Its time is the median of five commands, which alternate with those of the other overlap.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from scipy import ndimage

from benchmarks.processes import run_segtrain
from segtrain.geometry import Grid, Volume
from segtrain.io import read_scan, write_image

OVERLAPS = ("auto", "0.5")
AIR_HU, BODY_HU, TARGET_HU, NOISE_HU = -1000, 20, 140, 20


def write_phantom(image: Path, mask: Path, shape: tuple[int, ...], balls: list, seed: int) -> None:
    """A noisy body in air, with a target for each of `balls`: a centre and a radius, in voxels."""
    x, y, z = np.ogrid[tuple(map(slice, shape))]
    body = (x / shape[0] - 0.5) ** 2 + (y / shape[1] - 0.5) ** 2 < 0.22
    targets = np.zeros(shape, bool)
    for (i, j, k), radius in balls:
        targets |= (x - i) ** 2 + (y - j) ** 2 + (z - k) ** 2 < radius**2
    noise = np.random.default_rng(seed).standard_normal(shape, np.float32)
    hu = np.where(targets, TARGET_HU, np.where(body, BODY_HU, AIR_HU)) + NOISE_HU * noise
    grid = Grid(shape, np.eye(4))
    write_image(image, Volume(hu.astype(np.int16), grid))
    write_image(mask, Volume(targets.astype(np.uint8), grid))


def on_phantoms(folder: Path, overrides: list[str]) -> None:
    random = np.random.default_rng(0)
    for seed in range(8):
        balls = [(random.integers(24, 72, 3), radius) for radius in (1.5, 3, 5)]
        paths = (folder / "data" / part / f"{seed}.nii.gz" for part in ("imagesTr", "labelsTr"))
        write_phantom(*paths, (96, 96, 96), balls, seed)
    scan, truth = folder / "scan.nii.gz", folder / "truth.nii.gz"
    write_phantom(scan, truth, (224, 224, 384), [((80, 140, 300), 5), ((96, 128, 160), 1.5)], 8)
    settings = ["train.steps=200", "train.patch=32", "data.spacing=1", "data.fold=all", *overrides]
    run_segtrain("train", folder / "data", f"output={folder}", "name=run", *settings)
    targets, count = ndimage.label(read_scan(truth).volume.array[0])
    times: dict[str, list[float]] = {overlap: [] for overlap in OVERLAPS}
    for overlap in OVERLAPS * 5:
        options = ("--run", folder / "run", "-o", folder / overlap, "--overlap", overlap)
        times[overlap].append(run_segtrain("predict", scan, *options)[0])
    seconds, masks = {}, {}
    for overlap in OVERLAPS:
        seconds[overlap] = np.median(times[overlap])
        masks[overlap] = mask = read_scan(folder / overlap / scan.name).volume.array[0] > 0
        found = (
            f"{mask[targets == n].sum()} of {(targets == n).sum()}" for n in range(1, count + 1)
        )
        print(f"{overlap:4} {seconds[overlap]:6.1f} s, targets' voxels found: {', '.join(found)}")
    differing = np.count_nonzero(masks["auto"] != masks["0.5"])
    print(
        f"auto is {seconds['0.5'] / seconds['auto']:.2f} times as fast; {differing} voxels differ"
    )


def on_a_run(run: Path, folder: Path) -> None:
    seconds = {}
    for overlap in OVERLAPS:
        options = ("-o", folder / overlap, "--overlap", overlap, "--json")
        seconds[overlap], printed = run_segtrain("validate", run, *options)
        metrics = json.loads(printed)
        found = sum(scores["lesions"]["found"] for scores in metrics["classes"].values())
        print(
            f"{overlap:4} {seconds[overlap]:6.1f} s, Dice {metrics['mean_dice']:.4f}, "
            f"{found} lesions found"
        )
    print(f"auto is {seconds['0.5'] / seconds['auto']:.2f} times as fast")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, metavar="RUN")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="for phantoms")
    options = parser.parse_args()
    for run in options.runs or [None]:
        with tempfile.TemporaryDirectory() as folder:
            if run:
                print(run)
                on_a_run(run, Path(folder))
            else:
                on_phantoms(Path(folder), options.set)


if __name__ == "__main__":
    main()
