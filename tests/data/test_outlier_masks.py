"""Outlier masks, among cases whose fields of view differ."""

import numpy as np
import pytest

from segtrain.commands.check import check
from segtrain.data.case_stats import CaseStats, RegionStats
from segtrain.data.classes import find_label_schema
from segtrain.data.outliers import check_outlier_masks
from tests.commands import sites

PLACES_MM = {"cord": (0, -30, 0), "jaw": (0, 50, 0), "left": (-50, 0, 20), "right": (50, 0, 20)}


def similar_cases(count, framing_mm=40):
    """Organs of about 8 ml, each within a few millimetres of its place."""
    random, cases = np.random.default_rng(0), {}
    for number in range(count):
        regions = [
            RegionStats.model_construct(
                sources=(name,),
                voxels=round(8000 * random.lognormal(0, 0.2)),
                centre_mm=tuple(random.normal(place, 3)),
            )
            for name, place in PLACES_MM.items()
        ]
        cases[f"c{number}"] = CaseStats.model_construct(
            shape=(9, 9, 9),
            spacing_mm=(1, 1, 1),
            centre_mm=tuple(random.normal(0, framing_mm, 3)),
            regions=regions,
            names=(),
        )
    return cases


def change(cases, case, name, **changes):
    regions = cases[case].regions
    place = list(PLACES_MM).index(name)
    regions[place] = regions[place].replace(**changes)


def named(cases):
    labelling, _ = find_label_schema(None, None, cases.values())
    return {finding.case: finding.message for finding in check_outlier_masks(cases, labelling)}


@pytest.mark.parametrize("count", [3, 10, 200])
def test_ordinary_variation_is_not_reported(count):
    assert named(similar_cases(count)) == {}


def test_only_the_wrong_class_is_reported_with_its_problem():
    cases = similar_cases(40)
    change(cases, "c1", "jaw", voxels=40_000)
    change(cases, "c2", "cord", centre_mm=(0, -30, 60))
    change(cases, "c3", "left", sources=("right",))
    change(cases, "c3", "right", sources=("left",))
    found = named(cases)
    assert list(found) == ["c1", "c2", "c3"]
    median_ml = np.median([stats.regions[1].voxels for stats in cases.values()]) / 1000
    said = found["c1"].removeprefix("The mask is an outlier: jaw has 40 ml, and the median ")
    assert float(said.rstrip(".")) == pytest.approx(median_ml, abs=0.01)
    assert "further up than is usual beside the other classes" in found["c2"]
    assert "jaw" not in found["c2"] + found["c3"]
    assert [("further right" in how) for how in found["c3"].split(";")] == [True, False]


def test_a_second_population_is_not_reported():
    cases = similar_cases(40)
    for number in range(12):
        change(cases, f"c{number}", "cord", voxels=80_000, centre_mm=(0, -30, -200))
    assert named(cases) == {}


def test_a_flipped_mask_file_is_reported(tmp_path):
    mask = np.zeros(sites.SHAPE, np.uint8)
    mask[1:5, 4:9, 2:6] = 1
    for n in range(8):
        sites.write_case(
            tmp_path / "a", f"c{n}", sites.shaded(mask, n), mask[:: -1 if n == 5 else 1]
        )
    [warning] = map(str, check(sites.configured(tmp_path / "a"), sites.Heard()).findings)
    assert warning.startswith("c5: The mask is an outlier: class_1 lies 20 mm further right than")
