"""The cases and classes that all runs have scored, and which cases are of one patient."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from segtrain.comparison.permutation import Floats
from segtrain.comparison.results import Results
from segtrain.discovery.hints import patients_by_name
from segtrain.errors import InputError, join_truncated
from segtrain.events import Note, OnEvent, WarningEvent

SAME_VOLUME = 1e-3  # Headers round a spacing.
LISTED = 5
SCORE_AGAIN = "on the same data with `segtrain validate --data`, and --predictions for masks."

Runs = Mapping[str, Results]  # by name; the first is the baseline


@dataclass(frozen=True)
class PairedScores:
    cases: list[str]
    classes: list[str]
    patients: list[int]  # a number for each case
    dice: Floats  # (run, case, class); NaN where there is no score


def pair_scores(runs: Runs, on_event: OnEvent) -> PairedScores:
    cases, classes = _common_cases(runs, on_event), _common_classes(runs, on_event)
    dice = _dice(runs, cases, classes, on_event)
    _warn_of_other_references(runs, cases, classes, on_event)
    for name, run in runs.items():
        if seen := [case for case in cases if run.cases[case].was_trained_on]:
            found = f"{name} was trained on {len(seen)} of these cases"
            harm = "which favours a model that learned them by heart"
            on_event(WarningEvent(f"{found} ({join_truncated(seen, LISTED)}), {harm}."))
    return PairedScores(cases, classes, _patients(runs, cases, on_event), dice)


def _common_cases(runs: Runs, on_event: OnEvent) -> list[str]:
    cases, rests = _common({name: run.cases for name, run in runs.items()})
    if not cases:
        raise InputError(
            f"the runs have no case in common: {rests}. Train them with one data.split_seed and "
            f"data.fold, or with --cv. Or score them {SCORE_AGAIN}"
        )
    if rests:
        found = "The runs are on different splits, and are compared on their common cases"
        on_event(WarningEvent(f"{found} ({len(cases)}). Beside those, {rests}."))
    else:
        _warn_of_other_training_cases(runs, on_event)
    return sorted(cases)


def _common_classes(runs: Runs, on_event: OnEvent) -> list[str]:
    classes, rests = _common({name: run.classes for name, run in runs.items()})
    if not classes:
        raise InputError(f"the runs have no class in common: {rests}. Score them {SCORE_AGAIN}")
    if rests:
        found = f"The runs are compared on their common classes ({len(classes)})"
        on_event(WarningEvent(f"{found}. Beside those, {rests}."))
    return classes


def _common(by_run: Mapping[str, Collection[str]]) -> tuple[list[str], str]:
    """What every run has, and in words what else each has."""
    first, *later = by_run.values()
    shared = set(first).intersection(*later)
    rests = {run: [item for item in own if item not in shared] for run, own in by_run.items()}
    words = (f"{run} has {join_truncated(own, LISTED)}" for run, own in rests.items() if own)
    return [item for item in first if item in shared], "; ".join(words)


def _dice(runs: Runs, cases: list[str], classes: list[str], on_event: OnEvent) -> Floats:
    """A class that any run takes as not drawn in a case is left out there for them all."""
    dice, dropped = np.full((len(runs), len(cases), len(classes)), np.nan), []
    for row, case in enumerate(cases):
        scores = [run.cases[case].dice for run in runs.values()]
        for column, name in enumerate(classes):
            if all(name in own for own in scores):
                dice[:, row, column] = [own[name] for own in scores]
            elif any(own.get(name) is not None for own in scores):
                dropped.append(f"{name} in {case}")
    if dropped:
        on_event(
            WarningEvent(
                "What one run takes as not drawn is left out of every run's scores: "
                f"{join_truncated(dropped, LISTED)}."
            )
        )
    return dice


def _warn_of_other_training_cases(runs: Runs, on_event: OnEvent) -> None:
    """Two cross-validations score the same cases, whatever their folds."""
    known = {name: run.training.trained_on for name, run in runs.items() if run.training.trained_on}
    first = next(iter(known), "")
    if others := [name for name, own in known.items() if own != known[first]]:
        on_event(
            WarningEvent(
                f"The runs are on different splits: {first} was trained on other cases than "
                f"{join_truncated(others)}, which may be part of any difference. For the same "
                "folds, give them one data.split_seed."
            )
        )


def _warn_of_other_references(
    runs: Runs, cases: list[str], classes: list[str], on_event: OnEvent
) -> None:
    def differs(case: str, name: str) -> bool:
        known = (run.cases[case].reference_ml for run in runs.values())
        volumes = [own[name] for own in known if name in own] or [0]
        return not math.isclose(min(volumes), max(volumes), rel_tol=SAME_VOLUME)

    if unlike := [case for case in cases if any(differs(case, name) for name in classes)]:
        on_event(
            WarningEvent(
                "The runs were scored against different reference masks of "
                f"{join_truncated(unlike, LISTED)}. Check that these are the same scans, and "
                "validate the runs again on one set of masks."
            )
        )


def _patients(runs: Runs, cases: list[str], on_event: OnEvent) -> list[int]:
    """Cases are of one patient if any run says so."""
    numbers = np.arange(len(cases))
    for run in runs.values():
        first_rows: dict[str, int] = {}
        for row, case in enumerate(cases):
            if (patient := run.cases[case].patient) is not None:
                numbers[numbers == numbers[row]] = numbers[first_rows.setdefault(patient, row)]
    if not any(run.cases[case].patient for run in runs.values() for case in cases):
        _say_that_cases_are_patients(cases, on_event)
    return list(map(int, numbers))


def _say_that_cases_are_patients(cases: list[str], on_event: OnEvent) -> None:
    found = "No run says who the patients are, so each case counts as one"
    remedy = "If a patient has several scans, p is too small: set data.group."
    if seeming := set(patients_by_name({case: case for case in cases}).values()):
        hint = f"their names suggest {len(seeming)} and not {len(cases)}"
        on_event(WarningEvent(f"{found}, though {hint}. {remedy}"))
    else:
        on_event(Note(f"{found}. {remedy}"))
