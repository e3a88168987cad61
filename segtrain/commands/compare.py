"""`segtrain compare`: runs side by side on their common cases."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segtrain.errors import InputError
from segtrain.evaluation.comparison.differences import compare_runs
from segtrain.evaluation.comparison.page import figure_paths, write_page, write_summary
from segtrain.evaluation.comparison.results import METRICS, Results, Score, read_results
from segtrain.events import OnEvent, WarningLog, log_event
from segtrain.metrics.summary import SUMMARY_TABLE
from segtrain.nnunet.summary import SUMMARY, named_as_others, read_nnunet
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

FOLDER, PAGE, DATA = "comparison", "comparison.html", "comparison.json"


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
    log, chosen = WarningLog(on_event), Score(score)
    read = [_read(path.expanduser(), chosen, log) for path in paths]
    folders = [results.folder.resolve() for results in read]
    runs = {
        name: named_as_others(results, read, log)
        for name, results in zip(_names(folders), read, strict=True)
    }
    text = json.dumps(compare_runs(runs, chosen, log), indent=2, allow_nan=False) + "\n"
    content = json.loads(text)
    output = output and output.expanduser()
    wanted = output or Path(FOLDER)
    tag = Tag("compare", origin_of_folders(sorted(folders), wanted))
    results = ResultFolder(tag, PAGE, (DATA, SUMMARY_TABLE), (FIGURE_PATTERN,))
    check_folder(output or Path())
    folder = results.choose(wanted, (output or Path()) / FOLDER, on_event, figure_paths([*runs]))
    with staging_folder(folder) as stage:
        classes = list(next(iter(runs.values())).classes)
        write_page(stage / PAGE, content, [each.training for each in read], classes)
        write_summary(stage / SUMMARY_TABLE, content)
        write_text(stage / DATA, text)
        results.deliver(stage, folder, on_event)
    return Comparison(folder / PAGE, content)


def _read(path: Path, score: Score, on_event: OnEvent) -> Results:
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a run or a validation folder.")
    folder = path.parent if path.name in (METRICS, SUMMARY) else path
    if not folder.is_dir():
        raise InputError(
            f"{path} is a file, with no scores. Give a run or a validation folder: "
            "`segtrain validate` writes one for a model file."
        )
    return read_nnunet(folder, score, on_event) or read_results(folder, score, on_event)


def _names(folders: Sequence[Path]) -> list[str]:
    """The shortest end of each path that tells it from the others, and is more than `fold_0`."""
    names: list[str] = []
    for folder in folders:
        parts = folder.parts
        for count in range(1, len(parts) + 1):
            is_shared = any(o != folder and o.parts[-count:] == parts[-count:] for o in folders)
            if not is_shared and not parts[-count].startswith(("validation", "fold_")):
                break
        end = Path(*parts[-count:]).as_posix()
        names.append(next(name for name in numbered(end) if name not in names))
    return names
