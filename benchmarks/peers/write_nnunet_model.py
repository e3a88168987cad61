"""Write the model folder of nnU-Net's usual U-Net, untrained: FOLDER CLASSES PATCH SPACING_MM."""

import json
import sys
from pathlib import Path

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from predict_nnunet import plans_for

FEATURES = [32, 64, 128, 256, 320, 320]
ARCHITECTURE = {
    "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
    "arch_kwargs": {
        "n_stages": len(FEATURES),
        "features_per_stage": FEATURES,
        "conv_op": "torch.nn.modules.conv.Conv3d",
        "kernel_sizes": 3,
        "strides": [1] + [2] * (len(FEATURES) - 1),
        "n_conv_per_stage": 2,
        "n_conv_per_stage_decoder": 2,
        "conv_bias": True,
        "norm_op": "torch.nn.modules.instancenorm.InstanceNorm3d",
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    },
    "_kw_requires_import": ["conv_op", "norm_op", "nonlin"],
}


def main(folder: Path, classes: int, patch: int, spacing_mm: float) -> None:
    window = {"low": -1000, "high": 1500, "mean": 0, "deviation": 400}
    plans = plans_for({"patch": patch, "spacing_mm": spacing_mm} | window)
    plans.plans["configurations"]["3d_fullres"]["architecture"] = ARCHITECTURE
    torch.manual_seed(0)
    network = nnUNetTrainer.build_network_architecture(
        plans, plans.get_configuration("3d_fullres"), 1, classes
    )
    dataset = {
        "channel_names": {"0": "CT"},
        "labels": {"background": 0} | {f"c{n}": n for n in range(1, classes)},
        "file_ending": ".nii.gz",
    }
    checkpoint = {
        "network_weights": network.state_dict(),
        "trainer_name": "nnUNetTrainer",
        "init_args": {"configuration": "3d_fullres"},
    }
    (folder / "fold_0").mkdir(parents=True)
    (folder / "plans.json").write_text(json.dumps(plans.plans))
    (folder / "dataset.json").write_text(json.dumps(dataset))
    torch.save(checkpoint, folder / "fold_0/checkpoint_final.pth")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]))
