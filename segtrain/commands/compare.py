"""`segtrain compare`: tests whether runs differ on the cases that they share."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segtrain.errors import InputError
from segtrain.evaluation.comparison.differences import compare_runs
from segtrain.evaluation.comparison.results import (
    Results,
    Score,
    Training,
    format_p_value,
    format_training,
    read_results,
)
from segtrain.events import OnEvent, WarningLog, log_event
from segtrain.metrics.permutation import ALPHA, ENOUGH_PATIENTS, EXACT_PATIENTS
from segtrain.metrics.summary import METRICS_FILE, STATISTICS, SUMMARY_TABLE, Statistics
from segtrain.nnunet.summary import SUMMARY, match_class_names, read_nnunet
from segtrain.outputs import (
    ResultFolder,
    Tag,
    check_folder,
    numbered,
    origin_of_folders,
    staging_folder,
    write_table,
    write_text,
)
from segtrain.report.html import css_colour, render
from segtrain.report.plots import (
    COMPARISON_CHARTS,
    CURVES,
    FIGURE_PATTERN,
    PlotRow,
    named_figures,
    run_style,
    write_curves,
    write_rows,
)

FOLDER = "comparison"
PAGE = "comparison.html"
DATA = "comparison.json"

Json = Mapping[str, Any]


@dataclass(frozen=True)
class Comparison:
    page: Path
    content: dict[str, Any]  # as in comparison.json


def compare(
    paths: Sequence[Path],
    output: Path | None = None,
    on_event: OnEvent = log_event,
    score: str = "dice",
) -> Comparison:
    """Compare each later run or validation folder with the first, by a score of metrics.json."""
    if len(paths) < 2:
        raise InputError("it takes two runs to compare. Give the baseline, and then the others.")
    log = WarningLog(on_event)
    metric = Score(score)
    loaded = [_read(path.expanduser(), metric, log) for path in paths]
    folders = [results.folder.resolve() for results in loaded]
    runs = {
        name: match_class_names(results, loaded, log)
        for name, results in zip(_names(folders), loaded, strict=True)
    }
    text = json.dumps(compare_runs(runs, metric, log), indent=2, allow_nan=False) + "\n"
    content = json.loads(text)
    parent = output.expanduser() if output else Path()
    wanted = parent if output else Path(FOLDER)
    tag = Tag("compare", origin_of_folders(sorted(folders), wanted))
    files = ResultFolder(tag, PAGE, (DATA, SUMMARY_TABLE), (FIGURE_PATTERN,))
    check_folder(parent)
    folder = files.choose(wanted, parent / FOLDER, on_event, _figure_paths([*runs]))
    with staging_folder(folder) as stage:
        classes = list(next(iter(runs.values())).classes)
        _write_page(stage / PAGE, content, [results.training for results in loaded], classes)
        _write_summary(stage / SUMMARY_TABLE, content)
        write_text(stage / DATA, text)
        files.deliver(stage, folder, on_event)
    return Comparison(folder / PAGE, content)


def _read(path: Path, score: Score, on_event: OnEvent) -> Results:
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a run or a validation folder.")
    folder = path.parent if path.name in (METRICS_FILE, SUMMARY) else path
    if not folder.is_dir():
        raise InputError(
            f"{path} is a file, with no scores. Give a run or a validation folder: "
            "`segtrain validate` writes one for a model file."
        )
    return read_nnunet(folder, score, on_event) or read_results(folder, score, on_event)


def _names(folders: Sequence[Path]) -> list[str]:
    """Name each folder by the shortest ending of its path that no other folder has.

    An ending such as `fold_0` or `validation` is extended to include the run's name.
    """
    names: list[str] = []
    for folder in folders:
        for count in range(1, len(folder.parts) + 1):
            ending = folder.parts[-count:]
            is_shared = any(other != folder and other.parts[-count:] == ending for other in folders)
            if not is_shared and not ending[0].startswith(("validation", "fold_")):
                break
        candidates = numbered(Path(*ending).as_posix())
        names.append(next(name for name in candidates if name not in names))
    return names


def _write_page(
    path: Path, comparison: Json, trainings: Sequence[Training], classes: Sequence[str]
) -> None:
    """Write the page, and its plots beside it. The order of `classes` sets their colours."""
    score = Score(comparison["score"])
    runs, differences = comparison["runs"], comparison["differences"]
    names = [run["name"] for run in runs]
    for difference, file in zip(differences, _figure_paths(names)[1:], strict=True):
        _write_forest_plot(path.parent / file, difference, score, classes)
    histories = {name: training.histories for name, training in zip(names, trainings, strict=True)}
    page = render(
        "comparison.html.j2",
        **{**comparison, "score": score},
        curves_uri=write_curves(path.parent, histories, COMPARISON_CHARTS),
        planned=list(dict.fromkeys(key for run in runs for key in run["planned"])),
        axis_limit=_axis_limit(differences),
        alpha=ALPHA,
        enough_patients=ENOUGH_PATIENTS,
        exact_patients=EXACT_PATIENTS,
        format_p_value=format_p_value,
        format_training=format_training,
        run_style=run_style,
    )
    write_text(path, page)


def _write_summary(path: Path, comparison: Json) -> None:
    """Write the statistics of the compared score, with a row for each run and class."""
    rows = (
        [class_name, comparison["score"], *Statistics(**statistics).cells, run["name"]]
        for run in comparison["runs"]
        for class_name, statistics in run["statistics"].items()
    )
    write_table(path, ["class", "score", *STATISTICS, "run"], rows)


def _figure_paths(run_names: Sequence[str]) -> list[Path]:
    """The path of the learning curves, and then that of each later run's forest plot."""
    return [CURVES, *named_figures("differences", run_names[1:])]


def _write_forest_plot(path: Path, difference: Json, score: Score, classes: Sequence[str]) -> None:
    def row(label: str, colour: str, result: Json) -> PlotRow:
        return PlotRow(label, colour, interval=result["interval"] or (), point=result["mean"])

    rows = [row("Mean of classes", "#1c2530", difference)]
    for name, result in difference["classes"].items():
        rows.append(row(name, css_colour(classes.index(name)), result))
    write_rows(path, rows, f"{score.title}: {difference['run']} minus {difference['against']}")


def _axis_limit(differences: Sequence[Json]) -> float:
    """The largest absolute value in the page's forest plots, which all share one scale."""
    values = []
    for difference in differences:
        for result in (difference, *difference["classes"].values()):
            values += [result["mean"] or 0, *(result["interval"] or ())]
    return float(max(map(abs, values))) or 1.0
