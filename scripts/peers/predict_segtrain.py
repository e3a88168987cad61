"""Run a segtrain command, and print what share of the time after start-up its network took."""

import sys
import time

import torch

import segtrain.workflows.predict  # noqa: F401  (start-up ends when this is imported)
from segtrain.cli.main import run
from segtrain.model.unet import UNet


def now() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


def main() -> None:
    forward, passes = UNet.forward, []

    def timed(network: UNet, images: torch.Tensor) -> torch.Tensor:
        start = now()
        logits = forward(network, images)
        passes.append(now() - start)
        return logits

    UNet.forward = timed
    start = time.perf_counter()
    status = run(sys.argv[1:])
    print(sum(passes) / (now() - start))
    sys.exit(status)


if __name__ == "__main__":
    main()
