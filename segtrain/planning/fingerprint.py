"""The data set's properties that planning needs. Axes are in the order (slice, row, column)."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from segtrain.data.cache import working_geometry
from segtrain.data.case_stats import CaseStats, RegionStats
from segtrain.data.classes import regions_of
from segtrain.data.outliers import Stated, without_outliers
from segtrain.geometry import AXES, Array, Axis, rounded_mm, working_axes
from segtrain.plan import LabelSchema, Preprocessing, TrainingRange

# Two classes are a mirror pair, such as the two kidneys, if their volumes are within this ratio,
# and one lies on the same side of the other in this share of the scans.
SIDED_VOLUME_RATIO = 3.0
SIDED_AGREEMENT = 0.8
# A class is asymmetric if, in that share of the scans, it is skewed this far towards the same side.
ASYMMETRIC_SKEWNESS = 0.25
# A class is like a lesion if the upper quartile of its volumes is this many times the lower one.
LESION_VOLUME_RATIO = 3.0
# Air is cropped if that removes at least this share of the median scan.
AIR_SHARE = 0.2


@dataclass(frozen=True)
class Fingerprint:
    case_stats: Sequence[CaseStats]
    labelling: LabelSchema
    stated: Stated = ()
    kept: Preprocessing | None = None  # the source model's preprocessing, when fine-tuning
    normalisations: Sequence[str | None] = ()  # by channel: the scheme that its name asks for

    @cached_property
    def usual(self) -> Sequence[CaseStats]:
        """The cases without the outliers, which must not influence the plan."""
        return without_outliers(self.case_stats, self.stated)

    @cached_property
    def layout(self) -> Preprocessing:
        """How scans are reoriented and cropped. The channels and spacing are planned later."""
        layout = self.kept or Preprocessing(
            channels=(),
            slice_axis=self._slice_axis(),
            spacing_mm=(None, None, None),
            air_channel=self._air_channel(),
        )
        # Cropping must never remove a labelled voxel, even in an outlier or when fine-tuning. Only
        # a blank outlier is exempt, since it has no content to crop to.
        not_blank = [s for s in self.case_stats if s.channels[0].low < s.channels[0].high]
        cases = [*self.usual, *not_blank]
        if any(stats.has_labels_in_border for stats in cases):
            return layout.replace(crop_zeros=False, air_channel=None)
        if any(layout.air_channel in stats.labels_in_air for stats in cases):
            return layout.replace(air_channel=None)
        return layout

    def _slice_axis(self) -> Axis:
        """Return the most common slice axis. SI wins ties, for example on isotropic data."""
        votes = Counter(axis for stats in self.usual for axis in _slice_axes(stats))
        return max(reversed(AXES), key=lambda axis: votes[axis])

    def _air_channel(self) -> int | None:
        """Return the CT channel by which to crop the air, or None if cropping would save little."""
        bodies = [(stats.body, stats.shape) for stats in self.usual if stats.body]
        if 2 * len(bodies) <= len(self.usual):
            return None
        channel = bodies[0][0].channel
        stated = self.stated[channel] if channel < len(self.stated) else None
        is_ct = (stated or self.usual[0].channels[channel].modality or "ct") == "ct"
        is_ct = is_ct and not any(self.normalisations[channel : channel + 1])
        saved = np.median([1 - math.prod(body.shape) / math.prod(scan) for body, scan in bodies])
        return channel if is_ct and saved >= AIR_SHARE else None

    @cached_property
    def spacings_mm(self) -> Array:
        return np.array([working_geometry(stats, self.layout)[1] for stats in self.usual])

    @cached_property
    def extents_mm(self) -> Array:
        shapes = [working_geometry(stats, self.layout)[0] for stats in self.usual]
        return np.asarray(self.spacings_mm * shapes)

    def _regions(self, stats: CaseStats) -> list[list[RegionStats]]:
        """Return a case's regions, grouped by class."""
        return [regions_of(stats, target.sources) for target in self.labelling.classes]

    @cached_property
    def thinnest_mm(self) -> Array:
        """Along each axis, the mean length of a straight line through the thinnest class."""
        by_class: dict[int, list[Array]] = {}
        for stats in self.usual:
            order = [AXES.index(a) for a in self.layout.axes(stats.grid)]
            for number, regions in enumerate(self._regions(stats)):
                if regions:
                    runs = np.sum([region.runs for region in regions], axis=0)
                    chords_mm = sum(r.voxels for r in regions) / runs * stats.spacing_mm
                    by_class.setdefault(number, []).append(chords_mm[order])
        return np.asarray(np.min([np.median(c, axis=0) for c in by_class.values()], axis=0))

    @cached_property
    def foreground_width_mm(self) -> float:
        """The side of a cube with the median foreground volume, among scans with any foreground."""
        volumes_ml = [sum(r.voxels for r in s.regions) * s.grid.voxel_ml for s in self.usual]
        return float(10 * np.cbrt(np.median([volume for volume in volumes_ml if volume])))

    @property
    def foreground_extent_mm(self) -> Array:
        """Roughly how far all classes together reach along each axis, in the median scan."""
        spreads_mm = [
            np.ptp([region.centre_mm for region in stats.regions], axis=0)
            for stats in self.usual
            if stats.regions
        ]
        order = [AXES.index(axis) for axis in working_axes(self.layout.slice_axis)]
        return np.asarray(self.foreground_width_mm + np.median(spreads_mm, axis=0)[order])

    def foreground_values(self, channel: int) -> Array:
        regions = (region for stats in self.usual for region in stats.regions)
        return np.concatenate([region.samples[channel] for region in regions])

    def class_values(self, channel: int) -> list[Array]:
        """Return a sample of the intensities of each class that occurs."""
        by_class: list[list[float]] = [[] for _ in self.labelling.classes]
        for stats in self.usual:
            for values, regions in zip(by_class, self._regions(stats), strict=True):
                for region in regions:
                    values.extend(region.samples[channel])
        return [np.array(values) for values in by_class if values]

    @cached_property
    def sided_axes(self) -> dict[Axis, str]:
        """The axes along which mirroring would confuse classes, each with the reason."""
        centres_mm = self._centres_mm()
        # A class's width is the median side of a cube of its volume.
        widths_mm = {n: float(np.median(10 * np.cbrt(ml))) for n, ml in self._volumes_ml.items()}
        names = self.labelling.names
        sided: dict[Axis, str] = {}
        for one, other in itertools.combinations(widths_mm, 2):
            smaller_mm, larger_mm = sorted((widths_mm[one], widths_mm[other]))
            axis = _separating_axis(_offsets(centres_mm[:, one], centres_mm[:, other]), smaller_mm)
            if axis and (larger_mm / smaller_mm) ** 3 <= SIDED_VOLUME_RATIO:
                sided.setdefault(axis, f"{names[one]} and {names[other]} would swap sides")
        # If only one of a pair of organs is labelled, the other would look like it when mirrored.
        middles_mm = np.array([stats.centre_mm for stats in self.case_stats])
        for number, width_mm in widths_mm.items():
            if _separating_axis(_offsets(centres_mm[:, number], middles_mm) * (1, 0, 0), width_mm):
                sided.setdefault("LR", f"{names[number]} would leave its side of the body")
        return sided

    @property
    def has_only_lesions(self) -> bool:
        """Whether every class varies in size as lesions do, and organs do not."""
        quartiles = (np.percentile(volumes, (25, 75)) for volumes in self._volumes_ml.values())
        return all(upper >= LESION_VOLUME_RATIO * lower for lower, upper in quartiles)

    @property
    def asymmetric_class(self) -> str | None:
        """A class whose shape tells left from right, so that no patient has its mirror image."""
        by_class = zip(*map(self._regions, self.case_stats), strict=True)
        for name, by_case in zip(self.labelling.names, by_class, strict=True):
            largest = [max(regions, key=lambda r: r.voxels) for regions in by_case if regions]
            skewness = np.array([region.skewness for region in largest])
            most = max(np.count_nonzero(side * skewness > ASYMMETRIC_SKEWNESS) for side in (-1, 1))
            if largest and most >= SIDED_AGREEMENT * len(largest):
                return name
        return None

    def _centres_mm(self) -> Array:
        """Return the centres by case and class, which are NaN where a class is absent."""
        shape = (len(self.case_stats), len(self.labelling.classes))
        centres_mm = np.full((*shape, 3), np.nan)
        by_case = list(map(self._regions, self.case_stats))
        for case, number in np.ndindex(shape):
            regions = by_case[case][number]
            if regions:
                sizes = [region.voxels for region in regions]
                centres_mm[case, number] = np.average([r.centre_mm for r in regions], 0, sizes)
        return centres_mm

    @cached_property
    def _volumes_ml(self) -> dict[int, list[float]]:
        """The volumes of each class that occurs, in the cases that have it."""
        volumes_ml: dict[int, list[float]] = {}
        for stats in self.case_stats:
            for number, regions in enumerate(self._regions(stats)):
                if voxels := sum(region.voxels for region in regions):
                    volumes_ml.setdefault(number, []).append(voxels * stats.grid.voxel_ml)
        return dict(sorted(volumes_ml.items()))

    @property
    def training_range(self) -> TrainingRange:
        def limits(values: Array) -> tuple[tuple[float, ...], tuple[float, ...]]:
            least, most = rounded_mm([values.min(0), values.max(0)], 3).tolist()
            return tuple(least), tuple(most)

        by_channel = zip(*(stats.channels for stats in self.usual), strict=True)
        ranges = [([c.low for c in scans], [c.high for c in scans]) for scans in by_channel]
        return TrainingRange(
            spacing_mm=limits(self.spacings_mm),
            extent_mm=limits(self.extents_mm),
            intensity=tuple((min(low), max(low), min(high), max(high)) for low, high in ranges),
        )


