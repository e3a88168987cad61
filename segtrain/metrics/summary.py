"""How well predicted volumes agree with the reference's, after Bland and Altman.

Scores over many cases: means with bootstrap intervals, and the files that hold them.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from segtrain.metrics.lesions import Lesions
from segtrain.metrics.scores import SURFACE_TOLERANCE_MM, CaseScore, ClassScore, Outcome
from segtrain.outputs import write_table, write_text

# Within this many standard deviations lie 95% of normally distributed differences.
DEVIATIONS = 1.96

FORMAT_VERSION = 1
METRICS_FILE, TABLE, SUMMARY_TABLE = "metrics.json", "cases.csv", "summary.csv"
STATISTICS = ("n", "mean", "sd", "median", "q1", "q3", "low", "high")
RESAMPLES = 2000
# A percentile interval from fewer groups than this covers the true mean well under 95% of the time.
FEW_PATIENTS = 10
METRICS = tuple(f.name for f in fields(ClassScore) if f.name not in ("outcome", "lesions"))
OUTCOMES = tuple(outcome for outcome in get_args(Outcome) if outcome != "unknown")
# A class is scattered lesions if this share of its references has several, not counting loose
# voxels. It is a paired organ instead if nearly all have two.
SCATTERED_SHARE, PAIRED_SHARE = 0.2, 0.9

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Agreement:
    """Predicted minus reference volume, in millilitres: the mean, and the limits of agreement."""

    bias: float | None
    limits: tuple[float, float] | None


def volume_agreement(scores: Sequence[ClassScore]) -> Agreement:
    differences = [score.predicted_ml - score.truth_ml for score in scores if score.is_scored]
    if len(differences) < 2:
        return Agreement(differences[0] if differences else None, None)
    bias, reach = fmean(differences), DEVIATIONS * stdev(differences)
    return Agreement(bias, (bias - reach, bias + reach))


@dataclass(frozen=True)
class Estimate:
    """A mean and its 95% interval. One group gives no interval, and none gives no mean."""

    mean: float | None
    interval: tuple[float, float] | None


@dataclass(frozen=True)
class Statistics(Estimate):
    """One score over the cases in which it is defined. `sd` is the sample standard deviation."""

    n: int = 0
    sd: float | None = None
    median: float | None = None
    q1: float | None = None
    q3: float | None = None

    @classmethod
    def of(cls, values: Floats, estimate: Estimate) -> "Statistics":
        values = values[~np.isnan(values)]
        if not len(values):
            return cls(None, None)
        q1, median, q3 = np.percentile(values, [25, 50, 75]).tolist()
        sd = float(values.std(ddof=1)) if len(values) > 1 else None
        return cls(estimate.mean, estimate.interval, len(values), sd, median, q1, q3)

    @property
    def cells(self) -> list[float | None]:
        """Under `STATISTICS`."""
        ends = self.interval or (None, None)
        return [self.n, self.mean, self.sd, self.median, self.q1, self.q3, *ends]


@dataclass(frozen=True)
class ClassSummary:
    outcomes: Mapping[Outcome, int]  # cases, less those in which the class was not drawn
    metrics: Mapping[str, Statistics]  # by the names of ClassScore's fields
    cases: int  # that were scored
    patients: int  # the groups of those cases
    no_overlap: int  # cases that are `found`, though the masks share no voxel
    lesions: Lesions
    lesion_f1: Estimate
    agreement: Agreement
    is_scattered: bool  # lesions, and not an organ

    @property
    def labelled(self) -> int:
        """The cases whose reference has the class."""
        return self.outcomes["found"] + self.outcomes["missed"]

    @property
    def overlapping(self) -> int:
        return self.outcomes["found"] - self.no_overlap

    def to_json(self) -> dict[str, Any]:
        return {
            "cases": self.cases,
            "patients": self.patients,
            "outcomes": dict(self.outcomes),
            "no_overlap": self.no_overlap,
            **{name: asdict(estimate) for name, estimate in self.metrics.items()},
            "volume_agreement_ml": asdict(self.agreement),
            "several_pieces": self.is_scattered,
            "lesions": self.lesions.to_json(),
            "lesion_f1_interval": self.lesion_f1.interval,
            "lesions_by_size": self.lesions.by_size(),
        }


@dataclass(frozen=True)
class Summary:
    """The scores of many cases, as metrics.json holds them."""

    mean_dice: float | None  # over classes, of the mean over cases
    mean_dice_interval: tuple[float, float] | None
    classes: Mapping[str, ClassSummary]
    cases: tuple[CaseScore, ...]
    tolerance_mm: float = SURFACE_TOLERANCE_MM
    by: "Breakdown | None" = None
    folds: "Breakdown | None" = None  # of a pooled result

    @property
    def group_count(self) -> int:
        return len({case.unit for case in self.cases})

    @property
    def patients(self) -> int:
        """The groups in which anything was scored."""
        return len({case.unit for case in self.cases if case.mean_dice is not None})

    def means_to_json(self) -> dict[str, Any]:
        return {
            "mean_dice": self.mean_dice,
            "mean_dice_interval": self.mean_dice_interval,
            "patients": self.patients,
            "classes": {name: summary.to_json() for name, summary in self.classes.items()},
        }

    def to_json(self) -> dict[str, Any]:
        return {
            "surface_tolerance_mm": self.tolerance_mm,
            **self.means_to_json(),
            **({"by": self.by.to_json()} if self.by else {}),
            **({"folds": self.folds.to_json()["values"]} if self.folds else {}),
            "cases": [_case_to_json(case, list(self.classes)) for case in self.cases],
        }


@dataclass(frozen=True)
class Breakdown:
    """The cases, summarised apart for each value of a column of their table."""

    column: str
    values: Mapping[str, str]  # by case
    summaries: Mapping[str, Summary]  # by value

    def to_json(self) -> dict[str, Any]:
        values = {
            value: {"cases": [case.case for case in summary.cases], **summary.means_to_json()}
            for value, summary in self.summaries.items()
        }
        return {"column": self.column, "values": values}


def _case_to_json(case: CaseScore, class_names: Sequence[str]) -> dict[str, Any]:
    classes = {
        name: {**vars(score), "lesions": score.lesions.to_json()}
        for name, score in zip(class_names, case.classes, strict=True)
        if score.outcome != "unknown"
    }
    names = {"case": case.case, "group": case.group, "patient": case.patient}
    return {**names, "mean_dice": case.mean_dice, "classes": classes}


def summarise(scores: Sequence[CaseScore], class_names: Sequence[str], seed: int = 0) -> Summary:
    """Average over cases. Intervals resample whole groups: one patient's scans are alike."""
    sums, counts = _totals_by_group(scores, len(class_names))
    means = _ratio(sums.sum(axis=0), counts.sum(axis=0))
    weights = _bootstrap_weights(len(sums), seed)
    resampled = _ratio(np.tensordot(weights, sums, 1), np.tensordot(weights, counts, 1))
    dice = METRICS.index("dice")
    classes = {}
    for c, name in enumerate(class_names):
        own = [case.classes[c] for case in scores]
        *estimates, lesion_f1 = map(_estimate, means[c], resampled[:, c].T, counts[:, c].T)
        values = np.array([_values(score) for score in own]).reshape(-1, len(METRICS))
        classes[name] = ClassSummary(
            outcomes={kind: sum(s.outcome == kind for s in own) for kind in OUTCOMES},
            metrics=dict(zip(METRICS, map(Statistics.of, values.T, estimates), strict=True)),
            cases=sum(score.is_scored for score in own),
            patients=int(np.count_nonzero(counts[:, c, dice])),
            no_overlap=sum(score.outcome == "found" and not score.dice for score in own),
            lesions=sum((score.lesions for score in own), Lesions()),
            lesion_f1=lesion_f1,
            agreement=volume_agreement(own),
            is_scattered=_is_scattered(own),
        )
    overall = _estimate(
        _mean_of_defined(means[:, dice]),
        _mean_of_defined(resampled[..., dice]),
        counts[..., dice].sum(axis=1),
    )
    return Summary(overall.mean, overall.interval, classes, tuple(scores))


