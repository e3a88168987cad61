"""Ways to corrupt a label map in RAS order, for benchmarks.odd_masks and benchmarks.audit."""

import numpy as np
from scipy import ndimage

from segtrain.geometry import AXES, Array

KINDS = ("swapped", "flipped", "shifted", "missing", "resized", "slices")


def swapped(codes: Array, one: int, other: int) -> Array:
    return np.where(codes == one, other, np.where(codes == other, one, codes))


def replaced(codes: Array, one: int, mask: Array) -> Array:
    """Replace the class `one` with `mask`, leaving background where it was."""
    return np.where(mask, one, codes * (codes != one))


def resized(codes: Array, one: int, voxels: int) -> Array:
    """Dilate the class `one`, or erode it if `voxels` is negative."""
    change = ndimage.binary_dilation if voxels > 0 else ndimage.binary_erosion
    return replaced(codes, one, change(codes == one, iterations=abs(voxels)))


def corrupt(codes: Array, kind: str, random: np.random.Generator) -> tuple[Array, str, str]:
    """Return the corrupted codes, what was done, and how the audit's reason should start."""
    one, *others = random.permutation(np.flatnonzero(np.bincount(codes.ravel())[1:]) + 1)
    mask, axis, either = codes == one, int(random.integers(3)), bool(random.integers(2))
    if kind == "swapped":
        return swapped(codes, one, others[0]), "two classes swapped", "swapped"
    if kind == "flipped":
        return np.flip(codes, axis), f"flipped along {AXES[axis]}", f"flipped along {AXES[axis]}"
    if kind == "shifted":
        voxels = int(random.choice([-4, -3, -2, 2, 3, 4]))
        moved = np.roll(codes, voxels, axis)
        corrupted = moved if either else replaced(codes, one, moved == one)
        return corrupted, f"{'all' if either else 'one class'} shifted by {abs(voxels)}", "shifted"
    if kind == "missing":
        return codes * ~mask, "one class dropped", "missing"
    if kind == "resized":
        voxels = int(random.integers(1, 3))
        if either:
            return resized(codes, one, voxels), f"one class dilated by {voxels}", "too large"
        corrupted = resized(codes, one, -voxels)
        words = "too small" if (corrupted == one).any() else "missing"
        return corrupted, f"one class eroded by {voxels}", words
    slices = np.flatnonzero(mask.any(axis=(0, 1)))
    count = max(len(slices) // 3, 1)
    first = random.integers(len(slices) - count + 1)
    mask[..., slices[1::2] if either else slices[first : first + count]] = False
    what = "every other slice" if either else "a third of the slices"
    return replaced(codes, one, mask), f"{what} of one class left out", "slices left out"
