"""Chooses the spacing, network, patch and batch together, to fill a step of a given cost.

The same sizes decide between 3D and 2.5D.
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
    CustomFamily,
    Family,
    MonaiFamily,
    external_family,
    in_array_order,
    rounded_patch,
)
from segtrain.planning.fingerprint import Fingerprint

# Pairs of the first stage's features and the step cost from which that width is the minimum.
WIDTHS = ((8, 0.0), (12, 8e9), (16, 2e10), (24, 1.5e11), (32, 6e11))
FULL_BLOCKS_FROM_FLOPS, RESIDUAL_FROM_FLOPS = 1.5e12, 1.2e13
THICK_SLICE_RATIO = 3
FULL_PATCH_VOXELS = {"unet3d": 128**3, "unet2.5d": 512**2}
LARGEST_PATCH_VOXELS = {"unet3d": 192**3, "unet2.5d": 768**2}
BATCH_LIMITS = {"unet3d": (2, 8), "unet2.5d": (8, 64)}
# A patch that covers less of a scan than this lacks context, so the spacing is made coarser.
WANTED_COVERAGE = 0.4
VOXELS_ACROSS_THINNEST = 8  # Coarsening stops when the thinnest class is this many voxels across.

AnyFamily = Family | MonaiFamily | CustomFamily


@dataclass(frozen=True)
class Size:
    """A candidate spacing, network, patch and batch."""

    spacing_mm: Array  # the median along axes where scans keep their native spacing
    network: Network
    patch: tuple[int, ...]
    batch_size: int
    coverage: float  # the share of the median scan, or slice, that a patch covers
    coarsened: bool = False
    lacks_context: bool = False

    @property
    def step_flops(self) -> float:
        return self.batch_size * training_flops(self.network, self.patch)


def choose_size(
    config: Config,
    fingerprint: Fingerprint,
    channels: tuple[int, int],
    step_flops: float,
    ranks: int,
) -> Size:
    """Choose the patch, then the width, then the batch. `channels` is (inputs, outputs).

    With small scans, the patch does not use up the step. The rest is better spent on more features
    than on a larger batch, as long as the patch does not have to shrink.
    """
    size = _widest_size(config, fingerprint, channels, step_flops, ranks)
    if size.network.residual and size.step_flops < RESIDUAL_FROM_FLOPS / 2:
        # The scans are too small to fill the step, and a deep encoder adds little on such data.
        plain_flops = min(step_flops, 0.99 * RESIDUAL_FROM_FLOPS)
        return _widest_size(config, fingerprint, channels, plain_flops, ranks)
    return size


def _widest_size(
    config: Config,
    fingerprint: Fingerprint,
    channels: tuple[int, int],
    step_flops: float,
    ranks: int,
) -> Size:
    base = max(width for width, min_flops in WIDTHS if step_flops >= min_flops)
    family = _family(config, channels, base, step_flops)
    size = _size_with_context(config, fingerprint, family, step_flops, ranks)
    extent_mm = np.median(fingerprint.extents_mm, axis=0)
    for width in (width for width, _ in WIDTHS if width > base):
        family = _family(config, channels, width, step_flops)
        wider = _size_at(size.spacing_mm, extent_mm, config, family, step_flops, ranks)
        if wider.patch != size.patch or wider.step_flops > step_flops:
            break
        size = replace(wider, coarsened=size.coarsened, lacks_context=size.lacks_context)
    return size


def _family(config: Config, channels: tuple[int, int], width: int, step_flops: float) -> AnyFamily:
    model = config.model
    is_3d = model.type == "unet3d"
    slices = None if is_3d else model.slices
    if model.network != "unet":
        return external_family(config, channels, slices, width, step_flops < FULL_BLOCKS_FROM_FLOPS)
    widest = width * (10 if is_3d else 16)
    features = tuple(min(width * 2**level, widest) for level in range(6 if is_3d else 7))
    is_auto = model.features == "auto"
    is_large = is_auto and step_flops >= RESIDUAL_FROM_FLOPS
    return Family(
        in_channels=channels[0],
        out_channels=channels[1],
        slices=slices,
        norm=model.norm,
        features=features if model.features == "auto" else model.features,
        all_stages=not is_auto,
        slim=is_auto and step_flops < FULL_BLOCKS_FROM_FLOPS,
        residual=is_large if model.residual == "auto" else model.residual,
    )


def _base_spacing(config: Config, fingerprint: Fingerprint) -> Array:
    """Return the config's spacing or the median. Thick slices use their 10th percentile."""
    spacing_mm = np.median(fingerprint.spacings_mm, axis=0)
    if isinstance(config.data.spacing, tuple):
        spacing_mm[-len(config.data.spacing) :] = config.data.spacing[::-1]
    elif spacing_mm[0] > THICK_SLICE_RATIO * spacing_mm[1:].max():
        spacing_mm[0] = np.percentile(fingerprint.spacings_mm[:, 0], 10)
    return rounded_mm(spacing_mm, 4)


