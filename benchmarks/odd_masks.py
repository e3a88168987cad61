"""Count the corrupted masks that `segtrain check` flags as outliers, and the intact ones.

Each case is read once and corrupted in memory. A tenth of the cases is corrupted at a time, until
each has had its turn.
"""

import argparse
from collections.abc import Iterator

import numpy as np

from benchmarks.corruption import replaced, resized, swapped
from segtrain.config import load_config
from segtrain.data.case_stats import CaseStats, labelled_boxes, measure_case, measure_regions
from segtrain.data.classes import declared_classes, find_label_schema
from segtrain.data.dataset_stats import mask_reading
from segtrain.data.discovery.finder import find_cases
from segtrain.data.outliers import check_outlier_masks
from segtrain.geometry import AXES, Array, Volume

TURNS = 10


def corruptions(codes: Array, random: np.random.Generator) -> Iterator[tuple[str, Array]]:
    """The codes, in RAS order, corrupted in each way."""
    counts = np.bincount(codes.ravel())
    structures = 1 + np.flatnonzero(counts[1:] > counts[1:].max() / 50)  # and no slivers of overlap
    one, *others = random.permutation(structures)
    mask, axis = codes == one, int(random.integers(3))
    if others:
        yield "two classes swapped", swapped(codes, one, others[0])
    for flipped, name in enumerate(AXES):
        yield f"all flipped along {name}", np.flip(codes, flipped)
    width = round(mask.sum() ** (1 / 3))
    yield "all shifted by a class's width", np.roll(codes, width, axis)
    yield "one shifted by its width", replaced(codes, one, np.roll(mask, width, axis))
    for voxels in (1, 3):
        yield f"one dilated by {voxels} voxels", resized(codes, one, voxels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    config = load_config(parser.parse_args().config)
    random = np.random.default_rng(0)
    dataset = find_cases(config.data)
    clean: dict[str, CaseStats] = {}
    by_way: dict[str, dict[str, CaseStats]] = {}
    for case in dataset.cases:
        clean[case.id], scan, regions = measure_case(case, mask_reading(config, dataset))
        image = scan.volume.oriented(AXES)
        for way, codes in corruptions(
            Volume(regions.codes, regions.grid).oriented(AXES).array, random
        ):
            measured = tuple(measure_regions(image, codes, regions, labelled_boxes(codes, regions)))
            by_way.setdefault(way, {})[case.id] = clean[case.id].replace(regions=measured)
    labelling, _ = find_label_schema(declared_classes(config.data, dataset), None, clean.values())

    findings = list(check_outlier_masks(clean, labelling))
    print(*findings, f"intact: {len(findings)} of {len(clean)} named", sep="\n")
    before = {finding.case for finding in findings}
    for way, cases in by_way.items():
        found, false = 0, set()
        for turn in range(TURNS):
            chosen = dict(list(cases.items())[turn::TURNS])
            named = {finding.case for finding in check_outlier_masks(clean | chosen, labelling)}
            found += len(named & chosen.keys() - before)
            false |= named - chosen.keys() - before
        print(f"{way}: {found} of {len(cases.keys() - before)} named, and {len(false)} others")


if __name__ == "__main__":
    main()
