"""Reading a mask onto its image's grid, from a file of any format or a folder of class files."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from segtrain.errors import InputError
from segtrain.files import name_key
from segtrain.geometry import AXES, Array, Grid, Orientation, Volume
from segtrain.io.dicom.sniffing import dicom_files
from segtrain.io.dicom.source import DicomSource, nearest
from segtrain.io.itk import ItkSource, at_itk_positions
from segtrain.io.names import mask_stem, split_selector
from segtrain.io.nifti import slabs
from segtrain.io.nrrd_segments import NrrdSegment, is_empty_segmentation, nrrd_segments
from segtrain.io.reading import is_scan, read_scan, volume_format
from segtrain.io.scan import RESAMPLED, Mask, Scan, ScanSource, Segment, describe_shape, reading
from segtrain.plan import Align

MAX_DISTINCT_VALUES = 255
# A mask with more values than this could be an 8-bit image, so its middle slices are tested.
FEW_VALUES = 64
MIN_RUN_VOXELS = 1.5
SAMPLE_SLICES = 16
MIN_SAMPLE_VOXELS = 5000
MAX_LABEL_VALUE = 2**32 - 1
NEGATIVE_IGNORE = 2**16 - 1  # the label that replaces a negative ignore value, such as -1
WHOLE_NUMBER_TOLERANCE = 0.01
MAX_LABEL_STEP = 0.9  # with a larger scale, any value is within half a step of a whole number
# Rounded direction cosines can move a far corner by up to this fraction of the scan's length.
ROUNDED_COSINE = 2e-3


def read_mask(
    path: Path,
    grid: Grid,
    source: ScanSource,
    align: Align = "world",
    ignore: int | None = None,
) -> Mask:
    """Read the mask of the image that has this grid and source.

    Labels must not be negative, except for `ignore`, which is returned as `as_label(ignore)`.
    """
    with reading(path):
        if not volume_format(path):
            from segtrain.io.dicom.annotations import read_annotation

            return read_annotation(*split_selector(path), grid, source)
        scan = read_scan(path)
        segments = nrrd_segments(scan)
        if is_empty_segmentation(scan):
            mask = Mask(Volume(np.zeros(grid.shape, np.uint8, order="F"), grid))
        elif segments and len(scan.volume.array) > 1:
            masks = []
            for array in scan.volume.array:
                layer = replace(scan, volume=Volume(array[None], scan.volume.grid))
                masks.append(_volume_mask(path, layer, grid, source, align, ignore))
            return _layered_mask(path, masks, segments, ignore)
        else:
            mask = _volume_mask(path, scan, grid, source, align, ignore)
    return replace(mask, names=tuple((segment.value, segment.name) for segment in segments))


def align_labels(
    path: Path, scan: Scan, grid: Grid, source: ScanSource, align: Align = "world"
) -> Mask:
    """Put a file's values on an image's grid by nearest neighbour, without validating them."""
    labels = Volume(scan.volume.array, _corrected_for_units(scan, grid, source))
    same = _same_voxels(labels, grid) if align == "world" else None
    if same is not None:
        return Mask(same, warnings=scan.warnings)
    by_slice = _on_uneven_slices(labels, grid, source, align)
    if by_slice is not None:
        return Mask(by_slice, notes=("The mask was matched to an uneven series slice by slice.",))
    if align == "index":
        return Mask(_by_index(path, labels, grid))
    _check_placement(path, labels.grid, grid)
    resampled = labels.resampled(grid, "nearest")
    warnings = scan.warnings
    annotated_ml = np.count_nonzero(labels.array) * labels.grid.voxel_ml
    kept_ml = np.count_nonzero(resampled.array) * resampled.grid.voxel_ml
    if kept_ml < annotated_ml / 2:
        share = "Under half" if kept_ml else "None"
        warnings += (f"{share} of the mask's labelled volume falls on a voxel of the image.",)
    return Mask(resampled, warnings=warnings, notes=(RESAMPLED,))


def class_files(path: Path) -> dict[str, Path]:
    """Map class names to files. The result is empty unless `path` is a folder without DICOM."""
    with reading(path):
        if not path.is_dir() or dicom_files(path, nested=False):
            return {}
        files = [file for file in sorted(path.iterdir()) if file.is_file() and is_scan(file)]
    by_key: dict[str, Path] = {}
    for file in files:
        other = by_key.setdefault(name_key(class_name(file)), file)
        if other != file:
            raise InputError(
                f"{path} has two files of one class, {other.name} and {file.name}. "
                "Move the older one out."
            )
    return {class_name(file): file for file in files}


def class_name(file: Path) -> str:
    """Return a class file's stem: "liver" for liver.nii.gz and for liver.nii.seg.nrrd."""
    return mask_stem(file).removesuffix(".seg")