def _size_with_context(
    config: Config, fingerprint: Fingerprint, family: AnyFamily, step_flops: float, ranks: int
) -> Size:
    """Return the size at the base spacing, or at a coarser one if the patch covers too little."""
    extent_mm = np.median(fingerprint.extents_mm, axis=0)
    finest_mm = _base_spacing(config, fingerprint)
    size = _size_at(finest_mm, extent_mm, config, family, step_flops, ranks)
    scan_voxels = math.prod(size.network.output_shape((extent_mm / finest_mm).tolist()))
    wanted = min(WANTED_COVERAGE, 0.7 * FULL_PATCH_VOXELS[config.model.type] / scan_voxels)
    if config.data.spacing != "auto" or config.train.patch != "auto":
        return replace(size, lacks_context=size.coverage < wanted)
    coarsest_mm = np.maximum(finest_mm, fingerprint.thinnest_mm / VOXELS_ACROSS_THINNEST)
    if size.network.slices:
        coarsest_mm[0] = finest_mm[0]
    elif size.coverage < wanted:
        # The patch is too small to spend on upsampled slices, so use the median slice spacing.
        slices_mm = max(finest_mm[0], rounded_mm(np.median(fingerprint.spacings_mm[:, 0]), 4))
        finest_mm = np.array([slices_mm, *finest_mm[1:]])
        coarsest_mm = np.maximum(coarsest_mm, finest_mm)
        size = _size_at(finest_mm, extent_mm, config, family, step_flops, ranks)
    floor_mm = float(finest_mm.min())
    while size.coverage < wanted and floor_mm < coarsest_mm.max():
        floor_mm *= 1.1
        spacing_mm = rounded_mm(np.clip(rounded_mm(floor_mm, 2), finest_mm, coarsest_mm), 4)
        size = _size_at(spacing_mm, extent_mm, config, family, step_flops, ranks)
    coarsened = bool((size.spacing_mm > _base_spacing(config, fingerprint)).any())
    return replace(size, coarsened=coarsened, lacks_context=size.coverage < wanted)


def _size_at(
    spacing_mm: Array,
    extent_mm: Array,
    config: Config,
    family: AnyFamily,
    step_flops: float,
    ranks: int,
) -> Size:
    """Return the largest patch and batch that fit in a step at this spacing."""
    shape = extent_mm / spacing_mm
    min_batch, max_batch = BATCH_LIMITS[config.model.type]
    if config.train.batch_size != "auto":
        min_batch = max_batch = config.train.batch_size
    else:
        min_batch, max_batch = (ranks * math.ceil(n / ranks) for n in (min_batch, max_batch))

    def sized(wanted: Array, up: bool) -> Size:
        network = family.network(wanted.tolist(), spacing_mm.tolist())
        patch = rounded_patch(network, wanted.tolist(), up)
        batch = int(step_flops / training_flops(network, patch)) // ranks * ranks
        coverage = float(np.minimum(1, patch / shape)[network.spatial_axes].prod())
        return Size(spacing_mm, network, patch, min(max(batch, min_batch), max_batch), coverage)

    if config.train.patch != "auto":
        return sized(np.array(in_array_order(config.train.patch), float), up=True)

    def is_too_large(size: Size) -> bool:
        voxels = math.prod(size.network.output_shape(size.patch))
        return size.step_flops > step_flops or voxels > LARGEST_PATCH_VOXELS[config.model.type]

    # The patch keeps the scan's proportions, but no side exceeds twice the median side.
    wanted = np.minimum(extent_mm, 2 * np.median(extent_mm)) / spacing_mm
    size = sized(np.maximum(wanted, 1), up=True)
    while is_too_large(size) and wanted[1:].max() > 16:
        size = sized(np.maximum(wanted, np.minimum(shape, 8)), up=False)
        wanted = wanted * 0.97
    return size


def with_type(config: Config, model_type: str) -> Config:
    """Return the config with `model_type` in place of `model.type: auto`."""
    if config.model.type != "auto":
        return config
    return apply_overrides(config, [f"model.type={model_type}"])


def implied_type(config: Config) -> str | None:
    """Return the `model.type` that the config sets or implies, or None if either would do."""
    if config.model.type != "auto":
        return config.model.type
    patch, spacing = config.train.patch, config.data.spacing
    lengths = {len(setting) for setting in (patch, spacing) if isinstance(setting, tuple)}
    if 2 in lengths or config.model.slices != DEFAULT_SLICES:
        return "unet2.5d"
    # A custom network may support only 3D.
    is_3d = is_reference(config.model.network) or (isinstance(patch, tuple) and len(patch) == 3)
    return "unet3d" if is_3d else None


def why_3d(size: Size) -> str:
    """Return the reason for choosing 3D."""
    ratio = size.spacing_mm[0] / size.spacing_mm[1:].max()
    if ratio > THICK_SLICE_RATIO:
        return f"the slices are thick, but a 3D patch covers enough of a scan ({size.coverage:.0%})"
    return f"the slice spacing is only {ratio:.1f} times the pixel size, so 3D context helps"


def why_2_5d(size: Size) -> str | None:
    """Return the reason why 2.5D should beat this 3D size, or None if it should not.

    Thick slices share little with their neighbours, so a 3D patch pays for depth that it hardly
    uses. That matters only if the budget leaves the patch short of in-plane context.
    """
    ratio = size.spacing_mm[0] / size.spacing_mm[1:].max()
    if ratio > THICK_SLICE_RATIO and size.lacks_context:
        return (
            f"the slice spacing is {ratio:.1f} times the pixel size, and in this budget a 3D patch "
            f"covers only {size.coverage:.0%} of a scan"
        )
    return None
