"""`segtrain compare`: tests whether runs differ on the cases that they share."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segtrain.errors import InputError
from segtrain.evaluation.comparison.differences import compare_runs
from segtrain.evaluation.comparison.page import figure_paths, write_page, write_summary
from segtrain.evaluation.comparison.results import Results, Score, read_results
from segtrain.events import OnEvent, WarningLog, log_event
from segtrain.metrics.summary import METRICS_FILE, SUMMARY_TABLE
from segtrain.nnunet.summary import SUMMARY, match_class_names, read_nnunet
from segtrain.outputs import (
    ResultFolder,
    Tag,
    check_folder,
    numbered,
    origin_of_folders,
    staging_folder,
    write_text,
)
from segtrain.report.plots import FIGURE_PATTERN

FOLDER = "comparison"
PAGE = "comparison.html"
DATA = "comparison.json"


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
    folder = files.choose(wanted, parent / FOLDER, on_event, figure_paths([*runs]))
    with staging_folder(folder) as stage:
        classes = list(next(iter(runs.values())).classes)
        write_page(stage / PAGE, content, [results.training for results in loaded], classes)
        write_summary(stage / SUMMARY_TABLE, content)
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
