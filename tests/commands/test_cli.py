import csv
import io
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from segtrain.commands import main
from segtrain.commands.main import run
from tests.commands import sites
from tests.commands.sites import blocks, dice, load


def test_help_lists_the_commands_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "segtrain", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "monai", "matplotlib"}
    listed = re.findall(r"^  ([a-z]+) ", done.stdout.partition("Commands:")[2], re.MULTILINE)
    manual = (Path(__file__).parents[2] / "docs/reference/commands.md").read_text("utf-8")
    assert sorted(listed) == sorted(re.findall(r"^## ([a-z]+)$", manual, re.MULTILINE))


def test_validate_and_predict_need_no_flag(project, capsys):
    assert run(["validate"]) == 0
    mean_dice = sites.read_json(project / "runs/site/validation/metrics.json")["mean_dice"]
    assert f"Mean Dice {mean_dice:.4f} on 2 cases." in capsys.readouterr().out
    sites.save(project / "volume.nii.gz", sites.shaded(blocks(9)))
    assert run(["predict", "volume.nii.gz"]) == 0
    assert dice(load(project / "predictions/volume.nii.gz") == 2, blocks(9) == 2) > 0.9


def test_with_json_stdout_holds_nothing_else(project, capsys):
    assert run(["validate", "--json", "--predictions", "site/masks", "-o", "out"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed == sites.read_json(project / "out/metrics.json")
    assert printed["mean_dice"] == 1
    (project / "site/masks/c1.nii.gz").write_bytes(b"")
    assert run(["check", "site", "--json"]) == 2
    printed = json.loads(capsys.readouterr().out)
    assert (printed["ok"], [finding["case"] for finding in printed["findings"]]) == (False, ["c1"])


def test_check_reports_as_json_even_when_it_finds_no_case(project, capsys):
    assert run(["check", "site", "data.images=no/{id}", "data.labels=masks/{id}", "--json"]) == 2
    [finding] = json.loads(capsys.readouterr().out)["findings"]
    assert "no/{id}" in finding["message"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("train missing.yaml", 2, "missing.yaml does not exist"),
        ("train site train.tmie=1m", 2, "train.time"),
        ("train site --nonsense", 2, "No such option"),
        ("predict", 2, "no scan to predict"),
        ("predict --channel ct.nii", 2, "NAME=PATTERN"),
        ("predict --channel ct=a.nii --channel ct=b.nii", 2, "one name twice"),
        ("validate site", 2, "is not a run folder"),
        ("validate site.yaml", 2, "--data site.yaml"),
        ("validate --memory lots", 2, "lots"),
        ("validate --device abacus", 2, "abacus"),
        ("validate --precision fp7", 2, "fp7"),
        ("demo site/cases.csv", 2, "Name a new folder"),
        ("validate -o site/cases.csv/out", 1, "cannot write"),
        ("validate --data site -o site/cases.csv", 1, "cannot write"),
        ("predict site/images -o site/cases.csv/out", 1, "cannot write"),
        ("convert site/images/c0.nii.gz site/cases.csv/a.nii", 1, "cannot write"),
        ("export -o site/cases.csv/a.onnx", 1, "cannot write"),
        ("check site output=site/cases.csv/runs", 1, "cannot write"),
        ("train site output=site/cases.csv/runs", 1, "cannot write"),
        ("init site -o site/cases.csv/a.yaml", 1, "cannot write"),
        ("demo site/cases.csv/demo", 1, "cannot write"),
    ],
)
def test_a_failure_gives_its_status_and_a_message(project, capsys, arguments, status, message):
    assert run(arguments.split()) == status
    printed = capsys.readouterr()
    assert message in printed.err
    assert "Traceback" not in printed.err
    assert not printed.out


@pytest.mark.parametrize("arguments", ["--debug train missing.yaml", "train missing.yaml --debug"])
def test_debug_shows_the_traceback(arguments, capsys):
    assert run(arguments.split()) == 2
    assert "Traceback" in capsys.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_exits_with_128_and_its_number(project, monkeypatch, number):
    monkeypatch.setattr("segtrain.commands.check.check", lambda *_: signal.raise_signal(number))
    monkeypatch.setattr(sys, "argv", ["segtrain", "check", "site"])
    handlers = {each: signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)}
    try:
        with pytest.raises(SystemExit) as exit:
            main.main()
    finally:
        for each, handler in handlers.items():
            signal.signal(each, handler)
    assert exit.value.code == 128 + number


def test_a_name_that_stdout_cannot_encode_is_escaped(project, monkeypatch):
    stdout = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", stdout)
    monkeypatch.setattr(sys, "argv", ["segtrain", "check", "site", "data.classes={肝: 1}"])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with pytest.raises(SystemExit, match="0"):
        main.main()
    assert rb"\u809d" in stdout.buffer.getvalue()


def test_names_are_escaped_and_progress_is_plain_lines(tmp_path, capsys):
    root = sites.write_site(tmp_path / "deep" / "[red]site", range(4))
    ids = ["plain", "../../../../escape", "<script>alert(1)</script>", "=SUM(A1)"]
    rows = [
        f"{case},images/c{n}.nii.gz,masks/c{n}.nii.gz,{'val' if n else 'train'}"
        for n, case in enumerate(ids)
    ]
    (root / "cases.csv").write_text("\n".join(["id,image,label,split", *rows]))
    classes = "data.classes={'[bold]<img src=x>': 1, '=1+1': 2}"
    arguments = sites.arguments(root, f"data.table={root / 'cases.csv'}", classes, "train.steps=3")
    before = sites.contents(tmp_path)
    assert run(["train", *arguments, "name=[red]run"]) == 0

    printed, folder = capsys.readouterr(), root.parent / "runs" / "[red]run" / "validation"
    assert "[bold]<img src=x>" in printed.out
    assert "[red]run" in printed.out
    assert re.search(r"^Training: 100%, step 3, loss \d", printed.err, re.MULTILINE)
    assert not set(printed.err + printed.out) & set("\x1b\r")
    report = (folder / "report.html").read_text("utf-8")
    assert "&lt;script&gt;alert(1)" in report
    assert not re.search("<script>alert|<img src=x", report)
    with (folder / "cases.csv").open(newline="") as file:
        cells = {cell for row in csv.reader(file) for cell in row}
    assert {"'=SUM(A1)", "'=1+1", ids[1]} <= cells
    written = sites.contents(tmp_path).keys() - before.keys()
    assert {path.parts[:2] for path in written} == {("deep", "runs")}
    assert len(list((folder / "masks").iterdir())) == 3
