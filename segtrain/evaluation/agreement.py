"""How well predicted volumes agree with the reference's, after Bland and Altman."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from segtrain.evaluation.metrics import ClassScore

# Within this many standard deviations lie 95% of normally distributed differences.
DEVIATIONS = 1.96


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
