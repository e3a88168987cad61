"""`segtrain predict`: a mask for each scan."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from segtrain.data.discovery.prediction_inputs import find_inputs
from segtrain.errors import InputError, SegtrainError, without_most_missing
from segtrain.evaluation.scoring import read_prediction
from segtrain.events import Note, OnEvent, Progress, WarningEvent, log_event
from segtrain.hashing import digest
from segtrain.inference.folder_files import TABLE, FolderFiles, write_uncertainty_table
from segtrain.inference.outputs import EXTRAS, Destinations, Outputs
from segtrain.inference.pipeline import Pipeline, Prediction
from segtrain.inference.predictor import Runs, load_models, open_device
from segtrain.inference.segmenter import InferenceOptions, Segmenter
from segtrain.io import MaskFormat, label_warnings, mask_format, read_scan
from segtrain.io.descriptions import Algorithm
from segtrain.outputs import check_folder, staging_folder
from segtrain.plan import Overlap, Postprocess


def predict(
    inputs: str | Path | Sequence[str | Path] = (),
    run: Runs = None,
    output: str | Path = "predictions",
    *,
    format: MaskFormat = "nifti",
    channels: Mapping[str, str] | None = None,
    tta: bool = False,
    overlap: Overlap = "auto",
    postprocess: Postprocess = "auto",
    frames: bool = False,
    probabilities: bool = False,
    uncertainty: bool = False,
    preview: bool = False,
    skip_existing: bool = False,
    device: str = "auto",
    precision: str = "auto",
    memory: str | int = "auto",
    trust_code: bool = False,
    on_event: OnEvent = log_event,
    on_prediction: Callable[[Prediction], None] | None = None,
) -> list[Prediction]:
    """Write a mask for each scan in `inputs`: files, DICOM folders, trees of scans or patterns.

    `volumes.csv` lists the volumes of all the masks in `output`.
    Only a scan's own earlier files are replaced. Beside any other, the new ones get a number.
    If some scans fail, the rest are written, and then a `SegtrainError` lists the failures.
    `on_prediction` is called as each mask is written.
    """
    options = InferenceOptions(tta, overlap, postprocess)
    suffix = mask_format(format).written[0]
    outputs = Outputs(format, probabilities, uncertainty, preview, frames)
    folder, models = Path(output).expanduser(), load_models(run, on_event, trust_code)
    check_folder(folder)
    algorithm = Algorithm.of(models)  # while the weights are still on the host
    hardware = open_device(device, precision, memory, on_event)
    segmenter = Segmenter(models, *hardware, on_event, options, scratch=folder)
    for warning in label_warnings(segmenter.plan.labelling.names, format):
        on_event(WarningEvent(warning))
    labelling = segmenter.plan.labelling
    endings = outputs.endings(labelling)
    mask_endings = [ending for ending, kind in endings.items() if kind != "extra"]
    names = [channel.name for channel in models[0].plan.preprocessing.channels]
    texts = [str(inputs)] if isinstance(inputs, (str, Path)) else list(map(str, inputs))
    layout = next((model.plan.layout for model in models if model.plan.layout), ())
    scans = find_inputs(
        texts, channels or {}, names, folder, suffix, list(endings), on_event, layout
    )
    model = digest(algorithm.digest, tta, overlap, *segmenter.largest_component_only)[:8]
    destinations = Destinations(folder, endings, scans, model, EXTRAS)
    done = {scan: destinations.done_as(scan) for scan in scans if skip_existing}
    skipped = {name: scan for scan, name in done.items() if name}
    if skip_existing:
        on_event(Note(f"Skipping {len(skipped)} of {len(scans)} scans, whose masks exist."))
        scans = [scan for scan in scans if not done[scan]]

    predictions: list[Prediction] = []
    failures: dict[str, SegtrainError] = {}

    def fail(name: str, error: SegtrainError) -> None:
        failures[name] = error
        on_event(Progress("Predicting", len(predictions) + len(failures), len(scans)))

    def deliver(staged: Prediction) -> Prediction:
        name = destinations.deliver(stage, staged.name)
        return replace(staged, name=name, masks=[folder / (name + own) for own in mask_endings])

    def count(name: str, files: Sequence[Path]) -> dict[str, float]:
        """A DICOM mask has no grid but its scan's."""
        on = skipped[name].images[0] if name in skipped and files[0].suffix == ".dcm" else files[0]
        by_class = dict(zip(labelling.names, files, strict=True))
        mask = by_class if len(set(files)) > 1 else files[0]
        labels, _ = read_prediction(mask, read_scan(on), labelling, "world")
        volumes_ml = labels.class_voxels * labels.grid.voxel_ml
        return dict(zip(labelling.names, volumes_ml.tolist(), strict=True))

    pipeline = Pipeline(segmenter, deliver, outputs, algorithm)
    with staging_folder(folder) as stage:
        scans = [replace(scan, output=stage / (scan.name + suffix)) for scan in scans]
        with closing(pipeline.predictions(scans, fail)) as written:
            for prediction in written:
                predictions.append(prediction)
                while destinations.warnings:
                    on_event(destinations.warnings.popleft())
                if on_prediction:
                    on_prediction(prediction)
                on_event(Progress("Predicting", len(predictions) + len(failures), len(scans)))
    files = FolderFiles(folder, labelling, mask_endings, model)
    volumes = {prediction.name: prediction.volumes_ml for prediction in predictions}
    masks = files.write_volumes(volumes, list(skipped), count, on_event)
    if masks and format in ("nifti", "nrrd") and labelling.arrangement != "overlapping":
        files.write_labels(masks, on_event)
    if uncertainty or (folder / TABLE).exists():  # Maps may also have been removed.
        table = write_uncertainty_table(folder, on_event)
        if uncertainty and table:
            on_event(Note(f"The scans are ranked in {table}, least certain first."))
    if failures:
        raise _one_error(failures, len(scans))
    return predictions


def _one_error(failures: Mapping[str, SegtrainError], count: int) -> SegtrainError:
    lines = without_most_missing([f"{name}: {error}" for name, error in failures.items()])
    if count > 1:
        written = count - len(failures)
        lines.insert(0, f"{len(failures)} of {count} scans failed, and {written} were written:")
    is_input = all(isinstance(error, InputError) for error in failures.values())
    return (InputError if is_input else SegtrainError)("\n- ".join(lines))
