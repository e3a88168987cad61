"""What training reads: the cache, filled from scans as users bring them."""

import multiprocessing
import os
import re
import shutil
from types import SimpleNamespace
from unittest import mock

import nibabel as nib
import numpy as np
import pytest

from segtrain.data.cache import fill_cache
from segtrain.data.dataset_stats import cache_folder
from segtrain.device import find_device
from segtrain.errors import InputError
from segtrain.events import announce, ignore_event
from segtrain.outputs import staged
from segtrain.planning.planner import make_plan
from tests.commands import sites
from tests.commands.sites import AFFINE, SHAPE, blocks, said, save, shaded


@pytest.fixture
def root(tmp_path):
    return sites.write_site(tmp_path / "site", range(2))


def filling(root, *overrides):
    config, dataset_stats = sites.configured(root, *overrides), sites.measured(root, *overrides)
    assert not said(dataset_stats, "error")
    plan = make_plan(config, dataset_stats, find_device("cpu", "auto", ignore_event), ignore_event)
    cases = dataset_stats.dataset.cases
    return (
        cache_folder(config),
        cases,
        dataset_stats.case_stats,
        plan,
        config.data.align,
        ignore_event,
    )


def cached(root, *overrides, case="c0"):
    """The image (channel, i, j, k) and the class numbers from 1 (i, j, k), as training has them."""
    own = fill_cache(*filling(root, *overrides))[case]
    with own.opened() as arrays:
        image, codes = map(np.array, arrays)
    numbers = np.array([classes[0] + 1 if classes else 0 for classes in own.header.members])
    return image.transpose(0, 3, 2, 1).astype(np.float32), numbers[codes].T


def z_scored(values):
    return (values - values.mean()) / values.std()


def test_copies_of_a_case_share_a_file_that_is_written_once(root):
    sites.write_case(root, "copy", shaded(blocks(0)), blocks(0))
    with mock.patch("segtrain.data.cache.staged", wraps=staged) as writes:
        cases = fill_cache(*filling(root))
    assert list(cases) == ["c0", "c1", "copy"]
    assert cases["copy"].path == cases["c0"].path
    assert writes.call_count == 2
    with cases["c0"].opened() as (own, _), cases["copy"].opened() as (copied, _):
        np.testing.assert_array_equal(own, copied)


def test_a_mask_in_another_axis_order_gives_the_clean_pair(root):
    turned = nib.Nifti1Image(blocks(0), AFFINE).as_reoriented(np.array([[2, -1], [0, 1], [1, -1]]))
    nib.save(turned, root / "masks" / "c0.nii.gz")
    image, mask = cached(root)
    np.testing.assert_array_equal(mask, blocks(0))
    np.testing.assert_allclose(image[0], z_scored(shaded(blocks(0))), atol=5e-3)


def test_a_cropped_coarser_mask_is_resampled_and_reported_once(root):
    coarse = np.zeros((6, 6, 4), np.uint8)
    coarse[1:3, 2:5, 1:3] = 1
    doubling = np.array([[2, 0, 0, 2.5], [0, 2, 0, 0.5], [0, 0, 2, 0.5], [0, 0, 0, 1]])
    for case in ("c0", "c1"):
        save(root / "masks" / f"{case}.nii.gz", coarse, AFFINE @ doubling)
    expected = np.zeros(SHAPE, np.uint8)
    expected[4:8, 4:10, 2:6] = 1
    np.testing.assert_array_equal(cached(root)[1], expected)
    heard = sites.Heard()
    announce(sites.measured(root).findings, heard)
    assert [note[:7] for note in heard.notes("resampled")] == ["c0, c1:"]


def test_a_mask_with_no_geometry_is_refused_until_it_is_aligned_by_index(root):
    save(root / "masks" / "c0.nii.gz", blocks(0), np.eye(4))
    [error] = said(sites.measured(root), "error")
    assert "data.align: index" in error
    np.testing.assert_array_equal(cached(root, "data.align=index")[1], blocks(0))


def test_a_channel_on_another_grid_is_interpolated_in_patient_space(root):
    affine = np.array([[-5, 0, 0, 25], [0, 5, 0, 30], [0, 0, 6, 0], [0, 0, 0, 1.0]])

    def slope(shape, affine):
        world = nib.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))
        return (500 + world @ [3, 2, 1]).astype(np.float32)

    for case in ("c0", "c1"):
        save(root / "pet" / f"{case}.nii.gz", slope((11, 11, 7), affine), affine)
    patterns = "data.images.mr=images/{id}", "data.images.pet=pet/{id}", "data.labels=masks/{id}"
    image, _ = cached(root, *patterns)
    np.testing.assert_allclose(image[1], z_scored(slope(SHAPE, AFFINE)), atol=5e-3)
    assert "different grids" in said(sites.measured(root, *patterns), "warning")[0]