def statistics_of(values: Floats, patients: Sequence[int]) -> Statistics:
    """Of one score, given each case's value or NaN, and its patient's number."""
    rows = np.unique(patients, return_inverse=True)[1]
    sums, counts = (np.bincount(rows, own) for own in (np.nan_to_num(values), ~np.isnan(values)))
    weights = _bootstrap_weights(len(sums), 0)
    mean = _ratio(np.asarray(sums.sum()), np.asarray(counts.sum()))
    resampled = _ratio(weights @ sums, weights @ counts)
    return Statistics.of(values, _estimate(mean, resampled, counts.astype(float)))


def _values(score: ClassScore) -> Floats:
    """Under `METRICS`, with NaN for what takes no part in a mean."""
    return np.array([getattr(score, name) if score.is_scored else None for name in METRICS], float)


def _is_scattered(scores: Sequence[ClassScore]) -> bool:
    counts = np.array([own.lesions.in_reference() - own.lesions.loose for own in scores])
    counts = counts[counts > 0]
    several, pairs = np.count_nonzero(counts > 1), np.count_nonzero(counts == 2)
    is_common = several >= max(SCATTERED_SHARE * len(counts), min(2, len(counts)))
    return bool(is_common and pairs < PAIRED_SHARE * len(counts))


def break_down(summary: Summary, column: str, values: Mapping[str, str]) -> Breakdown:
    """`values` gives each case's cell in `column`."""
    cases: dict[str, list[CaseScore]] = {value: [] for value in sorted(set(values.values()))}
    for case in summary.cases:
        cases[values[case.case]].append(case)
    summaries = {value: summarise(own, list(summary.classes)) for value, own in cases.items()}
    return Breakdown(column, values, summaries)


