"""The scoring loop: read each case, get its prediction, and score it on the scan's own grid.

Only the scores and small pictures of a case are kept, so memory does not grow with the data set.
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

MASKS = "masks"
PREVIEWS = "previews"

LoadedCase = tuple[Case, Scan, LabelMap]  # a case, its scan and its reference mask
Predict = Callable[[Case, Scan], LabelMap]
MakeSegmenter = Callable[[Sequence[ModelFile]], Segmenter]


@dataclass(frozen=True)
class ScoreOptions:
    """The options `--tolerance`, `--by` and `--preview` of `validate`."""

    tolerance_mm: float = SURFACE_TOLERANCE_MM
    by: str | None = None  # a column or a pattern, as for `data.group`
    preview: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.tolerance_mm < math.inf:
            raise InputError(
                f"--tolerance is {self.tolerance_mm:g}. Give a distance of 0 mm or more, such as 2."
            )

    def values_of(self, cases: Sequence[Case]) -> dict[str, str]:
        """Each case's value in the column `by`. Raises `InputError` if no case has one."""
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


@dataclass(frozen=True)
class CaseReader:
    """Reads a case's scan and its reference mask.

    Attributes:
        labelling: The classes, with the values or names that stand for each in the references.
        align: How a mask is placed on its scan.
        file_reading: How scans are read if `preprocessings` is empty.
        preprocessings: If there are any, scans are read as `predict` reads them for these models.
        unscored: The indices of the classes that the data set does not have.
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

    def has_annotation(self, case: Case) -> bool:
        """Whether any class was annotated, so that the case can be scored."""
        if self.labelling.missing == "absent":
            return True
        _, _, truth = self.load(case)
        return len(truth.unknown) < len(self.labelling.classes)


def read_prediction(
    files: LabelFiles, scan: Scan, labelling: LabelSchema, align: Align
) -> tuple[LabelMap, Regions]:
    """Read a mask that any tool predicted. Classes match by value, segment name or file name.

    Returns:
        The mask, and all the regions in its files, including those that match no class.
    """
    # The references may number the classes differently. If a value could mean two classes, it
    # stands for the one that segtrain would write it for.
    output_values = set()
    if labelling.arrangement != "overlapping":
        output_values = {target.value for target in labelling.classes}
    segment_labels = dicom_labels(labelling.names)
    targets = []
    for index, target in enumerate(labelling.classes):
        as_in_references = [source for source in target.sources if source not in output_values]
        as_written = [target.name, segment_labels[index], *labelling.values_of(index)]
        targets.append(target.replace(sources=(*as_in_references, *as_written)))
    predicted = labelling.replace(classes=tuple(targets), ignore=None, missing="absent")
    regions = read_regions(files, scan, MaskReading.for_classes(predicted, align))
    return regions.as_classes(predicted), regions


@dataclass(frozen=True)
class _MaskContent:
    """What was found in a mask from `--predictions`."""

    has_class: bool
    unwanted: set[LabelSource]  # the values and ROIs that match no class
    warnings: tuple[str, ...]


def _check_masks(masks: Mapping[str, _MaskContent], labelling: LabelSchema) -> Iterator[Finding]:
    """Report values that match no class. If no value matches, the numbering must be wrong."""
    unwanted = sorted({source for mask in masks.values() for source in mask.unwanted}, key=str)
    if unwanted and not any(mask.has_class for mask in masks.values()):
        classes = join_truncated(f"{target.name}={target.value}" for target in labelling.classes)
        message = f"The predictions hold {join_truncated(unwanted)}, and none of {classes}."
        remedy = "Add those values to data.classes, in a config for --data."
        yield Finding("error", message, remedy)
    for place, mask in masks.items():
        yield from (Finding("warning", text, case=place) for text in mask.warnings)
        if mask.unwanted:
            yield Finding("warning", unmatched_values_warning(mask.unwanted), case=place)


def unmatched_values_warning(sources: Iterable[int | str]) -> str:
    """The warning for mask values and ROIs that match no class."""
    listed = join_truncated(sorted(sources, key=str))
    return f"These values or ROIs match no class, so they are scored as background: {listed}."


@dataclass(frozen=True)
class ScoredCase:
    """One case's scores and pictures. A fold stores these, so pooling need not score it again."""

    score: CaseScore
    unfiltered: tuple[ClassScore, ...]  # with every connected component
    filtered_dice: tuple[float | None, ...]  # with only the largest component; empty if not tried
    pictures: dict[int, str]  # by class
    image_digest: str
    patient_digest: str | None


