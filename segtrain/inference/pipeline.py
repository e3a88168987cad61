"""Predicting many scans from file to file, reading and writing while the network runs."""

import math
import tempfile
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from segtrain.data.discovery.prediction_inputs import PredictionInput
from segtrain.data.images import read_for_models
from segtrain.errors import SegtrainError
from segtrain.events import Progress, WarningEvent
from segtrain.geometry import Array, Grid, Volume
from segtrain.inference.decoding import NO_CALLBACKS, Callbacks
from segtrain.inference.ensemble import WorkingGrid
from segtrain.inference.folder_files import UNCERTAINTY, map_description
from segtrain.inference.outputs import PREVIEW, PROBABILITIES, VOLUMES, Outputs
from segtrain.inference.postprocessing import keep_largest
from segtrain.inference.probabilities import LEVELS, UncertaintyTotals
from segtrain.inference.resampling import ScanBox
from segtrain.inference.segmenter import Segmenter
from segtrain.inference.training_range import range_warnings
from segtrain.io import (
    SUFFIXES,
    Scan,
    ScanSource,
    check_writable,
    save_labels,
    shear_warnings,
    write_channels,
)
from segtrain.io.descriptions import Algorithm
from segtrain.labels import LabelMap, stacked_frames
from segtrain.outputs import write_table_to_tag
from segtrain.report.previews import write_preview
from segtrain.report.views import slice_views
from segtrain.threads import submit_ahead

OnFailure = Callable[[str, SegtrainError], None]  # Receives the scan's name and its error.


@dataclass(frozen=True)
class Prediction:
    """The result for one scan, as returned by `predict`.

    Attributes:
        name: The name of the scan's output files, without a suffix. It may include subfolders.
        masks: The path of the mask. If classes overlap without being nested, and the format holds
            only one label per voxel, there is a path for each class.
        volumes_ml: The volume of each class in millilitres, by class name. It includes the classes
            that are nested inside it. With `frames=True`, these are the first frame's volumes.
        volumes_ml_by_frame: With `frames=True`, each class's volume in every frame, in
            millilitres. Otherwise None.
        uncertainty: With `uncertainty=True`, the scan's score from 0 (certain) to 1, as in
            uncertainty.csv. Otherwise None.

    Example:
        >>> [prediction] = segtrain.predict("volume.nii.gz", "runs/demo", "masks", device="cpu")
        >>> prediction.name, [path.name for path in prediction.masks]
        ('volume', ['volume.nii.gz'])
    """

    name: str
    masks: list[Path]
    volumes_ml: dict[str, float]
    volumes_ml_by_frame: dict[str, list[float]] | None = None
    uncertainty: float | None = None


