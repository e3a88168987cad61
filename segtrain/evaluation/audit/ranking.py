"""Ranking masks by how unusual their disagreement with the model is, and naming the likely fault.

Each kind of fault has its own measure, which is turned into a robust z-score among the masks of
one class. A mask's score is the largest of its z-scores.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from segtrain.evaluation.audit.evidence import Evidence, Fit, Shift
from segtrain.geometry import AXES, Array
from segtrain.report.html import format_amount

SUSPECT_FROM = 4.0
# The lowest standard deviation that is assumed for each measure. Without these, a trivial
# difference would be an outlier among very similar cases.
MIN_SD_DICE = 0.03
MIN_SD_DICE_GAIN = 0.015
MIN_SD_SKIPPED = 0.02
MIN_SD_LOG_VOLUME = 0.05
MIN_EMPTY_RATE = 0.05
# A weak model's errors often look like a shift or a truncation by chance. So the lowest standard
# deviations of losses and gains are also these fractions of the median of 1 - Dice.
CHANCE_LOSS = 0.5
CHANCE_GAIN = 0.15
# Some shift improves nearly any mask a little. Its Dice is reduced by this much, so that a flip or
# a swap that fits almost as well is preferred as the explanation.
SHIFT_PENALTY = 0.05
# In a normal distribution, this quantile is one standard deviation above the median. Unlike the
# median absolute deviation, it reflects a one-sided tail, such as that of a spinal cord that is
# annotated to a different length in each case.
ONE_SD_QUANTILE = 0.84
MAX_REGRESSION_CASES = 200  # The robust regression takes quadratic time.
SIDES = (("left", "right"), ("back", "front"), ("bottom", "top"))  # the ends of each RAS axis


@dataclass(frozen=True)
class Verdict:
    """The audit's result for one class of one case."""

    case: str
    class_index: int
    score: float  # a robust z-score among the masks of its class
    reason: str

    @property
    def is_suspect(self) -> bool:
        return self.score >= SUSPECT_FROM


def rank(cases: Mapping[str, Mapping[int, Evidence]], names: Sequence[str]) -> list[Verdict]:
    """Return a verdict for every annotated class of every case, worst first."""
    verdicts: list[Verdict] = []
    for index in range(len(names)):
        by_case = {case: classes[index] for case, classes in cases.items() if index in classes}
        verdicts += _judge_nonempty_masks(by_case, index, names)
        verdicts += _judge_empty_masks(by_case, index)
    return sorted(verdicts, key=lambda verdict: -verdict.score)


def _judge_empty_masks(cases: Mapping[str, Evidence], index: int) -> Iterator[Verdict]:
    """An empty mask is suspect if few others are empty and the model clearly finds the class."""
    nonempty = [evidence for evidence in cases.values() if evidence.fit]
    if not nonempty:
        yield from (Verdict(case, index, 0, "no held-out case has it") for case in cases)
        return
    small_ml = np.quantile([evidence.mask_ml for evidence in nonempty], 0.1)
    usual_confidence = _median_confidence([evidence.class_confidence for evidence in nonempty])
    # If the model often misses the class, an empty prediction does not confirm an empty mask.
    miss_rate = np.mean([evidence.largest_ml < small_ml / 2 for evidence in nonempty])
    empty_rate = max((len(cases) - len(nonempty) - 1) / len(cases), MIN_EMPTY_RATE)
    for case, evidence in cases.items():
        if evidence.fit:
            continue
        relative_size = min(1, evidence.largest_ml / small_ml)
        detection = relative_size * min(1, evidence.class_confidence / usual_confidence)
        score = float(max(detection, miss_rate) / empty_rate)
        reason = f"the mask is empty, and the model finds {format_amount(evidence.predicted_ml)} ml"
        if miss_rate > detection:
            reason = f"{reason}, but often misses this class"
        if score >= SUSPECT_FROM:
            reason = f"missing: {reason}; {len(nonempty)} of {len(cases)} cases have the class"
        yield Verdict(case, index, score, reason)


def _judge_nonempty_masks(
    cases: Mapping[str, Evidence], index: int, names: Sequence[str]
) -> Iterator[Verdict]:
    fits = {case: evidence.fit for case, evidence in cases.items() if evidence.fit}
    if not fits:
        return
    measures = _Measures([cases[case] for case in fits], list(fits.values()))
    for row, case in enumerate(fits):
        score = float(measures.scores[row])
        reason = measures.reason(row, names) if score >= SUSPECT_FROM else "nothing unusual"
        yield Verdict(case, index, score, reason)


