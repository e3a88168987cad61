"""Plans how the network is trained: loss, optimiser, sampling, augmentation and self-training."""

import math
from typing import cast, get_args

import numpy as np

from segtrain.config import Config, LossConfig
from segtrain.config.augment import AugmentConfig
from segtrain.custom.loss import custom_objective
from segtrain.custom.references import is_reference
from segtrain.data.cache import cached_bytes
from segtrain.data.dataset_stats import DatasetStats, Pool
from segtrain.errors import InputError, join_truncated
from segtrain.events import Note, OnEvent, WarningEvent
from segtrain.geometry import AXES, Array, Axis
from segtrain.model.losses import term_count
from segtrain.plan import (
    Activation,
    Augmentation,
    Change,
    LabelSchema,
    LossType,
    Objective,
    Plan,
    Preprocessing,
    Recipe,
    SelfTrainingSpec,
)
from segtrain.planning.fingerprint import Fingerprint
from segtrain.planning.reasons import SET_IN_CONFIG, Reasons
from segtrain.planning.sizing import Size
from segtrain.step.augmentation import OTHER_SCANNER, PRESETS, STRONG
from segtrain.step.sampling import PASTED_SIDE
from segtrain.units import format_bytes

# For a run of up to a thousand steps: the learning rate, the weight decay, the clipping norm.
OPTIMIZERS = {
    "muon": (0.015, 0.05, 1.0),
    "adamw": (0.01, 0.05, 1.0),
    "adam": (0.002, 0.0, 1.0),
    "sgd": (0.1, 3e-5, 12.0),
}
# A model starts to overfit after this many passes over its scans, times the square root of their
# number. Before that, strong augmentation only slows it down.
OVERFITTING_PASSES = 7
# Mirror images that no patient has make the task harder. That costs accuracy until a run is this
# many times as long as it takes to begin overfitting, and for longer if an organ is asymmetric.
ANY_MIRROR_OVERFITTING, ASYMMETRIC_MIRROR_OVERFITTING = 20, 100
# nnU-Net's whole schedule shows each scan of a small data set about this often.
AMPLE_PASSES = 10_000
PARTIAL_COVERAGE = 0.25  # A sample that shows less of a scan often lacks a class.
MAX_ONE_IN = 6  # With fewer uniform samples, the far parts of a scan would hardly be seen.
BOOST_BELOW = 0.15  # the soft Dice under which a class's gradient is boosted
FINE_TUNING_LR_SHARE = 0.3
VALIDATION_SHARE = 0.02  # the fraction of the budget spent on validation during training

# The pool is first labelled once the labelled scans have been seen this many times as often as it
# takes to begin overfitting. Until then, they have more to teach than pseudo-labels do.
FIRST_ROUND_OVERFITTING = 5
ROUNDS = (0.3, 0.42, 0.54, 0.66, 0.78)  # as fractions of the budget
MIN_ROUNDS = 2
MIN_POOL_SHARE, MAX_POOL_SHARE = 0.05, 0.5  # the fraction of samples that are pseudo-labelled
# Labelling takes at most this fraction of the budget, times the fraction of samples that use it.
LABELLING_PER_POOL_SHARE = 0.3
MIN_SCANS_PER_ROUND = 8
# A network learns the teacher's errors on a few scans by heart, and each round compounds them. If
# the budget holds rounds to fewer scans than this, there are only two, which each label more.
AMPLE_SCANS_PER_ROUND = 20
MAX_CACHE_BYTES = 20 * 2**30


def plan_activation(
    config: Config, labelling: LabelSchema, reasons: Reasons, source: Plan | None = None
) -> Activation:
    if labelling.arrangement == "exclusive":
        usual: tuple[Activation, str] = ("softmax", "each voxel gets one class")
        if len(labelling.classes) == 1:
            usual = ("sigmoid", "there is one class")
        if source and source.labelling.names == labelling.names:
            usual = (source.loss.activation, "kept from train.init_from, whose outputs are reused")
        for name in get_args(Activation):  # MONAI's losses take the activation as an option.
            if config.loss.options.get(name) is True:
                usual = name, "it is set in loss.options"
        return reasons.choose("loss.activation", config.loss.activation, *usual)
    if config.loss.activation == "softmax":
        raise InputError(
            f"loss.activation is softmax, which gives a voxel one class, but the classes are "
            f"{labelling.arrangement}. Use sigmoid or auto."
        )
    reason = f"the classes are {labelling.arrangement}"
    return reasons.choose("loss.activation", config.loss.activation, "sigmoid", reason)