@dataclass(frozen=True)
class _LoadedScan:
    image: Scan
    frames: list[tuple[Volume, list[WorkingGrid]]]  # A 3D scan has one frame.
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Pipeline:
    """While one scan is in the network, the next is being read and the previous one written."""

    segmenter: Segmenter
    deliver: Callable[[Prediction], Prediction]  # Moves a scan's files to their final names.
    outputs: Outputs
    algorithm: Algorithm  # Identifies the model in DICOM SEG and RTSTRUCT files.

    def predictions(
        self, scans: Sequence[PredictionInput], on_failure: OnFailure
    ) -> Generator[Prediction, None, None]:
        """Yield the predictions in order. A scan that fails is passed to `on_failure` instead."""
        writing: deque[tuple[str, Future[Prediction]]] = deque()

        def collect(max_pending: int) -> Iterator[Prediction]:
            while len(writing) > max_pending:
                name, write = writing.popleft()
                with _reporting_failure(name, on_failure):
                    yield write.result()

        with closing(submit_ahead(self._read, scans, 1)) as reads, ThreadPoolExecutor(1) as writer:
            for scan in scans:
                with _reporting_failure(scan.name, on_failure):
                    write = self._segment(scan, next(reads).result())
                    writing.append((scan.name, writer.submit(write)))
                yield from collect(max_pending=1)
            yield from collect(max_pending=0)

    def _read(self, scan: PredictionInput) -> _LoadedScan:
        segmenter, is_series = self.segmenter, self.outputs.frames
        image, modalities = read_for_models(scan.images, segmenter.preprocessings, is_series)
        check_writable(image.source, self.outputs.format)
        grid = image.volume.grid
        arrays = image.volume.array if is_series else [image.volume.array]
        volumes = [Volume(array, grid) for array in arrays]
        frames = [(volume, segmenter.grids(volume)) for volume in volumes]
        warnings = image.warnings + shear_warnings(scan.output, grid, image.source)
        if is_series and len(frames) == 1:
            warnings += ("The scan has no fourth axis, so it is one frame, and its mask is 3D.",)
        # Only the first frame that is unlike the training scans is reported.
        by_frame = (range_warnings(volume, grids, modalities) for volume, grids in frames)
        return _LoadedScan(image, frames, warnings + next(filter(None, by_frame), ()))

    def _segment(self, scan: PredictionInput, loaded: _LoadedScan) -> Callable[[], Prediction]:
        """Segment a scan, and return a function that writes its mask. The image can be freed."""
        segmenter, outputs = self.segmenter, self.outputs
        for warning in loaded.warnings:
            segmenter.on_event(WarningEvent(f"{scan.name}: {warning}"))
        if outputs.probabilities or outputs.uncertainty:
            frames, uncertainty = self._segment_with_maps(scan, loaded)
        else:
            frames = self._segment_frames(loaded, [NO_CALLBACKS] * len(loaded.frames))
            uncertainty = None
        if outputs.preview:
            plan = segmenter.plan
            channels = [channel.name for channel in plan.preprocessing.channels]
            views = slice_views(loaded.frames[0][0], None, frames[0], channels)
            title = f"{scan.name}, frame 0" if outputs.frames else scan.name
            write_preview(self._extra_path(scan, PREVIEW), views, title, plan.labelling.names)
        return partial(self._write_mask, scan, frames, loaded.image.source, uncertainty)

    def _segment_frames(
        self, loaded: _LoadedScan, callbacks: Sequence[Callbacks]
    ) -> list[LabelMap]:
        segmenter = self.segmenter
        frames = []
        for (volume, grids), frame_callbacks in zip(loaded.frames, callbacks, strict=True):
            labels = segmenter.segment(volume, frame_callbacks, grids)
            frames.append(keep_largest(labels, segmenter.largest_component_only))
            if len(loaded.frames) > 1:
                segmenter.on_event(Progress("Frames", len(frames), len(loaded.frames)))
        return frames

    def _segment_with_maps(
        self, scan: PredictionInput, loaded: _LoadedScan
    ) -> tuple[list[LabelMap], float | None]:
        """Segment each frame, and write the requested probability and uncertainty maps.

        Returns the labels, and the uncertainty score of the least certain frame.
        """
        grid, source = loaded.image.volume.grid, loaded.image.source
        names = self.segmenter.plan.labelling.names
        time_axis = (len(loaded.frames),) if len(loaded.frames) > 1 else ()
        with _file_for_maps(scan.output.parent) as file:
            maps = [_FrameMaps(file, grid) for _ in loaded.frames]
            labels = self._segment_frames(loaded, [frame.callbacks(self.outputs) for frame in maps])
            if self.outputs.probabilities:
                volumes = (f.probabilities.volume(n) for n in range(len(names)) for f in maps)
                path = self._extra_path(scan, PROBABILITIES)
                write_channels(path, volumes, (*time_axis, len(names)), grid, source, 1 / LEVELS)
            if not self.outputs.uncertainty:
                return labels, None
            worst = max((frame.totals.uncertainty() for frame in maps), key=lambda u: u.score)
            description = map_description(worst, self.segmenter.measure, names)
            volumes = (frame.uncertainty.volume(0) for frame in maps)
            path = self._extra_path(scan, UNCERTAINTY)
            write_channels(path, volumes, time_axis, grid, source, 1 / LEVELS, description)
        return labels, worst.score

    def _write_mask(
        self,
        scan: PredictionInput,
        frames: Sequence[LabelMap],
        source: ScanSource,
        uncertainty: float | None,
    ) -> Prediction:
        labelling = self.segmenter.plan.labelling
        labels = stacked_frames(frames) if len(frames) > 1 else frames[0]
        masks = save_labels(
            scan.output, labels, labelling, source, self.outputs.format, self.algorithm
        )
        volumes_ml = np.array([frame.class_voxels for frame in frames]) * labels.grid.voxel_ml
        by_frame = dict(zip(labelling.names, volumes_ml.T.tolist(), strict=True))
        first_frame = {name: series[0] for name, series in by_frame.items()}
        if not self.outputs.frames:
            return self.deliver(Prediction(scan.name, masks, first_frame, None, uncertainty))
        rows = ((n, name, by_frame[name][n]) for n in range(len(frames)) for name in by_frame)
        write_table_to_tag(self._extra_path(scan, VOLUMES), ("frame", "class", "volume_ml"), rows)
        return self.deliver(Prediction(scan.name, masks, first_frame, by_frame, uncertainty))

    def _extra_path(self, scan: PredictionInput, suffix: str) -> Path:
        stem = scan.output.name.removesuffix(SUFFIXES[self.outputs.format])
        return scan.output.with_name(stem + suffix)


