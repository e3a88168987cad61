#!/usr/bin/env bash
# Make .venv-nnunet, the environment in which the benchmarks run nnU-Net. Safe to run again.
set -euo pipefail
cd "$(dirname "$0")/.."

venv=.venv-nnunet
[ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
install() { "$venv/bin/pip" install --quiet "$@"; }

# nnU-Net's networks require timm, which requires torchvision, which may replace torch with another
# build. Only the transformers use timm, so these go in without it, and the rest of what they
# require is listed by hand.
install --no-deps nnunetv2==2.8.1 'dynamic-network-architectures>=0.4.4,<0.5'
install --no-warn-conflicts torch==2.13.0 \
    'acvl-utils>=0.2.6,<0.3' 'batchgenerators>=0.25.1' 'batchgeneratorsv2>=0.3.2' 'blosc2>=3.3.2' \
    einops graphviz imagecodecs matplotlib nibabel numpy pandas requests scikit-image \
    scikit-learn scipy seaborn SimpleITK tifffile tqdm yacs

"$venv/bin/python" - <<'PYTHON'
from importlib.metadata import version

import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

network = get_network_from_plans(
    "dynamic_network_architectures.architectures.unet.PlainConvUNet",
    {
        "n_stages": 2,
        "features_per_stage": [4, 8],
        "conv_op": "torch.nn.Conv3d",
        "kernel_sizes": 3,
        "strides": [1, 2],
        "n_conv_per_stage": 1,
        "n_conv_per_stage_decoder": 1,
    },
    ["conv_op"],
    input_channels=1,
    output_channels=2,
)
assert network(torch.zeros(1, 1, 8, 8, 8)).shape == (1, 2, 8, 8, 8)
print(f"nnunetv2 {version('nnunetv2')} is ready, with torch {torch.__version__}")
PYTHON
