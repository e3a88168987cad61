"""What is usual for a class, in terms that a few wrong masks do not move."""

from collections.abc import Sequence

import numpy as np

from segtrain.geometry import Array

# In a normal distribution, this quantile lies one standard deviation above the median. Unlike the
# median deviation, it also sees a tail on one side, as of a cord that is drawn to any length.
ONE_DEVIATION = 0.84
MOST_PAIRED = 200  # cases, of which each pair gives a slope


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
