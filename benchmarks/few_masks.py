"""What unlabelled scans gain, when only the first few training cases keep their masks.

Each seed trains up to three runs, which are scored on the config's held-out cases: on the few masks
`alone`, with the other training scans as their `pool`, and on `all` masks. The data must be NIfTI
of one channel. Run again with the same WORK, it trains nothing anew.
"""

import argparse
from pathlib import Path

import numpy as np

import segtrain
from segtrain.config import Config
from segtrain.data.discovery.cases import Case
from segtrain.data.discovery.finder import find_cases
from segtrain.data.splits import split_cases
from segtrain.events import ignore_event

KINDS = ("alone", "pool", "all")


def link(case: Case, folder: Path, with_masks: bool) -> None:
    files = {"image": case.images[0]}
    if with_masks and isinstance(case.labels, Path):
        files["mask"] = case.labels
    elif with_masks:
        files |= {f"masks/{name}": path for name, path in case.labels.items()}
    for name, source in files.items():
        path = folder / case.file_stem / f"{name}.nii.gz"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.symlink_to(source.resolve())


def data_of(config: Config, kind: str, masks: int, folder: Path) -> dict:
    """The `data` section for one kind of run, whose cases are linked into `folder`."""
    data, dataset = config.data, find_cases(config.data)
    cases = {case.id: case for case in dataset.cases}
    split = split_cases(dataset, dict.fromkeys(cases, frozenset()), data.folds, data.fold, 0)
    for name in split.val:
        link(cases[name], folder / "labelled" / "val", with_masks=True)
    for number, name in enumerate(split.train):
        if number < masks or kind == "all":
            link(cases[name], folder / "labelled" / "train", with_masks=True)
        elif kind == "pool":
            link(cases[name], folder / "pool", with_masks=False)
    mask = "mask" if isinstance(dataset.cases[0].labels, Path) else "masks/{class}"
    return {
        "root": str(folder),
        "images": "labelled/{split}/{case}/image.nii.gz",
        "labels": f"labelled/{{split}}/{{case}}/{mask}.nii.gz",
        "unlabelled": kind == "pool" and "pool/{case}/image.nii.gz",
        "missing_labels": data.missing_labels,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("work", type=Path)
    parser.add_argument("--masks", type=int, required=True)
    parser.add_argument("--time", default="10m", help="of each run")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    arguments = parser.parse_args()
    work = arguments.work.resolve()
    config = segtrain.load_config(arguments.config, [f"output={work}"])
    dice = {}
    for kind in arguments.kinds:
        name = kind if kind == "all" else f"{kind}-{arguments.masks}"
        data, scores = data_of(config, kind, arguments.masks, work / "data" / name), []
        for seed in arguments.seeds:
            run = {"data": data, "train": {"time": arguments.time}, "seed": seed}
            run |= {"output": str(work), "name": f"{name}-{arguments.time}-seed{seed}"}
            scores.append(segtrain.train(run, on_event=ignore_event).mean_dice)
            print(f"{kind:5} seed {seed}: Dice {scores[-1]:.4f}", flush=True)
        dice[kind] = np.mean(scores)
    if dice.keys() == set(KINDS):
        closed = (dice["pool"] - dice["alone"]) / (dice["all"] - dice["alone"])
        print(f"the pool closes {closed:.0%} of the gap to all masks")


if __name__ == "__main__":
    main()
