"""Choosing one series, SEG or RTSTRUCT among DICOM files."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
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
# Whole scans have these words in their descriptions too, so a word alone decides nothing.
LOCALISER_WORD = re.compile(r"locali[sz]er|scout|topogram|^survey", re.IGNORECASE)
FEW_SLICES = 5
# With more of its slices than this in one plane, a series is a scan with reference images.
MAIN_PLANE_SHARE = 2 / 3


def select(instances: Sequence[Instance], selector: str | None) -> list[Instance]:
    """Those with this series UID; else modality; else description; else part of a description."""
    if selector is None:
        return list(instances)
    wanted = selector.strip().casefold()
    tests: list[Callable[[Instance], bool]] = [
        lambda each: each.series_uid == selector,
        lambda each: each.modality.casefold() == {"pet": "pt", "mri": "mr"}.get(wanted, wanted),
        lambda each: each.description.casefold() == wanted,
        lambda each: wanted in each.description.casefold(),
    ]
    return next((found for test in tests if (found := list(filter(test, instances)))), [])


def choose_series(path: Path, selector: str | None) -> list[Instance]:
    """The files of the one series that is meant."""
    instances = list(read_instances(dicom_files(path)))
    if _count_series(each for each in instances if each.kind == "image") > 1:
        instances = with_series_kinds(instances)
    images = [each for each in instances if each.kind in ("image", "localiser", "picture")]
    selected = select(images, selector)
    chosen = [each for each in selected if each.kind == "image"]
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
        found = f"no series that matches #{selector}" if selector else _only(images)
        raise InputError(
            f"{path} holds {found}:\n{_listing(images)}\n"
            "Give the folder of a scan, or choose a series by its UID, modality or description."
        )
    if any(each.kind == "annotation" for each in instances):
        raise InputError(
            f"{path} is a DICOM mask and not an image. Give the series that it labels."
        )
    raise InputError(f"{path} holds no image in a known format. {NOT_A_SCAN}")


def _count_series(instances: Iterable[Instance]) -> int:
    return len({each.series_uid for each in instances})


def _only(images: Sequence[Instance]) -> str:
    return "only " + " and ".join(sorted({SKIPPED_KINDS[each.kind] for each in images}))


def _refuse_damaged(instances: Sequence[Instance], chosen: Sequence[Instance]) -> None:
    """A damaged file that may be a slice of the chosen series must not just go missing."""
    uids, folders = {each.series_uid for each in chosen}, {each.path.parent for each in chosen}
    for each in (each for each in instances if each.kind == "damaged"):
        # The file may end in the middle of its UID.
        named = any(series_uid.startswith(each.series_uid) for series_uid in uids)
        if not chosen or (named and (each.series_uid or each.path.parent in folders)):
            raise damaged(each.path, "it is empty, truncated, or has no pixels")


def choose_annotation(path: Path, selector: str | None) -> Instance:
    instances = list(read_instances(dicom_files(path)))
    annotations = [each for each in instances if each.kind == "annotation"]
    chosen = select(annotations, selector)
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


def _listing(instances: Iterable[Instance]) -> str:
    counts = Counter((each.series_uid, each.modality, each.description) for each in instances)
    lines = [
        f"  {series_uid}  {modality}  {description!r}  {count} file{'s' * (count > 1)}"
        for (series_uid, modality, description), count in counts.items()
    ]
    more = [f"  and {len(lines) - MAX_LISTED} more"] if len(lines) > MAX_LISTED else []
    return "\n".join(lines[:MAX_LISTED] + more)


def holds_images(files: Sequence[Path], selector: str | None) -> bool:
    """Whether any of these files, which are in one folder, is an image of a scan."""
    doubtful = set()
    for each in read_instances(files):
        if each.kind == "image" and select([each], selector):
            if not is_called_localiser(each):
                return True
            doubtful.add(each.series_uid)
    if not doubtful:
        return False
    whole = with_series_kinds(read_instances(dicom_files(files[0].parent, nested=False)))
    return any(each.kind == "image" and each.series_uid in doubtful for each in whole)


def find_annotations(files: Sequence[Path], selector: str | None) -> list[Instance]:
    return select([each for each in read_instances(files) if each.kind == "annotation"], selector)


def series_paths(files: Sequence[Path], on_event: OnEvent) -> list[Path]:
    """For each series, the path that reads it: its folder, with a selector if that is shared."""
    places: dict[str, dict[Path, set[str]]] = defaultdict(lambda: defaultdict(set))
    broken: set[Path] = set()
    instances = with_series_kinds(read_instances(files))
    _report_skipped(instances, on_event)
    for each in instances:
        if each.kind == "image":
            with parsing(each.path):
                places[each.series_uid][each.path.parent].add(
                    text(each.header, "ImagePositionPatient")
                )
        elif each.kind == "damaged":
            broken.add(each.path.parent)
    series_below: dict[Path, set[str]] = defaultdict(set)
    for series_uid, folders in places.items():
        for parent in {parent for folder in folders for parent in (folder, *folder.parents)}:
            series_below[parent].add(series_uid)
    paths = [
        Path(f"{folder}#{series_uid}") if len(series_below[folder]) > 1 else folder
        for series_uid, folders in places.items()
        for folder in _series_folders(folders)
    ]
    # Listed so that reading them fails aloud.
    return paths + [folder for folder in broken if folder not in series_below]


def _report_skipped(instances: Sequence[Instance], on_event: OnEvent) -> None:
    """Name the images that are no scans: with a warning, if their study then has none."""
    served = {each.study for each in instances if each.kind == "image"}
    skipped = [each for each in instances if each.kind in SKIPPED_KINDS]
    beside = [each for each in skipped if each.study in served]
    alone = [each for each in skipped if each.study not in served]
    if beside:
        on_event(Note(f"Skipped localisers and pictures in {_folders(beside)}."))
    if alone:
        found = f"Found no scan in {_folders(alone)}, {_only(alone)}"
        on_event(WarningEvent(f"{found}. If one is a scan, give it as FOLDER#SELECTOR."))


def _folders(instances: Iterable[Instance]) -> str:
    return join_truncated(sorted({each.path.parent for each in instances}))


def _series_folders(positions: dict[Path, set[str]]) -> list[Path]:
    """One folder for a series that is split over several; each folder, if they hold copies."""
    distinct = set().union(*positions.values())
    if len(distinct) == sum(len(each) for each in positions.values()):
        return [Path(os.path.commonpath(list(positions)))]
    return [folder for folder in positions if not any(p in positions for p in folder.parents)]


def is_called_localiser(instance: Instance) -> bool:
    return bool(LOCALISER_WORD.search(instance.description))


def with_series_kinds(instances: Iterable[Instance]) -> list[Instance]:
    """Some localisers and screenshots show in no single header, but in how their images lie."""
    instances = list(instances)
    series: dict[str, list[Instance]] = defaultdict(list)
    for each in instances:
        if each.kind == "image":
            series[each.series_uid].append(each)
    kinds = {series_uid: _series_kind(images) for series_uid, images in series.items()}
    served = {series[series_uid][0].study for series_uid, kind in kinds.items() if kind == "image"}
    for series_uid, images in series.items():
        if kinds[series_uid] == "picture" and images[0].study not in served:
            kinds[series_uid] = "image"  # It may be a scan of one slice.
    return [
        replace(each, kind=kinds[each.series_uid]) if each.kind == "image" else each
        for each in instances
    ]


def _series_kind(images: Sequence[Instance]) -> Kind:
    stacks = _positions_by_normal(images)
    sizes = [len(positions) for positions in stacks.values()]
    if max(sizes, default=0) <= 1 and is_secondary(images[0].header):
        return "picture"
    if not stacks:  # Reading it will say what it lacks.
        return "image"
    planes = {int(np.abs(normal).argmax()) for normal in stacks}
    if len(planes) == 3 and max(sizes) <= MAIN_PLANE_SHARE * sum(sizes):
        return "localiser"
    is_volume = len(stacks) == 1 and sizes[0] > FEW_SLICES
    return "localiser" if is_called_localiser(images[0]) and not is_volume else "image"


def _positions_by_normal(images: Sequence[Instance]) -> dict[tuple[float, ...], set[bytes]]:
    stacks: dict[tuple[float, ...], set[bytes]] = defaultdict(set)
    for image in images:
        with suppress(InputError), parsing(image.path):
            for frame in read_frames(image.path, image.header):
                normal = np.cross(*frame.slice.orientation).round(2)
                stacks[tuple(normal.tolist())].add(frame.slice.position_mm.tobytes())
    return stacks
