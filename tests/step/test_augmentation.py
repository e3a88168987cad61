from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.nn import functional

from segtrain.device import Device
from segtrain.step.augmentation import (
    Augmenter,
    AugmentParams,
    augments_in_plane,
    draw_augmentation,
)
from tests.plans import ball, sampler_for, write_cases

CPU = Device(torch.device("cpu"), 2**30)
PATCH = (8, 12, 16)


@pytest.fixture(scope="module")
def sampler(tmp_path_factory):
    mask = ball((16, 12, 8), (8, 6, 4), 3)
    data = write_cases(tmp_path_factory.mktemp("data"), [(mask + 1, mask)])
    settings = ["train.patch=[16,12,8]", "train.augment=strong", "train.mirror=[AP]"]
    return sampler_for(data, "model.features=[4,8]", *settings)


@pytest.fixture
def plan(sampler):
    return sampler.plan


def drawn(plan, spacing_mm, count=200):
    spacings_mm = np.tile(np.array(spacing_mm, float), (count, 1))
    in_plane = augments_in_plane(plan, spacings_mm)
    return draw_augmentation(np.random.default_rng(0), plan, spacings_mm, in_plane)


def changed(plan, image, name, value, in_plane=False, inverts=False):
    """The image as the second of two samples. The first draws nothing, and must stay as it is."""
    values, inverts = {name: np.full((2, 1), value)}, np.full(2, inverts)
    params = AugmentParams({name: np.arange(2) > 0}, values, np.full(2, 7), inverts, in_plane)
    images = torch.tensor(np.stack([image, image])[:, None], dtype=torch.float32)
    result = Augmenter(plan, CPU)(images, torch.zeros(2, 1, *PATCH, dtype=torch.uint8), params)[0]
    assert torch.equal(result[0], images[0])
    return result[1, 0].numpy()


@pytest.mark.parametrize("spacing_mm", [(1, 1, 1), (1.5, 1, 0.8), (5, 1, 1)])
def test_a_warp_is_scipys_and_moves_the_labels_with_the_image(plan, spacing_mm):
    chosen = drawn(plan, spacing_mm, 8)
    assert set(chosen.drawn["warp"]) == {False, True}
    chosen = replace(chosen, drawn={"warp": chosen.drawn["warp"]})
    crop = np.array(chosen.crop_shape(PATCH))
    crops = np.random.default_rng(0).integers(1, 9, (8, 1, *crop))
    images, labels = Augmenter(plan, CPU)(torch.tensor(crops).half(), torch.tensor(crops), chosen)
    for row, warp in enumerate(chosen.values["warp"]):
        offset = (crop - 1) / 2 - warp @ ((np.array(PATCH) - 1) / 2)
        linear, nearest = (
            ndimage.affine_transform(
                crops[row, 0].astype(float), warp, offset, PATCH, order=order, mode="nearest"
            )
            for order in (1, 0)
        )
        np.testing.assert_allclose(images[row, 0], linear, atol=1e-3)
        assert np.mean(labels[row, 0].numpy() == nearest) > 0.999


def test_a_warp_keeps_angles_in_millimetres(plan):
    spacing_mm = np.array([1.5, 1, 0.8])
    params = drawn(plan, spacing_mm)
    warps = params.values["warp"][params.drawn["warp"]]
    assert len(warps) > 50
    for warp in warps:
        stretches = np.linalg.svd(warp * spacing_mm[:, None] / spacing_mm, compute_uv=False)
        np.testing.assert_allclose(stretches, stretches[0])


def test_thick_slices_are_never_mixed(plan):
    params = drawn(plan, (5, 1, 1))
    assert params.in_plane
    assert augments_in_plane(plan, np.array([(1, 1, 1), (5, 1, 1)]))
    for warp in params.values["warp"]:
        np.testing.assert_allclose([warp[0], warp[:, 0]], [[1, 0, 0]] * 2, atol=1e-12)
    layers = np.broadcast_to(np.arange(8.0)[:, None, None] ** 2, PATCH)
    for name, value in (("blur", 1.0), ("resolution", 0.5)):
        np.testing.assert_allclose(changed(plan, layers, name, value, True), layers, atol=1e-4)
        assert np.abs(changed(plan, layers, name, value) - layers).max() > 0.5


def test_only_the_plans_axes_are_mirrored(sampler):
    flips = np.concatenate([sampler.at(step).flips for step in range(20)])
    assert set(map(tuple, flips.tolist())) == {(False, False, False), (False, True, False)}


@pytest.mark.parametrize("share", [0.5, 0.63, 0.9])
def test_a_lower_resolution_is_torchs_shrinking_and_enlarging(plan, share):
    image = torch.randn(1, 1, *PATCH, generator=torch.Generator().manual_seed(0))
    small = functional.interpolate(image, [round(n * share) for n in PATCH], mode="nearest-exact")
    expected = functional.interpolate(small, PATCH, mode="trilinear")[0, 0]
    found = changed(plan, image[0, 0].numpy(), "resolution", share)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_intensity_changes(plan):
    image = np.random.default_rng(1).normal(size=PATCH)
    blurred = ndimage.gaussian_filter(image, 0.8, radius=2, mode="nearest")
    np.testing.assert_allclose(changed(plan, image, "blur", 0.8), blurred, atol=1e-5)
    np.testing.assert_allclose(changed(plan, image, "brightness", 0.2), image + 0.2, atol=1e-5)
    np.testing.assert_allclose(changed(plan, image, "contrast", 1.2), image * 1.2, atol=1e-5)
    assert np.std(changed(plan, image, "noise", 0.3) - image) == pytest.approx(0.3, rel=0.1)
    for sign in (1, -1):
        bent = sign * ((sign * image - (sign * image).min()) / np.ptp(image)) ** 1.5
        expected = (bent - bent.mean()) / bent.std() * image.std() + image.mean()
        found = changed(plan, image, "gamma", 1.5, inverts=sign < 0)
        np.testing.assert_allclose(found, expected, atol=1e-4)
