"""What the user may ask of the scores, beyond the model and the data.

Reading a case's scan, its reference mask and its predicted mask, for scoring.

The one loop that scores predictions: case by case, on the scans' own grids, in flat memory.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from segtrain.data.case_stats import image_digest
from segtrain.data.discovery.cases import (
    Case,
    LabelFiles,
    column_value,
    is_id_pattern,
    require_column,
)
from segtrain.data.images import read_for_models, read_image
from segtrain.data.masks import MaskReading, Regions, read_regions
from segtrain.errors import Finding, InputError, join_truncated
from segtrain.evaluation.mask_folder import find_predictions
from segtrain.events import Progress, WarningLog, announce
from segtrain.hashing import checksum, digest, file_chunks
from segtrain.inference.postprocessing import keep_largest
from segtrain.inference.segmenter import DEFAULT_INFERENCE, InferenceOptions, Segmenter
from segtrain.io import SUFFIXES, Scan, class_paths, save_labels, scan_files
from segtrain.io.names import dicom_labels
from segtrain.labels import LabelMap
from segtrain.metrics.scores import (
    SURFACE_TOLERANCE_MM,
    CaseScore,
    ClassScore,
    dice_scores,
    score_classes,
)
from segtrain.model.model_file import ModelFile
from segtrain.plan import (
    TRUE_READING,
    Align,
    FileReading,
    LabelSchema,
    LabelSource,
    Modality,
    Preprocessing,
)
from segtrain.report.pictures import Gallery
from segtrain.report.plots import figure_paths
from segtrain.report.previews import write_preview
from segtrain.report.views import slice_views
from segtrain.runs.provenance import MadeFrom
from segtrain.threads import map_ahead

LoadedCase = tuple[Case, Scan, LabelMap]  # with its reference mask

Predict = Callable[[Case, Scan], LabelMap]
MakeSegmenter = Callable[[Sequence[ModelFile]], Segmenter]
MASKS, PREVIEWS = "masks", "previews"


@dataclass(frozen=True)
class ScoreOptions:
    tolerance_mm: float = SURFACE_TOLERANCE_MM
    by: str | None = None  # a column, as `data.group` would name it
    preview: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.tolerance_mm < math.inf:
            raise InputError(
                f"--tolerance is {self.tolerance_mm:g}. Give a distance of 0 mm or more, such as 2."
            )

    def values_of(self, cases: Sequence[Case]) -> dict[str, str]:
        """Each case's cell in the column, which some case must have."""
        if self.by is None:
            return {}
        require_column("--by", self.by, cases)
        values = {case.id: column_value(case, self.by) or "" for case in cases}
        if is_id_pattern(self.by) and all(case == value for case, value in values.items()):
            raise InputError(
                f"--by is {self.by!r}, which fits none of the ids: {join_truncated(values)}. "
                "Correct the pattern."
            )
        return values


DEFAULT_OPTIONS = ScoreOptions()


@dataclass(frozen=True)
class CaseReader:
    """Reads cases for a set of classes.

    Attributes:
        labelling: The classes, with what stands for each in the reference masks.
        align: How a mask is placed on its scan.
        file_reading: How scans are read if there are no `preprocessings`.
        preprocessings: Of the models to which the scans are new. They are read as by `predict`.
        unscored: The classes that the references do not have.
    """

    labelling: LabelSchema
    align: Align
    file_reading: FileReading = TRUE_READING
    preprocessings: Sequence[Preprocessing] = ()
    unscored: frozenset[int] = frozenset()

    def load(self, case: Case) -> LoadedCase:
        try:
            scan, _ = self.read_scan(case)
            reading = MaskReading.for_classes(self.labelling, self.align)
            return case, scan, self.reference(read_regions(case.labels, scan, reading))
        except InputError as error:
            raise InputError(f"{case.id}: {error}") from error

    def read_scan(self, case: Case) -> tuple[Scan, tuple[Modality | None, ...]]:
        if self.preprocessings:
            return read_for_models(case.images, self.preprocessings)
        return read_image(case.images, self.file_reading)

    def reference(self, regions: Regions) -> LabelMap:
        labels = regions.as_classes(self.labelling)
        return replace(labels, unknown=labels.unknown | self.unscored)

    def has_any_drawn(self, case: Case) -> bool:
        """Whether there is anything to score the case against."""
        if self.labelling.missing == "absent":
            return True
        _, _, truth = self.load(case)
        return len(truth.unknown) < len(self.labelling.classes)


