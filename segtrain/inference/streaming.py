"""Blending the windows' logits into a stream of score slices, in memory of a fixed size."""

import io
import itertools
import math
import mmap
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from segtrain.data.slabs import SliceBuffer
from segtrain.device import Device
from segtrain.errors import SegtrainError
from segtrain.geometry import Orientation
from segtrain.inference.windows import Span, Window
from segtrain.plan import Plan
from segtrain.units import format_bytes

# Takes windows and their fp16 patches, and returns logits as (window, slice, row, column, output).
Scorer = Callable[[Sequence[Window], list[Tensor]], Tensor]


def stream_scores(
    patches: "Patches",
    rounds: Iterator[Iterable[Window]],
    score: Scorer,
    slab: "Slab",
    batch_size: int,
    thickness: int,
) -> Iterator[Tensor]:
    """Yield each score slice, as (row, column, output), once all its windows have been added."""
    finished = end = 0
    for windows in map(iter, rounds):
        while batch := list(itertools.islice(windows, batch_size)):
            logits = score(batch, [patches.extract(window) for window in batch])
            for index, window in enumerate(batch):
                yield from slab.take(finished, window.finished, thickness)
                finished = window.finished
                end = max(end, window.slices.in_scan.stop)
                slab.add(window, logits[index])
            del logits  # Free them before the next batch is scored.
    yield from slab.take(finished, end, thickness)


class Patches:
    """Extracts patches from a stream of image slices, keeping only the slices still needed."""

    def __init__(
        self, image: Iterator[Tensor], depth: int, plan: Plan, patches_per_window: int
    ) -> None:
        self._image, self._depth = SliceBuffer(image), depth
        self._patch, self._patches_per_window = plan.patch, patches_per_window
        # The number of neighbouring slices that a 2.5D network sees on each side.
        self._context = (plan.patch[0] - plan.network.output_shape(plan.patch)[0]) // 2
        self._layer: tuple[Span, Tensor] | None = None

    def extract(self, window: Window) -> Tensor:
        """Return a view of the window's patches, as (patch, channel, slice, row, column)."""
        if self._layer is None or self._layer[0] is not window.slices:
            self._layer = None  # Free it before the next layer is made.
            self._layer = window.slices, self._padded_layer(window)
        top, left = window.rows.in_scan.start, window.columns.in_scan.start
        block = self._layer[1][..., top : top + self._patch[1], left : left + self._patch[2]]
        return block.unfold(1, self._patch[0], 1).permute(1, 0, 4, 2, 3)

    def _padded_layer(self, window: Window) -> Tensor:
        """Stack the window's input slices, with zeros where its patches reach beyond the scan."""
        first = window.slices.start - self._context
        end = first + self._patch[0] + self._patches_per_window - 1
        needed = range(max(0, first), min(self._depth, end))
        # Also request the unfinished slices before them, so that the buffer keeps those.
        kept = range(min(needed.start, max(0, window.finished - self._context)), needed.stop)
        layer = torch.stack(self._image.get(kept)[-len(needed) :], 1)
        padding = [needed.start - first, end - needed.stop]
        for span, size in zip((window.rows, window.columns), self._patch[1:], strict=True):
            padding = [span.in_window.start, size - span.in_window.stop, *padding]
        return functional.pad(layer, padding) if any(padding) else layer


