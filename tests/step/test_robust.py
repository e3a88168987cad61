"""`train.augment: robust`, and single changes set by hand."""

import numpy as np
import pytest
from scipy import ndimage

from segtrain.config import dump_config, load_config
from segtrain.errors import InputError
from segtrain.step.augmentation import MR_ONLY, STRONG, transforms_of
from segtrain.step.batches import Batches
from tests.plans import ball, sampler_for, write_cases
from tests.training.builders import CPU

SMALL = "model.features=[4,8]", "train.patch=16", "train.batch_size=4", "train.mirror=none"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    mask = ball((16, 16, 16), (8, 8, 8), 5)
    image = 100 + 40 * mask + np.random.default_rng(0).normal(0, 10, mask.shape)
    return write_cases(tmp_path_factory.mktemp("data"), [(image, mask)])


def images(data, *settings, micro_batch=4):
    batches = Batches(sampler_for(data, *SMALL, *settings), CPU)
    batch = batches.at(3, micro_batch)
    batches.close()
    return batch.images.numpy(), batch.labels.numpy()


def always(name, value):
    return (
        "train.augment=none",
        f"train.augment.{name}={{probability: 1, range: [{value}, {value}]}}",
    )


@pytest.mark.parametrize("name", MR_ONLY)
@pytest.mark.parametrize("kind", ["model.type=unet3d", "model.type=unet2.5d"])
def test_another_scanners_changes_reach_mr_alone_and_are_seeded(data, name, kind):
    plain, labels = images(data, kind, "train.augment=none")
    changed, same_labels = images(data, kind, *always(name, 0.5))
    assert np.abs(changed - plain).mean((1, 2, 3, 4)).min() > 0.02
    np.testing.assert_array_equal(same_labels, labels)
    np.testing.assert_allclose(
        images(data, kind, *always(name, 0.5), micro_batch=1)[0], changed, atol=1e-4
    )
    as_ct = images(data, kind, "data.modality=ct", "train.augment=none")[0]
    np.testing.assert_array_equal(
        images(data, kind, "data.modality=ct", *always(name, 0.5))[0], as_ct
    )


@pytest.mark.parametrize("name", MR_ONLY)
def test_a_ct_beside_an_mr_keeps_its_values(data, name):
    both = (
        "data.images={ct: 'image_{n}.nii', t1: 'image_{n}.nii'}",
        "data.modality={ct: ct, t1: mr}",
    )
    plain = images(data, *both, "train.augment=none")[0]
    changed = images(data, *both, *always(name, 0.5))[0]
    np.testing.assert_array_equal(changed[:, 0], plain[:, 0])
    assert np.abs(changed[:, 1] - plain[:, 1]).mean() > 0.02


def test_what_each_change_keeps(data):
    plain, labels = (array[0, 0] for array in images(data, "train.augment=none"))

    def changed(name):
        return images(data, *always(name, 0.5))[0][0, 0]

    by_class = changed("class_contrast")
    lines = [np.polyfit(plain[labels == n], by_class[labels == n], 1, full=True) for n in (0, 1)]
    assert all(residual < 1e-4 for _, residual, *_ in lines)
    assert not np.allclose(lines[0][0], lines[1][0], atol=0.02)

    curve = changed("remap").ravel()[plain.argsort(axis=None)]
    assert np.abs(np.diff(curve)).max() < 3 * np.diff(np.sort(plain, axis=None)).max()

    textured = changed("texture")
    assert (textured.mean(), textured.std()) == pytest.approx((plain.mean(), plain.std()), abs=1e-3)

    field = np.log((changed("bias") - plain.min() + 1e-6) / (plain - plain.min() + 1e-6))
    assert np.std(field - ndimage.uniform_filter(field, 3)) < 0.3 * np.std(field)


def test_robust_turns_and_scales_as_auto_would(data):
    short, long = (
        transforms_of(sampler_for(data, *SMALL, "train.augment=robust", steps).plan.recipe)
        for steps in ("train.steps=1", "train.steps=500")
    )
    assert (short["rotation"][2], long["rotation"][2]) == (12, 30)
    assert short["texture"] == long["texture"]


def test_single_changes_are_switched_and_given_ranges(data):
    settings = "train.augment={preset: Strong, rotation: off, scale: [0.8, 1.2], bias: true}"
    changes = transforms_of(sampler_for(data, *SMALL, settings).plan.recipe)
    assert (changes["rotation"][0], changes["scale"], changes["bias"][0]) == (
        0,
        (0.3, 0.8, 1.2),
        0.3,
    )
    assert changes["gamma"] == STRONG["gamma"]


def test_the_settings_survive_a_runs_config(tmp_path):
    overrides = ["train.augment.noise=false", "train.augment.blur=true", "train.augment.scale=1,2"]
    config = load_config({"data": str(tmp_path), "train": {"augment": "robust"}}, overrides)
    (tmp_path / "stored.yaml").write_text(dump_config(config))
    assert load_config(tmp_path / "stored.yaml").train == config.train
    assert config.train.augment.preset == "robust"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.augment=robost", "Did you mean robust"),
        ("train.augment.rotate=true", "there is no key rotate. Choose from preset, rotation"),
        ("train.augment.scale=[2, 1]", "the range of scale is .* Give the lower end first"),
        ("train.augment.resolution=[0, 1]", "both from 0.1 to 1"),
        ("train.augment.noise=0.2", "for noise, found '0.2'. Give true, false, or a range"),
        ("train.augment.noise={probability: 3}", "for noise, found 3. Give 1"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, setting, message):
    with pytest.raises(InputError, match=message):
        load_config(tmp_path, [setting])
