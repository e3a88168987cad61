"""Self-training: a teacher pseudo-labels the unlabelled scans several times during a run.

The teacher is an exponential moving average of the network's weights. Its pseudo-labels are files
in the run folder, which the sampler reads like any case. The checkpoint holds the teacher, so a run
that has lost these files rebuilds the same ones.
"""

import math
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from segtrain.data.cache import CachedCase, CacheHeader, read_with_repair, write_case
from segtrain.data.preprocessing import UNSCALED
from segtrain.events import Note, OnEvent, Progress, ignore_event
from segtrain.geometry import Array, Grid, Volume
from segtrain.hashing import checksum
from segtrain.inference.decoding import Callbacks
from segtrain.inference.postprocessing import MIN_LESION_ML, keep_largest
from segtrain.inference.probabilities import LEVELS
from segtrain.inference.resampling import ScanBox
from segtrain.inference.segmenter import Segmenter
from segtrain.labels import LabelMap
from segtrain.model.building import seeded_network
from segtrain.model.model_file import Model, Weights
from segtrain.plan import MAX_MISSED_SHARE, Channel, Plan, Preprocessing, SelfTrainingSpec
from segtrain.planning.recipe import LABELLING_PER_POOL_SHARE
from segtrain.runs.budget import State
from segtrain.step.batches import Batches
from segtrain.step.engine import Engine
from segtrain.step.sampling import Sampler
from segtrain.units import format_count

SNAPSHOTS = 100  # how often in a run the moving average is updated
SNAPSHOT_WEIGHT = 0.3
CONFIDENT_ABOVE = 0.9  # Voxels whose class is less probable than this may be ignored.
# A class is one structure if its largest component holds this much of it in each examined case.
ONE_STRUCTURE_SHARE = 0.9
MAX_CASES_EXAMINED = 20


@dataclass
class Teacher:
    """The state of self-training, as a checkpoint stores it."""

    mean: Weights = field(default_factory=dict)  # the moving average of the network's weights
    weights: Weights = field(default_factory=dict)  # that average at the last round
    scans: list[str] = field(default_factory=list)  # those that the last round labelled
    rounds: int = 0  # how many have been done


@dataclass
class PseudoLabelled(CachedCase):
    """A case whose labels are in its own file, and whose image is that of a cached scan."""

    scan: CachedCase = field(kw_only=True)

    @contextmanager
    def opened(self) -> Iterator[tuple[Array, Array]]:
        with self.scan.opened() as (image, _), super().opened() as (_, codes):
            yield image, codes


