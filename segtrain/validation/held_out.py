"""Validation of a run on the cases that it held out, alone or pooled over its folds."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from segtrain.dataset.case_stats import image_digest
from segtrain.discovery.cases import Case
from segtrain.discovery.finder import find_cases
from segtrain.errors import InputError, join_truncated
from segtrain.events import Note, OnEvent, WarningEvent, WarningLog
from segtrain.inference.segmenter import Segmenter
from segtrain.io import Scan
from segtrain.labels import LabelMap
from segtrain.model.modelfile import Model, read_model, write_model
from segtrain.runs.folder import Run
from segtrain.runs.resuming import stored_config
from segtrain.validation.reporting import Result, publish
from segtrain.validation.scoring import CaseScorer, Predict, Scores

MakeSegmenter = Callable[[Sequence[Model]], Segmenter]


def held_out_cases(run: Run) -> list[Case]:
    ids = [case for part in run.folds() or [run] for case in _held_out_ids(part)]
    if not ids:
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


def _held_out_ids(run: Run) -> list[str]:
    split = run.read_plan().split if run.model.exists() else None
    return list(split.val) if split else []


def validate_run(
    run: Run,
    folder: Path,
    make_segmenter: MakeSegmenter,
    log: WarningLog,
    *,
    preview: bool = False,
    choose_filter: bool = False,
) -> Result:
    """Predict each held-out case with the model that did not train on it, and score them all."""
    parts = [part for part in run.folds() or [run] if part.model.exists()]
    owners = {case: part for part in parts for case in _held_out_ids(part)}
    loaded: dict[Run, Segmenter] = {}

    def predict(case: Case, scan: Scan) -> LabelMap:
        if (part := owners[case.id]) not in loaded:
            loaded.clear()
            loaded[part] = make_segmenter([read_model(part.model)])
        return loaded[part].segment(scan.volume)

    return _validate(run, parts, folder, predict, log, preview, choose_filter)


def warn_of_trained_on(seen: Sequence[str], count: int, on_event: OnEvent) -> None:
    if seen:
        on_event(
            WarningEvent(
                f"{len(seen)} of these {count} cases were trained on ({join_truncated(seen)}), "
                "so the "
                "scores are higher than new scans will get."
            )
        )


def pool_folds(run: Run, log: WarningLog) -> Result:
    """Score the masks that the folds saved, together, and choose the filter on them all."""
    labelling = run.read_plan().labelling
    scorers = {
        case: CaseScorer(labelling, "world", fold.validation, log)
        for fold in run.folds()
        for case in _held_out_ids(fold)
    }

    def saved(case: Case, scan: Scan) -> LabelMap:
        return scorers[case.id].saved(case, scan)

    # Once it is chosen, `validate` on a fold saves filtered masks, which cannot show its gain.
    filters = {read_model(fold.model).plan.largest_component_only for fold in run.folds()}
    is_chosen = len(filters) == 1 and any(filters)
    return _validate(run, run.folds(), run.validation, saved, log, False, not is_chosen)


def _validate(
    run: Run,
    parts: Sequence[Run],
    folder: Path,
    predict: Predict,
    log: WarningLog,
    preview: bool,
    choose_filter: bool,
) -> Result:
    # A fine-tuned model has also seen all that its source saw.
    trained_on: dict[str, frozenset[str]] = {}
    plans = []
    for part in parts:
        model = read_model(part.model)
        plans.append(model.plan)
        trained_on |= dict.fromkeys(_held_out_ids(part), model.trained_on)
    plan, cases = plans[0], held_out_cases(run)
    scorer = CaseScorer(plan.labelling, stored_config(run).data.align, folder, log, preview)
    largest_only = () if choose_filter else plan.largest_component_only
    scores: Scores | None = None
    seen = []

    def watched(case: Case, scan: Scan) -> LabelMap:
        if image_digest(scan.volume) in trained_on[case.id]:
            seen.append(case.id)
        return predict(case, scan)

    if cases:
        scores = scorer.score(cases, watched, largest_only, try_filter=choose_filter)
        warn_of_trained_on(seen, len(cases), log)
    if scores and scores.would_gain:
        largest_only = scores.would_gain
        names = ", ".join(plan.labelling.names[number] for number in largest_only)
        log(Note(f"Keeping only the largest component helps, and is now done, for: {names}."))
        scores = scorer.score(cases, scorer.saved, largest_only)
    for part, own in zip(parts, plans, strict=True):
        if choose_filter and own.largest_component_only != largest_only:
            chosen = own.replace(largest_component_only=largest_only)
            write_model(part.model, replace(read_model(part.model), plan=chosen))
    examples = scorer.examples(cases, scores.final, scorer.saved) if scores else []
    return publish(folder, run.folder, plan.labelling, scores, examples, largest_only, log)
