"""`segtrain validate`: scores a model, or another tool's masks, on held-out or other cases."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from segtrain.config import Config, load_config
from segtrain.dataset.case_stats import CaseStats, measure_case
from segtrain.dataset.checks import check_channels, check_reading
from segtrain.dataset.classes import (
    Classes,
    declared_classes,
    default_name,
    find_labelling,
    present_classes,
)
from segtrain.dataset.dataset_stats import mask_reading, measure_cases
from segtrain.dataset.regions import MaskReading, folded
from segtrain.discovery.cases import Case
from segtrain.discovery.finder import find_cases
from segtrain.discovery.predictions import find_predictions
from segtrain.errors import Finding, InputError, join_truncated
from segtrain.events import Note, OnEvent, WarningEvent, WarningLog, announce, log_event
from segtrain.files import safe_name
from segtrain.inference.predictor import load_models, open_device
from segtrain.inference.segmenter import Segmenter
from segtrain.inference.training_range import differences
from segtrain.io import Scan
from segtrain.io.names import volume_suffix
from segtrain.labels import LabelMap
from segtrain.model.modelfile import Model
from segtrain.plan import Labelling
from segtrain.runs.folder import Run, find_run
from segtrain.runs.resuming import stored_config
from segtrain.validation.held_out import held_out_cases, validate_run, warn_of_trained_on
from segtrain.validation.reporting import Result, publish
from segtrain.validation.scoring import CaseScorer, read_labels, unscored


def validate(
    run: str | Path | None = None,
    data: Config | str | Path | None = None,
    output: str | Path | None = None,
    *,
    predictions: str | Path | None = None,
    preview: bool = False,
    device: str = "auto",
    precision: str = "auto",
    memory: str | int = "auto",
    on_event: OnEvent = log_event,
) -> Result:
    """Score whole scans on their own grids, and write the metrics, the report and the masks.

    The cases are those that `run` held out, or those of `data` (a config or a folder; its `test`
    rows if it has any). With `predictions`, the masks in that folder are scored and no model runs.
    """
    log = WarningLog(on_event)
    config = data if data is None or isinstance(data, Config) else load_config(data)
    path = None if predictions and config and run is None else find_run(run, log)
    models = load_models(path, log) if path else []
    label = Path(predictions).resolve().name if predictions else config.name if config else None
    folder = _output_folder(path, output, label)
    if config:
        cases, labelling = _other_cases(config, models, not predictions, log)
        align = config.data.align
    else:
        assert path is not None
        cases, labelling = _own_cases(path), models[0].plan.labelling
        align = stored_config(Run(path)).data.align
    scorer = CaseScorer(labelling, align, folder, log, preview)
    if predictions:
        return _score_files(Path(predictions).expanduser(), cases, scorer, log)

    assert path is not None
    _refuse_writing_over(folder, cases)
    hardware = open_device(device, precision, memory, log)

    def make_segmenter(models: Sequence[Model]) -> Segmenter:
        return Segmenter(models, *hardware, log, scratch=folder)

    if not config:
        # With another folder for the results, the run is only read, and may be read-only.
        with Run(path).locked() if folder.resolve().parent == path.resolve() else nullcontext():
            return validate_run(Run(path), folder, make_segmenter, log, preview=preview)
    segmenter = make_segmenter(models)
    largest_only = segmenter.largest_component_only
    scores = scorer.score(cases, lambda _, scan: segmenter.segment(scan.volume), largest_only)
    examples = scorer.examples(cases, scores.final, scorer.saved)
    return publish(folder, path, labelling, scores, examples, largest_only, log)


def _score_files(masks: Path, cases: Sequence[Case], scorer: CaseScorer, log: WarningLog) -> Result:
    files = find_predictions(masks, cases, scorer.labelling)

    findings: dict[Finding, None] = {}

    def read(case: Case, scan: Scan) -> LabelMap:
        labels, warnings = read_labels(files[case.id], scan, scorer.labelling, scorer.align)
        findings.update(
            {Finding("warning", w, case=f"{case.id} in {masks}"): None for w in warnings}
        )
        return labels

    scores = scorer.score(cases, read, save=False)
    announce(findings, log)
    examples = scorer.examples(cases, scores.final, read)
    return publish(scorer.folder, None, scorer.labelling, scores, examples, (), log)


def _output_folder(run: Path | None, output: str | Path | None, label: str | None) -> Path:
    """`label` names other data or masks, whose results never replace the held-out ones."""
    home = run if run and run.is_dir() else Path()
    if output is None:
        return home / (f"validation-{safe_name(label)}" if label else "validation")
    folder = Path(output).expanduser()
    owner = Run(folder.resolve().parent)
    is_own = not label and owner.folder == home.resolve()
    if folder.resolve() == owner.validation and owner.plan.exists() and not is_own:
        raise InputError(f"{folder} holds a run's held-out results. Choose another folder with -o.")
    return folder


def _refuse_writing_over(folder: Path, cases: Sequence[Case]) -> None:
    """A data set's own masks often lie in `masks/` too, under the same names as the predictions."""
    masks = (folder / "masks").resolve()
    for path in (path for case in cases for path in case.paths):
        if masks in (path.parent.resolve(), *path.resolve().parents):
            raise InputError(
                f"the predictions would be written among the data, beside {path}. "
                "Choose another folder with -o."
            )