def read_class_files(files: Mapping[str, Path], grid: Grid, source: ScanSource) -> Mask:
    """Read a segment from each file. To save memory, `Segment.fill` reads its file again."""

    def fill(file: Path) -> NDArray[np.bool_]:
        values = read_mask(file, grid, source).values
        assert values is not None
        return np.asarray(values.array != 0)

    warnings: list[str] = []
    notes: list[str] = []
    for file in files.values():
        mask = read_mask(file, grid, source)
        array = mask.values.array if mask.values else None
        if array is None or array.min(where=array > 0, initial=array.max()) != array.max():
            raise InputError(
                f"{file} holds several classes, and a folder is read as one scan's mask with a "
                "file for each class. Convert that file by itself."
            )
        warnings += [f"{file.name}: {warning}" for warning in mask.warnings]
        notes += mask.notes
    segments = (Segment(name, n, partial(fill, files[name])) for n, name in enumerate(files, 1))
    return Mask(None, tuple(segments), tuple(warnings), tuple(dict.fromkeys(notes)))


def as_label(ignore: int | None) -> int | None:
    """Return the value that `read_mask` gives to ignored voxels."""
    return NEGATIVE_IGNORE if ignore is not None and ignore < 0 else ignore


def holds_labels(scan: Scan) -> bool:
    """Whether `read_mask` would accept this file's values as labels."""
    try:
        _distinct_values(Path(), scan.volume.array[0], _tolerance(scan))
    except InputError:
        return False
    return len(scan.volume.array) == 1 or bool(nrrd_segments(scan))


def is_label_map(scan: Scan) -> bool:
    """Whether the values are integers that form regions, even if `read_mask` would reject them."""
    array = scan.volume.array
    values, voxels = np.unique(array, return_counts=True)
    finite = values[np.isfinite(values)]
    if not (np.abs(finite - np.rint(finite)) <= _tolerance(scan)).all():
        return False
    if len(values) <= FEW_VALUES:
        return True
    # In an image, neighbours usually differ, so most values occur in runs of a single voxel.
    flat = array.ravel(order="K")
    runs = np.unique(flat[np.append(True, flat[1:] != flat[:-1])], return_counts=True)[1]
    return bool(np.median(voxels / runs) >= MIN_RUN_VOXELS)


def _layered_mask(
    path: Path, layers: Sequence[Mask], segments: Sequence[NrrdSegment], ignore: int | None
) -> Mask:
    """Combine a NRRD's layers into named segments. An unlisted value N becomes `class_N`."""
    arrays = [layer.values.array for layer in layers if layer.values]
    if ignore is not None and any((array == as_label(ignore)).any() for array in arrays):
        raise InputError(
            f"{path} has layers, each numbered by itself, so data.ignore: {ignore} could mean any "
            "segment. Save it with no overlap, or leave data.ignore out."
        )
    listed = {(segment.layer, segment.value) for segment in segments}
    unlisted = [
        NrrdSegment(f"class_{value}", layer, value)
        for layer, array in enumerate(arrays)
        for value in map(int, _distinct_values(path, array, 0)[1:])
        if (layer, value) not in listed
    ]
    return Mask(
        segments=tuple(
            Segment(entry.name, entry.value, partial(np.equal, arrays[entry.layer], entry.value))
            for entry in (*segments, *unlisted)
        ),
        warnings=tuple(dict.fromkeys(warning for layer in layers for warning in layer.warnings)),
        notes=layers[0].notes,
    )


