"""Fine-tuning: adapts a source model's plan to new data, and reuses the source's weights.

The source fixes the network and the preprocessing. Channels and classes are matched by name.
"""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from segtrain.config import Config
from segtrain.data.case_stats import AIR_BELOW_HU, Intensities
from segtrain.data.checks import mismatches_ct_window
from segtrain.data.dataset_stats import DatasetStats
from segtrain.data.discovery.channel_names import shared_channels
from segtrain.data.images import fits_suv, read_image
from segtrain.data.outliers import UNSIGNED_ABOVE
from segtrain.data.preprocessing import UNCLIPPED, UNSCALED
from segtrain.errors import InputError
from segtrain.events import Note, OnEvent
from segtrain.geometry import axes_of
from segtrain.inference.predictor import read_model_files
from segtrain.model.building import seeded_network
from segtrain.model.model_file import ModelFile, Weights
from segtrain.model.network import SegmentationNetwork
from segtrain.plan import Channel, Factory, Network, Plan, Preprocessing, format_axes
from segtrain.planning.fingerprint import Fingerprint

T = TypeVar("T")
OTHER_UNITS_RATIO = 100  # Values this far apart are in different units, such as SUV and Bq/ml.


def read_source(config: Config, on_event: OnEvent) -> ModelFile | None:
    """Read the model file that `train.init_from` names, if it is set."""
    if config.train.init_from is None:
        return None
    first, *others = read_model_files(config.train.init_from, on_event)
    if others:
        raise InputError(
            f"train.init_from has several folds. Name one, such as {first.path.parent}."
        )
    return first


def with_data_channels(
    source: Plan, channels: Sequence[Channel], are_named: bool, fingerprint: Fingerprint
) -> Plan:
    """Return the source's plan with the new data's channels. Shared ones keep its normalisation."""
    spec = source.preprocessing
    places = shared_channels(channels, spec.channels)
    network = source.network.replace(in_channels=len(channels))
    is_same = places == list(range(len(spec.channels)))
    if not is_same and not all(map(_can_change_inputs, (source.network, network))):
        raise InputError(
            f"the network of train.init_from takes only its own channels, in the order "
            f"{', '.join(channel.name for channel in spec.channels)}. List them so in data.images."
        )

    def merged(from_source: Sequence[T], from_data: Sequence[T]) -> tuple[T, ...]:
        """Take the source's entry for each shared channel, and the data's for each new one."""
        pairs = zip(places, from_data, strict=True) if from_source else ()
        return tuple(new if place is None else from_source[place] for place, new in pairs)

    kept = merged(spec.channels, channels)
    if are_named or not is_same:
        kept = tuple(old.replace(name=new.name) for old, new in zip(kept, channels, strict=True))
    has_air = spec.air_channel is not None and spec.air_channel in places
    spec = spec.replace(
        channels=kept,
        units=merged(spec.units, [()] * len(places)),
        air_channel=places.index(spec.air_channel) if has_air else None,
    )
    intensity = merged(source.training_range.intensity, fingerprint.training_range.intensity)
    training_range = source.training_range.replace(intensity=intensity)
    return source.replace(preprocessing=spec, training_range=training_range, network=network)


def _can_change_inputs(spec: Network) -> bool:
    """Whether input channels can be added, dropped or reordered by editing weights alone.

    That may not hold for custom code, or if the first block has an identity shortcut.
    """
    has_identity = spec.residual and spec.in_channels * (spec.slices or 1) == spec.width
    return spec.custom_factory is None and (spec.nnunet_blocks or not has_identity)


def as_trainable(source: Plan, dataset_stats: DatasetStats, on_event: OnEvent) -> Plan:
    """Convert an imported nnU-Net model's preprocessing to one that segtrain can train with.

    It gets a fixed orientation, spacings from the affine, and values that the cache can hold. The
    orientation is that of the source's training scans if they share one, or else that of the first
    new case.
    """
    spec = source.preprocessing
    if spec.nnunet is None:
        return source
    orientation = spec.nnunet.orientation
    if orientation is None:
        if len(source.training_range.orientations) == 1:
            orientation, whose = source.training_range.orientations[0], "the source's scans were"
        else:
            first = min((*dataset_stats.split.train, *dataset_stats.split.val))
            (case,) = dataset_stats.cases([first])
            orientation = read_image(case.images[:1], spec.reading)[0].volume.grid.axis_codes
            whose = f"{first} is"
        on_event(Note(f"The new model reorients every scan to {orientation}, as {whose} stored."))
    nnunet = spec.nnunet.replace(orientation=orientation, reader=None)
    slice_axis = axes_of(orientation)[nnunet.file_axes[0]]
    channels = (c.replace(scaling=UNSCALED) if c.scaling == UNCLIPPED else c for c in spec.channels)
    spec = spec.replace(channels=tuple(channels), nnunet=nnunet, slice_axis=slice_axis)
    return source.replace(preprocessing=spec)


