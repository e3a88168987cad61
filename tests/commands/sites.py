"""Tiny labelled data sets that a few steps can learn, and helpers to inspect the results."""

import json

import nibabel as nib
import numpy as np

from segtrain.commands.train import train
from segtrain.config import load_config
from segtrain.data.dataset_stats import measure_dataset
from segtrain.data.discovery.finder import find_cases
from segtrain.events import Note, WarningEvent, ignore_event

SHAPE = (16, 16, 8)
AFFINE = np.array([[2, 0, 0, -15], [0, 2, 0, 40], [0, 0, 3, 7], [0, 0, 0, 1.0]])
CLASSES = "data.classes={organ: 1, lesion: 2}"
SMALL = [
    "model.features=8,8",
    "model.residual=no",
    "data.spacing=native",
    "train.patch=16,16,8",
    "train.batch_size=2",
    "train.augment=none",
    "train.mirror=none",
    "train.optimizer=adam",
    "train.lr=0.03",
    "train.steps=70",
    "engine.device=cpu",
]


def blocks(seed, count=2):
    """A mask of `count` blocks that do not touch, numbered from 1, at seeded random positions."""
    random, mask = np.random.default_rng(seed), np.zeros(SHAPE, np.uint8)
    for number, corner in enumerate(random.permutation(4)[:count], start=1):
        i, j, k = random.integers(1, 3, 3) + 8 * np.array([corner // 2, corner % 2, 0])
        mask[i : i + 5, j : j + 5, k : k + 5] = number
    return mask


def shaded(mask, seed=0, levels=(300, 500, 100, 700)):
    """An image in which each number of the mask has its own brightness."""
    noise = np.random.default_rng(seed).normal(0, 5, mask.shape)
    return (np.take(levels, mask) + noise).astype(np.float32)


def with_a_stray(seed):
    """An image and its mask. The image also has a smaller block as bright as the first class."""
    mask, seen = blocks(seed), blocks(seed)
    i, j, k = np.argwhere(blocks(seed, 3) == 3)[0]
    seen[i : i + 3, j : j + 3, k : k + 4] = 1
    return shaded(seen, seed), mask


def save(path, array, affine=AFFINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(array, affine, dtype=array.dtype), path)
    return path


def load(path):
    return np.asarray(nib.load(path).dataobj)


def write_case(root, name, image, mask):
    save(root / "images" / f"{name}.nii.gz", image)
    save(root / "masks" / f"{name}.nii.gz", mask)


def write_site(root, seeds=range(4), values=(1, 2), dtype=np.uint16):
    """Cases c0, c1 and so on, whose blocks have these values in the masks."""
    for seed in seeds:
        mask = blocks(seed, len(values))
        write_case(root, f"c{seed}", shaded(mask, seed), np.array([0, *values], dtype)[mask])
    return root


def arguments(root, *overrides):
    """The command-line arguments of a small run. The runs go beside the data."""
    return [str(root), f"output={root.parent / 'runs'}", *SMALL, *overrides]


def configured(root, *overrides):
    source, *rest = arguments(root, *overrides)
    return load_config(source, rest)


def trained(root, *overrides, on_event=ignore_event, **options):
    return train(configured(root, *overrides), on_event=on_event, **options)


def measured(root, *overrides):
    config = configured(root, *overrides)
    return measure_dataset(config, find_cases(config.data), ignore_event)


def said(dataset_stats, severity):
    return [str(finding) for finding in dataset_stats.findings if finding.severity == severity]


def read_json(path):
    return json.loads(path.read_text("utf-8"))


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def dice(a, b):
    return 2 * (a & b).sum() / (a.sum() + b.sum())


class Heard(list):
    """An `on_event` callback that records every event."""

    __call__ = list.append

    def warnings(self, text=""):
        return [e.message for e in self if isinstance(e, WarningEvent) and text in e.message]

    def notes(self, text=""):
        return [e.message for e in self if isinstance(e, Note) and text in e.message]
