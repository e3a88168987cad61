"""Tiny nnU-Net model folders, and what nnU-Net predicts with them, a whole volume at a time.

Nothing here uses segtrain. benchmarks/check_nnunet_import.py compares with nnU-Net itself.
"""

import itertools
import json
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy import ndimage
from torch.nn import functional

FEATURES = (3, 4, 4)
DECODER_DEPTHS = (2, 1)  # from the bottom
CT = {"mean": 40.0, "std": 90.0, "percentile_00_5": -120.0, "percentile_99_5": 200.0}


@dataclass
class Tiny:
    """Values by axis are in nnU-Net's order."""

    patch: tuple = (4, 8, 8)
    spacing: tuple = (2.0, 1.0, 1.0)
    residual: bool = False
    batch_norm: bool = False
    schemes: tuple = ("CTNormalization",)
    masked: bool = False
    labels: dict = field(default_factory=lambda: {"lesion": 2, "background": 0, "organ": 1})
    class_order: list | None = None
    transpose: tuple = (0, 1, 2)
    reader: str = "SimpleITKIO"
    mirror: tuple | None = (0, 1)
    folds: tuple = (0,)

    @property
    def dims(self):
        return len(self.patch)

    @property
    def kernels(self):
        return [[1, 3, 3][-self.dims :], *[[3] * self.dims] * 2]

    @property
    def strides(self):
        return [stride[-self.dims :] for stride in ([1, 1, 1], [1, 2, 2], [2, 2, 1])]

    @property
    def depths(self):
        return [1, 2, 1]

    def write(self, folder):
        kind = "ResidualEncoderUNet" if self.residual else "PlainConvUNet"
        arguments = {
            "n_stages": 3,
            "features_per_stage": FEATURES,
            "kernel_sizes": self.kernels,
            "strides": self.strides,
            "n_blocks_per_stage" if self.residual else "n_conv_per_stage": self.depths,
            "n_conv_per_stage_decoder": DECODER_DEPTHS,
            "norm_op": f"torch.nn.modules.instancenorm.InstanceNorm{self.dims}d",
            "norm_op_kwargs": {"eps": 1e-5, "affine": True},
            "nonlin": "torch.nn.LeakyReLU",
        }
        base = {
            "architecture": {
                "network_class_name": f"dynamic_network_architectures.architectures.unet.{kind}",
                "arch_kwargs": arguments,
            },
            "patch_size": self.patch,
            "spacing": [9.0] * self.dims,
            "normalization_schemes": self.schemes,
            "use_mask_for_norm": [self.masked] * len(self.schemes),
        }
        for name, order in (("data", 3), ("probabilities", 1)):
            base[f"resampling_fn_{name}"] = "resample_data_or_seg_to_shape"
            base[f"resampling_fn_{name}_kwargs"] = {"order": order, "force_separate_z": None}
        channels = range(len(self.schemes))
        plans = {
            "dataset_name": "Dataset007_Tiny",
            "image_reader_writer": self.reader,
            "transpose_forward": self.transpose,
            "foreground_intensity_properties_per_channel": dict.fromkeys(channels, CT),
            "configurations": {
                "base": base,
                "own": {"inherits_from": "base", "spacing": self.spacing},
            },
        }
        dataset = {
            "channel_names": {n: "CT" if n == 0 else f"other{n}" for n in channels},
            "labels": self.labels,
            "regions_class_order": self.class_order,
        }
        folder.mkdir(parents=True)
        (folder / "plans.json").write_text(json.dumps(plans))
        (folder / "dataset.json").write_text(json.dumps(dataset))
        for fold in self.folds:
            checkpoint = {
                "network_weights": self.weights(fold),
                "logging": {"train_losses": [np.float32(0.5)], "ema_fg_dice": [np.float64(0.5)]},
                "current_epoch": 7,
                "init_args": {"configuration": "own", "device": torch.device("cuda")},
                "trainer_name": "LongerTrainer",
                "inference_allowed_mirroring_axes": self.mirror,
            }
            (folder / f"fold_{fold}").mkdir()
            torch.save(checkpoint, folder / f"fold_{fold}/checkpoint_final.pth")
        return folder

    def weights(self, fold):
        random, weights = torch.Generator().manual_seed(sum(map(ord, str(fold)))), {}

        def layer(name, *shape, bias=True):
            fan_in = np.prod(shape[1:])
            weights[f"{name}.weight"] = torch.randn(shape, generator=random) / fan_in**0.5
            if bias:
                width = shape[1] if "transpconvs" in name else shape[0]
                weights[f"{name}.bias"] = torch.randn(width, generator=random) / 5

        def block(name, before, after, kernel, bias=True):
            layer(f"{name}.conv", after, before, *kernel, bias=bias)
            layer(f"{name}.norm", after)
            weights[f"{name}.norm.weight"].div_(5).add_(1)
            weights[f"{name}.all_modules.0.weight"] = weights[f"{name}.conv.weight"]
            if self.batch_norm:
                weights[f"{name}.norm.running_mean"] = torch.randn(after, generator=random) / 5
                weights[f"{name}.norm.running_var"] = torch.rand(after, generator=random) + 0.5
                weights[f"{name}.norm.num_batches_tracked"] = torch.tensor(9)

        width = len(self.schemes)
        if self.residual:
            block("encoder.stem.convs.0", width, FEATURES[0], self.kernels[0])
            width = FEATURES[0]
        for level, (features, kernel) in enumerate(zip(FEATURES, self.kernels, strict=True)):
            for n in range(self.depths[level]):
                if self.residual:
                    name = f"encoder.stages.{level}.blocks.{n}"
                    block(f"{name}.conv1", width, features, kernel)
                    block(f"{name}.conv2", features, features, kernel)
                    if width != features:
                        block(f"{name}.skip.1", width, features, [1] * self.dims, bias=False)
                else:
                    block(f"encoder.stages.{level}.0.convs.{n}", width, features, kernel)
                width = features
        weights |= {f"decoder.{name}": weight for name, weight in weights.items()}
        outputs = len(self.class_order or self.labels.keys() - {"ignore"})
        for step, level in enumerate((1, 0)):
            width = FEATURES[level]
            layer(
                f"decoder.transpconvs.{step}", FEATURES[level + 1], width, *self.strides[level + 1]
            )
            for n in range(DECODER_DEPTHS[step]):
                name = f"decoder.stages.{step}.convs.{n}"
                block(name, width if n else 2 * width, width, self.kernels[level])
            layer(f"decoder.seg_layers.{step}", outputs, width, *[1] * self.dims)
        # So that no output wins everywhere.
        head = weights["decoder.seg_layers.1.weight"]
        head.sub_(head.mean(1, keepdim=True)).mul_(5)
        return weights

    def forward(self, weights, x):
        convolve, upsample, pool = (
            getattr(functional, f"{name}{self.dims}d")
            for name in ("conv", "conv_transpose", "avg_pool")
        )

        def parameters(name):
            return weights[f"{name}.weight"], weights.get(f"{name}.bias")

        def normed(name, x, stride=1):
            x = convolve(x, *parameters(f"{name}.conv"), stride, padding(name))
            mean, variance = (weights.get(f"{name}.norm.running_{n}") for n in ("mean", "var"))
            norm = functional.batch_norm if self.batch_norm else functional.instance_norm
            return norm(x, mean, variance, *parameters(f"{name}.norm"))

        def padding(name):
            return [side // 2 for side in weights[f"{name}.conv.weight"].shape[2:]]

        def block(name, x, stride=1):
            return functional.leaky_relu(normed(name, x, stride))

        skips = []
        x = block("encoder.stem.convs.0", x) if self.residual else x
        for level in range(3):
            for n in range(self.depths[level]):
                stride = 1 if n else self.strides[level]
                if not self.residual:
                    x = block(f"encoder.stages.{level}.0.convs.{n}", x, stride)
                    continue
                name, skip = f"encoder.stages.{level}.blocks.{n}", pool(x, stride)
                if f"{name}.skip.1.conv.weight" in weights:
                    skip = normed(f"{name}.skip.1", skip)
                x = normed(f"{name}.conv2", block(f"{name}.conv1", x, stride))
                x = functional.leaky_relu(x + skip)
            skips.append(x)
        for step, level in enumerate((1, 0)):
            x = upsample(x, *parameters(f"decoder.transpconvs.{step}"), self.strides[level + 1])
            x = torch.cat([x, skips[level]], 1)
            for n in range(DECODER_DEPTHS[step]):
                x = block(f"decoder.stages.{step}.convs.{n}", x)
        return convolve(x, *parameters("decoder.seg_layers.1"))

    def preprocess(self, image, spacing):
        """`image` is (channel, i, j, k). Gives the network's input, the crop and both spacings."""
        axes = [2 - axis for axis in self.transpose]
        data = image.transpose(0, *np.add(axes, 1)).astype(float)
        own = [spacing[axis] for axis in axes]
        body = ndimage.binary_fill_holes((data != 0).any(0))
        (box,) = ndimage.find_objects(body.astype(int))
        data, body = data[:, *box], body[box]
        for channel, scheme in zip(data, self.schemes, strict=True):
            if scheme == "CTNormalization":
                clipped = channel.clip(CT["percentile_00_5"], CT["percentile_99_5"])
                channel[:] = (clipped - CT["mean"]) / CT["std"]
            elif scheme == "ZScoreNormalization":
                where = body | (not self.masked)
                channel[where] = (channel[where] - channel[where].mean()) / channel[where].std()
            elif scheme == "RescaleTo01Normalization":
                channel[:] = (channel - channel.min()) / np.ptp(channel)
            elif scheme == "RGBTo01Normalization":
                channel /= 255
        new = [own[0], *self.spacing][-3:]
        shape = [round(a / b * n) for a, b, n in zip(own, new, body.shape, strict=True)]
        return resample(data, shape, own, new, 3), box, own, new

    def predict(self, image, spacing, tta=False):
        """The mask as (i, j, k)."""
        data, box, own, new = self.preprocess(image, spacing)
        logits = np.mean([self._slide(self.weights(f), data, tta) for f in self.folds], 0)
        logits = resample(logits, [side.stop - side.start for side in box], new, own, 1)
        mask = np.zeros(image.shape[1:], int)
        cropped = mask.transpose([2 - axis for axis in self.transpose])[box]
        if self.class_order:
            for region, value in zip(logits, self.class_order, strict=True):
                cropped[region > 0] = value
        else:
            cropped[:] = logits.argmax(0)
        return mask

    def _slide(self, weights, data, tta):
        patch, shape = (1, *self.patch)[-3:], data.shape[1:]
        lack = np.maximum(np.subtract(patch, shape), 0)
        data = np.pad(data, [(0, 0), *zip(lack // 2, lack - lack // 2, strict=True)])
        starts = [
            np.linspace(0, n - p, n if p == 1 else int(np.ceil((n - p) / (p / 2))) + 1).round()
            for n, p in zip(data.shape[1:], patch, strict=True)
        ]
        places = [
            tuple(slice(int(s), int(s) + p) for s, p in zip(corner, patch, strict=True))
            for corner in itertools.product(*starts)
        ]
        x = torch.tensor(np.array([data[:, *place] for place in places])).float()
        x = x.reshape(*x.shape[:2], *self.patch)
        axes = [axis + 2 for axis in self.mirror] if tta else []
        flips = [c for n in range(len(axes) + 1) for c in itertools.combinations(axes, n)]
        scores = sum(self.forward(weights, x.flip(f)).flip(f) for f in flips).numpy() / len(flips)
        peak = np.zeros(patch)
        peak[tuple(p // 2 for p in patch)] = 1
        gaussian = ndimage.gaussian_filter(peak, np.divide(patch, 8), mode="constant")
        total, count = np.zeros((scores.shape[1], *data.shape[1:])), np.zeros(data.shape[1:])
        for place, own in zip(places, scores, strict=True):
            total[:, *place] += own.reshape(-1, *patch) * gaussian
            count[place] += gaussian
        inner = (slice(n // 2, n // 2 + size) for n, size in zip(lack, shape, strict=True))
        return (total / count)[:, *inner]


def resample(data, shape, spacing, new_spacing, order):
    def resize(array, shape):
        zoom = np.divide(shape, array.shape)
        resized = ndimage.zoom(array, zoom, order=order, mode="nearest", grid_mode=True)
        return resized.clip(array.min(), array.max())

    uneven = [s for s in (spacing, new_spacing) if max(s) / min(s) > 3]
    if not uneven or uneven[0].count(max(uneven[0])) > 1:
        return np.array([resize(channel, shape) for channel in data])
    axis = int(np.argmax(uneven[0]))
    count, plane = data.shape[axis + 1], np.delete(shape, axis)
    nearest = np.floor(count / shape[axis] * (np.arange(shape[axis]) + 0.5)).astype(int)
    return np.array(
        [np.stack([resize(c.take(n, axis), plane) for n in nearest], axis) for c in data]
    )
