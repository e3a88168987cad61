from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from segtrain.model.losses import IGNORED
from segtrain.step.batches import Batches
from tests.plans import ball, sampler_for, write_cases
from tests.training.builders import CPU, Events

SMALL = ["model.features=[4,8]", "data.window={center: 0, width: 8}", "train.batch_size=4"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Images that hold their own mask's values plus one, so a patch shows where it came from."""
    masks = [ball((30, 26, 22), (8 + 3 * n, 12, 11), 5) * (1 + n % 2) for n in range(4)]
    return write_cases(tmp_path_factory.mktemp("data"), [(mask + 1, mask) for mask in masks])


def batch_at(sampler, step, micro_batch=4):
    with closing(Batches(sampler, CPU)) as batches:
        return batches.at(step, micro_batch)


def values_of(batch, sampler):
    scaling = sampler.plan.preprocessing.channels[0].scaling
    return (batch.images.float() * scaling.deviation).round().short()


def test_a_batch_depends_on_the_seed_and_the_step_alone(data):
    sampler = sampler_for(data, *SMALL, "train.patch=8", "train.augment=strong")
    first, _, again = batch_at(sampler, 5), batch_at(sampler, 6), batch_at(replace(sampler), 5)
    assert torch.equal(first.images, again.images)
    other_seed = replace(sampler, plan=sampler.plan.replace(seed=1))
    assert not torch.equal(first.images, batch_at(other_seed, 5).images)
    assert not torch.equal(first.images, batch_at(sampler, 6).images)


def test_a_step_can_be_read_again_and_in_parts(data):
    sampler = sampler_for(data, *SMALL, "train.patch=8", "train.augment=strong")
    with closing(Batches(sampler, CPU)) as batches:
        for step, micro_batch in ((0, 4), (1, 4), (0, 3), (1, 1), (7, 2)):
            found, expected = batches.at(step, micro_batch), batch_at(sampler, step)
            torch.testing.assert_close(found.images, expected.images)
            assert torch.equal(found.labels, expected.labels)


@pytest.mark.parametrize(
    "settings",
    [
        ["train.patch=8"],
        ["train.patch=[48,12,32]"],
        ["model.type=unet2.5d", "model.slices=5", "train.patch=32"],
        ["train.patch=16", "data.classes={organ: [1, 2], core: 2}", "data.ignore=9"],
    ],
)
def test_a_cache_on_the_device_gives_the_batches_of_one_on_the_disk(tmp_path, settings):
    random = np.random.default_rng(0)
    shapes = [(30, 26, 22), (9, 40, 3), (17, 5, 33)]
    masks = [random.choice([0, 1, 2, 9][: 2 + n], shape) for n, shape in enumerate(shapes)]
    data = write_cases(tmp_path, [(random.random((2, *m.shape)) + m, m) for m in masks])
    sampler = sampler_for(data, *SMALL[::2], "train.augment=strong", *settings)
    recipe = sampler.plan.recipe.replace(mirror=("LR", "AP", "SI"))
    sampler = replace(sampler, plan=sampler.plan.replace(recipe=recipe))
    resident = Batches(sampler, CPU)
    resident.move_to_device(2**30, events := Events())
    assert "is kept on the device" in events.notes
    for step in range(12):
        found, expected = resident.at(step, 4), batch_at(sampler, step)
        assert torch.equal(found.images, expected.images)
        assert torch.equal(found.labels, expected.labels)
    assert [resident.free_device_cache(), resident.free_device_cache()] == [True, False]


def test_a_cache_that_does_not_fit_or_is_cut_wrongly_stays_on_the_host(data, monkeypatch):
    batches, events = Batches(sampler_for(data, *SMALL, "train.patch=8"), CPU), Events()
    batches.move_to_device(4 * 30 * 26 * 22 * 3, events)
    assert "does not fit in the device's spare memory" in events.notes
    monkeypatch.setattr(torch.Tensor, "gather", lambda tensor, *_: tensor.flip(-1))
    batches.move_to_device(2**30, events)
    assert "differ from the host" in events.warnings
    assert not batches.free_device_cache()


def test_ranks_share_out_one_batch(data):
    sampler = sampler_for(data, *SMALL, "train.patch=8", "train.augment=strong")
    for rank in range(3):
        share = batch_at(replace(sampler, rank=rank, ranks=3), 2)
        assert torch.equal(share.images, batch_at(sampler, 2).images[rank::3])


@pytest.mark.parametrize("patch", [8, 40])
def test_labels_lie_on_their_images_and_padding_is_background(data, patch):
    mirrored = ["train.mirror=[AP,SI]", "train.augment=none"]
    sampler = sampler_for(data, *SMALL, f"train.patch={patch}", *mirrored)
    batches = [batch_at(sampler, step) for step in range(5)]
    assert any(batch.labels.any() for batch in batches)
    for batch in batches:
        assert torch.equal((values_of(batch, sampler) - 1).clamp(min=0), batch.labels)


def test_a_thin_patch_has_the_labels_of_its_middle_slice(data):
    thin = ["model.type=unet2.5d", "model.slices=5", "train.patch=16", "train.augment=none"]
    sampler = sampler_for(data, *SMALL, *thin)
    batch = batch_at(sampler, 0)
    assert batch.labels.any()
    assert torch.equal(values_of(batch, sampler)[:, :, 2:3] - 1, batch.labels)


def test_a_tiny_lesion_in_one_case_of_ten_is_in_half_the_patches(tmp_path):
    masks = np.zeros((10, 40, 40, 40))
    masks[3, 30:33, 5:8, 20:23] = 1
    data = write_cases(tmp_path, [(mask + 1, mask) for mask in masks])
    sampler = sampler_for(data, *SMALL, "train.patch=8", "train.augment=none")
    batches = [batch_at(sampler, step) for step in range(25)]
    hits = sum(int(batch.labels.flatten(1).any(1).sum()) for batch in batches)
    assert 50 <= hits < 55
    assert len({case for batch in batches for case in batch.cases}) == 10


@pytest.mark.parametrize(
    ("classes", "patch", "share"), [(3, 8, 3 / 4), (8, 8, 5 / 6), (3, 32, 1 / 2)]
)
def test_in_small_patches_the_background_takes_its_turn_as_a_class(tmp_path, classes, patch, share):
    mask = np.zeros((40, 40, 40))
    mask[39, 39, :classes] = np.arange(classes) + 1
    data = write_cases(tmp_path, [(mask + 1, mask)])
    sampler = sampler_for(data, *SMALL, f"train.patch={patch}", "train.augment=none")
    hits = sum(int(batch_at(sampler, step).labels.flatten(1).any(1).sum()) for step in range(12))
    assert hits / 48 == pytest.approx(share, abs=0.03)


def test_nested_classes_get_a_layer_each_and_ignored_voxels_are_marked(tmp_path):
    mask = np.zeros((8, 8, 8))
    mask[:4], mask[:2], mask[7] = 1, 2, 9
    data = write_cases(tmp_path, [(mask + 1, mask)])
    classes = ["data.classes={organ: [1, 2], core: 2}", "data.ignore=9", "train.augment=none"]
    labels = batch_at(sampler_for(data, *SMALL, "train.patch=8", *classes), 0).labels
    assert labels[0, :, 0, 0].tolist() == [
        [1, 1, 1, 1, 0, 0, 0, IGNORED],
        [1, 1, 0, 0, 0, 0, 0, IGNORED],
    ]