@contextmanager
def _reporting_failure(name: str, on_failure: OnFailure) -> Iterator[None]:
    """Pass one scan's error to `on_failure`, so that the other scans are still predicted."""
    try:
        yield
    except SegtrainError as error:
        # Make a new error, because this one's traceback would keep the scan's voxels in memory.
        on_failure(name, type(error)(str(error)))
    except MemoryError:
        on_failure(
            name, SegtrainError("this machine ran out of memory. Free some, or crop the scan.")
        )


class _FrameMaps:
    """Collects one frame's probabilities and uncertainty in a file that all frames share."""

    def __init__(self, file: IO[bytes], grid: Grid) -> None:
        self.probabilities = _StoredSlabs(file, grid)
        self.uncertainty = _StoredSlabs(file, grid)
        self.totals = UncertaintyTotals()

    def callbacks(self, outputs: Outputs) -> Callbacks:
        return Callbacks(
            self.probabilities.add if outputs.probabilities else None,
            self._add_uncertainty if outputs.uncertainty else None,
        )

    def _add_uncertainty(self, region: ScanBox, levels: Array, statistics: Array) -> None:
        self.uncertainty.add(region, levels)
        self.totals.add(region, statistics)


class _StoredSlabs:
    """Stores slabs that hold all classes, and reads them back one class at a time for NIfTI."""

    def __init__(self, file: IO[bytes], grid: Grid) -> None:
        self._file, self._grid = file, grid
        self._slabs: list[tuple[ScanBox, int]] = []  # each slab's region and offset in the file

    def add(self, region: ScanBox, levels: NDArray[np.uint16]) -> None:
        """Append a slab of (class, slice, row, column)."""
        self._slabs.append((region, self._file.tell()))
        self._file.write(levels.tobytes())

    def volume(self, class_index: int) -> Array:
        """Read one class's volume. All slabs in the file must have been added by now."""
        volume = np.zeros(self._grid.shape, np.uint16, order="F")
        for region, offset in self._slabs:
            size_bytes = 2 * math.prod(region.shape)
            self._file.seek(offset + class_index * size_bytes)
            levels = np.frombuffer(self._file.read(size_bytes), np.uint16)
            region.view(volume)[...] = levels.reshape(region.shape)
        return volume


@contextmanager
def _file_for_maps(folder: Path) -> Iterator[IO[bytes]]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            yield file
    except OSError as error:
        raise SegtrainError(
            f"cannot store probabilities or uncertainty in {folder}: {error.strerror}. They need "
            "two bytes of disk space for each voxel and class."
        ) from error
