"""Class probabilities on the scan's grid, gathered on disk and written a class at a time."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from segtrain.dataset.preprocessing import Frame
from segtrain.errors import SegtrainError
from segtrain.geometry import Array
from segtrain.io import ScanSource, write_channels

LEVELS = 65535


class Probabilities:
    """Slices arrive with all their classes, and NIfTI wants classes with all their slices."""

    def __init__(self, frame: Frame, classes: int, file: IO[bytes]) -> None:
        self._frame, self._classes, self._file = frame, classes, file

    def add(self, first: int, levels: NDArray[np.uint16]) -> None:
        """Keep a slab (class, slice, row, column) that begins at slice `first` of the box."""
        for number, planes in enumerate(levels):
            self._file.seek((number * self._frame.box_shape[0] + first) * planes[0].nbytes)
            self._file.write(planes.tobytes())

    def write(self, path: Path, source: ScanSource) -> None:
        write_channels(path, self._volumes(), self._classes, self._frame.grid, source, 1 / LEVELS)

    def _volumes(self) -> Iterator[Array]:
        volume = np.zeros(self._frame.grid.shape, np.uint16, order="F")
        self._file.seek(0)
        for _ in range(self._classes):
            for plane in self._frame.view(volume):
                raw = self._file.read(2 * math.prod(plane.shape))
                plane[...] = np.frombuffer(raw, np.uint16).reshape(plane.shape)
            yield volume


@contextmanager
def gathering(frame: Frame, classes: int, folder: Path) -> Iterator[Probabilities]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            yield Probabilities(frame, classes, file)
    except OSError as error:
        raise SegtrainError(
            f"cannot gather the probabilities in {folder}: {error.strerror}. They need two bytes "
            "of disk for each voxel and class."
        ) from error
