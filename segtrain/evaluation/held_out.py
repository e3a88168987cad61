"""The cases that runs held out, each with the models that did not train on it."""

from collections.abc import Mapping, Sequence

from segtrain.data.discovery.cases import Case
from segtrain.data.discovery.finder import find_labelled_cases
from segtrain.errors import InputError, join_truncated
from segtrain.evaluation.scoring import CaseReader, Evaluation
from segtrain.events import OnEvent, WarningEvent, WarningLog, ignore_event
from segtrain.model.model_file import ModelFile
from segtrain.runs.budget import Budget
from segtrain.runs.folder import Run
from segtrain.runs.resuming import read_config, stored_config


def held_out_cases(
    run: Run, parts: Sequence[Run] = (), on_event: OnEvent = ignore_event
) -> list[Case]:
    """The cases that these parts of the run did not train on: by default, all that have a model."""
    ids = list(owners_of(parts or run.trained_parts()))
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
            f"the held-out cases {join_truncated(missing)} are no longer there. {remedy}"
        )
    drafts = [case for case in ids if case not in cases]
    if drafts:
        found = f"Not scored, as their masks are uncorrected predictions: {join_truncated(drafts)}"
        on_event(WarningEvent(f"{found}."))
    return [cases[case] for case in ids if case in cases]


def owners_of(parts: Sequence[Run]) -> dict[str, Run]:
    """Each held-out case's id, and the run or fold that held it out."""
    splits = {part: part.read_plan().split for part in parts}
    return {case: part for part, split in splits.items() if split for case in split.val}


def held_out_evaluation(
    runs: Sequence[Run], models: Sequence[ModelFile], log: WarningLog
) -> Evaluation:
    """Of the cases that all the runs held out, as the first run's data gives them.

    `models` are those of the runs or their folds. Several runs predict as one ensemble.
    """
    by_part = {Run(model.path.parent): model for model in models}
    parts = [[part for part in run.folds() or [run] if part in by_part] for run in runs]
    owners = [owners_of(own) for own in parts]
    for own in parts:
        if len(own) > 1:
            _warn_of_unlike_budgets(own, log)
    cases = held_out_cases(runs[0], parts[0], log)
    if len(runs) > 1:
        cases = _held_out_by_all(runs, cases, owners, log)
    specs = [model.plan.preprocessing for model in models]
    reader = CaseReader(
        models[0].plan.labelling,
        stored_config(runs[0]).data.align if cases else "world",
        specs[0].reading,
        specs if len({spec.reading for spec in specs}) > 1 else (),
    )
    by_case = {case.id: [by_part[own[case.id]] for own in owners] for case in cases}
    return Evaluation(cases, reader, by_case, log)


def refuse_nothing_held_out(run: Run, remedy: str) -> None:
    if run.folder.is_file():
        raise InputError(f"{run.folder} is a model file, which names no cases. {remedy}")
    if not owners_of(run.trained_parts()):
        raise InputError(f"{run.folder} held nothing out. {remedy}")


def _held_out_by_all(
    runs: Sequence[Run], cases: list[Case], owners: Sequence[Mapping[str, Run]], on_event: OnEvent
) -> list[Case]:
    common = [case for case in cases if all(case.id in own for own in owners)]
    names = " and ".join(str(run.folder) for run in runs)
    if not common:
        raise InputError(
            f"{names} held out no case in common. Train them on one split, or give the data to "
            "score with --data."
        )
    if any(len(own) > len(common) for own in owners):
        scored = f"Only the {len(common)} that all held out are scored"
        on_event(WarningEvent(f"{names} held out different cases. {scored}."))
    return common


def _warn_of_unlike_budgets(folds: Sequence[Run], on_event: OnEvent) -> None:
    budgets = {fold.folder.name: Budget.of(read_config(fold).train) for fold in folds}
    if len(set(budgets.values())) > 1:
        found = ", ".join(f"{name} {budget}" for name, budget in budgets.items())
        remedy = "Train them all with the largest before you report the pooled score."
        on_event(WarningEvent(f"The folds have unlike budgets: {found}. {remedy}"))
