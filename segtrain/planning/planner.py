"""Fills each `auto` of a config from the data, the budget and the device."""

from dataclasses import dataclass, replace

import numpy as np

from segtrain.config import Config
from segtrain.dataset.cache import cached_bytes
from segtrain.dataset.dataset_stats import DatasetStats, new_file_reading
from segtrain.dataset.images import unlike_units
from segtrain.dataset.outliers import stated_modalities
from segtrain.dataset.value_units import units_by_channel
from segtrain.device import Device
from segtrain.events import Event, Note, OnEvent, WarningEvent
from segtrain.model.modelfile import Model
from segtrain.plan import Plan, Preprocessing, format_axes
from segtrain.planning.architecture import in_array_order, rounded_patch
from segtrain.planning.channels import plan_channels
from segtrain.planning.effort import SMALLEST_STEP_FLOPS, Effort, plan_effort
from segtrain.planning.fingerprint import Fingerprint
from segtrain.planning.footprint import estimate_footprint
from segtrain.planning.reasons import BY_HAND, Reasons
from segtrain.planning.recipe import plan_activation, plan_loss, plan_recipe
from segtrain.planning.sizing import BATCH_LIMITS, Size, choose_size
from segtrain.planning.transfer import kept_preprocessing, refuse_misfit
from segtrain.runs.budget import Budget
from segtrain.step.execution import allowed_executions
from segtrain.units import format_bytes

USEFUL_STEPS = 150
FROM_SOURCE = "kept from train.init_from"


def make_plan(
    config: Config,
    dataset_stats: DatasetStats,
    device: Device,
    on_event: OnEvent,
    model: Model | None = None,
    ranks: int = 1,
) -> Plan:
    """The plan, for training afresh or for fine-tuning a `model`."""
    source, precision = model.plan if model else None, device.precision(config.engine.precision)
    slices = None if config.model.type == "unet3d" else config.model.slices
    slices = source.network.slices if source else slices
    device.tune(precision, slices is None, on_event)
    effort = plan_effort(Budget.of(config.train), device, precision, slices, ranks)
    # Held-out cases count too, so that every fold gets the same preprocessing.
    case_stats = [
        dataset_stats.case_stats[case]
        for case in sorted((*dataset_stats.split.train, *dataset_stats.split.val))
    ]
    stated = stated_modalities(config.data, dataset_stats.dataset)
    fingerprint = Fingerprint(case_stats, dataset_stats.labelling, stated)
    planner = _Planner(config, dataset_stats, fingerprint, source, ranks)

    can_shrink = source is None and config.train.patch == config.model.features == "auto"
    while True:
        events: list[Event] = []
        plan, size = planner.plan(effort, events.append)
        if not can_shrink or effort.step_flops <= SMALLEST_STEP_FLOPS:
            break
        whole_batch = allowed_executions(plan, config.engine, precision, False, ranks)[0]
        excess = estimate_footprint(plan, whole_batch, device).peak / max(1, device.room_bytes)
        if excess <= 1:
            break
        reason = f"{format_bytes(device.memory_bytes)} of memory"
        flops = max(SMALLEST_STEP_FLOPS, min(size.step_flops, effort.step_flops) / max(excess, 1.2))
        effort = replace(effort, step_flops=flops, reason=reason)
    for event in events:
        on_event(event)
    return plan


