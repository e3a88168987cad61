"""Plans, studies and cached cases for tests that need no files of scans."""

import numpy as np

from segtrain.config import load_config
from segtrain.data.cache import fill_cache
from segtrain.data.dataset_stats import measure_dataset
from segtrain.data.discovery.finder import find_cases
from segtrain.device import find_device
from segtrain.events import ignore_event
from segtrain.geometry import Grid, Volume
from segtrain.io import write_image
from segtrain.planning.planner import make_plan
from segtrain.step.sampling import Sampler


def write_cases(folder, pairs, spacing_mm=(1, 1, 1)):
    """Write (image, mask) arrays in RAS order, and return the `data` section that finds them."""
    for number, (image, mask) in enumerate(pairs):
        grid = Grid(mask.shape, np.diag([*spacing_mm, 1]))
        write_image(folder / f"image_{number}.nii", Volume(image.astype(np.float32), grid))
        write_image(folder / f"mask_{number}.nii", Volume(mask.astype(np.uint8), grid))
    return {"root": folder, "images": "image_{n}.nii", "labels": "mask_{n}.nii", "fold": "all"}


def planned(data, *overrides, on_event=ignore_event):
    """The study and the plan. The budget is in steps unless an override says otherwise."""
    settings = {"output": data["root"] / "runs", "data": data, "train": {"steps": 500}}
    config = load_config(settings | {"engine": {"device": "cpu"}}, overrides)
    dataset_stats = measure_dataset(config, find_cases(config.data), ignore_event)
    device = find_device(config.engine.device, config.engine.memory, on_event, may_be_absent=True)
    return dataset_stats, make_plan(config, dataset_stats, device, on_event)


def sampler_for(data, *overrides):
    dataset_stats, plan = planned(data, *overrides)
    cases, folder = dataset_stats.cases(dataset_stats.split.train), data["root"] / "cache"
    cached = fill_cache(folder, cases, dataset_stats.case_stats, plan, "world", ignore_event)
    return Sampler(list(cached.values()), plan)


def ball(shape, centre, radius):
    axes = np.ogrid[tuple(map(slice, shape))]
    return sum((at - middle) ** 2 for at, middle in zip(axes, centre, strict=True)) <= radius**2