@dataclass
class SelfTraining:
    engine: Engine
    labelled: Sampler
    pool: Mapping[str, CachedCase]
    folder: Path
    teacher: Teacher
    on_event: OnEvent

    def is_due(self, before: State, state: State) -> bool:
        """Whether `advance` has work after this step."""
        if not self.pool or before.progress >= self._spec.rounds[-1] or state.is_finished:
            return False
        takes_snapshot = int(state.progress * SNAPSHOTS) > int(before.progress * SNAPSHOTS)
        return takes_snapshot or self._starts_round(before, state)

    def advance(self, before: State, state: State, batches: Batches) -> None:
        """Move the teacher towards the network. If a round is due, give `batches` its labels."""
        teacher = self.teacher
        for name, weight in self.engine.network.state_dict().items():
            weight = weight.to("cpu", memory_format=torch.contiguous_format, copy=True)
            if name in teacher.mean and weight.is_floating_point():
                weight = teacher.mean[name].lerp(weight, SNAPSHOT_WEIGHT)
            teacher.mean[name] = weight
        if not self._starts_round(before, state):
            return
        batches.stop_prefetching()  # The last round's files are about to be deleted.
        # Batch norm's statistics differ between ranks.
        teacher.weights = self.engine.ranks.from_rank_zero(lambda: dict(teacher.mean))
        share = LABELLING_PER_POOL_SHARE * self._spec.pool_share / len(self._rounds(state))
        seconds = share * state.leg_share * (state.budget.seconds or math.inf)
        cases = self._label(self._next_scans(), time.perf_counter() + seconds)
        usable = [case for case in cases if self._is_usable(case)]
        teacher.scans, teacher.rounds = [case.id for case in usable], teacher.rounds + 1
        note = f"At step {state.step}, the teacher has labelled {format_count(len(cases), 'scan')}."
        if len(usable) < len(cases):
            note += f" In {len(cases) - len(usable)} it missed a class, so they are skipped."
        self.on_event(Note(note))
        batches.use(self.labelled.with_pseudo_labelled(usable))

    def resumed_sampler(self) -> Sampler:
        """Return the sampler of the last round, rebuilding any pseudo-labels that are missing."""
        cases = self._label(self.teacher.scans, math.inf)
        return self.labelled.with_pseudo_labelled(cases)

    def remove_files(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    @property
    def _spec(self) -> SelfTrainingSpec:
        spec = self.engine.plan.recipe.self_training
        assert spec is not None
        return spec

    def _rounds(self, state: State) -> Sequence[float]:
        """When the leg's rounds start. One that extends a run has only its share, the last ones."""
        return self._spec.rounds[-math.ceil(state.leg_share * len(self._spec.rounds)) :]

    def _starts_round(self, before: State, state: State) -> bool:
        return any(before.progress < start <= state.progress for start in self._rounds(state))

    def _next_scans(self) -> list[str]:
        """Choose a round's scans. Rounds start at different places, so that all scans get used."""
        scans = list(self.pool)
        start = len(scans) * self.teacher.rounds // len(self._spec.rounds) % len(scans)
        return (scans[start:] + scans[:start])[: self._spec.scans_per_round]

    def _label(self, scans: Sequence[str], deadline: float) -> list[PseudoLabelled]:
        """Label scans until the deadline, sharing them among the ranks.

        A rank on another machine then labels the scans that are not on its own disk.
        """
        ranks, weights = self.engine.ranks, self.teacher.weights
        values = (weight.numpy().tobytes() for weight in weights.values())
        folder = self.folder / f"{checksum(values):08x}"
        self.engine.free_graph()  # Prediction cannot use the CUDA graph's memory.
        segmenter = self._segmenter(weights)
        assigned = scans[ranks.rank :: ranks.count]
        done = []
        for scan in assigned:
            self._labelled(scan, folder, weights, segmenter)
            done.append(scan)
            is_late = time.perf_counter() > deadline
            self.on_event(
                Progress("Labelling", len(assigned) if is_late else len(done), len(assigned))
            )
            if is_late:
                break
        done_by_any = {scan for of_rank in ranks.gather(done) for scan in of_rank}
        cases = [self._labelled(s, folder, weights, segmenter) for s in scans if s in done_by_any]
        del segmenter
        self.engine.device.release_memory()
        for earlier in set(self.folder.glob("*")) - {folder}:
            shutil.rmtree(earlier, ignore_errors=True)
        return cases

    def _labelled(
        self, scan: str, folder: Path, weights: Weights, segmenter: Segmenter
    ) -> PseudoLabelled:
        """Return the scan with its pseudo-labels, which are written if they do not exist."""
        cached = self.pool[scan]
        path = folder / cached.path.name

        def rewrite() -> CacheHeader:
            return self._write(cached, path, self._segmenter(weights))

        case = PseudoLabelled.load_if_valid(scan, path, rewrite, scan=cached)
        if case is None:
            header = self._write(cached, path, segmenter)
            case = PseudoLabelled(scan, path, header, rewrite, scan=cached)
            case.repair()
        return case

    def _segmenter(self, weights: Weights) -> Segmenter:
        engine = self.engine
        network = seeded_network(engine.plan.network, 0)
        network.load_state_dict(weights)
        model = Model(_without_preprocessing(engine.plan), network)
        precision = engine.execution.precision
        return Segmenter([model], engine.device, precision, ignore_event, scratch=self.folder)

    def _write(self, scan: CachedCase, path: Path, segmenter: Segmenter) -> CacheHeader:
        is_uncertain = np.zeros(scan.header.shape[1:], bool)
        probability = np.zeros(scan.header.shape[1:], np.uint16)

        def on_probabilities(region: ScanBox, levels: NDArray[np.uint16]) -> None:
            low, high = (1 - CONFIDENT_ABOVE) * LEVELS, CONFIDENT_ABOVE * LEVELS
            region.view(is_uncertain)[...] = ((levels > low) & (levels < high)).any(axis=0)
            region.view(probability)[...] = levels.max(axis=0)

        def predict() -> LabelMap:
            with scan.opened() as (image, _):
                volume = Volume(image, _working_grid(image.shape[1:]))
                return segmenter.segment(volume, Callbacks(on_probabilities))

        predicted = read_with_repair(predict)
        single, nearly_single = self._single_structures
        labels = keep_largest(predicted, single)
        is_ignored = choose_ignored(
            probability, is_uncertain, predicted.codes, labels.codes, self._spec.ignored_background
        )
        # The masks show that such a piece may be real, so it is not called background either.
        is_ignored |= keep_largest(labels, nearly_single).codes != labels.codes
        labels = _with_ignored(labels, is_ignored)
        missed = {number for number in self._in_every_case if not labels.class_voxels[number]}
        no_image = np.empty((0, *labels.codes.shape), np.float16)
        labels = replace(labels, unknown=frozenset(missed))
        header = scan.header
        return write_case(path, no_image, labels.codes, labels, header.axes, header.spacing_mm)

    def _is_usable(self, case: CachedCase) -> bool:
        return len(case.header.unknown) <= MAX_MISSED_SHARE * len(self._in_every_case)

    @cached_property
    def _in_every_case(self) -> set[int]:
        """The classes that every labelled case has, counting only cases that annotate them."""
        headers = [case.header for case in self.labelled.cases]
        found = {number for header in headers for number in header.present}
        return found.intersection(*({*header.present, *header.unknown} for header in headers))

    @cached_property
    def _single_structures(self) -> tuple[set[int], set[int]]:
        """The classes that are one structure: those without further pieces, and those with some.

        Further pieces count from the size of a lesion. The cases are a sample of the labelled ones.
        """
        count = len(self.engine.plan.labelling.classes)
        classes, with_pieces = set(range(count)), set()
        cases = self.labelled.cases
        for case in cases[:: math.ceil(len(cases) / MAX_CASES_EXAMINED)]:
            labels = read_with_repair(partial(_labels_of, case, count))
            voxels, kept = labels.class_voxels, keep_largest(labels, classes).class_voxels
            voxel_ml = math.prod(case.header.spacing_mm) / 1000
            classes = {n for n in classes if kept[n] >= ONE_STRUCTURE_SHARE * voxels[n]}
            with_pieces |= {n for n in classes if (voxels[n] - kept[n]) * voxel_ml >= MIN_LESION_ML}
        return classes - with_pieces, classes & with_pieces


def choose_ignored(
    probability: Array, is_uncertain: Array, before: Array, after: Array, background_ratio: float
) -> Array:
    """Choose the voxels that the loss ignores: uncertain foreground, and some background beside it.

    A teacher is uncertain of far more background than foreground. If all those voxels were ignored,
    the hard negatives would be lost, and the masks would grow from round to round.

    Args:
        probability: The highest probability of any class, in any unit.
        is_uncertain: Where the teacher is not confident.
        before: The teacher's label codes.
        after: The same after postprocessing. What that removed counts as certain background.
        background_ratio: How many background voxels to ignore, at most, for each foreground voxel.
    """
    foreground = is_uncertain & (after > 0) & (after == before)
    background = is_uncertain & (before == 0)
    candidates = probability[background]
    surplus = len(candidates) - int(background_ratio * np.count_nonzero(foreground))
    if surplus > 0:
        background &= probability > np.partition(candidates, surplus - 1)[surplus - 1]
    return np.asarray(foreground | background)


def _with_ignored(labels: LabelMap, is_ignored: NDArray[np.bool_]) -> LabelMap:
    code = len(labels.members)
    codes = labels.codes.astype(np.min_scalar_type(code))
    codes[is_ignored] = code
    return LabelMap(codes, labels.grid, np.pad(labels.members, ((0, 1), (0, 0))), code)


def _labels_of(case: CachedCase, classes: int) -> LabelMap:
    members = [[number in row for number in range(classes)] for row in case.header.members]
    with case.opened() as (_, codes):
        return LabelMap(codes.copy(), _working_grid(codes.shape), np.array(members))


def _working_grid(shape: Sequence[int]) -> Grid:
    """A grid whose axes are already in the order (slice, row, column)."""
    slices, rows, columns = shape
    return Grid((slices, rows, columns), np.eye(4)[:, [2, 1, 0, 3]])


def _without_preprocessing(plan: Plan) -> Plan:
    """Return a plan that takes scans from the cache as they are, on a `_working_grid`."""
    channels = tuple(
        Channel(name=channel.name, modality=channel.modality, scaling=UNSCALED)
        for channel in plan.preprocessing.channels
    )
    as_it_is = Preprocessing(
        channels=channels, slice_axis="SI", spacing_mm=(None, None, None), crop_zeros=False
    )
    return plan.replace(preprocessing=as_it_is)
