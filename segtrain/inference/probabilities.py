"""Values from 0 to 1 on the scan's grid, gathered on disk and written a volume at a time."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from segtrain.errors import SegtrainError
from segtrain.geometry import Array, Grid
from segtrain.inference.scan_box import ScanBox

LEVELS = 65535


class StoredSlabs:
    """Slices arrive with all their classes, and NIfTI wants classes with all their slices."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._slabs: list[tuple[ScanBox, int]] = []  # with where each begins in the file

    def add(self, place: ScanBox, levels: NDArray[np.uint16]) -> None:
        """Keep a slab (class, slice, row, column)."""
        self._slabs.append((place, self._file.tell()))
        self._file.write(levels.tobytes())

    def volume(self, number: int, grid: Grid) -> Array:
        """One class, once every slab is there."""
        volume = np.zeros(grid.shape, np.uint16, order="F")
        for place, start in self._slabs:
            size_bytes = 2 * math.prod(place.shape)
            self._file.seek(start + number * size_bytes)
            levels = np.frombuffer(self._file.read(size_bytes), np.uint16)
            place.view(volume)[...] = levels.reshape(place.shape)
        return volume


@contextmanager
def gathering(folder: Path) -> Iterator[IO[bytes]]:
    """A temporary file for `StoredSlabs`, which several may fill in turn."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            yield file
    except OSError as error:
        raise SegtrainError(
            f"cannot gather probabilities or uncertainty in {folder}: {error.strerror}. They need "
            "two bytes of disk for each voxel and class."
        ) from error
