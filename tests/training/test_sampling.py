from dataclasses import replace

import numpy as np
import pytest
import torch

from segtrain.model.losses import IGNORED
from tests.plans import ball, sampler_for, write_cases

SMALL = ["model.features=[4,8]", "data.window={center: 0, width: 8}", "train.batch_size=4"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Images that hold their own mask's values plus one, so a patch shows where it came from."""
    masks = [ball((30, 26, 22), (8 + 3 * n, 12, 11), 5) * (1 + n % 2) for n in range(4)]
    return write_cases(tmp_path_factory.mktemp("data"), [(mask + 1, mask) for mask in masks])


def values_of(batch, sampler):
    scaling = sampler.plan.preprocessing.channels[0].scaling
    return (batch.images.float() * scaling.deviation).round().short()


def test_a_batch_depends_on_the_seed_and_the_step_alone(data):
    sampler = sampler_for(data, *SMALL, "train.patch=8", "train.augment=strong")
    first, _, again = sampler.at(5), sampler.at(6), replace(sampler).at(5)
    assert torch.equal(first.images, again.images)
    other_seed = replace(sampler, plan=sampler.plan.replace(seed=1))
    assert not torch.equal(first.images, other_seed.at(5).images)
    assert not torch.equal(first.images, sampler.at(6).images)


def test_ranks_share_out_one_batch(data):
    sampler = sampler_for(data, *SMALL, "train.patch=8", "train.augment=strong")
    for rank in range(3):
        share = replace(sampler, rank=rank, ranks=3).at(2)
        assert torch.equal(share.images, sampler.at(2).images[rank::3])


@pytest.mark.parametrize("patch", [8, 40])
def test_labels_lie_on_their_images_and_padding_is_background(data, patch):
    sampler = sampler_for(data, *SMALL, f"train.patch={patch}", "train.mirror=[AP,SI]")
    batches = list(map(sampler.at, range(5)))
    assert any(batch.labels.any() for batch in batches)
    for batch in batches:
        assert torch.equal((values_of(batch, sampler) - 1).clamp(min=0), batch.labels)


def test_a_thin_patch_has_the_labels_of_its_middle_slice(data):
    thin = ["model.type=unet2.5d", "model.slices=5", "train.patch=16", "train.augment=none"]
    sampler = sampler_for(data, *SMALL, *thin)
    batch = sampler.at(0)
    assert batch.labels.any()
    assert torch.equal(values_of(batch, sampler)[:, :, 2:3] - 1, batch.labels)


def test_a_tiny_lesion_in_one_case_of_ten_is_in_half_the_patches(tmp_path):
    masks = np.zeros((10, 40, 40, 40))
    masks[3, 30:33, 5:8, 20:23] = 1
    data = write_cases(tmp_path, [(mask + 1, mask) for mask in masks])
    sampler = sampler_for(data, *SMALL, "train.patch=8", "train.augment=none")
    batches = list(map(sampler.at, range(25)))
    hits = sum(int(batch.labels.flatten(1).any(1).sum()) for batch in batches)
    assert 50 <= hits < 55
    assert len({case for batch in batches for case in batch.cases}) == 10


def test_nested_classes_get_a_layer_each_and_ignored_voxels_are_marked(tmp_path):
    mask = np.zeros((8, 8, 8))
    mask[:4], mask[:2], mask[7] = 1, 2, 9
    data = write_cases(tmp_path, [(mask + 1, mask)])
    classes = ["data.classes={organ: [1, 2], core: 2}", "data.ignore=9", "train.augment=none"]
    labels = sampler_for(data, *SMALL, "train.patch=8", *classes).at(0).labels
    assert labels[0, :, 0, 0].tolist() == [
        [1, 1, 1, 1, 0, 0, 0, IGNORED],
        [1, 1, 0, 0, 0, 0, 0, IGNORED],
    ]
