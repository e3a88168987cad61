"""A trained model, loaded once, for scans that are already in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from segtrain.data.discovery.channel_names import order_by_name
from segtrain.data.images import finite, read_for_models
from segtrain.device import Device, find_device
from segtrain.errors import InputError
from segtrain.events import OnEvent, WarningEvent, log_event
from segtrain.geometry import Array, Grid, Volume
from segtrain.inference.decoding import NOBODY, Callbacks
from segtrain.inference.ensemble import WorkingGrid
from segtrain.inference.postprocessing import keep_largest
from segtrain.inference.probabilities import LEVELS, Tallies
from segtrain.inference.resampling import ScanBox
from segtrain.inference.segmenter import InferenceOptions, Segmenter
from segtrain.inference.training_range import check_new_scan
from segtrain.io import is_invertible, value_of_each_code
from segtrain.labels import look_up
from segtrain.model.model_file import Model, ModelFile, read_model_file
from segtrain.plan import Modality, Overlap, Postprocess
from segtrain.runs.folder import Run, find_run, model_files
from segtrain.runs.provenance import has_newer_checkpoint
from segtrain.units import parse_bytes

Runs = str | Path | Sequence[str | Path] | None


def find_runs(runs: Runs, on_event: OnEvent) -> list[Path]:
    given: Sequence[str | Path | None] = [runs] if isinstance(runs, (str, Path)) else runs or [None]
    return [find_run(run, on_event) for run in given]


def read_model_files(runs: Runs, on_event: OnEvent) -> list[ModelFile]:
    paths = (path for run in find_runs(runs, on_event) for path in model_files(run, on_event))
    files = list(map(read_model_file, paths))
    for file in files:
        if state := file.unfinished:
            found = f"{file.path.parent} is not finished, so its last checkpoint is used"
            done = f"step {state.step:,}, after {state.spent / state.budget.amount:.0%}"
            on_event(WarningEvent(f"{found}: {done} of its budget of {state.budget}."))
        elif file.path == Run(file.path.parent).model and has_newer_checkpoint(
            Run(file.path.parent)
        ):
            found = f"{file.path} is from step {file.provenance.steps:,}, and its run has gone on"
            on_event(WarningEvent(f"{found}. For the new model, let `segtrain train` finish."))
    return files


def load_models(runs: Runs, on_event: OnEvent, trust_code: bool = False) -> list[Model]:
    return [file.load(trust_code, on_event) for file in read_model_files(runs, on_event)]


def open_device(
    device: str, precision: str, memory: str | int, on_event: OnEvent
) -> tuple[Device, str]:
    """The device, and the precision that is asked for, once it is known to have it."""
    if memory == "auto":
        found = find_device(device, "auto", on_event)
    else:
        size_bytes = memory if isinstance(memory, int) else parse_bytes(memory)
        found = find_device(device, size_bytes, on_event)
    found.precision(precision.lower())
    return found, precision.lower()


def range_warnings(
    image: Volume, grids: Sequence[WorkingGrid], modalities: Sequence[Modality | None]
) -> tuple[str, ...]:
    found = dict.fromkeys(
        difference
        for grid in grids
        for plan in grid.plans
        for difference in check_new_scan(image, modalities, plan, grid.frame)
    )
    if found:
        return (
            f"The scan is unlike the training scans: {'; '.join(found)}. Look at its mask. If it "
            "is of another site, train with such scans as data.unlabelled, and with "
            "`train.augment: robust`.",
        )
    return ()


@dataclass(frozen=True, eq=False)
class DetailedPrediction:
    """What `Predictor.predict_detailed` returns."""

    mask: NDArray[Any]
    probabilities: NDArray[np.float32] | None  # (i, j, k, class)
    uncertainty_map: NDArray[np.float32]  # (i, j, k), from 0 to 1
    uncertainty: float  # the scan's, as in uncertainty.csv
    uncertainty_by_class: dict[str, float]


class _ReadAffine(np.ndarray[Any, np.dtype[np.float64]]):
    """An affine from `Predictor.read`. An imported model may take another spacing from the file."""

    reader_spacing: tuple[float, ...] | None = None


class Predictor:
    """Predicts with a run folder, a model file, or several of them together.

    With no `run`, it takes the newest under ./runs. The other arguments are those of `predict`.
    """

    def __init__(
        self,
        run: Runs = None,
        *,
        device: str = "auto",
        precision: str = "auto",
        memory: str | int = "auto",
        tta: bool = False,
        overlap: Overlap = "auto",
        postprocess: Postprocess = "auto",
        trust_code: bool = False,
        on_event: OnEvent = log_event,
    ) -> None:
        options = InferenceOptions(tta, overlap, postprocess)
        models = load_models(run, on_event, trust_code)
        hardware = open_device(device, precision, memory, on_event)
        self._segmenter = Segmenter(models, *hardware, on_event, options)

    @property
    def classes(self) -> dict[str, int]:
        """Each class's name, and its value in a mask."""
        return {target.name: target.value for target in self._segmenter.plan.labelling.classes}

    @property
    def channels(self) -> tuple[str, ...]:
        return tuple(channel.name for channel in self._segmenter.plan.preprocessing.channels)

    def read(self, path: str | Path, *more: str | Path) -> tuple[NDArray[Any], NDArray[np.float64]]:
        """The image and the affine to `predict`, with the values that the model was trained on.

        Give a file or a DICOM folder for each of `channels`, or one 4D file. Other readers do not
        treat padding, value mappings, SUV and a header's spacing as the model's training did.
        """
        scan, _ = read_for_models([*map(Path, (path, *more))], self._segmenter.preprocessings)
        for warning in scan.warnings:
            self._segmenter.on_event(WarningEvent(warning))
        affine = scan.volume.grid.affine.view(_ReadAffine)
        affine.reader_spacing = scan.volume.grid.reader_spacing
        return np.moveaxis(scan.volume.array, 0, 3), affine

    def predict(
        self, image: ArrayLike | Mapping[str, ArrayLike], affine: ArrayLike
    ) -> NDArray[Any]:
        """The mask of a scan, as nibabel would hold both.

        `image` is (i, j, k), or (i, j, k, channel) in the order of `channels`, or an (i, j, k)
        array for each channel's name. `affine` is 4x4, from voxel indices to RAS millimetres. The
        mask is (i, j, k) and holds the classes' values. If classes overlap without nesting, it is
        (i, j, k, class) and holds 0 and 1.
        """
        return self._mask(self._volume(image, affine), NOBODY)

    def predict_detailed(
        self,
        image: ArrayLike | Mapping[str, ArrayLike],
        affine: ArrayLike,
        *,
        probabilities: bool = True,
    ) -> DetailedPrediction:
        """`predict`, with the uncertainty and each class's probability.

        The probabilities take four bytes for each voxel and class, so they can be left out.
        """
        volume, tallies = self._volume(image, affine), Tallies()
        classes = len(self.classes) if probabilities else 0
        by_class = np.zeros((classes, *volume.grid.shape), np.float32)
        uncertainty_map = np.zeros(volume.grid.shape, np.float32)

        def on_probabilities(place: ScanBox, levels: Array) -> None:
            place.view(by_class)[...] = levels / np.float32(LEVELS)

        def on_uncertainty(place: ScanBox, levels: Array, own_tallies: Array) -> None:
            place.view(uncertainty_map)[...] = levels[0] / np.float32(LEVELS)
            tallies.add(place, own_tallies)

        listeners = Callbacks(on_probabilities if probabilities else None, on_uncertainty)
        mask, uncertainty = self._mask(volume, listeners), tallies.uncertainty()
        return DetailedPrediction(
            mask,
            np.moveaxis(by_class, 0, 3) if probabilities else None,
            uncertainty_map,
            uncertainty.score,
            dict(zip(self.classes, uncertainty.by_class, strict=True)),
        )

    def _volume(self, image: ArrayLike | Mapping[str, ArrayLike], affine: ArrayLike) -> Volume:
        if isinstance(image, Mapping):
            image = _stacked(image, self.channels)
        volume, warnings = finite(_as_volume(np.asarray(image), np.asanyarray(affine, float)))
        for warning in warnings:
            self._segmenter.on_event(WarningEvent(warning))
        return volume

    def _mask(self, volume: Volume, listeners: Callbacks) -> NDArray[Any]:
        segmenter = self._segmenter
        grids = segmenter.grids(volume)
        for warning in range_warnings(volume, grids, ()):
            segmenter.on_event(WarningEvent(warning))
        labels = segmenter.segment(volume, listeners, grids)
        labels = keep_largest(labels, segmenter.largest_component_only)
        if segmenter.plan.labelling.arrangement == "overlapping":
            return np.asarray(labels.members.astype(np.uint8)[labels.codes])
        return look_up(
            value_of_each_code(labels.members, list(self.classes.values())), labels.codes
        )


