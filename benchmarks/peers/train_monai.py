"""A plain MONAI loop: DynUNet, cached data, Dice with cross-entropy, AdamW on a cosine.

DynUNet is made to be configured by nnU-Net's rules, so the spacing, the patch, the kernels, the
strides and the CT window are read from nnU-Net's plans. benchmarks/training_peers.py starts it.
"""

import itertools
import json
import math
import os
from collections.abc import Iterable
from pathlib import Path

import torch
from budget import parse_arguments, spend
from monai import transforms
from monai.data import CacheDataset, ThreadDataLoader
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.networks.nets import DynUNet

DATASET = "Dataset001_Bench"
KEYS = ["image", "label"]
LR = 1e-3
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Job:
    def __init__(self) -> None:
        self.raw = Path(os.environ["nnUNet_raw"]) / DATASET  # noqa: SIM112
        folder = Path(os.environ["nnUNet_preprocessed"]) / DATASET  # noqa: SIM112
        self.plans = json.loads((folder / "nnUNetPlans.json").read_text())
        self.settings = self.plans["configurations"]["3d_fullres"]
        self.split = json.loads((folder / "splits_final.json").read_text())[0]
        self.classes = len(json.loads((folder / "dataset.json").read_text())["labels"])
        self.patch = self.in_file_order(self.settings["patch_size"])

    def in_file_order(self, values: list) -> list:
        return [values[axis] for axis in self.plans["transpose_backward"]][::-1]

    def files(self, case: str) -> dict[str, Path]:
        return {
            "image": self.raw / "imagesTr" / f"{case}_0000.nii.gz",
            "label": self.raw / "labelsTr" / f"{case}.nii.gz",
        }

    def loading(self) -> list:
        scaling = [transforms.NormalizeIntensityd("image")]
        if self.settings["normalization_schemes"] == ["CTNormalization"]:
            values = self.plans["foreground_intensity_properties_per_channel"]["0"]
            low, high = values["percentile_00_5"], values["percentile_99_5"]
            scaling = [transforms.ScaleIntensityRanged("image", low, high, -1, 1, clip=True)]
        spacing = self.in_file_order(self.settings["spacing"])
        return [
            transforms.LoadImaged(KEYS, ensure_channel_first=True),
            transforms.Spacingd(KEYS, spacing, mode=["bilinear", "nearest"]),
            *scaling,
        ]

    def augmentation(self) -> list:
        return [
            transforms.RandCropByPosNegLabeld(KEYS, "label", self.patch),
            *(transforms.RandFlipd(KEYS, 0.1, axis) for axis in range(3)),
            transforms.RandScaleIntensityd("image", 0.1, prob=0.5),
            transforms.RandShiftIntensityd("image", 0.1, prob=0.5),
        ]

    def network(self) -> DynUNet:
        shape = self.settings["architecture"]["arch_kwargs"]
        kernels = [self.in_file_order(kernel) for kernel in shape["kernel_sizes"]]
        strides = [self.in_file_order(stride) for stride in shape["strides"]]
        return DynUNet(3, 1, self.classes, kernels, strides, strides[1:]).to(DEVICE)


def train(job: Job, network: DynUNet, progress: Iterable[float], batch_size: int) -> None:
    steps = [*job.loading(), transforms.SpatialPadd(KEYS, job.patch), *job.augmentation()]
    cases = CacheDataset(list(map(job.files, job.split["train"])), transforms.Compose(steps))
    loader = ThreadDataLoader(cases, batch_size=batch_size, shuffle=True, drop_last=True)
    loss_of = DiceCELoss(to_onehot_y=True, softmax=True, include_background=False)
    optimizer = torch.optim.AdamW(network.parameters(), LR, weight_decay=1e-5)
    has_amp = DEVICE.type == "cuda"
    scaler = torch.amp.GradScaler(DEVICE.type, enabled=has_amp)
    torch.backends.cudnn.benchmark = True
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for spent, batch in zip(progress, batches, strict=False):
        optimizer.param_groups[0]["lr"] = LR * (1 + math.cos(math.pi * spent)) / 2
        images, labels = (batch[key].as_tensor().to(DEVICE) for key in KEYS)
        optimizer.zero_grad()
        with torch.autocast(DEVICE.type, enabled=has_amp):
            loss = loss_of(network(images), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        loss.item()


@torch.no_grad()
def predict(job: Job, network: DynUNet, masks: Path) -> None:
    loading = transforms.Compose(job.loading())
    invert = transforms.Invertd("mask", loading, "image", nearest_interp=False)
    save = transforms.SaveImage(dtype="uint8", resample=False, print_log=False)
    for case in job.split["val"]:
        data = loading(job.files(case))
        image = data["image"][None].to(DEVICE)
        scores = sliding_window_inference(image, job.patch, 1, network.eval(), 0.5, "gaussian")
        scores = invert(data | {"mask": scores[0].cpu()})["mask"]
        save(scores.argmax(0, keepdim=True), filename=masks / case)


def main() -> None:
    arguments = parse_arguments(__doc__)
    torch.manual_seed(0)
    job = Job()
    network = job.network()
    train(job, network, spend(arguments), arguments.batch_size)
    if arguments.masks:
        predict(job, network, arguments.masks)


if __name__ == "__main__":
    main()
