"""Hands a config's cases and split to nnU-Net and MONAI, and trains each in its own process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.processes import NNUNET_ENVIRONMENT, PEERS
from segtrain.config import Config
from segtrain.data.dataset_stats import measure_dataset, new_file_reading
from segtrain.data.discovery.finder import find_cases
from segtrain.data.images import read_image
from segtrain.data.masks import MaskReading, read_regions
from segtrain.events import ignore_event
from segtrain.geometry import Volume
from segtrain.io import value_of_each_code, write_image
from segtrain.runs.budget import Budget

COMMANDS = {
    "nnU-Net": [NNUNET_ENVIRONMENT / "bin/python", PEERS / "train_nnunet.py"],
    "MONAI": [sys.executable, PEERS / "train_monai.py"],
}
DATASET = "Dataset001_Bench"


class Peers:
    def __init__(self, config: Config, folder: Path, spacing_mm: float | None = None) -> None:
        if not COMMANDS["nnU-Net"][0].exists():
            sys.exit("nnU-Net's environment is missing. Run scripts/peers.sh first.")
        self.folder = folder
        self.places = {f"nnUNet_{n}": folder / n for n in ("raw", "preprocessed", "results")}
        split = write_cases(config, self.places["nnUNet_raw"] / DATASET)
        self._run("nnU-Net", *([f"--spacing={spacing_mm}"] if spacing_mm else []))
        prepared = self.places["nnUNet_preprocessed"] / DATASET
        (prepared / "splits_final.json").write_text(json.dumps([split]))
        plans = json.loads((prepared / "nnUNetPlans.json").read_text())
        self.settings = plans["configurations"]["3d_fullres"]

    def train(
        self, peer: str, budget: Budget, batch_size: int, masks: Path | None = None
    ) -> list[float]:
        """The time at which each step ended. The held-out cases are predicted into `masks`."""
        times = self.folder / "times.json"
        arguments = [f"--{budget.unit}={budget.amount}", f"--batch-size={batch_size}"]
        if masks:
            masks.mkdir()
            arguments.append(f"--masks={masks}")
        self._run(peer, *arguments, f"--times={times}")
        return json.loads(times.read_text())

    def _run(self, peer: str, *arguments: str) -> None:
        environment = os.environ | {name: str(place) for name, place in self.places.items()}
        command = [*COMMANDS[peer], *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{peer} failed:\n{done.stderr[-3000:]}")


def write_cases(config: Config, folder: Path) -> dict[str, list[str]]:
    """Write the cases in nnU-Net's layout, and return the split."""
    dataset_stats = measure_dataset(config, find_cases(config.data), ignore_event)
    labelling = dataset_stats.labelling
    values = [target.value for target in labelling.classes]
    if labelling.arrangement != "exclusive" or values != list(range(1, len(values) + 1)):
        sys.exit("The peers are set up for classes that exclude one another, numbered from 1.")
    sides = {
        "train": dataset_stats.cases(dataset_stats.split.train),
        "val": dataset_stats.cases(dataset_stats.split.val),
    }
    reading, is_ct = MaskReading.for_classes(labelling, config.data.align), False
    for case in sides["train"] + sides["val"]:
        scan, _ = read_image(case.images, new_file_reading(config))
        if len(scan.volume.array) > 1:
            sys.exit("The peers are set up for one channel.")
        is_ct |= dataset_stats.case_stats[case.id].channels[0].has_air or scan.modality == "ct"
        labels = read_regions(case.labels, scan, reading).as_classes(labelling)
        mask = value_of_each_code(labels.members, values).astype(np.uint8)[labels.codes]
        write_image(folder / "imagesTr" / f"{case.file_stem}_0000.nii.gz", scan.volume)
        write_image(folder / "labelsTr" / f"{case.file_stem}.nii.gz", Volume(mask, labels.grid))
    description = {
        "channel_names": {"0": "CT" if is_ct else "zscore"},
        "labels": {name: value for value, name in enumerate(("background", *labelling.names))},
        "numTraining": sum(map(len, sides.values())),
        "file_ending": ".nii.gz",
        "overwrite_image_reader_writer": "NibabelIO",
    }
    (folder / "dataset.json").write_text(json.dumps(description))
    return {side: [case.file_stem for case in cases] for side, cases in sides.items()}
