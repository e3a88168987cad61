"""How many corrupted masks `segtrain audit` ranks first, and whether its reasons are right.

In a copy of the data, a tenth of the cases is corrupted, in each of six ways in turn. The copy is
cross-validated and audited. A second run with the same WORK reuses the trained folds.
"""

import argparse
import csv
import math
from pathlib import Path

import nibabel as nib
import numpy as np

import segtrain
from benchmarks.corruption import KINDS, corrupt
from segtrain.commands.audit import audit
from segtrain.config import Config
from segtrain.data.dataset_stats import measure_dataset
from segtrain.data.discovery.finder import find_cases
from segtrain.evaluation.scoring import CaseReader
from segtrain.events import ignore_event
from segtrain.geometry import AXES, Volume

CORRUPTED_SHARE, FIRST_SHARE = 0.1, 0.15


def write_copy(config: Config, folder: Path, seed: int) -> dict[str, tuple]:
    """Write each case with a file per class. Return each corruption and its expected reason."""
    dataset, random, done = find_cases(config.data), np.random.default_rng(seed), {}
    labelling = measure_dataset(config, dataset, ignore_event).labelling
    reader = CaseReader(labelling, config.data.align)
    chosen = random.permutation(len(dataset.cases))[: round(CORRUPTED_SHARE * len(dataset.cases))]
    kinds = KINDS if len(labelling.classes) > 1 else [k for k in KINDS if k != "swapped"]
    kind_of = {int(place): kinds[turn % len(kinds)] for turn, place in enumerate(chosen)}
    for place, (case, scan, truth) in enumerate(map(reader.load, dataset.cases)):
        numbers = (truth.members.argmax(1) + 1) * truth.members.any(1)
        codes = Volume(numbers.astype(np.uint8)[truth.codes], truth.grid).oriented(AXES).array
        if place in kind_of:
            codes, *done[case.file_stem] = corrupt(codes, kind_of[place], random)
        image = scan.volume.oriented(AXES)
        files = {"image": np.moveaxis(image.array, 0, 3).squeeze()}
        for number, name in enumerate(labelling.names):
            if number not in truth.unknown:
                files[f"masks/{name}"] = (codes == number + 1).astype(np.uint8)
        for name, array in files.items():
            path = folder / case.file_stem / f"{name}.nii.gz"
            path.parent.mkdir(parents=True, exist_ok=True)
            nib.save(nib.Nifti1Image(array, image.grid.affine), path)
    return done


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("work", type=Path)
    parser.add_argument("--time", default="2m", help="of each fold")
    parser.add_argument("--seed", type=int, default=0, help="of the corruption")
    arguments = parser.parse_args()
    work = arguments.work.resolve()
    config = segtrain.load_config(arguments.config, [f"output={work}"])
    corrupted = write_copy(config, work / "data", arguments.seed)
    data = {
        "root": str(work / "data"),
        "images": "{case}/image.nii.gz",
        "labels": "{case}/masks/{class}.nii.gz",
        "missing_labels": config.data.missing_labels,
    }
    copy = {"data": data, "train": {"time": arguments.time}, "output": str(work), "name": "run"}
    result = segtrain.train(copy, cv=True, on_event=ignore_event)
    print(f"mean Dice against the corrupted copy: {result.mean_dice:.3f}")

    page = audit(result.run, on_event=ignore_event).page
    worst = {}  # each case's first row
    with page.with_name("cases.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            worst.setdefault(row["case"], row)
    first, found, explained = math.floor(FIRST_SHARE * len(worst)), 0, 0
    for place, (case, row) in enumerate(worst.items(), start=1):
        what, words = corrupted.get(case, ("not corrupted", None))
        if words or place <= first:
            print(f"{place:4} {case} ({what}): {row['class']}, {row['score']}, {row['reason']}")
        found += bool(words) and place <= first
        explained += bool(words) and row["reason"].startswith(words)
    print(
        f"{found} of {len(corrupted)} corrupted cases are among the first {first} of {len(worst)}"
    )
    print(f"{explained} have the right reason")


if __name__ == "__main__":
    main()