def _own_cases(path: Path) -> list[Case]:
    if cases := path.is_dir() and held_out_cases(Run(path)):
        return cases
    cause = "held nothing out" if path.is_dir() else "is a model file, which names no cases"
    raise InputError(f"{path} {cause}. Give the data to score with --data.")


def _other_cases(
    config: Config, models: Sequence[Model], model_runs: bool, log: WarningLog
) -> tuple[list[Case], Labelling]:
    """The cases, all read once so that every problem is known before the first is scored."""
    dataset = find_cases(config.data)
    cases = [case for case in dataset.cases if case.split == "test"] or list(dataset.cases)
    declared, reading = declared_classes(config.data, dataset), mask_reading(config, dataset)
    if models:
        labelling = _in_this_data(models[0].plan.labelling, declared or {}, reading.ignore, cases)
        reading = MaskReading.for_classes(labelling, config.data.align)
        _warn_of_other_names(labelling, declared or {}, log)
    if model_runs:
        channels = [channel.name for channel in models[0].plan.preprocessing.channels]
        cases = _with_channels_in_order(cases, dataset.channels, channels, log)
    unlike: dict[str, list[str]] = {}

    def measure_and_compare(case: Case) -> CaseStats:
        stats, scan, _ = measure_case(case, reading)
        if model_runs and len(stats.channels) == len(channels):
            modalities = [channel.modality for channel in stats.channels]
            unlike[case.id] = list(differences(scan.volume, modalities, models[0].plan))
        return stats

    case_stats, findings = measure_cases(cases, measure_and_compare, log)
    if model_runs:
        findings += check_channels(case_stats, len(channels))
    announce([*dataset.findings, *findings, *check_reading(case_stats)], log)
    if not models:
        labelling = find_labelling(declared, reading.ignore, case_stats.values())[0]

    if unwanted := {source for stats in case_stats.values() for source, _ in stats.unwanted}:
        log(WarningEvent(unscored(unwanted)))
    if not any(present_classes(stats, labelling) for stats in case_stats.values()):
        log(
            WarningEvent(
                "No mask holds any of the classes. Give their values or names in data.classes."
            )
        )
    if odd := [case.id for case in cases if unlike.get(case.id)]:
        log(
            WarningEvent(
                f"{len(odd)} of these {len(cases)} scans are unlike the training scans "
                f"({join_truncated(odd)}). As for {odd[0]}, {'; '.join(unlike[odd[0]])}."
            )
        )
    trained_on = frozenset().union(*(model.trained_on for model in models if model_runs))
    seen = [case for case, stats in case_stats.items() if stats.image_digest in trained_on]
    warn_of_trained_on(seen, len(cases), log)
    return cases, labelling


def _with_channels_in_order(
    cases: list[Case], given: Sequence[str], wanted: Sequence[str], on_event: OnEvent
) -> list[Case]:
    """Channels that have the model's names are matched by name, and any others by position."""
    ours, theirs = ([name.casefold() for name in names] for names in (given, wanted))
    if ours == theirs or sorted(ours) != sorted(theirs) or len(set(ours)) < len(ours):
        return cases
    if any(len(case.images) != len(ours) for case in cases):
        raise InputError(
            f"the data's files hold the channels {join_truncated(given)}, "
            "and the model takes them as "
            f"{join_truncated(wanted)}. Save them in that order, or as a file each."
        )
    on_event(Note(f"Taking the channels in the model's order: {join_truncated(wanted)}."))
    return [replace(c, images=tuple(c.images[ours.index(n)] for n in theirs)) for c in cases]


def _in_this_data(
    labelling: Labelling, declared: Classes, ignore: int | None, cases: Sequence[Case]
) -> Labelling:
    """The model's classes. Where the data declares one of the same name, its values are used."""
    by_name = {folded([name]): tuple(sources) for name, sources in declared.items()}
    matched = [by_name.get(folded([name]), ()) for name in labelling.names]
    is_exclusive = labelling.arrangement == "exclusive"
    taken = {source for sources in matched for source in sources if is_exclusive}
    holds_values = any(isinstance(c.labels, Path) and volume_suffix(c.labels) for c in cases)
    classes = []
    for number, target in enumerate(labelling.classes):
        own = [*target.sources, target.name]
        if holds_values and all(isinstance(source, str) for source in own):
            own += labelling.values_of(number)
        sources = matched[number] or tuple(source for source in own if source not in taken)
        classes.append(target.replace(sources=sources))
    return labelling.replace(
        classes=tuple(classes), ignore=labelling.ignore if ignore is None else ignore
    )


def _warn_of_other_names(labelling: Labelling, declared: Classes, on_event: OnEvent) -> None:
    """Value 1 is the liver in one data set and the spleen in the next."""
    names = folded(labelling.names)
    pairs = [
        f"{name} as the model's {target.name}"
        for target in labelling.classes
        for name, sources in declared.items()
        if set(sources) == set(target.sources) - {target.name}
        and not folded([name]) & names
        and target.name != default_name(target.value)
    ]
    if pairs:
        remedy = "If they are not the same, give the model's names in data.classes."
        on_event(WarningEvent(f"Scoring the data's {join_truncated(pairs)}, by value. {remedy}"))
