"""Planning the sliding window: its positions, its blending weights, and its use of memory.

`Windows` lists the windows of one scan. `placements` decides how many of them go through the
network at once, and where their scores are accumulated.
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
from segtrain.plan import Overlap, Plan

# The sparse tiling is the first pass of the adaptive overlap in a large scan (see `Windows`). Its
# windows overlap by twice this margin: a fraction of their side, with a minimum in voxels.
MARGIN_FRACTION, MIN_MARGIN_VOXELS = 1 / 16, 2
# Foreground is predicted again by the full tiling, so the sparse tiling is used only if it has
# less than this fraction of the full tiling's windows.
MAX_SPARSE_FRACTION = 0.3
# The sparse tiling's blending weight is so small that it matters only where no other window lies.
SPARSE_WEIGHT = 1e-3

# Larger batches than these are no faster.
CPU_BATCH_VOXELS, GPU_BATCH_VOXELS = 2**17, 2**23
# On a CPU, torch does not use oneDNN for a single sample with small feature maps, and is three
# times slower. Windows up to this size therefore run in batches of at least two.
CPU_PAIRED_VOXELS = 2**20
MAX_WINDOWS = 64  # in a batch
MAX_TENSOR_ELEMENTS = 2**31 - 1  # Some kernels use 32-bit indices.
# Limits on the slices that a GPU resamples and decodes at once. They keep those tensors well
# below MAX_TENSOR_ELEMENTS.
MAX_THICKNESS, MAX_THICKNESS_BYTES = 32, 6 * 2**30
# At its peak, a forward pass holds about this many full-resolution feature maps.
LIVE_MAPS = 8
# Decoding holds about this many copies of its scores, on the working grid and on the scan's grid.
WORKING_SCORE_COPIES, SCAN_SCORE_COPIES = 5, 3
# Resampling holds about this many copies of its image slices.
IMAGE_COPIES = 5


@dataclass(frozen=True)
class Span:
    """A window's extent along one axis."""

    start: int  # Negative if the scan is smaller than the window, and is padded.
    in_scan: slice
    in_window: slice
    weights: Tensor  # For the part in the scan. A tiling's weights sum to 1 at each voxel.


@dataclass(frozen=True)
class Window:
    """The region to which a patch's logits are added, and their blending weights.

    In 2.5D, a window may combine the patches of several consecutive slices.
    """

    slices: Span
    rows: Span
    columns: Span
    plane_weights: Tensor  # (row, column, 1), on the same device as the scores
    slice_weights: Tensor | None  # (slice, 1, 1, 1), or None if they are all 1
    finished: int  # The slices before this index receive nothing from this or any later window.
    is_first_pass: bool = False

    @property
    def weights(self) -> Tensor:
        """The blending weights, as (slice, row, column, 1)."""
        if self.slice_weights is None:
            return self.plane_weights.expand(len(self.slices.weights), -1, -1, -1)
        return self.slice_weights * self.plane_weights


