"""`segtrain check`: lists every problem in the data, summarises it and draws contact sheets."""

import pickle
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from segtrain.config import Config
from segtrain.custom.references import is_reference
from segtrain.data.case_stats import measure_case
from segtrain.data.classes import regions_of
from segtrain.data.dataset_stats import (
    DatasetStats,
    cache_folder,
    check_dataset,
    mask_reading,
    new_file_reading,
    read_cases,
    with_unlabelled_pool,
)
from segtrain.data.discovery.finder import find_cases
from segtrain.data.masks import folded, unannotated_classes
from segtrain.data.outliers import check_outlier_masks
from segtrain.data.splits import Split
from segtrain.errors import Finding, InputError
from segtrain.events import Event, OnEvent, WarningEvent
from segtrain.labels import LabelMap
from segtrain.outputs import ResultFolder, Tag, origin_of_folders, staging_folder
from segtrain.plan import LabelSource, Plan
from segtrain.report.previews import SHEET_NAME, ContactSheets
from segtrain.report.views import slice_views


@dataclass(frozen=True)
class CheckResult:
    findings: Sequence[Finding]
    summary: dict[str, Any]
    contact_sheets: Sequence[Path]

    @property
    def errors(self) -> int:
        return sum(finding.severity == "error" for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        return {
            "ok": not self.errors,
            "findings": [asdict(finding) for finding in self.findings],
            "summary": self.summary,
            "contact_sheets": list(map(str, self.contact_sheets)),
        }


def check(config: Config, on_event: OnEvent, trust_code: bool = False) -> CheckResult:
    """Read and draw every case once. Their statistics are cached for `train` to reuse."""
    try:
        dataset = find_cases(config.data)
    except InputError as error:
        return CheckResult([Finding("error", str(error))], _counts(0, 0, Split((), (), ())), [])
    reading = mask_reading(config, dataset)
    file_reading = new_file_reading(config, _source_plan(config, on_event))
    read = partial(
        measure_case, reading=reading, cache=cache_folder(config), file_reading=file_reading
    )
    tag = Tag("check", origin_of_folders([config.data.root], config.output))
    files = ResultFolder(tag, patterns=(SHEET_NAME.format("[0-9]" * 3),))
    default_folder = config.output / f"{config.name}.check"
    folder = files.choose(default_folder, default_folder, on_event)
    case_stats = {}
    unreadable: list[Finding] = []
    # The slices are spooled to disk, because class colours depend on the classes of all cases.
    with staging_folder(folder) as stage, tempfile.TemporaryFile(dir=stage) as spool:
        for case, (stats, scan, regions) in read_cases(dataset.cases, read, unreadable, on_event):
            case_stats[case.id] = stats
            distinct = dict.fromkeys(chain.from_iterable(regions.sources))
            members = _members(regions.sources, [[source] for source in distinct])
            labels = LabelMap(regions.codes, regions.grid, members, regions.ignored)
            views = slice_views(scan.volume, labels, None, dataset.channels)
            pickle.dump((views, regions.sources), spool)
            del scan, regions, labels  # Free them before the next case is read.
        checked = check_dataset(config, dataset, case_stats, unreadable)
        sheets = ContactSheets(stage, checked.labelling.names)
        classes = [target.sources for target in checked.labelling.classes]
        spool.seek(0)
        for name in case_stats:
            views, sources = pickle.load(spool)
            sheets.add(name, views.with_classes(_members(sources, classes)))
        paths = [folder / sheet.name for sheet in sheets.close()]
        files.deliver(stage, folder, on_event)
    checked = with_unlabelled_pool(config, checked, file_reading, on_event)
    dry_runs = [*_check_network(config, checked, trust_code), *_check_loss(config, checked)]
    findings = [
        *checked.findings,
        *check_outlier_masks(case_stats, checked.labelling),
        *dict.fromkeys(dry_runs),
    ]
    return CheckResult(findings, _summary(checked), paths)


def _source_plan(config: Config, on_event: OnEvent) -> Plan | None:
    """Return the plan of the model to fine-tune, which decides how `train` reads the scans."""
    if config.train.init_from is None:
        return None
    from segtrain.planning.fine_tuning import read_source

    try:
        source = read_source(config, on_event)
    except InputError:  # The data can be checked before its source model has been trained.
        return None
    return source.plan if source else None


def _members(
    codes: Sequence[Collection[LabelSource]], classes: Sequence[Collection[LabelSource]]
) -> NDArray[np.bool_]:
    """Return a (code, class) matrix that is true where the two have a label source in common."""
    rows = [[bool(folded(code) & folded(sources)) for sources in classes] for code in codes]
    return np.array(rows, bool)


def _check_network(config: Config, stats: DatasetStats, trust_code: bool) -> list[Finding]:
    """Dry-run a network other than the built-in U-Net, as planning would."""
    if config.model.network == "unet" and not config.train.init_from:
        return []
    # These import torch, which takes seconds.
    from segtrain.custom.training import import_custom_code, with_trusted_network
    from segtrain.planning.planner import dry_run_network

    try:
        import_custom_code(with_trusted_network(config, trust_code))
        has_errors = any(finding.severity == "error" for finding in stats.findings)
        if not config.train.init_from and not has_errors:
            dry_run_network(config, stats)
    except InputError as error:
        return [Finding("error", str(error))]
    return []


def _check_loss(config: Config, stats: DatasetStats) -> list[Finding]:
    """Check that `loss.class_weights` names existing classes, and dry-run a custom loss."""
    loss = config.loss
    labelling = stats.labelling
    if not labelling.classes or not (loss.class_weights or is_reference(loss.type)):
        return []
    from segtrain.custom.loss import custom_objective
    from segtrain.planning.reasons import Reasons
    from segtrain.planning.recipe import plan_activation, plan_class_weights
    from segtrain.planning.sizing import implied_type

    events: list[Event] = []
    try:
        plan_class_weights(loss, labelling, Reasons())
        if is_reference(loss.type):
            activation = plan_activation(config, labelling, Reasons())
            is_planar = implied_type(config) == "unet2.5d"
            has_pool = bool(stats.pool.scans)
            custom_objective(loss, activation, labelling, is_planar, has_pool, events.append)
    except InputError as error:
        return [Finding("error", str(error))]
    return [Finding("warning", e.message) for e in events if isinstance(e, WarningEvent)]


def _counts(cases: int, readable: int, split: Split) -> dict[str, Any]:
    sides = {side: len(ids) for side, ids in asdict(split).items()}
    return {"cases": cases, "readable": readable, "split": sides}


def _summary(dataset_stats: DatasetStats) -> dict[str, Any]:
    case_stats = list(dataset_stats.case_stats.values())
    summary = _counts(len(dataset_stats.dataset.cases), len(case_stats), dataset_stats.split)
    if not case_stats:
        return summary
    if dataset_stats.dataset.unlabelled:
        pool = dataset_stats.pool
        summary["unlabelled"] = {
            "scans": len(dataset_stats.dataset.unlabelled),
            "usable": len(pool.scans),
            "copies": len(pool.copies),
            "held_out": len(pool.held_out),
        }
    return summary | {
        "channels": len(case_stats[0].channels),
        "shape": _spread([stats.shape for stats in case_stats]),
        "spacing_mm": _spread([stats.spacing_mm for stats in case_stats]),
        "classes": _class_summaries(dataset_stats),
        "empty_masks": sum(not stats.regions for stats in case_stats),
    }


def _spread(values: Sequence[Sequence[float]]) -> dict[str, list[float]]:
    """Return the minimum, median and maximum along each axis."""
    rows = np.percentile(values, [0, 50, 100], axis=0).round(3).tolist()
    return dict(zip(("least", "median", "most"), rows, strict=True))


def _class_summaries(dataset_stats: DatasetStats) -> dict[str, dict[str, Any]]:
    case_stats = dataset_stats.case_stats.values()
    unannotated = [
        unannotated_classes(stats.drawn, dataset_stats.labelling) for stats in case_stats
    ]
    classes: dict[str, dict[str, Any]] = {}
    for number, target in enumerate(dataset_stats.labelling.classes):
        sizes_ml = []
        for stats in case_stats:
            voxels = sum(region.voxels for region in regions_of(stats, target.sources))
            if voxels:
                sizes_ml.append(voxels * stats.grid.voxel_ml)
        median = float(np.median(sizes_ml)) if sizes_ml else None
        classes[target.name] = {"value": target.value, "cases": len(sizes_ml), "median_ml": median}
        # A label map does not record which classes were annotated.
        if any(stats.drawn is not None for stats in case_stats):
            classes[target.name]["drawn"] = sum(number not in missing for missing in unannotated)
    return classes
