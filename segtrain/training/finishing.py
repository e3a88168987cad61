"""The end of training: validating a run, writing its model file, and pooling folds.

The results are written before the model file, and record a digest of the weights that they scored.
They are valid only while the model file holds those weights, so a crash leaves no stale score.
"""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from segtrain.data.discovery.finder import find_labelled_cases
from segtrain.errors import InputError
from segtrain.evaluation.held_out import held_out_evaluation
from segtrain.evaluation.results import REPORT, Destination, Result, publish, with_patients
from segtrain.evaluation.scoring import Evaluation, MakeSegmenter, ScoredCase
from segtrain.events import Note, Progress, WarningEvent, WarningLog
from segtrain.inference.postprocessing import classes_that_gain, single_component_classes
from segtrain.labels import LabelMap
from segtrain.model.model_file import ModelFile, read_model_file, write_model
from segtrain.outputs import is_own, staged, staging_folder, write_text
from segtrain.plan import Frozen
from segtrain.runs.folder import Run
from segtrain.runs.provenance import HeldOutScores, MadeFrom, current_metrics
from segtrain.runs.resuming import stored_config
from segtrain.threads import map_ahead


class FoldScores(Frozen):
    """A fold's scores.json. It marks the fold as finished, and holds what pooling needs."""

    made_from: MadeFrom
    largest_only: tuple[int, ...]
    cases: list[ScoredCase]


def finish_run(
    run: Run, model: ModelFile, make_segmenter: MakeSegmenter, log: WarningLog, is_fold: bool
) -> Result:
    """Validate the trained weights and write the model file, unless both are up to date.

    A single run chooses its postprocessing from its scores. Folds choose it when they are pooled.
    """
    stored = _stored_model(run, model)
    model = stored or model
    evaluation = replace(
        held_out_evaluation([run], [model], log), report_parts=model.plan.folds or 1
    )
    result = _current_result(run, evaluation)
    if stored and result and (not is_fold or _read_scores(run, evaluation)):
        return result

    largest_only = model.plan.largest_component_only
    chooses_filter = not (stored or is_fold)
    run.validation.mkdir(exist_ok=True)  # Taking the run's lock removes stale staging folders.
    with staging_folder(run.validation) as stage:
        scored = evaluation.score(
            evaluation.from_models(make_segmenter),
            stage,
            largest_only,
            try_filter=chooses_filter or is_fold,
        )
        saved = evaluation.from_saved_masks(stage)
        if chooses_filter:
            largest_only = _choose_filter(run, evaluation, scored, [model])
        if chooses_filter and largest_only:
            scored = evaluation.score(saved, stage, largest_only, earlier=scored)
        return _write_results_and_model(
            run, model, evaluation, scored, stage, largest_only, is_fold
        )


def pool_folds(
    run: Run, count: int, make_segmenter: MakeSegmenter, log: WarningLog
) -> Result | None:
    """Pool the folds' scores and choose their postprocessing. Return None if any is unfinished."""
    folds = [run.fold(number) for number in range(count)]
    unfinished = [fold for fold in folds if not (fold.model.exists() and fold.scores.exists())]
    if unfinished:
        _note_waiting(unfinished, log)
        return None
    models = [read_model_file(fold.model) for fold in folds]
    pooled = held_out_evaluation([run], models, log)
    parts = {fold: _part_of(pooled, model) for fold, model in zip(folds, models, strict=True)}
    stored = {fold: _read_scores(fold, part) for fold, part in parts.items()}
    scores = {fold: fold_scores for fold, fold_scores in stored.items() if fold_scores}
    if len(scores) < count:
        _note_waiting([fold for fold in folds if fold not in scores], log)
        return None

    scored = [case for fold_scores in scores.values() for case in fold_scores.cases]
    largest_only = _choose_filter(run, pooled, scored, models)
    for fold, model in zip(folds, models, strict=True):
        earlier, part = scores[fold], parts[fold]
        if (
            earlier.largest_only != largest_only
            or model.plan.largest_component_only != largest_only
        ):
            with fold.locked(log, wait=True), staging_folder(fold.validation) as stage:
                _gather_masks(fold, part, earlier, largest_only, make_segmenter, stage)
                filtered = part.score(
                    part.from_saved_masks(stage), stage, largest_only, earlier=earlier.cases
                )
                _write_results_and_model(
                    fold, model, part, filtered, stage, largest_only, is_fold=True
                )
            scores[fold] = earlier.replace(cases=filtered)
    result = _current_result(run, pooled)
    if result:
        return result
    with staging_folder(run.validation) as stage:
        for fold in folds:
            _gather_masks(fold, parts[fold], scores[fold], largest_only, make_segmenter, stage)
        scored = [case for fold_scores in scores.values() for case in fold_scores.cases]
        masks = pooled.from_saved_masks(stage)
        return publish(pooled, scored, masks, stage, Destination.own(run), largest_only)