def kept_preprocessing(
    config: Config, channels: Sequence[Channel], fingerprint: Fingerprint, source: Plan
) -> Preprocessing:
    """Return the source's preprocessing for the new data, or refuse data or settings that clash."""
    kept = fingerprint.layout.channels
    conflicts = [*_channel_conflicts(config, channels, fingerprint, source)]
    conflicts += _setting_conflicts(config, source)
    if conflicts:
        raise InputError(
            f"{config.train.init_from} does not fit: {'; '.join(conflicts)}. Fine-tuning keeps "
            "the network and the preprocessing. Leave such settings out, or choose another model."
        )
    # The modalities can differ here only if one side calls a channel CT that is not.
    kept = tuple(
        old if new.modality == "ct" else old.replace(modality=new.modality)
        for old, new in zip(kept, channels, strict=True)
    )
    return fingerprint.layout.replace(channels=kept)


def _channel_conflicts(
    config: Config, channels: Sequence[Channel], fingerprint: Fingerprint, source: Plan
) -> Iterator[str]:
    old = source.preprocessing.channels
    by_channel = list(zip(*(stats.channels for stats in fingerprint.usual), strict=True))

    def modality_matches(number: int) -> bool:
        in_data, in_source = channels[number].modality, old[number].modality
        if in_data == "ct" and in_source != "ct" and config.data.modality == "auto":
            return all(c.low > UNSIGNED_ABOVE and c.modality != "ct" for c in by_channel[number])
        return in_data == in_source or _is_non_ct_named_ct(source, number)

    def window_differs(number: int) -> bool:
        channel = channels[number]
        is_set = config.data.window_of(channel.name) is not None
        return is_set and channel.scaling != old[number].scaling

    if not all(map(modality_matches, range(len(old)))):
        in_source = ", ".join(channel.modality for channel in old)
        in_data = ", ".join(channel.modality for channel in channels)
        yield f"its channels are [{in_source}], and the data's are [{in_data}]"
    elif any(map(window_differs, range(len(old)))):
        yield "its data.window is different"
    else:
        for number, scans in enumerate(by_channel):
            if 2 * sum(_misfits_window(scan, source, number) for scan in scans) > len(scans):
                values = f"the data's values of {scans[0].low:.4g} to {scans[0].high:.4g}"
                yield f"its window for {old[number].name} is in other units than {values}"


def _is_non_ct_named_ct(source: Plan, number: int) -> bool:
    """Whether a channel is CT in name only. nnU-Net's users name SUV so, to get a fixed window."""
    channel, ranges = source.preprocessing.channels[number], source.training_range.intensity
    is_unsigned = ranges[number][0] > UNSIGNED_ABOVE if ranges else fits_suv(channel)
    return channel.modality == "ct" and is_unsigned


def _misfits_window(scan: Intensities, source: Plan, number: int) -> bool:
    """Whether a scan's values seem to be in different units from the source's window."""
    window = source.preprocessing.channels[number].scaling
    if window is None:
        return False
    if window == UNSCALED:
        return scan.peak > window.high
    reach = max(abs(window.low), abs(window.high))
    if source.preprocessing.channels[number].modality == "ct":
        if not _is_non_ct_named_ct(source, number):
            return mismatches_ct_window(scan, source, number)
        if scan.has_air:
            return window.low > -AIR_BELOW_HU  # The source's CTs lacked the rescale intercept.
    return not reach / OTHER_UNITS_RATIO < scan.peak < reach * OTHER_UNITS_RATIO


def _setting_conflicts(config: Config, source: Plan) -> Iterator[str]:
    network = source.network
    stored = {
        "type": "unet2.5d" if network.slices else "unet3d",
        "network": network.name,
        "slices": network.slices or config.model.slices,
        "features": tuple(stage.features for stage in network.stages),
        "norm": "instance" if network.external else network.norm,
        "residual": network.residual,
    }
    configured = {
        key: getattr(config.model, key) for key in config.model.model_fields_set & stored.keys()
    }
    if "network" in configured:
        configured["network"] = Factory(reference=configured["network"]).name
    for key, asked in sorted(configured.items()):
        if asked not in ("auto", stored[key]):
            yield f"its model.{key} is {stored[key]}, not {asked}"
    spacing_mm = [step for step in source.preprocessing.spacing_mm[::-1] if step]
    asked_mm = () if config.data.spacing == "native" else config.data.spacing
    if asked_mm != "auto" and (
        len(asked_mm) != len(spacing_mm) or not np.allclose(asked_mm, spacing_mm, rtol=1e-3)
    ):
        yield f"its data.spacing is {format_axes(source.preprocessing.spacing_mm)}"


