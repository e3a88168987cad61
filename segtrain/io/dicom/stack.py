"""From slices at their true positions to a regular grid."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from segtrain.errors import InputError
from segtrain.geometry import Array, Grid
from segtrain.io.dicom.datasets import PASS_KEYWORDS, DicomFrame, text
from segtrain.io.dicom.pixels import read_planes
from segtrain.io.scan import FLIP_LPS_RAS, check_size

SAME_POSITION_MM = 0.005
SAME_COSINE = 2e-3
SAME_SPACING_RATIO = 1e-3
# A slice within this share of a step of its regular place is there, but for rounding.
EVEN_STEPS = 0.05
# How far a slice may lie to the side of the line from the first to the last.
ALIGNED_PIXELS = 0.25
FRAME_PASS_KEYWORDS = ("FrameAcquisitionNumber", "StackID", "TemporalPositionIndex")


@dataclass(frozen=True, eq=False)
class Stack:
    frames: list[DicomFrame]  # in order along the slice normal
    grid: Grid
    slice_k: Array  # where each frame lies along the grid's last axis
    steps_mm: Array


def stack_frames(path: Path, frames: Sequence[DicomFrame]) -> Stack:
    ordered = [_only_image(path, images) for images in at_each_position(path, frames)]
    if _alternate([text(frame.header, "EchoNumbers") for frame in ordered]):
        raise InputError(
            f"{path} has slices of several echoes between one another, which differ in contrast. "
            "Export one echo as its own series."
        )
    first, normal = frames[0].slice, _normal(frames[0])
    positions = np.array([frame.slice.position_mm for frame in ordered])
    heights = (positions - positions[0]) @ normal
    slice_k = _regular_places(heights)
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
    """The attribute, if any, by which ordered frames go from one pass to another and back."""
    contents = [frame.group("FrameContentSequence") for frame in frames]
    headers = [frame.header for frame in frames]
    for datasets, keywords in ((headers, PASS_KEYWORDS), (contents, FRAME_PASS_KEYWORDS)):
        for keyword in (keyword for keyword in keywords if keyword in datasets[0]):
            if _alternate([text(dataset, keyword) for dataset in datasets]):
                return keyword
    return None


def _alternate(values: Sequence[str]) -> bool:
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
    """The images at each position along the slice normal, less any copies of them."""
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


def _regular_places(heights: Array) -> Array:
    """Each slice's index on a regular grid that runs from the first slice to the last."""
    even = np.arange(len(heights), dtype=np.float64)
    if len(heights) == 1 or np.abs(heights / heights[-1] * even[-1] - even).max() <= EVEN_STEPS:
        return even
    places: Array = heights / heights[-1] * round(heights[-1] / _finest_step(np.diff(heights)))
    return np.where(np.abs(places - places.round()) <= EVEN_STEPS, places.round(), places)


def _finest_step(steps: Array) -> float:
    """The finest step, so that no slice is lost; but not a lone sliver where two stacks meet."""
    for step in np.sort(steps):
        alike = steps[np.abs(steps / step - 1) <= EVEN_STEPS]
        if len(alike) > 1 or step >= np.median(steps) / 2:
            break
    return float(alike.mean())


def regularised(planes: Array, slice_k: Array) -> Array:
    """Planes at fractional indices, interpolated linearly at every whole one."""
    result = np.empty((round(slice_k[-1]) + 1, *planes.shape[1:]), np.float32)
    places = np.interp(np.arange(len(result)), slice_k, np.arange(len(planes)))
    for k, place in enumerate(places):
        below, share = int(place), float(place % 1)
        result[k] = (
            (1 - share) * planes[below] + share * planes[below + 1] if share else planes[below]
        )
    return result
