"""Run `check` on some cases and on ten times as many, and compare the time and the peak memory.

Every check has a fresh process, with its imports done before the clock starts. The status is 1 if
ten times the cases take over 12 times as long, or over 1.15 times the memory.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.processes import in_fresh_process, watch_memory

FACTOR = 10
MAX_TIME_RATIO = 12
MAX_MEMORY_RATIO = 1.15


def measure(data: Path, count: int) -> tuple[float, int]:
    """Seconds and peak resident bytes, for the first `count` phantoms."""
    from segtrain.commands.check import check
    from segtrain.config import load_config
    from segtrain.events import ignore_event

    table = data.with_name(f"first_{count}.csv")
    table.write_text("\n".join(["id", *(f"phantom_{number:03}" for number in range(count))]))
    config = load_config(data, [f"data.table={table}", f"output={data.with_name('runs')}"])
    result, seconds, resident = watch_memory(lambda: check(config, ignore_event))
    if result.errors or result.summary["readable"] != count:
        sys.exit(f"The check did not read {count} cases: {result.findings}")
    return seconds, max(resident)


def main() -> int:
    from segtrain.data.phantoms import write_phantoms

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=30, help="the smaller number")
    parser.add_argument("--shape", type=int, nargs=3, default=(192, 192, 96))
    arguments = parser.parse_args()
    results = []
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder) / "phantoms"
        write_phantoms(data, FACTOR * arguments.cases, tuple(arguments.shape))
        print(f"Phantom CT scans of {'x'.join(map(str, arguments.shape))}, as .nii.gz")
        for count in (arguments.cases, FACTOR * arguments.cases):
            seconds, peak_bytes = in_fresh_process(measure, data, count)
            print(f"{count:5} cases: {seconds:.1f} s, peak {peak_bytes / 2**20:.0f} MiB")
            results.append((seconds, peak_bytes))
    time_ratio, memory_ratio = (many / few for few, many in zip(*results, strict=True))
    print(f"time:   {time_ratio:.1f} x (target: {MAX_TIME_RATIO} or less)")
    print(f"memory: {memory_ratio:.2f} x (target: {MAX_MEMORY_RATIO} or less)")
    return int(time_ratio > MAX_TIME_RATIO or memory_ratio > MAX_MEMORY_RATIO)


if __name__ == "__main__":
    sys.exit(main())
