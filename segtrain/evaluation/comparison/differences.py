"""The cases and classes that all runs have scored, and which cases are of one patient.

Each later run against the first, as comparison.json holds it.
"""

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
from segtrain.metrics.permutation import (
    ALPHA,
    ENOUGH_PATIENTS,
    Difference,
    Floats,
    holm,
    mean_score,
    paired_difference,
)
from segtrain.metrics.summary import statistics_of

SAME_VOLUME = 1e-3  # Headers round a spacing.
LISTED = 5
SCORE_AGAIN = "on the same data with `segtrain validate --data`, and --predictions for masks."

Runs = Mapping[str, Results]  # by name; the first is the baseline

FORMAT_VERSION = 1
CHANGED_CASES = 5  # in each direction

Json = dict[str, Any]


@dataclass(frozen=True)
class PairedScores:
    cases: list[str]
    classes: list[str]
    patients: list[int]  # a number for each case
    scores: Floats  # (run, case, class); NaN where there is no score


def pair_scores(runs: Runs, on_event: OnEvent) -> PairedScores:
    cases, classes = _common_cases(runs, on_event), _common_classes(runs, on_event)
    cases = _fair_cases(runs, cases, classes, on_event)
    scores = _scores(runs, cases, classes, on_event)
    return PairedScores(cases, classes, _patients(runs, cases, on_event), scores)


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


def _scores(runs: Runs, cases: list[str], classes: list[str], on_event: OnEvent) -> Floats:
    """A class that any run takes as not drawn in a case is left out there for them all."""
    values, dropped = np.full((len(runs), len(cases), len(classes)), np.nan), []
    for row, case in enumerate(cases):
        scores = [run.cases[case].scores for run in runs.values()]
        for column, name in enumerate(classes):
            if all(name in own for own in scores):
                values[:, row, column] = [own[name] for own in scores]
            elif any(own.get(name) is not None for own in scores):
                dropped.append(f"{name} in {case}")
    if dropped:
        on_event(
            WarningEvent(
                "What one run takes as not drawn is left out of every run's scores: "
                f"{join_truncated(dropped, LISTED)}."
            )
        )
    return values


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


def _fair_cases(runs: Runs, cases: list[str], classes: list[str], on_event: OnEvent) -> list[str]:
    """Leave out the cases whose scores say nothing of which model is better."""

    def differs(case: str, name: str) -> bool:
        known = (run.cases[case].reference_ml for run in runs.values())
        volumes = [own[name] for own in known if name in own] or [0]
        return not math.isclose(min(volumes), max(volumes), rel_tol=SAME_VOLUME)

    unlike = [case for case in cases if any(differs(case, name) for name in classes)]
    unfair = {"the runs were scored against different reference masks of": unlike}
    for name, run in runs.items():
        unfair[f"{name} was trained on"] = [c for c in cases if run.cases[c].was_trained_on]
    found = "; ".join(f"{why} {join_truncated(own, LISTED)}" for why, own in unfair.items() if own)
    fair = sorted(set(cases).difference(*unfair.values()))
    if not fair:
        raise InputError(
            f"no case is left to compare, as {found}. Score the runs on cases that none was "
            f"trained on, and {SCORE_AGAIN}"
        )
    if found:
        on_event(WarningEvent(f"Only {len(fair)} of {len(cases)} cases are compared, as {found}."))
    return fair


def _patients(runs: Runs, cases: list[str], on_event: OnEvent) -> list[int]:
    """Cases are of one patient if any run says so. If none knows, there are only their ids."""
    opinions: list[Mapping[str, str | None]] = [
        {case: run.cases[case].patient for case in cases} for run in runs.values()
    ]
    if not any(patient for opinion in opinions for patient in opinion.values()):
        opinions = [patients_of_ids(cases)]
        count = len(set(opinions[0].values()))
        on_event(Note(f"No run says who the patients are. By the cases' names, there are {count}."))
    numbers = np.arange(len(cases))
    for opinion in opinions:
        first_rows: dict[str, int] = {}
        for row, case in enumerate(cases):
            patient = opinion[case]
            if patient is not None:
                numbers[numbers == numbers[row]] = numbers[first_rows.setdefault(patient, row)]
    return list(map(int, numbers))