def reuse_weights(
    network: SegmentationNetwork, plan: Plan, source: ModelFile, on_event: OnEvent
) -> None:
    """Load the source's weights. In the head, load only the outputs of classes of the same name."""
    weights = _with_data_inputs(source, plan, on_event)
    initial = network.state_dict()
    axes = _output_axes(network, weights)
    head = {name: initial[name].clone() for name in axes}
    outputs, source_outputs = _output_names(plan), _output_names(source.plan)
    shared = []
    if plan.loss.activation == source.plan.loss.activation:
        shared = [name for name in outputs if name in source_outputs]
    places = [outputs.index(name) for name in shared]
    source_places = [source_outputs.index(name) for name in shared]
    for key, tensor in head.items():
        if axes[key] and shared:
            trained = weights[key][_index(weights[key], axes[key], source_places)]
            tensor[_index(tensor, axes[key], places)] = trained
    network.load_state_dict(weights | head)
    reused = [name for name in plan.labelling.names if name in shared]
    new = [name for name in plan.labelling.names if name not in shared]
    on_event(
        Note(
            "Reused the source model's preprocessing, encoder and decoder. Outputs reused: "
            f"{', '.join(reused) or 'none'}. Outputs that start afresh: {', '.join(new) or 'none'}."
        )
    )


def _with_data_inputs(source: ModelFile, plan: Plan, on_event: OnEvent) -> Weights:
    """Return the source's weights, rearranged for the plan's channels. New channels get zeros."""
    spec, weights = source.plan.network, dict(source.weights)
    channels, old = plan.preprocessing.channels, source.plan.preprocessing.channels
    places = shared_channels(channels, old)
    if places == list(range(len(old))):
        return weights
    wider = seeded_network(spec.replace(in_channels=spec.width + len(old)), 0).state_dict()
    for name, weight in source.weights.items():
        if weight.shape != wider[name].shape:
            by_channel = weight.chunk(len(old), dim=1)
            new = torch.zeros_like(by_channel[0])
            weights[name] = torch.cat([new if n is None else by_channel[n] for n in places], dim=1)
    added = [channel.name for channel, place in zip(channels, places, strict=True) if place is None]
    dropped = [channel.name for place, channel in enumerate(old) if place not in places]
    if added:
        on_event(Note(f"New channels, which start with no effect: {', '.join(added)}."))
    if dropped:
        on_event(Note(f"The source's channels that the data lacks: {', '.join(dropped)}."))
    return weights


def _index(tensor: torch.Tensor, axes: Sequence[int], places: Sequence[int]) -> tuple[Any, ...]:
    """Return an index that selects `places` along each of `axes`, and all of every other axis."""
    return np.ix_(*(places if axis in axes else range(n) for axis, n in enumerate(tensor.shape)))


def _output_axes(network: SegmentationNetwork, source: Weights) -> dict[str, list[int]]:
    """Map each weight whose shape depends on the output count to its axes of one entry per output.

    A weight that depends on the count in another way is reused whole if its shape is unchanged.
    Otherwise it maps to no axes, and keeps its initial values.
    """
    spec, current = network.spec, network.state_dict()
    if not spec.external:
        return {name: [0] for name in current if name.startswith("head.")}
    wider = seeded_network(spec.replace(out_channels=spec.out_channels + 1), 0).state_dict()
    axes = {}
    for name in current.keys() | source.keys():
        if name not in current.keys() & source.keys() & wider.keys():
            raise _mismatch_error(spec.name, name)
        shapes = np.array([weights[name].shape for weights in (current, wider, source)], int)
        grown = np.flatnonzero(shapes[1] != shapes[0])
        if np.delete(shapes[0] - shapes[2], grown).any():
            raise _mismatch_error(spec.name, name)
        if len(grown) and (shapes[0, grown] == spec.out_channels).all():
            axes[name] = grown.tolist()
        elif (shapes[0] != shapes[2]).any():
            axes[name] = []
    return axes


def _mismatch_error(network: str, weight: str) -> InputError:
    return InputError(
        f"{network} now builds a different network from the one in train.init_from: they differ in "
        f"{weight}. Give it the source's code and model.options."
    )


def _output_names(plan: Plan) -> list[str | None]:
    background = [None] if plan.loss.activation == "softmax" else []
    return [*background, *plan.labelling.names]
