"""Reading the validation scores in nnU-Net's summary.json, for `segtrain compare`."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import TypeVar

from segtrain.data.discovery.layouts import read_declaration, read_json
from segtrain.errors import InputError
from segtrain.evaluation.comparison.results import (
    Results,
    Score,
    ScoredCase,
    pooled,
    reading_scores,
    warn_of_unscored,
)
from segtrain.events import OnEvent, WarningEvent
from segtrain.io import scan_stem
from segtrain.metrics.summary import METRICS_FILE
from segtrain.runs.folder import Run

T = TypeVar("T")
SUMMARY = "summary.json"
KEYS = {"dice": "Dice", "iou": "IoU"}


def read_nnunet(folder: Path, score: Score, on_event: OnEvent) -> Results | None:
    """Read the scores of nnU-Net's validation folder, fold or model. None for any other folder."""
    run = Run(folder)
    if (folder / METRICS_FILE).exists() or run.plan.exists():
        return None
    direct = [path for path in (folder / SUMMARY, run.validation / SUMMARY) if path.exists()]
    paths = direct[:1] or [fold.validation / SUMMARY for fold in run.folds()]
    scored = [_read_summary(path, score) for path in paths if path.exists()]
    if not scored:
        return None
    warn_of_unscored(folder, [path.parents[1] for path in paths if not path.exists()], on_event)
    if "fold_all" in folder.resolve().parts[-2:]:
        raise InputError(
            f"{folder} scores the cases that nnU-Net trained on, as fold_all. Give a numbered "
            "fold, or score other cases with `segtrain validate --predictions`."
        )
    return pooled(folder, scored)


def match_class_names(results: Results, others: Sequence[Results], on_event: OnEvent) -> Results:
    """Rename nnU-Net's classes to those of the segtrain runs that have the same mask values.

    A class whose name already occurs in one of those runs keeps it.
    """
    known = [pair for other in others if not other.is_nnunet for pair in other.classes.items()]
    by_values = {values: name for name, values in known if name not in results.classes}
    names = {
        name: by_values[values]
        for name, values in results.classes.items()
        if results.is_nnunet and name not in dict(known) and values in by_values
    }
    if names:
        pairs = ", ".join(f"{old} as {new}" for old, new in names.items())
        on_event(WarningEvent(f"Classes of {results.folder} are matched by their values: {pairs}."))
    return _renamed(results, names) if names else results


def _read_summary(path: Path, score: Score) -> Results:
    if score.name not in KEYS:
        raise InputError(
            f"{path} has no {score.name}. Score nnU-Net's masks with "
            "`segtrain validate --predictions`, and give the folder of the results."
        )
    summary = read_json(path)
    cases = {}
    with reading_scores(path, score):
        # A key is a value, or a region such as "(1, 2)".
        values = {key: frozenset(map(int, re.findall(r"\d+", key))) for key in summary["mean"]}
        classes = {key: labels for key, labels in values.items() if any(labels)}
        for case in summary["metric_per_case"]:
            scores = {key: case["metrics"][key][KEYS[score.name]] for key in classes}
            name = scan_stem(Path(PureWindowsPath(case["reference_file"]).name))
            cases[name] = ScoredCase(
                {key: None if math.isnan(d) else score.checked(d) for key, d in scores.items()}
            )
    declared = _declared_names(path)
    names = {key: declared.get(labels, f"class_{key}") for key, labels in classes.items()}
    return _renamed(Results(path.parent, classes, cases, is_nnunet=True), names)


def _declared_names(summary: Path) -> dict[frozenset[int], str]:
    """Read class names from the dataset.json that nnU-Net copies to its model and results."""
    for folder in summary.resolve().parents[:3]:
        if (folder / "dataset.json").exists():
            classes = read_declaration(folder / "dataset.json").classes or {}
            return {frozenset(values): name for name, values in classes.items()}
    return {}


def _renamed(results: Results, names: Mapping[str, str]) -> Results:
    def rename(by_class: Mapping[str, T]) -> dict[str, T]:
        return {names.get(name, name): value for name, value in by_class.items()}

    cases = {case: ScoredCase(rename(scored.scores)) for case, scored in results.cases.items()}
    return replace(results, classes=rename(results.classes), cases=cases)