def compare_runs(runs: Runs, score: Score, log: WarningLog) -> Json:
    if score.name == "surface_dice" and len({run.tolerance_mm for run in runs.values()}) > 1:
        found = ", ".join(f"{name} {run.tolerance_mm} mm" for name, run in runs.items())
        raise InputError(
            f"the runs' surface Dice has different tolerances: {found}. Score them again with "
            "one `segtrain validate --tolerance`."
        )
    paired, names = pair_scores(runs, log), list(runs)
    first, *later = paired.scores
    test = partial(paired_difference, patients=paired.patients, most=score.most)
    means = _corrected([test(first, own) for own in later], score)
    columns = range(len(paired.classes))
    by_class = _corrected(
        [test(first[:, [n]], own[:, [n]]) for own in later for n in columns], score
    )
    count = len(paired.classes)
    differences = [
        {
            "run": name,
            "against": names[0],
            **means[n],
            "classes": dict(
                zip(paired.classes, by_class[n * count : (n + 1) * count], strict=True)
            ),
            "changed_most": _changed_most(paired, n + 1, score),
        }
        for n, name in enumerate(names[1:])
    ]
    _warn_of_few_patients(differences, log)
    return {
        "format_version": FORMAT_VERSION,
        "score": score.name,
        "cases": paired.cases,
        "patients": len(set(paired.patients)),
        "classes": paired.classes,
        "correction": "holm",
        "runs": _described(runs, paired, score),
        "differences": differences,
        "warnings": log.warnings,
    }


def _mean_keys(mean: float | None, score: Score) -> Json:
    """`mean_dice` is the name under which Dice was released."""
    return {"mean": mean, "mean_dice": mean} if score.name == "dice" else {"mean": mean}


def _corrected(family: Sequence[Difference], score: Score) -> list[Json]:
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
    least_p = 2 * 0.5**difference.patients
    return "too few patients" if tests * least_p > ALPHA else "not shown"


def _warn_of_few_patients(differences: Sequence[Json], log: WarningLog) -> None:
    patients = min(each["patients"] for each in differences)
    classes = {
        f"{name} ({own['patients']})": None
        for each in differences
        for name, own in each["classes"].items()
        if 0 < own["patients"] < ENOUGH_PATIENTS
    }
    if patients < ENOUGH_PATIENTS or classes:
        where = f"({patients})" if patients < ENOUGH_PATIENTS else f"for {join_truncated(classes)}"
        log(
            WarningEvent(
                f"There are too few patients {where} to show a difference: it takes "
                f"{ENOUGH_PATIENTS} for p to reach {ALPHA}, and for a 95% interval. "
                "Train with --cv, which scores every patient."
            )
        )


def _changed_most(paired: PairedScores, run: int, score: Score) -> list[Json]:
    """The greatest falls and rises in a case's mean score, in ascending order."""
    first, later, perfect = paired.scores[0], paired.scores[run], score.perfect
    changes: list[Json] = []
    for row, case in enumerate(paired.cases):
        before, after = mean_score(first[[row]]), mean_score(later[[row]])
        # A mask that is rightly empty has no score. Beside a spurious one, it ranks as perfect.
        change = (perfect if after is None else after) - (perfect if before is None else before)
        by_class = np.nan_to_num(later[row], nan=perfect) - np.nan_to_num(first[row], nan=perfect)
        name = paired.classes[np.argmax(by_class * np.sign(change))]
        changes.append(
            {"case": case, "first": before, "later": after, "change": change, "class": name}
        )
    changes.sort(key=lambda each: each["change"])
    losses = [each for each in changes[:CHANGED_CASES] if each["change"] < 0]
    return losses + [each for each in changes[-CHANGED_CASES:] if each["change"] > 0]


def _described(runs: Runs, paired: PairedScores, score: Score) -> list[Json]:
    asked = _differing([run.training.settings for run in runs.values()])
    planned = _differing([run.training.planned for run in runs.values()])
    filters = {run.largest_component_only for run in runs.values() if run.training.settings}

    def settings(run: Results) -> dict[str, str]:
        own = {key: value for key, value in run.training.settings.items() if key in asked}
        if len(filters - {None}) > 1 and run.largest_component_only:
            own["largest_component_only"] = run.largest_component_only
        return own

    return [
        {
            "name": name,
            "folder": str(run.folder.resolve()),
            **_mean_keys(mean_score(values), score),
            "classes": {own: mean_score(values[:, [n]]) for n, own in enumerate(paired.classes)},
            "statistics": {
                own: asdict(statistics_of(values[:, n], paired.patients))
                for n, own in enumerate(paired.classes)
            },
            "cases_scored": len(run.cases),
            "steps": run.training.steps,
            "seconds": run.training.seconds,
            "settings": settings(run),
            "planned": {key: v for key, v in run.training.planned.items() if key in planned},
        }
        for (name, run), values in zip(runs.items(), paired.scores, strict=True)
    ]


def _differing(settings: Sequence[Mapping[str, str]]) -> set[str]:
    """The keys that differ among those runs that have any."""
    known = [own for own in settings if own]
    return {key for own in known for key in own if any(o.get(key) != own[key] for o in known)}
