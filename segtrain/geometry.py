"""Where voxels are: grids in RAS millimetres, and arrays that lie on them."""

import itertools
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
Shape = tuple[int, int, int]
Axis = Literal["LR", "AP", "SI"]
AXES: tuple[Axis, Axis, Axis] = ("LR", "AP", "SI")
DIRECTIONS = ("LR", "PA", "IS")  # of each of these axes: backwards, then forwards

# Headers round positions, so two grids are the same if no voxel centre moves by more than this.
SAME_GRID_VOXELS = 0.02
# Spacings within this ratio are equal when the slice axis is chosen.
ISOTROPIC_RATIO = 1.1


def rounded_mm(lengths_mm: ArrayLike, decimals: int) -> NDArray[np.float64]:
    """Round to `decimals` places, or to that many significant digits if that keeps more."""
    lengths = np.asarray(lengths_mm, np.float64)
    scale = 10 ** np.maximum(0, -1 - np.floor(np.log10(lengths)))
    return np.asarray(np.round(lengths * scale, decimals) / scale)


@dataclass(frozen=True, eq=False)
class Grid:
    """A shape, and the 4x4 affine that takes a voxel index to its centre in RAS millimetres."""

    shape: Shape
    affine: NDArray[np.float64]
    reader_spacing: tuple[float, ...] | None = None  # as an imported nnU-Net's reader sees it

    def __post_init__(self) -> None:
        affine = np.array(self.affine, dtype=np.float64)
        affine.flags.writeable = False
        object.__setattr__(self, "affine", affine)
        object.__setattr__(self, "shape", tuple(int(size) for size in self.shape))

    @property
    def spacing_mm(self) -> NDArray[np.float64]:
        return np.asarray(np.linalg.norm(self.affine[:3, :3], axis=0))

    @property
    def voxel_ml(self) -> float:
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000

    def to_world(self, indices: ArrayLike) -> NDArray[np.float64]:
        """Voxel indices (..., 3) as RAS millimetres."""
        return np.asarray(np.asarray(indices) @ self.affine[:3, :3].T + self.affine[:3, 3])

    def to_index(self, points_mm: ArrayLike) -> NDArray[np.float64]:
        """RAS millimetres (..., 3) as fractional voxel indices."""
        offsets = np.asarray(points_mm) - self.affine[:3, 3]
        return np.asarray(offsets @ np.linalg.inv(self.affine[:3, :3]).T)

    def corners_mm(self, margin_voxels: float = 0.0) -> NDArray[np.float64]:
        """The eight corner voxels' centres, moved outwards by a margin."""
        ends = [(-margin_voxels, size - 1 + margin_voxels) for size in self.shape]
        return self.to_world(list(itertools.product(*ends)))

    def matches(self, other: "Grid") -> bool:
        if self.shape != other.shape:
            return False
        moved = self.to_index(other.corners_mm()) - self.to_index(self.corners_mm())
        return bool(np.abs(moved).max() <= SAME_GRID_VOXELS)

    def overlaps(self, other: "Grid") -> bool:
        """Whether the grids overlap. They do not if a face of either one separates them."""
        for one, two in ((self, other), (other, self)):
            corners = one.to_index(two.corners_mm(0.5))
            below, above = corners.max(0) <= -0.5, corners.min(0) >= np.array(one.shape) - 0.5
            if below.any() or above.any():
                return False
        return True

    def anatomical_axes(self) -> tuple[int, ...]:
        """For each array axis, the RAS axis (0, 1 or 2) that it runs most nearly along."""
        cosines = np.round(self.affine[:3, :3] / self.spacing_mm, 4)
        # At 45 degrees two choices fit equally well. The directions settle it, not the file order.
        unsigned = [max(tuple(column), tuple(-column)) for column in cosines.T]

        def fit(columns: tuple[int, ...]) -> tuple[float, list[Any]]:
            closeness = np.prod(np.abs(cosines[range(3), columns]))
            return round(float(closeness), 6), [unsigned[column] for column in columns]

        columns = max(itertools.permutations(range(3)), key=fit)
        return tuple(columns.index(axis) for axis in range(3))

    @property
    def axis_codes(self) -> str:
        """The directions in which the array's axes point, such as `LPS`."""
        axes = enumerate(self.anatomical_axes())
        return "".join(DIRECTIONS[ras][int(self.affine[ras, n] > 0)] for n, ras in axes)

    def slice_axis(self, preferred: Axis = "SI") -> Axis:
        """The anatomical axis with the coarsest spacing, or `preferred` if it is as coarse."""
        coarse = self.coarsest_axes()
        return preferred if preferred in coarse else coarse[-1]

    def coarsest_axes(self) -> list[Axis]:
        spacing = rounded_mm(self.spacing_mm[np.argsort(self.anatomical_axes())], 4)
        return [AXES[a] for a in range(3) if spacing[a] * ISOTROPIC_RATIO >= spacing.max()]