@dataclass(frozen=True)
class _Planner:
    config: Config
    dataset_stats: DatasetStats
    fingerprint: Fingerprint
    source: Plan | None
    ranks: int

    def plan(self, effort: Effort, on_event: OnEvent) -> tuple[Plan, Size]:
        config, labelling, reasons = self.config, self.dataset_stats.labelling, Reasons()
        classes = [f"{target.name}={target.value}" for target in labelling.classes]
        reason = BY_HAND if config.data.classes else "all that the data has"
        reasons.record("data.classes", classes, reason)
        channels = plan_channels(
            config.data,
            self.dataset_stats.dataset,
            self.fingerprint,
            Reasons() if self.source else reasons,
        )
        activation = plan_activation(config, labelling, reasons)
        outputs = len(labelling.classes) + (1 if activation == "softmax" else 0)  # the background
        if self.source:
            refuse_misfit(config, channels, self.source)
            preprocessing = kept_preprocessing(self.source, self.dataset_stats.dataset.channels)
            size = self._source_size(self.source, outputs)
        else:
            ends = (len(channels), outputs)
            size = choose_size(config, self.fingerprint, ends, effort.step_flops, self.ranks)
            preprocessing = Preprocessing(
                channels=channels,
                slice_axis=self.fingerprint.slice_axis,
                spacing_mm=self._spacing(size),
            )
        units = units_by_channel(self.dataset_stats.case_stats)
        for warning in unlike_units([own[0] if own else "" for own in units], preprocessing.units):
            on_event(WarningEvent(warning))
        preprocessing = preprocessing.replace(
            reading=new_file_reading(config, self.source), units=units
        )
        self._explain(size, preprocessing, effort, reasons, on_event)

        steps = effort.steps(size.step_flops)
        if steps < USEFUL_STEPS:
            holds = f" holds about {steps} steps, which" if effort.budget.seconds else ""
            on_event(
                WarningEvent(
                    f"A budget of {effort.budget}{holds} is too small for a useful model. Give it "
                    f"{USEFUL_STEPS} steps or more, unless you are only trying the set-up."
                )
            )
        plan = Plan(
            seed=config.seed,
            preprocessing=preprocessing,
            labelling=labelling,
            network=size.network,
            patch=size.patch,
            loss=plan_loss(config, activation, size, reasons),
            recipe=plan_recipe(config, self.fingerprint, size, steps, reasons, on_event),
            training_range=self.fingerprint.training_range,
            decisions=tuple(reasons.decisions),
            split=self.dataset_stats.cohort,
        )
        return plan, size

    def _spacing(self, size: Size) -> tuple[float | None, ...]:
        asked = self.config.data.spacing
        if asked == "native":
            return None, None, None
        keeps_slices = size.network.slices and (asked == "auto" or len(asked) == 2)
        return (None if keeps_slices else float(size.spacing_mm[0]), *size.spacing_mm[1:].tolist())

    def _source_size(self, source: Plan, outputs: int) -> Size:
        train = self.config.train
        network, patch = source.network.replace(out_channels=outputs), source.patch
        if train.patch != "auto":
            patch = rounded_patch(network, in_array_order(train.patch), up=True)
        own_mm = np.median(self.fingerprint.spacings_mm, axis=0)
        kept = zip(source.preprocessing.spacing_mm, own_mm, strict=True)
        spacing_mm = np.array([step or own for step, own in kept])
        shown = np.minimum(1, patch * spacing_mm / np.median(self.fingerprint.extents_mm, axis=0))
        batch = max(source.recipe.batch_size, self.ranks)
        batch = batch if train.batch_size == "auto" else train.batch_size
        return Size(spacing_mm, network, patch, batch, float(shown[network.spatial_axes].prod()))

    def _explain(
        self,
        size: Size,
        preprocessing: Preprocessing,
        effort: Effort,
        reasons: Reasons,
        on_event: OnEvent,
    ) -> None:
        config, network = self.config, size.network

        def record(setting: str, asked: object, value: object, reason: str) -> None:
            reason = FROM_SOURCE if self.source else reason
            reasons.record(setting, value, reason if asked == "auto" else BY_HAND)

        reason = "the coarsest axis of most scans, or SI where they have none"
        record("slice axis", "auto", preprocessing.slice_axis, reason)
        reason = "the scans' median, or for thick slices their 10th percentile"
        if size.coarsened:
            reason = (
                "coarser than the scans, so that a patch sees more; the classes are thick enough"
            )
        record("data.spacing", config.data.spacing, format_axes(preprocessing.spacing_mm), reason)
        fits = f"sized for {effort.reason}"
        record("model.features", config.model.features, [s.features for s in network.stages], fits)
        reason = "only a large budget and large scans repay a deep residual encoder"
        record("model.residual", config.model.residual, network.residual, reason)
        strides = [format_axes(stage.stride).replace(" ", "") for stage in network.stages[1:]]
        record("strides", "auto", strides, "the finest axes are halved first")

        patch = size.patch[network.spatial_axes]
        reason = f"{fits}; it shows {size.coverage:.0%} of the median scan"
        record("train.patch", config.train.patch, format_axes(patch), reason)
        if config.train.patch not in ("auto", patch[::-1]):
            on_event(
                Note(f"train.patch is rounded to {format_axes(patch)}, which the strides divide.")
            )
        is_least = size.batch_size <= BATCH_LIMITS[config.model.type][0]
        reason = "the smallest that trains well" if is_least else "what the patch leaves of a step"
        record("train.batch_size", config.train.batch_size, size.batch_size, reason)
        cache_bytes = sum(cached_bytes(s, preprocessing) for s in self.fingerprint.case_stats)
        reasons.record("cache", format_bytes(cache_bytes), "16 bits a voxel, and a byte for labels")
