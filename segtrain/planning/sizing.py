"""Spacing, network, patch and batch, chosen together to fill a step of a given cost.

3D or 2.5D.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from segtrain.config import Config, apply_overrides
from segtrain.config.models import DEFAULT_SLICES
from segtrain.custom.references import is_reference
from segtrain.geometry import Array, rounded_mm
from segtrain.model.building import training_flops
from segtrain.plan import Network
from segtrain.planning.architecture import (
    Family,
    MonaiFamily,
    OwnFamily,
    external_family,
    in_array_order,
    rounded_patch,
)
from segtrain.planning.fingerprint import Fingerprint

# The top stage's features, and the step's cost from which each is the least.
WIDTHS = ((8, 0.0), (12, 8e9), (16, 2e10), (24, 1.5e11), (32, 6e11))
FULL_BLOCKS_FROM_FLOPS, RESIDUAL_FROM_FLOPS = 1.5e12, 1.2e13
THICK_SLICE_RATIO = 3
FULL_PATCH_VOXELS = {"unet3d": 128**3, "unet2.5d": 512**2}
LARGEST_PATCH_VOXELS = {"unet3d": 192**3, "unet2.5d": 768**2}
BATCH_LIMITS = {"unet3d": (2, 8), "unet2.5d": (8, 64)}
# A patch that shows less of a scan than this lacks context, and a coarser spacing is worth more.
WANTED_COVERAGE = 0.4
VOXELS_ACROSS_THINNEST = 8

AnyFamily = Family | MonaiFamily | OwnFamily


@dataclass(frozen=True)
class Size:
    spacing_mm: Array  # with the median where scans keep their own
    network: Network
    patch: tuple[int, ...]
    batch_size: int
    coverage: float  # the share of the median scan, or slice, that a patch shows
    coarsened: bool = False
    lacks_context: bool = False

    @property
    def step_flops(self) -> float:
        return self.batch_size * training_flops(self.network, self.patch)


def choose_size(
    config: Config,
    fingerprint: Fingerprint,
    ends: tuple[int, int],
    step_flops: float,
    ranks: int,
) -> Size:
    """The patch comes first, then the width, then the batch. `ends` is (channels, outputs).

    A small scan's patch leaves part of a step over. More features repay that better than a larger
    batch, but not if the patch has to shrink for them.
    """
    size = _widest_size(config, fingerprint, ends, step_flops, ranks)
    if size.network.residual and size.step_flops < RESIDUAL_FROM_FLOPS / 2:
        # The scans are too small to fill the step, and a deep encoder adds little on such data.
        plain_flops = min(step_flops, 0.99 * RESIDUAL_FROM_FLOPS)
        return _widest_size(config, fingerprint, ends, plain_flops, ranks)
    return size


def _widest_size(
    config: Config, fingerprint: Fingerprint, ends: tuple[int, int], step_flops: float, ranks: int
) -> Size:
    usual = max(width for width, least_flops in WIDTHS if step_flops >= least_flops)
    families = (_family(config, ends, w, step_flops) for w, _ in WIDTHS if w >= usual)
    size = _spaced_size(config, fingerprint, next(families), step_flops, ranks)
    extent_mm = np.median(fingerprint.extents_mm, axis=0)
    for family in families:
        wider = _size_at(size.spacing_mm, extent_mm, config, family, step_flops, ranks)
        if wider.patch != size.patch or wider.step_flops > step_flops:
            break
        size = replace(wider, coarsened=size.coarsened, lacks_context=size.lacks_context)
    return size


def _family(config: Config, ends: tuple[int, int], width: int, step_flops: float) -> AnyFamily:
    model = config.model
    is_3d = model.type == "unet3d"
    slices = None if is_3d else model.slices
    if model.network != "unet":
        return external_family(config, ends, slices, width, step_flops < FULL_BLOCKS_FROM_FLOPS)
    widest = width * (10 if is_3d else 16)
    features = tuple(min(width * 2**level, widest) for level in range(6 if is_3d else 7))
    is_auto = model.features == "auto"
    is_large = is_auto and step_flops >= RESIDUAL_FROM_FLOPS
    return Family(
        in_channels=ends[0],
        out_channels=ends[1],
        slices=slices,
        norm=model.norm,
        features=features if model.features == "auto" else model.features,
        all_stages=not is_auto,
        slim=is_auto and step_flops < FULL_BLOCKS_FROM_FLOPS,
        residual=is_large if model.residual == "auto" else model.residual,
    )


def _usual_spacing(config: Config, fingerprint: Fingerprint) -> Array:
    """The median. Thick slices take their 10th percentile, so that thinner ones are not wasted."""
    spacing_mm = np.median(fingerprint.spacings_mm, axis=0)
    if isinstance(config.data.spacing, tuple):
        spacing_mm[-len(config.data.spacing) :] = config.data.spacing[::-1]
    elif spacing_mm[0] > THICK_SLICE_RATIO * spacing_mm[1:].max():
        spacing_mm[0] = np.percentile(fingerprint.spacings_mm[:, 0], 10)
    return rounded_mm(spacing_mm, 4)


def _spaced_size(
    config: Config, fingerprint: Fingerprint, family: AnyFamily, step_flops: float, ranks: int
) -> Size:
    """The size at the usual spacing, or at a coarser one if the patch would see too little."""
    extent_mm = np.median(fingerprint.extents_mm, axis=0)
    finest_mm = _usual_spacing(config, fingerprint)
    size = _size_at(finest_mm, extent_mm, config, family, step_flops, ranks)
    scan_voxels = math.prod(size.network.output_shape((extent_mm / finest_mm).tolist()))
    wanted = min(WANTED_COVERAGE, 0.7 * FULL_PATCH_VOXELS[config.model.type] / scan_voxels)
    if config.data.spacing != "auto" or config.train.patch != "auto":
        return replace(size, lacks_context=size.coverage < wanted)
    coarsest_mm = np.maximum(finest_mm, fingerprint.thinnest_mm / VOXELS_ACROSS_THINNEST)
    if size.network.slices:
        coarsest_mm[0] = finest_mm[0]
    elif size.coverage < wanted:
        # Most scans would only repeat their thick slices, in a patch that has none to spare.
        slices_mm = max(finest_mm[0], rounded_mm(np.median(fingerprint.spacings_mm[:, 0]), 4))
        finest_mm = np.array([slices_mm, *finest_mm[1:]])
        coarsest_mm = np.maximum(coarsest_mm, finest_mm)
        size = _size_at(finest_mm, extent_mm, config, family, step_flops, ranks)
    least_mm = float(finest_mm.min())
    while size.coverage < wanted and least_mm < coarsest_mm.max():
        least_mm *= 1.1
        spacing_mm = rounded_mm(np.clip(rounded_mm(least_mm, 2), finest_mm, coarsest_mm), 4)
        size = _size_at(spacing_mm, extent_mm, config, family, step_flops, ranks)
    coarsened = bool((size.spacing_mm > _usual_spacing(config, fingerprint)).any())
    return replace(size, coarsened=coarsened, lacks_context=size.coverage < wanted)


def _size_at(
    spacing_mm: Array,
    extent_mm: Array,
    config: Config,
    family: AnyFamily,
    step_flops: float,
    ranks: int,
) -> Size:
    shape = extent_mm / spacing_mm
    least_batch, most_batch = BATCH_LIMITS[config.model.type]
    if config.train.batch_size != "auto":
        least_batch = most_batch = config.train.batch_size
    else:
        least_batch, most_batch = (ranks * math.ceil(n / ranks) for n in (least_batch, most_batch))

    def sized(wanted: Array, up: bool) -> Size:
        network = family.network(wanted.tolist(), spacing_mm.tolist())
        patch = rounded_patch(network, wanted.tolist(), up)
        batch = int(step_flops / training_flops(network, patch)) // ranks * ranks
        shown = float(np.minimum(1, patch / shape)[network.spatial_axes].prod())
        return Size(spacing_mm, network, patch, min(max(batch, least_batch), most_batch), shown)

    if config.train.patch != "auto":
        return sized(np.array(in_array_order(config.train.patch), float), up=True)

    def is_too_large(size: Size) -> bool:
        voxels = math.prod(size.network.output_shape(size.patch))
        return size.step_flops > step_flops or voxels > LARGEST_PATCH_VOXELS[config.model.type]

    # The patch keeps the scan's proportions, but a very long scan does not make it a rod.
    wanted = np.minimum(extent_mm, 2 * np.median(extent_mm)) / spacing_mm
    size = sized(np.maximum(wanted, 1), up=True)
    while is_too_large(size) and wanted[1:].max() > 16:
        size = sized(np.maximum(wanted, np.minimum(shape, 8)), up=False)
        wanted = wanted * 0.97
    return size


def with_type(config: Config, is_thin: bool) -> Config:
    """The config, with 2.5D or 3D in place of `auto`."""
    if config.model.type != "auto":
        return config
    return apply_overrides(config, [f"model.type={'unet2.5d' if is_thin else 'unet3d'}"])


def implied_type(config: Config) -> str | None:
    """The type that the config gives, or that its other settings leave no choice of."""
    if config.model.type != "auto":
        return config.model.type
    patch, spacing = config.train.patch, config.data.spacing
    counts = {len(own) for own in (patch, spacing) if isinstance(own, tuple)}
    if 2 in counts or config.model.slices != DEFAULT_SLICES:
        return "unet2.5d"
    # A user's network may be written for 3D alone.
    is_3d = is_reference(config.model.network) or (isinstance(patch, tuple) and len(patch) == 3)
    return "unet3d" if is_3d else None


def why_3d(size: Size) -> str:
    ratio = size.spacing_mm[0] / size.spacing_mm[1:].max()
    if ratio > THICK_SLICE_RATIO:
        return f"a 3D patch shows {size.coverage:.0%} of a scan, which is enough for thick slices"
    return f"slices are only {ratio:.1f} times as thick as the pixels, so their neighbours help"


def why_thin(size: Size) -> str | None:
    """Why 2.5D should do better than this 3D plan, if it should.

    Thick slices say little of their neighbours, so a 3D patch pays for depth that it hardly uses.
    That matters only while the budget leaves it short of context in the plane.
    """
    ratio = size.spacing_mm[0] / size.spacing_mm[1:].max()
    if ratio > THICK_SLICE_RATIO and size.lacks_context:
        return (
            f"slices are {ratio:.1f} times as thick as the pixels, and in this budget a 3D patch "
            f"shows only {size.coverage:.0%} of a scan"
        )
    return None
