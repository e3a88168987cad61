"""Translating nnU-Net's reader, normalisation and resampling settings into a `Preprocessing`.

Most of nnU-Net's readers keep a file's axis order, so a model only works on scans that are oriented
like its training scans. The model folder does not record that orientation, so it is taken from
`--orientation` or from masks found near the model.
"""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from segtrain.data.discovery.layouts import read_declaration, read_json
from segtrain.data.images import MAX_SUV
from segtrain.data.preprocessing import UNCLIPPED
from segtrain.errors import InputError
from segtrain.events import Note, OnEvent
from segtrain.geometry import AXES, axes_of
from segtrain.io import is_junk, read_scan
from segtrain.io.names import volume_suffix
from segtrain.nnunet.files import (
    RESTORE,
    Configuration,
    Fingerprint,
    Foreground,
    Plans,
    Resampling,
    read_file,
)
from segtrain.nnunet.resampling import MIN_STD
from segtrain.plan import (
    TRUE_READING,
    Channel,
    Interpolation,
    Modality,
    NnunetPreprocessing,
    Preprocessing,
    Scaling,
    TrainingRange,
)

AS_STORED = "stored"
SAMPLED_MASKS = 10

# The supported readers. All of them reverse a file's axes, from (i, j, k) to (k, j, i).
READERS = ("SimpleITKIO", "NibabelIO", "SimpleITKIOWithReorient", "NibabelIOWithReorient")
FIXED_SCALINGS = {
    "NoNormalization": UNCLIPPED,
    "RGBTo01Normalization": Scaling(low=0, high=255, mean=0, deviation=255),
}
NO_RESAMPLING = "no_resampling_hack"
FAT_HU = -100  # Labelled voxels below this suggest a CT.


def describe_preprocessing(
    plans: Plans,
    configuration: Configuration,
    folder: Path,
    orientation: str | None,
    on_event: OnEvent,
) -> Preprocessing:
    """Return the model's preprocessing. Raise if it has a custom part that cannot be reproduced."""
    path = folder / "plans.json"
    reader = plans.image_reader_writer
    if reader not in READERS:
        raise InputError(
            f"{path} reads scans with {reader}, and only the models of nnU-Net's NIfTI, NRRD and "
            f"MetaImage readers can be imported: {', '.join(READERS)}."
        )
    if configuration.preprocessor_name != "DefaultPreprocessor":
        raise _unsupported(path, "preprocessor", configuration.preprocessor_name)
    if plans.label_manager != "LabelManager":
        raise _unsupported(path, "label manager", plans.label_manager)

    image = _interpolation(
        configuration.resampling_fn_data, configuration.resampling_fn_data_kwargs, path
    )
    scores = _interpolation(
        configuration.resampling_fn_probabilities,
        configuration.resampling_fn_probabilities_kwargs,
        path,
    )
    if scores.order != 1 or scores.coarse_order > 1:
        order = max(scores.order, scores.coarse_order)
        raise _unsupported(path, "resampling of scores", f"of order {order}")
    spacing_mm = (None, *configuration.spacing)[-3:]
    channels = _channels(plans, configuration, folder)
    takes_suv = any(
        _is_suv(channel, plans.foregrounds.get(n)) for n, channel in enumerate(channels)
    )
    return Preprocessing(
        channels=channels,
        slice_axis="SI",
        spacing_mm=(None,) * 3 if configuration.resampling_fn_data == NO_RESAMPLING else spacing_mm,
        reading=TRUE_READING.replace(suv=takes_suv),
        nnunet=NnunetPreprocessing(
            file_axes=tuple(2 - axis for axis in plans.transpose_forward),
            orientation=_choose_orientation(plans, folder, orientation, on_event),
            reader="nibabel" if reader.startswith("Nibabel") else "itk",
            image=image,
            scores=scores,
        ),
    )


