"""Time and peak memory of `segtrain predict`, against nnU-Net and MONAI and as scans grow.

Each predictor gets the same scan and network, with mirroring off, in a fresh process, from file to
file. nnU-Net needs the environment that scripts/peers.sh makes. The jobs are:

  peers       a one-layer network, so that only the pipelines are timed
  scaling     segtrain alone: a longer scan, more classes, a noisy model
  unet        a U-Net that is first trained, with its Dice and the time that is spent in it.
              On a CPU, its windows have half the side
  imported    an nnU-Net model folder: imported, and with nnUNetv2_predict itself
  validation  `segtrain validate` on ten times as many scans
  ensemble    two models of different spacing, and of different slice axes, against one
  uncertainty `--uncertainty` as the scan grows

`--small` makes the scans small, to try this script.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import nibabel
import numpy as np
import torch

from benchmarks.predict_inputs import UNET_FEATURES, train_network, write_network, write_scan
from benchmarks.processes import NNUNET_ENVIRONMENT, PEERS
from segtrain.model.model_file import read_model, write_model

JOBS = ("peers", "scaling", "unet", "imported", "validation", "ensemble", "uncertainty")
# A child's peak memory includes its parent's, so a small launcher starts each command.
LAUNCHER = """
import resource, subprocess, sys
try:
    status = subprocess.call(sys.argv[2:], timeout=float(sys.argv[1]) or None)
except subprocess.TimeoutExpired:
    print("\\nstopped")
    status = 0
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(peak if sys.platform == "darwin" else 1024 * peak)
sys.exit(status)
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int
    last_line: str

    def __str__(self) -> str:
        return f"{self.seconds:8.1f} s {self.peak_bytes / 1e9:6.2f} GB"


def measure(*command: object, limit_seconds: float = 0) -> Cost:
    """Run a command and measure it. If it reaches the time limit, its last line is `stopped`."""
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", LAUNCHER, *map(str, (limit_seconds, *command))],
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed with {done.returncode}:\n{done.stderr}")
    *_, last_line, peak = ["", *done.stdout.splitlines()]
    return Cost(time.perf_counter() - start, int(peak), last_line)


def _report(peer: str, ours: Cost, theirs: Cost, our_mask: Path, mask: Path) -> None:
    print(f"  {peer:8} {theirs}")
    if theirs.last_line == "stopped":
        speed = theirs.seconds / ours.seconds
        print(f"  segtrain is over {speed:.2f} times as fast: {peer} was stopped unfinished")
        return
    one, other = _voxels(our_mask), _voxels(mask)
    print(
        f"  segtrain is {theirs.seconds / ours.seconds:.2f} times as fast, in "
        f"{ours.peak_bytes / theirs.peak_bytes:.1%} of the memory; "
        f"the masks agree on {np.mean(one == other):.2%} of voxels, with a Dice of "
        f"{_dice(one, other):.4f}"
    )


def _voxels(path: Path) -> np.ndarray:
    return np.asarray(nibabel.load(path).dataobj)


def _dice(one: np.ndarray, other: np.ndarray) -> float:
    """Return the mean Dice over the classes that either mask has."""
    length = int(max(one.max(), other.max())) + 1
    both, *sizes = (
        np.bincount(values.ravel(), minlength=length) for values in (one[one == other], one, other)
    )
    present = np.flatnonzero(sum(sizes)[1:]) + 1
    return float(np.mean(2 * both[present] / sum(sizes)[present]))


