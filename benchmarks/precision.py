"""`precision: auto` against fp32: a training step, prediction, and the Dice of each.

Two runs of the same number of steps are trained. The fp32 run's held-out scans are then predicted
in both precisions, by the whole `predict` command and by a model that is already loaded.
"""

import argparse
import tempfile
import time
from pathlib import Path

import segtrain
from benchmarks.processes import in_fresh_process, run_segtrain
from benchmarks.step import step_seconds, time_steps
from segtrain.data.discovery.finder import find_cases
from segtrain.events import ignore_event
from segtrain.runs.folder import Run

PRECISIONS = ("fp32", "auto")


def loaded_seconds(run: Path, scans: list[Path], precision: str) -> float:
    predictor = segtrain.Predictor(run, precision=precision)
    images = [predictor.read(scan) for scan in scans]
    predictor.predict(*images[0])  # The first batch chooses the precision.
    started = time.perf_counter()
    for image, affine in images:
        predictor.predict(image, affine)
    return time.perf_counter() - started


def dice(run: Path, precision: str) -> float:
    output = run.with_name(f"{run.name} in {precision}")
    return segtrain.validate(
        run, None, output, precision=precision, on_event=ignore_event
    ).mean_dice


def compare_seconds(what: str, fp32: float, auto: float) -> None:
    print(f"{what}: {fp32:.3f} s in fp32, {auto:.3f} s with auto, {fp32 / auto:.2f} times as fast")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help="a config or a data folder, with one channel")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--steps", type=int, default=500)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, steps = Path(name), []
        for precision in PRECISIONS:
            settings = [f"output={folder}", f"name={precision}", f"engine.precision={precision}"]
            settings += [f"train.steps={arguments.steps}", *arguments.overrides]
            config = segtrain.load_config(arguments.config, settings)
            steps.append(step_seconds(in_fresh_process(time_steps, config)[0]))
        compare_seconds("a step", *steps)

        run = folder / "fp32"
        held_out = Run(run).read_plan().split.val
        scans = [case.images[0] for case in find_cases(config.data).cases if case.id in held_out]
        compare_seconds(
            "predicting", *(loaded_seconds(run, scans, precision) for precision in PRECISIONS)
        )
        whole = [
            run_segtrain(
                "predict", *scans, "--run", run, "-o", run / precision, "--precision", precision
            )[0]
            for precision in PRECISIONS
        ]
        compare_seconds("the whole command", *whole)
        for trained, predicted in (("fp32", "fp32"), ("fp32", "auto"), ("auto", "auto")):
            print(
                f"trained {trained}, predicted {predicted}: {dice(folder / trained, predicted):.4f}"
            )


if __name__ == "__main__":
    main()
