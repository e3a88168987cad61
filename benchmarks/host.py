"""Count the host's work in a step, for three jobs at true size, on the simulated device.

Operations, uploads and waits are the maxima over the busiest steps. The sampler is timed on
one thread, over ordinary steps. No GPU is needed, and none is used.
"""

import argparse
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from segtrain.data.phantoms import phantom
from segtrain.planning.compute_budget import GPU_JOBS
from tests.host_work import busiest_steps, most_in_a_step
from tests.plans import sampler_for, write_cases


def sampling_ms(sampler, steps=500) -> float:
    seconds = []
    for step in range(steps):
        started = time.perf_counter()
        sampler.at(step)
        seconds.append(time.perf_counter() - started)
    return 1000 * statistics.median(seconds)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scans = (phantom(number, (256, 256, 256)) for number in range(2))
        data = write_cases(Path(folder), [(image.array[0], mask.array) for image, mask in scans])
        cases = sampler_for(data, "data.spacing=native")
        print("| job | operations | uploads | uploaded | waits | sampler |\n" + "|---" * 6 + "|")
        for job in GPU_JOBS.values():
            sampler = replace(cases, plan=job.plan)
            most = most_in_a_step(sampler, busiest_steps(sampler, 3))
            print(
                f"| {job} | {most['operations']} | {most['uploads']} | "
                f"{most['uploaded_bytes'] / 1000:.0f} kB | {most['waits']} | "
                f"{sampling_ms(sampler):.2f} ms |",
                flush=True,
            )


if __name__ == "__main__":
    main()
