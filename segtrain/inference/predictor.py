"""`Predictor`, the Python API for scans in memory, and the model loading that commands share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from segtrain.data.discovery.channel_names import order_by_name
from segtrain.data.images import read_for_models, zero_non_finite
from segtrain.device import Device, find_device
from segtrain.errors import InputError
from segtrain.events import OnEvent, WarningEvent, log_event
from segtrain.geometry import Array, Grid, Volume
from segtrain.inference.decoding import NO_CALLBACKS, Callbacks
from segtrain.inference.postprocessing import keep_largest
from segtrain.inference.probabilities import LEVELS, UncertaintyTotals
from segtrain.inference.resampling import ScanBox
from segtrain.inference.segmenter import InferenceOptions, Segmenter
from segtrain.inference.training_range import range_warnings
from segtrain.io import is_invertible, value_of_each_code
from segtrain.labels import look_up
from segtrain.model.model_file import Model, ModelFile, read_model_file
from segtrain.plan import Overlap, Postprocess
from segtrain.runs.folder import Run, find_run, model_files
from segtrain.runs.provenance import has_newer_checkpoint
from segtrain.units import parse_bytes

Runs = str | Path | Sequence[str | Path] | None


@dataclass(frozen=True, eq=False)
class DetailedPrediction:
    """A mask with its probabilities and uncertainty, as returned by `Predictor.predict_detailed`.

    Probabilities and uncertainty are computed before non-largest components are removed.

    Attributes:
        mask: The array that `Predictor.predict` returns.
        probabilities: A float32 array of shape (i, j, k, class), with values from 0 to 1. The
            classes are in the order of `Predictor.classes`, without the background. None if
            `probabilities=False` was passed.
        uncertainty_map: A float32 array of shape (i, j, k), from 0 (certain) to 1. It is the
            entropy for one model, and the disagreement between the models for an ensemble.
        uncertainty: The scan's score from 0 to 1, as in uncertainty.csv. Use it to rank scans.
        uncertainty_by_class: The score of each class from 0 to 1, by class name.

    Example:
        >>> predictor = segtrain.Predictor("runs/demo", device="cpu")
        >>> result = predictor.predict_detailed(*predictor.read("volume.nii.gz"))
        >>> result.uncertainty_map.ndim, result.uncertainty_map.dtype
        (3, dtype('float32'))
        >>> list(result.uncertainty_by_class) == list(predictor.classes)
        True
    """

    mask: NDArray[Any]
    probabilities: NDArray[np.float32] | None
    uncertainty_map: NDArray[np.float32]
    uncertainty: float
    uncertainty_by_class: dict[str, float]


class Predictor:
    """A trained model or ensemble that is loaded once and segments arrays in memory.

    Arrays follow nibabel's convention: they are indexed (i, j, k), and a 4x4 affine maps those
    indices to RAS millimetres.

    Args:
        run: A run folder or a model file, or a list of them for an ensemble. The default is the
            newest run under ./runs.
        device: `auto`, `cpu`, or a GPU such as `cuda` or `cuda:1`.
        precision: `auto`, `fp32`, `fp16` or `bf16`.
        memory: The memory for windows and scores, in bytes or as text such as `8GB`. `auto`
            uses what is free.
        tta: Whether to average over the mirror flips that were used in training.
        overlap: The overlap of neighbouring windows, as a fraction from 0 to 0.9. `auto` uses
            0.5 near foreground, and fewer windows elsewhere.
        postprocess: Which classes keep only their largest connected component: `auto` (those
            that were chosen in training), `largest` (all) or `none`.
        trust_code: Whether to allow a model with a custom network, which runs that network's code.
        on_event: Receives notes, warnings and progress. By default, notes and warnings go to
            the logger `segtrain`.

    Raises:
        SegtrainError: An option is invalid, the device is unavailable, a model is missing,
            damaged or not trusted, or the models cannot be combined.

    Example:
        >>> predictor = segtrain.Predictor("runs/demo", device="cpu")
        >>> image, affine = predictor.read("volume.nii.gz")
        >>> predictor.predict(image, affine).shape == image.shape[:3]
        True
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
        """The value of each class in a mask, by class name. The background, 0, is not listed.

        Example:
            >>> predictor = segtrain.Predictor("runs/demo", device="cpu")
            >>> mask = predictor.predict(*predictor.read("volume.nii.gz"))
            >>> binary_masks = {name: mask == value for name, value in predictor.classes.items()}
        """
        return {target.name: target.value for target in self._segmenter.plan.labelling.classes}

    @property
    def channels(self) -> tuple[str, ...]:
        """The names of the input channels, in the order in which the model takes them.

        Example:
            >>> len(segtrain.Predictor("runs/demo", device="cpu").channels)
            1
        """
        return tuple(channel.name for channel in self._segmenter.plan.preprocessing.channels)

    def read(self, path: str | Path, *more: str | Path) -> tuple[NDArray[Any], NDArray[np.float64]]:
        """Read a scan in the same way as the model's training scans were read.

        Other readers may treat padding, value mappings, SUV and the header's spacing differently.

        Args:
            path: The file or DICOM folder of the first channel, or a 4D file with all channels.
            *more: The other channels, in the order of `channels`.

        Returns:
            The image, of shape (i, j, k, channel), and the 4x4 affine from voxel indices to RAS
            millimetres. Pass both to `predict` or `predict_detailed`.

        Raises:
            SegtrainError: A file is missing or cannot be read as a scan for this model.

        Example:
            >>> image, affine = segtrain.Predictor("runs/demo", device="cpu").read("volume.nii.gz")
            >>> image.ndim, affine.shape
            (4, (4, 4))
        """
        scan, _ = read_for_models([*map(Path, (path, *more))], self._segmenter.preprocessings)
        self._warn(scan.warnings)
        affine = scan.volume.grid.affine.view(_AffineWithSpacing)
        affine.reader_spacing = scan.volume.grid.reader_spacing
        return np.moveaxis(scan.volume.array, 0, 3), affine

    def predict(
        self, image: ArrayLike | Mapping[str, ArrayLike], affine: ArrayLike
    ) -> NDArray[Any]:
        """Segment a scan.

        Args:
            image: Raw intensities, such as Hounsfield units for CT. Give an array of shape
                (i, j, k), or (i, j, k, channel) in the order of `channels`, or a mapping from
                each channel's name to an (i, j, k) array.
            affine: The 4x4 matrix from voxel indices to RAS millimetres.

        Returns:
            An integer mask of shape (i, j, k) that holds the values in `classes`. If classes
            overlap without being nested, it has the shape (i, j, k, class) and holds 0 and 1.

        Raises:
            SegtrainError: The image or the affine is invalid, the channels are not the model's,
                a CT is not in Hounsfield units, memory runs out, or the scores are not finite.

        Example:
            >>> predictor = segtrain.Predictor("runs/demo", device="cpu")
            >>> image, affine = predictor.read("volume.nii.gz")
            >>> mask = predictor.predict({predictor.channels[0]: image[..., 0]}, affine)
            >>> mask.ndim, mask.dtype
            (3, dtype('uint8'))
        """
        return self._mask(self._volume(image, affine), NO_CALLBACKS)

    def predict_detailed(
        self,
        image: ArrayLike | Mapping[str, ArrayLike],
        affine: ArrayLike,
        *,
        probabilities: bool = True,
    ) -> DetailedPrediction:
        """Segment a scan, and also compute its class probabilities and uncertainty.

        Args:
            image: As for `predict`.
            affine: As for `predict`.
            probabilities: Pass False to leave out the probabilities, which take four bytes for
                each voxel and class.

        Returns:
            A `DetailedPrediction`, whose arrays are on the image's grid.

        Raises:
            SegtrainError: As for `predict`.

        Example:
            >>> predictor = segtrain.Predictor("runs/demo", device="cpu")
            >>> image, affine = predictor.read("volume.nii.gz")
            >>> result = predictor.predict_detailed(image, affine)
            >>> result.probabilities.shape == (*image.shape[:3], len(predictor.classes))
            True
        """
        volume = self._volume(image, affine)
        class_count = len(self.classes) if probabilities else 0
        class_maps = np.zeros((class_count, *volume.grid.shape), np.float32)
        uncertainty_map = np.zeros(volume.grid.shape, np.float32)
        totals = UncertaintyTotals()

        def on_probabilities(region: ScanBox, levels: Array) -> None:
            region.view(class_maps)[...] = levels / np.float32(LEVELS)

        def on_uncertainty(region: ScanBox, levels: Array, statistics: Array) -> None:
            region.view(uncertainty_map)[...] = levels[0] / np.float32(LEVELS)
            totals.add(region, statistics)

        callbacks = Callbacks(on_probabilities if probabilities else None, on_uncertainty)
        mask = self._mask(volume, callbacks)
        uncertainty = totals.uncertainty()
        return DetailedPrediction(
            mask,
            np.moveaxis(class_maps, 0, 3) if probabilities else None,
            uncertainty_map,
            uncertainty.score,
            dict(zip(self.classes, uncertainty.by_class, strict=True)),
        )

    def _volume(self, image: ArrayLike | Mapping[str, ArrayLike], affine: ArrayLike) -> Volume:
        if isinstance(image, Mapping):
            image = _stack_channels(image, self.channels)
        volume, warnings = zero_non_finite(
            _as_volume(np.asarray(image), np.asanyarray(affine, float))
        )
        self._warn(warnings)
        return volume

    def _mask(self, volume: Volume, callbacks: Callbacks) -> NDArray[Any]:
        segmenter = self._segmenter
        grids = segmenter.grids(volume)
        self._warn(range_warnings(volume, grids, ()))
        labels = segmenter.segment(volume, callbacks, grids)
        labels = keep_largest(labels, segmenter.largest_component_only)
        if segmenter.plan.labelling.arrangement == "overlapping":
            return np.asarray(labels.members.astype(np.uint8)[labels.codes])
        values = value_of_each_code(labels.members, list(self.classes.values()))
        return look_up(values, labels.codes)

    def _warn(self, warnings: Sequence[str]) -> None:
        for warning in warnings:
            self._segmenter.on_event(WarningEvent(warning))


