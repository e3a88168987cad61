"""Masks as users bring them, from the files to the values that a trained model gives back."""

import nibabel as nib
import numpy as np
import pytest

from segtrain import Predictor, validate
from segtrain.commands.plan import plan
from segtrain.errors import InputError
from segtrain.events import ignore_event
from tests.commands import sites
from tests.commands.sites import AFFINE, SHAPE, Heard, blocks, dice, load, shaded, trained


@pytest.fixture
def root(tmp_path):
    return tmp_path / "site"


def predicted(result, image):
    return Predictor(result.run, on_event=ignore_event).predict(image, AFFINE)


def test_any_values_come_out_as_they_went_in_even_from_floats(root):
    values = (4, 255, 1000)
    sites.write_site(root, range(3), values)
    sites.write_site(root, [3], [value - 1e-4 for value in values], np.float32)
    result = trained(root)
    assert list(result.metrics["classes"]) == ["class_4", "class_255", "class_1000"]
    truth = blocks(9, 3)
    mask = predicted(result, shaded(truth))
    assert np.unique(mask).tolist() == [0, *values]
    assert min(dice(mask == value, truth == n) for n, value in enumerate(values, 1)) > 0.8


def test_nested_regions_give_back_their_own_values_from_a_2_5d_model(root):
    def layers(seed):
        mask = np.zeros(SHAPE, np.uint8)
        for depth in range(3):
            start, stop = seed % 3 + 2 * depth, seed % 3 + 13 - 2 * depth
            mask[start:stop, start:stop, 1:7] = depth + 1
        return mask

    values, levels = np.array([0, 2, 1, 4], np.uint8), (100, 300, 500, 700)
    for seed in range(3):
        sites.write_case(root, f"c{seed}", shaded(layers(seed), seed, levels), values[layers(seed)])
    classes = "data.classes={whole: [1, 2, 4], core: [1, 4], enhancing: 4}"
    thin = "model.type=unet2.5d", "train.patch=16,16", "train.batch_size=8", "train.steps=160"
    result = trained(root, classes, *thin)
    [case] = result.metrics["cases"]
    mask = load(result.folder / "masks" / f"{case['case']}.nii.gz")
    truth = load(root / "masks" / f"{case['case']}.nii.gz")
    assert min(dice(mask == value, truth == value) for value in (2, 1, 4)) > 0.8
    core = dice(np.isin(mask, [1, 4]), np.isin(truth, [1, 4]))
    assert case["classes"]["core"]["dice"] == pytest.approx(core)


def test_overlapping_classes_on_two_channels_get_a_file_each(root):
    for seed in range(3):
        for name, start in (("a", 1 + seed), ("b", 5 + seed)):
            mask = np.zeros(SHAPE, np.uint8)
            mask[start : start + 8, 3:12, 1:7] = 1
            sites.save(root / f"c{seed}" / "masks" / f"{name}.nii.gz", 255 * mask)
            sites.save(root / f"c{seed}" / f"shows_{name}.nii.gz", shaded(mask, seed))
    images = [f"data.images.{name}={{id}}/shows_{name}.nii.gz" for name in "ab"]
    result = trained(root, *images, "data.labels={id}/masks/{class}.nii.gz")
    [case] = result.metrics["cases"]
    for name in "ab":
        mask = load(result.folder / "masks" / case["case"] / f"{name}.nii.gz") > 0
        truth = load(root / case["case"] / "masks" / f"{name}.nii.gz") > 0
        assert case["classes"][name]["dice"] == pytest.approx(dice(mask, truth))
        assert dice(mask, truth) > 0.9

    swapped = sites.configured(root, *images[::-1], "data.labels={id}/masks/{class}.nii.gz")
    again = validate(result.run, swapped, on_event=ignore_event)
    assert case in again.metrics["cases"], "channels are matched by name"


def test_unlabelled_voxels_are_neither_learned_as_background_nor_scored(root):
    for seed in range(4):
        mask = blocks(seed, 4)
        labels = np.take(np.array([0, 1, -1, -1, -1], np.int8), mask)
        sites.write_case(root, f"c{seed}", shaded(np.minimum(mask, 1), seed), labels)
    with pytest.raises(InputError, match=r"set data\.ignore: -1"):
        trained(root)
    result = trained(root, "data.ignore=-1", "train.steps=110")
    [case] = result.metrics["cases"]
    mask = load(result.folder / "masks" / f"{case['case']}.nii.gz")
    truth = load(root / "masks" / f"{case['case']}.nii.gz")
    assert dice(mask == 1, truth != 0) > 0.9
    assert result.mean_dice == pytest.approx(dice((mask == 1) & (truth >= 0), truth == 1))


