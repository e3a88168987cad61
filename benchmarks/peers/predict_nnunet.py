"""Predict one scan with nnU-Net's defaults, mirroring off: MODEL_FOLDER SCAN MASK DEVICE READER."""

import json
import sys
from pathlib import Path

import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from torch import nn


def load_network(recipe: dict, weights: dict[str, torch.Tensor]) -> nn.Module:
    stages = recipe["stages"]
    if not stages:
        layer = nn.Conv3d(1, recipe["classes"], 1)
        layer.load_state_dict(weights)
        return layer
    network = PlainConvUNet(
        input_channels=1,
        n_stages=len(stages),
        features_per_stage=[stage["features"] for stage in stages],
        conv_op=nn.Conv3d,
        kernel_sizes=[stage["kernel"] for stage in stages],
        strides=[stage["stride"] for stage in stages],
        n_conv_per_stage=[stage["encoder_depth"] for stage in stages],
        num_classes=recipe["classes"],
        n_conv_per_stage_decoder=[stage["decoder_depth"] for stage in stages[-2::-1]],
        norm_op=nn.InstanceNorm3d,
        norm_op_kwargs={"affine": True},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
    )
    decoder = network.decoder
    parts = {"encoder.": network.encoder, "head.": decoder.seg_layers[-1]}
    for level in range(len(decoder.stages)):
        parts[f"decoder.{level}.upsample."] = decoder.transpconvs[-1 - level]
        parts[f"decoder.{level}.layers."] = decoder.stages[-1 - level]
    for prefix, part in parts.items():
        values = (value for name, value in weights.items() if name.startswith(prefix))
        for parameter, value in zip(part.parameters(), values, strict=True):
            parameter.data.copy_(value)
    return network


def plans_for(recipe: dict, reader: str) -> PlansManager:
    """What nnU-Net's planner would write for this spacing and patch."""
    configuration = {
        "architecture": {},
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": [recipe["patch"]] * 3,
        "spacing": [recipe["spacing_mm"]] * 3,
        "normalization_schemes": ["CTNormalization"],
        "use_mask_for_norm": [False],
    }
    for name, order in (("data", 3), ("seg", 1), ("probabilities", 1)):
        configuration[f"resampling_fn_{name}"] = "resample_data_or_seg_to_shape"
        configuration[f"resampling_fn_{name}_kwargs"] = {
            "is_seg": name == "seg",
            "order": order,
            "order_z": 0,
            "force_separate_z": None,
        }
    intensities = {
        "mean": recipe["mean"],
        "std": recipe["deviation"],
        "percentile_00_5": recipe["low"],
        "percentile_99_5": recipe["high"],
    }
    return PlansManager(
        {
            "transpose_forward": [0, 1, 2],
            "transpose_backward": [0, 1, 2],
            "image_reader_writer": reader,
            "label_manager": "LabelManager",
            "foreground_intensity_properties_per_channel": {"0": intensities},
            "configurations": {"3d_fullres": configuration},
        }
    )


def main(folder: str, scan: str, mask: str, device: str, reader: str) -> None:
    recipe = json.loads(Path(folder, "recipe.json").read_text())
    network = load_network(recipe, torch.load(Path(folder, "network.pt"), weights_only=True))
    plans = plans_for(recipe, reader)
    dataset = {
        "channel_names": {"0": "CT"},
        "labels": {"background": 0} | {f"c{n}": n for n in range(1, recipe["classes"])},
        "file_ending": ".nii.gz",
    }
    predictor = nnUNetPredictor(use_mirroring=False, device=torch.device(device), allow_tqdm=False)
    configuration, weights = plans.get_configuration("3d_fullres"), [network.state_dict()]
    predictor.manual_initialization(
        network, plans, configuration, weights, dataset, "nnUNetTrainer", None
    )
    # For one scan this is quicker and smaller than predict_from_files, which starts workers.
    image, properties = plans.image_reader_writer_class().read_images([scan])
    predictor.predict_single_npy_array(image, properties, None, mask.removesuffix(".nii.gz"))


if __name__ == "__main__":
    main(*sys.argv[1:])
