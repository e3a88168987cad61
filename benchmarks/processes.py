"""Helpers that run and measure work in another process."""

import multiprocessing
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

import psutil

T = TypeVar("T")

ROOT = Path(__file__).resolve().parents[1]
PEERS = ROOT / "benchmarks/peers"
NNUNET_ENVIRONMENT = ROOT / ".venv-nnunet"  # scripts/peers.sh makes it.


def in_fresh_process(function: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def run_segtrain(*arguments: object) -> tuple[float, str]:
    """Run a segtrain command, and return its seconds and its output. Exit if it fails."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "segtrain", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - started, done.stdout


def watch_memory(work: Callable[[], T]) -> tuple[T, float, list[int]]:
    """Return the work's result, its seconds, and samples of resident bytes from start to end."""
    process = psutil.Process()
    done = threading.Event()
    resident = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.01):
            resident.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - started
    done.set()
    return result, seconds, [*resident, process.memory_info().rss]
