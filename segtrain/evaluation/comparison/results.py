"""Reading what `compare` needs from a run or a validation folder, and formatting its numbers."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from segtrain.data.discovery.layouts import read_json
from segtrain.errors import InputError
from segtrain.events import OnEvent, WarningEvent
from segtrain.metrics.permutation import ALPHA
from segtrain.metrics.scores import LESION_F1, SCORES, ScoreSpec
from segtrain.metrics.summary import METRICS_FILE
from segtrain.runs.folder import Run, Status
from segtrain.runs.history import Row, read_history
from segtrain.runs.provenance import current_metrics, has_newer_checkpoint
from segtrain.runs.resuming import read_config
from segtrain.units import format_duration

COMPARABLE_SCORES = SCORES | {"lesions_f1": LESION_F1}  # by their columns in cases.csv
# These settings only say where files are kept, so they cannot change a score.
PATH_SETTINGS = ("name", "output", "engine.cache")
UNDEFINED = "-"


@dataclass(frozen=True)
class ScoredCase:
    """One case's values of the score that is being compared."""

    # By class. It is None for a class in neither mask, and left out for one that is not annotated.
    scores: Mapping[str, float | None]
    reference_ml: Mapping[str, float] = field(default_factory=dict)
    patient: str | None = None  # None if the results do not identify the patient
    was_trained_on: bool = False


