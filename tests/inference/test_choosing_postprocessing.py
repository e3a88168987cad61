import numpy as np
import pytest
from scipy.stats import binomtest

from segtrain.config import dump_config, load_config
from segtrain.evaluation import results
from segtrain.events import WarningLog
from segtrain.inference.postprocessing import classes_that_gain, single_component_classes
from segtrain.metrics.scores import CaseScore, ClassScore
from segtrain.model.model_file import ModelFile, read_model_file
from segtrain.outputs import write_text
from segtrain.plan import SplitManifest
from segtrain.runs.folder import Run
from segtrain.training.finishing import finish_run
from tests.commands import sites
from tests.inference.builders import segmenter, thresholding
from tests.metrics.builders import label_map


def gains(changes, patients=None):
    patients = patients or range(len(changes))
    score = (ClassScore("found", dice=0.5),)
    cases = [CaseScore(f"c{n}", f"c{n}", score, f"p{p}") for n, p in enumerate(patients)]
    filtered = [[None if change is None else 0.5 + change] for change in changes]
    return classes_that_gain(cases, filtered) == (0,)


def test_a_gain_must_pass_a_sign_test_over_patients():
    for winners in range(1, 12):
        for losers in range(4):
            p = binomtest(winners, winners + losers, alternative="greater").pvalue
            assert gains([0.3] * winners + [-0.005] * losers + [0, None]) == (p <= 0.05)
    assert not gains([0.3] * 10, patients=[0, 1] * 5)
    assert classes_that_gain([], []) == ()


def test_one_harmed_case_or_a_falling_mean_outweighs_any_count():
    assert not gains([0.3] * 20 + [-0.02])
    assert not gains([0.0002] * 20 + [-0.009])


def components(*sizes):
    codes = np.concatenate([[1] * size + [0] for size in sizes]).astype(np.uint8)
    return label_map(codes.reshape(-1, 1, 1))


@pytest.mark.parametrize(
    ("outlier", "others", "expected"),
    [((100, 1), 20, (0,)), ((100, 1, 1), 5, ()), ((100, 10), 20, ()), ((90_000, 600), 20, ())],
    ids=[
        "an isolated voxel",
        "often several components",
        "one second lesion",
        "a satellite of 10 mm",
    ],
)
def test_a_class_must_have_one_component_in_the_references(outlier, others, expected):
    assert (
        single_component_classes([0], [components(50)] * others + [components(*outlier)])
        == expected
    )


@pytest.mark.parametrize(
    ("held_out_count", "training_lesions", "chosen"), [(5, 1, (0,)), (2, 1, ()), (5, 2, ())]
)
def test_training_chooses_on_enough_patients_and_on_the_training_masks_too(
    tmp_path, monkeypatch, held_out_count, training_lesions, chosen
):
    for seed in range(held_out_count + 1):
        mask = (sites.blocks(seed, 1 if seed else training_lesions) > 0).astype(np.uint8)
        image = np.where(mask, 100, -100).astype(np.int16)
        image[*np.argwhere(sites.blocks(seed, 3) == 3)[0] + 2] = 100
        sites.write_case(tmp_path / "site", f"c{seed}", image, mask)
    model, run = thresholding(((0, 0), (1, 0)), values=(1,)), Run(tmp_path / "run")
    split = SplitManifest(train={"c0": ""}, val={f"c{n + 1}": "" for n in range(held_out_count)})
    run.write_plan(model.plan.replace(split=split))
    write_text(run.config, dump_config(load_config(tmp_path / "site")))
    monkeypatch.setattr(results, "write_report", lambda path, _: write_text(path, "<p>\n"))
    file = ModelFile(run.model, model.plan, model.weights, frozenset(), model.provenance)
    finish_run(run, file, lambda _: segmenter(model), WarningLog(sites.Heard()), is_fold=False)
    assert read_model_file(run.model).plan.largest_component_only == chosen
