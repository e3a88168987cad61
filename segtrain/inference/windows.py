"""Where the sliding windows lie, how they are blended, and which of them a scan needs.

How many windows go through the network at once, and where the slab of scores lives.
"""

import bisect
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from segtrain.data.slabs import slabs_of
from segtrain.device import Device, Precision, free_host_bytes
from segtrain.inference.ensemble import WorkingGrid
from segtrain.inference.resampling import ScanBox, turn_between
from segtrain.plan import Plan

# A first pass with windows of its own keeps each voxel this far from the rim of one of them: a
# share of the window's side, and at least so many voxels.
RIM_SHARE, LEAST_RIM_VOXELS = 1 / 16, 2
# Such windows are wasted wherever there is foreground, so they may be only this share of all.
OWN_WINDOWS_SHARE = 0.3
# Their weight. They decide only where the tiling's windows were left out.
OWN_WINDOWS_WEIGHT = 1e-3

# Larger batches than these are no faster.
CPU_BATCH_VOXELS, GPU_BATCH_VOXELS = 2**17, 2**23
# On a CPU, torch convolves a lone sample of small feature maps without oneDNN, at a third of the
# speed. So windows up to this size go at least in pairs.
CPU_PAIRED_VOXELS = 2**20
# At its peak a forward pass holds about this many feature maps of the top stage.
LIVE_MAPS = 8
MOST_WINDOWS = 64
MOST_ELEMENTS = 2**31 - 1  # of one tensor: some kernels count in 32 bits
# On a GPU, slices are resampled and decoded in slabs. These bounds keep theirs well below that.
MOST_THICKNESS, MOST_THICKNESS_BYTES = 32, 6 * 2**30
# Decoding holds about this many slabs of scores, on the working grid and on the scan's,
LIVE_WORKING_SLABS, LIVE_SOURCE_SLABS = 5, 3
# and resampling this many of the image.
LIVE_IMAGE_SLABS = 5


@dataclass(frozen=True)
class Span:
    """A window along one axis. Round a scan that is smaller than it, `start` is negative."""

    start: int
    in_scan: slice
    in_window: slice
    weights: Tensor  # of its part in the scan; at each voxel, all windows' weights sum to 1


@dataclass(frozen=True)
class Window:
    """Where the logits of one patch go, or in 2.5D those of a run of patches, a slice each."""

    slices: Span
    rows: Span
    columns: Span
    in_plane: Tensor  # the weights as (row, column, 1), where the scores are
    by_slice: Tensor | None  # and as (slice, 1, 1, 1), unless they are all 1
    finished: int  # Neither this window nor a later one adds to the slices before this one.
    is_first_pass: bool = False

    @property
    def weights(self) -> Tensor:
        """As (slice, row, column, 1)."""
        if self.by_slice is None:
            return self.in_plane.expand(len(self.slices.weights), -1, -1, -1)
        return self.by_slice * self.in_plane


@dataclass(frozen=True)
class Tiling:
    overlap: float
    is_adaptive: bool = False  # whether overlapping windows are left out over sure background
    as_nnunet: bool = False  # Instance norm makes scores depend on just where each window lies.


def _starts(size: int, window: int, tiling: Tiling) -> list[int]:
    if size <= window:
        return [0]
    step = window * (1 - tiling.overlap)
    if tiling.as_nnunet:
        return _evenly(size, window, step)
    return [*range(0, size - window, max(1, int(step))), size - window]  # as MONAI's