def describe_training_scans(plans: Plans, folder: Path, is_reoriented: bool) -> TrainingRange:
    """Return the range of the training scans, as far as the model folder records it.

    The intensities stay empty, because nnU-Net records them only for labelled voxels.
    """
    orientations = () if is_reoriented else _stored_orientations(plans, folder)
    known = TrainingRange(
        spacing_mm=((), ()), extent_mm=((), ()), intensity=(), orientations=orientations
    )
    with suppress(InputError):  # Predicting does not need the file.
        scans = read_file(Fingerprint, folder / "dataset_fingerprint.json")
        spacings_mm = np.array(scans.spacings)[:, plans.transpose_forward]
        shapes = np.array(scans.shapes_after_crop)[:, plans.transpose_forward]
        if shapes.shape == spacings_mm.shape:
            return known.replace(
                spacing_mm=_min_and_max(spacings_mm), extent_mm=_min_and_max(spacings_mm * shapes)
            )
    return known


def _min_and_max(values: np.typing.NDArray[np.float64]) -> tuple[tuple[float, ...], ...]:
    return tuple(tuple(end.round(3).tolist()) for end in (values.min(0), values.max(0)))


def _interpolation(function: str, arguments: Resampling, path: Path) -> Interpolation:
    separate_z = arguments.force_separate_z
    is_default = "force_separate_z" not in arguments.model_fields_set
    if function == "resample_torch_fornnunet" and is_default:
        separate_z = None  # The two functions have different defaults.
    ratio = {None: arguments.separate_z_anisotropy_threshold, True: 1.0, False: None}[separate_z]
    if function == "resample_data_or_seg_to_shape":
        return Interpolation(
            order=arguments.order, coarse_order=arguments.order_z, coarse_ratio=ratio
        )
    if function not in ("resample_torch_fornnunet", NO_RESAMPLING):
        raise _unsupported(path, "resampling", function)
    if (arguments.mode, arguments.aniso_axis_mode) != ("linear", "nearest-exact"):
        raise _unsupported(path, "resampling", f"{arguments.mode} and {arguments.aniso_axis_mode}")
    return Interpolation(order=1, coarse_ratio=ratio)


def _channels(plans: Plans, configuration: Configuration, folder: Path) -> tuple[Channel, ...]:
    path = folder / "plans.json"
    declared = read_declaration(folder / "dataset.json")
    schemes, masked = configuration.normalization_schemes, configuration.use_mask_for_norm
    if not 0 < len(declared.channels) == len(schemes) <= len(masked):
        raise InputError(
            f"{path} normalises {len(schemes)} channels, and the dataset.json beside it names "
            f"{len(declared.channels)}. Restore the files that nnU-Net wrote."
        )
    channels = []
    for number, (name, scheme) in enumerate(zip(declared.channels, schemes, strict=True)):
        foreground = plans.foregrounds.get(number)
        modality = declared.modalities[number] or _likely_modality(scheme, foreground)
        channel = Channel(name=name, modality=modality, scaling=FIXED_SCALINGS.get(scheme))
        if scheme == "CTNormalization":
            if foreground is None:
                raise InputError(f"{path} lacks the intensities of the channel {name}. {RESTORE}")
            channel = channel.replace(scaling=_ct_scaling(foreground))
        elif scheme == "ZScoreNormalization":
            channel = channel.replace(nonzero_only=bool(masked[number]))
        elif scheme == "RescaleTo01Normalization":
            channel = channel.replace(unit_range=True)
        elif scheme not in FIXED_SCALINGS:
            raise _unsupported(path, "normalisation", scheme)
        channels.append(channel)
    return tuple(channels)


def _is_suv(channel: Channel, foreground: Foreground | None) -> bool:
    """Whether a channel is SUV, by its name or by raw values that are too low for Bq/ml."""
    if "suv" in channel.name.casefold():
        return True
    is_raw = channel.scaling == UNCLIPPED
    return is_raw and foreground is not None and foreground.percentile_99_5 <= MAX_SUV


