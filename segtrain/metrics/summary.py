"""Statistics of the scores over many cases, and the JSON and CSV files that hold them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, get_args

import numpy as np

from segtrain.metrics.lesions import Lesions
from segtrain.metrics.masks import Floats
from segtrain.metrics.scores import SCORES, SURFACE_TOLERANCE_MM, CaseScore, ClassScore, Outcome
from segtrain.outputs import write_table, write_text

FORMAT_VERSION = 1
METRICS_FILE = "metrics.json"
CASES_TABLE = "cases.csv"
SUMMARY_TABLE = "summary.csv"
STATISTICS = ("n", "mean", "sd", "median", "q1", "q3", "low", "high")  # columns of summary.csv
OUTCOMES = tuple(outcome for outcome in get_args(Outcome) if outcome != "unknown")

RESAMPLES = 2000
# With fewer patients, a percentile interval covers the true mean well under 95% of the time.
FEW_PATIENTS = 10
# 95% of normally distributed values lie within this many standard deviations of their mean.
Z_95 = 1.96
# A class counts as multifocal if this fraction of its references has several lesions,
MULTIFOCAL_FRACTION = 0.2
# unless this fraction has exactly two, which suggests a paired organ.
PAIRED_FRACTION = 0.9


@dataclass(frozen=True)
class Estimate:
    """A mean and its 95% interval. The mean needs one patient, and the interval needs two."""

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
        """The values for the columns in `STATISTICS`."""
        low, high = self.interval or (None, None)
        return [self.n, self.mean, self.sd, self.median, self.q1, self.q3, low, high]


@dataclass(frozen=True)
class Agreement:
    """The Bland-Altman bias and limits of agreement of predicted minus reference volume, in ml."""

    bias: float | None
    limits: tuple[float, float] | None


@dataclass(frozen=True)
class ClassSummary:
    """The statistics of one class. Cases in which it was not annotated are left out."""

    outcomes: Mapping[Outcome, int]  # the number of cases with each outcome
    metrics: Mapping[str, Statistics]  # by the keys of `SCORES`
    cases: int  # how many cases were scored
    patients: int  # how many patients those cases are from
    no_overlap: int  # how many cases are `found` although the masks share no voxel
    lesions: Lesions
    lesion_f1: Estimate
    agreement: Agreement
    is_multifocal: bool  # whether the class looks like separate lesions, and not like an organ

    @property
    def labelled(self) -> int:
        """The number of cases whose reference contains the class."""
        return self.outcomes["found"] + self.outcomes["missed"]

    @property
    def overlapping(self) -> int:
        """The number of cases in which the prediction overlaps the reference."""
        return self.outcomes["found"] - self.no_overlap

    def to_json(self) -> dict[str, Any]:
        return {
            "cases": self.cases,
            "patients": self.patients,
            "outcomes": dict(self.outcomes),
            "no_overlap": self.no_overlap,
            **{name: asdict(statistics) for name, statistics in self.metrics.items()},
            "volume_agreement_ml": asdict(self.agreement),
            "several_pieces": self.is_multifocal,
            "lesions": self.lesions.to_json(),
            "lesion_f1_interval": self.lesion_f1.interval,
            "lesions_by_size": self.lesions.by_size(),
        }


@dataclass(frozen=True)
class Summary:
    """The scores of many cases and their statistics: the content of metrics.json."""

    mean_dice: float | None  # averaged over cases first, and then over classes
    mean_dice_interval: tuple[float, float] | None
    classes: Mapping[str, ClassSummary]
    cases: tuple[CaseScore, ...]
    tolerance_mm: float = SURFACE_TOLERANCE_MM
    by: "Breakdown | None" = None  # for `validate --by`
    folds: "Breakdown | None" = None  # for a pooled cross-validation

    @property
    def group_count(self) -> int:
        """The number of patients, or of groups where the patient is unknown."""
        return len({case.unit for case in self.cases})

    @property
    def patients(self) -> int:
        """Like `group_count`, but only counting those in which some class was scored."""
        return len({case.unit for case in self.cases if case.mean_dice is not None})

    def means_to_json(self) -> dict[str, Any]:
        return {
            "mean_dice": self.mean_dice,
            "mean_dice_interval": self.mean_dice_interval,
            "patients": self.patients,
            "classes": {name: summary.to_json() for name, summary in self.classes.items()},
        }

    def to_json(self) -> dict[str, Any]:
        content = {"surface_tolerance_mm": self.tolerance_mm, **self.means_to_json()}
        if self.by:
            content["by"] = {"column": self.by.column, "values": self.by.to_json()}
        if self.folds:
            content["folds"] = self.folds.to_json()
        content["cases"] = [_case_to_json(case, list(self.classes)) for case in self.cases]
        return content


@dataclass(frozen=True)
class Breakdown:
    """A separate summary for each value of one column of the case table, such as the site."""

    column: str
    values: Mapping[str, str]  # by case
    summaries: Mapping[str, Summary]  # by value

    def to_json(self) -> dict[str, Any]:
        return {
            value: {"cases": [case.case for case in summary.cases], **summary.means_to_json()}
            for value, summary in self.summaries.items()
        }


def summarise(cases: Sequence[CaseScore], class_names: Sequence[str]) -> Summary:
    """Average the scores over cases.

    The bootstrap resamples whole patients, because one patient's scans are not independent.
    """
    sums, counts = _totals_by_patient(cases, len(class_names))
    means, resampled = _bootstrap(sums, counts)
    dice = list(SCORES).index("dice")
    classes = {}
    for index, name in enumerate(class_names):
        scores = [case.classes[index] for case in cases]
        *estimates, lesion_f1 = map(
            _estimate, means[index], resampled[:, index].T, counts[:, index].T
        )
        values = np.array([_values(score) for score in scores]).reshape(-1, len(SCORES))
        classes[name] = ClassSummary(
            outcomes={kind: sum(score.outcome == kind for score in scores) for kind in OUTCOMES},
            metrics=dict(zip(SCORES, map(Statistics.of, values.T, estimates), strict=True)),
            cases=sum(score.is_scored for score in scores),
            patients=int(np.count_nonzero(counts[:, index, dice])),
            no_overlap=sum(score.outcome == "found" and not score.dice for score in scores),
            lesions=sum((score.lesions for score in scores), Lesions()),
            lesion_f1=lesion_f1,
            agreement=_volume_agreement(scores),
            is_multifocal=_is_multifocal(scores),
        )
    overall = _estimate(
        _mean_of_defined(means[:, dice]),
        _mean_of_defined(resampled[..., dice]),
        counts[..., dice].sum(axis=1),
    )
    return Summary(overall.mean, overall.interval, classes, tuple(cases))


def break_down(summary: Summary, column: str, values: Mapping[str, str]) -> Breakdown:
    """Summarise the cases separately for each value of a column. `values` is by case id."""
    summaries = {}
    for value in sorted(set(values.values())):
        cases = [case for case in summary.cases if values[case.case] == value]
        summaries[value] = summarise(cases, list(summary.classes))
    return Breakdown(column, values, summaries)


def statistics_of(values: Floats, patients: Sequence[int]) -> Statistics:
    """The statistics of one score, given each case's value (or NaN) and patient number."""
    rows = np.unique(patients, return_inverse=True)[1]
    sums = np.bincount(rows, np.nan_to_num(values)).astype(float)
    counts = np.bincount(rows, ~np.isnan(values)).astype(float)
    return Statistics.of(values, _estimate(*_bootstrap(sums, counts), counts))


