"""The command. Its checks also run in tests/simulated, and on a GPU in tests/training."""

import json

import torch

from segtrain.commands import selftest
from segtrain.commands.main import run
from segtrain.model.losses import Loss
from segtrain.step.tuning import Tuner

FALLBACKS, RESUMING = "every fallback gives the same gradient", "resuming continues exactly"


def test_a_broken_engine_fails_its_check_and_the_others_still_run(monkeypatch, capsys):
    def crash(bench):
        raise RuntimeError("CUDA error: an illegal memory access\nCompile with ...")

    checks = {"crash": crash} | {name: selftest.CHECKS[name] for name in (FALLBACKS, RESUMING)}
    monkeypatch.setattr(selftest, "CHECKS", checks)
    # Batch Dice from the first micro-batch alone.
    sums = Loss.sums
    monkeypatch.setattr(Loss, "sums", lambda *args: sums(*args) * torch.is_grad_enabled())
    assert run(["selftest", "--device", "cpu", "--json"]) == 1
    output = capsys.readouterr()
    verdicts = {verdict["check"]: verdict for verdict in json.loads(output.out)["checks"]}
    assert [verdicts[name]["passed"] for name in checks] == [False, False, True]
    assert verdicts["crash"]["detail"] == "CUDA error: an illegal memory access."
    assert f"the self-test failed: crash, {FALLBACKS}." in output.err


def test_speed_lists_each_job_with_its_chosen_path(monkeypatch, capsys):
    monkeypatch.setattr(selftest, "CHECKS", {"none": lambda _: (True, "")})
    monkeypatch.setattr(Tuner, "time_step", lambda _: 0.5)
    assert run(["selftest", "--device", "cpu", "--speed", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["speed"]
    assert [(r["job"], r["path"], r["patches_per_second"], r["chosen"]) for r in rows] == [
        ("small 3D", "plain", 18, True),
        ("128^3", "plain", 4, True),
        ("2.5D", "plain", 16, True),
    ]
