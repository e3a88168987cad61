"""How a model's training scans were stored, and so which way round its network takes a scan.

What a model's reader and preprocessor did to a scan, and what its training scans were like.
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
    read,
)
from segtrain.nnunet.resampling import LEAST_DEVIATION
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
MASKS_LOOKED_AT = 10

# All of them reverse a file's axes.
READERS = ("SimpleITKIO", "NibabelIO", "SimpleITKIOWithReorient", "NibabelIOWithReorient")
FIXED_SCALINGS = {
    "NoNormalization": UNCLIPPED,
    "RGBTo01Normalization": Scaling(low=0, high=255, mean=0, deviation=255),
}
NO_RESAMPLING = "no_resampling_hack"
FAT_HU = -100  # Little but a CT has labelled voxels as low as this.


def find_orientation(
    plans: Plans, folder: Path, given: str | None, on_event: OnEvent
) -> str | None:
    """What scans are reoriented to. None, which must be asked for, keeps each file's own order."""
    reader, codes = plans.image_reader_writer, None if given is None else _checked(given)
    if reader.endswith("WithReorient"):
        if given is not None and codes != "RAS":
            raise InputError(f"{reader} has turned every scan to RAS. Leave --orientation out.")
        return "RAS"
    if given is not None:
        return codes
    found = stored_orientations(plans, folder)
    if not found:
        raise InputError(
            f"{folder} does not say how its training scans were stored, and {reader} feeds a scan "
            "in the axis order of its file, so left and right could swap. Add --orientation with "
            "the axis codes of a training scan, such as LAS: nibabel.aff2axcodes gives them. To "
            f"feed each file as it is stored, as nnU-Net does, add --orientation {AS_STORED}."
        )
    how = "the training scans were" if len(found) == 1 else "most training scans were"
    on_event(Note(f"Scans will be reoriented to {found[0]}, as {how} stored."))
    return found[0]


def _checked(orientation: str) -> str | None:
    codes = orientation.strip().upper()
    if codes == AS_STORED.upper():
        return None
    if len(codes) != 3 or set(axes_of(codes)) != set(AXES):
        raise InputError(
            f"--orientation is {orientation!r}. Give the direction that each of a training "
            "scan's axes runs to, such as RAS or LPS: one of L and R, of A and P, and of S and I."
        )
    return codes


