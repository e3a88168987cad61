import numpy as np

from segtrain.geometry import Grid
from segtrain.labels import LabelMap
from segtrain.metrics.lesions import Lesions
from segtrain.metrics.scores import SCORES, CaseScore, ClassScore


def grid_of(shape, spacing_mm=(1, 1, 1)):
    return Grid(shape, np.diag([*spacing_mm, 1.0]))


def label_map(codes, class_count=1, spacing_mm=(1, 1, 1), grid=None):
    """Code n is class n - 1."""
    members = np.eye(class_count + 1, dtype=bool)[:, 1:]
    codes = codes.astype(np.uint8, copy=False)
    return LabelMap(codes, grid or grid_of(codes.shape, spacing_mm), members)


def voxels(shape, *indices):
    codes = np.zeros(shape, np.uint8)
    for index in indices:
        codes[index] = 1
    return codes


def case_score(case, *dice, group=None):
    """Each class is a `ClassScore` or just its Dice, where None means absent and 0 missed."""

    def score(d):
        if isinstance(d, ClassScore):
            return d
        if d is None:
            return ClassScore("absent")
        values = dict.fromkeys(SCORES, d) | {"iou": d / (2 - d), "hd95_mm": 9 - d}
        values |= {"truth_ml": 4, "predicted_ml": 3, "volume_error_ml": 1}
        lesions = Lesions((0, 0, 0, int(d > 0)), (0, 0, 0, int(d == 0)))
        return ClassScore("found" if d else "missed", lesions=lesions, **values)

    return CaseScore(case, group or case, tuple(map(score, dice)))
