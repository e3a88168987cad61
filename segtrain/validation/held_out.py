"""Validation of a run on the cases that it held out, alone or pooled over its folds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from segtrain.config import load_config
from segtrain.dataset.case_stats import image_digest
from segtrain.discovery.cases import Case
from segtrain.discovery.finder import find_cases
from segtrain.errors import InputError, join_truncated
from segtrain.evaluation.summary import summarise
from segtrain.events import Note, OnEvent, TrainedOnWarning, WarningEvent, WarningLog
from segtrain.inference.segmenter import Segmenter
from segtrain.io import Scan
from segtrain.labels import LabelMap
from segtrain.model.modelfile import Model, read_model_file, write_model
from segtrain.runs.budget import Budget
from segtrain.runs.folder import Run
from segtrain.runs.provenance import HeldOutScores
from segtrain.runs.resuming import stored_config
from segtrain.validation.options import DEFAULT_OPTIONS, ScoreOptions
from segtrain.validation.reporting import Result, publish
from segtrain.validation.scoring import CaseScorer, Predict, Scores
from segtrain.validation.stray_components import classes_in_one_piece

LoadParts = Callable[[Sequence[Run]], Segmenter]


def held_out_cases(run: Run, parts: Sequence[Run] = ()) -> list[Case]:
    """The cases that these parts of the run did not train on: by default, all that have a model."""
    if not (ids := list(owners_of(parts or run.trained_parts()))):
        return []
    remedy = f"If the data has moved, correct data.root in {run.config}, or use --data."
    try:
        cases = {case.id: case for case in find_cases(stored_config(run).data).cases}
    except InputError as error:
        raise InputError(f"{error} {remedy}") from error
    if missing := [case for case in ids if case not in cases]:
        raise InputError(
            f"the held-out cases {join_truncated(missing)} are no longer there. {remedy}"
        )
    return [cases[case] for case in ids]


def owners_of(parts: Sequence[Run]) -> dict[str, Run]:
    """Each held-out case's id, and the run or fold that held it out."""
    splits = {part: part.read_plan().split for part in parts}
    return {case: part for part, split in splits.items() if split for case in split.val}


def validate_run(
    run: Run,
    folder: Path,
    make_segmenter: Callable[[Sequence[Model]], Segmenter],
    log: WarningLog,
    *,
    preview: bool = False,
    trust_code: bool = False,
    unwritten: Model | None = None,
    options: ScoreOptions = DEFAULT_OPTIONS,
) -> Result:
    """Predict each held-out case with the model that did not train on it, and score them all.

    A model that has just been trained is `unwritten`. The scores choose its component filter, and
    only then is its file written, so that the file is final when it appears.
    """

    def load(parts: Sequence[Run]) -> Segmenter:
        return make_segmenter(
            [unwritten or read_model_file(parts[0].weights).load(trust_code, log)]
        )

    predict = by_owners([owners_of([run] if unwritten else run.trained_parts())], load)
    return _validate(run, folder, predict, log, preview, unwritten is not None, unwritten, options)


def by_owners(owners: Sequence[Mapping[str, Run]], load: LoadParts) -> Predict:
    """Predicts a case with the part of each run that held it out. Only those are kept loaded."""
    loaded: dict[tuple[Run, ...], Segmenter] = {}

    def predict(case: Case, scan: Scan) -> LabelMap:
        if (parts := tuple(own[case.id] for own in owners)) not in loaded:
            loaded.clear()
            loaded[parts] = load(parts)
        return loaded[parts].segment(scan.volume)

    return predict


def warn_of_trained_on(seen: Sequence[str], count: int, on_event: OnEvent) -> None:
    if seen:
        found = f"{len(seen)} of these {count} cases were trained on ({join_truncated(seen)})"
        message = f"{found}, so the scores are higher than new scans will get."
        on_event(TrainedOnWarning(message, tuple(seen)))


def warn_of_unlike_budgets(folds: Sequence[Run], on_event: OnEvent) -> None:
    budgets = {fold.folder.name: Budget.of(load_config(fold.config).train) for fold in folds}
    if len(set(budgets.values())) > 1:
        found = ", ".join(f"{name} {budget}" for name, budget in budgets.items())
        remedy = "Train them all with the largest before you report the pooled score."
        on_event(WarningEvent(f"The folds have unlike budgets: {found}. {remedy}"))


