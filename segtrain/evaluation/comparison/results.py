"""What a run or a validation folder has to compare: its scores, and how it was trained.

The score that runs are compared by, and its numbers as text for the page and the terminal.
"""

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
from segtrain.report.html import SCORE_TITLES, has_unit
from segtrain.runs.folder import Run, Status
from segtrain.runs.history import Row, read_history
from segtrain.runs.provenance import current_metrics, has_newer_checkpoint
from segtrain.runs.resuming import read_config
from segtrain.units import format_duration

METRICS = "metrics.json"
# These say where things are kept, and cannot change a score.
PLACES = ("name", "output", "engine.cache")

UNDEFINED = "-"


@dataclass(frozen=True)
class ScoredCase:
    # A class that was not drawn in the case is left out. One that neither mask holds is None.
    scores: Mapping[str, float | None]
    reference_ml: Mapping[str, float] = field(default_factory=dict)
    patient: str | None = None  # where the results say
    was_trained_on: bool = False


@dataclass(frozen=True)
class Training:
    """How a run, with all its folds, was trained. It is empty for another tool's results."""

    settings: Mapping[str, str] = field(default_factory=dict)  # the config, by dotted key
    planned: Mapping[str, str] = field(default_factory=dict)
    histories: Sequence[Sequence[Row]] = ()  # by fold
    steps: int | None = None
    seconds: float | None = None
    trained_on: Mapping[str, frozenset[str]] = field(default_factory=dict)  # by held-out case


@dataclass(frozen=True)
class Results:
    folder: Path
    classes: Mapping[str, frozenset[int]]  # with their values in the reference masks, if known
    cases: Mapping[str, ScoredCase]
    training: Training = Training()
    is_nnunet: bool = False
    largest_component_only: str | None = None  # the classes, where the results say
    tolerance_mm: float | None = None  # of surface Dice


@dataclass(frozen=True)
class Score:
    name: str = "dice"  # a column of cases.csv

    def __post_init__(self) -> None:
        if self.name not in SCORE_TITLES:
            raise InputError(f"--score is {self.name!r}. Choose from {', '.join(SCORE_TITLES)}.")

    @property
    def title(self) -> str:
        return SCORE_TITLES[self.name]

    @property
    def most(self) -> float:
        return math.inf if has_unit(self.name) else 1

    @property
    def perfect(self) -> float:
        """What a mask that is rightly empty would score."""
        return 0 if has_unit(self.name) else 1

    @property
    def directions(self) -> tuple[str, str]:
        """What a fall is called, and what a rise is."""
        if self.name in ("truth_ml", "predicted_ml"):
            return "smaller", "larger"
        return ("better", "worse") if has_unit(self.name) else ("worse", "better")

    def checked(self, value: float | None) -> float | None:
        if value is not None and not (math.isfinite(value) and 0 <= value <= self.most):
            raise ValueError(f"{value} is no {self.name}")
        return value

    def text(self, value: float | None, sign: str = "") -> str:
        digits = 2 if has_unit(self.name) else 4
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
    """Of a run, a cross-validation, or a folder that `validate` wrote."""
    owner = Run(folder.resolve().parent)
    is_held_out = folder.resolve() == owner.validation and owner.plan.exists()
    if (folder / METRICS).exists():
        if is_held_out and not _has_scores(owner):
            raise _no_scores(owner)
        results = _read_metrics(folder / METRICS, score)
        # A run's folder may hold another tool's scores too. Only its own come with masks.
        has_masks = folder.resolve().name.startswith("validation") and (folder / "masks").is_dir()
        is_own = is_held_out or (has_masks and owner.plan.exists())
        return _with_training(results, owner, on_event) if is_own else results
    run = Run(folder)
    parts = [run] if _has_scores(run) else run.planned_parts()
    scored = list(filter(_has_scores, parts))
    if not scored:
        raise _no_scores(run)
    warn_of_unscored(folder, [part.folder for part in parts if part not in scored], on_event)
    results = pooled(folder, [_read_metrics(part.metrics, score) for part in scored])
    return _with_training(results, run, on_event) if run.plan.exists() else results


