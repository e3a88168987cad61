"""Predict one scan with MONAI's usual pipeline: MODEL_FOLDER SCAN MASK DEVICE."""

import json
import sys
from pathlib import Path

import torch
from monai import transforms
from monai.data import MetaTensor, decollate_batch, list_data_collate
from monai.inferers import sliding_window_inference


@torch.no_grad()
def main(folder: str, scan: str, mask: str, device: str) -> None:
    recipe = json.loads(Path(folder, "recipe.json").read_text())
    network = torch.nn.Conv3d(1, recipe["classes"], 1)
    network.load_state_dict(torch.load(Path(folder, "network.pt"), weights_only=True))
    window_hu = recipe["low"], recipe["high"]
    scaled = ((hu - recipe["mean"]) / recipe["deviation"] for hu in window_hu)
    prepare = transforms.Compose(
        [
            transforms.LoadImaged("image", ensure_channel_first=True),
            transforms.Orientationd("image", "RAS"),
            transforms.Spacingd("image", [recipe["spacing_mm"]] * 3, mode="bilinear"),
            transforms.ScaleIntensityRanged("image", *window_hu, *scaled, clip=True),
        ]
    )
    finish = transforms.Compose(
        [
            transforms.Invertd("scores", prepare, "image", nearest_interp=False),
            transforms.AsDiscreted("scores", argmax=True),
        ]
    )
    batch = list_data_collate([prepare({"image": scan})])
    with torch.autocast(device, enabled=device != "cpu"):
        batch["scores"] = sliding_window_inference(
            batch["image"].to(device), [recipe["patch"]] * 3, 1, network.to(device), 0.5, "gaussian"
        )
    labels: MetaTensor = finish(decollate_batch(batch)[0])["scores"]
    save = transforms.SaveImage(output_dtype="uint8", resample=False, print_log=False)
    save(labels, filename=mask.removesuffix(".nii.gz"))


if __name__ == "__main__":
    main(*sys.argv[1:])
