"""Patches a second with nnU-Net's own network, patch and batch, in segtrain and in each peer.

With --scaling instead: segtrain's step time and memory on N phantoms and on ten times as many.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

from training_peers import COMMANDS, Peers

import segtrain
from segtrain.config import apply_overrides, format_bytes
from segtrain.data.phantoms import write_phantoms
from segtrain.device import process_bytes
from segtrain.events import ignore_event
from segtrain.runs import Run
from segtrain.threads import map_ahead

WARM_UP_STEPS = 2


def time_steps(config) -> tuple[list[float], float, int]:
    """Train. Returns when each step ended, the share spent waiting for data, and the memory."""
    waits, ends, memory_bytes = [], [], []

    def timed(*arguments):
        batches = map_ahead(*arguments)
        try:
            while True:
                asked = time.perf_counter()
                ends.append(asked)
                batch = next(batches)
                waits.append(time.perf_counter() - asked)
                memory_bytes.append(process_bytes())
                yield batch
        finally:
            batches.close()

    with mock.patch("segtrain.training.loop.map_ahead", timed):
        segtrain.train(config, on_event=ignore_event)
    waiting = sum(waits[WARM_UP_STEPS:-1]) / (ends[-1] - ends[WARM_UP_STEPS])
    return ends[1:], waiting, int(statistics.median(memory_bytes))


def in_fresh_process(config) -> tuple[list[float], float, int]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(time_steps, config).result()


def step_seconds(ends: list[float]) -> float:
    return (ends[-1] - ends[WARM_UP_STEPS - 1]) / (len(ends) - WARM_UP_STEPS)


def compare(path: str, seconds: float, folder: Path) -> None:
    config = segtrain.load_config(path, [f"output={folder}"])
    peers = Peers(config, folder)
    theirs = peers.settings["architecture"]["arch_kwargs"]
    batch, patch = peers.settings["batch_size"], peers.settings["patch_size"][::-1]
    settings = {
        "model.features": theirs["features_per_stage"],
        "train.patch": patch,
        "train.batch_size": batch,
        "train.augment": "strong",
        "train.time": f"{seconds}s",
        "data.fold": "all",
    }
    config = apply_overrides(config, [f"{key}={value}" for key, value in settings.items()])
    ends, waiting, _ = in_fresh_process(config)
    stages = Run(folder / config.name).read_plan().network.stages
    print(f"features {theirs['features_per_stage']}, patch {patch}, batch {batch}")
    print(f"strides: segtrain {[list(s.stride) for s in stages]}, nnU-Net {theirs['strides']}")
    ours = batch / step_seconds(ends)
    print(f"segtrain {ours:7.2f} patches/s, {waiting:.2%} of the time waiting for data", flush=True)
    for peer in COMMANDS:
        speed = batch / step_seconds(peers.train(peer, seconds, batch))
        print(f"{peer:8} {speed:7.2f} patches/s: segtrain has {ours / speed:.2f} times", flush=True)


def scale(cases: int, steps: int, folder: Path) -> None:
    results = []
    for count in (cases, 10 * cases):
        write_phantoms(folder / str(count), count, (64, 64, 48))
        config = {
            "name": f"of{count}",
            "output": folder,
            "data": {"root": folder / str(count), "fold": "all"},
            "train": {"steps": steps, "augment": "light"},
        }
        ends, _, memory_bytes = in_fresh_process(segtrain.load_config(config))
        results.append((step_seconds(ends), memory_bytes))
        print(
            f"{count:5} cases: {results[-1][0] * 1000:.1f} ms a step, {format_bytes(memory_bytes)}"
        )
    time_ratio, memory_ratio = (many / few for few, many in zip(*results, strict=True))
    print(
        f"ten times the cases: {time_ratio:.3f} of the step time, {memory_ratio:.3f} of the memory"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    job = parser.add_mutually_exclusive_group(required=True)
    job.add_argument("config", nargs="?", help="a config or a data folder")
    job.add_argument("--scaling", type=int, metavar="N")
    parser.add_argument("--seconds", type=float, default=40, help="of training, for each tool")
    parser.add_argument("--steps", type=int, default=200, help="of each run, with --scaling")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.scaling:
            scale(arguments.scaling, arguments.steps, Path(folder))
        else:
            compare(arguments.config, arguments.seconds, Path(folder))


if __name__ == "__main__":
    main()
