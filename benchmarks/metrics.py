"""Time segtrain's metrics against MONAI's on one scan of organ-like classes, and compare them."""

import argparse
import time

import numpy as np
import torch
from monai import metrics as monai_metrics
from scipy import ndimage

from segtrain.geometry import Grid
from segtrain.labels import LabelMap
from segtrain.metrics.scores import SURFACE_TOLERANCE_MM, score_classes

SPACING_MM = (0.8, 0.8, 1.5)
METRICS = ("dice", "iou", "hd95_mm", "surface_dice")


def make_masks(shape: tuple[int, ...], class_count: int) -> tuple[np.ndarray, np.ndarray]:
    """A prediction and a reference: lumpy ellipsoids, from a liver's size to an adrenal gland's."""
    rng = np.random.default_rng(0)
    predicted, truth = np.zeros((2, *shape), np.uint8)
    for code, size in enumerate(np.geomspace(0.17, 0.025, class_count), start=1):
        radii = np.maximum(size * rng.uniform(0.7, 1.3, 3) * shape, 2)
        centre = rng.uniform(0.2, 0.8, 3) * shape
        low = np.maximum(centre - 1.4 * radii, 0).astype(int)
        high = np.minimum(centre + 1.4 * radii, shape).astype(int)
        box = tuple(map(slice, low, high))
        axes = zip(np.ogrid[box], centre, radii, strict=True)
        radius = np.sqrt(sum(((at - middle) / extent) ** 2 for at, middle, extent in axes))
        radius += 0.12 * lumps(rng, radius.shape)
        truth[box][radius < 1] = code
        predicted[box][radius + 0.06 * lumps(rng, radius.shape) < 1] = code
    # Real predictions have small, distant components, which stretch a class's bounding box.
    for code in range(1, class_count + 1, 3):
        corner = rng.integers(0, np.array(shape) - 2)
        predicted[tuple(map(slice, corner, corner + 3))] = code
    return predicted, truth


def lumps(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return ndimage.zoom(rng.normal(size=(6, 6, 6)), np.divide(shape, 6), order=1)


def score_with_segtrain(predicted: np.ndarray, truth: np.ndarray, class_count: int) -> np.ndarray:
    grid = Grid(truth.shape, np.diag([*SPACING_MM, 1]))
    members = np.eye(class_count + 1, dtype=bool)[:, 1:]
    scores = score_classes(LabelMap(predicted, grid, members), LabelMap(truth, grid, members))
    return np.array([[getattr(score, name) for name in METRICS] for score in scores], float)


def score_with_monai(predicted: np.ndarray, truth: np.ndarray, class_count: int) -> np.ndarray:
    """Class by class: at full size, one float one-hot of all 30 is 9 GB."""
    options = {"include_background": True, "spacing": SPACING_MM}
    rows = []
    for code in range(1, class_count + 1):
        pair = [torch.from_numpy(mask == code)[None, None] for mask in (predicted, truth)]
        scores = [
            monai_metrics.compute_dice(*pair),
            monai_metrics.compute_iou(*pair),
            monai_metrics.compute_hausdorff_distance(*pair, percentile=95, **options),
            monai_metrics.compute_surface_dice(*pair, [SURFACE_TOLERANCE_MM], **options),
        ]
        rows.append([score.item() for score in scores])
    return np.array(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=3, default=(512, 512, 300))
    parser.add_argument("--classes", type=int, default=30)
    arguments = parser.parse_args()
    masks = make_masks(tuple(arguments.shape), arguments.classes)
    print(
        f"{arguments.classes} classes on {'x'.join(map(str, arguments.shape))}, "
        f"{np.mean(masks[1] > 0):.0%} labelled, {torch.get_num_threads()} torch threads"
    )
    seconds, scores = [], []
    for name, score in (("segtrain", score_with_segtrain), ("MONAI", score_with_monai)):
        start = time.perf_counter()
        scores.append(score(*masks, arguments.classes))
        seconds.append(time.perf_counter() - start)
        print(f"{name:9}{seconds[-1]:8.2f} s", flush=True)
    print(f"segtrain takes {seconds[0] / seconds[1]:.3f} of MONAI's time")
    # MONAI gives no finite distance for a class that one mask lacks.
    comparable = np.isfinite(scores[1]).all(axis=1)
    differences = np.abs(scores[0] - scores[1])[comparable].max(axis=0)
    print(f"largest difference over {comparable.sum()} classes:")
    for name, difference in zip(METRICS, differences, strict=True):
        print(f"  {name:13}{difference:.1e}")


if __name__ == "__main__":
    main()
