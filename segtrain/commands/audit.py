"""`segtrain audit`: ranks a run's held-out masks by how likely they are to be wrong."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from segtrain.data.case_stats import image_digest
from segtrain.data.discovery.cases import Case
from segtrain.errors import join_truncated
from segtrain.evaluation.audit.evidence import Examined, examine, gather
from segtrain.evaluation.audit.page import draw_suspects, suspects_by_case, write_page
from segtrain.evaluation.audit.ranking import Verdict, rank
from segtrain.evaluation.held_out import held_out_evaluation, refuse_nothing_held_out
from segtrain.events import Note, OnEvent, Progress, WarningEvent, WarningLog, log_event
from segtrain.inference.predictor import open_device, read_model_files
from segtrain.inference.segmenter import Segmenter
from segtrain.model.model_file import ModelFile
from segtrain.outputs import ResultFolder, Tag, staging_folder, write_table
from segtrain.runs.folder import Run, find_run

FOLDER, TABLE, PAGE = "audit", "cases.csv", "report.html"
RESULTS = ResultFolder(Tag("audit"), PAGE, (TABLE,))
ENOUGH_CASES = 10  # to tell what is usual
REMEDY = "Give a run that was trained with --cv, which holds every case out once"


@dataclass(frozen=True)
class Audit:
    page: Path
    names: Sequence[str]  # of the classes
    verdicts: list[Verdict]  # worst first

    @property
    def suspects(self) -> dict[str, list[Verdict]]:
        return suspects_by_case(self.verdicts)


def audit(
    given: str | Path | None = None,
    *,
    device: str = "auto",
    precision: str = "auto",
    memory: str | int = "auto",
    trust_code: bool = False,
    on_event: OnEvent = log_event,
) -> Audit:
    """The masks are read as they are now, so corrected ones leave the list without training."""
    log = WarningLog(on_event)
    run = Run(find_run(given, log))
    models = read_model_files(run.folder, log)
    refuse_nothing_held_out(run, f"A model cannot judge masks that it has learned. {REMEDY}.")
    evaluation = held_out_evaluation([run], models, log)
    cases, names = evaluation.cases, evaluation.reader.labelling.names
    _say_how_few(run, len(cases), log)
    for model in models:
        model.refuse_untrusted(trust_code)
    folder = RESULTS.choose(run.folder / FOLDER, run.folder / FOLDER, log)
    hardware = open_device(device, precision, memory, log)

    def load(file: ModelFile) -> Segmenter:
        return Segmenter([file.load(trust_code, log)], *hardware, log, scratch=run.folder)

    def examining(task: str) -> Callable[[Sequence[Case]], Iterator[Examined]]:
        return lambda own: _counted(examine(evaluation, own, load), task, len(own), log)

    evidence, learned = {}, []
    for own in examining("Auditing")(cases):
        evidence[own.case.id] = gather(own.truth, own.predicted, own.sureness)
        if image_digest(own.image) in evaluation.models[own.case.id][0].trained_on:
            learned.append(own.case.id)
    if learned:  # by the source of a fine-tuning, or under another name
        found = f"The model was trained on {join_truncated(learned)}"
        log(WarningEvent(f"{found}, so it may have learned a fault of theirs, and miss it."))
    verdicts = rank(evidence, names)
    pictures = draw_suspects(verdicts, cases, examining("Drawing suspects"))
    rows = ((v.case, names[v.class_index], round(v.score, 2), v.reason) for v in verdicts)
    with staging_folder(folder) as stage:
        write_page(stage / PAGE, run.name, names, verdicts, pictures, log.warnings)
        write_table(stage / TABLE, ("case", "class", "score", "reason"), rows)
        RESULTS.deliver(stage, folder, log)
    return Audit(folder / PAGE, names, verdicts)


def _say_how_few(run: Run, count: int, on_event: OnEvent) -> None:
    if count < ENOUGH_CASES:
        found = f"Only {count} cases were held out, too few to tell what is usual"
        on_event(WarningEvent(f"{found}. {REMEDY}."))
    elif not run.folds():
        on_event(Note(f"Only the {count} held-out cases are audited. {REMEDY}."))


def _counted(
    cases: Iterator[Examined], task: str, total: int, on_event: OnEvent
) -> Iterator[Examined]:
    for done, case in enumerate(cases, start=1):
        yield case
        on_event(Progress(task, done, total))
