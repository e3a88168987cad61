"""Resolves each `auto` in a config from the data, the training budget and the device."""

from dataclasses import dataclass, replace

import numpy as np

from segtrain.config import Config
from segtrain.custom.dry_run import with_dry_run_results
from segtrain.custom.training import for_fine_tuning
from segtrain.data.cache import cached_bytes
from segtrain.data.checks import units_by_channel
from segtrain.data.dataset_stats import DatasetStats, new_file_reading
from segtrain.data.discovery.prediction_inputs import layout_of
from segtrain.data.images import units_warnings
from segtrain.data.outliers import stated_modalities
from segtrain.device import Device
from segtrain.events import Event, Note, OnEvent, WarningEvent, ignore_event
from segtrain.model.model_file import ModelFile
from segtrain.plan import LabelSchema, Plan, Preprocessing, format_axes
from segtrain.planning.architecture import in_array_order, rounded_patch
from segtrain.planning.channels import plan_channels
from segtrain.planning.compute_budget import (
    SMALLEST_STEP_FLOPS,
    ComputeBudget,
    plan_compute_budget,
    slowdown,
)
from segtrain.planning.fine_tuning import as_trainable, kept_preprocessing, with_data_channels
from segtrain.planning.fingerprint import Fingerprint
from segtrain.planning.memory import estimate_footprint, fit_to_memory
from segtrain.planning.reasons import SET_IN_CONFIG, Reasons
from segtrain.planning.recipe import plan_activation, plan_loss, plan_recipe
from segtrain.planning.sizing import (
    BATCH_LIMITS,
    Size,
    choose_size,
    implied_type,
    why_2_5d,
    why_3d,
    with_type,
)
from segtrain.runs.budget import Budget
from segtrain.step.execution import allowed_executions
from segtrain.units import format_bytes

MIN_USEFUL_STEPS = 150
FROM_SOURCE = "kept from train.init_from"


def make_plan(
    config: Config,
    dataset_stats: DatasetStats,
    device: Device,
    on_event: OnEvent,
    model: ModelFile | None = None,
    ranks: int = 1,
) -> Plan:
    """Plan a run that trains from scratch, or that fine-tunes `model`."""
    source = model.plan if model else None
    precision = config.engine.precision
    dataset, split = dataset_stats.dataset, dataset_stats.split
    # Held-out cases count too, so that every fold gets the same preprocessing.
    case_stats = [dataset_stats.case_stats[case] for case in sorted((*split.train, *split.val))]
    stated = stated_modalities(config.data, dataset)
    fingerprint = Fingerprint(
        case_stats, dataset_stats.labelling, stated, normalisations=dataset.normalisations
    )
    if source:
        channels = plan_channels(config.data, dataset, fingerprint, Reasons())
        are_named = len(dataset.channels) == len(channels)
        source = with_data_channels(source, channels, are_named, fingerprint)
        source = as_trainable(source, dataset_stats, on_event)
        fingerprint = replace(fingerprint, kept=source.preprocessing)

    def start(model_type: str, reason: str) -> tuple[_Planner, ComputeBudget]:
        typed = with_type(config, model_type)
        slices = typed.model.slices if model_type == "unet2.5d" else None
        if source:
            slices = source.network.slices
        device.tune(device.precision(precision), slices is None, on_event)
        compute = plan_compute_budget(Budget.of(config.train), device, precision, slices, ranks)
        return _Planner(typed, dataset_stats, fingerprint, source, ranks, reason), compute

    implied = implied_type(config)
    if source:
        planner, compute = start("unet2.5d" if source.network.slices else "unet3d", FROM_SOURCE)
    elif config.model.type != "auto":
        planner, compute = start(config.model.type, SET_IN_CONFIG)
    elif implied:
        reason = "the config's patch, spacing, slices or network allow only this type"
        planner, compute = start(implied, reason)
    else:
        planner, compute = start("unet3d", "")
        _, size = planner.plan(compute, ignore_event)
        reason_2_5d = why_2_5d(size)
        if reason_2_5d:
            planner, compute = start("unet2.5d", reason_2_5d)
    plan, events = planner.plan_within_memory(compute, device)
    if plan.network.external and compute.speed and device.present:
        # The speed was measured on the U-Net, and another network may be far slower per FLOP.
        execution = fit_to_memory(plan, config.engine, device, ranks).execution
        compute = compute.slowed(
            slowdown(plan, execution, device, compute.speed, precision) / ranks
        )
        device.release_memory()
        plan, events = planner.plan_within_memory(compute, device)
    for event in events:
        on_event(event)
    return plan