def plan_loss(
    config: Config,
    labelling: LabelSchema,
    activation: Activation,
    size: Size,
    has_pool: bool,
    reasons: Reasons,
    on_event: OnEvent,
) -> Objective:
    if is_reference(config.loss.type):
        is_planar = size.network.slices is not None
        spec = custom_objective(config.loss, activation, labelling, is_planar, has_pool, on_event)
        assert spec.own is not None
        how = "is exact" if spec.own.splits else "would change its gradient"
        reasons.record(
            "loss.type", spec.own.factory.name, f"{SET_IN_CONFIG}; splitting a batch {how}"
        )
        return spec
    is_partial = size.network.slices is not None or size.coverage < PARTIAL_COVERAGE
    shown = "one slice" if size.network.slices else f"{size.coverage:.0%} of a scan"
    reason = f"a patch shows {shown}, so Dice is computed per sample"
    if is_partial:
        reason = f"a patch shows only {shown} and often lacks a class, so Dice spans the batch"
    equal = (1.0,) * term_count(cast(LossType, config.loss.type))
    return Objective.model_validate(
        {
            "type": config.loss.type,
            "activation": activation,
            "batch_dice": reasons.choose(
                "loss.batch_dice", config.loss.batch_dice, is_partial, reason
            ),
            "weights": reasons.choose(
                "loss.weights", config.loss.weights, equal, "each term of the loss counts the same"
            ),
            "boost_below": BOOST_BELOW,
            "class_weights": plan_class_weights(config.loss, labelling, reasons),
        }
    )


def plan_class_weights(
    config: LossConfig, labelling: LabelSchema, reasons: Reasons
) -> tuple[float, ...] | None:
    if not config.class_weights:
        return None
    weights = dict.fromkeys(labelling.names, 1.0)
    by_lower = {name.casefold(): name for name in labelling.names}
    for given, weight in config.class_weights.items():
        name = given if given in weights else by_lower.get(given.casefold())
        if name is None:
            raise InputError(
                f"loss.class_weights names {given!r}, which is not a class. The classes are "
                f"{join_truncated(labelling.names)}; the background always has the weight 1."
            )
        weights[name] = weight
    if not any(weights.values()):
        raise InputError("loss.class_weights is 0 for every class. Raise at least one.")
    reasons.record("loss.class_weights", [f"{n}={w:g}" for n, w in weights.items()], SET_IN_CONFIG)
    return tuple(weights.values())