def _values(score: ClassScore) -> Floats:
    """The values in the order of `SCORES`, with NaN for those that are left out of means."""
    return np.array([getattr(score, name) if score.is_scored else None for name in SCORES], float)


def _totals_by_patient(cases: Sequence[CaseScore], class_count: int) -> tuple[Floats, Floats]:
    """The sum and the number of the defined values, each shaped (patient, class, score).

    An extra last column holds the numerator and denominator of the lesion F1. Like a mean, it is
    a ratio of two sums, so the same bootstrap serves.
    """
    rows = {unit: row for row, unit in enumerate(sorted({case.unit for case in cases}))}
    sums, counts = np.zeros((2, len(rows), class_count, len(SCORES) + 1))
    for case in cases:
        values = np.array([_values(score) for score in case.classes])
        matched = np.array([2 * score.lesions.found for score in case.classes])
        unmatched = [score.lesions.missed + score.lesions.spurious for score in case.classes]
        sums[rows[case.unit]] += np.column_stack([np.nan_to_num(values), matched])
        counts[rows[case.unit]] += np.column_stack([~np.isnan(values), matched + unmatched])
    return sums, counts


def _bootstrap(sums: Floats, counts: Floats) -> tuple[Floats, Floats]:
    """From totals (patient, ...), return the means (...) and resampled means (resample, ...)."""
    patients = len(sums)
    draws = np.zeros((RESAMPLES, patients))
    if patients:
        chances = np.full(patients, 1 / patients)
        draws[:] = np.random.default_rng(0).multinomial(patients, chances, RESAMPLES)
    means = _ratio(sums.sum(axis=0), counts.sum(axis=0))
    return means, _ratio(np.tensordot(draws, sums, 1), np.tensordot(draws, counts, 1))