def _volume_mask(
    path: Path, scan: Scan, grid: Grid, source: ScanSource, align: Align, ignore: int | None
) -> Mask:
    array, tolerance = scan.volume.array, _tolerance(scan)
    if ignore is not None and ignore < 0:
        is_ignored = (array >= ignore - tolerance) & (array <= ignore + tolerance)
        array = np.where(is_ignored, np.uint16(NEGATIVE_IGNORE), array)
    labels = Volume(_label_values(path, array, tolerance), scan.volume.grid)
    return align_labels(path, replace(scan, volume=labels), grid, source, align)


def _tolerance(scan: Scan) -> float:
    """Return how far a label may be from an integer, allowing for the file's quantisation."""
    step = scan.source.value_step
    return WHOLE_NUMBER_TOLERANCE + (step / 2 if step < MAX_LABEL_STEP else 0)


def _corrected_for_units(mask: Scan, grid: Grid, source: ScanSource) -> Grid:
    """Return the mask's grid, read in the image's unit if that fits the image's voxel size better.

    Tools that ignore units copy an image's positions into the mask's header without the unit.
    """

    def unit_mm(header: ScanSource) -> Array:
        to_mm = header.to_mm if isinstance(header, ItkSource) else None
        return np.ones(3) if to_mm is None else np.abs(to_mm)

    if isinstance(source, ItkSource) and source.to_mm is None:
        mask = at_itk_positions(mask)
    stated = mask.volume.grid
    scale = np.diag([*(unit_mm(source) / unit_mm(mask.source)), 1])
    in_image_unit = Grid(stated.shape, scale @ stated.affine)
    return min(stated, in_image_unit, key=lambda g: abs(np.log(g.voxel_ml / grid.voxel_ml)))


def _label_values(path: Path, channels: Array, tolerance: float) -> Array:
    """Validate a one-channel image as labels, and return it in the smallest unsigned type."""
    if len(channels) > 1:
        raise InputError(
            f"{path} has {len(channels)} channels, but a mask has one. "
            "Save one label map, or a file for each class."
        )
    array: Array = channels[0]
    dtype = np.min_scalar_type(int(_distinct_values(path, array, tolerance).max()))
    if array.dtype.kind == "f":
        np.rint(array, out=array)
    return array.astype(dtype, copy=False)


def _distinct_values(path: Path, array: Array, tolerance: float) -> Array:
    """Return the sorted labels, always including 0. Raise if a value cannot be a label."""
    remedy = "Check that it is the mask and not an image, and that it was never interpolated."
    distinct = np.zeros(1)
    for slab in slabs(array):
        flat = slab.ravel(order="K")
        # Masks are long runs of one value, so sorting only the ends of the runs is much faster.
        found = np.unique(np.append(flat[:-1][flat[:-1] != flat[1:]], flat[-1])).astype(np.float64)
        whole = np.rint(found)
        with np.errstate(invalid="ignore"):
            valid = np.abs(found - whole) <= tolerance
        valid &= (whole >= 0) & (whole <= MAX_LABEL_VALUE)
        if not valid.all():
            has_one_negative = whole[0] < 0 <= whole[1:].min(initial=0)
            if has_one_negative and abs(whole - found)[0] <= tolerance:
                remedy = (
                    f"If it marks voxels that were not labelled, set data.ignore: {whole[0]:g}."
                )
            raise InputError(
                f"{path} holds the value {found[~valid][0]:g}, but labels are whole numbers "
                f"from 0 up. {remedy}"
            )
        distinct = np.union1d(distinct, whole)
        if len(distinct) > MAX_DISTINCT_VALUES:
            raise InputError(
                f"{path} holds over {MAX_DISTINCT_VALUES} different values, too many for a mask. "
                f"{remedy}"
            )
    if len(distinct) > FEW_VALUES and _looks_like_image(array):
        raise InputError(
            f"{path} holds {len(distinct)} values that shade into one another as an image's do. "
            f"{remedy}"
        )
    return distinct


