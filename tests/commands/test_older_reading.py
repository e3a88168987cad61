"""A plan of format 1 gets files as the first release read them."""

import numpy as np
import SimpleITK as sitk
from numpy.testing import assert_array_equal

from segtrain import predict
from segtrain.data.dataset_stats import measure_dataset
from segtrain.data.discovery.finder import find_cases
from segtrain.events import ignore_event
from segtrain.runs.migration import parse_plan
from tests.commands import sites
from tests.commands.sites import Heard, blocks, shaded
from tests.data.test_slicer_files import write_site
from tests.inference.builders import blobs, make_plan, saved, thresholding
from tests.plans import planned
from tests.runs.test_migration import FIRST_READING


def in_microns(path):
    units = b'space units: "um" "um" "um"\nspace origin'
    path.write_bytes(path.read_bytes().replace(b"space origin", units, 1))
    return path


def test_a_run_on_slicers_files_in_microns_finds_its_data_unchanged(tmp_path):
    plain, root = tmp_path / "plain", write_site(tmp_path / "site", (1, 2), (1, 2))
    for seed in range(2):
        sites.write_case(plain, f"c{seed}", shaded(blocks(seed), seed), blocks(seed))
        image = root / f"images/c{seed}.nii"
        sitk.WriteImage(sitk.ReadImage(image), image.with_suffix(".nrrd"))
        image.unlink()
        in_microns(image.with_suffix(".nrrd"))
        in_microns(root / f"masks/c{seed}.nrrd")
    plan = planned({"root": plain, "fold": "all"}, "model.features=4,4")[1]
    stored = plan.replace(format_version=1).model_dump_json(exclude={"preprocessing": {"reading"}})
    older = parse_plan(stored, "plan")

    config = sites.configured(root, "data.fold=all")
    dataset = find_cases(config.data)
    assert measure_dataset(config, dataset, ignore_event, older).split_manifest == older.split
    spacing_mm = measure_dataset(config, dataset, ignore_event, plan).case_stats["c0"].spacing_mm
    assert spacing_mm == (0.002, 0.002, 0.003)


def test_a_model_sees_a_scan_in_microns_at_the_size_that_it_was_trained_on(tmp_path):
    hu, heard = blobs((13, 11, 9)), Heard()
    sitk.WriteImage(sitk.GetImageFromArray(hu.T), tmp_path / "a.nrrd")
    older = make_plan().preprocessing.replace(reading=FIRST_READING)
    saved(thresholding(preprocessing=older), tmp_path / "model.safetensors")
    scan = in_microns(tmp_path / "a.nrrd")
    [result] = predict(scan, tmp_path / "model.safetensors", tmp_path / "out", on_event=heard)
    assert not heard.warnings()
    assert_array_equal(sites.load(result.masks[0]), np.take([0, 3, 7], np.digitize(hu, [50, 150])))
