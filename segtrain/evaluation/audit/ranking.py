"""Scores each mask by how unusual its disagreement with the model is, and says what it looks like.

Each kind of fault has a measure of its own. A mask's score is that of its most unusual measure.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from segtrain.evaluation.audit.evidence import Evidence, Fit, Shift
from segtrain.geometry import AXES, Array
from segtrain.report.html import format_amount

SUSPECT_FROM = 4.0
# However alike the cases are, differences below these are not worth a look.
LEAST_DICE, LEAST_GAIN, LEAST_SHARE, LEAST_LOG_VOLUME = 0.03, 0.015, 0.02, 0.05
LEAST_ABSENCE = 0.05
# Nor are those below these shares of the Dice that the model usually loses: by chance, a weak
# model's errors often look like a shift or an early end.
CHANCE_LOSS, CHANCE_GAIN = 0.5, 0.15
# A free shift fits nearly anything a little, so a flip or a swap may fit less well and still win.
SHIFT_HANDICAP = 0.05
SIDES = (("left", "right"), ("back", "front"), ("bottom", "top"))  # of each RAS axis
# In a normal distribution, this quantile lies one standard deviation above the median. Unlike the
# median deviation, it also sees a tail on one side, as of a cord that is drawn to any length.
ONE_DEVIATION = 0.84
MOST_PAIRED = 200  # cases, of which each pair gives a slope


@dataclass(frozen=True)
class Verdict:
    case: str
    class_index: int
    score: float  # in usual spreads of its class
    reason: str

    @property
    def is_suspect(self) -> bool:
        return self.score >= SUSPECT_FROM


def rank(cases: Mapping[str, Mapping[int, Evidence]], names: Sequence[str]) -> list[Verdict]:
    """Every drawn class of every case, worst first."""
    verdicts: list[Verdict] = []
    for index in range(len(names)):
        own = {case: classes[index] for case, classes in cases.items() if index in classes}
        verdicts += _of_drawn(own, index, names)
        verdicts += _of_empty(own, index)
    return sorted(verdicts, key=lambda verdict: -verdict.score)


def _of_empty(cases: Mapping[str, Evidence], index: int) -> Iterator[Verdict]:
    """An empty mask is suspect if the model is sure of a usual piece, and few others are empty."""
    drawn = [own for own in cases.values() if own.fit]
    if not drawn:
        yield from (Verdict(case, index, 0, "no held-out case has it") for case in cases)
        return
    small_ml = np.quantile([own.mask_ml for own in drawn], 0.1)
    usual_sureness = max(float(np.median([own.sure_of_class for own in drawn])), 0.01)
    # A model that often misses the class says little by missing it here.
    missed_share = np.mean([own.largest_ml < small_ml / 2 for own in drawn])
    spread = max((len(cases) - len(drawn) - 1) / len(cases), LEAST_ABSENCE)
    for case, own in cases.items():
        if own.fit:
            continue
        found = min(1, own.largest_ml / small_ml) * min(1, own.sure_of_class / usual_sureness)
        score = float(max(found, missed_share) / spread)
        reason = f"the mask is empty, and the model finds {format_amount(own.predicted_ml)} ml"
        if missed_share > found:
            reason = f"{reason}, but often misses this class"
        if score >= SUSPECT_FROM:
            reason = f"missing: {reason}; {len(drawn)} of {len(cases)} cases have the class"
        yield Verdict(case, index, score, reason)


def _of_drawn(cases: Mapping[str, Evidence], index: int, names: Sequence[str]) -> Iterator[Verdict]:
    fits = {case: own.fit for case, own in cases.items() if own.fit}
    if not fits:
        return
    usual = _Usual([cases[case] for case in fits], list(fits.values()))
    for row, case in enumerate(fits):
        score = float(usual.scores[row])
        reason = usual.reason(row, names) if score >= SUSPECT_FROM else "nothing unusual"
        yield Verdict(case, index, score, reason)


class _Usual:
    """One class's masks that are not empty. Each array has a row for each, in usual spreads."""

    def __init__(self, evidence: Sequence[Evidence], fits: Sequence[Fit]) -> None:
        self._fits, self._mask_ml = fits, np.array([own.mask_ml for own in evidence])
        dice = np.array([fit.dice for fit in fits])
        self._dice = float(np.median(dice))
        by_chance = CHANCE_LOSS * (1 - self._dice)
        self._expected_ml = expected_ml(self._mask_ml, np.array([f.touched_ml for f in fits]))
        surplus = np.log(self._mask_ml / self._expected_ml)
        self._large, self._small = (excess(s, LEAST_LOG_VOLUME) for s in (surplus, -surplus))
        self._gaps = excess([fit.gaps for fit in fits], LEAST_SHARE)
        self._ends = excess([fit.cut_ends for fit in fits], max(LEAST_SHARE, by_chance))
        moved_dice = np.array([max(_moves(fit).values()) for fit in fits])
        self._moved = excess(moved_dice - dice, max(LEAST_GAIN, CHANCE_GAIN * (1 - self._dice)))
        measures = [
            excess(-dice, max(LEAST_DICE, by_chance)),
            self._moved,
            self._large,
            self._small,
            self._gaps.max(1),
            self._ends.max((1, 2)),
        ]
        self.scores = np.maximum(np.max(measures, axis=0), 0) * _confidence(evidence)

    def reason(self, row: int, names: Sequence[str]) -> str:
        fit = self._fits[row]
        notable = min(SUSPECT_FROM, self.scores[row] / 2)
        kind, moved_dice = max(_moves(fit).items(), key=lambda move: move[1])
        explains = moved_dice - fit.dice >= (self._dice - fit.dice) / 2
        if self._gaps[row].max() >= notable:
            axis = int(self._gaps[row].argmax())
            share = fit.gaps[axis]
            return f"slices left out: {share:.0%} of it lies in gaps along {AXES[axis]}"
        if self._moved[row] >= notable and explains:
            return _move_text(fit, kind, names)
        volumes = f"{format_amount(self._mask_ml[row])} ml"
        volumes += f", where about {format_amount(self._expected_ml[row])} is expected"
        if self._large[row] >= notable:
            return f"too large: {volumes}"
        axis, end = np.unravel_index(self._ends[row].argmax(), (3, 2))
        share, lost_share = fit.cut_ends[axis, end], 1 - self._mask_ml[row] / self._expected_ml[row]
        # A mask that shrank all round also ends early, but has lost far more than that.
        if self._ends[row].max() >= notable and share >= lost_share / 2:
            return f"slices left out: it ends early at the {SIDES[axis][end]}, by {share:.0%}"
        if self._small[row] >= notable:
            return f"too small: {volumes}"
        return f"unlike the prediction: Dice {fit.dice:.2f}, where {self._dice:.2f} is usual"


