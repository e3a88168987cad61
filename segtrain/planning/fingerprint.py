"""What a data set is like, as far as planning needs to know. Axes are (slice, row, column)."""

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
from segtrain.data.outliers import Stated, usual_cases
from segtrain.geometry import AXES, Array, Axis, rounded_mm
from segtrain.plan import LabelSchema, Preprocessing, TrainingRange

# Two classes differ only by side if they are about as large, and lie apart along one axis, the
# same way round, in most scans.
SIDED_VOLUME_RATIO = 3.0
SIDED_AGREEMENT = 0.8
# Air is cropped if it is this much of a usual scan.
AIR_SHARE = 0.2


@dataclass(frozen=True)
class Fingerprint:
    case_stats: Sequence[CaseStats]
    labelling: LabelSchema
    stated: Stated = ()
    kept: Preprocessing | None = None  # a source model's, in fine-tuning
    normalisations: Sequence[str | None] = ()  # that channels' names ask for, in place of a CT's

    @cached_property
    def usual(self) -> Sequence[CaseStats]:
        """The cases that are planned for. One that stands apart must not move the plan."""
        return usual_cases(self.case_stats, self.stated)

    @cached_property
    def layout(self) -> Preprocessing:
        """How scans are turned and cropped. Its channels and spacing are yet to be planned."""
        layout = self.kept or Preprocessing(
            channels=(),
            slice_axis=self._slice_axis(),
            spacing_mm=(None, None, None),
            air_channel=self._air_channel(),
        )
        # No crop may cost a case a label, not even a source model's. A blank outlier shows none.
        cases = [
            *self.usual,
            *(s for s in self.case_stats if s.channels[0].low < s.channels[0].high),
        ]
        if any(stats.has_labels_in_border for stats in cases):
            return layout.replace(crop_zeros=False, air_channel=None)
        if any(layout.air_channel in stats.labels_in_air for stats in cases):
            return layout.replace(air_channel=None)
        return layout

    def _slice_axis(self) -> Axis:
        """The axis that most scans allow. SI wins a tie, as it does when all are isotropic."""
        votes = Counter(axis for stats in self.usual for axis in _slice_axes(stats))
        return max(reversed(AXES), key=lambda axis: votes[axis])

    def _air_channel(self) -> int | None:
        """A CT's, if cropping its air saves much."""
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
        """By class."""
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
        """The side of a cube as large as all the classes of a usual scan that has any."""
        volumes_ml = [sum(r.voxels for r in s.regions) * s.grid.voxel_ml for s in self.usual]
        return float(10 * np.cbrt(np.median([volume for volume in volumes_ml if volume])))

    def foreground_values(self, channel: int) -> Array:
        regions = (region for stats in self.usual for region in stats.regions)
        return np.concatenate([region.samples[channel] for region in regions])

    def class_values(self, channel: int) -> list[Array]:
        """A sample of the intensities of each class that has any."""
        by_class = zip(*map(self._regions, self.usual), strict=True)
        samples = (
            [v for own in cases for r in own for v in r.samples[channel]] for cases in by_class
        )
        return [np.array(own) for own in samples if own]

    @cached_property
    def sided_axes(self) -> dict[Axis, str]:
        """The axes along which mirroring would put a class in another's place, each with why."""
        centres_mm, widths_mm = self._places
        names, sided = self.labelling.names, dict[Axis, str]()
        for one, other in itertools.combinations(widths_mm, 2):
            smaller_mm, larger_mm = sorted((widths_mm[one], widths_mm[other]))
            axis = _axis_apart(_offsets(centres_mm[:, one], centres_mm[:, other]), smaller_mm)
            if axis and (larger_mm / smaller_mm) ** 3 <= SIDED_VOLUME_RATIO:
                sided.setdefault(axis, f"{names[one]} and {names[other]} would swap sides")
        # Of a pair of organs only one may be labelled, and mirrored, its twin would pass for it.
        middles_mm = np.array([stats.centre_mm for stats in self.case_stats])
        for number, width_mm in widths_mm.items():
            if _axis_apart(_offsets(centres_mm[:, number], middles_mm) * (1, 0, 0), width_mm):
                sided.setdefault("LR", f"{names[number]} would leave its side of the body")
        return sided

    @property
    def _places(self) -> tuple[Array, dict[int, float]]:
        """Centres by case and class, NaN where absent; and each class's usual width, as a cube."""
        shape = (len(self.case_stats), len(self.labelling.classes))
        centres_mm, widths_mm = np.full((*shape, 3), np.nan), dict[int, list[float]]()
        by_case = list(map(self._regions, self.case_stats))
        for case, number in np.ndindex(shape):
            if regions := by_case[case][number]:
                sizes = [region.voxels for region in regions]
                centres_mm[case, number] = np.average([r.centre_mm for r in regions], 0, sizes)
                volume_ml = sum(sizes) * self.case_stats[case].grid.voxel_ml
                widths_mm.setdefault(number, []).append(10 * volume_ml ** (1 / 3))
        return centres_mm, {n: float(np.median(widths_mm[n])) for n in sorted(widths_mm)}

    @property
    def training_range(self) -> TrainingRange:
        def ends(values: Array) -> tuple[tuple[float, ...], tuple[float, ...]]:
            least, most = rounded_mm([values.min(0), values.max(0)], 3).tolist()
            return tuple(least), tuple(most)

        by_channel = zip(*(stats.channels for stats in self.usual), strict=True)
        ranges = [([c.low for c in own], [c.high for c in own]) for own in by_channel]
        return TrainingRange(
            spacing_mm=ends(self.spacings_mm),
            extent_mm=ends(self.extents_mm),
            intensity=tuple((min(low), max(low), min(high), max(high)) for low, high in ranges),
        )


def _slice_axes(stats: CaseStats) -> list[Axis]:
    """The coarsest. If two are the equal sides of a pixel, the slices are thinner still."""
    coarsest = stats.grid.coarsest_axes()
    sides_mm = [stats.spacing_mm[AXES.index(axis)] for axis in coarsest]
    if len(coarsest) == 2 and math.isclose(*sides_mm, rel_tol=1e-3):
        return [axis for axis in AXES if axis not in coarsest]
    return coarsest


def _offsets(ones_mm: Array, others_mm: Array) -> Array:
    """From one class to another in each scan that has both, or else between their usual places."""
    offsets_mm = ones_mm - others_mm
    if (together := np.isfinite(offsets_mm[:, 0])).any():
        return np.asarray(offsets_mm[together])
    return np.asarray(np.nanmedian(ones_mm, axis=0) - others_mm[np.isfinite(others_mm[:, 0])])


def _axis_apart(offsets_mm: Array, width_mm: float) -> Axis | None:
    """The main axis of offsets that are over half a width, and the same way in most scans."""
    usual_mm = np.median(offsets_mm, axis=0)
    axis = int(np.abs(usual_mm).argmax())
    agreement = np.mean(np.sign(offsets_mm[:, axis]) == np.sign(usual_mm[axis]))
    is_apart = abs(usual_mm[axis]) > width_mm / 2 and agreement >= SIDED_AGREEMENT
    return AXES[axis] if is_apart else None