def plan_recipe(
    config: Config,
    dataset_stats: DatasetStats,
    fingerprint: Fingerprint,
    preprocessing: Preprocessing,
    size: Size,
    steps: int,
    reasons: Reasons,
    on_event: OnEvent,
) -> Recipe:
    train = config.train
    reason = "in short runs it reaches a higher Dice than AdamW or SGD"
    optimizer = reasons.choose("train.optimizer", train.optimizer, "muon", reason)
    lr, weight_decay, clip_norm = OPTIMIZERS[optimizer]
    if optimizer != "sgd":
        lr *= min(1.0, (1000 / steps) ** 0.25)
    reason = f"it suits {optimizer} in a run of about {steps:,} steps"
    if train.init_from:
        lr, reason = lr * FINE_TUNING_LR_SHARE, f"{reason}, and is lowered for fine-tuning"
    lr = reasons.choose("train.lr", train.lr, float(f"{lr:.2g}"), reason)

    one_in = _anywhere_one_in(size, fingerprint, reasons)
    scans = len(dataset_stats.split.train)
    samples_per_scan = steps * size.batch_size / scans
    passes = samples_per_scan * _share_seen(size, fingerprint, one_in)
    seen = (
        f"each scan is seen about {passes:,.0f} times" if passes >= 2 else "no scan is seen twice"
    )
    if passes > 2 * AMPLE_PASSES and not dataset_stats.pool.scans:
        on_event(
            Note(
                f"In this budget {seen}. 1/{passes / AMPLE_PASSES:,.0f} of it should do as "
                "well. The rest is better spent on --cv, whose folds form an ensemble."
            )
        )
    overfitting = passes / (OVERFITTING_PASSES * math.sqrt(scans))
    will_overfit = overfitting >= 1
    asked = train.augment
    asked = asked if isinstance(asked, AugmentConfig) else AugmentConfig(preset=asked)
    strength: Augmentation = "strong" if will_overfit else "light"
    augment: Augmentation = reasons.choose("train.augment", asked.preset, strength, seen)
    is_strong = augment == "strong" or (augment == "robust" and will_overfit)
    return Recipe.model_validate(
        {
            "batch_size": size.batch_size,
            "optimizer": optimizer,
            "lr": lr,
            "weight_decay": weight_decay,
            "clip_norm": clip_norm,
            "warmup_steps": min(500, max(math.ceil(min(steps / 10, 15)), steps // 100)),
            "augment": augment,
            "changes": _changes(asked, augment, is_strong, reasons),
            "mirror": _mirror(config, fingerprint, is_strong, overfitting, reasons, on_event),
            # Ten validations, each batch of which costs a third of a step.
            "validation_batches": min(50, max(1, round(VALIDATION_SHARE * steps * 3 / 10))),
            "anywhere_one_in": one_in,
            "self_training": plan_self_training(
                dataset_stats.pool,
                fingerprint,
                preprocessing,
                size,
                steps,
                overfitting,
                augment,
                reasons,
            ),
        }
    )


def _changes(
    asked: AugmentConfig, preset: Augmentation, is_strong: bool, reasons: Reasons
) -> dict[str, Change]:
    """Return the overrides of the preset. In a run that would overfit, `robust` adds `strong`."""
    table = dict(STRONG | OTHER_SCANNER if preset == "robust" and is_strong else PRESETS[preset])
    for name, change in asked.changes.items():
        probability, low, high = {**STRONG, **OTHER_SCANNER, **table}[name]
        probability = probability if change.probability is None else change.probability
        low, high = change.range or (low, high)
        table[name] = probability, low, high
        value = f"{low:g} to {high:g}, in {probability:.0%} of samples" if probability else "off"
        reasons.record(f"train.augment.{name}", value, SET_IN_CONFIG)
    return {
        name: Change(probability=probability, low=low, high=high)
        for name, (probability, low, high) in table.items()
        if (probability, low, high) != PRESETS[preset].get(name)
    }


def _anywhere_one_in(size: Size, fingerprint: Fingerprint, reasons: Reasons) -> int:
    """Choose the foreground oversampling: one sample in this many lies at a random place."""
    share = _share_of(np.median(fingerprint.extents_mm, axis=0), size)
    one_in, reason = 2, f"a patch shows {share:.0%} of a scan, so random patches often hold a class"
    if share < PARTIAL_COVERAGE:
        one_in = min(len(fingerprint.labelling.classes) + 1, MAX_ONE_IN)
        reason = f"a patch shows only {share:.1%} of a scan, so most are centred on a class"
    reasons.record("sampling", f"{one_in - 1} in {one_in} samples hold a class", reason)
    return one_in


def _share_seen(size: Size, fingerprint: Fingerprint, anywhere_one_in: int) -> float:
    """Estimate the share of a scan's foreground that one sample shows."""
    by_chance = _share_of(np.median(fingerprint.extents_mm, axis=0), size)
    when_centred = _share_of(fingerprint.foreground_width_mm, size)
    return when_centred + (by_chance - when_centred) / anywhere_one_in


def _share_of(extent_mm: Array | float, size: Size) -> float:
    patch_mm = size.spacing_mm * size.network.output_shape(size.patch)
    return float(np.minimum(1, patch_mm / extent_mm).prod())


def _mirror(
    config: Config,
    fingerprint: Fingerprint,
    is_strong: bool,
    overfitting: float,
    reasons: Reasons,
    on_event: OnEvent,
) -> tuple[Axis, ...]:
    wanted: tuple[Axis, ...]
    if config.train.mirror != "auto":
        wanted, reason = config.train.mirror, SET_IN_CONFIG
    elif not is_strong:
        wanted, reason = (), "only strong augmentation mirrors"
    elif fingerprint.has_only_lesions:
        wanted, reason = AXES, "the classes vary in size like lesions, which have no orientation"
    elif overfitting < ASYMMETRIC_MIRROR_OVERFITTING and (name := fingerprint.asymmetric_class):
        wanted, reason = (), f"{name} is asymmetric, and its mirror images need a longer run"
    elif overfitting >= ANY_MIRROR_OVERFITTING:
        wanted, reason = AXES, "the scans are seen often enough to learn every mirror image"
    else:
        wanted, reason = ("LR",), "a run this short mirrors only left and right"
    swaps = []
    for axis in wanted:
        harm = fingerprint.sided_axes.get(axis)
        if harm:
            swaps.append(f"{harm} along {axis}")
            if config.train.mirror != "auto":
                on_event(WarningEvent(f"train.mirror has {axis}, which is left out: {swaps[-1]}."))
    if swaps:
        reason = f"{reason}, but {'; '.join(swaps)}"
    axes = tuple(axis for axis in wanted if axis not in fingerprint.sided_axes)
    reasons.record("train.mirror", axes, reason)
    return axes


def plan_self_training(
    pool: Pool,
    fingerprint: Fingerprint,
    spec: Preprocessing,
    size: Size,
    steps: int,
    overfitting: float,
    augment: Augmentation,
    reasons: Reasons,
) -> SelfTrainingSpec | None:
    """Choose when the pool is labelled, and how much of it the budget and the disk allow.

    `overfitting` is the run's length, in units of the time that it takes to begin overfitting.
    """
    if not pool.scans:
        return None
    rounds = tuple(start for start in ROUNDS if start * overfitting >= FIRST_ROUND_OVERFITTING)
    rounds = max(rounds, ROUNDS[-MIN_ROUNDS:], key=len)
    pool_share = _pool_share(overfitting, augment, reasons)
    labelling_share = LABELLING_PER_POOL_SHARE * pool_share
    scan_bytes = float(np.mean([cached_bytes(pool.stats[scan], spec) for scan in pool.scans]))
    scan_voxels = scan_bytes / (2 * len(spec.channels) + 1)
    patches_per_scan = max(1 / 3, scan_voxels / math.prod(size.network.output_shape(size.patch)))
    affordable = int(labelling_share * steps * size.batch_size / patches_per_scan)
    if affordable < len(rounds) * min(AMPLE_SCANS_PER_ROUND, len(pool.scans)):
        rounds = (max(rounds[0], ROUNDS[-3]), ROUNDS[-1])
    per_round = max(MIN_SCANS_PER_ROUND, affordable // len(rounds))
    limits = {
        "the budget and the disk allow all": len(pool.scans),
        f"labelling more would take over {labelling_share:.0%} of the budget": per_round
        * len(rounds),
        f"more would take over {format_bytes(MAX_CACHE_BYTES)} of cache": max(
            1, int(MAX_CACHE_BYTES / scan_bytes)
        ),
    }
    reason, scans = min(limits.items(), key=lambda limit: limit[1])
    per_round = min(per_round, scans)
    used = f"{scans} of {len(pool.scans)} scans, in {format_bytes(scans * scan_bytes)}"
    reasons.record("data.unlabelled", used, reason)
    reasons.record(
        "pseudo-labels",
        f"{len(rounds)} rounds of up to {per_round} scans",
        f"the first is at {rounds[0]:.0%} of the budget, after training on the masks alone",
    )
    pasted_share = 0.0
    if overfitting >= 1 and _box_holds_foreground(fingerprint, size):
        pasted_share = pool_share / MAX_POOL_SHARE
    return SelfTrainingSpec(
        scans=scans,
        rounds=rounds,
        scans_per_round=per_round,
        pool_share=pool_share,
        pasted_share=pasted_share,
        # Without pasted boxes, masks grow from round to round unless more background is kept.
        ignored_background=(1 + pasted_share) / 2,
    )


def _pool_share(overfitting: float, augment: Augmentation, reasons: Reasons) -> float:
    """Choose the fraction of samples that are pseudo-labelled.

    While the masks still have more to teach, time that goes to scans like them is lost.
    """
    share, reason = MAX_POOL_SHARE, "the masks alone would be overfitted"
    if overfitting < FIRST_ROUND_OVERFITTING and augment == "robust":
        reason = "train.augment is robust, so they may show what the labelled scans do not"
    elif overfitting < FIRST_ROUND_OVERFITTING:
        share = max(MIN_POOL_SHARE, round(share * overfitting / FIRST_ROUND_OVERFITTING, 2))
        reason = (
            "in this budget the masks have more to teach. If the unlabelled scans are from "
            "another scanner, set train.augment to robust"
        )
    reasons.record("pseudo-labelled", f"{share:.0%} of samples", reason)
    return share


def _box_holds_foreground(fingerprint: Fingerprint, size: Size) -> bool:
    """Whether a pasted box is large enough to hold all the classes.

    A smaller box hides the context that tells an organ from its neighbours. The network then
    learns to segment whatever looks like the organ.
    """
    box_mm = PASTED_SIDE * size.spacing_mm * size.patch
    return bool((box_mm >= fingerprint.foreground_extent_mm)[size.network.spatial_axes].all())
