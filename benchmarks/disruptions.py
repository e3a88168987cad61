"""Disrupt a run with random signals, closed pipes, a full disk and a damaged cache, on Linux.

Whenever the run stops, the same command is run again. It must end with the weights and history of
an uninterrupted run, and print no traceback. The status is 1 if it does not.
"""

import argparse
import random
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from segtrain.data.phantoms import write_phantoms
from segtrain.model.model_file import read_model
from segtrain.runs import Run
from segtrain.runs.history import read_history

SETTINGS = [
    *("model.features=[4,8]", "train.patch=12", "train.batch_size=2", "train.augment=strong"),
    *("loss.weights=learned", "engine.device=cpu", "engine.save_every=0.5s"),
]
SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGKILL")


def zero_cache(process: subprocess.Popen[str], cache: Path) -> None:
    for path in cache.glob("*.bin"):
        with suppress(FileNotFoundError), path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))


def fill_disk(process: subprocess.Popen[str], cache: Path) -> None:
    """No file may grow past 4 kB, so each write of a checkpoint fails part of the way."""
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (4096, 4096))


DISRUPTIONS = {
    **{name: lambda process, _, n=name: process.send_signal(signal.Signals[n]) for name in SIGNALS},
    "closed pipe": lambda process, _: process.stdout.close(),
    "full disk": fill_disk,
    "cache zeroed": zero_cache,
    "cache deleted": lambda _, cache: shutil.rmtree(cache, ignore_errors=True),
    "cache cut short": lambda _, cache: [path.write_bytes(b"x") for path in cache.glob("*.bin")],
}


def start(folder: Path, name: str, steps: int) -> subprocess.Popen[str]:
    command = [sys.executable, "-m", "segtrain", "train", "data", f"name={name}", *SETTINGS]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([*command, f"train.steps={steps}"], cwd=folder, **pipes)


def outcome(run: Run) -> tuple[object, ...]:
    weights = [weight.tolist() for weight in read_model(run.model).network.state_dict().values()]
    rows = [(row["step"], row["loss"], row["validation_dice"]) for row in read_history(run.history)]
    return weights, rows, run.read_metrics()["mean_dice"]


def disrupt(folder: Path, steps: int, rounds: int, rng: random.Random) -> tuple[Counter[str], str]:
    """Apply each disruption `rounds` times. Return those that hit a live run, and its output."""
    pending, applied, output = [*DISRUPTIONS] * rounds, Counter(), ""
    rng.shuffle(pending)
    while True:
        with start(folder, "disrupted", steps) as process:
            for line in process.stdout:
                output += line
                if line.startswith("Training on"):
                    break
            while pending and process.poll() is None:
                time.sleep(rng.uniform(0.1, 1.0))
                disruption = pending.pop()
                with suppress(ProcessLookupError):
                    DISRUPTIONS[disruption](process, folder / "runs/.cache")
                    applied[disruption] += process.returncode is None
                if disruption in (*SIGNALS, "full disk"):
                    break
            output += "" if process.stdout.closed else process.stdout.read()
        print(f"status {process.returncode}, with {len(pending)} disruptions left", flush=True)
        if process.returncode in (0, 2):
            return applied, output


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup, the runs would ignore it too.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_phantoms(folder / "data", 6, (20, 20, 16))
        start(folder, "unbroken", options.steps).communicate()
        applied, output = disrupt(
            folder, options.steps, options.rounds, random.Random(options.seed)
        )
        unbroken, disrupted = (outcome(Run(folder / "runs" / n)) for n in ("unbroken", "disrupted"))
    print(
        "applied: "
        + ", ".join(f"{count} {disruption}" for disruption, count in sorted(applied.items()))
    )
    checks = {
        "every disruption was applied": applied.total() == len(DISRUPTIONS) * options.rounds,
        "no traceback": "Traceback" not in output,
        "the same weights, history and Dice": disrupted == unbroken,
    }
    for check, passed in checks.items():
        print(f"{check}: {'yes' if passed else 'NO'}")
    if "Traceback" in output:
        print(output[output.index("Traceback") :][:3000])
    return int(not all(checks.values()))


if __name__ == "__main__":
    sys.exit(main())
