"""Each channel's modality, and how its intensities are normalised."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from segtrain.config import DataConfig, IntensityWindow
from segtrain.data.case_stats import Intensities
from segtrain.data.discovery.cases import Dataset
from segtrain.data.preprocessing import FP16_MAX, UNSCALED
from segtrain.errors import InputError
from segtrain.geometry import Array
from segtrain.plan import Channel, Modality, Scaling
from segtrain.planning.fingerprint import Fingerprint
from segtrain.planning.reasons import BY_HAND, Reasons

MOSTLY_ZERO_SHARE = 0.25
SOFT_TISSUE_HU = 100  # from water to fat
COMPRESSED_ABOVE_SPANS = 10
FIXED_SCALINGS = {"nonorm": UNSCALED, "rgb_to_0_1": Scaling(low=0, high=255, mean=0, deviation=255)}


def plan_channels(
    data: DataConfig, dataset: Dataset, fingerprint: Fingerprint, reasons: Reasons
) -> tuple[Channel, ...]:
    count = len(fingerprint.case_stats[0].channels)
    names = dataset.channels
    if len(names) != count:
        names = ("image",) if count == 1 else tuple(map(str, range(count)))
    for key, setting in (("modality", data.modality), ("window", data.window)):
        if isinstance(setting, dict) and (unknown := setting.keys() - set(names)):
            raise InputError(
                f"data.{key} names the channel {min(unknown)!r}. The channels are "
                f"{', '.join(names)}."
            )

    channels = []
    for number, name in enumerate(names):
        found = [stats.channels[number] for stats in fingerprint.usual]
        asked = (
            data.modality.get(name, "auto") if isinstance(data.modality, dict) else data.modality
        )
        declared = dataset.modalities[number] if number < len(dataset.modalities) else None
        modality = reasons.choose(f"data.modality ({name})", asked, *_modality(declared, found))
        window = data.window.get(name) if isinstance(data.window, dict) else data.window
        channel = Channel(name=name, modality=modality, scaling=None)
        named = dataset.normalisations[number] if number < len(dataset.normalisations) else None
        peak = max(stats.channels[number].peak for stats in fingerprint.usual)
        if window:
            channel, reason = channel.replace(scaling=_windowed(window)), BY_HAND
        elif named == "nonorm" and peak > FP16_MAX:
            scaling = Scaling(low=-FP16_MAX * peak, high=FP16_MAX * peak, mean=0, deviation=peak)
            channel = channel.replace(scaling=scaling)
            reason = "one scale for all scans, as its name asks; the values are too large for fp16"
        elif named in FIXED_SCALINGS:
            channel = channel.replace(scaling=FIXED_SCALINGS[named])
            reason = "the channel's name in dataset.json says so"
        elif modality == "ct" and not named:
            channel = channel.replace(scaling=_fitted(fingerprint.foreground_values(number), found))
            reason = "the window holds 99% of the CT values inside the classes, with a margin"
            assert channel.scaling is not None
            if compressed := _compressed(channel.scaling, fingerprint.class_values(number)):
                channel = channel.replace(scaling=compressed)
                reason += ", and its ends are compressed so that soft tissue keeps its contrast"
        elif np.median([own.zero_share for own in found]) > MOSTLY_ZERO_SHARE:
            channel = channel.replace(nonzero_only=True)
            share = np.median([own.zero_share for own in found])
            reason = f"each scan has a scale of its own, and {share:.0%} of the median scan is zero"
        else:
            reason = "each scan has a scale of its own"
        reasons.record(f"data.window ({name})", _describe(channel), reason)
        channels.append(channel)
    return tuple(channels)


def _modality(declared: Modality | None, found: Sequence[Intensities]) -> tuple[Modality, str]:
    if declared:
        return declared, "dataset.json says so"
    if in_files := Counter(own.modality for own in found if own.modality):
        modality, count = in_files.most_common(1)[0]
        return modality, f"the DICOM headers of {count} of {len(found)} scans say so"
    with_air = sum(own.has_air for own in found)
    reason = f"{with_air} of {len(found)} scans reach down to the value that air has in CT"
    return ("ct", reason) if with_air > len(found) / 2 else ("mr", f"no header says, and {reason}")


def _windowed(window: IntensityWindow) -> Scaling:
    low, high = window.center - window.width / 2, window.center + window.width / 2
    return Scaling(low=low, high=high, mean=window.center, deviation=window.width / math.sqrt(12))


def _fitted(foreground: np.typing.NDArray[np.float64], found: Sequence[Intensities]) -> Scaling:
    """A window on the classes. The margin keeps them apart from what is just darker or brighter."""
    low, high = np.percentile(foreground, [0.5, 99.5]).tolist()
    usual_range = float(np.median([own.high - own.low for own in found]))
    margin = max((high - low) / 4, usual_range / 100, 1e-3)
    return _windowed(
        IntensityWindow(center=round((low + high) / 2, 3), width=round(high - low + 2 * margin, 3))
    )


def _compressed(window: Scaling, classes: Sequence[Array]) -> Scaling | None:
    """Where air or bone in some classes widens the window far beyond what the others span."""
    quartiles = np.array([np.percentile(values, [25, 50, 75]) for values in classes])
    span = max(SOFT_TISSUE_HU, 2 * float(np.median(quartiles[:, 2] - quartiles[:, 0])))
    if window.high - window.low <= COMPRESSED_ABOVE_SPANS * span:
        return None
    mean = round(float(np.median(quartiles[:, 1])), 3)
    return window.replace(mean=mean, deviation=round(span, 3), asinh=True)


def _describe(channel: Channel) -> str:
    if channel.scaling == UNSCALED:
        return "the values as they are"
    if scaling := channel.scaling:
        ends = f"{scaling.low:.4g} to {scaling.high:.4g}"
        if scaling.asinh:
            low, high = scaling.mean - scaling.deviation, scaling.mean + scaling.deviation
            return f"{low:.0f} to {high:.0f}, and compressed beyond that from {ends}"
        return ends
    if channel.nonzero_only:
        return "z-score by scan, of the voxels that are not zero"
    return "z-score by scan"
