import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from scipy import ndimage

import segtrain
from segtrain.commands.import_model import import_model
from segtrain.commands.main import run as command
from segtrain.data.images import read_for_models, reading_for
from segtrain.data.preprocessing import Frame, working_slices
from segtrain.errors import InputError
from segtrain.events import ignore_event
from segtrain.geometry import Grid, Volume
from segtrain.inference.predictor import load_models
from segtrain.io import read_mask, read_scan
from tests.commands import sites
from tests.io.builders import save_series
from tests.nnunet.reference import DECODER_DEPTHS, FEATURES, Tiny
from tests.nnunet.test_refusals import change

REGIONS = {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "rim": 2, "cyst": 4, "ignore": 5}
EVERY_SCHEME = tuple(f"{n}Normalization" for n in ("CT", "ZScore", "RescaleTo01", "RGBTo01", "No"))


def imported(tiny, folder, orientation="stored"):
    return import_model(tiny.write(folder / "model"), folder / "run", orientation, ignore_event)


def scan(shape=(15, 13, 9), channels=1):
    """Smooth, with an empty border, an empty corner and an enclosed hole."""
    noise = np.random.default_rng(0).normal(size=(channels, *shape))
    image = (120 + 400 * ndimage.gaussian_filter(noise, (0, 1, 1, 1))).clip(1, 255).round()
    image[:, :2] = image[:, :, -1] = image[:, :5, :4] = image[:, 7:9, 6:8, 4] = 0
    return image.astype(np.int16)


def affine(spacing, order=(0, 1, 2), signs=(1, 1, 1)):
    result = np.eye(4)
    result[:3, :3] = np.eye(3)[:, order] * signs * spacing
    return result


def predicted(run, image, affine, **options):
    predictor = segtrain.Predictor(run, device="cpu", on_event=ignore_event, **options)
    return predictor.predict(np.moveaxis(image, 0, -1), affine)


def assert_alike(mask, expected):
    """segtrain's input is fp16, which may tip a near tie."""
    assert len(np.unique(expected[expected > 0])) > 1
    assert np.mean(mask != expected) < 0.003


@pytest.mark.parametrize("patch", [(4, 8, 8), (8, 8)])
@pytest.mark.parametrize("residual", [False, True])
def test_each_fold_gives_nnunets_logits(tmp_path, patch, residual):
    batch_norm = residual == (len(patch) == 2)  # so that each encoder meets each norm
    tiny = Tiny(patch, (1.0,) * len(patch), residual, batch_norm, folds=(1, 3))
    x = torch.randn(2, 1, *patch, generator=torch.Generator().manual_seed(0))
    models = load_models(imported(tiny, tmp_path), ignore_event)
    for fold, model in zip(tiny.folds, models, strict=True):
        expected = tiny.forward(tiny.weights(fold), x)
        logits = model.network(x.view(2, 1, *model.plan.patch)).view_as(expected)
        assert (logits - expected).abs().max() < 1e-4 < expected.std()


@pytest.mark.parametrize(
    ("spacing", "target", "transpose"),
    [
        ((1, 1, 2), (2.0, 1.0, 1.0), (0, 1, 2)),  # nothing to do
        ((0.7, 1.3, 1.1), (2.0, 1.0, 1.0), (0, 1, 2)),  # cubic along every axis
        ((4, 0.8, 0.8), (3.0, 1.0, 1.2), (2, 0, 1)),  # thick slices, stored first
        ((0.8, 4, 0.8), (2.0, 1.5, 1.0), (0, 1, 2)),  # a thick axis that is not the model's
        ((1, 1, 1), (4.0, 0.7, 0.7), (1, 0, 2)),  # only the model's slices are thick
        ((0.5, 2, 2), (1.5, 1.5, 1.0), (0, 1, 2)),  # two coarse axes
    ],
)
@pytest.mark.parametrize("thickness", [1, 4])
def test_the_network_sees_what_nnunet_shows_it(tmp_path, spacing, target, transpose, thickness):
    tiny = Tiny(spacing=target, transpose=transpose, schemes=EVERY_SCHEME, masked=thickness == 1)
    spec = load_models(imported(tiny, tmp_path), ignore_event)[0].plan.preprocessing
    array = scan(channels=5)
    image = Volume(array, Grid(array.shape[1:], affine(spacing, (1, 2, 0), (1, -1, -1))))
    slices = working_slices(image, Frame.of(image, spec), spec.channels, thickness=thickness)
    expected = tiny.preprocess(array, spacing)[0]
    np.testing.assert_allclose(torch.stack(list(slices), 1), expected, rtol=1e-3, atol=5e-3)