def _slice_axes(stats: CaseStats) -> list[Axis]:
    """Return a scan's coarsest axes, or the third axis if two are the sides of a square pixel."""
    coarsest = stats.grid.coarsest_axes()
    sides_mm = [stats.spacing_mm[AXES.index(axis)] for axis in coarsest]
    if len(coarsest) == 2 and math.isclose(*sides_mm, rel_tol=1e-3):
        return [axis for axis in AXES if axis not in coarsest]
    return coarsest


def _offsets(ones_mm: Array, others_mm: Array) -> Array:
    """Return the offsets between two classes' centres in each scan that has both.

    If no scan has both, the first class's median centre stands in for it.
    """
    offsets_mm = ones_mm - others_mm
    has_both = np.isfinite(offsets_mm[:, 0])
    if has_both.any():
        return np.asarray(offsets_mm[has_both])
    return np.asarray(np.nanmedian(ones_mm, axis=0) - others_mm[np.isfinite(others_mm[:, 0])])


def _separating_axis(offsets_mm: Array, width_mm: float) -> Axis | None:
    """Return the offsets' main axis, if they exceed half a width and mostly share a sign."""
    median_mm = np.median(offsets_mm, axis=0)
    axis = int(np.abs(median_mm).argmax())
    agreement = np.mean(np.sign(offsets_mm[:, axis]) == np.sign(median_mm[axis]))
    is_apart = abs(median_mm[axis]) > width_mm / 2 and agreement >= SIDED_AGREEMENT
    return AXES[axis] if is_apart else None
