"""Fills each `auto` of a config from the data, the budget and the device."""

from dataclasses import dataclass, replace

import numpy as np

from segtrain.config import Config
from segtrain.custom.training import with_configs_code
from segtrain.data.cache import cached_bytes
from segtrain.data.checks import units_by_channel
from segtrain.data.dataset_stats import DatasetStats, new_file_reading
from segtrain.data.discovery.prediction_inputs import layout_of
from segtrain.data.images import unlike_units
from segtrain.data.outliers import stated_modalities
from segtrain.device import Device
from segtrain.events import Event, Note, OnEvent, WarningEvent, ignore_event
from segtrain.model.model_file import ModelFile
from segtrain.plan import LabelSchema, Plan, Preprocessing, format_axes
from segtrain.planning.architecture import examined, in_array_order, rounded_patch, with_options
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
from segtrain.planning.reasons import BY_HAND, Reasons
from segtrain.planning.recipe import plan_activation, plan_loss, plan_recipe
from segtrain.planning.sizing import (
    BATCH_LIMITS,
    Size,
    choose_size,
    implied_type,
    why_3d,
    why_thin,
    with_type,
)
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
    model: ModelFile | None = None,
    ranks: int = 1,
) -> Plan:
    """The plan, for training afresh or for fine-tuning a `model`."""
    source, precision = model.plan if model else None, config.engine.precision
    # Held-out cases count too, so that every fold gets the same preprocessing.
    case_stats = [
        dataset_stats.case_stats[case]
        for case in sorted((*dataset_stats.split.train, *dataset_stats.split.val))
    ]
    dataset, stated = dataset_stats.dataset, stated_modalities(config.data, dataset_stats.dataset)
    fingerprint = Fingerprint(
        case_stats, dataset_stats.labelling, stated, normalisations=dataset.normalisations
    )
    if source:
        channels = plan_channels(config.data, dataset, fingerprint, Reasons())
        are_named = len(dataset.channels) == len(channels)
        source = with_data_channels(source, channels, are_named, fingerprint)
        source = as_trainable(source, dataset_stats, on_event)
        fingerprint = replace(fingerprint, kept=source.preprocessing)

    def start(is_thin: bool, reason: str) -> tuple[_Planner, ComputeBudget]:
        typed = with_type(config, is_thin)
        slices = source.network.slices if source else typed.model.slices if is_thin else None
        device.tune(device.precision(precision), slices is None, on_event)
        effort = plan_compute_budget(Budget.of(config.train), device, precision, slices, ranks)
        return _Planner(typed, dataset_stats, fingerprint, source, ranks, reason), effort

    if source:
        planner, effort = start(source.network.slices is not None, FROM_SOURCE)
    elif implied := implied_type(config):
        reason = (
            "no other type fits the config's patch, spacing, slices and network"
            if config.model.type == "auto"
            else BY_HAND
        )
        planner, effort = start(implied == "unet2.5d", reason)
    else:
        planner, effort = start(False, "")
        if thin_reason := why_thin(planner.plan(effort, ignore_event)[1]):
            planner, effort = start(True, thin_reason)
    plan, events = planner.plan_within_memory(effort, device)
    if plan.network.external and effort.speed and device.present:
        # The speed is the U-Net's, and an operation of another network may take far longer.
        execution = fit_to_memory(plan, config.engine, device, ranks).execution
        effort = effort.slowed(slowdown(plan, execution, device, effort.speed, precision) / ranks)
        device.release_memory()
        plan, events = planner.plan_within_memory(effort, device)
    for event in events:
        on_event(event)
    return plan


def try_network(config: Config, dataset_stats: DatasetStats) -> None:
    """Refuse a network that fails on this data's channels and classes, with no device or budget."""
    labelling, case_stats = dataset_stats.labelling, list(dataset_stats.case_stats.values())
    outputs = _outputs(labelling, plan_activation(config, labelling, Reasons()))
    ends = (len(case_stats[0].channels), outputs)
    config = with_type(config, implied_type(config) == "unet2.5d")
    size = choose_size(config, Fingerprint(case_stats, labelling), ends, SMALLEST_STEP_FLOPS, 1)
    examined(size.network, ignore_event)


def _outputs(labelling: LabelSchema, activation: str) -> int:
    return len(labelling.classes) + (1 if activation == "softmax" else 0)  # the background


