"""Scoring runs as one ensemble, on the cases that they all held out. No run is changed."""

from collections.abc import Sequence

from segtrain.dataset.case_stats import image_digest
from segtrain.dataset.images import read_for_models
from segtrain.discovery.cases import Case
from segtrain.errors import InputError
from segtrain.events import OnEvent, WarningEvent
from segtrain.io import Scan
from segtrain.labels import LabelMap
from segtrain.model.modelfile import read_model_file
from segtrain.plan import Plan
from segtrain.runs.folder import Run
from segtrain.validation.held_out import (
    LoadParts,
    by_owners,
    held_out_cases,
    owners_of,
    warn_of_trained_on,
    warn_of_unlike_budgets,
)
from segtrain.validation.scoring import CaseScorer, Predict, Scores


def held_out_by_all(runs: Sequence[Run], on_event: OnEvent) -> list[Case]:
    """As the first run's data gives them."""
    owners = [owners_of(run.trained_parts()) for run in runs]
    for run, own in zip(runs, owners, strict=True):
        if not own:
            is_file = run.folder.is_file()
            cause = "is a model file, which names no cases" if is_file else "held nothing out"
            raise InputError(f"{run.folder} {cause}. Give the data to score with --data.")
    cases = [case for case in held_out_cases(runs[0]) if all(case.id in own for own in owners)]
    names = " and ".join(str(run.folder) for run in runs)
    if not cases:
        raise InputError(
            f"{names} held out no case in common. Train them on one split, or give the data to "
            "score with --data."
        )
    if any(len(own) > len(cases) for own in owners):
        scored = f"Only the {len(cases)} that all held out are scored"
        on_event(WarningEvent(f"{names} held out different cases. {scored}."))
    return cases


def score_together(
    runs: Sequence[Run],
    cases: Sequence[Case],
    scorer: CaseScorer,
    load: LoadParts,
    largest_only: Sequence[int],
) -> Scores:
    """Predict each case with the part of each run that held it out."""
    owners, plans, trained_on = [owners_of(run.trained_parts()) for run in runs], [], {}
    for run in runs:
        warn_of_unlike_budgets(run.trained_parts(), scorer.log)
        for part in run.trained_parts():
            model = read_model_file(part.weights)
            plans.append(model.plan)
            trained_on[part] = model.trained_on
    predict, seen = if_read_alike(by_owners(owners, load), plans), []

    def watched(case: Case, scan: Scan) -> LabelMap:
        digest = image_digest(scan.volume)
        if any(digest in trained_on[own[case.id]] for own in owners):
            seen.append(case.id)
        return predict(case, scan)

    scores = scorer.score(cases, watched, largest_only)
    warn_of_trained_on(seen, len(cases), scorer.log)
    return scores


def if_read_alike(predict: Predict, plans: Sequence[Plan]) -> Predict:
    """Scans are read for the first model. Refuse one in which another would see other values."""
    specs = [plan.preprocessing for plan in plans]

    def checked(case: Case, scan: Scan) -> LabelMap:
        read_for_models(case.images, specs)
        return predict(case, scan)

    return checked if len({spec.reading for spec in specs}) > 1 else predict