@pytest.mark.parametrize(
    ("tiny", "spacing", "tta"),
    [
        (Tiny(folds=(0, 1), mirror=(0, 2)), (1.2, 0.5, 1.7), True),
        (Tiny(patch=(8, 8), spacing=(1.0, 1.0), mirror=(0,)), (1.2, 0.9, 5), True),
        (Tiny(transpose=(2, 0, 1), residual=True), (3.5, 0.9, 1), False),
        (Tiny(), (1, 3.5, 1), False),
        (Tiny(labels=REGIONS, class_order=[1, 3, 2, 4]), (1, 1, 2), False),
    ],
)
def test_masks_are_nnunets(tmp_path, tiny, spacing, tta):
    stored = affine(spacing, (2, 0, 1), (-1, 1, -1))
    mask = predicted(imported(tiny, tmp_path), scan(), stored, tta=tta)
    assert_alike(mask, tiny.predict(scan(), spacing, tta))


@pytest.mark.parametrize(
    ("reader", "orientation", "flipped"),
    [("NibabelIOWithReorient", None, ()), ("SimpleITKIO", "lps", (1, 2))],
)
def test_a_scan_is_reoriented_as_the_reader_or_the_user_says(
    tmp_path, reader, orientation, flipped
):
    tiny, in_ras = Tiny(reader=reader), scan()
    stored = np.flip(in_ras, 3).transpose(0, 3, 1, 2)  # towards I, R and A
    run = imported(tiny, tmp_path, orientation)
    mask = predicted(run, stored, affine((2, 1, 1), (2, 0, 1), (-1, 1, 1)))
    expected = np.flip(tiny.predict(np.flip(in_ras, flipped), (1, 1, 2))[None], flipped)
    assert_alike(mask, np.flip(expected, 3).transpose(0, 3, 1, 2)[0])


@pytest.mark.parametrize(
    "place",
    [
        "results/Dataset007_Tiny/model/fold_0/validation",
        "nnUNet_raw/Dataset007_Tiny/labelsTr",
        "elsewhere/Dataset007_Tiny/gt_segmentations",
    ],
)
def test_the_training_orientation_is_found_or_asked_for(tmp_path, monkeypatch, place):
    monkeypatch.setenv("nnUNet_preprocessed", str(tmp_path / "elsewhere"))
    tiny = Tiny()
    folder = tiny.write(tmp_path / "results/Dataset007_Tiny/model")
    with pytest.raises(InputError, match="Add --orientation"):
        import_model(folder, tmp_path / "run", None, ignore_event)
    for name, sign in (("a", 1), ("b", -1), ("c", -1)):
        sites.save(tmp_path / place / f"{name}.nii.gz", scan()[0], affine(1, signs=(sign, 1, 1)))
    (tmp_path / place).with_name("dataset.json").write_text((folder / "dataset.json").read_text())
    run = import_model(folder, tmp_path / "run", None, ignore_event)
    in_ras = np.flip(scan(), 1)
    mask = predicted(run, in_ras, affine((1, 1, 2)))
    assert_alike(np.flip(mask, 0), tiny.predict(scan(), (1, 1, 2)))


