"""Per-case statistics: each case is read once, and summarised for the checks and the planner."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from itertools import chain
from pathlib import Path

import numpy as np

from segtrain.data.discovery.cases import Case
from segtrain.data.images import read_image
from segtrain.data.masks import MaskReading, Regions, read_regions
from segtrain.data.preprocessing import BODY_ABOVE_HU, body_box, occupied_box
from segtrain.errors import SegtrainError
from segtrain.geometry import AXES, Array, Grid, Volume, rounded_mm
from segtrain.hashing import json_digest, sha256
from segtrain.io import Scan, scan_files
from segtrain.labels import Box, enclosing, shape_of
from segtrain.outputs import write_text
from segtrain.plan import TRUE_READING, FileReading, Frozen, LabelSource, Modality

Triple = tuple[float, ...]  # along LR, AP and SI

STATS_VERSION = 7  # Raise it when reading changes, to invalidate cached statistics.
INTENSITY_SAMPLES = 512  # foreground voxels kept from each case
SAMPLED_VOXELS = 200_000  # voxels that a channel's percentiles are estimated from
CONSTANT_IMAGE = "The image has the same value in every voxel."

# The thresholds below decide whether a channel is a CT in Hounsfield units.
LOWEST_HU = -4000  # Scanners pad with values above this. Other tools may pad with any value.
AIR_BAND_HU = (-1100, -800)
AIR_BELOW_HU = -500
AIR_TO_FAT_HU = (-1100, -50)  # Every CT has at least `MIN_FAT_SHARE` of its voxels in this range.
MIN_FAT_SHARE = 0.001
INTERCEPT_HU = 1024  # Water has this value if the rescale intercept was not applied.
SOFT_TISSUE_HU = 200  # Soft tissue differs from water by less than this.
SOFT_TISSUE_SHARE = 0.05  # At least this fraction of a CT is soft tissue.
FAT_TO_MUSCLE_HU = (-150, 100)
BODY_SHARE = 0.3  # At least this fraction of any body part is within `FAT_TO_MUSCLE_HU`.
TAIL_SHARE = 0.005  # the share of the voxels below `Intensities.low`, or above `high`


class Intensities(Frozen):
    """A summary of one channel's values."""

    modality: Modality | None
    low: float  # the 0.5th percentile
    high: float  # the 99.5th percentile
    peak: float  # the largest magnitude
    zero_share: float
    is_signed: bool  # its negative values are signal, as in phase-sensitive MR
    lacks_fat: bool  # almost no voxel has the Hounsfield value of fat or air
    has_raised_water: bool  # many voxels are near 1024, as if the intercept was not applied
    has_intercept_twice: bool  # the intercept seems to have been applied twice

    @property
    def has_air(self) -> bool:
        """Whether the values reach down towards air's -1000 HU, as only a CT's do."""
        return LOWEST_HU < self.low < AIR_BELOW_HU and not self.is_signed

    def lacks_hounsfield(self, reference_low: float, needs_air: bool) -> bool:
        """Whether this channel is not in Hounsfield units, although the reference scans are.

        `reference_low` is the `low` of those scans. If they contain neither air nor fat, the result
        is False. With `needs_air`, a channel is rejected merely for lacking both.
        """
        if reference_low >= AIR_TO_FAT_HU[1]:
            return False
        return self.has_intercept_twice or (self.lacks_fat and (needs_air or self.has_raised_water))


class RegionStats(Frozen):
    """Statistics of the voxels that share one combination of mask values or ROIs."""

    sources: tuple[LabelSource, ...]
    voxels: int
    centre_mm: Triple
    skewness: float  # of its voxels' positions along LR
    runs: tuple[int, ...]  # the number of runs of consecutive voxels along each axis
    samples: tuple[tuple[float, ...], ...]  # intensities by channel; larger regions have more


class Body(Frozen):
    """The shape of a CT once the air around the body has been cropped."""

    channel: int
    shape: tuple[int, ...]


class CaseStats(Frozen):
    """Everything that the checks, the splits and the planner need to know about a case."""

    image_digest: str  # a hash of the voxels, independent of file format and axis order
    digest: str  # a hash of the image, its position and its mask
    shape: tuple[int, ...]  # along LR, AP and SI, without the empty borders
    whole_shape: tuple[int, ...]
    spacing_mm: Triple
    centre_mm: Triple
    channels: tuple[Intensities, ...]
    regions: tuple[RegionStats, ...]
    unwanted: tuple[tuple[LabelSource, int], ...]  # values and ROIs in no class, with their voxels
    names: tuple[tuple[int, str], ...]  # the names that an NRRD mask gives its values
    patient: str | None  # a digest of the patient's id, where the file has one
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    units: tuple[str, ...] = ()  # by channel; empty where the header does not say
    body: Body | None = None  # found in the first channel that has air
    has_labels_in_border: bool = False  # cropping the all-zero border would remove labels
    labels_in_air: tuple[int, ...] = ()  # channels in which cropping the air would remove labels
    drawn: tuple[LabelSource, ...] | None = None  # see `Regions.drawn`

    @property
    def grid(self) -> Grid:
        i, j, k = self.shape
        return Grid((i, j, k), np.diag([*self.spacing_mm, 1]))