def read_prediction(
    files: LabelFiles, scan: Scan, labelling: LabelSchema, align: Align
) -> tuple[LabelMap, Regions]:
    """A prediction that any tool wrote, by value, by segment name or by file; and all it holds."""
    # Where the reference masks number the classes in another way, a prediction's own values hold.
    taken = {c.value for c in labelling.classes if labelling.arrangement != "overlapping"}
    targets = []
    labels = dicom_labels(labelling.names)
    for number, target in enumerate(labelling.classes):
        others = (source for source in target.sources if source not in taken)
        own = (target.name, labels[number], *labelling.values_of(number))
        targets.append(target.replace(sources=(*others, *own)))
    predicted = labelling.replace(classes=tuple(targets), ignore=None, missing="absent")
    regions = read_regions(files, scan, MaskReading.for_classes(predicted, align))
    return regions.as_classes(predicted), regions


@dataclass(frozen=True)
class GivenMask:
    has_class: bool
    unwanted: set[LabelSource]
    warnings: tuple[str, ...]


def check_given_masks(masks: Mapping[str, GivenMask], labelling: LabelSchema) -> Iterator[Finding]:
    """Masks that only ever hold other values are numbered in another way, and would score 0."""
    unwanted = sorted({source for mask in masks.values() for source in mask.unwanted}, key=str)
    if unwanted and not any(mask.has_class for mask in masks.values()):
        classes = join_truncated(f"{target.name}={target.value}" for target in labelling.classes)
        message = f"The predictions hold {join_truncated(unwanted)}, and none of {classes}."
        yield Finding("error", message, "Add theirs to data.classes, in a config for --data.")
    for place, mask in masks.items():
        yield from (Finding("warning", text, case=place) for text in mask.warnings)
        if mask.unwanted:
            yield Finding("warning", in_no_class(mask.unwanted), case=place)


def in_no_class(sources: Iterable[int | str]) -> str:
    """The warning for mask values and ROIs that no class takes."""
    return f"In no class, and so scored as background: {join_truncated(sorted(sources, key=str))}."


@dataclass(frozen=True)
class ScoredCase:
    """All that the results need of a case, so that pooling does not score it again."""

    score: CaseScore
    unfiltered: tuple[ClassScore, ...]  # with every connected component
    filtered_dice: tuple[float | None, ...]  # with each class's largest alone, if that was tried
    pictures: dict[int, str]  # by class
    image_digest: str
    patient_digest: str | None


