"""Everything that needs a GPU, as one Markdown table.

Each part runs in its own process, on phantoms. One that fails gets a row that says so, and the rest
go on. Steps are timed for a fixed time, so a slow GPU takes fewer. No part is stopped unless
`--seconds` sets a limit. nnU-Net needs the environment that scripts/peers.sh makes.
`--small` does the same at sizes that a CPU can take, to try this script.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

import segtrain
from benchmarks.check_plans import CONFIGS, data_by_config, write_data
from benchmarks.processes import ROOT
from benchmarks.step import compare
from segtrain.data.phantoms import write_phantoms
from segtrain.events import Progress
from segtrain.runs.folder import Run
from segtrain.step import tuning

ROW = "row: "


def output_of(*arguments: object) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def cuda_tests(folder: Path, small: bool) -> Iterator[str]:
    # The self-test is the next part.
    done = output_of("-m", "pytest", "-q", "-m", "cuda", "-rf", "tests/device")
    *lines, summary = done.stdout.splitlines() or done.stderr.splitlines()
    yield from (line for line in lines if line.startswith("FAILED"))
    yield summary if done.returncode == 0 else f"FAILED: {summary}"


def self_test(folder: Path, small: bool) -> Iterator[str]:
    done = output_of("-m", "segtrain", "selftest", "--json")
    if not done.stdout:
        raise RuntimeError(done.stderr.strip().splitlines()[-1])
    for check in json.loads(done.stdout)["checks"]:
        yield f"{'passed' if check['passed'] else 'FAILED'}: {check['check']} ({check['detail']})"


def config_job(name: str, folder: Path, small: bool) -> Iterator[str]:
    """Train briefly on a long run's paths, except compiling, and validate a whole scan."""
    shapes, *rest = data_by_config(300)[name]
    settings = [f"data.root={folder / 'data'}", f"output={folder}", "data.folds=2"]
    settings += ["train.steps=20", "engine.compile=false", "engine.memory=16GB"]
    if small:
        shapes = [tuple(side // 8 for side in shape) for shape in shapes]
        settings += ["model.features=[8,16]", "train.patch=16"]
    write_data(folder / "data", shapes, *rest)
    tuning.REPAID_AFTER_SECONDS.update(fused=0, captured=0)
    config, events = segtrain.load_config(CONFIGS / f"{name}.yaml", settings), []
    segtrain.train(config, on_event=events.append)
    messages = (event.message for event in events if not isinstance(event, Progress))
    yield from filter(
        re.compile("Steps are|Training on|Out of memory|not used|finite").search, messages
    )
    status = json.loads(Run(folder / name).status.read_text())
    yield f"{status['steps']} steps in {status['seconds']:.1f} s, and the validation ended"


def step_job(cases: int, shape: tuple[int, ...], folder: Path, small: bool) -> Iterator[str]:
    """nnU-Net plans 2 x 128^3 for a few large phantoms, and 9 x 40x56x40 for 260 small ones."""
    if small:
        cases, shape = 6, (16, 16, 16)
    write_phantoms(folder / "data", cases, shape)
    config = segtrain.load_config({"data": folder / "data", "output": folder})
    yield from compare(config, folder, 3 if small else 15, ["nnU-Net"])


def prediction(folder: Path, small: bool) -> Iterator[str]:
    size = ["--small", "--short", 40, "--steps", 20] if small else ["--short", 300, "--steps", 150]
    peer = ["--reader", "NibabelIO"]
    done = output_of("-m", "benchmarks.predict", "--jobs", "unet", *peer, *size)
    yield from (" ".join(line.split()) for line in done.stdout.splitlines()[1:])
    if done.returncode:
        raise RuntimeError(done.stderr.strip().splitlines()[-1])


# Each part's share of --seconds. What a part does not use goes to those after it.
PARTS = {
    "cuda tests": (40, cuda_tests),
    "self-test": (55, self_test),
    "patch128_16gb": (40, lambda *more: config_job("patch128_16gb", *more)),
    "brain_mri_3d": (40, lambda *more: config_job("brain_mri_3d", *more)),
    "abdomen_ct_25d": (40, lambda *more: config_job("abdomen_ct_25d", *more)),
    "step, large": (140, lambda *more: step_job(6, (160, 160, 160), *more)),
    "step, small": (120, lambda *more: step_job(260, (36, 50, 36), *more)),
    "prediction": (110, prediction),
}


def rows_of(name: str, seconds: float, small: bool) -> list[str]:
    """Run a part in its own process, and keep what it found before any failure."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, "-m", "benchmarks.gpu", name, "--inside", folder]
        if small:
            command.append("--small")
        process = psutil.Popen(command, cwd=ROOT, stdout=log, stderr=log)
        failure = None
        try:
            status = process.wait(seconds)
        except psutil.TimeoutExpired:
            status, failure = 1, f"stopped after {seconds:.0f} s. Run this part alone"
            for member in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()
        log.seek(0)
        lines = log.read().strip().splitlines()
    rows = [line.removeprefix(ROW) for line in lines if line.startswith(ROW)]
    if status:
        print("\n".join(lines[-30:]), file=sys.stderr)
        rows.append(f"FAILED: {failure or (lines[-1] if lines else status)}")
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of: {'; '.join(PARTS)}")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--seconds", type=float, default=86400, help="a limit for all the parts")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    left = options.parts or list(PARTS)
    if unknown := set(left) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}. Choose from: {'; '.join(PARTS)}")
    if options.inside:
        for row in PARTS[left[0]][1](options.inside, options.small):
            print(f"\n{ROW}{row}", flush=True)
        return 0
    if not (options.small or torch.cuda.is_available()):
        parser.error("torch finds no GPU. Add --small to try this script on a CPU.")

    deadline, has_failed = time.monotonic() + options.seconds, False
    name = output_of("-c", "import torch; print(torch.cuda.get_device_name())").stdout.strip()
    print(f"{name or 'CPU'}, torch {torch.__version__}{', small sizes' if options.small else ''}\n")
    print("| part | found |\n|---|---|", flush=True)
    while left:
        share = PARTS[left[0]][0] / sum(PARTS[part][0] for part in left)
        part = left.pop(0)
        # A part may overrun its share by half, at the cost of the later ones.
        seconds = min(1.0, 1.5 * share) * max(0.0, deadline - time.monotonic())
        for number, row in enumerate(rows_of(part, seconds, options.small)):
            has_failed |= row.startswith("FAILED")
            print(f"| {'' if number else part} | {row.replace('|', '/')} |", flush=True)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