def _totals_by_group(scores: Sequence[CaseScore], class_count: int) -> tuple[Floats, Floats]:
    """The sum and the number of the defined values, each (group, class, metric).

    After the metrics comes the lesions' F1, which is such a ratio of two sums too.
    """
    rows = {group: row for row, group in enumerate(sorted({case.unit for case in scores}))}
    sums, counts = np.zeros((2, len(rows), class_count, len(METRICS) + 1))
    for case in scores:
        values = np.array([_values(score) for score in case.classes])
        paired = np.array([2 * score.lesions.found for score in case.classes])
        unpaired = [score.lesions.missed + score.lesions.spurious for score in case.classes]
        sums[rows[case.unit]] += np.column_stack([np.nan_to_num(values), paired])
        counts[rows[case.unit]] += np.column_stack([~np.isnan(values), paired + unpaired])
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
    """Write the tables, then metrics.json with the keys of `extra` added, and return the latter."""
    _write_cases(folder / TABLE, summary)
    _write_summary(folder / SUMMARY_TABLE, summary)
    content = {"format_version": FORMAT_VERSION, **extra, **summary.to_json()}
    text = json.dumps(content, indent=2, allow_nan=False) + "\n"
    write_text(folder / METRICS_FILE, text)
    return json.loads(text)


def _write_summary(path: Path, summary: Summary) -> None:
    parts = {"all": summary, **(summary.folds.summaries if summary.folds else {})}
    rows = (
        [name, score, *statistics.cells, *([fold] if summary.folds else [])]
        for fold, part in parts.items()
        for name, own in part.classes.items()
        for score, statistics in own.metrics.items()
    )
    write_table(path, ["class", "score", *STATISTICS, *(["fold"] if summary.folds else [])], rows)


def _write_cases(path: Path, summary: Summary) -> None:
    lesions = [f"lesions_{name}" for name in Lesions().to_json()]
    header, rows = ["case", "group", "class", "outcome", *METRICS, *lesions], []
    columns = {key: own for key, own in (("by", summary.by), ("fold", summary.folds)) if own}
    for case in summary.cases:
        by = [own.values[case.case] for own in columns.values()]
        for name, score in zip(summary.classes, case.classes, strict=True):
            if score.outcome != "unknown":
                values = (getattr(score, metric) for metric in METRICS)
                counts = score.lesions.to_json().values()
                rows.append([case.case, case.group, name, score.outcome, *values, *counts, *by])
    write_table(path, [*header, *columns], rows)
