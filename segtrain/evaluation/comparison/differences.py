"""Pairing the runs' scores by case and class, and testing each later run against the first."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np

from segtrain.data.discovery.patients import patients_of_ids
from segtrain.errors import InputError, join_truncated
from segtrain.evaluation.comparison.results import Results, Score
from segtrain.events import Note, OnEvent, WarningEvent, WarningLog
from segtrain.metrics.masks import Floats
from segtrain.metrics.permutation import (
    ALPHA,
    ENOUGH_PATIENTS,
    Difference,
    holm,
    mean_score,
    paired_difference,
)
from segtrain.metrics.summary import statistics_of

FORMAT_VERSION = 1
CHANGED_CASES = 5  # listed in each direction
MAX_LISTED = 5  # names in a message
VOLUME_TOLERANCE = 1e-3  # relative, because headers round their spacing
SCORE_AGAIN = "on the same data with `segtrain validate --data`, and --predictions for masks."

Runs = Mapping[str, Results]  # by name; the first is the baseline
Json = dict[str, Any]


@dataclass(frozen=True)
class _PairedScores:
    """The scores of the cases and classes that all the runs have in common."""

    cases: list[str]
    classes: list[str]
    patients: list[int]  # each case's patient number
    scores: Floats  # (run, case, class); NaN where there is no score


def compare_runs(runs: Runs, score: Score, log: WarningLog) -> Json:
    """Test each later run against the first, and return the content of comparison.json."""
    if score.spec.uses_tolerance and len({run.tolerance_mm for run in runs.values()}) > 1:
        tolerances = ", ".join(f"{name} {run.tolerance_mm} mm" for name, run in runs.items())
        raise InputError(
            f"the runs' {score.title} has different tolerances: {tolerances}. Score them again "
            "with one `segtrain validate --tolerance`."
        )
    cases = _common_cases(runs, log)
    classes = _common_classes(runs, log)
    cases = _comparable_cases(runs, cases, classes, log)
    scores = _score_array(runs, cases, classes, log)
    paired = _PairedScores(cases, classes, _patient_numbers(runs, cases, log), scores)
    first_name, *later_names = runs
    first, *later_runs = paired.scores
    test = partial(paired_difference, patients=paired.patients, max_difference=score.maximum)
    overall = _with_verdicts([test(first, later) for later in later_runs], score)
    # The tests of all runs and classes are corrected together, as one family.
    class_tests = [
        test(first[:, [column]], later[:, [column]])
        for later in later_runs
        for column in range(len(paired.classes))
    ]
    by_class = iter(_with_verdicts(class_tests, score))
    differences = [
        {
            "run": name,
            "against": first_name,
            **result,
            "classes": {class_name: next(by_class) for class_name in paired.classes},
            "changed_most": _changed_most(paired, later, score),
        }
        for name, later, result in zip(later_names, later_runs, overall, strict=True)
    ]
    _warn_of_few_patients(differences, log)
    return {
        "format_version": FORMAT_VERSION,
        "score": score.name,
        "cases": paired.cases,
        "patients": len(set(paired.patients)),
        "classes": paired.classes,
        "correction": "holm",
        "runs": _describe_runs(runs, paired, score),
        "differences": differences,
        "warnings": log.warnings,
    }


def _common_cases(runs: Runs, on_event: OnEvent) -> list[str]:
    cases, extras = _common({name: run.cases for name, run in runs.items()})
    if not cases:
        raise InputError(
            f"the runs have no case in common: {extras}. Train them with one data.split_seed and "
            f"data.fold, or with --cv. Or score them {SCORE_AGAIN}"
        )
    if extras:
        problem = "The runs are on different splits, and are compared on their common cases"
        on_event(WarningEvent(f"{problem} ({len(cases)}). Besides those, {extras}."))
    else:
        _warn_of_different_training_cases(runs, on_event)
    return sorted(cases)


def _common_classes(runs: Runs, on_event: OnEvent) -> list[str]:
    classes, extras = _common({name: run.classes for name, run in runs.items()})
    if not classes:
        raise InputError(f"the runs have no class in common: {extras}. Score them {SCORE_AGAIN}")
    if extras:
        problem = f"The runs are compared on their common classes ({len(classes)})"
        on_event(WarningEvent(f"{problem}. Besides those, {extras}."))
    return classes


def _common(by_run: Mapping[str, Collection[str]]) -> tuple[list[str], str]:
    """Return the items that every run has, and a phrase that lists each run's other items."""
    first, *later = by_run.values()
    shared = set(first).intersection(*later)
    phrases = []
    for run, items in by_run.items():
        extras = [item for item in items if item not in shared]
        if extras:
            phrases.append(f"{run} has {join_truncated(extras, MAX_LISTED)}")
    return [item for item in first if item in shared], "; ".join(phrases)


