"""Reading a DICOM series as a scan."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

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
    time_points,
)
from segtrain.io.scan import Scan
from segtrain.plan import FileReading, Modality

MODALITIES: dict[str, Modality] = {"CT": "ct", "MR": "mr", "PT": "pet"}
TABLE_NOT_APPLIED = "The series has a modality look-up table, which is not applied."
MAGNITUDE = "magnitude"
# The kinds of MR image, and the words for each in ImageType, FrameType and ComplexImageComponent.
IMAGE_KINDS = {
    "water": {"W", "WATER"},
    "fat": {"F", "FAT"},
    "in-phase": {"IP", "IN_PHASE"},
    "opposed-phase": {"OP", "OPP_PHASE", "OUT_OF_PHASE"},
    "phase": {"P", "PHASE", "PHASE MAP", "VELOCITY MAP"},
    "real": {"R", "REAL"},
    "imaginary": {"I", "IMAGINARY"},
}
# GE's private tag is a little-endian short, which reads as this text without its zero bytes.
GE_KINDS = {"\x01": "phase", "\x02": "real", "\x03": "imaginary"}


def read_series(
    path: Path, selector: str | None, reading: FileReading, as_time_series: bool
) -> Scan:
    instances = choose_series(path, selector)
    with parsing(path):
        for instance in instances:
            _check_supported(instance)
        frames = [frame for file in instances for frame in read_frames(file.path, file.header)]
        frames, kind_warnings = _keep_magnitude(path, frames)
        volumes, time_axis = time_points(path, frames) if as_time_series else ([frames], None)
        stacks = [stack_frames(path, volume_frames) for volume_frames in volumes]
        stack = stacks[0]
        source = replace(_source(instances[0], stack), time_axis=time_axis)
        if not all(other.grid.matches(stack.grid) for other in stacks):
            raise InputError(
                f"{path} has time points that lie in different places. "
                "Export each as its own series."
            )
        ordered = [frame for time_point in stacks for frame in time_point.frames]
        planes, units, value_warnings = _values(path, ordered, reading)
        warnings = kind_warnings + _warnings(path, stack, source) + value_warnings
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
    """Return the (frame, row, column) values, their units if known, and any warnings."""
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
    keyword = interleaved_by(stack.frames)
    if keyword:
        warnings.append(
            f"The slices of several acquisitions (by {keyword}) lie between one another, and are "
            "read as one volume, each at its own position."
        )
    if len(stack.frames) == 1 and path.is_file():
        warnings.append("This DICOM file is a single slice. For a whole series, give its folder.")
    return tuple(warnings)


def _keep_magnitude(
    path: Path, frames: list[DicomFrame]
) -> tuple[list[DicomFrame], tuple[str, ...]]:
    """If an MR series mixes kinds of image, keep only the magnitude images and add a warning."""
    if text(frames[0].header, "Modality") != "MR":
        return frames, ()
    kinds = {frame: _image_kind(frame) for frame in frames}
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


def _image_kind(frame: DicomFrame) -> str:
    """Return the kind of an MR image, which is magnitude unless the header says otherwise."""
    group = frame.group("MRImageFrameTypeSequence")
    image_type = text(group, "FrameType") or text(group, "ImageType")
    words = {*image_type.upper().split("\\")[2:], text(group, "ComplexImageComponent")}
    named = next(
        (kind for kind, kind_words in IMAGE_KINDS.items() if words & kind_words), MAGNITUDE
    )
    return GE_KINDS.get(private_text(frame.header, "complex component"), named)