def _ratio(sums: Floats, counts: Floats) -> Floats:
    return np.asarray(sums / np.where(counts > 0, counts, np.nan))


def _mean_of_defined(values: Floats) -> Floats:
    return _ratio(np.nansum(values, axis=-1), np.isfinite(values).sum(axis=-1))


def _estimate(mean: Floats, resampled: Floats, count_by_patient: Floats) -> Estimate:
    patients = np.count_nonzero(count_by_patient)
    if patients < 2:
        return Estimate(float(mean) if patients else None, None)
    low, high = np.nanpercentile(resampled, [2.5, 97.5])
    return Estimate(float(mean), (float(low), float(high)))


def _volume_agreement(scores: Sequence[ClassScore]) -> Agreement:
    differences = [score.predicted_ml - score.truth_ml for score in scores if score.is_scored]
    if len(differences) < 2:
        return Agreement(differences[0] if differences else None, None)
    bias = fmean(differences)
    margin = Z_95 * stdev(differences)
    return Agreement(bias, (bias - margin, bias + margin))


def _is_multifocal(scores: Sequence[ClassScore]) -> bool:
    counts = np.array([score.lesions.in_reference - score.lesions.loose for score in scores])
    counts = counts[counts > 0]
    # One case with several components may just be a broken mask, unless it is the only case.
    enough = max(MULTIFOCAL_FRACTION * len(counts), min(2, len(counts)))
    is_paired = np.count_nonzero(counts == 2) >= PAIRED_FRACTION * len(counts)
    return bool(np.count_nonzero(counts > 1) >= enough and not is_paired)


def write_results(folder: Path, summary: Summary, extra: Mapping[str, Any] = {}) -> Any:
    """Write both CSV files and then metrics.json, with `extra` added. Return the JSON's content."""
    _write_cases(folder / CASES_TABLE, summary)
    _write_summary(folder / SUMMARY_TABLE, summary)
    content = {"format_version": FORMAT_VERSION, **extra, **summary.to_json()}
    text = json.dumps(content, indent=2, allow_nan=False) + "\n"
    write_text(folder / METRICS_FILE, text)
    return json.loads(text)


def _case_to_json(case: CaseScore, class_names: Sequence[str]) -> dict[str, Any]:
    classes = {
        name: {**vars(score), "lesions": score.lesions.to_json()}
        for name, score in zip(class_names, case.classes, strict=True)
        if score.outcome != "unknown"
    }
    names = {"case": case.case, "group": case.group, "patient": case.patient}
    return {**names, "mean_dice": case.mean_dice, "classes": classes}


def _write_cases(path: Path, summary: Summary) -> None:
    header = ["case", "group", "class", "outcome", *SCORES]
    header += [f"lesions_{name}" for name in Lesions().to_json()]
    breakdowns = []
    for column, breakdown in (("by", summary.by), ("fold", summary.folds)):
        if breakdown:
            header.append(column)
            breakdowns.append(breakdown)
    rows = []
    for case in summary.cases:
        for name, score in zip(summary.classes, case.classes, strict=True):
            if score.outcome != "unknown":
                row = [case.case, case.group, name, score.outcome]
                row += [getattr(score, key) for key in SCORES]
                row += score.lesions.to_json().values()
                row += [breakdown.values[case.case] for breakdown in breakdowns]
                rows.append(row)
    write_table(path, header, rows)


def _write_summary(path: Path, summary: Summary) -> None:
    header = ["class", "score", *STATISTICS]
    if summary.folds:
        parts = {"all": summary, **summary.folds.summaries}
        rows = [[*row, fold] for fold, part in parts.items() for row in _summary_rows(part)]
        write_table(path, [*header, "fold"], rows)
    else:
        write_table(path, header, _summary_rows(summary))


def _summary_rows(summary: Summary) -> Iterator[list[object]]:
    for class_name, class_summary in summary.classes.items():
        for score_name, statistics in class_summary.metrics.items():
            yield [class_name, score_name, *statistics.cells]
