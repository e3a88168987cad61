"""Random sequences of commands, kills and edits lose no edited file, and leave no stale score."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from segtrain import Predictor, predict, validate
from segtrain.commands.info import info
from segtrain.events import ignore_event
from segtrain.outputs import write_text
from segtrain.runs.folder import Run
from segtrain.runs.provenance import current_metrics
from segtrain.training.checkpoint import read_checkpoint
from tests.commands import sites

ACTIONS = ["train", "grow", "kill", "kill", "validate", "predict", "edit", "edit", "restart"]


class Killed(BaseException):
    pass


class Study:
    def __init__(self, seed, cv):
        self.draw, self.cv = random.Random(seed), cv
        self.root, self.run = sites.write_site(Path("site").resolve()), Run(Path("runs/site"))
        self.steps, self.edits = 2, []

    def train(self, **options):
        settings = f"train.steps={self.steps}", "data.folds=2"
        result = sites.trained(self.root, *settings, cv=self.cv, **options)
        for part in self.run.folds() or [self.run]:
            assert info(part.model, ignore_event)["training"]["steps"] == self.steps
            assert read_checkpoint(part.checkpoint).state.step == self.steps
        assert result.metrics == current_metrics(self.run)

    def grow(self):
        self.steps += 2
        self.train()

    def restart(self):
        self.train(restart=True)

    def kill(self):
        """Grow, and leave the disk as it was at a random write. No clean-up outlives kill -9."""
        left, replace = self.draw.randint(1, 24), Path.replace

        def replacing(source, target):
            nonlocal left
            left -= 1
            if left == 0:
                shutil.copytree("runs", "at_the_kill")
                raise Killed
            return replace(source, target)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Path, "replace", replacing)
            try:
                self.grow()
            except Killed:
                shutil.rmtree("runs")
                Path("at_the_kill").rename("runs")

    def validate(self):
        result = validate(self.draw.choice([self.run, *self.run.folds()]).folder)
        self.check_scores(result.metrics)

    def predict(self):
        predict("site/images/c0.nii.gz", self.run.folder, probabilities=self.draw.random() < 0.5)

    def edit(self):
        masks = [*self.run.folder.glob("**/validation/masks/c*"), *Path().glob("predictions/*0.n*")]
        masks = [path for path in sorted(masks) if path.read_bytes() not in self.edits]
        if masks:
            path = sites.save(self.draw.choice(masks), sites.blocks(0) + np.uint8(len(self.edits)))
            self.edits.append(path.read_bytes())

    def check(self):
        assert set(self.edits) <= {path.read_bytes() for path in Path().glob("[rp]*/**/*.nii.gz")}
        for part in (self.run, *self.run.folds()):
            metrics = current_metrics(part)
            if metrics:
                self.check_scores(metrics)

    def check_scores(self, metrics):
        """Each equals NumPy's Dice of what the model that held the case out predicts now."""
        scores = {case["case"]: case["classes"] for case in metrics["cases"]}
        for part in self.run.folds() or [self.run]:
            predictor = Predictor(part.folder, on_event=ignore_event)
            for case in scores.keys() & part.read_plan().split.val.keys():
                mask = predictor.predict(*predictor.read(f"site/images/{case}.nii.gz"))
                truth = sites.load(f"site/masks/{case}.nii.gz")
                expected = [sites.dice(mask == value, truth == value) for value in (1, 2)]
                assert [own["dice"] for own in scores[case].values()] == pytest.approx(expected)


@pytest.mark.parametrize(("seed", "cv"), [(0, False), (1, False), (2, True)])
def test_no_edit_is_lost_and_every_score_is_the_present_models(tmp_path, monkeypatch, seed, cv):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.fsync", lambda _: None)
    monkeypatch.setattr(
        "segtrain.evaluation.results.write_report", lambda path, _: write_text(path, "<p>\n")
    )
    study = Study(seed, cv)
    for action in ["train", *study.draw.sample(ACTIONS, len(ACTIONS)), "train"]:
        getattr(study, action)()
        study.check()
