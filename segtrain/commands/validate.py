"""`segtrain validate`: scores a model, or another tool's masks, on held-out or other cases."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from segtrain.config import Config, load_config
from segtrain.data.discovery.cases import Case
from segtrain.errors import InputError
from segtrain.evaluation.held_out import held_out_evaluation, require_held_out_cases
from segtrain.evaluation.other_data import other_data_evaluation
from segtrain.evaluation.results import Destination, Result, evaluate, result_files
from segtrain.evaluation.scoring import MASKS, ScoreOptions
from segtrain.events import OnEvent, WarningLog, log_event
from segtrain.files import safe_name
from segtrain.inference.ensemble import require_compatible_plans
from segtrain.inference.postprocessing import classes_to_filter
from segtrain.inference.predictor import Runs, find_runs, open_device, read_model_files
from segtrain.inference.segmenter import InferenceOptions, Segmenter
from segtrain.metrics.scores import SURFACE_TOLERANCE_MM
from segtrain.model.model_file import ModelFile
from segtrain.outputs import check_folder, origin_of_folders
from segtrain.plan import Overlap, Postprocess
from segtrain.runs.folder import Run
from segtrain.runs.resuming import stored_config


def validate(
    run: Runs = None,
    data: Config | str | Path | None = None,
    output: str | Path | None = None,
    *,
    predictions: str | Path | None = None,
    by: str | None = None,
    tolerance: float = SURFACE_TOLERANCE_MM,
    tta: bool = False,
    overlap: Overlap = "auto",
    postprocess: Postprocess = "auto",
    preview: bool = False,
    device: str = "auto",
    precision: str = "auto",
    memory: str | int = "auto",
    trust_code: bool = False,
    on_event: OnEvent = log_event,
) -> Result:
    """Score whole scans on their own grids, and write the masks, the metrics and a report.

    Args:
        run: A run folder or a model file, or a list of them for an ensemble. Default: the newest
            run under ./runs. None is needed if both `data` and `predictions` are given.
        data: A config or a data folder. Its test cases are scored, or all its cases if it has
            none. Default: the cases that `run` held out.
        output: The folder for the results. Default: `RUN/validation`, with a suffix for other
            data, masks or prediction options.
        predictions: A folder of masks, from any tool, to score instead of predicting.
        by: A table column or pattern field, such as `site`. Each of its values also gets scores.
        tolerance: The tolerance of surface Dice, in mm.
        tta: As in `predict`.
        overlap: As in `predict`.
        postprocess: As in `predict`. `largest` also applies to the masks in `predictions`.
        preview: Also draw each case, in `previews/`.
        device: As in `predict`.
        precision: As in `predict`.
        memory: As in `predict`.
        trust_code: As in `predict`.
        on_event: Called with each `Event`. By default, notes and warnings are logged.

    Returns:
        A `Result` with the metrics and the folder that they were written to.

    Raises:
        SegtrainError: An argument, the model or the data is invalid, or there are no cases to
            score.

    Example:
        >>> result = segtrain.validate("runs/demo", output="scores", tolerance=1.0)
        >>> 0 <= result.mean_dice <= 1
        True
        >>> (result.folder / "report.html").exists()
        True
    """
    log = WarningLog(on_event)
    options = ScoreOptions(tolerance, by, preview)
    inference = InferenceOptions(tta, overlap, postprocess)
    if predictions and (tta or overlap != "auto"):
        raise InputError(
            "--tta and --overlap change how a model predicts, but with --predictions no model "
            "runs. Leave them out."
        )
    config = data if data is None or isinstance(data, Config) else load_config(data)
    masks = Path(predictions).expanduser() if predictions else None
    paths = [] if masks and config and not run else find_runs(run, log)
    only_run = paths[0] if len(paths) == 1 else None  # An ensemble's results belong to no run.
    runs = [Run(path) for path in paths]
    models = read_model_files(paths, log) if paths else []
    predicting = [] if masks else models
    require_compatible_plans([model.plan for model in predicting])
    for model in predicting:
        model.refuse_untrusted(trust_code)
    lacks_folds = len(models) < sum(len(member.planned_parts()) for member in runs)
    is_unfinished = not masks and (lacks_folds or any(model.unfinished for model in models))
    suffix = _folder_suffix(paths, masks, config, is_unfinished, inference)
    folder = _output_folder(only_run, output, suffix)
    check_folder(folder)

    if config:
        evaluation, loaded = other_data_evaluation(config, models, not masks, log)
    else:
        for member in runs:
            require_held_out_cases(member, "Give the data to score with --data.")
        evaluation = held_out_evaluation(runs, models, log)
        loaded = None
        config = stored_config(runs[0])
    by_case = {} if masks else evaluation.models
    evaluation = replace(evaluation, options=options, models=by_case, inference=inference)
    options.values_of(evaluation.cases)  # A mistyped column is refused before any prediction.
    class_count = len(evaluation.reader.labelling.classes)
    largest_only = classes_to_filter(postprocess, class_count, [model.plan for model in predicting])

    def make_segmenter(files: Sequence[ModelFile]) -> Segmenter:
        built = [file.load(trust_code, log) for file in files]
        return Segmenter(built, *hardware, log, inference, scratch=check_folder(folder))

    if masks:
        predict = evaluation.from_external_masks(masks)
    else:
        _refuse_writing_among_data(folder, evaluation.cases)
        hardware = open_device(device, precision, memory, log)
        predict = evaluation.from_models(make_segmenter)

    # The run is locked only to update its validation folder. Otherwise it is only read, so it may
    # be read-only or still in training.
    updates_run = only_run and not suffix and folder.resolve() == runs[0].validation.resolve()
    if updates_run:
        destination = replace(Destination.own(runs[0]), folder=folder)
    else:
        sources: list[Path | None] = [*paths] or [None]
        sources += [config.data.root, config.data.table, masks]
        origin = origin_of_folders(
            sources, folder, config.data.images, config.data.labels, not data
        )
        files = result_files(origin, has_masks=not masks)
        fallback = folder if output is None else folder / "validation"
        chosen = files.choose(folder, fallback, log, evaluation.file_names())
        destination = Destination(None if masks else only_run, chosen, files)
    with runs[0].locked(log) if updates_run else nullcontext():
        return evaluate(evaluation, predict, destination, largest_only, loaded)


def _folder_suffix(
    runs: Sequence[Path],
    masks: Path | None,
    config: Config | None,
    is_unfinished: bool,
    inference: InferenceOptions,
) -> str:
    """Name what differs from a run's default validation, or return "" if nothing does."""
    parts = ["+".join(run.resolve().name for run in runs)] if len(runs) > 1 else []
    if masks:
        parts.append(masks.resolve().name)
    elif config and config.name:
        parts.append(config.name)
    if is_unfinished:
        parts.append("unfinished")
    return "-".join([*parts, *inference.changes()])


def _output_folder(run: Path | None, output: str | Path | None, suffix: str) -> Path:
    """Choose the results' folder. Results with a `suffix` never replace a run's held-out ones."""
    home = run if run and run.is_dir() else Path()
    if output is None:
        return home / (f"validation-{safe_name(suffix)}" if suffix else "validation")
    folder = Path(output).expanduser()
    owner = Run(folder.resolve().parent)
    is_default = not suffix and owner.folder == home.resolve()
    if folder.resolve() == owner.validation and owner.plan.exists() and not is_default:
        raise InputError(f"{folder} holds a run's held-out results. Choose another folder with -o.")
    return folder


def _refuse_writing_among_data(folder: Path, cases: Sequence[Case]) -> None:
    """Protect reference masks, which are often in `masks/` too, with the predictions' names."""
    masks = (folder / MASKS).resolve()
    for path in (path for case in cases for path in case.paths):
        if masks in (path.parent.resolve(), *path.resolve().parents):
            raise InputError(
                f"the predictions would be written among the data, beside {path}. "
                "Choose another folder with -o."
            )