@dataclass(frozen=True)
class Orientation:
    """A permutation and flips of the last three axes. It moves no voxel in patient space."""

    order: tuple[int, ...]
    flipped: tuple[int, ...]

    @classmethod
    def towards(cls, grid: Grid, axes: tuple[Axis, ...]) -> Self:
        """The orientation whose axes run along `axes`, each towards R, A or S."""
        wanted = [AXES.index(axis) for axis in axes]
        order = tuple(grid.anatomical_axes().index(axis) for axis in wanted)
        return cls(order, tuple(n for n in range(3) if grid.affine[wanted[n], order[n]] < 0))

    @classmethod
    def to_codes(cls, grid: Grid, codes: str) -> Self:
        """The orientation whose axes point in these directions, such as `SPL`."""
        order = tuple(grid.anatomical_axes().index(AXES.index(axis)) for axis in axes_of(codes))
        return cls(order, tuple(n for n in range(3) if grid.axis_codes[order[n]] != codes[n]))

    def apply(self, array: Array) -> Array:
        """A view of `array` in this orientation."""
        moved = np.moveaxis(array, [axis - 3 for axis in self.order], [-3, -2, -1])
        return np.flip(moved, tuple(axis - 3 for axis in self.flipped))

    def undo(self, array: Array) -> Array:
        unflipped = np.flip(array, tuple(axis - 3 for axis in self.flipped))
        return np.moveaxis(unflipped, [-3, -2, -1], [axis - 3 for axis in self.order])

    def apply_to_grid(self, grid: Grid) -> Grid:
        i, j, k = (grid.shape[axis] for axis in self.order)
        affine = grid.affine[:, [*self.order, 3]]
        for axis in self.flipped:
            affine[:, 3] += affine[:, axis] * ((i, j, k)[axis] - 1)
            affine[:, axis] *= -1
        return Grid((i, j, k), affine)


def axes_of(codes: str) -> tuple[Axis, ...]:
    """The anatomical axes that directions such as `SPL` lie along."""
    return tuple(axis for letter in codes for axis in AXES if letter in axis)


def working_axes(slice_axis: Axis) -> tuple[Axis, ...]:
    """The anatomical axes of a working array: (slice, row, column)."""
    column, row = (axis for axis in AXES if axis != slice_axis)
    return slice_axis, row, column


@dataclass(frozen=True, eq=False)
class Volume:
    """An array whose last three axes lie on a grid. An image has its channels in front."""

    array: Array
    grid: Grid

    def __post_init__(self) -> None:
        if self.array.shape[-3:] != self.grid.shape:
            raise ValueError(f"an array of {self.array.shape} on a grid of {self.grid.shape}")

    def oriented(self, axes: tuple[Axis, ...]) -> "Volume":
        orientation = Orientation.towards(self.grid, axes)
        return Volume(orientation.apply(self.array), orientation.apply_to_grid(self.grid))

    def reordered_like(self, grid: Grid) -> "Volume | None":
        """Return a view on `grid`, or None if it is not this grid with axes swapped or flipped."""
        ras = self.oriented(AXES)
        orientation = Orientation.towards(grid, AXES)
        if not ras.grid.matches(orientation.apply_to_grid(grid)):
            return None
        return Volume(orientation.undo(ras.array), grid)

    def resampled(
        self, grid: Grid, method: Literal["nearest", "linear"], outside: float = 0
    ) -> "Volume":
        """The values at `grid`'s voxel centres in patient space."""
        from scipy import ndimage

        reordered = self.reordered_like(grid)
        if reordered is not None:
            return reordered
        # Reorienting first makes nearest-neighbour ties independent of the file's axis order.
        ras = self.oriented(AXES)
        matrix = np.round(np.linalg.inv(ras.grid.affine) @ grid.affine, 9)
        if method == "nearest":
            matrix[:3, 3] += 1e-4
        dtype = self.array.dtype if method == "nearest" else np.float32
        result = np.empty(self.array.shape[:-3] + grid.shape, dtype)
        for channel in np.ndindex(self.array.shape[:-3]):
            ndimage.affine_transform(
                ras.array[channel],
                matrix,
                output=result[channel],
                order=0 if method == "nearest" else 1,
                mode="grid-constant",
                cval=outside,
            )
        return Volume(result, grid)