@pytest.mark.parametrize(
    ("reader", "name", "units", "factor"),
    [
        ("SimpleITKIO", "a.nii", "mm", 1),
        ("SimpleITKIO", "a.nii", "meter", 0.001),
        ("NibabelIO", "a.nii", "micron", 1),
        ("SimpleITKIO", "a.nrrd", "cm", 1),
    ],
)
def test_spacing_and_large_values_are_fed_as_by_nnunet(tmp_path, reader, name, units, factor):
    tiny, array = Tiny(schemes=("NoNormalization",), reader=reader), scan() * np.float32(1001)
    array[:, 6:9, 4:9, 3:6] = -1000  # The channel is a CT, which is refused without air or fat.
    path, spacing = tmp_path / name, (1.5, 0.75, 2.5)
    if name.endswith(".nii"):
        file = nibabel.Nifti1Image(array[0], affine((3, 3, 3)))
        file.header["pixdim"][1:4] = np.multiply(spacing, factor)
        file.header.set_xyzt_units(units)
        file.to_filename(path)
    else:
        header = (
            "NRRD0004\ntype: float\ndimension: 3\nspace: RAS\nsizes: 15 13 9\nendian: little\n"
            "space directions: (1.5,0,0) (0,0.75,0) (0,0,2.5)\nencoding: raw\n"
            'space units: "cm" "cm" "cm"\n\n'
        )
        path.write_bytes(header.encode() + array[0].tobytes("F"))
    run = imported(tiny, tmp_path)
    spec = load_models(run, ignore_event)[0].plan.preprocessing
    image, predictor = read_for_models([path], [spec])[0].volume, segtrain.Predictor(run)
    [written] = segtrain.predict(path, run, tmp_path / "out")
    mask = predictor.predict(*predictor.read(path))
    assert len(np.unique(mask)) > 1
    np.testing.assert_array_equal(mask, read_scan(written.masks[0]).volume.array[0])
    fed = torch.stack(list(working_slices(image, Frame.of(image, spec), spec.channels)), 1)
    assert fed.max() > 100_000
    np.testing.assert_allclose(fed, tiny.preprocess(array, spacing)[0], rtol=1e-4, atol=20)


@pytest.mark.parametrize(
    ("name", "scheme", "high", "is_suv"),
    [
        ("SUV", "ZScore", 20, True),
        ("CT", "CT", 20, True),
        ("noNorm", "No", 20, True),
        ("noNorm", "No", 20_000, False),
        ("PET", "CT", 20_000, False),
    ],
)
def test_a_model_of_suv_reads_pet_as_suv(tmp_path, name, scheme, high, is_suv):
    folder = Tiny(schemes=("CTNormalization", f"{scheme}Normalization")).write(tmp_path / "model")
    change(folder / "dataset.json", "channel_names/1", name)
    values = {"mean": high / 4, "std": high / 5, "percentile_00_5": 0.5, "percentile_99_5": high}
    change(folder / "plans.json", "foreground_intensity_properties_per_channel/1", values)
    [model] = load_models(import_model(folder, tmp_path / "run", "LPS", ignore_event), ignore_event)
    assert reading_for([Path("ct"), Path("pet")], model.plan.preprocessing).suv == is_suv