@dataclass(frozen=True)
class Training:
    """How a run, with all its folds, was trained. It is empty for another tool's results."""

    settings: Mapping[str, str] = field(default_factory=dict)  # the config, by dotted key
    planned: Mapping[str, str] = field(default_factory=dict)  # the planner's decisions
    histories: Sequence[Sequence[Row]] = ()  # by fold
    steps: int | None = None
    seconds: float | None = None
    # For each held-out case, the training cases of the model that predicted it.
    trained_on: Mapping[str, frozenset[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Results:
    """The scores of one run or validation folder."""

    folder: Path
    classes: Mapping[str, frozenset[int]]  # with their values in the reference masks, if known
    cases: Mapping[str, ScoredCase]
    training: Training = Training()
    is_nnunet: bool = False
    largest_component_only: str | None = None  # the names of those classes, if recorded
    tolerance_mm: float | None = None  # of surface Dice


@dataclass(frozen=True)
class Score:
    """The score by which runs are compared, and how to print its values."""

    name: str = "dice"

    def __post_init__(self) -> None:
        if self.name not in COMPARABLE_SCORES:
            choices = ", ".join(COMPARABLE_SCORES)
            raise InputError(f"--score is {self.name!r}. Choose from {choices}.")

    @property
    def spec(self) -> ScoreSpec:
        return COMPARABLE_SCORES[self.name]

    @property
    def title(self) -> str:
        return self.spec.title

    @property
    def maximum(self) -> float:
        return 1 if self.spec.is_fraction else math.inf

    @property
    def directions(self) -> tuple[str, str]:
        """The verdicts for a decrease and for an increase."""
        if self.spec.better is None:
            return "smaller", "larger"
        return ("worse", "better") if self.spec.better == "higher" else ("better", "worse")

    def checked(self, value: float | None) -> float | None:
        """Return the value, or raise ValueError if it is out of this score's range."""
        if value is not None and not (math.isfinite(value) and 0 <= value <= self.maximum):
            raise ValueError(f"{value} is not a valid {self.name}")
        return value

    def text(self, value: float | None, sign: str = "") -> str:
        digits = 4 if self.spec.is_fraction else 2
        return UNDEFINED if value is None else f"{value:{sign}z.{digits}f}"

    def change_text(self, value: float | None) -> str:
        return self.text(value, "+")

    def interval_text(self, difference: Mapping[str, Any]) -> str:
        if not difference["interval"]:
            return UNDEFINED
        text = " to ".join(map(self.change_text, difference["interval"]))
        confidence = difference["confidence"]
        return f"{text} (only {confidence:.0%})" if confidence < 1 - ALPHA else text


def read_results(folder: Path, score: Score, on_event: OnEvent) -> Results:
    """Read the scores of a run, a cross-validation, or a folder that `validate` wrote."""
    parent = Run(folder.resolve().parent)
    if (folder / METRICS_FILE).exists():
        is_held_out = folder.resolve() == parent.validation and parent.plan.exists()
        if is_held_out and not _has_scores(parent):
            raise _no_scores_error(parent)
        results = _read_metrics(folder / METRICS_FILE, score)
        # A run's folder may also hold another tool's scores, but those come without masks.
        has_masks = folder.resolve().name.startswith("validation") and (folder / "masks").is_dir()
        is_of_parent = is_held_out or (has_masks and parent.plan.exists())
        return _with_training(results, parent, on_event) if is_of_parent else results
    run = Run(folder)
    parts = [run] if _has_scores(run) else run.planned_parts()
    scored = list(filter(_has_scores, parts))
    if not scored:
        raise _no_scores_error(run)
    warn_of_unscored(folder, [part.folder for part in parts if part not in scored], on_event)
    results = pooled(folder, [_read_metrics(part.metrics, score) for part in scored])
    return _with_training(results, run, on_event) if run.plan.exists() else results


def _has_scores(run: Run) -> bool:
    """Whether the run has up-to-date held-out scores. A damaged file is reported on reading."""
    is_stale = run.read_metrics() and not current_metrics(run)
    has_trained_since = any(map(has_newer_checkpoint, run.folds() or [run]))
    return run.metrics.exists() and not (is_stale or has_trained_since)


def pooled(folder: Path, folds: Sequence[Results]) -> Results:
    """Join the cases of several folds into one set of results."""
    cases = {name: case for fold in folds for name, case in fold.cases.items()}
    return replace(folds[0], folder=folder, cases=cases)


def warn_of_unscored(folder: Path, folds: Sequence[Path], on_event: OnEvent) -> None:
    if folds:
        names = ", ".join(fold.name for fold in folds)
        on_event(WarningEvent(f"{folder} has no scores yet for {names}, whose cases are left out."))


@contextmanager
def reading_scores(path: Path, score: Score) -> Iterator[None]:
    """Turn any error from parsing a file of scores into an `InputError`."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{path} is damaged, or does not hold each case's {score.title}. "
            "Score the masks again with `segtrain validate`."
        ) from error


def _value(scores: Mapping[str, Any], score: Score) -> float | None:
    if scores.get("outcome") == "absent":  # Its volumes are stored as 0, but are left out of means.
        return None
    if score.name == "lesions_f1":
        return score.checked(scores["lesions"]["f1"])
    return score.checked(scores[score.name])


def _read_metrics(path: Path, score: Score) -> Results:
    metrics = read_json(path)
    with reading_scores(path, score):
        # Without data.group, each case is its own group, which does not identify a patient.
        is_grouped = any(
            case.get("group", case["case"]) != case["case"] for case in metrics["cases"]
        )
        cases = {}
        for case in metrics["cases"]:
            patient = case.get("patient") or (case["group"] if is_grouped else None)
            annotated = {name: scores for name, scores in case["classes"].items() if scores}
            cases[str(case["case"])] = ScoredCase(
                scores={name: _value(scores, score) for name, scores in annotated.items()},
                reference_ml={
                    name: float(scores["truth_ml"])
                    for name, scores in annotated.items()
                    if "truth_ml" in scores
                },
                patient=None if patient is None else str(patient),
                was_trained_on=case["case"] in metrics.get("trained_on", ()),
            )
        filtered = metrics.get("largest_component_only")
        return Results(
            path.parent,
            dict.fromkeys(metrics["classes"], frozenset()),
            cases,
            largest_component_only=None if filtered is None else ", ".join(filtered) or "none",
            tolerance_mm=metrics.get("surface_tolerance_mm"),
        )


def _no_scores_error(run: Run) -> InputError:
    if run.plan.exists():
        return InputError(
            f"{run.folder} has no scores: it is unfinished, or held nothing out. Train it to its "
            "end, or score it with `segtrain validate --data` and give the folder of the results."
        )
    return InputError(
        f"{run.folder} is neither a run nor a validation folder: it has no {METRICS_FILE}. If it "
        "holds masks, score them with `segtrain validate --predictions`, and give the results' "
        "folder."
    )


def _with_training(results: Results, run: Run, on_event: OnEvent) -> Results:
    """Add to the results how the run was trained, and its classes' mask values."""
    parts = [fold for fold in run.folds() if fold.plan.exists()] or [run]
    try:
        plan = run.read_plan()
        splits = [part.read_plan().split for part in parts]
        settings = _settings(run) if run.config.exists() else {}
    except InputError as error:
        on_event(WarningEvent(f"The settings of {run.folder} are not shown: {error}"))
        return results
    statuses = [Status.read(part) for part in parts]
    trained_on: dict[str, frozenset[str]] = {}
    for split in filter(None, splits):
        trained_on |= dict.fromkeys(split.val, frozenset(split.train))
    if settings and run.folds():
        settings["data.fold"] = "each"
    training = Training(
        settings=settings,
        planned={decision.setting: decision.value for decision in plan.decisions},
        histories=[read_history(part.history) for part in parts],
        steps=sum(status.steps for status in statuses) or None,
        seconds=sum(status.seconds for status in statuses) or None,
        trained_on=trained_on,
    )
    values = {
        target.name: frozenset(source for source in target.sources if isinstance(source, int))
        for target in plan.labelling.classes
    }
    classes = {name: values.get(name, frozenset()) for name in results.classes}
    return replace(results, classes=classes, training=training)


def _settings(run: Run) -> dict[str, str]:
    """The run's config as text, by dotted key."""
    values: dict[str, object] = {}
    for name, section in read_config(run).model_dump(mode="json").items():
        if isinstance(section, dict):
            values |= {f"{name}.{key}": value for key, value in section.items()}
        else:
            values[name] = section
    return {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for key, value in values.items()
        if key not in PATH_SETTINGS
    }


def format_p_value(p: float | None) -> str:
    if p is None:
        return UNDEFINED
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def format_training(run: Mapping[str, Any]) -> str:
    if not run["steps"]:
        return UNDEFINED
    return f"{run['steps']:,} steps in {format_duration(run['seconds'] or 0)}"