def _has_scores(run: Run) -> bool:
    """Whether it has held-out scores of its training as it stands. Damage is reported later."""
    is_stale = run.read_metrics() and not current_metrics(run)
    has_gone_on = any(map(has_newer_checkpoint, run.folds() or [run]))
    return run.metrics.exists() and not (is_stale or has_gone_on)


def pooled(folder: Path, folds: Sequence[Results]) -> Results:
    cases = {name: case for fold in folds for name, case in fold.cases.items()}
    return replace(folds[0], folder=folder, cases=cases)


def warn_of_unscored(folder: Path, folds: Sequence[Path], on_event: OnEvent) -> None:
    if folds:
        names = ", ".join(fold.name for fold in folds)
        on_event(WarningEvent(f"{folder} has no scores yet for {names}, whose cases are left out."))


@contextmanager
def reading_scores(path: Path, score: Score) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{path} is damaged, or does not hold each case's {score.title}. "
            "Score the masks again with `segtrain validate`."
        ) from error


def _value(scores: Mapping[str, Any], score: Score) -> float | None:
    if scores.get("outcome") == "absent":  # Its volumes of 0 take no part in a mean.
        return None
    is_of_lesions = score.name == "lesions_f1"
    return score.checked(scores["lesions"]["f1"] if is_of_lesions else scores[score.name])


def _read_metrics(path: Path, score: Score) -> Results:
    metrics, cases = read_json(path), {}
    with reading_scores(path, score):
        # With no data.group, each case is a group by itself, which says nothing of its patient.
        is_grouped = any(
            case.get("group", case["case"]) != case["case"] for case in metrics["cases"]
        )
        for case in metrics["cases"]:
            patient = case.get("patient") or (case["group"] if is_grouped else None)
            drawn = {name: own for name, own in case["classes"].items() if own}
            cases[str(case["case"])] = ScoredCase(
                {name: _value(own, score) for name, own in drawn.items()},
                {name: float(s["truth_ml"]) for name, s in drawn.items() if "truth_ml" in s},
                None if patient is None else str(patient),
                case["case"] in metrics.get("trained_on", ()),
            )
        results = Results(path.parent, dict.fromkeys(metrics["classes"], frozenset()), cases)
        results = replace(results, tolerance_mm=metrics.get("surface_tolerance_mm"))
        filtered = metrics.get("largest_component_only")
        if filtered is None:
            return results
        return replace(results, largest_component_only=", ".join(filtered) or "none")


def _no_scores(run: Run) -> InputError:
    if run.plan.exists():
        return InputError(
            f"{run.folder} has no scores: it is unfinished, or held nothing out. Train it to its "
            "end, or score it with `segtrain validate --data` and give the folder of the results."
        )
    return InputError(
        f"{run.folder} is neither a run nor a validation folder: it has no {METRICS}. If it holds "
        "masks, score them with `segtrain validate --predictions`, and give the results' folder."
    )


def _with_training(results: Results, run: Run, on_event: OnEvent) -> Results:
    parts = [fold for fold in run.folds() if fold.plan.exists()] or [run]
    try:
        plan, splits = run.read_plan(), [part.read_plan().split for part in parts]
        settings = _settings(run) if run.config.exists() else {}
    except InputError as error:
        on_event(WarningEvent(f"The settings of {run.folder} are not shown: {error}"))
        return results
    statuses = [Status.read(part) for part in parts]
    trained_on: dict[str, frozenset[str]] = {}
    for split in filter(None, splits):
        trained_on |= dict.fromkeys(split.val, frozenset(split.train))
    training = Training(
        settings=settings | ({"data.fold": "each"} if settings and run.folds() else {}),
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
    values: dict[str, object] = {}
    for name, own in read_config(run).model_dump(mode="json").items():
        if isinstance(own, dict):
            values |= {f"{name}.{key}": value for key, value in own.items()}
        else:
            values[name] = own
    return {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for key, value in values.items()
        if key not in PLACES
    }


def p_text(p: float | None) -> str:
    if p is None:
        return UNDEFINED
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def training_text(run: Mapping[str, Any]) -> str:
    if not run["steps"]:
        return UNDEFINED
    return f"{run['steps']:,} steps in {format_duration(run['seconds'] or 0)}"
