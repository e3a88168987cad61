"""Prints events on stderr. Progress is a bar on a terminal, and plain lines anywhere else."""

import time
from contextlib import closing

from rich import progress as bars
from rich.console import Console
from rich.text import Text

from segtrain.events import Event, Note, Progress, WarningEvent

LINE_EVERY_SECONDS = 10

# Markup is off, so that a name such as `[red]` is printed literally.
out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def printable(value: object) -> str:
    """Return the value as text, with control characters escaped so that a terminal ignores them."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(value))


def print_message(
    message: object, label: str = "", style: str = "", console: Console = err
) -> None:
    """Print a message after a styled label, with its later lines indented to match."""
    text = printable(message).replace("\n", "\n" + " " * len(label))
    console.print(Text.assemble((label, style), text))


class Display:
    """An `on_event` callback that prints each event."""

    def __init__(self) -> None:
        # The time and the amount done at each task's first event, to estimate the time left.
        self._started: dict[str, tuple[float, float]] = {}
        self._last_line = time.monotonic()
        self._tasks: dict[str, bars.TaskID] = {}
        self._bars = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(bar_width=20),
            bars.TextColumn("{task.fields[text]}", markup=False),
            console=err,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=out.is_terminal,
        )

    def __call__(self, event: Event) -> None:
        match event:
            case Note(message):
                print_message(message)
            case WarningEvent(message):
                print_message(message, "warning: ", "bold yellow")
            case Progress():
                self._show_progress(event)

    def close(self) -> None:
        if err.is_terminal:
            self._bars.stop()

    def _show_progress(self, event: Progress) -> None:
        now = time.monotonic()
        is_finished = event.done >= event.total
        since, first_done = self._started.setdefault(event.task, (now, event.done))
        parts = [f"{min(1, event.done / event.total):.0%}", event.detail]
        if not is_finished and event.done > first_done:
            left = (now - since) * (event.total - event.done) / (event.done - first_done)
            parts.append(f"{_format_clock(left)} left")
        text = ", ".join(filter(None, parts))
        if err.is_terminal:
            self._update_bar(event, text, is_finished)
        is_due = not err.is_terminal and now - self._last_line >= LINE_EVERY_SECONDS
        if is_due or (is_finished and event.detail):
            self._last_line = now
            print_message(f"{event.task}: {text}")
        if is_finished:
            del self._started[event.task]

    def _update_bar(self, event: Progress, text: str, is_finished: bool) -> None:
        if event.task not in self._tasks:
            self._tasks[event.task] = self._bars.add_task(event.task, text=text)
            self._bars.start()
        task = self._tasks[event.task]
        self._bars.update(task, completed=event.done, total=event.total, text=text)
        if is_finished:
            self._bars.remove_task(self._tasks.pop(event.task))


def _format_clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes}:{seconds:02}"
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def displaying() -> closing[Display]:
    """Open a `Display` for a `with` block, which removes its bars at the end."""
    return closing(Display())
