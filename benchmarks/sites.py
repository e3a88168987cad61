"""What `train.augment: robust` gains on unseen sites and sequences.

The config's pattern or table must have a field `site`. Each site is left out in turn, and scored by
three models: with the default augmentation, with `robust`, and `adapted`, which also has that
site's scans as unlabelled ones. Every model also predicts the data given to `--other`, such as
another sequence. The scans must be NIfTI of one channel. Run again with the same WORK, it trains
nothing anew.
"""

import argparse
import statistics
from collections import defaultdict
from pathlib import Path

from scipy import stats

import segtrain
from benchmarks.few_masks import link
from segtrain.config import Config
from segtrain.data.discovery.cases import column_value
from segtrain.data.discovery.finder import find_cases
from segtrain.events import ignore_event


def score(run: Path, data: Config) -> dict[str, tuple[float, float]]:
    """Return the mean Dice and the uncertainty of each case."""
    metrics = segtrain.validate(run, data, on_event=ignore_event).metrics
    dice = {case["case"]: case["mean_dice"] for case in metrics["cases"]}
    predictor = segtrain.Predictor(run, on_event=ignore_event)
    results = {}
    for case in find_cases(data.data).cases:
        prediction = predictor.predict_detailed(*predictor.read(*case.images), probabilities=False)
        results[case.id] = dice[case.id], prediction.uncertainty
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("work", type=Path)
    parser.add_argument("--time", default="1m", help="of each run")
    parser.add_argument("--other", help="a config of more labelled scans")
    arguments = parser.parse_args()
    cases = find_cases(segtrain.load_config(arguments.config).data).cases
    sites = sorted({column_value(case, "site") for case in cases})

    def without(excluded: list[str], *settings: str) -> Config:
        exclusion = f"data.exclude={{site: {excluded}}}"
        output = f"output={arguments.work.resolve()}"
        return segtrain.load_config(arguments.config, [exclusion, output, *settings])

    def as_pool(site: str) -> str:
        folder = arguments.work.resolve() / "unlabelled" / site
        for case in cases:
            if column_value(case, "site") == site:
                link(case, folder, with_masks=False)
        return f"data.unlabelled={folder}/{{case}}/image.nii.gz"

    for kind, augment in {"auto": "auto", "robust": "robust", "adapted": "robust"}.items():
        results = defaultdict(list)
        for site in sites:
            settings = [f"train.augment={augment}", f"train.time={arguments.time}", "data.fold=all"]
            if kind == "adapted":
                settings.append(as_pool(site))
            config = without([site], *settings, f"name={kind}-{site}")
            run = segtrain.train(config, on_event=ignore_event).run
            left_out = score(run, without([other for other in sites if other != site]))
            results["left-out sites"] += left_out.values()
            site_dice = statistics.fmean(dice for dice, _ in left_out.values())
            print(f"{kind:7} {site}: Dice {site_dice:.3f}", flush=True)
            if arguments.other:
                for case, result in score(run, segtrain.load_config(arguments.other)).items():
                    results[case].append(result)
        for name, own in results.items():
            print(f"{kind:7} {name}: mean Dice {statistics.fmean(dice for dice, _ in own):.3f}")
        dice, uncertainty = zip(*(each for own in results.values() for each in own), strict=True)
        correlation = -stats.spearmanr(dice, uncertainty).statistic
        print(f"{kind:7} uncertainty against 1 - Dice: {correlation:.2f}, of {len(dice)} masks")


if __name__ == "__main__":
    main()
