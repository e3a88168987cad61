"""`segtrain audit`: ranks a run's held-out masks by how likely they are to be wrong."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from segtrain.audit.evidence import gather
from segtrain.audit.page import draw_suspects, write_page
from segtrain.audit.predictions import Examined, examine
from segtrain.audit.ranking import Verdict, rank
from segtrain.dataset.case_stats import image_digest
from segtrain.discovery.cases import Case
from segtrain.errors import InputError, join_truncated
from segtrain.events import Note, OnEvent, Progress, WarningEvent, WarningLog, log_event
from segtrain.files import check_folder, write_table
from segtrain.inference.predictor import open_device, read_model_files
from segtrain.inference.segmenter import Segmenter
from segtrain.io.marks import is_own, write_mark
from segtrain.io.replacing import in_the_way, kept, numbered
from segtrain.model.modelfile import read_model_file
from segtrain.runs.folder import Run, find_run
from segtrain.runs.resuming import stored_config
from segtrain.validation.held_out import held_out_cases, owners_of
from segtrain.validation.scoring import CaseScorer

FOLDER, TABLE, PAGE = "audit", "cases.csv", "report.html"
ENOUGH_CASES = 10  # to tell what is usual


@dataclass(frozen=True)
class Audit:
    page: Path
    names: Sequence[str]  # of the classes
    verdicts: list[Verdict]  # worst first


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
    cases = _cases(run, log)
    for model in models:
        model.refuse_untrusted(trust_code)
    folder, plan = _free_folder(run, log), models[0].plan
    hardware = open_device(device, precision, memory, log)
    align, names = stored_config(run).data.align, plan.labelling.names
    reader = CaseScorer(plan.labelling, align, folder, log, file_reading=plan.preprocessing.reading)

    def load(part: Run) -> Segmenter:
        model = read_model_file(part.weights).load(trust_code, log)
        return Segmenter([model], *hardware, log, scratch=run.folder)

    def examining(task: str) -> Callable[[Sequence[Case]], Iterator[Examined]]:
        return lambda own: _counted(examine(run, own, reader.load, load), task, len(own), log)

    evidence, learned, owners = {}, [], owners_of(run.trained_parts())
    trained_on = {Run(model.path.parent): model.trained_on for model in models}
    for own in examining("Auditing")(cases):
        evidence[own.case.id] = gather(own.truth, own.predicted, own.sureness)
        if image_digest(own.image) in trained_on[owners[own.case.id]]:
            learned.append(own.case.id)
    if learned:  # by the source of a fine-tuning, or under another name
        found = f"The model was trained on {join_truncated(learned)}"
        log(WarningEvent(f"{found}, so it may have learned a fault of theirs, and miss it."))
    verdicts = rank(evidence, names)
    pictures = draw_suspects(verdicts, cases, examining("Drawing suspects"))
    write_page(folder / PAGE, run.name, names, verdicts, pictures, log.warnings)
    rows = ((v.case, names[v.class_index], round(v.score, 2), v.reason) for v in verdicts)
    write_table(folder / TABLE, ("case", "class", "score", "reason"), rows)
    write_mark(folder / PAGE, "audit", covering=[folder / TABLE])
    return Audit(folder / PAGE, names, verdicts)


def _cases(run: Run, on_event: OnEvent) -> list[Case]:
    remedy = "Train with --cv, which holds every case out once"
    if run.folder.is_file():
        raise InputError(f"{run.folder} is a model file, which names no cases. Give its run.")
    if not (cases := held_out_cases(run)):
        raise InputError(
            f"{run.folder} held nothing out, and a model cannot judge masks that it has learned. "
            f"{remedy}."
        )
    if len(cases) < ENOUGH_CASES:
        found = f"Only {len(cases)} cases were held out, too few to tell what is usual"
        on_event(WarningEvent(f"{found}. {remedy}."))
    elif not run.folds():
        on_event(Note(f"Only the {len(cases)} held-out cases are audited. {remedy}."))
    return cases


def _free_folder(run: Run, on_event: OnEvent) -> Path:
    """A table in which the user has noted what they checked is kept."""

    def obstacle(folder: Path) -> Path | None:
        is_same = is_own(folder / PAGE, "audit", None, [folder / TABLE])
        files = [folder / TABLE, folder / PAGE]
        return folder if folder.is_file() else in_the_way(files, lambda _: is_same)

    folder = next(run.folder / name for name in numbered(FOLDER) if not obstacle(run.folder / name))
    check_folder(folder)
    if old := obstacle(run.folder / FOLDER):
        on_event(kept(old, folder))
    return folder


def _counted(
    cases: Iterator[Examined], task: str, total: int, on_event: OnEvent
) -> Iterator[Examined]:
    for done, case in enumerate(cases, start=1):
        yield case
        on_event(Progress(task, done, total))
