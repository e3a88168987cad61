"""Fine-tuning: what a source model fixes of a plan, and which of its weights are reused.

Fine-tuning an imported model: from then on it takes scans as a model of segtrain's does.
"""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from segtrain.config import Config
from segtrain.data.case_stats import AIR_BELOW_HU, Intensities
from segtrain.data.checks import misfits_ct_window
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
OTHER_UNITS_RATIO = 100  # SUV and Bq/ml lie thousands of times apart.


def read_source(config: Config, on_event: OnEvent) -> ModelFile | None:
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
    """The source with the new data's `channels`. Those that it has keep its normalisation."""
    spec, known = source.preprocessing, source.training_range
    places = shared_channels(channels, spec.channels)
    network = source.network.replace(in_channels=len(channels))
    is_same = places == list(range(len(spec.channels)))
    if not is_same and not all(map(_can_change_inputs, (source.network, network))):
        raise InputError(
            f"the network of train.init_from takes only its own channels, in the order "
            f"{', '.join(channel.name for channel in spec.channels)}. List them so in data.images."
        )

    def by_place(theirs: Sequence[T], ours: Sequence[T]) -> tuple[T, ...]:
        pairs = zip(places, ours, strict=True) if theirs else ()
        return tuple(own if place is None else theirs[place] for place, own in pairs)

    kept = by_place(spec.channels, channels)
    if are_named or not is_same:
        kept = tuple(k.replace(name=own.name) for k, own in zip(kept, channels, strict=True))
    has_air = spec.air_channel is not None and spec.air_channel in places
    spec = spec.replace(
        channels=kept,
        units=by_place(spec.units, [()] * len(places)),
        air_channel=places.index(spec.air_channel) if has_air else None,
    )
    known = known.replace(intensity=by_place(known.intensity, fingerprint.training_range.intensity))
    return source.replace(preprocessing=spec, training_range=known, network=network)


def _can_change_inputs(spec: Network) -> bool:
    """Whether inputs meet nothing but weights. Custom code and an identity shortcut may not."""
    is_added = spec.residual and spec.in_channels * (spec.slices or 1) == spec.width
    return spec.custom_factory is None and (spec.nnunet_blocks or not is_added)


def kept_preprocessing(
    config: Config, channels: Sequence[Channel], fingerprint: Fingerprint, source: Plan
) -> Preprocessing:
    """The source's, for data whose own `channels` were planned. What does not fit is refused."""
    kept = fingerprint.layout.channels
    differences = [*_other_channels(config, channels, fingerprint, source)]
    differences += _other_settings(config, source)
    if differences:
        raise InputError(
            f"{config.train.init_from} does not fit: {'; '.join(differences)}. Fine-tuning keeps "
            "the network and the preprocessing. Leave such settings out, or choose another model."
        )
    # If the modalities differ here, one side only calls the channel CT.
    pairs = zip(kept, channels, strict=True)
    kept = tuple(
        k if own.modality == "ct" else k.replace(modality=own.modality) for k, own in pairs
    )
    return fingerprint.layout.replace(channels=kept)


def _other_channels(
    config: Config, channels: Sequence[Channel], fingerprint: Fingerprint, source: Plan
) -> Iterator[str]:
    theirs = source.preprocessing.channels
    by_channel = list(zip(*(stats.channels for stats in fingerprint.usual), strict=True))

    def has_its_modality(number: int) -> bool:
        own, its = channels[number].modality, theirs[number].modality
        if own == "ct" and its != "ct" and config.data.modality == "auto":
            return all(c.low > UNSIGNED_ABOVE and c.modality != "ct" for c in by_channel[number])
        return own == its or _is_only_called_ct(source, number)

    def has_other_window(number: int) -> bool:
        own, window = channels[number], config.data.window
        is_given = own.name in window if isinstance(window, dict) else window is not None
        return is_given and own.scaling != theirs[number].scaling

    if not all(map(has_its_modality, range(len(theirs)))):
        ours, its = (", ".join(c.modality for c in own) for own in (channels, theirs))
        yield f"its channels are [{its}], and the data's are [{ours}]"
    elif any(map(has_other_window, range(len(theirs)))):
        yield "its data.window is another"
    else:
        for number, found in enumerate(by_channel):
            if 2 * sum(_misfits_window(own, source, number) for own in found) > len(found):
                values = f"{found[0].low:.4g} to {found[0].high:.4g}"
                yield f"its window for {theirs[number].name} is in other units than {values}"


def _is_only_called_ct(source: Plan, number: int) -> bool:
    """nnU-Net gives one window to any channel that is named CT, so its users name SUV so too."""
    channel, ranges = source.preprocessing.channels[number], source.training_range.intensity
    is_unsigned = ranges[number][0] > UNSIGNED_ABOVE if ranges else fits_suv(channel)
    return channel.modality == "ct" and is_unsigned


def _misfits_window(found: Intensities, source: Plan, number: int) -> bool:
    window = source.preprocessing.channels[number].scaling
    if window is None:
        return False
    if window == UNSCALED:
        return found.peak > window.high
    reach = max(abs(window.low), abs(window.high))
    if source.preprocessing.channels[number].modality == "ct":
        if not _is_only_called_ct(source, number):
            return misfits_ct_window(found, source, number)
        if found.has_air:
            return window.low > -AIR_BELOW_HU  # The source's scans lacked their intercept.
    return not reach / OTHER_UNITS_RATIO < found.peak < reach * OTHER_UNITS_RATIO


