from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import ndimage

from segtrain.device import Device
from segtrain.training.augment import Augmenter, Draw, draw_augmentation
from tests.plans import ball, planned, write_cases

CPU = Device(torch.device("cpu"), 2**30)
PATCH = (8, 12, 16)


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    mask = ball((16, 12, 8), (8, 6, 4), 3)
    data = write_cases(tmp_path_factory.mktemp("data"), [(mask + 1, mask)])
    settings = ["train.patch=[16,12,8]", "train.augment=strong", "train.mirror=[AP]"]
    return planned(data, "model.features=[4,8]", *settings)[1]


def draws(plan, spacing_mm, count=200):
    header = SimpleNamespace(spacing_mm=spacing_mm, axes=("SI", "AP", "LR"))
    return [draw_augmentation(np.random.default_rng(n), plan, header) for n in range(count)]


def changed(plan, images, name, value, in_plane=False):
    draw = Draw((), None, {name: np.array([value])}, in_plane, 7)
    labels = torch.zeros(1, 1, *PATCH, dtype=torch.int16)
    return Augmenter(plan, CPU)(torch.tensor(images)[None, None], labels, [draw])[0][0, 0].numpy()


@pytest.mark.parametrize("spacing_mm", [(1, 1, 1), (1.5, 1, 0.8), (5, 1, 1)])
def test_a_warp_is_scipys_and_moves_the_labels_with_the_image(plan, spacing_mm):
    chosen = draws(plan, spacing_mm, 8)
    assert {draw.warp is None for draw in chosen} == {False, True}
    chosen = [Draw((), d.warp, {}, d.in_plane, 0) for d in chosen]
    crop = np.max([draw.crop_shape(PATCH) for draw in chosen], axis=0)
    crops = np.random.default_rng(0).integers(1, 9, (8, 1, *crop))
    images, labels = Augmenter(plan, CPU)(torch.tensor(crops).half(), torch.tensor(crops), chosen)
    for row, draw in enumerate(chosen):
        warp = np.eye(3) if draw.warp is None else draw.warp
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
    warps = [draw.warp for draw in draws(plan, spacing_mm) if draw.warp is not None]
    assert len(warps) > 50
    for warp in warps:
        stretches = np.linalg.svd(warp * spacing_mm[:, None] / spacing_mm, compute_uv=False)
        np.testing.assert_allclose(stretches, stretches[0])


def test_thick_slices_are_never_mixed(plan):
    for draw in draws(plan, (5, 1, 1)):
        assert draw.in_plane
        if draw.warp is not None:
            np.testing.assert_allclose([draw.warp[0], draw.warp[:, 0]], [[1, 0, 0]] * 2, atol=1e-12)
    layers = np.broadcast_to(np.arange(8.0)[:, None, None] ** 2, PATCH)
    for name, value in (("blur", 1.0), ("resolution", 0.5)):
        np.testing.assert_allclose(changed(plan, layers, name, value, True), layers, atol=1e-4)
        assert np.abs(changed(plan, layers, name, value) - layers).max() > 0.5


def test_only_the_plans_axes_are_mirrored(plan):
    assert {draw.flipped for draw in draws(plan, (1, 1, 1))} == {(), (-2,)}


def test_intensity_changes(plan):
    image = np.random.default_rng(1).normal(size=PATCH)
    blurred = ndimage.gaussian_filter(image, 0.8, radius=2, mode="nearest")
    np.testing.assert_allclose(changed(plan, image, "blur", 0.8), blurred, atol=1e-5)
    np.testing.assert_allclose(changed(plan, image, "brightness", 0.2), image + 0.2, atol=1e-5)
    np.testing.assert_allclose(changed(plan, image, "contrast", 1.2), image * 1.2, atol=1e-5)
    assert np.std(changed(plan, image, "noise", 0.3) - image) == pytest.approx(0.3, rel=0.1)
    for name, sign in (("gamma", 1), ("inverted_gamma", -1)):
        bent = sign * ((sign * image - (sign * image).min()) / np.ptp(image)) ** 1.5
        expected = (bent - bent.mean()) / bent.std() * image.std() + image.mean()
        np.testing.assert_allclose(changed(plan, image, name, 1.5), expected, atol=1e-4)