def _stacked(image: Mapping[str, ArrayLike], channels: Sequence[str]) -> NDArray[Any]:
    arrays = [np.asarray(array) for array in image.values()]
    order = order_by_name(list(map(str, image)), channels)
    if order is None or len({array.shape for array in arrays}) > 1 or arrays[0].ndim != 3:
        given = ", ".join(f"{name} {a.shape}" for name, a in zip(image, arrays, strict=True))
        raise InputError(
            f"the image has the channels {given}. Give {', '.join(channels)}, of one 3D shape."
        )
    return np.stack([arrays[index] for index in order], axis=-1)


def _as_volume(image: NDArray[Any], affine: NDArray[Any]) -> Volume:
    if image.ndim not in (3, 4) or not image.size or image.dtype.kind not in "iuf":
        raise InputError(
            f"the image is {image.dtype} of shape {image.shape}. Give numbers of shape (i, j, k) "
            "or (i, j, k, channel)."
        )
    if affine.shape != (4, 4) or not is_invertible(np.asarray(affine)):
        raise InputError("the affine must be 4x4 and invertible, from indices to RAS millimetres.")
    channels = image[None] if image.ndim == 3 else np.moveaxis(image, 3, 0)
    spacing = affine.reader_spacing if isinstance(affine, _ReadAffine) else None
    return Volume(channels, Grid((image.shape[0], image.shape[1], image.shape[2]), affine, spacing))