def pool_folds(run: Run, log: WarningLog) -> Result:
    """Score the masks that the folds saved, together, and choose the filter on them all."""
    labelling, owners = run.read_plan().labelling, owners_of(run.trained_parts())

    def saved(case: Case, scan: Scan) -> LabelMap:
        fold = owners[case.id]
        try:
            return CaseScorer(labelling, "world", fold.validation, log).saved(case, scan)
        except InputError as error:
            raise InputError(
                f"{fold.folder.name} has lost its mask of {case.id}: {error} To write it again, "
                f"run `segtrain validate {fold.folder}`."
            ) from error

    # Once it is chosen, `validate` on a fold saves filtered masks, which cannot show its gain.
    filters = {read_model_file(fold.model).plan.largest_component_only for fold in run.folds()}
    is_chosen = len(filters) == 1 and any(filters)
    return _validate(run, run.validation, saved, log, False, not is_chosen)


def _validate(
    run: Run,
    folder: Path,
    predict: Predict,
    log: WarningLog,
    preview: bool,
    choose_filter: bool,
    unwritten: Model | None = None,
    options: ScoreOptions = DEFAULT_OPTIONS,
) -> Result:
    plans, trained_on = {}, {}
    parts = [run] if unwritten else run.trained_parts()
    warn_of_unlike_budgets(parts, log)
    for part in parts:
        model = unwritten or read_model_file(part.weights)
        # A fine-tuned model has also seen all that its source saw.
        plans[part], trained_on[part] = model.plan, model.trained_on
    plan, cases, owners = next(iter(plans.values())), held_out_cases(run, parts), owners_of(parts)
    align, file_reading = stored_config(run).data.align, plan.preprocessing.reading
    scorer = CaseScorer(plan.labelling, align, folder, log, preview, file_reading, options)
    largest_only = () if choose_filter else plan.largest_component_only
    scores: Scores | None = None
    seen = []

    def watched(case: Case, scan: Scan) -> LabelMap:
        if image_digest(scan.volume) in trained_on[owners[case.id]]:
            seen.append(case.id)
        return predict(case, scan)

    if cases:
        scores = scorer.score(cases, watched, largest_only, try_filter=choose_filter)
        warn_of_trained_on(seen, len(cases), log)
    if scores and (gaining := _in_one_piece(scores.would_gain, run, parts[0], scorer)):
        largest_only = gaining
        names = ", ".join(plan.labelling.names[number] for number in largest_only)
        log(Note(f"Keeping only the largest component helps, and is now done, for: {names}."))
        scores = scorer.score(cases, scorer.saved, largest_only)
    if unwritten and scores:
        found = HeldOutScores.of(summarise(scores.final, plan.labelling.names).to_json())
        unwritten = replace(unwritten, provenance=unwritten.provenance.replace(scores=found))
    for part, own in plans.items():
        if unwritten or (choose_filter and own.largest_component_only != largest_only):
            chosen = own.replace(largest_component_only=largest_only)
            write_model(part.model, replace(unwritten or read_model_file(part.model), plan=chosen))
    return publish(scorer, run.folder, scores, largest_only, scorer.saved)


def _in_one_piece(
    classes: Sequence[int], run: Run, part: Run, scorer: CaseScorer
) -> tuple[int, ...]:
    """The training masks count too: held-out patients may have one lesion, and others several."""
    if not classes or not (split := part.read_plan().split):
        return ()
    found = find_cases(stored_config(run).data).cases
    cases = [case for case in found if case.id in split.train or case.id in split.val]
    try:
        whole = classes_in_one_piece(classes, scorer.references(cases))
    except InputError as error:
        scorer.log(WarningEvent(f"Every component is kept, as a case cannot be read: {error}"))
        return ()
    if others := [scorer.labelling.names[n] for n in classes if n not in whole]:
        scorer.log(Note(f"These come in several pieces, so all are kept: {', '.join(others)}."))
    return whole
