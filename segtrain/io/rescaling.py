"""Stored values to true ones, in the stored integers' own memory where they can hold them."""

from collections.abc import Sequence

import numpy as np

from segtrain.geometry import Array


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