def cached_stats(
    case: Case, reading: MaskReading, cache: Path, file_reading: FileReading = TRUE_READING
) -> CaseStats:
    """Return a case's statistics, reading the case only if one of its files has changed."""
    stats = CaseStats.read_if_valid(_stats_path(case, reading, cache, file_reading))
    return stats or measure_case(case, reading, cache, file_reading)[0]


def measure_case(
    case: Case,
    reading: MaskReading,
    cache: Path | None = None,
    file_reading: FileReading = TRUE_READING,
) -> tuple[CaseStats, Scan, Regions]:
    """Read and measure a case. Given a `cache`, store the statistics there for `cached_stats`."""
    # The key is taken before reading, so that a file edited meanwhile is measured again next time.
    path = cache and _stats_path(case, reading, cache, file_reading)
    scan, modalities = read_image(case.images, file_reading)
    regions = read_regions(case.labels, scan, reading)
    stats = measure_scan(scan, modalities, regions)
    if path:
        with suppress(SegtrainError):  # A cache that cannot be written costs only time.
            write_text(path, stats.model_dump_json())
    return stats, scan, regions


def measure_scan(scan: Scan, modalities: Sequence[Modality | None], regions: Regions) -> CaseStats:
    """Measure a scan and its mask that have already been read."""
    image = scan.volume.oriented(AXES)
    codes = Volume(regions.codes, regions.grid).oriented(AXES).array
    box = occupied_box(image.array)
    warnings = [*scan.warnings, *regions.warnings]
    lowest = [channel.min() for channel in image.array]
    if any(low == channel.max() for low, channel in zip(lowest, image.array, strict=True)):
        warnings.append(CONSTANT_IMAGE)
    bodies = {
        number: body_box(image.array[number], box)
        for number, low in enumerate(lowest)
        if low <= BODY_ABOVE_HU
    }
    labelled = labelled_boxes(codes, regions)

    def removes_labels(crop: Box) -> bool:
        return enclosing([crop, *labelled.values()]) != crop

    channels = tuple(map(intensities, image.array, modalities))
    voxels_digest = image_digest(image)
    position = (np.round(image.grid.affine, 2) + 0.0).tolist()
    legend = [sorted(map(str, sources)) for sources in regions.sources]
    return CaseStats(
        image_digest=voxels_digest,
        digest=json_digest([voxels_digest, position, _digest(codes[None], codes.dtype), legend]),
        shape=shape_of(box),
        spacing_mm=tuple(rounded_mm(image.grid.spacing_mm, 5).tolist()),
        centre_mm=tuple(image.grid.to_world([(s.start + s.stop - 1) / 2 for s in box]).tolist()),
        channels=channels,
        whole_shape=image.grid.shape,
        body=_first_ct_body(bodies, channels),
        has_labels_in_border=removes_labels(box),
        labels_in_air=tuple(number for number, body in bodies.items() if removes_labels(body)),
        regions=tuple(measure_regions(image, codes, regions, labelled)),
        unwanted=tuple(regions.unwanted.items()),
        names=regions.names,
        patient=scan.source.patient_digest,
        warnings=tuple(dict.fromkeys(warnings)),
        notes=regions.notes,
        units=scan.units,
        drawn=regions.drawn,
    )


def labelled_boxes(codes: Array, regions: Regions) -> dict[int, Box]:
    """Return the bounding box of each region that belongs to a class, keyed by its code."""
    from scipy import ndimage  # slow to import, and `predict` does not need it

    boxes = enumerate(ndimage.find_objects(codes.T), start=1)
    return {code: box[::-1] for code, box in boxes if box and regions.sources[code]}


def measure_regions(
    image: Volume, codes: Array, regions: Regions, boxes: Mapping[int, Box]
) -> Iterator[RegionStats]:
    """Measure each region in `boxes`. All of them share about `INTENSITY_SAMPLES` samples."""
    step = math.ceil(max(1, int(np.count_nonzero(codes))) / INTENSITY_SAMPLES)
    for code, box in boxes.items():
        mask = codes[box] == code
        profiles = [mask.sum(axis=others) for others in ((1, 2), (0, 2), (0, 1))]
        centre = [
            span.start + np.average(np.arange(len(profile)), weights=profile)
            for span, profile in zip(box, profiles, strict=True)
        ]
        lines = (np.moveaxis(mask, axis, 0) for axis in range(3))
        yield RegionStats(
            sources=tuple(sorted(regions.sources[code], key=str)),
            voxels=int(profiles[0].sum()),
            centre_mm=tuple(image.grid.to_world(centre).tolist()),
            skewness=_skewness(profiles[0]),
            runs=tuple(int(m[0].sum() + np.count_nonzero(m[1:] > m[:-1])) for m in lines),
            samples=tuple(tuple(c[box].T[mask.T][::step].tolist()) for c in image.array),
        )