def _warn_of_different_training_cases(runs: Runs, on_event: OnEvent) -> None:
    """Two cross-validations score the same cases even if their folds differ, so check those."""
    known = {name: run.training.trained_on for name, run in runs.items() if run.training.trained_on}
    first = next(iter(known), "")
    others = [name for name, trained_on in known.items() if trained_on != known[first]]
    if others:
        on_event(
            WarningEvent(
                f"The runs are on different splits: {first} was trained on other cases than "
                f"{join_truncated(others)}, which may explain part of any difference. For the same "
                "folds, give them one data.split_seed."
            )
        )


def _comparable_cases(
    runs: Runs, cases: list[str], classes: list[str], on_event: OnEvent
) -> list[str]:
    """Leave out the cases that a run was trained on, or whose reference differs between runs."""

    def reference_differs(case: str, class_name: str) -> bool:
        by_run = (run.cases[case].reference_ml for run in runs.values())
        volumes = [by_class[class_name] for by_class in by_run if class_name in by_class] or [0]
        return not math.isclose(min(volumes), max(volumes), rel_tol=VOLUME_TOLERANCE)

    changed = [case for case in cases if any(reference_differs(case, name) for name in classes)]
    excluded = {"the runs were scored against different reference masks of": changed}
    for name, run in runs.items():
        excluded[f"{name} was trained on"] = [c for c in cases if run.cases[c].was_trained_on]
    reasons = "; ".join(
        f"{reason} {join_truncated(ids, MAX_LISTED)}" for reason, ids in excluded.items() if ids
    )
    kept = sorted(set(cases).difference(*excluded.values()))
    if not kept:
        raise InputError(
            f"no case is left to compare, as {reasons}. Score the runs on cases that none was "
            f"trained on, and {SCORE_AGAIN}"
        )
    if reasons:
        count = f"{len(kept)} of {len(cases)}"
        on_event(WarningEvent(f"Only {count} cases are compared, as {reasons}."))
    return kept


def _score_array(runs: Runs, cases: list[str], classes: list[str], on_event: OnEvent) -> Floats:
    """The scores (run, case, class). A class that is unannotated for one run is NaN for all."""
    values = np.full((len(runs), len(cases), len(classes)), np.nan)
    dropped = []
    for row, case in enumerate(cases):
        by_run = [run.cases[case].scores for run in runs.values()]
        for column, name in enumerate(classes):
            if all(name in scores for scores in by_run):
                values[:, row, column] = [scores[name] for scores in by_run]
            elif any(scores.get(name) is not None for scores in by_run):
                dropped.append(f"{name} in {case}")
    if dropped:
        problem = "Classes that one run treats as not annotated are left out of every run's scores"
        on_event(WarningEvent(f"{problem}: {join_truncated(dropped, MAX_LISTED)}."))
    return values


def _patient_numbers(runs: Runs, cases: list[str], on_event: OnEvent) -> list[int]:
    """Number the patients. Two cases share a number if any run says that they share a patient.

    If no run identifies patients, they are inferred from the case ids.
    """
    assignments: list[Mapping[str, str | None]] = [
        {case: run.cases[case].patient for case in cases} for run in runs.values()
    ]
    if not any(any(patients.values()) for patients in assignments):
        assignments = [patients_of_ids(cases)]
        count = len(set(assignments[0].values()))
        on_event(Note(f"No run says who the patients are. By the cases' names, there are {count}."))
    numbers = np.arange(len(cases))
    for patients in assignments:
        first_rows: dict[str, int] = {}
        for row, case in enumerate(cases):
            patient = patients[case]
            if patient is not None:
                first_row = first_rows.setdefault(patient, row)
                numbers[numbers == numbers[row]] = numbers[first_row]
    return list(map(int, numbers))


def _mean_keys(mean: float | None, score: Score) -> Json:
    """The JSON keys for a mean. Dice is also given as `mean_dice`, as in metrics.json."""
    return {"mean": mean, "mean_dice": mean} if score.name == "dice" else {"mean": mean}