@dataclass(frozen=True)
class Evaluation:
    """Cases to score against their reference masks.

    Attributes:
        models: For each case id, the models that predict it. Empty if existing masks are scored.
        mask_contents: What was found in the existing masks. It fills as they are read.
        report_parts: How many evaluations, such as folds, share one report's limit on pictures.
        inference: The options with which the models predict.
    """

    cases: Sequence[Case]
    reader: CaseReader
    models: Mapping[str, Sequence[ModelFile]]
    log: WarningLog
    options: ScoreOptions = field(default_factory=ScoreOptions)
    mask_contents: dict[str, _MaskContent] = field(default_factory=dict)
    report_parts: int = 1
    inference: InferenceOptions = DEFAULT_INFERENCE

    @cached_property
    def model_files(self) -> list[ModelFile]:
        """The distinct models."""
        by_path = {model.path: model for models in self.models.values() for model in models}
        return list(by_path.values())

    @property
    def channels(self) -> list[str]:
        """The names of the input channels. Empty if there is no model to name them."""
        if not self.model_files:
            return []
        return [channel.name for channel in self.model_files[0].plan.preprocessing.channels]

    @cached_property
    def made_from(self) -> MadeFrom:
        """Digests of the weights and the data, which show whether stored results are current."""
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
        """Predict and score each case, and write its mask and its preview to `stage`.

        `loaded` reads the cases in place of `reader`. The unfiltered scores in `earlier`, which
        must be of the same predictions, are reused. `try_filter` also computes `filtered_dice`.
        """
        labelling, tolerance_mm = self.reader.labelling, self.options.tolerance_mm
        known = {result.score.case: result for result in earlier}
        gallery = Gallery(len(self.cases), self.report_parts, self.channels)
        scored = []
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
        announce(_check_masks(self.mask_contents, labelling), self.log)
        return scored

    def from_models(self, make_segmenter: MakeSegmenter) -> Predict:
        """A `Predict` that runs each case's models. Only the latest ones stay on the device."""
        segmenters: dict[tuple[Path, ...], Segmenter] = {}

        def predict(case: Case, scan: Scan) -> LabelMap:
            models = self.models[case.id]
            paths = tuple(model.path for model in models)
            if paths not in segmenters:
                segmenters.clear()
                segmenters[paths] = make_segmenter(models)
            return segmenters[paths].segment(scan.volume)

        return predict

    def from_saved_masks(self, folder: Path) -> Predict:
        """A `Predict` that reads the masks that `score` wrote to a folder."""
        labelling = self.reader.labelling

        def read(case: Case, scan: Scan) -> LabelMap:
            paths = [folder / name for name in self.mask_names(case)]
            files: LabelFiles = paths[0]
            if labelling.arrangement == "overlapping":
                files = dict(zip(labelling.names, paths, strict=True))
            return read_prediction(files, scan, labelling, "world")[0]

        return read

    def from_external_masks(self, folder: Path) -> Predict:
        """A `Predict` that reads the masks that any tool wrote to a folder."""
        labelling = self.reader.labelling
        needs_mask = self.reader.has_annotation
        files = find_predictions(folder, self.cases, labelling, self.log, needs_mask)

        def read(case: Case, scan: Scan) -> LabelMap:
            labels, regions = read_prediction(files[case.id], scan, labelling, self.reader.align)
            self.mask_contents[f"{case.id} in {folder}"] = _MaskContent(
                bool(labels.members.any()), set(regions.unwanted), regions.warnings
            )
            return labels

        return read

    def mask_names(self, case: Case) -> list[Path]:
        """The relative paths of a case's predicted mask. Overlapping classes have one each."""
        labelling = self.reader.labelling
        if labelling.arrangement == "overlapping":
            return class_paths(_mask_name(case), labelling.names)
        return [_mask_name(case)]

    def file_names(self) -> list[Path]:
        """The relative paths of all the figures, masks and previews that may be written."""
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