def _skewness(profile: Array) -> float:
    """Return the skewness of voxels' positions, given how many there are at each position."""
    positions = np.arange(len(profile))
    offsets = positions - np.average(positions, weights=profile)
    variance, third_moment = (np.average(offsets**n, weights=profile) for n in (2, 3))
    return float(third_moment / variance**1.5) if variance else 0.0


def image_digest(image: Volume) -> str:
    return _digest(image.oriented(AXES).array, np.float32)


def _digest(array: Array, dtype: np.typing.DTypeLike) -> str:
    planes = (np.ascontiguousarray(plane, dtype).data for channel in array for plane in channel.T)
    return sha256(chain([repr(array.shape).encode()], planes))[:24]


def _stats_path(case: Case, reading: MaskReading, cache: Path, file_reading: FileReading) -> Path:
    """Return the cache path of a case's statistics, keyed by file metadata and read settings."""
    stamps: list[object] = []
    with suppress(OSError):  # The error is reported when the case is read.
        for path in case.paths:
            for stat in map(Path.stat, scan_files(path)):
                stamps.append((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino))
    wanted = reading.wanted and sorted(map(repr, reading.wanted))
    mask_reading = asdict(reading) | {"wanted": wanted}
    key = [STATS_VERSION, [case.images, case.labels], stamps, file_reading, mask_reading]
    return cache / "statistics" / f"{json_digest(key)}.json"


def _first_ct_body(bodies: Mapping[int, Box], channels: Sequence[Intensities]) -> Body | None:
    for number, box in bodies.items():
        if channels[number].has_air:
            return Body(channel=number, shape=shape_of(box))
    return None


def intensities(
    channel: Array, modality: Modality | None = None, with_padding: bool = False
) -> Intensities:
    """Summarise a channel. Unless `with_padding` is set, the percentiles ignore a CT's padding."""
    values = _subsampled(channel)
    low, high = np.percentile(values if with_padding else _unpadded(values), [0.5, 99.5]).tolist()
    raised_share = _tissue_share(values, INTERCEPT_HU)
    # Without the intercept, air is near 0, and noise takes some of it into the range of fat.
    min_fat_share = max(MIN_FAT_SHARE, raised_share / 10)
    return Intensities(
        modality=modality,
        low=low,
        high=high,
        peak=float(np.abs(values).max()),
        zero_share=float((values == 0).mean()),
        is_signed=modality != "ct" and _is_signed(values),
        lacks_fat=low < high and _share(values, *AIR_TO_FAT_HU) < min_fat_share,
        has_raised_water=raised_share > SOFT_TISSUE_SHARE,
        has_intercept_twice=_has_intercept_twice(values),
    )


def _subsampled(channel: Array) -> Array:
    step = max(1, round((channel.size / SAMPLED_VOXELS) ** (1 / 3)))
    return channel[::step, ::step, ::step].astype(np.float32)


def _has_intercept_twice(values: Array) -> bool:
    """Whether air lies at -2024 and water at -1024.

    A correct CT with padding has the same two peaks, but it also has tissue around 0 HU.
    """
    if any(_tissue_share(values, -n * INTERCEPT_HU) <= SOFT_TISSUE_SHARE for n in (2, 1)):
        return False
    denser = values[values > AIR_BELOW_HU]
    return len(denser) > 0 and _share(denser, *FAT_TO_MUSCLE_HU) < BODY_SHARE


def _tissue_share(values: Array, water: float) -> float:
    return _share(values, water - SOFT_TISSUE_HU, water + SOFT_TISSUE_HU)


def _share(values: Array, low: float, high: float) -> float:
    return float(np.mean((low < values) & (values < high)))


def _is_signed(values: Array) -> bool:
    """Whether negative values are signal, as in phase-sensitive MR, rather than a CT's air.

    This is so if many different values lie below air, where a CT has only constant padding, or if
    the border of the scan is noise around zero, where a CT has air.
    """
    below = values[(values > LOWEST_HU) & (values < AIR_BAND_HU[0])]
    air = np.histogram(values, AIR_BAND_HU)[0].sum()
    padding = np.unique(below.round(), return_counts=True)[1].max(initial=0)
    if len(below) > max(air, 2 * padding, TAIL_SHARE * values.size):
        return True
    faces = (values.take([0, -1], axis) for axis in range(3) if values.shape[axis] > 2)
    border = np.concatenate([np.zeros(1), *map(np.ravel, faces)])
    first, median, third = np.percentile(border, [25, 50, 75])
    is_noise_around_zero = abs(median) < (third - first) / 8
    return bool(is_noise_around_zero and np.mean(border < AIR_BELOW_HU) < TAIL_SHARE)


def _unpadded(values: Array) -> Array:
    """Drop padding below `LOWEST_HU`, if there is a peak of air with a gap below it, as in a CT."""
    rest = values[values > LOWEST_HU]
    between, air = np.histogram(rest, [LOWEST_HU, *AIR_BAND_HU])[0]
    return rest if air - between > TAIL_SHARE * values.size else values
