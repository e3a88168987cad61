"""Synthetic CT scans, for the demo, the self-test and benchmarks."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from segtrain.geometry import Array, Grid, Shape, Volume
from segtrain.io import write_image
from segtrain.outputs import write_text

CLASSES = ("organ", "lesion")
AIR_HU, BODY_HU, ORGAN_HU, LESION_HU, NOISE_HU = -1000, 20, 110, 55, 18


def phantom(
    seed: int, shape: Shape = (48, 48, 32), spacing_mm: Sequence[float] = (3.0, 3.0, 4.0)
) -> tuple[Volume, Volume]:
    """Return an image (1, i, j, k) and its mask: a body, an organ in it, and a lesion in that.

    A decoy is as bright as the organ but smaller, so that no threshold solves the task.
    """
    random = np.random.default_rng(seed)
    axes = np.ix_(*(np.linspace(-1, 1, n, dtype=np.float32) for n in shape))

    def ellipsoid(centre: Array, radii: Array) -> Array:
        squares = (((x - c) / r) ** 2 for x, c, r in zip(axes, centre, radii, strict=True))
        return np.asarray(sum(square.astype(np.float32) for square in squares) < 1)

    centre = random.uniform(-0.12, 0.12, 3) + np.array([0.25, 0, 0])
    radii = random.uniform(0.38, 0.52, 3)
    organ = ellipsoid(centre, radii)
    lesion = ellipsoid(centre + random.uniform(-0.12, 0.12, 3), radii * random.uniform(0.4, 0.55))
    decoy = ellipsoid(random.uniform(-0.1, 0.1, 3) - np.array([0.6, 0, 0]), np.full(3, 0.14))
    image = np.full(shape, AIR_HU, np.float32)
    image[ellipsoid(np.zeros(3), np.array([0.95, 0.8, 4]))] = BODY_HU
    image[organ | decoy] = ORGAN_HU
    image[lesion] = LESION_HU
    image += NOISE_HU * random.standard_normal(shape, np.float32)
    mask = organ.astype(np.uint8)
    mask[lesion] = 2
    grid = Grid(shape, np.diag([*spacing_mm, 1]))
    return Volume(image.astype(np.int16)[None], grid), Volume(mask, grid)


def write_phantoms(folder: Path, count: int, shape: Shape = (48, 48, 32)) -> None:
    """Write a data set in nnU-Net's layout: `count` labelled cases, and one scan in imagesTs."""
    for number in range(count):
        image, mask = phantom(number, shape)
        write_image(folder / "imagesTr" / f"phantom_{number:03}_0000.nii.gz", image)
        write_image(folder / "labelsTr" / f"phantom_{number:03}.nii.gz", mask)
    write_image(folder / "imagesTs" / "new_scan.nii.gz", phantom(count, shape)[0])
    description = {
        "channel_names": {"0": "CT"},
        "labels": {name: value for value, name in enumerate(("background", *CLASSES))},
        "numTraining": count,
        "file_ending": ".nii.gz",
    }
    write_text(folder / "dataset.json", json.dumps(description, indent=2) + "\n")
