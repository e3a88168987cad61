"""Localisers and screenshots that no single header gives away, told by how their images lie."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from segtrain.errors import InputError
from segtrain.io.dicom.datasets import parsing
from segtrain.io.dicom.frames import read_frames
from segtrain.io.dicom.instances import Instance, Kind, is_secondary

# Whole scans have these words in their descriptions too, so a word alone decides nothing.
LOCALISER_WORD = re.compile(r"locali[sz]er|scout|topogram|^survey", re.IGNORECASE)
FEW_SLICES = 5
# With more of its slices than this in one plane, a series is a scan with reference images.
MAIN_PLANE_SHARE = 2 / 3


def is_called_localiser(instance: Instance) -> bool:
    return bool(LOCALISER_WORD.search(instance.description))


def with_series_kinds(instances: Iterable[Instance]) -> list[Instance]:
    """The instances, with each image given the kind that its series has as a whole."""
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
