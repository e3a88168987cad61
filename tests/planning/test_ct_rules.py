"""Air, wide windows, thin slices and thick ones."""

import numpy as np
import pytest
import torch

from segtrain.data.preprocessing import Frame, working_slices
from segtrain.events import Note
from segtrain.geometry import Grid, Volume
from segtrain.planning import compute_budget
from tests.plans import planned, write_cases

SHAPE = (40, 40, 24)
BODY = np.s_[10:30, 14:26, 4:24]


def ct(organs=(40, 60)):
    """A body of water in air, with a cube of each of these values as a class."""
    image, mask = np.full(SHAPE, -1000.0), np.zeros(SHAPE, int)
    image[BODY] = 0
    for number, value in enumerate(organs):
        cube = np.s_[11 + 4 * number : 14 + 4 * number, 18:21, 10:13]
        image[cube], mask[cube] = value, number + 1
    return image, mask


def volume(image, spacing_mm=(1, 1, 1)):
    return Volume(image[None].astype(np.float32), Grid(image.shape, np.diag([*spacing_mm, 1])))


def test_the_air_around_a_body_is_cropped_to_two_voxels(tmp_path):
    image, mask = ct()
    plan = planned(write_cases(tmp_path, [(image, mask)]))[1]
    assert Frame.of(volume(image), plan.preprocessing).box == np.s_[2:24, 12:28, 8:32]
    assert plan.training_range.extent_mm[0] == (22, 16, 24)
    only_air = volume(np.full(SHAPE, -1000))
    assert Frame.of(only_air, plan.preprocessing).box_shape == SHAPE[::-1]


def test_air_is_kept_if_masks_lie_in_it_or_the_scan_is_no_ct(tmp_path):
    image, mask = ct()
    data = write_cases(tmp_path, [(image, mask)])
    assert planned(data, "data.modality=mr")[1].preprocessing.air_channel is None
    mask[:3, :3, :3] = 1  # as a ground-glass nodule at the edge of a crop of lung
    assert planned(write_cases(tmp_path, [(image, mask)]))[1].preprocessing.air_channel is None


@pytest.mark.parametrize("outside", [-1000, 0], ids=["air", "zeros"])
@pytest.mark.parametrize("scale", [1, 100], ids=["usual case", "outlier"])
def test_no_crop_loses_a_labelled_voxel_of_one_case_in_many(tmp_path, outside, scale):
    image, mask = ct()
    image = np.where(image == -1000, outside, image + 10)
    padded = mask.copy()
    padded[1, 2, 3] = 3
    pairs = [(image, mask)] * 21 + [(image * scale, padded)]
    data = write_cases(tmp_path, pairs)
    spec = planned(data)[1].preprocessing
    assert Frame.of(volume(image), spec).view(padded).sum() == padded.sum()
    ignoring = planned(data, "data.ignore=3")[1].preprocessing
    assert Frame.of(volume(image), ignoring).box_shape[1] <= 16


def test_among_air_and_bone_soft_tissue_keeps_its_contrast(tmp_path):
    def normalised(organs):
        image, mask = ct(organs)
        spec = planned(write_cases(tmp_path, [(image, mask)]))[1].preprocessing
        frame = Frame.of(volume(image), spec)
        working = torch.cat(list(working_slices(volume(image), frame, spec.channels))).numpy()
        codes = frame.working_codes(mask)
        return [float(working[codes == n + 1].mean()) for n in range(len(organs))], spec

    values, _ = normalised((-950, 20, 60, 1200))
    assert values == pytest.approx(np.arcsinh(np.array([-990, -20, 20, 1160]) / 100), abs=2e-3)
    assert not normalised((-80, 20, 60, 200))[1].channels[0].scaling.asinh


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_slices_thinner_than_the_pixels_are_still_the_slices(tmp_path, axis):
    spacing_mm = tuple(np.roll((3, 4.5, 4.5), axis).tolist())
    spec = planned(write_cases(tmp_path, [ct()], spacing_mm))[1].preprocessing
    name = ("LR", "AP", "SI")[axis]
    assert (spec.slice_axis, spec.spacing_mm) == (name, (3, 4.5, 4.5))
    scan = volume(ct()[0], spacing_mm)
    assert Frame.of(scan, spec).axes[0] == name
    assert Frame.of(scan, spec.replace(thin_slices=False)).axes[0] != name  # as in format 1


@pytest.fixture(scope="module")
def thick(tmp_path_factory):
    """A thin wall, as a heart's, so that the pixels must stay fine. One scan has thinner slices."""
    mask = np.zeros((128, 128, 8), int)
    mask[40:80, 40:80, 1:7] = 1
    mask[43:77, 43:77] = 0
    folder, pairs = tmp_path_factory.mktemp("thick"), [(mask + n, mask) for n in (1, 2, 3)]
    data = write_cases(folder, pairs, (1.5, 1.5, 10))
    write_cases(folder, pairs[:1], (1.5, 1.5, 5))
    return data


def test_auto_is_2_5d_for_thick_slices_until_a_3d_patch_can_show_enough(thick, monkeypatch):
    monkeypatch.setattr(compute_budget, "CPU_STEP_FLOPS", 3e9)
    assert planned(thick)[1].network.slices == 3
    assert planned(thick, "model.type=auto", "train.patch=32,32,8")[1].network.slices is None
    own = "model.network=tests.custom.networks:Small"
    assert planned(thick, "model.type=auto", own)[1].network.slices is None
    by_hand = planned(thick, "model.type=unet3d", on_event=(events := []).append)[1]
    assert (by_hand.network.slices, by_hand.preprocessing.spacing_mm[0]) == (None, 10)
    assert any(isinstance(e, Note) and "unet2.5d should do better" in e.message for e in events)
    monkeypatch.setattr(compute_budget, "CPU_STEP_FLOPS", 1e12)
    ample = planned(thick, "model.type=auto")[1]
    assert (ample.network.slices, ample.preprocessing.spacing_mm[0]) == (None, 6)


def test_auto_is_3d_for_thin_slices_unless_a_setting_is_for_2_5d(tmp_path):
    data = write_cases(tmp_path, [ct()])
    assert planned(data, "model.type=auto", "train.patch=16")[1].patch == (16, 16, 16)
    for setting in ("train.patch=16,16", "data.spacing=[2,2]", "model.slices=5"):
        assert planned(data, "model.type=auto", setting)[1].network.slices
