"""Scores over many cases: means with bootstrap intervals, and the files that hold them."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, fields
from pathlib import Path
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from segtrain.evaluation.metrics import CaseScore, ClassScore, Outcome
from segtrain.evaluation.surfaces import SURFACE_TOLERANCE_MM
from segtrain.files import write_text

FORMAT_VERSION = 1
RESAMPLES = 2000
METRICS = tuple(field.name for field in fields(ClassScore) if field.name != "outcome")
FORMULA_STARTS = ("=", "+", "-", "@")

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Estimate:
    """A mean and its 95% interval. One group gives no interval, and none gives no mean."""

    mean: float | None
    interval: tuple[float, float] | None


@dataclass(frozen=True)
class ClassSummary:
    outcomes: Mapping[Outcome, int]  # cases
    metrics: Mapping[str, Estimate]  # by the names of ClassScore's fields

    def to_json(self) -> dict[str, Any]:
        metrics = {name: asdict(estimate) for name, estimate in self.metrics.items()}
        return {"outcomes": dict(self.outcomes), **metrics}


@dataclass(frozen=True)
class Summary:
    """The scores of many cases, as metrics.json holds them."""

    mean_dice: float | None  # over classes, of the mean over cases
    mean_dice_interval: tuple[float, float] | None
    classes: Mapping[str, ClassSummary]
    cases: tuple[CaseScore, ...]

    @property
    def group_count(self) -> int:
        return len({case.group for case in self.cases})

    def to_json(self) -> dict[str, Any]:
        return {
            "mean_dice": self.mean_dice,
            "mean_dice_interval": self.mean_dice_interval,
            "surface_tolerance_mm": SURFACE_TOLERANCE_MM,
            "classes": {name: summary.to_json() for name, summary in self.classes.items()},
            "cases": [
                {
                    "case": case.case,
                    "group": case.group,
                    "mean_dice": case.mean_dice,
                    "classes": dict(zip(self.classes, map(asdict, case.classes), strict=True)),
                }
                for case in self.cases
            ],
        }


def summarise(scores: Sequence[CaseScore], class_names: Sequence[str], seed: int = 0) -> Summary:
    """Average over cases. Intervals resample whole groups: one patient's scans are alike."""
    sums, counts = _totals_by_group(scores, len(class_names))
    means = _ratio(sums.sum(axis=0), counts.sum(axis=0))
    weights = _bootstrap_weights(len(sums), seed)
    resampled = _ratio(np.tensordot(weights, sums, 1), np.tensordot(weights, counts, 1))
    classes = {}
    for c, name in enumerate(class_names):
        outcomes = [case.classes[c].outcome for case in scores]
        classes[name] = ClassSummary(
            {outcome: outcomes.count(outcome) for outcome in get_args(Outcome)},
            {
                metric: _estimate(means[c, m], resampled[:, c, m], counts[:, c, m])
                for m, metric in enumerate(METRICS)
            },
        )
    dice = METRICS.index("dice")
    overall = _estimate(
        _mean_of_defined(means[:, dice]),
        _mean_of_defined(resampled[..., dice]),
        counts[..., dice].sum(axis=1),
    )
    return Summary(overall.mean, overall.interval, classes, tuple(scores))


def _totals_by_group(scores: Sequence[CaseScore], class_count: int) -> tuple[Floats, Floats]:
    """The sum and the number of the defined values, each (group, class, metric)."""
    rows = {group: row for row, group in enumerate(sorted({case.group for case in scores}))}
    sums, counts = np.zeros((2, len(rows), class_count, len(METRICS)))
    for case in scores:
        values = np.array([[getattr(s, name) for name in METRICS] for s in case.classes], float)
        values[[score.outcome == "absent" for score in case.classes]] = np.nan
        sums[rows[case.group]] += np.nan_to_num(values)
        counts[rows[case.group]] += ~np.isnan(values)
    return sums, counts


def _bootstrap_weights(group_count: int, seed: int) -> Floats:
    """How often each group is drawn, (resample, group)."""
    if not group_count:
        return np.zeros((RESAMPLES, 0))
    chances = np.full(group_count, 1 / group_count)
    return np.random.default_rng(seed).multinomial(group_count, chances, RESAMPLES).astype(float)


def _ratio(sums: Floats, counts: Floats) -> Floats:
    return np.asarray(sums / np.where(counts > 0, counts, np.nan))


def _mean_of_defined(values: Floats) -> Floats:
    return _ratio(np.nansum(values, axis=-1), np.isfinite(values).sum(axis=-1))


def _estimate(mean: Floats, resampled: Floats, count_by_group: Floats) -> Estimate:
    groups = np.count_nonzero(count_by_group)
    if groups < 2:
        return Estimate(float(mean) if groups else None, None)
    low, high = np.nanpercentile(resampled, [2.5, 97.5])
    return Estimate(float(mean), (float(low), float(high)))


def write_results(folder: Path, summary: Summary, extra: Mapping[str, Any] = {}) -> Any:
    """Write cases.csv, then metrics.json with the keys of `extra` added, and return the latter."""
    write_text(folder / "cases.csv", _cases_csv(summary))
    content = {"format_version": FORMAT_VERSION, **extra, **summary.to_json()}
    write_text(
        folder / "metrics.json", text := json.dumps(content, indent=2, allow_nan=False) + "\n"
    )
    return json.loads(text)


def _cases_csv(summary: Summary) -> str:
    text = io.StringIO()
    table = csv.writer(text)
    table.writerow(["case", "group", "class", "outcome", *METRICS])
    for case in summary.cases:
        for name, score in zip(summary.classes, case.classes, strict=True):
            table.writerow([*map(_as_text, (case.case, case.group, name)), *astuple(score)])
    # A file name need not be valid Unicode. metrics.json keeps such a name exactly.
    return text.getvalue().encode(errors="replace").decode()


def _as_text(name: str) -> str:
    """`name`, marked so that a spreadsheet does not run it as a formula."""
    return f"'{name}" if name.lstrip().startswith(FORMULA_STARTS) else name
