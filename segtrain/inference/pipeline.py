"""Many scans through one model, with reading and writing overlapping the network."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from segtrain.data.discovery.prediction_inputs import PredictionInput
from segtrain.data.images import read_for_models
from segtrain.errors import SegtrainError
from segtrain.events import Progress, WarningEvent
from segtrain.geometry import Volume
from segtrain.inference.decoding import Callbacks
from segtrain.inference.ensemble import WorkingGrid
from segtrain.inference.folder_files import UNCERTAINTY
from segtrain.inference.outputs import PREVIEW, PROBABILITIES, VOLUMES, Outputs, SoftOutputs
from segtrain.inference.postprocessing import keep_largest
from segtrain.inference.predictor import range_warnings
from segtrain.inference.probabilities import gathering
from segtrain.inference.segmenter import Segmenter
from segtrain.io import (
    SUFFIXES,
    Scan,
    ScanSource,
    check_writable,
    save_labels,
    shear_warnings,
)
from segtrain.io.descriptions import Algorithm
from segtrain.labels import LabelMap, stacked_frames
from segtrain.outputs import write_table_to_tag
from segtrain.report.previews import write_preview
from segtrain.report.views import slice_views
from segtrain.threads import submit_ahead

OnFailure = Callable[[str, SegtrainError], None]  # with the scan's name
ONE_FRAME = "The scan has no fourth axis, so it is one frame, and its mask is 3D."


@dataclass(frozen=True)
class Prediction:
    """What `predict` returns for a scan."""

    name: str
    masks: list[Path]  # one file, or one a class if classes overlap
    volumes_ml: dict[str, float]  # with `frames`, those of the first
    volumes_ml_by_frame: dict[str, list[float]] | None = None
    uncertainty: float | None = None


@dataclass(frozen=True)
class _Loaded:
    image: Scan
    frames: list[tuple[Volume, list[WorkingGrid]]]  # A 3D scan has one.
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Pipeline:
    """While one scan is in the network, the next is read and the last is written."""

    segmenter: Segmenter
    deliver: Callable[[Prediction], Prediction]  # takes a scan's files to their final place
    outputs: Outputs
    algorithm: Algorithm  # which SEG and RTSTRUCT name

    def predictions(
        self, scans: Sequence[PredictionInput], on_failure: OnFailure
    ) -> Generator[Prediction, None, None]:
        """The scans that succeed, in order. Each of the others goes to `on_failure`."""
        writing: deque[tuple[str, Future[Prediction]]] = deque()

        def finished(leaving: int) -> Iterator[Prediction]:
            while len(writing) > leaving:
                name, write = writing.popleft()
                with _sparing_the_rest(name, on_failure):
                    yield write.result()

        with closing(submit_ahead(self._read, scans, 1)) as reads, ThreadPoolExecutor(1) as writer:
            for scan in scans:
                with _sparing_the_rest(scan.name, on_failure):
                    write = self._segment(scan, next(reads).result())
                    writing.append((scan.name, writer.submit(write)))
                yield from finished(leaving=1)
            yield from finished(leaving=0)

    def _read(self, scan: PredictionInput) -> _Loaded:
        segmenter, in_time = self.segmenter, self.outputs.frames
        image, modalities = read_for_models(scan.images, segmenter.preprocessings, in_time)
        check_writable(image.source, self.outputs.format)
        arrays, grid = image.volume.array if in_time else [image.volume.array], image.volume.grid
        volumes = [Volume(array, grid) for array in arrays]
        frames = [(volume, segmenter.grids(volume)) for volume in volumes]
        warnings = image.warnings + shear_warnings(scan.output, grid, image.source)
        if in_time and len(frames) == 1:
            warnings += (ONE_FRAME,)
        unlike = (range_warnings(volume, grids, modalities) for volume, grids in frames)
        return _Loaded(image, frames, warnings + next(filter(None, unlike), ()))

    def _segment(self, scan: PredictionInput, loaded: _Loaded) -> Callable[[], Prediction]:
        """Run the network. The result writes the mask, and holds the image no longer."""
        segmenter, outputs, names = (
            self.segmenter,
            self.outputs,
            self.segmenter.plan.labelling.names,
        )
        for warning in loaded.warnings:
            segmenter.on_event(WarningEvent(f"{scan.name}: {warning}"))
        uncertainty = None
        if outputs.probabilities or outputs.uncertainty:
            with gathering(scan.output.parent) as file:
                soft = SoftOutputs(outputs, loaded.image, names, file)
                frames = self._labels(loaded, soft.next_frame)
                if outputs.probabilities:
                    soft.write_probabilities(self._beside(scan, PROBABILITIES))
                if outputs.uncertainty:
                    path = self._beside(scan, UNCERTAINTY)
                    uncertainty = soft.write_uncertainty(path, segmenter.measure)
        else:
            frames = self._labels(loaded, Callbacks)
        if outputs.preview:
            channels = [channel.name for channel in segmenter.plan.preprocessing.channels]
            views = slice_views(loaded.frames[0][0], None, frames[0], channels)
            title = f"{scan.name}, frame 0" if outputs.frames else scan.name
            write_preview(self._beside(scan, PREVIEW), views, title, names)
        return partial(self._write, scan, frames, loaded.image.source, uncertainty)

    def _labels(self, loaded: _Loaded, next_listeners: Callable[[], Callbacks]) -> list[LabelMap]:
        segmenter, frames = self.segmenter, []
        for volume, grids in loaded.frames:
            labels = segmenter.segment(volume, next_listeners(), grids)
            frames.append(keep_largest(labels, segmenter.largest_component_only))
            if len(loaded.frames) > 1:
                segmenter.on_event(Progress("Frames", len(frames), len(loaded.frames)))
        return frames

    def _write(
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
        first = {name: own[0] for name, own in by_frame.items()}
        if not self.outputs.frames:
            return self.deliver(Prediction(scan.name, masks, first, None, uncertainty))
        rows = ((n, name, own[n]) for n in range(len(frames)) for name, own in by_frame.items())
        write_table_to_tag(self._beside(scan, VOLUMES), ("frame", "class", "volume_ml"), rows)
        return self.deliver(Prediction(scan.name, masks, first, by_frame, uncertainty))

    def _beside(self, scan: PredictionInput, suffix: str) -> Path:
        stem = scan.output.name.removesuffix(SUFFIXES[self.outputs.format])
        return scan.output.with_name(stem + suffix)


@contextmanager
def _sparing_the_rest(name: str, on_failure: OnFailure) -> Iterator[None]:
    try:
        yield
    except SegtrainError as error:
        # A fresh one, since the traceback would keep the scan's voxels alive.
        on_failure(name, type(error)(str(error)))
    except MemoryError:
        on_failure(
            name, SegtrainError("this machine ran out of memory. Free some, or crop the scan.")
        )