def _likely_modality(scheme: str, foreground: Foreground | None) -> Modality:
    is_low = foreground is not None and foreground.percentile_00_5 < FAT_HU
    return "ct" if scheme == "CTNormalization" or is_low else "mr"


def _ct_scaling(foreground: Foreground) -> Scaling:
    return Scaling(
        low=foreground.percentile_00_5,
        high=foreground.percentile_99_5,
        mean=foreground.mean,
        deviation=max(foreground.std, MIN_STD),
    )


def _unsupported(path: Path, part: str, name: str) -> InputError:
    return InputError(
        f"{path} names a custom {part}, {name}, which segtrain cannot reproduce. Only models with "
        f"nnU-Net's own {part} can be imported."
    )


def _choose_orientation(
    plans: Plans, folder: Path, requested: str | None, on_event: OnEvent
) -> str | None:
    """Return the axis codes to reorient scans to, or None with `--orientation stored`."""
    reader = plans.image_reader_writer
    codes = None if requested is None else _parse_orientation(requested)
    if reader.endswith("WithReorient"):
        if requested is not None and codes != "RAS":
            raise InputError(f"{reader} reorients every scan to RAS. Leave --orientation out.")
        return "RAS"
    if requested is not None:
        return codes
    orientations = _stored_orientations(plans, folder)
    if not orientations:
        raise InputError(
            f"{folder} does not say how its training scans were stored, and {reader} feeds a scan "
            "in the axis order of its file, so left and right could swap. Add --orientation with "
            "the axis codes of a training scan, such as LAS: nibabel.aff2axcodes gives them. To "
            f"feed each file as it is stored, as nnU-Net does, add --orientation {AS_STORED}."
        )
    how = "the training scans were" if len(orientations) == 1 else "most training scans were"
    on_event(Note(f"Scans will be reoriented to {orientations[0]}, as {how} stored."))
    return orientations[0]


def _parse_orientation(orientation: str) -> str | None:
    """Validate `--orientation`, and return its axis codes, or None for `stored`."""
    codes = orientation.strip().upper()
    if codes == AS_STORED.upper():
        return None
    if len(codes) != 3 or set(axes_of(codes)) != set(AXES):
        raise InputError(
            f"--orientation is {orientation!r}. Give the direction that each of a training "
            "scan's axes runs to, such as RAS or LPS: one of L and R, of A and P, and of S and I."
        )
    return codes


def _stored_orientations(plans: Plans, folder: Path) -> tuple[str, ...]:
    """Return the orientations of a sample of the training masks, the most common first."""
    counts: Counter[str] = Counter()
    for files in _mask_files(plans, folder):
        masks = [path for path in sorted(files) if volume_suffix(path) and not is_junk(path.name)]
        for path in masks[:: 1 + len(masks) // SAMPLED_MASKS]:
            with suppress(InputError):
                counts[read_scan(path).volume.grid.axis_codes] += 1
        if counts:
            break
    return tuple(codes for codes, _ in counts.most_common())


def _mask_files(plans: Plans, folder: Path) -> Iterator[Iterator[Path]]:
    """Yield the places to look for masks: the folds' predictions, then the data set's labels."""
    yield folder.glob("fold_*/validation/*")
    for name, masks in (("nnUNet_preprocessed", "gt_segmentations"), ("nnUNet_raw", "labelsTr")):
        for root in (folder.parent.parent.parent / name, os.environ.get(name)):
            if root and _is_same_data(Path(root, plans.dataset_name), folder):
                yield Path(root, plans.dataset_name, masks).glob("*")


def _is_same_data(data: Path, folder: Path) -> bool:
    """Compare dataset.json, since a downloaded model may share its name with another data set."""
    with suppress(InputError):
        return bool(read_json(data / "dataset.json") == read_json(folder / "dataset.json"))
    return False
