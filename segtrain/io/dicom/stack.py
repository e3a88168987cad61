"""Sorting DICOM frames by position and time, and fitting a regular grid to their positions."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydicom.valuerep import DT, TM

from segtrain.errors import InputError
from segtrain.geometry import Array, Grid
from segtrain.io.dicom.datasets import ACQUISITION_KEYWORDS, DicomFrame, text
from segtrain.io.dicom.pixels import read_planes
from segtrain.io.scan import FLIP_LPS_RAS, TimeAxis, check_size

SAME_POSITION_MM = 0.005
SAME_COSINE = 2e-3
SAME_SPACING_RATIO = 1e-3
# Steps in space or time count as even if they deviate by no more than this fraction of a step.
EVEN_STEPS = 0.05
# How far, in pixels, a slice may be shifted off the line from the first slice to the last.
ALIGNED_PIXELS = 0.25
FRAME_ACQUISITION_KEYWORDS = ("FrameAcquisitionNumber", "StackID", "TemporalPositionIndex")

CARDIAC, RESPIRATORY = "CardiacSynchronizationSequence", "RespiratorySynchronizationSequence"
CONTENT = "FrameContentSequence"
DAY_MS = 24 * 3600 * 1000
# A fixed trigger delay may jitter by a third of its value, clipped to these bounds.
TRIGGER_JITTER_MS = (10, 100)


@dataclass(frozen=True, eq=False)
class Stack:
    frames: list[DicomFrame]  # in order along the slice normal
    grid: Grid
    slice_k: Array  # each frame's index, possibly fractional, on the grid's last axis
    steps_mm: Array


def stack_frames(path: Path, frames: Sequence[DicomFrame]) -> Stack:
    """Sort the frames of one volume, and compute the grid that they lie on."""
    ordered = [_only_image(path, images) for images in at_each_position(path, frames)]
    if _are_interleaved([text(frame.header, "EchoNumbers") for frame in ordered]):
        raise InputError(
            f"{path} has slices of several echoes between one another, which differ in contrast. "
            "Export one echo as its own series."
        )
    first, normal = frames[0].slice, _normal(frames[0])
    positions = np.array([frame.slice.position_mm for frame in ordered])
    heights = (positions - positions[0]) @ normal
    slice_k = _grid_indices(heights)
    if len(ordered) == 1:
        step = normal * (ordered[0].step_mm() or 1.0)
    else:
        # Under gantry tilt this is not along the normal, and the affine is sheared.
        step = (positions[-1] - positions[0]) / slice_k[-1]
        _check_aligned(path, positions, heights, first.spacing_mm.min())
    affine = np.eye(4)
    affine[:3] = np.column_stack(
        [*(first.orientation * first.spacing_mm[:, None]), step, positions[0]]
    )
    shape = (frames[0].shape[1], frames[0].shape[0], round(slice_k[-1]) + 1)
    check_size(path, shape)
    return Stack(ordered, Grid(shape, FLIP_LPS_RAS @ affine), slice_k, np.diff(heights))


def interleaved_by(frames: Sequence[DicomFrame]) -> str | None:
    """Return the attribute, if any, which shows that sorted frames interleave acquisitions."""
    contents = [frame.group("FrameContentSequence") for frame in frames]
    headers = [frame.header for frame in frames]
    for datasets, keywords in (
        (headers, ACQUISITION_KEYWORDS),
        (contents, FRAME_ACQUISITION_KEYWORDS),
    ):
        for keyword in (keyword for keyword in keywords if keyword in datasets[0]):
            if _are_interleaved([text(dataset, keyword) for dataset in datasets]):
                return keyword
    return None


def _are_interleaved(values: Sequence[str]) -> bool:
    runs = [value for value, _ in itertools.groupby(values)]
    return len(set(runs)) < len(runs)


def _check_alike(path: Path, frames: Sequence[DicomFrame]) -> None:
    orientations = np.array([frame.slice.orientation.ravel() for frame in frames])
    spacings = np.array([frame.slice.spacing_mm for frame in frames])
    for differs, what in (
        (np.abs(orientations - orientations[0]).max(axis=1) > SAME_COSINE, "orientations"),
        (np.array([frame.shape != frames[0].shape for frame in frames]), "sizes"),
        (np.abs(spacings / spacings[0] - 1).max(axis=1) > SAME_SPACING_RATIO, "pixel spacings"),
    ):
        if differs.any():
            raise InputError(
                f"{path} has images of mixed {what} in one series, such as {_name(frames[0])} and "
                f"{_name(frames[int(differs.argmax())])}. Put each stack in a folder of its own."
            )


def _name(frame: DicomFrame) -> str:
    number = frame.slice.frame_number
    return f"frame {number} of {frame.path.name}" if number else frame.path.name


def _normal(frame: DicomFrame) -> Array:
    normal = np.cross(*frame.slice.orientation)
    return np.asarray(normal / np.linalg.norm(normal))


def at_each_position(path: Path, frames: Sequence[DicomFrame]) -> list[list[DicomFrame]]:
    """Group the frames by position along the slice normal, dropping duplicates of a file."""
    _check_alike(path, frames)
    normal = _normal(frames[0])
    first, *others = sorted(frames, key=lambda frame: frame.slice.position_mm @ normal)
    positions = [[first]]
    for frame in others:
        here = positions[-1]
        if (frame.slice.position_mm - here[0].slice.position_mm) @ normal > SAME_POSITION_MM:
            positions.append([frame])
        elif not any(_is_copy(frame, other) for other in here):
            here.append(frame)
    return positions


def _only_image(path: Path, images: Sequence[DicomFrame]) -> DicomFrame:
    if len(images) > 1:
        raise InputError(
            f"{path} has several images at one position (phases, echoes or time points), such "
            f"as {_name(images[0])} and {_name(images[1])}. Export one of them as its own series, "
            "or predict every time point with `predict --frames`."
        )
    return images[0]


def _is_copy(one: DicomFrame, two: DicomFrame) -> bool:
    # Some anonymisers give every file one UID, so the pixels must agree too.
    same_uid = (one.slice.instance_uid, one.index) == (two.slice.instance_uid, two.index)
    return same_uid and np.array_equal(read_planes([one]), read_planes([two]))


def _check_aligned(path: Path, positions: Array, heights: Array, pixel_mm: float) -> None:
    line = positions[0] + np.outer(heights / heights[-1], positions[-1] - positions[0])
    offset_mm = np.linalg.norm(positions - line, axis=1).max()
    if offset_mm > ALIGNED_PIXELS * pixel_mm:
        raise InputError(
            f"{path} has slices that are shifted sideways against the others, by up to "
            f"{offset_mm:.3g} mm. Put each stack in a folder of its own."
        )


def _grid_indices(heights: Array) -> Array:
    """Return each slice's index on a regular grid that runs from the first slice to the last."""
    even = np.arange(len(heights), dtype=np.float64)
    if len(heights) == 1 or np.abs(heights / heights[-1] * even[-1] - even).max() <= EVEN_STEPS:
        return even
    indices: Array = heights / heights[-1] * round(heights[-1] / _finest_step(np.diff(heights)))
    return np.where(np.abs(indices - indices.round()) <= EVEN_STEPS, indices.round(), indices)


