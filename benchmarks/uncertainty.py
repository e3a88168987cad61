"""How well `predict --uncertainty` ranks a run's held-out scans: Spearman's rho with 1 - Dice.

The Dice is that of RUN/validation, and each scan is predicted by the fold that held it out. With
several runs of one split, they predict together, and the score is their disagreement.
"""

import argparse
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from scipy import stats

import segtrain
from segtrain.data.discovery.cases import Case
from segtrain.data.discovery.finder import find_cases
from segtrain.evaluation.held_out import held_out_cases
from segtrain.events import ignore_event
from segtrain.runs.folder import Run
from segtrain.runs.resuming import stored_config


def mean_dice(case: dict, drawn_only: bool) -> float:
    scored = [own for own in case["classes"].values() if own["dice"] is not None]
    return statistics.fmean(own["dice"] for own in scored if own["truth_ml"] or not drawn_only)


def rho(scores: list[float], errors: list[float]) -> float:
    return stats.spearmanr(scores, errors).statistic


def scored_cases(runs: Sequence[Run], on_test: bool) -> dict[str, dict]:
    metrics = runs[0].read_metrics()
    if on_test or len(runs) > 1:
        paths, data = [run.folder for run in runs], stored_config(runs[0]) if on_test else None
        with tempfile.TemporaryDirectory() as folder:
            metrics = segtrain.validate(paths, data, folder, on_event=ignore_event).metrics
    return {case["case"]: case for case in metrics["cases"] if case["mean_dice"] is not None}


def models_and_cases(
    runs: Sequence[Run], on_test: bool
) -> Iterator[tuple[Sequence[Run], Sequence[Case]]]:
    if on_test:
        yield runs, find_cases(stored_config(runs[0]).data).cases
        return
    for parts in zip(*(run.folds() or [run] for run in runs), strict=True):
        yield parts, held_out_cases(runs[0], parts[:1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument(
        "--test",
        action="store_true",
        help="rank the table's test rows instead, by the disagreement of all the folds",
    )
    parser.add_argument(
        "--drawn-only",
        action="store_true",
        help="count only the classes in each reference, for a run without data.missing_labels",
    )
    arguments = parser.parse_args()
    runs = [Run(path) for path in arguments.runs]
    scored, scores, errors = scored_cases(runs, arguments.test), [], []
    for models, cases in models_and_cases(runs, arguments.test):
        predictor = segtrain.Predictor([model.folder for model in models], on_event=ignore_event)
        for case in cases:
            if case.id in scored:
                scan = predictor.read(*case.images)
                scores.append(predictor.predict_detailed(*scan, probabilities=False).uncertainty)
                errors.append(1 - mean_dice(scored[case.id], arguments.drawn_only))
    low, high = stats.bootstrap(
        (scores, errors), rho, paired=True, n_resamples=2000, method="percentile", rng=0
    ).confidence_interval
    print(
        f"{len(scores)} scans: rank correlation {rho(scores, errors):.2f} "
        f"(95% interval {low:.2f} to {high:.2f}); mean uncertainty {statistics.fmean(scores):.3f}, "
        f"mean 1 - Dice {statistics.fmean(errors):.3f}"
    )


if __name__ == "__main__":
    main()
