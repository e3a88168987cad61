"""The audit's report.html: one file, with no script and no network."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from segtrain.data.discovery.cases import Case
from segtrain.evaluation.audit.evidence import Examined
from segtrain.evaluation.audit.ranking import SUSPECT_FROM, Verdict
from segtrain.outputs import write_text
from segtrain.report.html import render
from segtrain.report.pictures import AMPLE_BYTES, GALLERY_BYTES, draw_class


def suspects_by_case(verdicts: Sequence[Verdict]) -> dict[str, list[Verdict]]:
    """Worst first. One flipped file makes a suspect of each of its classes."""
    cases: dict[str, list[Verdict]] = {}
    for verdict in verdicts:
        if verdict.is_suspect:
            cases.setdefault(verdict.case, []).append(verdict)
    return cases


def draw_suspects(
    verdicts: Sequence[Verdict],
    cases: Sequence[Case],
    examine: Callable[[Sequence[Case]], Iterator[Examined]],
) -> dict[Verdict, str]:
    """Their cases are predicted again, since nothing is a suspect until all have been seen."""
    suspects, pictures = suspects_by_case(verdicts), {}
    available_bytes = min(AMPLE_BYTES, GALLERY_BYTES // max(1, sum(map(len, suspects.values()))))
    for own in examine([case for case in cases if case.id in suspects]):
        for verdict in suspects[own.case.id]:
            masks = own.truth, own.predicted
            pictures[verdict] = draw_class(own.image, *masks, verdict.class_index, available_bytes)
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