def _write_results_and_model(
    run: Run,
    model: ModelFile,
    evaluation: Evaluation,
    scored: list[ScoredCase],
    stage: Path,
    largest_only: tuple[int, ...],
    is_fold: bool,
) -> Result:
    """Write the results, then the model file, and last a fold's scores.json."""
    masks = evaluation.from_saved_masks(stage)
    result = publish(evaluation, scored, masks, stage, Destination.own(run), largest_only)
    provenance = model.provenance
    if result.metrics and not is_fold:
        provenance = provenance.replace(scores=HeldOutScores.of(result.metrics))
    plan = model.plan.replace(largest_component_only=largest_only)
    write_model(run.model, replace(model, plan=plan, provenance=provenance))
    if is_fold:
        scores = FoldScores(made_from=evaluation.made_from, largest_only=largest_only, cases=scored)
        write_text(run.scores, scores.model_dump_json())
    return result


def _stored_model(run: Run, trained: ModelFile) -> ModelFile | None:
    """Return the run's model file, if it is readable and holds the trained weights."""
    with suppress(InputError):
        stored = read_model_file(run.model)
        if stored.provenance.steps == trained.provenance.steps and stored.digest == trained.digest:
            return stored
    return None


def _current_result(run: Run, evaluation: Evaluation) -> Result | None:
    metrics = current_metrics(run) if (run.validation / REPORT).exists() else None
    if metrics and metrics.get("made_from") == evaluation.made_from.model_dump(mode="json"):
        return Result(run.folder, run.validation, metrics)
    return None


def _read_scores(fold: Run, evaluation: Evaluation) -> FoldScores | None:
    scores = FoldScores.read_if_valid(fold.scores)
    return scores if scores and scores.made_from == evaluation.made_from else None


def _note_waiting(folds: Sequence[Run], log: WarningLog) -> None:
    log(Note(f"The pooled result waits for {', '.join(fold.folder.name for fold in folds)}."))


def _part_of(pooled: Evaluation, model: ModelFile) -> Evaluation:
    """Return the part of the pooled evaluation that one fold's model predicts."""
    cases = [case for case in pooled.cases if pooled.models[case.id][0] is model]
    by_case = {case.id: [model] for case in cases}
    return replace(
        pooled,
        cases=cases,
        models=by_case,
        log=WarningLog(pooled.log),
        report_parts=model.plan.folds or 1,
    )


def _gather_masks(
    fold: Run,
    part: Evaluation,
    scores: FoldScores,
    largest_only: Sequence[int],
    make_segmenter: MakeSegmenter,
    stage: Path,
) -> None:
    """Copy a fold's masks to `stage`, and predict again those that are missing or outdated."""
    metrics = current_metrics(fold)
    names = [part.reader.labelling.names[number] for number in largest_only]
    are_reusable = metrics and metrics.get("largest_component_only") in ([], names)
    to_predict = []
    for case in part.cases:
        files = part.mask_names(case)
        if are_reusable and all(is_own(fold.validation / name, "validate") for name in files):
            for name in files:
                with staged(stage / name) as copy:
                    shutil.copyfile(fold.validation / name, copy)
        else:
            to_predict.append(case)
    predict = part.from_models(make_segmenter)
    replace(part, cases=to_predict).score(predict, stage, largest_only, earlier=scores.cases)


def _choose_filter(
    run: Run, evaluation: Evaluation, scored: Sequence[ScoredCase], models: Sequence[ModelFile]
) -> tuple[int, ...]:
    """Choose the classes that keep only their largest component. See docs/reference/metrics.md."""
    log, names = evaluation.log, evaluation.reader.labelling.names
    scored = with_patients(evaluation, scored)
    unfiltered = [replace(case.score, classes=case.unfiltered) for case in scored]
    gaining = classes_that_gain(unfiltered, [case.filtered_dice for case in scored])
    if not gaining or all(model.plan.largest_component_only == gaining for model in models):
        return gaining
    try:
        single = single_component_classes(gaining, _references(run, evaluation))
    except InputError as error:
        log(WarningEvent(f"No components will be removed, as a case cannot be read: {error}"))
        return ()
    others = ", ".join(names[number] for number in gaining if number not in single)
    if others:
        log(Note(f"These classes often have several components, so none is removed: {others}."))
    if single:
        chosen = ", ".join(names[number] for number in single)
        log(Note(f"Keeping only the largest component helps, so the model does it for: {chosen}."))
    return single


def _references(run: Run, evaluation: Evaluation) -> Iterator[LabelMap]:
    """Yield the masks of the held-out and training cases.

    Training cases count because they may have several lesions where the held-out ones have one.
    """
    split = (run.folds() or [run])[0].read_plan().split
    assert split is not None
    found = find_labelled_cases(stored_config(run).data).cases
    cases = [case for case in found if case.id in split.train or case.id in split.val]
    try:
        for done, (_, _, truth) in enumerate(map_ahead(evaluation.reader.load, cases, 1)):
            evaluation.log(Progress("Reading masks", done, len(cases)))
            yield truth
    finally:  # The caller may stop early.
        evaluation.log(Progress("Reading masks", len(cases), len(cases)))
