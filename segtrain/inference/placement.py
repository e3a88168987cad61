"""How many windows go through the network at once, and where the slab of scores lives."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from segtrain.device import Device, Precision, free_host_bytes
from segtrain.plan import Plan

# Larger batches than these are no faster.
CPU_BATCH_VOXELS, GPU_BATCH_VOXELS = 2**17, 2**23
# At its peak a forward pass holds about this many feature maps of the top stage.
LIVE_MAPS = 8
# Decoding holds a few slices of scores, on the working grid and on the scan's.
LIVE_SLICES = 4


@dataclass(frozen=True)
class Placement:
    window_batch: int
    slab: Literal["device", "host", "disk"]

    def __str__(self) -> str:
        return f"{self.window_batch} windows at a time, with the scores on the {self.slab}"


def window_bytes(plan: Plan, precision: Precision) -> int:
    """An upper estimate of what one window takes on its way through the network."""
    network = plan.network
    maps = LIVE_MAPS * network.stages[0].features * (4 if precision == "fp32" else 2)
    return math.prod(network.output_shape(plan.patch)) * (maps + 4 * 3 * network.out_channels)


def placements(
    plans: Sequence[Plan], slab_bytes: int, slice_bytes: int, device: Device, precision: Precision
) -> list[Placement]:
    """What is expected to fit, and then what to fall back on if it does not."""
    one_bytes = max(window_bytes(plan, precision) for plan in plans)
    voxels = max(math.prod(plan.network.output_shape(plan.patch)) for plan in plans)
    score_bytes = slab_bytes + LIVE_SLICES * slice_bytes

    places: list[Literal["device", "host", "disk"]] = ["disk"]
    room_bytes = device.room_bytes
    if device.is_cpu:
        if score_bytes + one_bytes <= room_bytes and score_bytes <= free_host_bytes() / 2:
            places, room_bytes = ["host", "disk"], room_bytes - score_bytes
    else:
        places = ["host", "disk"] if score_bytes <= free_host_bytes() / 2 else places
        if score_bytes + one_bytes <= room_bytes / 2:
            places, room_bytes = ["device", *places], room_bytes - score_bytes

    most = (CPU_BATCH_VOXELS if device.is_cpu else GPU_BATCH_VOXELS) // voxels
    sizes = [max(1, min(most, room_bytes // one_bytes, 64))]
    while sizes[-1] > 1:
        sizes.append(sizes[-1] // 2)
    return [Placement(size, places[0]) for size in sizes] + [Placement(1, p) for p in places[1:]]