def _finest_step(steps: Array) -> float:
    """Return the smallest step, ignoring a single very small one where two stacks meet."""
    for step in np.sort(steps):
        alike = steps[np.abs(steps / step - 1) <= EVEN_STEPS]
        if len(alike) > 1 or step >= np.median(steps) / 2:
            break
    return float(alike.mean())


def regularised(planes: Array, slice_k: Array) -> Array:
    """Interpolate planes at the fractional indices `slice_k` linearly to every integer index."""
    result = np.empty((round(slice_k[-1]) + 1, *planes.shape[1:]), np.float32)
    places = np.interp(np.arange(len(result)), slice_k, np.arange(len(planes)))
    for k, place in enumerate(places):
        below, weight = int(place), float(place % 1)
        result[k] = (
            (1 - weight) * planes[below] + weight * planes[below + 1] if weight else planes[below]
        )
    return result


def time_points(
    path: Path, frames: Sequence[DicomFrame]
) -> tuple[list[list[DicomFrame]], TimeAxis | None]:
    """Split a cine or dynamic series into volumes, earliest first.

    Also returns their timing, if it is known and evenly spaced. Each position is sorted separately,
    since different slices are acquired in different heartbeats.
    """
    positions = at_each_position(path, frames)
    counts = sorted({len(images) for images in positions})
    if len(counts) > 1:
        raise InputError(
            f"{path} has {counts[0]} images at one position and {counts[-1]} at another, so some "
            "time points lack a slice. Export the whole series again."
        )
    if counts == [1]:
        return [[images[0] for images in positions]], None
    has_echoes = len({text(frame.header, "EchoNumbers") for frame in frames}) > 1
    clock = None if has_echoes else next(_clocks(positions), None)
    if clock is None:
        raise InputError(
            f"{path} has several images at one position that are echoes, or that no trigger time, "
            "temporal position or acquisition time puts in order. Export one kind of image as its "
            "own series, or convert it to a 4D NIfTI."
        )
    order = clock.times.argsort(axis=1)
    volumes = [[images[n] for images, n in zip(positions, row, strict=True)] for row in order.T]
    is_timed = clock.is_ms and clock.is_even
    return volumes, TimeAxis(float(clock.steps.mean()), unit="msec") if is_timed else None


