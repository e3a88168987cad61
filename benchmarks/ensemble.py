"""A cross-validation's ensemble against its members, on cases that none of them saw.

The data is a Decathlon folder, of which every fifth case is kept out as the test set.
"""

import argparse
import csv
import json
import statistics
import tempfile
from pathlib import Path

import segtrain
from segtrain.data.discovery.finder import find_cases
from segtrain.events import ignore_event
from segtrain.runs.folder import Run


def write_table(data: Path, table: Path) -> None:
    cases = find_cases(segtrain.load_config(data).data).cases
    with table.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["case", "image", "label", "split"])
        for number, case in enumerate(cases):
            split = "train" if number % 5 else "test"
            writer.writerow([case.id, case.images[0], case.labels, split])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--time", default="1m", help="of each fold")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_table(arguments.data.resolve(), folder / "cases.csv")
        config = segtrain.load_config(
            {
                "output": folder,
                "data": {"root": folder, "table": folder / "cases.csv"},
                "train": {"time": arguments.time},
            }
        )
        pooled = segtrain.train(config, cv=True, on_event=ignore_event)
        print(f"pooled over the folds' held-out cases: Dice {pooled.mean_dice:.4f}")
        members = [
            segtrain.validate(fold.folder, config, on_event=ignore_event).mean_dice
            for fold in Run(pooled.run).folds()
        ]
        together = segtrain.validate(pooled.run, config, on_event=ignore_event)
    print(f"on {len(together.metrics['cases'])} test cases:")
    print(f"  members   {json.dumps([round(dice, 4) for dice in members])}")
    print(f"  mean      {statistics.fmean(members):.4f}")
    print(f"  ensemble  {together.mean_dice:.4f}")


if __name__ == "__main__":
    main()
