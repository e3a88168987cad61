import math
from dataclasses import astuple

import numpy as np
import pytest

from segtrain.data.phantoms import phantom
from segtrain.errors import InputError
from segtrain.events import Note, WarningEvent
from segtrain.model.building import training_flops
from segtrain.planning import compute_budget
from segtrain.planning.compute_budget import Speed, line_through
from segtrain.runs.budget import Budget
from segtrain.runs.migration import parse_plan
from tests.plans import ball, planned, write_cases
from tests.training.builders import CPU

LONG = "train.steps=5000"  # long enough, with a few small scans, to mirror along every axis


def phantoms(folder, shape, spacing_mm, count=2):
    pairs = [phantom(n, shape) for n in range(count)]
    return write_cases(folder, [(image.array[0], mask.array) for image, mask in pairs], spacing_mm)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return phantoms(tmp_path_factory.mktemp("small"), (40, 36, 24), (1, 1, 1))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return phantoms(tmp_path_factory.mktemp("large"), (192, 192, 160), (1, 1, 1), count=1)


@pytest.fixture
def speed(monkeypatch):
    """A device of 100 GFLOP/s."""
    monkeypatch.setattr(compute_budget, "measure_speed", lambda *_: Speed(1e11, 0))


def step_flops(plan):
    return plan.recipe.batch_size * training_flops(plan.network, plan.patch)


def test_a_budget_in_steps_consults_no_clock(small, monkeypatch):
    monkeypatch.setattr(compute_budget, "measure_speed", None)
    assert planned(small, "train.epochs=2")[1] == planned(small)[1]


def test_every_auto_has_a_reason_and_the_plan_survives_json(small):
    plan = planned(small)[1]
    settings = {decision.setting.split(" (")[0] for decision in plan.decisions if decision.reason}
    assert settings >= {
        *("data.spacing", "data.window", "data.modality", "model.features", "model.residual"),
        *("loss.activation", "loss.batch_dice", "loss.weights", "train.patch", "train.batch_size"),
        *("train.optimizer", "train.lr", "train.augment", "train.mirror", "cache"),
    }
    assert parse_plan(plan.model_dump_json(), "plan.json") == plan


@pytest.mark.parametrize("setting", ["norm=group", "network=segresnet", "network=mednext"])
def test_every_network_is_sized_to_the_step(small, setting):
    plan = planned(small, f"model.{setting}")[1]
    assert compute_budget.CPU_STEP_FLOPS / 3 < step_flops(plan) <= compute_budget.CPU_STEP_FLOPS
    assert parse_plan(plan.model_dump_json(), "plan.json") == plan


def test_a_larger_budget_buys_more_steps_larger_steps_and_a_finer_spacing(large, speed):
    seconds = (120, 1200, 36000)
    plans = [planned(large, f"train.time={time}s")[1] for time in seconds]
    costs = list(map(step_flops, plans))
    steps = [time * 1e11 / cost for time, cost in zip(seconds, costs, strict=True)]
    assert costs == sorted(set(costs))
    assert 400 < steps[0] < steps[1] < steps[2]
    assert math.prod(plans[0].preprocessing.spacing_mm) > math.prod(
        plans[2].preprocessing.spacing_mm
    )


def test_a_day_on_a_large_gpu_gets_a_large_residual_encoder(large):
    plan = planned(large, "train.time=24h", "engine.device=cuda", "engine.memory=40GB")[1]
    assert plan.network.residual
    assert [stage.features for stage in plan.network.stages] == [32, 64, 128, 256, 320, 320]
    assert [stage.encoder_depth for stage in plan.network.stages] == [1, 3, 4, 6, 6, 6]
    assert math.prod(plan.patch) >= 128**3
    assert plan.preprocessing.spacing_mm == (1, 1, 1)


def test_a_day_on_small_scans_gets_no_deep_encoder_and_is_reported_as_too_long(small):
    events, settings = [], ("train.time=24h", "engine.device=cuda")
    assert not planned(small, *settings, on_event=events.append)[1].network.residual
    assert any("better spent on --cv" in event.message for event in events)
    assert planned(small, *settings, "model.residual=true")[1].network.residual