class Slab:
    """A ring buffer that accumulates fp32 scores, as (slice, row, column, output).

    If windows may be skipped, their weights do not sum to 1. Then `sums_weights` is set, the
    logits end with a channel of ones, and finished slices are divided by that channel's sum.
    """

    def __init__(self, scores: Tensor, sums_weights: bool) -> None:
        self._scores, self._sums_weights = scores, sums_weights

    def add(self, window: Window, logits: Tensor) -> None:
        slices, rows, columns = window.slices, window.rows, window.columns
        logits = logits.to(self._scores.device)[slices.in_window, rows.in_window, columns.in_window]
        weights = window.weights
        done = 0
        for target in self._views(slices.in_scan.start, slices.in_scan.stop, len(logits)):
            part = slice(done, done + len(target))
            target[:, rows.in_scan, columns.in_scan].addcmul_(logits[part], weights[part])
            done = part.stop
        self._release_pages()

    def take(self, start: int, stop: int, thickness: int) -> Iterator[Tensor]:
        """Yield finished slices, copying and clearing `thickness` of them at a time."""
        for sums in self._views(start, stop, thickness):
            finished = sums[..., :-1] / sums[..., -1:] if self._sums_weights else sums.clone()
            sums.zero_()
            self._release_pages()
            yield from finished

    def _release_pages(self) -> None:
        """Let a slab on disk drop its pages from memory. This is called after each access."""

    def _views(self, start: int, stop: int, thickness: int) -> Iterator[Tensor]:
        """Yield views of up to `thickness` slices, split where the buffer wraps around."""
        while start < stop:
            view = self._scores[start % len(self._scores) :][: min(thickness, stop - start)]
            start += len(view)
            yield view


class DiskSlab(Slab):
    """A slab in a memory-mapped temporary file. Only the part in use is in memory."""

    def __init__(self, shape: Sequence[int], sums_weights: bool, folder: Path | None) -> None:
        size_bytes = 4 * math.prod(shape)
        with _scratch_file(folder, size_bytes) as file:
            file.truncate(size_bytes)
            self._map = mmap.mmap(file.fileno(), size_bytes)
        scores = torch.frombuffer(self._map, dtype=torch.float32).view(*shape)
        super().__init__(scores, sums_weights)

    def _release_pages(self) -> None:
        if hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)


def resliced(
    slices: Iterator[Tensor],
    shape: Sequence[int],
    change: Orientation,
    device: Device,
    scratch: Path | None,
) -> Iterator[Tensor]:
    """Reorient a stream of fp32 scores whose full shape is (slice, row, column, output).

    If the slice axis or its direction changes, the first new slice depends on the last old one,
    so all the scores pass through a temporary file.
    """
    if change == Orientation((0, 1, 2), ()):
        return slices
    if change.order[0] == 0 and 0 not in change.flipped:
        return (_reoriented(scores, change)[0] for scores in slices)
    return map(device.upload, _resliced_on_disk(slices, shape, change, scratch))


def _resliced_on_disk(
    slices: Iterator[Tensor], shape: Sequence[int], change: Orientation, scratch: Path | None
) -> Iterator[Tensor]:
    # The file holds the new slices in order. An old slice is either one of them or a line in each.
    count = shape[0]
    old_slice_axis = change.order.index(0)
    with _scratch_file(scratch, 4 * math.prod(shape)) as file:
        for index, scores in enumerate(slices):
            position = count - 1 - index if old_slice_axis in change.flipped else index
            for part, values in enumerate(_reoriented(scores, change).cpu().numpy()):
                file.seek((part * count + position) * values.nbytes)
                file.write(values.data)
        file.seek(0)
        depth, rows, columns = (shape[axis] for axis in change.order)
        is_transposed = old_slice_axis == 2
        plane = (columns, rows) if is_transposed else (rows, columns)
        for _ in range(depth):
            scores = torch.empty(*plane, shape[3])
            file.readinto(scores.numpy().data)
            yield scores.transpose(0, 1).contiguous() if is_transposed else scores


def _reoriented(scores: Tensor, change: Orientation) -> Tensor:
    """Reorient one slice, as a volume that is one voxel thick."""
    return scores[None].permute(*change.order, 3).flip(change.flipped).contiguous()


@contextmanager
def _scratch_file(folder: Path | None, size_bytes: int) -> Iterator[io.BufferedRandom]:
    """Open a temporary file for scores, after checking that the disk has space for them."""
    folder = folder or Path(tempfile.gettempdir())
    cannot_write = SegtrainError(
        f"this scan's scores need a temporary file of {format_bytes(size_bytes)}, which cannot be "
        f"written in {folder}. Free some disk space, or write elsewhere with -o."
    )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(folder).free < size_bytes:
            raise cannot_write
        with tempfile.TemporaryFile(dir=folder) as file:
            yield file
    except OSError as error:
        raise cannot_write from error