def stored_orientations(plans: Plans, folder: Path) -> tuple[str, ...]:
    """Those of the training scans' masks, the commonest first. Empty if no mask is found."""
    found: Counter[str] = Counter()
    for files in _mask_files(plans, folder):
        masks = [path for path in sorted(files) if volume_suffix(path) and not is_junk(path.name)]
        for path in masks[:: 1 + len(masks) // MASKS_LOOKED_AT]:
            with suppress(InputError):
                found[read_scan(path).volume.grid.axis_codes] += 1
        if found:
            break
    return tuple(codes for codes, _ in found.most_common())


def _mask_files(plans: Plans, folder: Path) -> Iterator[Iterator[Path]]:
    """nnU-Net's own masks in the folds, then the data set's, wherever nnU-Net would keep it."""
    yield folder.glob("fold_*/validation/*")
    for home, masks in (("nnUNet_preprocessed", "gt_segmentations"), ("nnUNet_raw", "labelsTr")):
        for root in (folder.parent.parent.parent / home, os.environ.get(home)):
            if root and _is_same_data(Path(root, plans.dataset_name), folder):
                yield Path(root, plans.dataset_name, masks).glob("*")


def _is_same_data(data: Path, folder: Path) -> bool:
    """A downloaded model may share its data set's name with other data of the user's."""
    with suppress(InputError):
        return bool(read_json(data / "dataset.json") == read_json(folder / "dataset.json"))
    return False


def describe_preprocessing(
    plans: Plans,
    configuration: Configuration,
    folder: Path,
    orientation: str | None,
    on_event: OnEvent,
) -> Preprocessing:
    path, reader = folder / "plans.json", plans.image_reader_writer
    if reader not in READERS:
        raise InputError(
            f"{path} reads scans with {reader}, and only the models of nnU-Net's NIfTI, NRRD and "
            f"MetaImage readers can be imported: {', '.join(READERS)}."
        )
    if configuration.preprocessor_name != "DefaultPreprocessor":
        raise _custom(path, "preprocessor", configuration.preprocessor_name)
    if plans.label_manager != "LabelManager":
        raise _custom(path, "label manager", plans.label_manager)

    image = _interpolation(
        configuration.resampling_fn_data, configuration.resampling_fn_data_kwargs, path
    )
    scores = _interpolation(
        configuration.resampling_fn_probabilities,
        configuration.resampling_fn_probabilities_kwargs,
        path,
    )
    if scores.order != 1 or scores.coarse_order > 1:
        raise _custom(
            path, "resampling of scores", f"of order {max(scores.order, scores.coarse_order)}"
        )
    spacing_mm = (None, *configuration.spacing)[-3:]
    channels = _channels(plans, configuration, folder)
    takes_suv = any(_is_suv(own, plans.foregrounds.get(n)) for n, own in enumerate(channels))
    return Preprocessing(
        channels=channels,
        slice_axis="SI",
        spacing_mm=(None,) * 3 if configuration.resampling_fn_data == NO_RESAMPLING else spacing_mm,
        reading=TRUE_READING.replace(suv=takes_suv),
        nnunet=NnunetPreprocessing(
            file_axes=tuple(2 - axis for axis in plans.transpose_forward),
            orientation=find_orientation(plans, folder, orientation, on_event),
            reader="nibabel" if reader.startswith("Nibabel") else "itk",
            image=image,
            scores=scores,
        ),
    )


def _interpolation(function: str, arguments: Resampling, path: Path) -> Interpolation:
    by_ratio = arguments.separate_z_anisotropy_threshold
    if (
        function == "resample_torch_fornnunet"
        and "force_separate_z" not in arguments.model_fields_set
    ):
        arguments = arguments.model_copy(update={"force_separate_z": None})
    ratio = {None: by_ratio, True: 1.0, False: None}[arguments.force_separate_z]
    if function == "resample_data_or_seg_to_shape":
        return Interpolation(
            order=arguments.order, coarse_order=arguments.order_z, coarse_ratio=ratio
        )
    if function not in ("resample_torch_fornnunet", NO_RESAMPLING):
        raise _custom(path, "resampling", function)
    if (arguments.mode, arguments.aniso_axis_mode) != ("linear", "nearest-exact"):
        raise _custom(path, "resampling", f"{arguments.mode} and {arguments.aniso_axis_mode}")
    return Interpolation(order=1, coarse_ratio=ratio)


def _channels(plans: Plans, configuration: Configuration, folder: Path) -> tuple[Channel, ...]:
    path, declared = folder / "plans.json", read_declaration(folder / "dataset.json")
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
            channel = channel.replace(scaling=_clipped(foreground))
        elif scheme == "ZScoreNormalization":
            channel = channel.replace(nonzero_only=bool(masked[number]))
        elif scheme == "RescaleTo01Normalization":
            channel = channel.replace(unit_range=True)
        elif scheme not in FIXED_SCALINGS:
            raise _custom(path, "normalisation", scheme)
        channels.append(channel)
    return tuple(channels)


def _is_suv(channel: Channel, foreground: Foreground | None) -> bool:
    """By its name, or by values that reach the network as they are and are too low for Bq/ml."""
    if "suv" in channel.name.casefold():
        return True
    is_raw = channel.scaling == UNCLIPPED
    return is_raw and foreground is not None and foreground.percentile_99_5 <= MAX_SUV


def _likely_modality(scheme: str, foreground: Foreground | None) -> Modality:
    is_low = foreground is not None and foreground.percentile_00_5 < FAT_HU
    return "ct" if scheme == "CTNormalization" or is_low else "mr"


def _clipped(foreground: Foreground) -> Scaling:
    return Scaling(
        low=foreground.percentile_00_5,
        high=foreground.percentile_99_5,
        mean=foreground.mean,
        deviation=max(foreground.std, LEAST_DEVIATION),
    )


def _custom(path: Path, part: str, name: str) -> InputError:
    return InputError(
        f"{path} names a custom {part}, {name}, which segtrain cannot reproduce. Only models with "
        f"nnU-Net's own {part} can be imported."
    )


def describe_training_scans(plans: Plans, folder: Path, is_turned: bool) -> TrainingRange:
    """As much as the folder tells. It has the intensities of labelled voxels alone."""
    orientations = () if is_turned else stored_orientations(plans, folder)
    known = TrainingRange(
        spacing_mm=((), ()), extent_mm=((), ()), intensity=(), orientations=orientations
    )
    with suppress(InputError):  # Predicting does not need the file.
        scans = read(Fingerprint, folder / "dataset_fingerprint.json")
        spacings_mm = np.array(scans.spacings)[:, plans.transpose_forward]
        shapes = np.array(scans.shapes_after_crop)[:, plans.transpose_forward]
        if shapes.shape == spacings_mm.shape:
            return known.replace(
                spacing_mm=_ends(spacings_mm), extent_mm=_ends(spacings_mm * shapes)
            )
    return known


def _ends(values: np.typing.NDArray[np.float64]) -> tuple[tuple[float, ...], ...]:
    return tuple(tuple(end.round(3).tolist()) for end in (values.min(0), values.max(0)))