def test_a_steps_fixed_cost_makes_for_fewer_and_larger_steps():
    def planned_for(fixed_seconds):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(compute_budget, "measure_speed", lambda *_: Speed(3e14, fixed_seconds))
            found = compute_budget.plan_compute_budget(
                Budget(unit="seconds", amount=60), CPU, "fp32", None, 1
            )
        return found.step_flops, found.steps(found.step_flops)

    assert planned_for(0.02) == (6e12, 1500)
    assert planned_for(0)[0] < 3e12


def test_two_timed_steps_give_the_speed_and_the_fixed_cost():
    assert astuple(line_through((1e11, 0.003), (8e11, 0.010))) == pytest.approx((1e14, 0.002))
    host_bound = line_through((1e11, 0.0121), (8e11, 0.012))
    assert astuple(host_bound) == pytest.approx((2e14, 0.008))
    assert line_through((1e11, 0.001), (8e11, 0.016)) == Speed(5e13, 0)


def test_a_thin_class_keeps_the_spacing_fine(tmp_path, speed):
    mask = np.zeros((160, 160, 100))
    mask[40:44, 60:64, 10:90] = 1
    plan = planned(write_cases(tmp_path, [(mask + 1, mask)]), "train.time=1m")[1]
    assert plan.preprocessing.spacing_mm[1:] == (1, 1)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_thick_slices_become_the_slice_axis_and_are_not_convolved_at_first(tmp_path, axis):
    shape, spacing_mm = (tuple(np.roll(v, axis).tolist()) for v in ((10, 64, 64), (8.0, 1.5, 1.5)))
    plan = planned(phantoms(tmp_path, shape, spacing_mm))[1]
    assert plan.preprocessing.slice_axis == ("LR", "AP", "SI")[axis]
    assert plan.preprocessing.spacing_mm == (8, 1.5, 1.5)
    assert (plan.network.stages[0].kernel, plan.network.stages[1].stride) == ((1, 3, 3), (1, 2, 2))


def test_classes_that_differ_only_by_side_are_never_mirrored_into_each_other(tmp_path):
    mask = ball((32, 32, 32), (8, 16, 16), 4) + 2 * ball((32, 32, 32), (24, 16, 16), 4)
    data, events = write_cases(tmp_path, [((mask > 0) + 1, mask)] * 2), []
    assert planned(data, LONG)[1].recipe.mirror == ("AP", "SI")
    plan = planned(data, "train.mirror=[LR,SI]", on_event=events.append)[1]
    assert plan.recipe.mirror == ("SI",)
    assert any(isinstance(e, WarningEvent) and "swap sides along LR" in e.message for e in events)


@pytest.mark.parametrize(
    ("places", "axes"), [((8, 8), ("AP", "SI")), ((8, 24), ("LR", "AP", "SI"))]
)
def test_a_lone_class_is_mirrored_only_if_it_occurs_on_both_sides(tmp_path, places, axes):
    masks = [ball((32, 32, 32), (place, 10, 16), 4) for place in places]
    data = write_cases(tmp_path, [(mask + 1, mask) for mask in masks])
    assert planned(data, LONG)[1].recipe.mirror == axes


@pytest.mark.parametrize(
    ("tips", "axes"),
    [
        (("right", "right", "right"), ()),
        (("left", "left", "left"), ()),
        (("left", "right", "right"), ("LR",)),
        (("front", "front", "front"), ("LR",)),
    ],
)
def test_only_a_long_run_shows_mirror_images_that_no_patient_has(tmp_path, tips, axes):
    x, y, z = np.ogrid[:32, :32, :32]
    cone = (x >= 10) & (np.hypot(y - 16, z - 16) < (28 - x) / 2)
    cones = {"right": cone, "left": cone[::-1], "front": cone.swapaxes(0, 1)}
    data = write_cases(tmp_path, [(cones[tip] + n + 1, cones[tip]) for n, tip in enumerate(tips)])
    short, long = (planned(data, steps)[1].recipe for steps in ("train.steps=50", LONG))
    assert (short.augment, short.mirror) == ("strong", axes)
    assert long.mirror == ("LR", "AP", "SI")
    medium = planned(data, "train.steps=1000", "train.batch_size=2")[1].recipe
    assert medium.mirror == (long.mirror if axes else ())
    assert planned(data, "train.steps=50", "train.mirror=LR")[1].recipe.mirror == ("LR",)


