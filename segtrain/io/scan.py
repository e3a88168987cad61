"""The `Scan` and `Mask` types that every reader returns, and the helpers that readers share."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from segtrain.errors import InputError
from segtrain.geometry import Array, Volume
from segtrain.plan import Modality

MAX_VOXELS = 2**31
# Axes are treated as coplanar if the determinant of their unit vectors is below this.
MIN_AXIS_INDEPENDENCE = 1e-4
GZIP_MAGIC = b"\x1f\x8b"
# Converts an affine from LPS to RAS, or from RAS to LPS.
FLIP_LPS_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
RESAMPLED = "The mask is on another grid and was resampled."
UNKNOWN_ORIENTATION = (
    "The header gives no orientation, so left and right are unknown. Only its spacing is used."
)


@dataclass(frozen=True)
class TimeAxis:
    """The timing of the frames of a 4D scan."""

    step: float
    start: float = 0.0
    unit: Literal["msec", "unknown"] = "unknown"


@dataclass(frozen=True, eq=False)
class ScanSource:
    """The header data, other than the grid, that is needed to write a mask to match its scan."""

    time_axis: TimeAxis | None = field(default=None, kw_only=True)  # NIfTI keeps it in the header.

    @property
    def patient_digest(self) -> str | None:
        """A digest of the patient's ID, or None if the file has none."""
        return None

    @property
    def is_flat(self) -> bool:
        """Whether the file is 2D, as opposed to 3D with a third axis of length 1."""
        return False

    @property
    def value_step(self) -> float:
        """The quantisation step, if the file stores scaled integers. Otherwise 0."""
        return 0.0


@dataclass(frozen=True, eq=False)
class Scan:
    volume: Volume  # (channel, i, j, k)
    source: ScanSource
    modality: Modality | None = None
    warnings: tuple[str, ...] = ()
    units: tuple[str, ...] = ()  # one per channel; empty if the header gives none


@dataclass(frozen=True, eq=False)
class Segment:
    """One named class of a mask, such as a SEG segment or an RTSTRUCT ROI."""

    name: str
    number: int
    fill: Callable[[], NDArray[np.bool_]]  # rasterises it on the image's grid
    roi_type: str = ""  # its RT ROI Interpreted Type, if the file gives one
    algorithm: str | None = None  # the name (possibly "") of the algorithm that made it, if one did
    is_manual: bool = False  # the file says that a person annotated it
    label: str = ""  # a SEG's SegmentLabel; `name` may add a side or a type to it


@dataclass(frozen=True, eq=False)
class Mask:
    """A mask on its image's grid: either a label map in `values`, or named `segments`."""

    values: Volume | None = None
    segments: tuple[Segment, ...] = ()
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    names: tuple[tuple[int, str], ...] = ()  # (value, name) pairs, if the file names its values


def describe_shape(shape: Sequence[int]) -> str:
    return "x".join(str(size) for size in shape)


def check_size(path: Path, shape: Sequence[int]) -> None:
    if min(shape) < 1:
        raise damaged(path, f"its header gives a size of {describe_shape(shape)}")
    if math.prod(int(size) for size in shape[:3]) > MAX_VOXELS:
        raise InputError(
            f"{path} claims {describe_shape(shape)} voxels, over the limit of {MAX_VOXELS:,} per "
            "channel. If its header is right, crop or downsample the scan."
        )


def is_invertible(affine: Array) -> bool:
    if not np.isfinite(affine).all():
        return False
    axes = affine[:3, :3]
    scale = np.linalg.norm(axes, axis=0).prod()
    return bool(abs(np.linalg.det(axes)) > MIN_AXIS_INDEPENDENCE * scale)


def damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is damaged: {cause}. Copy or export it again.")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn an `OSError` or a `MemoryError` while reading `path` into an `InputError`."""
    try:
        yield
    except OSError as error:
        place, cause = error.filename or path, error.strerror or error
        raise InputError(f"cannot read {place}: {cause}. Check the path.") from error
    except MemoryError as error:
        raise InputError(
            f"{path} does not fit in this machine's memory. Crop or downsample it."
        ) from error


def rescaled(planes: Array, slopes: Sequence[float], intercepts: Sequence[float]) -> Array:
    """Return `planes[n] * slopes[n] + intercepts[n]`, as integers if exact and else as float32.

    To save memory, the result overwrites `planes` if it has the same item size.
    """
    unscaled = set(slopes) == {1} and set(intercepts) == {0}
    if unscaled and (planes.dtype.kind in "iu" or planes.dtype == np.float32):
        return planes
    dtype = _exact_integer_dtype(planes, slopes, intercepts) or np.dtype(np.float32)
    in_place = dtype.itemsize == planes.itemsize
    result = planes.view(dtype) if in_place else np.empty(planes.shape, dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        for n, (slope, intercept) in enumerate(zip(slopes, intercepts, strict=True)):
            if dtype.kind == "f":
                result[n] = planes[n] * np.float64(slope) + intercept
            else:
                # Intermediate values may wrap around, but the result fits and so is exact.
                result[n] *= np.int64(slope).astype(dtype)
                result[n] += np.int64(intercept).astype(dtype)
    return result


def _exact_integer_dtype(
    planes: Array, slopes: Sequence[float], intercepts: Sequence[float]
) -> np.dtype[np.integer] | None:
    """Return an integer type of the stored size that holds every rescaled value, or None."""
    if planes.dtype.kind not in "iu":
        return None
    if not all(float(n).is_integer() and abs(n) < 2**31 for n in (*slopes, *intercepts)):
        return None
    stored = np.stack([planes.min(axis=(1, 2)), planes.max(axis=(1, 2))]).astype(np.float64)
    extremes = stored * slopes + intercepts
    for kind in (planes.dtype.kind, "i", "u"):
        dtype = np.dtype(f"{kind}{planes.itemsize}")
        if np.iinfo(dtype).min <= extremes.min() and extremes.max() <= np.iinfo(dtype).max:
            return dtype
    return None