def test_older_plans_and_wrapped_weights_give_the_same_network(tmp_path):
    tiny = Tiny(residual=True)
    folder = tiny.write(tmp_path / "model")
    plans = json.loads((folder / "plans.json").read_text())
    del plans["configurations"]["base"]["architecture"]
    plans["configurations"]["base"] |= {
        "UNet_class_name": "ResidualEncoderUNet",
        "UNet_base_num_features": FEATURES[0],
        "unet_max_num_features": FEATURES[-1],
        "n_conv_per_stage_encoder": tiny.depths,
        "n_conv_per_stage_decoder": DECODER_DEPTHS,
        "conv_kernel_sizes": tiny.kernels,
        "pool_op_kernel_sizes": tiny.strides,
    }
    (folder / "plans.json").write_text(json.dumps(plans))
    path = folder / "fold_0/checkpoint_final.pth"
    checkpoint = torch.load(path, weights_only=False)
    checkpoint["network_weights"] = {f"module._orig_mod.{n}": w for n, w in tiny.weights(0).items()}
    torch.save(checkpoint, path, _use_new_zipfile_serialization=False)
    # NumPy 1 pickled its numbers under another name.
    path.write_bytes(path.read_bytes().replace(b"numpy._core.", b"numpy.core."))
    [model] = load_models(import_model(folder, tmp_path / "run", "RAS", ignore_event), ignore_event)
    x = torch.randn(1, 1, *tiny.patch, generator=torch.Generator().manual_seed(0))
    assert (model.network(x) - tiny.forward(tiny.weights(0), x)).abs().max() < 1e-4


