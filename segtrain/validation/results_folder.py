"""Where a validation's files go, so that they replace only those of the same model and data."""

import itertools
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from segtrain.config import DataConfig
from segtrain.discovery.cases import Case
from segtrain.io.marks import Origin, head_of, is_own, origin_of_folders, read_mark, write_mark
from segtrain.io.replacing import in_the_way, kept, numbered
from segtrain.io.unmarked import is_old_output
from segtrain.runs.folder import Run
from segtrain.validation.reporting import Result
from segtrain.validation.scoring import CaseScorer

REPORT, METRICS, TABLE = "report.html", "metrics.json", "cases.csv"


@dataclass(frozen=True)
class ResultsFolder:
    """The report's mark stands for the two tables too, which have no room for one."""

    origin: Origin
    cases: Sequence[Case]
    saves_masks: bool

    @classmethod
    def of(
        cls,
        folder: Path,
        runs: Sequence[Path],
        data: DataConfig,
        masks: Path | None,
        cases: Sequence[Case],
        is_held_out: bool,
    ) -> Self:
        models: Sequence[Path | None] = runs or [None]
        folders = [*models, data.root, data.table, masks]
        origin = origin_of_folders(folders, folder, data.images, data.labels, is_held_out)
        return cls(origin, cases, not masks)

    def choose(self, scorer: CaseScorer, is_given: bool) -> CaseScorer:
        """The scorer, with a folder in which nothing must be kept. It stays within a given one."""
        usual = scorer.folder
        if not (old := self._obstacle(scorer)):
            return scorer
        first = usual / "validation" if is_given else usual
        folders = map(first.with_name, numbered(first.name))
        scorers = (replace(scorer, folder=folder) for folder in folders)
        chosen = next(itertools.filterfalse(self._obstacle, scorers))
        scorer.log(kept(old, chosen.folder))
        return chosen

    def marked(self, result: Result) -> Result:
        folder = result.folder
        write_mark(folder / REPORT, "validate", self.origin, [folder / METRICS, folder / TABLE])
        return result

    def _obstacle(self, scorer: CaseScorer) -> Path | None:
        folder, run = scorer.folder, Run(scorer.folder.parent)
        if folder.is_file() or (folder == run.validation and run.plan.exists()):
            return folder
        tables = [folder / METRICS, folder / TABLE]
        is_old = self._is_old(folder)
        is_same = is_old or is_own(folder / REPORT, "validate", self.origin, tables)
        return in_the_way([*tables, folder / REPORT], lambda _: is_same) or in_the_way(
            scorer.files(self.cases, self.saves_masks),
            lambda old: is_own(old, "validate", None) or (is_old and is_old_output(old)),
        )

    def _is_old(self, folder: Path) -> bool:
        """Whether release 0.1, which left no mark, scored these cases there."""
        report = folder / REPORT
        if b": segmentation report</title>" in head_of(report) and not read_mark(report):
            with suppress(OSError, ValueError, LookupError, TypeError):
                scored = json.loads((folder / METRICS).read_bytes())["cases"]
                return {case["case"] for case in scored} == {case.id for case in self.cases}
        return False
