import io
import re
from types import SimpleNamespace

from rich.console import Console

from segtrain.commands import display
from segtrain.events import Progress, WarningEvent


def test_off_a_terminal_there_is_a_line_every_ten_seconds_with_the_time_left(monkeypatch, capsys):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(display, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with display.displaying() as show:
        for clock.now in range(26):
            show(Progress("Training", clock.now, 25, "loss 0.5"))
    assert capsys.readouterr().err.splitlines() == [
        "Training: 40%, loss 0.5, 0:15 left",
        "Training: 80%, loss 0.5, 0:05 left",
        "Training: 100%, loss 0.5",
    ]


def test_on_a_terminal_there_is_a_bar_and_the_cursor_comes_back(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen = io.StringIO()
    monkeypatch.setattr(display, "err", Console(file=screen, force_terminal=True, width=80))
    with display.displaying() as show:
        show(Progress("Training", 1, 2, "loss 0.5"))
    assert re.search("Training .*━.* 50%, loss 0.5", screen.getvalue())
    assert "\x1b[?25h" in screen.getvalue()


def test_control_characters_in_a_name_are_escaped(capsys):
    display.Display()(WarningEvent("[red]case\x1b[2J"))
    assert capsys.readouterr().err == "warning: [red]case\\x1b[2J\n"
