"""Check `segtrain import` against nnU-Net itself, on five small models that nnU-Net trains.

Each is imported and compared with nnU-Net: its logits on one patch, and its masks of held-out
scans, with mirroring and without. The status is 1 if a logit differs by more than 1e-4, if a class
in a scan has a Dice below 0.98, or if a model has learned too little for that to mean much.

nnU-Net's part takes minutes on one core, and is kept in WORK for the next time. It needs
the environment that scripts/peers.sh makes.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

import nibabel
import numpy as np
import torch

import segtrain
from benchmarks.nnunet_jobs import JOBS, Job
from benchmarks.processes import NNUNET_ENVIRONMENT, PEERS, ROOT
from segtrain.commands.import_model import import_model
from segtrain.data.images import read_for_models
from segtrain.data.preprocessing import Frame, working_slices
from segtrain.events import ignore_event
from segtrain.inference.predictor import load_models

MAX_LOGIT_ERROR, MIN_DICE, MIN_TRUE_DICE = 1e-4, 0.98, 0.3


@dataclass(frozen=True)
class Reference:
    """A job's nnU-Net model and its predictions. Files that already exist are reused."""

    job: Job
    folder: Path
    environment: Path

    @property
    def cases(self) -> Path:
        return self.folder / "raw/Dataset001_Check"

    @property
    def model(self) -> Path:
        (folder,) = self.folder.glob("results/*/*")
        return folder

    @property
    def patch(self) -> Path:
        return self.folder / "patch.npz"

    @property
    def first_scan(self) -> list[Path]:
        return sorted((self.cases / "imagesTs").iterdir())[: len(self.job.channels)]

    def masks(self, tta: bool) -> Path:
        return self.folder / ("masks-mirrored" if tta else "masks")

    def make(self, data: Path) -> None:
        folds = [str(fold) for fold in self.job.training.folds]
        if not (self.cases / "dataset.json").exists():
            self.job.write(data, self.cases)
        if not any(self.folder.glob(f"results/*/*/fold_{folds[-1]}/checkpoint_final.pth")):
            settings = json.dumps(asdict(self.job.training))
            self._run("python", PEERS / "train_nnunet_briefly.py", settings)
        if not self.patch.exists():
            script = PEERS / "logits_nnunet.py"
            self._run("python", script, self.model, self.patch, ",".join(folds), *self.first_scan)
        _, plans, configuration = self.model.name.split("__")
        for tta in (False, True):
            if len(list(self.masks(tta).glob("*.nii.gz"))) < self.job.test_cases:
                self._run(
                    *("nnUNetv2_predict", "-i", self.cases / "imagesTs", "-o", self.masks(tta)),
                    *("-d", 1, "-p", plans, "-c", configuration, "-f", *folds),
                    *("-device", "cpu", "-npp", 0, "-nps", 0, *([] if tta else ["--disable_tta"])),
                )

    def _run(self, program: str, *arguments: object) -> None:
        places = {f"nnUNet_{n}": str(self.folder / n) for n in ("raw", "preprocessed", "results")}
        variables = os.environ | places | {"nnUNet_def_n_proc": "1"}  # threads
        command = [self.environment / "bin" / program, *map(str, arguments)]
        log = self.folder / "nnunet.log"
        with log.open("a") as file:
            if subprocess.call(command, env=variables, stdout=file, stderr=subprocess.STDOUT):
                sys.exit(f"nnU-Net failed: see {log}")


def input_and_logit_errors(reference: Reference, run: Path) -> tuple[float, float]:
    """The greatest differences in the preprocessed scan, which is fp16 here, and in any logit."""
    theirs, models = np.load(reference.patch), load_models(run, ignore_event)
    spec = models[0].plan.preprocessing
    image = read_for_models(reference.first_scan, [spec])[0].volume
    ours = torch.stack(list(working_slices(image, Frame.of(image, spec), spec.channels)), 1)
    with torch.no_grad():
        logits = [model.network(torch.from_numpy(theirs["patch"])[None])[0] for model in models]
    pairs = ((ours, theirs["image"]), (torch.stack(logits), theirs["logits"]))
    input_error, logit_error = (float(np.abs(one.numpy() - other).max()) for one, other in pairs)
    return input_error, logit_error


def dice_scores(job: Job, ones: Path, others: Path) -> list[float]:
    """Return the Dice of each class in each scan, leaving out classes that both masks lack."""
    scores = []
    for path in sorted(others.glob("*.nii.gz")):
        masks = [np.asarray(nibabel.load(file).dataobj) for file in (ones / path.name, path)]
        for values in (values for name, values in job.labels.items() if name != "ignore"):
            one, other = (np.isin(mask, values) for mask in masks)
            if total := one.sum() + other.sum():
                scores.append(2 * (one & other).sum() / total)
    return scores


def check(name: str, reference: Reference) -> bool:
    job, agreements = reference.job, []
    with tempfile.TemporaryDirectory() as folder:
        reorients = "WithReorient" in (reference.model / "plans.json").read_text()
        orientation = None if reorients else "stored"
        run = import_model(reference.model, Path(folder, "run"), orientation, ignore_event)
        input_error, logit_error = input_and_logit_errors(reference, run)
        for tta in (False, True):
            masks, scans = Path(folder, str(tta)), reference.cases / "imagesTs"
            segtrain.predict(scans, run, masks, tta=tta, device="cpu", on_event=ignore_event)
            agreements.append(min(dice_scores(job, masks, reference.masks(tta))))
    true_dice = np.mean(dice_scores(job, reference.cases / "labelsTs", reference.masks(True)))
    print(
        f"{name}: inputs within {input_error:.1e}, logits within {logit_error:.1e}; the least Dice "
        f"against nnU-Net is {agreements[0]:.4f}, and {agreements[1]:.4f} with mirroring; "
        f"its own against the labels is {true_dice:.2f}",
        flush=True,
    )
    is_same = logit_error <= MAX_LOGIT_ERROR and min(agreements) >= MIN_DICE
    return is_same and true_dice >= MIN_TRUE_DICE


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("work", type=Path, metavar="WORK")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared/data")
    parser.add_argument("--nnunet", type=Path, default=NNUNET_ENVIRONMENT)
    options = parser.parse_args()
    if not (options.nnunet / "bin/nnUNetv2_predict").exists():
        parser.error("nnU-Net is not installed. Run scripts/peers.sh, or give --nnunet.")
    passed = True
    for name in options.jobs:
        reference = Reference(JOBS[name], options.work.resolve() / name, options.nnunet)
        reference.make(options.data)
        passed &= check(name, reference)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
