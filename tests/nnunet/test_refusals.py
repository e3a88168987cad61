import json
from pathlib import Path

import pytest
import torch

import segtrain
from segtrain.commands.export import export
from segtrain.commands.import_model import import_model
from segtrain.errors import InputError
from segtrain.events import ignore_event
from segtrain.planning.fine_tuning import read_source
from tests.nnunet.reference import Tiny

CHECKPOINT = "fold_1/checkpoint_final.pth"
NETWORK = "configurations/base/architecture"


@pytest.fixture
def model(tmp_path):
    return Tiny(folds=(0, 1)).write(tmp_path / "results/MyTrainer__nnUNetPlans__own")


def change(path, keys, value):
    """Set the entry at `keys`, such as `a/b`, in a JSON file or a checkpoint."""
    is_json = path.suffix == ".json"
    inner = content = (
        json.loads(path.read_text()) if is_json else torch.load(path, weights_only=False)
    )
    *parents, last = keys.split("/")
    for key in parents:
        inner = inner[key]
    inner[last] = value
    if is_json:
        path.write_text(json.dumps(content))
    else:
        torch.save(content, path)


def refusal(given, folder, orientation="RAS"):
    with pytest.raises(InputError) as caught:
        import_model(given, folder / "runs/new", orientation, ignore_event)
    assert not list(folder.glob("runs/*"))
    return str(caught.value).replace(str(folder), "")


@pytest.mark.parametrize(
    ("file", "keys", "value", "said"),
    [
        ("plans.json", "configurations/own/previous_stage", "3d_lowres", "an nnU-Net cascade"),
        ("plans.json", "configurations/base/inherits_from", "own", "inherits from itself"),
        ("plans.json", "configurations/own/inherits_from", "gone", "lacks the configuration gone"),
        (
            "plans.json",
            f"{NETWORK}/network_class_name",
            "lab.PlainConvUNet",
            "custom network, lab.",
        ),
        ("plans.json", f"{NETWORK}/arch_kwargs/nonlin", "torch.nn.GELU", "nonlin is torch.nn.GELU"),
        ("plans.json", f"{NETWORK}/arch_kwargs/nonlin_kwargs", {"negative_slope": 0.2}, "is 0.2"),
        ("plans.json", f"{NETWORK}/arch_kwargs/strides", [1, 2], "is not as nnU-Net v2 writes it"),
        ("plans.json", "configurations/own/patch_size", [4, 8, 7], "strides do not divide"),
        ("plans.json", "configurations/own/preprocessor_name", "Mine", "custom preprocessor, Mine"),
        ("plans.json", "configurations/own/normalization_schemes", ["Mine"], "normalisation, Mine"),
        ("plans.json", "configurations/own/resampling_fn_data", "mine", "custom resampling, mine"),
        ("plans.json", "image_reader_writer", "Tiff3DIO", "reads scans with Tiff3DIO"),
        ("plans.json", "transpose_forward", [0, 0, 1], "transpose_forward"),
        ("dataset.json", "labels/extra", 3, "has 3 outputs, and the labels in dataset.json need 4"),
        ("dataset.json", "labels/organ", [1, 2], "0 values in `regions_class_order`"),
        ("dataset.json", "channel_names/1", "PET", "normalises 1 channels"),
        (
            CHECKPOINT,
            "network_weights",
            {"blocks.0": torch.ones(1)},
            "custom network of the trainer",
        ),
        (CHECKPOINT, "network_weights/gate.weight", torch.ones(1), "also has gate.weight"),
        (CHECKPOINT, "network_weights/decoder.seg_layers.1.bias", torch.ones(3) / 0, "not finite"),
        (CHECKPOINT, "init_args/configuration", "base", "Keep each model's folds in its own"),
    ],
)
def test_what_cannot_be_reproduced_is_named(model, tmp_path, file, keys, value, said):
    change(model / file, keys, value)
    message = refusal(model, tmp_path)
    assert said in message
    assert "damaged" not in message


def test_a_subclass_with_the_same_weights_is_seen_in_the_trainer_s_record(model, tmp_path):
    (model / "fold_0/debug.json").write_text('{"network": "GatedUNet"}')
    assert "records a GatedUNet" in refusal(model, tmp_path)
    for usual in ("PlainConvUNet", "OptimizedModule"):
        (model / "fold_0/debug.json").write_text(json.dumps({"network": usual}))
        import_model(model, tmp_path / usual, "RAS", ignore_event)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_checkpoint_runs_no_code(model, tmp_path):
    change(model / CHECKPOINT, "logging", Touches(tmp_path / "touched"))
    assert "could run code" in refusal(model, tmp_path)
    assert not (tmp_path / "touched").exists()


def test_what_is_missing_or_broken_is_named(model, tmp_path):
    assert "such as RAS or LPS" in refusal(model, tmp_path, "RLS")
    assert "does not exist" in refusal(tmp_path / "absent", tmp_path)
    (model / CHECKPOINT).write_bytes((model / CHECKPOINT).read_bytes()[:2000])
    assert "truncated" in refusal(model, tmp_path)
    torch.save({"state_dict": {}}, model / CHECKPOINT)
    assert "bare PyTorch checkpoint" in refusal(model, tmp_path)
    (model / "plans.json").unlink()
    assert "has no plans.json" in refusal(model, tmp_path)


@pytest.mark.parametrize(
    "use",
    [
        lambda path: segtrain.predict("scan.nii.gz", path),
        lambda path: segtrain.validate(path),
        lambda path: export(path, Path("model.onnx"), ignore_event),
        lambda path: read_source(
            segtrain.load_config({"data": {"root": path.parent}, "train": {"init_from": path}}),
            ignore_event,
        ),
    ],
)
def test_other_commands_say_what_they_were_given(model, tmp_path, use):
    old = tmp_path / "Task004/nnUNetTrainerV2__nnUNetPlansv2.1"
    (old / "fold_0").mkdir(parents=True)
    for file in (old / "plans.pkl", old / "fold_0/model_best.model", tmp_path / "weights.pth"):
        torch.save({}, file)
    unimportable = {
        old: "nnU-Net v1",
        old / "fold_0": "nnU-Net v1",
        old / "fold_0/model_best.model": "nnU-Net v1",
        tmp_path / "weights.pth": "a bare PyTorch checkpoint",
        model / CHECKPOINT: "a bare PyTorch checkpoint.* that it is part of",
        model.parent: "a folder of nnU-Net v2 models",
    }
    for path, said in unimportable.items():
        with pytest.raises(InputError, match=said) as caught:
            use(path)
        assert refusal(path, tmp_path) == str(caught.value).replace(str(tmp_path), "")
    for path in (model, model / "fold_0"):
        with pytest.raises(InputError, match=r"`segtrain import .*custom trainer MyTrainer"):
            use(path)
    change(model / "plans.json", "configurations/own/previous_stage", "3d_lowres")
    with pytest.raises(InputError, match="an nnU-Net cascade"):
        use(model)