@dataclass(frozen=True)
class _Planner:
    config: Config
    dataset_stats: DatasetStats
    fingerprint: Fingerprint
    source: Plan | None
    ranks: int
    type_reason: str  # empty if the scans' spacing leads to 3D

    def plan_within_memory(self, effort: ComputeBudget, device: Device) -> tuple[Plan, list[Event]]:
        config, precision = self.config, device.precision(self.config.engine.precision)
        can_shrink = self.source is None and config.train.patch == config.model.features == "auto"
        while True:
            events: list[Event] = []
            plan, size = self.plan(effort, events.append)
            if not can_shrink or effort.step_flops <= SMALLEST_STEP_FLOPS:
                return plan, events
            whole_batch = allowed_executions(plan, config.engine, precision, False, self.ranks)[0]
            excess = estimate_footprint(plan, whole_batch, device).peak / max(
                1, device.available_bytes
            )
            if excess <= 1:
                return plan, events
            flops = min(size.step_flops, effort.step_flops) / max(excess, 1.2)
            reason = f"{format_bytes(device.memory_bytes)} of memory"
            effort = replace(effort, step_flops=max(SMALLEST_STEP_FLOPS, flops), reason=reason)

    def plan(self, effort: ComputeBudget, on_event: OnEvent) -> tuple[Plan, Size]:
        config, labelling, reasons = self.config, self.dataset_stats.labelling, Reasons()
        classes = [f"{target.name}={target.value}" for target in labelling.classes]
        reason = (
            BY_HAND if config.data.classes else f"the masks hold these {len(classes)} and no others"
        )
        reasons.record("data.classes", classes, reason)
        channels = plan_channels(
            config.data,
            self.dataset_stats.dataset,
            self.fingerprint,
            Reasons() if self.source else reasons,
        )
        activation = plan_activation(config, labelling, reasons, self.source)
        outputs = _outputs(labelling, activation)
        if self.source:
            preprocessing = kept_preprocessing(config, channels, self.fingerprint, self.source)
            size = self._source_size(self.source, outputs, on_event)
        else:
            ends = (len(channels), outputs)
            size = choose_size(config, self.fingerprint, ends, effort.step_flops, self.ranks)
            layout = self.fingerprint.layout
            preprocessing = layout.replace(channels=channels, spacing_mm=self._spacing(size))
        size = replace(size, network=examined(size.network, on_event))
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
            loss=plan_loss(config, labelling, activation, size, reasons, on_event),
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
            split=self.dataset_stats.cohort,
        )
        return plan, size

    def _spacing(self, size: Size) -> tuple[float | None, ...]:
        asked = self.config.data.spacing
        if asked == "native":
            return None, None, None
        keeps_slices = size.network.slices and (asked == "auto" or len(asked) == 2)
        return (None if keeps_slices else float(size.spacing_mm[0]), *size.spacing_mm[1:].tolist())

    def _source_size(self, source: Plan, outputs: int, on_event: OnEvent) -> Size:
        train = self.config.train
        network, patch = source.network.replace(out_channels=outputs), source.patch
        if network.external:
            assert train.init_from is not None
            network = with_configs_code(network, self.config, train.init_from, on_event)
            network = with_options(network, self.config.model.options)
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
        effort: ComputeBudget,
        reasons: Reasons,
        on_event: OnEvent,
    ) -> None:
        config, network = self.config, size.network

        def record(setting: str, asked: object, value: object, reason: str) -> None:
            reason = FROM_SOURCE if self.source else reason
            reasons.record(setting, value, reason if asked == "auto" else BY_HAND)

        reason = self.type_reason or why_3d(size)
        if not network.slices and (thin_reason := why_thin(size)):
            on_event(Note(f"model.type: unet2.5d should do better here: {thin_reason}."))
            reason = f"{reason}, though 2.5D should do better: {thin_reason}"
        reasons.record("model.type", "unet2.5d" if network.slices else "unet3d", reason)
        median_mm = np.median(self.fingerprint.spacings_mm, axis=0)
        reason = f"the scans' slices lie a median of {median_mm[0]:.3g} mm apart along it"
        record("slice axis", "auto", preprocessing.slice_axis, reason)
        if preprocessing.air_channel is not None:
            record("cropping", "auto", "to the body", "much of a scan is air, with no mask in it")
        elif not preprocessing.crop_zeros:
            reasons.record("cropping", "none", "a mask reaches into its scan's border of zeros")
        reason = f"it follows the scans' median of {format_axes(median_mm)} mm"
        if size.coarsened:
            reason = (
                f"it is coarser than the scans' {format_axes(median_mm)} mm, so that a patch shows "
                "more of the anatomy"
            )
        record("data.spacing", config.data.spacing, format_axes(preprocessing.spacing_mm), reason)
        fits = f"it is sized for {effort.reason}"
        if network.external:
            reasons.record("model.network", network.name, FROM_SOURCE if self.source else BY_HAND)
            for name, value in network.external.factory.options.items():
                asked = config.model.options.get(name, "auto")
                record(f"model.options.{name}", asked, value, fits)
        else:
            features = [stage.features for stage in network.stages]
            record("model.features", config.model.features, features, fits)
            reason = (
                f"a deep residual encoder pays off only in very large steps, and these are of "
                f"{size.step_flops / 1e9:,.0f} GFLOP"
            )
            record("model.residual", config.model.residual, network.residual, reason)
            strides = [format_axes(stage.stride).replace(" ", "") for stage in network.stages[1:]]
            reason = f"each of the {len(strides)} lower levels halves the finest axes of the patch"
            record("strides", "auto", strides, reason)

        patch = size.patch[network.spatial_axes]
        reason = f"{fits}, and shows {size.coverage:.0%} of the median scan"
        record("train.patch", config.train.patch, format_axes(patch), reason)
        if config.train.patch not in ("auto", patch[::-1]):
            on_event(
                Note(f"train.patch is rounded to {format_axes(patch)}, which the strides divide.")
            )
        is_least = size.batch_size <= BATCH_LIMITS[config.model.type][0]
        reason = f"{size.batch_size} patches fill a step of {size.step_flops / 1e9:,.0f} GFLOP"
        if is_least:
            reason = f"fewer than {size.batch_size} patches train badly, and more would cost time"
        record("train.batch_size", config.train.batch_size, size.batch_size, reason)
        cache_bytes = sum(cached_bytes(s, preprocessing) for s in self.fingerprint.case_stats)
        reason = f"the {len(self.fingerprint.case_stats)} cases wait on disk, ready to train on"
        reasons.record("cache", format_bytes(cache_bytes), reason)
