"""The data sets and settings of the nnU-Net models that check_nnunet_import.py trains."""

import json
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np

from segtrain.geometry import Orientation, Volume
from segtrain.io import read_scan, write_image

# A name, an image of (channel, i, j, k), and its mask.
Case = tuple[str, Volume, np.ndarray]
ORGANS = ("Mandible", "SpinalCord", "Brainstem")
IGNORE = 3


def hippocampi(data: Path) -> Iterator[Case]:
    for path in sorted((data / "hippocampus/imagesTr").glob("hippocampus*")):
        mask = read_scan(data / "hippocampus/labelsTr" / path.name).volume.array[0]
        yield path.name.removesuffix(".nii.gz"), read_scan(path).volume, mask


def stripped_hippocampi(data: Path) -> Iterator[Case]:
    """Two channels that are zero outside an ellipsoid and in a hole, as after skull stripping."""
    for name, image, mask in hippocampi(data):
        i, j, k = np.meshgrid(*(np.linspace(-1, 1, size) for size in mask.shape), indexing="ij")
        inside = (i / 0.8) ** 2 + (j / 0.95) ** 2 + (k / 0.85) ** 2 < 1
        inside &= (i - 0.4) ** 2 + j**2 + (k - 0.3) ** 2 > 0.2**2
        channels = np.concatenate([image.array, np.sqrt(image.array.astype(np.float32))]) * inside
        mask = np.where(j > 0.8, IGNORE, mask * inside)
        yield stored((name, Volume(channels, image.grid), mask), Orientation((0, 1, 2), (0, 1)))


def heads(data: Path) -> Iterator[Case]:
    for folder in sorted((data / "headneck").glob("pt_*")):
        paths = [folder / "organs" / f"{organ}.nii.gz" for organ in ORGANS]
        if all(path.exists() for path in paths):
            image = read_scan(folder / "ct.nii.gz").volume
            mask = np.zeros(image.grid.shape, np.uint8)
            for value, path in enumerate(paths, 1):
                mask[read_scan(path).volume.array[0] > 0] = value
            yield stored((folder.name, image, mask), Orientation((1, 2, 0), (1,)))


def sarcomas(data: Path) -> Iterator[Case]:
    """CT of 3.3 mm slices, stored with the slice axis first and running downwards."""
    for archive in sorted((data / "sarcoma").glob("*.tar.xz")):
        name = archive.name.removesuffix(".tar.xz")
        with tempfile.TemporaryDirectory() as folder, tarfile.open(archive) as tar:
            tar.extractall(folder, filter="data")
            image = read_scan(Path(folder, name, "CT/image")).volume.oriented(("LR", "AP", "SI"))
            mask = read_scan(Path(folder, name, "CT_mask.nii.gz")).volume
            mask = mask.resampled(image.grid, "nearest").array[0]
        yield stored((name, image, mask), Orientation((2, 0, 1), (0, 2)))


def stored(case: Case, order: Orientation) -> Case:
    name, image, mask = case
    moved = Volume(order.apply(image.array), order.apply_to_grid(image.grid))
    return name, moved, order.apply(mask)


@dataclass(frozen=True)
class Training:
    """What peers/train_nnunet_briefly.py is told. Axes are in nnU-Net's order."""

    patch: tuple[int, ...]
    mirror: tuple[int, ...]
    steps: int
    configuration: str = "3d_fullres"
    planner: str = "ExperimentPlanner"
    spacing: tuple[float, ...] | None = None
    features: tuple[int, ...] = (8, 16, 32)
    batch_size: int = 2
    folds: tuple[int | str, ...] = (0,)


@dataclass(frozen=True)
class Job:
    cases: Callable[[Path], Iterator[Case]]
    training_cases: int
    test_cases: int
    channels: tuple[str, ...]
    labels: dict[str, int | list[int]]
    training: Training
    more: dict[str, object] = field(default_factory=dict)  # of dataset.json

    def write(self, data: Path, folder: Path) -> None:
        """Write the cases in nnU-Net's layout."""
        cases = islice(self.cases(data), self.training_cases + self.test_cases)
        for number, (name, image, mask) in enumerate(cases):
            side = "Tr" if number < self.training_cases else "Ts"
            for n, channel in enumerate(image.array):
                path = folder / f"images{side}/{name}_{n:04}.nii.gz"
                write_image(path, Volume(channel[None], image.grid))
            labels = Volume(mask.astype(np.uint8), image.grid)
            write_image(folder / f"labels{side}/{name}.nii.gz", labels)
        description = {
            "channel_names": dict(enumerate(self.channels)),
            "labels": {"background": 0} | self.labels,
            "numTraining": self.training_cases,
            "file_ending": ".nii.gz",
        }
        (folder / "dataset.json").write_text(json.dumps(description | self.more))


HALVES: dict[str, int | list[int]] = {"anterior": 1, "posterior": 2}
JOBS = {
    "3d": Job(
        *(hippocampi, 25, 6, ("MRI",), HALVES),
        Training(patch=(24, 32, 24), mirror=(2,), steps=250, folds=(0, 1)),
    ),
    "2d": Job(
        *(heads, 8, 2, ("CT",), {organ: value for value, organ in enumerate(ORGANS, 1)}),
        Training(patch=(64, 64), mirror=(0, 1), steps=300, configuration="2d", batch_size=6),
        {"overwrite_image_reader_writer": "NibabelIOWithReorient"},
    ),
    "residual": Job(
        *(hippocampi, 25, 6, ("MRI",), HALVES),
        Training(
            patch=(32, 32, 24),
            mirror=(0, 2),
            steps=150,
            configuration="3d_lowres",
            planner="nnUNetPlannerResEncM",
            spacing=(1.3, 1.3, 1.3),
            folds=("all",),
        ),
    ),
    "regions": Job(
        *(stripped_hippocampi, 25, 6, ("zscore", "rescale_to_0_1")),
        {"hippocampus": [1, 2], "posterior": 2, "ignore": IGNORE},
        Training(patch=(32, 32, 24), mirror=(2,), steps=150),
        {"regions_class_order": [1, 2], "overwrite_image_reader_writer": "NibabelIO"},
    ),
    "thick": Job(
        *(sarcomas, 12, 3, ("CT",), {"tumour": 1}),
        Training(patch=(24, 32, 32), mirror=(0, 1, 2), steps=400, spacing=(3.5, 3.5, 5.0)),
    ),
}
