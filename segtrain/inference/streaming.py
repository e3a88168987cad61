"""Blended window scores, one finished slice at a time. Scores exist for one slab only."""

import itertools
import math
import mmap
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from segtrain.config import format_bytes
from segtrain.errors import SegtrainError
from segtrain.inference.windows import Window, windows_over

Scorer = Callable[[Tensor], Tensor]  # fp16 patches on the host to logits


class Slab:
    """A ring of fp32 score slices (row, column, class), as deep as one window."""

    def __init__(self, scores: Tensor) -> None:
        self._scores = scores

    def add(self, window: Window, logits: Tensor) -> None:
        slices, rows, columns = window
        place = self._scores.device
        logits = logits.to(place).permute(1, 2, 3, 0)[tuple(span.in_window for span in window)]
        by_slice = slices.weights.to(place)[:, None, None, None]
        in_plane = torch.outer(rows.weights, columns.weights).to(place)[..., None]
        first = slices.in_scan.start % len(self._scores)
        until_end = min(len(logits), len(self._scores) - first)
        for start, part in ((first, slice(0, until_end)), (0, slice(until_end, len(logits)))):
            target = self._scores[start : start + part.stop - part.start]
            target[:, rows.in_scan, columns.in_scan].addcmul_(
                logits[part], by_slice[part] * in_plane
            )

    def take(self, index: int) -> Tensor:
        """A finished slice. Its place in the ring is cleared for a later one."""
        scores = self._scores[index % len(self._scores)]
        finished = scores.clone()
        scores.zero_()
        return finished


class DiskSlab(Slab):
    """A slab in a temporary file, of which only the part in use is in memory."""

    def __init__(self, shape: Sequence[int], folder: Path | None) -> None:
        size_bytes = 4 * math.prod(shape)
        folder = folder or Path(tempfile.gettempdir())
        folder.mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(folder).free < size_bytes:
            raise SegtrainError(
                f"this scan's scores need {format_bytes(size_bytes)}, which neither the memory "
                f"nor the disk of {folder} has free. Free some room, or write elsewhere with -o."
            )
        with tempfile.TemporaryFile(dir=folder) as file:
            file.truncate(size_bytes)
            self._map = mmap.mmap(file.fileno(), size_bytes)
        super().__init__(torch.frombuffer(self._map, dtype=torch.float32).view(*shape))

    def add(self, window: Window, logits: Tensor) -> None:
        super().add(window, logits)
        self._let_go()

    def take(self, index: int) -> Tensor:
        finished = super().take(index)
        self._let_go()
        return finished

    def _let_go(self) -> None:
        if hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)


def stream_scores(
    image: Iterator[Tensor],
    shape: Sequence[int],
    patch: Sequence[int],
    window_shape: Sequence[int],
    score: Scorer,
    slab: Slab,
    overlap: float,
    batch_size: int,
) -> Iterator[Tensor]:
    """Turn image slices (channel, row, column) into score slices (row, column, class).

    A window is what the network gives for a patch: all of it in 3D, its middle slice in 2.5D.
    """
    patches = _Patches(image, shape[0], patch, context=(patch[0] - window_shape[0]) // 2)
    windows = windows_over(shape, window_shape, overlap)
    finished = 0
    while batch := list(itertools.islice(windows, batch_size)):
        logits = score(torch.stack([patches.cut(window) for window in batch]))
        for number, window in enumerate(batch):
            yield from map(slab.take, range(finished, window[0].in_scan.start))
            finished = window[0].in_scan.start
            slab.add(window, logits[number])
        del logits  # or it would live on beside the next batch's
    yield from map(slab.take, range(finished, shape[0]))


class _Patches:
    """Cuts patches from a stream of slices, and holds only the slices that are still needed."""

    def __init__(
        self, image: Iterator[Tensor], depth: int, patch: Sequence[int], context: int
    ) -> None:
        self._image = enumerate(image)
        self._depth, self._patch, self._context = depth, patch, context
        self._held: dict[int, Tensor] = {}

    def cut(self, window: Window) -> Tensor:
        slices, rows, columns = window
        first = slices.start - self._context
        needed = range(max(0, first), min(self._depth, first + self._patch[0]))
        self._held = {index: planes for index, planes in self._held.items() if index >= first}
        while needed[-1] not in self._held:
            self._held.update([next(self._image)])
        inside = torch.stack([self._held[n][:, rows.in_scan, columns.in_scan] for n in needed], 1)
        patch = inside.new_zeros((len(inside), *self._patch))
        depth = slice(needed.start - first, needed.stop - first)
        patch[:, depth, rows.in_window, columns.in_window] = inside
        return patch
