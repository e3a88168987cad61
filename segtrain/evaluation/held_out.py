"""Finding the cases that runs held out, and the models that were not trained on each."""

from collections.abc import Collection, Sequence

from segtrain.data.discovery.cases import Case
from segtrain.data.discovery.finder import find_labelled_cases
from segtrain.errors import InputError, join_truncated
from segtrain.evaluation.scoring import CaseReader, Evaluation
from segtrain.events import OnEvent, WarningEvent, WarningLog, ignore_event
from segtrain.model.model_file import ModelFile
from segtrain.runs.budget import Budget
from segtrain.runs.folder import Run
from segtrain.runs.resuming import read_config, stored_config


def held_out_evaluation(
    runs: Sequence[Run], models: Sequence[ModelFile], log: WarningLog
) -> Evaluation:
    """Set up the scoring of the cases that all the runs held out, from the first run's data.

    `models` are the models of the runs or of their folds. Several runs predict as one ensemble.
    """
    model_of = {Run(model.path.parent): model for model in models}
    parts_by_run = [[part for part in run.folds() or [run] if part in model_of] for run in runs]
    held_out_by_run = [_part_by_case(parts) for parts in parts_by_run]
    for parts in parts_by_run:
        if len(parts) > 1:
            _warn_of_different_budgets(parts, log)
    cases = held_out_cases(runs[0], parts_by_run[0], log)
    if len(runs) > 1:
        cases = _held_out_by_all(runs, cases, held_out_by_run, log)
    preprocessings = [model.plan.preprocessing for model in models]
    readings_differ = len({preprocessing.reading for preprocessing in preprocessings}) > 1
    reader = CaseReader(
        models[0].plan.labelling,
        stored_config(runs[0]).data.align if cases else "world",
        preprocessings[0].reading,
        preprocessings if readings_differ else (),
    )
    by_case = {
        case.id: [model_of[part_of[case.id]] for part_of in held_out_by_run] for case in cases
    }
    return Evaluation(cases, reader, by_case, log)


def held_out_cases(
    run: Run, parts: Sequence[Run] = (), on_event: OnEvent = ignore_event
) -> list[Case]:
    """Return the cases held out by `parts`, which default to the run or all its trained folds."""
    ids = list(_part_by_case(parts or run.trained_parts()))
    if not ids:
        return []
    remedy = f"If the data has moved, correct data.root in {run.config}, or use --data."
    try:
        dataset = find_labelled_cases(stored_config(run).data)
    except InputError as error:
        raise InputError(f"{error} {remedy}") from error
    cases = {case.id: case for case in dataset.cases}
    missing = [case for case in ids if case not in cases and case not in dataset.drafts]
    if missing:
        raise InputError(
            f"the held-out cases {join_truncated(missing)} are missing from the data. {remedy}"
        )
    drafts = [case for case in ids if case not in cases]
    if drafts:
        problem = "These cases are not scored, as their masks are uncorrected predictions"
        on_event(WarningEvent(f"{problem}: {join_truncated(drafts)}."))
    return [cases[case] for case in ids if case in cases]


def require_held_out_cases(run: Run, remedy: str) -> None:
    """Raise `InputError` unless the run has held-out cases."""
    if run.folder.is_file():
        raise InputError(f"{run.folder} is a model file, which names no cases. {remedy}")
    if not _part_by_case(run.trained_parts()):
        raise InputError(f"{run.folder} held nothing out. {remedy}")


def _part_by_case(parts: Sequence[Run]) -> dict[str, Run]:
    """Map each held-out case's id to the run or fold that held it out."""
    splits = {part: part.read_plan().split for part in parts}
    return {case: part for part, split in splits.items() if split for case in split.val}


def _held_out_by_all(
    runs: Sequence[Run], cases: list[Case], held_out: Sequence[Collection[str]], on_event: OnEvent
) -> list[Case]:
    common = [case for case in cases if all(case.id in ids for ids in held_out)]
    names = " and ".join(str(run.folder) for run in runs)
    if not common:
        raise InputError(
            f"{names} held out no case in common. Train them on one split, or give the data to "
            "score with --data."
        )
    if any(len(ids) > len(common) for ids in held_out):
        scored = f"Only the {len(common)} that all held out are scored"
        on_event(WarningEvent(f"{names} held out different cases. {scored}."))
    return common


def _warn_of_different_budgets(folds: Sequence[Run], on_event: OnEvent) -> None:
    budgets = {fold.folder.name: Budget.of(read_config(fold).train) for fold in folds}
    if len(set(budgets.values())) > 1:
        listed = ", ".join(f"{name} {budget}" for name, budget in budgets.items())
        remedy = "Train them all with the largest budget before you report the pooled score."
        on_event(WarningEvent(f"The folds have different budgets: {listed}. {remedy}"))
