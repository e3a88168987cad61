"""Each later run against the first, as comparison.json holds it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from segtrain.comparison.pairing import PairedScores, Runs, pair_scores
from segtrain.comparison.permutation import (
    ALPHA,
    ENOUGH_PATIENTS,
    Difference,
    holm,
    mean_dice,
    paired_difference,
)
from segtrain.comparison.results import Results
from segtrain.errors import join_truncated
from segtrain.events import WarningEvent, WarningLog

FORMAT_VERSION = 1
CHANGED_CASES = 5  # in each direction

Json = dict[str, Any]


def compare_runs(runs: Runs, log: WarningLog) -> Json:
    paired, names = pair_scores(runs, log), list(runs)
    first, *later = paired.dice
    means = _corrected([paired_difference(first, own, paired.patients) for own in later])
    by_class = _corrected(
        [
            paired_difference(first[:, [column]], own[:, [column]], paired.patients)
            for own in later
            for column in range(len(paired.classes))
        ]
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
            "changed_most": _changed_most(paired, n + 1),
        }
        for n, name in enumerate(names[1:])
    ]
    _warn_of_few_patients(differences, log)
    return {
        "format_version": FORMAT_VERSION,
        "cases": paired.cases,
        "patients": len(set(paired.patients)),
        "classes": paired.classes,
        "correction": "holm",
        "runs": _described(runs, paired),
        "differences": differences,
        "warnings": log.warnings,
    }


def _corrected(family: Sequence[Difference]) -> list[Json]:
    corrected = holm([difference.p for difference in family])
    tests = sum(p is not None for p in corrected)
    return [
        asdict(difference) | {"p_corrected": p, "verdict": _verdict(difference, p, tests)}
        for difference, p in zip(family, corrected, strict=True)
    ]


def _verdict(difference: Difference, p_corrected: float | None, tests: int) -> str:
    if difference.mean_dice is None or p_corrected is None:
        return "no score"
    if p_corrected <= ALPHA:
        return "better" if difference.mean_dice > 0 else "worse"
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


def _changed_most(paired: PairedScores, run: int) -> list[Json]:
    """The greatest losses and gains in a case's mean Dice, from the worst to the best."""
    first, later = paired.dice[0], paired.dice[run]
    changes: list[Json] = []
    for row, case in enumerate(paired.cases):
        before, after = mean_dice(first[[row]]), mean_dice(later[[row]])
        # A mask that is rightly empty has no Dice. Beside a spurious one, it ranks as perfect.
        change = (1 if after is None else after) - (1 if before is None else before)
        by_class = np.nan_to_num(later[row], nan=1) - np.nan_to_num(first[row], nan=1)
        name = paired.classes[np.argmax(by_class * np.sign(change))]
        changes.append(
            {"case": case, "first": before, "later": after, "change": change, "class": name}
        )
    changes.sort(key=lambda each: each["change"])
    losses = [each for each in changes[:CHANGED_CASES] if each["change"] < 0]
    return losses + [each for each in changes[-CHANGED_CASES:] if each["change"] > 0]


def _described(runs: Runs, paired: PairedScores) -> list[Json]:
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
            "mean_dice": mean_dice(dice),
            "classes": {own: mean_dice(dice[:, [n]]) for n, own in enumerate(paired.classes)},
            "cases_scored": len(run.cases),
            "steps": run.training.steps,
            "seconds": run.training.seconds,
            "settings": settings(run),
            "planned": {key: v for key, v in run.training.planned.items() if key in planned},
        }
        for (name, run), dice in zip(runs.items(), paired.dice, strict=True)
    ]


def _differing(settings: Sequence[Mapping[str, str]]) -> set[str]:
    """The keys that differ among those runs that have any."""
    known = [own for own in settings if own]
    return {key for own in known for key in own if any(o.get(key) != own[key] for o in known)}