def _with_verdicts(family: Sequence[Difference], score: Score) -> list[Json]:
    """Convert a family of tests to JSON, adding their corrected p-values and verdicts."""
    corrected = holm([difference.p for difference in family])
    tests = sum(p is not None for p in corrected)
    return [
        asdict(difference)
        | _mean_keys(difference.mean, score)
        | {"p_corrected": p, "verdict": _verdict(difference, p, tests, score)}
        for difference, p in zip(family, corrected, strict=True)
    ]


def _verdict(difference: Difference, p_corrected: float | None, tests: int, score: Score) -> str:
    if difference.mean is None or p_corrected is None:
        return "no score"
    if p_corrected <= ALPHA:
        return score.directions[difference.mean > 0]
    smallest_possible_p = 2 * 0.5**difference.patients
    return "too few patients" if tests * smallest_possible_p > ALPHA else "not shown"


def _warn_of_few_patients(differences: Sequence[Json], log: WarningLog) -> None:
    patients = min(difference["patients"] for difference in differences)
    rare_classes = dict.fromkeys(
        f"{name} ({result['patients']})"
        for difference in differences
        for name, result in difference["classes"].items()
        if 0 < result["patients"] < ENOUGH_PATIENTS
    )
    if patients < ENOUGH_PATIENTS:
        detail = f"({patients})"
    elif rare_classes:
        detail = f"for {join_truncated(rare_classes)}"
    else:
        return
    log(
        WarningEvent(
            f"There are too few patients {detail} to show a difference: it takes "
            f"{ENOUGH_PATIENTS} for p to reach {ALPHA}, and for a 95% interval. "
            "Train with --cv, which scores every patient."
        )
    )


def _changed_most(paired: _PairedScores, later: Floats, score: Score) -> list[Json]:
    """The cases whose mean score fell or rose most from the first run, in order of change."""
    first = paired.scores[0]
    # A correctly empty prediction has no score, so it is ranked as if it had the best one.
    perfect = 1 if score.spec.better == "higher" else 0
    changes: list[Json] = []
    for row, case in enumerate(paired.cases):
        before, after = mean_score(first[[row]]), mean_score(later[[row]])
        change = (perfect if after is None else after) - (perfect if before is None else before)
        by_class = np.nan_to_num(later[row], nan=perfect) - np.nan_to_num(first[row], nan=perfect)
        name = paired.classes[np.argmax(by_class * np.sign(change))]
        changes.append(
            {"case": case, "first": before, "later": after, "change": change, "class": name}
        )
    changes.sort(key=lambda entry: entry["change"])
    falls = [entry for entry in changes[:CHANGED_CASES] if entry["change"] < 0]
    rises = [entry for entry in changes[-CHANGED_CASES:] if entry["change"] > 0]
    return falls + rises


def _describe_runs(runs: Runs, paired: _PairedScores, score: Score) -> list[Json]:
    """Each run's statistics, and the settings in which it differs from the others."""
    settings = _differing([run.training.settings for run in runs.values()])
    planned = _differing([run.training.planned for run in runs.values()])
    filters = {run.largest_component_only for run in runs.values() if run.training.settings}
    descriptions = []
    for index, (name, run) in enumerate(runs.items()):
        if len(filters - {None}) > 1 and run.largest_component_only:
            settings[index]["largest_component_only"] = run.largest_component_only
        by_class = dict(zip(paired.classes, paired.scores[index].T, strict=True))
        descriptions.append(
            {
                "name": name,
                "folder": str(run.folder.resolve()),
                **_mean_keys(mean_score(paired.scores[index]), score),
                "classes": {key: mean_score(values[:, None]) for key, values in by_class.items()},
                "statistics": {
                    key: asdict(statistics_of(values, paired.patients))
                    for key, values in by_class.items()
                },
                "cases_scored": len(run.cases),
                "steps": run.training.steps,
                "seconds": run.training.seconds,
                "settings": settings[index],
                "planned": planned[index],
            }
        )
    return descriptions


def _differing(by_run: Sequence[Mapping[str, str]]) -> list[dict[str, str]]:
    """Reduce each run's settings to those that differ. Runs with no settings do not count."""
    known = [settings for settings in by_run if settings]

    def differs(key: str) -> bool:
        return len({settings.get(key) for settings in known}) > 1

    return [{key: value for key, value in settings.items() if differs(key)} for settings in by_run]
