"""Finding the series in a set of DICOM files, and choosing one series, SEG or RTSTRUCT."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from segtrain.errors import InputError, join_truncated
from segtrain.events import Note, OnEvent, WarningEvent
from segtrain.io.dicom.datasets import (
    Instance,
    Kind,
    is_secondary,
    parsing,
    read_frames,
    read_instances,
    text,
)
from segtrain.io.dicom.sniffing import dicom_files
from segtrain.io.scan import damaged

MAX_LISTED = 12
SKIPPED_KINDS = {
    "localiser": "localisers",
    "picture": "colour images or images with no position in a volume",
}
NOT_A_SCAN = "Give a NIfTI, NRRD or MHA file, or a folder of DICOM images. Unpack an archive first."
# Full scans can have these words in their descriptions too, so the geometry is also checked.
LOCALISER_WORD = re.compile(r"locali[sz]er|scout|topogram|^survey", re.IGNORECASE)
FEW_SLICES = 5
# If more than this fraction of its slices are parallel, a series is a scan and not a localiser.
MAIN_PLANE_SHARE = 2 / 3


def choose_series(path: Path, selector: str | None) -> list[Instance]:
    """Return the files of the one series at `path` that matches, or raise `InputError`."""
    instances = list(read_instances(dicom_files(path)))
    if _count_series(file for file in instances if file.kind == "image") > 1:
        instances = _reclassified(instances)
    images = [file for file in instances if file.kind in ("image", "localiser", "picture")]
    selected = _select(images, selector)
    chosen = [file for file in selected if file.kind == "image"]
    if not chosen and (selector or path.is_file()):
        chosen = selected
    _refuse_damaged(instances, chosen)
    if _count_series(chosen) == 1:
        return chosen
    if chosen:
        raise InputError(
            f"{path} holds several series:\n{_listing(chosen)}\n"
            f"Choose one as {path}#SELECTOR, by its UID, modality or description."
        )
    if images:
        found = f"no series that matches #{selector}" if selector else _describe_skipped(images)
        raise InputError(
            f"{path} holds {found}:\n{_listing(images)}\n"
            "Give the folder of a scan, or choose a series by its UID, modality or description."
        )
    if any(file.kind == "annotation" for file in instances):
        raise InputError(
            f"{path} is a DICOM mask and not an image. Give the series that it labels."
        )
    raise InputError(f"{path} holds no image in a known format. {NOT_A_SCAN}")


def choose_annotation(path: Path, selector: str | None) -> Instance:
    instances = list(read_instances(dicom_files(path)))
    annotations = [file for file in instances if file.kind == "annotation"]
    chosen = _select(annotations, selector)
    if len(chosen) == 1:
        return chosen[0]
    if annotations:
        found = "several masks" if chosen else f"no mask that matches #{selector}"
        raise InputError(
            f"{path} holds {found}:\n{_listing(annotations)}\n"
            f"Give the file itself, or choose one as {path}#SELECTOR."
        )
    _refuse_damaged(instances, [])
    raise InputError(f"{path} holds no mask. Give a NIfTI, NRRD, MHA, DICOM SEG or RTSTRUCT file.")


def find_annotations(files: Sequence[Path], selector: str | None) -> list[Instance]:
    return _select([file for file in read_instances(files) if file.kind == "annotation"], selector)


def holds_images(files: Sequence[Path], selector: str | None) -> bool:
    """Whether any of these files, which are all in one folder, is an image of a scan."""
    possible_localisers = set()
    for file in read_instances(files):
        if file.kind == "image" and _select([file], selector):
            if not _is_called_localiser(file):
                return True
            possible_localisers.add(file.series_uid)
    if not possible_localisers:
        return False
    in_folder = _reclassified(read_instances(dicom_files(files[0].parent, nested=False)))
    return any(
        file.kind == "image" and file.series_uid in possible_localisers for file in in_folder
    )


def series_paths(files: Sequence[Path], on_event: OnEvent) -> list[Path]:
    """Return a path for each series: its folder, with a selector if other series share it."""
    # The slice positions of each series, by folder.
    positions: dict[str, dict[Path, set[str]]] = defaultdict(lambda: defaultdict(set))
    damaged_folders: set[Path] = set()
    instances = _reclassified(read_instances(files))
    _report_skipped(instances, on_event)
    for file in instances:
        if file.kind == "image":
            with parsing(file.path):
                position = text(file.header, "ImagePositionPatient")
            positions[file.series_uid][file.path.parent].add(position)
        elif file.kind == "damaged":
            damaged_folders.add(file.path.parent)
    series_below: dict[Path, set[str]] = defaultdict(set)
    for series_uid, folders in positions.items():
        for parent in {parent for folder in folders for parent in (folder, *folder.parents)}:
            series_below[parent].add(series_uid)
    paths = [
        Path(f"{folder}#{series_uid}") if len(series_below[folder]) > 1 else folder
        for series_uid, folders in positions.items()
        for folder in _series_folders(folders)
    ]
    # A folder of only damaged files is listed too, so that reading it reports the damage.
    return paths + [folder for folder in damaged_folders if folder not in series_below]


def _select(instances: Sequence[Instance], selector: str | None) -> list[Instance]:
    """Filter by series UID, modality, description or part of a description, trying each in turn."""
    if selector is None:
        return list(instances)
    wanted = selector.strip().casefold()
    modality = {"pet": "pt", "mri": "mr"}.get(wanted, wanted)
    return (
        [file for file in instances if file.series_uid == selector]
        or [file for file in instances if file.modality.casefold() == modality]
        or [file for file in instances if file.description.casefold() == wanted]
        or [file for file in instances if wanted in file.description.casefold()]
    )


def _count_series(instances: Iterable[Instance]) -> int:
    return len({file.series_uid for file in instances})


def _describe_skipped(images: Sequence[Instance]) -> str:
    return "only " + " and ".join(sorted({SKIPPED_KINDS[file.kind] for file in images}))


def _refuse_damaged(instances: Sequence[Instance], chosen: Sequence[Instance]) -> None:
    """Raise if a damaged file may be a slice of the chosen series, so that no slice is lost."""
    uids = {file.series_uid for file in chosen}
    folders = {file.path.parent for file in chosen}
    for file in instances:
        if file.kind != "damaged":
            continue
        # A truncated file may end in the middle of its series UID, or before it.
        uid_matches = any(series_uid.startswith(file.series_uid) for series_uid in uids)
        if not chosen or (uid_matches and (file.series_uid or file.path.parent in folders)):
            raise damaged(file.path, "it is empty, truncated, or has no pixels")


def _listing(instances: Iterable[Instance]) -> str:
    counts = Counter((file.series_uid, file.modality, file.description) for file in instances)
    lines = [
        f"  {series_uid}  {modality}  {description!r}  {count} {'files' if count > 1 else 'file'}"
        for (series_uid, modality, description), count in counts.items()
    ]
    more = [f"  and {len(lines) - MAX_LISTED} more"] if len(lines) > MAX_LISTED else []
    return "\n".join(lines[:MAX_LISTED] + more)


def _report_skipped(instances: Sequence[Instance], on_event: OnEvent) -> None:
    """Report skipped images: as a note if their study has a scan, and otherwise as a warning."""
    studies_with_scans = {file.study for file in instances if file.kind == "image"}
    skipped = [file for file in instances if file.kind in SKIPPED_KINDS]
    with_scan = [file for file in skipped if file.study in studies_with_scans]
    without_scan = [file for file in skipped if file.study not in studies_with_scans]
    if with_scan:
        on_event(Note(f"Skipped localisers and pictures in {_folders(with_scan)}."))
    if without_scan:
        found = f"Found no scan in {_folders(without_scan)}, {_describe_skipped(without_scan)}"
        on_event(WarningEvent(f"{found}. If one is a scan, give it as FOLDER#SELECTOR."))


def _folders(instances: Iterable[Instance]) -> str:
    return join_truncated(sorted({file.path.parent for file in instances}))


def _series_folders(positions: dict[Path, set[str]]) -> list[Path]:
    """Return the common parent of a series split over folders, or each folder of a copied one."""
    distinct = set().union(*positions.values())
    if len(distinct) == sum(len(in_folder) for in_folder in positions.values()):
        return [Path(os.path.commonpath(list(positions)))]
    return [folder for folder in positions if not any(p in positions for p in folder.parents)]


def _is_called_localiser(instance: Instance) -> bool:
    return bool(LOCALISER_WORD.search(instance.description))


def _reclassified(instances: Iterable[Instance]) -> list[Instance]:
    """Mark the localisers and screenshots that only the geometry of a whole series reveals."""
    instances = list(instances)
    series: dict[str, list[Instance]] = defaultdict(list)
    for file in instances:
        if file.kind == "image":
            series[file.series_uid].append(file)
    kinds = {series_uid: _series_kind(images) for series_uid, images in series.items()}
    studies_with_scans = {
        series[series_uid][0].study for series_uid, kind in kinds.items() if kind == "image"
    }
    for series_uid, images in series.items():
        if kinds[series_uid] == "picture" and images[0].study not in studies_with_scans:
            kinds[series_uid] = "image"  # It may be a scan of one slice.
    return [
        replace(file, kind=kinds[file.series_uid]) if file.kind == "image" else file
        for file in instances
    ]


def _series_kind(images: Sequence[Instance]) -> Kind:
    stacks = _positions_by_normal(images)
    sizes = [len(positions) for positions in stacks.values()]
    if max(sizes, default=0) <= 1 and is_secondary(images[0].header):
        return "picture"
    if not stacks:  # Reading the series will report the missing geometry.
        return "image"
    planes = {int(np.abs(normal).argmax()) for normal in stacks}
    if len(planes) == 3 and max(sizes) <= MAIN_PLANE_SHARE * sum(sizes):
        return "localiser"
    is_volume = len(stacks) == 1 and sizes[0] > FEW_SLICES
    return "localiser" if _is_called_localiser(images[0]) and not is_volume else "image"


def _positions_by_normal(images: Sequence[Instance]) -> dict[tuple[float, ...], set[bytes]]:
    stacks: dict[tuple[float, ...], set[bytes]] = defaultdict(set)
    for image in images:
        with suppress(InputError), parsing(image.path):
            for frame in read_frames(image.path, image.header):
                normal = np.cross(*frame.slice.orientation).round(2)
                stacks[tuple(normal.tolist())].add(frame.slice.position_mm.tobytes())
    return stacks