def _own_starts(size: int, window: int) -> list[int]:
    rim = min(max(LEAST_RIM_VOXELS, int(RIM_SHARE * window)), window // 4)
    return _evenly(size, window, window - 2 * rim) if size > window else [0]


def _interlocking(starts: Sequence[Sequence[int]], window: Sequence[int]) -> NDArray[np.bool_]:
    """Those of the windows that cover the scan end to end, and those centred on their corners.

    So no voxel is at a corner or an edge of every window that sees it. At a side of the scan, the
    windows that are centred on the edges which end there are taken too.
    """
    covering, outermost = [], []
    for own, length in zip(starts, window, strict=True):
        chosen = [0]
        while chosen[-1] < len(own) - 1:
            chosen.append(bisect.bisect(own, own[chosen[-1]] + length) - 1)
        covering.append(np.isin(range(len(own)), chosen))
        outermost.append(np.isin(range(len(own)), [0, len(own) - 1]) | (length == 1))
    # Along how many axes each window is a covering one, and an outermost one.
    covers, outer = (sum(np.meshgrid(*axes, indexing="ij")) for axes in (covering, outermost))
    return np.asarray((covers == 3) | (covers == 0) | ((covers == 1) & (outer == 1)))


def _evenly(size: int, window: int, longest_step: float) -> list[int]:
    gaps = math.ceil((size - window) / max(1, longest_step))
    return [round((size - window) / gaps * number) for number in range(gaps + 1)]


def _spans(size: int, window: int, starts: Sequence[int], as_nnunet: bool) -> list[Span]:
    if size <= window:
        before = (window - size) // 2
        return [Span(-before, slice(0, size), slice(before, before + size), torch.ones(size))]
    peak = window // 2 if as_nnunet else (window - 1) / 2
    gaussian = ((torch.arange(window) - peak) / (window / 8)).square().div(-2).exp()
    if not as_nnunet:
        gaussian.clamp_(min=1e-3)
    places = [slice(start, start + window) for start in starts]
    total = torch.zeros(size)
    for place in places:
        total[place] += gaussian
    return [Span(p.start, p, slice(0, window), gaussian / total[p]) for p in places]


def _run_span(slab: slice) -> Span:
    length = slab.stop - slab.start
    return Span(slab.start, slab, slice(0, length), torch.ones(length))


class _Lattice:
    """Windows in layers along the slices. In 2.5D, a layer is a `run` of slices.

    The Gaussian is separable, so it is normalised axis by axis and its sum needs no volume.
    """

    def __init__(
        self, axes: Sequence[list[Span]], run: int | None, device: Device, weight: float = 1
    ) -> None:
        tables = [torch.stack([span.weights for span in spans]).numpy() for spans in axes]
        tables[1] = weight * tables[1]
        by_layer, rows, columns = device.upload_together(tables)
        in_plane = rows[:, None, :, None] * columns[None, :, None, :]
        self.layers, self.places = axes[0], list(itertools.product(*axes[1:]))
        self._plane_weights = in_plane.flatten(0, 1)[..., None]
        self._layer_weights: Tensor | None = by_layer[..., None, None, None]
        if run:
            self.layers = [_run_span(slab) for slab in slabs_of(len(axes[0]), run)]
            self._layer_weights = None

    def window(self, layer: int, place: int) -> Window:
        slices, in_plane = self.layers[layer], self._plane_weights[place]
        by_slice = None if self._layer_weights is None else self._layer_weights[layer]
        rows, columns = self.places[place]
        return Window(slices, rows, columns, in_plane, by_slice, slices.in_scan.start)


class Windows:
    """The windows of one scan.

    If they are adaptive, a first pass sees every voxel, and the tiling's other windows are scored
    only if they touch what it took for possible foreground. A network can be blind to a small
    target where windows meet, so that pass cannot just lay them end to end. It takes
    `_interlocking` ones of the tiling, or in a large scan windows of its own that overlap a little.
    """

    def __init__(self, shape: Sequence[int], window: Sequence[int], tiling: Tiling) -> None:
        self._shape, self._window, self._as_nnunet = shape, window, tiling.as_nnunet
        self._starts = [_starts(*axis, tiling) for axis in zip(shape, window, strict=True)]
        self._own_starts: list[list[int]] | None = None
        self.count = math.prod(map(len, self._starts))  # with those that may be left out
        self.is_adaptive, self.least_in_a_round = False, self.count
        if not tiling.is_adaptive:
            return
        is_first = _interlocking(self._starts, window)
        if is_first.all():
            return
        own_starts = [_own_starts(*axis) for axis in zip(shape, window, strict=True)]
        if math.prod(map(len, own_starts)) < OWN_WINDOWS_SHARE * self.count:
            self._own_starts, is_first = own_starts, np.ones([*map(len, own_starts)], bool)
            self.count += is_first.size
        self._is_first = is_first.reshape(len(is_first), -1)  # by layer and place
        self.is_adaptive, self.least_in_a_round = True, int(self._is_first[0].sum())

    def depth(self, run: int) -> int:
        """How many slices can be unfinished at once."""
        depth = adaptive_depth(self._window[0]) if self.is_adaptive else self._window[0]
        return min(depth * run, self._shape[0])

    def rounds(
        self,
        run: int,
        device: Device,
        first_pass_foreground: Callable[[], NDArray[np.bool_]],
        on_skipped: Callable[[int], None],
    ) -> Iterator[Iterable[Window]]:
        """The windows to score. Each round must be scored before the next is asked for.

        An adaptive round ends with a layer of the first pass. `first_pass_foreground` then gives
        what those windows found, as (window, slice, row, column). The next round starts with the
        needed windows that lie before the first pass's next layer.
        """
        planar_run = run if self._window[0] == 1 else None
        first = lattice = _Lattice(self._axes(self._starts), planar_run, device)
        if not self.is_adaptive:
            numbers = itertools.product(range(len(lattice.layers)), range(len(lattice.places)))
            yield itertools.starmap(lattice.window, numbers)
            return
        if self._own_starts:
            first = _Lattice(self._axes(self._own_starts), planar_run, device, OWN_WINDOWS_WEIGHT)
        undecided = deque(enumerate(lattice.layers))
        found = np.zeros((self._shape[0], len(lattice.places)), bool)  # by slice and place
        seen_up_to = [*(span.in_scan.start for span in first.layers[1:]), self._shape[0]]
        needed: list[Window] = []
        for number, seen in enumerate(seen_up_to):
            finished = undecided[0][1].in_scan.start
            own = [
                replace(first.window(number, place), finished=finished, is_first_pass=True)
                for place in np.flatnonzero(self._is_first[number]).tolist()
            ]
            yield needed + own

            if own:
                foreground = self._joined(own, first_pass_foreground())
                for place, (rows, columns) in enumerate(lattice.places):
                    there = foreground[:, rows.in_scan, columns.in_scan]
                    found[first.layers[number].in_scan, place] |= there.any(axis=(1, 2))
            needed = []
            while undecided and undecided[0][1].in_scan.stop <= seen:
                layer, span = undecided.popleft()
                needed += self._needed(lattice, layer, found[span.in_scan].T, device, on_skipped)
        yield needed

    def _axes(self, starts: Sequence[Sequence[int]]) -> list[list[Span]]:
        axes = zip(self._shape, self._window, starts, strict=True)
        return [_spans(*axis, self._as_nnunet) for axis in axes]

    def _joined(self, layer: Sequence[Window], masks: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """The voxels (slice, row, column) that any of a layer's windows found."""
        joined = np.zeros((len(layer[0].slices.weights), *self._shape[1:]), bool)
        for window, mask in zip(layer, masks, strict=True):
            own = mask[window.slices.in_window, window.rows.in_window, window.columns.in_window]
            joined[:, window.rows.in_scan, window.columns.in_scan] |= own
        return joined

    def _needed(
        self,
        lattice: _Lattice,
        layer: int,
        found: NDArray[np.bool_],
        device: Device,
        on_skipped: Callable[[int], None],
    ) -> list[Window]:
        """A layer's windows that touch foreground. `found` is (place, slice)."""
        is_planar = self._window[0] == 1
        is_left = np.ones(len(found), bool) if self._own_starts else ~self._is_first[layer]
        places = np.flatnonzero(is_left & found.any(axis=1)).tolist()
        on_skipped((int(is_left.sum()) - len(places)) * (found.shape[1] if is_planar else 1))
        windows = [lattice.window(layer, place) for place in places]
        if not is_planar or found[places].all():
            return windows
        # Each slice of a run decides for itself, so that the result is the same for any run.
        (weights,) = device.upload_together([found[places, :, None, None, None].astype("f4")])
        return [replace(w, by_slice=own) for w, own in zip(windows, weights, strict=True)]


def adaptive_depth(window_depth: int) -> int:
    """A layer of the first pass is scored before those that reach a slice into it."""
    return 2 * window_depth - 1


@dataclass(frozen=True)
class Placement:
    window_batch: int
    slab: Literal["device", "host", "disk"]
    thickness: int = 1  # how many slices are resampled or decoded at once

    def __str__(self) -> str:
        windows = "one window" if self.window_batch == 1 else f"{self.window_batch} windows"
        slices = f" and {self.thickness} slices" if self.thickness > 1 else ""
        return f"{windows}{slices} at a time, with the scores on the {self.slab}"

    def run(self, plan: Plan, depth: int) -> int:
        """How many patches of consecutive slices are cut and blended as one. In 3D, that is 1."""
        if plan.network.output_shape(plan.patch)[0] > 1:
            return 1
        return min(
            _power_of_two_below(self.thickness), self.window_batch, power_of_two_above(depth)
        )


def power_of_two_above(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _power_of_two_below(count: int) -> int:
    return 1 << (max(1, count).bit_length() - 1)


def slab_bytes(plans: Sequence[Plan], shape: Sequence[int]) -> int:
    """The most that unfinished windows' scores and image take, on a working grid of `shape`."""
    total = 0
    for plan in plans:
        network = plan.network
        depth = min(adaptive_depth(network.output_shape(plan.patch)[0]), shape[0])
        total += 4 * (network.out_channels + 1) * depth  # with the sum of the weights
        # The image's slices are held, stacked and padded.
        total += 2 * network.in_channels * (adaptive_depth(plan.patch[0]) + 2 * plan.patch[0])
    return total * math.prod(shape[1:])


def slice_bytes(plans: Sequence[Plan], working_pixels: int, source_pixels: int) -> int:
    """An upper estimate of what each slice of a placement's thickness takes."""
    classes, channels = plans[0].network.out_channels, plans[0].network.in_channels
    # Each further group has finished slices of its own, and in 2.5D the slab is as deep as a run.
    working = LIVE_WORKING_SLABS + len(plans) - 1 + sum(1 for p in plans if p.network.slices)
    scores = classes * (working * working_pixels + LIVE_SOURCE_SLABS * source_pixels)
    image = len(plans) * channels * LIVE_IMAGE_SLABS * max(working_pixels, source_pixels)
    return 4 * (scores + image)


def stream_bytes(grids: Sequence[WorkingGrid], box: ScanBox, width: int) -> tuple[int, int]:
    """`slab_bytes` and `slice_bytes` of all the grids, whose scores have `width` channels."""
    slabs = slices = 0
    for grid in grids:
        frame, own = grid.frame, ScanBox.spanned_by(grid.frame, box.orientation)
        # Scores that run along another axis are made in one plane, and decoded in another.
        across = frame.shape[turn_between(frame.orientation, box.orientation).order[0]]
        working_pixels = math.prod(frame.shape) // min(frame.shape[0], across)
        source_pixels = max(math.prod(frame.box_shape[1:]), math.prod(own.shape[1:]))
        slabs += slab_bytes(grid.plans, frame.shape)
        slices += slice_bytes(grid.plans, working_pixels, source_pixels)
    outputs = grids[0].plans[0].network.out_channels
    return slabs * width // outputs, slices * width // outputs


def window_bytes(plan: Plan, precision: Precision) -> int:
    """An upper estimate of what one window takes on its way through the network."""
    network = plan.network
    maps = LIVE_MAPS * network.width * (4 if precision == "fp32" else 2)
    return math.prod(network.output_shape(plan.patch)) * (maps + 4 * 3 * network.out_channels)


def placements(
    plans: Sequence[Plan], slab_bytes: int, slice_bytes: int, device: Device, precision: Precision
) -> list[Placement]:
    """What is expected to fit, and then what to fall back on if it does not."""
    one_bytes = max(window_bytes(plan, precision) for plan in plans)
    voxels = max(math.prod(plan.network.output_shape(plan.patch)) for plan in plans)
    score_bytes = slab_bytes + slice_bytes

    places: list[Literal["device", "host", "disk"]] = ["disk"]
    available_bytes = device.available_bytes
    if device.is_cpu:
        if score_bytes + one_bytes <= available_bytes and score_bytes <= free_host_bytes() / 2:
            places, available_bytes = ["host", "disk"], available_bytes - score_bytes
    else:
        places = ["host", "disk"] if score_bytes <= free_host_bytes() / 2 else places
        if score_bytes + one_bytes <= available_bytes / 2:
            places, available_bytes = ["device", *places], available_bytes - score_bytes

    thickness = 1
    if places[0] == "device":
        spare_bytes = min((available_bytes - one_bytes) // 2, MOST_THICKNESS_BYTES)
        thickness = max(1, min(spare_bytes // slice_bytes, MOST_THICKNESS))
        available_bytes -= (thickness - 1) * slice_bytes
    most = (CPU_BATCH_VOXELS if device.is_cpu else GPU_BATCH_VOXELS) // voxels
    if voxels <= CPU_PAIRED_VOXELS:
        most = max(most, 2)
    widest = max(max(p.network.out_channels, 2 * p.network.width) for p in plans)
    most = min(most, MOST_ELEMENTS // (voxels * widest))
    size = max(1, min(most, available_bytes // one_bytes, MOST_WINDOWS))
    if not device.is_cpu:
        size = _power_of_two_below(size)  # so that scans of all sizes share a few shapes

    options: list[Placement] = []
    while size > 1 or (thickness > 1 and not options):
        options.append(Placement(size, places[0], thickness))
        size, thickness = max(1, size // 2), max(1, thickness // 2)
    return options + [Placement(1, place) for place in places]
