"""Small models that need no training, and a whole-volume reference to compare them with."""

import numpy as np
import torch
from monai.inferers import sliding_window_inference
from scipy import ndimage
from torch.nn import functional

from segtrain import plan as plans
from segtrain.device import Device
from segtrain.events import ignore_event
from segtrain.geometry import Grid, Volume
from segtrain.inference.decoding import Callbacks
from segtrain.inference.probabilities import LEVELS, UncertaintyTotals
from segtrain.inference.segmenter import InferenceOptions, Segmenter
from segtrain.model.building import seeded_network
from segtrain.model.model_file import Model, write_model
from segtrain.model.unet import LEAK

CT = plans.Scaling(low=-1000, high=1000, mean=0, deviation=100)
CPU = Device(torch.device("cpu"), 2**30)


def make_plan(
    *,
    patch=(8, 8, 8),
    spacing_mm=(None, None, None),
    slices=None,
    slice_axis="SI",
    channels=("ct",),
    scaling=CT,
    values=(3, 7),
    arrangement="exclusive",
    activation="softmax",
    mirror=(),
    **changes,
):
    """Values by axis are in array order: (slice, row, column)."""
    depth = 1 if slices else 3
    stages = [
        plans.Stage(
            features=features, kernel=(depth, 3, 3), stride=stride, encoder_depth=1, decoder_depth=1
        )
        for features, stride in ((4, (1, 1, 1)), (8, (1 if slices else 2, 2, 2)))
    ]
    classes = [
        plans.Target(
            name=name, sources=[value], value=value, inside=range(n * (arrangement == "nested"))
        )
        for n, (name, value) in enumerate(zip(("organ", "lesion", "core"), values, strict=False))
    ]
    return plans.Plan(
        seed=0,
        preprocessing=plans.Preprocessing(
            channels=[
                plans.Channel(name=name, modality="ct" if scaling else "mr", scaling=scaling)
                for name in channels
            ],
            slice_axis=slice_axis,
            spacing_mm=spacing_mm,
        ),
        labelling=plans.LabelSchema(classes=classes, arrangement=arrangement),
        network=plans.Network(
            in_channels=len(channels),
            out_channels=len(classes) + (activation == "softmax"),
            slices=slices,
            stages=stages,
        ),
        patch=(slices, *patch[1:]) if slices else patch,
        loss=plans.Objective(type="dice", activation=activation, batch_dice=True, weights=(1,)),
        recipe=plans.Recipe(
            batch_size=2,
            optimizer="adamw",
            lr=0.001,
            weight_decay=0,
            clip_norm=1,
            warmup_steps=0,
            augment="none",
            mirror=mirror,
            validation_batches=1,
        ),
        training_range=plans.TrainingRange(
            spacing_mm=((0.5,) * 3, (3,) * 3),
            extent_mm=((1,) * 3, (100,) * 3),
            intensity=[(-300, 0, 100, 300)] * len(channels),
        ),
    ).replace(**changes)


def untrained(seed=0, **options):
    """A real U-Net with random weights. It is symmetric under no flip or permutation."""
    plan = make_plan(**options)
    network = seeded_network(plan.network, seed).eval()
    # Centred, so that every class wins somewhere.
    size = (1, plan.network.in_channels, plan.patch[0], 8, 8)
    noise = torch.randn(size, generator=torch.Generator().manual_seed(seed))
    network.head.conv.bias.data -= network(noise).mean((0, 2, 3, 4)).detach()
    return Model(plan, network)


