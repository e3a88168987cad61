"""Patches a second with nnU-Net's own network, patch and batch, in segtrain and in each peer.

With --scaling instead: segtrain's step time and memory on N phantoms and on ten times as many.
"""

import argparse
import math
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

import segtrain
from benchmarks.processes import in_fresh_process
from benchmarks.training_peers import COMMANDS, Peers
from segtrain.config import apply_overrides
from segtrain.data.phantoms import write_phantoms
from segtrain.device import process_bytes
from segtrain.events import Progress
from segtrain.runs.budget import Budget
from segtrain.runs.folder import Run
from segtrain.units import format_bytes

LEAST_STEPS, MOST_PEER_STEPS = 12, 100


def warm_up(steps: int) -> int:
    """Return how many first steps to leave out, while kernels are chosen and queues fill."""
    return max(2, steps // 5)


class Enough(Exception):
    """Ends a run whose steps have been timed."""


def time_steps(config, seconds: float = math.inf) -> tuple[list[float], int]:
    """Train for at most `seconds`. Return each step's end time, and the median memory."""
    ends, memory_bytes = [], []

    def on_event(event):
        if isinstance(event, Progress) and event.task == "Training":
            ends.append(time.perf_counter())
            if len(ends) % 10 == 1:
                memory_bytes.append(process_bytes())
            if len(ends) > LEAST_STEPS and ends[-1] - ends[0] > seconds:
                raise Enough

    with suppress(Enough):
        segtrain.train(config, on_event=on_event)
    return ends[:-1], int(statistics.median(memory_bytes))  # A run's last step also saves.


def step_seconds(ends: list[float]) -> float:
    first = warm_up(len(ends))
    return (ends[-1] - ends[first - 1]) / (len(ends) - first)


def compare(config, folder: Path, seconds: float, names: Iterable[str]) -> Iterator[str]:
    """Yield lines of results. segtrain is timed at the start of a long run."""
    peers = Peers(config, folder)
    theirs = peers.settings["architecture"]["arch_kwargs"]
    batch, patch = peers.settings["batch_size"], peers.settings["patch_size"][::-1]
    settings = {
        "model.features": theirs["features_per_stage"],
        "train.patch": patch,
        "train.batch_size": batch,
        "train.augment": "strong",
        "train.steps": 250_000,
        "engine.compile": False,
        "data.fold": "all",
    }
    config = apply_overrides(config, [f"{key}={value}" for key, value in settings.items()])
    ends, _ = in_fresh_process(time_steps, config, seconds)
    ours, count = batch / step_seconds(ends), min(len(ends), MOST_PEER_STEPS)
    stages = Run(folder / config.name).read_plan().network.stages
    yield f"features {theirs['features_per_stage']}, patch {patch}, batch {batch}"
    if (strides := [list(stage.stride) for stage in stages]) != theirs["strides"]:
        yield f"the strides differ: segtrain {strides}, nnU-Net {theirs['strides']}"
    yield f"segtrain {ours:.2f} patches/s"
    for peer in names:
        speed = batch / step_seconds(peers.train(peer, Budget(unit="steps", amount=count), batch))
        yield f"{peer} {speed:.2f} patches/s: segtrain has {ours / speed:.2f} times"


def scale(cases: int, steps: int, folder: Path) -> None:
    """Time few, many, many and few cases, since this order cancels a steady drift in speed."""
    few, many = cases, 10 * cases
    for count in (few, many):
        write_phantoms(folder / str(count), count, (64, 64, 48))
    totals = {few: np.zeros(2), many: np.zeros(2)}
    for number, count in enumerate((few, many, many, few)):
        config = {
            "name": f"run{number}",
            "output": folder,
            "data": {"root": folder / str(count), "fold": "all"},
            "train": {"steps": steps, "augment": "light"},
        }
        ends, memory_bytes = in_fresh_process(time_steps, segtrain.load_config(config))
        seconds = step_seconds(ends)
        totals[count] += seconds, memory_bytes
        print(f"{count:5} cases: {seconds * 1000:.1f} ms a step, {format_bytes(memory_bytes)}")
    time_ratio, memory_ratio = totals[many] / totals[few]
    print(
        f"ten times the cases: {time_ratio:.3f} of the step time, {memory_ratio:.3f} of the memory"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    job = parser.add_mutually_exclusive_group(required=True)
    job.add_argument("config", nargs="?", help="a config or a data folder")
    job.add_argument("--scaling", type=int, metavar="N")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--steps", type=int, default=150, help="of each run, with --scaling")
    parser.add_argument("--seconds", type=float, default=60, help="for which segtrain is timed")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.scaling:
            scale(arguments.scaling, arguments.steps, Path(folder))
        else:
            config = segtrain.load_config(
                arguments.config, [*arguments.overrides, f"output={folder}"]
            )
            for line in compare(config, Path(folder), arguments.seconds, COMMANDS):
                print(line, flush=True)


if __name__ == "__main__":
    main()
