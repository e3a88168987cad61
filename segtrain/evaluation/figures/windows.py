"""Which of a scan's values are drawn black, and which white."""

import numpy as np
from numpy.typing import NDArray

from segtrain.geometry import Array

# Of CT, MR and PET, only CT has many values below this: fat and air.
CT_BELOW = -50
SOFT_TISSUE_HU = (-160, 240)
LUNG_TO_BONE_HU = (-1000, 1200)


def is_ct(values: Array) -> bool:
    values = _finite(values)
    return bool(values.size and np.percentile(values, 2) < CT_BELOW)


def ct_window(labelled: Array) -> tuple[float, float]:
    """Soft tissue, unless the values under the mask are mostly those of lung or bone."""
    labelled, (low, high) = _finite(labelled), SOFT_TISSUE_HU
    is_soft = not labelled.size or low < np.median(labelled) < high
    return SOFT_TISSUE_HU if is_soft else LUNG_TO_BONE_HU


def percentile_window(shown: Array) -> tuple[float, float]:
    shown = _finite(shown)
    if not shown.size or shown.min() == shown.max():
        return 0, 1
    # The top comes from the body alone, which may be a small part of an otherwise empty scan.
    black, white = np.percentile(shown, 0.5), np.percentile(shown[shown > shown.min()], 99.5)
    return float(black if black < white else shown.min()), float(white)


def to_grey(values: Array, black: float, white: float) -> NDArray[np.uint8]:
    scaled = np.clip((values.astype(float) - black) / (white - black), 0, 1)
    return np.asarray(np.rint(255 * np.nan_to_num(scaled)), np.uint8)


def _finite(values: Array) -> Array:
    return np.asarray(values[np.isfinite(values)], float)
