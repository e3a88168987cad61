"""Measure the size of a report of many cases, and count how many of them can be seen.

A few noisy synthetic scans stand in turn for all the cases. Noise compresses worse than anatomy.
"""

import argparse
from itertools import cycle
from pathlib import Path

import numpy as np
from scipy import ndimage

from segtrain.geometry import Grid, Volume
from segtrain.labels import LabelMap
from segtrain.metrics.scores import CaseScore, score_classes
from segtrain.metrics.summary import summarise
from segtrain.report.pictures import Gallery, draw_class
from segtrain.report.validation_page import Report, write_report

SHAPE = (160, 160, 32)
SCANS = 5


def make_scan(seed: int, class_count: int, slice_mm: float) -> tuple[Volume, LabelMap, LabelMap]:
    """An image, its reference, and a prediction with ragged edges."""
    rng, grid = np.random.default_rng(seed), Grid(SHAPE, np.diag([1, 1, slice_mm, 1]))
    fields = ndimage.zoom(rng.normal(size=(class_count + 1, 5, 5, 2)), (1, 32, 32, 16), order=1)
    fields[0] = 0.5
    members = np.eye(class_count + 1, dtype=bool)[:, 1:]
    truth, predicted = (
        LabelMap(scores.argmax(axis=0).astype(np.uint8), grid, members)
        for scores in (fields, fields + rng.normal(0, 0.03, fields.shape))
    )
    image = rng.uniform(0, 100, class_count + 1)[truth.codes] + rng.normal(100, 15, SHAPE)
    return Volume(image[None], grid), truth, predicted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the report to write")
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--classes", type=int, default=2)
    parser.add_argument("--slice-mm", type=float, default=1, help="from 3, pictures are montages")
    arguments = parser.parse_args()
    scans = [make_scan(seed, arguments.classes, arguments.slice_mm) for seed in range(SCANS)]
    scored = [(scan, score_classes(scan[2], scan[1])) for scan in scans]
    gallery, cases = Gallery(arguments.cases), []
    for number, (scan, classes) in zip(range(arguments.cases), cycle(scored)):
        cases.append(CaseScore(f"case_{number:04}", f"case_{number:04}", classes))
        gallery.add(cases[-1], *scan)
    examples = [
        (role, case, draw_class(*scan, case.worst_first[0]))
        for role, case, scan in zip(("Worst", "Median", "Best"), cases, scans, strict=False)
    ]
    summary = summarise(cases, [f"class_{number + 1}" for number in range(arguments.classes)])
    report = Report("synthetic", summary, None, examples, {}, [], [], [], gallery.pictures)
    write_report(arguments.output, report)
    counts = [len(pictures) for pictures in gallery.pictures.values()]
    print(
        f"{arguments.output.stat().st_size / 1e6:.1f} MB for {len(cases)} cases, "
        f"with {min(counts)} to {max(counts)} of {arguments.classes} classes pictured in each"
    )


if __name__ == "__main__":
    main()
