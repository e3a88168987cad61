"""Blended window scores, a few finished slices at a time. Scores exist for one slab only.

A stream of score slices, turned to run along another axis or the other way.
"""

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
from segtrain.units import format_bytes

# For some windows and their fp16 patches, each one's logits as (slice, row, column, class).
Scorer = Callable[[Sequence[Window], list[Tensor]], Tensor]


class Slab:
    """A ring of fp32 score slices (row, column, class), as deep as the unfinished windows.

    Where windows may be left out, their weights do not sum to 1. The logits that are added to a
    slab that `sums_weights` end in a channel of ones, by whose sum it divides the others.
    """

    def __init__(self, scores: Tensor, sums_weights: bool) -> None:
        self._scores, self._sums_weights = scores, sums_weights

    def add(self, window: Window, logits: Tensor) -> None:
        slices, rows, columns = window.slices, window.rows, window.columns
        logits = logits.to(self._scores.device)[slices.in_window, rows.in_window, columns.in_window]
        weights, done = window.weights, 0
        for target in self._parts(slices.in_scan.start, slices.in_scan.stop, len(logits)):
            part = slice(done, done + len(target))
            target[:, rows.in_scan, columns.in_scan].addcmul_(logits[part], weights[part])
            done = part.stop
        self._let_go()

    def take(self, start: int, stop: int, thickness: int) -> Iterator[Tensor]:
        """Finished slices. They leave `thickness` at a time, and their place is cleared."""
        for sums in self._parts(start, stop, thickness):
            finished = sums[..., :-1] / sums[..., -1:] if self._sums_weights else sums.clone()
            sums.zero_()
            self._let_go()
            yield from finished

    def _let_go(self) -> None:
        """Called after each use, for a slab that is not kept in memory."""

    def _parts(self, start: int, stop: int, thickness: int) -> Iterator[Tensor]:
        """Views of these slices, none of which goes round the ring's end."""
        while start < stop:
            part = self._scores[start % len(self._scores) :][: min(thickness, stop - start)]
            start += len(part)
            yield part


@contextmanager
def scratch_file(folder: Path | None, size_bytes: int) -> Iterator[io.BufferedRandom]:
    """A temporary file for scores, which will grow to this size."""
    folder = folder or Path(tempfile.gettempdir())
    no_room = SegtrainError(
        f"this scan's scores need a temporary file of {format_bytes(size_bytes)}, which the disk "
        f"of {folder} does not take. Free some room, or write elsewhere with -o."
    )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(folder).free < size_bytes:
            raise no_room
        with tempfile.TemporaryFile(dir=folder) as file:
            yield file
    except OSError as error:
        raise no_room from error


class DiskSlab(Slab):
    """A slab in a temporary file, of which only the part in use is in memory."""

    def __init__(self, shape: Sequence[int], sums_weights: bool, folder: Path | None) -> None:
        size_bytes = 4 * math.prod(shape)
        with scratch_file(folder, size_bytes) as file:
            file.truncate(size_bytes)
            self._map = mmap.mmap(file.fileno(), size_bytes)
        scores = torch.frombuffer(self._map, dtype=torch.float32).view(*shape)
        super().__init__(scores, sums_weights)

    def _let_go(self) -> None:
        if hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)


class Patches:
    """Cuts patches from a stream of slices, and holds only the slices that are still needed."""

    def __init__(
        self,
        image: Iterator[Tensor],
        depth: int,
        patch: Sequence[int],
        window_depth: int,
        run: int,
    ) -> None:
        self._image = SliceBuffer(image)
        self._depth, self._patch, self._run = depth, patch, run
        self._context = (patch[0] - window_depth) // 2
        self._layer: tuple[Span, Tensor] | None = None

    def cut(self, window: Window) -> Tensor:
        """A view of the window's patches, as (patch, channel, slice, row, column)."""
        if self._layer is None or self._layer[0] is not window.slices:
            self._layer = None  # or it would live on beside the next
            self._layer = window.slices, self._padded_layer(window)
        top, left = window.rows.in_scan.start, window.columns.in_scan.start
        block = self._layer[1][..., top : top + self._patch[1], left : left + self._patch[2]]
        return block.unfold(1, self._patch[0], 1).permute(1, 0, 4, 2, 3)

    def _padded_layer(self, window: Window) -> Tensor:
        """The slices that the window sees, with zeros where its patches reach beyond the scan."""
        first = window.slices.start - self._context
        end = first + self._patch[0] + self._run - 1
        needed = range(max(0, first), min(self._depth, end))
        # The slices from `finished` on are asked for too, so that they are kept for later windows.
        kept = range(min(needed.start, max(0, window.finished - self._context)), needed.stop)
        layer = torch.stack(self._image.get(kept)[-len(needed) :], 1)
        padding = [needed.start - first, end - needed.stop]
        for span, size in zip((window.rows, window.columns), self._patch[1:], strict=True):
            padding = [span.in_window.start, size - span.in_window.stop, *padding]
        return functional.pad(layer, padding) if any(padding) else layer


def stream_scores(
    patches: Patches,
    rounds: Iterator[Iterable[Window]],
    score: Scorer,
    slab: Slab,
    batch_size: int,
    thickness: int,
) -> Iterator[Tensor]:
    """Score slices (row, column, class), each as soon as it has had all its windows."""
    finished = end = 0
    for windows in map(iter, rounds):
        while batch := list(itertools.islice(windows, batch_size)):
            logits = score(batch, [patches.cut(window) for window in batch])
            for number, window in enumerate(batch):
                yield from slab.take(finished, window.finished, thickness)
                finished, end = window.finished, max(end, window.slices.in_scan.stop)
                slab.add(window, logits[number])
            del logits  # or it would live on beside the next batch's
    yield from slab.take(finished, end, thickness)


def resliced(
    slices: Iterator[Tensor],
    shape: Sequence[int],
    turn: Orientation,
    device: Device,
    scratch: Path | None,
) -> Iterator[Tensor]:
    """The slices of fp32 scores of `shape` (slice, row, column, class), once they are turned.

    Unless each slice keeps its place, the first needs the last, so they all wait in a file.
    """
    if turn == Orientation((0, 1, 2), ()):
        return slices
    if turn.order[0] == 0 and 0 not in turn.flipped:
        return (_turned(scores, turn)[0] for scores in slices)
    return map(device.upload, _through_a_file(slices, shape, turn, scratch))


def _through_a_file(
    slices: Iterator[Tensor], shape: Sequence[int], turn: Orientation, scratch: Path | None
) -> Iterator[Tensor]:
    """The file holds the new slices in order. Each old slice is one of them, or a line of each."""
    count, axis = shape[0], turn.order.index(0)
    with scratch_file(scratch, 4 * math.prod(shape)) as file:
        for number, scores in enumerate(slices):
            place = count - 1 - number if axis in turn.flipped else number
            for part, values in enumerate(_turned(scores, turn).cpu().numpy()):
                file.seek((part * count + place) * values.nbytes)
                file.write(values.data)
        file.seek(0)
        depth, rows, columns = (shape[own] for own in turn.order)
        for _ in range(depth):
            scores = torch.empty(*((columns, rows) if axis == 2 else (rows, columns)), shape[3])
            file.readinto(scores.numpy().data)
            yield scores.transpose(0, 1).contiguous() if axis == 2 else scores


def _turned(scores: Tensor, turn: Orientation) -> Tensor:
    """A slice as a turned volume, one voxel thick."""
    turned = scores[None].permute(*turn.order, 3)
    return turned.flip(turn.flipped).contiguous()
