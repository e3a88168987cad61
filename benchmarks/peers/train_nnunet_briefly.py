"""Plan, preprocess and train a small nnU-Net model: JOB, as JSON.

It runs in .venv-nnunet. benchmarks/check_nnunet_import.py writes the cases and sets the variables.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
import torch
from batchgeneratorsv2.transforms.spatial.mirroring import MirrorTransform
from nnunetv2.experiment_planning import plan_and_preprocess_api as planning
from nnunetv2.training.lr_scheduler.polylr import PolyLRScheduler
from nnunetv2.training.nnUNetTrainer import nnUNetTrainer as usual

EPOCHS, LEARNING_RATE = 5, 1e-2


class nnUNetTrainer(usual.nnUNetTrainer):
    """Adam, and no augmentation but mirroring. The configuration gives `steps` and `mirror`.

    It keeps its parent's name: to find any other, nnUNetv2_predict imports timm, which is left out.
    """

    def initialize(self) -> None:
        self.num_epochs, self.num_val_iterations_per_epoch = EPOCHS, 1
        self.num_iterations_per_epoch = self.configuration_manager.configuration["steps"] // EPOCHS
        self.oversample_foreground_percent = 0.5
        super().initialize()

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, PolyLRScheduler]:
        optimizer = torch.optim.Adam(self.network.parameters(), LEARNING_RATE, (0.9, 0.99))
        return optimizer, PolyLRScheduler(optimizer, LEARNING_RATE, EPOCHS)

    def configure_rotation_dummyDA_mirroring_and_inital_patch_size(self) -> tuple:
        axes = tuple(self.configuration_manager.configuration["mirror"])
        self.inference_allowed_mirroring_axes = axes
        return (0, 0), False, np.array(self.configuration_manager.patch_size), axes

    def get_training_transforms(self, patch, rotation, scales, mirror_axes, _dummy_2d, **options):
        del options["use_mask_for_norm"]
        transforms = self.get_validation_transforms(scales, **options)
        transforms.transforms.insert(0, MirrorTransform(allowed_axes=mirror_axes))
        return transforms


def shrink(configuration: dict, job: dict) -> None:
    """Narrow the planned network, and cut it to the job's stages."""
    network, stages = configuration["architecture"]["arch_kwargs"], len(job["features"])
    network.update(n_stages=stages, features_per_stage=job["features"])
    for key in {"kernel_sizes", "strides", "n_conv_per_stage"} & network.keys():
        network[key] = network[key][:stages]
    if "n_blocks_per_stage" in network:
        network["n_blocks_per_stage"] = [1] + [2] * (stages - 1)
    network["n_conv_per_stage_decoder"] = network["n_conv_per_stage_decoder"][: stages - 1]
    configuration.update(
        batch_size=job["batch_size"],
        patch_size=job["patch"],
        steps=job["steps"],
        mirror=job["mirror"],
    )


def main(job: dict) -> None:
    planning.extract_fingerprints([1], num_processes=1, verbose=False)
    name = planning.plan_experiments([1], job["planner"], overwrite_target_spacing=job["spacing"])
    (folder,) = Path(os.environ["nnUNet_preprocessed"]).iterdir()  # noqa: SIM112
    plans = json.loads((folder / f"{name}.json").read_text())
    configurations, chosen = plans["configurations"], job["configuration"]
    if chosen not in configurations:
        configurations[chosen] = {"inherits_from": "3d_fullres"}
    shrink(configurations[configurations[chosen].get("inherits_from", chosen)], job)
    (folder / f"{name}.json").write_text(json.dumps(plans))
    planning.preprocess([1], name, configurations=[chosen], num_processes=[1])

    os.environ["nnUNet_n_proc_DA"] = "0"  # noqa: SIM112  (no workers, which planning cannot do)
    torch.set_num_threads(1)
    description = json.loads((folder / "dataset.json").read_text())
    for seed, fold in enumerate(job["folds"]):
        torch.manual_seed(seed)
        own = plans | {"continue_training": False}
        nnUNetTrainer(own, chosen, fold, description, torch.device("cpu")).run_training()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