class _Measures:
    """The z-scores of each kind of fault, with a row for each non-empty mask of one class."""

    def __init__(self, cases: Sequence[Evidence], fits: Sequence[Fit]) -> None:
        self._fits = fits
        self._mask_ml = np.array([case.mask_ml for case in cases])
        self._expected_ml = expected_ml(self._mask_ml, np.array([fit.touched_ml for fit in fits]))
        log_ratio = np.log(self._mask_ml / self._expected_ml)
        self._too_large = z_scores(log_ratio, MIN_SD_LOG_VOLUME)
        self._too_small = z_scores(-log_ratio, MIN_SD_LOG_VOLUME)

        dice = np.array([fit.dice for fit in fits])
        self._median_dice = float(np.median(dice))
        chance_loss = CHANCE_LOSS * (1 - self._median_dice)
        chance_gain = CHANCE_GAIN * (1 - self._median_dice)
        low_dice = z_scores(-dice, max(MIN_SD_DICE, chance_loss))
        corrected_dice = np.array([max(_dice_by_correction(fit).values()) for fit in fits])
        self._misplaced = z_scores(corrected_dice - dice, max(MIN_SD_DICE_GAIN, chance_gain))
        self._gaps = z_scores([fit.gaps for fit in fits], MIN_SD_SKIPPED)
        truncation = [fit.truncation for fit in fits]
        self._truncated = z_scores(truncation, max(MIN_SD_SKIPPED, chance_loss))

        measures = [
            low_dice,
            self._misplaced,
            self._too_large,
            self._too_small,
            self._gaps.max(axis=1),
            self._truncated.max(axis=(1, 2)),
        ]
        # A score is lowered if the model is less confident than usual where it disagrees.
        confidence = [case.disagreement_confidence for case in cases]
        weights = np.minimum(1, np.divide(confidence, _median_confidence(confidence)))
        self.scores = np.maximum(np.max(measures, axis=0), 0) * weights

    def reason(self, row: int, names: Sequence[str]) -> str:
        """Describe the most specific fault that accounts for a mask's score."""
        fit = self._fits[row]
        threshold = min(SUSPECT_FROM, self.scores[row] / 2)
        if self._gaps[row].max() >= threshold:
            axis = int(self._gaps[row].argmax())
            return f"slices left out: {fit.gaps[axis]:.0%} of it lies in gaps along {AXES[axis]}"
        correction, corrected_dice = max(_dice_by_correction(fit).items(), key=lambda item: item[1])
        recovers_half = corrected_dice - fit.dice >= (self._median_dice - fit.dice) / 2
        if self._misplaced[row] >= threshold and recovers_half:
            return _describe_misplacement(fit, correction, names)
        mask_ml, usual_ml = self._mask_ml[row], self._expected_ml[row]
        volumes = f"{format_amount(mask_ml)} ml, where about {format_amount(usual_ml)} is expected"
        if self._too_large[row] >= threshold:
            return f"too large: {volumes}"
        axis, end = np.unravel_index(self._truncated[row].argmax(), (3, 2))
        fraction = fit.truncation[axis, end]
        # A mask that is eroded on all sides also ends early, but it has lost far more volume.
        if self._truncated[row].max() >= threshold and fraction >= (1 - mask_ml / usual_ml) / 2:
            return f"slices left out: it ends early at the {SIDES[axis][end]}, by {fraction:.0%}"
        if self._too_small[row] >= threshold:
            return f"too small: {volumes}"
        return f"unlike the prediction: Dice {fit.dice:.2f}, where {self._median_dice:.2f} is usual"


def _median_confidence(confidences: Sequence[float]) -> float:
    """The median, kept above zero so that it is safe to divide by."""
    return max(float(np.median(confidences)), 0.01)


def _dice_by_correction(fit: Fit) -> dict[str, float]:
    """The Dice after each possible correction: a shift, a flip along each axis, or a swap."""
    dice = {"shift": max(fit.shift.dice - SHIFT_PENALTY, fit.dice)}
    dice |= dict(zip(AXES, fit.flipped_dice.tolist(), strict=True))
    if fit.swap:
        dice["swap"] = fit.swap.dice
    return dice


def _describe_misplacement(fit: Fit, correction: str, names: Sequence[str]) -> str:
    if correction == "shift":
        fault, dice = f"shifted {_describe_shift(fit.shift)}", fit.shift.dice
    elif correction == "swap" and fit.swap:
        fault, dice = f"swapped with {names[fit.swap.other]}", fit.swap.dice
    else:
        fault, dice = f"flipped along {correction}", _dice_by_correction(fit)[correction]
    return f"{fault}: undoing that raises Dice from {fit.dice:.2f} to {dice:.2f}"


def _describe_shift(shift: Shift) -> str:
    axis = int(np.abs(shift.mm).argmax())
    side = SIDES[axis][int(shift.mm[axis] > 0)]
    return f"by {np.linalg.norm(shift.mm):.0f} mm, towards the {side}"


def z_scores(values: Array | Sequence[Array], min_sd: float) -> Array:
    """Robust z-scores: standard deviations above the median, over the first axis."""
    median = np.median(values, axis=0)
    high = np.quantile(values, ONE_SD_QUANTILE, axis=0, method="lower")
    return np.asarray((values - median) / np.maximum(high - median, min_sd))


def expected_ml(mask_ml: Array, predicted_ml: Array) -> Array:
    """The volume expected of each mask, by a robust regression on the predicted volume.

    With a good model, this is close to the predicted volume. If the predicted volumes do not
    correlate with the masks', it tends to the median mask volume.
    """
    from scipy import stats

    annotated = np.log(mask_ml)
    # A prediction far smaller than nearly every mask has failed, so its exact size is irrelevant.
    predicted = np.log(np.maximum(predicted_ml, np.quantile(mask_ml, 0.1) / 2))
    slope = 1.0
    if np.ptp(predicted[:MAX_REGRESSION_CASES]):
        line = stats.siegelslopes(
            annotated[:MAX_REGRESSION_CASES], predicted[:MAX_REGRESSION_CASES]
        )
        slope = np.clip(line.slope, 0, 1)
    return np.asarray(np.exp(slope * predicted + np.median(annotated - slope * predicted)))