@pytest.mark.parametrize(("organ", "axes"), [(0, ("LR", "AP", "SI")), (2, ("LR",))])
def test_a_short_run_mirrors_lesions_along_every_axis_but_not_their_organ(tmp_path, organ, axes):
    around = organ * ball((32, 32, 32), (16, 16, 16), 14)
    masks = [np.where(ball((32, 32, 32), (16, 16, 16), r), 1, around) for r in (2, 4, 8)]
    data = write_cases(tmp_path, [(mask + 1, mask) for mask in masks])
    recipe = planned(data, "train.steps=50")[1].recipe
    assert (recipe.augment, recipe.mirror) == ("strong", axes)


def test_a_class_one_voxel_wide_or_in_no_case_is_not_asymmetric(tmp_path):
    mask = np.zeros((31, 32, 32), int)
    mask[15, 8:24, 8:24] = 1
    data = write_cases(tmp_path, [(mask + 1, mask)]) | {"classes": {"sheet": 1, "absent": 2}}
    assert planned(data, "train.steps=20")[1].recipe.mirror == ("LR",)


def test_a_patch_that_the_strides_do_not_divide_is_rounded_with_a_message(small):
    events = []
    settings = ["train.patch=[37,30,21]", "model.features=[4,8,16]"]
    assert planned(small, *settings, on_event=events.append)[1].patch == (24, 32, 40)
    assert Note("train.patch is rounded to 40 x 32 x 24, to be divisible by the strides.") in events


@pytest.mark.parametrize(("time", "is_said"), [("1s", True), ("2m", False)])
def test_a_budget_too_small_is_planned_for_with_a_warning(small, speed, time, is_said):
    events = []
    planned(small, f"train.time={time}", on_event=events.append)
    assert any("too small for a useful model" in event.message for event in events) == is_said


def test_a_ct_window_holds_the_classes_and_cuts_off_the_air(small):
    [channel] = planned(small)[1].preprocessing.channels
    assert channel.modality == "ct"
    assert -200 < channel.scaling.low < 55 - 2 * 18
    assert 110 + 2 * 18 < channel.scaling.high < 300


def test_softmax_is_refused_for_classes_that_turn_out_to_nest(tmp_path):
    masks = [ball((16, 16, 16), (8, 8, 8), radius) for radius in (6, 3)]
    data = write_cases(tmp_path, [(mask + 1, mask) for mask in masks])
    (tmp_path / "mask_0.nii").rename(tmp_path / "organ_0.nii")
    (tmp_path / "mask_1.nii").rename(tmp_path / "core_0.nii")
    (tmp_path / "image_1.nii").unlink()
    data |= {"labels": "{class}_{n}.nii"}
    assert planned(data)[1].loss.activation == "sigmoid"
    with pytest.raises(InputError, match="the classes are nested"):
        planned(data, "loss.activation=softmax")


def test_augmentation_grows_strong_once_the_scans_are_seen_often(small):
    short, long = (planned(small, f"train.steps={steps}")[1].recipe for steps in (2, 1000))
    assert (short.augment, short.mirror) == ("light", ())
    # A phantom's organ keeps to the right.
    assert (long.augment, long.mirror) == ("strong", ("AP", "SI"))


def test_a_small_slice_gets_a_wider_network_and_keeps_its_whole_patch(small, large):
    whole, partial = (planned(data, "model.type=unet2.5d")[1] for data in (small, large))
    assert whole.patch[1:] >= (36, 40)
    assert whole.network.stages[0].features > partial.network.stages[0].features
