"""Run a segtrain command, and print its seconds after start-up, and then each network pass's."""

import sys
import time

import torch

import segtrain.commands.predict  # noqa: F401  (start-up ends when this is imported)
from segtrain.commands.main import run
from segtrain.model.network import SegmentationNetwork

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
    moments = []

    def note_time(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...], *_: object) -> None:
        if isinstance(module, SegmentationNetwork):
            moments.append(now(inputs[0].is_cuda))

    torch.nn.modules.module.register_module_forward_pre_hook(note_time)
    torch.nn.modules.module.register_module_forward_hook(note_time)
    start = time.perf_counter()
    status = run(sys.argv[1:])
    print(time.perf_counter() - start, *map(seconds_between, moments[::2], moments[1::2]))
    sys.exit(status)


if __name__ == "__main__":
    main()