@dataclass(frozen=True)
class Bench:
    options: argparse.Namespace
    folder: Path

    def peers(self) -> None:
        slices, classes = self.options.slices, self.options.classes
        self._compare("nnU-Net", "layer", slices, classes)
        # On the whole scan, MONAI's scores would take more memory than most machines have.
        self._compare("MONAI", "layer", self.options.short, classes)

    def unet(self) -> None:
        options = self.options
        slices, classes = options.short, options.trained_classes
        ours = self._compare("nnU-Net", "unet", slices, classes)
        scan = self._scan(slices, classes)
        truth = _voxels(scan.with_name(f"truth-{scan.name}"))
        for name, mask in (("segtrain", f"masks/{scan.name}"), ("nnU-Net", "peer.nii.gz")):
            if (self.folder / mask).exists():
                dice = _dice(_voxels(self.folder / mask), truth)
                print(f"  {name} has a Dice of {dice:.4f} against the truth")
        seconds, *passes = map(float, ours.last_line.split())
        print(f"  {sum(passes) / seconds:.1%} of segtrain's time after start-up is in the network")
        # On a GPU the first two passes test the plain and fused paths, and compile their kernels.
        first, rest = sum(passes[:2]), sum(passes[2:])
        print(f"  of {len(passes)} passes, the first two take {first:.1f} s, the rest {rest:.1f} s")

    def imported(self) -> None:
        options, folder = self.options, self.folder / "imported"
        model = folder / "Dataset001_Bench/nnUNetTrainer__nnUNetPlans__3d_fullres"
        python, scan = Path(options.nnunet_python), folder / "scans/ct_0000.nii.gz"
        sizes = (options.classes, options.patch, options.imported_mm)
        measure(python, PEERS / "write_nnunet_model.py", model, *sizes)
        write_scan(scan, (options.width, options.width, options.slices), options.classes)
        title = self._title("unet", options.slices, options.classes)
        print(f"{title} at {options.imported_mm} mm, imported")
        segtrain = (sys.executable, "-m", "segtrain")
        importing = ("import", model, "-o", folder / "run", "--orientation", "stored")
        print(f"  import   {measure(*segtrain, *importing)}")
        ours = measure(
            *(*segtrain, "predict", scan.parent, "--run", folder / "run", "-o", folder / "ours"),
            *("--device", options.device),
        )
        print(f"  segtrain {ours}")
        # With no workers, it is quicker and smaller for one scan, and its peak is one process's.
        theirs = measure(
            *("env", f"nnUNet_results={folder}", python.with_name("nnUNetv2_predict")),
            *("-i", scan.parent, "-o", folder / "theirs", "-d", 1, "-c", "3d_fullres", "-f", 0),
            *("--disable_tta", "-npp", 0, "-nps", 0, "-device", options.device),
            limit_seconds=options.peer_seconds,
        )
        _report("nnU-Net", ours, theirs, folder / "ours/ct.nii.gz", folder / "theirs/ct.nii.gz")

    def scaling(self) -> None:
        options = self.options
        further_voxels = options.width**2 * (options.long - options.slices)
        for kind, classes in (("layer", options.classes), ("layer", options.many_classes)):
            short, long = (self._alone(kind, n, classes) for n in (options.slices, options.long))
            print(
                f"  each further voxel takes "
                f"{(long.peak_bytes - short.peak_bytes) / further_voxels:.1f} bytes; "
                f"{options.long / options.slices:.1f} times the slices take "
                f"{long.seconds / short.seconds:.1f} times as long"
            )
        self._alone("noisy", options.long, options.classes)

    def uncertainty(self) -> None:
        for slices in (self.options.slices, self.options.long):
            cost, _ = self._segtrain("layer", slices, self.options.classes, "--uncertainty")
            print(f"{self._title('layer', slices, self.options.classes)}, uncertainty {cost}")

    def validation(self) -> None:
        classes, shape = self.options.classes, (self.options.width // 4,) * 3
        model = self._model("layer", classes) / "model.safetensors"
        data = self.folder / "labelled"
        for count in (self.options.scans, 10 * self.options.scans):
            for seed in range(count):
                image, mask = (data / part / f"{seed}.nii.gz" for part in ("imagesTr", "labelsTr"))
                write_scan(image, shape, classes, seed, mask)
            cost = measure(
                *(sys.executable, "-m", "segtrain", "validate", model, "--data", data),
                *("-o", self.folder / f"validation-{count}", "--device", self.options.device),
            )
            print(f"validating {count:3} scans of {'x'.join(map(str, shape))} {cost}")

    def ensemble(self) -> None:
        options, first = self.options, self._model("layer", self.options.classes)
        coarser = self._variant("coarser", spacing_mm=(2.0,) * 3)
        self._together("1.5 mm", "2 mm", self._scan(options.long, options.classes), first, coarser)
        # Only a scan with no coarsest axis is sliced as the model prefers.
        even, shape = self.folder / "even.nii.gz", (options.width, options.width, options.slices)
        write_scan(even, shape, options.classes, spacing_mm=(0.8,) * 3)
        self._together("axial", "coronal", even, first, self._variant("coronal", slice_axis="AP"))

    def _variant(self, name: str, **preprocessing: object) -> Path:
        model = read_model(self._model("layer", self.options.classes) / "model.safetensors")
        plan = model.plan.replace(preprocessing=model.plan.preprocessing.replace(**preprocessing))
        write_model(self.folder / name / "model.safetensors", replace(model, plan=plan))
        return self.folder / name

    def _together(self, name: str, other_name: str, scan: Path, *models: Path) -> None:
        print(f"{'x'.join(map(str, nibabel.load(scan).shape))}, {self.options.classes} classes")
        peaks = []
        for title, chosen in ((name, models[:1]), (f"{name} with {other_name}", models)):
            cost = measure(
                *(sys.executable, "-m", "segtrain", "predict", scan, "-o", self.folder / "masks"),
                *(f"--run={model / 'model.safetensors'}" for model in chosen),
                *("--device", self.options.device),
            )
            peaks.append(cost.peak_bytes)
            print(f"  {title:20}{cost}")
        print(f"  two models take {peaks[1] / peaks[0]:.2f} times one's memory")

    def _alone(self, kind: str, slices: int, classes: int) -> Cost:
        cost, _ = self._segtrain(kind, slices, classes)
        print(f"{self._title(kind, slices, classes):48}{cost}")
        return cost

    def _compare(self, peer: str, kind: str, slices: int, classes: int) -> Cost:
        print(self._title(kind, slices, classes))
        ours, our_mask = self._segtrain(kind, slices, classes)
        print(f"  segtrain {ours}")
        python, script, *more = {
            "nnU-Net": (self.options.nnunet_python, "predict_nnunet.py", self.options.reader),
            "MONAI": (sys.executable, "predict_monai.py"),
        }[peer]
        model, scan = self._model(kind, classes), self._scan(slices, classes)
        mask = self.folder / "peer.nii.gz"
        command = (python, PEERS / script, model, scan, mask, self.options.device, *more)
        theirs = measure(*command, limit_seconds=self.options.peer_seconds)
        _report(peer, ours, theirs, our_mask, mask)
        return ours

    def _segtrain(self, kind: str, slices: int, classes: int, *more: str) -> tuple[Cost, Path]:
        program = [PEERS / "predict_segtrain.py"] if kind == "unet" else ["-m", "segtrain"]
        scan, model = self._scan(slices, classes), self._model(kind, classes) / "model.safetensors"
        cost = measure(
            *(sys.executable, *program, "predict", scan, "--run", model),
            *("-o", self.folder / "masks", "--device", self.options.device, *more),
        )
        return cost, self.folder / "masks" / scan.name

    def _scan(self, slices: int, classes: int) -> Path:
        path = self.folder / f"ct-{slices}-{classes}.nii.gz"
        if not path.exists():
            shape = (self.options.width, self.options.width, slices)
            write_scan(path, shape, classes, mask=path.with_name(f"truth-{path.name}"))
        return path

    def _model(self, kind: str, classes: int) -> Path:
        folder = self.folder / f"{kind}-{classes}"
        if folder.exists():
            return folder
        if kind == "unet":
            shape = (self.options.width, self.options.width, self.options.short)
            train_network(folder, shape, classes, self._training())
        else:
            write_network(folder, kind, classes, self.options.patch)
        return folder

    def _training(self) -> dict[str, dict]:
        """A GPU trains nnU-Net's default sizes. A CPU would take hours for those."""
        device, features, patch = self.options.device, UNET_FEATURES, self.options.patch
        if device == "cpu":
            features, patch = (16, 32, 64, 128), patch // 2
        train = {"steps": self.options.steps, "patch": patch, "batch_size": 2, "augment": "none"}
        engine = {"device": device, "compile": False}
        return {"model": {"features": features}, "train": train, "engine": engine}

    def _title(self, kind: str, slices: int, classes: int) -> str:
        network = {"layer": "one layer", "noisy": "a noisy model", "unet": "U-Net"}[kind]
        return f"{self.options.width}x{self.options.width}x{slices}, {classes} classes, {network}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--width", type=int, default=512, help="of a slice, in voxels")
    parser.add_argument("--slices", type=int, default=300, help="against nnU-Net")
    parser.add_argument("--short", type=int, default=100, help="slices for MONAI and the U-Net")
    parser.add_argument("--long", type=int, default=1000, help="slices for scaling")
    parser.add_argument("--classes", type=int, default=30, help="with the background")
    parser.add_argument("--trained-classes", type=int, default=5, help="for the job unet")
    parser.add_argument("--steps", type=int, default=300, help="to train its network")
    parser.add_argument("--many-classes", type=int, default=118)
    parser.add_argument("--patch", type=int, default=128, help="a multiple of 32, from 64")
    parser.add_argument("--imported-mm", type=float, default=3, help="the imported model's spacing")
    parser.add_argument("--scans", type=int, default=5, help="to validate, and then ten times that")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--nnunet-python", default=NNUNET_ENVIRONMENT / "bin/python")
    parser.add_argument("--reader", default="SimpleITKIO", help="nnU-Net's, or NibabelIO")
    parser.add_argument("--peer-seconds", type=float, default=0, help="stop a peer after this long")
    parser.add_argument("--small", action="store_true", help="as --width 96 --patch 64")
    options = parser.parse_args()
    if options.small:
        options.width, options.patch = 96, 64
    if {"peers", "unet", "imported"} & set(options.jobs) and not Path(
        options.nnunet_python
    ).exists():
        parser.error("nnU-Net is not installed. Run scripts/peers.sh, or give --nnunet-python.")
    sys.stdout.reconfigure(line_buffering=True)
    print(
        f"{options.device}, {torch.get_num_threads()} threads, {options.patch}^3 windows. "
        "Memory is the host's peak resident size."
    )
    with tempfile.TemporaryDirectory() as folder:
        for job in options.jobs:
            getattr(Bench(options, Path(folder)), job)()


if __name__ == "__main__":
    main()
