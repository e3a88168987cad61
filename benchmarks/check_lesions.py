"""Check segtrain's lesion counts and F1 against panoptica's, under the same rule.

The masks are random blobs that merge, split and touch. The status is 1 if any score differs.

    pip install panoptica    # in an environment of its own: it wants older NumPy, rich and typer
"""

import argparse
import sys
from collections import Counter
from functools import cache

import numpy as np
from scipy import ndimage

from segtrain.geometry import Grid
from segtrain.labels import LabelMap
from segtrain.metrics.lesions import MIN_IOU
from segtrain.metrics.scores import score_classes

MEMBERS = np.array([[False], [True]])


@cache
def evaluator():
    import panoptica  # Imported here, so that --help works without it.

    return panoptica.Panoptica_Evaluator(
        panoptica.InputType.SEMANTIC,
        # cc3d's components are 26-connected.
        panoptica.ConnectedComponentsInstanceApproximator(panoptica.CCABackend.cc3d),
        panoptica.NaiveThresholdMatching(panoptica.Metric.IOU, MIN_IOU),
        instance_metrics=[panoptica.Metric.IOU],
        global_metrics=[],
    )


def make_masks(seed: int) -> list[np.ndarray]:
    """A prediction and a reference, from nearly equal to nearly unrelated."""
    rng = np.random.default_rng(seed)
    shared, *noises = rng.normal(size=(3, *rng.integers(20, 40, 3)))
    unlike, blur = rng.uniform(0.2, 1.5), rng.uniform(1, 2)
    fields = [ndimage.gaussian_filter(shared + unlike * noise, blur) for noise in noises]
    return [(f > np.quantile(f, rng.uniform(0.88, 0.99))).astype(np.uint8) for f in fields]


def with_segtrain(predicted: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    grid = Grid(truth.shape, np.eye(4))
    [score] = score_classes(LabelMap(predicted, grid, MEMBERS), LabelMap(truth, grid, MEMBERS))
    return score.lesions.to_json()


def with_panoptica(predicted: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    result = evaluator().evaluate(predicted, truth, result_all=False, verbose=False)["ungrouped"]
    return {"found": result.tp, "missed": result.fn, "spurious": result.fp, "f1": result.rq}


def count_shared(mask: np.ndarray, other: np.ndarray) -> int:
    """Count the connected components of `mask` that overlap several of `other`."""
    ours, theirs = (ndimage.label(array, np.ones((3, 3, 3)))[0] for array in (mask, other))
    both = (ours > 0) & (theirs > 0)
    return int(np.sum(np.bincount(np.unique([ours[both], theirs[both]], axis=1)[0]) > 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=300)
    pairs = parser.parse_args().pairs
    totals, differing = Counter(), 0
    for seed in range(pairs):
        predicted, truth = make_masks(seed)
        ours, theirs = with_segtrain(predicted, truth), with_panoptica(predicted, truth)
        if not np.allclose(list(ours.values()), list(theirs.values()), rtol=0, atol=1e-12):
            differing += 1
            print(f"seed {seed}: segtrain {ours}, panoptica {theirs}")
        totals.update({name: ours[name] for name in ("found", "missed", "spurious")})
        totals.update(merges=count_shared(predicted, truth), splits=count_shared(truth, predicted))
    print(", ".join(f"{count} {name}" for name, count in totals.items()))
    print(f"{differing} of {pairs} pairs of masks differ")
    sys.exit(1 if differing else 0)


if __name__ == "__main__":
    main()