def _looks_like_image(array: Array) -> bool:
    """Tell an 8-bit image from an atlas: in an image, most neighbours differ, but only slightly."""
    middle = array.shape[2] // 2
    sample = array[:, :, max(0, middle - SAMPLE_SLICES // 2) :][:, :, :SAMPLE_SLICES]
    labelled = (sample[:-1] > 0) & (sample[1:] > 0)
    values, following = (part[labelled].astype(np.float32) for part in (sample[:-1], sample[1:]))
    if len(values) < MIN_SAMPLE_VOXELS:
        return False
    steps = np.abs(values - following)
    return bool((steps >= 0.5).mean() > 0.6 and steps.mean() < 0.7 * values.std())


def _by_index(path: Path, labels: Volume, grid: Grid) -> Volume:
    if labels.grid.shape != grid.shape:
        raise InputError(
            f"{path} has {describe_shape(labels.grid.shape)} voxels and its image has "
            f"{describe_shape(grid.shape)}, so they cannot be matched by index. "
            "Set data.align: world, or export the mask on the image's grid."
        )
    return Volume(labels.array, grid)


def _same_voxels(labels: Volume, grid: Grid) -> Volume | None:
    """Return a view on `grid` if the grids differ only in axis order and rounding, or else None."""
    reoriented = labels.oriented(AXES)
    orientation = Orientation.towards(grid, AXES)
    target = orientation.apply_to_grid(grid)
    if reoriented.grid.shape != target.shape:
        return None
    moved = target.to_index(reoriented.grid.corners_mm()) - target.to_index(target.corners_mm())
    drift_voxels = np.abs(moved).max(axis=1)
    if drift_voxels.min() >= 0.5 or drift_voxels.max() >= 0.5 + ROUNDED_COSINE * max(grid.shape):
        return None
    return Volume(orientation.undo(reoriented.array), grid)


def _on_uneven_slices(labels: Volume, grid: Grid, source: ScanSource, align: str) -> Volume | None:
    """Place a mask that has one plane per original slice of an unevenly spaced series.

    Annotation tools spread such slices evenly from the first to the last, so the mask's affine is
    wrong for the slices between. Returns None for any other mask.
    """
    if not isinstance(source, DicomSource) or source.is_even:
        return None
    count = len(source.slices)
    stretch = np.diag([1, 1, source.slice_k[-1] / (count - 1), 1])
    averaged = Grid((*grid.shape[:2], count), grid.affine @ stretch)
    planes = _same_voxels(labels, averaged) if align == "world" else labels
    if planes is None or planes.grid.shape != averaged.shape:
        return None
    return Volume(planes.array[..., nearest(np.arange(grid.shape[2]), source.slice_k)], grid)


def _check_placement(path: Path, mask_grid: Grid, grid: Grid) -> None:
    """Raise if the grids suggest that the mask's geometry is wrong, so resampling would be too."""
    places = f"The mask has {_describe(mask_grid)}; the image has {_describe(grid)}."
    if mask_grid.shape == grid.shape:
        raise InputError(
            f"{path} has its image's shape but another affine. {places} If it was saved without "
            "its geometry, set data.align: index to match the voxels one to one."
        )
    ras_shapes = {Orientation.towards(g, AXES).apply_to_grid(g).shape for g in (mask_grid, grid)}
    if sorted(mask_grid.shape) == sorted(grid.shape) and len(ras_shapes) > 1:
        raise InputError(
            f"{path} has its image's shape in another axis order, and an affine that does not say "
            f"so. {places} Save it in the image's axis order, with the image's affine."
        )
    if not mask_grid.overlaps(grid):
        raise InputError(
            f"{path} does not overlap its image in patient space. {places} "
            "Check that the two belong together."
        )


def _describe(grid: Grid) -> str:
    spacing = "x".join(f"{step:.3g}" for step in grid.spacing_mm)
    centre = ", ".join(f"{position:.1f}" for position in grid.corners_mm().mean(axis=0))
    return f"{describe_shape(grid.shape)} voxels of {spacing} mm around ({centre})"
