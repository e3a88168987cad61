"""The audit's report.html: a single offline file that shows each suspect mask."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from segtrain.data.discovery.cases import Case
from segtrain.evaluation.audit.evidence import HeldOutPrediction
from segtrain.evaluation.audit.ranking import SUSPECT_FROM, Verdict
from segtrain.outputs import write_text
from segtrain.report.html import render
from segtrain.report.pictures import AMPLE_BYTES, GALLERY_BYTES, draw_class


def suspects_by_case(verdicts: Sequence[Verdict]) -> dict[str, list[Verdict]]:
    """Group the suspects by case, worst first. One faulty file can affect all its classes."""
    cases: dict[str, list[Verdict]] = {}
    for verdict in verdicts:
        if verdict.is_suspect:
            cases.setdefault(verdict.case, []).append(verdict)
    return cases


def draw_suspects(
    verdicts: Sequence[Verdict],
    cases: Sequence[Case],
    examine: Callable[[Sequence[Case]], Iterator[HeldOutPrediction]],
) -> dict[Verdict, str]:
    """Draw each suspect as HTML.

    Their cases are predicted a second time, since suspects are only known after all are ranked.
    """
    suspects = suspects_by_case(verdicts)
    available_bytes = min(AMPLE_BYTES, GALLERY_BYTES // max(1, sum(map(len, suspects.values()))))
    pictures = {}
    for examined in examine([case for case in cases if case.id in suspects]):
        volumes = examined.image, examined.truth, examined.predicted
        for verdict in suspects[examined.case.id]:
            pictures[verdict] = draw_class(*volumes, verdict.class_index, available_bytes)
    return pictures


def write_page(
    path: Path,
    title: str,
    names: Sequence[str],
    verdicts: Sequence[Verdict],
    pictures: Mapping[Verdict, str],
    warnings: Sequence[str],
) -> None:
    page = render(
        "audit.html.j2",
        title=title,
        names=names,
        verdicts=verdicts,
        suspects=suspects_by_case(verdicts),
        pictures=pictures,
        warnings=warnings,
        suspect_from=SUSPECT_FROM,
    )
    write_text(path, page)
