"""The arguments that both training peers take, and the clock that ends their runs."""

import argparse
import json
import math
import time
from collections.abc import Iterator
from pathlib import Path


def parse_arguments(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seconds", type=float, default=math.inf)
    parser.add_argument("--steps", type=float, default=math.inf)
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--spacing", type=float, help="in mm, for nnU-Net's planner")
    parser.add_argument("--times", type=Path, help="where to write the time at each step's end")
    parser.add_argument("--masks", type=Path, help="where to write the held-out predictions")
    return parser.parse_args()


def spend(arguments: argparse.Namespace) -> Iterator[float]:
    """Before each step, the share of the budget that is spent."""
    started, ends = time.perf_counter(), [0.0]
    while (spent := max(ends[-1] / arguments.seconds, (len(ends) - 1) / arguments.steps)) < 1:
        yield spent
        ends.append(time.perf_counter() - started)
    arguments.times.write_text(json.dumps(ends[1:]))