def test_the_command_takes_the_folds_that_nnunet_would(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    folder = Tiny(folds=(0, 2, "all"), reader="NibabelIOWithReorient").write(tmp_path / "model")
    (folder / "fold_2/checkpoint_final.pth").rename(folder / "fold_2/checkpoint_best.pth")
    (folder / "fold_3").mkdir()
    assert command(["import", "model"]) == 0
    said = " ".join(capsys.readouterr().err.split())
    assert "fold_all is left out" in said
    assert "its checkpoint_best.pth is taken" in said
    assert "Left out for having no checkpoint: fold_3" in said
    heard = []
    models = load_models("runs/Dataset007_Tiny_own", heard.append)
    assert (len(models), heard) == (2, [])
    decisions = {d.setting: (d.value, d.reason) for d in models[1].plan.decisions}
    assert decisions["nnU-Net epochs"] == ("7", "fold_2/checkpoint_best.pth")
    assert decisions["nnU-Net trainer"][0] == "LongerTrainer"

    before = sites.contents(tmp_path / "runs")
    assert command(["import", "model/fold_all"]) == 2
    assert sites.contents(tmp_path / "runs") == before
    (tmp_path / "empty").mkdir()
    assert command(["import", "model/fold_all", "-o", "empty"]) == 0
    assert {path.name for path in (tmp_path / "empty").iterdir()} == {
        "plan.json",
        "model.safetensors",
    }


def test_a_scan_that_is_stored_unlike_the_training_scans_is_warned_of(tmp_path):
    folder = Tiny(transpose=(2, 0, 1)).write(tmp_path / "model")
    (folder / "fold_0/validation").mkdir()
    usual = affine((4, 1, 1), signs=(-1, 1, 1))
    nibabel.save(nibabel.Nifti1Image(scan()[0], usual), folder / "fold_0/validation/a.nii.gz")
    fingerprint = {"spacings": [[1, 1, 4]], "shapes_after_crop": [[9, 12, 13]]}
    (folder / "dataset_fingerprint.json").write_text(json.dumps(fingerprint))
    heard = []
    run = import_model(folder, tmp_path / "run", "stored", ignore_event)
    predictor = segtrain.Predictor(run, device="cpu", on_event=heard.append)
    predictor.predict(scan()[0] - 100, usual)
    assert not heard
    predictor.predict(scan()[0], affine((1, 1, 4)))
    assert "its spacing is 1 x 4 x 1 mm (training: 1 x 1 x 4)" in heard[0].message
    assert "its orientation is RAS (training: LAS;" in heard[0].message
    assert "not in Hounsfield units" in heard[0].message


@pytest.mark.parametrize("format", ["seg", "rtstruct"])
def test_dicom_is_fed_by_column_row_and_slice(tmp_path, format):
    tiny = Tiny()
    save_series(tmp_path / "series", scan()[0])
    series = read_scan(tmp_path / "series")
    run, output = imported(tiny, tmp_path), tmp_path / "out"
    [found] = segtrain.predict(tmp_path / "series", run, output, format=format, device="cpu")
    mask = sum(
        segment.fill() * tiny.labels[segment.name]
        for segment in read_mask(found.masks[0], series.volume.grid, series.source).segments
    )
    assert_alike(mask, tiny.predict(scan(), series.volume.grid.spacing_mm.tolist()))


def test_it_validates_and_is_fine_tuned_from_its_own_logits(tmp_path):
    labels = {"background": 0, "organ": 1}
    tiny = Tiny(residual=True, schemes=("ZScoreNormalization",), labels=labels, transpose=(2, 0, 1))
    run, spacing = imported(tiny, tmp_path), (4, 1, 1.2)
    stored = affine(spacing, (1, 2, 0), (-1, 1, -1))
    for number, image in enumerate((scan(), scan((14, 13, 10)))):
        mask = tiny.predict(image, spacing).astype(np.uint8)
        sites.save(tmp_path / f"site/images/c{number}.nii.gz", image[0], stored)
        sites.save(tmp_path / f"site/masks/c{number}.nii.gz", mask, stored)
    settings = {
        "output": tmp_path / "runs",
        "data": {
            "root": tmp_path / "site",
            "classes": {"organ": 1},
            "modality": "ct",
            "fold": "all",
        },
        "train": {"init_from": run, "steps": 1, "lr": 1e-9},
        "engine": {"device": "cpu"},
    }
    config, heard = segtrain.load_config(settings), sites.Heard()
    assert segtrain.validate(run, config, device="cpu", on_event=heard).metrics["mean_dice"] > 0.99

    tuned = segtrain.train(config, on_event=heard).run
    assert heard.notes("reorients every scan to PSL, as c0 is stored")
    # Stored another way, the scan now gets the same mask, and no warning.
    heard.clear()
    predictor = segtrain.Predictor(tuned, device="cpu", on_event=heard)
    mask = predictor.predict(scan()[0].T, stored[:, [2, 1, 0, 3]]).T
    assert np.mean(mask != tiny.predict(scan(), spacing)) < 0.003
    assert not heard


@pytest.mark.parametrize("patch", [(4, 8, 8), (8, 8)], ids=["3D", "2D"])
@pytest.mark.parametrize("residual", [False, True], ids=["plain", "residual"])
def test_an_added_channel_leaves_the_first_prediction_unchanged(tmp_path, patch, residual):
    spacing = (2.0, 1.0, 1.0)[-len(patch) :]
    tiny = Tiny(patch, spacing, residual, schemes=("ZScoreNormalization",))
    run, stored = imported(tiny, tmp_path), affine((1, 1, 2))
    [source] = load_models(run, ignore_event)
    own, added = scan(channels=2)
    mask = tiny.predict(own[None], (1, 1, 2))
    for folder, array in (("added", added), ("own", own), ("masks", mask.astype(np.uint8))):
        sites.save(tmp_path / "site" / folder / "c0.nii.gz", array, stored)
    images = {"added": "added/{id}", source.plan.preprocessing.channels[0].name: "own/{id}"}
    settings = {
        "output": tmp_path / "runs",
        "data": {
            "root": tmp_path / "site",
            "images": images,
            "labels": "masks/{id}",
            "classes": {"organ": 1, "lesion": 2},
            "modality": "ct",
            "fold": "all",
        },
        "train": {"init_from": run, "steps": 1, "lr": 1e-9},
        "engine": {"device": "cpu"},
    }
    tuned = segtrain.train(segtrain.load_config(settings), on_event=ignore_event).run
    assert_alike(predicted(tuned, np.stack([added, own]), stored), mask)
    x = torch.randn(2, 2, *source.plan.patch, generator=torch.Generator().manual_seed(0))
    logits = load_models(tuned, ignore_event)[0].network(x)
    assert torch.allclose(logits, source.network(x[:, 1:]), atol=1e-4)