def thresholding(lines=((0, 0), (1, -0.5), (2, -2)), **options):
    """A model whose logits are (slope, intercept) `lines` of the last channel's HU / 100.

    By default the organ is from 50 to 150 HU, and the lesion is above that.
    """
    plan = make_plan(**options)
    stage = plans.Stage(
        features=2, kernel=(1, 1, 1), stride=(1, 1, 1), encoder_depth=1, decoder_depth=1
    )
    plan = plan.replace(network=plan.network.replace(stages=(stage,), norm="batch"))
    network = seeded_network(plan.network, 0).eval()
    first, head = next(network.parameters()).data.flatten(1), network.head.conv
    signs = torch.tensor([1.0, -1.0])
    first.zero_()[:, -1 - (plan.network.slices or 1) // 2] = signs
    slopes, intercepts = torch.tensor(lines, dtype=torch.float32).T
    head.weight.data.flatten(1).copy_(torch.outer(slopes, signs) / (1 + LEAK))
    head.bias.data.copy_(intercepts)
    return Model(plan, network)


def unlike_models(**options):
    """On an isotropic scan, these models have three working grids, one along each axis."""
    window = plans.Scaling(low=-50, high=80, mean=10, deviation=60)
    return [
        untrained(0, **options),
        untrained(1, **options),
        untrained(2, slices=3, slice_axis="AP", spacing_mm=(1, 1.4, 0.8), **options),
        untrained(3, slice_axis="LR", spacing_mm=(2, 1.5, 1.5), scaling=window, **options),
    ]


def saved(model, path):
    write_model(path, model)
    return path


def segmenter(
    *models, device=CPU, on_event=ignore_event, precision="fp32", scratch=None, **options
):
    return Segmenter(models, device, precision, on_event, InferenceOptions(**options), scratch)


def heard(predictor, image):
    """Return the label codes, the probabilities, the uncertainty map and the scan's score."""
    probabilities = np.zeros((len(predictor.plan.labelling.classes), *image.grid.shape))
    uncertainty, totals = np.zeros(image.grid.shape), UncertaintyTotals()

    def on_probabilities(region, levels):
        region.view(probabilities)[...] = levels / LEVELS

    def on_uncertainty(region, levels, statistics):
        region.view(uncertainty)[...] = levels[0] / LEVELS
        totals.add(region, statistics)

    labels = predictor.segment(image, Callbacks(on_probabilities, on_uncertainty))
    return labels.codes, probabilities, uncertainty, totals.uncertainty().score


def blobs(shape, seed=0):
    """Smooth, made-up HU, with no zero to be cropped."""
    smooth = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1.5)
    return (np.rint(50 * smooth / (smooth.std() or 1)) * 2 + 1).astype(np.int16)


def volume(array, spacing_mm=(1, 1, 1)):
    """An (i, j, k) or (channel, i, j, k) array in RAS order."""
    channels = array if array.ndim == 4 else array[None]
    return Volume(channels, Grid(channels.shape[1:], np.diag([*spacing_mm, 1])))


def whole_volume_logits(network, plan, image, overlap=0.5):
    """MONAI's sliding window over a (channel, slice, row, column) image."""
    window = plan.network.output_shape(plan.patch)
    if count := plan.network.slices:
        padded = functional.pad(image, (0, 0, 0, 0, count // 2, count // 2))
        image = padded.unfold(1, count, 1).movedim(-1, 1).flatten(0, 1)

    def predictor(patches):
        return network(patches.reshape(len(patches), -1, *plan.patch))

    # MONAI clamps its own Gaussian at 1e-3 of the peak, which is not separable.
    lines = [np.exp(-0.5 * ((np.arange(n) - (n - 1) / 2) / (n / 8)) ** 2) for n in window]
    weights = np.einsum("i,j,k", *(np.maximum(line, 1e-3) for line in lines))
    with torch.no_grad():
        return sliding_window_inference(
            image[None],
            window,
            64,
            predictor,
            overlap,
            roi_weight_map=torch.tensor(weights).float(),
        )[0]


def normalised(hu):
    """Convert an (i, j, k) RAS array to the network's input, without resampling."""
    return torch.from_numpy(hu.T.astype(np.float32) / 100).half().float()[None]


def resampled(logits, shape):
    """(class, slice, row, column) logits as (class, i, j, k) on a RAS grid, by scipy."""
    scores = logits.numpy().transpose(0, 3, 2, 1)
    zoom = np.divide(shape, scores.shape[1:])
    return np.stack(
        [ndimage.zoom(s, zoom, order=1, mode="nearest", grid_mode=True) for s in scores]
    )