def test_healthy_patients_are_trained_on_and_their_false_positives_scored(root):
    empty = np.zeros(SHAPE, np.uint8)
    sites.write_site(root, [0, 10], [1])
    for seed in (*range(1, 10), 11):
        sites.write_case(root, f"c{seed}", shaded(empty, seed), empty)
    sites.write_case(root, "c12", shaded(blocks(12, 1)), empty)
    rows = [f"c{seed},{'train' if seed < 10 else 'val'}" for seed in range(13)]
    (root / "cases.csv").write_text("\n".join(["id,split", *rows]))
    window = "data.window={center: 400, width: 400}"
    result = trained(root, f"data.table={root / 'cases.csv'}", window)
    assert len(sites.read_json(result.run / "plan.json")["split"]["train"]) == 10
    scores = {case["case"]: case["classes"]["class_1"] for case in result.metrics["cases"]}
    assert [own["outcome"] for own in scores.values()] == ["found", "absent", "spurious"]
    assert scores["c10"]["dice"] > 0.8
    assert result.mean_dice == pytest.approx(scores["c10"]["dice"] / 2)


def test_a_tiny_lesion_is_learned_or_raises_a_warning(root):
    for seed in range(2):
        mask = np.zeros((96, 96, 96), np.uint8)
        mask[20 + 30 * seed :][:3, 40:43, 70:73] = 1
        sites.save(root / "images" / f"c{seed}.nii", shaded(mask, seed).astype(np.int16))
        sites.save(root / "masks" / f"c{seed}.nii", mask)
    heard, small = Heard(), ("model.features=4,4", "train.patch=16", "train.steps=30")
    result = trained(root, *small, on_event=heard)
    assert result.mean_dice > 0.5 or heard.warnings("predicts only background")


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (blocks(0).astype(np.float32) / 2, "holds the value 0.5"),
        (np.arange(np.prod(SHAPE), dtype=np.int16).reshape(SHAPE), "too many for a mask"),
    ],
)
def test_an_invalid_mask_is_refused_before_a_run_starts(root, mask, message):
    sites.save(sites.write_site(root) / "masks" / "c1.nii.gz", mask)
    with pytest.raises(InputError, match=rf"c1\.nii\.gz .*{message}"):
        trained(root)
    assert not (root.parent / "runs" / "site").exists()


def test_a_value_that_dataset_json_does_not_declare_is_refused(root):
    for seed in range(2):
        sites.save(root / "imagesTr" / f"c{seed}_0000.nii.gz", shaded(blocks(seed), seed))
        sites.save(root / "labelsTr" / f"c{seed}.nii.gz", blocks(seed, seed + 1))
    (root / "dataset.json").write_text(
        '{"channel_names": {"0": "T1"}, "labels": {"background": 0, "liver": 1}}'
    )
    with pytest.raises(InputError, match=r"c1\.nii\.gz holds the value 2 \(125 voxels\).*liver=1"):
        trained(root)


def planned(root, *overrides):
    heard = Heard()
    return plan(sites.configured(root, *overrides), heard).plan, heard


def test_one_organ_of_many_is_picked_and_a_class_that_no_case_has_gives_a_warning(root):
    sites.write_site(root, values=(1, 6, 7))
    made, heard = planned(root, "data.classes={liver: 6, spleen: 9}")
    assert [(c.name, c.value) for c in made.labelling.classes] == [("liver", 6), ("spleen", 9)]
    assert heard.notes("background") == ["Not in data.classes, and so background: 1, 7."]
    assert heard.warnings("No training case has the class spleen")


@pytest.mark.parametrize("order", [[[0, 1], [1, 1], [2, 1]], [[2, -1], [0, 1], [1, -1]]])
def test_classes_that_differ_by_side_are_never_mirrored_into_each_other(root, order):
    for seed in range(4):
        mask = np.zeros(SHAPE, np.uint8)
        mask[1:6, seed : seed + 5, 1:6], mask[10:15, seed : seed + 5, 1:6] = 1, 2
        for folder, array in (("images", shaded(np.minimum(mask, 1), seed)), ("masks", mask)):
            stored = nib.Nifti1Image(array, AFFINE).as_reoriented(np.array(order))
            sites.save(root / folder / f"c{seed}.nii", np.asarray(stored.dataobj), stored.affine)
    made, heard = planned(root, "train.mirror=LR,AP,SI")
    assert made.recipe.mirror == ("AP", "SI")
    assert heard.warnings("would swap sides along LR")
