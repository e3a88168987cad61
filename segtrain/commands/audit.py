"""`segtrain audit`: ranks a run's held-out masks by how likely they are to be wrong."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from segtrain.data.case_stats import image_digest
from segtrain.data.discovery.cases import Case
from segtrain.errors import join_truncated
from segtrain.evaluation.audit.evidence import HeldOutPrediction, examine, gather
from segtrain.evaluation.audit.ranking import SUSPECT_FROM, Verdict, rank
from segtrain.evaluation.held_out import held_out_evaluation, require_held_out_cases
from segtrain.events import Note, OnEvent, Progress, WarningEvent, WarningLog, log_event
from segtrain.inference.predictor import open_device, read_model_files
from segtrain.inference.segmenter import Segmenter
from segtrain.model.model_file import ModelFile
from segtrain.outputs import ResultFolder, Tag, staging_folder, write_table, write_text
from segtrain.report.html import render
from segtrain.report.pictures import AMPLE_BYTES, GALLERY_BYTES, draw_class
from segtrain.runs.folder import Run, find_run

TABLE = "cases.csv"
PAGE = "report.html"
RESULTS = ResultFolder(Tag("audit"), PAGE, (TABLE,))
MIN_CASES = 10  # With fewer, outliers cannot be told from typical cases.
REMEDY = "Give a run that was trained with --cv, which holds every case out once"


@dataclass(frozen=True)
class Audit:
    page: Path
    names: Sequence[str]  # class names
    verdicts: list[Verdict]  # worst first

    @property
    def suspects(self) -> dict[str, list[Verdict]]:
        return _suspects_by_case(self.verdicts)


def audit(
    run_folder: str | Path | None = None,
    *,
    device: str = "auto",
    precision: str = "auto",
    memory: str | int = "auto",
    trust_code: bool = False,
    on_event: OnEvent = log_event,
) -> Audit:
    """Compare each held-out mask with the model's prediction, and write the ranking.

    The masks are read from their files again, so a corrected mask drops off the list without
    retraining.
    """
    log = WarningLog(on_event)
    run = Run(find_run(run_folder, log))
    models = read_model_files(run.folder, log)
    require_held_out_cases(run, f"A model cannot judge masks that it has learned. {REMEDY}.")
    evaluation = held_out_evaluation([run], models, log)
    cases = evaluation.cases
    names = evaluation.reader.labelling.names
    if len(cases) < MIN_CASES:
        problem = f"Only {len(cases)} cases were held out, too few to identify outliers"
        log(WarningEvent(f"{problem}. {REMEDY}."))
    elif not run.folds():
        log(Note(f"Only the {len(cases)} held-out cases are audited. {REMEDY}."))
    for model in models:
        model.refuse_untrusted(trust_code)
    folder = RESULTS.choose(run.folder / "audit", run.folder / "audit", log)
    hardware = open_device(device, precision, memory, log)

    def load(file: ModelFile) -> Segmenter:
        return Segmenter([file.load(trust_code, log)], *hardware, log, scratch=run.folder)

    def examine_with_progress(task: str, selected: Sequence[Case]) -> Iterator[HeldOutPrediction]:
        for done, examined in enumerate(examine(evaluation, selected, load), start=1):
            yield examined
            log(Progress(task, done, len(selected)))

    evidence = {}
    trained_on = []
    for examined in examine_with_progress("Auditing", cases):
        case_id = examined.case.id
        evidence[case_id] = gather(examined.truth, examined.predicted, examined.confidence)
        # A held-out scan may have trained a fine-tuned model's source, or have a second name.
        if image_digest(examined.image) in evaluation.models[case_id][0].trained_on:
            trained_on.append(case_id)
    if trained_on:
        problem = f"The model was trained on {join_truncated(trained_on)}"
        log(WarningEvent(f"{problem}, so it may reproduce errors in their masks, and miss them."))
    verdicts = rank(evidence, names)
    pictures = _draw_suspects(verdicts, cases, partial(examine_with_progress, "Drawing suspects"))
    rows = ((v.case, names[v.class_index], round(v.score, 2), v.reason) for v in verdicts)
    page = render(
        "audit.html.j2",
        title=run.name,
        names=names,
        verdicts=verdicts,
        suspects=_suspects_by_case(verdicts),
        pictures=pictures,
        warnings=log.warnings,
        suspect_from=SUSPECT_FROM,
    )
    with staging_folder(folder) as stage:
        write_text(stage / PAGE, page)
        write_table(stage / TABLE, ("case", "class", "score", "reason"), rows)
        RESULTS.deliver(stage, folder, log)
    return Audit(folder / PAGE, names, verdicts)


def _suspects_by_case(verdicts: Sequence[Verdict]) -> dict[str, list[Verdict]]:
    """Group the suspects by case, worst first. One faulty file can affect all its classes."""
    cases: dict[str, list[Verdict]] = {}
    for verdict in verdicts:
        if verdict.is_suspect:
            cases.setdefault(verdict.case, []).append(verdict)
    return cases


def _draw_suspects(
    verdicts: Sequence[Verdict],
    cases: Sequence[Case],
    examine: Callable[[Sequence[Case]], Iterator[HeldOutPrediction]],
) -> dict[Verdict, str]:
    """Draw each suspect as HTML.

    Their cases are predicted a second time, since suspects are only known after all are ranked.
    """
    suspects = _suspects_by_case(verdicts)
    available_bytes = min(AMPLE_BYTES, GALLERY_BYTES // max(1, sum(map(len, suspects.values()))))
    pictures = {}
    for examined in examine([case for case in cases if case.id in suspects]):
        volumes = examined.image, examined.truth, examined.predicted
        for verdict in suspects[examined.case.id]:
            pictures[verdict] = draw_class(*volumes, verdict.class_index, available_bytes)
    return pictures
