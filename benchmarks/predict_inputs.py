"""The synthetic CT scans and the networks that benchmarks.predict gives to each predictor."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch

import segtrain
from segtrain import plan as plans
from segtrain.events import ignore_event
from segtrain.geometry import Grid, Volume
from segtrain.io import write_image
from segtrain.model.building import seeded_network
from segtrain.model.model_file import Model, read_model, write_model
from segtrain.model.unet import LEAK

SPACING_MM, TARGET_MM = (0.8, 0.8, 1.0), 1.5
AIR_HU, HU_A_CLASS, NOISE_HU = -1000, 40, 8
UNET_FEATURES = (32, 64, 128, 256, 320, 320)


def write_scan(
    path: Path,
    shape: tuple[int, int, int],
    classes: int,
    seed: int = 0,
    mask: Path | None = None,
    spacing_mm: tuple[float, ...] = SPACING_MM,
) -> None:
    """A body in air, with an ellipsoid for each class. Class n is n * HU_A_CLASS bright."""
    random = np.random.default_rng(seed)
    x, y = np.meshgrid(*(np.linspace(-1, 1, n) for n in shape[:2]), sparse=True, indexing="ij")
    body = np.where((x / 0.9) ** 2 + (y / 0.7) ** 2 < 1, 0, AIR_HU)
    centres = random.uniform(-1, 1, (classes - 1, 3)) * [0.55, 0.4, 0.9]
    radii = np.geomspace(0.3, 0.06, classes - 1)[:, None] * random.uniform(0.7, 1.3, centres.shape)
    noise = random.normal(0, NOISE_HU, (7, *shape[:2]))
    image, labels = np.empty(shape, np.int16, "F"), np.zeros(shape, np.uint8, "F")
    for k, z in enumerate(np.linspace(-1, 1, shape[2])):
        plane = labels[..., k]
        for code, ((a, b, c), (p, q, r)) in enumerate(zip(centres, radii, strict=True), start=1):
            if (left := 1 - ((z - c) / r) ** 2) > 0:
                plane[((x - a) / p) ** 2 + ((y - b) / q) ** 2 < left] = code
        hu = np.where(plane, HU_A_CLASS * plane.astype(np.int16), body)
        image[..., k] = np.rint(hu + np.roll(noise[k % len(noise)], 13 * k))
    grid = Grid(shape, np.diag([*spacing_mm, 1]))
    write_image(path, Volume(image, grid))
    if mask:
        write_image(mask, Volume(labels, grid))


def write_network(folder: Path, kind: str, classes: int, patch: int) -> None:
    """model.safetensors for segtrain, and the same as network.pt and recipe.json for the peers."""
    plan = make_plan(kind, classes, patch)
    network = seeded_network(plan.network, seed=0).eval()
    first, head = next(network.parameters()).data, network.head.conv
    weights = dict(network.state_dict())
    if kind == "layer":
        # Each voxel gets the class of the nearest brightness. That is one linear layer, which a
        # model file can hold only as x and -x, rectified and subtracted.
        centres = torch.arange(classes) - classes / 2
        weights = {"weight": centres.view(-1, 1, 1, 1, 1), "bias": -(centres**2) / 2}
        first.view(-1).copy_(torch.tensor([1, -1]))
        head.weight.data = weights["weight"] * first.transpose(0, 1) / (1 + LEAK)
        head.bias.data = weights["bias"]
    if kind == "noisy":
        # Filters that sum to zero see the noise and not the anatomy, so boundaries are everywhere.
        first -= first.mean((2, 3, 4), keepdim=True)
        head.bias.data.zero_()
    write_model(folder / "model.safetensors", Model(plan, network))
    write_for_peers(folder, plan, weights)


def train_network(
    folder: Path, shape: tuple[int, int, int], classes: int, settings: dict[str, dict]
) -> None:
    """As `write_network`, but a U-Net that has learned from three other scans of that shape."""
    for seed in range(1, 4):
        image, mask = (folder / part / f"{seed}.nii.gz" for part in ("imagesTr", "labelsTr"))
        write_scan(image, shape, classes, seed, mask)
    # Air is clipped to the body's level. Beside darker air, instance norm makes the body's rim look
    # as bright as an organ, in places that depend on where each tool lays its windows.
    window = {"center": classes * HU_A_CLASS / 2, "width": classes * HU_A_CLASS}
    data = {"root": folder, "fold": "all", "spacing": TARGET_MM, "window": window}
    config = segtrain.load_config({"output": folder, "name": "run", "data": data, **settings})
    run = segtrain.train(config, on_event=ignore_event).run
    model = read_model(Path(shutil.copy(run / "model.safetensors", folder)))
    write_for_peers(folder, model.plan, dict(model.network.state_dict()))


def write_for_peers(folder: Path, plan: plans.Plan, weights: dict[str, torch.Tensor]) -> None:
    torch.save(weights, folder / "network.pt")
    stages = [stage.model_dump() for stage in plan.network.stages]
    recipe = {
        "classes": plan.network.out_channels,
        "patch": plan.patch[0],
        "spacing_mm": TARGET_MM,
        "stages": stages if len(stages) > 1 else None,
        **plan.preprocessing.channels[0].scaling.model_dump(),
    }
    (folder / "recipe.json").write_text(json.dumps(recipe))


def _stages(kind: str) -> list[plans.Stage]:
    widths = {"layer": (2,), "noisy": (4,), "unet": UNET_FEATURES}[kind]
    depth = 2 if kind == "unet" else 1
    return [
        plans.Stage(
            features=features,
            kernel=(1 if kind == "layer" else 3,) * 3,
            stride=(2 if level else 1,) * 3,
            encoder_depth=depth,
            decoder_depth=depth,
        )
        for level, features in enumerate(widths)
    ]


def make_plan(kind: str, classes: int, patch: int) -> plans.Plan:
    stages, norm = _stages(kind), "instance" if kind == "unet" else "batch"
    top_hu = HU_A_CLASS * classes
    scaling = plans.Scaling(low=AIR_HU - 100, high=top_hu, mean=top_hu / 2, deviation=HU_A_CLASS)
    return plans.Plan(
        seed=0,
        preprocessing=plans.Preprocessing(
            channels=[plans.Channel(name="CT", modality="ct", scaling=scaling)],
            slice_axis="SI",
            spacing_mm=(TARGET_MM,) * 3,
        ),
        labelling=plans.LabelSchema(
            classes=[plans.Target(name=f"c{n}", sources=[n], value=n) for n in range(1, classes)]
        ),
        network=plans.Network(
            in_channels=1, out_channels=classes, slices=None, stages=stages, norm=norm
        ),
        patch=(patch,) * 3,
        loss=plans.Objective(type="dice_ce", activation="softmax", batch_dice=True, weights=(1, 1)),
        recipe=plans.Recipe(
            batch_size=2,
            optimizer="adamw",
            lr=0.001,
            weight_decay=0,
            clip_norm=1,
            warmup_steps=0,
            augment="none",
            mirror=(),
            validation_batches=1,
        ),
        training_range=plans.TrainingRange(
            spacing_mm=(SPACING_MM[::-1],) * 2,
            extent_mm=((10,) * 3, (2000,) * 3),
            intensity=[(AIR_HU, AIR_HU, 0, top_hu)],
        ),
    )
