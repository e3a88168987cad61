"""Many scans through one model, with reading and writing overlapping the network."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from segtrain.dataset.images import read_for_models
from segtrain.discovery.inputs import PredictionInput
from segtrain.errors import SegtrainError
from segtrain.evaluation.figures import cut_views, write_preview
from segtrain.events import WarningEvent
from segtrain.inference.components import keep_largest
from segtrain.inference.decoding import Listeners
from segtrain.inference.ensemble import WorkingGrid
from segtrain.inference.predictor import range_warnings
from segtrain.inference.probabilities import LEVELS, StoredSlabs, gathering
from segtrain.inference.segmenter import Segmenter
from segtrain.io import (
    SUFFIXES,
    MaskFormat,
    Scan,
    ScanSource,
    VolumeFormat,
    check_writable,
    class_paths,
    mask_format,
    save_labels,
    shear_warnings,
    write_channels,
)
from segtrain.io.marks import Kind
from segtrain.labels import LabelMap
from segtrain.plan import Labelling
from segtrain.threads import submit_ahead

OnFailure = Callable[[str, SegtrainError], None]  # with the scan's name
PROBABILITIES, PREVIEW = ".probabilities.nii.gz", ".png"


@dataclass(frozen=True)
class Prediction:
    """What `predict` returns for a scan."""

    name: str
    masks: list[Path]  # one file, or one a class if classes overlap
    volumes_ml: dict[str, float]


def file_endings(
    labelling: Labelling, format: MaskFormat, probabilities: bool, preview: bool
) -> dict[str, Kind]:
    """What follows a scan's name in each of its files, and that file's kind. Masks come first."""
    endings: dict[str, Kind] = {SUFFIXES[format]: "mask"}
    if labelling.arrangement == "overlapping" and isinstance(mask_format(format), VolumeFormat):
        paths = class_paths(Path(f"scan{SUFFIXES[format]}"), labelling.names)
        endings = {f"/{path.name}": "class" for path in paths}
    if probabilities:
        endings[PROBABILITIES] = "extra"
    if preview:
        endings[PREVIEW] = "extra"
    return endings


@dataclass(frozen=True)
class Pipeline:
    """While one scan is in the network, the next is read and the last is written."""

    segmenter: Segmenter
    deliver: Callable[[Prediction], Prediction]  # takes a scan's files to their final place
    format: MaskFormat = "nifti"
    probabilities: bool = False
    preview: bool = False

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
                    write = self._segment(scan, *next(reads).result())
                    writing.append((scan.name, writer.submit(write)))
                yield from finished(leaving=1)
            yield from finished(leaving=0)

    def _read(self, scan: PredictionInput) -> tuple[Scan, list[WorkingGrid], tuple[str, ...]]:
        image, modalities = read_for_models(scan.images, self.segmenter.preprocessings)
        check_writable(image.source, self.format)
        grids = self.segmenter.grids(image.volume)
        unlike = range_warnings(image.volume, grids, modalities)
        sheared = shear_warnings(scan.output, image.volume.grid, image.source)
        return image, grids, image.warnings + sheared + unlike

    def _segment(
        self, scan: PredictionInput, image: Scan, grids: list[WorkingGrid], warnings: Sequence[str]
    ) -> Callable[[], Prediction]:
        """Run the network. The result writes the mask, and holds the image no longer."""
        segmenter, labelling = self.segmenter, self.segmenter.plan.labelling
        for warning in warnings:
            segmenter.on_event(WarningEvent(f"{scan.name}: {warning}"))
        with ExitStack() as stack:
            stored = None
            if self.probabilities:
                stored = StoredSlabs(stack.enter_context(gathering(scan.output.parent)))
            labels = segmenter.segment(
                image.volume, Listeners(stored.add if stored else None), grids
            )
            if stored:
                count, grid = len(labelling.classes), labels.grid
                volumes = (stored.volume(number, grid) for number in range(count))
                path = self._beside(scan, PROBABILITIES)
                write_channels(path, volumes, count, grid, image.source, 1 / LEVELS)
        labels = keep_largest(labels, segmenter.largest_component_only)
        if self.preview:
            views = cut_views(image.volume, None, labels)
            write_preview(self._beside(scan, PREVIEW), views, scan.name, labelling.names)
        return partial(self._write, scan, labels, image.source)

    def _write(self, scan: PredictionInput, labels: LabelMap, source: ScanSource) -> Prediction:
        labelling = self.segmenter.plan.labelling
        masks = save_labels(scan.output, labels, labelling, source, self.format)
        volumes_ml = (labels.class_voxels * labels.grid.voxel_ml).tolist()
        volumes = dict(zip(labelling.names, volumes_ml, strict=True))
        return self.deliver(Prediction(scan.name, masks, volumes))

    def _beside(self, scan: PredictionInput, suffix: str) -> Path:
        return scan.output.with_name(scan.output.name.removesuffix(SUFFIXES[self.format]) + suffix)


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
