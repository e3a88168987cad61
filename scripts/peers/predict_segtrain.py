"""Run a segtrain command, and print its seconds after start-up, and then each network pass's."""

import sys
import time

import torch

import segtrain.workflows.predict  # noqa: F401  (start-up ends when this is imported)
from segtrain.cli.main import run
from segtrain.model.unet import UNet

Moment = float | torch.cuda.Event


def now(is_cuda: bool) -> Moment:
    """A GPU keeps its own time, since waiting for it would stop the host from working ahead."""
    if not is_cuda:
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def seconds_between(start: Moment, end: Moment) -> float:
    if isinstance(start, float):
        return end - start
    end.synchronize()
    return start.elapsed_time(end) / 1000


def main() -> None:
    forward, passes = UNet.forward, []

    def timed(network: UNet, images: torch.Tensor) -> torch.Tensor:
        start = now(images.is_cuda)
        logits = forward(network, images)
        passes.append((start, now(images.is_cuda)))
        return logits

    UNet.forward = timed
    start = time.perf_counter()
    status = run(sys.argv[1:])
    print(time.perf_counter() - start, *(seconds_between(*moments) for moments in passes))
    sys.exit(status)


if __name__ == "__main__":
    main()
