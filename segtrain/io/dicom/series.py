"""Sorting the images of a cine or dynamic series into a volume for each time point.

Reading a DICOM series as a scan.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from pydicom.valuerep import DT, TM

from segtrain.errors import InputError
from segtrain.geometry import Array, Volume
from segtrain.io.dicom.datasets import (
    DicomFrame,
    Instance,
    is_colour,
    parsing,
    private_text,
    read_frames,
    text,
)
from segtrain.io.dicom.pet import describe_units, suv_factors
from segtrain.io.dicom.pixels import (
    mapped_units,
    rescaled_values,
    true_values,
    unapplied_mappings,
)
from segtrain.io.dicom.series_selection import choose_series
from segtrain.io.dicom.source import OPTIONAL_IDENTITY, REQUIRED_IDENTITY, DicomSource
from segtrain.io.dicom.stack import (
    Stack,
    at_each_position,
    interleaved_by,
    regularised,
    stack_frames,
)
from segtrain.io.scan import Scan, TimeAxis
from segtrain.plan import FileReading, Modality

HEART, BREATH = "CardiacSynchronizationSequence", "RespiratorySynchronizationSequence"
CONTENT = "FrameContentSequence"
DAY_MS = 24 * 3600 * 1000
# Steps within this share of their mean are even.
EVEN_STEPS = 0.05
# How far one trigger delay may waver: a third of itself, within these bounds.
TRIGGER_JITTER_MS = (10, 100)

MODALITIES: dict[str, Modality] = {"CT": "ct", "MR": "mr", "PT": "pet"}
TABLE_NOT_APPLIED = "The series has a modality look-up table, which is not applied."
MAGNITUDE = "magnitude"
KINDS = {  # and the words for each in ImageType, FrameType and ComplexImageComponent
    "water": {"W", "WATER"},
    "fat": {"F", "FAT"},
    "in-phase": {"IP", "IN_PHASE"},
    "opposed-phase": {"OP", "OPP_PHASE", "OUT_OF_PHASE"},
    "phase": {"P", "PHASE", "PHASE MAP", "VELOCITY MAP"},
    "real": {"R", "REAL"},
    "imaginary": {"I", "IMAGINARY"},
}
# It is a little-endian short, which reads as this text once its zero bytes are stripped.
GE_KINDS = {"\x01": "phase", "\x02": "real", "\x03": "imaginary"}


def _decimal(value: str) -> float:
    return float(value.replace(",", "."))


def _moment_ms(value: str) -> float:
    return 1000 * DT(value).timestamp()


def _time_of_day_ms(value: str) -> float:
    time = TM(value.replace(":", ""))
    return 1000 * (3600 * time.hour + 60 * time.minute + time.second) + time.microsecond / 1000


# What can order the images at one position, best first: its functional group, its keyword, how it
# is read, and whether that gives milliseconds. InstanceNumber would order echoes just as well.
CLOCKS: tuple[tuple[str, str, Callable[[str], float], bool], ...] = (
    (HEART, "NominalCardiacTriggerDelayTime", _decimal, True),
    (HEART, "TriggerTime", _decimal, True),
    (CONTENT, "FrameReferenceTime", _decimal, True),
    (CONTENT, "TemporalPositionIndex", _decimal, False),
    (CONTENT, "TemporalPositionIdentifier", _decimal, False),
    (HEART, "NominalPercentageOfCardiacPhase", _decimal, False),
    (BREATH, "NominalPercentageOfRespiratoryPhase", _decimal, False),
    (CONTENT, "FrameAcquisitionDateTime", _moment_ms, True),
    (CONTENT, "AcquisitionTime", _time_of_day_ms, True),
)


def time_points(
    path: Path, frames: Sequence[DicomFrame]
) -> tuple[list[list[DicomFrame]], TimeAxis | None]:
    """The images of each time point, earliest first, and their timing if it is known and even.

    Each position is ordered on its own, since slices are acquired in different heartbeats.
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
    volumes = [[own[n] for own, n in zip(positions, row, strict=True)] for row in order.T]
    is_timed = clock.is_ms and clock.is_even
    return volumes, TimeAxis(float(clock.steps.mean()), unit="msec") if is_timed else None


@dataclass(frozen=True, eq=False)
class _Clock:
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
        """In a triggered dynamic series, the trigger time only wavers around one delay."""
        jitter_ms = np.clip(self.times.max(axis=1) / 3, *TRIGGER_JITTER_MS)
        return bool((np.ptp(self.times, axis=1) > jitter_ms).all())


def _clocks(positions: Sequence[Sequence[DicomFrame]]) -> Iterator[_Clock]:
    """Those that tell all the images at each position apart, best first."""
    is_dynamic = "DYNAMIC" in text(positions[0][0].header, "SeriesType")
    doubtful = []
    for group, keyword, read, is_ms in CLOCKS:
        texts = [[text(image.group(group), keyword) for image in own] for own in positions]
        if not all(map(all, texts)):
            continue
        times = np.array([list(map(read, own)) for own in texts])
        if keyword == "AcquisitionTime":  # It starts again at midnight.
            times += DAY_MS * (times < times.max() - DAY_MS / 2)
        clock, is_trigger = _Clock(times, is_ms), group == HEART and is_ms
        if not (clock.steps > 0).all() or (is_trigger and (is_dynamic or not clock.spans_a_cycle)):
            continue
        if is_trigger and not clock.is_even:  # The phases of one cycle would be.
            doubtful.append(clock)
        else:
            yield clock
    yield from doubtful


