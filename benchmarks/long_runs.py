"""Two costs of a long run: growth of memory, and the time of the recovery and the bookkeeping.

    python -m benchmarks.long_runs memory [--steps 5000]
    python -m benchmarks.long_runs overhead DATA [--steps 300] [key=value ...]

Both go through `segtrain.train`, and exit with status 1 if they miss their target.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import torch

from segtrain import load_config, train
from segtrain.data.cache import fill_cache
from segtrain.data.dataset_stats import cache_folder, measure_dataset
from segtrain.data.discovery.finder import find_cases
from segtrain.data.phantoms import write_phantoms
from segtrain.device import find_device
from segtrain.events import Progress, WarningEvent, ignore_event
from segtrain.model.building import seeded_network
from segtrain.planning.memory import fit_to_memory
from segtrain.runs.folder import Run
from segtrain.runs.history import read_history
from segtrain.step.batches import Batches
from segtrain.step.distributed import Ranks
from segtrain.step.engine import Engine
from segtrain.step.sampling import Sampler
from segtrain.training.checkpoint import read_checkpoint

MOST_GROWTH, MOST_OVERHEAD = 0.02, 0.03


def print_warnings(event):
    if isinstance(event, WarningEvent):
        print(f"warning: {event.message}", file=sys.stderr)


def memory(folder, steps, overrides):
    """Compare the memory at the last step with that after a tenth of the steps."""
    write_phantoms(folder / "data", 6, (24, 24, 16))
    settings = {
        "output": folder,
        "data": folder / "data",
        "model": {"features": [4, 8]},
        "loss": {"weights": "learned"},
        "train": {"steps": steps, "patch": 16, "batch_size": 2, "augment": "strong"},
        "engine": {"save_every": "10s"},
    }
    result = train(load_config(settings, overrides), on_event=print_warnings)
    run = Run(result.run)
    rows = read_history(run.history)
    early, last = next(row for row in rows if row["step"] >= steps / 10), rows[-1]
    learned = read_checkpoint(run.checkpoint).engine["loss"]["log_variances"].tolist()
    print(f"{steps} steps in {last['seconds']:.0f} s, mean Dice {result.mean_dice:.3f}")
    print("log variances, before their bound: " + ", ".join(f"{value:.2f}" for value in learned))
    growths = []
    for column in ("memory_bytes", "host_memory_bytes"):
        growths.append(last[column] / early[column] - 1)
        print(
            f"{column}: {early[column] / 2**20:.1f} MiB at step {early['step']:.0f}, "
            f"{last[column] / 2**20:.1f} MiB at the end ({growths[-1]:+.2%})"
        )
    return max(growths) <= MOST_GROWTH


def bare_steps(config):
    """Yield engine steps on a copy of the run's network and batches, with no bookkeeping."""
    plan = Run(config.output / config.name).read_plan()
    device = find_device(config.engine.device, config.engine.memory, ignore_event)
    dataset_stats = measure_dataset(config, find_cases(config.data), ignore_event)
    cases, align = dataset_stats.cases(dataset_stats.split.train), config.data.align
    cached = fill_cache(
        cache_folder(config), cases, dataset_stats.case_stats, plan, align, ignore_event
    )
    sampler = Sampler([cached[case] for case in dataset_stats.split.train], plan)
    execution = fit_to_memory(plan, config.engine, device, ranks=1).execution
    engine = Engine(plan, seeded_network(plan.network, plan.seed), device, execution, Ranks())
    with closing(Batches(sampler, device)) as batches:
        for step in itertools.count():
            yield engine.step(batches.at(step, execution.micro_batch), plan.recipe.lr)


def overhead(folder, data, steps, overrides):
    """A bare step follows each real one, on the same batch, so that both meet the same noise."""
    settings = {"output": folder, "data": data.resolve(), "train": {"steps": steps}}
    config = load_config(settings, overrides)
    twin, spans = bare_steps(config), []

    def on_event(event):
        print_warnings(event)
        if isinstance(event, Progress) and event.task == "Training":
            started = time.perf_counter()
            next(twin)
            spans.append((started, time.perf_counter()))

    train(config, on_event=on_event)
    twin.close()
    real = [start - end for (_, end), (start, _) in itertools.pairwise(spans)]
    bare = [end - start for start, end in spans[1:]]
    ratios = [ours / theirs for ours, theirs in zip(real, bare, strict=True)]
    low, median, high = statistics.quantiles(ratios, n=4)
    print(f"median step: {statistics.median(real) * 1e3:.1f} ms in segtrain, ", end="")
    print(f"{statistics.median(bare) * 1e3:.1f} ms bare, on {torch.get_num_threads()} threads")
    print(f"median of {len(ratios)} paired ratios: {median:.4f} (quartiles {low:.3f}, {high:.3f})")
    print(f"ratio of the totals, with periodic validation: {sum(real) / sum(bare):.4f}")
    return median - 1 < MOST_OVERHEAD


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("memory").add_argument("--steps", type=int, default=5000)
    timing = commands.add_parser("overhead")
    timing.add_argument("data", type=Path)
    timing.add_argument("--steps", type=int, default=300)
    options, overrides = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.command == "memory":
            passed = memory(Path(folder), options.steps, overrides)
        else:
            passed = overhead(Path(folder), options.data, options.steps, overrides)
    print("target met" if passed else "TARGET MISSED")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
