"""The notes, warnings and progress that a running job sends to its `on_event` callback."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from segtrain.errors import Finding, deduplicated, refuse_errors


@dataclass(frozen=True)
class Note:
    """Information that needs no action.

    Attributes:
        message: The text that the command line would print.

    Example:
        >>> def print_notes(event):
        ...     if isinstance(event, segtrain.Note):
        ...         print(event.message)
        >>> print_notes(segtrain.Note("Skipping 1 of 2 scans, whose masks exist."))
        Skipping 1 of 2 scans, whose masks exist.
    """

    message: str


@dataclass(frozen=True)
class WarningEvent:
    """A problem that may affect the result, but does not stop the work.

    Attributes:
        message: The text that the command line would print after `warning:`.

    Example:
        >>> def stop_at_warnings(event):
        ...     if isinstance(event, segtrain.WarningEvent):
        ...         raise RuntimeError(event.message)
        >>> predictions = segtrain.predict("volume.nii.gz", "runs/demo", on_event=stop_at_warnings)
    """

    message: str


@dataclass(frozen=True)
class Progress:
    """The progress of a task, which is finished when `done` reaches `total`.

    Attributes:
        task: The task's name, such as `Training` or `Predicting`.
        done: The amount done, in the task's own unit, such as scans, steps or seconds.
        total: The amount to do, in the same unit.
        detail: Extra text, such as the step and the loss. It may be empty.

    Example:
        >>> def print_progress(event):
        ...     if isinstance(event, segtrain.Progress):
        ...         print(f"{event.task}: {event.done / event.total:.0%}")
        >>> predictions = segtrain.predict("volume.nii.gz", "runs/demo", on_event=print_progress)
        Predicting: 100%
    """

    task: str
    done: float
    total: float
    detail: str = ""


Event = Note | WarningEvent | Progress
"""What an `on_event` callback receives: a `Note`, a `WarningEvent` or a `Progress`.

Example:
    >>> events: list[segtrain.Event] = []
    >>> predictions = segtrain.predict("volume.nii.gz", "runs/demo", on_event=events.append)
    >>> events[-1]
    Progress(task='Predicting', done=1, total=1, detail='')
"""

OnEvent = Callable[[Event], None]


def ignore_event(event: Event) -> None:
    """Discard the event."""


def log_event(event: Event) -> None:
    """Send notes and warnings to the `segtrain` logger. This is the Python API's default."""
    if not isinstance(event, Progress):
        level = logging.WARNING if isinstance(event, WarningEvent) else logging.INFO
        logging.getLogger("segtrain").log(level, "%s", event.message)


class WarningLog:
    """A callback that forwards events, drops repeated warnings, and keeps warnings for a report."""

    def __init__(self, on_event: OnEvent) -> None:
        self._on_event = on_event
        self.warnings: list[str] = []

    def __call__(self, event: Event) -> None:
        if isinstance(event, WarningEvent):
            if event.message in self.warnings:
                return
            self.warnings.append(event.message)
        self._on_event(event)


def announce(findings: Iterable[Finding], on_event: OnEvent) -> None:
    """Raise one error for all the error findings. If there are none, send the rest as events."""
    findings = deduplicated(findings)
    refuse_errors(findings)
    for finding in findings:
        event_type = WarningEvent if finding.severity == "warning" else Note
        on_event(event_type(str(finding)))