def read_series(path: Path, selector: str | None, reading: FileReading, in_time: bool) -> Scan:
    instances = choose_series(path, selector)
    with parsing(path):
        for instance in instances:
            _check_supported(instance)
        frames = [frame for each in instances for frame in read_frames(each.path, each.header)]
        frames, of_kinds = of_one_kind(path, frames)
        volumes, time_axis = time_points(path, frames) if in_time else ([frames], None)
        stacks = [stack_frames(path, own) for own in volumes]
        stack, source = stacks[0], replace(_source(instances[0], stacks[0]), time_axis=time_axis)
        if not all(other.grid.matches(stack.grid) for other in stacks):
            raise InputError(
                f"{path} has time points that lie in different places. "
                "Export each as its own series."
            )
        planes, units, of_values = _values(path, [f for own in stacks for f in own.frames], reading)
        warnings = of_kinds + _warnings(path, stack, source) + of_values
    planes = planes.reshape(len(stacks), -1, *planes.shape[1:])
    if not source.is_even:
        planes = regularised(planes.swapaxes(0, 1), stack.slice_k).swapaxes(0, 1)
    volume = Volume(planes.transpose(0, 3, 2, 1), stack.grid)
    return Scan(volume, source, MODALITIES.get(source.modality), warnings, (units,))


def _check_supported(instance: Instance) -> None:
    if is_colour(instance.header):
        raise InputError(
            f"{instance.path} is a colour image. Give the grey-scale series that it was made from."
        )
    if "MOSAIC" in text(instance.header, "ImageType"):
        raise InputError(
            f"{instance.path} is a Siemens mosaic, with many slices tiled in one image. "
            "Convert the series to NIfTI first, for instance with dcm2niix."
        )


def _source(instance: Instance, stack: Stack) -> DicomSource:
    header = instance.header
    return DicomSource(
        series_uid=instance.series_uid,
        modality=instance.modality,
        slices=tuple(frame.slice for frame in stack.frames),
        slice_k=stack.slice_k,
        lossy=text(header, "LossyImageCompression") == "01",
        identity={name: text(header, name) for name in REQUIRED_IDENTITY + OPTIONAL_IDENTITY},
    )


def _values(
    path: Path, frames: Sequence[DicomFrame], reading: FileReading
) -> tuple[Array, str, tuple[str, ...]]:
    """The planes, their units if the header gives any, and warnings."""
    first = frames[0]
    is_pet = text(first.header, "Modality") == "PT"
    if not reading.true_values:
        has_table = "ModalityLUTSequence" in first.header
        return rescaled_values(frames), "", (TABLE_NOT_APPLIED,) if has_table else ()
    planes = true_values(frames)
    if is_pet and reading.suv:
        factors = np.reshape(suv_factors(path, frames, reading.true_decay), (-1, 1, 1))
        planes = np.multiply(planes, factors, dtype=np.float32)
    units = describe_units(first, reading.suv) if is_pet else mapped_units(first)
    return planes, units, unapplied_mappings(frames)


def _warnings(path: Path, stack: Stack, source: DicomSource) -> tuple[str, ...]:
    warnings = []
    if not source.is_even:
        warnings.append(
            f"The steps between slices are uneven, from {stack.steps_mm.min():.3g} to "
            f"{stack.steps_mm.max():.3g} mm, so slices may be missing. "
            "The series was resampled by their true positions."
        )
    if keyword := interleaved_by(stack.frames):
        warnings.append(
            f"The slices of several acquisitions (by {keyword}) lie between one another, and are "
            "read as one volume, each at its own position."
        )
    if len(stack.frames) == 1 and path.is_file():
        warnings.append("This DICOM file is a single slice. For a whole series, give its folder.")
    return tuple(warnings)


def of_one_kind(path: Path, frames: list[DicomFrame]) -> tuple[list[DicomFrame], tuple[str, ...]]:
    """All the frames, or of an MR series with several kinds, the magnitude images and a warning."""
    if text(frames[0].header, "Modality") != "MR":
        return frames, ()
    kinds = {frame: _kind(frame) for frame in frames}
    if len(set(kinds.values())) == 1:
        return frames, ()
    found = " and ".join(sorted(set(kinds.values())))
    for images in at_each_position(path, frames):
        if not any(kinds[image] == MAGNITUDE for image in images):
            raise InputError(
                f"{path} mixes {found} images, and has no magnitude image at the position of "
                f"{images[0].path.name}. Export one kind as its own series, with all its slices."
            )
    magnitudes = [frame for frame in frames if kinds[frame] == MAGNITUDE]
    return magnitudes, (f"The series holds {found} images. Only the magnitude images are read.",)


def _kind(frame: DicomFrame) -> str:
    """An image that does not say is a magnitude image."""
    own = frame.group("MRImageFrameTypeSequence")
    image_type = text(own, "FrameType") or text(own, "ImageType")
    words = {*image_type.upper().split("\\")[2:], text(own, "ComplexImageComponent")}
    named = next((kind for kind, own_words in KINDS.items() if words & own_words), MAGNITUDE)
    return GE_KINDS.get(private_text(frame.header, "complex component"), named)
