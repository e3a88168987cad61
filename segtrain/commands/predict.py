"""`segtrain predict`: writes a mask for each scan."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from segtrain.data.discovery.prediction_inputs import find_inputs
from segtrain.errors import InputError, SegtrainError, collapse_missing_files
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
    """Write a mask for each scan, on that scan's grid.

    `volumes.csv` lists the class volumes of all masks in `output`. A file is overwritten only if
    it is an unedited earlier output for the same scan. Otherwise the new files get numbered names.

    Args:
        inputs: Files, DICOM folders, folders of scans, or patterns such as `scans/{patient}/CT`.
        run: A run folder or a model file, or a list of them for an ensemble. Default: the newest
            run under ./runs.
        output: The folder for the masks.
        format: The masks' file format, such as `nifti`, `nrrd`, `rtstruct` or `seg`.
        channels: A pattern for each channel name, instead of `inputs`.
        tta: Average over the mirrorings used in training.
        overlap: The overlap of sliding windows, from 0 to 0.9. `auto` is 0.5, but none where the
            model is sure of background.
        postprocess: Which classes keep only their largest connected component: `auto` (those that
            the model file lists), `none` or `largest` (all).
        frames: Treat the fourth axis as time, and write a 4D mask.
        probabilities: Also write each class's probability map.
        uncertainty: Also write uncertainty maps, and rank the scans in `uncertainty.csv`.
        preview: Also draw each mask over its scan, as a PNG.
        skip_existing: Skip unchanged scans whose output files all exist.
        device: `auto`, `cuda`, `cuda:N`, `mps` or `cpu`.
        precision: `auto`, `fp16`, `bf16` or `fp32`.
        memory: A limit on device memory, in bytes or as text such as `8GB`.
        trust_code: Allow importing the custom network that a model file names.
        on_event: Called with each `Event`. By default, notes and warnings are logged.
        on_prediction: Called with each `Prediction` as soon as its mask is written.

    Returns:
        A `Prediction` for each scan that was not skipped.

    Raises:
        SegtrainError: An argument or the model is invalid, or some scans failed. In that case the
            other scans are written first, and the message lists the failures.

    Example:
        >>> [prediction] = segtrain.predict("volume.nii.gz", "runs/demo", "predicted")
        >>> prediction.masks[0].as_posix()
        'predicted/volume.nii.gz'
    """
    options = InferenceOptions(tta, overlap, postprocess)
    suffix = mask_format(format).written[0]
    outputs = Outputs(format, probabilities, uncertainty, preview, frames)
    folder = Path(output).expanduser()
    models = load_models(run, on_event, trust_code)
    check_folder(folder)
    algorithm = Algorithm.of(models)  # Hashes the weights before they move to the device.
    hardware = open_device(device, precision, memory, on_event)
    segmenter = Segmenter(models, *hardware, on_event, options, scratch=folder)
    labelling = segmenter.plan.labelling
    for warning in label_warnings(labelling.names, format):
        on_event(WarningEvent(warning))
    endings = outputs.endings(labelling)
    mask_endings = [ending for ending, kind in endings.items() if kind != "extra"]
    channel_names = [channel.name for channel in models[0].plan.preprocessing.channels]
    input_texts = [str(inputs)] if isinstance(inputs, (str, Path)) else list(map(str, inputs))
    layout = next((model.plan.layout for model in models if model.plan.layout), ())
    scans = find_inputs(
        input_texts, channels or {}, channel_names, folder, suffix, list(endings), on_event, layout
    )
    model_digest = digest(algorithm.digest, tta, overlap, *segmenter.largest_component_only)[:8]
    destinations = Destinations(folder, endings, scans, model_digest, EXTRAS)
    skipped = {}  # Maps the name of each existing mask to its scan.
    if skip_existing:
        existing = {scan: destinations.existing_name(scan) for scan in scans}
        skipped = {name: scan for scan, name in existing.items() if name}
        on_event(Note(f"Skipping {len(skipped)} of {len(scans)} scans, whose masks exist."))
        scans = [scan for scan in scans if not existing[scan]]

    predictions: list[Prediction] = []
    failures: dict[str, SegtrainError] = {}

    def report_progress() -> None:
        on_event(Progress("Predicting", len(predictions) + len(failures), len(scans)))

    def fail(name: str, error: SegtrainError) -> None:
        failures[name] = error
        report_progress()

    def deliver(staged: Prediction) -> Prediction:
        name = destinations.deliver(stage, staged.name)
        return replace(staged, name=name, masks=[folder / (name + end) for end in mask_endings])

    def measure_volumes(name: str, files: Sequence[Path]) -> dict[str, float]:
        """Return the class volumes, in ml, of a mask that is already in the folder."""
        needs_scan = name in skipped and files[0].suffix == ".dcm"  # A DICOM mask has no grid.
        grid_source = skipped[name].images[0] if needs_scan else files[0]
        by_class = dict(zip(labelling.names, files, strict=True))
        mask = by_class if len(set(files)) > 1 else files[0]
        labels, _ = read_prediction(mask, read_scan(grid_source), labelling, "world")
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
                report_progress()

    files = FolderFiles(folder, labelling, mask_endings, model_digest)
    volumes = {prediction.name: prediction.volumes_ml for prediction in predictions}
    masks = files.write_volumes(volumes, list(skipped), measure_volumes, on_event)
    if masks and format in ("nifti", "nrrd") and labelling.arrangement != "overlapping":
        files.write_labels(masks, on_event)
    # An existing table is always updated, because this call may have removed some of its maps.
    if uncertainty or (folder / TABLE).exists():
        table = write_uncertainty_table(folder, on_event)
        if uncertainty and table:
            on_event(Note(f"The scans are ranked in {table}, least certain first."))
    if failures:
        raise _combine_failures(failures, len(scans))
    return predictions


def _combine_failures(failures: Mapping[str, SegtrainError], count: int) -> SegtrainError:
    lines = collapse_missing_files([f"{name}: {error}" for name, error in failures.items()])
    if count > 1:
        written = count - len(failures)
        lines.insert(0, f"{len(failures)} of {count} scans failed, and {written} were written:")
    is_input = all(isinstance(error, InputError) for error in failures.values())
    return (InputError if is_input else SegtrainError)("\n- ".join(lines))