def _confidence(evidence: Sequence[Evidence]) -> Array:
    """Below 1 where the model is less sure than usual of what it disputes."""
    sureness = np.array([own.sure_of_dispute for own in evidence])
    return np.asarray(np.minimum(1, sureness / max(float(np.median(sureness)), 0.01)))


def _moves(fit: Fit) -> dict[str, float]:
    """The Dice once the mask is put right in each way."""
    moves = {"shift": max(fit.shift.dice - SHIFT_HANDICAP, fit.dice)}
    moves |= dict(zip(AXES, fit.flipped_dice.tolist(), strict=True))
    return moves | ({"swap": fit.swap.dice} if fit.swap else {})


def _move_text(fit: Fit, kind: str, names: Sequence[str]) -> str:
    if kind == "shift":
        what, dice = f"shifted {_direction(fit.shift)}", fit.shift.dice
    elif kind == "swap" and fit.swap:
        what, dice = f"swapped with {names[fit.swap.other]}", fit.swap.dice
    else:
        what, dice = f"flipped along {kind}", _moves(fit)[kind]
    return f"{what}: undoing that raises Dice from {fit.dice:.2f} to {dice:.2f}"


def _direction(shift: Shift) -> str:
    axis = int(np.abs(shift.mm).argmax())
    side = SIDES[axis][int(shift.mm[axis] > 0)]
    return f"by {np.linalg.norm(shift.mm):.0f} mm, towards the {side}"


def excess(values: Array | Sequence[Array], least_spread: float) -> Array:
    """How many usual spreads each case lies above the median. Cases are the first axis."""
    usual = np.median(values, axis=0)
    high = np.quantile(values, ONE_DEVIATION, axis=0, method="lower")
    return np.asarray((values - usual) / np.maximum(high - usual, least_spread))


def expected_ml(drawn_ml: Array, predicted_ml: Array) -> Array:
    """Each mask's volume, as its prediction and the other cases suggest.

    A good model is followed. One whose volumes say little of the masks' gives way to their median.
    """
    from scipy import stats

    drawn = np.log(drawn_ml)
    # A prediction that is smaller than any mask has failed, and says no more than that.
    predicted = np.log(np.maximum(predicted_ml, np.quantile(drawn_ml, 0.1) / 2))
    slope = 1.0
    if np.ptp(predicted[:MOST_PAIRED]):
        line = stats.siegelslopes(drawn[:MOST_PAIRED], predicted[:MOST_PAIRED])
        slope = np.clip(line.slope, 0, 1)
    return np.asarray(np.exp(slope * predicted + np.median(drawn - slope * predicted)))
