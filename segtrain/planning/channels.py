"""Chooses each channel's modality and intensity normalisation."""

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
from segtrain.planning.reasons import SET_IN_CONFIG, Reasons

MOSTLY_ZERO_SHARE = 0.25
SOFT_TISSUE_HU = 100  # from water to fat
# A CT window's tails are compressed if it is this many times wider than a typical class's values.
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
        unknown = setting.keys() - set(names) if isinstance(setting, dict) else None
        if unknown:
            raise InputError(
                f"data.{key} names the channel {min(unknown)!r}. The channels are "
                f"{', '.join(names)}."
            )

    channels = []
    for number, name in enumerate(names):
        scans = [stats.channels[number] for stats in fingerprint.usual]
        asked = data.modality_of(name)
        declared = dataset.modalities[number] if number < len(dataset.modalities) else None
        modality = reasons.choose(f"data.modality ({name})", asked, *_modality(declared, scans))
        window = data.window_of(name)
        scheme = dataset.normalisations[number] if number < len(dataset.normalisations) else None
        peak = max(scan.peak for scan in scans)
        zero_share = np.median([scan.zero_share for scan in scans])
        scaling = None
        reason = "intensities are not comparable between scans"
        if window:
            scaling, reason = _from_window(window), SET_IN_CONFIG
        elif scheme == "nonorm" and peak > FP16_MAX:
            scaling = Scaling(low=-FP16_MAX * peak, high=FP16_MAX * peak, mean=0, deviation=peak)
            reason = (
                "the channel's name asks for no normalisation, but its values overflow fp16, so "
                "all scans are divided by one constant"
            )
        elif scheme in FIXED_SCALINGS:
            scaling = FIXED_SCALINGS[scheme]
            reason = "the channel's name in dataset.json asks for it"
        elif modality == "ct" and not scheme:
            scaling = _foreground_window(fingerprint.foreground_values(number), scans)
            reason = "the window holds 99% of the foreground's CT values, with a margin"
            compressed = _compressed(scaling, fingerprint.class_values(number))
            if compressed:
                scaling = compressed
                reason += ", and its tails are compressed so that soft tissue keeps its contrast"
        nonzero_only = scaling is None and bool(zero_share > MOSTLY_ZERO_SHARE)
        if nonzero_only:
            reason += f", and {zero_share:.0%} of the median scan is zero"
        channel = Channel(name=name, modality=modality, scaling=scaling, nonzero_only=nonzero_only)
        reasons.record(f"data.window ({name})", _describe(channel), reason)
        channels.append(channel)
    return tuple(channels)


def _modality(declared: Modality | None, scans: Sequence[Intensities]) -> tuple[Modality, str]:
    """Return a channel's modality and the reason for it."""
    if declared:
        return declared, "stated in dataset.json"
    in_headers = Counter(scan.modality for scan in scans if scan.modality)
    if in_headers:
        modality, count = in_headers.most_common(1)[0]
        return modality, f"stated in the DICOM headers of {count} of {len(scans)} scans"
    with_air = sum(scan.has_air for scan in scans)
    reason = f"{with_air} of {len(scans)} scans have values as low as air in CT"
    if with_air > len(scans) / 2:
        return "ct", reason
    return "mr", f"no header states the modality, and {reason}"


def _from_window(window: IntensityWindow) -> Scaling:
    low, high = window.center - window.width / 2, window.center + window.width / 2
    return Scaling(low=low, high=high, mean=window.center, deviation=window.width / math.sqrt(12))


def _foreground_window(foreground: Array, scans: Sequence[Intensities]) -> Scaling:
    """Fit a window to the foreground, with a margin so that similar tissue is not clipped too."""
    low, high = np.percentile(foreground, [0.5, 99.5]).tolist()
    median_range = float(np.median([scan.high - scan.low for scan in scans]))
    margin = max((high - low) / 4, median_range / 100, 1e-3)
    return _from_window(
        IntensityWindow(center=round((low + high) / 2, 3), width=round(high - low + 2 * margin, 3))
    )


def _compressed(window: Scaling, classes: Sequence[Array]) -> Scaling | None:
    """Return an asinh scaling if air or bone makes the window far wider than a typical class."""
    quartiles = np.array([np.percentile(values, [25, 50, 75]) for values in classes])
    span = max(SOFT_TISSUE_HU, 2 * float(np.median(quartiles[:, 2] - quartiles[:, 0])))
    if window.high - window.low <= COMPRESSED_ABOVE_SPANS * span:
        return None
    mean = round(float(np.median(quartiles[:, 1])), 3)
    return window.replace(mean=mean, deviation=round(span, 3), asinh=True)


def _describe(channel: Channel) -> str:
    if channel.scaling == UNSCALED:
        return "the values as they are"
    scaling = channel.scaling
    if scaling:
        ends = f"{scaling.low:.4g} to {scaling.high:.4g}"
        if scaling.asinh:
            low, high = scaling.mean - scaling.deviation, scaling.mean + scaling.deviation
            return f"{low:.0f} to {high:.0f}, and compressed beyond that from {ends}"
        return ends
    if channel.nonzero_only:
        return "z-score by scan, of the voxels that are not zero"
    return "z-score by scan"