class _AffineWithSpacing(np.ndarray[Any, np.dtype[np.float64]]):
    """An affine that also carries the header's spacing, which imported nnU-Net models use."""

    reader_spacing: tuple[float, ...] | None = None


def _stack_channels(image: Mapping[str, ArrayLike], channels: Sequence[str]) -> NDArray[Any]:
    arrays = [np.asarray(array) for array in image.values()]
    order = order_by_name(list(map(str, image)), channels)
    if order is None or len({array.shape for array in arrays}) > 1 or arrays[0].ndim != 3:
        shapes = ", ".join(f"{name} {a.shape}" for name, a in zip(image, arrays, strict=True))
        raise InputError(
            f"the image has the channels {shapes}. Give {', '.join(channels)}, of one 3D shape."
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
    spacing = affine.reader_spacing if isinstance(affine, _AffineWithSpacing) else None
    return Volume(channels, Grid((image.shape[0], image.shape[1], image.shape[2]), affine, spacing))


def find_runs(runs: Runs, on_event: OnEvent) -> list[Path]:
    """Return the path of each run. If none is given, return that of the newest run."""
    if isinstance(runs, (str, Path)):
        runs = [runs]
    return [find_run(run, on_event) for run in runs or (None,)]


def read_model_files(runs: Runs, on_event: OnEvent) -> list[ModelFile]:
    """Read the models of these runs, and warn about any whose training has not finished."""
    paths = (path for run in find_runs(runs, on_event) for path in model_files(run, on_event))
    files = list(map(read_model_file, paths))
    for file in files:
        run, state = Run(file.path.parent), file.unfinished
        if state:
            warning = (
                f"{file.path.parent} is not finished, so its last checkpoint is used: "
                f"step {state.step:,}, after {state.spent / state.budget.amount:.0%} of its "
                f"budget of {state.budget}."
            )
            on_event(WarningEvent(warning))
        elif file.path == run.model and has_newer_checkpoint(run):
            warning = (
                f"{file.path} is from step {file.provenance.steps:,}, and its run has trained "
                "further since. To get the newer model, let `segtrain train` finish."
            )
            on_event(WarningEvent(warning))
    return files


def load_models(runs: Runs, on_event: OnEvent, trust_code: bool = False) -> list[Model]:
    return [file.load(trust_code, on_event) for file in read_model_files(runs, on_event)]


def open_device(
    device: str, precision: str, memory: str | int, on_event: OnEvent
) -> tuple[Device, str]:
    """Return the device and the requested precision, after checking that the device supports it."""
    if memory == "auto":
        opened = find_device(device, "auto", on_event)
    else:
        size_bytes = memory if isinstance(memory, int) else parse_bytes(memory)
        opened = find_device(device, size_bytes, on_event)
    opened.precision(precision.lower())
    return opened, precision.lower()
