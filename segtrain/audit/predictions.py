"""A run's held-out cases, each with its mask and what the model that never saw it predicts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from segtrain.audit.evidence import SURE
from segtrain.discovery.cases import Case
from segtrain.geometry import Array, Volume
from segtrain.inference.decoding import Listeners
from segtrain.inference.probabilities import LEVELS
from segtrain.inference.scan_box import ScanBox
from segtrain.inference.segmenter import Segmenter
from segtrain.labels import LabelMap
from segtrain.runs.folder import Run
from segtrain.threads import map_ahead
from segtrain.validation.held_out import owners_of
from segtrain.validation.scoring import LoadedCase


@dataclass(frozen=True, eq=False)
class Examined:
    case: Case
    image: Volume
    truth: LabelMap
    predicted: LabelMap  # with every component
    sureness: Array  # up to SURE: how far the least certain class's probability is from a half


def examine(
    run: Run,
    cases: Sequence[Case],
    read: Callable[[Case], LoadedCase],
    load: Callable[[Run], Segmenter],
) -> Iterator[Examined]:
    """Fold by fold, so that one model is loaded at a time."""
    owners = owners_of(parts := run.trained_parts())
    for part in parts:
        if own := [case for case in cases if owners[case.id] == part]:
            segmenter = load(part)
            for case, scan, truth in map_ahead(read, own, 1):
                yield Examined(case, scan.volume, truth, *_predict(segmenter, scan.volume))


def _predict(segmenter: Segmenter, image: Volume) -> tuple[LabelMap, Array]:
    sureness = np.full_like(image.array[0], SURE, np.uint8)

    def on_probabilities(place: ScanBox, levels: Array) -> None:
        nearest = np.minimum(levels, LEVELS - levels).max(axis=0)
        place.view(sureness)[...] = (SURE * (1 - nearest * np.float32(2 / LEVELS))).round()

    return segmenter.segment(image, Listeners(on_probabilities)), sureness
