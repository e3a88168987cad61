"""The summary.json in which nnU-Net v2 scores its own validation."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from segtrain.data.discovery.layouts import read_declaration, read_json
from segtrain.errors import InputError
from segtrain.evaluation.comparison.results import (
    METRICS,
    Results,
    Score,
    ScoredCase,
    pooled,
    reading_scores,
    warn_of_unscored,
)
from segtrain.events import OnEvent, WarningEvent
from segtrain.io import scan_stem
from segtrain.runs.folder import Run

SUMMARY = "summary.json"
KEYS = {"dice": "Dice", "iou": "IoU"}


def read_nnunet(folder: Path, score: Score, on_event: OnEvent) -> Results | None:
    """Of a validation folder, a fold, or a model with its folds. None if it is none of these."""
    run = Run(folder)
    if (folder / METRICS).exists() or run.plan.exists():
        return None
    own = [path for path in (folder / SUMMARY, run.validation / SUMMARY) if path.exists()]
    paths = own[:1] or [fold.validation / SUMMARY for fold in run.folds()]
    if not (scored := [_read_summary(path, score) for path in paths if path.exists()]):
        return None
    warn_of_unscored(folder, [path.parents[1] for path in paths if not path.exists()], on_event)
    if "fold_all" in folder.resolve().parts[-2:]:
        raise InputError(
            f"{folder} scores the cases that nnU-Net trained on, as fold_all. Give a numbered "
            "fold, or score other cases with `segtrain validate --predictions`."
        )
    return pooled(folder, scored)


def named_as_others(results: Results, others: Sequence[Results], on_event: OnEvent) -> Results:
    """A class whose name no run of segtrain has takes that of the class with the same values."""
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
    summary, cases = read_json(path), {}
    with reading_scores(path, score):
        # A key is a value, or a region such as "(1, 2)".
        values = {key: frozenset(map(int, re.findall(r"\d+", key))) for key in summary["mean"]}
        classes = {key: own for key, own in values.items() if any(own)}
        for case in summary["metric_per_case"]:
            found = {key: case["metrics"][key][KEYS[score.name]] for key in classes}
            name = scan_stem(Path(PureWindowsPath(case["reference_file"]).name))
            cases[name] = ScoredCase(
                {key: None if math.isnan(d) else score.checked(d) for key, d in found.items()}
            )
    declared = _declared_names(path)
    names = {key: declared.get(own, f"class_{key}") for key, own in classes.items()}
    return _renamed(Results(path.parent, classes, cases, is_nnunet=True), names)


def _declared_names(summary: Path) -> dict[frozenset[int], str]:
    """nnU-Net copies dataset.json to the model's folder, and beside its predictions."""
    for folder in summary.resolve().parents[:3]:
        if (path := folder / "dataset.json").exists():
            return {
                frozenset(v): name for name, v in (read_declaration(path).classes or {}).items()
            }
    return {}


def _renamed(results: Results, names: Mapping[str, str]) -> Results:
    return replace(
        results,
        classes={names.get(name, name): values for name, values in results.classes.items()},
        cases={
            case: ScoredCase({names.get(name, name): value for name, value in own.scores.items()})
            for case, own in results.cases.items()
        },
    )
