"""What reading gives, whatever the format, and the checks that every reader shares.

Stored values to true ones, in the stored integers' own memory where they can hold them.
"""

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
# Axes closer to one plane than this determinant of their unit vectors span no volume.
MIN_AXIS_INDEPENDENCE = 1e-4
# Takes an affine from LPS to RAS, and back.
FLIP_LPS_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
RESAMPLED = "The mask is on another grid and was resampled."
UNKNOWN_ORIENTATION = (
    "The header gives no orientation, so left and right are unknown. Only its spacing is used."
)


@dataclass(frozen=True)
class TimeAxis:
    """When the frames of a 4D scan were taken."""

    step: float
    start: float = 0.0
    unit: Literal["msec", "unknown"] = "unknown"


@dataclass(frozen=True, eq=False)
class ScanSource:
    """What a mask needs, beside the grid, to be written like its scan. It holds no voxels."""

    time_axis: TimeAxis | None = field(default=None, kw_only=True)  # A NIfTI header has its own.

    @property
    def patient_digest(self) -> str | None:
        """The same for two scans of one patient, where the format says who that is."""
        return None

    @property
    def is_flat(self) -> bool:
        """Whether the file has two dimensions, and not a third of length 1."""
        return False

    @property
    def value_step(self) -> float:
        """The step between the values that the file can hold, if it stores scaled integers."""
        return 0.0


@dataclass(frozen=True, eq=False)
class Scan:
    volume: Volume  # (channel, i, j, k)
    source: ScanSource
    modality: Modality | None = None
    warnings: tuple[str, ...] = ()
    units: tuple[str, ...] = ()  # by channel; empty where the header does not say


@dataclass(frozen=True, eq=False)
class Segment:
    """A SEG segment or an RTSTRUCT ROI. `fill` draws it on the image's grid."""

    name: str
    number: int
    fill: Callable[[], NDArray[np.bool_]]
    roi_type: str = ""  # where the file says
    algorithm: str | None = None  # its name, which may be empty, if the file says that one drew it
    is_manual: bool = False  # the file says that a person drew it
    label: str = ""  # a SEG's own, to which the name may add a side or a type


@dataclass(frozen=True, eq=False)
class Mask:
    """Label values on the image's grid, or else named segments."""

    values: Volume | None = None
    segments: tuple[Segment, ...] = ()
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    names: tuple[tuple[int, str], ...] = ()  # of the values, where the file gives any


def describe_shape(shape: Sequence[int]) -> str:
    return "x".join(str(size) for size in shape)


def check_size(path: Path, shape: Sequence[int]) -> None:
    if min(shape) < 1:
        raise damaged(path, f"its header gives a size of {describe_shape(shape)}")
    if math.prod(int(size) for size in shape[:3]) > MAX_VOXELS:
        raise InputError(
            f"{path} claims {describe_shape(shape)} voxels, over the limit of {MAX_VOXELS:,} a "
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
    """Turn the system's failures to read `path` into messages."""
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
    """`planes[n] * slopes[n] + intercepts[n]`, as integers or float32. It consumes `planes`."""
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
                # The steps may wrap around, but the result fits, so it is exact.
                result[n] *= np.int64(slope).astype(dtype)
                result[n] += np.int64(intercept).astype(dtype)
    return result


def _exact_integer_dtype(
    planes: Array, slopes: Sequence[float], intercepts: Sequence[float]
) -> np.dtype[np.integer] | None:
    if planes.dtype.kind not in "iu":
        return None
    if not all(float(n).is_integer() and abs(n) < 2**31 for n in (*slopes, *intercepts)):
        return None
    stored = np.stack([planes.min(axis=(1, 2)), planes.max(axis=(1, 2))]).astype(np.float64)
    ends = stored * slopes + intercepts
    for kind in (planes.dtype.kind, "i", "u"):
        dtype = np.dtype(f"{kind}{planes.itemsize}")
        if np.iinfo(dtype).min <= ends.min() and ends.max() <= np.iinfo(dtype).max:
            return dtype
    return None