def _decimal(value: str) -> float:
    return float(value.replace(",", "."))


def _datetime_ms(value: str) -> float:
    return 1000 * DT(value).timestamp()


def _time_of_day_ms(value: str) -> float:
    time = TM(value.replace(":", ""))
    return 1000 * (3600 * time.hour + 60 * time.minute + time.second) + time.microsecond / 1000


# The attributes that can put the images at one position in time order, best first. Each row has a
# functional group, a keyword, a parser, and whether the result is in milliseconds. InstanceNumber
# is left out because it would also order echoes, which are not time points.
CLOCKS: tuple[tuple[str, str, Callable[[str], float], bool], ...] = (
    (CARDIAC, "NominalCardiacTriggerDelayTime", _decimal, True),
    (CARDIAC, "TriggerTime", _decimal, True),
    (CONTENT, "FrameReferenceTime", _decimal, True),
    (CONTENT, "TemporalPositionIndex", _decimal, False),
    (CONTENT, "TemporalPositionIdentifier", _decimal, False),
    (CARDIAC, "NominalPercentageOfCardiacPhase", _decimal, False),
    (RESPIRATORY, "NominalPercentageOfRespiratoryPhase", _decimal, False),
    (CONTENT, "FrameAcquisitionDateTime", _datetime_ms, True),
    (CONTENT, "AcquisitionTime", _time_of_day_ms, True),
)


@dataclass(frozen=True, eq=False)
class _Clock:
    """The times that one attribute gives to the images."""

    times: Array  # (position, image)
    is_ms: bool

    @property
    def steps(self) -> Array:
        return np.diff(np.sort(self.times, axis=1), axis=1)

    @property
    def is_even(self) -> bool:
        return bool(np.allclose(self.steps.mean(axis=0), self.steps.mean(), EVEN_STEPS))

    @property
    def spans_a_cycle(self) -> bool:
        """False for a triggered dynamic series, whose trigger time jitters around one delay."""
        jitter_ms = np.clip(self.times.max(axis=1) / 3, *TRIGGER_JITTER_MS)
        return bool((np.ptp(self.times, axis=1) > jitter_ms).all())


def _clocks(positions: Sequence[Sequence[DicomFrame]]) -> Iterator[_Clock]:
    """Yield the clocks that give a different time to every image at a position, best first."""
    is_dynamic = "DYNAMIC" in text(positions[0][0].header, "SeriesType")
    fallbacks = []
    for group, keyword, parse, is_ms in CLOCKS:
        texts = [[text(image.group(group), keyword) for image in images] for images in positions]
        if not all(map(all, texts)):
            continue
        times = np.array([list(map(parse, images)) for images in texts])
        if keyword == "AcquisitionTime":  # The time of day wraps around at midnight.
            times += DAY_MS * (times < times.max() - DAY_MS / 2)
        clock = _Clock(times, is_ms)
        is_trigger = group == CARDIAC and is_ms
        if not (clock.steps > 0).all() or (is_trigger and (is_dynamic or not clock.spans_a_cycle)):
            continue
        if (
            is_trigger and not clock.is_even
        ):  # The phases of a cardiac cycle would be evenly spaced.
            fallbacks.append(clock)
        else:
            yield clock
    yield from fallbacks