def test_the_channels_of_a_4d_file_keep_their_order(root):
    channels = [shaded(blocks(0)), shaded(blocks(5), 5)]
    for case in ("c0", "c1"):
        save(root / "images" / f"{case}.nii.gz", np.stack(channels, axis=-1))
    np.testing.assert_allclose(
        cached(root, "data.fold=all")[0], list(map(z_scored, channels)), atol=5e-3
    )


def test_nan_and_constant_images_are_named_and_cached_finite(root):
    image = shaded(blocks(0))
    image[3, 3, 3], image[4, 4, 4] = np.nan, np.inf
    save(root / "images" / "c0.nii.gz", image)
    save(root / "images" / "c1.nii.gz", np.full(SHAPE, 7, np.float32))
    assert said(sites.measured(root), "warning") == [
        "c0: The image has NaN or infinite voxels, read as 0.",
        "c1: The image has the same value in every voxel.",
    ]
    image[~np.isfinite(image)] = 0
    np.testing.assert_allclose(cached(root)[0][0], z_scored(image), atol=5e-3)
    assert np.isfinite(cached(root, case="c1")[0]).all()


def test_mr_is_normalised_by_case(root):
    image = shaded(blocks(0))
    save(root / "images" / "c0.nii.gz", image / 5)
    save(root / "images" / "c1.nii.gz", image * 2000)
    for case in ("c0", "c1"):
        np.testing.assert_allclose(cached(root, case=case)[0][0], z_scored(image), atol=5e-3)


def test_skull_stripped_mr_is_normalised_within_the_brain(root):
    mask = np.zeros(SHAPE, np.uint8)
    mask[:5, :5, :4], mask[-5:, -5:, -4:] = 1, 2
    image = shaded(mask) * (mask > 0)
    for case in ("c0", "c1"):
        sites.write_case(root, case, image, mask)
    [normalised], _ = cached(root, "data.fold=all")
    np.testing.assert_allclose(normalised[mask > 0], z_scored(image[mask > 0]), atol=5e-3)
    assert not normalised[mask == 0].any()


def test_ct_is_windowed_alike_in_every_case(root):
    image = shaded(blocks(0), levels=(-1000, 50, 900))
    save(root / "images" / "c0.nii.gz", image)
    save(root / "images" / "c1.nii.gz", shaded(blocks(1), levels=(-100, 0, 200)))
    [normalised], _ = cached(root, "data.window={center: 50, width: 400}")
    expected = (image.clip(-150, 250) - 50) / (400 / 12**0.5)
    np.testing.assert_allclose(normalised, expected, atol=5e-3)


def test_an_edit_is_noticed_though_the_size_and_the_date_stay(root):
    (root / "masks" / "c0.nii.gz").unlink()
    path = save(root / "masks" / "c0.nii", blocks(0))
    before, stat = fill_cache(*filling(root)), path.stat()
    save(path, blocks(7))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    np.testing.assert_array_equal(cached(root)[1], blocks(7))
    assert fill_cache(*filling(root))["c1"].path == before["c1"].path


def test_a_truncated_entry_is_written_again(root):
    path = fill_cache(*filling(root))["c0"].path
    whole = path.read_bytes()
    path.write_bytes(whole[:100])
    fill_cache(*filling(root))
    assert path.read_bytes() == whole


def test_read_only_data_is_left_as_it_is(root):
    before, paths = sites.contents(root), [root, *root.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    try:
        np.testing.assert_array_equal(cached(root)[1], blocks(0))
        assert sites.contents(root) == before
    finally:
        for path in paths:
            path.chmod(0o755)


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_five_processes_fill_one_cache_at_once(root, tmp_path):
    if "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("needs fork, because five fresh processes take too long to start")
    folder, *rest = filling(sites.write_site(root, range(6)))
    context = multiprocessing.get_context("fork")
    start = context.Barrier(5)

    def fill():
        start.wait(60)
        fill_cache(folder / "shared", *rest)

    processes = [context.Process(target=fill, daemon=True) for _ in range(5)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    assert [process.exitcode for process in processes] == [0] * 5
    fill_cache(tmp_path / "alone", *rest)
    assert sites.contents(folder / "shared") == sites.contents(tmp_path / "alone")


@pytest.mark.parametrize("spacing", ["native", "2,2,3"])
def test_too_small_a_disk_is_refused_with_a_spacing_that_fits(root, monkeypatch, spacing):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5000))
    folder, *rest = filling(root, f"data.spacing={spacing}")
    with pytest.raises(InputError, match="the cache needs 12 KB") as refusal:
        fill_cache(folder, *rest)
    assert not list(folder.glob("*.bin"))
    [override] = re.findall(r"(data\.spacing=\S+), which fits", str(refusal.value))
    assert 2 * 3 * cached(root, override)[1].size <= 5000