class Windows:
    """The windows of one model on a working grid of the given shape.

    A numeric overlap uses every window of a regular tiling. The overlap `auto` is adaptive: a
    first pass covers every voxel with few windows, and the other windows of the half-overlap
    tiling are scored only if they touch a voxel that the first pass found may be foreground.

    A network can miss a small target where windows meet, so the first pass cannot simply put its
    windows end to end. It uses a `_staggered_subset` of the full tiling or, in a large scan, a
    separate sparse tiling whose windows overlap slightly.

    Attributes:
        count: The number of windows, including those that may be skipped.
        is_adaptive: Whether any may be skipped.
        first_round_count: The number of windows in the first of the `rounds`.
    """

    def __init__(self, shape: Sequence[int], plan: Plan, overlap: Overlap) -> None:
        self._shape = shape
        self._window = plan.network.output_shape(plan.patch)
        # With instance norm, scores depend on each window's exact position. An imported model
        # reproduces nnU-Net's masks only with all of nnU-Net's windows.
        self._as_nnunet = plan.preprocessing.nnunet is not None
        axes = list(zip(shape, self._window, strict=True))
        fraction = 0.5 if overlap == "auto" else overlap
        self._starts = [_starts(size, side, fraction, self._as_nnunet) for size, side in axes]
        self._sparse_starts: list[list[int]] | None = None
        self.count = self.first_round_count = math.prod(map(len, self._starts))
        self.is_adaptive = False
        if overlap != "auto" or self._as_nnunet:
            return
        in_first_pass = _staggered_subset(self._starts, self._window)
        if in_first_pass.all():
            return
        sparse_starts = [_sparse_starts(size, side) for size, side in axes]
        if math.prod(map(len, sparse_starts)) < MAX_SPARSE_FRACTION * self.count:
            self._sparse_starts = sparse_starts
            in_first_pass = np.ones([len(starts) for starts in sparse_starts], bool)
            self.count += in_first_pass.size
        self._in_first_pass = in_first_pass.reshape(len(in_first_pass), -1)  # (layer, position)
        self.is_adaptive = True
        self.first_round_count = int(self._in_first_pass[0].sum())

    def slab_depth(self, patches_per_window: int) -> int:
        """Return the largest number of slices that can be unfinished at once."""
        depth = _unfinished_depth(self._window[0], self.is_adaptive)
        return min(depth * patches_per_window, self._shape[0])

    def rounds(
        self,
        patches_per_window: int,
        device: Device,
        take_foreground: Callable[[], NDArray[np.bool_]],
        on_skipped: Callable[[int], None],
    ) -> Iterator[Iterable[Window]]:
        """Yield the windows to score, in rounds. Score each round before asking for the next.

        A fixed overlap has one round. An adaptive round ends with one layer of the first pass,
        after which `take_foreground` must return the possible foreground in that layer's windows,
        as (window, slice, row, column). The next round begins with the additional windows that
        end before the following layer of the first pass.
        """
        layer_depth = patches_per_window if self._window[0] == 1 else None
        first_pass = full = _Tiling(self._spans(self._starts), layer_depth, device)
        if not self.is_adaptive:
            indices = itertools.product(range(len(full.layers)), range(len(full.positions)))
            yield itertools.starmap(full.window, indices)
            return
        if self._sparse_starts:
            spans = self._spans(self._sparse_starts)
            first_pass = _Tiling(spans, layer_depth, device, SPARSE_WEIGHT)
        undecided = deque(enumerate(full.layers))
        has_foreground = np.zeros((self._shape[0], len(full.positions)), bool)  # (slice, position)
        next_starts = [*(span.in_scan.start for span in first_pass.layers[1:]), self._shape[0]]
        additional: list[Window] = []
        for layer, next_start in enumerate(next_starts):
            _, oldest = undecided[0]
            finished = oldest.in_scan.start
            windows = [
                replace(first_pass.window(layer, position), finished=finished, is_first_pass=True)
                for position in np.flatnonzero(self._in_first_pass[layer]).tolist()
            ]
            yield additional + windows

            if windows:
                foreground = self._union(windows, take_foreground())
                slices = first_pass.layers[layer].in_scan
                for position, (rows, columns) in enumerate(full.positions):
                    inside = foreground[:, rows.in_scan, columns.in_scan]
                    has_foreground[slices, position] |= inside.any(axis=(1, 2))
            additional = []
            while undecided and undecided[0][1].in_scan.stop <= next_start:
                index, span = undecided.popleft()
                in_layer = has_foreground[span.in_scan].T
                additional += self._additional_windows(full, index, in_layer, device, on_skipped)
        yield additional

    def _spans(self, starts: Sequence[Sequence[int]]) -> list[list[Span]]:
        axes = zip(self._shape, self._window, starts, strict=True)
        return [_gaussian_spans(*axis, self._as_nnunet) for axis in axes]

    def _union(self, layer: Sequence[Window], masks: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Combine the masks of one layer's windows into one mask of (slice, row, column)."""
        union = np.zeros((len(layer[0].slices.weights), *self._shape[1:]), bool)
        for window, mask in zip(layer, masks, strict=True):
            inside = mask[window.slices.in_window, window.rows.in_window, window.columns.in_window]
            union[:, window.rows.in_scan, window.columns.in_scan] |= inside
        return union

    def _additional_windows(
        self,
        tiling: "_Tiling",
        layer: int,
        has_foreground: NDArray[np.bool_],  # (position, slice)
        device: Device,
        on_skipped: Callable[[int], None],
    ) -> list[Window]:
        """Return the windows of a layer that touch foreground and were not in the first pass."""
        is_planar = self._window[0] == 1
        if self._sparse_starts:
            is_unscored = np.ones(len(has_foreground), bool)
        else:
            is_unscored = ~self._in_first_pass[layer]
        positions = np.flatnonzero(is_unscored & has_foreground.any(axis=1)).tolist()
        skipped = int(is_unscored.sum()) - len(positions)
        on_skipped(skipped * (has_foreground.shape[1] if is_planar else 1))
        windows = [tiling.window(layer, position) for position in positions]
        if not is_planar or has_foreground[positions].all():
            return windows
        # Slices without foreground get zero weight, so that the result does not depend on how many
        # slices share a window.
        is_used = has_foreground[positions, :, None, None, None].astype(np.float32)
        (weights,) = device.upload_together([is_used])
        return [
            replace(window, slice_weights=slice_weights)
            for window, slice_weights in zip(windows, weights, strict=True)
        ]


class _Tiling:
    """A regular grid of windows, indexed by layer along the slice axis and by position in plane.

    In 2.5D, a layer is `layer_depth` consecutive slices. The Gaussian weights are separable, so
    they are normalised along each axis, and no volume of summed weights is needed.
    """

    def __init__(
        self, axes: Sequence[list[Span]], layer_depth: int | None, device: Device, weight: float = 1
    ) -> None:
        tables = [torch.stack([span.weights for span in spans]).numpy() for spans in axes]
        tables[1] = weight * tables[1]
        by_layer, by_row, by_column = device.upload_together(tables)
        in_plane = by_row[:, None, :, None] * by_column[None, :, None, :]
        self.layers = axes[0]
        self.positions = list(itertools.product(*axes[1:]))
        self._plane_weights = in_plane.flatten(0, 1)[..., None]
        self._layer_weights: Tensor | None = by_layer[..., None, None, None]
        if layer_depth:
            self.layers = [_uniform_span(slab) for slab in slabs_of(len(axes[0]), layer_depth)]
            self._layer_weights = None

    def window(self, layer: int, position: int) -> Window:
        slices = self.layers[layer]
        rows, columns = self.positions[position]
        plane_weights = self._plane_weights[position]
        slice_weights = None if self._layer_weights is None else self._layer_weights[layer]
        return Window(slices, rows, columns, plane_weights, slice_weights, slices.in_scan.start)


def _starts(size: int, window: int, overlap: float, as_nnunet: bool) -> list[int]:
    """Return where the windows start along one axis, by nnU-Net's rule or else by MONAI's."""
    step = window * (1 - overlap)
    if as_nnunet or size <= window:
        return _evenly_spaced(size, window, step)
    return [*range(0, size - window, max(1, int(step))), size - window]


def _sparse_starts(size: int, window: int) -> list[int]:
    margin = min(max(MIN_MARGIN_VOXELS, int(MARGIN_FRACTION * window)), window // 4)
    return _evenly_spaced(size, window, window - 2 * margin)


def _evenly_spaced(size: int, window: int, max_step: float) -> list[int]:
    if size <= window:
        return [0]
    steps = math.ceil((size - window) / max(1, max_step))
    return [round((size - window) / steps * index) for index in range(steps + 1)]


def _staggered_subset(starts: Sequence[Sequence[int]], window: Sequence[int]) -> NDArray[np.bool_]:
    """Select the windows that cover the scan end to end, and those centred on their corners.

    At each face of the scan, also select those centred on the edges that end there. As a result,
    no voxel lies at a corner or an edge of every selected window that contains it.
    """
    is_covering, is_outermost = [], []
    for axis_starts, side in zip(starts, window, strict=True):
        last = len(axis_starts) - 1
        chosen = [0]
        while chosen[-1] < last:
            chosen.append(bisect.bisect(axis_starts, axis_starts[chosen[-1]] + side) - 1)
        is_covering.append(np.isin(range(last + 1), chosen))
        is_outermost.append(np.isin(range(last + 1), [0, last]) | (side == 1))
    # For each window, count the axes along which it has each property.
    covering = sum(np.meshgrid(*is_covering, indexing="ij"))
    outermost = sum(np.meshgrid(*is_outermost, indexing="ij"))
    return np.asarray((covering == 3) | (covering == 0) | ((covering == 1) & (outermost == 1)))


def _gaussian_spans(size: int, window: int, starts: Sequence[int], as_nnunet: bool) -> list[Span]:
    if size <= window:
        padding = (window - size) // 2
        return [Span(-padding, slice(0, size), slice(padding, padding + size), torch.ones(size))]
    peak = window // 2 if as_nnunet else (window - 1) / 2
    gaussian = ((torch.arange(window) - peak) / (window / 8)).square().div(-2).exp()
    if not as_nnunet:
        gaussian.clamp_(min=1e-3)
    extents = [slice(start, start + window) for start in starts]
    total = torch.zeros(size)
    for extent in extents:
        total[extent] += gaussian
    return [Span(e.start, e, slice(0, window), gaussian / total[e]) for e in extents]


def _uniform_span(extent: slice) -> Span:
    length = extent.stop - extent.start
    return Span(extent.start, extent, slice(0, length), torch.ones(length))


def _unfinished_depth(window_depth: int, is_adaptive: bool) -> int:
    """Return how many slices can be waiting for further windows.

    With adaptive overlap, a first-pass layer is scored before an earlier layer that shares as
    little as one slice with it.
    """
    return 2 * window_depth - 1 if is_adaptive else window_depth


SlabLocation = Literal["device", "host", "disk"]


@dataclass(frozen=True)
class Placement:
    """One way to fit a prediction into memory."""

    window_batch: int  # the number of patches in a forward pass
    slab: SlabLocation  # where the scores are accumulated
    thickness: int = 1  # the number of slices that are resampled or decoded at once

    def __str__(self) -> str:
        windows = "one window" if self.window_batch == 1 else f"{self.window_batch} windows"
        slices = f" and {self.thickness} slices" if self.thickness > 1 else ""
        return f"{windows}{slices} at a time, with the scores on the {self.slab}"

    def patches_per_window(self, plan: Plan, depth: int) -> int:
        """Return how many consecutive slices' patches a 2.5D window combines. In 3D it is 1."""
        if plan.network.output_shape(plan.patch)[0] > 1:
            return 1
        return min(
            _power_of_two_below(self.thickness), self.window_batch, power_of_two_above(depth)
        )


def placements(
    plans: Sequence[Plan], slab_bytes: int, slice_bytes: int, device: Device, precision: Precision
) -> list[Placement]:
    """Return the placement that is expected to fit, and then fallbacks that need less memory."""
    bytes_per_window = max(window_bytes(plan, precision) for plan in plans)
    score_bytes = slab_bytes + slice_bytes
    available_bytes = device.available_bytes
    fits_device = score_bytes + bytes_per_window <= available_bytes

    locations: list[SlabLocation] = ["disk"]
    if score_bytes <= free_host_bytes() / 2 and (fits_device or not device.is_cpu):
        locations.insert(0, "host")
    thickness = 1
    if fits_device and not device.is_cpu:
        # This is faster even with smaller batches: a slab on the host needs a sync per window.
        locations.insert(0, "device")
        # Thicker slabs get up to half of the spare memory, and larger batches get the rest.
        spare_bytes = available_bytes - score_bytes - bytes_per_window
        thickness = min(spare_bytes // 2, MAX_THICKNESS_BYTES) // slice_bytes
        thickness = max(1, min(thickness, MAX_THICKNESS))
    if locations[0] == ("host" if device.is_cpu else "device"):
        available_bytes -= slab_bytes + thickness * slice_bytes

    batch = max(1, min(_max_batch(plans, device), available_bytes // bytes_per_window))
    if not device.is_cpu:
        batch = _power_of_two_below(batch)  # so that scans of all sizes share a few tensor shapes

    options: list[Placement] = []
    while batch > 1 or (thickness > 1 and not options):
        options.append(Placement(batch, locations[0], thickness))
        batch, thickness = max(1, batch // 2), max(1, thickness // 2)
    return options + [Placement(1, location) for location in locations]


def _max_batch(plans: Sequence[Plan], device: Device) -> int:
    """Return the largest batch of windows that is worth using, however much memory there is."""
    voxels = max(math.prod(plan.network.output_shape(plan.patch)) for plan in plans)
    batch = (CPU_BATCH_VOXELS if device.is_cpu else GPU_BATCH_VOXELS) // voxels
    if voxels <= CPU_PAIRED_VOXELS:
        batch = max(batch, 2)
    channels = max(max(plan.network.out_channels, 2 * plan.network.width) for plan in plans)
    return min(batch, MAX_TENSOR_ELEMENTS // (voxels * channels), MAX_WINDOWS)


def window_bytes(plan: Plan, precision: Precision) -> int:
    """Return an upper estimate of the memory that one window needs in a forward pass."""
    network = plan.network
    maps = LIVE_MAPS * network.width * (4 if precision == "fp32" else 2)
    return math.prod(network.output_shape(plan.patch)) * (maps + 4 * 3 * network.out_channels)


def slab_bytes(plan: Plan, shape: Sequence[int], overlap: Overlap) -> int:
    """Return the peak size of the unfinished scores and their image, on a working grid."""
    is_adaptive = Windows(shape, plan, overlap).is_adaptive
    network, patch_depth = plan.network, plan.patch[0]
    depth = min(_unfinished_depth(network.output_shape(plan.patch)[0], is_adaptive), shape[0])
    # Adaptive overlap needs one more channel, for the sum of the weights.
    scores = 4 * (network.out_channels + is_adaptive) * depth
    # The fp16 image slices are buffered, and then copied twice to stack and pad a layer.
    image_depth = _unfinished_depth(patch_depth, is_adaptive) + 2 * patch_depth
    return (scores + 2 * network.in_channels * image_depth) * math.prod(shape[1:])


def slice_bytes(plans: Sequence[Plan], working_pixels: int, scan_pixels: int) -> int:
    """Return an upper estimate of the memory needed for each slice of `Placement.thickness`."""
    outputs, channels = plans[0].network.out_channels, plans[0].network.in_channels
    # Each further group of models holds its finished slices, and a 2.5D slab grows with thickness.
    copies = WORKING_SCORE_COPIES + len(plans) - 1 + sum(1 for p in plans if p.network.slices)
    scores = outputs * (copies * working_pixels + SCAN_SCORE_COPIES * scan_pixels)
    image = len(plans) * channels * IMAGE_COPIES * max(working_pixels, scan_pixels)
    return 4 * (scores + image)


def power_of_two_above(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _power_of_two_below(count: int) -> int:
    return 1 << (count.bit_length() - 1)