def dry_run_network(config: Config, dataset_stats: DatasetStats) -> None:
    """Dry-run the network on this data's channels and classes. It needs no device or budget."""
    labelling = dataset_stats.labelling
    case_stats = list(dataset_stats.case_stats.values())
    outputs = _output_count(labelling, plan_activation(config, labelling, Reasons()))
    channel_counts = (len(case_stats[0].channels), outputs)
    config = with_type(config, implied_type(config) or "unet3d")
    size = choose_size(
        config, Fingerprint(case_stats, labelling), channel_counts, SMALLEST_STEP_FLOPS, 1
    )
    with_dry_run_results(size.network, ignore_event)


def _output_count(labelling: LabelSchema, activation: str) -> int:
    background = 1 if activation == "softmax" else 0
    return len(labelling.classes) + background


@dataclass(frozen=True)
class _Planner:
    """Makes plans of one model type, for any compute budget."""

    config: Config
    dataset_stats: DatasetStats
    fingerprint: Fingerprint
    source: Plan | None
    ranks: int
    type_reason: str  # empty if 3D was chosen from the scans' spacing

    def plan_within_memory(
        self, compute: ComputeBudget, device: Device
    ) -> tuple[Plan, list[Event]]:
        """Shrink the step until a whole batch fits in memory. Return the plan and its events."""
        config = self.config
        precision = device.precision(config.engine.precision)
        can_shrink = self.source is None and config.train.patch == config.model.features == "auto"
        while True:
            events: list[Event] = []
            plan, size = self.plan(compute, events.append)
            if not can_shrink or compute.step_flops <= SMALLEST_STEP_FLOPS:
                return plan, events
            whole_batch = allowed_executions(plan, config.engine, precision, False, self.ranks)[0]
            peak_bytes = estimate_footprint(plan, whole_batch, device).peak
            excess = peak_bytes / max(1, device.available_bytes)
            if excess <= 1:
                return plan, events
            flops = min(size.step_flops, compute.step_flops) / max(excess, 1.2)
            reason = f"{format_bytes(device.memory_bytes)} of memory"
            compute = replace(compute, step_flops=max(SMALLEST_STEP_FLOPS, flops), reason=reason)

    def plan(self, compute: ComputeBudget, on_event: OnEvent) -> tuple[Plan, Size]:
        config, labelling, reasons = self.config, self.dataset_stats.labelling, Reasons()
        classes = [f"{target.name}={target.value}" for target in labelling.classes]
        reason = SET_IN_CONFIG if config.data.classes else "these are all the labels in the masks"
        reasons.record("data.classes", classes, reason)
        channels = plan_channels(
            config.data,
            self.dataset_stats.dataset,
            self.fingerprint,
            Reasons() if self.source else reasons,
        )
        activation = plan_activation(config, labelling, reasons, self.source)
        outputs = _output_count(labelling, activation)
        if self.source:
            preprocessing = kept_preprocessing(config, channels, self.fingerprint, self.source)
            size = self._source_size(self.source, outputs, on_event)
        else:
            channel_counts = (len(channels), outputs)
            size = choose_size(
                config, self.fingerprint, channel_counts, compute.step_flops, self.ranks
            )
            layout = self.fingerprint.layout
            preprocessing = layout.replace(channels=channels, spacing_mm=self._spacing(size))
        size = replace(size, network=with_dry_run_results(size.network, on_event))
        units = units_by_channel(self.dataset_stats.case_stats)
        first_units = [names[0] if names else "" for names in units]
        for warning in units_warnings(first_units, preprocessing.units):
            on_event(WarningEvent(warning))
        preprocessing = preprocessing.replace(
            reading=new_file_reading(config, self.source), units=units
        )
        self._explain(size, preprocessing, compute, reasons, on_event)

        steps = compute.steps(size.step_flops)
        if steps < MIN_USEFUL_STEPS:
            holds = f" holds about {steps} steps, which" if compute.budget.seconds else ""
            on_event(
                WarningEvent(
                    f"A budget of {compute.budget}{holds} is too small for a useful model. Give it "
                    f"{MIN_USEFUL_STEPS} steps or more, unless you are only trying the set-up."
                )
            )
        has_pool = bool(self.dataset_stats.pool.scans)
        plan = Plan(
            seed=config.seed,
            preprocessing=preprocessing,
            labelling=labelling,
            network=size.network,
            patch=size.patch,
            loss=plan_loss(config, labelling, activation, size, has_pool, reasons, on_event),
            recipe=plan_recipe(
                config,
                self.dataset_stats,
                self.fingerprint,
                preprocessing,
                size,
                steps,
                reasons,
                on_event,
            ),
            training_range=self.fingerprint.training_range,
            layout=layout_of(config.data),
            decisions=tuple(reasons.decisions),
            split=self.dataset_stats.split_manifest,
        )
        return plan, size

    def _spacing(self, size: Size) -> tuple[float | None, ...]:
        asked = self.config.data.spacing
        if asked == "native":
            return None, None, None
        keeps_slices = size.network.slices and (asked == "auto" or len(asked) == 2)
        return (None if keeps_slices else float(size.spacing_mm[0]), *size.spacing_mm[1:].tolist())

    def _source_size(self, source: Plan, outputs: int, on_event: OnEvent) -> Size:
        """Return the source model's size, with the config's patch and batch if it sets them."""
        train = self.config.train
        network, patch = source.network.replace(out_channels=outputs), source.patch
        if network.external:
            network = for_fine_tuning(network, self.config, on_event)
        if train.patch != "auto":
            patch = rounded_patch(network, in_array_order(train.patch), up=True)
        median_mm = np.median(self.fingerprint.spacings_mm, axis=0)
        kept = zip(source.preprocessing.spacing_mm, median_mm, strict=True)
        spacing_mm = np.array([step or median for step, median in kept])
        coverage = np.minimum(
            1, patch * spacing_mm / np.median(self.fingerprint.extents_mm, axis=0)
        )
        batch = max(source.recipe.batch_size, self.ranks)
        batch = batch if train.batch_size == "auto" else train.batch_size
        return Size(spacing_mm, network, patch, batch, float(coverage[network.spatial_axes].prod()))

    def _explain(
        self,
        size: Size,
        preprocessing: Preprocessing,
        compute: ComputeBudget,
        reasons: Reasons,
        on_event: OnEvent,
    ) -> None:
        """Record the reasons for the model type, geometry, network, patch, batch and cache."""
        config, network = self.config, size.network

        def record(setting: str, asked: object, value: object, reason: str) -> None:
            reason = FROM_SOURCE if self.source else reason
            reasons.record(setting, value, reason if asked == "auto" else SET_IN_CONFIG)

        reason = self.type_reason or why_3d(size)
        reason_2_5d = None if network.slices else why_2_5d(size)
        if reason_2_5d:
            on_event(Note(f"model.type: unet2.5d should do better here: {reason_2_5d}."))
            reason = f"{reason}, though 2.5D should do better: {reason_2_5d}"
        reasons.record("model.type", "unet2.5d" if network.slices else "unet3d", reason)
        median_mm = np.median(self.fingerprint.spacings_mm, axis=0)
        reason = (
            f"most scans are sliced along this axis, with a median spacing of {median_mm[0]:.3g} mm"
        )
        record("slice axis", "auto", preprocessing.slice_axis, reason)
        if preprocessing.air_channel is not None:
            record("cropping", "auto", "to the body", "much of each scan is air with no labels")
        elif not preprocessing.crop_zeros:
            reasons.record("cropping", "none", "a mask has labels in its scan's border of zeros")
        reason = f"based on the scans' median spacing of {format_axes(median_mm)} mm"
        if size.coarsened:
            reason = (
                f"coarser than the scans' median of {format_axes(median_mm)} mm, so that a patch "
                "covers more of the anatomy"
            )
        record("data.spacing", config.data.spacing, format_axes(preprocessing.spacing_mm), reason)
        fits = f"sized for {compute.reason}"
        if network.external:
            reasons.record(
                "model.network", network.name, FROM_SOURCE if self.source else SET_IN_CONFIG
            )
            for name, value in network.external.factory.options.items():
                asked = config.model.options.get(name, "auto")
                record(f"model.options.{name}", asked, value, fits)
        else:
            features = [stage.features for stage in network.stages]
            record("model.features", config.model.features, features, fits)
            reason = (
                "a residual encoder pays off only with very large steps, and a step here is "
                f"{size.step_flops / 1e9:,.0f} GFLOP"
            )
            record("model.residual", config.model.residual, network.residual, reason)
            strides = [format_axes(stage.stride).replace(" ", "") for stage in network.stages[1:]]
            reason = f"each of the {len(strides)} downsampling stages halves the finest axes"
            record("strides", "auto", strides, reason)

        patch = size.patch[network.spatial_axes]
        reason = f"{fits}; it covers {size.coverage:.0%} of the median scan"
        record("train.patch", config.train.patch, format_axes(patch), reason)
        if config.train.patch not in ("auto", patch[::-1]):
            rounded = format_axes(patch)
            on_event(Note(f"train.patch is rounded to {rounded}, to be divisible by the strides."))

        reason = f"{size.batch_size} patches fill a step of {size.step_flops / 1e9:,.0f} GFLOP"
        if size.batch_size <= BATCH_LIMITS[config.model.type][0]:
            reason = "a smaller batch trains badly, and a larger one would slow each step"
        record("train.batch_size", config.train.batch_size, size.batch_size, reason)
        cache_bytes = sum(cached_bytes(s, preprocessing) for s in self.fingerprint.case_stats)
        reason = f"disk space for the {len(self.fingerprint.case_stats)} preprocessed cases"
        reasons.record("cache", format_bytes(cache_bytes), reason)