@dataclass(frozen=True)
class Evaluation:
    """Cases to score against their reference masks.

    Attributes:
        models: By case, those that predict it. There are none for another tool's masks.
        given_masks: By case, what was found in another tool's masks, as they are read.
        shares: How many such evaluations will share one report's pictures.
        inference: How the models predict.
    """

    cases: Sequence[Case]
    reader: CaseReader
    models: Mapping[str, Sequence[ModelFile]]
    log: WarningLog
    options: ScoreOptions = DEFAULT_OPTIONS
    given_masks: dict[str, GivenMask] = field(default_factory=dict)
    shares: int = 1
    inference: InferenceOptions = DEFAULT_INFERENCE

    @cached_property
    def model_files(self) -> list[ModelFile]:
        return list({model.path: model for own in self.models.values() for model in own}.values())

    @property
    def channels(self) -> list[str]:
        """Their names, if a model gives them."""
        plans = [model.plan for model in self.model_files[:1]]
        return [channel.name for plan in plans for channel in plan.preprocessing.channels]

    @cached_property
    def made_from(self) -> MadeFrom:
        checksums = []
        for case in self.cases:
            with suppress(InputError, OSError):  # Reading the case reports this later.
                files = (file for path in case.paths for file in scan_files(path))
                checksums.append((case.id, checksum(file_chunks(files))))
        weights = tuple(sorted(model.digest for model in self.model_files))
        return MadeFrom(weights=weights, data=digest(*sorted(checksums)))

    def score(
        self,
        predict: Predict,
        stage: Path,
        largest_only: Sequence[int],
        *,
        loaded: Iterator[LoadedCase] | None = None,
        earlier: Sequence[ScoredCase] = (),
        try_filter: bool = False,
    ) -> list[ScoredCase]:
        """Predict and score each case, and write its mask and its preview.

        Args:
            predict: Gives a case's labels.
            stage: The folder for the files.
            largest_only: The classes that keep only their largest connected component.
            loaded: The cases, if they are checked as they are read.
            earlier: Scores of the same predictions, whose unfiltered part is reused.
            try_filter: Whether to find the `filtered_dice`.
        """
        labelling, tolerance_mm = self.reader.labelling, self.options.tolerance_mm
        known = {each.score.case: each for each in earlier}
        scored, gallery = list[ScoredCase](), Gallery(len(self.cases), self.shares, self.channels)
        for case, scan, truth in loaded or map_ahead(self.reader.load, self.cases, 1):
            raw = predict(case, scan)
            if case.id in known:
                unfiltered, filtered_dice = known[case.id].unfiltered, known[case.id].filtered_dice
            else:
                unfiltered, filtered_dice = score_classes(raw, truth, tolerance_mm), ()
            if try_filter:
                filtered_dice = dice_scores(keep_largest(raw, range(len(unfiltered))), truth)
            labels = keep_largest(raw, largest_only)
            classes = score_classes(labels, truth, tolerance_mm) if largest_only else unfiltered
            score = CaseScore(case.id, case.group, classes)
            gallery.add(score, scan.volume, truth, labels)
            digests = image_digest(scan.volume), scan.source.patient_digest
            pictures = gallery.pictures[case.id]
            scored.append(ScoredCase(score, unfiltered, filtered_dice, pictures, *digests))
            if self.models:
                save_labels(stage / _mask_name(case), labels, labelling, scan.source, "nifti")
            if self.options.preview:
                views = slice_views(scan.volume, truth, labels, self.channels)
                write_preview(stage / _preview_name(case), views, case.id, labelling.names)
            self.log(Progress("Validating", len(scored), len(self.cases)))
        announce(check_given_masks(self.given_masks, labelling), self.log)
        return scored

    def predicted(self, make_segmenter: MakeSegmenter) -> Predict:
        """Predicts a case with its models. Only those of the last case stay on the device."""
        segmenters: dict[tuple[Path, ...], Segmenter] = {}

        def predict(case: Case, scan: Scan) -> LabelMap:
            models = self.models[case.id]
            paths = tuple(model.path for model in models)
            if paths not in segmenters:
                segmenters.clear()
                segmenters[paths] = make_segmenter(models)
            return segmenters[paths].segment(scan.volume)

        return predict

    def saved(self, folder: Path) -> Predict:
        """Reads the masks that `score` wrote to a folder."""
        labelling = self.reader.labelling

        def read(case: Case, scan: Scan) -> LabelMap:
            paths = [folder / name for name in self.mask_names(case)]
            files: LabelFiles = paths[0]
            if labelling.arrangement == "overlapping":
                files = dict(zip(labelling.names, paths, strict=True))
            return read_prediction(files, scan, labelling, "world")[0]

        return read

    def given(self, folder: Path) -> Predict:
        """Reads the masks that any tool wrote to a folder."""
        labelling, needs_mask = self.reader.labelling, self.reader.has_any_drawn
        files = find_predictions(folder, self.cases, labelling, self.log, needs_mask)

        def read(case: Case, scan: Scan) -> LabelMap:
            labels, regions = read_prediction(files[case.id], scan, labelling, self.reader.align)
            found = GivenMask(bool(labels.members.any()), {*regions.unwanted}, regions.warnings)
            self.given_masks[f"{case.id} in {folder}"] = found
            return labels

        return read

    def mask_names(self, case: Case) -> list[Path]:
        labelling = self.reader.labelling
        if labelling.arrangement == "overlapping":
            return class_paths(_mask_name(case), labelling.names)
        return [_mask_name(case)]

    def file_names(self) -> list[Path]:
        """Of all that may be written beside the page and the tables."""
        names = figure_paths(self.reader.labelling.names)
        for case in self.cases:
            if self.models:
                names += self.mask_names(case)
            if self.options.preview:
                names.append(_preview_name(case))
        return names


def _mask_name(case: Case) -> Path:
    return Path(MASKS, f"{case.file_stem}{SUFFIXES['nifti']}")


def _preview_name(case: Case) -> Path:
    return Path(PREVIEWS, f"{case.file_stem}.png")