def _other_settings(config: Config, source: Plan) -> Iterator[str]:
    network = source.network
    own = {
        "type": "unet2.5d" if network.slices else "unet3d",
        "network": network.name,
        "slices": network.slices or config.model.slices,
        "features": tuple(stage.features for stage in network.stages),
        "norm": "instance" if network.external else network.norm,
        "residual": network.residual,
    }
    given = {key: getattr(config.model, key) for key in config.model.model_fields_set & own.keys()}
    if "network" in given:
        given["network"] = Factory(reference=given["network"]).name
    for key, asked in sorted(given.items()):
        if asked not in ("auto", own[key]):
            yield f"its model.{key} is {own[key]}, not {asked}"
    spacing_mm = [step for step in source.preprocessing.spacing_mm[::-1] if step]
    asked_mm = () if config.data.spacing == "native" else config.data.spacing
    if asked_mm != "auto" and (
        len(asked_mm) != len(spacing_mm) or not np.allclose(asked_mm, spacing_mm, rtol=1e-3)
    ):
        yield f"its data.spacing is {format_axes(source.preprocessing.spacing_mm)}"


def reuse_weights(
    network: SegmentationNetwork, plan: Plan, source: ModelFile, on_event: OnEvent
) -> None:
    """Copy all but the head, and of the head, the classes that have the same name."""
    weights, fresh = _with_data_inputs(source, plan, on_event), network.state_dict()
    axes = _output_axes(network, weights)
    head = {name: fresh[name].clone() for name in axes}
    ours, theirs = _outputs(plan), _outputs(source.plan)
    shared = [
        name
        for name in ours
        if name in theirs and plan.loss.activation == source.plan.loss.activation
    ]
    places, source_places = ([own.index(name) for name in shared] for own in (ours, theirs))
    for key, tensor in head.items():
        if axes[key] and shared:
            known = weights[key][_index(weights[key], axes[key], source_places)]
            tensor[_index(tensor, axes[key], places)] = known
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
    """The source's weights, for the plan's channels. Those of a new channel are zero."""
    spec, weights = source.plan.network, dict(source.weights)
    ours, theirs = plan.preprocessing.channels, source.plan.preprocessing.channels
    places = shared_channels(ours, theirs)
    if places == list(range(len(theirs))):
        return weights
    wider = seeded_network(spec.replace(in_channels=spec.width + len(theirs)), 0).state_dict()
    for name, weight in source.weights.items():
        if weight.shape != wider[name].shape:
            by_channel = weight.chunk(len(theirs), dim=1)
            new = torch.zeros_like(by_channel[0])
            weights[name] = torch.cat([new if n is None else by_channel[n] for n in places], dim=1)
    added = [own.name for own, place in zip(ours, places, strict=True) if place is None]
    dropped = [own.name for place, own in enumerate(theirs) if place not in places]
    if added:
        on_event(Note(f"New channels, which start with no effect: {', '.join(added)}."))
    if dropped:
        on_event(Note(f"The source's channels that the data lacks: {', '.join(dropped)}."))
    return weights


def _index(tensor: torch.Tensor, axes: Sequence[int], places: Sequence[int]) -> tuple[Any, ...]:
    """Those places along each of `axes`, and all of the others."""
    return np.ix_(*(places if axis in axes else range(n) for axis, n in enumerate(tensor.shape)))


def _output_axes(network: SegmentationNetwork, source: Weights) -> dict[str, list[int]]:
    """The weights that grow with the outputs, each with its axes that have an entry for each.

    One that grows in another way has none, and starts afresh, unless it fits as it is.
    """
    spec, ours = network.spec, network.state_dict()
    if not spec.external:
        return {name: [0] for name in ours if name.startswith("head.")}
    wider = seeded_network(spec.replace(out_channels=spec.out_channels + 1), 0).state_dict()
    axes = {}
    for name in ours.keys() | source.keys():
        if name not in ours.keys() & source.keys() & wider.keys():
            raise _misfit(spec.name, name)
        shapes = np.array([own[name].shape for own in (ours, wider, source)], int)
        grown = np.flatnonzero(shapes[1] != shapes[0])
        if np.delete(shapes[0] - shapes[2], grown).any():
            raise _misfit(spec.name, name)
        if len(grown) and (shapes[0, grown] == spec.out_channels).all():
            axes[name] = grown.tolist()
        elif (shapes[0] != shapes[2]).any():
            axes[name] = []
    return axes


def _misfit(network: str, weight: str) -> InputError:
    return InputError(
        f"{network} now builds another network than train.init_from holds: they differ in "
        f"{weight}. Give it the source's code and model.options."
    )


def _outputs(plan: Plan) -> list[str | None]:
    background = [None] if plan.loss.activation == "softmax" else []
    return [*background, *plan.labelling.names]


def as_trainable(source: Plan, dataset_stats: DatasetStats, on_event: OnEvent) -> Plan:
    """The source with one orientation, true spacings, and values that the cache can hold.

    The orientation is that of its own training scans, or else of the new data's first.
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
        on_event(Note(f"The new model turns every scan to {orientation}, as {whose} stored."))
    nnunet = spec.nnunet.replace(orientation=orientation, reader=None)
    slice_axis = axes_of(orientation)[nnunet.file_axes[0]]
    channels = (c.replace(scaling=UNSCALED) if c.scaling == UNCLIPPED else c for c in spec.channels)
    spec = spec.replace(channels=tuple(channels), nnunet=nnunet, slice_axis=slice_axis)
    return source.replace(preprocessing=spec)
